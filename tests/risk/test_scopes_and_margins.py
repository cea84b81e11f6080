"""Limits that apply to one agent's orders alone, and the margin that an entry needs."""

import pytest

from gateway.model.account import Leverage
from gateway.portfolio.margin import get_margin_top_up_usd
from gateway.risk.checks.managed_orders import check_free_margin
from gateway.risk.stop_maintenance import plan_scheduled_cancel
from tests.risk.harness import SOL, RiskHarness, bid, create_long_harness, dec, long, sl
from tests.risk.spot_harness import SpotHarness, buy
from tests.support.wire_orders import MANAGE


def test_a_scheduled_cancel_leaves_another_agents_spot_orders_and_trigger_entries():
    harness = SpotHarness()
    order = harness.send_order(buy(2, 9, "Gtc"))
    harness.decide_and_apply([sl(105, is_buy=True, reduce=False), sl(100)])
    for agent, cancels, release_count in (("bot", [(order.market, order.cloid)], 1), ("x", [], 0)):
        changes = plan_scheduled_cancel(harness.state, agent)
        assert (changes.cancel, len(changes.released)) == (cancels, release_count)


def test_an_agents_position_limit_counts_only_its_own_holdings():
    harness, own = SpotHarness().buy_tokens(), {"max_open_positions": 1}
    assert harness.get_refusal_code(long(), own=own) == "open_position_cap"
    assert harness.get_refusal_code(long(), own=own, agent="other") is None


def test_an_entry_may_use_exactly_the_usable_margin():
    harness = RiskHarness()
    decision = harness.ask(long("1.96", price=100))
    harness.account.cash_usd = dec(20)  # 98% of it carries 196 at 10x
    assert check_free_margin(harness.state, SOL, decision) is None


def test_only_a_lower_isolated_leverage_needs_a_top_up():
    harness = create_long_harness()
    top_ups = [get_margin_top_up_usd(harness.state, "SOL", Leverage(n, False)) for n in (10, 9)]
    assert top_ups == [0, dec("1.62")]  # 100 / 9 - 10 + 0.5, rounded up
    harness.set_leverage(10, cross=True)
    assert get_margin_top_up_usd(harness.state, "SOL", Leverage(9, is_cross=False)) == 0


@pytest.mark.parametrize(
    ("equity_usd", "expected"), [(30, None), ("29.9", "stop_past_liquidation")]
)
def test_a_lower_leverage_needs_the_margin_of_the_resting_entries_too(equity_usd, expected):
    harness = RiskHarness(MANAGE, max_account_leverage=20).place([bid(100)])
    harness.account.cash_usd = harness.account.peak_usd = dec(equity_usd)
    # At 6x both entries need (100 + 80) / 6.
    assert harness.get_refusal_code([bid(80), sl(76)], managed=True) == expected
