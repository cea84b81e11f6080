"""Running totals of a request's unfilled trades, so that each entry's checks are O(markets)."""

from decimal import Decimal

from msgspec import Struct

from gateway.model.account import State
from gateway.model.risk_math import select_better_price
from gateway.model.trade import Trade
from gateway.portfolio.exposure import get_opening_loss_usd


class SideTotals(Struct, gc=False):
    """What trades add to one side of a market. A negative size removes an entry."""

    market: str
    side: int
    size: Decimal
    risk_usd: Decimal
    cost_usd: Decimal  # at the limit prices
    exposure_usd: Decimal
    opening_loss_usd: Decimal
    loosest_px: Decimal


def measure_trade(state: State, trade: Trade, size: Decimal, risk_usd: Decimal) -> SideTotals:
    """Return the totals of `size` of the entry of `trade`, whose market must have a quote."""
    mark, price = state.markets.quotes[trade.market].mark, trade.limit_px
    unit_loss_usd = get_opening_loss_usd(
        trade.side, Decimal(1), price, mark, trade.costs.entry_rate
    )
    return SideTotals(
        trade.market,
        trade.side,
        size,
        risk_usd,
        size * price,
        size * max(price, mark),
        size * unit_loss_usd,
        trade.stop_px,
    )


class TradeTotals(Struct):
    trades: list[Trade] = []
    by_side: dict[tuple[str, int], SideTotals] = {}  # by market and side

    def add_trade(self, state: State, trade: Trade) -> None:
        self.trades.append(trade)
        added = measure_trade(state, trade, trade.pending, trade.risk_usd)
        totals = self.by_side.setdefault((trade.market, trade.side), added)
        if totals is not added:
            totals.size += added.size
            totals.risk_usd += added.risk_usd
            totals.cost_usd += added.cost_usd
            totals.exposure_usd += added.exposure_usd
            totals.opening_loss_usd += added.opening_loss_usd
            totals.loosest_px = select_better_price(trade.side, totals.loosest_px, trade.stop_px)
