"""The PnL of a close of trades that were entered at 100."""

from gateway.execution.realised_pnl import RealisedPnlMeter
from gateway.model import events
from tests.execution.harness import SIDES
from tests.risk.harness import (
    NOW_MS,
    RiskHarness,
    create_long_harness,
    create_short_harness,
    dec,
    long,
)


def create_trades():
    """Two longs of size 2, each with an entry fee of 1, and funding of -0.3."""
    harness = RiskHarness(fee="0.001").place(long(2)).place(long(2))
    trades = [harness.get_trade(1), harness.get_trade(2)]
    for trade in trades:
        trade.entry_fees_usd, trade.funding_usd = dec(1), dec("-0.3")
    return harness, trades


def test_an_unbooked_fill_is_spread_over_the_trades():
    _, trades = create_trades()
    meter = RealisedPnlMeter(trades)
    for size, expected in (("0.5", "4.70"), (3, "28.17")):  # 10 - 0.5 - 0.11 for each unit
        assert meter.compute_pnl_usd(trades, dec(size), dec(110)) == dec(expected)
    assert meter.compute_pnl_usd(trades, dec(3), None) == 0


def test_booked_fills_add_up_and_only_a_closed_trade_has_its_funding():
    harness, trades = create_trades()
    meter = RealisedPnlMeter(trades)
    harness.fill_order(1, 2, 110, fee="0.2")
    harness.fill_order(3, 1, 104, fee="0.1")
    assert meter.compute_pnl_usd(trades, dec(3), dec(108)) == dec("21.9")  # 18.5 + 3.4


@SIDES
def test_a_closes_pnl_includes_its_fees_and_its_unbooked_fill(side):
    harness = (create_long_harness if side > 0 else create_short_harness)(4, fee="0.001")
    trades, price = [harness.get_trade()], dec(100 + 3 * side)
    trades[0].entry_fees_usd, meter = dec(2), RealisedPnlMeter(trades)
    harness.apply_event(events.Funded("funding", NOW_MS, "SOL", dec(-1)))
    harness.fill_order(1, 1, price, fee="0.25")
    assert meter.compute_pnl_usd(trades, dec(1), price) == dec("2.25")
    assert meter.compute_pnl_usd(trades, dec(3), price) == round(dec("7.25") - price / 500, 2)
    meter = RealisedPnlMeter(trades)
    harness.fill_order(1, 3, price)
    assert meter.compute_pnl_usd(trades, dec(3), price) == dec("6.5")
