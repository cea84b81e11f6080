"""The owner's controls: how a subject is resolved, what is recorded, and each summary."""

import re

import pytest
from msgspec.structs import astuple

from gateway.common.errors import UserError
from gateway.execution import owner_controls
from gateway.execution.order_client import OrderClient
from gateway.execution.owner_controls import OwnerControls
from gateway.protocol.actions import parse_action
from tests.execution.harness import list_fills, list_rows, open_trades
from tests.interfaces.api.agent import LONG, with_agent
from tests.interfaces.api.test_spot import PAIR, with_spot_agent
from tests.interfaces.api.test_trigger_entries import HELD
from tests.risk.harness import dec
from tests.support.wire_orders import buy, limit, orders, stop

RESTING = {"entry": 2990, "keep_resting": True}
SHORT_TRIGGER = HELD | {"side": "short", "entry": 2900, "stop": 2950, "target": 2700}


def create_owner(agent):
    return OwnerControls(agent.host.services, "ann")


def expect_error(text):
    return pytest.raises(UserError, match=f"^{re.escape(text)}$")


def list_requests(agent):
    """Return the agent, the market and the reason of each of the owner's ledger rows."""
    rows = list_rows(agent, "guard")
    return [(name, market, *row["reasons"]) for name, market, row in rows if row.get("by") == "ann"]


@with_spot_agent()
async def test_the_cancellable_orders_are_listed_without_stops(agent):
    await agent.open_trade(**HELD, size="0.1")
    await agent.open_trade(
        **SHORT_TRIGGER | {"market": "SOL", "entry": 140, "stop": 145, "target": 120}, size=1
    )
    await agent.buy_spot(market=PAIR, size=20, price=0.8)
    await open_trades(agent, "0.2")
    account, oids = (
        agent.harness.engine.state.account,
        [str(order.oid) for order in agent.harness.open],
    )
    held_oids = [str(entry.orders[0].oid) for entry in account.trigger_entries.values()]
    views = list(map(astuple, await owner_controls.list_cancellable_orders(account)))
    assert views[:3] == [
        (held_oids[0], "ETH", None, "trigger", "buy", dec("0.1"), 3012),
        (held_oids[1], "SOL", None, "trigger", "sell", 1, 140),
        (oids[0], PAIR, views[2][2], "entry", "buy", 20, dec("0.8")),
    ]
    assert views[3:] == [(oids[2], "ETH", "T2", "target", "sell", dec("0.2"), 3200)]


@with_agent()
async def test_an_unknown_or_ambiguous_subject_is_an_error(agent):
    owner, subject = create_owner(agent), "x" * 81
    with expect_error(f"no trade is open for {subject[:80]!r}: see `backstay status`"):
        await owner.close(subject)
    with expect_error(f"no order is working for {subject[:80]!r}: see `backstay status`"):
        await owner.cancel_orders(subject)
    await open_trades(agent, "0.1")
    for subject in ("BTC", "²", "1" * 21):
        with expect_error(f"no order is working for {subject!r}: see `backstay status`"):
            await owner.cancel_orders(subject)
    markets = agent.harness.engine.state.markets
    markets.update(
        [type(markets.by_name["ETH"])("abc:TSLA", 120_000, 2, markets.by_name["ETH"].tiers)]
    )
    with expect_error("'TSLA' names several markets: xyz:TSLA, abc:TSLA"):
        await owner.close("TSLA")


@with_agent(allow_unprotected=True)
async def test_an_external_position_can_only_be_closed_in_full(agent):
    owner, harness = create_owner(agent), agent.harness
    harness.send_external_action(parse_action(orders(buy("0.1", 3100))))
    await harness.wait(1)
    with expect_error("ETH was opened outside the gateway: close all of it, or adopt it first"):
        await owner.close_part("ETH", dec(50))
    assert await owner.close("ETH") == "ETH is closed."
    assert list_fills(agent) == [0.1, -0.1]
    assert [request[:2] for request in list_requests(agent)][-1] == ("(owner)", "ETH")


@with_agent()
async def test_closing_a_market_cancels_its_triggers_and_both_sides_entries(agent):
    owner = create_owner(agent)
    entry_id = (await agent.open_trade(**HELD, size="0.1"))["id"]
    assert await owner.close("eth") == "The trigger entries in ETH are cancelled; nothing was held."
    assert list_requests(agent) == [("bot", "ETH", f"cancel the trigger entry {entry_id}")]
    await open_trades(agent, "0.1", "0.1", **RESTING)
    await agent.harness.place(
        limit(False, 3020, "0.1"),
        stop(3060, "0.1", is_buy=True),
        stop(2800, "0.1", tpsl="tp", is_buy=True),
    )
    await agent.open_trade(**HELD, size="0.1")
    assert await owner.close("T1") == "ETH (T1) is closed."
    assert len(agent.harness.engine.state.account.trigger_entries) == 1
    assert await owner.close("ETH") == "ETH is closed."
    assert (agent.harness.open, agent.harness.engine.state.account.trigger_entries) == ([], {})


@pytest.mark.parametrize(
    ("subject", "expected"), [("T1", [True, False, False]), ("ETH", [True, True, False])]
)
@with_agent()
async def test_a_close_stops_the_entries_of_its_subject(agent, subject, expected):
    btc = {"market": "BTC", "stop": 99_000, "target": 110_000}
    for levels in ({}, {}, btc):
        await agent.open_twap(**LONG | levels, risk_usd=5, minutes=1, slices=2)
    executors, owner = agent.host.services.entries.list_executors("bot"), create_owner(agent)
    executors[1].children.clear()  # as before its first fill
    await owner.close(subject)
    await owner.set_agent_paused("bot", is_paused=False)
    assert [executor.detail == "the owner closed its trade" for executor in executors] == expected
    assert executors[2].detail is None
    await owner.set_agent_paused("bot", is_paused=True)
    assert executors[2].detail == "the owner paused the agent"
    assert [request[0] for request in list_requests(agent)[-2:]] == ["bot"] * 2


@pytest.mark.parametrize(("side", "sign"), [("long", 1), ("short", -1)])
@with_agent()
async def test_a_stop_move_and_a_partial_close_run_in_the_agents_name(agent, side, sign):
    owner, level = create_owner(agent), 3000 - 40 * sign
    await open_trades(agent, "0.1", side=side, stop=3000 - 30 * sign)
    await open_trades(agent, "0.1", side=side)
    assert await owner.tighten_stop("ETH", dec(level)) == f"The stop of ETH is at {level}."
    assert (
        await owner.close_part("T2", dec(50)) == f"Closed 0.05 of ETH (T2) at {3000 - sign / 10}."
    )
    assert list_requests(agent) == [
        ("bot", "ETH", f"asked to move the stop of ETH to {level}"),
        ("bot", "ETH", "asked to close 50% of ETH (T2)"),
    ]
    name, _, decision = list_rows(agent, "decision")[-1]
    assert (name, decision["door"]) == ("bot", "owner")


@with_agent()
async def test_an_action_without_its_effect_is_reported(agent, monkeypatch):
    async def fill_nothing(*_):
        return 0, 0

    async def stop_out(*_):
        await agent.harness.move_price(2930)

    owner = create_owner(agent)
    await open_trades(agent, "0.1")
    for name in ("reduce_trades", "cancel_orders"):
        monkeypatch.setattr(OrderClient, name, fill_nothing)
    monkeypatch.setattr(OrderClient, "tighten_stops", stop_out)
    with expect_error("nothing of ETH (T1) was closed: the order did not fill"):
        await owner.close_part("ETH", dec(50))
    with expect_error("the exchange has not confirmed the cancel yet; the gateway keeps trying"):
        await owner.cancel_orders("ETH")
    assert await owner.tighten_stop("ETH", dec(2950)) == "ETH (T1) has closed."


@with_agent()
async def test_a_trigger_entry_is_cancelled_by_its_oid_its_id_or_its_market(agent):
    owner, account = create_owner(agent), agent.harness.engine.state.account
    ids = [(await agent.open_trade(**HELD, size="0.01"))["id"] for _ in range(4)]
    first = next(iter(account.trigger_entries.values()))
    for subject in (str(first.orders[0].oid), f" {ids[1].lower()}"):
        assert await owner.cancel_orders(subject) == "Cancelled 1 trigger entry."
    with pytest.raises(UserError):
        await owner.cancel_orders("BTC")
    assert await owner.cancel_orders("ETH") == "Cancelled 2 trigger entries."
    await agent.host.restart(power_cut=True)
    assert agent.harness.engine.state.account.trigger_entries == {}
    assert list_rows(agent, "guard")[0][2]["changes"] == {"released": {str(first.id): "canceled"}}


@with_agent()
async def test_a_cancel_takes_one_trades_entry_one_order_or_one_market(agent):
    owner, harness = create_owner(agent), agent.harness
    await open_trades(agent, "0.001", market="BTC", entry=99_500, keep_resting=True)
    await open_trades(agent, "0.1", "0.1", "0.1", **RESTING)
    await open_trades(agent, "0.1")
    oid = str([order.oid for order in harness.open if not order.reduce_only][2])
    for subject in ("t2", oid):
        assert await owner.cancel_orders(subject) == "Cancelled 1 order in ETH."
    assert await owner.cancel_orders("ETH") == "Cancelled 2 orders in ETH."
    assert harness.list_entries() == ["0.001@99500"]
    assert list_requests(agent) == [
        ("bot", "ETH", f"asked to cancel {subject}") for subject in ("T2", oid, "the orders in ETH")
    ]
    with expect_error("no order was cancelled in ETH: only stops are left there"):
        await owner.cancel_orders("ETH")
