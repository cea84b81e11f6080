"""`candles import`, `update` and `list`."""

from collections.abc import Iterator
from typing import Any
lazy import asyncio

import click
lazy import msgspec

from gateway.cli.common import (
    format_table,
    get_current_home,
    output_options,
    print_result,
    run_command,
)
from gateway.cli.report_options import date_order_option
from gateway.common.errors import UserError
from gateway.common.progress import iterate_with_progress
from gateway.model.candle import INTERVALS_MS
from gateway.model.price_source import PRICE_WARNINGS
lazy from gateway.backtest.candle_files import read_market_file
lazy from gateway.common.cell_parsers import DateOrder
lazy from gateway.marketdata import history
lazy from gateway.marketdata.candle_records import find_gaps
lazy from gateway.marketdata.candle_store import (
    CandleStore,
    SeriesSummary,
    describe_gaps,
    format_interval,
    format_time,
)

type Json = dict[str, Any]


@click.group()
def candles() -> None:
    """The local store of candles and funding rates."""


@candles.command("import")
@click.argument("files", metavar="[MARKET=]FILE...", nargs=-1, required=True)
@click.option("--market", metavar="NAME", help="Default: the market in each file's name.")
@date_order_option
@output_options
def import_files(files: tuple[str, ...], market: str | None, date_order: DateOrder | None) -> None:
    """Add CSV or JSON files. Nothing is stored if any of them is invalid."""
    home = get_current_home()
    parsed = [
        read_market_file(file, (), date_order, market)
        for file in iterate_with_progress("Reading files", files)
    ]
    home.create()
    store = CandleStore(home.candles)
    results = [
        {
            "market": file.candles.market,
            "interval": format_interval(file.candles.interval_ms),
            "candles": len(file.candles),
            "new_candles": store.save_candles("imported", file.candles),
            "first_ms": int(file.candles.time_ms[0]),
            "last_ms": int(file.candles.time_ms[-1]),
            "notes": [*file.notes, *describe_gaps(file.candles)],
        }
        for file in iterate_with_progress("Storing candles", parsed)
    ]

    def format_lines(results: list[Json]) -> Iterator[str]:
        for result in results:
            yield (
                "Imported {candles:,} {interval} candles of {market} ({new_candles:,} new), "
            ).format_map(result) + (
                f"from {format_time(result['first_ms'])} to {format_time(result['last_ms'])} UTC."
            )
            yield from result["notes"]

    print_result(results, format_lines)


@candles.command("update")
@click.argument("markets", metavar="[MARKET]...", nargs=-1)
@click.option(
    "--interval",
    "intervals",
    type=click.Choice([name for name in INTERVALS_MS if name != "1M"]),
    metavar="1m|1h|...",
    multiple=True,
    help="Repeatable. Default: those that are stored, or else 1h.",
)
@click.option(
    "--exchange",
    type=click.Choice(["mainnet", "testnet"]),
    help="Download from there, with no key. Default: the home's exchange.",
)
@output_options
def update_series(
    markets: tuple[str, ...], intervals: tuple[str, ...], exchange: str | None
) -> None:
    """Download new candles and funding rates. Default: of every stored market."""
    home = get_current_home()
    store = CandleStore(home.candles)
    stored = [summary.key for summary in store.list_series()]
    if not markets and not stored:
        raise UserError("the store is empty: name a market, as in `backstay candles update BTC`")
    requests = []
    for market in markets or dict.fromkeys(key.market for key in stored):
        name = history.match_market_name(market, {key.market for key in stored})
        known = {format_interval(key.interval_ms) for key in stored if key.market == name}
        selected = intervals or [name for name in INTERVALS_MS if name in known] or ["1h"]
        requests += [(market, interval) for interval in selected]

    async def update_from_network(network: str) -> list[Json]:
        home.create()
        async with history.open_downloader(network, store) as (downloader, listed):
            return [
                msgspec.to_builtins(
                    await history.update_market(downloader, listed, *request, timeout_seconds=None)
                )
                for request in iterate_with_progress("Downloading", requests)
            ]

    results = asyncio.run(update_from_network(exchange)) if exchange else []
    for market, interval in () if exchange else iterate_with_progress("Downloading", requests):
        new_count = 0
        while True:  # one command ends before the admin client's timeout
            result = run_command("candles_update", market=market, interval=interval)
            new_count += result["new_candles"]
            if result["is_complete"]:
                break
        results.append(result | {"new_candles": new_count})

    def format_lines(results: list[Json]) -> Iterator[str]:
        for result in results:
            summary = result["error"] or "{new_candles:,} new candles from {source}".format_map(
                result
            )
            yield f"{result['market']} {result['interval']}: {summary}"
        yield from _list_warnings(results)

    print_result(results, format_lines)
    if any(result["error"] for result in results):
        raise SystemExit(1)


def _list_warnings(rows: list[Json]) -> list[str]:
    sources = {row["source"] for row in rows}
    return [f"{name}: {text}" for name, text in PRICE_WARNINGS.items() if name in sources]


def _describe_series(store: CandleStore, summary: SeriesSummary) -> Json:
    key = summary.key
    funding_range = store.get_funding_range(key.source, key.market)
    return {
        "market": key.market,
        "interval": format_interval(key.interval_ms),
        "source": key.source,
        "is_synthetic": key.source in PRICE_WARNINGS,
        "candles": summary.candle_count,
        "first_ms": summary.first_ms,
        "last_ms": summary.last_ms,
        "gaps": [{"start_ms": s, "end_ms": e} for s, e in find_gaps(store.read_series(key))],
        "funding_from_ms": funding_range and funding_range[0],
    }


@candles.command("list")
@click.argument("market", required=False)
@output_options
def list_series(market: str | None) -> None:
    """Show the stored series. With MARKET, show its gaps too."""
    store = CandleStore(get_current_home().candles)
    stored = store.list_series()
    if market:
        name = history.match_market_name(market, {summary.key.market for summary in stored})
        stored = [summary for summary in stored if summary.key.market == name]

    def format_lines(rows: list[Json]) -> Iterator[str]:
        if not rows:
            yield "No candles are stored. `backstay candles import` and `candles update` add some."
            return
        header = (
            "MARKET",
            "INTERVAL",
            "SOURCE",
            "CANDLES",
            "FROM (UTC)",
            "TO",
            "GAPS",
            "FUNDING FROM",
        )
        cells = [
            (
                *(row["market"], row["interval"], row["source"], f"{row['candles']:,}"),
                *(format_time(row["first_ms"]), format_time(row["last_ms"]), len(row["gaps"])),
                row["funding_from_ms"] and format_time(row["funding_from_ms"]),
            )
            for row in rows
        ]
        yield from format_table([header, *cells])
        for row in rows if market else ():
            for gap in row["gaps"]:
                start, end = format_time(gap["start_ms"]), format_time(gap["end_ms"])
                yield f"Gap in {row['interval']} ({row['source']}): {start} to {end}"
        yield from _list_warnings(rows)

    print_result([_describe_series(store, summary) for summary in stored], format_lines)
