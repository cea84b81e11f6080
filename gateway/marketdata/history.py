"""Selects and downloads the stored candles that a command or a replay needs."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from gateway.common.clock import HOUR_MS, wall_clock_ms
from gateway.common.decimals import convert_float
from gateway.common.errors import UserError
from gateway.common.network import is_loopback
from gateway.exchange.errors import ExchangeError
from gateway.marketdata.symbols import find_exact_matches
from gateway.model.candle import INTERVALS_MS, MAX_CANDLES, Candle
from gateway.model.instrument import Market, Markets
from gateway.model.price_source import REAL_SOURCES, PriceSource, get_source_group
lazy from gateway.exchange.client import HttpExchangeClient
lazy from gateway.exchange.networks import NETWORKS, validate_exchange_url
lazy from gateway.exchange.rate_limiter import IP_WEIGHT_PER_MINUTE
lazy from gateway.indicators.candle_series import CandleSeries, FundingSeries
lazy from gateway.marketdata.candle_downloader import CandleDownloader
lazy from gateway.marketdata.candle_store import CandleStore, MissingCandlesError, format_time
lazy from gateway.marketdata.price_feed import PriceFeed

MIN_INTERVAL_MS = 5000
MAX_FETCHED_MARKETS = 12
DOWNLOAD_TIMEOUT_SECONDS = 100  # under the admin client's timeout

_PAPER_PRICES = (
    "The candles are this paper exchange's own, and begin with it. For real ones, use `backstay "
    "candles import`, `candles update --exchange mainnet`, or `serve --prices live`."
)


class ReplaySeries:
    """One market's candles. Only the bars that a replay visits are converted to `Decimal`."""

    def __init__(
        self,
        market: str,
        candles: CandleSeries | list[Candle],
        funding: FundingSeries | None = None,
    ) -> None:
        if len(candles) < 2:
            raise UserError(f"{market} needs at least two candles, to show their interval")
        if isinstance(candles, list):
            candles = CandleSeries.from_candles(market, 0, candles)
        self.span_ms = int((candles.time_ms[1:] - candles.time_ms[:-1]).min())
        if self.span_ms < MIN_INTERVAL_MS:
            raise UserError(
                f"two candles of {market} are {self.span_ms} ms apart, and the shortest bar "
                f"is {MIN_INTERVAL_MS // 1000} s"
            )
        self.market, self.funding = market, funding
        self.candles = replace(candles, interval_ms=self.span_ms)
        self.extremes = convert_float(candles.low.min()), convert_float(candles.high.max())

    def get_candle(self, index: int) -> Candle:
        candles = self.candles
        columns = candles.open, candles.high, candles.low, candles.close
        prices = [convert_float(column.item(index)) for column in columns]
        return Candle(candles.time_ms.item(index), *prices)

    def count_before(self, at_ms: int) -> int:
        """Return the number of candles that open before `at_ms`."""
        return int(self.candles.time_ms.searchsorted(at_ms))

    def find_first_from(self, at_ms: int) -> Candle | None:
        """Return the first candle that opens at or after `at_ms`."""
        index = self.count_before(at_ms)
        return self.get_candle(index) if index < len(self.candles) else None

    def get_mean_funding_rate(self, after_ms: int, until_ms: int, default_rate: Decimal) -> Decimal:
        """Return the mean over the whole hours in (after_ms, until_ms].

        `default_rate` applies to an hour without a stored payment.
        """
        hour_count = until_ms // HOUR_MS - after_ms // HOUR_MS
        if self.funding is None or hour_count <= 0:
            return default_rate
        start, stop = self.funding.time_ms.searchsorted([after_ms, until_ms], side="right")
        rates = [Decimal(repr(rate)) for rate in self.funding.rate[start:stop].tolist()]
        return round((sum(rates) + default_rate * (hour_count - len(rates))) / hour_count, 12)


def match_market_name(symbol: str, names: Iterable[str]) -> str | None:
    """Return the only match in `names` for a `symbol` such as `btc`, `BTCUSDT` or `BTC-PERP`."""
    return _match_listed(Markets(Market(name, n, 0, ()) for n, name in enumerate(names)), symbol)


def _match_listed(markets: Markets, symbol: str) -> str | None:
    matches = find_exact_matches(markets, symbol)
    return matches[0].name if len(matches) == 1 else None


class SelectedSeries(Struct):
    market: str
    interval_ms: int
    start_ms: int
    sources: tuple[PriceSource, ...]


class CandleSelection(Struct):
    """References into the store, so that the gateway never holds a replay's candles."""

    store_path: str
    series: list[SelectedSeries]
    assumptions: list[str]

    @property
    def has_real_prices(self) -> bool:
        return any(selected.sources == REAL_SOURCES for selected in self.series)

    def load_series(self) -> tuple[list[ReplaySeries], list[str]]:
        """Return the series that have candles, and the assumptions to report."""
        store, loaded, notes = CandleStore(Path(self.store_path)), [], [*self.assumptions]
        for summary in self.series:
            try:
                stored = store.load(
                    summary.market, summary.interval_ms, summary.start_ms, sources=summary.sources
                )
            except MissingCandlesError:
                continue
            notes += stored.notes
            if len(times := stored.funding.time_ms):
                first, last = format_time(int(times[0])), format_time(int(times[-1]))
                notes.append(f"{summary.market} pays its real funding from {first} to {last} UTC.")
            if len(stored.candles) > 1:
                loaded.append(ReplaySeries(summary.market, stored.candles, stored.funding))
        return loaded, list(dict.fromkeys(notes))


class UpdateResult(Struct):
    market: str
    interval: str
    source: PriceSource
    new_candles: int = 0
    is_complete: bool = True  # False after a timeout; a repeat continues the download
    error: str | None = None


async def _fetch_markets(downloader: CandleDownloader) -> Markets:
    feed = PriceFeed(downloader.client, downloader.clock)
    try:
        await feed.refresh()
    except ExchangeError as error:
        raise UserError(f"the exchange's candles cannot be read: {error}") from None
    return feed.markets


@asynccontextmanager
async def open_downloader(
    exchange: str, store: CandleStore | None
) -> AsyncIterator[tuple[CandleDownloader, Markets]]:
    """Connect to `exchange`, a network name or a URL. It needs no gateway and no key.

    A URL's prices are of unknown origin, so they go to a temporary store, as with no `store`.
    """
    network = NETWORKS.get(exchange.lower())
    try:
        url = network.api_url if network else validate_exchange_url(exchange)
    except UserError:
        url = None
    if url is None:
        raise UserError("the exchange must be mainnet, testnet, or an https:// or loopback URL")
    source: PriceSource = "testnet" if exchange.lower() == "testnet" else "mainnet"
    if is_loopback(urlsplit(url).hostname or ""):
        source = "paper"
    client = HttpExchangeClient(url, weight_per_minute=IP_WEIGHT_PER_MINUTE if network else None)
    try:
        with tempfile.TemporaryDirectory(prefix="backstay-") as directory:
            if store is None or network is None:
                store = CandleStore(Path(directory, "candles.db"))
            downloader = CandleDownloader(store, client, wall_clock_ms, source)
            yield downloader, await _fetch_markets(downloader)
    finally:
        await client.close()


async def update_market(
    downloader: CandleDownloader,
    markets: Markets | None,
    symbol: str,
    interval: str,
    timeout_seconds: float | None = DOWNLOAD_TIMEOUT_SECONDS,
) -> UpdateResult:
    """Download a series, and the funding of all that is stored for its market."""
    market = _match_listed(markets or await _fetch_markets(downloader), symbol)
    result = UpdateResult(market or symbol, interval, downloader.source)
    if market is None or interval not in INTERVALS_MS:
        result.error = "the exchange has no such market or interval"
        return result
    try:
        async with asyncio.timeout(timeout_seconds):
            result.new_candles = await downloader.update_candles(market, INTERVALS_MS[interval])
            stored = await asyncio.to_thread(downloader.store.list_series, market)
            sources = get_source_group(downloader.source)
            if first_times := [
                summary.first_ms for summary in stored if summary.key.source in sources
            ]:
                await downloader.update_funding(market, min(first_times))
    except TimeoutError:
        result.is_complete = False
    return result


async def select_candles(
    downloader: CandleDownloader,
    markets: Markets | None,
    start_ms_by_symbol: dict[str, int],
    interval: str | None = None,
    *,
    paper_from_ms: int | None = None,
    needs_own_prices: bool = False,
) -> CandleSelection:
    """Store candles from each symbol's start time, by default at the shortest interval available.

    Real stored candles replace a paper exchange's, unless `needs_own_prices`. A paper exchange
    synthesizes its candles before `paper_from_ms`, so those are never selected.
    """
    if interval not in (None, *INTERVALS_MS):
        raise UserError(f"the interval must be one of {', '.join(INTERVALS_MS)}")
    markets = markets or await _fetch_markets(downloader)
    stored = await asyncio.to_thread(downloader.store.list_series)
    own_sources = get_source_group(downloader.source)
    selection = CandleSelection(str(downloader.store.path), [], [])
    stored_names, downloads = {summary.key.market for summary in stored}, []
    for market, first_ms in (await _resolve(markets, stored_names, start_ms_by_symbol)).items():
        covering = [
            summary.key
            for summary in stored
            if summary.key.market == market
            and summary.first_ms - summary.key.interval_ms <= first_ms <= summary.last_ms
        ]
        has_real_prices = any(key.source in REAL_SOURCES for key in covering)
        sources = REAL_SOURCES if has_real_prices and not needs_own_prices else own_sources
        is_downloaded = sources == own_sources and market in markets.by_name
        earliest_ms = paper_from_ms or 0 if sources == own_sources else 0
        available = [key.interval_ms for key in covering if key.source in sources]
        if is_downloaded:
            age_ms = downloader.clock() - max(first_ms, earliest_ms)
            available += [ms for ms in INTERVALS_MS.values() if age_ms < (MAX_CANDLES - 4) * ms]
        if earliest_ms:
            selection.assumptions = [_PAPER_PRICES]
        if interval_ms := INTERVALS_MS[interval] if interval else min(available, default=0):
            start_ms = max(0, first_ms - 2 * interval_ms, earliest_ms + -earliest_ms % interval_ms)
            selection.series.append(SelectedSeries(market, interval_ms, start_ms, sources))
            if is_downloaded and interval_ms in INTERVALS_MS.values():
                downloads.append(selection.series[-1])
    await _download_selected(downloader, downloads)
    return selection


async def _download_selected(downloader: CandleDownloader, series: list[SelectedSeries]) -> None:
    if len(series) > MAX_FETCHED_MARKETS:
        raise UserError(
            f"the calls are in {len(series)} markets, and candles are fetched for at most "
            f"{MAX_FETCHED_MARKETS}: choose a market or a source, or give files"
        )
    try:
        async with asyncio.timeout(DOWNLOAD_TIMEOUT_SECONDS):
            for selected in series:
                await downloader.update_candles(
                    selected.market, selected.interval_ms, selected.start_ms
                )
                await downloader.update_funding(selected.market, selected.start_ms)
    except TimeoutError:
        raise UserError(
            "the exchange's request limit slows the download of candles and funding rates; what "
            "has arrived is stored, so try again, or run `backstay candles update`"
        ) from None


async def _resolve(
    markets: Markets, stored_names: set[str], start_ms_by_symbol: dict[str, int]
) -> dict[str, int]:
    first_calls_ms: dict[str, int] = {}
    for symbol, at_ms in start_ms_by_symbol.items():
        await asyncio.sleep(0)  # each lookup scans every listing
        if name := _match_listed(markets, symbol) or match_market_name(symbol, stored_names):
            first_calls_ms[name] = min(at_ms, first_calls_ms.get(name, at_ms))
    return first_calls_ms
