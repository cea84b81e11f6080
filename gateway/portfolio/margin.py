"""Liquidation prices, and whether a stop triggers before liquidation."""

from decimal import ROUND_CEILING, Decimal

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.account import Leverage, State
from gateway.model.instrument import Market, get_dex_name
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal
from gateway.protocol.actions import format_number

TOP_UP_BUFFER = Decimal("0.005")  # of the notional, for a price move before the action arrives


class MarginState(Struct, frozen=True, gc=False):
    """A margined position. At price P its equity is `raw_usd` + side x `size` x P."""

    size: Decimal = ZERO
    raw_usd: Decimal = ZERO

    def __add__(self, other_position: MarginState) -> MarginState:
        return MarginState(self.size + other_position.size, self.raw_usd + other_position.raw_usd)


NO_MARGIN = MarginState()


def get_opening_margin(
    side: int, size: Decimal, cost_usd: Decimal, leverage: Leverage, fee_rate: Decimal
) -> MarginState:
    margin_usd = ZERO if leverage.is_cross else cost_usd / leverage.value
    return MarginState(size, margin_usd - cost_usd * (side + fee_rate))


def get_held_margin(state: State, market: Market, side: int, leverage: Leverage) -> MarginState:
    """Return what is held on `side`. Cross margin includes all collateral of `market`'s dex."""
    position = state.account.get_position(market.name, side)
    if not leverage.is_cross:
        return MarginState(position.held, position.raw_usd) if position else NO_MARGIN
    other_dexes = {
        dex: usd for dex, usd in state.runtime.dex_equity_usd.items() if dex != market.dex
    }
    raw_usd = state.get_collateral_usd() - sum(other_dexes.values())
    for other_position in state.account.own_positions.values():
        if (
            other_position is not position
            and get_dex_name(other_position.market) not in other_dexes
        ):
            raw_usd -= _get_margin_claim_usd(state, other_position)
    for name, external_position in state.account.external_positions.items():
        if get_dex_name(name) not in other_dexes:
            raw_usd -= external_position.risk_usd or ZERO
    if position is None:
        return MarginState(ZERO, raw_usd)
    value_usd = position.side * position.held * state.get_position_mark(market.name)
    return MarginState(position.held, raw_usd - value_usd)


def get_margin_top_up_usd(state: State, market: str, leverage: Leverage) -> Decimal:
    """Return the margin that an isolated position needs before it can change to `leverage`."""
    position, current = state.account.own_positions.get(market), state.account.leverage.get(market)
    if current is None or current.is_cross or leverage.value >= current.value:
        return ZERO
    quote = state.markets.quotes.get(market)
    if not (position and position.held and quote):
        return ZERO
    value_usd = position.held * quote.mark
    shortfall_usd = value_usd / leverage.value - position.raw_usd - position.side * value_usd
    top_up_usd = max(ZERO, shortfall_usd + value_usd * TOP_UP_BUFFER)
    return top_up_usd.quantize(Decimal("0.01"), ROUND_CEILING)


def _get_margin_claim_usd(state: State, position: Position) -> Decimal:
    """Return the maximum cross margin that `position` can consume before its stops trigger."""
    quote = state.markets.quotes.get(position.market)
    if quote is None or position.loosest_px is None:
        return position.risk_usd
    notional_usd = position.held * quote.mark + position.pending_cost_usd
    leverage = state.account.leverage.get(position.market)
    if leverage and not leverage.is_cross:
        held_margin_usd = position.raw_usd + position.side * position.held * quote.mark
        return held_margin_usd + position.pending_cost_usd / leverage.value
    rate, _ = state.markets.by_name[position.market].get_maintenance_terms(notional_usd)
    to_stops_usd = position.side * (notional_usd - position.exposure * position.loosest_px)
    return max(ZERO, to_stops_usd) + notional_usd * rate


def get_liquidation_px(
    market: Market, side: int, margin_state: MarginState, reference_px: Decimal
) -> Decimal:
    rate, deduction_usd = market.get_maintenance_terms(margin_state.size * reference_px)
    return max(ZERO, (margin_state.raw_usd + deduction_usd) / (margin_state.size * (rate - side)))


def check_liquidation(
    market: Market, side: int, margin_state: MarginState, stop_px: Decimal
) -> Refusal | None:
    if not margin_state.size:
        return None
    price = get_liquidation_px(market, side, margin_state, stop_px)
    if stop_px > price if side > 0 else stop_px < price:
        return None
    price = market.round_price(price, up=side > 0)
    return Refusal(
        Code.STOP_PAST_LIQUIDATION,
        f"{market.name} would be liquidated at {format_number(price)}, before the stop at "
        f"{format_number(stop_px)}; use a nearer stop or less leverage",
        seen=stop_px,
        limit=price,
    )
