"""The options and output that commands share."""

import atexit
import gc
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from gateway.cli.passphrase import read_passphrase
from gateway.common.command_line import format_command, qualify_commands
from gateway.common.data_directory import DataDirectory
lazy from gateway.app import admin_client
lazy from gateway.policy.loader import resolve_source

DEFAULT_HOME = "~/.backstay"


def _store_option(context: click.Context, option: click.Parameter, value: Any) -> None:
    if value == "":  # most likely an unset shell variable, so the default must not apply
        raise click.BadParameter("it is empty")
    if value:
        context.meta[f"backstay.{option.name}"] = value


def _create_shared_option[Function: Callable[..., Any]](
    *names: str, **settings: Any
) -> Callable[[Function], Function]:
    return click.option(*names, expose_value=False, callback=_store_option, **settings)


def get_shared_option(name: str) -> Any:
    return click.get_current_context().meta.get(f"backstay.{name}")


def home_option[Function: Callable[..., Any]](command: Function) -> Function:
    summary = f"The data directory. Default: $BACKSTAY_HOME, or {DEFAULT_HOME}."
    return _create_shared_option("--home", metavar="DIR", help=summary)(command)


def account_option[Function: Callable[..., Any]](command: Function) -> Function:
    return _create_shared_option(
        "--account", metavar="NAME", help="Needed if the home has several."
    )(command)


def output_options[Function: Callable[..., Any]](command: Function) -> Function:
    return home_option(_create_shared_option("--json", is_flag=True, help="Print JSON.")(command))


def account_options[Function: Callable[..., Any]](command: Function) -> Function:
    return output_options(account_option(command))


def resolve_policy_option(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is None:
        return None
    return resolve_source(text, Path.cwd())


def policy_option[Function: Callable[..., Any]](
    summary: str, default: str | None = None
) -> Callable[[Function], Function]:
    return click.option(
        "--policy",
        metavar="NAME|FILE",
        default=default,
        callback=resolve_policy_option,
        help=summary,
    )


def get_current_home() -> DataDirectory:
    return DataDirectory(
        Path(get_shared_option("home") or os.environ.get("BACKSTAY_HOME") or DEFAULT_HOME)
    )


def format_command_line(arguments: str) -> str:
    """Return a command line that the user can paste, with the current --home and --account."""
    return format_command(arguments, get_shared_option("home"), get_shared_option("account"))


def qualify_commands_in(text: str) -> str:
    return qualify_commands(text, get_shared_option("home"), get_shared_option("account"))


def run_command(command: str, *, creates_home: bool = False, **args: Any) -> Any:
    home = get_current_home()
    if not creates_home:
        home.require_initialized()
    args["account"] = get_shared_option("account")
    return admin_client.run_admin_command(home, command, args, lambda: read_passphrase(home))


def print_result(result: Any, format_lines: Callable[[Any], Iterable[str]]) -> None:
    if get_shared_option("json"):
        click.echo(json.dumps(result, indent=2))
        return
    for line in format_lines(result):
        click.echo("".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in line))


def reduce_garbage_collection() -> None:
    """For a short command that allocates much and leaves nothing to flush at its exit."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def format_table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells]
