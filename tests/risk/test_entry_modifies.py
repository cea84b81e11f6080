"""Modifies of resting entries: an attached stop, and the totals of several in one request."""

import pytest

from gateway.portfolio.trade_totals import SideTotals, TradeTotals
from tests.risk.harness import (
    RiskHarness,
    bid,
    build_refusal,
    create_resting_harness,
    dec,
    offer,
    sl,
    tp,
)
from tests.support.wire_orders import MANAGE, modify_action


def replace_entry(harness, wire):
    """Return the stop of the entry `wire` that inherits a stop at 85.5, which the gateway chose."""
    stop = sl("85.5", wire["s"])
    return harness.ask([wire, stop], attached_stop_items=frozenset([1])).placed[1]


@pytest.mark.parametrize(
    ("price", "size", "expected"), [(98, 2, "85.5"), ("98.001", 2, "93.101"), (88, 2, "85.5")]
)
def test_an_attached_stop_follows_its_entry_only_past_the_cap(price, size, expected):
    stop = replace_entry(RiskHarness(MANAGE, max_leverage=2), bid(price, size))
    assert (stop.level, stop.by_gateway) == (dec(expected), True)


def test_a_modify_keeps_the_stop_attached_only_if_the_gateway_chose_it():
    attached, own = RiskHarness(MANAGE).place([bid(98)]), create_resting_harness(tp())
    managed = RiskHarness().place([bid(98), sl(95)], managed=True)
    for harness, fields, expected in (
        (attached, {}, True),
        (own, {}, False),
        (managed, {"managed": True}, False),
    ):
        stop = harness.ask(modify_action(100, bid(99)), **fields).deferred[1]
        assert stop.is_attached_stop is expected


def test_an_attached_stop_moves_with_a_modify_that_would_pass_the_cap():
    harness = RiskHarness(MANAGE)
    harness.set_leverage(2, by_caller=True)
    harness.place([bid(90, 2)])
    assert harness.get_refusal(modify_action(100, bid(99, 2))) is None


def test_an_entry_cannot_move_past_its_attached_stop():
    harness = RiskHarness(MANAGE).place([bid(98)])
    detail = (
        "the entry's stop at 93.1 cannot move further away; cancel the entry, and place a new one"
    )
    expected = build_refusal("stop_wrong_side", detail, "93.1", "92.907")
    assert harness.get_refusal(modify_action(100, bid(93))) == expected
    assert harness.get_refusal(modify_action(100, bid(98, 9))).code == "trade_risk_cap"
    assert create_resting_harness().get_refusal(modify_action(100, bid(94))).would_pass


@pytest.mark.parametrize(
    ("limit", "max_size"),
    [
        ({"max_portfolio_risk_usd": 20}, 4),  # the first now risks 2 x 4, and the second 3 a unit
        ({"max_position_notional_usd": 500}, 3),
        ({"max_account_leverage": "0.6"}, 4),
    ],
)
def test_a_later_modify_gets_what_an_earlier_one_leaves(limit, max_size):
    harness = RiskHarness(**limit).place([bid(98), sl(95), bid(98), sl(95)])
    for size, expected in ((max_size, []), (max_size + dec("0.01"), [1])):
        assert (
            list(harness.ask(modify_action(100, bid(99, 2), 102, bid(98, size))).refused)
            == expected
        )


def test_the_totals_of_a_side_add_up():
    harness, totals = RiskHarness(fee="0.001"), TradeTotals()
    harness.place([offer(102, 2), sl(105, 2, is_buy=True), offer(104, 3), sl(108, 3, is_buy=True)])
    for trade in (trades := list(harness.book.trades.values())):
        totals.add_trade(harness.state, trade)
    figures = map(dec, (5, "19.05", 516, 516, "0.516", 108))
    assert totals == TradeTotals(trades, {("SOL", -1): SideTotals("SOL", -1, *figures)})


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ([sl("95.5")], "95.5"),
        ([sl(97), sl(96)], 97),
        ([sl(94)], None),
        ([sl(97, "0.5")], None),
        ([sl(98)], None),  # it could trigger before the entry fills
    ],
)
def test_a_tighter_stop_of_a_resting_entry_is_remembered_once_it_is_sent(stops, expected):
    harness = create_resting_harness()
    for stop in stops:
        harness.change(harness.ask([stop], trade="T1").changes)
    assert harness.get_trade().requested_stop_px == dec(expected)
