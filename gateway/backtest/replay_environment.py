"""What a replay trades against: prices, funding, and the price's path through a bar."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from decimal import Decimal

from gateway.common.clock import DAY_MS, HOUR_MS
from gateway.common.decimals import ZERO
from gateway.common.errors import UserError
from gateway.marketdata.history import ReplaySeries
from gateway.model.candle import Candle
from gateway.model.depth import ImpactPrices
from gateway.model.instrument import Markets, Quote
from gateway.model.position import Position
from gateway.model.request import Request
from gateway.oms.results import OrderResult
from gateway.paper.market_controls import MarketControls, check_move
from gateway.paper.order_book import BASE_FUNDING_RATE
from gateway.portfolio.limits import get_drawdown_pct
from gateway.reports.trades import ClosedTrade
from gateway.risk.decision import Decision
lazy from gateway.oms.engine import OrderEngine


def _list_market(exchange: MarketControls, bars: ReplaySeries) -> None:
    """A market that is not listed yet gets a lot worth $1 to $10."""
    name, first_price = bars.market, bars.get_candle(0).open
    try:
        if name not in exchange.state.books:
            exchange.list_market(
                name, first_price, size_decimals=min(5, max(0, first_price.adjusted()))
            )
        for price in bars.extremes:
            check_move(exchange.state.books[name], price)
        exchange.set_price(name, first_price)
    except ValueError as error:
        raise UserError(f"the candles of {name} cannot be traded: {error}") from None


class ReplayEnvironment(ABC):
    engine: OrderEngine

    def __init__(
        self, exchange: MarketControls, series: Sequence[ReplaySeries], start_ms: int
    ) -> None:
        for bars in series:
            _list_market(exchange, bars)
        self.markets = Markets(exchange.get_markets())
        self.prices = {bars.market: bars.get_candle(0).open for bars in series}
        self.trades: list[ClosedTrade] = []
        self.locked_ms: int | None = None
        self._series = {bars.market: bars for bars in series}
        self._accrued_until_ms = start_ms
        self._accrued_funding_usd: dict[str, Decimal] = {}  # per unit held long, by market

    @abstractmethod
    def clock(self) -> int: ...

    @abstractmethod
    def get_equity_usd(self) -> Decimal: ...

    @abstractmethod
    def get_inert_range(self, market: str) -> tuple[Decimal, Decimal]:
        """Return the open interval of marks that cause no fill, trigger or liquidation."""

    @abstractmethod
    async def submit_entry(self, request: Request, decision: Decision | None) -> OrderResult:
        """Execute `request` as approved. `decision` is its preview on the current state."""

    @abstractmethod
    async def advance_to(self, at_ms: int, *more_markets: str) -> None:
        """Pay the accrued funding, quote the open markets, and refresh the account at `at_ms`."""

    @abstractmethod
    async def move_price(self, market: str, price: Decimal, *, gaps: bool) -> None:
        """A trigger order fills at `price` if the price `gaps`, or else at its level."""

    @abstractmethod
    async def refresh_account(self) -> None:
        """Book funding, update the equity peak and check the lockout."""

    @abstractmethod
    async def wait_until_idle(self) -> None:
        """Wait until every fill and its consequences have been processed."""

    @property
    def positions(self) -> dict[str, Position]:
        return self.engine.state.account.own_positions

    def _list_open_markets(self) -> list[str]:
        return [market for market in self.prices if market in self.positions]

    def _accrue_funding(self, at_ms: int) -> None:
        """Accrue the hourly payments up to `at_ms`, at `prices`."""
        after_ms = max(self._accrued_until_ms, self.clock())
        self._accrued_until_ms, accrued_usd = max(after_ms, at_ms), self._accrued_funding_usd
        if (hour_count := at_ms // HOUR_MS - after_ms // HOUR_MS) > 0:
            for market in self._list_open_markets():
                rate = self._series[market].get_mean_funding_rate(
                    after_ms, at_ms, BASE_FUNDING_RATE
                )
                payment_usd = hour_count * rate * self.prices[market]
                accrued_usd[market] = accrued_usd.get(market, ZERO) + payment_usd

    def _publish_quotes(self, markets: Iterable[str]) -> None:
        now_ms = self.clock()
        for market in markets:
            price = self.prices[market]
            self.markets.quotes[market] = Quote(price, price, now_ms)
            # Candles have no order book, so depth does not limit the size of an entry.
            self.markets.impact_prices[market] = ImpactPrices(price, price, price, now_ms)

    async def advance_hour(self, at_ms: int) -> None:
        """Accrue funding. Pay it only if the day ends, or a limit is affected."""
        self._accrue_funding(at_ms)
        state, accrued_usd = self.engine.state, self._accrued_funding_usd
        account, equity_usd = state.account, state.get_equity_usd(self.prices)
        for market, size in account.positions.items():
            equity_usd -= size * accrued_usd.get(market, ZERO)
        is_past_drawdown = (
            get_drawdown_pct(account.peak_usd, equity_usd) >= self.engine.policy.max_drawdown_pct
        )
        # The daily loss limit counts a payment in the day on which it is made.
        is_day_ending = (at_ms + HOUR_MS) // DAY_MS > (self.clock() + HOUR_MS) // DAY_MS
        if (
            is_day_ending
            or equity_usd > account.peak_usd
            or (is_past_drawdown and not account.locked)
        ):
            await self.advance_to(at_ms)

    async def simulate_bar(self, market: str, bar: Candle) -> None:
        """Move the price through `bar` along the path that is worst for the open position."""
        position = self.positions[market]
        side, trades = position.side, position.trades.values()
        adverse, favourable = (bar.low, bar.high) if side > 0 else (bar.high, bar.low)
        fills_entry = any(
            trade.pending and side * (trade.limit_px - adverse) > 0 for trade in trades
        )
        hits_stop = any(
            side * (lot.stop_px - adverse) >= 0 for trade in trades for lot in trade.lots
        )
        # The best price may have come before an entry filled, so it cannot be that trade's exit.
        price_path = (
            [adverse, favourable]
            if not fills_entry
            else [adverse]
            if hits_stop
            else [favourable, adverse]
        )
        for price in (*price_path, bar.close):
            await self.move_price(market, price, gaps=False)
