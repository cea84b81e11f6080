"""Books each fill, funding payment and transfer exactly once, and in order."""

import asyncio
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import TypeGuard

from msgspec import Struct

from gateway.common.clock import MINUTE_MS, get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.exchange.errors import ExchangeError
from gateway.model.client_order_id import OWN_CLOID_PREFIX
from gateway.model.events import Filled, Funded, Transferred
from gateway.model.order import Order, Role
from gateway.oms.event_store import EventStore
from gateway.oms.reconciliation.account_client import UNIFIED, AccountClient
from gateway.oms.reconciliation.spot_fills import SpotFillProcessor
from gateway.protocol import responses
from gateway.risk import allowance

MAX_RECENT_CHANGES = 4096
SNAPSHOT_CHANNELS = (
    "userFills",
    "userTwapSliceFills",
    "userFundings",
    "userNonFundingLedgerUpdates",
)
SNAPSHOT_TIMEOUT_SECONDS = 1
HISTORY_LAG_MS = 3000
EARLY_FILL_MS = 3 * HISTORY_LAG_MS
MAX_FILL_POLLS = 6  # per minute, at intervals shorter than `HISTORY_LAG_MS`
MIN_SNAPSHOT_DEPTH = 5  # the real depth is not documented; a shorter snapshot is the whole history
RESUMABLE_MS = 5 * MINUTE_MS
CLOCK_TOLERANCE_MS = 2000
MATCH_TOLERANCE = Decimal("0.005")  # of equity, between a provisional debit and its ledger row
_FILLS_READ, _SLICES_READ = "userFillsByTime", "userTwapSliceFillsByTime"
_FUNDING_READ = "userFunding"
_PAYMENT_READS = ("userNonFundingLedgerUpdates", _FUNDING_READ)
CashRow = responses.WireFill | responses.Funding | responses.Transfer


class BalanceChange(Struct):
    booked_ms: int
    cash_usd: Decimal
    market: str | None = None
    size: Decimal = ZERO
    is_transfer: bool = False
    is_spot_fill: bool = False
    time_ms: int = 0  # on the exchange, if known


def _is_perp_fill(row: CashRow) -> TypeGuard[responses.WireFill]:
    return isinstance(row, responses.WireFill) and row.is_perp


def _get_effective_ms(row: CashRow) -> int:
    return row.debit_time if isinstance(row, responses.Transfer) else row.time


def _sort_rows(rows: Iterable[CashRow]) -> list[CashRow]:
    """Sort by time, so that funding is charged to the trades that were open for it."""
    unique = {row.id: row for row in rows}.values()
    return sorted(
        unique, key=lambda row: (_get_effective_ms(row), isinstance(row, responses.WireFill))
    )


class TransactionProcessor:
    def __init__(self, event_store: EventStore, client: AccountClient) -> None:
        self._event_store, self._account_client, self._state = (
            event_store,
            client,
            event_store.state,
        )
        self._recent_reads_ms: deque[int] = deque(maxlen=MAX_FILL_POLLS)
        self._read_lock, self._booking_lock = asyncio.Lock(), asyncio.Lock()
        # A reading can lag behind these.
        self.recent_changes: deque[BalanceChange] = deque(maxlen=MAX_RECENT_CHANGES)
        self.spot_fills = SpotFillProcessor(event_store, self._add_spot_change)
        self.fills_read_ms = -1  # when the last complete read began
        self.misses_fills = False
        self.misses_history = False  # rows of any kind, which only `read_all` finds
        self.funded_dexes: set[str] = set()
        # Rows that wait for the other snapshots, or for a read of the account.
        self._queue: dict[str, CashRow] = {}
        # Streamed fills that follow a missed one. The history lists them only after its lag.
        self._early_fills: list[CashRow] = []
        self.is_catching_up = True
        self._awaited_snapshots = set(SNAPSHOT_CHANNELS)
        self._connection_count = 0
        self._resumable_ms = 0  # when the unfinished `read_all` began
        self._resumable_parts: dict[str, list[CashRow]] = {}
        self._snapshot_ms: int | None = None  # when the snapshots last gave the whole history

    @property
    def has_queued_rows(self) -> bool:
        return bool(self._queue) and not self.is_catching_up

    @property
    def has_read_missed_fills(self) -> bool:
        """Whether an unfinished `read_all` has already read the fills."""
        return _FILLS_READ in self._resumable_parts

    def has_snapshot_since(self, time_ms: int) -> bool:
        return self._snapshot_ms is not None and self._snapshot_ms >= time_ms - CLOCK_TOLERANCE_MS

    def find_own_order(self, market: str, oid: int, cloid: str | None) -> Order | None:
        account = self._state.account
        order = account.get_order(market, account.cloid_of.get(oid) or (cloid or "").lower())
        return order if order and order.market == market else None

    def _is_new(self, row: CashRow) -> bool:
        account = self._state.account
        has_started = account.mode is not None
        return has_started and row.time >= account.booked_from_ms and row.id not in account.booked

    def expect_close(self, market: str) -> None:
        """Block entries until a closing fill in `market` is booked."""
        self._state.runtime.unbooked_closes.setdefault(market, self._event_store.clock())

    def _expect_closes(self, fills: Iterable[responses.WireFill]) -> None:
        """Block entries for each closing fill that was received but cannot be booked yet."""
        for fill in fills:
            if fill.is_perp and fill.is_closing and self._is_new(fill):
                self.expect_close(fill.coin)

    def _enqueue_rows(self, rows: Iterable[CashRow]) -> None:
        address, has_started = self._account_client.address, self._state.account.mode is not None
        for row in rows:
            if isinstance(row, responses.Transfer) and row.delta.destination.lower() == address:
                self.funded_dexes.add(row.delta.destination_dex)
            if self._is_new(row) or not has_started:
                self._queue[row.id] = row

    def on_stream_state(self, is_up: bool) -> None:
        if is_up:
            self._start_snapshot_timer()
        else:
            self._connection_count += 1
            self._resumable_parts = {}
            self.is_catching_up, self._awaited_snapshots = True, set(SNAPSHOT_CHANNELS)

    def _start_snapshot_timer(self) -> None:
        finish = partial(self._finish_catch_up, self._connection_count)
        self._event_store.tasks.spawn_later(SNAPSHOT_TIMEOUT_SECONDS, finish)

    def on_snapshot(self, channel: str, rows: Sequence[CashRow]) -> None:
        if rows and rows[0].time > rows[-1].time:
            rows = rows[::-1]
        if len(rows) >= MIN_SNAPSHOT_DEPTH and all(map(self._is_new, rows)):
            self.misses_history = True  # it may not reach back to the last booked row
        self._enqueue_rows(rows)
        if len(self._awaited_snapshots) == len(SNAPSHOT_CHANNELS):
            self._start_snapshot_timer()
        self._awaited_snapshots.discard(channel)
        if not self._awaited_snapshots:
            self.is_catching_up = True
            self._event_store.tasks.spawn(self._finish_catch_up(self._connection_count))

    async def _finish_catch_up(self, connection_count: int) -> None:
        if connection_count != self._connection_count or not self.is_catching_up:
            return
        if self._awaited_snapshots or self._has_fill_gap(_sort_rows(self._queue.values())):
            self.misses_history = True
        if not self.misses_history:
            self._snapshot_ms = self._event_store.clock()
            with suppress(ExchangeError):  # the row that needs a read stays in the queue
                await self.book_queued_rows()
        if connection_count == self._connection_count:
            self.is_catching_up = False
        self._event_store.condition.notify_waiters()

    def on_rows(self, rows: Sequence[CashRow]) -> None:
        """Process streamed `rows`. A fill with an unexpected start position reveals a gap."""
        account = self._state.account
        has_snapshots = len(self._awaited_snapshots) < len(SNAPSHOT_CHANNELS)
        if (self.is_catching_up and has_snapshots) or account.mode is None:
            self._enqueue_rows(rows)
            return
        for row in filter(self._is_new, rows):
            if isinstance(row, responses.Funding):
                self._book_funding(row)
            elif not (isinstance(row, responses.WireFill) and row.is_perp):
                if not (self._defer_holding_fill(row) or self._book_holding_fill(row)):
                    self._enqueue_rows([row])
            elif self._is_next_fill(row):
                self._book_fill(row)
            else:
                self.misses_fills, known = True, account.positions.get(row.coin, ZERO)
                self._enqueue_rows(rows)
                self._expect_closes(row for row in rows if isinstance(row, responses.WireFill))
                if (row.start_position - known) * known < 0:
                    self.expect_close(row.coin)
                return

    def can_poll_fills(self) -> bool:
        """Return False while a read would mostly repeat the last one, at 20 weight each."""
        now_ms, reads_ms = self._event_store.clock(), self._recent_reads_ms
        if get_abs_elapsed_ms(self.fills_read_ms, now_ms) >= HISTORY_LAG_MS:
            return True
        has_quota = (
            len(reads_ms) < MAX_FILL_POLLS or get_abs_elapsed_ms(reads_ms[0], now_ms) >= MINUTE_MS
        )
        return has_quota and self._account_client.has_spare_weight()

    async def read_fills(self) -> None:
        requested_ms = self._event_store.clock()
        async with self._read_lock:
            if not requested_ms < self.fills_read_ms <= self._event_store.clock():
                await self._read_history(with_payments=False)
                self._recent_reads_ms.append(requested_ms)

    async def read_all(self) -> None:
        async with self._read_lock:
            await self._read_history(with_payments=True)

    async def read_payments(self, *, urgent: bool) -> None:
        try:
            for kind in _PAYMENT_READS:
                self._enqueue_rows(
                    await self._read_rows(kind, self._state.account.booked_from_ms, urgent=urgent)
                )
        finally:
            await self.book_queued_rows()

    async def _read_history(self, *, with_payments: bool) -> None:
        """Read sequentially, fills first. The fills are booked even if a later read fails."""
        started_ms, missed = self._event_store.clock(), (self.misses_fills, self.misses_history)
        self.misses_fills = False
        self.misses_history &= not with_payments
        # A retry resumes; otherwise repeated reads could use up the weight that the rest need.
        is_resumed = (
            with_payments and get_abs_elapsed_ms(self._resumable_ms, started_ms) < RESUMABLE_MS
        )
        parts = self._resumable_parts if is_resumed else {}
        if with_payments and not (is_resumed and parts):
            self._resumable_ms, self._resumable_parts = started_ms, parts
        if parts:
            started_ms, self.misses_fills = self._resumable_ms, missed[0]
        try:
            await self._read_missing_parts(parts, with_payments=with_payments)
        except ExchangeError, asyncio.CancelledError:
            self.misses_fills |= missed[0]
            self.misses_history |= missed[1]
            self._book_contiguous_fills(chain(*parts.values(), self._queue.values()))
            raise
        if with_payments:
            self._resumable_parts = {}
        self._enqueue_rows(chain(*(parts.get(kind, ()) for kind in _PAYMENT_READS)))
        await self._book_rows([*parts[_FILLS_READ], *parts.get(_SLICES_READ, ())])
        if not (is_resumed and started_ms < self.fills_read_ms <= self._event_store.clock()):
            self.fills_read_ms = started_ms

    async def _read_missing_parts(
        self, parts: dict[str, list[CashRow]], *, with_payments: bool
    ) -> None:
        for kind in (_FILLS_READ, _SLICES_READ, *(_PAYMENT_READS if with_payments else ())):
            if kind == _SLICES_READ and not (
                with_payments or self._has_fill_gap(parts[_FILLS_READ])
            ):
                return
            if kind not in parts:
                parts[kind] = await self._read_rows(kind, self._state.account.booked_from_ms)

    async def _read_rows(self, kind: str, from_ms: int, *, urgent: bool = True) -> list[CashRow]:
        if kind == _FILLS_READ:
            fills = await self._account_client.read_rows_since(kind, responses.WireFill, from_ms)
            self._expect_closes(fills)  # another read may come before their booking
            return [*fills]
        if kind == _SLICES_READ:  # TWAP fills are listed separately
            return [
                twap_slice.fill
                for twap_slice in await self._account_client.read_rows_since(
                    kind, responses.SliceFill, from_ms
                )
            ]
        if kind == _FUNDING_READ:
            return [
                *await self._account_client.read_rows_since(
                    kind, responses.Funding, from_ms, urgent=urgent
                )
            ]
        return [
            *await self._account_client.read_rows_since(
                kind, responses.Transfer, from_ms, urgent=urgent
            )
        ]

    async def get_row_times_at(self, time_ms: int) -> dict[str, int]:
        """Return the rows at `time_ms`, by ID, which a reading of that time already includes."""
        rows: list[CashRow] = []
        if self.is_catching_up or self.misses_history:
            for kind in (*_PAYMENT_READS, _FILLS_READ, _SLICES_READ):
                rows += await self._read_rows(kind, time_ms)
        return {row.id: row.time for row in (*rows, *self._queue.values()) if row.time == time_ms}

    def _has_fill_gap(self, rows: list[CashRow]) -> bool:
        positions = dict(self._state.account.positions)
        for row in rows:
            if isinstance(row, responses.WireFill) and row.is_perp and self._is_new(row):
                if row.start_position != positions.get(row.coin, ZERO):
                    return True
                positions[row.coin] = row.start_position + row.signed_size
        return False

    def _is_next_fill(self, fill: responses.WireFill) -> bool:
        """Return False if a missed fill precedes `fill`.

        An entry and its exit cancel out in `start_position`. Booked after `fill`, an entry on the
        other side would close the quantity that `fill` opened.
        """
        account = self._state.account
        if fill.start_position != account.positions.get(fill.coin, ZERO):
            return False
        opposite = account.get_position(fill.coin, -1 if fill.side == "B" else 1)
        return opposite is None or not any(
            order.role is Role.ENTRY
            and order.final_size
            and order.remaining
            and order.changed_ms < fill.time
            for order in opposite.get_pending_orders()
        )

    def _book_contiguous_fills(self, rows: Iterable[CashRow]) -> None:
        rows, self._early_fills = _sort_rows([*self._early_fills, *rows]), []
        for row in filter(_is_perp_fill, filter(self._is_new, rows)):
            if self._is_next_fill(row):
                self._book_fill(row)
            elif get_abs_elapsed_ms(row.time, self._event_store.clock()) < EARLY_FILL_MS:
                self._early_fills.append(row)

    async def book_queued_rows(self) -> None:
        if self._queue:
            await self._book_rows([])

    async def book_queued_rows_if_complete(self, sizes: dict[str, Decimal]) -> None:
        """A transfer scales the peak by the equity before it, so missed fills are booked first."""
        if self.has_queued_rows and sizes == self._state.account.positions:
            await self.book_queued_rows()

    async def _book_rows(self, read_fills: list[CashRow]) -> None:
        """Book `read_fills`, and the queue. A streamed fill is booked only if it is contiguous."""
        async with self._booking_lock:
            if self._state.account.mode is None:
                return
            read_ids = {fill.id for fill in read_fills}
            rows = _sort_rows([*read_fills, *self._queue.values()])
            self._queue.update((row.id, row) for row in rows if not _is_perp_fill(row))
            self._book_late_round_trips([row for row in rows if row.id in read_ids])
            try:
                for row in rows:
                    await self._book_row(row, is_read=row.id in read_ids)
                    self._queue.pop(row.id, None)
            finally:  # also the fills that arrived meanwhile, or follow a row whose read failed
                self._book_contiguous_fills([*rows, *self._queue.values()])

    def _book_late_round_trips(self, read_rows: list[CashRow]) -> None:
        """Book each missed round trip that a position has since followed.

        It left no gap in `start_position`. Booked as usual, it would close that position.
        """
        fills_by_market: dict[str, list[responses.WireFill]] = {}
        for fill in filter(_is_perp_fill, filter(self._is_new, read_rows)):
            fills_by_market.setdefault(fill.coin, []).append(fill)
        for market, fills in fills_by_market.items():
            holder, first_index = self._state.account.own_positions.get(market), 0
            for index, fill in enumerate(fills if holder and holder.held else ()):
                order = self.find_own_order(market, fill.oid, fill.cloid)
                held_size = fill.start_position or fill.signed_size
                is_own = order and order.position_side * held_size > 0
                if not is_own or (index == first_index and fill.start_position):
                    break
                if not fill.start_position + fill.signed_size:
                    for part in fills[first_index : index + 1]:
                        self._book_fill(part, is_detached=True)
                    first_index = index + 1

    async def _book_row(self, row: CashRow, *, is_read: bool) -> None:
        account = self._state.account
        if not self._is_new(row):
            return
        if isinstance(row, responses.Funding):
            self._book_funding(row)
        elif isinstance(row, responses.Transfer):
            usd = row.get_equity_change_usd(
                self._account_client.address, counts_spot=account.mode == UNIFIED
            )
            await self._book_transfer(row, usd)
        elif not row.is_perp:
            if not is_read and self._defer_holding_fill(row):
                return
            if not self._book_holding_fill(row) and account.mode == UNIFIED:
                is_usdc_pair = await self._account_client.is_quoted_in_usdc(row.coin)
                await self._book_transfer(row, row.get_spot_usdc_change(is_usdc_pair=is_usdc_pair))
        elif is_read or self._is_next_fill(row):
            self._book_fill(row)

    def _defer_holding_fill(self, row: CashRow) -> bool:
        """Return True if `row` is left to a read of the fills, which lists them in order."""
        if not isinstance(row, responses.WireFill):
            return False
        order = self.find_own_order(row.coin, row.oid, row.cloid)
        if must_defer := self.spot_fills.may_follow_missed_fill(row, order):
            self.misses_fills = True
            if row.signed_size < 0:
                self.expect_close(row.coin)
        return must_defer

    def _book_holding_fill(self, row: CashRow) -> bool:
        """Book `row` if it is a spot or outcome fill that changes an agent's holding."""
        return isinstance(row, responses.WireFill) and self.spot_fills.book_fill(
            row, self.find_own_order(row.coin, row.oid, row.cloid)
        )

    def _add_spot_change(self, usd: Decimal) -> None:
        self.recent_changes.append(BalanceChange(self._event_store.clock(), usd, is_spot_fill=True))

    def _book_fill(self, fill: responses.WireFill, *, is_detached: bool = False) -> None:
        state, order = self._state, self.find_own_order(fill.coin, fill.oid, fill.cloid)
        side, cash_usd = 1 if fill.side == "B" else -1, state.account.cash_usd
        event = Filled(
            id=fill.id,
            time_ms=fill.time,
            market=fill.coin,
            side=side,
            size=fill.sz,
            price=fill.px,
            fee_usd=fill.fee,
            closed_pnl_usd=fill.closed_pnl,
            cloid=order.cloid if order and order.side == side else None,
            is_valued=state.is_valued(fill.coin),
            is_liquidation=fill.is_liquidation_of(self._account_client.address),
            is_detached=is_detached,
        )
        if order is None and (fill.cloid or "").startswith(OWN_CLOID_PREFIX):
            event.lost_cloid = fill.cloid
        if fill.is_closing:
            state.runtime.unbooked_closes.pop(fill.coin, None)
        agent, now_ms = order.agent if order else None, self._event_store.clock()
        self._event_store.record_event(event, agent=agent, market=fill.coin)
        change_usd = state.account.cash_usd - cash_usd
        self._add_change(BalanceChange(now_ms, change_usd, fill.coin, side * fill.sz), fill.time)
        if fill.time >= state.runtime.started_ms:  # the allowance read at the start counts the rest
            allowance.record_actions(state.runtime, agent, -fill.px * fill.sz, now_ms)

    def _book_funding(self, funding: responses.Funding) -> None:
        market, usd = funding.delta.coin, funding.delta.usdc
        if self._state.is_valued(market):
            self._event_store.record_event(
                Funded(funding.id, funding.time, market, usd), market=market
            )
            self._add_change(BalanceChange(self._event_store.clock(), usd), funding.time)

    async def _book_transfer(self, row: CashRow, usd: Decimal) -> None:
        state, effective_ms = self._state, _get_effective_ms(row)
        is_late = effective_ms < row.time
        # A rebase took the exchange's balance, which already included this transfer.
        if not usd or effective_ms < state.account.rebased_ms + is_late:
            return
        marks = {}
        age_ms = self._event_store.clock() - effective_ms
        if age_ms > MINUTE_MS and not self._get_settled_usd(row, usd):
            for market in list(state.account.positions):  # use the prices at the transfer's time
                if price := await self._account_client.read_price_at(market, effective_ms, age_ms):
                    marks[market] = price
        settled_usd = self._get_settled_usd(row, usd)
        event = Transferred(row.id, row.time, usd + settled_usd, state.get_equity_usd(marks))
        event.provisional_change_usd = -settled_usd
        self._record_transfer(event)

    def _get_settled_usd(self, row: CashRow, usd: Decimal) -> Decimal:
        """Return the part of the provisional debit that `row` accounts for."""
        account = self._state.account
        is_withdrawal = isinstance(row, responses.Transfer) and row.delta.type == "withdraw"
        slack_ms = MINUTE_MS if is_withdrawal else 0  # its time is from the owner's clock
        if usd >= 0 or _get_effective_ms(row) > account.provisional_debit_ms + slack_ms:
            return ZERO
        remaining_usd = account.provisional_debit_usd + usd
        is_exact = account.mode != UNIFIED  # a unified balance is read at slightly different marks
        tolerance_usd = ZERO if is_exact else MATCH_TOLERANCE * self._state.get_equity_usd()
        return (
            -usd
            if remaining_usd > tolerance_usd + Decimal("0.05")
            else account.provisional_debit_usd
        )

    def book_provisional(self, usd: Decimal, time_ms: int, equity_before_usd: Decimal) -> None:
        """Book a debit that has no ledger row yet or, if `usd` is positive, reverse one."""
        event = Transferred(f"{time_ms}:provisional", time_ms, usd, equity_before_usd)
        event.provisional_change_usd = -usd
        self._record_transfer(event)

    def _record_transfer(self, event: Transferred) -> None:
        self._event_store.record_event(event)
        if event.usd:
            change = BalanceChange(self._event_store.clock(), event.usd, is_transfer=True)
            self._add_change(change, event.time_ms)

    def _add_change(self, change: BalanceChange, time_ms: int) -> None:
        """Insert `change` in the exchange's order, which a lagging reading follows."""
        changes, later = self.recent_changes, []
        while changes and changes[-1].time_ms > time_ms:
            later.append(changes.pop())
        change.time_ms = time_ms
        changes.extend((change, *reversed(later)))
