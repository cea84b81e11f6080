"""Tracks each order to its final status, from the stream or, if it is silent, by REST."""

import asyncio
from collections.abc import Sequence

import msgspec

from gateway.common.clock import get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.exchange.connection import Frame
from gateway.exchange.errors import ExchangeError
from gateway.model.events import Halted, Report, Reported
from gateway.model.holding import list_pending_spot_orders, list_spot_orders
from gateway.model.instrument import is_spot_coin
from gateway.model.order import UNACKNOWLEDGED_STATUSES, Order, Role, Status
from gateway.oms.event_store import EventStore
from gateway.oms.order_sender import get_expiry_ms
from gateway.oms.reconciliation.account_client import AccountClient
from gateway.oms.reconciliation.transactions import SNAPSHOT_CHANNELS, CashRow, TransactionProcessor
from gateway.protocol import responses

CHANNELS = ("orderUpdates", *SNAPSHOT_CHANNELS)
STREAM_GRACE_MS = 100
READ_LAG_MS = 10_000  # how far a read is assumed to lag, at worst
MIN_RETRY_DELAY_MS = 500
MAX_CLOSE_RETRY_DELAY_MS = 4000  # entries wait for that read
MAX_CONCURRENT_LOOKUPS = 20
# A reported fill that no read shows is dropped. For an entry that would remove a stop.
UNSEEN_EXIT_FILL_MS, UNSEEN_ENTRY_FILL_MS = READ_LAG_MS, 6 * READ_LAG_MS
_ENDED_WITH_POSITION = ("liquidatedCanceled", "reduceOnlyCanceled")

_decode_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_history = msgspec.json.Decoder(responses.HistoryFrame).decode


def _decode_cash_rows(channel: str, raw_rows: list[msgspec.Raw]) -> Sequence[CashRow]:
    if channel == "userFills":
        return responses.decode_rows(raw_rows, responses.WireFill)
    if channel == "userTwapSliceFills":
        return [
            twap_slice.fill for twap_slice in responses.decode_rows(raw_rows, responses.SliceFill)
        ]
    if channel == "userFundings":
        fundings = responses.decode_rows(raw_rows, responses.StreamedFunding)
        return [responses.Funding(funding.time, funding) for funding in fundings]
    return responses.decode_rows(raw_rows, responses.Transfer)


def _may_have_rested(order: Order, last_status: str) -> bool:
    """Return True if `order` may have rested, as a trigger does if it fires into a gap."""
    if order.tif:
        return not order.is_immediate
    if last_status == "filled":
        return order.status is Status.TRIGGERED and bool(order.booked)
    return last_status == "reduceOnlyCanceled"


def _get_retry_delay_ms(waited_ms: int) -> int:
    """Return the retry delay, which grows with `waited_ms`."""
    return max(MIN_RETRY_DELAY_MS, waited_ms // 2)


class OrderTracker:
    def __init__(
        self, event_store: EventStore, client: AccountClient, transactions: TransactionProcessor
    ) -> None:
        self._event_store, self._account_client, self._transactions = (
            event_store,
            client,
            transactions,
        )
        self._state = event_store.state
        self._requested_ms: dict[str, int] = {}
        self._listed_oids: set[int] = set()
        self._listed_ms = 0

    def on_frame(self, frame: Frame) -> None:
        try:
            if frame.channel == "orderUpdates":
                self._record_updates(
                    responses.decode_rows(_decode_list(frame.data), responses.OrderUpdate)
                )
            elif frame.channel in SNAPSHOT_CHANNELS:
                self._on_history_frame(frame.channel, _decode_history(frame.data))
        except msgspec.DecodeError as error:
            self._transactions.misses_fills = True
            self._event_store.raise_alert("unreadable_frame", f"{frame.channel}: {error}")

    def _on_history_frame(self, channel: str, history: responses.HistoryFrame) -> None:
        if not history.is_for(self._account_client.address):
            return
        rows = _decode_cash_rows(channel, history.rows)
        if history.is_snapshot:
            self._transactions.on_snapshot(channel, rows)
            return
        self._transactions.on_rows(rows)
        if len(rows) < len(history.rows):
            self._event_store.raise_alert(
                "unreadable_frame", f"{channel}: a row has an unknown shape"
            )

    def _record_updates(self, updates: list[responses.OrderUpdate]) -> None:
        reports = [report for update in updates if (report := self._build_report(update))]
        if reports:
            self._event_store.record_event(Reported(reports), market=reports[0].market)

    def _find_order(self, listed: responses.OpenOrder) -> Order | None:
        """Find the order for `listed`. An old or externally modified one can share its cloid."""
        order = self._transactions.find_own_order(listed.coin, listed.oid, listed.cloid)
        if order and order.oid is None and order.status in UNACKNOWLEDGED_STATUSES:
            return order if listed.timestamp >= order.changed_ms - 2 * READ_LAG_MS else None
        return order if order and order.oid in (None, listed.oid) else None

    def _build_report(self, update: responses.OrderUpdate) -> Report | None:
        listed, order = update.order, self._find_order(update.order)
        if order is None and self._is_unbooked_outside_close(update):
            self._transactions.expect_close(listed.coin)
        if order is None or order.is_finished:
            return None
        # A trigger that is listed as a plain order has fired, and that update was missed.
        has_fired = order.trigger_px is not None and listed.is_trigger is False
        if update.status == "open" and not has_fired:
            has_changed = order.oid is None or order.status in UNACKNOWLEDGED_STATUSES
            if has_changed and not order.is_immediate:
                return Report(order.market, order.cloid, Status.OPEN, listed.oid)
            return None
        if update.status in ("open", "triggered"):
            has_changed = order.status not in (Status.TRIGGERED, Status.ENDED)
            return (
                Report(order.market, order.cloid, Status.TRIGGERED, listed.oid)
                if has_changed
                else None
            )
        if not (update.is_terminal or self._is_unlisted(order, listed.oid)):
            return None  # an unknown status: the list of open orders decides
        if self._shows_close(order, update.status):
            self._transactions.expect_close(order.market)
        is_rejected = update.status.lower().endswith("rejected")
        filled = ZERO if is_rejected else listed.orig_sz - listed.sz
        if update.status == "filled":
            filled = filled or listed.orig_sz
        if order.is_reduce_only and _may_have_rested(order, update.status):
            filled = order.booked  # the exchange shrinks resting exits, so the sizes prove nothing
        error = update.status if is_rejected else None
        return Report(order.market, order.cloid, Status.ENDED, listed.oid, filled, error)

    def _is_unbooked_outside_close(self, update: responses.OrderUpdate) -> bool:
        account, listed = self._state.account, update.order
        if update.status != "filled" or account.positions.get(listed.coin, ZERO) * listed.sign >= 0:
            return False
        return not any(fill_id.endswith(f":{listed.oid}") for fill_id in account.booked)

    def _is_unlisted(self, order: Order, oid: int) -> bool:
        if order.is_immediate or order.status is Status.ENDED:
            return True
        return oid not in self._listed_oids and self._listed_ms > order.changed_ms + READ_LAG_MS

    def _shows_close(self, order: Order, status: str) -> bool:
        """Return True if a stop that is still required has ended together with its position."""
        is_needed = order.role is Role.STOP and order.status is Status.OPEN
        if not is_needed or order.cancel_requested_ms or status not in _ENDED_WITH_POSITION:
            return False
        position = self._state.account.find_order_position(order.market, order.cloid)
        return bool(position and position.trades.get(order.trade or "", position).held)

    def _list_pending_orders(self) -> list[Order]:
        positions = self._state.account.own_positions.values()
        orders = [order for position in positions for order in position.get_pending_orders()]
        return orders + list_pending_spot_orders(self._state.account.spot_positions)

    @property
    def has_unbooked_fills(self) -> bool:
        """Whether an order has ended with a reported fill that is not booked yet."""
        return any(order.final_size and order.remaining for order in self._list_pending_orders())

    def mark_sent_orders_unknown(self) -> None:
        """Mark in-flight orders as unknown: after a restart, their replies cannot arrive."""
        sent = [order for order in self._list_pending_orders() if order.status is Status.SENT]
        if sent:
            reports = [Report(order.market, order.cloid, Status.UNKNOWN) for order in sent]
            self._event_store.record_event(Reported(reports))

    async def poll_pending_orders(self) -> None:
        """Read by REST the updates and fills that the stream should have delivered by now."""
        now_ms, transactions = self._event_store.clock(), self._transactions
        unsettled = self._list_pending_orders()
        late = [
            order
            for order in unsettled
            if get_abs_elapsed_ms(order.changed_ms, now_ms) >= STREAM_GRACE_MS
        ]
        self._requested_ms = {order.cloid: self._requested_ms.get(order.cloid, 0) for order in late}
        due = [order for order in late if self._is_due(order, now_ms)]
        unbooked = [
            order for order in due if order.status is Status.ENDED and order.final_size is not None
        ]
        unresolved = [order for order in due if order not in unbooked]
        self._requested_ms.update((order.cloid, now_ms) for order in unresolved)
        may_retry = get_abs_elapsed_ms(transactions.fills_read_ms, now_ms) >= MIN_RETRY_DELAY_MS
        is_fill_missing = (
            unbooked or (transactions.misses_fills and may_retry) or self._is_close_overdue(now_ms)
        )
        if is_fill_missing and transactions.can_poll_fills():
            self._requested_ms.update((order.cloid, now_ms) for order in unbooked)
            try:
                await transactions.read_fills()
            except ExchangeError:
                await self.look_up_orders(unresolved)
                raise
            self._drop_unseen_fills(unbooked)
            self._expire_expected_closes()
        await self.look_up_orders(unresolved)

    def _is_close_overdue(self, now_ms: int) -> bool:
        read_ms = self._transactions.fills_read_ms
        return any(
            get_abs_elapsed_ms(expected_ms, now_ms) >= STREAM_GRACE_MS
            and get_abs_elapsed_ms(read_ms, now_ms)
            >= min(
                _get_retry_delay_ms(get_abs_elapsed_ms(expected_ms, now_ms)),
                MAX_CLOSE_RETRY_DELAY_MS,
            )
            for expected_ms in self._state.runtime.unbooked_closes.values()
        )

    def _is_due(self, order: Order, now_ms: int) -> bool:
        if order.status not in (Status.UNKNOWN, Status.TRIGGERED, Status.ENDED):
            return False
        deadline_ms = get_expiry_ms(self._state.runtime, order) + READ_LAG_MS
        is_expired = self._requested_ms[order.cloid] <= deadline_ms < now_ms
        if is_expired and order.status is Status.UNKNOWN:  # this lookup is conclusive
            return True
        wait_ms = _get_retry_delay_ms(now_ms - order.changed_ms)
        return get_abs_elapsed_ms(self._requested_ms[order.cloid], now_ms) >= min(
            wait_ms, READ_LAG_MS
        )

    def _drop_unseen_fills(self, orders: list[Order]) -> None:
        read_ms = min(self._transactions.fills_read_ms, self._state.runtime.confirmed_ms)
        for order in orders:
            limit_ms = UNSEEN_EXIT_FILL_MS if order.is_reduce_only else UNSEEN_ENTRY_FILL_MS
            if not order.is_finished and read_ms - order.changed_ms > limit_ms:
                position = self._state.account.spot_positions.get(order.market)
                if position and order.side < 0:  # or its tokens could be sold again
                    size = min(order.remaining, position.holdings[order.agent].size)
                    self._transactions.spot_fills.book_shortfall(position, size, order.agent)
                self._end_order(order, None)
                if order.role is Role.ENTRY and is_spot_coin(order.market):
                    # Its cost now counts against no budget, and no position check would show it.
                    reason = (
                        f"the exchange filled a buy of {order.market}, and lists no fill for it"
                    )
                    self._event_store.record_event(Halted("gateway", halted=True, reason=reason))
                    self._event_store.raise_alert("unreconciled", reason, order.market)

    def _expire_expected_closes(self) -> None:
        expected_closes, now_ms = self._state.runtime.unbooked_closes, self._event_store.clock()
        for market, expected_ms in list(expected_closes.items()):
            expected_closes[market] = min(expected_ms, now_ms)  # the clock may be set back
            if self._transactions.fills_read_ms - expected_closes[market] > UNSEEN_EXIT_FILL_MS:
                del expected_closes[market]

    async def look_up_orders(self, orders: list[Order]) -> None:
        orders = sorted(orders, key=lambda order: order.role is not Role.STOP)
        for start in range(0, len(orders), MAX_CONCURRENT_LOOKUPS):
            await asyncio.gather(
                *map(self._look_up_order, orders[start : start + MAX_CONCURRENT_LOOKUPS])
            )

    async def _look_up_order(self, order: Order) -> None:
        requested_ms = self._event_store.clock()
        lookup = await self._account_client.read_user_info(
            "orderStatus", responses.OrderLookup, oid=order.oid or order.cloid
        )
        if lookup.order and self._find_order(lookup.order.order) is order:
            self._record_updates([lookup.order])
        elif (
            requested_ms > get_expiry_ms(self._state.runtime, order) + READ_LAG_MS
            and not order.is_finished
        ):
            self._end_order(order, "the exchange has no record of this order")

    def _end_order(self, order: Order, error: str | None) -> None:
        report = Report(order.market, order.cloid, Status.ENDED, None, order.booked, error)
        self._event_store.record_event(Reported([report]), agent=order.agent, market=order.market)

    async def compare_open_orders(
        self, listed: list[responses.OpenOrder], requested_ms: int
    ) -> None:
        """Record the oids in `listed`, and look up each resting order that it lacks."""
        self._record_updates([responses.OrderUpdate(order, "open") for order in listed])
        self._listed_oids, self._listed_ms = {order.oid for order in listed}, requested_ms
        missing, now_ms = [], self._event_store.clock()
        account = self._state.account
        for orders in (
            *(position.orders.values() for position in account.own_positions.values()),
            list_spot_orders(account.spot_positions),
        ):
            for order in orders:
                is_resting = order.status in (Status.OPEN, Status.DORMANT)
                is_newer = requested_ms < order.changed_ms <= now_ms
                if is_resting and not is_newer and order.oid not in self._listed_oids:
                    missing.append(order)
        await self.look_up_orders(missing)
