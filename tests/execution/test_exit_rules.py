"""The rules of automatic exits, on a trade entered at 100 with its stop 5 away."""

import pytest

from gateway.execution import exit_rules
from gateway.execution.exit_rules import DueExit, TradeExitState
from gateway.model.policy import Exits
from gateway.model.trade import Lot
from tests.execution.harness import SIDES
from tests.risk.harness import NOW_MS, create_long_harness, create_short_harness, dec


def create_trade(side=1):
    trade = (create_long_harness if side > 0 else create_short_harness)().get_trade()
    return trade, TradeExitState("T1", "bot", "SOL", NOW_MS)


def test_the_pull_back_threshold_is_a_setting_only_if_it_is_given_or_used():
    for keys, expected in (
        ({"trailing_pct": 2}, {"trailing_pct": 2}),
        ({"pull_back_pct": 30}, {"pull_back_pct": 30, "pull_back_from_r": 1}),
        ({"pull_back_from_r": 2}, {"pull_back_from_r": 2}),
    ):
        assert exit_rules.get_enabled_settings(Exits(**keys)) == expected
        assert exit_rules.get_explicit_settings(Exits(**keys)) == keys
    assert exit_rules.get_explicit_settings(None) == {}


@pytest.mark.parametrize(
    ("policy", "own", "expected"),
    [
        ({"trailing_pct": 2}, {"trailing_pct": 3}, {"trailing_pct": 2}),
        ({}, {"pull_back_from_r": 3}, {"pull_back_from_r": 3}),
        ({"pull_back_from_r": 2}, {"pull_back_pct": 9}, {"pull_back_pct": 9}),
        ({"pull_back_pct": 9, "pull_back_from_r": 2}, {"pull_back_from_r": 3}, None),
    ],
)
def test_the_effective_exits_are_the_tighter_of_each_key(policy, own, expected):
    exit_state = TradeExitState("T1", "bot", "SOL", NOW_MS, None, own, policy)
    assert dict(exit_rules.get_effective_exits(exit_state)) == dict(Exits(**expected or policy))


@SIDES
def test_the_extremes_follow_the_price(side):
    (trade, state), observed = create_trade(side), []
    for seconds, profit in enumerate(("-1", "0.5", "0.5", "3.126", "2", "-0.5", "1"), 1):
        mark, now_ms = 100 + side * dec(profit), NOW_MS + 1000 * seconds
        has_changed = exit_rules.observe_price(state, trade, mark, now_ms)
        figures = side * (state.best_px - 100), state.peak_usd, state.worst_usd, state.drawdown_usd
        observed.append((has_changed, state.peak_ms - NOW_MS, *map(float, figures)))
    assert observed == [
        (True, 0, 0, 0, -1, 1),
        (True, 2000, 0.5, 0.5, -1, 1),
        (False, 2000, 0.5, 0.5, -1, 1),
        (True, 4000, 3.126, 3.13, -1, 1),
        (True, 4000, 3.126, 3.13, -1, 1.13),
        (True, 4000, 3.126, 3.13, -1, 3.63),
        (False, 4000, 3.126, 3.13, -1, 3.63),
    ]


@SIDES
def test_the_loosest_stop_is_the_furthest_lots(side):
    trade, _ = create_trade(side)
    trade.lots.append(Lot(dec(1), dec(100 - side)))
    assert exit_rules.get_loosest_stop_px(trade) == 100 - 5 * side


@pytest.mark.parametrize(
    ("side", "settings", "best", "stop", "mark", "expected"),
    [
        (1, {"trailing_pct": 2}, 110, "107.58", 110, None),  # the step is 0.2% of 110
        (1, {"trailing_pct": 2}, 110, "107.579", 110, ("trailing", "107.8")),
        (-1, {"trailing_pct": 2}, 90, "91.98", 90, None),
        (-1, {"trailing_pct": 2}, 90, "91.981", 90, ("trailing", "91.8")),
        (1, {"trailing_pct": "0.2"}, 100, "99.75", 100, None),  # the minimum step is 0.05%
        (1, {"trailing_pct": "0.2"}, 100, "99.749", 100, ("trailing", "99.8")),
        (1, {"trailing_pct": 2}, 110, "107.7", "107.8", ("trailing", None)),
        (1, {"trailing_pct": 2}, 110, 95, 95, None),
        (1, {"trailing_pct": 2, "break_even_at_r": 1}, 110, 95, 110, ("trailing", "107.8")),
        (-1, {"trailing_pct": 2, "break_even_at_r": 1}, 90, 105, 90, ("trailing", "91.8")),
        (
            1,
            {"pull_back_pct": 50, "pull_back_from_r": "0.1"},
            "100.5",
            95,
            100,
            ("pull_back", None),
        ),
        (1, {"pull_back_pct": 50, "pull_back_from_r": 2}, 109, 95, 100, None),
        (1, {"pull_back_pct": 20}, 110, 95, "108.01", None),
        (1, {"pull_back_pct": 20}, 110, 95, 108, ("pull_back", None)),
        (1, {"trailing_pct": 2}, 110, 95, None, None),
        (1, {"trailing_pct": 2}, None, 95, 100, None),
    ],
)
def test_a_price_rule_is_due_from_its_threshold(side, settings, best, stop, mark, expected):
    trade, exit_state = create_trade(side)
    trade.lots[0].stop_px, exit_state.best_px = dec(stop), dec(best)
    due = exit_rules.find_due_exit(Exits(**settings), exit_state, trade, dec(mark), NOW_MS)
    assert due == (expected and DueExit(expected[0], dec(expected[1])))


def test_the_age_counts_from_the_fill_and_needs_no_price():
    (trade, exit_state), exits = create_trade(), Exits(max_age_minutes=2)
    trade.opened_ms -= 5000
    for age_ms, expected in ((119_999, None), (120_000, DueExit("max_age"))):
        assert exit_rules.find_due_exit(exits, exit_state, trade, None, NOW_MS + age_ms) == expected


@SIDES
def test_the_first_alerts_start_at_a_mark_in_profit_and_follow_the_target(side):
    for offset, warning_offset in ((1, -2), (-1, "-2.5")):
        trade, exit_state = create_trade(side)
        exit_rules.arm_alerts(exit_state, trade, dec(100 + 7 * side), dec(100 + offset * side))
        assert exit_state.alerts["early_warning"] == 100 + side * dec(warning_offset)
    assert not exit_rules.arm_alerts(exit_state, trade, None, dec(100))
    assert exit_rules.arm_alerts(exit_state, trade, dec(100 + 8 * side), dec(100))
    assert exit_state.alerts["target_reached"] == 100 + 8 * side


@SIDES
@pytest.mark.parametrize(
    ("settings", "peak", "profit", "expected"),
    [
        ({"break_even_at_r": "0.1"}, "0.5", "0.5", ("break_even", 0)),
        ({"break_even_at_r": "0.1"}, "0.4", "0.4", None),
        ({"break_even_at_r": "0.1"}, "0.5", 0, ("break_even", None)),
        ({"break_even_at_r": "0.1"}, "0.5", -5, None),
        ({"break_even_at_r": 1, "trailing_pct": 9}, 5, 5, ("break_even", 0)),
        ({"pull_back_pct": 50, "pull_back_from_r": 1}, 5, "2.5", ("pull_back", None)),
        ({"pull_back_pct": 50, "pull_back_from_r": 1}, 5, "2.6", None),
        ({"stale_peak_minutes": 1}, 1, 1, ("stale_peak", None)),
        ({"stale_peak_minutes": "1.1"}, 1, 1, None),
    ],
)
def test_an_automatic_exit_is_due_from_its_threshold(side, settings, peak, profit, expected):
    trade, exit_state = create_trade(side)
    exit_rules.observe_best_px(exit_state, trade, 100 + side * dec(peak), NOW_MS)
    mark, now_ms = 100 + side * dec(profit), NOW_MS + 60_000
    due = exit_rules.find_due_exit(Exits(**settings), exit_state, trade, mark, now_ms)
    assert due == (expected and DueExit(expected[0], None if expected[1] is None else dec(100)))


@SIDES
def test_a_trades_alerts_lie_between_the_price_and_its_levels(side):
    trade, exit_state = create_trade(side)
    assert exit_rules.arm_alerts(exit_state, trade, None, dec(100))
    assert not exit_rules.arm_alerts(exit_state, trade, None, dec(101))
    offsets = {name: side * (level - 100) for name, level in exit_state.alerts.items()}
    assert offsets == {"early_warning": -2.5, "stop_check": -4.5, "target_reached": 10}
    crossed = [
        exit_rules.find_crossed_alerts(exit_state, side, 100 + side * dec(offset))
        for offset in (0, "-2.5", 10)
    ]
    assert crossed == [[], ["early_warning"], ["target_reached"]]
    trade.lots[0].stop_px = dec(100 - 4 * side)
    exit_rules.arm_alerts(exit_state, trade, None, dec(100 - 2 * side))
    assert exit_state.alerts["early_warning"] == 100 - 3 * side
