"""Firing a held entry at 3100, of a bot or of `open_trade`."""

import pytest
from msgspec.structs import replace

from gateway.execution.trigger_monitor import build_fired_request
from gateway.protocol.actions import Builder
from tests.execution.harness import TRACE, format_orders, list_events, list_fills, list_rows
from tests.execution.test_managed_triggers import BUY_TRIGGER, SELL_TRIGGER, hold_entry
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import SOL, dec, sl
from tests.support.wire_orders import build_policy, stop, target

KINDS = pytest.mark.parametrize("kind", ["bot", "managed"])
LIMIT_TRIGGER = BUY_TRIGGER | {
    "p": "106",
    "t": {"trigger": {"isMarket": False, "triggerPx": "105", "tpsl": "sl"}},
}


async def hold_trigger(agent, kind):
    """Return the entry's name, and its ID in the account."""
    if kind == "bot":
        trigger = stop(3100, "0.1", is_buy=True) | {"r": False}
        wires = trigger, stop(3050, "0.1"), target(3300, "0.1")
        name = str(await agent.harness.place_resting(*wires, trace=TRACE, channel="api"))
    else:
        levels = {"entry": 3100, "stop": 3050, "target": 3300, "keep_resting": True, "size": "0.1"}
        name = (
            await agent.open_trade(market="ETH", side="long", **levels, trace={"run": TRACE.run})
        )["id"]
    return name, str(next(iter(get_held_entries(agent))))


def get_held_entries(agent):
    return agent.harness.engine.state.account.trigger_entries


def list_records(agent):
    rows = [row for row in list_rows(agent, "guard") if row[2].get("by") == "trigger"]
    assert all(row[:2] == ("bot", "ETH") for row in rows)
    return [(*body["reasons"], body["changes"]) for _, _, body in rows]


@pytest.mark.parametrize(
    ("wire", "expected"),
    [
        (BUY_TRIGGER, "buy 2@115.5 Ioc"),
        (SELL_TRIGGER, "sell 2@85.5 Ioc"),
        (LIMIT_TRIGGER, "buy 2@106 Gtc"),
    ],
)
def test_a_fired_request_is_a_plain_order_with_the_entrys_metadata(wire, expected):
    _, entry = hold_entry(wire, sl(100, 2, is_buy=not wire["b"]), channel="mcp", trace=TRACE)
    request = build_fired_request(
        replace(entry, builder=(builder := Builder("0x1", 1))), SOL, "caller"
    )
    assert format_orders(request.action)[0].startswith(expected)
    assert [order.cloid for order in request.action.orders] == [
        f"0x{held.oid:032x}" for held in entry.orders
    ]
    assert (request.action.grouping, request.action.builder, request.caller) == (
        "na",
        builder,
        "caller",
    )
    assert (request.channel, request.trace, request.fired_orders) == ("mcp", TRACE, entry.orders)


@KINDS
@with_agent()
async def test_an_entry_fires_once_at_its_trigger(agent, kind):
    name, entry_id = await hold_trigger(agent, kind)
    await agent.harness.move_price("3099.9")
    assert list_fills(agent) == []
    await agent.harness.move_price(3100)
    assert (list_fills(agent), get_held_entries(agent)) == ([0.1], {})
    decision = agent.harness.get_rows("decision")[-1]
    assert (decision["door"], decision["trace"]) == (
        agent.harness.get_rows("decision")[0]["door"],
        {"run": TRACE.run},
    )
    fired = f"{name} fired at 3100", {"released": {entry_id: "triggered"}}
    assert (list_records(agent), list_events(agent, "entry_finished")) == (
        [fired] * (kind != "bot"),
        [],
    )


@KINDS
@with_agent()
async def test_a_revoked_agents_entry_is_cancelled(agent, kind):
    _, entry_id = await hold_trigger(agent, kind)
    agent.host.revoked.add("bot")
    await agent.harness.move_price(3100)
    assert list_records(agent) == [
        ("the agent is no longer active", {"released": {entry_id: "canceled"}})
    ]


@KINDS
@pytest.mark.parametrize("code", ["market_not_allowed", "exchange_error"])
@with_agent()
async def test_a_failed_entry_is_recorded_and_reported(agent, kind, code):
    name, entry_id = await hold_trigger(agent, kind)
    if code == "market_not_allowed":
        agent.host.policy = build_policy({"allowed_markets": ["BTC"]})
    else:
        agent.harness.exchange.start_post_only(5000)
    await agent.harness.move_price(3100)
    await agent.harness.wait(1)
    text, changes = list_records(agent)[-1]
    assert text.startswith("the trigger entry at 3100 failed: ")
    assert ("market_not_allowed" if code == "market_not_allowed" else "post-only") in text
    if (kind, code) == ("bot", "market_not_allowed"):
        assert changes == {"released": {entry_id: "rejected"}}
    else:
        assert [str(entry["id"]) for entry in changes["failed"]] == [entry_id]
    data = {"id": name, "status": "aborted", "market": "ETH"}
    assert list_events(agent, "entry_finished", run=TRACE.run) == [{"text": text, "data": data}]
    assert (list_fills(agent), get_held_entries(agent)) == ([], {})


@pytest.mark.parametrize(("detail", "expected"), [("why", "why"), (None, "nothing filled")])
@with_agent()
async def test_a_managed_entry_that_fills_nothing_is_reported(agent, monkeypatch, detail, expected):
    async def fill_nothing(executor, *_):
        executor.detail = detail

    await hold_trigger(agent, "managed")
    monkeypatch.setattr("gateway.execution.entry_manager.chase_entry", fill_nothing)
    await agent.harness.move_price(3100)
    text, changes = list_records(agent)[-1]
    assert text == f"the trigger entry at 3100 failed: backstay: exchange_error: {expected}"
    assert len(changes["failed"]) == 1


@KINDS
@pytest.mark.parametrize(("price", "expected"), [(3100, [0.1]), (3099, [])])
@with_agent()
async def test_an_entry_stays_held_through_a_transient_refusal(agent, kind, price, expected):
    await hold_trigger(agent, kind)
    engine = agent.harness.engine
    preview_decision, times_ms = engine.preview_decision, []

    def preview_as_stale(request):
        times_ms.append(engine.clock())
        quote = engine.state.markets.quotes.pop("ETH")
        decision = preview_decision(request)
        engine.state.markets.quotes["ETH"] = quote
        return decision

    engine.preview_decision = preview_as_stale
    await agent.harness.move_price(3100)
    await agent.harness.move_price(price)
    assert (len(set(times_ms)), len(get_held_entries(agent))) == (1, 1)
    engine.preview_decision = preview_decision
    await agent.harness.wait(1.5)
    assert (list_fills(agent), len(get_held_entries(agent))) == (expected, 1 - len(expected))


@pytest.mark.parametrize(("is_live", "price"), [(False, 3100), (True, 3099)])
@with_agent()
async def test_an_entry_fires_only_at_a_live_quote(agent, is_live, price):
    await hold_trigger(agent, "bot")
    markets = agent.harness.engine.state.markets

    async def wait_for_live_quote(name):
        markets.quotes[name] = replace(markets.quotes[name], mark=dec(price))
        return is_live

    markets.watchlist.wait_for_live_quote = wait_for_live_quote
    await agent.harness.move_price(3100)
    assert (list_fills(agent), len(get_held_entries(agent))) == ([], 1)
