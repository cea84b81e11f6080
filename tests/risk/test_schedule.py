from datetime import datetime

import pytest

from gateway.common.clock import DAY_MS, HOUR_MS, MINUTE_MS
from gateway.model.calendar import Calendar, EconomicEvent, ExchangeHours, SourceStatus
from gateway.model.rejection import Code
from gateway.risk.checks.schedule import find_closed_window, has_schedule
from tests.risk.harness import NOW_MS, SOL, RiskHarness, create_long_harness, long, sell

BLACKOUT = {"impact": "high", "before_minutes": 30, "after_minutes": 15}
NEW_YORK = {
    "timezone": "America/New_York",
    "days": ["mon", "tue", "wed", "thu", "fri"],
    "from": "09:30",
    "to": "16:00",
}


def parse_ms(text):
    return int(datetime.fromisoformat(f"{text}Z").timestamp() * 1000)


def build_event(minutes, impact="high", currency="USD", **fields):
    return EconomicEvent(NOW_MS + minutes * MINUTE_MS, "CPI", currency, impact, **fields)


def set_events(harness, *events):
    harness.state.calendar = Calendar(list(events), [(NOW_MS - DAY_MS, NOW_MS + 9 * DAY_MS)])
    return harness


def get_refusal_at(harness, now_ms, **options):
    harness.advance_clock(now_ms - harness.now_ms)
    return harness.get_refusal(long(), **options)


@pytest.mark.parametrize(
    ("offset_ms", "is_refused"),
    [(-30 * MINUTE_MS - 1, False), (-30 * MINUTE_MS, True), (15 * MINUTE_MS - 1, True),
     (15 * MINUTE_MS, False)],
)  # fmt: skip
def test_blackout_bounds(offset_ms, is_refused):
    harness = set_events(RiskHarness(blackout=BLACKOUT), build_event(60))
    refusal = get_refusal_at(harness, NOW_MS + HOUR_MS + offset_ms)
    assert (refusal is not None) == is_refused


def test_blackout_names_its_event_and_the_end_of_overlapping_windows():
    events = build_event(10), build_event(55), build_event(101)
    refusal = set_events(RiskHarness(blackout=BLACKOUT), *events).get_refusal(long())
    assert (refusal.code, refusal.until_ms) == (Code.BLACKOUT, NOW_MS + 70 * MINUTE_MS)
    assert refusal.detail == (
        "'CPI' (USD, high impact) is at 2027-01-15 08:10 UTC; "
        "the blackout ends at 2027-01-15 09:10 UTC"
    )


@pytest.mark.parametrize(
    ("keys", "event", "expected_code"),
    [
        ({}, build_event(0, "medium"), None),
        ({"impact": "medium"}, build_event(0), "blackout"),
        ({"impact": "low"}, build_event(0, "holiday"), None),
        ({"currencies": ["eur"]}, build_event(0), None),
        ({"currencies": ["eur"]}, build_event(0, currency="ALL"), "blackout"),
        ({}, build_event(-480, duration_ms=DAY_MS), "blackout"),
    ],
)
def test_blackout_filters(keys, event, expected_code):
    harness = set_events(RiskHarness(blackout=BLACKOUT | keys), event)
    assert harness.get_refusal_code(long()) == expected_code


def test_blackout_without_a_current_calendar_refuses_entries_only():
    harness = create_long_harness()
    options = {"own": {"blackout": BLACKOUT}}
    assert (
        "no calendar covers 2027-01-15 08:00 UTC" in harness.get_refusal(long(), **options).detail
    )
    assert harness.get_refusal([sell(reduce=True)], **options) is None
    assert set_events(harness).get_refusal(long(), **options) is None
    harness.state.calendar.sources = [SourceStatus("bls", True, NOW_MS - 7 * DAY_MS, NOW_MS, 1)]
    refusal = harness.get_refusal(long(), **options)
    assert "the feed bls was last read at 2027-01-08 08:00 UTC" in refusal.detail


@pytest.mark.parametrize(
    ("hours", "now", "expected_opening"),
    [
        (NEW_YORK, "2027-03-12T14:29", "2027-03-12T14:30"),
        (NEW_YORK, "2027-03-12T14:30", None),
        (NEW_YORK, "2027-03-12T20:59", None),
        (NEW_YORK, "2027-03-12T21:00", "2027-03-15T13:30"),  # daylight saving begins between
        (NEW_YORK, "2027-11-05T20:00", "2027-11-08T14:30"),
        ({"days": ["fri"], "from": "22:00", "to": "06:00"}, "2027-01-16T05:59", None),
        ({"days": ["fri"], "from": "22:00", "to": "06:00"}, "2027-01-16T06:00", "2027-01-22T22:00"),
        ({"days": ["sat"]}, "2027-01-16T23:59", None),
        ({"timezone": "America/New_York", "days": ["sun"]}, "2027-11-08T04:30", None),  # 25 hours
    ],
)
def test_trading_hours(hours, now, expected_opening):
    refusal = get_refusal_at(RiskHarness(trading_hours=hours), parse_ms(now))
    expected = expected_opening and (Code.OUTSIDE_TRADING_HOURS, parse_ms(expected_opening))
    assert (refusal and (refusal.code, refusal.until_ms)) == expected


def test_the_accounts_hours_and_the_agents_both_apply():
    harness = RiskHarness(trading_hours=NEW_YORK)
    london = NEW_YORK | {"timezone": "Europe/London", "from": "08:00", "to": "15:00"}
    refusal = harness.get_refusal(long(), own={"trading_hours": london})
    assert refusal.until_ms == parse_ms("2027-01-15T14:30")
    assert refusal.detail.endswith("thu, fri; entries resume at 2027-01-15 14:30 UTC")
    refusal = harness.get_refusal(long(), own={"trading_hours": london | {"to": "10:00"}})
    assert refusal.until_ms is None
    assert refusal.detail.endswith("do not overlap")


def create_hip3_harness(name, **keys):
    harness = RiskHarness(require_underlying_open=True, **keys)
    harness.update_market(SOL, name=name)
    harness.set_mark(100, name)
    return harness


def test_underlying_must_be_open():
    harness = create_hip3_harness("xyz:TSLA")
    assert "loading" in harness.get_refusal(long()).detail
    harness.state.calendar.hours_errors["XNYS"] = "the worker failed"
    assert harness.get_refusal(long()).detail == "the worker failed"
    session = NOW_MS + HOUR_MS, NOW_MS + 2 * HOUR_MS
    hours = ExchangeHours("XNYS", "America/New_York", (NOW_MS, session[1]), [session])
    harness.state.calendar.hours["XNYS"] = hours
    refusal = harness.get_refusal(long())
    assert (refusal.code, refusal.until_ms) == (Code.UNDERLYING_CLOSED, session[0])
    assert get_refusal_at(harness, session[0]) is None
    assert "are not known" in get_refusal_at(harness, session[1]).detail


def test_unknown_underlying_is_refused_until_the_policy_names_its_exchange():
    assert RiskHarness(require_underlying_open=True).get_refusal(long()) is None
    assert "underlying_exchanges" in create_hip3_harness("abc:NEW").get_refusal(long()).detail
    harness = create_hip3_harness("abc:NEW", underlying_exchanges={"ABC:new": "24/7"})
    assert harness.get_refusal(long()) is None


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, None),
        ({"blackout": BLACKOUT}, "blackout"),
        ({"trading_hours": {"from": "09:00"}}, "outside_trading_hours"),
        ({"require_underlying_open": True}, "underlying_closed"),
    ],
)
def test_each_schedule_key_closes_a_window(keys, expected):
    harness = set_events(RiskHarness(**keys), build_event(20))
    refusal = find_closed_window(harness.policy, harness.policy, harness.state, "xyz:TSLA", NOW_MS)
    assert (has_schedule(harness.policy), refusal and refusal.code) == (bool(keys), expected)
