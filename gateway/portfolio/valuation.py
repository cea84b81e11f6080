"""Risk at the current mark: a stop that the mark has crossed is valued at the mark.

The `risk_usd` fields of `Trade`, `Position` and `LimitUsage` are folds of the ledger and do not
depend on prices, so they are lower bounds. Caps and displays use the functions here.
"""

from collections.abc import Iterable
from decimal import Decimal
from functools import partial

from gateway.common.decimals import ZERO
from gateway.model.account import State
from gateway.model.position import Position
from gateway.model.trade import Trade
from gateway.portfolio.sides import sum_worse_sides


def get_trade_risk_usd(state: State, trade: Trade) -> Decimal:
    """Uses the last mark whatever its age. Without one, no tightening of the stop is credited."""
    quote = state.markets.quotes.get(trade.market)
    return trade.compute_risk_usd(quote.mark if quote else trade.first_stop_px)


def is_recorded_risk_exact(state: State, position: Position) -> bool:
    """Return True if the mark has crossed no stop of `position`, so each `risk_usd` is exact."""
    quote, tightest_px = state.markets.quotes.get(position.market), position.tightest
    return bool(quote and tightest_px and position.side * (quote.mark - tightest_px) >= 0)


def get_position_risk_usd(state: State, position: Position) -> Decimal:
    if is_recorded_risk_exact(state, position):
        return position.risk_usd
    return sum([get_trade_risk_usd(state, trade) for trade in position.trades.values()], ZERO)


def get_open_risk_usd(state: State, agent: str | None = None) -> Decimal:
    """The risk of one agent's trades, or of all trades and external positions if it is None."""
    positions: Iterable[Position] = state.account.own_positions.values()
    if agent is not None:
        positions = [position for position in positions if position.agent == agent]
    risk_usd = sum_worse_sides(positions, partial(get_position_risk_usd, state))
    if agent is None:
        for external_position in state.account.external_positions.values():
            risk_usd += external_position.risk_usd or ZERO
    return risk_usd
