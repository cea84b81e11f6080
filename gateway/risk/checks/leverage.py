"""Leverage and margin checks: within the policy, and no liquidation before a stop triggers."""

from decimal import Decimal

from msgspec.structs import replace

from gateway.common.decimals import ZERO
from gateway.model.account import Leverage, State
from gateway.model.instrument import Market
from gateway.model.order import Role
from gateway.model.policy import Policy
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal
from gateway.model.risk_math import select_better_price
from gateway.portfolio.headroom import get_free_margin_usd
from gateway.portfolio.margin import (
    NO_MARGIN,
    MarginState,
    check_liquidation,
    get_held_margin,
    get_margin_top_up_usd,
    get_opening_margin,
)
from gateway.protocol.actions import UpdateIsolatedMargin, UpdateLeverage
from gateway.risk import allowance
from gateway.risk.checks.account import build_busy_refusal, check_slots_and_weight
from gateway.risk.checks.order import check_min_order_value, check_stop_distance
from gateway.risk.checks.size_limits import check_market_depth
from gateway.risk.decision import DecisionContext
from gateway.risk.entry_context import EntryContext
from gateway.risk.exit_orders import round_stop_px
from gateway.risk.order_classifier import resolve_market

LIQUIDATION_BUFFER = Decimal("0.2")  # of the distance to the entry, kept between it and the stop
MAX_STOP_MOVES = 3  # one for each liquidation price that is checked


def check_leverage_setting(policy: Policy, market: Market, leverage: Leverage) -> Refusal | None:
    max_leverage = min(policy.get_market_policy(market.name).max_leverage, market.max_leverage)
    if not 1 <= leverage.value <= max_leverage:
        return Refusal(
            Code.LEVERAGE_CAP,
            f"{leverage.value}x is not allowed on {market.name}; use 1x to {max_leverage}x",
            seen=Decimal(leverage.value),
            limit=Decimal(max_leverage),
            would_pass={"leverage": Decimal(max_leverage)},
        )
    mode = "cross" if leverage.is_cross else "isolated"
    allowed = "isolated" if market.only_isolated else policy.margin_mode
    if allowed not in (mode, "either"):
        return Refusal(Code.MARGIN_MODE, f"{market.name} must use {allowed} margin, not {mode}")
    return None


def resolve_leverage(entry: EntryContext) -> Refusal | None:
    """Set `entry.leverage`: the market's setting if allowed, or a new one if nothing is open."""
    context, market, policy = entry.context, entry.market, entry.context.own_policy
    current = context.state.account.leverage.get(market.name)
    if planned := context.decision.leverage_first.get(market.name):
        current = Leverage(planned.leverage, planned.is_cross)
    if current and (entry.has_other_trades or current.by_caller):
        entry.leverage = current
        refusal = check_leverage_setting(policy, market, current)
        if refusal is None or entry.has_other_trades:
            return refusal
    is_cross = policy.margin_mode == "cross" and not market.only_isolated
    entry.leverage = Leverage(min(entry.market_policy.max_leverage, market.max_leverage), is_cross)
    return None


def fit_stop_before_liquidation(entry: EntryContext) -> Refusal | None:
    """Adjust what the gateway chose, first the leverage and then the stop, or else refuse."""
    selected = entry.leverage
    refusal = _check_entry_liquidation(entry, selected)
    if refusal is None:
        return None
    current = entry.context.state.account.leverage.get(entry.market.name)
    is_callers = selected.by_caller or (
        current is not None and current == replace(selected, by_caller=True)
    )
    lower = None if selected.is_cross else _find_lower_leverage(entry)
    can_lower = not is_callers and (entry.context.request.managed or entry.is_stop_attached)
    if lower and can_lower and _has_margin_for(entry, lower):
        if any(map(_has_unbooked_entry, entry.positions)):  # its margin is not known yet
            return build_busy_refusal(entry.market.name)
        entry.leverage = lower
        return None
    if entry.is_stop_attached and _move_stop_before_liquidation(entry):
        return None
    if lower is None or entry.has_other_trades:
        return refusal
    detail = f"{refusal.detail}, such as {lower.value}x"
    return replace(refusal, detail=detail, would_pass={"leverage": Decimal(lower.value)})


def _find_lower_leverage(entry: EntryContext) -> Leverage | None:
    """Return the highest leverage below the entry's at which every stop precedes liquidation."""
    for value in range(entry.leverage.value - 1, 0, -1):
        if _check_entry_liquidation(entry, lower := replace(entry.leverage, value=value)) is None:
            return lower
    return None


def _has_unbooked_entry(position: Position) -> bool:
    return any(order.role is Role.ENTRY for order in position.get_pending_orders())


def _has_margin_for(entry: EntryContext, leverage: Leverage) -> bool:
    """Without the margin for `leverage`, the exchange would cancel the market's resting entries."""
    if not entry.has_other_trades:
        return True
    state, name = entry.context.state, entry.market.name
    resting_usd = sum([position.pending_cost_usd for position in entry.positions], ZERO)
    batch_usd = batch.cost_usd if (batch := entry.get_batch_side_totals()) else ZERO
    needed_usd = (resting_usd + batch_usd + entry.size * entry.price) / leverage.value
    needed_usd -= resting_usd / state.account.leverage.get(name, entry.leverage).value
    return needed_usd + get_margin_top_up_usd(state, name, leverage) <= get_free_margin_usd(state)


def _move_stop_before_liquidation(entry: EntryContext) -> bool:
    """Tighten `entry.stop_px`. Return False, and leave it unchanged, if no level passes."""
    moved = replace(entry)
    for _ in range(MAX_STOP_MOVES):
        refusal = _check_entry_liquidation(moved, entry.leverage)
        if refusal is None or refusal.limit is None:
            break
        level = refusal.limit + (entry.expected_px - refusal.limit) * LIQUIDATION_BUFFER
        moved.stop_px = round_stop_px(entry.market, entry.side, level)
    checks = (check_stop_distance, check_min_order_value, check_market_depth)
    if _check_entry_liquidation(moved, entry.leverage) or any(check(moved) for check in checks):
        return False
    entry.stop_px = moved.stop_px
    return True


def _check_entry_liquidation(entry: EntryContext, leverage: Leverage) -> Refusal | None:
    """Check the position with `entry` filled, both with and without the other entries."""
    market, side, position, state = entry.market, entry.side, entry.position, entry.context.state
    fee_rate = entry.costs.entry_rate
    entry_state = get_opening_margin(side, entry.size, entry.size * entry.price, leverage, fee_rate)
    pending = NO_MARGIN
    if position and position.pending:
        pending = _get_pending_margin_state(position, leverage, fee_rate)
    loosest_px = select_better_price(
        side, entry.stop_px, (position and position.loosest_px) or entry.stop_px
    )
    if batch := entry.get_batch_side_totals():
        pending += get_opening_margin(side, batch.size, batch.cost_usd, leverage, fee_rate)
        loosest_px = select_better_price(side, loosest_px, batch.loosest_px)
    held = get_held_margin(state, market, side, leverage)
    if held.size and (top_up_usd := get_margin_top_up_usd(state, market.name, leverage)):
        held += MarginState(ZERO, top_up_usd)
    filled = held + entry_state
    return (
        check_liquidation(market, side, filled if leverage.is_cross else entry_state, entry.stop_px)
        or check_liquidation(market, side, filled, loosest_px)
        or (check_liquidation(market, side, filled + pending, loosest_px) if pending.size else None)
    )


def _get_pending_margin_state(
    position: Position, leverage: Leverage, fee_rate: Decimal
) -> MarginState:
    return get_opening_margin(
        position.side, position.pending, position.pending_cost_usd, leverage, fee_rate
    )


def _check_position_liquidation(
    state: State, market: Market, position: Position, held: MarginState, leverage: Leverage
) -> Refusal | None:
    if position.loosest_px is None:
        return None
    pending = _get_pending_margin_state(position, leverage, state.get_taker_fee(market))
    refusal = check_liquidation(market, position.side, held, position.loosest_px)
    return refusal or check_liquidation(market, position.side, held + pending, position.loosest_px)


def _check_reserves(context: DecisionContext) -> Refusal | None:
    refusal = check_slots_and_weight(context.state, 0)
    return refusal or allowance.check_spending(context, 1, allowance.Priority.OPTIONAL)


def decide_leverage(context: DecisionContext, action: UpdateLeverage) -> Refusal | None:
    market, state = resolve_market(context, action.asset), context.state
    if isinstance(market, Refusal):
        return market
    requested = Leverage(action.leverage, action.is_cross, by_caller=True)
    current = state.account.leverage.get(market.name)
    position = state.account.own_positions.get(market.name)
    is_changing = market.name in state.runtime.leverage_changing
    if current and replace(current, by_caller=True) == requested and not is_changing:
        return None  # answered locally: bots repeat it before every stop
    if refusal := check_leverage_setting(context.own_policy, market, requested):
        return refusal
    if market.name in state.account.external_positions or (
        position and position.agent != context.agent
    ):
        return Refusal(Code.MARKET_TAKEN, f"the {market.name} position is not this agent's")
    if is_changing:
        return build_busy_refusal(market.name)
    if refusal := _check_reserves(context):
        return refusal
    for position in state.account.list_positions(market.name):
        if not (position.trades and current):
            continue
        if current.is_cross != requested.is_cross:
            detail = "Cannot switch leverage type with open position. Close it first"
            return Refusal(Code.MARGIN_MODE, detail)
        if requested.value > current.value and not requested.is_cross:
            # The exchange may release the margin that the new setting no longer needs.
            cost_usd = sum([trade.held * trade.entry_px for trade in position.trades.values()])
            minimum = get_opening_margin(
                position.side, position.held, Decimal(cost_usd), requested, Decimal(0)
            )
            held = MarginState(position.held, min(position.raw_usd, minimum.raw_usd))
            if refusal := _check_position_liquidation(state, market, position, held, requested):
                return refusal
    context.decision.forward[0] = UpdateLeverage(market.asset, requested.is_cross, requested.value)
    return None


def decide_margin(context: DecisionContext, action: UpdateIsolatedMargin) -> Refusal | None:
    market, state = resolve_market(context, action.asset), context.state
    if isinstance(market, Refusal):
        return market
    position = state.get_agent_position(market.name, context.agent)
    leverage = state.account.leverage.get(market.name)
    if position is None or not position.held or leverage is None or leverage.is_cross:
        return Refusal(Code.NO_POSITION, f"this agent has no isolated {market.name} position")
    change_usd = Decimal(action.micro_usd).scaleb(-6)
    if change_usd < 0:
        if state.runtime.unreconciled_reason or market.name in state.runtime.leverage_changing:
            return Refusal(
                Code.UNRECONCILED, state.runtime.unreconciled_reason or "the leverage is changing"
            )
        held = MarginState(position.held, position.raw_usd + change_usd)
        if refusal := _check_position_liquidation(state, market, position, held, leverage):
            return refusal
        context.decision.changes.margin_removed_usd[market.name] = -change_usd
    if refusal := _check_reserves(context):
        return refusal
    context.decision.forward[0] = UpdateIsolatedMargin(
        market.asset, action.is_buy, action.micro_usd
    )
    return None
