"""The account's event log: appends each event to the ledger and applies it to the state."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, get_args

import msgspec
import structlog

from gateway.common.clock import Clock
from gateway.common.condition import Condition
from gateway.common.tasks import TaskSet
from gateway.model.account import Account, State
from gateway.model.events import KINDS, Ended, Event, Result
from gateway.oms.alerts import AlertDeduplicator
from gateway.oms.snapshot import decode_snapshot
from gateway.oms.tags import get_trace_tags
from gateway.oms.unrecorded_intervals import UnrecordedIntervals
from gateway.portfolio.reducer import Reducer
from gateway.store.ledger.interface import Ledger, LedgerError, Row

SNAPSHOT_ROWS = 20_000
FLUSH_SECONDS = 0.005  # so that a reply's rows usually share the next request's commit
LEDGER_RETRY_SECONDS = 1

Listener = Callable[[Row], None]

_encode = msgspec.json.Encoder().encode
_DECODERS = {KINDS[kind]: msgspec.json.Decoder(kind) for kind in get_args(Event)}
log = structlog.get_logger()


class EventStore:
    def __init__(
        self, name: str, state: State, ledger: Ledger, clock: Clock, tasks: TaskSet
    ) -> None:
        self.state, self.ledger, self.clock, self.tasks = state, ledger, clock, tasks
        self.log = log.bind(account=name)
        self.listeners: defaultdict[str, list[Listener]] = defaultdict(list)  # by kind of row
        self.on_market_changed: Callable[[str], None] = lambda market: None
        self.unrecorded = UnrecordedIntervals(ledger)
        self.condition = Condition()  # notified after each event
        self._alerts = AlertDeduplicator()
        self._snapshot_seq = 0
        self._is_flush_due = False
        self._next_sync: asyncio.Task[None] | None = None

    def add_listener(self, kinds: Collection[str], listener: Listener) -> None:
        for kind in kinds:
            self.listeners[kind].append(listener)

    def remove_listener(self, kinds: Collection[str], listener: Listener) -> None:
        for kind in kinds:
            self.listeners[kind] = [
                registered for registered in self.listeners[kind] if registered is not listener
            ]

    def restore_state(self) -> None:
        snapshot, rows = self.ledger.load_snapshot_and_rows()
        account = decode_snapshot(snapshot) if snapshot else Account()
        self._snapshot_seq = self.ledger.last_seq
        for row in rows:
            self._snapshot_seq -= 1
            if decoder := _DECODERS.get(row.kind):
                Reducer(account, row.at_ms).apply_event(decoder.decode(row.body))
        self.state.account = account
        self.ledger.encode_state = lambda: _encode(self.state.account)
        self.unrecorded.record_start(account, self.clock())

    def record_event(self, event: Event, **tags: Any) -> int:
        """Append `event` and apply it atomically. Return its sequence number."""
        row = Row(KINDS[type(event)], self.clock(), _encode(event), **tags)
        row.seq = self.ledger.append(row)
        reducer = Reducer(self.state.account, row.at_ms)
        reducer.apply_event(event)
        result_rows = [self._append_result(result, row.at_ms) for result in reducer.results]
        for updater in reducer.updaters.values():
            if updater.is_urgent:
                self.on_market_changed(updater.position.market)
        self._publish_row(row)
        for result_row in result_rows:
            self._publish_row(result_row)
        for updater in reducer.updaters.values():
            for topic, text in updater.alerts:
                self.raise_alert(topic, text, updater.position.market)
        self.condition.notify_waiters()
        return row.seq

    def _append_result(self, result: Result, at_ms: int) -> Row:
        subject = result.trade if isinstance(result, Ended) else result
        tags = get_trace_tags(result.trade.trace if isinstance(result, Ended) else None)
        row = Row(
            KINDS[type(result)], at_ms, _encode(result), subject.agent, subject.market, **tags
        )
        row.seq = self.ledger.append(row)
        return row

    def append_audit_record(self, kind: str, body: Any, **tags: Any) -> int:
        """Append an audit row, which changes no state. Return its sequence number."""
        if kind in _DECODERS:
            raise ValueError(f"{kind!r} is the kind of an event")
        row = Row(kind, self.clock(), _encode(body), **tags)
        row.seq = self.ledger.append(row)
        self._publish_row(row)
        return row.seq

    def raise_alert(self, topic: str, text: str, market: str | None = None) -> None:
        if self._alerts.admit_alert(topic, market, self.clock()):
            self.log.warning(topic, text=text, market=market)
            self.append_audit_record("alert", {"topic": topic, "text": text}, market=market)

    def _schedule_flush(self) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            self.tasks.spawn_later(FLUSH_SECONDS, self._flush_rows)

    def _publish_row(self, row: Row) -> None:
        if not self._is_flush_due:
            self._schedule_flush()
        for listener in self.listeners.get(row.kind, ()):
            try:
                listener(row)
            except Exception:  # a failing listener must not interrupt event processing
                self.log.exception("listener_failed")

    async def _flush_rows(self) -> None:
        """Commit the rows that no caller waits for, and retry while the ledger fails."""
        while True:
            seq = self.ledger.last_seq
            if seq - self._snapshot_seq >= SNAPSHOT_ROWS:
                self.save_snapshot()
            await (self.sync_ledger(seq) if self.ledger.failure else self.commit_rows())
            if not self.ledger.failure and seq == self.ledger.last_seq:
                break
            await asyncio.sleep(LEDGER_RETRY_SECONDS if self.ledger.failure else FLUSH_SECONDS)
        self._is_flush_due = False

    def save_snapshot(self) -> None:
        self._snapshot_seq = self.ledger.last_seq
        self.ledger.save_snapshot(_encode(self.state.account))

    async def commit_rows(self, *, urgent: bool = False) -> bool:
        try:
            await self.ledger.stage(urgent=urgent)
        except LedgerError as error:
            self.raise_alert("ledger_failed", f"entries are refused: {error}")
            return False
        return True

    def schedule_sync(self) -> asyncio.Task[None]:
        """Return a task that syncs all rows so far. Concurrent requests share it."""
        self._next_sync = self._next_sync or self.tasks.spawn(self._sync_pending_rows())
        return self._next_sync

    async def _sync_pending_rows(self) -> None:
        await asyncio.sleep(0)  # let the concurrent requests send their actions first
        self._next_sync = None
        await self.sync_ledger(self.ledger.last_seq)

    async def sync_ledger(self, seq: int) -> None:
        if not await self.commit_rows():
            return
        try:
            await self.ledger.sync(seq)
        except LedgerError as error:
            self.raise_alert("ledger_failed", f"entries are refused: {error}")
            self._schedule_flush()
