"""One agent's orders, closes and cancels on the order engine."""

import asyncio

import pytest

from gateway.execution import order_client
from gateway.execution.order_client import OrderClient, get_targets
from gateway.model.rejection import Code, build_rejection
from gateway.model.request import Caller, Request
from gateway.protocol import actions
from tests.execution.harness import (
    TRACE,
    create_client,
    expect_rejection,
    format_orders,
    get_market,
    list_fills,
    open_trades,
)
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import build_refusal, dec

BID_PX = dec("2999.9")
RESTING = {"entry": 2990, "keep_resting": True}


def fail_reductions(monkeypatch, *call_numbers):
    reduce_position, calls = OrderClient.reduce_position, []

    async def reduce_or_fail(*arguments):
        calls.append(arguments)
        if len(calls) in call_numbers:
            raise build_rejection(Code.EXCHANGE_ERROR, "down")
        return await reduce_position(*arguments)

    monkeypatch.setattr(OrderClient, "reduce_position", reduce_or_fail)


@with_agent()
async def test_a_client_sees_only_its_agents_positions(agent):
    client, other, market = create_client(agent), create_client(agent.other()), get_market(agent)
    await open_trades(agent, "0.1", side="short", entry=3010, keep_resting=True)
    await agent.cancel_orders()
    assert client.get_last_entry_side(market) is None
    (trade,) = await open_trades(agent, "0.1", target=None, targets=[3300, 3200])
    (position,) = client.list_positions()
    assert client.get_side_position(market, 1) is client.get_position(market) is position
    assert (other.list_positions(), other.get_side_position(market, 1)) == ([], None)
    trade.orders.reverse()
    assert [order.level for order in get_targets(position, trade)] == [3200, 3300]
    trade.orders.reverse()
    await agent.close_trade(market="ETH")
    assert (client.get_last_entry_side(market), other.get_last_entry_side(market)) == (1, None)
    assert client.get_last_entry_side(get_market(agent, "BTC")) is None
    trade.market = "UNLISTED"
    with expect_rejection("unknown_market", "the exchange's markets have not been read yet"):
        client.get_market(trade)


@with_agent()
async def test_a_request_carries_the_clients_identity_and_a_refusal_is_recorded(agent):
    client, engine, action = create_client(agent), agent.harness.engine, actions.Cancel([])
    agent.host.revoked.add("bot")
    request, caller = client.build_request(action), Caller("bot", engine.policy, "1")
    assert request == Request(
        caller, action, channel="api", trace=TRACE, managed=True, cutoff_count=0
    )
    await client.record_refusal(request, get_market(agent), build_refusal("halted", "why"))
    await agent.harness.restart(power_cut=True)
    (row,) = [row for row in agent.harness.ledger.rows if row.kind == "decision"]
    tags = row.seq, row.agent, row.market, row.verdict, row.run
    assert tags == (client.ledger_id, "bot", "ETH", "halted", TRACE.run)
    (decision,) = agent.harness.get_rows("decision")
    assert decision["refusals"] == {"0": {"code": "halted", "detail": "why"}}
    assert (decision["door"], decision["policy_version"], decision["trace"]) == (
        "api",
        "1",
        {"run": TRACE.run},
    )
    assert decision["request"] == {"type": "cancel", "cancels": []}


@with_agent()
async def test_the_clients_ledger_id_is_that_of_its_first_decision(agent):
    (trade,), client = await open_trades(agent, "0.1"), create_client(agent)
    for level in (2950, 2960):
        await client.tighten_stop(trade, dec(level))
    await client.wait_until_settled(get_market(agent))
    assert agent.harness.list_stops() == ["0.1@2960"]
    assert (
        client.ledger_id == [r.seq for r in agent.harness.ledger.rows if r.kind == "decision"][-2]
    )


@with_agent()
async def test_an_exit_without_a_quote_is_priced_from_the_stop(agent):
    await open_trades(agent, "0.1")
    client, market = create_client(agent), get_market(agent)
    assert client.get_exit_px(market, -1) == 2700
    del agent.harness.engine.state.markets.quotes["ETH"]
    assert client.get_exit_px(market, -1) == 1764  # 40% below 2940
    assert create_client(agent.other()).get_exit_px(market, -1) == dec("0.01")


@pytest.mark.parametrize(
    ("trade_count", "size", "expected_fills", "expected_held"),
    [(3, "0.15", [-0.15], None), (2, "0.15", [-0.1, -0.05], "0.05"), (2, "0.1", [-0.1], "0.1")],
)
@with_agent()
async def test_a_reduction_of_some_trades_takes_them_in_order(
    agent, trade_count, size, expected_fills, expected_held
):
    first, *later = await open_trades(agent, "0.1", "0.1", "0.1")
    client, market, trades = create_client(agent), get_market(agent), [*later, first][:trade_count]
    assert await client.reduce_trades(market, trades, dec(size)) == (dec(size), dec(size) * BID_PX)
    await client.wait_until_settled(market)
    assert list_fills(agent)[3:] == expected_fills
    assert expected_held is None or (first.held, later[1].held) == (dec("0.1"), dec(expected_held))


@with_agent()
async def test_a_reduction_that_fails_part_way_reports_its_fill(agent, monkeypatch):
    trades = (await open_trades(agent, *["0.1"] * 4))[:3]
    client, market = create_client(agent), get_market(agent)
    fail_reductions(monkeypatch, 1, 3)
    with expect_rejection("exchange_error"):
        await client.reduce_trades(market, trades, dec("0.3"))
    assert await client.reduce_trades(market, trades, dec("0.3")) == (dec("0.1"), BID_PX / 10)


@pytest.mark.parametrize(("count", "expected"), [(3, [-0.3]), (2, [-0.1, -0.1])])
@with_agent()
async def test_a_close_of_the_whole_position_is_one_order(agent, count, expected):
    trades, size = await open_trades(agent, *["0.1"] * 3), dec("0.1") * count
    closed = await create_client(agent).close_trades(get_market(agent), trades[-count:])
    assert (closed, list_fills(agent)[3:]) == ((size, size * BID_PX), expected)
    assert trades[0].held == dec("0.3") - size
    assert format_orders(agent.harness.batches[-1])[0].startswith(
        f"sell {-expected[0]}@2700 Ioc reduce"
    )


@with_agent()
async def test_a_close_cancels_resting_entries_and_repeats_after_a_partial_fill(agent):
    trades = await open_trades(agent, "0.1") + await open_trades(agent, "0.1", **RESTING)
    agent.harness.force_faults("partial_ioc", "partial_ioc")
    closed = await create_client(agent).close_trades(get_market(agent), trades)
    assert (closed, len(list_fills(agent))) == ((dec("0.1"), BID_PX / 10), 4)
    assert agent.harness.list_entries() == []


@with_agent()
async def test_a_failed_close_is_raised(agent, monkeypatch):
    trades = await open_trades(agent, "0.1")
    fail_reductions(monkeypatch, 1)
    with expect_rejection("exchange_error"):
        await create_client(agent).close_trades(get_market(agent), trades)


@with_agent()
async def test_cancels_are_batched_and_ignore_only_an_unknown_order(agent, monkeypatch):
    trades, client = await open_trades(agent, *["0.1"] * 3, **RESTING), create_client(agent)
    entries, batches = client.list_working_entries(trades), []
    codes = iter((Code.UNKNOWN_ORDER, Code.HALTED))

    async def reject_action(self, action):
        batches.append([(reference.asset, reference.cloid) for reference in action.cancels])
        raise build_rejection(next(codes), "")

    monkeypatch.setattr(OrderClient, "send_action", reject_action)
    monkeypatch.setattr(order_client.actions, "MAX_BATCH", 2)
    with expect_rejection("halted"):
        await client.cancel_orders(entries)
    expected = [(1, trade.entry) for trade in trades]
    assert batches == [expected[:2], expected[2:]]


@with_agent()
async def test_a_wait_for_a_market_to_settle_ends_after_two_seconds_or_at_once(agent):
    (trade,), market = await open_trades(agent, "0.1"), get_market(agent)
    agent.harness.exchange.start_congestion(100, 3000)
    moving = asyncio.create_task(create_client(agent).tighten_stop(trade, dec(2950)))
    await agent.harness.wait(0.1)
    for caller, expected_ms in ((agent.other(), 0), (agent, 2000)):
        start_ms = agent.harness.clock()
        await create_client(caller).wait_until_settled(market)
        assert agent.harness.clock() - start_ms == expected_ms
    await moving


@with_agent()
async def test_one_failed_exit_does_not_abandon_the_others_of_a_close(agent, monkeypatch):
    trades = (await open_trades(agent, *["0.1"] * 3))[:2]
    fail_reductions(monkeypatch, 1)
    with expect_rejection("exchange_error"):
        await create_client(agent).close_trades(get_market(agent), trades)
    assert [trade.held for trade in trades] == [dec("0.1"), 0]


@pytest.mark.parametrize("method", ["close_trades", "reduce_trades"])
@with_agent()
async def test_two_trades_that_are_the_whole_position_take_one_reduce_only_order(agent, method):
    trades, sizes = (
        await open_trades(agent, "0.1", "0.1"),
        [dec("0.2")] * (method == "reduce_trades"),
    )
    await getattr(create_client(agent), method)(get_market(agent), trades, *sizes)
    request = agent.harness.get_rows("decision")[-1]["request"]
    assert [(order["s"], order["r"]) for order in request["orders"]] == [("0.2", True)]
    assert request["grouping"] == "na"
