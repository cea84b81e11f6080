"""The order book that exits trade against, and the exit cost of the other markets."""

from gateway.portfolio.exit_books import get_exit_book, update_exit_books
from tests.risk.harness import RiskHarness, bid, dec, long, ltc, short, sl
from tests.risk.test_size_limits import build_bracket, set_depth


def test_the_accounts_resting_orders_are_left_out_once_for_each_book():
    harness = (
        RiskHarness().place([bid(99, 1), sl(97, 1), bid(99, 2), sl(97, 2)]).place(ltc(*long()))
    )
    harness.decide_and_apply(long(1, 97, 100))
    state, books = harness.state, harness.state.markets.book_depths
    set_depth(harness, 4)
    assert get_exit_book(state, "SOL") is books["SOL"]
    update_exit_books(state)
    book = get_exit_book(state, "SOL")
    assert book.estimate_impact_usd(-1, dec(13)) == 4 * 0 + 1 * 1 + 4 * 2 + 4 * 3
    update_exit_books(state)
    assert (get_exit_book(state, "SOL"), get_exit_book(state, "LTC")) == (book, None)
    set_depth(harness, 4)
    set_depth(harness, 4, "LTC")
    assert get_exit_book(state, "SOL") is books["SOL"]
    update_exit_books(state)
    assert get_exit_book(state, "SOL") not in (book, books["SOL"])
    assert get_exit_book(state, "LTC") is books["LTC"]


def test_an_entry_does_not_count_on_the_accounts_own_bid():
    harness = RiskHarness().place(build_bracket(2, 99))
    set_depth(harness, 2)
    assert harness.get_refusal(build_bracket(2, 99)) is None
    update_exit_books(harness.state)
    assert harness.get_refusal_code(build_bracket(2, 99)) == "market_depth"


def test_a_batchs_other_markets_use_the_accounts_exit_budget():
    harness = RiskHarness(max_portfolio_risk_pct=2).place(ltc(*long(2, 98)))
    set_depth(harness, 1, "LTC")
    set_depth(harness, 1)
    # LTC risks 4 + 4 + 4, and closing its 4 slips 6. That leaves 12 of 1.5 x 20.
    wires = [*ltc(*build_bracket(1, 96), *build_bracket(1, 96)), *build_bracket(4, 98)]
    assert harness.get_refusal(wires).detail == (
        "SOL: at the current depth, closing 4 SOL at its stops would lose $14.00, and the limit is "
        "$12.00, 1.5 times the portfolio cap, less the exit cost of the other markets; "
        "size 3 would pass"
    )


def test_a_shorts_slippage_scales_with_its_stop_and_each_market_has_its_allowance():
    harness = RiskHarness(max_leverage=2, max_risk_per_trade_usd=99)
    set_depth(harness, "0.1")  # closing 2 slips 4.5 in the book, and 10 beyond it
    own = {"stops": {"slippage_allowance_pct": 1}}
    refusal = harness.get_refusal(short(2, 110), own=own)
    assert refusal.seen == dec("35.95")  # 20 + 14.5 x 110 / 100; the allowance cancels out
