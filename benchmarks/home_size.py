"""`python -m benchmarks.home_size [PATTERN]`: calls on a usual home and on one ten times its size.

Each row has the two times, their ratio, and the longest event loop stall on the larger home.
A request's figures are the best of several rounds. A command runs once: its time includes the
start of its process, and its stall has the scheduling noise that the row `--help` shows.
"""

import asyncio
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from benchmarks.backtest_data import START_MS
from benchmarks.harness import BenchmarkHarness, open_harness
from benchmarks.load import Connection
from benchmarks.loop_stalls import probe_during
from benchmarks.sized_home import ALGORITHM, HomeSize, fill_home
from gateway.interfaces.console.pages import PAGES
from tests.interfaces.console.harness import ConsoleClient

REQUEST_ROUNDS, COMMAND_ROUNDS = 4, 1

type Case = tuple[str, int, Callable[[int], object]]  # name, rounds, and a function of the round


def iterate_operations(harness: BenchmarkHarness, run_id: str) -> Iterator[Case]:
    text = (harness.directory / "algorithm.yaml").read_text()
    signal_text = (harness.directory / "signals.csv").read_text()
    trigger = {"side": "long", "entry": 120_000, "stop": 119_000, "keep_resting": True}
    stored = {"market": "BTC", "interval": "15m", "since_ms": START_MS}
    arguments = {
        "search_spot": {"query": "paper"},
        "quote_spot": {"market": "#10", "usd": 20},
        "buy_spot": {"market": "#10", "usd": 100},
        "set_spot_stop": {"market": "#10", "stop": 0.1},
        "sell_spot": {"market": "#10", "size": 40},
        "get_holdings": {},
        "open_trade": {"market": "BTC", "risk_usd": 5, **trigger},
        "list_orders": {},
        "list_economic_events": {"hours": 8784},
        "get_market_hours": {"exchange": "XNYS"},
        "list_indicators": {"query": "average"},
        "get_candles": stored,
        "explore_indicator": {"expression": "rsi(close, 14) < 30", **stored},
        "import_signals": {"text": signal_text},
        "export": {"file": "trades.csv"},
        "save_algorithm": {"algorithm": text},
        "get_algorithm": {"name": ALGORITHM},
        "list_algorithms": {},
        "list_runs": {},
        "get_run": {"id": run_id, "trades_cursor": 0},
        "run_backtest": {"name": ALGORITHM},
    }
    for name, fields in arguments.items():
        call = partial(harness.call_operation, name, **fields)
        yield f"/v1/{name}", 2 if name == "run_backtest" else REQUEST_ROUNDS, lambda _, c=call: c()


def iterate_console(harness: BenchmarkHarness, run_id: str) -> Iterator[Case]:
    console = ConsoleClient(harness.gateway.url)
    console.sign_in_with_link(harness.process)
    for page in PAGES:
        yield f"{page} page", REQUEST_ROUNDS, lambda _, p=page: console.get(p).raise_for_status()
    trades = harness.process.perform("status")["trades"]
    policy_text = (harness.directory / "home-account.yaml").read_text()
    actions: dict[str, Callable[[int], dict[str, str]]] = {
        "trade-manage": lambda _: {"subject": trades[0]["id"]},
        "tighten": lambda index: {"subject": trades[0]["id"], "stop": f"{2941 + index}"},
        "close": lambda index: {"subject": trades[1 + index]["id"]},
        "agent-pause": lambda _: {"agent": "agent1"},
        "policy-check": lambda _: {"text": policy_text},
        "algorithm-result": lambda _: {"run": run_id},
    }
    for name, get_fields in actions.items():
        yield (
            f"{name} action",
            REQUEST_ROUNDS,
            lambda n, a=name, f=get_fields: console.do(a, **f(n)),
        )


def iterate_commands(harness: BenchmarkHarness, size: HomeSize) -> Iterator[Case]:
    """The last ones empty the home. A search has more trials, on the same candles."""
    search = f"{{0}}/algorithm.yaml --trials {size.trials} --until 2025-02-04 --min-trades 1"
    for command in (
        *("--help", "agent pause agent2", "agent reissue agent3", "agent webhook agent4"),
        *("calendar import {0}/events.csv", "calendar list", "candles import {0}/BTC.csv"),
        *("candles list", "signals list", "algo validate {0}/algorithm.yaml", "algo runs"),
        *("algo backtest {0}/algorithm.yaml", f"algo optimize {search}"),
        *(f"algo walk-forward {search}", f"algo start {ALGORITHM}", f"algo stop {ALGORITHM}"),
        *("backup {0}/backup.zip", "paper settle #20 win", "tighten ETH --stop 2960"),
        *("cancel BTC", "close ETH --percent 50", "close ETH", "paper reset"),
    ):
        words = [word.format(harness.directory) for word in shlex.split(command)]
        name = re.sub(r" \{0\}.*", "", command)
        run = partial(harness.process.run, *words)
        yield name, COMMAND_ROUNDS, lambda _, run=run: _require_success(run())


def _require_success(result) -> None:
    if result.returncode:
        raise RuntimeError(f"{result.args} failed: {result.stderr}")


async def time_cases(url: str, cases: list[Case]) -> dict[str, tuple[float, float]]:
    """Return each case's time and stall, in milliseconds."""
    connection, results = await Connection.open(url), {}
    idle_ms = median(await probe_during(connection, partial(asyncio.sleep, 0.5)))

    def time_call(call: Callable[[int], object], round_index: int) -> None:
        started_at = time.monotonic()
        call(round_index)
        times_ms.append(1000 * (time.monotonic() - started_at))

    for name, round_count, call in cases:
        times_ms, stalls_ms = [], []
        for index in range(round_count):
            run_round = partial(asyncio.to_thread, time_call, call, index)
            stalls_ms.append(max(await probe_during(connection, run_round), default=0) - idle_ms)
        results[name] = min(times_ms), max(0, min(stalls_ms))
    connection.close()
    return results


def measure_home(size: HomeSize, pattern: str) -> dict[str, tuple[float, float]]:
    with open_harness() as harness:
        run_id = fill_home(harness, size)
        cases = [
            *iterate_operations(harness, run_id),
            *iterate_console(harness, run_id),
            *iterate_commands(harness, size),
        ]
        selected = [case for case in cases if re.search(pattern, case[0])]
        return asyncio.run(time_cases(harness.gateway.url, selected))


def main(pattern: str = "") -> None:
    usual, large = (measure_home(HomeSize().multiply(factor), pattern) for factor in (1, 10))
    print(f"{'':<30}{'usual ms':>10}{'tenfold ms':>12}{'ratio':>8}{'stall ms':>10}")
    for name, (large_ms, stall_ms) in large.items():
        usual_ms = usual[name][0]
        print(
            f"{name:<30}{usual_ms:10.1f}{large_ms:12.1f}{large_ms / usual_ms:8.1f}{stall_ms:10.1f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
