import pytest
from pydantic import ValidationError

from gateway.model import risk_math
from gateway.model.account import ExternalPosition, Leverage, LimitUsage
from gateway.model.client_order_id import build_cloid
from gateway.model.instrument import Market
from gateway.model.loss_history import LossLog
from gateway.model.policy import Policy, _field, _strip_symbol
from gateway.model.rejection import format_usd
from gateway.model.request import Caller
from gateway.model.trade import Lot, Trade
from gateway.portfolio import limits
from gateway.portfolio.limits import Caps
from gateway.portfolio.margin import (
    MarginState,
    check_liquidation,
    get_held_margin,
    get_liquidation_px,
    get_opening_margin,
)
from tests.risk.harness import (
    LTC,
    NOW_MS,
    SOL,
    RiskHarness,
    bid,
    build_refusal,
    create_long_harness,
    dec,
    long,
    ltc,
    short,
    sl,
)
from tests.support.wire_orders import build_policy

COSTS = risk_math.Costs(dec("0.001"), dec("0.002"))
CROSS, ISOLATED = Leverage(10, is_cross=True), Leverage(10, is_cross=False)


@pytest.mark.parametrize(
    ("side", "stop", "risk"),
    [(1, 95, "5.29"), (-1, 105, "5.31"), (1, 100, "0.3"), (1, 101, 0), (-1, 99, 0)],
)
def test_risk_is_the_distance_with_costs_and_never_negative(side, stop, risk):
    assert risk_math.get_unit_risk(side, dec(100), dec(stop), COSTS) == dec(risk)


@pytest.mark.parametrize(("risk", "size"), [(25, "4.72"), ("5.29", 1), ("5.289", "0.99"), (-9, 0)])
def test_size_for_a_risk_rounds_down(risk, size):
    assert risk_math.get_size_for_risk(SOL, 1, dec(100), dec(95), COSTS, dec(risk)) == dec(size)


def test_the_worst_price_for_a_risk_or_a_ratio():
    assert risk_math.get_price_for_risk(1, dec(2), dec(95), COSTS, dec("10.58")) == 100
    assert risk_math.get_price_for_risk(-1, dec(2), dec(105), COSTS, dec("10.62")) == 100
    assert risk_math.get_price_for_ratio(dec(95), dec(110), dec(2)) == 100


def test_a_trades_risk_counts_held_and_unfilled_quantities_and_rounds_up():
    trade = Trade("T1", "SOL", "bot", 1, dec(101), dec(95), dec(95), COSTS, 0, dec(2))
    assert (trade.entry_px, trade.compute_risk_usd()) == (
        101,
        dec("12.582"),
    )  # 2 x (6 + 0.101 + 0.19)
    trade.lots, trade.filled, trade.cost_usd = [Lot(dec(1), dec(97))], dec(3), dec(298)
    assert trade.compute_risk_usd() == dec("15.208666666667")  # + 99.333... x 1.001 - 97 x 0.998
    assert (trade.exposure, trade.loosest_px) == (3, 95)
    trade.pending = dec(0)
    assert trade.loosest_px == 97
    trade.lots = []
    assert (trade.loosest_px, trade.compute_risk_usd(), str(trade.held.normalize())) == (95, 0, "0")


def test_a_loss_has_full_weight_at_once_and_decays_linearly():
    log = LossLog()
    assert (log.get_weight_usd(0, 1000), log.get_recovery_ms(1000)) == (0, 0)
    log.add_loss(5000, dec(10), 60_000)
    weights = [log.get_weight_usd(now, 1000) for now in (4000, 5000, 5250, 5999, 6000, 9000)]
    assert weights == [10, 10, dec("7.5"), dec("0.01"), 0, 0]
    log.add_loss(5500, dec(4), 60_000)
    assert [log.get_weight_usd(now, 1000) for now in (5500, 6000, 6250)] == [9, 2, 1]
    log.add_loss(5400, dec(2), 60_000)  # a late report weighs as much as the newest
    assert (log.get_weight_usd(5500, 1000), log.get_recovery_ms(1000)) == (11, 6500)


def test_losses_older_than_the_retention_period_are_pruned():
    log = LossLog()
    log.add_loss(0, dec(8), 100)
    assert (log.get_weight_usd(50, 100), log.get_recovery_ms(100)) == (4, 100)
    for at_ms in (1000, 1001, 1050, 1101):
        log.add_loss(at_ms, dec(1), 100)
    assert [total.at_ms for total in log.totals] == [1001, 1050, 1101]


@pytest.mark.parametrize(("keep_ms", "last_of_slot"), [(36_005, 10_009), (3000, 10_000)])
def test_merging_the_losses_of_one_time_slot_only_adds_weight(keep_ms, last_of_slot):
    log = LossLog()
    for _ in range(1000):
        log.add_loss(10_000, dec(1), keep_ms)
    assert len(log.totals) == 1001
    log.add_loss(last_of_slot, dec(5), keep_ms)
    assert len(log.totals) == 1001
    assert log.get_weight_usd(10_010, 100) == 999 * dec("0.9") + 6 * dec(last_of_slot - 9910) / 100
    log.add_loss(last_of_slot + 1, dec(1), keep_ms)
    assert len(log.totals) == 1002


def test_caps_shrink_by_the_loss_and_count_external_positions():
    harness = create_long_harness(max_market_risk_pct=50)
    harness.realize_loss(10)
    harness.account.external_positions = {
        "A": ExternalPosition(dec(1), dec(7)),
        "B": ExternalPosition(dec(1)),
    }
    expected = Caps(dec(17), dec(46), dec(92), dec(12), dec(8), NOW_MS + 300_000)
    assert limits.get_account_caps(harness.policy, harness.state, NOW_MS + 60_000) == expected
    small = build_policy({"max_risk_per_trade_usd": 4, "max_portfolio_risk_usd": 9})
    found = limits.get_agent_caps(harness.policy, harness.state, Caller("bot", small, "1"), NOW_MS)
    assert found == Caps(0, 0, 0, 5, 10, NOW_MS + 300_000)
    found = limits.get_agent_caps(harness.policy, harness.state, Caller("new", small, "1"), NOW_MS)
    assert found == Caps(4, 9, 9, 0, 0, 0)


@pytest.mark.parametrize(("chosen", "cap"), [(None, 100), (10, 50), (120, 120), (900, 200)])
def test_a_chosen_cap_stays_within_the_owners_bounds(chosen, cap):
    harness = RiskHarness(auto_risk={"min_usd": 50, "max_usd": 200})
    harness.account.chosen_cap_usd = dec(chosen)
    assert limits.get_account_caps(harness.policy, harness.state, 0).portfolio_usd == cap
    inherits, own = (
        Caller("bot", item, "1") for item in (Policy(), Policy(max_portfolio_risk_usd=30))
    )
    assert limits.get_agent_caps(harness.policy, harness.state, inherits, 0).portfolio_usd == cap
    assert limits.get_agent_caps(harness.policy, harness.state, own, 0).portfolio_usd == 30
    assert limits.get_portfolio_cap_usd(Policy(), harness.account) == 100


def test_the_decay_window_is_never_zero():
    assert limits.get_decay_window_ms(Policy(loss_decay_minutes="0.000001")) == 1


@pytest.mark.parametrize(
    ("peak", "equity", "pct"), [(200, 150, 25), (200, 250, 0), (0, -5, 0), ("0.5", "0.4", 20)]
)
def test_drawdown(peak, equity, pct):
    assert limits.get_drawdown_pct(dec(peak), dec(equity)) == pct


def test_the_day_rolls_over_at_midnight_utc_and_never_backwards():
    usage = LimitUsage(day=2, day_pnl_usd=dec(-5), day_trades=3)
    for now_ms, expected in ((86_400_000, (-5, 3)), (259_199_999, (-5, 3)), (259_200_000, (0, 0))):
        assert usage.get_day_totals(now_ms) == expected
        usage.roll_day(now_ms)
        assert (usage.day_pnl_usd, usage.day_trades) == expected
    assert usage.day == 3


def test_equity_comes_from_cash_and_the_marks_of_usdc_markets():
    harness = RiskHarness()
    harness.account.positions = {"SOL": dec(2), "LTC": dec(-3), "GONE": dec(1)}
    assert (harness.state.get_equity_usd(), harness.state.get_equity_usd({"SOL": dec(110)})) == (
        900,
        920,
    )
    harness.update_market(LTC, settles_in_usdc=False)
    harness.set_mark(7, "GONE")
    assert harness.state.get_equity_usd() == 1207


def test_opening_margin_state_is_margin_less_cost_and_fee():
    def get_raw_usd(side, leverage):
        return get_opening_margin(side, dec(2), dec(200), leverage, dec("0.001"))

    assert get_raw_usd(1, ISOLATED) == MarginState(2, dec("-180.2"))
    assert get_raw_usd(-1, ISOLATED) == MarginState(2, dec("219.8"))
    assert get_raw_usd(1, CROSS) + MarginState(dec(1), dec(50)) == MarginState(3, dec("-150.2"))


@pytest.mark.parametrize(
    ("market", "side", "size", "raw", "price"),
    [
        (SOL, 1, 2, "-178.2", 90),  # 178.2 / (2 x 0.99)
        (SOL, -1, 2, "222.2", 110),  # 222.2 / (2 x 1.01)
        (SOL, 1, 2, 5, 0),
        (LTC, 1, 20, -1735, 90),  # in the second tier: (1735 - 25) / (20 x 0.95)
    ],
)
def test_the_liquidation_price(market, side, size, raw, price):
    assert get_liquidation_px(market, side, MarginState(dec(size), dec(raw)), dec(95)) == price


def test_a_stop_at_the_liquidation_price_is_refused():
    stake = MarginState(dec(2), dec("-178.2"))
    assert check_liquidation(SOL, 1, stake, dec("90.001")) is None
    assert check_liquidation(SOL, 1, MarginState(), dec(1)) is None
    detail = (
        "SOL would be liquidated at 90, before the stop at 90; use a nearer stop or less leverage"
    )
    assert check_liquidation(SOL, 1, stake, dec(90)) == build_refusal(
        "stop_past_liquidation", detail, 90, 90
    )
    # The price named is rounded towards the entry: 90.909... and 108.910...
    assert check_liquidation(SOL, 1, MarginState(dec(1), dec(-90)), dec(80)).limit == dec("90.91")
    assert check_liquidation(SOL, -1, MarginState(dec(1), dec(110)), dec(120)).limit == dec(
        "108.91"
    )


def test_isolated_margin_state_comes_from_the_position():
    assert get_held_margin(RiskHarness().state, SOL, 1, ISOLATED) == MarginState(0, 0)
    assert get_held_margin(create_long_harness(2).state, SOL, 1, ISOLATED) == MarginState(2, -180)


def test_cross_margin_state_is_equity_less_the_claims_of_other_markets():
    harness = create_long_harness(2)
    harness.set_mark(110)
    harness.account.external_positions = {
        "A": ExternalPosition(dec(1), dec(7)),
        "B": ExternalPosition(dec(1)),
    }
    assert get_held_margin(harness.state, SOL, 1, CROSS) == MarginState(2, 793)  # 1020 - 7 - 220
    del harness.state.markets.quotes["SOL"]
    assert get_held_margin(harness.state, SOL, 1, CROSS) == MarginState(2, 793)  # 1000 - 7 - 200
    # Without a quote, SOL is valued at its fill price and claims its risk.
    assert get_held_margin(harness.state, LTC, 1, CROSS) == MarginState(0, 983)


@pytest.mark.parametrize(
    ("cross", "mark", "claim"),
    [
        (False, 102, "53.4"),  # margin 20, profit 4, and 294 / 10 for the bid
        (True, 102, "35.45"),  # 498 - 5 x 95 to the stops, and 2.5% of 498
        (True, 80, "11.35"),  # already through its stops: 2.5% of 454
    ],
)
def test_cross_margin_claim_of_another_market(cross, mark, claim):
    harness = RiskHarness().place(ltc(*long(2))).place(ltc(bid(98, 3), sl(95, 3)))
    harness.set_leverage(10, "LTC", cross=cross)
    harness.set_mark(mark, "LTC")
    assert get_held_margin(harness.state, SOL, 1, CROSS) == MarginState(
        0, 800 + 2 * mark - dec(claim)
    )


def test_cross_margin_claim_of_a_short_or_empty_position():
    harness = RiskHarness().place(ltc(*short(2)))
    assert get_held_margin(harness.state, SOL, 1, CROSS).raw_usd == 980
    del harness.account.leverage["LTC"]
    assert (
        get_held_margin(harness.state, SOL, 1, CROSS).raw_usd == 985
    )  # 10 to the stop, and 2.5% of 200
    harness.apply_fill(1, 2, market="LTC")
    assert get_held_margin(harness.state, SOL, 1, CROSS).raw_usd == 1000


def test_a_cloid_encodes_the_gateway_agent_time_and_count():
    # The CRC-32 of "123456789" is the standard's check value.
    assert build_cloid("123456789", 0xABC, 2**32 + 5) == "0xba57cbf43926000000000abc00000005"
    assert build_cloid("123456789", 0, 2**32 - 1).endswith("ffffffff")


def test_a_refusal_reads_as_one_line():
    assert str(build_refusal("halted", format_usd(dec("1234.5")))) == "backstay: halted: $1,234.50"


def test_amounts_may_carry_their_sign_and_bounds_must_be_in_order():
    policy = Policy(max_risk_per_trade_usd=" $ 30 ", max_drawdown_pct="7 %")
    assert (policy.max_risk_per_trade_usd, policy.max_drawdown_pct) == (30, 7)
    assert [_strip_symbol("$").func(value) for value in (" $ 30 ", 30)] == ["30", 30]
    assert Policy(auto_risk={"min_usd": 5, "max_usd": 5}).auto_risk.max_usd == 5
    with pytest.raises(ValidationError, match=r", min_usd must not be above max_usd \["):
        Policy(auto_risk={"min_usd": 6, "max_usd": 5})


@pytest.mark.parametrize(("given", "default"), [("0.1", dec("0.1")), ("auto", "auto"), (8, 8)])
def test_a_keys_default_is_exact_and_it_keeps_its_description_and_limits(given, default):
    field = _field(given, "Why.", le=9)
    assert (field.default, field.description, field.metadata[0].le) == (default, "Why.", 9)


def test_where_each_dex_has_its_own_margin_the_others_neither_back_nor_claim_it():
    harness = create_long_harness(2)
    harness.account.external_positions = {
        "xyz:A": ExternalPosition(dec(1), dec(7)),
        "B": ExternalPosition(dec(1), dec(3)),
    }
    harness.health.dex_equity_usd = {"": dec(600), "xyz": dec(400)}
    assert (
        get_held_margin(harness.state, LTC, 1, CROSS).raw_usd == 577
    )  # less 3, and SOL's margin of 20
    assert get_held_margin(harness.state, Market("xyz:B", 9, 2, (), "xyz"), 1, CROSS).raw_usd == 393


def test_a_shorts_loosest_level_is_its_highest_and_risk_never_rounds_down():
    free = risk_math.Costs(dec(0), dec(0))
    trade = Trade("T1", "SOL", "bot", -1, dec(99), dec(105), dec(105), free, 0, dec(1))
    trade.lots, trade.filled, trade.cost_usd = [Lot(dec(1), dec(103))], dec(3), dec(299)
    assert (trade.loosest_px, trade.compute_risk_usd()) == (105, dec("9.333333333334"))


def test_losses_merge_at_any_offset_within_a_time_slot():
    log = LossLog()
    for _ in range(1001):
        log.add_loss(10_003, dec(1), 36_000)
    assert len(log.totals) == 1001


@pytest.mark.parametrize(("own", "cap"), [(100, 100), (150, 120)])
def test_a_chosen_cap_never_lifts_an_agent_above_its_own(own, cap):
    harness = RiskHarness(auto_risk={"min_usd": 50, "max_usd": 200})
    harness.account.chosen_cap_usd = dec(120)
    caller = Caller("bot", harness.policy, "1", own_cap_usd=dec(own))
    assert limits.get_agent_caps(harness.policy, harness.state, caller, 0).portfolio_usd == cap
