"""A short seeded run of each fuzz target. `python -m fuzz.parsers` runs them under atheris."""

from importlib import import_module
from random import Random

import pytest

from fuzz.parsers import TARGETS
from fuzz.parsers.mutation import mutate


@pytest.mark.parametrize("name", TARGETS)
def test_altered_input_is_refused_with_its_cause_or_accepted_soundly(name):
    target, random = import_module(f"fuzz.parsers.{name}"), Random(0)
    assert all(map(target.check, target.SEEDS))
    inputs = [mutate(random.choice(target.SEEDS), target.SEEDS, random) for _ in range(400)]
    assert 20 < sum(map(target.check, inputs)) < 380


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("candles", b"t,o,h,l,c\n1700000000,2,1e999999999,1,2\n"),
        ("candles", b"t,o,h,l,c\n1700000000,2,3,1e-999999999,2\n"),
        ("signals", b'{"captured_at":9e9999999999999999999999}\n'),
    ],
)
def test_input_that_fuzzing_found_is_refused(name, data):
    assert not import_module(f"fuzz.parsers.{name}").check(data)
