"""Reconciles the local account state with the exchange.

The stream drives it, and costs no request weight. REST is a slow audit, the confirmation of a
difference, and the fallback while the stream is down.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from decimal import Decimal
from itertools import cycle

from gateway.common.backoff import Backoff
from gateway.common.clock import MINUTE_MS, get_abs_elapsed_ms
from gateway.exchange.errors import ExchangeError
from gateway.exchange.interface import ExchangeClient
from gateway.model.policy import Policy
from gateway.oms.event_store import EventStore
from gateway.oms.order_sender import OrderSender
from gateway.oms.reconciliation.account_client import AccountClient, AccountReading
from gateway.oms.reconciliation.account_stream import AccountStream
from gateway.oms.reconciliation.account_terms import AccountTerms
from gateway.oms.reconciliation.balance_check import BalanceCheck
from gateway.oms.reconciliation.dex_discovery import DexDiscovery
from gateway.oms.reconciliation.leverage_monitor import LeverageMonitor
from gateway.oms.reconciliation.order_check import OrderCheck
from gateway.oms.reconciliation.order_tracker import CHANNELS, OrderTracker
from gateway.oms.reconciliation.orphan_recovery import OrphanRecovery
from gateway.oms.reconciliation.spot_balance_check import SpotBalanceCheck
from gateway.oms.reconciliation.spot_sale_recovery import SpotSaleRecovery
from gateway.oms.reconciliation.transactions import SNAPSHOT_TIMEOUT_SECONDS, TransactionProcessor

UNBOOKED_FILL_TIMEOUT_SECONDS = 8
TICK_SECONDS = 0.1
FIRST_RETRY_MS, MAX_RETRY_MS, MAX_ORDERS_RETRY_MS = 200, 4000, 30_000
RETRY_MS_PER_WEIGHT = 1000
LEVERAGE_REVIEW_SECONDS = 1
MIN_READ_INTERVAL_MS = 500
BALANCE_AUDIT_MS = 15_000
UNPUSHED_POLL_MS = 5000
STREAM_DOWN_POLL_MS = 2000  # if callers' share of the weight allows it
AUDIT_INTERVAL_MS = 75_000  # between reads of 20 weight, so that no minute has two
STREAM_DOWN = "the exchange's stream is down"


class Reconciler:
    def __init__(
        self,
        event_store: EventStore,
        sender: OrderSender,
        client: ExchangeClient,
        address: str,
        policy: Callable[[], Policy],
    ) -> None:
        self._event_store, self._sender = event_store, sender
        self._state, self._clock = event_store.state, event_store.clock
        self._account_client = account_client = AccountClient(client, address)
        self.transactions = transactions = TransactionProcessor(event_store, account_client)
        self.tracker = OrderTracker(event_store, account_client, transactions)
        self.orphans = OrphanRecovery(event_store, sender, transactions)
        self.stream = client.create_stream(address)
        self.stream.listeners.append(self.tracker.on_frame)
        self.stream.state_listeners.append(self._on_stream)
        for channel in CHANNELS:
            self.stream.subscribe({"type": channel, "user": address})
        self.pushes = pushes = AccountStream(event_store, self.stream, address)
        self.spot_balances = SpotBalanceCheck(event_store, account_client, pushes, transactions)
        self._leverage = LeverageMonitor(event_store, self.stream, address)
        self._dexes = dexes = DexDiscovery(event_store, account_client)
        self._terms = AccountTerms(event_store, sender, account_client)
        self._orders = OrderCheck(
            event_store, account_client, pushes, dexes, self.tracker, self.orphans, policy
        )
        self.spot_sales = SpotSaleRecovery(event_store, self._orders, self.orphans, transactions)
        self.read_allowance = self._terms.read_allowance
        self._balance = BalanceCheck(event_store, pushes, dexes, self._terms, transactions, policy)
        self._balance.on_reading = self._on_reading
        self._lock = asyncio.Lock()
        self._has_missed_events = True
        self._checked_pushes: tuple[object, object] = (None, None)
        self._unexplained_sizes: dict[str, Decimal] | None = None  # of the last reading
        self._read_attempt_ms = self._read_success_ms = 0
        self._repeated_reads = Backoff(MIN_READ_INTERVAL_MS, BALANCE_AUDIT_MS)
        self._lockout_reads = Backoff(MIN_READ_INTERVAL_MS, UNPUSHED_POLL_MS)
        self._is_lockout_suspected = False
        self._retries: list[Backoff] = []
        self._audit_offset_ms = int(address, 16) % AUDIT_INTERVAL_MS  # staggers accounts

    @property
    def can_accept_exchange(self) -> bool:
        is_unexplained = self._balance.is_unexplained and not self._has_missed_events
        return is_unexplained or self._balance.debits.is_overdue

    def _on_stream(self, is_up: bool) -> None:
        self._has_missed_events = True
        self._state.runtime.unreconciled_reason = (
            "catching up after a reconnect" if is_up else STREAM_DOWN
        )
        self.transactions.on_stream_state(is_up)
        if is_up:
            for retries in self._retries:
                retries.reset()
        self._event_store.condition.notify_waiters()

    def _on_reading(self, reading: AccountReading) -> None:
        self.orphans.positions = reading.positions
        self._unexplained_sizes = (
            None if reading.sizes == self._state.account.positions else reading.sizes
        )
        if not reading.is_pushed:
            self._sender.clock_behind_ms = max(0, reading.time_ms - self._clock())

    def start(self) -> None:
        spawn = self._event_store.tasks.spawn
        self._orders.start()
        spawn(self.stream.run())
        spawn(self._repeat_step(self.tracker.poll_pending_orders, MAX_RETRY_MS))
        spawn(self._repeat_step(self._check_account_if_due, MAX_RETRY_MS))
        spawn(self._repeat_step(self._check_orders_if_due, MAX_ORDERS_RETRY_MS))
        self.spot_sales.start()
        spawn(self._run_audits())
        spawn(self._review_leverage())

    async def _repeat_step(self, step: Callable[[], Awaitable[None]], max_retry_ms: int) -> None:
        retries = Backoff(FIRST_RETRY_MS, max_retry_ms)
        self._retries.append(retries)
        lacked_weight, failed_kind = False, ""  # when the step last failed
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if lacked_weight and self._account_client.has_spare_weight():
                retries.delay_ms, lacked_weight = min(retries.delay_ms, MAX_RETRY_MS), False
            if not retries.is_due(self._clock()):
                continue
            spent_weight = self._account_client.spent_weight
            if not await self._try_step(step):
                # A step that resumes fails at a later read each time, and wastes nothing.
                previous_kind, failed_kind = failed_kind, self._account_client.last_requested_kind
                is_persistent = retries.delay_ms >= MAX_RETRY_MS and failed_kind == previous_kind
                lacked_weight = not self._account_client.has_spare_weight()
                retries.record_attempt(self._clock())
                if is_persistent:  # a step that fails half way must not hold the budget at its cap
                    wasted_ms = (
                        self._account_client.spent_weight - spent_weight
                    ) * RETRY_MS_PER_WEIGHT
                    retries.delay_ms = max(retries.delay_ms, min(wasted_ms, MINUTE_MS))
            elif get_abs_elapsed_ms(retries.attempt_ms, self._clock()) > 2 * retries.delay_ms:
                retries.reset()

    async def _try_step(self, step: Callable[[], Awaitable[None]]) -> bool:
        try:
            await step()
        except ExchangeError as error:
            self._event_store.log.info("read_failed", error=str(error))
            return False
        except Exception:  # the loop must survive any exception
            self._event_store.log.exception("reconcile_failed")
            return False
        return True

    async def _review_leverage(self) -> None:
        while True:
            await asyncio.sleep(LEVERAGE_REVIEW_SECONDS)
            self._leverage.review_settings()

    async def _run_audits(self) -> None:
        terms, orders = self._terms, self.read_orders
        common = (orders, terms.read_allowance, orders)
        await asyncio.sleep(self._audit_offset_ms / 1000)
        for audit in cycle((*common, terms.read_fee_rate, *common, terms.read_mode)):
            await asyncio.sleep(AUDIT_INTERVAL_MS / 1000)
            await self._try_step(audit)

    async def _check_orders_if_due(self) -> None:
        is_up = self.stream.up
        if self._state.account.mode and not (is_up and self.transactions.is_catching_up):
            await self._orders.check_if_due(is_stream_up=is_up)

    async def _check_account_if_due(self) -> None:
        now_ms, pushes, is_up = self._clock(), self.pushes, self.stream.up
        if not is_up and self.stream.problem:
            self._state.runtime.unreconciled_reason = self.stream.problem
        is_push_new = pushes.is_fresh(pushes.states) and (
            pushes.states is not self._checked_pushes[0]
            or pushes.spot is not self._checked_pushes[1]
        )
        if is_up and self._has_missed_events:
            await self._check_account(must_read=False)
        elif self._is_read_required(now_ms):
            await self._check_account(must_read=True)
        elif get_abs_elapsed_ms(self._read_attempt_ms, now_ms) >= self._get_poll_interval_ms():
            await self._check_account(must_read=True, urgent=is_up or self._is_poll_overdue(now_ms))
        elif is_push_new or self._has_booked_missed_fills():
            await self._check_account(must_read=False)

    def _has_booked_missed_fills(self) -> bool:
        """Return True, once, if the positions now equal those of an unexplained reading."""
        if self._unexplained_sizes != self._state.account.positions:
            return False
        self._unexplained_sizes = None
        return self._balance.is_unexplained

    def _is_read_required(self, now_ms: int) -> bool:
        if get_abs_elapsed_ms(self._read_attempt_ms, now_ms) < MIN_READ_INTERVAL_MS:
            return False
        if self._is_lockout_suspected and self._lockout_reads.is_due(now_ms):
            self._is_lockout_suspected = False
            self._lockout_reads.record_attempt(now_ms)
            return True
        balance, transactions = self._balance, self.transactions
        if self._state.account.mode and (transactions.has_queued_rows or balance.debits.is_stable):
            return True
        is_unsettled = balance.is_unexplained or self._state.account.mode is None
        return is_unsettled and self._repeated_reads.is_due(now_ms)

    def _get_poll_interval_ms(self) -> int:
        if not self.stream.up:
            return STREAM_DOWN_POLL_MS
        if not self.pushes.is_fresh(self.pushes.states):
            return UNPUSHED_POLL_MS
        return BALANCE_AUDIT_MS * max(1, self._dexes.used_count // 2)

    def _is_poll_overdue(self, now_ms: int) -> bool:
        """Return True if a poll may use reserved weight: a resting entry can fill unprotected."""
        has_entries = any(
            position.pending for position in self._state.account.own_positions.values()
        )
        return get_abs_elapsed_ms(self._read_success_ms, now_ms) >= UNPUSHED_POLL_MS * (
            2 - has_entries
        )

    def suspect_lockout(self, *, is_suspected: bool) -> None:
        self._is_lockout_suspected = is_suspected
        if not is_suspected:
            self._lockout_reads.reset()

    async def read_all(self) -> None:
        self._balance.reset_backoff()
        await self.read_account()
        await self.read_orders()

    async def read_orders(self) -> None:
        await self._orders.read_orders()

    async def read_account(self) -> None:
        await self._check_account(must_read=True)

    async def _check_account(self, *, must_read: bool, urgent: bool = True) -> None:
        async with self._lock:
            has_missed, self._has_missed_events = self._has_missed_events, not self.stream.up
            try:
                if self.stream.up:
                    await self._catch_up(has_missed=has_missed)
                reason, requested_ms = await self._check_balance(must_read=must_read, urgent=urgent)
                if has_missed and self.stream.up and self._state.account.mode:
                    await self._orders.check_after_reconnect()
            except BaseException:
                self._has_missed_events |= has_missed
                raise
            self._update_status(reason, requested_ms)

    async def _catch_up(self, *, has_missed: bool) -> None:
        def has_snapshots() -> bool:
            has_states = self.pushes.states and self.pushes.spot and self._orders.has_pushes()
            return bool(has_states) and not self.transactions.is_catching_up

        if has_missed:
            await self._event_store.condition.wait_until(
                has_snapshots, SNAPSHOT_TIMEOUT_SECONDS + TICK_SECONDS
            )
        if (
            self.transactions.misses_history
            and self._state.account.mode
            and not self._misses_fills()
        ):
            try:
                await self.transactions.read_all()
            except ExchangeError:
                # A missed payment shows in the balance, and the next check resumes the read.
                if not self.transactions.has_read_missed_fills:
                    raise

    def _misses_fills(self) -> bool:
        """Return True if fills are missing; they are read before weight is spent on payments."""
        pushed = self._state.runtime.confirmed_ms and self._balance.get_pushed_reading()
        return bool(pushed and pushed.sizes != self._state.account.positions)

    async def _check_balance(self, *, must_read: bool, urgent: bool) -> tuple[str | None, int]:
        balance = self._balance
        balance.detect_mode_change()
        try:
            await self._terms.read_missing()
        except ExchangeError:
            if self._state.account.mode:  # missed fills are booked without the terms
                with suppress(ExchangeError):
                    await balance.check_reading(
                        await self._get_reading(must_read=False, urgent=urgent)
                    )
            raise
        reading = await self._get_reading(must_read=must_read, urgent=urgent)
        try:
            reason = await balance.check_reading(reading)
        except ExchangeError as error:
            positions = (
                self._state.account.own_positions.values()
            )  # an entry in flight counts as filled
            if balance.is_unexplained and not any(
                position.has_entry_in_flight() for position in positions
            ):
                text = (
                    f"the account differs from the books, and its history cannot be read: {error}"
                )
                self._state.runtime.unreconciled_reason = text
            raise
        if not balance.is_unexplained and self._state.account.mode:
            self._repeated_reads.reset()
        return reason, reading.requested_ms

    async def _get_reading(self, *, must_read: bool, urgent: bool) -> AccountReading:
        """Return the pushed state if it is conclusive or REST fails, else a REST reading."""
        balance = self._balance
        self._checked_pushes = (self.pushes.states, self.pushes.spot)
        pushed = balance.get_pushed_reading()
        if pushed and not must_read:
            # Only a push that changes the reconciliation status is confirmed immediately.
            is_conclusive = balance.is_conclusive(pushed)
            if is_conclusive and not balance.is_unexplained:
                return pushed
            is_known_mismatch = balance.is_unexplained or pushed.equity_usd <= 0
            if not is_conclusive and is_known_mismatch and self._state.runtime.unreconciled_reason:
                return pushed
        self._read_attempt_ms = self._clock()
        self._repeated_reads.record_attempt(self._read_attempt_ms)
        try:
            reading = await balance.read_account(urgent=urgent)
        except ExchangeError:
            if pushed := balance.get_pushed_reading():
                return pushed
            raise
        self._read_success_ms = reading.requested_ms
        return reading

    def _update_status(self, reason: str | None, requested_ms: int) -> None:
        health = self._state.runtime
        health.started_ms = min(health.started_ms, self._clock())  # the clock may be set back
        if reason is None:
            health.confirmed_ms = requested_ms
        if reason or not self._has_missed_events:
            health.unreconciled_reason = reason
        self._event_store.condition.notify_waiters()

    async def accept_exchange(self, by: str) -> None:
        """Accept the exchange's state over the local one, as the owner has requested."""
        # A rebase skips earlier fills, and the history lists a reported fill only after a lag.
        await self._event_store.condition.wait_until(
            lambda: not self.tracker.has_unbooked_fills, UNBOOKED_FILL_TIMEOUT_SECONDS
        )
        await self.read_all()
        async with self._lock:
            await self._balance.accept_exchange(by)
        await self.read_account()
