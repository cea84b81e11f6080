"""Sequence numbering and the bounded write queue, shared by all ledger backends."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import msgspec
from msgspec import Struct

from gateway.store.ledger.hash_chain import LOST_KIND
from gateway.store.ledger.interface import LedgerError, Row

MAX_QUEUED_BYTES = 64 * 2**20
ROW_OVERHEAD_BYTES = 512

# A signed request's key starts with its nonce, a time in milliseconds.
NONCE_KEY_PATTERN = "^[0-9]{13}:"
_match_nonce_key = re.compile(NONCE_KEY_PATTERN).match

Snapshot = tuple[int, bytes]  # The `seq` of the last row included, and the encoded state.


class LostRows(Struct, omit_defaults=True):
    """The body of a `rows_lost` row, whose own `seq` is that of the last lost row."""

    first_seq: int
    cause: str | None = None
    is_rollback: bool = False  # True if the rows were stored, then lost by the database.


class RowQueue(ABC):
    def __init__(self, last_seq: int, max_queued_bytes: int = MAX_QUEUED_BYTES) -> None:
        self.failure: str | None = None
        self.encode_state: Callable[[], bytes] | None = None
        self._max_queued_bytes = max_queued_bytes
        self._last_nonce_prefix = ""  # the highest of any stored row
        self._reset_to(last_seq)

    def _reset_to(self, last_seq: int) -> None:
        self._last_seq = self._committed_seq = self._synced_seq = last_seq
        self._sync_failure: str | None = None
        self._clear_queue()

    def _clear_queue(self) -> None:
        self._queue: list[Row] = []
        self._queued_by_key: dict[str, list[Row]] = {}
        self._queued_bytes = 0
        self._snapshot: Snapshot | None = None
        self._last_dropped_row: Row | None = None  # The newest row dropped on overflow.

    @property
    def last_seq(self) -> int:
        return self._last_seq

    @property
    def synced_seq(self) -> int:
        return self._synced_seq

    def mark_rows_lost(
        self, through_seq: int, at_ms: int, cause: str, *, is_rollback: bool = False
    ) -> None:
        body = msgspec.json.encode(LostRows(self._last_seq + 1, cause, is_rollback))
        self._last_seq = through_seq - 1
        self.append(Row(LOST_KIND, at_ms, body))

    def append(self, row: Row) -> int:
        row.seq = self._last_seq = self._last_seq + 1
        self._queued_bytes += len(row.body) + ROW_OVERHEAD_BYTES
        if self._queued_bytes > self._max_queued_bytes:
            self._last_dropped_row = row
            self.failure = self.failure or "the queue of unwritten rows is full"
        else:
            self._queue.append(row)
            if row.key is not None:
                self._queued_by_key.setdefault(row.key, []).append(row)
        return row.seq

    @abstractmethod
    async def commit(self) -> None: ...

    async def stage(self, *, urgent: bool = False) -> None:
        await self.commit()

    def save_snapshot(self, body: bytes) -> None:
        self._snapshot = (self._last_seq, body)

    def _record_nonces(self, keys: Iterable[str | None]) -> None:
        """Call with the highest stored nonce key, and with each row's key before it is stored."""
        for key in keys:
            if key and (prefix := _match_nonce_key(key)):
                self._last_nonce_prefix = max(self._last_nonce_prefix, prefix[0])

    def _has_new_nonce(self, key: str) -> bool:
        """Return True if no stored row can have `key`, so that no read is needed."""
        prefix = _match_nonce_key(key)
        return prefix is not None and prefix[0] > self._last_nonce_prefix

    def _collect_unwritten_rows(self) -> list[Row]:
        if self._last_dropped_row is None:
            return self._queue
        if self.encode_state:
            self._snapshot = (self._last_seq, self.encode_state())
        return [*self._queue, self._build_loss_row(self._last_dropped_row)]

    def _build_loss_row(self, newest: Row) -> Row:
        first_seq = (self._queue[-1].seq if self._queue else self._committed_seq) + 1
        body = msgspec.json.encode(LostRows(first_seq, self.failure))
        return Row(LOST_KIND, newest.at_ms, body, seq=newest.seq)


class QueuedLedger(RowQueue):
    """Base class for backends whose writes are synchronous."""

    @abstractmethod
    def _write(self, rows: list[Row], snapshot: Snapshot | None) -> None:
        """Write `rows` and `snapshot` atomically, or raise `LedgerError`."""

    @abstractmethod
    async def _flush(self) -> None:
        """Persist written rows against power loss, or raise `LedgerError`."""

    @abstractmethod
    def _find_stored_rows(self, key: str) -> list[Row]: ...

    async def commit(self) -> None:
        self._drain_queue(self._write)

    def _drain_queue(self, write: Callable[[list[Row], Snapshot | None], None]) -> None:
        rows = self._collect_unwritten_rows()
        if not rows and self._snapshot is None:
            return
        try:
            write(rows, self._snapshot)
        except LedgerError as error:
            self.failure = str(error)
            raise
        self._committed_seq = self._last_seq
        self.failure = self._sync_failure
        self._clear_queue()

    async def sync(self, seq: int) -> None:
        if seq > self._committed_seq:
            await self.commit()
        if seq <= self._synced_seq:
            return
        committed_seq = self._committed_seq
        try:
            await self._flush()
        except LedgerError as error:
            self.failure = self._sync_failure = str(error)
            raise
        self._synced_seq = max(self._synced_seq, committed_seq)
        if self.failure is self._sync_failure:
            self.failure = None
        self._sync_failure = None

    async def find_rows(self, key: str) -> list[Row]:
        return [*self._find_stored_rows(key), *self._queued_by_key.get(key, ())]
