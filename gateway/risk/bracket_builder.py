"""Builds one action, with the entry and its stop, for an entry that passes the checks."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from gateway.common.decimals import ZERO
from gateway.model.instrument import Quote
from gateway.model.order import Order, Role, Status
from gateway.model.rejection import Refusal
from gateway.model.risk_math import get_min_stop_size
from gateway.model.trade import Trade
from gateway.portfolio.limits import get_decay_window_ms
from gateway.protocol.actions import Builder, PlaceOrders, Priority, UpdateLeverage, format_number
from gateway.protocol.actions import normalize_address as plain
from gateway.risk.checks.registry import run_entry_checks
from gateway.risk.decision import DecisionContext
from gateway.risk.entry_context import EntryContext, get_costs, get_scopes
from gateway.risk.exit_orders import build_closing_order, build_stop_order
from gateway.risk.order_classifier import Bracket, Leg

_NO_QUOTE = Quote(ZERO, None, 0)


class OptionalFees(Struct, frozen=True):
    """The optional fees that the policy allows."""

    builder: Builder | None = None
    priority: Priority | None = None

    @property
    def rate(self) -> Decimal:
        if self.builder is None and self.priority is None:
            return ZERO
        builder_e8 = self.builder.fee_tenths_bp * 1000 if self.builder else 0
        return Decimal(builder_e8 + (self.priority.rate_e8 if self.priority else 0)).scaleb(-8)


def get_allowed_fees(context: DecisionContext, action: PlaceOrders) -> OptionalFees:
    policy, builder, priority = context.own_policy, None, None
    if action.builder:
        address = plain(action.builder.address)
        # The exchange's maximum is 0.1%; a larger value would only distort the risk.
        if address in map(plain, policy.allowed_builders) and action.builder.fee_tenths_bp <= 100:
            builder = Builder(address, action.builder.fee_tenths_bp)
        else:
            context.record_repair(f"builder fee for {address} stripped")
    if isinstance(action.grouping, Priority):
        if action.grouping.rate_e8 <= (policy.max_priority_fee_pct or -1) * 10**6:
            priority = Priority(action.grouping.rate_e8)
        else:
            context.record_repair("priority fee stripped")
    return OptionalFees(builder, priority)


def build_entry_context(
    context: DecisionContext, bracket: Bracket, extras: OptionalFees
) -> EntryContext:
    leg, state, market = bracket.entry, context.state, bracket.entry.market
    entry = EntryContext(
        context,
        bracket,
        market,
        leg.side,
        leg.size,
        market.round_price(leg.price, up=leg.side < 0),
        get_costs(state, context.own_policy, market, extras.rate),
        state.account.get_position(market.name, leg.side),
        state.markets.quotes.get(market.name, _NO_QUOTE),
        get_scopes(context),
        context.own_policy.get_market_policy(market.name),
        state.account.list_positions(market.name),
        context.decision.changes.trades,
        context.get_side_cache(market.name, leg.side),
    )
    for position in entry.positions:
        if position.side != leg.side:
            entry.opposite = position
    for trade in entry.batch_trades:
        if trade.market == market.name:
            is_own_side = trade.side == leg.side
            (entry.batch_market_trades if is_own_side else entry.batch_opposite_trades).append(
                trade
            )
    return entry


def plan_bracket(
    context: DecisionContext, bracket: Bracket, extras: OptionalFees
) -> Refusal | None:
    entry = build_entry_context(context, bracket, extras)
    if refusal := run_entry_checks(entry):
        return refusal
    _plan_leverage(entry)
    leg, market = bracket.entry, entry.market
    if entry.price != leg.price:
        context.record_repair(f"entry price {leg.price:f} clamped to {format_number(entry.price)}")
    order = Order(
        "", market.name, context.agent, Role.ENTRY, leg.side, leg.size, entry.price, context.now_ms
    )
    order.tif = leg.tif
    context.add_order(order, leg.item, leg.wire.cloid)
    exit_orders = [_own_stop(entry), *_add_other_exits(entry)]
    trade = _add_trade(entry, order)
    for bracket_order in (order, *exit_orders):
        bracket_order.trade = trade.id
    if order.is_immediate:
        # The exchange never places the children of a partly filled parent, so use no grouping.
        context.add_batch([order, *exit_orders], extras.priority or "na", extras.builder)
    else:
        context.add_batch(
            [order, *_attach_children(order, exit_orders)], "normalTpsl", extras.builder
        )
    return None


def _plan_leverage(entry: EntryContext) -> None:
    state, name, selected = entry.context.state, entry.market.name, entry.leverage
    current = state.account.leverage.get(name)
    is_set = current and (current.value, current.is_cross) == (selected.value, selected.is_cross)
    if not is_set or name not in state.runtime.leverage_known:
        action = UpdateLeverage(entry.market.asset, selected.is_cross, selected.value)
        entry.context.decision.leverage_first[name] = action
    else:  # an earlier entry of the batch may have planned a higher leverage
        entry.context.decision.leverage_first.pop(name, None)


def _own_stop(entry: EntryContext) -> Order:
    context, leg, size = entry.context, entry.stop_leg, entry.size
    if entry.bracket.entry.is_immediate:
        size = max(size, get_min_stop_size(entry.market, entry.stop_px))
    if leg is None:
        context.record_repair(f"stop attached at {format_number(entry.stop_px)}")
        side = -entry.side
        stop = build_stop_order(
            entry.market, context.agent, side, size, entry.stop_px, context.now_ms
        )
        stop.by_gateway = True
        return context.add_order(stop, None)
    if leg.size != size:
        context.record_repair(f"stop size {leg.size:f} set to {size:f}, to fit its entry")
    if entry.is_stop_attached:
        leg = replace(leg, level=entry.stop_px)
    stop = build_closing_order(context, leg, size, None)
    stop.by_gateway = context.request.managed or entry.is_stop_attached
    return _add_exit_leg(context, leg, stop)


def _add_exit_leg(context: DecisionContext, leg: Leg, order: Order) -> Order:
    previous_part = context.decision.placed.get(leg.item)
    context.add_order(order, leg.item, leg.wire.cloid)
    order.is_for_position = not leg.size
    if previous_part:  # see `distribute_shared_legs`
        order.split_id = previous_part.split_id = previous_part.split_id or previous_part.cloid
    return order


def _add_other_exits(entry: EntryContext) -> list[Order]:
    orders = []
    for leg in entry.bracket.exit_legs:
        if leg is not entry.stop_leg:
            size = min(leg.size, entry.size) or entry.size
            order = build_closing_order(entry.context, leg, size, entry.expected_px)
            if not leg.is_stop:
                order.role = Role.TARGET
                if leg.trigger and size == entry.size and entry.bracket.entry.is_immediate:
                    order.size = max(size, get_min_stop_size(entry.market, order.level))
            orders.append(_add_exit_leg(entry.context, leg, order))
    return orders


def _attach_children(parent: Order, exit_orders: list[Order]) -> list[Order]:
    """A sibling's fill cancels the stop, so the only eligible target is a full-size market one."""
    children = exit_orders[:1]
    for order in exit_orders[1:]:
        is_market_target = order.role is Role.TARGET and not order.tif and order.is_market
        if is_market_target and order.size == parent.size and len(exit_orders) == 2:
            children.append(order)
        else:
            order.status = Status.PLANNED
    for child in children:
        child.parent = parent.cloid
    return children


def _add_trade(entry: EntryContext, order: Order) -> Trade:
    context, changes = entry.context, entry.context.decision.changes
    trade = Trade(
        id=f"T{context.state.account.trades_made + len(changes.trades) + 1}",
        market=order.market,
        agent=order.agent,
        side=order.side,
        limit_px=order.price,
        stop_px=entry.stop_px,
        first_stop_px=entry.stop_px,
        costs=entry.costs,
        opened_ms=context.now_ms,
        pending=order.size,
        entry=order.cloid,
        target_px=entry.target_px,
        trace=context.request.trace,
        slice=context.request.slice,
    )
    trade.risk_usd = trade.compute_risk_usd()
    changes.trades.append(trade)
    window_ms = get_decay_window_ms(context.own_policy)
    if window_ms > context.state.account.loss_memory_ms:
        changes.loss_memory_ms = window_ms
    return trade
