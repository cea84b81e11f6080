"""The network between the gateway and the exchange, with latency and outages."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from random import Random
from typing import Any

from fuzz.auditor.auditor import Auditor
from gateway.exchange.errors import ExchangeError, RequestRejectedError
from gateway.exchange.rate_limiter import get_action_weight, get_read_weight
from gateway.exchange.transport import Socket
from gateway.paper.endpoint import LOST_AFTER_SECONDS
from gateway.paper.in_memory_client import InMemoryClient

_FILL_ID = re.compile(r'"tid":(\d+)')
_FILL_FRAMES = ('{"channel":"userFills"', '{"channel":"userTwapSliceFills"')
_PRICE_CHANNELS = (
    "allDexsAssetCtxs",
    "fastAssetCtxs",
    "activeAssetCtx",
    "activeSpotAssetCtx",
    "l2Book",
)
_PRICE_FRAMES = tuple(f'{{"channel":"{channel}"' for channel in _PRICE_CHANNELS)


class Network:
    def __init__(self, link: InMemoryClient, auditor: Auditor, latency_ms: int, seed: int) -> None:
        self.link, self.is_cut, self.has_prices = link, False, True
        self._auditor, self._latency_ms = auditor, latency_ms
        self._random = Random(f"network:{seed}")
        self._dropped_count = 0  # of the running gateway's websockets that are not back yet

    def on_kill(self) -> None:
        self._dropped_count = 0

    async def _simulate_latency(self) -> None:
        await asyncio.sleep(self._latency_ms * (0.1 + 0.9 * self._random.random()) / 1000)
        if self.is_cut:
            await asyncio.sleep(LOST_AFTER_SECONDS)
            self._auditor.view.record_fault()
            raise ExchangeError("the exchange did not answer")

    async def _send_request(self, kind: str, weight: int) -> None:
        try:
            await self._simulate_latency()
        except ExchangeError, asyncio.CancelledError:  # the sender cannot know that it cost nothing
            self.link.traffic.count_request(kind, weight)
            raise

    async def read(self, query: dict[str, Any]) -> bytes:
        await self._send_request(query["type"], get_read_weight(query, 0))
        reply = await self.link.info(query)
        if not self.has_prices and query["type"] == "metaAndAssetCtxs":
            raise ExchangeError("the exchange gives no prices")
        await self._simulate_latency()
        if query["type"] in ("userFillsByTime", "userTwapSliceFillsByTime"):
            self._record_delivered_fills(reply.decode())
        return reply

    async def act(self, body: bytes, items: int, nonce: int | None) -> bytes | ExchangeError:
        """Return errors instead of raising them: the action outlives a killed sender."""
        try:
            await self._send_request("exchange", get_action_weight(items))
            reply = await self.link.act(body, items=items, urgent=True)
            await self._simulate_latency()
        except ExchangeError as error:
            if nonce and isinstance(error, RequestRejectedError):
                self._auditor.on_not_sent(nonce)
            return error
        if nonce:
            self._auditor.on_not_sent(nonce)  # in case it was refused before it could run
        return reply

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Socket]:
        await self._simulate_latency()
        async with self.link.connect() as socket:
            if self._dropped_count:
                self._dropped_count -= 1
                if not self._dropped_count:
                    self._auditor.on_socket(is_up=True)
            yield _SlowSocket(socket, self)

    def _record_delivered_fills(self, text: str) -> None:
        self._auditor.caps.on_fills_delivered([int(tid) for tid in _FILL_ID.findall(text)])

    async def frames(self, socket: Socket) -> AsyncIterator[str]:
        """Deliver simultaneous frames together, and none during an outage."""
        time, delivered_at = asyncio.get_running_loop().time, -1.0
        async for text in socket:
            if not self.has_prices and text.startswith(_PRICE_FRAMES):
                continue
            if time() > delivered_at:
                await self._simulate_latency()
                delivered_at = time()
            if text.startswith(_FILL_FRAMES) and "isSnapshot" not in text:
                self._record_delivered_fills(text)
            yield text
        self._dropped_count += 1
        self._auditor.on_socket(is_up=False)


class _SlowSocket:
    def __init__(self, socket: Socket, network: Network) -> None:
        self._socket, self._network = socket, network

    async def send(self, text: str) -> None:
        await self._socket.send(text)

    def __aiter__(self) -> AsyncIterator[str]:
        return self._network.frames(self._socket)
