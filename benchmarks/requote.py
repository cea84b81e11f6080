"""A market maker's `batchModify` of 20 quotes, through the gateway and direct."""

import asyncio
import json
import time
from statistics import median

from benchmarks.harness import BenchmarkHarness
from benchmarks.load import ETH, Connection, Signer
from benchmarks.measurement import Measurement
from gateway.protocol.actions import (
    BatchModify,
    Cancel,
    Change,
    Limit,
    OidRef,
    OrderKind,
    PlaceOrders,
    Trigger,
    WireOrder,
)

QUOTES_PER_SIDE = 10
ROUND_TRIP_MS = 50
MARK = 3000
STOP_DISTANCE = 60


def _build_quotes(offset: int) -> list[WireOrder]:
    kind = OrderKind(limit=Limit("Alo"))
    return [
        WireOrder(ETH, side > 0, str(MARK - side * (5 + offset + level)), "0.01", False, kind)
        for side in (1, -1)
        for level in range(QUOTES_PER_SIDE)
    ]


def _parse_oids(reply: bytes) -> list[int]:
    statuses = json.loads(reply)["response"]["data"]["statuses"]
    return [status["resting"]["oid"] for status in statuses if "resting" in status]


async def _time_requotes_ms(url: str, sign: Signer, samples: int) -> list[float]:
    connection, times_ms = await Connection.open(url), []
    reply = await connection.order(sign(PlaceOrders(_build_quotes(0), "na")))
    for index in range(1, samples + 1):
        await asyncio.sleep(0.1)
        changes = map(Change, _parse_oids(reply), _build_quotes(index % 2), strict=True)
        body, started = sign(BatchModify(list(changes))), time.monotonic()
        reply = await connection.order(body)
        times_ms.append(1000 * (time.monotonic() - started))
    connection.close()
    return times_ms


def _attach_stop(quote: WireOrder) -> PlaceOrders:
    level = str(MARK - STOP_DISTANCE if quote.is_buy else MARK + STOP_DISTANCE)
    kind = OrderKind(trigger=Trigger(True, level, "sl"))
    stop = WireOrder(ETH, not quote.is_buy, level, quote.size, True, kind)
    return PlaceOrders([quote, stop], "normalTpsl")


async def _time_floor_ms(url: str, sign: Signer, samples: int) -> list[float]:
    """Send the gateway's own actions direct and pre-signed: the cancels, then each bracket."""
    connections = [await Connection.open(url) for _ in range(2 * QUOTES_PER_SIDE)]
    times_ms, oids = [], []
    for index in range(samples + 1):
        cancel = oids and sign(Cancel([OidRef(ETH, oid) for oid in oids]))
        brackets = [sign(_attach_stop(quote)) for quote in _build_quotes(index % 2)]
        await asyncio.sleep(0.1)
        started = time.monotonic()
        if cancel:
            await connections[0].order(cancel)
        replies = await asyncio.gather(*map(Connection.order, connections, brackets, strict=True))
        times_ms.append(1000 * (time.monotonic() - started))
        oids = [_parse_oids(reply)[0] for reply in replies]
    for connection in connections:
        connection.close()
    return times_ms[1:]


async def measure_requote(harness: BenchmarkHarness, samples: int) -> list[Measurement]:
    maker = harness.process.add_agent("maker", "stops: {mode: manage}")
    signers = {"direct": harness.targets["direct"].sign, "gateway": Signer(maker["client_key"])}
    harness.set_round_trip(ROUND_TRIP_MS)
    times_ms = {
        name: median(await _time_requotes_ms(harness.targets[name].url, sign, samples))
        for name, sign in signers.items()
    }
    detail = "; ".join(f"{name} {ms:.1f} ms" for name, ms in times_ms.items())
    ratio = times_ms["gateway"] / times_ms["direct"]
    direct = harness.targets["direct"]
    floor_ms = median(await _time_floor_ms(direct.url, direct.sign, samples))
    floor_ratio = floor_ms / times_ms["direct"]
    return [
        Measurement("Requote of 20 orders, against direct", ratio, "x", 2.2, 1.2, detail),
        Measurement("Its actions with no gateway", floor_ratio, "x", detail=f"{floor_ms:.1f} ms"),
    ]
