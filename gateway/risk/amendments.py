"""Cancels and modifies. They only request a cancel; the stop monitor sends it when it is safe."""

from functools import partial

from msgspec.structs import replace

from gateway.model.account import find_order
from gateway.model.instrument import Market, is_spot_asset
from gateway.model.order import Order, Role, Status
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal
from gateway.model.risk_math import get_unit_risk
from gateway.model.trade import Trade
from gateway.portfolio.stop_coverage import (
    Quantity,
    get_exposed_quantities,
    is_retained,
    match_stops,
    sum_sizes,
)
from gateway.portfolio.trade_totals import TradeTotals
from gateway.protocol.actions import Cancel, Change, OidRef, format_number
from gateway.risk import allowance
from gateway.risk.bracket_builder import OptionalFees, build_entry_context
from gateway.risk.checks.registry import run_entry_checks
from gateway.risk.decision import DecisionContext, Deferred
from gateway.risk.exit_orders import build_exit_order, build_loosened_refusal, build_stop_order
from gateway.risk.order_classifier import Bracket, Leg, parse_leg, resolve_market
from gateway.risk.shared_legs import list_linked_orders
from gateway.risk.spot_orders import decide_spot_modify, find_spot_order
from gateway.risk.trigger_entries import cancel_held_orders, find_held_order, modify_held_order

# Both start with the exchange's own words, which clients recognise.
CANCEL_MISSING = Refusal(Code.UNKNOWN_ORDER, "Order was never placed, already canceled, or filled.")
MODIFY_MISSING = Refusal(Code.UNKNOWN_ORDER, "Cannot modify canceled or filled order")


def decide_cancels(context: DecisionContext, references: list[tuple[int, int | str]]) -> None:
    decision, resolved = context.decision, {}
    for item, (asset, reference) in enumerate(references):
        position, order = _find_own_order(context, asset, reference)
        if position and order:
            resolved[item] = position, order
        elif position and isinstance(reference, int) and reference in position.algo_orders:
            decision.forward[item] = Cancel([OidRef(asset, reference)])
        elif spot_order := find_spot_order(context, asset, reference):
            _request_cancel(context, item, spot_order)
        else:
            decision.refused[item] = CANCEL_MISSING
    cancelled_cloids = {order.cloid for _, order in resolved.values()}
    for item, (position, order) in resolved.items():
        if _is_required_stop(position, order, cancelled_cloids):
            decision.refused[item] = Refusal(
                Code.STOP_REQUIRED,
                f"the stop at {format_number(order.level)} protects "
                f"an open {position.market} trade; "
                "tighten it, or close the trade, or cancel its entry",
            )
        else:
            _request_cancel(context, item, order)
            _cancel_linked_orders(context, position, order, cancelled_cloids)
    if context.state.account.trigger_entries:
        cancel_held_orders(context, references)


def _cancel_linked_orders(
    context: DecisionContext, position: Position, order: Order, cancelled_cloids: set[str]
) -> None:
    context.decision.changes.cancel += [
        (linked.market, linked.cloid)
        for linked in list_linked_orders(position, order)
        if not _is_required_stop(position, linked, cancelled_cloids)
    ]


def _find_own_order(
    context: DecisionContext, asset: int, reference: int | str
) -> tuple[Position | None, Order | None]:
    market = resolve_market(context, asset)
    position = (
        context.state.get_agent_position(market.name, context.agent)
        if isinstance(market, Market)
        else None
    )
    reference = reference.lower() if isinstance(reference, str) else reference
    if position is None:
        return None, None
    matches = [
        (candidate, order)
        for candidate in context.state.account.list_positions(position.market)
        if (order := find_order(context.state.account, candidate, reference))
    ]
    if len(matches) == 1:
        return matches[0]
    return min(  # an order's own cloid takes precedence over an alias on the other side
        matches,
        key=lambda match: (match[1].cancel_requested_ms, match[1].cloid != reference),
        default=None,
    ) or (position, None)


def _request_cancel(context: DecisionContext, item: int, order: Order) -> None:
    context.decision.cancelled[item] = order
    context.decision.changes.cancel.append((order.market, order.cloid))


def _is_required_stop(position: Position, order: Order, cancelled_cloids: set[str]) -> bool:
    trade = position.trades.get(order.trade or "")
    if order.role is not Role.STOP or trade is None or order.cancel_requested_ms:
        return False
    if order.parent and order.status in (Status.SENT, Status.DORMANT):
        return order.parent not in cancelled_cloids
    if order.by_gateway and not trade.lots and trade.entry in cancelled_cloids:
        return False
    return order.by_gateway and bool(find_new_gaps(position, order, None))


def find_new_gaps(position: Position, old: Order, new: Order | None) -> list[Quantity]:
    """Return the uncovered quantities with `new` in place of `old`, or [] if they do not grow."""
    new = new if new and new.role is Role.STOP else None
    trade = position.trades.get(old.trade or "")
    is_independent = trade is not None and not position.has_shared_stops
    trades = [trade] if trade and is_independent else position.trades.values()
    quantities = get_exposed_quantities(position, *trades)
    before = match_stops(position, quantities, lambda stop: stop is old or is_retained(stop)).gaps
    after = match_stops(
        position, quantities, lambda stop: stop is not old and is_retained(stop), new
    ).gaps
    return after if sum_sizes(after) > sum_sizes(before) else []


def decide_modifies(context: DecisionContext, changes: list[Change]) -> None:
    changed: set[str] = set()
    exit_orders: dict[str, list[Order]] = {}  # by market
    modify_entry = partial(_modify_entry, modified=TradeTotals())
    modify_exit_order = partial(_modify_exit_order, orders_to_send=exit_orders)
    for item, change in enumerate(changes):
        if is_spot_asset(change.order.asset):
            _modify_spot_order(context, item, change)
            continue
        leg = parse_leg(context, item, change.order)
        position, old = _find_own_order(context, change.order.asset, change.oid)
        if isinstance(leg, Refusal):
            refusal: Refusal | None = leg
        elif old is None and (held := find_held_order(context, change.order.asset, change.oid)):
            refusal = modify_held_order(context, *held, leg)
        elif position is None or old is None or old.cancel_requested_ms or old.cloid in changed:
            refusal = MODIFY_MISSING
        elif leg.side != old.side:
            refusal = Refusal(Code.BAD_REQUEST, "a modify cannot change an order's side")
        else:
            changed.add(old.cloid)
            modify_order = modify_entry if old.role is Role.ENTRY else modify_exit_order
            refusal = modify_order(context, position, old, leg)
        if refusal:
            context.decision.refused[item] = refusal
    for orders in exit_orders.values():
        context.add_batch(orders)


def _modify_spot_order(context: DecisionContext, item: int, change: Change) -> None:
    old = find_spot_order(context, change.order.asset, change.oid)
    if old is None or old.cancel_requested_ms or old in context.decision.cancelled.values():
        context.decision.refused[item] = MODIFY_MISSING
    elif refusal := decide_spot_modify(context, item, old, change.order):
        context.decision.refused[item] = refusal


def _modify_exit_order(
    context: DecisionContext,
    position: Position,
    old: Order,
    leg: Leg,
    orders_to_send: dict[str, list[Order]],
) -> Refusal | None:
    trade = position.trades.get(old.trade or "")
    is_for_one_trade = trade is not None and 0 < leg.size <= trade.exposure
    spans_trades = bool(old.split_id or old.is_for_position) and not is_for_one_trade
    new = build_exit_order(context, leg, None if spans_trades else old.trade)
    if isinstance(new, Refusal):
        return new
    is_contingent_stop = old.role is Role.STOP and _is_required_stop(
        position, replace(old, by_gateway=False), set()
    )
    if trade and is_contingent_stop:
        is_full_size = new.role is Role.STOP and new.size >= trade.exposure
        if not is_full_size or position.side * (new.level - trade.stop_px) < 0:
            return build_loosened_refusal(leg.level, trade.stop_px)
    elif old.role is Role.STOP and (gaps := find_new_gaps(position, old, new)):
        return build_loosened_refusal(leg.level, gaps[0].stop_px)
    if refusal := allowance.check_exit_order(context, new, is_modify=True):
        return refusal
    if spans_trades:
        _cancel_linked_orders(context, position, old, set())
    if old.tif and new.status is not Status.PLANNED:
        # Two resting exits could both fill, so this one waits for the other's cancel.
        _request_cancel(context, leg.item, old)
        # If the gateway made it reduce-only, it is classified again at its new size and price.
        wire = leg.wire if old.is_made_reduce_only else replace(leg.wire, reduce_only=True)
        # At index 0, or a modified entry in the same batch would adopt it as its target.
        context.decision.deferred.insert(0, Deferred(wire, leg.item, old, old.booked))
        return None
    new.aliases = tuple(name for name in old.aliases if isinstance(name, str))[-2:]
    if new.status is Status.PLANNED:
        context.decision.changes.cancel.append((old.market, old.cloid))
        new.replaces = old.replaces if old.status is Status.PLANNED else old.cloid
    elif not is_contingent_stop:  # that is kept: only it is certain to outlive the fill
        new.replaces = old.cloid
    context.add_order(new, leg.item, leg.wire.cloid)
    if new.status is Status.SENT:
        orders_to_send.setdefault(new.market, []).append(new)
    return None


def _modify_entry(
    context: DecisionContext, position: Position, old: Order, leg: Leg, modified: TradeTotals
) -> Refusal | None:
    """Check the new bracket before the cancel, so that a refusal leaves `old` unchanged.

    The new brackets pass or fail together, so `modified` accumulates the request's changes.
    """
    if leg.trigger or leg.wire.reduce_only:
        return Refusal(Code.BAD_REQUEST, "a modify cannot make an entry a trigger or reduce-only")
    trade = position.trades[old.trade or ""]
    if leg.size == old.size:
        leg.size = old.remaining
    exit_orders = _build_replacement_exits(context, position, trade, leg)
    wires = [order.to_wire(leg.market.asset) for order in exit_orders]
    exit_legs = [parse_leg(context, leg.item, wire) for wire in wires]
    bracket = Bracket(leg, [leg for leg in exit_legs if isinstance(leg, Leg)])
    is_attached = not context.request.managed and any(
        order.by_gateway and order.role is Role.STOP and not order.is_repair
        for order in position.get_orders(trade)
    )
    request = replace(context.request, attached_stop_items=frozenset([leg.item] * is_attached))
    entry = build_entry_context(replace(context, request=request), bracket, OptionalFees())
    entry.set_replaced_trade(trade)
    entry.modified = modified
    if refusal := run_entry_checks(entry):
        if is_attached and refusal.code in (Code.STOP_WRONG_SIDE, Code.STOP_TOO_CLOSE):
            detail = (
                f"the entry's stop at {format_number(entry.stop_px)} cannot move further away; "
                "cancel the entry, and place a new one"
            )
            return replace(refusal, detail=detail, would_pass={})
        return refusal
    _request_cancel(context, leg.item, old)
    risk_usd = entry.size * get_unit_risk(entry.side, entry.price, entry.stop_px, entry.costs)
    for change in (
        replace(trade, pending=-trade.pending, risk_usd=-entry.freed_usd),
        replace(trade, pending=entry.size, risk_usd=risk_usd, limit_px=entry.price),
    ):
        modified.add_trade(context.state, change)
    wire = replace(leg.wire, size=format_number(leg.size))
    context.decision.deferred.append(Deferred(wire, leg.item, old, old.booked))
    context.decision.deferred.append(
        Deferred(wires[0], None, old, is_attached_stop=is_attached, stop_of=trade)
    )
    context.decision.deferred += [Deferred(wire, None, old) for wire in wires[1:]]
    return None


def _build_replacement_exits(
    context: DecisionContext, position: Position, trade: Trade, leg: Leg
) -> list[Order]:
    """Return the stop and targets of `trade`, scaled to the new entry `leg`."""
    # Position-level orders end with the market's last trade, so the new trade inherits them.
    shared = () if position.held else position.get_shared_orders()
    position_orders = [order for order in shared if not order.cancel_requested_ms]
    levels = [order.level for order in position_orders if order.role is Role.STOP]
    levels.append(trade.get_replacement_stop_px())
    level = max(levels, key=lambda level: trade.side * level)
    stop = build_stop_order(leg.market, trade.agent, -trade.side, leg.size, level, context.now_ms)
    exit_orders = [stop]
    for order in position.get_orders(trade) + (
        position_orders if len(position.trades) == 1 else []
    ):
        if order.role is Role.STOP and order.parent:
            stop.cloid = order.caller_cloid or order.cloid
        elif order.role is Role.TARGET and not order.cancel_requested_ms:
            share = order.size / (trade.filled + trade.pending)
            size = leg.market.round_size(min(leg.size, leg.size * share), up=True)
            exit_orders.append(replace(order, size=size, cloid=order.caller_cloid or order.cloid))
    return exit_orders
