"""The chase. From a mark of 3000 its steps pay 0.05%, 0.2% and 0.5%: 3001.5, 3006 and 3015."""

import asyncio

import pytest

from gateway.execution.chase import chase_entry
from gateway.execution.entry_executor import EntryExecutor, ExecutionParameters
from gateway.execution.order_client import OrderClient
from tests.execution.harness import build_eth_intent, create_client, expect_rejection
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import dec

OUT_OF_BAND = (
    "the rest could not be had inside the deviation band; `keep_resting` leaves a limit "
    "order on the book"
)


async def start_chase(agent, *, keep_resting=False, **fields):
    intent, parameters = build_eth_intent(agent, **fields), ExecutionParameters(keep_resting)
    executor = EntryExecutor("E1", create_client(agent), intent, parameters)
    request = await executor.authorize_entry()
    return executor, asyncio.create_task(chase_entry(executor, executor.budget_usd, request))


def list_prices(executor):
    return [float(child.order.price) for child in executor.children]


@pytest.mark.parametrize(
    ("price", "expected"),
    [
        (3000, [3001.5]),
        (3003, [3001.5, 3006]),
        (3010, [3001.5, 3006, 3015]),
        (3020, [3001.5, 3006, 3015]),
    ],
)
@with_agent()
async def test_each_step_pays_more_until_one_fills(agent, price, expected):
    await agent.harness.wait(0.1)
    executor, chasing = await start_chase(agent, risk=10)
    agent.harness.exchange.set_price("ETH", dec(price))
    quotes = agent.harness.engine.state.markets.quotes
    agent.harness.stop_prices()
    assert quotes["ETH"].mark == 3000
    start_ms = agent.harness.clock()
    assert (await chasing, list_prices(executor)) == (price < 3015, expected)
    assert executor.detail == (OUT_OF_BAND if price > 3015 else None)
    assert agent.harness.clock() - start_ms == {3010: 250, 3020: 500}.get(price, 0)
    assert executor.risk_usd == pytest.approx(0 if price > 3015 else 10, abs=0.01)


@pytest.mark.parametrize(
    ("fields", "detail"),
    [
        ({"size": "0.1"}, "the book had no more inside the deviation band"),
        ({"risk": "0.25"}, "the risk that is left is too little for another order"),
    ],
)
@with_agent(allow_unprotected=True)
async def test_a_partial_fill_is_final_for_a_single_order_or_a_small_remainder(
    agent, fields, detail
):
    agent.harness.force_faults("partial_ioc")
    executor, chasing = await start_chase(agent, **fields)
    assert (await chasing, executor.detail, len(executor.children)) == (False, detail, 1)


@pytest.mark.parametrize(
    ("side", "entry", "expected"),
    [
        (1, 2990, [2990, 3001.5]),
        (1, "2985.1", ["2985.1"]),
        (-1, 3010, [3010, 2998.5]),
        (-1, 3020, [3020]),
    ],
)
@with_agent()
async def test_a_limit_order_is_chased_after_its_timeout_within_its_own_band(
    agent, side, entry, expected
):
    levels = {"stop": 3000 - 60 * side, "target": 3000 + 200 * side}
    executor, chasing = await start_chase(agent, side=side, entry=entry, risk=10, **levels)
    waits, start_ms = [], agent.harness.clock()
    executor.on_wait = lambda: waits.append(len(executor.children))
    assert await chasing is (len(expected) > 1)
    assert (list_prices(executor), waits) == (list(map(float, expected)), [1])
    assert 3000 <= agent.harness.clock() - start_ms < 3200
    assert executor.detail == (None if len(expected) > 1 else OUT_OF_BAND)


@pytest.mark.parametrize(
    ("event", "expected", "detail"),
    [
        ("fill", True, None),
        ("stop", False, "stopped"),
        ("cancel", False, "its order was cancelled"),
    ],
)
@with_agent()
async def test_the_wait_for_a_limit_order_ends_early(agent, event, expected, detail):
    harness, (executor, chasing) = agent.harness, await start_chase(agent, entry=2990, risk=10)
    await harness.wait()
    if event == "fill":
        await harness.move_price(2989)
    elif event == "stop":
        executor.stop("stopped")
    else:
        await executor.client.cancel_orders([executor.children[0].order])
    await harness.wait()
    assert (chasing.result(), executor.detail, harness.list_entries()) == (expected, detail, [])
    assert len(executor.children) == 1


@with_agent()
async def test_a_resting_entry_is_not_chased(agent):
    executor, chasing = await start_chase(agent, entry=2990, keep_resting=True)
    assert (await chasing, executor.state) == (False, "resting")


@with_agent(max_position_notional_usd=300)
async def test_a_chased_child_is_fitted_to_the_size_limits(agent):
    executor = EntryExecutor(
        "E1", create_client(agent), build_eth_intent(agent), ExecutionParameters()
    )
    await agent.get_market(market="ETH")
    assert await chase_entry(executor, dec(20))
    assert (executor.filled, "notional_cap" in executor.size_note) == (dec("0.0999"), True)


@with_agent()
async def test_an_unconfirmed_cancel_ends_the_chase_after_three_seconds(agent, monkeypatch):
    monkeypatch.setattr(OrderClient, "cancel_orders", lambda *_: asyncio.sleep(0))
    _, chasing = await start_chase(agent, entry=2990)
    start_ms = agent.harness.clock()
    with expect_rejection("outcome_unknown", "the limit order's cancel is not confirmed yet"):
        await chasing
    assert agent.harness.clock() - start_ms == 6000
