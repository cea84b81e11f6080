"""Price sources of a served paper exchange."""

import asyncio
import math
import re
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import Annotated

import msgspec

from gateway.exchange.client import HttpExchangeClient
from gateway.exchange.errors import ExchangeError
from gateway.marketdata.price_feed import PriceFeed
from gateway.paper.candles import VOLATILITY_PER_MINUTE
from gateway.paper.exchange import PaperExchange
from gateway.paper.followed_spot import FollowedSpot
from gateway.paper.listings import EXAMPLE_PRICES, STARTING_PRICES
from gateway.paper.market_controls import HIGHEST_PRICE, LOWEST_PRICE, check_move
lazy from gateway.marketdata.candle_file import read_candles

MAINNET_URL = "https://api.hyperliquid.xyz"
TICK_SECONDS = 1.0
LIVE_WEIGHT_PER_MINUTE = 1200
LIVE_STALE_MS = 30_000
LIVE_STATISTICS_INTERVAL_MS = 10_000


class ManualPrices:
    """Prices change only through `set_price`."""

    def __init__(self, exchange: PaperExchange) -> None:
        self.exchange = exchange

    async def start(self) -> None:
        """Set the first prices."""

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.tick()

    def tick(self) -> None:
        self.exchange.advance()

    async def close(self) -> None:
        """Release the resources that `start` acquired."""


class RandomWalkPrices(ManualPrices):
    def __init__(self, exchange: PaperExchange, seed: int) -> None:
        super().__init__(exchange)
        self._random = Random(seed)

    def tick(self) -> None:
        step = VOLATILITY_PER_MINUTE * math.sqrt(TICK_SECONDS / 60)
        prices = {}
        pairs = self.exchange.state.list_spot_markets("spot")
        for market in (*self.exchange.get_markets(), *pairs):
            if not market.delisted:
                mark = self.exchange.get_mark(market.name)
                price = mark * Decimal(math.exp(self._random.gauss(0, step)))
                # Stochastic rounding moves a market whose tick is wider than a step.
                share_of_tick = price % market.get_tick_size(price) / market.get_tick_size(price)
                price = market.round_price(price, up=self._random.random() < share_of_tick)
                prices[market.name] = min(max(price, LOWEST_PRICE), HIGHEST_PRICE)
        self.exchange.set_prices(prices)


class CandleFilePrices(ManualPrices):
    """One candle every four ticks, for the market in the file's name, or else BTC."""

    def __init__(self, exchange: PaperExchange, path: Path) -> None:
        super().__init__(exchange)
        words = re.split(r"[^A-Z0-9]+|(?=USD)", path.stem.upper())
        identifiers = [m.name for m in exchange.get_markets() if m.name.rpartition(":")[2] in words]
        self._coin = identifiers[0] if identifiers else "BTC"
        candles = read_candles(path)
        book = exchange.state.books[self._coin]
        check_move(book, min(candle.low for candle in candles))
        check_move(book, max(candle.high for candle in candles))
        self._steps = (
            step
            for c in candles
            for step in enumerate(
                (c.open, c.low, c.high, c.close)
                if c.close >= c.open
                else (c.open, c.high, c.low, c.close)
            )
        )

    async def start(self) -> None:
        self.tick()
        state = self.exchange.state
        state.books[self._coin].candles.restart(
            state.now_ms, float(self.exchange.get_mark(self._coin))
        )

    def tick(self) -> None:
        super().tick()
        if step := next(self._steps, None):
            move = self.exchange.sweep_price if step[0] else self.exchange.set_price
            move(self._coin, step[1])


class _DailyStatistics(msgspec.Struct, rename="camel"):
    funding: Annotated[str, msgspec.Meta(pattern=r"\A-?0\.[0-9]{1,20}\Z")]
    open_interest: str
    prev_day_px: str
    day_ntl_vlm: str
    day_base_vlm: str


class LivePrices(ManualPrices):
    """Follows another exchange's listings and marks. It only ever reads from it."""

    def __init__(self, exchange: PaperExchange, url: str) -> None:
        super().__init__(exchange)
        self.url = url
        self.client = HttpExchangeClient(url, weight_per_minute=LIVE_WEIGHT_PER_MINUTE)
        self._feed = PriceFeed(self.client, exchange.clock)
        self._spot = FollowedSpot(exchange, self.client, self._feed)
        self._statistics_due_ms = 0

    async def start(self) -> None:
        try:
            await self._feed.refresh()
        except ExchangeError as error:
            raise ValueError(f"prices cannot be read from {self.url}: {error}") from None
        await self._spot.refresh()
        self.tick()
        self._feed.listeners.append(self.tick)

    async def run(self) -> None:
        await asyncio.gather(self._feed.run(), self._spot.run(), super().run())

    def tick(self) -> None:
        exchange, followed = self.exchange, self._feed.markets
        books, now_ms = exchange.state.books, exchange.clock()
        listed, prices, frozen = {}, {}, set(books)
        for market in (*followed.by_name.values(), *self._spot.iterate_markets()):
            coin = market.name
            quote, book = followed.quotes.get(coin), books.get(coin)
            mark = min(max(quote.mark if quote else LOWEST_PRICE, LOWEST_PRICE), HIGHEST_PRICE)
            if book is None or book.market != market:
                listed[market] = mark
            if book and quote and book.mark != mark:
                prices[coin] = mark
            if quote and quote.mid and now_ms - quote.at_ms <= LIVE_STALE_MS:
                frozen.discard(coin)
            else:
                frozen.add(coin)
        if listed:
            exchange.relist(listed)
        exchange.freeze_markets(frozen)
        for book in books.values():
            book.candles.is_followed = True
        if prices:
            exchange.set_prices(prices)
        if now_ms >= self._statistics_due_ms:
            self._copy_statistics(now_ms)
        super().tick()

    def _copy_statistics(self, now_ms: int) -> None:
        """Copy funding rates and daily statistics from the feed's cache."""
        for dex, books in self.exchange.state.get_dexes().items():
            if reply := self._feed.get_cached_response("metaAndAssetCtxs", dex):
                self._statistics_due_ms = now_ms + LIVE_STATISTICS_INTERVAL_MS
                with suppress(msgspec.MsgspecError):  # the prices are of use without them
                    _, rows = msgspec.json.decode(
                        reply, type=tuple[msgspec.Raw, list[_DailyStatistics]]
                    )
                    for book, row in zip(books, rows, strict=False):
                        book.followed_statistics = msgspec.to_builtins(row)
                        book.funding_rate = Decimal(row.funding)

    async def close(self) -> None:
        await self.client.close()


def create_price_source(exchange: PaperExchange, prices: str, seed: int) -> ManualPrices:
    """Raises `ValueError` if `prices` names nothing that can be used."""
    if prices == "live" or prices.startswith(("http://", "https://")):
        return LivePrices(exchange, MAINNET_URL if prices == "live" else prices)
    if prices not in ("walk", "manual") and not Path(prices).is_file():
        raise ValueError(
            f"prices must be walk, manual, live, a URL or a candle file, not {prices!r}"
        )
    if not exchange.get_markets():
        exchange.relist(STARTING_PRICES)
    for name, price in EXAMPLE_PRICES.items():
        if name not in exchange.state.books:
            exchange.list_market(name, price, size_decimals=1)
    exchange.list_starting_spot_markets()
    if prices == "manual":
        return ManualPrices(exchange)
    return (
        RandomWalkPrices(exchange, seed)
        if prices == "walk"
        else CandleFilePrices(exchange, Path(prices))
    )
