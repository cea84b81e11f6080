"""`serve` and `demo`."""

import click

from gateway.cli.agents import format_bot_snippet
from gateway.cli.common import (
    account_option,
    format_command_line,
    format_table,
    get_current_home,
    get_shared_option,
    home_option,
    output_options,
    policy_option,
    print_result,
)
from gateway.cli.passphrase import read_passphrase
from gateway.common.progress import disable_display
lazy from gateway.app import server
lazy from gateway.cli.demo import run_demo
lazy from gateway.node.node import Node

MAX_ACCOUNTS_SHOWN = 5
PRICES_HELP = "Paper prices: walk (the default), manual, live, or a CSV file of candles."


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), help="Default: 8787. 0 picks a free one.")
@policy_option(
    "The account's policy from now on: default, conservative, drop-in, market-maker, or a file."
)
@click.option("--prices", metavar="SOURCE", help=PRICES_HELP)
@click.option(
    "--exchange-url",
    metavar="URL",
    help="Use the exchange at this URL from now on. `default` goes back to the network's own.",
)
@account_option
@home_option
def serve(
    port: int | None, policy: str | None, prices: str | None, exchange_url: str | None
) -> None:
    """Run the gateway. A new home is a paper account with 10,000 USDC."""
    home = get_current_home()
    options = server.ServeOptions(port, get_shared_option("account"), policy, prices, exchange_url)
    commands = format_command_line("agent add my-bot"), format_command_line("console")
    server.run_gateway(
        home, options, lambda: read_passphrase(home), lambda node: _announce(node, *commands)
    )


def _announce(node: Node, add_agent: str, console: str) -> None:
    disable_display()  # from here on, the log reports waits
    network = "paper (no real money)" if node.network == "paper" else node.network.upper()
    rows: list[tuple[str, object]] = [("  Network", network), ("  Home", node.home.path)]
    if node.binding.exchange_url:
        rows.append(("  Exchange", node.binding.exchange_url))
    if len(node.records) > MAX_ACCOUNTS_SHOWN:
        rows.append(("  Accounts", len(node.records)))
    else:
        for record in node.records.values():
            rows.append(("  Account", f"{record.name} {record.address}"))
            rows.append(("  Policy", record.policy_source))
    login_hint = f"run {console}" if node.network == "paper" else f"{node.url}, with your wallet"
    rows.append(("  Console", login_hint))
    lines = [f"Backstay is serving at {node.url}", *format_table(rows)]
    if not list(node.agents):
        address = next(iter(node.records.values())).address
        lines += ["", "To connect a bot, get it a client key in another terminal:", ""]
        lines += [f"  {add_agent}", "", "and change only its URL and key:", ""]
        lines += format_bot_snippet(node.url, address, "CLIENT_KEY")
    click.echo("\n".join(lines) + "\n")


@click.command()
@output_options
def demo() -> None:
    """A short tour with the official SDK, in a temporary paper home."""
    steps = []
    for step in run_demo():
        steps.append(step._asdict())
        if not get_shared_option("json"):
            click.secho(f"{len(steps):>2}. {step.title}", bold=True)
            click.echo(f"    gateway:  {step.gateway}\n    exchange: {step.exchange}")
    print_result(steps, lambda _: ["", "Every step was confirmed. Next: backstay serve"])
