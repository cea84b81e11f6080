"""`signals list`, `import` and `export`."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
lazy import json

import click
lazy import msgspec
lazy from msgspec.structs import asdict

from gateway.cli.common import account_options, format_table, run_command
from gateway.cli.report_options import (
    EXISTING_FILE,
    NEW_FILE,
    Json,
    date_order_option,
    filter_options,
    force_option,
    format_time,
    print_report,
    resolve_account_query,
    truncate_line,
    write_export,
)
from gateway.common.progress import track_progress
lazy from gateway.common.cell_parsers import DateOrder
lazy from gateway.node.report_jobs import Export, FileName
lazy from gateway.reports.signal_import import plan_import
lazy from gateway.reports.signal_io import read_signals
lazy from gateway.reports.signals import iterate_signals

BATCH_BYTES = 2**20  # one signal more still fits a request to the gateway
BATCH_SIGNALS = 1000  # about a second of the gateway's time
COLUMNS = ("source", "event", "market", "side", "entry", "stop", "target", "text")

signal_filters = filter_options("agent", "market", "since", "until")
source_option = click.option("--source", metavar="NAME", help="Only this source's.")


@click.group()
def signals() -> None:
    """Sources' calls, as they were published."""


def _format_signals(records: list[Json]) -> list[str]:
    rows = [
        [
            signal["id"],
            format_time(signal["captured_ms"]),
            "live" if signal["live"] else "imported",
            *(truncate_line(signal[key], 40) if signal[key] else None for key in COLUMNS),
        ]
        for signal in records
    ]
    header = ["ID", "UTC", "CAPTURE", *map(str.upper, COLUMNS)]
    return format_table([header, *rows]) if rows else ["No signal matches."]


@signals.command("list")
@source_option
@signal_filters
@click.option("--limit", default=50, type=click.IntRange(1, 10_000), help="Default: 50.")
@account_options
def list_signals(source: str | None, limit: int, **fields: Any) -> None:
    """Show the latest records, oldest first."""
    reader, query = resolve_account_query(fields)
    latest = list(islice(iterate_signals(reader, query, source, newest_first=True), limit))[::-1]
    print_report(
        [{"id": row.seq, "agent": row.agent} | asdict(signal) for row, signal in latest],
        _format_signals,
    )


def _split_batches(records: Sequence[object]) -> Iterator[list[Any]]:
    batch, size_bytes = [], 0
    for record in records:
        batch.append(msgspec.to_builtins(record))
        size_bytes += len(json.dumps(batch[-1]))
        if size_bytes >= BATCH_BYTES or len(batch) == BATCH_SIGNALS or record is records[-1]:
            yield batch
            batch, size_bytes = [], 0


def _format_import(summary: Json, *, is_preview: bool) -> Iterator[str]:
    verb = "Would import" if is_preview else "Imported"
    yield f"{verb} {summary['imported']:,}; {summary['known']:,} were already recorded."
    if summary["withdrawn"]:
        verb = "Would withdraw" if is_preview else "Withdrew"
        yield f"{verb} {summary['withdrawn']:,} that an earlier import recorded differently."
    if summary["absent"]:
        yield f"{summary['absent']:,} earlier imports are missing: --replace withdraws them."
    if summary["unread_columns"]:
        yield f"Columns not read: {truncate_line(', '.join(summary['unread_columns']), 300)}."


@signals.command("import")
@click.argument("file", type=EXISTING_FILE)
@click.option("--source", metavar="NAME", help="For records that name none.")
@date_order_option
@click.option("--replace", is_flag=True, help="Withdraw earlier imports that the file lacks.")
@click.option("--preview", is_flag=True, help="Count, and record nothing.")
@account_options
def import_signals(
    file: Path, source: str | None, date_order: DateOrder | None, replace: bool, preview: bool
) -> None:
    """Add signals from JSON Lines or CSV. They are marked as not captured live."""
    with track_progress("Reading signals"):
        parsed = read_signals(file, source, date_order)
    reader, _ = resolve_account_query({})
    plan = plan_import(reader, parsed, None, replaces=replace)
    if not preview:
        with track_progress("Importing", len(plan.withdrawals) + len(plan.captures)) as activity:
            for key, records in (("withdrawals", plan.withdrawals), ("captures", plan.captures)):
                for batch in _split_batches(records):
                    arguments: Json = {key: batch}
                    run_command("signals_import", **arguments)
                    activity.completed += len(batch)
    print_report(plan.summary, partial(_format_import, is_preview=preview))


@signals.command("export")
@click.argument("file", type=NEW_FILE)
@source_option
@signal_filters
@force_option
@account_options
def export_signals(file: Path, source: str | None, force: bool, **fields: Any) -> None:
    """Write signals as JSON Lines, with their images, or as CSV if FILE ends in .csv."""
    name: FileName = "signals.csv" if file.suffix.lower() == ".csv" else "signals.jsonl"
    write_export(Export(name, *resolve_account_query(fields), source), file, force, "signals")
