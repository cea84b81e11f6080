"""How long each read, list and page holds the event loop, with 300 open trades.

While one runs, a second connection repeats a request that the gateway answers from
memory. The stall is the slowest of those round trips, less the median on an idle gateway.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median

from benchmarks.harness import BenchmarkHarness
from benchmarks.load import Connection, build_bracket, send_burst
from benchmarks.measurement import Measurement
from gateway.common.data_directory import DataDirectory
from gateway.interfaces.console.pages import PAGES
from tests.interfaces.console.harness import ConsoleClient

TRADE_COUNT = 300
ROUNDS = 5
OPERATIONS = ("get_account", "get_risk_budget", "list_trades", "list_orders", "list_fills")
PROBE = b'{"type":"allMids"}'
PROBE_INTERVAL_SECONDS = 0.001

Read = Callable[[], Awaitable[object]]


async def probe_during(connection: Connection, read: Read) -> list[float]:
    """Return the round trip, in milliseconds, of each probe sent while `read` runs."""
    task, times_ms = asyncio.ensure_future(read()), []
    while not task.done():
        started = time.monotonic()
        await connection.post("/info", PROBE)
        times_ms.append(1000 * (time.monotonic() - started))
        await asyncio.sleep(PROBE_INTERVAL_SECONDS)
    task.result()
    return times_ms


async def _build_reads(harness: BenchmarkHarness) -> dict[str, Read]:
    """No read parses its reply, which would delay this process's probes."""
    console = ConsoleClient(harness.gateway.url)
    console.sign_in_with_link(harness.process)
    cookies = "; ".join(map("=".join, console.http.cookies.items()))
    session = f"Cookie: {cookies}\r\nX-Backstay-Key: {console.http.headers['X-Backstay-Key']}\r\n"
    admin = json.loads(DataDirectory(harness.process.home).control.read_bytes())
    public = await Connection.open(harness.gateway.url)
    private = await Connection.open(f"http://127.0.0.1:{admin['port']}")
    bearer = "Authorization: Bearer {}\r\n".format
    reads: dict[str, Read] = {
        "status": partial(private.post, "/status", b"{}", bearer(admin["secret"]))
    }
    for name in OPERATIONS:
        harness.call_operation(name)  # raises on a refusal
        reads[name] = partial(public.post, f"/v1/{name}", b"{}", bearer(harness.agent["token"]))
    for page in PAGES:
        reads[f"{page} page"] = partial(public.post, f"/console/page/{page}", b"", session, "GET")
    return reads


async def measure_stalls(harness: BenchmarkHarness) -> list[Measurement]:
    """Each read's figure is the median of `ROUNDS`, after one call that warms its caches."""
    connection, sign = await Connection.open(harness.gateway.url), harness.gateway.sign
    await send_burst([connection], [sign(build_bracket()) for _ in range(TRADE_COUNT)])
    reads = await _build_reads(harness)
    idle_ms = median(await probe_during(connection, partial(asyncio.sleep, 2)))
    stalls_ms = {}
    for name, read in reads.items():
        await read()
        slowest_ms = [max(await probe_during(connection, read)) for _ in range(ROUNDS)]
        stalls_ms[name] = median(slowest_ms) - idle_ms
    longest = sorted(stalls_ms, key=stalls_ms.__getitem__, reverse=True)[:5]
    detail = "; ".join(f"{name} {stalls_ms[name]:.1f} ms" for name in longest)
    name = "Longest event loop stall by a read"
    return [Measurement(name, stalls_ms[longest[0]], "ms", 3, 1, detail)]
