"""`python -m benchmarks.reports [ledger]`. Exits non-zero when a must is missed."""

import argparse
import asyncio
import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.load import Connection, Signer, build_bracket, build_close_all
from benchmarks.measurement import Measurement, compute_percentile
from gateway.common.clock import DAY_MS, wall_clock_ms
from gateway.common.data_directory import DataDirectory
from gateway.paper.limits import LIMIT_NAMES
from gateway.reports.ledger_reader import LedgerReader
from gateway.reports.search import Query, fetch_page
from gateway.store.ledger.hash_chain import GENESIS, PRUNABLE_KINDS, compute_row_hash
from tests.reports import harness
from tests.support.gateway import COMMAND, Gateway
from tests.support.postgres import Postgres, execute_sql

LEDGER_DAYS = 25  # inside the retention, so that no row goes while it is measured
AGENTS, ROWS_A_RUN = 5, 10_000
PAGES_A_QUERY = 20
ORDER_PAUSE_SECONDS, IDLE_SECONDS = 0.02, 5
# A child's peak memory begins at its parent's, so a small process runs in between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, {self.peak_mb:.0f} MB"


def run_command(*args: object) -> Usage:
    started = time.monotonic()
    command = [sys.executable, "-c", LAUNCHER, *COMMAND, *map(str, args)]
    cpu_seconds, peak_kb = map(float, subprocess.check_output(command).split())
    return Usage(time.monotonic() - started, cpu_seconds, peak_kb / 1024)


def replicate_rows(database: Path, count: int) -> None:
    """Repeat the rows of some real trades, under many agents, runs and decisions."""
    with closing(sqlite3.connect(database)) as connection, connection:
        real = connection.execute("SELECT * FROM ledger ORDER BY seq").fetchall()
        first_own = next(index for index, row in enumerate(real) if row[2] == "quote")
        start_ms, step_ms = wall_clock_ms() - LEDGER_DAYS * DAY_MS, LEDGER_DAYS * DAY_MS / count

        def rows() -> Iterator[tuple[object, ...]]:
            head, lap_rows = GENESIS, len(real) - first_own
            laps = [*real[:first_own], *islice(cycle(real[first_own:]), count - first_own)]
            for seq, row in enumerate(laps, 1):
                account, _, kind, _, agent, market, verdict, run, decision, key, body, _ = row
                lap = max(0, seq - 1 - first_own) // lap_rows
                own = f"agent{lap % AGENTS}"
                values = (
                    *(account, seq, kind, int(start_ms + seq * step_ms), agent and own, market),
                    verdict,
                    run and f"run{lap * lap_rows // ROWS_A_RUN}",
                    decision and f"{decision}-{lap}",
                    key and f"{key}-{lap}",
                )
                body = body.replace(b"agent0", own.encode())
                digest = compute_row_hash(head, values, body)
                head = head if kind in PRUNABLE_KINDS else digest
                yield *values, body, digest

        connection.execute("DELETE FROM ledger")
        connection.executemany(f"INSERT INTO ledger VALUES ({','.join('?' * 12)})", rows())
        connection.execute("UPDATE snapshot SET seq = ?", (count,))


def measure_pages(reader: LedgerReader, agent: harness.Agent) -> Iterator[Measurement]:
    noon_ms = wall_clock_ms() - LEDGER_DAYS * DAY_MS // 2
    queries = [
        Query(),
        Query(agent="agent1"),
        Query(run="run3"),
        Query(decision="eth-700"),
        Query(market="BTC"),
        Query(verdict="refused"),
        Query(verdict="halted"),
        Query(agent="agent2", market="ETH", kind="trade"),
        Query(agent="agent3", market="ETH", verdict="trade_risk_cap"),  # never together
        Query(market="BTC", verdict="refused", kind="fill"),
        Query(since_ms=noon_ms, until_ms=noon_ms + DAY_MS),
        Query(agent="agent1", verdict="refused", until_ms=noon_ms),
    ]
    direct_ms, cpu_ms, served_ms = [], [], []
    fetch_page(reader, Query())  # it connects
    agent("search_ledger")
    for query in queries:
        arguments = {key: getattr(query, key) for key in Query.__struct_fields__[1:]}
        before = None
        for _ in range(PAGES_A_QUERY):
            started = time.monotonic()
            agent("search_ledger", **arguments, before=before, limit=50)
            served_ms.append(1000 * (time.monotonic() - started))
            started, cpu_started = time.monotonic(), time.process_time()
            before = fetch_page(reader, query, before=before).next
            direct_ms.append(1000 * (time.monotonic() - started))
            cpu_ms.append(1000 * (time.process_time() - cpu_started))
    timings = {"": direct_ms, ", this process's CPU": cpu_ms, ", over /v1": served_ms}
    for name, samples in timings.items():
        detail = f"median {median(samples):.1f} ms, most {max(samples):.1f} ms of {len(samples)}"
        yield Measurement(
            f"A page of 50, p99{name}", compute_percentile(samples, 99), "ms", 50, 30, detail
        )


async def time_orders_ms(
    url: str, sign: Signer, should_continue: Callable[[], bool]
) -> list[float]:
    connection, times_ms = await Connection.open(url), []
    while should_continue():
        for action in (build_bracket(), build_close_all()):
            body, started = sign(action), time.monotonic()
            await connection.order(body)
            times_ms.append(1000 * (time.monotonic() - started))
            await asyncio.sleep(ORDER_PAUSE_SECONDS)
    connection.close()
    return times_ms


def measure_concurrent_orders(
    gateway: Gateway, agent: harness.Agent, directory: Path
) -> Iterator[Measurement]:
    sign, home = Signer(gateway.add_agent("bot")["client_key"]), ("--home", gateway.home)

    def time_orders_during(job: Callable[[], object]) -> list[float]:
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(job)
            times_ms = asyncio.run(time_orders_ms(gateway.url, sign, lambda: not work.done()))
            work.result()
        return times_ms

    jobs = {
        "ledger verify": lambda: run_command("ledger", "verify", *home),
        "ledger export": lambda: run_command("ledger", "export", directory / "again.jsonl", *home),
        "/v1/verify_ledger": lambda: agent("verify_ledger"),
        "/v1/get_scorecard": lambda: agent("get_scorecard", plot=True),
    }
    after_ms = time_orders_during(lambda: time.sleep(IDLE_SECONDS))
    for name, job in jobs.items():
        before_ms, busy_ms = after_ms, time_orders_during(job)
        after_ms = time_orders_during(lambda: time.sleep(IDLE_SECONDS))
        idle_ms = before_ms + after_ms
        detail = "; ".join(
            f"{label} median {median(ms):.1f}, p99 {compute_percentile(ms, 99):.1f} ms of {len(ms)}"
            for label, ms in (("idle", idle_ms), ("busy", busy_ms))
        )
        ratio = median(busy_ms) / median(idle_ms)
        yield Measurement(f"An order's time during {name}", ratio, "x", 2, 1.25, detail)


def measure_ledger(directory: Path, count: int, database_url: str | None) -> Iterator[Measurement]:
    gateway = Gateway(directory / "home", policy=harness.PERMISSIVE_POLICY, without=LIMIT_NAMES)
    with gateway:
        agent = harness.Agent(gateway, "agent0")
        agent.round_trip("ETH", 2970, run="run", decision="eth", strategy="breakout")
        agent.round_trip("BTC", 99_000, run="run", decision="btc", strategy="fade")
        agent.post("open_trade", market="BTC", side="long", stop=99_000, risk_usd=900)
        for _ in range(20):
            agent("get_account")
    gateway = agent.gateway = Gateway(gateway.home)  # the home keeps its policy
    replicate_rows(gateway.home / "backstay.db", count)
    if database_url:
        command = [*COMMAND, "database", "move", "--home", gateway.home]
        environment = os.environ | {"BACKSTAY_DATABASE_URL": database_url}
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        execute_sql(database_url, "VACUUM ANALYZE ledger")  # as the server soon would
    home, bundle = ("--home", gateway.home), directory / "evidence.zip"
    commands = {
        "ledger verify": home,
        "ledger export": (directory / "rows.jsonl", *home),
        "evidence export": (bundle, *home),
        "evidence verify": (bundle,),
        "trades --csv": (directory / "trades.csv", *home),
    }
    for name, args in commands.items():
        usage = run_command(*name.split(), *args)
        yield Measurement(f"{name}, {count:,} rows", usage.peak_mb, "MB", 200, 150, str(usage))
    usage = run_command("scorecard", *home)
    yield Measurement(f"scorecard, {count:,} rows", usage.seconds, "s", detail=str(usage))
    with gateway:
        yield from measure_pages(LedgerReader(DataDirectory(gateway.home).location, "main"), agent)
        yield from measure_concurrent_orders(gateway, agent, directory)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["ledger"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--postgres", action="store_true", help="keep the ledger in PostgreSQL")
    options, miss_count = parser.parse_args(), 0
    with TemporaryDirectory() as name, Postgres() if options.postgres else nullcontext() as server:
        database_url = server and server.create_database()
        for measurement in measure_ledger(Path(name), options.rows, database_url):
            print(measurement, flush=True)
            miss_count += not measurement.meets_target(measurement.must)
    return 1 if miss_count else 0


if __name__ == "__main__":
    sys.exit(main())
