"""`calendar import`, `list`, `update` and `remove`."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import click
lazy import msgspec

from gateway.cli.common import (
    format_command_line,
    format_table,
    output_options,
    print_result,
    run_command,
)
from gateway.cli.report_options import date_order_option
from gateway.common.clock import DAY_MS, format_time_ms, resolve_timezone, wall_clock_ms
from gateway.common.progress import track_progress
lazy from gateway.marketdata.calendar.fields import ParseOptions, parse_currency
lazy from gateway.marketdata.calendar.files import parse_calendar_file

_IMPACT = click.Choice(["high", "medium", "low"], case_sensitive=False)
_DATE = click.DateTime(["%Y-%m-%d"])


@click.group()
def calendar() -> None:
    """Economic events, for agents and for the policy's `blackout`."""


def _format_sources(result: dict[str, Any]) -> Iterator[str]:
    rows = [
        (
            source["name"],
            "feed" if source["is_feed"] else "file",
            source["event_count"],
            format_time_ms(source["updated_ms"]),
            format_time_ms(source["covers_until_ms"]),
            source["error"] or "",
        )
        for source in result["sources"]
    ]
    if rows:
        yield from format_table([("SOURCE", "KIND", "EVENTS", "READ", "COVERS UNTIL", ""), *rows])
    if until_ms := result["current_until_ms"]:
        yield f"The calendar is current until {format_time_ms(until_ms)}."
    else:
        command = format_command_line("calendar update forexfactory")
        yield (
            "The calendar is NOT current, so a policy with a blackout refuses every entry. "
            f"Import a newer file, or run `{command}`."
        )


def _parse_timezone(_: click.Context, __: click.Parameter, name: str | None) -> ZoneInfo | None:
    try:
        return None if name is None else ZoneInfo(resolve_timezone(name))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@calendar.command("import")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--name", help="The source that it replaces. Default: the file's name.")
@click.option(
    "--timezone",
    metavar="ZONE",
    callback=_parse_timezone,
    help="Of times that state none. Default: UTC.",
)
@click.option("--impact", type=_IMPACT, default="high", help="Of unrated events. Default: high.")
@click.option("--currency", default="ALL", help="Of events that state none. Default: all.")
@date_order_option
@output_options
def import_file(file: Path, name: str | None, **options: Any) -> None:
    """Read iCalendar, the weekly calendar's JSON, or CSV with time,title,currency,impact."""
    options["currency"] = parse_currency(options["currency"])
    with track_progress("Reading events"):
        parsed = parse_calendar_file(file, ParseOptions(**options), wall_clock_ms())
    events = msgspec.to_builtins(parsed.events)
    result = run_command(
        "calendar_import", creates_home=True, name=name or file.name[-60:], events=events
    )
    lines = [f"Imported {len(events)} events.", *(f"Warning: {text}." for text in parsed.warnings)]
    print_result(
        result | {"warnings": parsed.warnings}, lambda _: [*lines, *_format_sources(result)]
    )


def _convert_to_ms(day: datetime) -> int:
    return int(day.replace(tzinfo=UTC).timestamp()) * 1000


@calendar.command("list")
@click.option("--from", "first_day", type=_DATE, metavar="DATE", help="In UTC. Default: now.")
@click.option("--to", "last_day", type=_DATE, metavar="DATE", help="Inclusive.")
@click.option("--hours", type=click.FloatRange(0, 10**6, min_open=True), help="Instead of --to.")
@click.option("--impact", type=_IMPACT, help="The lowest impact to show.")
@click.option("--currency", "currencies", multiple=True, help="May be repeated.")
@output_options
def list_events(
    first_day: datetime | None,
    last_day: datetime | None,
    hours: float | None,
    impact: str | None,
    currencies: tuple[str, ...],
) -> None:
    """Show upcoming events, and how fresh each source is."""

    def format_lines(result: dict[str, Any]) -> Iterator[str]:
        rows = [
            (
                format_time_ms(event["time_ms"]) + (" (all day)" * ("duration_ms" in event)),
                *(
                    event.get(key)
                    for key in ("currency", "impact", "title", "forecast", "previous")
                ),
            )
            for event in result["events"]
        ]
        header = ("TIME", "CURRENCY", "IMPACT", "EVENT", "FORECAST", "PREVIOUS")
        yield from format_table([header, *rows]) if rows else ["No known events."]
        yield ""
        yield from _format_sources(result)

    if last_day and hours:
        raise click.UsageError("give --to or --hours, not both")
    result = run_command(
        "calendar_list",
        start_ms=first_day and _convert_to_ms(first_day),
        end_ms=last_day and _convert_to_ms(last_day) + DAY_MS - 1,
        hours=hours,
        impact=impact or "holiday",
        currencies=[parse_currency(currency) for currency in currencies] or None,
    )
    print_result(result, format_lines)


@calendar.command()
@click.argument("names", metavar="[FEED]...", nargs=-1)
@click.option("--url", help="The address of a feed of your own, in any format that `import` reads.")
@click.option("--contact", metavar="EMAIL", help="Sent in the User-Agent. `bls` requires it.")
@output_options
def update(names: tuple[str, ...], url: str | None, contact: str | None) -> None:
    """Turn on and fetch a feed (forexfactory, bls, bea), or fetch all that are on.

    A running gateway then keeps it current. Exits with 1 if a feed cannot be read.
    """
    result = run_command(
        "calendar_update", creates_home=True, names=names, url=url, contact=contact
    )
    print_result(result, _format_sources)
    if result["errors"]:
        raise click.ClickException("; ".join(result["errors"]))


@calendar.command()
@click.argument("name", metavar="SOURCE")
@output_options
def remove(name: str) -> None:
    """Delete an imported file's events, or turn a feed off and delete its events."""
    print_result(run_command("calendar_remove", name=name), _format_sources)
