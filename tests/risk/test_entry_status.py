import pytest

from gateway.common.clock import HOUR_MS, format_time_ms
from gateway.model.instrument import Markets
from gateway.model.request import Caller
from gateway.risk.checks.registry import ACCOUNT_CHECKS, ENTRY_CHECKS
from gateway.risk.entry_status import build_probe_entry, get_entry_status
from tests.risk.harness import (
    NOW_MS,
    SOL,
    RiskHarness,
    build_refusal,
    create_short_harness,
    dec,
    long,
    ltc,
)
from tests.risk.text import format_wire_order
from tests.support.wire_orders import build_policy


def get_status(harness, own=None):
    caller = Caller("bot", build_policy(*harness.layers, own or {}), "1")
    return get_entry_status(harness.policy, harness.state, caller, harness.now_ms)


def test_account_checks_are_entry_checks_in_the_same_order():
    assert [check for check in ENTRY_CHECKS if check in ACCOUNT_CHECKS] == ACCOUNT_CHECKS


@pytest.mark.parametrize(
    ("own", "expected_code", "has_end"),
    [
        ({}, None, False),
        ({"max_daily_loss_usd": 9}, "daily_loss_cap", True),
        ({"max_weekly_loss_usd": 9}, "weekly_loss_cap", True),
        ({"max_consecutive_losses": {"count": 1}}, "consecutive_losses", True),
        ({"max_trades_per_day": 1}, "daily_trade_cap", True),
        ({"max_entries_per_minute": 1}, "rate_limited", True),
        ({"max_drawdown_pct": "0.5"}, "drawdown_lockout", False),
        ({"trading_hours": {"from": "09:00"}}, "outside_trading_hours", True),
        ({"blackout": {}}, "blackout", False),
        ({"max_risk_per_trade_usd": 5}, "trade_risk_cap", True),
        ({"max_account_leverage": "0.001"}, "account_leverage_cap", False),
    ],
)
def test_status_agrees_with_a_real_entry_until_the_stated_time(own, expected_code, has_end):
    harness = RiskHarness()
    harness.realize_loss(10)
    status = get_status(harness, own)
    assert harness.get_refusal_code(long(), own=own) == expected_code
    assert [blocker.code for blocker in status.blockers] == [expected_code] * bool(expected_code)
    assert (status.can_enter, bool(status.get_until_ms())) == (expected_code is None, has_end)
    if has_end:
        harness.advance_clock(status.get_until_ms() - 1000 - harness.now_ms)
        assert not get_status(harness, own).can_enter
        harness.advance_clock(1000)
        assert get_status(harness, own).can_enter


def test_status_lists_every_blocker():
    harness = RiskHarness(trading_hours={"from": "09:00"})
    assert get_status(harness).get_until_ms() == NOW_MS + HOUR_MS
    harness.account.halted = True
    status = get_status(harness)
    assert [blocker.code for blocker in status.blockers] == ["halted", "outside_trading_hours"]
    assert status.get_until_ms() is None


def test_limits_of_one_market_do_not_block_the_caller():
    harness = RiskHarness(max_market_risk_pct=5, markets={"SOL": {"allowed_sides": []}})
    harness.place(ltc(*long(price=100)))
    harness.expire_quote()
    assert get_status(harness).can_enter


def test_a_full_portfolio_cap_has_no_end():
    harness = RiskHarness(max_portfolio_risk_usd=5).place(long(price=100))
    assert harness.account.total.risk_usd == dec(5)
    (blocker,) = get_status(harness).blockers
    assert (blocker.code, blocker.until_ms) == ("portfolio_risk_cap", None)
    assert get_status(harness, {"spot": {"max_cost_usd": 100}}).can_enter


def test_missing_prices_block_entries():
    harness = RiskHarness()
    harness.state.markets.quotes.clear()
    assert [blocker.code for blocker in get_status(harness).blockers] == ["stale_price"]
    harness.state.markets = Markets()
    assert [blocker.code for blocker in get_status(harness).blockers] == ["stale_price"]


def test_the_probe_is_the_smallest_market_buy_at_the_mark():
    harness = create_short_harness()
    caller = Caller("bot", harness.policy, "1")
    for mark, expected in (("100.001", "buy 0.1@100.01 Ioc"), (None, "buy 10@1 Ioc")):
        if mark:
            harness.set_mark(mark)
        else:
            harness.state.markets.quotes.clear()
        entry = build_probe_entry(harness.policy, harness.state, caller, SOL, NOW_MS)
        action = entry.context.request.action
        assert (list(map(format_wire_order, action.orders)), action.grouping) == ([expected], "na")
        assert (entry.side, entry.size) == (1, dec(action.orders[0].size))


def test_each_blocker_of_the_status_itself_is_explained():
    harness = RiskHarness(max_portfolio_risk_usd=5).place(long(price=100))
    detail = "the portfolio cap leaves nothing; close a trade or tighten a stop"
    assert get_status(harness).blockers == [build_refusal("portfolio_risk_cap", detail)]
    harness.state.markets = Markets()
    status, detail = get_status(harness), "the exchange's markets have not been read yet"
    assert (status.can_enter, status.blockers) == (False, [build_refusal("stale_price", detail)])
    harness = RiskHarness()
    harness.realize_loss(50)
    (blocker,) = get_status(harness).blockers
    assert blocker.until_ms == NOW_MS + 151_000  # half of the 5 minutes, and a second
    assert blocker.detail.endswith(f"leaves nothing until {format_time_ms(blocker.until_ms)}")
