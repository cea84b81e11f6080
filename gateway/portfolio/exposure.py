"""Gross notional exposure, and the loss in a price gap that no stop can limit."""

from decimal import Decimal
from functools import partial

from gateway.common.decimals import ZERO
from gateway.model.account import State
from gateway.model.policy import Policy
from gateway.model.position import Position
from gateway.portfolio.sides import sum_worse_sides


def get_position_exposure_usd(state: State, position: Position) -> Decimal:
    """Held size at the mark, plus unfilled entries at the higher of their limits and the mark."""
    quote = state.markets.quotes.get(position.market)
    if quote is None:
        held_usd = sum([trade.held * trade.entry_px for trade in position.trades.values()], ZERO)
        return held_usd + position.pending_cost_usd
    return position.held * quote.mark + max(
        position.pending_cost_usd, position.pending * quote.mark
    )


def get_gross_exposure_usd(state: State) -> Decimal:
    """The notional that is held, resting or in flight, with external positions.

    Each market counts its larger side. Nothing nets.
    """
    exposure_usd = sum_worse_sides(
        state.account.own_positions.values(), partial(get_position_exposure_usd, state)
    )
    if state.account.spot_positions and state.account.is_unified:  # paid from the same balance
        exposure_usd += state.get_equity_usd() - state.get_collateral_usd()
    for market, external_position in state.account.external_positions.items():
        exposure_usd += abs(external_position.size) * state.get_position_mark(market)
    return exposure_usd


def get_opening_loss_usd(
    side: int, size: Decimal, cost_usd: Decimal, mark: Decimal, fee_rate: Decimal
) -> Decimal:
    """The fall in equity if an entry of `size` fills for `cost_usd`: fees and adverse price."""
    return cost_usd * fee_rate + max(ZERO, side * (cost_usd - size * mark))


def get_exposure_headroom_usd(policy: Policy, state: State) -> Decimal:
    """The notional that `max_account_leverage` still allows. Negative if it is exceeded."""
    equity_usd = state.get_equity_usd() if state.account.is_unified else state.get_collateral_usd()
    for position in state.account.own_positions.values():
        name = position.market
        if position.pending and (quote := state.markets.quotes.get(name)):
            fee_rate = state.get_taker_fee(state.markets.by_name.get(name))
            equity_usd -= get_opening_loss_usd(
                position.side, position.pending, position.pending_cost_usd, quote.mark, fee_rate
            )
    return policy.max_account_leverage * equity_usd - get_gross_exposure_usd(state)


def estimate_gap_loss_usd(state: State, gap_pct: Decimal) -> Decimal:
    """The fall in equity if all entries fill and every market gaps `gap_pct` against them.

    Excludes fees and slippage, and takes no credit for stops or isolated margin.
    """
    return get_gross_exposure_usd(state) * gap_pct / 100
