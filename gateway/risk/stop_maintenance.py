"""The stop monitor's rules: which stops must exist, and which orders can be cancelled.

A stop is placed before the one that it replaces is cancelled. A quantity is closed only if it has
no stop and none can be placed.
"""

from collections.abc import Callable
from decimal import Decimal
from itertools import takewhile

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.common.clock import get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.model.account import State
from gateway.model.changes import Changes
from gateway.model.holding import list_spot_orders
from gateway.model.instrument import Market
from gateway.model.order import Order, Role, Status
from gateway.model.position import Position
from gateway.model.risk_math import get_min_stop_size, shift_price
from gateway.model.trade import Trade
from gateway.portfolio import stop_coverage
from gateway.portfolio.position_updater import count_recent_failures, is_in_retry_backoff
from gateway.portfolio.stop_coverage import Quantity, StopCoverage, match_stops
from gateway.portfolio.trigger_entries import select_trigger_cancels
from gateway.protocol.actions import format_number
from gateway.risk import allowance
from gateway.risk.exit_orders import MAX_OPTIONAL_ORDERS, build_stop_order, get_emergency_exit_price

FAILURES_BEFORE_CLOSING = 3
NEAR_MARKET_PCT = Decimal(1)
TRIGGERED_GRACE_MS = 2000
COVER_WAIT_MS = 1000  # maximum delay of an entry's cancel while its stop is placed
CANCEL_RETRY_MS = 1500
RESIZE_RETRY_MS = 5000
UNANSWERED_EXIT_MS = 2000  # after this, an exit that got no reply may be repeated
_ON_EXCHANGE = (Status.DORMANT, Status.OPEN, Status.TRIGGERED)


class MaintenancePass(Struct):
    """One evaluation of the rules for a position, or for its changed trades."""

    state: State
    position: Position
    market: Market
    trades: list[Trade]
    now_ms: int
    mark: Decimal | None  # None while it is stale
    can_close_unprotected: bool
    changes: Changes = field(default_factory=Changes)
    removed: set[str] = set()  # the cloids in `changes.cancel`
    reasons: list[str] = []
    alerts: list[str] = []
    placed_by_trade: dict[str | None, list[Order]] = {}  # an index of `changes.orders`
    # The state is constant during a pass, so the rules share these.
    orders: list[Order] = []  # of `trades`
    quantities: list[Quantity] = []  # what needs a stop
    # By the retained stops. If it has no gap, no larger set of stops leaves one either.
    coverage: StopCoverage = field(default_factory=StopCoverage)

    def __post_init__(self) -> None:
        position = self.position
        self.orders = [position.orders[cloid] for trade in self.trades for cloid in trade.orders]
        self.quantities = self._list_quantities()
        self.coverage = match_stops(position, self.quantities, stop_coverage.is_retained)

    def is_crossed(self, stop_px: Decimal) -> bool:
        return self.mark is not None and self.position.side * (self.mark - stop_px) <= 0

    def is_out_of_retries(self, trade: Trade) -> bool:
        return count_recent_failures(trade, self.now_ms) >= FAILURES_BEFORE_CLOSING

    def _list_quantities(self) -> list[Quantity]:
        """Return what needs a stop. That includes an entry being cancelled while it may fill.

        The exchange cancels a parent's children with it, so a late fill would have no stop.
        """
        quantities = []
        for trade in self.trades:
            quantities += (exposed := stop_coverage.get_exposed_quantities(self.position, trade))
            if not (entry := self.position.get_entry(trade)):
                continue
            is_cancelling = entry.cancel_requested_ms and entry.status is Status.OPEN
            needs_cover = is_cancelling and all(quantity.is_held for quantity in exposed)
            if needs_cover and self._may_be_filling(trade):
                quantities.append(Quantity(trade, trade.pending, trade.stop_px, is_held=False))
        return quantities

    def _may_be_filling(self, trade: Trade) -> bool:
        if trade.filled or self.mark is None:
            return True
        if self.position.is_two_sided and not self.state.runtime.unreconciled_reason:
            return False  # a quote is always near the market, and its cancel must not wait
        return (
            trade.side * (shift_price(trade.limit_px, trade.side, NEAR_MARKET_PCT) - self.mark) >= 0
        )

    def place_order(self, order: Order, trade: Trade | None, reason: str) -> None:
        """Place `order` for `trade`, or for the whole position if that is None."""
        order.cloid = order.cloid or self.changes.generate_cloid(
            self.state.account, order.agent, self.now_ms
        )
        order.trade, order.is_repair = trade.id if trade else None, True
        order.status, order.changed_ms = Status.SENT, self.now_ms
        self.changes.orders.append(order)
        self.placed_by_trade.setdefault(order.trade, []).append(order)
        self.reasons.append(f"{order.trade or order.market}: {reason}")

    def cancel_order(self, order: Order, reason: str) -> None:
        if not order.cancel_requested_ms and order.cloid not in self.removed:
            self.removed.add(order.cloid)
            self.changes.cancel.append((order.market, order.cloid))
            self.reasons.append(f"{order.trade or order.market}: {reason}")

    def _has_blocking_exit(self, trade: Trade, size: Decimal) -> bool:
        """An unanswered exit is repeated only if both together cannot close another trade."""
        exits = [
            order
            for order in self.get_orders(trade)
            if order.is_immediate and order.side != trade.side
        ]
        if not exits:
            return False
        position = self.position
        closes_all = size >= position.held or all(
            trade.close_requested for trade in position.trades.values()
        )
        if not closes_all or position.market in self.state.account.external_positions:
            return True
        return any(
            order.status is not Status.UNKNOWN
            or get_abs_elapsed_ms(order.changed_ms, self.now_ms) < UNANSWERED_EXIT_MS
            for order in exits
        )

    def close_quantity(self, trade: Trade, size: Decimal, reason: str) -> bool:
        if self._has_blocking_exit(trade, size) or is_in_retry_backoff(trade, self.now_ms):
            return False
        market, side = self.market, -trade.side
        price = get_emergency_exit_price(self.state, market, side, self.now_ms, trade.loosest_px)
        minimum_px = price
        if self.mark is None:  # the exchange may apply its minimum order value at the mark
            last_quote = self.state.markets.quotes.get(market.name)
            minimum_px = min(price, last_quote.mark if last_quote else trade.loosest_px)
        size = min(self.position.held, max(size, get_min_stop_size(market, minimum_px)))
        order = Order("", market.name, trade.agent, Role.EXIT, side, size, price, 0, "Ioc")
        self.place_order(order, trade, reason)
        return True

    def get_orders(self, trade: Trade) -> list[Order]:
        return self.position.get_orders(trade) + self.placed_by_trade.get(trade.id, [])


def cover_gaps(context: MaintenancePass) -> None:
    if not context.coverage.gaps:
        return
    gaps: dict[tuple[str, Decimal], Decimal] = {}
    for gap in match_stops(
        context.position, context.quantities, stop_coverage.is_retained_or_sent
    ).gaps:
        is_too_late = gap.is_held and context.is_crossed(gap.stop_px)
        # Another failure would start a backoff, and delay the close again.
        awaits_close = (
            gap.is_held
            and context.is_out_of_retries(gap.trade)
            and not context.can_close_unprotected
        )
        if not (is_too_late or awaits_close or is_in_retry_backoff(gap.trade, context.now_ms)):
            gaps[gap.trade.id, gap.stop_px] = gaps.get((gap.trade.id, gap.stop_px), ZERO) + gap.size
    for (trade_id, level), size in gaps.items():
        trade = context.position.trades[trade_id]
        size = max(size, get_min_stop_size(context.market, level))
        stop = build_stop_order(
            context.market, trade.agent, -trade.side, size, level, context.now_ms
        )
        stop.by_gateway = True
        context.place_order(
            stop, trade, f"stop placed for {format_number(size)} at {format_number(level)}"
        )


def close_unprotected_quantities(context: MaintenancePass) -> None:
    def is_protecting(stop: Order) -> bool:
        return stop_coverage.is_active(stop) or stop.status is Status.SENT

    def is_unrepairable(gap: Quantity) -> bool:
        return context.is_out_of_retries(gap.trade) or context.is_crossed(gap.stop_px)

    if not (context.coverage.gaps and any(map(is_unrepairable, context.quantities))):
        return
    quantities = stop_coverage.get_exposed_quantities(context.position, *context.trades)
    unprotected_sizes: dict[str, Decimal] = {}
    for gap in filter(
        is_unrepairable, match_stops(context.position, quantities, is_protecting).gaps
    ):
        trade, entry = gap.trade, context.position.get_entry(gap.trade)
        if entry and entry.status is Status.OPEN:
            context.cancel_order(entry, "entry cancelled: it cannot be given a stop")
        if gap.is_held and context.can_close_unprotected:
            unprotected_sizes[trade.id] = unprotected_sizes.get(trade.id, ZERO) + gap.size
    for trade_id, size in unprotected_sizes.items():
        reason = f"{format_number(size)} {context.position.market} has no stop, and is being closed"
        if context.close_quantity(context.position.trades[trade_id], size, reason):
            context.alerts.append(reason)


def cancel_stuck_stops(context: MaintenancePass) -> None:
    """A stop that triggers in a gap of over 10% rests as a limit order, and protects nothing."""
    for order in context.position.get_pending_orders():
        if _is_stuck(order, context.now_ms):
            context.cancel_order(order, "a stop fired and did not fill")


def _is_stuck(order: Order, now_ms: int) -> bool:
    has_fired = order.role is Role.STOP and order.status is Status.TRIGGERED
    return has_fired and get_abs_elapsed_ms(order.changed_ms, now_ms) > TRIGGERED_GRACE_MS


def cancel_entries_when_halted(context: MaintenancePass) -> None:
    account = context.state.account
    if not (account.halted or account.locked):
        return
    for trade in context.trades:
        entry = context.position.get_entry(trade)
        if entry and not entry.is_immediate:
            context.cancel_order(
                entry, f"entry cancelled by the {'halt' if account.halted else 'lockout'}"
            )


def close_flattened_trades(context: MaintenancePass) -> None:
    for trade in context.trades:
        if trade.close_requested and trade.lots:
            context.close_quantity(trade, trade.held, "closed for the owner")


def place_planned_orders(context: MaintenancePass) -> None:
    planned_status = Status.PLANNED
    for order in [order for order in context.orders if order.status is planned_status]:
        trade = context.position.trades[order.trade or ""]
        if not trade.entry:
            size = min(order.size, trade.held)
            context.place_order(
                replace(order, size=size), trade, f"{order.role} placed after the fill"
            )


def resize_oversized_orders(context: MaintenancePass) -> None:
    """A trade's orders must not close the quantity of another trade."""
    orders = context.position.orders
    for trade in context.trades:
        if not (trade.entry or trade.close_requested):
            held = trade.held
            for cloid in trade.orders:
                if orders[cloid].size > held:
                    _resize_order(context, trade, orders[cloid])


def _resize_order(context: MaintenancePass, trade: Trade, order: Order) -> None:
    is_at_rest = order.status is Status.OPEN and not order.cancel_requested_ms
    can_overfill = len(context.position.trades) > 1 or order.size > trade.filled
    if not (is_at_rest and can_overfill) or is_in_retry_backoff(trade, context.now_ms):
        return
    size = max(trade.held, get_min_stop_size(context.market, order.level))
    is_replaced = any(other.replaces == order.cloid for other in context.position.get_orders(trade))
    is_cancelling = is_replaced or order.cloid in context.removed
    is_triggering = order.role is Role.STOP and context.is_crossed(order.level)
    if order.remaining <= size or is_cancelling or is_triggering:
        return
    if order.role is Role.STOP or allowance.can_replace_orders(context.state):
        reason = f"{order.role} cut to {format_number(size)}"
        context.place_order(_build_resized_order(order, size), trade, reason)
    else:
        context.cancel_order(order, f"oversized {order.role} cancelled: few actions are left")


def _build_resized_order(order: Order, size: Decimal) -> Order:
    references = (*order.aliases, order.cloid, *([order.oid] if order.oid else []))
    aliases = references if len(references) <= 8 else (*references[:4], *references[-4:])
    replacement = replace(order, cloid="", oid=None, parent=None, booked=ZERO, size=size)
    replacement.client_cloid, replacement.client_oid = order.caller_cloid, None
    return replace(replacement, replaces=order.cloid, aliases=aliases)


def grow_whole_position_orders(context: MaintenancePass) -> None:
    """A stop or target that was sent with size 0 follows the size of the position."""
    position = context.position
    candidates = [*position.get_shared_orders(), *context.orders]
    orders = [
        order for order in candidates if order.is_for_position and not order.cancel_requested_ms
    ]
    if not orders or position.has_entry_in_flight():
        return
    size = position.exposure
    full_size_levels = {(order.role, order.level) for order in orders if order.remaining >= size}
    for order in orders:
        is_working = order.status is Status.OPEN and order.cloid not in context.removed
        if not is_working or (order.role, order.level) in full_size_levels:
            continue
        if allowance.can_replace_orders(context.state) and not _has_failed_recently(context, order):
            full_size_levels.add((order.role, order.level))
            reason = f"{order.role} raised to the position's {format_number(size)}"
            context.place_order(_build_resized_order(order, size), None, reason)


def _has_failed_recently(context: MaintenancePass, order: Order) -> bool:
    """Return True if a replacement of `order` ended within `RESIZE_RETRY_MS`."""
    recent_orders = takewhile(
        lambda finished: get_abs_elapsed_ms(finished.changed_ms, context.now_ms) < RESIZE_RETRY_MS,
        reversed(context.state.account.finished.values()),
    )
    return any(finished.replaces == order.cloid for finished in recent_orders)


def cancel_redundant_stops(context: MaintenancePass) -> None:
    """Cancel superseded gateway stops, and the caller's only if slots or actions are scarce."""
    position = context.position
    used_cloids = {stop.cloid for _, stop in context.coverage.covered}
    stop_role, trades = Role.STOP, position.trades
    stops = [
        order
        for order in (*context.orders, *position.get_shared_stops())
        if order.role is stop_role and order.cloid not in used_cloids
    ]
    if not stops:
        return
    has_slots = context.state.count_open_orders() < MAX_OPTIONAL_ORDERS
    is_scarce = not (has_slots and allowance.can_replace_orders(context.state))
    for stop in stops:
        may_cancel = is_scarce or (stop.by_gateway and stop.trade is not None)
        awaits_fill = stop.trade and trades[stop.trade].entry
        if may_cancel and stop.status is Status.OPEN and not awaits_fill:
            reason = f"the stop at {format_number(stop.level)} is no longer needed"
            context.cancel_order(stop, reason)


def send_safe_cancels(context: MaintenancePass) -> None:
    position = context.position
    due_orders = [
        order
        for order in position.get_pending_orders()
        if order.cancel_requested_ms
        and order.status in _ON_EXCHANGE
        and get_abs_elapsed_ms(order.cancel_sent_ms, context.now_ms) >= CANCEL_RETRY_MS
    ]
    if not due_orders:
        return
    exposed = {gap.trade.id for gap in context.coverage.gaps}
    # The exchange nets positions, so any stop may be another trade's only protection.
    can_cancel_stops = not exposed and not position.has_entry_in_flight()
    for order in due_orders:
        if _is_safe_to_cancel(context, order, exposed, can_cancel_stops):
            context.changes.cancel_now.append((order.market, order.cloid))


def _is_safe_to_cancel(
    context: MaintenancePass, order: Order, exposed: set[str], can_cancel_stops: bool
) -> bool:
    trade = context.position.trades.get(order.trade or "")
    if order.role is Role.ENTRY:
        has_waited = get_abs_elapsed_ms(order.cancel_requested_ms, context.now_ms) >= COVER_WAIT_MS
        has_failed = trade is not None and count_recent_failures(trade, context.now_ms) > 0
        return order.trade not in exposed or has_waited or has_failed
    if order.status is Status.DORMANT and order.parent in context.position.orders:
        parent = context.position.orders[order.parent or ""]
        return order.role is not Role.STOP and not parent.cancel_requested_ms
    if order.role is not Role.STOP or order.cancel_sent_ms or _is_stuck(order, context.now_ms):
        return True
    return can_cancel_stops


MAINTENANCE_RULES: list[Callable[[MaintenancePass], None]] = [
    cover_gaps,
    close_unprotected_quantities,
    cancel_stuck_stops,
    cancel_entries_when_halted,
    close_flattened_trades,
    place_planned_orders,
    cancel_redundant_stops,
    resize_oversized_orders,
    grow_whole_position_orders,
    send_safe_cancels,
]


def plan_maintenance(
    state: State,
    position: Position,
    now_ms: int,
    *,
    is_full_pass: bool,
    can_close_unprotected: bool = True,
) -> MaintenancePass:
    """Return the changes that `position` needs now. `state` is not modified."""
    if is_full_pass or position.has_shared_stops:
        trades = list(position.trades.values())
    else:
        pending_trade_ids = [
            order.trade
            for order in position.get_pending_orders()
            if order.cancel_requested_ms or (order.is_immediate and order.status is Status.UNKNOWN)
        ]
        trades = position.get_open_trades(
            dict.fromkeys([*position.dirty_trade_ids, *pending_trade_ids])
        )
    market = state.markets.by_name[position.market]
    mark = quote.mark if (quote := state.get_fresh_quote(market.name, now_ms)) else None
    context = MaintenancePass(state, position, market, trades, now_ms, mark, can_close_unprotected)
    for rule in MAINTENANCE_RULES:
        rule(context)
    return context


def find_obsolete_algo_orders(position: Position) -> list[int]:
    """A native algo order that outlives its trades would close the next agent's position."""
    algo_orders = position.algo_orders.items()
    return [key for key, order in algo_orders if order.cancel_requested or not position.trades]


def plan_scheduled_cancel(state: State, agent: str) -> Changes:
    """Return changes that cancel all orders of `agent`, except the stops that its trades need."""
    changes = Changes(cancel_all_ms={agent: 0})
    spot_orders = list_spot_orders(state.account.spot_positions, agent)
    changes.cancel = [(order.market, order.cloid) for order in spot_orders]
    changes.released = select_trigger_cancels(state.account, agent)
    for position in state.account.own_positions.values():
        if position.agent != agent:
            continue
        quantities = stop_coverage.get_exposed_quantities(position, *position.trades.values())
        coverage = match_stops(position, quantities, stop_coverage.is_retained_or_sent).covered
        changes.cancel_algo_markets.append(position.market)
        retained_cloids = {stop.cloid for _, stop in coverage}
        for order in position.orders.values():
            trade = position.trades.get(order.trade or "")
            awaits_fill = order.role is Role.STOP and trade is not None and trade.entry is not None
            if order.cloid not in retained_cloids and not awaits_fill:
                changes.cancel.append((position.market, order.cloid))
    return changes
