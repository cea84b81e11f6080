"""The production exchange client: applies the per-IP rate limits to any transport."""

import asyncio
import os
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from gateway.common.clock import Clock
from gateway.exchange.errors import NOT_SENT_STATUS, ExchangeError, RequestRejectedError
from gateway.exchange.http_transport import HttpTransport
from gateway.exchange.rate_limiter import (
    IP_WEIGHT_PER_MINUTE,
    RequestPriority,
    WeightLimiter,
    get_action_weight,
    get_read_priority,
    get_read_weight,
    get_reserved_weight,
    has_row_weight,
)
from gateway.exchange.transport import Transport
from gateway.exchange.websocket import Stream, StreamPool

MAX_ORDINARY_READS = 16
WARMING_SECONDS = 20  # twice this must be less than the pool's keep-alive timeout

_decode_rows = msgspec.json.Decoder(list[msgspec.Raw]).decode


class RateLimitedClient:
    """One per IP address. `weight_per_minute=None` is for an exchange with no limits per IP."""

    def __init__(
        self,
        transport: Transport,
        clock: Clock,
        *,
        weight_per_minute: int | None = IP_WEIGHT_PER_MINUTE,
        usage_file: BinaryIO | None = None,
    ) -> None:
        self._transport = transport
        self._limiter = (
            None
            if weight_per_minute is None
            else WeightLimiter(weight_per_minute, clock, usage_file)
        )
        self._streams = StreamPool(transport, has_limits=weight_per_minute is not None)
        self._ordinary_reads = asyncio.Semaphore(MAX_ORDINARY_READS)

    def has_spare_weight(self) -> bool:
        return self._limiter is None or self._limiter.allows(1, RequestPriority.ENTRY)

    async def info(self, query: dict[str, Any], *, urgent: bool = False) -> bytes:
        async with nullcontext() if urgent else self._ordinary_reads:
            reserved = spent = get_reserved_weight(query, urgent=urgent)
            self._reserve_weight(reserved, get_read_priority(query, urgent=urgent))
            try:
                response = await self._transport.info(query, urgent=urgent)
                if self._limiter and has_row_weight(query):
                    spent = get_read_weight(query, _count_rows(response))
                return response
            except RequestRejectedError as error:
                spent = 0 if error.status == NOT_SENT_STATUS else get_read_weight(query, 0)
                self._record_rejection(error)
                raise
            finally:
                self._settle_weight(reserved, spent)

    async def act(self, body: bytes, *, items: int, urgent: bool) -> bytes:
        weight = get_action_weight(items)
        self._reserve_weight(weight, None if urgent else RequestPriority.ENTRY)
        try:
            return await self._transport.act(body, items=items, urgent=urgent)
        except RequestRejectedError as error:
            self._record_rejection(error)
            raise
        finally:
            self._settle_weight(weight, weight)

    def create_stream(self, user: str | None = None) -> Stream:
        return Stream(self._streams, user)

    def _reserve_weight(self, weight: int, priority: RequestPriority | None) -> None:
        if self._limiter is None:
            return
        if priority is not None and not self._limiter.allows(weight, priority):
            raise RequestRejectedError(
                "what is left of this minute's request weight is kept for exits", 429
            )
        self._limiter.reserve_weight(weight)

    def _settle_weight(self, reserved: int, spent: int) -> None:
        if self._limiter:
            self._limiter.settle_weight(reserved, spent)

    def _record_rejection(self, error: RequestRejectedError) -> None:
        if error.status == 429 and self._limiter:
            self._limiter.record_throttling()


class HttpExchangeClient(RateLimitedClient):
    """The client of the exchange at `base_url`."""

    def __init__(
        self, base_url: str, *, weight_per_minute: int | None, usage_path: Path | None = None
    ) -> None:
        self._usage_file: BinaryIO | None = None
        if usage_path and weight_per_minute:
            with suppress(OSError):  # a gateway must start on a full disk
                descriptor = os.open(usage_path, os.O_RDWR | os.O_CREAT, 0o600)
                self._usage_file = os.fdopen(descriptor, "r+b", buffering=0)
        self._http = HttpTransport(base_url)
        super().__init__(
            self._http,
            _read_monotonic_ms,
            weight_per_minute=weight_per_minute,
            usage_file=self._usage_file,
        )

    async def keep_warm(self) -> None:
        """Keep a connection for actions open until cancelled, at up to 6 weight a minute."""
        while True:
            await asyncio.sleep(WARMING_SECONDS)
            if not self._http.is_warm(WARMING_SECONDS):
                with suppress(ExchangeError):
                    await self.info({"type": "exchangeStatus"}, urgent=True)

    async def close(self) -> None:
        await self._http.close()
        if self._usage_file:
            self._usage_file.close()


def _read_monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000


def _count_rows(response: bytes) -> int:
    try:
        return len(_decode_rows(response))
    except msgspec.MsgspecError:
        return 0
