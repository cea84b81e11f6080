"""Matching of stop orders to the quantities that they cover.

A stop with a trade ID covers only that trade. A position-level stop covers any quantity, and
tightens the loosest first, which is its effect on the exchange.
"""

from collections.abc import Callable, Iterable
from decimal import Decimal

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.instrument import MIN_ORDER_USD
from gateway.model.order import Order, Role, Status
from gateway.model.position import Position
from gateway.model.risk_math import PRICE_RATIO_AFTER_SLIPPAGE, select_better_price
from gateway.model.trade import Lot, Trade, add_to_lots

StopPredicate = Callable[[Order], bool]


class Quantity(Struct, frozen=True, gc=False):
    trade: Trade
    size: Decimal
    stop_px: Decimal
    is_held: bool = True


class StopCoverage(Struct):
    covered: list[tuple[Quantity, Order]] = []
    gaps: list[Quantity] = []
    spare_shared_stops: list[tuple[Order, Decimal]] = []  # each with its unmatched size


def is_active(stop: Order) -> bool:
    """Return True from the acknowledgement of `stop` until its cancel is signed."""
    if stop.status is Status.ENDED:
        return bool(stop.final_size)  # it has filled, and the fill is not yet booked
    return stop.status in (Status.OPEN, Status.TRIGGERED) and not stop.cancel_sent_ms


def is_retained(stop: Order) -> bool:
    return is_active(stop) and not stop.cancel_requested_ms


def is_retained_or_sent(stop: Order) -> bool:
    in_flight = stop.status is Status.SENT and not stop.cancel_requested_ms
    return in_flight or is_retained(stop)


def has_contingent_stop(position: Position, trade: Trade) -> bool:
    return any(
        order.role is Role.STOP
        and order.parent is not None
        and order.status in (Status.SENT, Status.DORMANT)
        and not order.cancel_requested_ms
        and trade.side * (order.level - trade.stop_px) >= 0
        for order in position.get_orders(trade)
    )


def get_held_quantities(*trades: Trade) -> list[Quantity]:
    return [Quantity(trade, lot.size, lot.stop_px) for trade in trades for lot in trade.lots]


def get_exposed_quantities(position: Position, *trades: Trade) -> list[Quantity]:
    """Return the quantities that need an active stop: held, or unfilled with no contingent stop."""
    quantities = []
    for trade in trades:
        quantities += [Quantity(trade, lot.size, lot.stop_px) for lot in trade.lots]
        if trade.pending and (entry := position.get_entry(trade)):
            is_unprotected = entry.status is Status.OPEN and not has_contingent_stop(
                position, trade
            )
            if entry.final_size is not None or is_unprotected:
                quantities.append(Quantity(trade, trade.pending, trade.stop_px, is_held=False))
    return quantities


def match_stops(
    position: Position,
    quantities: Iterable[Quantity],
    is_eligible: StopPredicate,
    proposed_stop: Order | None = None,
) -> StopCoverage:
    """Match `quantities` to the stops that pass `is_eligible`, and to `proposed_stop`."""
    by_trade: dict[str, list[Quantity]] = {}
    for quantity in quantities:
        by_trade.setdefault(quantity.trade.id, []).append(quantity)
    match, orders, side, stop_role = StopCoverage(), position.orders, position.side, Role.STOP
    for trade_id, trade_quantities in by_trade.items():
        loosest_px = trade_quantities[0].stop_px
        for quantity in trade_quantities[1:]:
            loosest_px = select_better_price(side, loosest_px, quantity.stop_px)
        stops = [
            order
            for cloid in trade_quantities[0].trade.orders
            if (order := orders[cloid]).role is stop_role
            and (order.level >= loosest_px if side > 0 else order.level <= loosest_px)
            and is_eligible(order)
            and _can_execute(position, order)
        ]
        if proposed_stop and proposed_stop.trade == trade_id:
            stops.append(proposed_stop)
        _assign_stops(side, trade_quantities, stops, match)
    if position.unassigned_cloids or proposed_stop:
        stops = [
            stop
            for stop in position.get_shared_stops()
            if is_eligible(stop) and _can_execute(position, stop)
        ]
        if proposed_stop and proposed_stop.trade is None:
            stops.append(proposed_stop)
        uncovered, match.gaps = match.gaps, []
        last_size = _assign_stops(side, uncovered, stops, match)
        match.spare_shared_stops = [
            (stop, stop.remaining if index else last_size) for index, stop in enumerate(stops[::-1])
        ]
    return match


def _can_execute(position: Position, stop: Order) -> bool:
    if stop.status is Status.SENT and stop.parent in position.orders:
        return not position.orders[stop.parent or ""].remaining
    # The exchange may reject a small stop when it triggers, unless it closes the position.
    is_large = stop.size * stop.level * PRICE_RATIO_AFTER_SLIPPAGE >= MIN_ORDER_USD
    return is_large or stop.size >= position.exposure or stop.status is Status.ENDED


def _assign_stops(
    side: int, quantities: list[Quantity], stops: list[Order], match: StopCoverage
) -> Decimal:
    """Assign the tightest stops to the tightest quantities, and add the result to `match`.

    `stops` keeps those that are not used up, the tightest last. Return that one's unmatched size.
    """
    # On a tie the caller's stop is assigned first, so that the gateway's becomes redundant.
    if len(stops) > 1:
        stops.sort(key=lambda stop: (side * stop.level, not stop.by_gateway, stop.size))
    if len(quantities) > 1:
        quantities.sort(key=lambda quantity: (-side * quantity.stop_px, not quantity.is_held))
    capacity = stops[-1].remaining if stops else ZERO
    for quantity in quantities:
        size, stop_px = quantity.size, quantity.stop_px
        while size and stops:
            stop = stops[-1]
            if stop.level < stop_px if side > 0 else stop.level > stop_px:
                break
            if capacity >= size:
                match.covered.append((_with_size(quantity, size), stop))
                capacity, size = capacity - size, ZERO
                break
            if capacity:
                match.covered.append((_with_size(quantity, capacity), stop))
            del stops[-1]
            size, capacity = size - capacity, stops[-1].remaining if stops else ZERO
        if size:
            match.gaps.append(_with_size(quantity, size))
    return capacity


def _with_size(quantity: Quantity, size: Decimal) -> Quantity:
    if size is quantity.size:
        return quantity
    return Quantity(quantity.trade, size, quantity.stop_px, quantity.is_held)


def sum_sizes(quantities: Iterable[Quantity]) -> Decimal:
    return sum([quantity.size for quantity in quantities], ZERO)


def get_tightened_lots(
    position: Position, trades: list[Trade], new_stop: Order | None = None
) -> dict[str, list[Lot]]:
    """Return each trade's lots, tightened to the active stops. No level is ever loosened."""
    quantities = get_held_quantities(*trades)
    match = match_stops(position, quantities, lambda stop: stop is new_stop or is_retained(stop))
    tightened = match.gaps
    for quantity, stop in match.covered:
        tightened.append(Quantity(quantity.trade, quantity.size, stop.level))
    for stop, size in match.spare_shared_stops:
        if size:
            tightened = _tighten_loosest(position.side, tightened, stop.level, size)
    lots: dict[str, list[Lot]] = {trade.id: [] for trade in trades}
    for quantity in tightened:
        add_to_lots(lots[quantity.trade.id], quantity.size, quantity.stop_px)
    return lots


def _tighten_loosest(
    side: int, quantities: list[Quantity], level: Decimal, size: Decimal
) -> list[Quantity]:
    result = []
    for quantity in sorted(quantities, key=lambda quantity: side * quantity.stop_px):
        matched_size = min(size, quantity.size) if side * (level - quantity.stop_px) > 0 else ZERO
        size -= matched_size
        result.append(Quantity(quantity.trade, matched_size, level))
        result.append(_with_size(quantity, quantity.size - matched_size))
    return [quantity for quantity in result if quantity.size]
