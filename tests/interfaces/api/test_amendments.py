"""Stops, targets, closes and settings."""

import pytest

from gateway.execution import level_moves
from gateway.oms import controls
from tests.interfaces.api.agent import LONG, NO_RATE_LIMIT, SHORT, with_agent
from tests.support.wire_orders import D

SIZED = {"market": "ETH", "side": "buy", "size": "0.2", "stop": 2940, "target": 3200}


@with_agent()
async def test_a_tighter_stop_replaces_the_old_one_and_frees_risk(agent):
    before = (await agent.place_order(**SIZED))["risk_usd"]
    (trade,) = (await agent.tighten_stop(market="eth", stop=2980))["trades"]
    assert (trade["stop"], agent.harness.list_stops()) == (2980, ["0.2@2980"])
    assert (await agent.get_risk_budget())["used_usd"] == pytest.approx(before - 8, abs=0.02)


@pytest.mark.parametrize(("idea", "looser"), [(LONG, 2900), (SHORT, 3100)])
@with_agent()
async def test_a_stop_never_moves_away(agent, idea, looser):
    await agent.open_trade(**idea)
    error = await agent.refused("stop_loosened", "tighten_stop", market="ETH", stop=looser)
    assert (error["seen"], error["limit"]) == (looser, idea["stop"])
    await agent.tighten_stop(**error["would_pass"])


@with_agent()
async def test_break_even_needs_a_profit(agent):
    await agent.place_order(**SIZED)
    await agent.refused("stop_wrong_side", "tighten_stop", trade="T1", break_even=True)
    await agent.harness.move_price(3050)
    await agent.tighten_stop(trade="t1", break_even=True)
    assert agent.harness.list_stops() == ["0.2@3000.1"]


@with_agent()
async def test_a_target_moves_and_leaves_the_stop(agent):
    await agent.place_order(**SIZED)
    await agent.set_target(market="ETH", target=3100)
    assert (agent.harness.list_targets(), agent.harness.list_stops()) == (
        ["0.2@3100"],
        ["0.2@2940"],
    )
    await agent.refused("bad_request", "set_target", market="ETH", target=2990)


@with_agent()
async def test_the_levels_of_a_resting_entry_can_be_moved(agent):
    await agent.place_order(**SIZED, price=2980)
    await agent.tighten_stop(market="ETH", stop=2960)
    await agent.set_target(market="ETH", target=3100)
    await agent.harness.move_price(2975)
    assert "0.2@2960" in agent.harness.list_stops()
    assert agent.harness.list_targets() == ["0.2@3100"]


@pytest.mark.parametrize(
    ("operation", "key", "price"), [("tighten_stop", "stop", 2950), ("set_target", "target", 3300)]
)
@pytest.mark.parametrize(("free_slots", "batch_count"), [(800, 1), (60, 2), (0, 3)])
@with_agent(NO_RATE_LIMIT)
async def test_levels_move_in_batches_that_fit_the_free_order_slots(
    agent, monkeypatch, free_slots, batch_count, operation, key, price
):
    for _ in range(60):
        await agent.open_trade(**LONG, risk_usd=1)
    monkeypatch.setattr(level_moves, "MAX_OPTIONAL_ORDERS", 120 + free_slots)
    monkeypatch.setattr(level_moves, "MAX_ORDERS_FOR_ENTRIES", 70 + free_slots)
    counts = []
    agent.harness.exchange.after_action.append(lambda _: counts.append(len(agent.harness.open)))
    moved = (await getattr(agent, operation)(market="ETH", **{key: price}))["trades"]
    assert [(trade["id"], trade[key], trade["is_protected"]) for trade in moved] == [
        (f"T{number}", price, True) for number in range(1, 61)
    ]
    assert counts == [120 + 60 // batch_count, 120] * batch_count
    assert len((await agent.list_orders())["orders"]) == 120


@pytest.mark.parametrize(("entry_slots", "peak_count"), [(14, 62), (12, 60), (0, 53)])
@with_agent(NO_RATE_LIMIT)
async def test_batches_move_concurrently_within_the_slots_that_are_open_to_entries(
    agent, monkeypatch, entry_slots, peak_count
):
    for _ in range(24):
        await agent.open_trade(**LONG, risk_usd=1)
    monkeypatch.setattr(level_moves, "MAX_BATCH_TRADES", 5)
    order_count = agent.harness.engine.state.count_open_orders
    monkeypatch.setattr(level_moves, "MAX_ORDERS_FOR_ENTRIES", order_count() + entry_slots)
    counts = []
    agent.harness.exchange.after_action.append(lambda _: counts.append(order_count()))
    await agent.tighten_stop(market="ETH", stop=2950)
    assert [stop.split("@")[1] for stop in agent.harness.list_stops()] == ["2950"] * 24
    assert max(counts) == peak_count


@with_agent()
async def test_partial_profit_keeps_the_rest_protected(agent):
    await agent.place_order(**SIZED)
    await agent.harness.move_price(3100)
    closed = await agent.close_trade(market="ETH", percent=25)
    assert (closed["size"], closed["trades"][0]["size"]) == (0.05, 0.15)
    assert closed["trades"][0]["is_protected"]
    error = await agent.refused("order_too_small", "close_trade", market="ETH", percent=0.5)
    await agent.close_trade(**error["would_pass"])


@with_agent()
async def test_an_entrys_id_names_all_of_its_child_orders_and_no_other_layer(agent):
    await agent.place_order(**SIZED)
    agent.harness.force_faults("partial_ioc")
    opened = await agent.open_trade(**LONG)
    moved = await agent.tighten_stop(trade=opened["id"], stop=2970)
    assert [trade["id"] for trade in moved["trades"]] == opened["trades"] == ["T2", "T3"]
    part = await agent.close_trade(trade=opened["id"], percent=75)
    assert part["size"] == pytest.approx(0.75 * opened["size"], abs=0.0001)
    await agent.close_trade(trade=opened["id"])
    await agent.harness.wait()
    assert (agent.harness.get_position_size(), agent.harness.list_stops()) == (
        D("0.2"),
        ["0.2@2940"],
    )


@with_agent()
async def test_a_close_takes_every_layer_and_resting_entry_even_in_parts(agent):
    await agent.place_order(**SIZED)
    await agent.place_order(**SIZED)
    await agent.place_order(**SIZED, price=2960)
    agent.harness.force_faults("partial_ioc")
    closed = await agent.close_trade(market="ETH")
    await agent.harness.wait()
    assert (closed["size"], closed["trades"], agent.harness.open) == (0.4, [], [])


@pytest.mark.parametrize("trouble", ["halt", "stale prices", "full disk"])
@with_agent()
async def test_what_refuses_entries_never_blocks_exits(agent, trouble):
    harness = agent.harness
    await agent.place_order(**SIZED)
    if trouble == "halt":
        await controls.halt_account(harness.engine, "owner")
    elif trouble == "stale prices":
        harness.stop_prices()
    else:
        harness.ledger.disk_error = "the disk is full"
        await agent.whoami()
    await harness.wait(20)
    assert (await agent.call("open_trade", **LONG)).status == 422
    await agent.tighten_stop(market="ETH", stop=2960, idempotency_key="a")
    await agent.close_trade(market="ETH", idempotency_key="b")
    assert harness.get_position_size() == 0


@with_agent()
async def test_cancel_all_spares_the_stops(agent):
    await agent.place_order(**SIZED)
    await agent.place_order(**SIZED, price=2960)
    await agent.cancel_orders()
    (stop,) = (await agent.list_orders())["orders"]
    assert (await agent.call("cancel_orders", id=stop["id"])).status == 422
    assert (len(agent.harness.open), agent.harness.list_stops()) == (1, ["0.2@2940"])


@with_agent()
async def test_an_agent_sees_and_touches_only_its_own(agent):
    opened, other_agent = await agent.place_order(**SIZED), agent.other()
    await agent.write_note(path="plan", text="mine")
    order = (await agent.list_orders())["orders"][-1]["id"]
    for name in ("T1", opened["id"]):
        await other_agent.refused("no_position", "close_trade", trade=name)
    await other_agent.refused("no_position", "tighten_stop", market="ETH", stop=2990)
    await other_agent.refused("unknown_order", "cancel_orders", id=order)
    await other_agent.refused("market_taken", "open_trade", **LONG)
    assert (await other_agent.cancel_orders())["cancelled"] == []
    assert (
        await other_agent.trades()
        == await other_agent.events()
        == (await other_agent.list_fills())["fills"]
        == []
    )
    assert (await other_agent.read_notes())["notes"] == []


@with_agent(margin_mode="either")
async def test_leverage_and_margin_mode_are_set_within_the_policy(agent):
    error = await agent.refused("leverage_cap", "set_leverage", market="ETH", leverage=50)
    assert error["would_pass"] == {"market": "ETH", "leverage": 10}
    await agent.set_leverage(market="ETH", leverage=3, margin_mode="Cross")
    await agent.open_trade(**LONG)
    (position,) = (await agent.get_account())["positions"]
    assert (position["leverage"], position["margin_mode"]) == (3, "cross")


@with_agent(auto_risk={"min_usd": 50, "max_usd": 200})
async def test_the_risk_cap_moves_only_within_the_owners_bounds_and_interval(agent):
    error = await agent.refused("portfolio_risk_cap", "set_risk_cap", portfolio_cap_usd=500)
    assert (await agent.set_risk_cap(**error["would_pass"]))["portfolio_cap_usd"] == 200
    error = await agent.refused("rate_limited", "set_risk_cap", portfolio_cap_usd=60)
    assert error["retry_after_seconds"] == 3600
