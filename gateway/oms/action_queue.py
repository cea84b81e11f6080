"""Queues stops and exits while the address's action allowance is exhausted.

The exchange then accepts one action per interval, so the queue leaves as one batch per interval.
"""

import asyncio
from collections.abc import Awaitable, Callable
from decimal import Decimal

from msgspec import Struct

from gateway.model.instrument import is_spot_coin
from gateway.model.order import Order, Role
from gateway.model.rejection import Code, Refusal
from gateway.oms.event_store import EventStore
from gateway.oms.results import ActionResult, ItemResult
from gateway.oms.tags import Tags
from gateway.protocol.actions import MAX_BATCH
from gateway.risk.allowance import THROTTLE_INTERVAL_MS

QUEUE_TIMEOUT_MS = 22_000  # two intervals
SALE_QUEUE_TIMEOUT_MS = 14_000  # a spot sale expires sooner; see `SALE_LIFE_MS`
INTERVAL_MS = THROTTLE_INTERVAL_MS + 100  # with a margin for clock drift
EXHAUSTED = (
    "the address's action allowance is exhausted, so the exchange accepts one action every "
    f"{THROTTLE_INTERVAL_MS // 1000} seconds"
)
_TIMED_OUT = Refusal(Code.EXCHANGE_ERROR, f"not sent: {EXHAUSTED}; send it again")
_CANCELLED = Refusal(Code.EXCHANGE_ERROR, "not sent: it was cancelled while it was queued")

Placement = tuple[ActionResult, list[ItemResult]]  # with one result for each order


class _QueuedOrder(Struct, eq=False):
    order: Order
    tags: Tags
    decided_ms: int
    result: asyncio.Future[tuple[ActionResult, ItemResult]]


def _rank_order(queued: _QueuedOrder) -> tuple[bool, bool, Decimal]:
    """Rank closes before stops, and larger ones first: they earn the most actions."""
    order = queued.order
    return not order.is_immediate, order.role is not Role.STOP, -order.size * order.level


class ActionQueue:
    def __init__(
        self,
        event_store: EventStore,
        send_orders: Callable[[list[Order], int, Tags], Awaitable[ActionResult]],
        record_placement: Callable[[list[Order], ActionResult, Tags], Placement],
    ) -> None:
        self._event_store = event_store
        self._send_orders = send_orders
        self._record_placement = record_placement
        self._health = event_store.state.runtime
        self._queue: list[_QueuedOrder] = []
        self.is_active = False  # whether any order is queued, or in flight from the queue
        self._is_confirmed = False  # whether the exchange has throttled an action
        self._accepted_ms = self._attempted_ms = event_store.clock()
        self._is_batching = True

    def is_exhausted(self, item_count: int) -> bool:
        actions_left = self._health.actions_left
        return actions_left is not None and actions_left < item_count

    def record_outcome(self, outcome: ActionResult) -> None:
        """Call for every sent action, because each may restart the throttle interval."""
        self._attempted_ms = self._event_store.clock()
        if outcome.is_throttled:
            self._is_confirmed = True
        else:
            self._accepted_ms = self._attempted_ms
            self._is_confirmed &= self.is_exhausted(1)

    async def place_orders(self, orders: list[Order], decided_ms: int, tags: Tags) -> Placement:
        loop = asyncio.get_running_loop()
        queued = [_QueuedOrder(order, tags, decided_ms, loop.create_future()) for order in orders]
        self._queue += queued
        if not self.is_active:
            self.is_active = True
            self._event_store.tasks.spawn(self._drain_queue())
        results = await asyncio.gather(*(item.result for item in queued))
        outcome = min(
            (outcome for outcome, _ in results), key=lambda result: result.error is not None
        )
        return outcome, [status for _, status in results]

    async def _drain_queue(self) -> None:
        try:
            await asyncio.sleep(0)  # let other markets' closes join the batch
            due_ms = self._accepted_ms + INTERVAL_MS if self._is_confirmed else 0
            while self._queue:
                await self._wait_for_interval(due_ms)
                self._drop_obsolete()
                if self._queue:
                    due_ms = await self._send_next()
        finally:
            self.is_active, self._is_batching = False, True
            queue, self._queue = self._queue, []
            for queued in queue:
                queued.result.cancel()

    async def _wait_for_interval(self, due_ms: int) -> None:
        wait_ms = min(due_ms - self._event_store.clock(), INTERVAL_MS)
        if wait_ms > 0:
            await self._event_store.condition.wait_until(
                lambda: not self.is_exhausted(1), wait_ms / 1000
            )

    def _drop_obsolete(self) -> None:
        now_ms = self._event_store.clock()
        for queued in list(self._queue):
            is_sale = is_spot_coin(queued.order.market)
            timeout_ms = SALE_QUEUE_TIMEOUT_MS if is_sale else QUEUE_TIMEOUT_MS
            if queued.order.cancel_requested_ms:
                self._complete_orders([queued], ActionResult(0, error=_CANCELLED), queued.tags)
            elif now_ms - queued.decided_ms > timeout_ms:
                self._complete_orders([queued], ActionResult(0, error=_TIMED_OUT), queued.tags)

    async def _send_next(self) -> int:
        """Send one action, and return the time at which the next is due."""
        now_ms = self._event_store.clock()
        is_interval_over = now_ms - self._accepted_ms >= THROTTLE_INTERVAL_MS
        is_interval_idle = now_ms - self._attempted_ms >= THROTTLE_INTERVAL_MS
        limit, actions_left = MAX_BATCH if self._is_batching else 1, self._health.actions_left
        if actions_left and actions_left >= 1 and not (is_interval_idle and self._is_batching):
            limit = min(MAX_BATCH, int(actions_left))
        batch = sorted(self._queue, key=_rank_order)[:limit]
        tags = batch[0].tags if all(queued.tags == batch[0].tags for queued in batch) else {}
        decided_ms = min(queued.decided_ms for queued in batch)
        outcome = await self._send_orders([queued.order for queued in batch], decided_ms, tags)
        if not outcome.is_throttled:
            self._complete_orders(batch, outcome, tags)
        elif not is_interval_over:
            return self._accepted_ms + INTERVAL_MS
        elif len(batch) > 1 and is_interval_idle:
            # Whether a throttled address may send a batch is undocumented.
            self._is_batching = False
            return 0
        return self._attempted_ms + INTERVAL_MS

    def _complete_orders(
        self, batch: list[_QueuedOrder], outcome: ActionResult, tags: Tags
    ) -> None:
        _, statuses = self._record_placement([queued.order for queued in batch], outcome, tags)
        for queued, status in zip(batch, statuses, strict=True):
            self._queue.remove(queued)
            if not queued.result.done():
                queued.result.set_result((outcome, status))
