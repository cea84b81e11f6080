"""Options and helpers of the report commands, which read the database directly.

Reports are imported lazily, so that `backstay --help` stays quick.
"""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, cast

import click
lazy import msgspec

from gateway.cli.common import get_current_home, get_shared_option, print_result, run_command
from gateway.common.clock import DAY_MS, MINUTE_MS, wall_clock_ms
from gateway.common.errors import UserError
from gateway.common.progress import disable_display
lazy from gateway.marketdata.history import match_market_name
lazy from gateway.node.report_jobs import Export
lazy from gateway.reports.csv_format import format_iso_time, parse_user_time_ms
lazy from gateway.reports.ledger_reader import LedgerReader, list_account_names
lazy from gateway.reports.rollback import is_database_current
lazy from gateway.reports.search import Query

NICENESS = 10
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)
STATISTIC_COLUMNS = {
    "trades": "TRADES",
    "pnl_usd": "PNL USD",
    "win_rate_pct": "WIN %",
    "expectancy_r": "EXPECT. R",
    "profit_factor": "PROFIT F.",
    "max_drawdown_usd": "DRAWDOWN",
    "sharpe": "SHARPE",
    "sortino": "SORTINO",
    "calmar": "CALMAR",
    "loss_to_plan": "LOSS/PLAN",
}

Json = dict[str, Any]
force_option = click.option("--force", is_flag=True, help="Replace the file if it exists.")

_AGO_MS = {"m": MINUTE_MS, "h": 60 * MINUTE_MS, "d": DAY_MS, "w": 7 * DAY_MS}
_FILTER_HELP = {
    "agent": "Only this agent's.",
    "run": "Only this run's.",
    "decision": "Only this decision's.",
    "market": "Only in this market.",
    "verdict": "accepted, refused, or a refusal's code.",
    "kind": "Such as decision, fill, trade, quote or signal.",
    "since": "A UTC time such as 2026-03-01 or 2026-03-01T14:30, or an age such as 12h or 7d.",
    "until": "Likewise. It is not included.",
}


def _require_text(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text == "":  # most likely an unset shell variable
        raise click.BadParameter("it is empty")
    return text


def _parse_time_ms(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if ago := re.fullmatch(r"(\d{1,6})([mhdw])", text.strip()):
        return wall_clock_ms() - int(ago[1]) * _AGO_MS[ago[2]]
    try:
        return parse_user_time_ms(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}, or as an age like 7d") from None


def filter_options[Function: Callable[..., Any]](*names: str) -> Callable[[Function], Function]:
    """Options that reach the command as the fields of a `Query`."""

    def add_options(command: Function) -> Function:
        for name in reversed(names):
            is_time = name in ("since", "until")
            command = click.option(
                f"--{name}",
                f"{name}_ms" if is_time else name,
                metavar="TIME" if is_time else "NAME",
                callback=_parse_time_ms if is_time else _require_text,
                help=_FILTER_HELP[name],
            )(command)
        return command

    return add_options


def open_ledger_readers() -> list[LedgerReader]:
    """Return a reader for the --account, or else for every account."""
    home, selected = get_current_home(), get_shared_option("account")
    home.require_initialized()
    if not is_database_current(home):
        run_command("account_list")  # any command flushes staged rows, and repairs a rollback
    if home.has_control_file():
        os.nice(NICENESS)  # orders come first
    names = list_account_names(home.location)
    if not names:
        raise UserError("this home has no account yet: run `serve` or `init`")
    if selected is not None and selected not in names:
        raise UserError(f"the accounts are {', '.join(names)}: none is named {selected!r}")
    return [LedgerReader(home.location, name) for name in names if selected in (None, name)]


date_order_option = click.option(
    "--date-order",
    type=click.Choice(["day-first", "month-first"]),
    help="Needed only if every date in the file is ambiguous.",
)


def resolve_account_query(fields: Json) -> tuple[LedgerReader, Query]:
    reader, *others = open_ledger_readers()
    if others:
        names = ", ".join(item.account for item in (reader, *others))
        raise UserError(f"the accounts are {names}: choose one with --account")
    if market := fields.get("market"):
        fields = fields | {
            "market": match_market_name(market, reader.iterate_distinct("market")) or market
        }
    return reader, Query(**fields)


def print_report(result: object, lines: Callable[[Any], Iterable[str]]) -> None:
    print_result(msgspec.to_builtins(result), lines)


@contextmanager
def create_file(path: Path, force: bool) -> Iterator[BinaryIO]:
    """Write `path` atomically."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file")
    if path.exists() and not force:
        raise UserError(f"{path} exists: choose another name, or add --force")
    if not path.parent.is_dir():
        raise UserError(f"there is no directory {path.parent}")
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".backstay-") as directory:
        temporary_path = Path(directory, "draft")
        with temporary_path.open("w+b") as file:
            yield file
        temporary_path.replace(path)


def write_export(export: Export, path: Path, force: bool, noun: str) -> None:
    if str(path) == "-":
        disable_display()  # stdout may be the same terminal, or a pager
        export.write_records(cast(BinaryIO, sys.stdout.buffer))
        return
    with create_file(path, force) as file:
        count = export.write_records(file)
    print_result({"file": str(path), noun: count}, lambda _: [f"Wrote {count:,} {noun} to {path}."])


def _require_png(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    if path and path.suffix.lower() != ".png":
        raise click.BadParameter("the name must end in .png")
    return path


plot_option = click.option(
    "--plot",
    type=NEW_FILE,
    callback=_require_png,
    help="Draw the result and its drawdown in a PNG file.",
)


def format_amount(value: str | float | None) -> str | None:
    return None if value is None else f"{Decimal(str(value)):z,.2f}"


def format_statistics(statistics: Json) -> list[object]:
    return [
        statistics[key] if key == "trades" else format_amount(statistics[key])
        for key in STATISTIC_COLUMNS
    ]


def format_time(at_ms: int) -> str:
    return format_iso_time(at_ms)[:19].replace("T", " ")


def truncate_line(text: object, max_chars: int = 60) -> str:
    """Truncate to one line, so that a caller's text cannot imitate a table row."""
    line = " ".join(str(text).split())
    return line if len(line) <= max_chars else f"{line[: max_chars - 3]}..."
