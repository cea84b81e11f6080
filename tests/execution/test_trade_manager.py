"""Amending, closing and cancelling one agent's trades."""

import pytest
from msgspec.structs import astuple

from gateway.model.policy import Exits
from tests.execution.harness import (
    build_ladder,
    create_manager,
    expect_rejection,
    get_market,
    list_events,
    list_fills,
    list_saved_keys,
    open_trades,
)
from tests.interfaces.api.agent import LONG, with_agent
from tests.interfaces.api.test_trigger_entries import HELD
from tests.risk.harness import dec

RESTING = {"entry": 2990, "keep_resting": True}
TWAP = LONG | {"size": "0.2", "minutes": 1, "slices": 2}


def describe_close(result):
    figures = [figure and float(figure) for figure in astuple(result)[2:]]
    return result.market.name, [trade.id for trade in result.trades], *figures


async def start_twap(agent):
    """Return the entry's ID, its executor and its first trade."""
    entry_id = (await agent.open_twap(**TWAP))["id"]
    executor = agent.host.services.entries.list_executors("bot")[-1]
    return entry_id, executor, executor.children[0].trade


@with_agent()
async def test_trades_are_found_by_id_entry_and_market(agent):
    manager = create_manager(agent)
    with expect_rejection("no_position", "no trade is open for ETH; you have no open trade"):
        manager.find_trades(None, "ETH")
    entry_id = (await agent.open_trade(**LONG, size="0.1"))["id"]
    await open_trades(agent, "0.001", market="BTC")
    for arguments, expected in (
        ((None, None), ["T1", "T2"]),
        ((None, "BTC"), ["T2"]),
        ((" t2 ", None), ["T2"]),
        ((entry_id, "ETH"), ["T1"]),
    ):
        assert [trade.id for trade in manager.find_trades(*arguments)] == expected
    detail = "no trade is open for 'T1' in BTC; your open trades are T1 (ETH), T2 (BTC)"
    with expect_rejection("no_position", detail):
        manager.find_trades("T1", "BTC")


@pytest.mark.parametrize(("side", "sign", "word"), [("long", 1, "up"), ("short", -1, "down")])
@with_agent()
async def test_a_stop_moves_only_where_it_is_tighter(agent, side, sign, word):
    manager, market = create_manager(agent), get_market(agent)
    trades = await open_trades(agent, "0.1", side=side, stop=3000 - 30 * sign)
    trades += await open_trades(agent, "0.1", side=side)
    for distance in ("59.55", "59.5"):  # the first is rounded to the second
        await manager.tighten_stop(market, trades, 3000 - sign * dec(distance))
        assert [sign * (3000 - trade.loosest_px) for trade in trades] == [30, dec("59.5")]
    assert len(agent.harness.batches) == 3
    level = 3000 - sign * dec("59.5")
    detail = (
        f"the stop is at {level}, and can only move {word}; "
        "for less risk, use close_trade with a `percent`"
    )
    with expect_rejection("stop_loosened", detail) as caught:
        await manager.tighten_stop(market, trades, dec(3000 - 70 * sign))
    assert (caught.value.refusal.seen, caught.value.refusal.limit) == (3000 - 70 * sign, level)
    with expect_rejection("stop_wrong_side"):
        await manager.tighten_stop(market, trades, dec(3000 + sign))


@with_agent()
async def test_break_even_is_the_mean_entry_of_the_held_trades(agent):
    manager, market, trades = (
        create_manager(agent),
        get_market(agent),
        await open_trades(agent, "0.05"),
    )
    await agent.harness.move_price(3020)
    trades += await open_trades(agent, "0.15") + await open_trades(agent, "0.1", **RESTING)
    await manager.tighten_stop(market, trades, None)
    assert [trade.loosest_px for trade in trades] == [dec("3015.1"), dec("3015.1"), 2940]
    await manager.tighten_stop(market, trades[:1], None)  # it is already past its own entry
    with expect_rejection("stop_wrong_side") as caught:
        await manager.tighten_stop(market, trades[2:], None)
    assert caught.value.refusal.seen == 2990


@with_agent()
async def test_amendments_reach_the_running_entry_and_the_alerts(agent):
    manager, market, monitor = (
        create_manager(agent),
        get_market(agent),
        agent.host.services.exit_monitor,
    )
    (_, executor, trade), ladder = await start_twap(agent), build_ladder((3300, 100))
    await manager.tighten_stop(market, [trade], dec(2960))
    await manager.set_targets(market, [trade], ladder)
    assert (executor.intent.stop_px, executor.intent.ladder) == (2960, ladder)
    exit_state = monitor.get_exit_state(trade)
    assert (exit_state.armed_stop_px, exit_state.armed_target_px) == (2960, 3300)
    with expect_rejection("bad_request") as caught:
        await manager.set_targets(market, [trade], build_ladder((2990, 100)))
    assert caught.value.refusal.detail.startswith("the target at 2990 must be above")
    for settings, options, expected in (
        ({"trailing_pct": 9}, {}, {}),
        ({"max_age_minutes": 5}, {}, {"trailing_pct": 9}),
        ({"trailing_pct": 1}, {"replace_all": True}, {}),
    ):
        await manager.set_exits(market, [trade], Exits(**settings), **options)
        assert exit_state.own_exits == executor.exits == expected | settings
    assert trade.loosest_px == dec("2970.1")


@with_agent()
async def test_a_close_reports_its_size_price_and_pnl(agent):
    manager, market, trades = (
        create_manager(agent),
        get_market(agent),
        await open_trades(agent, "0.3"),
    )
    await agent.harness.move_price(3100)
    # A unit gains 99.8, and pays 1.350045 on entry and 1.394955 on exit.
    part = await manager.close_part(market, trades, dec(50))
    assert describe_close(part) == ("ETH", ["T1"], 0.15, 3099.9, 14.56, 29.34)
    rest = await manager.close_trades(None, "ETH")
    assert describe_close(rest) == ("ETH", ["T1"], 0.15, 3099.9, 14.56, 29.12)
    with expect_rejection("no_position"):
        await manager.close_trades(None, "ETH")


@with_agent()
async def test_a_part_must_meet_the_minimum_order(agent):
    manager, market, trades = (
        create_manager(agent),
        get_market(agent),
        await open_trades(agent, "0.03"),
    )
    await agent.harness.move_price(3100)
    detail = "a part must be worth $11.16, and this is $9.30"  # 0.0036 and 0.003
    with expect_rejection("order_too_small", detail, {"percent": 12}):
        await manager.close_part(market, trades, dec(10))
    assert (await manager.close_part(market, trades, dec(12))).size == dec("0.0036")
    del agent.harness.engine.state.markets.quotes["ETH"]
    with expect_rejection("order_too_small", None, {"percent": 15}):  # 0.0038 of 0.0264
        await manager.close_part(market, trades, dec(1))
    closed = await manager.close_part(market, trades, dec(50))
    assert describe_close(closed)[2:] == (0.0132, 3099.9, 1.28, 2.93)


@with_agent()
async def test_a_tiny_or_unfilled_trade_has_no_part(agent):
    manager, market = create_manager(agent), get_market(agent)
    with expect_rejection("order_too_small", None, {"percent": 100}):
        await manager.close_part(market, await open_trades(agent, "0.0035"), dec(50))
    trades = await open_trades(agent, "0.1", **RESTING)
    with expect_rejection(
        "no_position", "nothing has filled yet; leave out `percent` to cancel it"
    ):
        await manager.close_part(market, trades, dec(50))
    assert describe_close(await manager.close_trades("T2", None)) == ("ETH", ["T2"], 0, None, 0, 0)


@pytest.mark.parametrize("subject", ["entry", "trade", "market"])
@with_agent()
async def test_a_close_stops_the_entries_of_its_trades(agent, subject):
    entry_id, executor, _ = await start_twap(agent)
    _, other, _ = await start_twap(agent)
    await agent.open_twap(market="BTC", side="long", stop=99_000, size="0.002", minutes=1, slices=2)
    arguments = {"entry": (f" {entry_id.lower()}", None), "trade": ("t1", None)}
    await create_manager(agent).close_trades(*arguments.get(subject, (None, "ETH")))
    assert (executor.state, executor.detail) == ("partial", "its trade was closed")
    assert other.stop_event.is_set() is (subject == "market")
    assert len(agent.host.services.entries.list_executors("bot", "BTC")) == 1


@with_agent()
async def test_a_close_includes_a_child_order_in_flight(agent):
    await open_trades(agent, "0.1")
    entries, manager = agent.host.services.entries, create_manager(agent)
    await start_twap(agent)
    executor, stop_entries = entries.list_executors("bot")[0], entries.stop_entries

    async def fill_child_then_stop(*arguments):
        (trade,) = await open_trades(agent, "0.2")
        executor.children.append(executor.build_child(trade.id))
        await stop_entries(*arguments)

    entries.stop_entries = fill_child_then_stop
    closed = await manager.close_trades("T2", None)
    assert describe_close(closed) == ("ETH", ["T2", "T3"], 0.3, 2999.9, -0.87, -0.87)
    assert agent.harness.get_position_size() == dec("0.1")


@with_agent(approval={"mode": "copilot"})
async def test_a_close_ends_an_entry_that_has_no_trade_yet(agent):
    await agent.open_trade(**LONG)
    closed = await create_manager(agent).close_trades(None, "ETH")
    assert describe_close(closed) == ("ETH", [], 0, None, 0, 0)
    assert agent.harness.engine.approvals.pending == {}


@pytest.mark.parametrize(
    ("percent", "expected", "entry_count"),
    [(100, (0.05, 2999.9, -0.14), 0), (50, (0.025, 2999.9, -0.07), 1)],
)
@with_agent()
async def test_a_close_in_slices_stops_the_entries(agent, percent, expected, entry_count):
    _, executor, trade = await start_twap(agent)
    trades = [trade, *await open_trades(agent, "0.1", **RESTING)]
    closed = await create_manager(agent).close_in_slices("X1", trades, dec(percent), dec(1), 2)
    assert describe_close(closed)[:5] == ("ETH", ["T1", "T2"], *expected)
    assert (executor.detail, list_saved_keys(agent, "twap_exit")) == (
        "its trade is being closed",
        ["X1"],
    )
    assert len(agent.harness.list_entries()) == entry_count


@pytest.mark.parametrize(("side", "sign"), [("long", 1), ("short", -1)])
@with_agent()
async def test_an_exit_order_rests_or_fills(agent, side, sign):
    manager, market, size = create_manager(agent), get_market(agent), dec("0.1")
    assert manager.is_exit(market, -sign, has_stop=False) is False
    with expect_rejection("no_position", None, {}):
        manager.quote_exit(market, -sign, size, None)
    with expect_rejection("no_position", None, {}):
        await manager.place_exit(market, -sign, size, None)
    await open_trades(agent, "0.3", side=side)
    cases = ((-sign, False), (-sign, True), (sign, False))
    assert [manager.is_exit(market, a, has_stop=b) for a, b in cases] == [True, False, False]
    limit_px, touch_px = dec(3000 + 50 * sign), 3000 - sign * dec("0.1")
    for price, expected in ((None, (3000 - 300 * sign, "Ioc")), (limit_px, (limit_px, "Gtc"))):
        order = manager.quote_exit(market, -sign, size, price)
        assert (order.side, order.size, order.price, order.tif) == (-sign, size, *expected)
    for _ in range(2):
        resting = await manager.place_exit(market, -sign, size, limit_px)
        assert astuple(resting) == ("resting", size, limit_px, agent.harness.open[-1].cloid)
    filled = await manager.place_exit(market, -sign, size, None)
    assert astuple(filled) == ("filled", size, touch_px, None)
    agent.harness.force_faults("partial_ioc")
    partial = await manager.place_exit(market, -sign, size, None)
    assert (partial.status, float(partial.size)) == ("partial", abs(list_fills(agent)[-1]))
    assert (await manager.place_exit(market, -sign, dec(1), None)).status == "filled"


@with_agent()
async def test_an_order_against_a_resting_entry_is_not_an_exit(agent):
    await open_trades(agent, "0.1", **RESTING)
    assert create_manager(agent).is_exit(get_market(agent), -1, has_stop=False) is False


@with_agent()
async def test_a_cancel_of_a_market_leaves_its_stops_and_the_other_markets(agent):
    harness, manager = agent.harness, create_manager(agent)
    btc = {"market": "BTC", "side": "long", "stop": 99_000, "size": "0.002"}
    await agent.open_twap(**btc, minutes=1, slices=2)
    await agent.open_trade(**btc, entry=101_000, keep_resting=True)
    await open_trades(agent, "0.002", market="BTC")
    await agent.close_trade(trade="T2", minutes=1, slices=2)
    await open_trades(agent, "0.1")
    exit_id = (await agent.close_trade(trade="T3", minutes=1, slices=2))["twap"]
    entry_id, executor, _ = await start_twap(agent)
    trigger_id = (await agent.open_trade(**HELD, risk_usd=5))["id"]
    await open_trades(agent, "0.1", **RESTING)
    orders = [order for order in harness.open if order.coin == "ETH" and not order.dormant]
    cloids = [order.cloid for order in orders if order.tpsl != "sl"]
    cancelled = await manager.cancel_orders(None, "ETH")
    assert (cancelled[:3], sorted(cancelled[3:])) == (
        [entry_id, trigger_id, exit_id],
        sorted(cloids),
    )
    assert {order.tpsl for order in harness.open if order.coin == "ETH"} == {"sl"}
    assert (executor.state, executor.detail) == ("partial", "it was cancelled")
    assert len((await agent.list_orders())["entries"]) == 3


@with_agent()
async def test_a_cancel_by_id_takes_only_that_order_or_entry(agent):
    harness, manager = agent.harness, create_manager(agent)
    await open_trades(agent, "0.1")
    ids = [(await agent.close_trade(trade="T1", minutes=1, slices=2))["twap"]]
    ids += [(await start_twap(agent))[0], (await agent.open_trade(**HELD, risk_usd=5))["id"]]
    await open_trades(agent, *["0.01"] * 3, **RESTING)
    first, second, third = (order for order in harness.open if not order.reduce_only)
    cases = [
        (str(first.oid), first.cloid),
        (second.cloid.upper(), second.cloid),
        ("T5", third.cloid),
    ]
    for order_id, expected in [*cases, *((f" {name.lower()}", name) for name in ids)]:
        assert await manager.cancel_orders(order_id, None) == [expected]
    assert (harness.list_entries(), (await agent.list_orders())["entries"]) == ([], [])
    detail = "this agent has no working order or entry '²'; see list_orders"
    with expect_rejection("unknown_order", detail):
        await manager.cancel_orders("²", None)
    assert len(list_events(agent, "entry_finished")) == 1


@with_agent()
async def test_a_cancel_by_id_leaves_the_other_trigger_entries(agent):
    first, second = [(await agent.open_trade(**HELD, risk_usd=5))["id"] for _ in range(2)]
    await create_manager(agent).cancel_orders(second, None)
    assert [entry["id"] for entry in (await agent.list_orders())["entries"]] == [first]


@with_agent()
async def test_an_explicit_stop_also_moves_a_resting_entrys_and_a_close_keeps_to_its_market(agent):
    await open_trades(agent, "0.001", market="BTC")
    trades = await open_trades(agent, "0.1") + await open_trades(agent, "0.1", **RESTING)
    await create_manager(agent).tighten_stop(get_market(agent), trades, dec(2950))
    assert [trade.loosest_px for trade in trades] == [2950, 2950]
    await create_manager(agent).close_trades(None, "ETH")
    assert (agent.harness.get_position_size(), agent.harness.get_position_size("BTC")) == (
        0,
        dec("0.001"),
    )
