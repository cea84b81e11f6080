"""Merged slices, margin and loss headroom, loss limits, and a reset of the limits' usage."""

import pytest
from msgspec.structs import replace

from gateway.common.clock import MINUTE_MS, format_time_ms, get_week_end_ms
from gateway.model import events
from gateway.model.account import LimitUsage
from gateway.model.rejection import Code
from gateway.model.request import Caller, Slice
from gateway.model.risk_math import Costs
from gateway.model.trade import Trade
from gateway.portfolio.exposure import get_gross_exposure_usd
from gateway.portfolio.headroom import get_daily_headroom, get_free_margin_usd
from gateway.portfolio.slices import merge_ended_slice
from tests.risk.harness import (
    NOW_MS,
    RiskHarness,
    bid,
    build_refusal,
    create_long_harness,
    dec,
    long,
    ltc,
    sl,
)
from tests.support.wire_orders import build_policy

AMOUNTS = ("cost_usd", "entry_fees_usd", "exit_fees_usd", "proceeds_usd", "funding_usd")


def build_slice(index, filled, price, entry_id="E1"):
    prices, amounts = map(dec, (price, 0, price - 10)), dict.fromkeys(AMOUNTS, dec(filled))
    trade = Trade(f"T{index}", "SOL", "bot", 1, *prices, Costs(0, 0), NOW_MS, dec(0), **amounts)
    return replace(trade, filled=dec(filled), slice=Slice(entry_id, index))


def test_an_entrys_slices_end_as_one_trade_at_their_weighted_prices():
    first, second, third = build_slice(0, 2, 100), build_slice(1, 4, 101), build_slice(2, 3, 104)
    unrelated = [build_slice(0, 1, 50, "E2"), replace(first, slice=None)]
    assert merge_ended_slice(third, [*unrelated, second, first]) is None
    assert merge_ended_slice(first, [second]) is None
    assert merge_ended_slice(second, unrelated) == replace(
        build_slice(0, 9, 100),
        limit_px=dec("101.7777777778"),
        first_stop_px=dec("91.7777777778"),
        merged_ids=("T2", "T1"),
    )


def test_a_slice_that_never_filled_ends_with_the_earlier_ones():
    filled, unfilled = build_slice(0, 2, 100), build_slice(1, 0, 100)
    assert merge_ended_slice(unfilled, []) is None
    assert merge_ended_slice(filled, [unfilled]) is None
    assert merge_ended_slice(unfilled, []) is filled


@pytest.mark.parametrize(("cross", "expected_usd"), [(False, "970.2"), (True, "988.2")])
def test_free_margin_excludes_held_and_resting_margin(cross, expected_usd):
    harness = RiskHarness(margin_mode="either")
    harness.set_leverage(10, cross=cross, by_caller=True)
    harness.place(long(2)).place([bid(), sl()])
    harness.account.cash_usd = dec(800)
    harness.set_mark(110)
    assert get_free_margin_usd(harness.state) == dec(expected_usd)


def test_without_a_quote_exposure_is_valued_at_the_entry_prices():
    harness = create_long_harness(2).place([bid(), sl()])
    del harness.state.markets.quotes["SOL"]
    assert get_gross_exposure_usd(harness.state) == 298


def test_the_daily_headroom_is_the_tighter_of_the_accounts_and_the_agents():
    harness = RiskHarness(max_daily_loss_usd=100)
    harness.realize_loss(4)
    harness.realize_loss(3, agent="other")
    harness.place(long()).place(ltc(*long(2)), agent="other")

    def get_headroom(**keys):
        caller = Caller("bot", build_policy(*harness.layers, keys), "1")
        return get_daily_headroom(harness.policy, harness.state, caller, NOW_MS)

    assert get_headroom() == (78, Code.DAILY_LOSS_CAP)
    assert get_headroom(max_daily_loss_usd=50) == (41, Code.DAILY_LOSS_CAP)
    assert get_headroom(max_weekly_loss_usd=40) == (31, Code.WEEKLY_LOSS_CAP)


def test_the_weekly_loss_limit_refuses_until_monday():
    harness = RiskHarness(max_weekly_loss_usd=5)
    harness.realize_loss(5)
    detail = "$5.00 was lost this week, and the limit is $5.00; wait for Monday 00:00 UTC"
    expected = build_refusal("weekly_loss_cap", detail, 5, 5)
    assert harness.get_refusal(long()) == replace(expected, until_ms=get_week_end_ms(NOW_MS))


def test_a_loss_streak_pauses_from_its_last_loss():
    harness = RiskHarness()
    for _ in range(3):
        harness.advance_clock(1000)
        harness.realize_loss(1)
    own = {"max_consecutive_losses": {"count": 2, "pause_minutes": 1}}
    until_ms = harness.now_ms + MINUTE_MS
    detail = (
        f"3 trades in a row lost, and the limit is 2; the pause ends at {format_time_ms(until_ms)}"
    )
    expected = replace(build_refusal("consecutive_losses", detail, 3, 2), until_ms=until_ms)
    assert harness.get_refusal(long(), own=own) == expected
    harness.advance_clock(MINUTE_MS)
    assert harness.get_refusal(long(), own=own) is None


def test_a_reset_clears_the_limits_usage_and_keeps_the_open_risk():
    harness = create_long_harness()
    harness.realize_loss(4)
    harness.apply_event(events.CapChosen("bot", dec(50)))
    harness.apply_event(events.Signed(None, NOW_MS, 0, 1))
    harness.apply_event(events.Unlocked("owner", dec(900), is_reset=True))
    account = harness.account
    assert (account.total, account.agents) == (LimitUsage(5), {"bot": LimitUsage(5)})
    assert (account.chosen_cap_usd, account.cap_chosen_ms, account.hourly_actions) == (None, 0, {})


def test_recorded_marks_update_only_their_own_markets():
    harness = create_long_harness()
    harness.apply_event(events.Valued(dec(1000), 0, marks={"LTC": dec(7)}))
    assert harness.account.last_prices == {"SOL": 100, "LTC": 7}
    harness.apply_event(events.Rebased("", "standard", dec(900), dec(900), {"SOL": dec(1)}))
    assert harness.account.last_prices == {"SOL": 100, "LTC": 7}


def test_an_agents_share_of_funding_keeps_its_cents():
    harness = create_long_harness()
    harness.apply_event(events.Funded("funding", NOW_MS, "SOL", dec("-0.25")))
    assert harness.account.agents["bot"].day_pnl_usd == dec("-0.25")
