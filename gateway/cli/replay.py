"""`replay`."""

from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any
lazy import asyncio

import click
lazy import msgspec

from gateway.cli.common import (
    account_options,
    format_table,
    get_current_home,
    reduce_garbage_collection,
    run_command,
)
from gateway.cli.report_options import (
    EXISTING_FILE,
    STATISTIC_COLUMNS,
    Json,
    create_file,
    date_order_option,
    filter_options,
    format_amount,
    format_statistics,
    format_time,
    plot_option,
    print_report,
    resolve_account_query,
    truncate_line,
)
from gateway.common.progress import track_progress
lazy from gateway.backtest.candle_files import load_candle_files
lazy from gateway.backtest.policy_comparison import compare_policies
lazy from gateway.backtest.recorded_inputs import (
    RecordedInputs,
    load_account_policy,
    load_from_file,
)
lazy from gateway.charts.equity import render_equity_chart
lazy from gateway.common.cell_parsers import DateOrder
lazy from gateway.common.logging import configure_logs
lazy from gateway.marketdata import history
lazy from gateway.marketdata.candle_store import CandleStore
lazy from gateway.model.policy import Policy
lazy from gateway.node.report_jobs import ReplayJob
lazy from gateway.policy import loader
lazy from gateway.reports import equity_curve
lazy from gateway.reports.ledger_reader import LedgerReader
lazy from gateway.reports.search import Query

LISTED_CALLERS = LISTED_DIFFERENCES = 20


def _load_policies(names: tuple[str, ...], reader: LedgerReader | None) -> dict[str, Policy]:
    if not names:
        if reader:
            return {"in force": load_account_policy(reader)}
        names = ("default",)
    return {name: loader.read_policy(loader.resolve_source(name, Path.cwd()))[0] for name in names}


def _load_script(
    file: Path | None,
    of_decisions: bool,
    source: str | None,
    date_order: DateOrder | None,
    fields: Json,
) -> tuple[RecordedInputs, LedgerReader | None]:
    if of_decisions and (file or source):
        raise click.UsageError("--decisions takes neither --signals nor --source")
    if file is None:
        reader, query = resolve_account_query(fields)
        return ReplayJob(reader, query, of_decisions, source).load_script(), reader
    if fields["run"]:
        raise click.UsageError("a file of signals has no runs")
    return load_from_file(file, Query(**fields), source, date_order), None


def _load_stored_candles(
    script: RecordedInputs, exchange: str | None, interval: str | None, of_decisions: bool
) -> tuple[list[history.ReplaySeries], list[str]]:
    """Update the candle store, and return its series with the assumptions to report."""
    first_calls_ms, home = script.get_first_input_times_ms(), get_current_home()

    async def download_series(exchange: str) -> tuple[list[history.ReplaySeries], list[str]]:
        store = CandleStore(home.candles) if home.path.is_dir() else None
        async with history.open_downloader(exchange, store) as (downloader, markets):
            selection = await history.select_candles(
                downloader, markets, first_calls_ms, interval, needs_own_prices=True
            )
            return selection.load_series()

    if exchange:
        return asyncio.run(download_series(exchange))
    reply = run_command(
        "replay_candles",
        first_calls_ms=first_calls_ms,
        interval=interval,
        of_decisions=of_decisions,
    )
    return msgspec.convert(reply, history.CandleSelection).load_series()


def _build_comparison(outcomes: list[Json]) -> Iterator[list[object]]:
    def build_row(label: str, cells: Any) -> list[object]:
        return [label, *cells]

    yield build_row("", (outcome["policy"] for outcome in outcomes))
    yield build_row("accepted", (outcome["accepted"] for outcome in outcomes))
    yield build_row("refused", (len(outcome["refusals"]) for outcome in outcomes))
    for code in dict.fromkeys(code for outcome in outcomes for code in outcome["refused"]):
        yield build_row(f"  {code}", (outcome["refused"].get(code, 0) for outcome in outcomes))
    yield build_row(
        "saved by refusing, USD", (format_amount(outcome["saved_usd"]) for outcome in outcomes)
    )
    yield build_row(
        "cost of refusing, USD", (format_amount(outcome["cost_usd"]) for outcome in outcomes)
    )
    if any(outcome["unpriced"] for outcome in outcomes):
        yield build_row("refusals with no price", (outcome["unpriced"] for outcome in outcomes))
    for key in ("pnl", "fees", "funding"):
        yield build_row(
            f"{key}, USD", (format_amount(outcome["total"][f"{key}_usd"]) for outcome in outcomes)
        )
    yield build_row(
        "final equity, USD", (format_amount(outcome["final_equity_usd"]) for outcome in outcomes)
    )
    yield build_row("closed at the end", (outcome["closed_at_end"] for outcome in outcomes))
    yield build_row(
        "locked out",
        (
            outcome["locked_out_ms"] and format_time(outcome["locked_out_ms"])
            for outcome in outcomes
        ),
    )


def _format_differences(differences: list[Json]) -> Iterator[str]:
    def format_result(result: Json) -> str:
        if result["pnl_usd"] is None:
            return str(result["code"] or "no closed trade")
        return f"{result['size']} for {format_amount(result['pnl_usd'])}"

    if not differences:
        return
    yield ""
    yield f"{len(differences):,} entries differed in size or were refused; --json lists them all."
    rows = [
        [
            format_time(call["at_ms"]),
            *(truncate_line(call[key], 32) for key in ("market", "by")),
            *map(format_result, call["results"].values()),
        ]
        for call in differences[:LISTED_DIFFERENCES]
    ]
    yield from format_table([["UTC", "MARKET", "BY", *differences[0]["results"]], *rows])


def _format_replay(result: Json) -> Iterator[str]:
    spans = ", ".join(f"{market} {ms / 60_000:g} min" for market, ms in result["bar_ms"].items())
    yield f"{result['entries']:,} entries replayed. Bars: {spans}."
    yield from (
        f"{count:,} skipped: {truncate_line(reason, 80)}"
        for reason, count in result["skipped"].items()
    )
    yield ""
    yield from format_table(list(_build_comparison(result["outcomes"])))
    rows = []
    for outcome in result["outcomes"]:
        parts = [(outcome["policy"], outcome["total"])]
        for key, prefix in (("markets", "in"), ("callers", "by")):
            if 1 < len(outcome[key]) <= LISTED_CALLERS:
                parts += [
                    (f"  {prefix} {truncate_line(name, 32)}", f) for name, f in outcome[key].items()
                ]
        rows += [
            [name, *format_statistics(statistics), statistics["note"] or ""]
            for name, statistics in parts
        ]
    yield ""
    yield from format_table([["POLICY", *STATISTIC_COLUMNS.values(), ""], *rows])
    yield from _format_differences(result["differences"])
    yield ""
    yield from result["assumptions"]


@click.command()
@click.option("--signals", "file", type=EXISTING_FILE, help="Default: those in the ledger.")
@click.option("--decisions", is_flag=True, help="Replay what agents and bots sent instead.")
@click.option(
    "--policy",
    "policies",
    metavar="NAME|FILE",
    multiple=True,
    help="Repeat it to compare. Default: the account's, or for a file `default`.",
)
@click.option(
    "--candles", metavar="[MARKET=]FILE", multiple=True, help="A CSV file for each market."
)
@click.option(
    "--exchange",
    metavar="mainnet|testnet|URL",
    help="Where candles come from, if not from files. Default: the home's store and exchange.",
)
@click.option("--interval", metavar="1m|1h|...", help="Of those. Default: the finest that reach.")
@click.option(
    "--balance", default=10_000, type=click.IntRange(10, 10**9), help="In USD. Default: 10,000."
)
@click.option("--source", metavar="NAME", help="Only this source's signals.")
@filter_options("agent", "run", "market", "since", "until")
@date_order_option
@plot_option
@account_options
def replay(
    file: Path | None,
    decisions: bool,
    policies: tuple[str, ...],
    candles: tuple[str, ...],
    exchange: str | None,
    interval: str | None,
    balance: int,
    source: str | None,
    date_order: DateOrder | None,
    plot: Path | None,
    **fields: Any,
) -> None:
    """Show what a policy would have refused, saved and cost."""
    if candles and (exchange or interval):
        raise click.UsageError("--candles takes neither --exchange nor --interval")
    reduce_garbage_collection()
    configure_logs("error")
    script, reader = _load_script(file, decisions, source, date_order, fields)
    named_policies = _load_policies(policies, reader)
    if candles:
        series, assumptions = load_candle_files(candles, script.get_first_input_times_ms())
    else:
        with track_progress("Loading candles"):
            series, assumptions = _load_stored_candles(script, exchange, interval, decisions)
    with track_progress("Replaying", total=1) as activity:

        def report_progress(fraction: float) -> None:
            activity.completed = fraction

        result = compare_policies(
            script,
            series,
            named_policies,
            Decimal(balance),
            report_progress,
            assumptions,
            get_current_home().calendar,
        )
    print_report(result, _format_replay)
    if plot:
        curves = [
            equity_curve.compute_pnl_curve(outcome.policy, outcome.trades)
            for outcome in result.outcomes
        ]
        with create_file(plot, force=True) as image_file:
            image_file.write(render_equity_chart(*curves))
