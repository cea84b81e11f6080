"""Books a withdrawal provisionally, since its ledger row comes about 4 minutes after the debit.

A debit counts as one only if it is stable, the positions agree, and the history shows nothing that
explains it. The ledger row settles it. If the balance returns instead, the booking is reversed.
"""

from collections import deque
from contextlib import suppress
from decimal import Decimal

from gateway.common.backoff import Backoff
from gateway.common.clock import MINUTE_MS, get_abs_elapsed_ms
from gateway.exchange.errors import RequestRejectedError
from gateway.model.rejection import format_usd
from gateway.oms.event_store import EventStore
from gateway.oms.reconciliation.account_client import UNIFIED, AccountReading
from gateway.oms.reconciliation.transactions import TransactionProcessor
from gateway.oms.reconciliation.valuation import Agreement, BalanceReconciler, get_tolerance_usd

MIN_WITHDRAWAL_USD = Decimal(1)  # the exchange's fee
STABLE_MS = 4000  # history reads lag by several seconds
MAX_CANDIDATES = 16
LEDGER_ROW_TIMEOUT_MS = 15 * MINUTE_MS


class ProvisionalDebits:
    def __init__(
        self,
        event_store: EventStore,
        transactions: TransactionProcessor,
        balance_reconciler: BalanceReconciler,
    ) -> None:
        self._state, self._clock = event_store.state, event_store.clock
        self._transactions, self._balance_reconciler = transactions, balance_reconciler
        self.seen_ms: int | None = None  # when the current candidate was first read
        self._drift_usd = Decimal(0)
        # Time and drift since the last reset. A transfer in transit changes the drift briefly.
        self._candidates: deque[tuple[int, Decimal]] = deque(maxlen=MAX_CANDIDATES)
        self._overdue_reads = Backoff(MINUTE_MS, LEDGER_ROW_TIMEOUT_MS)

    @property
    def age_ms(self) -> int:
        return 0 if self.seen_ms is None else get_abs_elapsed_ms(self.seen_ms, self._clock())

    @property
    def is_stable(self) -> bool:
        return self.age_ms >= STABLE_MS

    @property
    def is_overdue(self) -> bool:
        account = self._state.account
        age_ms = self._clock() - account.provisional_debit_ms
        return account.provisional_debit_usd > 0 and age_ms >= LEDGER_ROW_TIMEOUT_MS

    def track_candidate(self, reading: AccountReading) -> bool:
        """Return True if `reading` differs from local state by a withdrawal or its reversal."""
        account, tolerance_usd = self._state.account, get_tolerance_usd(reading)
        drifts_usd = [
            drift_usd
            for drift_usd, agreement in self._balance_reconciler.iterate_drifts(reading)
            if agreement is not Agreement.BEFORE_TRANSFER
        ]
        if not drifts_usd:  # a fill is in transit, which says nothing about the candidate
            if self.age_ms > 2 * STABLE_MS:
                self.reset()
            return False
        drift_usd = min(drifts_usd, key=lambda usd: abs(usd - self._drift_usd))
        change_usd = drift_usd - self._drift_usd
        # A unified account's balance and positions are pushed at different marks.
        is_noisy = reading.is_pushed and reading.mode == UNIFIED and self.seen_ms is not None
        if is_noisy and self._balance_reconciler.is_small_drift(change_usd):
            drift_usd = self._drift_usd
        elif self.seen_ms is None or abs(change_usd) > tolerance_usd:
            drift_usd = drifts_usd[0]
            self.seen_ms = self._record_candidate(drift_usd, tolerance_usd)
        self._drift_usd = drift_usd
        is_debit = drift_usd < -max(tolerance_usd, MIN_WITHDRAWAL_USD)
        is_reversal = tolerance_usd < drift_usd <= account.provisional_debit_usd + tolerance_usd
        if reading.mode != account.mode or self.has_emptied_dex(reading):
            self.reset()
        elif not (is_debit or is_reversal):
            self.seen_ms = None
        return self.seen_ms is not None

    def _record_candidate(self, drift_usd: Decimal, tolerance_usd: Decimal) -> int:
        """Return when `drift_usd` was first read."""
        self._candidates.append((self._clock(), drift_usd))
        return next(ms for ms, usd in self._candidates if abs(usd - drift_usd) <= tolerance_usd)

    def reset(self) -> None:
        self.seen_ms = None
        self._candidates.clear()

    def has_emptied_dex(self, reading: AccountReading) -> bool:
        """Return True if a balance has dropped to exactly zero, which is the common bad read."""
        previous_usd = self._state.runtime.dex_equity_usd
        dexes = reading.dex_equity_usd.items()
        return reading.equity_usd <= 0 or any(
            previous_usd.get(dex) and not equity_usd for dex, equity_usd in dexes
        )

    async def book_candidate(self, reading: AccountReading) -> None:
        """Book the stable candidate, unless the history explains it."""
        transactions = self._transactions
        if not transactions.has_snapshot_since(self.seen_ms or 0):
            await transactions.read_fills()
            with suppress(RequestRejectedError):  # a row that is found later corrects the booking
                await transactions.read_payments(urgent=False)
        if self._balance_reconciler.compare_reading(reading) is not Agreement.NONE:
            self.reset()
        elif self.track_candidate(reading) and self.is_stable:
            drift_usd = min(self._drift_usd, self._state.account.provisional_debit_usd)
            equity_usd = reading.equity_usd + self._state.get_holdings_usd()
            transactions.book_provisional(drift_usd, reading.time_ms, equity_usd - drift_usd)
            self.reset()

    async def get_overdue_reason(self, reading: AccountReading) -> str | None:
        """Return the unreconciled reason if a provisional debit is overdue for its ledger row."""
        if not self.is_overdue:
            self._overdue_reads.reset()
            return None
        if self._overdue_reads.is_due(self._clock()):
            await self._transactions.read_all()
            self._overdue_reads.record_attempt(self._clock())
        account, debit_usd = self._state.account, self._state.account.provisional_debit_usd
        if not self.is_overdue:
            return None
        if not self._balance_reconciler.is_small_drift(debit_usd):
            minutes = LEDGER_ROW_TIMEOUT_MS // MINUTE_MS
            return f"a debit of {format_usd(debit_usd)} has had no ledger row for {minutes} minutes"
        if reading.sizes == account.positions:  # it was no withdrawal, so it counts as a loss
            self._balance_reconciler.rebase_account(
                reading, f"a drift of {format_usd(-debit_usd)}", account.peak_usd + debit_usd
            )
        return None
