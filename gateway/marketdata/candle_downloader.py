"""Fills the candle store from the exchange, within a fraction of the request weight limit."""

import asyncio
import sys
from collections import defaultdict
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
import structlog

from gateway.common.clock import DAY_MS, HOUR_MS, Clock
from gateway.common.errors import UserError
from gateway.common.progress import track_wait
from gateway.exchange.errors import ExchangeError, RequestRejectedError
from gateway.exchange.interface import ExchangeClient
from gateway.exchange.rate_limiter import (
    IP_WEIGHT_PER_MINUTE,
    RequestPriority,
    WeightLimiter,
    get_read_weight,
)
from gateway.marketdata.candle_store import CandleStore, SeriesKey, SeriesSummary, format_interval
from gateway.marketdata.service import FundingRate
from gateway.model.candle import MAX_CANDLES, Candle, build_candle_query
from gateway.model.price_source import REAL_SOURCES, PriceSource
lazy from gateway.indicators.candle_series import CandleSeries

PAPER_PAGE_CANDLES = 1000  # the built-in exchange builds them on the loop that signs orders
FUNDING_PAGE_HOURS = 499  # a response has at most 500 rows
FIRST_FUNDING_MS = 1_683_849_600_000  # the exchange's first payment, on 2023-05-12
SETTLE_MS = 2000  # a candle may still change for this long after it closes
RETRY_SECONDS, MAX_RETRIES = 5, 24
POLL_SECONDS = 600
MAX_LAG_CANDLES = 1000
_RATE_LIMIT_WAIT = "the exchange's rate limit"

log = structlog.get_logger()


@dataclass
class CandleDownloader:
    """Methods raise `UserError`. What they have stored by then is kept."""

    store: CandleStore
    client: ExchangeClient
    clock: Clock
    source: PriceSource
    ip_weight_per_minute: int | None = IP_WEIGHT_PER_MINUTE  # None: the exchange has no limit

    def __post_init__(self) -> None:
        # Downloads get half of the weight that all callers' reads share.
        self._limiter = WeightLimiter((self.ip_weight_per_minute or sys.maxsize) // 2, self.clock)
        self._locks: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self) -> None:
        """Extend each stored series before the exchange discards the candles that follow it."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                stored = await self.list_series()
            except UserError as error:
                log.warning("the candle store cannot be read", cause=str(error))
                continue
            for summary in stored:
                key = summary.key
                max_lag_ms = min(MAX_LAG_CANDLES * key.interval_ms, DAY_MS + 2 * key.interval_ms)
                if self.clock() - summary.last_ms > max_lag_ms:
                    try:
                        await self.update_candles(key.market, key.interval_ms)
                        await self.update_funding(key.market, summary.first_ms)
                    except UserError as error:
                        log.warning("candles were not updated", market=key.market, cause=str(error))

    async def list_series(self, market: str | None = None) -> list[SeriesSummary]:
        """Return the stored series that came from this exchange."""
        stored = await asyncio.to_thread(self.store.list_series, market)
        return [summary for summary in stored if summary.key.source == self.source]

    async def is_needed(
        self, market: str, interval_ms: int, start_ms: int | None, end_ms: int | None
    ) -> bool:
        """Return False if the store would not use this exchange's candles for the range."""
        if end_ms is not None and end_ms < self.clock() - MAX_CANDLES * interval_ms:
            return False
        usable = await asyncio.to_thread(
            self.store.find_series, market, interval_ms, start_ms, end_ms
        )
        has_real_prices = any(summary.key.source in REAL_SOURCES for summary in usable)
        return self.source in REAL_SOURCES or not has_real_prices

    async def update_candles(self, market: str, interval_ms: int, start_ms: int = 0) -> int:
        """Store the closed candles from `start_ms` on that the exchange still has.

        Return how many are new. A series is only extended at its ends, so it has no avoidable gap.
        """
        key = SeriesKey(self.source, market, interval_ms)
        async with self._locks[key]:
            end_ms = (self.clock() - SETTLE_MS) // interval_ms * interval_ms
            oldest_ms = max(0, end_ms - (MAX_CANDLES - 2) * interval_ms)
            start_ms = min(max(start_ms // interval_ms * interval_ms, oldest_ms), end_ms)
            stored = next(
                (summary for summary in await self.list_series(market) if summary.key == key), None
            )
            if stored and self.source == "paper" and await self._has_history_changed(stored):
                await asyncio.to_thread(self.store.delete_series, key)
                stored = None
            if stored is None:
                return await self._download_range(key, start_ms, end_ms, newest_first=True)
            next_ms = max(stored.last_ms + interval_ms, oldest_ms)
            new_count = await self._download_range(key, next_ms, end_ms)
            return new_count + await self._download_range(
                key, start_ms, stored.first_ms, newest_first=True
            )

    async def _has_history_changed(self, stored: SeriesSummary) -> bool:
        """A paper exchange invents another history when its state or price file is replaced."""
        last_ms = stored.last_ms
        current = await self._fetch_page(stored.key, last_ms, last_ms + 1)
        previous = await asyncio.to_thread(self.store.read_series, stored.key, last_ms)
        return len(current) > 0 and current.close[0] != previous.close[0]

    async def _download_range(
        self, key: SeriesKey, start_ms: int, end_ms: int, *, newest_first: bool = False
    ) -> int:
        new_count, pages = 0, self._split_range(key.interval_ms, start_ms, end_ms)
        for bounds in reversed(pages) if newest_first else pages:
            if len(page := await self._fetch_page(key, *bounds)):
                new_count += await asyncio.to_thread(self.store.save_candles, self.source, page)
        return new_count

    def _split_range(self, interval_ms: int, start_ms: int, end_ms: int) -> list[tuple[int, int]]:
        page_ms = interval_ms * (PAPER_PAGE_CANDLES if self.source == "paper" else MAX_CANDLES)
        return [(at_ms, min(end_ms, at_ms + page_ms)) for at_ms in range(start_ms, end_ms, page_ms)]

    async def _fetch_page(self, key: SeriesKey, start_ms: int, end_ms: int) -> CandleSeries:
        query, row_count = (
            _build_query(key, start_ms, end_ms),
            (end_ms - start_ms) // key.interval_ms,
        )
        rows = await self._fetch_rows(query, list[Candle], row_count + 1)
        return await asyncio.to_thread(_build_series, key, rows, start_ms, end_ms)

    async def fetch_unstored(
        self, market: str, interval_ms: int, start_ms: int, end_ms: int, *, urgent: bool
    ) -> CandleSeries:
        """Read [start_ms, end_ms) once, without waiting for a download or for the store."""
        key, rows = SeriesKey(self.source, market, interval_ms), []
        try:
            for bounds in self._split_range(interval_ms, start_ms, end_ms):
                response = await self.client.info(_build_query(key, *bounds), urgent=urgent)
                rows += msgspec.json.decode(response, type=list[Candle])
        except (ExchangeError, msgspec.MsgspecError) as error:
            raise UserError(f"the exchange's candles cannot be read: {error}") from None
        return await asyncio.to_thread(_build_series, key, rows, start_ms, end_ms)

    async def update_funding(self, market: str, start_ms: int) -> None:
        """Store the payments from `start_ms` on. A paper exchange's constant rate is not stored."""
        if self.source == "paper":
            return
        async with self._locks[market]:
            now_ms, page_ms = self.clock(), FUNDING_PAGE_HOURS * HOUR_MS
            stored = await asyncio.to_thread(self.store.get_funding_range, self.source, market)
            first_ms, last_ms = stored or (now_ms + 1, now_ms)
            if now_ms // HOUR_MS > last_ms // HOUR_MS:
                for page_start_ms in range(last_ms + 1, now_ms + 1, page_ms):
                    await self._download_funding(market, page_start_ms, page_start_ms + page_ms)
            start_ms = max(start_ms, FIRST_FUNDING_MS)
            for page_end_ms in range(first_ms, start_ms + HOUR_MS, -page_ms):
                page_start_ms = max(start_ms, page_end_ms - page_ms)
                if not await self._download_funding(market, page_start_ms, page_end_ms):
                    break  # the market was not listed yet

    async def _download_funding(self, market: str, start_ms: int, end_ms: int) -> int:
        query = {"type": "fundingHistory", "coin": market}
        rates = await self._fetch_rows(
            query | {"startTime": start_ms, "endTime": end_ms - 1},
            list[FundingRate],
            FUNDING_PAGE_HOURS + 1,
        )
        rows = [(rate.time, float(rate.funding_rate)) for rate in rates]
        await asyncio.to_thread(self.store.save_funding, self.source, market, rows)
        return len(rows)

    async def _fetch_rows[Row](
        self, query: dict[str, Any], row_type: type[list[Row]], max_row_count: int
    ) -> list[Row]:
        max_weight, rows = get_read_weight(query, max_row_count), list[Row]()
        with track_wait(_RATE_LIMIT_WAIT):
            while not self._limiter.allows(max_weight, RequestPriority.READ):  # noqa: ASYNC110
                await asyncio.sleep(1)
        self._limiter.reserve_weight(max_weight)
        try:
            rows = msgspec.json.decode(await self._send_query(query), type=row_type)
        except (ExchangeError, msgspec.MsgspecError) as error:
            raise UserError(f"the exchange's {query['type']} cannot be read: {error}") from None
        finally:
            self._limiter.settle_weight(max_weight, get_read_weight(query, len(rows)))
        return rows

    async def _send_query(self, query: dict[str, Any]) -> bytes:
        for _ in range(MAX_RETRIES):
            try:
                return await self.client.info(query)
            except RequestRejectedError as error:
                if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    raise
            with track_wait(_RATE_LIMIT_WAIT):
                await asyncio.sleep(RETRY_SECONDS)
        return await self.client.info(query)


def _build_query(key: SeriesKey, start_ms: int, end_ms: int) -> dict[str, Any]:
    return build_candle_query(key.market, format_interval(key.interval_ms), start_ms, end_ms - 1)


def _build_series(key: SeriesKey, rows: list[Candle], start_ms: int, end_ms: int) -> CandleSeries:
    by_time = {row.time_ms: row for row in rows if start_ms <= row.time_ms < end_ms}
    candles = [by_time[time_ms] for time_ms in sorted(by_time)]
    return CandleSeries.from_candles(key.market, key.interval_ms, candles)


def describe_incomplete_download(error: UserError | TimeoutError) -> str:
    cause = str(error) or "the exchange's request limit slows it, so try again in a minute"
    return f"The download from the exchange is incomplete: {cause:.200}."
