"""Mutations of one `Position`. Each keeps its totals and indexes consistent."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from gateway.common.clock import DAY_MS, get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.model.account import Account
from gateway.model.client_order_id import build_cloid
from gateway.model.events import Ended, Report, Result
from gateway.model.order import Order, Role, Status
from gateway.model.position import Position
from gateway.model.risk_math import select_better_price
from gateway.model.trade import Trade
from gateway.portfolio.order_state_machine import OrderEvent, apply_transition
from gateway.portfolio.slices import merge_ended_slice
from gateway.portfolio.stop_coverage import get_tightened_lots, is_active, is_retained

FINISHED_ORDERS_RETAINED = 1000
FAILURE_MEMORY_MS = 10_000
_BACKOFF_MS = (0, 100, 200, 400, 1000, 2000, 5000)
_STABLE_STATUSES = (Status.PLANNED, Status.DORMANT, Status.OPEN)


def count_recent_failures(trade: Trade, now_ms: int) -> int:
    return trade.failures if get_abs_elapsed_ms(trade.retry_ms, now_ms) < FAILURE_MEMORY_MS else 0


def is_in_retry_backoff(trade: Trade, now_ms: int) -> bool:
    """Return True if `trade.retry_ms` is after `now_ms` by at most the maximum backoff.

    A larger difference means that the system clock moved backwards.
    """
    return 0 < trade.retry_ms - now_ms <= _BACKOFF_MS[-1]


def store_finished_order(account: Account, order: Order) -> None:
    account.finished[order.cloid] = order
    if len(account.finished) > 2 * FINISHED_ORDERS_RETAINED:
        for cloid in list(account.finished)[:FINISHED_ORDERS_RETAINED]:
            account.cloid_of.pop(account.finished.pop(cloid).oid or 0, None)


class PositionUpdater(Struct):
    account: Account
    position: Position
    now_ms: int
    results: list[Result]
    # False while an entry proceeds normally, so the stop monitor can defer its pass.
    is_urgent: bool = False
    must_tighten_all: bool = False  # deferred: one event may acknowledge hundreds of stops
    trades_to_tighten: dict[str, Trade] = {}  # likewise, for stops that have a trade ID
    has_ended_trade: bool = False  # so `position.tightest` may be tighter than any level
    alerts: list[tuple[str, str]] = []  # topic and text; raised when recorded, not on replay

    def update_totals(self, trade: Trade, sign: int) -> None:
        """Call with `sign` = -1 before changing `trade`, and with 1 afterwards."""
        position = self.position
        if sign > 0:
            self._refresh_trade(trade)
        self._add_risk(trade, trade.risk_usd if sign > 0 else -trade.risk_usd)
        if trade.lots:
            position.held += trade.held if sign > 0 else -trade.held
        if trade.pending:
            pending = trade.pending if sign > 0 else -trade.pending
            position.pending += pending
            position.pending_cost_usd += pending * trade.limit_px

    def _refresh_trade(self, trade: Trade) -> None:
        position = self.position
        trade.risk_usd = trade.compute_risk_usd()
        position.dirty_trade_ids[trade.id] = None
        if position.tightest is None:
            position.tightest = position.find_tightest_px()
        else:
            position.tightest = select_better_price(
                -position.side, position.tightest, trade.get_tightest_px()
            )

    def _add_risk(self, trade: Trade, risk_usd: Decimal) -> None:
        self.position.risk_usd += risk_usd
        for usage in self.account.get_usages(trade.agent):
            usage.risk_usd += risk_usd

    def add_trade(self, trade: Trade) -> None:
        position = self.position
        if not position.trades:
            position.agent = trade.agent
            position.loosest = trade.loosest_px
        elif position.loosest is not None:
            position.loosest = select_better_price(
                position.side, position.loosest, trade.loosest_px
            )
        if len(position.trades) == 1:  # an oversized stop could now close another trade
            position.dirty_trade_ids.update(dict.fromkeys(position.trades))
            self.is_urgent |= bool(position.held)
        position.trades[trade.id] = trade
        self.update_totals(trade, 1)

    def add_order(self, order: Order) -> None:
        position = self.position
        if planned := position.orders.get(order.cloid):
            planned.size, planned.changed_ms = order.size, self.now_ms
            apply_transition(planned, OrderEvent.SUBMITTED)
            order = planned
        elif trade := position.trades.get(order.trade or ""):
            trade.orders.append(order.cloid)
            if order.role is Role.TARGET and trade.target_px is None:
                trade.target_px = order.level
            elif order.role is Role.STOP and _is_tighter_for_unfilled(trade, order):
                trade.requested_stop_px = order.level
        else:
            position.unassigned_cloids[order.cloid] = None
        position.orders[order.cloid] = order
        self.account.finished.pop(order.cloid, None)
        if order.oid is not None:
            self.account.cloid_of[order.oid] = order.cloid
        if order.status is Status.SENT and not order.is_repair:
            position.pending_cloids[order.cloid] = None  # its trade needs no pass until a report
            return
        if order.status is Status.OPEN:
            self._handle_acknowledgement(order)
        self.index_order(order)

    def request_cancel(self, order: Order, *, is_sent: bool = False) -> None:
        if order.trade in self.trades_to_tighten:  # a stop binds even if the same event replaces it
            self.tighten_if_due()
        order.cancel_requested_ms = order.cancel_requested_ms or self.now_ms
        # Signing an entry's cancel changes no stop coverage.
        self.is_urgent |= not (is_sent and order.role is Role.ENTRY)
        if is_sent:
            order.cancel_sent_ms = self.now_ms
        if apply_transition(order, OrderEvent.CANCEL_REQUESTED):
            order.final_size = ZERO
        self.index_order(order)

    def apply_report(self, order: Order, report: Report) -> None:
        status = report.status
        is_whole_entry = order.role is Role.ENTRY and report.final_size == order.size
        self.is_urgent |= status is not Status.OPEN and not (is_whole_entry and order.is_immediate)
        if status is Status.ENDED:
            self.tighten_if_due()  # a stop binds even if the same event ends it
            self._handle_end(order, report)
        elif status is Status.UNKNOWN:
            if apply_transition(order, OrderEvent.TIMED_OUT):
                self._handle_failure(order)
        elif status is Status.TRIGGERED:
            if apply_transition(order, OrderEvent.TRIGGERED):
                order.changed_ms = self.now_ms
        elif not order.is_immediate:
            parent = order.parent and self.account.get_order(order.market, order.parent)
            is_contingent = parent and not _is_fully_filled(parent)
            event = OrderEvent.ACCEPTED_AS_CONTINGENT if is_contingent else OrderEvent.ACCEPTED
            if not apply_transition(order, event):
                return  # the stream and the reply both report it
            order.changed_ms = self.now_ms
            self._handle_acknowledgement(order)
        self.index_order(order)

    def _handle_end(self, order: Order, report: Report) -> None:
        if apply_transition(order, OrderEvent.ENDED):
            order.changed_ms, order.error = self.now_ms, report.error
            if report.error:
                self._handle_failure(order)
        if report.final_size is not None:
            # A report can overstate the fill of a clamped order, but never understates it.
            max_size = order.size if order.final_size is None else order.final_size
            order.final_size = min(max_size, report.final_size)
        if order.role is Role.ENTRY:
            self.handle_entry_change(order)

    def _handle_failure(self, order: Order) -> None:
        trade = self.position.trades.get(order.trade or "")
        is_rejected_stop = order.role is Role.STOP and order.status is Status.ENDED
        if trade and is_rejected_stop and order.level == trade.requested_stop_px:
            trade.requested_stop_px = None
        if trade and order.is_repair:
            trade.failures = count_recent_failures(trade, self.now_ms) + 1
            trade.retry_ms = self.now_ms + _BACKOFF_MS[min(trade.failures, len(_BACKOFF_MS) - 1)]

    def _handle_acknowledgement(self, order: Order) -> None:
        if order.status is Status.DORMANT and not self.position.unassigned_cloids:
            # It adds no coverage and resizes no shared order, but a cancel may wait for it.
            self.is_urgent = self.is_urgent or self.position.has_pending_cancel()
        else:
            self.is_urgent |= order.is_repair or order.parent is not None
        if old := self.position.orders.get(order.replaces or ""):
            self.request_cancel(old)
        if order.role is not Role.STOP or not is_active(order):
            return
        trade = self.position.trades.get(order.trade or "")
        if trade:
            trade.failures = 0
            self._tighten_unfilled(trade, order)
        self.tighten_to_stops(trade, order)

    def _tighten_unfilled(self, trade: Trade, stop: Order) -> None:
        if stop.level == trade.stop_px:
            return
        entry = self.position.get_entry(trade)
        if entry is None or stop.size < trade.exposure:
            return
        # A stop past the price of a resting entry could trigger before that entry fills.
        can_cover = entry.final_size is not None or trade.side * (trade.limit_px - stop.level) > 0
        if can_cover and trade.side * (stop.level - trade.stop_px) > 0:
            self.update_totals(trade, -1)
            trade.stop_px, self.position.loosest = stop.level, None
            self.update_totals(trade, 1)

    def tighten_to_stops(self, trade: Trade | None, new_stop: Order | None = None) -> None:
        """Tighten stop levels to match the active stops. Only this releases held risk early."""
        is_cancelling = new_stop and new_stop.cancel_requested_ms  # no later pass would count it
        if not self.position.has_shared_stops:
            if not (trade and trade.lots and self._has_tighter_stop(trade)):
                return
            if new_stop and not (is_cancelling or new_stop.parent):
                self.trades_to_tighten[trade.id] = trade
            else:
                self._tighten_levels([trade], new_stop)
        elif is_cancelling:
            self._tighten_levels(list(self.position.trades.values()), new_stop)
        else:
            self.must_tighten_all = True

    def finish_event(self) -> None:
        """Do the work that is O(trades) once, however many trades the event changed."""
        self.tighten_if_due()
        if self.has_ended_trade:
            self.position.tightest = self.position.find_tightest_px()

    def tighten_if_due(self) -> None:
        if self.trades_to_tighten:
            trades, self.trades_to_tighten = list(self.trades_to_tighten.values()), {}
            if self.position.has_shared_stops:  # added later in the event
                self.must_tighten_all = True
            else:
                self._tighten_levels(trades)
        if self.must_tighten_all:
            self.must_tighten_all = False
            self._tighten_levels(list(self.position.trades.values()))

    def _tighten_levels(self, trades: list[Trade], new_stop: Order | None = None) -> None:
        position = self.position
        for trade_id, lots in get_tightened_lots(position, trades, new_stop).items():
            trade = position.trades[trade_id]
            if lots != trade.lots:
                old_risk_usd = trade.risk_usd  # the sizes are unchanged
                trade.lots, position.loosest, self.is_urgent = lots, None, True
                self._refresh_trade(trade)
                self._add_risk(trade, trade.risk_usd - old_risk_usd)
        for trade in trades:  # a fill that is reported and not yet booked is bound as held quantity
            entry = position.get_entry(trade) if trade.pending else None
            if entry and entry.final_size is not None:
                for stop in position.get_shared_orders():
                    covers_all = stop.remaining >= position.held + trade.pending
                    if stop.role is Role.STOP and is_retained(stop) and covers_all:
                        self._tighten_unfilled(trade, stop)

    def _has_tighter_stop(self, trade: Trade) -> bool:
        loosest_px = trade.loosest_px
        for cloid in trade.orders:
            order = self.position.orders[cloid]
            if order.role is Role.STOP and (
                order.level > loosest_px if trade.side > 0 else order.level < loosest_px
            ):
                return True
        return False

    def handle_entry_change(self, entry: Order) -> None:
        trade = self.position.trades[entry.trade or ""]
        if trade.pending != entry.remaining:
            self.update_totals(trade, -1)
            trade.pending = entry.remaining
            self.update_totals(trade, 1)
            if trade.loosest_px != trade.stop_px:
                self.position.loosest = None
        if entry.is_immediate:
            return
        for child in self.position.get_orders(trade):
            if child.parent != entry.cloid or child.status is Status.ENDED:
                continue
            if _is_fully_filled(entry) and apply_transition(child, OrderEvent.PARENT_FILLED):
                self._handle_acknowledgement(child)
            elif not _is_fully_filled(entry) and entry.final_size is not None:
                self._handle_parent_cancel(child, entry)

    def _handle_parent_cancel(self, child: Order, parent: Order) -> None:
        """Record that `child` was cancelled with `parent`. If it survives, the cancel is resent."""
        if child.role is Role.TARGET and parent.final_size and not child.cancel_requested_ms:
            cloid = build_cloid(child.agent, self.now_ms, self.account.orders_made)
            self.account.orders_made += 1
            planned = replace(child, cloid=cloid, parent=None, oid=None, status=Status.PLANNED)
            planned.client_cloid = child.caller_cloid
            planned.aliases += (child.cloid,) * (child.cloid == child.caller_cloid)
            self.add_order(planned)
        if not child.cancel_sent_ms:
            self.request_cancel(child, is_sent=True)

    def index_order(self, order: Order) -> None:
        """Index `order` by its status, and end its trade if that is empty."""
        position = self.position
        if order.cloid not in position.orders:
            return
        trade = position.trades.get(order.trade or "")
        if trade:
            position.dirty_trade_ids[trade.id] = None
        if order.status is Status.ENDED and order.role is not Role.ENTRY and not position.exposure:
            order.final_size = order.booked  # no quantity was left for it to close
        if order.is_finished:
            self._archive_order(order, trade)
        elif order.status in _STABLE_STATUSES and not order.cancel_requested_ms:
            position.pending_cloids.pop(order.cloid, None)
        else:
            position.pending_cloids[order.cloid] = None

    def _archive_order(self, order: Order, trade: Trade | None) -> None:
        account, position = self.account, self.position
        del position.orders[order.cloid]
        position.pending_cloids.pop(order.cloid, None)
        position.unassigned_cloids.pop(order.cloid, None)
        store_finished_order(account, order)
        if trade is None:
            if order.role is Role.STOP and order.trade is None:
                position.dirty_trade_ids.update(dict.fromkeys(position.trades))
            return
        trade.orders.remove(order.cloid)
        if trade.entry == order.cloid:
            trade.entry, order.stop_px = None, trade.stop_px
            self.end_if_empty(trade)

    def end_if_empty(self, trade: Trade) -> None:
        if trade.lots or trade.entry:
            return
        position, orders = self.position, self.position.get_orders(trade)
        del position.trades[trade.id]
        position.dirty_trade_ids.pop(trade.id, None)
        position.unassigned_cloids.update(dict.fromkeys(trade.orders))
        position.loosest, trade.orders, self.has_ended_trade = None, [], True
        if result := merge_ended_slice(trade, position.trades.values()):
            self.results.append(Ended(result, get_trade_pnl_usd(result)))
        if trade.is_counted and not trade.filled:
            for usage in self.account.get_usages(trade.agent):
                usage.day_trades -= trade.opened_ms // DAY_MS == usage.day
        if not position.trades:
            orders, position.raw_usd = list(position.orders.values()), ZERO
        for order in orders:
            self.request_cancel(order)


def _is_tighter_for_unfilled(trade: Trade, stop: Order) -> bool:
    return (
        bool(trade.pending)
        and stop.level != trade.stop_px
        and trade.side * (stop.level - trade.get_replacement_stop_px()) > 0
        and trade.side * (trade.limit_px - stop.level) > 0
        and stop.size >= trade.exposure
    )


def _is_fully_filled(entry: Order) -> bool:
    return max(entry.booked, entry.final_size or ZERO) >= entry.size


def get_trade_pnl_usd(trade: Trade, mark: Decimal = ZERO) -> Decimal:
    """Return the PnL net of fees and funding, with the held quantity valued at `mark`."""
    gross_usd = trade.side * (trade.proceeds_usd + trade.held * mark - trade.cost_usd)
    return gross_usd - trade.entry_fees_usd - trade.exit_fees_usd + trade.funding_usd
