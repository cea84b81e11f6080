"""Marks and order books of the markets in use.

`activeAssetCtx` pushes one market about every 0.5 s. The channels for all markets push every 5 s.
"""

import asyncio
from collections.abc import Callable, Iterable
from decimal import Decimal

from msgspec import Struct

from gateway.common.clock import MINUTE_MS, Clock, get_abs_elapsed_ms
from gateway.exchange.connection import Frame
from gateway.exchange.decoding import decode_or_none
from gateway.exchange.websocket import Stream
from gateway.marketdata.asset_contexts import (
    ActiveContext,
    check_positive,
    store_impact_prices,
    store_quote,
)
from gateway.model.depth import BookDepth
from gateway.model.instrument import Markets, Watchlist

MAX_WATCHED_COUNT = 120  # two subscriptions each, of the 1,000 per IP address
WATCH_MS = 15 * MINUTE_MS  # after a market's last use
EVICTABLE_AFTER_MS = MINUTE_MS  # bounds the messages that a full watchlist sends
LIVE_QUOTE_AGE_MS = 2000
LIVE_QUOTE_TIMEOUT_SECONDS = 3
SLOW_PUSH_AGE_MS = 7000  # the most by which a push for all markets may lag

_CHANNELS = ("activeAssetCtx", "l2Book")


class _Level(Struct):
    px: Decimal
    sz: Decimal


class _BookFrame(Struct):
    coin: str
    levels: tuple[list[_Level], list[_Level]]


class ActiveMarkets(Watchlist):
    def __init__(
        self, markets: Markets, stream: Stream, clock: Clock, on_price_change: Callable[[], None]
    ) -> None:
        self.used_ms: dict[str, int] = {}  # by watched market
        self.pushed_ms: dict[str, int] = {}
        self._markets, self._stream, self._clock = markets, stream, clock
        self._on_price_change = on_price_change
        self._pushes: dict[str, asyncio.Event] = {}
        self._awaiting_book: set[str] = set()  # an entry waits for their first `l2Book`
        stream.listeners.append(self._on_frame)

    def watch(self, names: Iterable[str]) -> None:
        now_ms = self._clock()
        for name in names:
            if name in self.used_ms or self._add(name, now_ms):
                self.used_ms[name] = now_ms

    def has_live_quote(self, name: str) -> bool:
        self.watch((name,))
        return name not in self._awaiting_book and self._is_pushed_within(name, LIVE_QUOTE_AGE_MS)

    async def wait_for_live_quote(self, name: str) -> bool:
        try:
            async with asyncio.timeout(LIVE_QUOTE_TIMEOUT_SECONDS):
                while not self.has_live_quote(name):
                    await self._pushes.setdefault(name, asyncio.Event()).wait()
        except TimeoutError:
            self._awaiting_book.discard(name)  # fall back to the impact prices
        return self.has_live_quote(name)

    def has_newer_quote(self, name: str) -> bool:
        """Whether a push for all markets that arrives now may be older than the stored quote."""
        return self._is_pushed_within(name, SLOW_PUSH_AGE_MS)

    def remove_unused(self) -> None:
        now_ms = self._clock()
        for name, used_ms in list(self.used_ms.items()):
            market = self._markets.find_market(name)
            if get_abs_elapsed_ms(used_ms, now_ms) > WATCH_MS or market is None or market.delisted:
                self._remove(name)

    def _is_pushed_within(self, name: str, age_ms: int) -> bool:
        pushed_ms = self.pushed_ms.get(name)
        return pushed_ms is not None and get_abs_elapsed_ms(pushed_ms, self._clock()) <= age_ms

    def _add(self, name: str, now_ms: int) -> bool:
        market = self._markets.find_market(name)
        if market is None or market.delisted:  # an invalid coin can close the connection
            return False
        if len(self.used_ms) >= MAX_WATCHED_COUNT:
            oldest = min(self.used_ms, key=self.used_ms.__getitem__)
            if get_abs_elapsed_ms(self.used_ms[oldest], now_ms) < EVICTABLE_AFTER_MS:
                return False
            self._remove(oldest)
        self._awaiting_book.add(name)
        for channel in _CHANNELS:
            self._stream.subscribe({"type": channel, "coin": name}, required=False)
        return True

    def _remove(self, name: str) -> None:
        del self.used_ms[name]
        self._awaiting_book.discard(name)
        self.pushed_ms.pop(name, None)
        self._markets.book_depths.pop(name, None)
        for channel in _CHANNELS:
            self._stream.unsubscribe({"type": channel, "coin": name}, required=False)

    def _on_frame(self, frame: Frame) -> None:
        if frame.channel in ("activeAssetCtx", "activeSpotAssetCtx"):
            self._on_context(decode_or_none(frame.data, ActiveContext))
        elif frame.channel == "l2Book":
            self._on_book(decode_or_none(frame.data, _BookFrame))

    def _on_context(self, frame: ActiveContext | None) -> None:
        if frame is None or frame.coin not in self.used_ms:
            return
        name, markets, now_ms = frame.coin, self._markets, self._clock()
        previous = markets.quotes.get(name)
        if not store_quote(markets, name, frame.ctx, now_ms):
            return
        store_impact_prices(markets, name, frame.ctx, now_ms)
        self.pushed_ms[name] = now_ms
        self._wake_entries(name)
        if previous is None or previous.mark != frame.ctx.mark_px:
            self._on_price_change()

    def _on_book(self, frame: _BookFrame | None) -> None:
        if frame is None or frame.coin not in self.used_ms:
            return
        bids, asks = (
            sorted(
                (level.px, level.sz)
                for level in side
                if check_positive(level.px) and check_positive(level.sz)
            )
            for side in frame.levels
        )
        if bids or asks:
            self._markets.book_depths[frame.coin] = BookDepth(bids[::-1], asks, self._clock())
        else:
            self._markets.book_depths.pop(frame.coin, None)
        self._awaiting_book.discard(frame.coin)
        self._on_price_change()
        self._wake_entries(frame.coin)

    def _wake_entries(self, name: str) -> None:
        if push := self._pushes.pop(name, None):
            push.set()
