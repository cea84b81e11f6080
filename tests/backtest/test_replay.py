import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from gateway.backtest.candle_files import load_candle_files
from gateway.backtest.policy_comparison import compare_policies
from gateway.backtest.recorded_inputs import load_from_file, load_from_signals
from gateway.common.errors import UserError
from gateway.indicators.candle_series import FundingSeries
from gateway.marketdata.candle_file import read_candles
from gateway.marketdata.history import ReplaySeries
from gateway.model.candle import Candle
from gateway.reports.search import Query
from gateway.reports.signals import Signal
from tests.reports.harness import (
    HOUR_MS,
    START_MS,
    generate_random_walk,
    write_calls,
    write_candles,
)
from tests.support.gateway import run_backstay
from tests.support.wire_orders import build_policy

D = Decimal
RECORDED_CANDLES = Path(__file__).parents[3] / "shared/exchange/recorded/candles-BTC-1h.csv"
FLAT = (3000, 3001, 2999, 3000)


def create_eth_series(*bars, span_ms=HOUR_MS):
    candles = [Candle(START_MS + index * span_ms, *map(D, bar)) for index, bar in enumerate(bars)]
    return [ReplaySeries("ETH", candles)]


def create_signal(hour=0, side="long", stop=2950, target=3100, entry=None, **fields):
    prices = {"entry": entry, "stop": stop, "target": target}
    fields = {"source": "chan", "market": "ethusdt", "side": side} | fields
    prices = {name: price and D(price) for name, price in prices.items()}
    return Signal(captured_ms=START_MS + int(hour * HOUR_MS), **fields, **prices)


def replay_signals(signals, series, *policies):
    policies_by_name = {
        str(index): build_policy(keys) for index, keys in enumerate(policies or [{}])
    }
    return compare_policies(load_from_signals(enumerate(signals, 1)), series, policies_by_name)


def get_fill_prices(signals, series, **keys):
    trades = replay_signals(signals, series, keys).outcomes[0].trades
    return [(float(trade.entry_px), float(trade.exit_px)) for trade in trades]


@pytest.mark.parametrize("levels", [("long", 2950, 3150), ("short", 3050, 2850)])
def test_a_signal_on_either_side_is_sized_to_what_the_portfolio_cap_leaves(levels):
    signals, series = (
        [create_signal(hour, *levels) for hour in range(4)],
        create_eth_series(*[FLAT] * 5),
    )
    (outcome,) = replay_signals(signals, series, {"max_risk_per_trade_usd": 30}).outcomes
    assert [round(trade.planned_risk_usd) for trade in outcome.trades] == [30, 30, 30, 12]


def test_signal_executes_at_the_next_open_and_not_inside_its_own_bar():
    series = create_eth_series((3000, 3200, 2900, 3010), (3010, 3020, 3005, 3015))
    assert get_fill_prices([create_signal(0.01)], series) == [(3010.1, 3014.9)]


@pytest.mark.parametrize(
    ("signal", "expected"),
    [
        (create_signal(), (3000.1, 2949.9)),
        (create_signal(side="short", stop=3050, target=2900), (2999.9, 3050.1)),
    ],
)
@pytest.mark.parametrize("close", [2850, 3150])
def test_a_bar_with_both_stop_and_target_hits_the_stop(signal, expected, close):
    assert get_fill_prices([signal], create_eth_series(FLAT, (3000, 3200, 2800, close), FLAT)) == [
        expected
    ]


def test_a_gap_through_the_stop_fills_at_the_open():
    outcome = replay_signals(
        [create_signal()], create_eth_series(FLAT, (2900, 2910, 2890, 2900))
    ).outcomes[0]
    assert (outcome.trades[0].exit_px, outcome.total.losses_past_plan) == (D("2899.9"), 1)


def test_a_limit_entry_cannot_take_a_target_that_its_bar_may_have_reached_first():
    series = create_eth_series(FLAT, (3000, 3150, 2970, 2990), (2990, 2995, 2985, 2990))
    assert get_fill_prices([create_signal(entry=2980)], series) == [(2980, 2989.9)]


def test_a_limit_entry_is_withdrawn_after_a_day():
    dip = (3000, 3001, 2970, 2990)
    assert (
        len(
            get_fill_prices([create_signal(entry=2980)], create_eth_series(*[FLAT] * 23, dip, FLAT))
        )
        == 1
    )
    assert (
        get_fill_prices([create_signal(entry=2980)], create_eth_series(*[FLAT] * 24, dip, FLAT))
        == []
    )


@pytest.mark.parametrize("hours", [4, 24])
def test_a_limit_entry_rests_for_its_whole_day_on_long_bars(hours):
    bars = [*[FLAT] * (24 // hours - 1), (3000, 3001, 2970, 2990), FLAT]
    assert get_fill_prices(
        [create_signal(entry=2980)], create_eth_series(*bars, span_ms=hours * HOUR_MS)
    ) == [(2980, 2999.9)]


def test_an_entry_far_past_the_market_is_refused_as_the_gateway_refuses_it():
    outcome = replay_signals(
        [create_signal(entry=3030)], create_eth_series(FLAT, (3000, 3200, 2999, 3000))
    ).outcomes[0]
    assert (outcome.refused, outcome.unpriced, outcome.trades) == ({"entry_deviation": 1}, 1, [])


def test_a_trailing_stop_moves_only_after_its_bar_has_closed():
    series = create_eth_series(FLAT, (3000, 3090, 2980, 3080), (3080, 3085, 3000, 3010), FLAT)
    assert get_fill_prices([create_signal()], series, exits={"trailing_pct": 1}) == [
        (3000.1, 3059.0)
    ]


def test_each_policy_reports_what_its_refusals_saved_and_cost():
    lose, win = (3000, 3001, 2900, 3000), (3000, 3200, 2999, 3000)
    signals, series = (
        [create_signal(0), create_signal(3)],
        create_eth_series(FLAT, lose, FLAT, FLAT, win, FLAT),
    )
    loose, strict = replay_signals(signals, series, {}, {"min_reward_to_risk": 3}).outcomes
    assert (loose.accepted, loose.refused, loose.saved_usd, loose.cost_usd) == (2, {}, 0, 0)
    assert (strict.accepted, strict.refused) == (0, {"reward_to_risk": 2})
    assert [refusal.id for refusal in strict.refusals] == [1, 2]
    lost_usd, won_usd = (trade.pnl_usd for trade in loose.trades)
    assert strict.saved_usd == pytest.approx(-lost_usd, abs=D("0.05"))
    assert strict.cost_usd == pytest.approx(won_usd, abs=D("0.05"))


def test_the_lockout_holds_in_a_replay():
    series = create_eth_series(FLAT, (2900, 2901, 2899, 2900), FLAT, FLAT, FLAT)
    outcome = replay_signals(
        [create_signal(0), create_signal(3)], series, {"max_drawdown_pct": "0.3"}
    ).outcomes[0]
    assert outcome.refused == {"drawdown_lockout": 1}
    assert outcome.locked_out_ms // HOUR_MS == START_MS // HOUR_MS + 1


def test_first_version_of_a_signal_is_used_and_skips_are_counted():
    signals = [
        create_signal(post="1"),
        create_signal(0.5, post="1", stop=2800, event="edit"),
        create_signal(1.5, post="1", event="deletion"),
        create_signal(market="SOL"),
        create_signal(-5),
        create_signal(9),
        create_signal(side=None),
    ]
    result = replay_signals(signals, create_eth_series(FLAT, (3000, 3001, 2900, 3000), FLAT))
    assert [trade.exit_px for trade in result.outcomes[0].trades] == [D("2949.9")]
    assert result.skipped == {
        "edit, deletion or repeat": 2,
        "no candles for SOL": 1,
        "no candle follows it": 2,
        "no market and side": 1,
    }
    with pytest.raises(UserError, match="the ETH candles run from 2025-01-01T00"):
        replay_signals([create_signal(9)], create_eth_series(FLAT, FLAT))


def test_a_call_with_no_stop_is_refused_or_given_one_as_the_policy_says():
    signals, series = (
        [create_signal(stop=None, target=None)],
        create_eth_series(FLAT, (3000, 3001, 2700, 2800)),
    )
    required, managed = replay_signals(signals, series, {}, {"stops": {"mode": "manage"}}).outcomes
    assert required.refused == {"stop_required": 1}
    assert -25 < managed.total.pnl_usd < -23


@pytest.fixture(scope="module")
def random_case(tmp_path_factory):
    candles = generate_random_walk(600, HOUR_MS, seed=5)
    file = write_calls(tmp_path_factory.mktemp("calls") / "calls.csv", candles, 60, seed=6)
    script, fractions = load_from_file(file, Query(), None), []
    result = compare_policies(
        script, [ReplaySeries("BTC", candles)], {"p": build_policy()}, progress=fractions.append
    )
    return candles, script, result.outcomes[0], fractions


def test_market_entry_exits_match_a_naive_scan_of_the_bars(random_case):
    candles, script, outcome, _ = random_case
    calls = {str(signal.id): signal for signal in script.calls if signal.entry is None}
    trades = [trade for trade in outcome.trades if trade.decision in calls]
    assert len(trades) > 15
    for trade in trades:
        signal = calls[trade.decision]
        bars, level = [bar for bar in candles if bar.time_ms >= signal.at_ms], candles[-1].close
        for bar in bars:
            if hit := [px for px in (signal.stop, signal.target) if bar.low <= px <= bar.high]:
                level = hit[0]
                break
        assert (trade.entry_px, trade.exit_px) == (bars[0].open + signal.side, level - signal.side)


def test_pnl_is_the_replayed_accounts_change(random_case):
    outcome = random_case[2]
    assert outcome.total.funding_usd != 0
    assert abs(outcome.final_equity_usd - 10_000 - outcome.total.pnl_usd) < D("0.0001")


def test_later_bars_change_nothing_earlier(random_case):
    candles, script, outcome, _ = random_case
    shorter = compare_policies(
        script, [ReplaySeries("BTC", candles[:300])], {"p": build_policy()}
    ).outcomes[0]
    before, after = (
        [trade for trade in result.trades if trade.closed_ms < candles[299].time_ms]
        for result in (shorter, outcome)
    )
    assert len(before) > 5
    assert before == after


def test_progress_only_rises_and_ends_at_one(random_case):
    fractions = random_case[3]
    assert (fractions, fractions[-1]) == (sorted(fractions), 1)


def test_a_candle_file_is_matched_to_its_market(tmp_path):
    candles = generate_random_walk(3, HOUR_MS, seed=1)
    named, unnamed = (str(write_candles(tmp_path / n, candles)) for n in ("ETHUSDT.csv", "a.csv"))
    assert [bars.market for bars in load_candle_files([named, f"sol={unnamed}"], ["BTC"])[0]] == [
        "ETH",
        "SOL",
    ]
    assert load_candle_files([unnamed], ["btc"])[0][0].market == "BTC"
    with pytest.raises(UserError, match="say which market"):
        load_candle_files([unnamed], ["BTC", "ETH"])
    for name in ("wifusdt-1h.csv", "WIF-1h.csv"):
        with pytest.raises(UserError, match="say which market"):
            load_candle_files([str(write_candles(tmp_path / name, candles))], ["BTC"])
    with pytest.raises(UserError, match="shortest bar"):
        ReplaySeries("BTC", generate_random_walk(3, 1000, seed=1))


@pytest.mark.skipif(
    not RECORDED_CANDLES.exists(), reason="the recorded candles are not in ../shared"
)
def test_the_command_gives_the_same_bytes_each_time_over_real_candles(tmp_path):
    calls = write_calls(tmp_path / "calls.csv", read_candles(RECORDED_CANDLES), 40, seed=1)
    args = (
        "replay",
        "--signals",
        calls,
        "--candles",
        RECORDED_CANDLES,
        "--home",
        tmp_path / "none",
    )
    args += ("--policy", "default", "--policy", "conservative", "--json")
    first, second = (
        run_backstay(*args, env={"PYTHONHASHSEED": seed, "TZ": zone})
        for seed, zone in (("1", "UTC"), ("2", "Asia/Tokyo"))
    )
    assert (first.stderr, second.stderr) == ("", "")
    assert first.stdout == second.stdout
    assert [len(result["trades"]) > 10 for result in json.loads(first.stdout)["outcomes"]] == [
        True
    ] * 2
    assert not (tmp_path / "none").exists()


def test_stored_funding_rates_are_paid_in_place_of_the_default():
    (series,) = create_eth_series(*[FLAT] * 3, span_ms=4 * HOUR_MS)
    times = (START_MS // HOUR_MS + np.arange(1, 20)) * HOUR_MS
    funding = FundingSeries(times, np.full(len(times), -0.000125))
    default, real = (
        replay_signals([create_signal()], [bars]).outcomes[0].total.funding_usd
        for bars in (series, ReplaySeries("ETH", series.candles, funding))
    )
    assert default < 0
    assert real == pytest.approx(-10 * default, abs=D("0.001"))
