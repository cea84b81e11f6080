"""The action allowance: its reserve, each agent's share, and what may spend the reserve."""

import pytest

from gateway.common.clock import HOUR_MS, MINUTE_MS
from gateway.model import events
from gateway.risk import allowance
from tests.risk.harness import (
    NOW_MS,
    RiskHarness,
    bid,
    create_long_harness,
    create_short_harness,
    dec,
    long,
    ltc,
    sell,
    sl,
    tp,
)
from tests.risk.spot_harness import OUTCOME, SpotHarness, buy
from tests.risk.test_allowance import DETAIL, create_harness_inside_reserve
from tests.support.wire_orders import modify_action


def get_advice(harness, wires, **options):
    refusal = harness.get_refusal(wires, **options)
    return refusal and refusal.detail.partition("stops and exits; ")[2]


def sign_items(harness, count):
    harness.apply_event(events.Signed(None, harness.now_ms, 0, count))


def test_the_reserve_covers_every_trade_order_and_holding():
    harness = SpotHarness().place(long()).place(ltc(*long(), tp())).buy_tokens()
    harness.buy_tokens(20, "0.5", OUTCOME).send_order(buy(2, 9, "Gtc"))
    harness.apply_event(events.AlgoOrderChanged("SOL", 5, is_twap=True))
    harness.health.external_order_count = 3
    assert allowance.count_reserved(harness.state) == 20 + 3 + 2 * 10 + 2 * (3 + 1) + 2 * (1 + 2)


def test_a_unified_account_counts_the_items_of_the_last_25_hours():
    harness = RiskHarness()
    for hours, count in ((0, 1), (1, 20), (0, 300), (24, 4000)):
        harness.advance_clock(hours * HOUR_MS)
        sign_items(harness, count)
    state, now_ms = harness.state, harness.now_ms
    assert list(harness.account.hourly_actions.values()) == [320, 4000]
    assert allowance.count_left(state, now_ms) is None
    harness.account.mode = "unified"
    assert allowance.count_left(state, now_ms + HOUR_MS - 1) == 45_680
    assert allowance.count_left(state, now_ms + HOUR_MS) == 46_000
    harness.health.actions_left = dec(60_000)
    assert allowance.describe_allowance(state, now_ms) == (
        "the account has 45680 exchange actions left of a unified account's 50000 in 24 hours"
    )
    harness.health.actions_left = dec(-5)
    assert allowance.describe_allowance(state, now_ms).startswith("the account has 0 exchange")


@pytest.mark.parametrize(("actions_left", "can_replace"), [(None, True), (38, True), (37, False)])
def test_orders_are_replaced_only_above_the_reserve(actions_left, can_replace):
    harness = RiskHarness().place([*long(), tp()])
    harness.health.actions_left = dec(actions_left)
    assert allowance.count_reserved(harness.state) == 34
    assert allowance.can_replace_orders(harness.state) is can_replace


def test_an_agents_usage_is_earned_back_and_forgiven_by_the_minute():
    health = RiskHarness().health
    health.actions_left = dec(100)
    for agent, count in (("bot", 10), ("bot", 5), ("bot", -3), (None, 1), ("other", -9)):
        allowance.record_actions(health, agent, count, NOW_MS + 1)
    usages = [allowance.get_usage(health, "bot", NOW_MS + n * MINUTE_MS) for n in (-1, 0, 2, 20)]
    assert (health.actions_left, usages) == (96, [12, 12, 10, 0])
    assert allowance.get_usage(health, "other", NOW_MS) == 0


def test_a_sole_agent_gets_nine_tenths_and_any_other_half():
    harness = RiskHarness()
    harness.health.actions_left = dec(1121 + 100)
    allowance.record_actions(harness.health, "bot", 100, NOW_MS)
    harness.account.get_usages("bot")
    shares = [allowance.count_available(harness.state, name, NOW_MS) for name in ("bot", "new")]
    assert shares == [890, 500]


def test_a_requests_cost_includes_its_earlier_items():
    harness = RiskHarness()
    harness.health.actions_left = dec(20 + 40)
    refusal = harness.get_refusal([*long(), *ltc(*long())])
    assert (refusal.seen, refusal.limit) == (10 + 5 * 3 + 3 * 2 + 10, 36)


def test_a_market_entry_is_refused_after_a_resting_one():
    harness = RiskHarness()
    harness.health.actions_left = dec(20 + 40)
    assert harness.get_refusal(long()) is None
    refusal = harness.get_refusal([bid(), sl()])
    assert (refusal.code, refusal.seen, refusal.limit) == ("exchange_reserve", 25, 0)


@pytest.mark.parametrize("side", [1, -1])
def test_a_tighter_stop_is_refused_after_other_exit_orders(side):
    harness = create_long_harness() if side > 0 else create_short_harness()
    harness.health.actions_left = dec(32 + 40)
    stop, target = sl(100 - side * 4.5, is_buy=side < 0), tp(100 + side * 9, is_buy=side < 0)
    assert harness.get_refusal([stop]) is None
    assert harness.get_refusal([target]).seen == 3
    harness.health.actions_left = dec(32)
    assert harness.get_refusal(modify_action(101, stop)).seen == 4


def test_a_close_spends_the_reserve_only_if_it_can_fill():
    harness = create_harness_inside_reserve()
    limit_advice = "a close priced 1% or more through the mark still passes"
    assert get_advice(harness, [sell("0.1")]) is None
    assert get_advice(harness, [sell(1, "99.5")]) is None
    assert get_advice(harness, [sell(1, 100)]) == limit_advice
    for _ in range(allowance.MAX_FAILURES):
        order = harness.decide_and_apply([sell(1, "99.5")]).placed[0]
        assert get_advice(harness, [sell(1, "99.5")]) == "a close of this size is already in flight"
        assert get_advice(harness, [sell(1, 99)]) is None
        harness.end_order(order.cloid, error="no match")
    assert get_advice(harness, [sell(1, "99.01")]) == limit_advice
    assert get_advice(harness, [sell(1, 99)]) is None


@pytest.mark.parametrize("wire", [sell(), sl(97)])
def test_a_rejected_exit_order_is_retried_once_per_interval(wire):
    harness = create_harness_inside_reserve()
    for error in ("backstay: not sent", "first", "second", "third"):
        harness.end_order(harness.decide_and_apply([wire]).placed[0].cloid, error=error)
    advice = "the exchange rejected the last 3 attempts (third), so retry in {} s"
    assert harness.get_refusal([wire]).detail == DETAIL + advice.format(10)
    harness.advance_clock(allowance.THROTTLE_INTERVAL_MS - 1)
    assert get_advice(harness, [wire]) == advice.format(1)
    harness.advance_clock(1)
    assert get_advice(harness, [wire]) is None


def test_near_the_daily_limit_a_close_must_be_of_half_the_size():
    harness = create_long_harness()
    harness.account.mode = "unified"
    sign_items(harness, allowance.UNIFIED_DAILY_ACTIONS - 32)
    assert get_advice(harness, [sell("0.4")]) is None
    sign_items(harness, 1)
    assert get_advice(harness, [sell("0.4")]) == "a close of half the size or more still passes"
    assert get_advice(harness, [sell("0.5")]) is None


@pytest.mark.parametrize("side", [1, -1])
def test_a_stop_spends_the_reserve_for_a_gap_or_a_new_risk_step(side):
    harness = create_long_harness() if side > 0 else create_short_harness()
    harness.health.actions_left = dec(10)

    def is_allowed(distance, size=1):
        return harness.get_refusal([sl(100 - side * distance, size, is_buy=side < 0)]) is None

    assert [is_allowed(4), is_allowed(3, "0.5"), is_allowed(3)] == [False, False, True]
    sent = harness.decide_and_apply([sl(100 - side * 3, is_buy=side < 0)]).placed[0]
    assert [is_allowed(3), is_allowed(2), is_allowed(1)] == [False, False, True]
    harness.end_order(sent.cloid)
    harness.end_order(1)
    assert is_allowed(5)
