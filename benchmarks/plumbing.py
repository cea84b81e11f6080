"""The hand-written parts of the order path, each against the library call that could replace it.

Every sample follows an idle period, as an order does, and the two variants alternate.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from statistics import median

import aiohttp
from yarl import URL

from benchmarks.harness import BenchmarkHarness
from benchmarks.load import Connection, build_bracket
from benchmarks.measurement import Measurement
from gateway.exchange.connection_pool import ConnectionPool
from gateway.store.ledger.interface import Row
from gateway.store.sqlite.database import SqliteDatabase

SAMPLE_COUNT = 100
IDLE_MS = 20
# The kind and body size of the rows in an order's commit, the previous order's last three included.
ORDER_ROWS = {"report": 650, "answer": 250, "fill": 250, "decision": 1400, "action": 600}


async def _compare_variants(
    name: str, variants: dict[str, Callable[[], Awaitable[float]]]
) -> Measurement:
    """Each variant returns its seconds. The result is the first's median over the second's."""
    samples_us: dict[str, list[float]] = {label: [] for label in variants}
    for _ in range(SAMPLE_COUNT):
        for label, time_variant in variants.items():
            samples_us[label].append(1e6 * await time_variant())
    medians_us = {label: median(samples) for label, samples in samples_us.items()}
    own_us, library_us = medians_us.values()
    detail = "; ".join(f"{label} {us:.0f} us" for label, us in medians_us.items())
    return Measurement(name, own_us / library_us, "x", goal=1, detail=detail)


async def measure_connection_pool(harness: BenchmarkHarness) -> list[Measurement]:
    """The CPU time of one action's request and reply."""
    harness.set_round_trip(IDLE_MS)
    target = harness.targets["direct"]
    pool = ConnectionPool(URL(target.url))
    session = aiohttp.ClientSession(target.url, cookie_jar=aiohttp.DummyCookieJar())

    async def time_pool() -> float:
        body, started = target.sign(build_bracket()), time.thread_time()
        await pool.post(b"/exchange", body, 10)
        return time.thread_time() - started

    async def time_session() -> float:
        body, started = target.sign(build_bracket()), time.thread_time()
        async with session.post("/exchange", data=body, allow_redirects=False) as response:
            await response.read()
        return time.thread_time() - started

    async with session:
        variants = {"pool": time_pool, "aiohttp": time_session}
        measurement = await _compare_variants("Connection pool, against aiohttp's", variants)
    pool.close()
    return [measurement]


async def measure_staging(harness: BenchmarkHarness) -> list[Measurement]:
    """The time of the commit that precedes a signature."""
    database = SqliteDatabase(harness.directory / "staging.db")
    ledger = database.get_ledger("main")

    async def time_commit(commit: Callable[[], Awaitable[None]]) -> float:
        for kind, size_bytes in ORDER_ROWS.items():
            row = Row(kind, time.time_ns() // 10**6, b"0" * size_bytes, "bot", "ETH")
            if kind in ("answer", "decision"):
                row.key = f"{row.at_ms}:{'0' * 107}"
            row.verdict = "accepted" if kind == "decision" else None
            ledger.append(row)
        started = time.perf_counter()
        await commit()
        elapsed = time.perf_counter() - started
        await ledger.sync(ledger.last_seq)
        await asyncio.sleep(IDLE_MS / 1000)
        return elapsed

    measurement = await _compare_variants(
        "Staged commit, against an indexed one",
        {
            "staged": lambda: time_commit(ledger.stage),
            "indexed": lambda: time_commit(ledger.commit),
        },
    )
    await database.close()
    return [measurement]


async def measure_router_bypass(harness: BenchmarkHarness) -> list[Measurement]:
    """The gateway's CPU time for a request that it answers at once. A query needs the router."""
    target = harness.gateway
    connection = await Connection.open(target.url)
    body = target.sign.wallet.sign({"type": "setReferrer", "code": "A"}, 1, "b")

    def read_cpu_seconds() -> float:
        return int(Path(f"/proc/{target.pid}/schedstat").read_text().split()[0]) / 1e9

    async def time_request(path: str) -> float:
        started = read_cpu_seconds()
        await connection.post(path, body)
        await asyncio.sleep(IDLE_MS / 1000)
        return read_cpu_seconds() - started

    measurement = await _compare_variants(
        "Direct dispatch, against aiohttp's router",
        {
            "direct": lambda: time_request("/exchange"),
            "routed": lambda: time_request("/exchange?a"),
        },
    )
    connection.close()
    return [measurement]
