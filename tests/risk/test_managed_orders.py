"""The checks on orders that the gateway sizes."""

import pytest

from gateway.model.rejection import Code
from gateway.model.request import Slice
from gateway.risk.checks import managed_orders
from tests.risk.harness import (
    SOL,
    RiskHarness,
    build_refusal,
    create_long_harness,
    create_resting_harness,
    dec,
    long,
)
from tests.risk.spot_harness import OUTCOME, SpotHarness, buy

SIDES = pytest.mark.parametrize("side", [1, -1])


def test_an_entry_needs_margin_for_its_size_and_fee():
    harness = RiskHarness(fee="0.001")
    decision = harness.ask(long(2, price=100))
    assert managed_orders.check_free_margin(harness.state, SOL, decision) is None
    harness.account.cash_usd = dec("10.333")
    detail = "this needs $20.61 of margin at 10x, and $10.33 is free"
    expected = build_refusal("notional_cap", detail, "20.61", "10.33", size=1)
    assert managed_orders.check_free_margin(harness.state, SOL, decision) == expected
    assert managed_orders.get_entry_leverage(harness.state, decision, "BTC") is None


@pytest.mark.parametrize(
    ("code", "period", "name", "end"),
    [
        (Code.DAILY_LOSS_CAP, "today's", "daily", "00:00 UTC"),
        (Code.WEEKLY_LOSS_CAP, "this week's", "weekly", "Monday 00:00 UTC"),
    ],
)
def test_a_trades_risk_must_fit_the_loss_limits_headroom(code, period, name, end):
    trade = create_long_harness("1.11", "95.1").get_trade()
    assert managed_orders.check_daily_headroom(trade, dec("5.439"), code) is None
    detail = (
        f"after {period} losses and the open risk, the {name} loss limit leaves $5.43; "
        f"tighten a stop, or wait for {end}"
    )
    expected = build_refusal(code, detail, "5.44", "5.43")
    assert managed_orders.check_daily_headroom(trade, dec("5.438"), code) == expected


@SIDES
def test_an_entry_price_past_the_band_is_a_breakout(side):
    policy, edge_px, entry_px = RiskHarness().policy, 100 + dec("0.5") * side, dec(100 + side)
    assert managed_orders.check_breakout(policy, SOL, side, edge_px, dec(100)) is None
    detail = (
        f"the market is at 100, so an entry at {entry_px} would fill at once; "
        "set `keep_resting` to enter when the mark reaches that price"
    )
    expected = build_refusal("entry_deviation", detail, entry_px, edge_px)
    assert managed_orders.check_breakout(policy, SOL, side, entry_px, dec(100)) == expected


@pytest.mark.parametrize(
    ("kind", "code", "word", "valid_px"),
    [("stop", "stop_wrong_side", "below", "97.9"), ("target", "bad_request", "above", "98.1")],
)
def test_a_resting_entrys_levels_are_measured_from_its_limit(kind, code, word, valid_px):
    harness = create_resting_harness()
    trade, quote = harness.get_trade(), harness.state.markets.quotes["SOL"]
    assert managed_orders.check_level_side(trade, dec(valid_px), kind, quote) is None
    detail = f"the {kind} at 98 must be {word} the price of 98; to leave now, use close_trade"
    expected = build_refusal(code, detail, 98, 98)
    assert managed_orders.check_level_side(trade, dec(98), kind, quote) == expected


def test_an_entrys_later_slice_is_not_another_trade_of_the_day():
    harness = create_long_harness(max_trades_per_day=2)
    harness.place(long(), slice=Slice("E1"))
    assert harness.get_refusal_code(long(), slice=Slice("E2")) == "daily_trade_cap"
    harness.place(long(), slice=Slice("E1", 1, is_counted=False))
    assert (harness.get_trade(3).slice.index, harness.account.total.day_trades) == (1, 2)


def test_a_holding_is_an_open_position_until_it_is_dust():
    harness, wires = (
        SpotHarness(max_open_positions=1).buy_tokens(),
        [buy(20, "0.5", market=OUTCOME)],
    )
    assert harness.get_refusal_code(wires) == "open_position_cap"
    harness.get_holding().is_dust = True
    assert harness.get_refusal(wires) is None
