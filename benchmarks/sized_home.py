"""Fills a benchmark gateway's home to a multiple of the usual size."""

import asyncio
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.backtest_data import START_MS, generate_columns
from benchmarks.harness import POLICY, BenchmarkHarness
from benchmarks.load import Connection, build_bracket, send_burst
from benchmarks.reports import replicate_rows
from gateway.algorithms.templates import render_template
from gateway.app.bootstrap import open_node
from gateway.common.clock import DAY_MS, MINUTE_MS, wall_clock_ms
from gateway.common.data_directory import DataDirectory
from gateway.node.admin.algorithms import open_repository
from gateway.node.admin.registry import CommandArgs

SPOT_POLICY = POLICY.replace(
    "allowed_markets: [BTC, ETH]\nmax_open_positions: 5",
    "outcomes: {max_cost_usd: 1000000}\nmax_open_positions: 100",
)
ALGORITHM = "algorithm0"


class HomeSize(NamedTuple):
    """The defaults are a usual home. An agent keeps at most 100 finished runs."""

    agents: int = 5
    trades: int = 30
    trigger_entries: int = 10
    outcomes: int = 20
    holdings: int = 5
    ledger_rows: int = 10_000
    events: int = 2000
    candles: int = 50_000
    algorithms: int = 10
    runs: int = 50
    trials: int = 10
    signals: int = 500

    def multiply(self, factor: int) -> HomeSize:
        return HomeSize(*(factor * count for count in self))


def write_input_files(directory: Path, size: HomeSize) -> None:
    columns = np.column_stack(list(generate_columns(size.candles).values()))
    header = "time,open,high,low,close,volume"
    np.savetxt(directory / "BTC.csv", columns, "%d", ",", header=header, comments="")
    first_ms, step_ms = wall_clock_ms() - 300 * DAY_MS, 365 * DAY_MS // size.events
    events = (f"{first_ms + n * step_ms},Release {n},USD,high\n" for n in range(size.events))
    (directory / "events.csv").write_text("time,title,currency,impact\n" + "".join(events))
    signals = (
        f"{START_MS + bar * MINUTE_MS},desk,BTC,long,{close - 500:.0f},{close + 500:.0f}\n"
        for bar in range(0, size.candles, size.candles // size.signals)
        for close in [columns[bar, 4]]
    )
    (directory / "signals.csv").write_text(
        "time,source,market,side,stop,target\n" + "".join(signals)
    )
    (directory / "algorithm.yaml").write_text(render_template("ema-cross", "file", "BTC", "15m"))


async def _replicate_runs(home: DataDirectory, size: HomeSize) -> None:
    async with open_node(home) as node:
        repository = open_repository(node, CommandArgs())
        (run,) = repository.list_runs()
        for index in range(1, size.runs):
            agent = f"agent{index % size.agents}"
            repository.update_run(replace(run, id=f"backtest-{index}", agent=agent))
        await repository.save_run(run)


async def _open_trades(harness: BenchmarkHarness, trade_count: int) -> None:
    bodies = [harness.gateway.sign(build_bracket()) for _ in range(trade_count)]
    await send_burst([connection := await Connection.open(harness.gateway.url)], bodies)
    connection.close()


def fill_home(harness: BenchmarkHarness, size: HomeSize) -> str:
    """Return the ID of a finished backtest. Ledger rows and runs are copies of real ones."""
    gateway, call, directory = harness.process, harness.call_operation, harness.directory
    write_input_files(directory, size)
    (directory / "home-account.yaml").write_text(SPOT_POLICY)
    harness.gateway.control_upstream(new_outcome_count=size.outcomes)
    gateway.cli("candles", "import", directory / "BTC.csv")
    for index in range(size.algorithms):
        definition = render_template("ema-cross", f"algorithm{index}", "BTC", "15m")
        call("save_algorithm", algorithm=definition)
    run_id = call("run_backtest", name=ALGORITHM)["id"]
    for operation in ("quote_trade", "open_trade"):
        call(operation, market="ETH", side="long", stop=2970, risk_usd=5)
    call("close_trade", market="ETH")
    gateway.stop()
    replicate_rows(gateway.home / "backstay.db", size.ledger_rows)
    asyncio.run(_replicate_runs(DataDirectory(gateway.home), size))
    gateway.start()
    for index in range(1, size.agents):
        gateway.perform("agent_add", name=f"agent{index}")
    gateway.cli("calendar", "import", directory / "events.csv")
    gateway.cli("signals", "import", directory / "signals.csv")
    asyncio.run(_open_trades(harness, size.trades))
    for index in range(size.trigger_entries):
        levels = {"entry": 110_000 + index, "stop": 109_000}
        call("open_trade", market="BTC", side="long", risk_usd=5, keep_resting=True, **levels)
    for index in range(size.holdings):
        call("buy_spot", market=f"#{10 * (index + 1)}", usd=20)
    return run_id
