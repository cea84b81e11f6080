"""The listings and prices of every perpetual dex, kept current.

Prices come from two subscriptions: `allDexsAssetCtxs` has everything, and `fastAssetCtxs` has
the changes sooner. Markets in use have faster channels of their own, in `active_markets.py`. In
the background the feed makes at most one read a tick, so its request weight does not grow with
the number of dexes.
"""

import asyncio
import base64
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import structlog
from msgspec import Raw, Struct

from gateway.common.clock import MINUTE_MS, Clock, get_abs_elapsed_ms
from gateway.exchange.connection import Frame, notify_listeners
from gateway.exchange.decoding import decode_market_data, decode_or_none
from gateway.exchange.errors import ExchangeError
from gateway.exchange.instrument_parser import Dex, Listing, parse_markets
from gateway.exchange.interface import ExchangeClient
from gateway.exchange.rate_limiter import is_reading_for_exit
from gateway.marketdata.active_markets import ActiveMarkets
from gateway.marketdata.asset_contexts import (
    PriceContext,
    decode_contexts,
    store_impact_prices,
    store_quote,
)
from gateway.marketdata.spot_catalog import ExchangeSpotCatalog
from gateway.model.instrument import Markets

TICK_SECONDS = 5
PRICES_MAX_AGE_MS = 7_000  # the exchange sends prices about every 5 s
CONTEXTS_MAX_AGE_MS = 20_000
MAIN_LISTING_MS = MINUTE_MS
OTHER_LISTING_MS = 5 * MINUTE_MS
LISTING_RETRY_SECONDS = (0.25, 0.5, 1, 2)  # before the first tick; exits need the listings
MAX_DEXES_AT_ONCE = 12  # with more, one `allPerpMetas` read gives every listing

_FAST_PRICES = {"type": "fastAssetCtxs"}
_log = structlog.get_logger()


class _AllContexts(Struct):
    ctxs: list[Raw]


class _DexState(Struct):
    dex: Dex
    index: int
    coins: list[str | None] = []  # by slot; None if its listing is unreadable
    meta: bytes = b""
    contexts: bytes = b""
    contexts_ms: int = 0
    streamed_ms: int | None = None
    tried_ms: int | None = None
    outdated: bool = True  # never read, or the stream shows more markets than are listed


def _build_query(query_type: str, state: _DexState) -> dict[str, str]:
    return {"type": query_type} | ({"dex": state.dex.name} if state.index else {})


class PriceFeed:
    def __init__(self, client: ExchangeClient, clock: Clock) -> None:
        self.markets = Markets()
        self.stream = client.create_stream()
        self.listeners: list[Callable[[], None]] = []
        self._active = ActiveMarkets(self.markets, self.stream, clock, self._notify_listeners)
        self.markets.watchlist = self._active
        self.markets.spot_catalog = ExchangeSpotCatalog(self.markets, client, clock)
        self._client = client
        self._clock = clock
        self._dexes = {"": _DexState(Dex(""), 0)}
        self._dex_list: bytes | None = None
        self._dex_list_due_ms = self._all_listings_due_ms = 0
        self._unlisted_dexes: set[str] = set()
        self._last_read: _DexState | None = None
        self._fast_prices: dict[str, dict[str, Any]] = {}
        self._needs_fast_snapshot = False
        self.stream.subscribe({"type": "allDexsAssetCtxs"})
        self.stream.subscribe(_FAST_PRICES, required=False)
        self.stream.listeners.append(self._on_frame)
        self.stream.state_listeners.append(self._on_stream_state)

    async def refresh(self) -> None:
        """Read listings and prices now. Raises `ExchangeError`.

        Past `MAX_DEXES_AT_ONCE` dexes, it reads the prices of only those in use.
        """
        await self._read_dex_list()
        states = list(self._dexes.values())
        if len(states) > MAX_DEXES_AT_ONCE:
            with suppress(ExchangeError):  # the listings are then read one by one
                await self._read_all_listings()
            in_use = self._get_dexes_in_use()
            states = [state for state in states if state.dex.name in in_use or not state.meta]
        errors = []
        for state in states[:MAX_DEXES_AT_ONCE]:
            try:
                await self._read_dex(state, overrides_stream=True)
            except ExchangeError as error:
                if not state.index:
                    raise
                errors.append(error)  # one dex's failure must not keep the rest unread
        if errors:
            raise errors[0]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.stream.run())
            if self._dex_list_due_ms:  # `refresh` was called, and may have failed
                tasks.create_task(self._retry_needed_listings())
            failing = False
            while True:
                await asyncio.sleep(TICK_SECONDS)
                try:
                    self._maintain_subscriptions()
                    await self._read_next_due()
                    failing = False
                except ExchangeError as error:
                    if not failing:
                        _log.warning("market data cannot be read", reason=str(error))
                    failing = True

    async def _retry_needed_listings(self) -> None:
        """Read the unread listings of the main dex and of `priority_dexes`, with backoff."""
        for delay_seconds in LISTING_RETRY_SECONDS:
            await asyncio.sleep(delay_seconds)
            with suppress(ExchangeError):
                if not self._dexes[""].meta:  # it does not depend on the list of dexes
                    await self._read_listing(self._dexes[""])
                if self._dex_list is None:
                    await self._read_dex_list()
                for state in filter(self._lacks_needed_listing, list(self._dexes.values())):
                    await self._read_listing(state)

    def _lacks_needed_listing(self, state: _DexState) -> bool:
        return not state.meta and (not state.index or state.dex.name in self.markets.priority_dexes)

    async def _read_listing(self, state: _DexState) -> None:
        """Read `state`'s listing and prices or, if that fails, only the listing."""
        try:
            await self._read_dex(state, overrides_stream=True)
        except ExchangeError:
            with is_reading_for_exit.set(state.dex.name in self.markets.exit_dexes):
                response = await self._client.info(_build_query("meta", state), urgent=True)
            self._store_listing(state, Raw(response))

    def get_cached_response(self, query_type: str, dex: str) -> bytes | None:
        """Return the response to a metadata query, or None if the stream shows no fresh copy."""
        state = self._dexes.get(dex)
        if state is None or state.outdated or not self._is_live(state):
            return None
        if query_type == "metaAndAssetCtxs":
            is_fresh = get_abs_elapsed_ms(state.contexts_ms, self._clock()) <= CONTEXTS_MAX_AGE_MS
            return b"[%b,%b]" % (state.meta, state.contexts) if is_fresh else None
        return {"meta": state.meta, "perpDexs": self._dex_list}.get(query_type)

    def _is_live(self, state: _DexState) -> bool:
        return (
            self.stream.up
            and state.streamed_ms is not None
            and get_abs_elapsed_ms(state.streamed_ms, self._clock()) <= PRICES_MAX_AGE_MS
        )

    def _maintain_subscriptions(self) -> None:
        self._active.remove_unused()
        if self._needs_fast_snapshot:
            self._needs_fast_snapshot = False
            self.stream.unsubscribe(_FAST_PRICES, required=False)
            self.stream.subscribe(_FAST_PRICES, required=False)

    def _get_dexes_in_use(self) -> set[str]:
        by_name = self.markets.by_name
        return {"", *(by_name[name].dex for name in self._active.used_ms if name in by_name)}

    async def _read_next_due(self) -> None:
        if not 0 < self._dex_list_due_ms - self._clock() <= OTHER_LISTING_MS:
            await self._read_dex_list()
            return
        has_many_dexes = len(self._dexes) > MAX_DEXES_AT_ONCE
        if has_many_dexes and not 0 < self._all_listings_due_ms - self._clock() <= OTHER_LISTING_MS:
            await self._read_all_listings()
            return
        polled = self._get_dexes_in_use() if has_many_dexes else self._dexes.keys()
        due = [
            state for state in self._dexes.values() if self._is_due(state, state.dex.name in polled)
        ]
        requested = self.markets.priority_dexes & self.markets.unread_dexes
        due = [
            state
            for state in due
            if not requested or state.dex.name in requested or not state.index
        ]
        if not due:
            return
        # The main dex gets every other read; the rest are read round-robin.
        main_first = due[0].index == 0 and due[0] is not self._last_read
        state = due[0] if main_first else min(due, key=lambda state: state.tried_ms or 0)
        self._last_read = state
        if self._lacks_needed_listing(state):
            await self._read_listing(state)
        else:
            await self._read_dex(state, overrides_stream=False)

    def _is_due(self, state: _DexState, is_polled: bool) -> bool:
        if state.outdated or state.tried_ms is None:
            return True
        if not is_polled:
            return get_abs_elapsed_ms(state.tried_ms, self._clock()) >= 2 * OTHER_LISTING_MS
        if state.coins and not self._is_live(state):
            return True
        age_ms = get_abs_elapsed_ms(state.tried_ms, self._clock())
        return age_ms >= (OTHER_LISTING_MS if state.index else MAIN_LISTING_MS)

    async def _read_dex_list(self) -> None:
        # Even if this read fails, the next ticks read prices.
        self._dex_list_due_ms = self._clock() + 3_000 * TICK_SECONDS
        response = await self._client.info({"type": "perpDexs"}, urgent=True)
        rows = decode_market_data(response, list[Raw])
        # A dex that is missing keeps its markets, since accounts may hold positions there.
        dexes = {
            name: known for name, known in self._dexes.items() if known.meta or not known.index
        }
        for index, row in enumerate(rows):
            if index and (dex := decode_or_none(row, Dex)) and dex.name:
                state = self._dexes.get(dex.name)
                if state is None or state.index != index:  # asset ids follow from the index
                    state = _DexState(dex, index)
                state.dex, dexes[dex.name] = dex, state
        self._dexes = dict(sorted(dexes.items(), key=lambda item: item[1].index))
        self.markets.dexes = list(self._dexes)
        self.markets.unread_dexes = {name for name, known in self._dexes.items() if not known.meta}
        self._dex_list = response
        self._dex_list_due_ms = self._clock() + OTHER_LISTING_MS

    async def _read_all_listings(self) -> None:
        self._all_listings_due_ms = self._clock() + MINUTE_MS  # applies if this read fails
        response = await self._client.info({"type": "allPerpMetas"}, urgent=True)
        rows = decode_market_data(response, list[Raw])
        for state in self._dexes.values():
            if state.index < len(rows):
                # The exchange's docs show pairs of listing and contexts; its SDKs expect listings.
                pair = decode_or_none(rows[state.index], tuple[Raw, Raw])
                meta = pair[0] if pair else rows[state.index]
                with suppress(ExchangeError):  # that dex is then read by itself
                    self._store_listing(state, meta)
                    state.tried_ms = self._clock()
        self._all_listings_due_ms = self._clock() + OTHER_LISTING_MS

    async def _read_dex(self, state: _DexState, *, overrides_stream: bool) -> None:
        state.tried_ms = requested_ms = self._clock()
        response = await self._client.info(_build_query("metaAndAssetCtxs", state), urgent=True)
        meta, contexts = decode_market_data(response, tuple[Raw, Raw])
        # A read may be older than the last frame, and a price that went back could fire an exit.
        streamed = len(state.coins) if self._is_live(state) and not overrides_stream else 0
        self._store_listing(state, meta)
        if streamed != len(state.coins) or not streamed:
            self._store_prices(
                state, contexts, streamed, requested_ms if overrides_stream else None
            )
            self._notify_listeners()

    def _store_listing(self, state: _DexState, meta: Raw) -> None:
        markets = parse_markets(decode_market_data(meta, Listing), state.dex, state.index)
        if markets and not any(markets):
            raise ExchangeError(
                f"the exchange's listing of the dex {state.dex.name!r} cannot be read"
            )
        self.markets.update(filter(None, markets))
        self.markets.unread_dexes.discard(state.dex.name)
        state.coins = [market.name if market else None for market in markets]
        state.meta, state.outdated = bytes(meta), False

    def _on_stream_state(self, up: bool) -> None:
        if not up:
            self._fast_prices.clear()

    def _on_frame(self, frame: Frame) -> None:
        if frame.channel == "allDexsAssetCtxs":
            self._on_contexts(frame.data)
        elif frame.channel == "fastAssetCtxs" and not self._needs_fast_snapshot:
            self._on_changes(frame.data)

    def _on_changes(self, data: Raw) -> None:
        """A coin that the frame leaves out is unchanged, so its timestamp is refreshed too."""
        try:
            merge_fast_prices(self._fast_prices, data)
        except ExchangeError:  # its changes are lost, so the merged prices may be outdated
            self._fast_prices.clear()
            self._needs_fast_snapshot = True
            return
        now_ms = self._clock()
        for coin, fields in self._fast_prices.items():
            if market := self.markets.by_name.get(coin):
                if state := self._dexes.get(market.dex):
                    state.streamed_ms = now_ms
                if not self._active.has_newer_quote(coin):
                    with suppress(msgspec.ValidationError):
                        store_quote(
                            self.markets, coin, msgspec.convert(fields, PriceContext), now_ms
                        )
        self._notify_listeners()

    def _on_contexts(self, data: Raw) -> None:
        frame = decode_or_none(data, _AllContexts)
        for row in frame.ctxs if frame else ():
            with suppress(ExchangeError):  # a dex that stays unreadable is polled
                name, contexts = decode_market_data(row, tuple[str, Raw])
                if state := self._dexes.get(name):
                    self._store_prices(state, contexts)
                    state.streamed_ms = self._clock()
                elif name not in self._unlisted_dexes:
                    self._unlisted_dexes.add(name)
                    self._dex_list_due_ms = 0
        self._notify_listeners()

    def _store_prices(
        self, state: _DexState, contexts: Raw, first: int = 0, requested_ms: int | None = None
    ) -> None:
        """Store prices from slot `first` on, replacing any pushed before `requested_ms`."""
        rows = decode_contexts(contexts)
        now_ms, active = self._clock(), self._active
        state.contexts, state.contexts_ms = bytes(contexts), now_ms
        # A new market takes the next slot, so the known ones keep their indexes.
        state.outdated = not state.meta or len(rows) != len(state.coins)
        for coin, row in zip(state.coins[first:], rows[first:], strict=False):
            if coin is None:
                continue
            if active.has_newer_quote(coin) and (
                requested_ms is None or active.pushed_ms[coin] > requested_ms
            ):
                continue
            store_quote(self.markets, coin, row, now_ms)
            store_impact_prices(self.markets, coin, row, now_ms)

    def _notify_listeners(self) -> None:
        notify_listeners(self.listeners)


def merge_fast_prices(prices: dict[str, dict[str, Any]], data: Raw) -> None:
    """Apply a `fastAssetCtxs` frame: changed fields by coin, deflated, in base64.

    Raises `ExchangeError` if `data` is not such a frame.
    """
    try:
        packed = base64.b64decode(decode_market_data(data, str))
        text = zlib.decompress(packed, wbits=-zlib.MAX_WBITS)
    except (ValueError, zlib.error) as error:
        raise ExchangeError(f"a fastAssetCtxs frame cannot be decompressed: {error}") from None
    for coin, fields in decode_market_data(text, dict[str, dict[str, Any]]).items():
        prices.setdefault(coin, {}).update(fields)
