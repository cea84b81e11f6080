"""Compares an account reading with local state, and updates the peak and the lockout.

The local state includes every fill, funding payment and transfer. A reading that it cannot explain
changes nothing: it only blocks entries until a later one matches.
"""

from collections.abc import Iterator
from decimal import Decimal
from enum import Enum, auto

from gateway.common.clock import MINUTE_MS, get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.model.account import MAX_QUOTE_AGE_MS, Leverage
from gateway.model.events import LeverageSet, Rebased, Valued
from gateway.model.policy import Policy
from gateway.model.rejection import format_usd
from gateway.oms.event_store import EventStore
from gateway.oms.reconciliation.account_client import UNIFIED, AccountReading
from gateway.oms.reconciliation.order_tracker import READ_LAG_MS
from gateway.oms.reconciliation.transactions import TransactionProcessor
from gateway.portfolio.limits import get_drawdown_pct
from gateway.protocol.actions import format_number

ROUNDING_USD = Decimal("0.05")
UNIFIED_NOISE = Decimal("0.002")  # of the notional: the spot balance is read a moment later
SMALL_DRIFT, SMALL_DRIFT_USD = Decimal("0.005"), Decimal(2)
SAMPLE_MS = 5 * MINUTE_MS
MAX_BOOKED_IDS = 2000
NEAR_LOCKOUT = Decimal("0.75")


class Agreement(Enum):
    CURRENT = auto()
    LAGGING = auto()  # matches a recent local state
    BEFORE_SPOT_FILL = auto()  # its cash and the current holdings do not add up to the equity
    BEFORE_TRANSFER = auto()
    NONE = auto()


def get_tolerance_usd(reading: AccountReading) -> Decimal:
    if reading.mode != UNIFIED:
        return ROUNDING_USD
    notional_usd = sum(position.position_value for position in reading.positions.values())
    return ROUNDING_USD + UNIFIED_NOISE * notional_usd


class BalanceReconciler:
    def __init__(self, event_store: EventStore, transactions: TransactionProcessor) -> None:
        self._event_store, self._transactions, self._state = (
            event_store,
            transactions,
            event_store.state,
        )
        self._sampled_ms = self._checked_time_ms = 0
        self._drifting_since_ms: int | None = None

    def is_small_drift(self, drift_usd: Decimal) -> bool:
        return abs(drift_usd) <= max(SMALL_DRIFT_USD, SMALL_DRIFT * self._state.get_equity_usd())

    def iterate_drifts(self, reading: AccountReading) -> Iterator[tuple[Decimal, Agreement]]:
        """Yield the cash drift against each recent local state that has `reading`'s positions.

        The current state comes first. A reading can lag by up to `READ_LAG_MS`.
        """
        account, sizes = self._state.account, reading.sizes
        positions, cash_usd, result = dict(account.positions), account.cash_usd, Agreement.CURRENT
        changes = reversed(self._transactions.recent_changes)
        while True:
            if positions == sizes:
                yield reading.cash_usd - cash_usd, result
            change = next(changes, None)
            if change is None or change.booked_ms < reading.requested_ms - READ_LAG_MS:
                return
            cash_usd -= change.cash_usd
            if change.market:
                positions[change.market] = positions.get(change.market, ZERO) - change.size
                if not positions[change.market]:
                    del positions[change.market]
            if change.is_transfer or result is Agreement.BEFORE_TRANSFER:
                result = Agreement.BEFORE_TRANSFER
            elif change.is_spot_fill or result is Agreement.BEFORE_SPOT_FILL:
                result = Agreement.BEFORE_SPOT_FILL
            else:
                result = Agreement.LAGGING

    def compare_reading(self, reading: AccountReading) -> Agreement:
        tolerance_usd = get_tolerance_usd(reading)
        for drift_usd, result in self.iterate_drifts(reading):
            if abs(drift_usd) <= tolerance_usd:
                return result
        return Agreement.NONE

    def get_unreconciled_reason(self, reading: AccountReading) -> str | None:
        """Return the unreconciled reason for a mismatched `reading`; None for a small drift."""
        account, now_ms = self._state.account, self._event_store.clock()
        for market in sorted({*account.positions, *reading.positions}):
            booked, exchange_size = (
                account.positions.get(market, ZERO),
                reading.sizes.get(market, ZERO),
            )
            if booked != exchange_size:
                prefix = f"the exchange shows {format_number(exchange_size)} {market}"
                return f"{prefix}, and the fills add up to {format_number(booked)}"
        drift_usd = reading.cash_usd - account.cash_usd
        if not self.is_small_drift(drift_usd):
            self._drifting_since_ms = None
            return (
                f"equity differs by {format_usd(drift_usd)} from what fills and transfers explain"
            )
        self._drifting_since_ms = self._drifting_since_ms or now_ms
        # A rebase would discard a provisional debit, whose ledger row must still arrive.
        may_rebase = not (reading.is_pushed or account.provisional_debit_usd)
        if may_rebase and now_ms - self._drifting_since_ms > 2 * READ_LAG_MS:
            self.rebase_account(reading, f"a drift of {format_usd(drift_usd)}", account.peak_usd)
        return None

    def rebase_account(
        self,
        reading: AccountReading,
        reason: str,
        peak_usd: Decimal,
        booked: dict[str, int] | None = None,
    ) -> None:
        """Set local state to `reading`. With `booked` (the rows it includes), restart history."""
        state = self._state
        event = Rebased(reason, reading.mode, reading.cash_usd, peak_usd, reading.sizes)
        event.marks = reading.marks | {
            market: state.get_position_mark(market) for market in state.account.positions
        }
        event.time_ms = self._checked_time_ms = reading.time_ms
        if booked is not None:
            event.booked_from_ms, event.booked = reading.time_ms, booked
        self._event_store.record_event(event)
        self._state.runtime.dex_equity_usd = reading.dex_equity_usd
        self._transactions.recent_changes.clear()
        self._drifting_since_ms = None

    def accept_reading(self, reading: AccountReading, agreement: Agreement, policy: Policy) -> None:
        self._drifting_since_ms = None
        if reading.is_pushed and reading.time_ms < self._checked_time_ms:
            return  # the peak may have moved since
        self._state.runtime.dex_equity_usd = reading.dex_equity_usd
        self._checked_time_ms = reading.time_ms
        if agreement in (Agreement.CURRENT, Agreement.LAGGING) and not self._awaits_spot_quote():
            self._check_drawdown(reading, policy)
        if agreement is Agreement.CURRENT:
            self._update_margin(reading)

    def _awaits_spot_quote(self) -> bool:
        """After a start, a holding's stored price must neither raise the peak nor lock out."""
        state = self._state
        uptime_ms = get_abs_elapsed_ms(state.runtime.started_ms, self._event_store.clock())
        return uptime_ms < MAX_QUOTE_AGE_MS and any(
            position.size and name not in state.markets.quotes
            for name, position in state.account.spot_positions.items()
        )

    def _check_drawdown(self, reading: AccountReading, policy: Policy) -> None:
        account, now_ms, equity_usd = (
            self._state.account,
            self._event_store.clock(),
            reading.equity_usd + self._state.get_holdings_usd(),
        )
        drawdown, limit = get_drawdown_pct(account.peak_usd, equity_usd), policy.max_drawdown_pct
        triggers_lockout = drawdown >= limit and not account.locked and not reading.is_pushed
        is_extreme = equity_usd > account.peak_usd or drawdown > account.deepest_drawdown_pct
        is_due = now_ms - self._sampled_ms >= SAMPLE_MS or len(account.booked) > MAX_BOOKED_IDS
        was_near = account.deepest_drawdown_pct >= limit * NEAR_LOCKOUT
        if triggers_lockout or is_extreme or is_due:
            self._sampled_ms = now_ms
            if equity_usd > account.peak_usd:
                self._state.runtime.peak_raised_ms = now_ms
            # A missed row may yet explain a provisional debit, or be an unrecorded spot buy.
            may_miss_rows = self._transactions.is_catching_up or self._transactions.misses_history
            from_ms = reading.time_ms - 2 * READ_LAG_MS
            from_ms = 0 if account.provisional_debit_usd or may_miss_rows else from_ms
            event = Valued(equity_usd, from_ms, triggers_lockout)
            event.marks = {
                market: mark
                for market, mark in reading.marks.items()
                if market in account.positions
            }
            for name, position in account.spot_positions.items():
                # A missed spot fill does not show in a standard account's equity.
                confirmed_ms = self._state.runtime.spot_confirmed_ms
                event.booked_from_ms = min(from_ms, max(0, confirmed_ms - 2 * READ_LAG_MS))
                if not self._state.list_unquoted_buys(name):
                    event.spot_marks[name] = self._state.get_spot_mark(position)
            self._event_store.record_event(event)
        text = (
            f"equity is {format_usd(equity_usd)}, {drawdown:.1f}% "
            f"below its peak; the limit is {limit}%"
        )
        if triggers_lockout:
            self._event_store.raise_alert("lockout", f"{text}. Entries are locked out.")
        elif drawdown >= limit * NEAR_LOCKOUT and not was_near:
            self._event_store.raise_alert("nearing_lockout", text)

    def _update_margin(self, reading: AccountReading) -> None:
        account, health, now_ms = (
            self._state.account,
            self._state.runtime,
            self._event_store.clock(),
        )
        for market, position in reading.positions.items():
            tracked_position, recorded = (
                account.own_positions.get(market),
                account.leverage.get(market),
            )
            is_recent = (
                tracked_position
                and get_abs_elapsed_ms(tracked_position.margin_changed_ms, now_ms) < READ_LAG_MS
            )
            if is_recent or market in health.leverage_changing:
                continue
            value, is_cross = position.leverage.value, position.leverage.is_cross
            if recorded is None or (recorded.value, recorded.is_cross) != (value, is_cross):
                self._event_store.record_event(
                    LeverageSet(market, Leverage(value, is_cross)), market=market
                )
            health.leverage_known.add(market)
            if tracked_position is None or not tracked_position.held:
                continue
            if position.leverage.raw_usd is not None:
                tracked_position.raw_usd = (
                    position.leverage.raw_usd * tracked_position.held / abs(position.szi)
                )
            price, stop_px = position.liquidation_px, tracked_position.loosest_px
            if price and stop_px and tracked_position.side * (stop_px - price) <= 0:
                text = (
                    f"liquidation at {price:.6g} comes before the stop at {format_number(stop_px)}"
                )
                self._event_store.raise_alert("liquidation_inside_stop", text, market)
