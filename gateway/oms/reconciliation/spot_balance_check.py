"""Compares pushed token balances with the holdings, and reads the fills behind a difference."""

from contextlib import suppress
from decimal import Decimal

from gateway.common.clock import get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.exchange.errors import ExchangeError
from gateway.model.holding import list_pending_spot_orders
from gateway.model.order import Status
from gateway.oms.event_store import EventStore
from gateway.oms.reconciliation.account_client import AccountClient
from gateway.oms.reconciliation.account_stream import AccountStream
from gateway.oms.reconciliation.order_check import PUSH_LAG_MS
from gateway.oms.reconciliation.order_tracker import READ_LAG_MS
from gateway.oms.reconciliation.spot_fills import MAX_RECENT_BALANCES
from gateway.oms.reconciliation.transactions import HISTORY_LAG_MS, TransactionProcessor
from gateway.protocol.responses import SpotState

# The ages of a difference at which fills are read. After the second read a surplus is accepted as
# the owner's. After the third a shortfall is booked.
READ_AGES_MS = (HISTORY_LAG_MS, READ_LAG_MS, 3 * READ_LAG_MS)


class SpotBalanceCheck:
    def __init__(
        self,
        event_store: EventStore,
        client: AccountClient,
        pushes: AccountStream,
        transactions: TransactionProcessor,
    ) -> None:
        self._event_store, self._state = event_store, event_store.state
        self._account_client, self._pushes, self._transactions = client, pushes, transactions
        self._fills = transactions.spot_fills
        self._differences: dict[str, Decimal] = {}  # unexplained balances, by market
        self._difference_ms = self._failed_ms = self._read_count = 0

    async def check_balances(self) -> None:
        push, account, now_ms = self._pushes.spot, self._state.account, self._event_store.clock()
        if push is None or not self._pushes.is_fresh(push) or account.mode is None:
            return
        is_after_fills = get_abs_elapsed_ms(self._fills.booked_ms, push.received_ms) > PUSH_LAG_MS
        is_after_fills &= not push.received_ms < self._fills.booked_ms <= now_ms
        balances = self._get_balances(push.value)
        if is_after_fills:
            self._store_idle_balances(balances)
        differences = {
            name: balance
            for name in {*account.spot_positions, *self._fills.gap_markets}
            if not self._is_explained(name, balance := balances.get(name, ZERO), is_after_fills)
        }
        if differences.keys() - self._differences.keys() or (
            is_after_fills and differences != self._differences and self._read_count
        ):
            self._difference_ms, self._read_count = now_ms, 0
        self._differences = differences
        pending = list_pending_spot_orders(account.spot_positions)
        if differences:
            with suppress(ExchangeError):  # the next tick retries
                await self._explain_differences(now_ms)
        elif not any(order.status is Status.ENDED for order in pending):
            self._state.runtime.spot_confirmed_ms = push.received_ms

    def _get_balances(self, spot_state: SpotState) -> dict[str, Decimal]:
        """Return the balances of the listed markets, by market name."""
        totals = {balance.coin: balance.total for balance in spot_state.balances}
        return {
            name: totals[market.token]
            for name, market in self._state.markets.spot_by_name.items()
            if market.token in totals
        }

    def _store_idle_balances(self, balances: dict[str, Decimal]) -> None:
        """Store the balance from which the first fill in each market without a holding starts."""
        in_use = {*self._state.account.spot_positions, *self._fills.gap_markets}
        for name in {*balances, *self._fills.balances} - in_use:
            self._fills.balances.pop(name, None)
            if name in balances:
                self._fills.balances[name].append(balances[name])

    def _is_explained(self, name: str, balance: Decimal, is_after_fills: bool) -> bool:
        recent, position = self._fills.balances[name], self._state.account.spot_positions.get(name)
        if name in self._fills.gap_markets:
            return False
        if not recent:  # no fill since the start, so only an empty market is known to be complete
            return not balance and not (position and position.size)
        if not is_after_fills:
            return balance in recent or (not balance and len(recent) < MAX_RECENT_BALANCES)
        return balance == recent[-1] and (position is None or balance >= position.size)

    async def _explain_differences(self, now_ms: int) -> None:
        age_ms = get_abs_elapsed_ms(self._difference_ms, now_ms)
        transactions, fills = self._transactions, self._fills
        if age_ms < READ_AGES_MS[self._read_count] or transactions.is_catching_up:
            return
        if not (transactions.can_poll_fills() and self._account_client.has_spare_weight()):
            return
        if get_abs_elapsed_ms(self._failed_ms, now_ms) < READ_LAG_MS:
            return
        booked_ms, self._read_count = fills.booked_ms, self._read_count + 1
        try:
            await transactions.read_fills()
        except ExchangeError:
            self._failed_ms, self._read_count = now_ms, self._read_count - 1
            raise
        read_count = self._read_count
        if read_count == len(READ_AGES_MS):
            self._difference_ms, self._read_count = now_ms, 0
        if read_count > 1:
            fills.gap_markets -= self._differences.keys()
        if read_count > 1 and fills.booked_ms == booked_ms:
            for name, balance in self._differences.items():
                fills.balances[name].append(balance)
            if read_count == len(READ_AGES_MS):
                await self._book_shortfalls()

    async def _book_shortfalls(self) -> None:
        """Confirm by REST. An empty reply is the common bad read, so it confirms nothing."""
        booked_ms, markets = self._fills.booked_ms, self._state.markets
        spot_state = await self._account_client.read_user_info("spotClearinghouseState", SpotState)
        if not spot_state.balances or self._fills.booked_ms != booked_ms:
            return
        balances = self._get_balances(spot_state)
        for name, balance in self._differences.items():
            position = self._state.account.spot_positions.get(name)
            # Without a listing, a pair's token is unknown. An unlisted outcome has settled.
            is_known = name in markets.spot_by_name or (
                name.startswith("#") and all(b.coin != f"+{name[1:]}" for b in spot_state.balances)
            )
            is_confirmed = is_known and balances.get(name, ZERO) == balance
            if position and is_confirmed:
                # The order tracker books the sales that were reported as filled.
                sales = [order for order in position.list_orders(side=-1) if order.final_size]
                shortfall = position.size - balance - sum(sale.remaining for sale in sales)
                if shortfall > 0:
                    self._fills.book_shortfall(position, shortfall)
