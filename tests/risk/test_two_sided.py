"""Bids and asks in one market. SOL is at 100, and there are no fees unless a test sets them."""

import pytest

from gateway.model import events
from gateway.model.account import Leverage
from gateway.portfolio.exposure import get_gross_exposure_usd
from gateway.portfolio.margin import get_margin_top_up_usd
from gateway.portfolio.valuation import get_open_risk_usd
from gateway.protocol.actions import parse_action
from gateway.risk import opposite_orders
from tests.risk.harness import RiskHarness, bid, buy, create_long_harness, dec, ltc, offer, sell, sl
from tests.support.wire_orders import orders


def build_bid(size=1, price=98, stop=95):
    return [bid(price, size), sl(stop, size)]


def build_ask(size=1, price=102, stop=105):
    return [offer(price, size), sl(stop, size, is_buy=True)]


def describe_positions(harness):
    return [
        (position.side, position.held, position.pending)
        for position in harness.account.list_positions("SOL")
    ]


def test_a_fill_that_crosses_zero_is_split_with_its_fee():
    harness = create_long_harness().place(build_ask(4))
    harness.fill_order(2, price=102, fee=4)
    reduced, ended = harness.results
    assert (reduced.size, reduced.pnl_usd, reduced.cause, ended.pnl_usd) == (1, 1, "exit", 1)
    assert describe_positions(harness) == [(-1, 3, 0), (1, 0, 0)]
    assert (harness.describe_lots(2), harness.get_trade(2).entry_fees_usd) == (["3@105"], 3)
    assert (harness.account.total.day_pnl_usd, harness.account.external_positions) == (-2, {})


def test_a_partial_fill_that_only_closes_leaves_the_rest_of_the_entry():
    harness = create_long_harness(2).place(build_ask(3))
    harness.fill_order(2, 1, price=102)
    assert describe_positions(harness) == [(1, 1, 0), (-1, 0, 2)]
    assert get_open_risk_usd(harness.state) == 6  # 2 x 3 short, against 1 x 5 long


def test_a_losing_close_by_an_entry_blocks_entries_until_it_is_booked():
    harness = create_long_harness().place(build_ask(2))
    harness.end_order(2, final_size=2)
    assert harness.get_refusal_code(ltc(*build_bid())) == "market_busy"
    harness.fill_order(2, price=97)
    assert harness.get_refusal(ltc(*build_bid(8))).limit == 22  # the trade cap, less the $3 lost


def test_a_flip_cancels_the_native_algo_orders_of_the_old_side():
    harness = create_long_harness().place(build_ask(2))
    harness.apply_event(events.AlgoOrderChanged("SOL", 7, is_twap=True))
    harness.fill_order(2, price=102)
    assert (harness.book.side, harness.book.algo_orders[7].cancel_requested) == (-1, True)


def test_one_batch_is_judged_by_the_worse_side_of_each_market():
    legs = [*build_bid(5), *build_ask(4), *ltc(*build_bid(2), *build_ask(3))]
    harness = RiskHarness(max_portfolio_risk_usd=24).place(legs)
    assert get_open_risk_usd(harness.state) == 15 + 9
    assert get_gross_exposure_usd(harness.state) == 500 + 306
    assert RiskHarness(max_portfolio_risk_usd=23).get_refusal_code(legs) == "portfolio_risk_cap"


@pytest.mark.parametrize(
    ("limit", "code", "max_size"),
    [
        ({"max_portfolio_risk_usd": 15}, "market_risk_cap", 5),
        ({"max_account_leverage": "0.51"}, "account_leverage_cap", 5),
        ({"max_position_notional_usd": 510}, "notional_cap", 5),
    ],
)
def test_each_side_may_use_a_whole_limit(limit, code, max_size):
    harness = RiskHarness(**limit).place(build_bid(5))
    assert harness.get_refusal(build_ask(max_size)) is None
    refusal = harness.get_refusal(build_ask(max_size + dec("0.01")))
    assert refusal.code in (code, "portfolio_risk_cap")
    assert refusal.would_pass == {"size": max_size}


@pytest.mark.parametrize(
    "limit", [{"max_portfolio_risk_usd": 14}, {"max_account_leverage": "0.49"}]
)
def test_no_entry_passes_while_the_other_side_exceeds_a_limit(limit):
    harness = RiskHarness().place(build_bid(5))
    assert harness.get_refusal(build_ask()) is None
    assert harness.get_refusal(build_ask(), own=limit) is not None


def test_both_sides_belong_to_one_agent():
    harness = RiskHarness().place(build_bid())
    assert harness.get_refusal_code(build_ask(), agent="other") == "market_taken"


@pytest.mark.parametrize("own", [None, {"approval": {"mode": "copilot"}}])
def test_a_resting_order_against_the_position_passes_a_halt_as_an_exit(own):
    harness = create_long_harness().place(build_ask(2, 104, 107))
    harness.apply_event(events.Halted("owner", halted=True))
    order = harness.ask(build_ask(3), own=own).placed[0]
    assert (order.role, order.size, order.is_made_reduce_only) == ("exit", 1, True)


def test_a_market_order_in_a_two_sided_market_is_an_exit():
    harness = create_long_harness().place(build_ask(2))
    assert harness.ask([sell()]).placed[0].role == "exit"


def test_a_managed_exit_does_not_displace_a_resting_one():
    exit_order = offer(104, 2) | {"r": True}
    harness = create_long_harness(3).place([exit_order], managed=True)
    assert harness.get_refusal([offer(105, 1) | {"r": True}], managed=True) is None
    assert str(harness.get_refusal([exit_order], managed=True)) == (
        "backstay: no_position: resting orders already close 2 of the 3 SOL held; "
        "cancel one, or exit at the market"
    )


def test_the_modifies_of_one_request_share_the_caps():
    harness = RiskHarness(max_portfolio_risk_usd=10).place([*build_bid(), *build_bid()])
    modifies = [{"oid": oid, "order": bid(98, 2)} for oid in (100, 102)]
    decision = harness.ask({"type": "batchModify", "modifies": modifies})
    assert (list(decision.cancelled), list(decision.refused)) == ([0], [1])


def test_an_entry_is_refused_only_if_it_would_cancel_a_converted_exit():
    harness = create_long_harness(2).place([offer(104, 1)])
    harness.place(build_ask(2, 106, 109))
    assert harness.ask(build_ask(1, 103)).placed[0].role == "entry"
    harness.place(build_ask(1, 103))
    assert str(harness.get_refusal(build_ask(1, 102))) == (
        "backstay: direction_conflict: this would close the SOL long before the reduce-only "
        "order at 104, which the exchange would then cancel; modify or cancel that order first"
    )


def test_a_lower_leverage_is_planned_only_with_the_margin_for_it():
    harness = RiskHarness(stops={"mode": "manage"}, max_account_leverage=20).place([buy()])
    assert harness.ask([bid(80)]).leverage_first["SOL"].leverage == 6  # 90 x 5/6 / 0.99 < 76
    # 100 / 6, less the 10 that the position has, plus 0.5% of its value
    assert get_margin_top_up_usd(harness.state, "SOL", Leverage(6, is_cross=False)) == dec("7.17")
    harness.account.cash_usd = harness.account.peak_usd = dec(-75)  # equity is 25
    assert harness.get_refusal_code([bid(80)]) == "stop_past_liquidation"


def test_the_leverage_is_not_lowered_while_an_entry_is_in_flight():
    harness = RiskHarness(stops={"mode": "manage"})
    harness.decide_and_apply([buy()])
    assert harness.get_refusal_code([bid(80)]) == "market_busy"


@pytest.mark.parametrize(
    ("price", "tif", "mid", "expected"),
    [
        ("100.5", "Gtc", None, True),
        (100, "Gtc", None, False),
        ("100.5", "Gtc", "100.6", False),
        (99, "Alo", None, True),
        (101, "Ioc", None, False),
        (101, "Gtc", "unquoted", False),
        (99, "Alo", "unquoted", True),
    ],
)
def test_an_order_against_the_position_is_passive_if_it_will_rest(price, tif, mid, expected):
    harness = create_long_harness()
    if mid == "unquoted":
        harness.state.markets.quotes.clear()
    else:
        harness.set_mark(100, mid=mid)
    (wire,) = parse_action(orders(offer(price) | {"t": {"limit": {"tif": tif}}})).orders
    assert opposite_orders.is_passive(harness, wire, harness.book) is expected


def test_the_uncommitted_size_is_net_of_the_orders_that_fill_first():
    harness = create_long_harness(5, 96).place([offer(104)]).place([offer(103)])
    assert opposite_orders.find_farthest_converted_exit(harness.book).price == 104
    harness.place(build_ask(4, "106.5", 109))
    for price, expected in ((101, 3), (106, 3), ("106.5", -1)):
        assert (
            opposite_orders.get_uncommitted_size(harness.account, harness.book, dec(price))
            == expected
        )
    harness.end_order(4, final_size=2)  # reported, and not yet booked
    assert opposite_orders.get_reported_size(harness.account, harness.book) == 3
    harness.request_cancel(2)
    assert opposite_orders.find_farthest_converted_exit(harness.book).price == 103


@pytest.mark.parametrize(("size", "expected"), [(1, "exit"), ("1.01", "entry")])
def test_a_batchs_passive_orders_are_exits_only_if_they_all_fit(size, expected):
    harness = create_long_harness(2, stops={"mode": "manage"})
    placed = harness.ask([*ltc(bid()), offer(103), offer(104, size)]).placed
    assert (placed[1].role, placed[2].role) == (expected, expected)


@pytest.mark.parametrize(
    ("prices", "expected"),
    [
        ((103, 102), "exit"),
        ((104, 102), "exit"),
        (("104.5", 102), "entry"),
        ((103, 104), "entry"),
    ],
)
def test_a_batchs_earlier_entries_count_against_a_converted_exit(prices, expected):
    harness = create_long_harness(2).place([offer(104, 1)]).place(build_ask(2, 106, 109))
    wires = [
        *ltc(*build_ask(1, 101)),
        *(wire for price in prices for wire in build_ask(1, price, 109)),
    ]
    decision = harness.ask(wires)  # a refused batch is decided again, as exits
    assert (decision.placed[2].role, decision.refused) == (expected, {})


def test_an_entry_is_refused_against_an_opposite_one_in_flight_but_not_a_resting_one():
    harness = RiskHarness()
    harness.decide_and_apply(build_ask())
    assert harness.get_refusal([buy(), sl()]) is None
    harness.decide_and_apply([buy(), sl()])
    assert harness.get_refusal_code([sell(), sl(105, is_buy=True)]) == "direction_conflict"


def test_each_side_is_found_by_its_orders_and_trades():
    harness = create_long_harness().place(build_ask(2))
    account, (first, second) = harness.account, harness.account.list_positions("SOL")
    assert [account.find_trade_position("SOL", name) for name in ("T1", "T2", "T3")] == [
        first,
        second,
        None,
    ]
    assert account.find_order_position("SOL", "0x0") is None
    harness.change(close=[("SOL", "T2")])
    assert second.trades["T2"].close_requested


def test_the_other_sides_trades_fix_the_markets_leverage():
    harness = RiskHarness()
    harness.place(build_bid())
    harness.set_leverage(5)
    assert harness.ask(build_ask()).leverage_first == {}
