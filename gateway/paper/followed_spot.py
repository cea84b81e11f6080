"""Follows another exchange's spot pairs and outcomes: their listings, mids and settlements."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import get_args

import structlog
from msgspec import Raw, Struct

from gateway.common.clock import MINUTE_MS, get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.exchange.connection import Frame
from gateway.exchange.decoding import decode_market_data, decode_or_none
from gateway.exchange.errors import ExchangeError
from gateway.exchange.interface import ExchangeClient
from gateway.marketdata.price_feed import PriceFeed
from gateway.model.instrument import OutcomeMarket, Quote, SpotKind, SpotMarket
from gateway.paper.exchange import PaperExchange
from gateway.paper.market_controls import check_market_price

POLL_SECONDS = 5
MAX_MIDS_AGE_MS = 10_000  # then the stream is silent, and they are read

_log = structlog.get_logger()


class _MidsFrame(Struct):
    mids: dict[str, Raw]


class _Settlement(Struct, rename="camel"):
    settle_fraction: Decimal  # the payout of side 0


class FollowedSpot:
    """It stores quotes in the `feed`'s markets. Only markets quoted in USDC are followed."""

    def __init__(self, exchange: PaperExchange, client: ExchangeClient, feed: PriceFeed) -> None:
        self._exchange, self._client, self._followed = exchange, client, feed.markets
        self._mids_ms = 0
        self._settlement_read_ms: dict[int, int] = {}  # by outcome
        feed.stream.subscribe({"type": "allMids"}, required=False)
        feed.stream.listeners.append(self._on_frame)

    def iterate_markets(self) -> Iterator[SpotMarket]:
        """Yield the listed markets that have had a price."""
        for name, market in self._followed.spot_by_name.items():
            if market.settles_in_usdc and not market.delisted and name in self._followed.quotes:
                yield market

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self.refresh()

    async def refresh(self) -> None:
        """Read what is due. A failure leaves these markets frozen, and perpetuals unaffected."""
        catalog = self._followed.spot_catalog
        listed_kinds = [kind for kind in get_args(SpotKind) if await catalog.load_listing(kind)]
        try:
            if get_abs_elapsed_ms(self._mids_ms, self._exchange.clock()) >= MAX_MIDS_AGE_MS:
                reply = await self._client.info({"type": "allMids"})
                self._store_mids(decode_market_data(reply, dict[str, Raw]))
            if "outcomes" in listed_kinds:
                await self._settle_unlisted_outcomes()
        except ExchangeError as error:
            _log.warning("followed spot markets cannot be read", reason=str(error))

    def _on_frame(self, frame: Frame) -> None:
        if frame.channel == "allMids" and (data := decode_or_none(frame.data, _MidsFrame)):
            self._store_mids(data.mids)

    def _store_mids(self, mids: dict[str, Raw]) -> None:
        """The price of an outcome's side 1 mirrors side 0's, as the two share one order book."""
        self._mids_ms = now_ms = self._exchange.clock()
        for name, market in self._followed.spot_by_name.items():
            is_mirrored = isinstance(market, OutcomeMarket) and market.asset % 2
            source = mids.get(f"{name[:-1]}0" if is_mirrored else name)
            if source and (mid := decode_or_none(source, Decimal)) is not None:
                with suppress(ValueError):  # the paper book cannot quote around this price
                    check_market_price(market, mid)
                    mid = 1 - mid if is_mirrored else mid
                    self._followed.quotes[name] = Quote(mid, mid, now_ms)

    async def _settle_unlisted_outcomes(self) -> None:
        for market in self._exchange.state.list_spot_markets("outcomes"):
            followed = self._followed.spot_by_name.get(market.name)
            is_unlisted = followed is None or followed.delisted
            if is_unlisted and isinstance(market, OutcomeMarket) and market.asset % 2 == 0:
                await self._settle_outcome(market)

    async def _settle_outcome(self, market: OutcomeMarket) -> None:
        """`market` is side 0. A result has a weight of 20, so it is read only if it pays anyone."""
        exchange, tokens = self._exchange, (market.token, f"+{10 * market.outcome + 1}")
        balances = [account.funds.spot_tokens for account in exchange.state.accounts.values()]
        if not any(balance.get(token) for balance in balances for token in tokens):
            exchange.settle_outcome(market.name, ZERO)
            return
        read_ms = self._settlement_read_ms.get(market.outcome, 0)
        if get_abs_elapsed_ms(read_ms, exchange.clock()) < MINUTE_MS:
            return
        self._settlement_read_ms[market.outcome] = exchange.clock()
        reply = await self._client.info({"type": "settledOutcome", "outcome": market.outcome})
        if result := decode_or_none(reply, _Settlement):  # null until it has settled
            with suppress(ValueError):  # a fraction outside 0 to 1 is read again
                exchange.settle_outcome(market.name, result.settle_fraction)
