"""Compares the exchange's positions and balance with local state, and explains differences."""

import asyncio
from collections.abc import Callable
from decimal import Decimal

from gateway.common.backoff import Backoff
from gateway.common.clock import MINUTE_MS, get_abs_elapsed_ms
from gateway.exchange.errors import ExchangeError
from gateway.model.changes import Changes
from gateway.model.events import Maintained
from gateway.model.order import Status
from gateway.model.policy import Policy
from gateway.oms.event_store import EventStore
from gateway.oms.reconciliation.account_client import STANDARD, UNIFIED, AccountReading
from gateway.oms.reconciliation.account_stream import AccountStream
from gateway.oms.reconciliation.account_terms import AccountTerms
from gateway.oms.reconciliation.dex_discovery import DexDiscovery
from gateway.oms.reconciliation.order_tracker import READ_LAG_MS, STREAM_GRACE_MS
from gateway.oms.reconciliation.provisional_debits import ProvisionalDebits
from gateway.oms.reconciliation.transactions import HISTORY_LAG_MS, TransactionProcessor
from gateway.oms.reconciliation.valuation import ROUNDING_USD, Agreement, BalanceReconciler
from gateway.portfolio.limits import get_drawdown_pct
from gateway.portfolio.reducer import scale_peak_usd

FULL_SEARCH_AFTER_MS = 4000  # of backoff, when positions differ: until then only fills are read
MAX_REBASE_READS = 3
CONFIRMING_READS = 2  # accepting a reading that lacks a position removes its stop
UNREAD_FILL_TIMEOUT_MS = 5000
NO_FUNDS = (
    "the account holds no funds for perpetuals; "
    "if Hyperliquid shows some, choose the standard or the unified account mode there"
)


class BalanceCheck:
    def __init__(
        self,
        event_store: EventStore,
        pushes: AccountStream,
        dexes: DexDiscovery,
        terms: AccountTerms,
        transactions: TransactionProcessor,
        policy: Callable[[], Policy],
    ) -> None:
        self._state, self._clock, self._policy = event_store.state, event_store.clock, policy
        self._pushes, self._dexes, self._terms, self._transactions = (
            pushes,
            dexes,
            terms,
            transactions,
        )
        self._balance_reconciler = BalanceReconciler(event_store, transactions)
        self.debits = ProvisionalDebits(event_store, transactions, self._balance_reconciler)
        self.on_reading: Callable[[AccountReading], None] = lambda reading: None
        self.is_unexplained = False  # the last reading disagreed with the local state
        self._fill_searches = Backoff(500, MINUTE_MS)
        self._full_searches = Backoff(4000, 4 * MINUTE_MS, factor=4)
        self._event_store = event_store
        self._grown_ms: dict[str, int] = {}  # since when a position has exceeded its fills
        self._searched_sizes: dict[str, Decimal] | None = None
        self._spot_looked_unified: bool | None = None

    @property
    def _mode(self) -> str:
        return self._terms.mode or self._state.account.mode or STANDARD

    def detect_mode_change(self) -> None:
        """Invalidate the cached mode if the pushed spot state has changed its shape."""
        if self._pushes.spot:
            looks_unified = bool(self._pushes.spot.value.token_to_available_after_maintenance)
            if self._spot_looked_unified not in (None, looks_unified):
                self._terms.mode = None
            self._spot_looked_unified = looks_unified

    def get_pushed_reading(self) -> AccountReading | None:
        states, spot = self._pushes.states, self._pushes.spot
        if states is None or not self._pushes.is_fresh(states):
            return None
        reading = self._dexes.combine_pushed(self._mode, states.value, spot.value if spot else None)
        if reading:
            reading.requested_ms = states.received_ms
        return reading

    async def read_account(self, *, urgent: bool = True) -> AccountReading:
        requested_ms = self._clock()
        reading = await self._dexes.read_account(
            self._mode, self._transactions.funded_dexes, urgent=urgent
        )
        reading.requested_ms = requested_ms
        return reading

    def is_conclusive(self, pushed: AccountReading) -> bool:
        """Return True if `pushed` needs no REST read. A push never initialises or locks out."""
        account = self._state.account
        if pushed.mode != account.mode or _get_unusable_reason(pushed, self._clock()):
            return False
        equity_usd = pushed.equity_usd + self._state.get_holdings_usd()
        drawdown = get_drawdown_pct(account.peak_usd, equity_usd)
        if drawdown >= self._policy().max_drawdown_pct and not account.locked:
            return False
        return self._matches_state(pushed) or self._is_pairing_noise(pushed)

    def _matches_state(self, reading: AccountReading) -> bool:
        return self._balance_reconciler.compare_reading(reading) is not Agreement.NONE

    def _is_pairing_noise(self, reading: AccountReading) -> bool:
        """Return True for drift from a unified balance and positions pushed at different marks."""
        account = self._state.account
        if not reading.is_pushed or reading.mode != UNIFIED or reading.sizes != account.positions:
            return False
        return self._balance_reconciler.is_small_drift(reading.cash_usd - account.cash_usd)

    async def check_reading(self, reading: AccountReading) -> str | None:
        """Return the reason why the account is unreconciled, or None."""
        account, balance_reconciler = self._state.account, self._balance_reconciler
        self.on_reading(reading)
        if account.mode is None:
            return await self._initialise_account(reading)
        await self._transactions.book_queued_rows_if_complete(reading.sizes)
        is_noise = self._is_pairing_noise(reading) and not self.is_unexplained
        if not (self._matches_state(reading) or is_noise):
            was_unexplained, self.is_unexplained = self.is_unexplained, True
            try:
                reading = await self._search_history(reading, was_unexplained=was_unexplained)
            finally:
                self._cancel_entries_with_unread_fills(reading)
        await self._transactions.book_queued_rows()
        if reason := _get_unusable_reason(reading, self._clock()):
            self.debits.reset()
            return reason
        agreement = balance_reconciler.compare_reading(reading)
        is_new_mode = reading.mode != account.mode
        if is_new_mode and reading.equity_usd and reading.sizes == account.positions:
            if not reading.is_pushed:
                reason = f"the account became {reading.mode}"
                balance_reconciler.rebase_account(
                    reading, reason, self._get_scaled_peak_usd(reading)
                )
        elif agreement is not Agreement.NONE:
            balance_reconciler.accept_reading(reading, agreement, self._policy())
        elif self._is_explained_by_empty_dex(reading):
            reason = "a dex that was read as empty holds funds"
            balance_reconciler.rebase_account(reading, reason, self._get_scaled_peak_usd(reading))
        elif not is_noise:
            return balance_reconciler.get_unreconciled_reason(reading)
        self.is_unexplained, self._grown_ms = False, {}
        self.debits.reset()
        self.reset_backoff()
        return await self.debits.get_overdue_reason(reading)

    def _is_explained_by_empty_dex(self, reading: AccountReading) -> bool:
        """Return True if the surplus is the balance of dexes that the last accepted read lacked."""
        account, accepted_usd = self._state.account, self._state.runtime.dex_equity_usd
        if reading.is_pushed or reading.sizes != account.positions or not accepted_usd:
            return False
        found_usd = sum(
            usd for dex, usd in reading.dex_equity_usd.items() if not accepted_usd.get(dex)
        )
        surplus_usd = reading.cash_usd - account.cash_usd
        return found_usd > 0 and abs(surplus_usd - found_usd) <= ROUNDING_USD

    def _cancel_entries_with_unread_fills(self, reading: AccountReading) -> None:
        """Cancel each entry whose partial fill cannot be read, and therefore has no stop.

        The stop monitor covers the whole entry before it cancels, which needs no read.
        """
        account, now_ms = self._state.account, self._clock()
        grown = [
            position
            for market, size in reading.sizes.items()
            for position in account.list_positions(market)
            if position.side * (size - account.positions.get(market, 0)) > 0
        ]
        self._grown_ms = {
            position.market: self._grown_ms.get(position.market, now_ms) for position in grown
        }
        for position in grown:
            entries = filter(None, map(position.get_entry, position.trades.values()))
            resting = [
                order
                for order in entries
                if order.status is Status.OPEN and not order.cancel_requested_ms
            ]
            if (
                resting
                and get_abs_elapsed_ms(self._grown_ms[position.market], now_ms)
                >= UNREAD_FILL_TIMEOUT_MS
            ):
                changes = Changes(cancel=[(position.market, order.cloid) for order in resting])
                event = Maintained(["entry cancelled: its fills cannot be read"], changes)
                self._event_store.record_event(event, agent=position.agent, market=position.market)

    def reset_backoff(self) -> None:
        self._fill_searches.reset()
        self._full_searches.reset()

    def _get_scaled_peak_usd(self, reading: AccountReading) -> Decimal:
        """Return the peak that preserves the drawdown percentage at `reading`'s balance."""
        account, after_usd = (
            self._state.account,
            reading.equity_usd + self._state.get_holdings_usd(),
        )
        if reading.sizes == account.positions:
            before_usd = after_usd - reading.cash_usd + account.cash_usd
            return scale_peak_usd(account.peak_usd, before_usd, after_usd)
        # Fills are missing, so a shortfall may be a trading loss.
        before_usd = min(self._state.get_equity_usd(), after_usd)
        return scale_peak_usd(account.peak_usd, before_usd, after_usd)

    async def _search_history(
        self, reading: AccountReading, *, was_unexplained: bool
    ) -> AccountReading:
        """Read what may explain `reading`, cheapest first, and with backoff."""
        await asyncio.sleep(STREAM_GRACE_MS / 1000)
        await self._transactions.book_queued_rows_if_complete(reading.sizes)
        if self._matches_state(reading):
            return reading
        if not was_unexplained and self._may_be_torn(reading):
            reading = await self._read_again()
            await self._transactions.book_queued_rows_if_complete(reading.sizes)
            if self._matches_state(reading):
                return reading
        if self.debits.track_candidate(reading):
            return await self._verify_debit(reading)
        if reading.sizes != self._state.account.positions and self._state.runtime.confirmed_ms:
            await self._search_fills(reading)
            if self._matches_state(reading) or self._fill_searches.delay_ms < FULL_SEARCH_AFTER_MS:
                return reading
        if self._full_searches.is_due(self._clock()):
            await self._transactions.read_all()
            self._full_searches.record_attempt(self._clock())
            if not self._matches_state(reading):
                self._terms.mode = None  # should this read fail, only it is repeated
                await self._terms.read_mode()
        if self._matches_state(reading):
            return reading
        has_unread_dexes = not self._pushes.is_fresh(self._pushes.states)
        if (has_unread_dexes and self._dexes.schedule_scan()) or reading.mode != self._mode:
            return await self._read_again()
        return reading

    def _may_be_torn(self, reading: AccountReading) -> bool:
        """Return True if a fill may have come between the requests that make up `reading`."""
        has_parts = reading.mode == UNIFIED or len(reading.dex_equity_usd) > 1
        changes = self._transactions.recent_changes
        is_overlapped = bool(changes) and changes[-1].booked_ms >= reading.requested_ms
        return has_parts and is_overlapped and not reading.is_pushed

    async def _read_again(self) -> AccountReading:
        reading = await self.read_account()
        self.on_reading(reading)
        return reading

    async def _search_fills(self, reading: AccountReading) -> None:
        if reading.sizes != self._searched_sizes:
            self._searched_sizes = reading.sizes
            self._fill_searches.delay_ms = min(self._fill_searches.delay_ms, 500)
        if self._fill_searches.is_due(self._clock()) and self._transactions.can_poll_fills():
            await self._transactions.read_fills()
            self._fill_searches.record_attempt(self._clock())

    async def _verify_debit(self, reading: AccountReading) -> AccountReading:
        """Book a stable debit, unless a mode change or funds on an unread dex explain it."""
        if not self.debits.is_stable:
            return reading
        spot = self._pushes.spot
        has_same_mode = self._spot_looked_unified == (reading.mode == UNIFIED)
        is_spot_recent = (
            spot and get_abs_elapsed_ms(spot.received_ms, self._clock()) <= self.debits.age_ms
        )
        if not (self._terms.mode and has_same_mode and is_spot_recent):
            await self._terms.read_mode()
        is_partial = not self._pushes.is_fresh(self._pushes.states) and self._dexes.schedule_scan()
        if is_partial or reading.mode != self._mode:
            reading = await self._read_again()
        if not _get_unusable_reason(reading, self._clock()):
            await self.debits.book_candidate(reading)
        return reading

    async def _initialise_account(self, reading: AccountReading) -> str | None:
        reason = _get_unusable_reason(reading, self._clock())
        if reason is None and reading.equity_usd <= 0:
            reason = NO_FUNDS
        if reason is None:
            if reading.is_pushed:
                raise ExchangeError("the account's balance cannot be read")
            await self._rebase_on_reading(reading, "first read", reading.equity_usd)
        elif self._full_searches.is_due(self._clock()):
            self._full_searches.record_attempt(self._clock())
            self._full_searches.delay_ms = min(self._full_searches.delay_ms, MINUTE_MS)
            self._terms.mode = None
            if not self._pushes.is_fresh(self._pushes.states):
                self._dexes.schedule_scan()
        return reason

    async def _rebase_on_reading(
        self, reading: AccountReading, reason: str, peak_usd: Decimal
    ) -> None:
        booked = await self._transactions.get_row_times_at(reading.time_ms)
        self._balance_reconciler.rebase_account(reading, reason, peak_usd, booked)
        await self._transactions.book_queued_rows()

    async def _read_between_transactions(self) -> AccountReading:
        """Return a reading whose fills are booked, and that follows every booked row.

        A rebase skips the fills before it. A reading may lack a row of its own millisecond.
        """
        for _ in range(MAX_REBASE_READS):
            reading = await self.read_account()
            await asyncio.sleep(HISTORY_LAG_MS / 1000)
            await self._transactions.read_fills()
            if max(self._state.account.booked.values(), default=0) < reading.time_ms:
                return reading
        raise ExchangeError(f"a fill or transfer followed each of {MAX_REBASE_READS} reads")

    async def _confirm_positions(self, reading: AccountReading) -> None:
        """Raise `ExchangeError` unless other readings have the same positions as `reading`."""
        booked_count = len(self._state.account.booked)
        others = [await self.read_account() for _ in range(CONFIRMING_READS)]
        others += filter(None, [self.get_pushed_reading()])
        has_changed = len(self._state.account.booked) != booked_count
        if has_changed or any(other.sizes != reading.sizes for other in others):
            raise ExchangeError("the exchange's readings of the positions disagree; try again")

    async def accept_exchange(self, by: str) -> None:
        """Rebase on the exchange's values if they differ, preserving the drawdown."""
        if not (self.is_unexplained or self.debits.is_overdue):
            return
        reading = await self._read_between_transactions()
        is_unexplained = self.is_unexplained and not self._matches_state(reading)
        # A balance of zero is the common bad read, and accepting it would remove every stop.
        is_emptied = self.debits.has_emptied_dex(reading)
        is_usable = not (is_emptied or _get_unusable_reason(reading, self._clock()))
        if is_usable and (is_unexplained or self.debits.is_overdue):
            if reading.sizes != self._state.account.positions:
                await self._confirm_positions(reading)
            self.on_reading(reading)
            await self._rebase_on_reading(
                reading, f"accepted by {by}", self._get_scaled_peak_usd(reading)
            )


def _get_unusable_reason(reading: AccountReading, now_ms: int) -> str | None:
    if reading.mode not in (STANDARD, UNIFIED):
        return f"an account in {reading.mode} mode cannot be valued; use a standard or unified one"
    if now_ms - reading.time_ms > 2 * READ_LAG_MS:
        seconds = (now_ms - reading.time_ms) // 1000
        return f"the exchange's data is {seconds} seconds old, or this machine's clock is ahead"
    return None
