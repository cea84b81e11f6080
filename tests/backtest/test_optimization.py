import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from gateway.backtest.metrics import compute_deflated_sharpe
from gateway.backtest.optimization import OptimizationSettings, run_optimization
from gateway.backtest.plots import render_backtest, render_optimization
from gateway.backtest.results import backtest_algorithm
from gateway.backtest.study_storage import StudyLocation, suggest_parameters
from gateway.backtest.walk_forward import WalkForwardSettings, run_walk_forward
from gateway.common.errors import UserError
from gateway.indicators.candle_series import PRICE_COLUMNS
from tests.support.candles import build_inputs, generate_walk
from tests.support.postgres import execute_sql

RULES = {
    "parameters": {
        "fast": {"default": 5, "min": 2, "max": 12},
        "slow": {"default": 20, "min": 13, "max": 40},
        "distance": {"default": 3.0, "min": 1.0, "max": 5.0},
    },
    "long": {"entry": "crosses_above(ema(close, fast), ema(close, slow))"},
    "short": {"entry": "crosses_below(ema(close, fast), ema(close, slow))"},
    "stop": {"pct": "distance"},
    "risk_usd": 10,
}
WALK = generate_walk(800)
INPUTS = build_inputs(RULES, WALK)
CYCLES = generate_walk(2000, drift=0.003 * np.sin(np.arange(2000) / 10))


@pytest.fixture
def location(tmp_path):
    return StudyLocation(str(tmp_path / "study.journal"), "study")


def optimize(location, inputs=INPUTS, trials=8, settings=None, **options):
    settings = OptimizationSettings(trials=trials, **settings or {})
    return run_optimization(inputs, settings, location, **options)


def join_series(earlier, later, index):
    scale = earlier.close[index] / later.close[index]
    columns = {
        name: np.append(
            getattr(earlier, name)[:index], (scale * getattr(later, name)[index:]).round()
        )
        for name in PRICE_COLUMNS
    }
    return replace(earlier, **columns)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_walk_has_no_edge_even_without_costs(location, seed):
    result = optimize(location, build_inputs(RULES, generate_walk(1500, seed)), trials=25)
    assert result.assessment.verdict == "no_edge"
    assert "after 25 trials the deflated Sharpe ratio" in result.assessment.summary


def test_a_real_pattern_is_found_and_reported(location):
    result = optimize(location, build_inputs(RULES, CYCLES), prior_trials=7)
    assert (result.assessment.verdict, result.assessment.trial_count) == ("possible_edge", 15)
    assert result.training.metrics.sharpe == result.best_value
    assert result.best_value == max(trial.value for trial in result.trials)
    assert result.training.end_ms == result.holdout.start_ms == CYCLES.time_ms[1500]
    assert len(json.dumps(result.summarize(), default=str)) < 4000
    assert render_optimization(result).startswith(b"\x89PNG")
    assert render_backtest(result.holdout).startswith(b"\x89PNG")


def test_the_holdout_does_not_affect_the_search_and_can_reject_it(location):
    whipsaws = generate_walk(2000, drift=0.02 * np.sin(np.arange(2000)))
    original = optimize(location, build_inputs(RULES, CYCLES))
    other_location = StudyLocation(location.storage, "other")
    altered = optimize(other_location, build_inputs(RULES, join_series(CYCLES, whipsaws, 1500)))
    assert altered.trials == original.trials
    assert altered.training.assessment.verdict == "possible_edge"
    assert altered.assessment.summary.startswith("No edge: the hold-out returned -")


def test_invented_prices_and_few_trades_are_never_an_edge():
    invented = backtest_algorithm(build_inputs(RULES, replace(CYCLES, is_synthetic=True)))
    assert invented.assessment.summary == "No edge: the prices are invented."
    brief = backtest_algorithm(build_inputs(RULES, CYCLES.slice_bars(None, 300)))
    assert (brief.assessment.verdict, brief.assessment.has_too_few_trades) == ("no_edge", True)


def test_the_deflated_sharpe_ratio_has_its_stated_error_rate():
    returns = np.random.default_rng(0).normal(0, 0.01, (300, 20, 100))
    sharpes = returns.mean(axis=2) / returns.std(axis=2)
    best = returns[np.arange(300), sharpes.argmax(axis=1)]

    def get_false_positive_rate(samples, trial_count):
        return np.mean([compute_deflated_sharpe(row, trial_count) >= 0.95 for row in samples])

    assert 0.02 < get_false_positive_rate(returns[:, 0], 1) < 0.08
    assert get_false_positive_rate(best, 1) > 0.5
    assert get_false_positive_rate(best, 20) < 0.05
    assert np.mean([compute_deflated_sharpe(row, 20) for row in best]) == pytest.approx(
        0.5, abs=0.05
    )


def test_an_interrupted_study_resumes_and_reports_once(location):
    completed = []

    def interrupt_at_third(progress):
        completed.append(progress.completed)
        if progress.completed == 3:
            suggest_parameters(location, {"fast": 7, "slow": 33})
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        optimize(location, report_progress=interrupt_at_third)
    result = optimize(location, report_progress=interrupt_at_third)
    assert completed == list(range(1, 9))
    assert result.trials[0].parameters == {"fast": 5, "slow": 20, "distance": 3.0}
    assert result.trials[3].parameters.items() > {"fast": 7, "slow": 33}.items()
    assert len({str(trial.parameters) for trial in result.trials}) == 8
    assert optimize(location, trials=50, report_progress=pytest.fail) == result
    with pytest.raises(UserError, match="has finished"):
        suggest_parameters(location, {"fast": 7})
    with pytest.raises(UserError, match="was started with another"):
        optimize(location, build_inputs(RULES, generate_walk(800, seed=1)))


def test_a_study_can_end_early(location):
    result = optimize(location, trials=100, settings={"early_stop_trials": 3})
    assert (result.stop_reason, result.trials[-4].value) == ("early_stop", result.best_value)
    result = optimize(StudyLocation(location.storage, "other"), should_stop=lambda: True)
    assert (result.stop_reason, result.trial_count) == ("stopped", 1)


def test_the_objective_is_an_expression_over_the_metrics(location):
    result = optimize(location, settings={"objective": "pnl_usd - 2 * max_drawdown_pct"}, trials=2)
    metrics = result.training.metrics
    assert result.best_value == pytest.approx(float(metrics.pnl_usd) - 2 * metrics.max_drawdown_pct)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"objective": "sharp"}, "did you mean sharpe"),
        ({"objective": "ema(close, 3)"}, "unknown name ema"),
        ({"objective": "3"}, "must be a number made from"),
        ({"holdout_pct": float("nan")}, "holdout_pct must be"),
        ({"min_trades": 999}, "none of 2 trials has a value; in the first: "),
    ],
)
def test_bad_settings_are_explained(location, settings, expected):
    with pytest.raises(UserError, match=expected):
        optimize(location, settings=settings, trials=2)


def test_worker_processes_give_the_same_values(location):
    parallel = optimize(location, settings={"workers": 2}, trials=5)
    assert parallel.trials == optimize(StudyLocation(location.storage, "other"), trials=5).trials


def test_two_processes_share_a_study_on_postgresql(postgres):
    url, reports = postgres.create_database(), ([], [])

    def join_study(report):
        return optimize(StudyLocation(url, "shared"), trials=14, report_progress=report.append)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(join_study, reports)
    assert all(reports)
    assert 14 <= sum(map(len, reports)) <= 15
    # Both may start the last trial, and the one that ends first then lacks the other's.
    shorter, longer = sorted((first, second), key=lambda result: result.trial_count)
    assert shorter.trial_count >= 14
    assert all(trial in longer.trials for trial in shorter.trials)
    assert shorter == longer or shorter.trial_count + 1 == longer.trial_count
    query = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename = 'alembic_version'"
    assert execute_sql(url, query) == [("optuna",)]


def test_walk_forward_trades_each_window_with_earlier_bars_only():
    settings = WalkForwardSettings(trials=3, train_days=12.5, test_days=6.25)
    result = run_walk_forward(INPUTS, settings)
    tested, windows = result.out_of_sample, result.windows
    assert [window.test_start_ms for window in windows] == list(WALK.time_ms[300::150])
    assert (tested.start_ms, tested.bar_count, result.trial_count) == (WALK.time_ms[300], 500, 12)
    assert sum(window.test_trades for window in windows) == len(tested.trades)
    assert len(json.dumps(result.summarize(), default=str)) < 4000
    window = windows[1]
    alone = build_inputs(RULES, WALK, start_ms=window.test_start_ms, end_ms=window.test_end_ms)
    pnl_usd = backtest_algorithm(alone, window.parameters).metrics.pnl_usd
    assert float(pnl_usd) == pytest.approx(window.test_pnl_usd, abs=0.01)
    altered = build_inputs(RULES, join_series(WALK, generate_walk(800, seed=9), 450))
    first, second, *_ = run_walk_forward(altered, settings).windows
    assert (first, second.parameters) == (windows[0], window.parameters)
    with pytest.raises(UserError, match="do not fit"):
        run_walk_forward(INPUTS, WalkForwardSettings(train_days=100))
