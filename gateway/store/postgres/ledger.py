"""One account's ledger in PostgreSQL, valid while this node holds the account's lock."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from gateway.store.ledger.hash_chain import GENESIS, HashedRow, hash_rows, to_storable_text
from gateway.store.ledger.interface import LedgerError, Row
from gateway.store.ledger.write_queue import ROW_OVERHEAD_BYTES, RowQueue, Snapshot
from gateway.store.postgres.lock_session import get_uptime_seconds

POLL_SECONDS = 0.1
QUEUE_TIMEOUT_SECONDS = 2  # Maximum wait behind other statements on a responsive server.
UNREACHABLE_MESSAGE = "PostgreSQL is out of reach"  # Agents see this, so it omits the server.


class BatchWriter(Protocol):
    def get_unavailable_reason(self) -> str | None: ...

    def schedule_write(self, ledger: PostgresLedger) -> None: ...

    def schedule_lookup(
        self, account: str, key: str, on_result: Callable[[list[Row]], None]
    ) -> None: ...


class Tip(NamedTuple):
    """The newest stored row."""

    seq: int = 0
    digest: bytes = GENESIS


class PostgresLedger(RowQueue):
    def __init__(
        self,
        account: str,
        writer: BatchWriter,
        tip: Tip,
        head: bytes,
        snapshot: Snapshot | None,
        recent_rows: list[Row],
        last_nonce_key: str | None,
    ) -> None:
        self.account, self._writer, self._tip, self._head = account, writer, tip, head
        self.lock_loss_reason: str | None = None  # Why the lock was permanently lost.
        self.snapshot_seq = snapshot[0] if snapshot else 0
        self._loaded_snapshot = snapshot[1] if snapshot else None
        self._tail = [row for row in recent_rows if row.seq > self.snapshot_seq]
        # Exits are sent even if `find` fails, so cache the previous owner node's recent keys to
        # detect duplicates during an outage.
        self._recent_rows_by_key: dict[str, list[Row]] = {}
        for row in recent_rows:
            if row.key is not None:
                self._recent_rows_by_key.setdefault(row.key, []).append(row)
        self._pending_rows: deque[HashedRow] = deque()  # Dequeued, not yet known to be stored.
        self._pending_snapshot: Snapshot | None = None
        self._waiters: set[asyncio.Future[Any]] = set()
        self._commits: deque[tuple[int, asyncio.Future[None]]] = deque()
        super().__init__(max(tip.seq, self.snapshot_seq))
        self._record_nonces([last_nonce_key])

    @property
    def failure(self) -> str | None:
        return self._get_unavailable_reason() or self._failure

    @failure.setter
    def failure(self, cause: str | None) -> None:
        self._failure = cause

    def _get_unavailable_reason(self) -> str | None:
        return self.lock_loss_reason or (
            UNREACHABLE_MESSAGE if self._writer.get_unavailable_reason() else None
        )

    def load_snapshot_and_rows(self) -> tuple[bytes | None, Iterator[Row]]:
        """Return the snapshot and rows read when the lock was acquired, on the first call only."""
        snapshot, tail = self._loaded_snapshot, self._tail
        self._loaded_snapshot, self._tail = None, []
        return snapshot, iter(tail + self.list_unstored_rows())

    def save_snapshot(self, body: bytes) -> None:
        super().save_snapshot(body)
        self.snapshot_seq = self._last_seq
        self._writer.schedule_write(self)

    async def commit(self) -> None:
        await self.sync(self._last_seq)

    async def sync(self, seq: int) -> None:
        """Wait for a synced commit: a node that takes over must find every signed entry."""
        if seq > self._synced_seq or self._snapshot or self._pending_snapshot:
            self._writer.schedule_write(self)
            self._require_available()
            stored: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self._commits.append((self._last_seq, stored))
            await self._wait_for(stored)
        self._require_available()  # The process may have been paused since the server responded.

    async def find_rows(self, key: str) -> list[Row]:
        try:
            return await self._find_rows(key)
        except LedgerError:
            if key in self._recent_rows_by_key:
                return self._recent_rows_by_key[key]
            raise

    async def _find_rows(self, key: str) -> list[Row]:
        self._require_available()
        if self._has_new_nonce(key):
            return [*self._queued_by_key.get(key, ())]
        result: asyncio.Future[list[Row]] = asyncio.get_running_loop().create_future()

        def complete(stored: list[Row]) -> None:
            if not result.done():
                pending_matches = [row for row, _, _ in self._pending_rows if row.key == key]
                result.set_result([*stored, *pending_matches, *self._queued_by_key.get(key, ())])

        self._writer.schedule_lookup(self.account, to_storable_text(key), complete)
        rows: list[Row] = await self._wait_for(result)
        return rows

    def _require_available(self) -> None:
        if reason := self._get_unavailable_reason():
            # The engine reads this next, possibly after the server recovers.
            self._failure = reason
            raise LedgerError(reason)

    async def _wait_for(self, future: asyncio.Future[Any]) -> Any:
        self._waiters.add(future)
        deadline = get_uptime_seconds() + QUEUE_TIMEOUT_SECONDS
        try:
            while not (await asyncio.wait([future], timeout=POLL_SECONDS))[0]:
                if self._get_unavailable_reason() or get_uptime_seconds() > deadline:
                    self._failure = self._get_unavailable_reason() or "PostgreSQL is too slow"
                    raise LedgerError(self._failure)
            return future.result()
        finally:
            future.cancel()
            self._waiters.remove(future)

    def fail_waiters(self, cause: str) -> None:
        self._failure = cause  # Cleared by a successful write, not by a reconnect.
        self._commits.clear()
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(LedgerError(cause))

    @property
    def has_work(self) -> bool:
        return self._last_seq > self._synced_seq or bool(self._snapshot or self._pending_snapshot)

    def get_next_batch(self, max_bytes: int) -> tuple[list[HashedRow], Snapshot | None, int]:
        """Return the oldest rows, the snapshot if no rows remain, and their size in bytes."""
        if not self._pending_rows:
            self._hash_queued_rows()
        batch: list[HashedRow] = []
        size_bytes = 0
        for pending in self._pending_rows:
            if size_bytes >= max_bytes:
                return batch, None, size_bytes
            batch.append(pending)
            size_bytes += len(pending[0].body) + ROW_OVERHEAD_BYTES
        snapshot = self._pending_snapshot
        return batch, snapshot, size_bytes + (len(snapshot[1]) if snapshot else 0)

    def _hash_queued_rows(self) -> None:
        hashed_rows, self._head = hash_rows(
            self.account, self._head, self._collect_unwritten_rows()
        )
        self._record_nonces(self._queued_by_key)
        self._pending_rows += hashed_rows
        self._pending_snapshot = self._snapshot or self._pending_snapshot
        self._committed_seq = self._last_seq
        self._clear_queue()

    def mark_stored(self, count: int, *, with_snapshot: bool) -> None:
        for _ in range(count):
            row, _values, digest = self._pending_rows.popleft()
            self._tip, self._synced_seq = Tip(row.seq, digest), row.seq
        if with_snapshot:
            self._pending_snapshot = None
        if self._last_dropped_row is None:
            self._failure = None
        while self._commits and self._commits[0][0] <= self._synced_seq:
            if not (stored := self._commits.popleft()[1]).done():
                stored.set_result(None)

    def resume_at(self, tip: Tip) -> bool:
        """Resume after reacquiring the lock. Return False if another node has written since."""
        tips = [
            self._tip,
            *(Tip(row.seq, digest) for row, _, digest in self._pending_rows),
        ]
        if tip not in tips:
            return False
        self.mark_stored(tips.index(tip), with_snapshot=False)  # a commit whose reply was lost
        return True

    def list_unstored_rows(self) -> list[Row]:
        return [*(row for row, _, _ in self._pending_rows), *self._collect_unwritten_rows()]
