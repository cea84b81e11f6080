"""The entry point, and the list of commands."""

import os
import pkgutil
import sys

import click

from gateway.cli.common import home_option, qualify_commands_in
from gateway.common.errors import UserError
from gateway.common.progress import run_display

COMMANDS = {
    "serve": "serve:serve",
    "demo": "serve:demo",
    "agent": "agents:agent",
    "mcp": "mcp:mcp",
    "runner": "runner:runner",
    "status": "controls:status",
    "halt": "controls:halt",
    "resume": "controls:resume",
    "flatten": "controls:flatten",
    "close": "controls:close",
    "tighten": "controls:tighten",
    "cancel": "controls:cancel",
    "unlock": "controls:unlock",
    "adopt": "controls:adopt",
    "console": "console:console",
    "copilot": "copilot:copilot",
    "notify": "notify:notify",
    "policy": "policies:policy",
    "calendar": "calendar:calendar",
    "account": "accounts:account",
    "paper": "paper:paper",
    "init": "live:init",
    "doctor": "live:doctor",
    "wallet": "live:wallet",
    "ledger": "ledger:ledger",
    "evidence": "ledger:evidence",
    "trades": "scores:trades",
    "scorecard": "scores:scorecard",
    "leaderboard": "scores:leaderboard",
    "signals": "signals:signals",
    "replay": "replay:replay",
    "algo": "algo:algo",
    "candles": "candles:candles",
    "database": "storage:database",
    "backup": "storage:backup",
    "restore": "storage:restore",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise UserError(qualify_commands_in(str(error))) from None

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return (
            pkgutil.resolve_name(f"gateway.cli.{COMMANDS[cmd_name]}")
            if cmd_name in COMMANDS
            else None
        )


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="backstay")
@home_option
def backstay() -> None:
    """A signing proxy for Hyperliquid that signs only what your risk policy allows.

    Start with `backstay demo`, then `backstay serve`.
    """


def main() -> None:
    os.umask(0o077)
    # If Rich is installed, structlog imports it for a renderer that is never used: 5 MB.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]
    # Either would slow each start: unused BLAS threads, and a scan of every installed package.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        with run_display():
            backstay()
    except (UserError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
