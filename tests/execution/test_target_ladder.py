"""Division of a size among targets. The minimum part at a price of 110 to 120 is 0.1 or 0.11."""

import pytest

from gateway.execution.target_ladder import divide_size, get_mean_target_px
from tests.execution.harness import build_ladder
from tests.risk.harness import SOL, dec


def test_the_mean_target_is_weighted_and_has_eight_decimals():
    assert get_mean_target_px(build_ladder((110, 20), (120, 10))) == dec("113.33333333")


@pytest.mark.parametrize(
    ("side", "size", "levels", "expected"),
    [
        (1, 1, [(120, 70), (110, 30)], [(110, "0.3"), (120, "0.7")]),
        (-1, 1, [(110, 30), (120, 50)], [(120, "0.5"), (110, "0.3")]),
        (1, 1, [(110, 10), (120, 90)], [(120, 1)]),
        (1, 1, [(110, 11), (120, 89)], [(110, "0.11"), (120, "0.89")]),
        (
            1,
            1,
            [(110, 40), (115, 20), (118, 35), (120, 5)],
            [(110, "0.4"), (115, "0.2"), (118, "0.4")],
        ),
        (1, 1, [(110, 2), (120, 2)], [(120, "0.1")]),
        (1, "0.05", [(110, 100)], [(110, "0.05")]),
        (1, 1, [(110, "99.999999996")], [(110, 1)]),
        (1, 1, [(110, "99.99999999")], [(110, "0.99")]),
    ],
)
def test_a_part_under_the_minimum_joins_an_adjacent_target(side, size, levels, expected):
    parts = divide_size(SOL, side, dec(size), build_ladder(*levels))
    assert parts == [(price, dec(part)) for price, part in expected]
