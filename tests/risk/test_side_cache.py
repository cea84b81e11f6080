"""What a decision caches for one side of a market does not change its result."""

from itertools import chain, product

import pytest

from gateway.risk.checks.registry import ENTRY_CHECKS, SIDE_CHECKS
from gateway.risk.decision import DecisionContext, SideCache
from tests.risk.harness import RiskHarness, bid, long, ltc, offer, sl
from tests.support.wire_orders import modify_action

BID, OFFER = [bid(98), sl(95)], [offer(102), sl(105, is_buy=True)]
BRACKETS = [BID, OFFER, ltc(*BID)]
LIMITS = [
    ({"allowed_sides": ["long"]}, "side_not_allowed"),
    ({"allowed_markets": ["SOL"]}, "market_not_allowed"),
    ({"markets": {"LTC": {"max_risk_per_trade_usd": 1}}}, "trade_risk_cap"),
    ({"max_portfolio_risk_usd": 12, "max_market_risk_pct": 100}, "portfolio_risk_cap"),
    ({"max_account_leverage": "0.35"}, "account_leverage_cap"),
    ({"max_position_notional_usd": 350}, "notional_cap"),
    ({"max_trades_per_day": 3}, "daily_trade_cap"),
    ({"max_entries_per_minute": 3}, "rate_limited"),
    ({"max_open_positions": 1}, "open_position_cap"),
]


def disable_side_cache(monkeypatch):
    monkeypatch.setattr(DecisionContext, "get_side_cache", lambda *_: SideCache())


def test_side_checks_are_entry_checks():
    assert SIDE_CHECKS.issubset(ENTRY_CHECKS)


@pytest.mark.parametrize(("own", "expected_code"), LIMITS)
def test_a_batch_is_decided_as_without_the_cache(monkeypatch, own, expected_code):
    harness = RiskHarness().place(long(price=100))
    batches = [list(chain(*brackets)) for brackets in product(BRACKETS, repeat=3)]
    decisions = [harness.ask(batch, own=own, entries_only=True) for batch in batches]
    assert expected_code in {decision.refusal.code for decision in decisions if decision.refusal}
    disable_side_cache(monkeypatch)
    assert decisions == [harness.ask(batch, own=own, entries_only=True) for batch in batches]


@pytest.mark.parametrize("own", [own for own, _ in LIMITS])
def test_modifies_are_decided_as_without_the_cache(monkeypatch, own):
    harness = RiskHarness().place([*BID, *BID, *OFFER])
    actions = [
        modify_action(100, bid(98, first), 102, bid(98, second), 104, offer(102, third))
        for first, second, third in product((1, 3), repeat=3)
    ]
    decisions = [harness.ask(action, own=own) for action in actions]
    disable_side_cache(monkeypatch)
    assert decisions == [harness.ask(action, own=own) for action in actions]
