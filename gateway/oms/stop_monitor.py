"""Runs stop maintenance after every change and on a timer. It never waits for a reply."""

import asyncio
from contextlib import suppress
from functools import partial
from operator import attrgetter

from gateway.common.clock import get_abs_elapsed_ms
from gateway.common.cooperative import iterate_batches
from gateway.exchange.errors import ExchangeError
from gateway.model.changes import Changes
from gateway.model.events import AlgoOrderChanged, Maintained
from gateway.model.order import Order
from gateway.model.position import Position
from gateway.oms.event_store import EventStore
from gateway.oms.order_sender import OrderSender
from gateway.oms.reconciliation.transactions import TransactionProcessor
from gateway.portfolio.position_updater import is_in_retry_backoff
from gateway.protocol.actions import MAX_BATCH, Cancel, OidRef, TwapCancel
from gateway.risk.decision import build_batch
from gateway.risk.stop_maintenance import (
    CANCEL_RETRY_MS,
    MaintenancePass,
    find_obsolete_algo_orders,
    plan_maintenance,
    plan_scheduled_cancel,
)

PENDING_CHECK_SECONDS = 0.1
FULL_CHECK_SECONDS = 5
FILLS_FRESH_MS = 1000
TRADES_PER_BATCH = 5


class StopMonitor:
    def __init__(
        self, event_store: EventStore, sender: OrderSender, transactions: TransactionProcessor
    ) -> None:
        self._event_store, self._sender, self._transactions = event_store, sender, transactions
        self._state = event_store.state
        self._due_markets: dict[str, None] = {}
        self._is_running = False
        self._is_reading_fills = False
        self._fills_tried_ms = 0
        self._markets_cancelling_native: set[str] = set()
        self._unsent_cancels: dict[tuple[str, str], list[Order]] = {}  # by agent and market
        event_store.on_market_changed = self.schedule_check

    def start(self) -> None:
        self._is_running = True
        self._event_store.tasks.spawn(self._run_pending_checks())
        self._event_store.tasks.spawn(self._run_full_checks())

    def schedule_check(self, market: str) -> None:
        if self._is_running and not self._due_markets:
            asyncio.get_running_loop().call_soon(self._check_due_markets)
        if self._is_running:
            self._due_markets[market] = None

    def _check_due_markets(self) -> None:
        due, self._due_markets = self._due_markets, {}
        for market in due:
            self._check_market(market, whole=False)

    def check_all_markets(self) -> None:
        for position in list(self._state.account.own_positions.values()):
            self._check_position(position, whole=True)

    async def _run_full_checks(self) -> None:
        """Check every trade periodically, whether or not it has changed."""
        while True:
            await asyncio.sleep(FULL_CHECK_SECONDS)
            independent = []
            for position in list(self._state.account.own_positions.values()):
                if position.has_shared_stops:  # shared stops are checked together
                    self._check_position(position, whole=True)
                else:
                    independent.append(position)
            async for position, ids in iterate_batches(
                independent, attrgetter("trades"), TRADES_PER_BATCH
            ):
                position.dirty_trade_ids.update(
                    (trade.id, None) for trade in position.get_open_trades(ids)
                )
                self._check_market(position.market, whole=False)

    async def _run_pending_checks(self) -> None:
        was_stopped = None
        while True:
            account, now_ms = self._state.account, self._event_store.clock()
            for agent in [
                agent for agent, due_ms in account.cancel_all_ms.items() if due_ms <= now_ms
            ]:
                changes = plan_scheduled_cancel(self._state, agent)
                self._event_store.record_event(
                    Maintained(["scheduled cancel"], changes), agent=agent
                )
            is_stopped = account.halted or account.locked
            if is_stopped != was_stopped:
                was_stopped = is_stopped
                self.check_all_markets()
            for position in list(account.own_positions.values()):
                if position.pending_cloids or position.dirty_trade_ids:
                    self._check_position(position, whole=False)
                if (
                    find_obsolete_algo_orders(position)
                    and position.market not in self._markets_cancelling_native
                ):
                    self._markets_cancelling_native.add(position.market)
                    self._event_store.tasks.spawn(self._cancel_native_orders(position))
            await asyncio.sleep(PENDING_CHECK_SECONDS)

    async def _cancel_native_orders(self, position: Position) -> None:
        asset = self._state.markets.by_name[position.market].asset
        tags = {"market": position.market}
        try:
            for native_id, native_order in [
                (native_id, position.algo_orders[native_id])
                for native_id in find_obsolete_algo_orders(position)
            ]:
                self._event_store.record_event(
                    Maintained([f"exit {native_id} is cancelled"], Changes()), **tags
                )
                action = (
                    TwapCancel(asset, native_id)
                    if native_order.is_twap
                    else Cancel([OidRef(asset, native_id)])
                )
                if (await self._sender.forward_action(action, urgent=True, **tags)).error:
                    await asyncio.sleep(CANCEL_RETRY_MS / 1000)
                else:
                    self._event_store.record_event(
                        AlgoOrderChanged(position.market, native_id, is_gone=True), **tags
                    )
        finally:
            self._markets_cancelling_native.remove(position.market)

    def _check_market(self, market: str, *, whole: bool) -> None:
        for position in self._state.account.list_positions(market):
            self._check_position(position, whole=whole)

    def _check_position(self, position: Position, *, whole: bool) -> None:
        market = position.market
        if (
            position.is_empty
            or market not in self._state.markets.by_name
            or self._event_store.tasks.is_closed
        ):
            return
        try:
            now_ms = self._event_store.clock()
            maintenance = plan_maintenance(self._state, position, now_ms, is_full_pass=whole)
            # A trade remains dirty while it waits for a retry.
            retrying_ids = [
                trade.id
                for trade in maintenance.trades
                if is_in_retry_backoff(trade, now_ms) or maintenance.alerts
            ]
            if maintenance.alerts and not self._ensure_fresh_fills():
                maintenance = plan_maintenance(
                    self._state, position, now_ms, is_full_pass=whole, can_close_unprotected=False
                )
            position.dirty_trade_ids = dict.fromkeys(retrying_ids)
            self._apply_maintenance(maintenance)
        except Exception:  # a failure in one market must not affect the others
            self._event_store.log.exception("stop_monitor_failed", market=market)

    def _ensure_fresh_fills(self) -> bool:
        """Return False, and start a read, if fills are stale: a stop's fill may be missing."""
        read_ms = max(self._fills_tried_ms, self._transactions.fills_read_ms)
        if get_abs_elapsed_ms(read_ms, self._event_store.clock()) <= FILLS_FRESH_MS:
            return True
        if not self._is_reading_fills:
            self._is_reading_fills = True
            self._event_store.tasks.spawn(self._read_fills())
        return False

    async def _read_fills(self) -> None:
        with suppress(ExchangeError, TimeoutError):
            async with asyncio.timeout(FILLS_FRESH_MS / 1000):
                await self._transactions.read_fills()
        self._is_reading_fills, self._fills_tried_ms = False, self._event_store.clock()
        self.check_all_markets()

    def _apply_maintenance(self, maintenance: MaintenancePass) -> None:
        changes, position, event_store = (
            maintenance.changes,
            maintenance.position,
            self._event_store,
        )
        if not (changes.orders or changes.cancel or changes.cancel_now):
            return
        tags = {"agent": position.agent, "market": position.market}
        cancelled = [position.orders[cloid] for _, cloid in changes.cancel_now]
        event_store.record_event(Maintained(maintenance.reasons, changes), **tags)
        for alarm in maintenance.alerts:
            event_store.raise_alert("unprotected_position", alarm, position.market)
        closes = [order for order in changes.orders if order.is_immediate]
        resting = [order for order in changes.orders if not order.is_immediate]
        for orders in (*_split_into_batches(resting), *_split_into_batches(closes)):
            event_store.tasks.spawn(
                self._sender.place_batch(build_batch(self._state, orders), **tags)
            )
        if cancelled:
            key = position.agent, position.market
            if key not in self._unsent_cancels:
                event_store.tasks.spawn(self._send_cancels(*key))
            self._unsent_cancels.setdefault(key, []).extend(cancelled)

    async def _send_cancels(self, agent: str, market: str) -> None:
        """Both sides of `market` are checked before this task starts, so they share an action."""
        first, *others = _split_into_batches(self._unsent_cancels.pop((agent, market)))
        cancel_orders = partial(self._sender.cancel_orders, agent=agent, market=market)
        for orders in others:
            self._event_store.tasks.spawn(cancel_orders(orders))
        await cancel_orders(first)


def _split_into_batches(orders: list[Order]) -> list[list[Order]]:
    return [orders[start : start + MAX_BATCH] for start in range(0, len(orders), MAX_BATCH)]
