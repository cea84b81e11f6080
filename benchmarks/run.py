"""`python -m benchmarks.run [--quick] [PART...]`. Exits non-zero when a must is missed."""

import argparse
import sys
from collections.abc import AsyncIterator

import uvloop

from benchmarks import (
    decisions,
    endurance,
    loop_stalls,
    orders,
    plumbing,
    protection,
    replay,
    requote,
    trade_count,
    websocket_orders,
)
from benchmarks.harness import open_harness
from benchmarks.measurement import Measurement

PARTS = (
    "orders",
    "postgres",
    "plumbing",
    "requote",
    "decisions",
    "protection",
    "websocket",
    "trade_count",
    "loop_stalls",
    "endurance",
    "replay",
)


async def run_part(part: str, *, quick: bool, requests: int) -> AsyncIterator[list[Measurement]]:
    if part == "decisions":
        yield decisions.measure_growth()
        return
    if part == "replay":
        yield list(replay.measure_year())
        yield list(replay.measure_growth())
        return
    baselines = ["bare"] if part in ("orders", "postgres") else []
    if part == "orders" and not quick:
        baselines.append("bare, SDK as installed")
    with open_harness(*baselines, on_postgres=part == "postgres") as harness:
        match part:
            case "orders":
                yield await orders.measure_latency(harness, 500 if quick else 3000)
                yield await orders.measure_throughput(harness, 3 if quick else 9)
                yield orders.measure_market_open(harness, 12 if quick else 50)
            case "postgres":
                yield await orders.measure_on_postgres(harness)
            case "plumbing":
                yield await plumbing.measure_connection_pool(harness)
                yield await plumbing.measure_staging(harness)
                yield await plumbing.measure_router_bypass(harness)
            case "requote":
                yield await requote.measure_requote(harness, 30)
            case "protection":
                yield await protection.measure_partial_fill_stop(harness, 100)
                yield await protection.measure_close_under_load(harness, 250)
            case "websocket":
                yield await websocket_orders.measure_order(harness)
                yield await websocket_orders.measure_reads(harness)
            case "trade_count":
                yield await trade_count.measure_growth(harness)
            case "loop_stalls":
                yield await loop_stalls.measure_stalls(harness)
            case "endurance":
                yield await endurance.measure_memory(harness, requests)
                yield endurance.measure_memory_with_notifier(harness)
                yield endurance.measure_startup(harness)


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--quick", action="store_true", help="shorten `orders`, the default part")
    parser.add_argument("--requests", type=int, default=50_000, help="for `endurance`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    parts, miss_count = options.parts or (["orders"] if options.quick else list(PARTS)), 0
    for part in parts:
        async for measurements in run_part(part, quick=options.quick, requests=options.requests):
            for measurement in measurements:
                print(measurement, flush=True)
                miss_count += not measurement.meets_target(measurement.must)
    return 1 if miss_count else 0


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
