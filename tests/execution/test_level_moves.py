"""Batches of stop or target moves. Each move holds an order slot until its batch ends."""

import asyncio
from types import SimpleNamespace

import pytest

from gateway.execution.level_moves import MAX_ORDERS_FOR_ENTRIES, move_levels
from gateway.model.rejection import Code, build_rejection
from tests.execution.harness import expect_rejection
from tests.support import virtual_time


def run_moves(open_count, exposures, failing_batches=()):
    """Return each batch's size, and a 0 for each wait for the market to settle."""
    calls = []

    async def wait_until_settled(market):
        assert market == "market"
        calls.append(0)

    async def move_batch(batch):
        calls.append(len(batch))
        number = len(calls)
        await asyncio.sleep(1)
        if number in failing_batches:
            raise build_rejection(Code.HALTED, f"call {number}")

    state = SimpleNamespace(count_open_orders=lambda: open_count)
    client = SimpleNamespace(
        engine=SimpleNamespace(state=state), wait_until_settled=wait_until_settled
    )
    trades = [SimpleNamespace(exposure=exposure) for exposure in exposures]
    virtual_time.run_in_virtual_time(move_levels(client, "market", trades, move_batch))
    return calls


@pytest.mark.parametrize(
    ("open_count", "trade_count", "expected"),
    [
        (0, 200, [79, 79, 42, 0]),
        (MAX_ORDERS_FOR_ENTRIES - 100, 150, [75, 25, 0, 50, 0]),
        (889, 70, [30, 0, 30, 0, 10, 0]),  # half of the 61 slots below 950
        (949, 30, [20, 0, 10, 0]),
    ],
)
def test_batches_fit_the_free_order_slots(open_count, trade_count, expected):
    assert run_moves(open_count, [1, 0] * trade_count) == expected


def test_the_first_refusal_is_raised_after_every_batch():
    with expect_rejection("halted", "call 1"):
        run_moves(949, [1] * 50, failing_batches=(1, 3))
