"""Holds back spot sales after a start, until the previous process's unrecorded sales are booked.

A sale is signed even if its record cannot be stored, and no start can prove that none was lost. The
exchange has no reduce-only order in these markets, so a second sale of the same tokens would take
the owner's or another agent's.
"""

import asyncio
from collections.abc import Iterable

from gateway.exchange.errors import ExchangeError
from gateway.exchange.rate_limiter import is_reading_for_exit
from gateway.oms.event_store import EventStore
from gateway.oms.order_sender import UNSYNCED_SALE_LIFE_MS
from gateway.oms.reconciliation.order_check import OrderCheck
from gateway.oms.reconciliation.orphan_recovery import OrphanRecovery
from gateway.oms.reconciliation.transactions import HISTORY_LAG_MS, TransactionProcessor
from gateway.protocol.actions import WireOrder

FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 3, 12  # a read that fails still has a weight of 20
WAIT_TIMEOUT_SECONDS = 12  # for a request; then it is refused with `market_busy`


class SpotSaleRecovery:
    def __init__(
        self,
        event_store: EventStore,
        orders: OrderCheck,
        orphans: OrphanRecovery,
        transactions: TransactionProcessor,
    ) -> None:
        self._event_store, self._state = event_store, event_store.state
        self._orders, self._orphans, self._transactions = orders, orphans, transactions
        self._markets = self._state.runtime.unverified_spot_markets
        self._listed_time = 0.0  # the loop's time from which reads list every unrecorded sale
        self._retry_seconds = FIRST_RETRY_SECONDS
        transactions.spot_fills.on_lost_buy = self._verify_market

    def start(self) -> None:
        """Call before any request is decided."""
        delay_ms = UNSYNCED_SALE_LIFE_MS + HISTORY_LAG_MS
        self._listed_time = asyncio.get_running_loop().time() + delay_ms / 1000
        for market in self._state.account.spot_positions:
            self._verify_market(market)

    async def wait_for_recovery(self, wires: Iterable[WireOrder]) -> bool:
        """Return True if a sale in `wires` was held back, and no longer is."""
        listed = (self._state.markets.spot_by_asset.get(w.asset) for w in wires if not w.is_buy)
        names = {market.name for market in listed if market} & self._markets
        return bool(names) and await self._event_store.condition.wait_until(
            lambda: names.isdisjoint(self._markets), WAIT_TIMEOUT_SECONDS
        )

    def _verify_market(self, market: str) -> None:
        if not self._markets:
            self._event_store.tasks.spawn(self._run())
        self._markets.add(market)

    async def _run(self) -> None:
        await asyncio.sleep(self._listed_time - asyncio.get_running_loop().time())
        while self._markets:
            try:
                with is_reading_for_exit.set(True):
                    self._markets -= await self._read_exchange()
            except ExchangeError as error:
                self._event_store.log.info("read_failed", error=str(error))
            except Exception:  # the loop must survive any exception
                self._event_store.log.exception("spot_sale_recovery_failed")
            self._event_store.condition.notify_waiters()
            if self._markets:
                await self._wait_for_retry()

    async def _wait_for_retry(self) -> None:
        await asyncio.sleep(self._retry_seconds)
        self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)

    async def _read_exchange(self) -> set[str]:
        """Return the markets in which no unrecorded order rests, with their fills booked."""
        await self._orders.read_orders()  # this cancels the unrecorded orders that it finds
        resting_markets = self._orphans.orphaned_markets
        await asyncio.sleep(HISTORY_LAG_MS / 1000)  # an order may have filled just before that read
        while True:
            try:
                await self._transactions.read_fills()
            except ExchangeError:
                await self._wait_for_retry()
            else:
                return self._markets - resting_markets
