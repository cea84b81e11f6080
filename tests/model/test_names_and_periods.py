"""Market spellings, calendar periods, trading hours and other small values of the model."""

from decimal import Decimal

import pytest
from pydantic import ValidationError

from gateway.common.clock import DAY_MS, get_week_end_ms
from gateway.model.account import CLOCK_SLACK_MS, LimitUsage
from gateway.model.calendar import Calendar, EconomicEvent, merge_intervals
from gateway.model.market_names import guess_market_name
from gateway.model.policy import Policy, TradingHours
from gateway.model.price_source import get_source_group


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("kPEPE-PERP", "kPEPE"),
        ("KAS", "KAS"),
        ("kas", "KAS"),
        ("$btc.", "BTC"),
        ("LinkUSD", "LINK"),
    ],
)
def test_a_name_is_guessed_in_the_exchanges_letter_case(text, name):
    assert guess_market_name(text) == name


def test_intervals_are_joined_where_they_touch_and_empty_ones_dropped():
    intervals = [(20, 30), (1, 2), (5, 6), (10, 20), (22, 25), (40, 40), (28, 35)]
    assert merge_intervals(intervals) == [(1, 2), (5, 6), (10, 35)]


def test_an_event_is_listed_until_it_ends_and_coverage_from_its_start():
    events = [EconomicEvent(0, "A", "USD", "high", 10), EconomicEvent(10, "B", "USD", "high")]
    calendar = Calendar(events, [(5, 20)])
    assert (calendar.list_events(9, 10), calendar.list_events(10, 10)) == (events, events[1:])
    assert [calendar.get_coverage_end_ms(now_ms) for now_ms in (4, 5)] == [None, 20]


def test_trading_hours_accept_day_names_and_refuse_an_empty_period():
    assert TradingHours(days=["Monday", " TUE"]).days == ("mon", "tue")
    for keys, message in (
        ({"days": ["monsoon"]}, "Input should be"),
        ({"days": [1]}, "Input should be"),
        ({"to": "25:00"}, "Value error, must be a time of day from 00:00 to 24:00 "),
        ({"to": "00:00"}, "Value error, `from` must differ from `to`, and be before 24:00 "),
    ):
        with pytest.raises(ValidationError, match=message):
            TradingHours.model_validate(keys)


def test_a_policy_names_each_market_once():
    with pytest.raises(ValidationError, match="error, names one market twice "):
        Policy.model_validate({"markets": {"BTC": {}, "btc": {}}})


def test_real_candle_sources_form_one_group():
    assert get_source_group("imported") == ("mainnet", "imported")
    assert get_source_group("paper") == ("paper",)


@pytest.mark.parametrize(
    ("age_ms", "expected_usd"), [(CLOCK_SLACK_MS, -5), (CLOCK_SLACK_MS + 1, 0)]
)
def test_a_fill_from_before_a_new_day_and_week_counts_only_within_the_clock_slack(
    age_ms, expected_usd
):
    usage, monday_ms = LimitUsage(), get_week_end_ms(20_000 * DAY_MS)
    usage.add_day_pnl(Decimal(-1), monday_ms - 1, monday_ms - 1)
    usage.add_day_pnl(Decimal(-5), monday_ms - age_ms, monday_ms)
    assert (usage.day_pnl_usd, usage.get_week_pnl_usd(monday_ms)) == (expected_usd, expected_usd)
