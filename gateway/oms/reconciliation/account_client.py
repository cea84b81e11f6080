"""The order engine's REST reads of its account."""

import asyncio
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.common.clock import DAY_MS
from gateway.common.decimals import ZERO
from gateway.exchange.errors import ExchangeError
from gateway.exchange.interface import ExchangeClient
from gateway.exchange.rate_limiter import get_read_weight
from gateway.model.candle import INTERVALS_MS, Candle, build_candle_query
from gateway.protocol import responses

STANDARD, UNIFIED = "standard", "unified"
_MODES = {"disabled": STANDARD, "unifiedAccount": UNIFIED}
_MIN_FULL_PAGE_ROWS = 500
MARK_DECIMALS = 10
SHARED_READ_TIMEOUT_SECONDS = 3  # such a read queues behind callers' reads
_EMPTY_SPOT_READS = 3  # attempts, because an empty reply is the common bad read


class AccountReading(Struct):
    """The account as the exchange reported it."""

    mode: str
    time_ms: int
    equity_usd: Decimal
    cash_usd: Decimal
    positions: dict[str, responses.WirePosition]
    used_dexes: list[str]
    dex_equity_usd: dict[str, Decimal] = {}
    requested_ms: int = 0  # by the gateway's clock; for a push, when it was received
    is_pushed: bool = False

    @property
    def sizes(self) -> dict[str, Decimal]:
        return {name: position.szi for name, position in self.positions.items()}

    @property
    def marks(self) -> dict[str, Decimal]:
        return {
            name: round(position.position_value / abs(position.szi), MARK_DECIMALS)
            for name, position in self.positions.items()
        }


class AccountClient:
    def __init__(self, client: ExchangeClient, address: str) -> None:
        self._client, self.address = client, address
        self._default_looks_unified = False
        self.has_spare_weight = client.has_spare_weight
        self.spent_weight = 0  # by the reads that succeeded
        self.last_requested_kind = ""
        self._is_usdc_pair: dict[str, bool] = {}

    async def read_user_info[T](self, kind: str, response_type: type[T], **query: Any) -> T:
        return await self._read_info(kind, response_type, user=self.address, **query)

    async def read_price_at(self, market: str, time_ms: int, age_ms: int) -> Decimal | None:
        """Return the price at `time_ms`, from the finest candles that the exchange retains."""
        interval = "1m" if age_ms < 3 * DAY_MS else "1h"
        start_ms = time_ms - time_ms % INTERVALS_MS[interval]
        query = build_candle_query(market, interval, start_ms, time_ms)
        candles = await self._read_info(query["type"], list[Candle], req=query["req"])
        return candles[-1].open if candles else None

    async def is_quoted_in_usdc(self, coin: str) -> bool:
        """Check a spot pair or outcome `coin`. The listing is read once for each new pair."""
        if not coin.startswith("@"):
            return coin.startswith("#") or coin.endswith("/USDC")
        if coin not in self._is_usdc_pair:
            meta = await self._read_info("spotMeta", responses.SpotMeta)
            self._is_usdc_pair |= {coin: False} | meta.get_usdc_flags()
        return self._is_usdc_pair[coin]

    async def _read_info[T](
        self, kind: str, response_type: type[T], *, urgent: bool = True, **query: Any
    ) -> T:
        try:
            self.last_requested_kind = kind
            async with asyncio.timeout(None if urgent else SHARED_READ_TIMEOUT_SECONDS):
                body = await self._client.info({"type": kind, **query}, urgent=urgent)
            self.spent_weight += get_read_weight({"type": kind}, 0)
            return msgspec.json.decode(body, type=response_type)
        except TimeoutError:
            raise ExchangeError(f"the {kind} read timed out") from None
        except msgspec.DecodeError as error:
            raise ExchangeError(f"the {kind} reply cannot be read: {error}") from None

    async def read_rows_since[
        Timed: (responses.WireFill, responses.SliceFill, responses.Funding, responses.Transfer)
    ](
        self, kind: str, response_type: type[Timed], from_ms: int, *, urgent: bool = True
    ) -> list[Timed]:
        """Return all rows since `from_ms`, oldest first. Pages overlap: rows can share a time."""
        rows: dict[str, Timed] = {}
        while True:
            raw_rows = await self.read_user_info(kind, list[Raw], urgent=urgent, startTime=from_ms)
            page, known_count = responses.decode_rows(raw_rows, response_type), len(rows)
            rows.update((row.id, row) for row in page)
            if len(raw_rows) < _MIN_FULL_PAGE_ROWS or len(rows) == known_count:
                return sorted(rows.values(), key=lambda row: row.time)
            from_ms = max(row.time for row in page)

    async def read_mode(self) -> str:
        name = await self.read_user_info("userAbstraction", str)
        if name != "default":
            return _MODES.get(name, name)
        # What `default` stands for is not documented, so it is taken for standard only while
        # the spot balance shows no sign of backing the perpetuals.
        for _ in range(_EMPTY_SPOT_READS):
            spot = await self.read_user_info("spotClearinghouseState", responses.SpotState)
            if spot.balances:
                break
        self._default_looks_unified |= any(
            usd for _, usd in spot.token_to_available_after_maintenance
        )
        return name if self._default_looks_unified else STANDARD

    async def read_open_orders(
        self, dexes: Iterable[str], *, urgent: bool
    ) -> list[responses.OpenOrder]:
        response_type = list[responses.OpenOrder]
        pages = [
            await self.read_user_info("frontendOpenOrders", response_type, urgent=urgent, dex=dex)
            for dex in dexes
        ]
        return [order for page in pages for order in page]

    async def read_account(
        self, mode: str, dexes: list[str], unvalued: set[str], *, urgent: bool = True
    ) -> AccountReading:
        response_type = responses.Clearinghouse
        reads = [
            self.read_user_info("clearinghouseState", response_type, urgent=urgent, dex=dex)
            for dex in dexes
        ]
        states = dict(zip(dexes, await asyncio.gather(*reads), strict=True))
        spot = None
        if mode == UNIFIED:
            spot = await self.read_user_info(
                "spotClearinghouseState", responses.SpotState, urgent=urgent
            )
        return build_reading(mode, states, spot, unvalued)


def build_reading(
    mode: str,
    states: Mapping[str, responses.Clearinghouse],
    spot: responses.SpotState | None,
    unvalued: set[str],
) -> AccountReading:
    """Combine `states`. `unvalued` dexes settle in another token: only their positions count."""
    reading = AccountReading(mode, min(state.time for state in states.values()), ZERO, ZERO, {}, [])
    for dex, state in states.items():
        positions = state.positions
        reading.positions.update((position.coin, position) for position in positions)
        if state.is_used:
            reading.used_dexes.append(dex)
        if dex not in unvalued:
            reading.equity_usd += state.margin_summary.account_value
            reading.dex_equity_usd[dex] = state.margin_summary.account_value
            reading.cash_usd -= sum(
                position.position_value.copy_sign(position.szi) for position in positions
            )
    if mode == UNIFIED and spot:  # the spot balance already holds the perpetuals' equity
        reading.dex_equity_usd.clear()
        reading.equity_usd = sum(
            (balance.total for balance in spot.balances if balance.coin == "USDC"), ZERO
        )
    reading.cash_usd += reading.equity_usd
    return reading
