"""Sales of spot tokens and outcomes. No cap, lockout, halt or stale price refuses one."""

from decimal import Decimal

from gateway.common.clock import get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.model.account import State
from gateway.model.holding import Holding, SpotPosition
from gateway.model.instrument import OutcomeMarket, SpotMarket
from gateway.model.order import Order, Role, Status
from gateway.model.rejection import Code, Refusal, format_usd
from gateway.protocol.actions import format_number
from gateway.risk import allowance
from gateway.risk.checks.account import build_busy_refusal, check_slots_and_weight
from gateway.risk.decision import DecisionContext
from gateway.risk.exit_orders import get_emergency_exit_price
from gateway.risk.order_classifier import Leg

FILL_WAIT_MS = 1500  # then a sale is cut to the booked size; the order engine waits for 2 s


def get_sellable_size(state: State, market: SpotMarket, size: Decimal) -> Decimal:
    """Return the whole lots in `size`, or 0 if they are worth less than the minimum order."""
    position, size = state.account.spot_positions.get(market.name), market.round_size(size)
    value_usd = size * state.get_spot_mark(position) if position else ZERO
    return size if value_usd >= market.min_order_usd else ZERO


def get_market_sale_px(state: State, market: SpotMarket, size: Decimal, now_ms: int) -> Decimal:
    """Return the limit price of a market sale. It meets the minimum value if the mark does."""
    mark = state.get_spot_mark(state.account.spot_positions[market.name])
    price = get_emergency_exit_price(state, market, -1, now_ms, mark)
    min_px = market.round_price(market.min_order_usd / size, up=True)
    if price < min_px <= mark and not isinstance(market, OutcomeMarket):
        return min_px
    return max(price, market.get_tick_size(price))


def build_sale(context: DecisionContext, leg: Leg, market: SpotMarket) -> Order | Refusal:
    """Clamp the sale to what the agent bought and has not yet offered."""
    state, agent = context.state, context.agent
    position = state.account.spot_positions.get(market.name)
    if position is None or agent not in position.holdings:
        detail = f"this agent has bought no {market.symbol}, and may sell only what it bought"
        return Refusal(Code.NO_POSITION, detail)
    if market.name in state.runtime.unverified_spot_markets:
        detail = (
            f"the gateway has just started, and is reading what was sold of {market.symbol}; "
            "try again in a few seconds"
        )
        return Refusal(Code.MARKET_BUSY, detail)
    batch = context.decision.changes.orders
    batch_size = sum([o.size for o in batch if (o.market, o.side) == (market.name, -1)], ZERO)
    size = min(leg.size, market.round_size(position.get_free_size(agent) - batch_size))
    if size < leg.size and _has_unbooked_fills(position, agent, context.now_ms):
        return build_busy_refusal(market.name)
    if size <= 0:
        held = format_number(position.holdings[agent].size)
        has_offers = batch_size or position.list_orders(agent, -1)
        cause = "its other sell orders cover that" if has_offers else "that is less than one lot"
        return Refusal(Code.NO_POSITION, f"this agent holds {held} {market.symbol}, and {cause}")
    price = market.round_price(leg.price, up=True)
    value_usd = size * max(price, state.get_spot_mark(position))
    if value_usd < market.min_order_usd and state.get_fresh_quote(market.name, context.now_ms):
        detail = (
            f"Order must have minimum value of {market.min_order_usd} USDC. "
            f"{format_number(size)} {market.symbol} is worth {format_usd(value_usd)}"
        )
        return Refusal(Code.ORDER_TOO_SMALL, detail, round(value_usd, 2), market.min_order_usd)
    order = Order("", market.name, agent, Role.EXIT, -1, size, price, context.now_ms, leg.tif)
    if refusal := _check_exchange_capacity(context, position, position.holdings[agent], order):
        return refusal
    if size < leg.size:
        context.record_repair(f"size {leg.size:f} cut to {size:f}, which this agent can sell")
    if leg.wire.reduce_only:
        context.record_repair("reduce-only removed: spot takes none")
    return order


def _has_unbooked_fills(position: SpotPosition, agent: str, now_ms: int) -> bool:
    """Whether an order has just ended, and its fills or its final size are still in transit."""
    return any(
        order.status is Status.ENDED and get_abs_elapsed_ms(order.changed_ms, now_ms) < FILL_WAIT_MS
        for order in position.list_orders(agent)
    )


def _check_exchange_capacity(
    context: DecisionContext, position: SpotPosition, holding: Holding, sale: Order
) -> Refusal | None:
    """Only a market sale may spend the reserve, and a rejected one only once per interval."""
    if not sale.is_immediate and (refusal := check_slots_and_weight(context.state, 1)):
        return refusal
    cost = 1 + allowance.ACTIONS_PER_ORDER
    refusal = allowance.check_spending(context, cost, allowance.Priority.OPTIONAL)
    is_market = sale.is_immediate and sale.price < context.state.get_spot_mark(position)
    has_failed = (
        holding.failures >= allowance.MAX_FAILURES
        and get_abs_elapsed_ms(holding.failed_ms, context.now_ms) < allowance.THROTTLE_INTERVAL_MS
    )
    return None if is_market and not has_failed else refusal
