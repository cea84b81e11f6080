"""Which orders of a batch are trigger entries, and what a decision says about its request."""

import pytest

from gateway.protocol.actions import Builder, Priority, parse_action
from gateway.risk.bracket_builder import OptionalFees
from gateway.risk.checks.managed_orders import check_level_side
from gateway.risk.engine import find_refused_market
from tests.risk.harness import (
    RiskHarness,
    bid,
    create_long_harness,
    create_resting_harness,
    dec,
    long,
    ltc,
    offer,
    sl,
)
from tests.support.wire_orders import MANAGE, cancel_action, modify_action, orders

SELL_TRIGGER, BUY_TRIGGER = sl(95, reduce=False), sl(105, is_buy=True, reduce=False)


@pytest.mark.parametrize(
    ("is_long", "wires", "is_held"),
    [
        (False, [SELL_TRIGGER], True),
        (False, [bid(), SELL_TRIGGER], False),
        (False, [offer(), SELL_TRIGGER], True),
        (False, [*ltc(bid()), SELL_TRIGGER], True),
        (False, [BUY_TRIGGER, SELL_TRIGGER], True),
        (True, [SELL_TRIGGER], False),
        (True, [SELL_TRIGGER, sl(94)], False),
        (True, [SELL_TRIGGER, sl(98, is_buy=True)], True),
        (True, [BUY_TRIGGER], True),
    ],
)
def test_a_trigger_without_reduce_only_is_an_entry_unless_it_protects_one(is_long, wires, is_held):
    harness = create_long_harness(stop=94, **MANAGE) if is_long else RiskHarness(MANAGE)
    decision = harness.ask(wires)
    assert (bool(decision.changes.held), decision.refused) == (is_held, {})


def test_a_refusal_is_attributed_to_the_market_of_its_item():
    harness = create_long_harness()
    for wires, expected in (
        ([sl(96)], None),
        ([sl(96), *ltc(sl(96))], "LTC"),
        ([sl(96) | {"a": 9}], None),
    ):
        action = parse_action(orders(*wires))
        assert find_refused_market(harness.state, action, harness.ask(wires)) == expected
    wires = [*long(), *ltc(*long(9))]
    assert (
        find_refused_market(harness.state, parse_action(orders(*wires)), harness.ask(wires))
        == "LTC"
    )


def test_only_a_cancel_of_entries_can_wait():
    harness = create_long_harness().place([offer(104) | {"r": True}])
    assert not harness.ask([sl(96)]).can_wait
    assert not harness.ask(modify_action(102, offer(105))).can_wait
    assert create_resting_harness().ask(cancel_action(100)).can_wait


def test_the_optional_fees_add_up():
    builder, priority = Builder("0x1", 10), Priority(300)
    rates = [
        OptionalFees(*fees).rate
        for fees in ((builder, None), (None, priority), (builder, priority))
    ]
    assert rates == [dec("0.0001"), dec("0.000003"), dec("0.000103")]


def test_a_held_trades_stop_is_measured_from_the_mark():
    harness = create_long_harness()
    trade, quote = harness.get_trade(), harness.state.markets.quotes["SOL"]
    assert check_level_side(trade, dec("100.1"), "stop", quote).limit == 100
    assert check_level_side(trade, dec("100.1"), "stop", None) is None


def test_a_paused_agent_is_told_that_exits_work():
    harness = RiskHarness()
    harness.change(paused={"bot": True})
    assert harness.get_refusal(long()).detail == "the owner has paused this agent; exits still work"
