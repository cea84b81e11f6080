"""Trigger entries in the decision function and the reducer: held, amended, cancelled and fired."""

from unittest.mock import patch

import pytest

from gateway.execution.trigger_monitor import build_fired_request
from gateway.model import events
from gateway.model.held_order import FIRST_HELD_OID, ManagedTerms
from gateway.model.request import Caller, Trace
from gateway.portfolio import trigger_entries
from gateway.risk.engine import decide_request
from tests.risk.harness import NOW_MS, SOL, RiskHarness, build_refusal, dec, ltc, sl, tp
from tests.risk.test_held_and_whole_position_orders import (
    BREAKOUT,
    ENTRY_OID,
    STOP_OID,
    create_held_harness,
)
from tests.support.wire_orders import cancel_action, make_cloid, modify_action, with_cloid

BREAKDOWN = [sl(95, reduce=False), sl(98, is_buy=True)]


def list_updates(harness):
    assert all((result.market, result.agent) == ("SOL", "bot") for result in harness.results)
    updates = [update for result in harness.results for update in result.updates]
    assert all(update.changed_ms == NOW_MS for update in updates)
    return [(update.order.oid - FIRST_HELD_OID, update.status) for update in updates]


def list_orders(harness):
    entries = harness.account.trigger_entries.values()
    orders = [order for entry in entries for order in entry.orders]
    return [(order.oid - FIRST_HELD_OID, order.wire.size, order.level) for order in orders]


def test_an_entry_is_held_with_its_requests_terms():
    harness, terms, trace = RiskHarness(), ManagedTerms("E1"), Trace("run")
    wires = [with_cloid(10, BREAKOUT[0]) | {"s": "1.239"}, sl(102, "1.23"), *ltc(*BREAKDOWN)]
    wires[0]["c"] = wires[0]["c"].replace("a", "A")
    decision = harness.decide_and_apply(wires, channel="v1", trace=trace, trigger_terms=terms)
    assert decision.held_oids == {item: ENTRY_OID + item for item in range(4)}
    first, second = harness.account.trigger_entries.values()
    assert (first.id, first.market, first.agent, first.channel) == (ENTRY_OID, "SOL", "bot", "v1")
    assert (first.trace, first.terms, first.orders[0].placed_ms) == (trace, terms, NOW_MS)
    assert (first.side, first.size, first.orders[0].wire.cloid) == (1, dec("1.23"), make_cloid(10))
    assert (second.side, second.trigger_px, harness.account.held_orders_made) == (-1, 95, 4)
    assert [first.orders[0].is_reached(dec(mark)) for mark in (104, 105)] == [False, True]
    assert [second.orders[0].is_reached(dec(mark)) for mark in (96, 95)] == [False, True]
    assert (decision.batches, harness.account.total.risk_usd) == ([], 0)


@pytest.mark.parametrize("side", [1, -1])
def test_an_entry_is_held_only_within_the_trade_cap_at_its_trigger(side):
    def build_wires(size):
        entry = sl(100 + 5 * side, size, is_buy=side > 0, reduce=False)
        return [entry, sl(100, size, is_buy=side < 0)]

    harness = RiskHarness()
    harness.realize_loss(20)
    assert harness.get_refusal(build_wires(5)) is None
    detail = (
        f"size 6.05 risks $30.25 or more from {100 + 5 * side} to the stop of 100, "
        "and the trade cap is $25.00"
    )
    expected = build_refusal("trade_risk_cap", detail, "30.25", 25, size=5)
    assert harness.get_refusal(build_wires("6.05")) == expected


def test_a_later_stop_or_target_joins_the_latest_entry_of_its_agent_and_side():
    harness = create_held_harness()
    harness.decide_and_apply(BREAKOUT)
    harness.decide_and_apply([*BREAKDOWN, *ltc(*BREAKOUT)])
    harness.decide_and_apply([tp(120), sl(103)])
    assert list_updates(harness) == [(9, "open"), (10, "open")]
    assert list_orders(harness)[2:6] == [
        (3, "1", 105),
        (4, "1", 102),
        (9, "1", 120),
        (10, "1", 103),
    ]
    detail = "nothing is held, and it does not fit the trigger entry: "
    assert harness.get_refusal([sl(106)]).detail.startswith(detail)
    for options in ({"agent": "other"}, {"managed": True}):
        refusal = harness.get_refusal([tp(120)], **options)
        assert (refusal.code, refusal.detail.startswith(detail)) == ("no_position", False)


def test_a_cancel_keeps_an_entrys_last_stop():
    harness = create_held_harness()
    harness.decide_and_apply([tp(120), with_cloid(10, sl(103))])
    cloid = make_cloid(10).replace("a", "A")
    assert harness.decide_and_apply(cancel_action(cloid)).held_cancels == [0]
    assert list_updates(harness) == [(4, "canceled")]
    detail = "this stop belongs to a trigger entry; modify it, or cancel the entry"
    assert harness.get_refusal(cancel_action(STOP_OID)) == build_refusal("stop_required", detail)
    assert harness.get_refusal_code(cancel_action(ENTRY_OID), agent="other") == "unknown_order"
    assert harness.get_refusal_code(cancel_action(ENTRY_OID, asset=2)) == "unknown_order"
    assert harness.decide_and_apply(cancel_action(STOP_OID, ENTRY_OID)).held_cancels == [0, 1]
    assert list_updates(harness) == [(1, "canceled"), (2, "canceled"), (3, "canceled")]
    assert (len(harness.account.ended_held_orders), list_orders(harness)) == (4, [])


def test_a_modify_assigns_a_new_oid_and_resizes_the_entrys_legs():
    harness = create_held_harness()
    harness.decide_and_apply([tp(120, "0.33")])
    harness.decide_and_apply(modify_action(ENTRY_OID, sl(106, "1.5", is_buy=True, reduce=False)))
    assert list_updates(harness) == [(4, "open"), (1, "canceled")]
    harness.decide_and_apply(modify_action(STOP_OID, sl(103, 2)))
    assert list_orders(harness) == [(4, "1.5", 106), (5, "2", 103), (3, "0.5", 120)]
    assert harness.get_refusal_code(modify_action(ENTRY_OID + 4, sl(107, 2))) == "stop_wrong_side"


def test_an_entry_fires_once_under_its_held_ids():
    harness = create_held_harness()
    [entry] = harness.account.trigger_entries.values()
    harness.set_mark(105)
    request = build_fired_request(entry, SOL, Caller("bot", harness.policy, "1"))
    decision = decide_request(harness.policy, harness.state, request, NOW_MS)
    assert [order.client_oid for order in decision.changes.orders] == [ENTRY_OID, STOP_OID]
    harness.change(decision.changes)
    assert list_updates(harness) == [(1, "triggered")]
    expected = build_refusal("request_expired", "the trigger entry was cancelled or modified")
    assert decide_request(harness.policy, harness.state, request, NOW_MS).refusal == expected
    with patch.object(trigger_entries, "ENDED_ORDERS_RETAINED", 1):
        harness.change(failed=[entry])
    assert list_updates(harness) == [(1, "rejected"), (2, "rejected")]
    assert list(harness.account.ended_held_orders) == [STOP_OID]


@pytest.mark.parametrize("event", [events.Halted("owner", True), events.Valued(dec(1), 0, True)])
def test_a_halt_or_lockout_cancels_every_held_entry(event):
    harness = create_held_harness()
    assert harness.account.ended_held_orders == {}
    harness.apply_event(event)
    assert list_updates(harness) == [(1, "canceled"), (2, "canceled")]


@pytest.mark.parametrize(
    ("side", "is_market", "limit_px", "expected_px"),
    [
        (1, True, 104, 105),
        (1, False, 104, 104),
        (1, False, 106, 105),
        (-1, False, 96, 96),
        (-1, False, 94, 95),
    ],
)
def test_a_limit_trigger_is_checked_at_the_better_of_its_prices(
    side, is_market, limit_px, expected_px
):
    trigger = {"isMarket": is_market, "triggerPx": str(100 + 5 * side), "tpsl": "sl"}
    entry = sl(size=9, is_buy=side > 0, reduce=False) | {
        "p": str(limit_px),
        "t": {"trigger": trigger},
    }
    refusal = RiskHarness().get_refusal([entry, sl(100, 9, is_buy=side < 0)])
    assert (refusal.code, refusal.seen) == ("trade_risk_cap", 9 * abs(expected_px - 100))


@pytest.mark.parametrize(
    ("oid", "wire", "detail"),
    [
        (ENTRY_OID, sl(95, reduce=False), "a modify cannot change an order's side"),
        (
            ENTRY_OID,
            sl(105, is_buy=True),
            "a modify cannot make a trigger entry a limit or reduce-only order; cancel it",
        ),
        (STOP_OID, tp(120), "a stop must remain a stop, and a target a target"),
        (ENTRY_OID, sl(105, 0, is_buy=True, reduce=False), "a trigger entry needs a size above 0"),
    ],
)
def test_a_modify_that_changes_a_held_orders_kind_is_explained(oid, wire, detail):
    assert create_held_harness().get_refusal(modify_action(oid, wire)).detail == detail


def test_a_resized_entry_scales_its_stop():
    harness = RiskHarness()
    harness.decide_and_apply([sl(105, 2, is_buy=True, reduce=False), sl(102, 2)])
    action = modify_action(ENTRY_OID, sl(105, 3, is_buy=True, reduce=False))
    (entry,) = harness.ask(action).changes.held
    assert ([held.wire.size for held in entry.orders], entry.size) == (["3", "3"], 3)
