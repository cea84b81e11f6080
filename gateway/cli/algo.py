"""`algo`. The commands in this module write and test algorithms, with no running gateway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from gateway.algorithms.templates import TEMPLATES, render_template
from gateway.cli import algo_format
from gateway.cli.algo_inputs import input_options, load_inputs, parse_assignments
from gateway.cli.algo_runs import RUN_COMMANDS
from gateway.cli.common import (
    get_current_home,
    home_option,
    output_options,
    print_result,
    reduce_garbage_collection,
)
from gateway.cli.report_options import EXISTING_FILE, create_file, force_option, print_report
from gateway.common.progress import track_progress
lazy from gateway.algorithms.definition import load_algorithm, parse_algorithm
lazy from gateway.algorithms.strategy import Strategy
lazy from gateway.backtest import optimization, plots, walk_forward
lazy from gateway.backtest.inputs import BacktestInputs
lazy from gateway.backtest.results import backtest_algorithm
lazy from gateway.backtest.search import Progress, ProgressCallback
lazy from gateway.backtest.study_storage import StudyLocation
lazy from gateway.backtest.trial_log import TrialLog
lazy from gateway.indicators.catalog import load_talib_without_pandas

_YAML_SUFFIXES = (".yaml", ".yml")
RUN_COMMAND_NAMES = {command.name for command in RUN_COMMANDS}  # they evaluate no indicator


@click.group()
def algo() -> None:
    """Write, test, optimise and run algorithms."""
    if click.get_current_context().invoked_subcommand not in RUN_COMMAND_NAMES:
        load_talib_without_pandas()


for run_command in RUN_COMMANDS:
    algo.add_command(run_command)


@algo.command("new")
@click.argument("name", metavar="NAME|FILE", required=False)
@click.option("--template", type=click.Choice(TEMPLATES), help="Default: ema-cross.")
@click.option("--market", default="BTC", metavar="NAME", help="Default: BTC.")
@click.option("--interval", default="1h", metavar="1m|1h|...", help="Default: 1h.")
@force_option
@home_option
def create_algorithm(
    name: str | None, template: str | None, market: str, interval: str, force: bool
) -> None:
    """Write an algorithm that runs at once, as NAME.yaml."""
    path = Path(name or template or TEMPLATES[0])
    if path.suffix.lower() not in _YAML_SUFFIXES:
        path = Path(f"{path}.yaml")
    template = template or (path.stem if path.stem in TEMPLATES else TEMPLATES[0])
    text = render_template(template, path.stem, market, interval)
    parse_algorithm(text, str(path))
    with create_file(path, force) as file:
        file.write(text.encode())
    click.echo(f"Wrote {path}. Test it with: backstay algo backtest {path} --candles FILE")


@algo.command("validate")
@click.argument("file", type=EXISTING_FILE)
@output_options
def validate_algorithm(file: Path) -> None:
    """Check an algorithm. An error gives the line, the column and the fix."""
    algorithm = load_algorithm(file)
    strategy = Strategy(algorithm)
    result = {
        "name": algorithm.name,
        "markets": algorithm.get_markets(),
        "interval": algorithm.interval,
        "parameters": strategy.values,
        "lookback_bars": strategy.lookback_bars,
    }
    line = (
        f"{file} is valid: {algorithm.name} on {', '.join(algorithm.get_markets())}, "
        f"{algorithm.interval}, with a warm-up of {strategy.lookback_bars:,} bars."
    )
    print_result(result, lambda _: [line])


def _open_trial_log(inputs: BacktestInputs, options: object) -> TrialLog:
    return TrialLog(get_current_home().algorithms, inputs, options)


def _write_plot(path: Path | None, render_image: Callable[[], bytes]) -> None:
    if path:
        with create_file(path, force=True) as file:
            file.write(render_image())


@algo.command("backtest")
@click.option("--set", "assignments", metavar="NAME=VALUE", multiple=True, help="A parameter.")
@click.option("--trades", "lists_trades", is_flag=True, help="List every trade.")
@input_options
def run_backtest(
    assignments: tuple[str, ...], lists_trades: bool, plot: Path | None, **options: Any
) -> None:
    """Run an algorithm over candles, under a policy's sizing, checks and exits."""
    reduce_garbage_collection()
    overrides = parse_assignments(",".join(assignments)) if assignments else {}
    inputs = load_inputs(**options)
    log = _open_trial_log(inputs, inputs.algorithm.resolve_parameters(overrides))
    with track_progress("Backtesting"):
        result = backtest_algorithm(inputs, overrides, log.count_other_trials())
    try:
        log.record_trials(1)
    except OSError as error:
        result.notes.append(f"This trial is not counted in later results: {error}")
    print_report(result, partial(algo_format.format_backtest, lists_trades=lists_trades))
    _write_plot(plot, lambda: plots.render_backtest(result))


def search_options[Function: Callable[..., Any]](command: Function) -> Function:
    for flag, kind, summary in (
        ("--workers", int, "Processes that run trials. Default: 1."),
        ("--seed", int, "Default: 0."),
        ("--min-trades", int, "A trial with fewer has no value. Default: 10, or 5 in a window."),
        ("--objective", str, "An expression over the metrics, to maximise. Default: sharpe."),
        ("--trials", int, "Default: 100, or 50 for each window."),
    ):
        command = click.option(flag, type=kind, help=summary)(command)
    return command


def _pop_settings(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Remove `names` from `options`, and return those that the user gave."""
    return {name: value for name in names if (value := options.pop(name)) is not None}


@contextmanager
def _track_trials(log: TrialLog) -> Iterator[ProgressCallback]:
    """Show progress on a terminal, and count each trial as it finishes."""

    def report_progress(progress: Progress) -> None:
        log.record_trials(progress.completed)
        best = "none" if progress.best_value is None else f"{progress.best_value:.4g}"
        activity.completed, activity.total = progress.completed, progress.total
        activity.detail = f"trial {progress.completed:,} of {progress.total:,}, best value {best}"

    with track_progress("Optimising") as activity:
        yield report_progress


@algo.command("walk-forward")
@click.option("--train-days", type=float, help="Default: three times the test window.")
@click.option("--test-days", type=float, help="Default: the length that gives five windows.")
@search_options
@input_options
def run_walk_forward(plot: Path | None, **options: Any) -> None:
    """Optimise on rolling windows, and report the windows that follow them."""
    settings_type = walk_forward.WalkForwardSettings
    settings = settings_type(**_pop_settings(options, settings_type.__struct_fields__))
    inputs = load_inputs(**options)
    log = _open_trial_log(inputs, settings)
    with _track_trials(log) as report_progress:
        result = walk_forward.run_walk_forward(
            inputs, settings, log.count_other_trials(), report_progress
        )
    print_report(result, algo_format.format_walk_forward)
    _write_plot(plot, lambda: plots.render_backtest(result.out_of_sample))


@algo.command("optimize")
@search_options
@click.option("--holdout", "holdout_pct", type=float, metavar="PCT", help="Default: 25.")
@click.option(
    "--early-stop", "early_stop_trials", type=int, help="End after this many trials with no gain."
)
@click.option("--timeout", "timeout_seconds", type=float, metavar="SECONDS", help="End after this.")
@click.option(
    "--suggest", "suggestions", metavar="NAME=VALUE,...", multiple=True, help="Try these first."
)
@click.option(
    "--storage",
    metavar="FILE|URL",
    envvar="BACKSTAY_STUDY_STORAGE",
    help="A postgresql:// URL shares the study between machines. Default: a file in the home.",
)
@input_options
def run_optimization(
    suggestions: tuple[str, ...], storage: str | None, plot: Path | None, **options: Any
) -> None:
    """Search the parameters' ranges, and test the best on the latest bars.

    The same command resumes an interrupted study, or joins a shared one.
    """
    settings_type = optimization.OptimizationSettings
    given = _pop_settings(options, settings_type.__struct_fields__)
    settings, suggested = settings_type(**given), list(map(parse_assignments, suggestions))
    inputs = load_inputs(**options)
    log = _open_trial_log(inputs, ["optimize", given | {"workers": None}, suggested])
    name, home = f"{inputs.algorithm.name}-{log.key}", get_current_home()
    if storage is None:
        home.create()
    location = StudyLocation(storage or str(home.algorithms / f"{name}.journal"), name)
    with _track_trials(log) as report_progress:
        result = optimization.run_optimization(
            inputs, settings, location, log.count_other_trials(), suggested, report_progress
        )
    log.record_trials(result.trial_count)
    print_report(result, algo_format.format_optimization)
    _write_plot(plot, lambda: plots.render_optimization(result))
