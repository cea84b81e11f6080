"""Pre-trade checks on an entry against the other side of its market."""

from gateway.common.decimals import ZERO
from gateway.model.order import Role, format_side
from gateway.model.rejection import Code, Refusal
from gateway.protocol.actions import format_number
from gateway.risk.entry_context import EntryContext
from gateway.risk.opposite_orders import find_farthest_converted_exit, get_uncommitted_size


def check_direction(entry: EntryContext) -> Refusal | None:
    """A managed trade is tracked as a whole, so it must not be netted against another."""
    if not (entry.batch_opposite_trades or (entry.opposite and entry.opposite.exposure)):
        return None
    name, side = entry.market.name, format_side(-entry.side)
    if entry.context.request.managed:
        detail = f"{name} has a {side} that is held or resting; close or cancel it first"
    elif entry.bracket.entry.is_immediate and _has_opposite_quantity(entry):
        detail = f"{name} has a {side} that is held or being entered; close it first"
    else:
        return None
    return Refusal(Code.DIRECTION_CONFLICT, detail)


def _has_opposite_quantity(entry: EntryContext) -> bool:
    orders = list(entry.context.decision.changes.orders)
    if entry.opposite:
        if entry.opposite.held:
            return True
        orders += entry.opposite.get_pending_orders()
    return any(
        order.role is Role.ENTRY and order.is_immediate
        for order in orders
        if (order.market, order.side) == (entry.market.name, -entry.side)
    )


def check_resting_exits(entry: EntryContext) -> Refusal | None:
    """Refuse an entry whose fill would cancel an order that the gateway made reduce-only."""
    held = entry.opposite
    farthest = find_farthest_converted_exit(held) if held and held.held else None
    if held is None or farthest is None or entry.side * (entry.price - farthest.price) <= 0:
        return None
    earlier_sizes = [
        size
        for size, trade in entry.get_unbooked_sizes()
        if (trade.market, trade.side) == (held.market, entry.side)
        and entry.side * (trade.limit_px - farthest.price) >= 0
    ]
    free_size = get_uncommitted_size(entry.context.state.account, held, farthest.price)
    if entry.size + sum(earlier_sizes, ZERO) <= free_size:
        return None
    return Refusal(
        Code.DIRECTION_CONFLICT,
        f"this would close the {held.market} {format_side(held.side)} before the reduce-only "
        f"order at {format_number(farthest.price)}, which the exchange would then cancel; "
        "modify or cancel that order first",
    )
