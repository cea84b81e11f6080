"""Compares the exchange's open orders with local state, from pushes or, as a fallback, REST."""

import asyncio
from collections.abc import Callable

from gateway.common.clock import MINUTE_MS, get_abs_elapsed_ms
from gateway.exchange.errors import RequestRejectedError
from gateway.exchange.rate_limiter import is_reading_for_exit
from gateway.model.instrument import get_dex_name
from gateway.model.policy import Policy
from gateway.oms.event_store import EventStore
from gateway.oms.reconciliation.account_client import AccountClient
from gateway.oms.reconciliation.account_stream import AccountStream
from gateway.oms.reconciliation.dex_discovery import DexDiscovery
from gateway.oms.reconciliation.external_orders import ExternalOrders
from gateway.oms.reconciliation.order_tracker import OrderTracker
from gateway.oms.reconciliation.orphan_recovery import OrphanRecovery
from gateway.oms.unrecorded_intervals import MAX_ACTION_DELAY_MS
from gateway.protocol import responses

PUSH_LAG_MS = 1000  # an order that changed later is not expected in a push
POLL_MS = 5000  # while the stream is down, if callers' share of the weight allows it
UNPUSHED_POLL_MS = 30_000  # while `orderUpdates` works and `openOrders` does not
MAX_POLL_MS = MINUTE_MS
RESERVE_INTERVAL_MS = 15_000  # more frequent reads from the reserve would starve reconciliation


class OrderCheck:
    def __init__(
        self,
        event_store: EventStore,
        client: AccountClient,
        pushes: AccountStream,
        dexes: DexDiscovery,
        tracker: OrderTracker,
        orphans: OrphanRecovery,
        policy: Callable[[], Policy],
    ) -> None:
        self._state, self._clock = event_store.state, event_store.clock
        self._account_client, self._pushes, self._dexes = client, pushes, dexes
        self._tracker, self._orphans, self._policy = tracker, orphans, policy
        self._external = ExternalOrders(event_store, orphans)
        self._lock = asyncio.Lock()
        self._checked_ms = self._polled_ms = self._reserve_used_ms = 0
        self._checked_version: int | None = None
        self._former_dexes: set[str] = set()  # where the previous process may have left orphans

    def start(self) -> None:
        orders = self._state.account.iterate_orders()
        self._former_dexes = {get_dex_name(order.market) for order in orders}

    def _list_dexes(self) -> list[str]:
        is_settled = self._checked_ms > self._state.runtime.started_ms + 2 * MAX_ACTION_DELAY_MS
        if is_settled and not self._orphans.has_orphaned_orders:
            self._former_dexes.clear()
        return sorted({*self._dexes.list_dexes_with_trades(), *self._former_dexes})

    def has_pushes(self) -> bool:
        dexes = self._list_dexes()
        for dex in dexes:
            self._pushes.subscribe_to_orders(dex)
        return all(dex in self._pushes.orders for dex in dexes)

    async def check_if_due(self, *, is_stream_up: bool) -> None:
        now_ms = self._clock()
        is_old = get_abs_elapsed_ms(self._checked_ms, now_ms) >= POLL_MS
        if not self.has_pushes():
            await self._poll_if_due(now_ms, is_stream_up=is_stream_up)
        elif self._pushes.orders_version != self._checked_version or is_old:
            async with self._lock:
                if not await self._check_pushes(PUSH_LAG_MS) and is_old:
                    await self._read_orders(urgent=True)

    async def check_after_reconnect(self) -> None:
        async with self._lock:
            self._checked_version = None
            if not await self._check_pushes(0):
                await self._read_orders(urgent=True)

    async def read_orders(self, *, urgent: bool = True) -> None:
        async with self._lock:
            await self._read_orders(urgent=urgent)

    async def _poll_if_due(self, now_ms: int, *, is_stream_up: bool) -> None:
        account, dex_count = self._state.account, len(self._list_dexes())
        period_ms = MAX_POLL_MS
        if self._orphans.has_orphaned_orders:
            period_ms = POLL_MS
        elif account.own_positions or account.external_positions:
            period_ms = UNPUSHED_POLL_MS if is_stream_up else POLL_MS
        if (
            get_abs_elapsed_ms(max(self._checked_ms, self._polled_ms), now_ms)
            < period_ms * dex_count
        ):
            return
        is_overdue = get_abs_elapsed_ms(self._checked_ms, now_ms) >= MAX_POLL_MS * dex_count
        urgent = is_stream_up or is_overdue
        try:
            await self.read_orders(urgent=urgent)
        except RequestRejectedError:
            if urgent:
                raise
            self._polled_ms = now_ms

    async def _check_pushes(self, lag_ms: int) -> bool:
        """Return False if REST must be read instead."""
        if not self.has_pushes():
            return False
        pushes = [self._pushes.orders[dex] for dex in self._list_dexes()]
        listed = [order for push in pushes for order in push.value]
        version, now_ms = self._pushes.orders_version, self._clock()
        as_of_ms = min(push.received_ms for push in pushes) - lag_ms if lag_ms else now_ms
        if version != self._checked_version:
            await self._tracker.compare_open_orders(listed, as_of_ms)
            self._checked_version = version
        if self._needs_recovery(listed, as_of_ms):
            return False
        await self._external.review_orders(listed, self._policy(), as_of_ms)
        self._checked_ms = now_ms
        return True

    def _needs_recovery(self, listed: list[responses.OpenOrder], as_of_ms: int) -> bool:
        """Recovery acts on orders missing from a list, so it needs REST rather than a push."""
        has_orphans = any(self._orphans.is_orphaned(order, as_of_ms) for order in listed)
        return has_orphans or self._has_lost_position()

    def _has_lost_position(self) -> bool:
        return any(
            outside.lost_cloid for outside in self._state.account.external_positions.values()
        )

    async def _read_orders(self, *, urgent: bool) -> None:
        """An agent cannot close a position whose record was lost, until this read recovers it."""
        is_due = get_abs_elapsed_ms(self._reserve_used_ms, self._clock()) >= RESERVE_INTERVAL_MS
        if is_needed := is_due and self._has_lost_position():
            self._reserve_used_ms = self._clock()
        with is_reading_for_exit.set(is_needed or is_reading_for_exit.get()):
            await self._read_and_review_orders(urgent=urgent or is_needed)

    async def _read_and_review_orders(self, *, urgent: bool) -> None:
        requested_ms = self._clock()
        listed = await self._account_client.read_open_orders(self._list_dexes(), urgent=urgent)
        await self._tracker.compare_open_orders(listed, requested_ms)
        if self._state.account.mode:
            await self._external.review_orders(listed, self._policy(), requested_ms)
        self._checked_ms = requested_ms
