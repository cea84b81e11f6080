"""One account's ledger in SQLite. This is on the order path, so it uses no ORM.

A row enters up to eight indexes, and each adds a page to the commit. Rows are therefore first
committed as one blob to the staging table (`stash`), then flushed to `ledger` while the exchange
request is in flight.
"""

import asyncio
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec

from gateway.store.ledger.hash_chain import GENESIS, PRUNABLE_KINDS, hash_rows, to_storable_text
from gateway.store.ledger.interface import LOAD_PAGE_ROWS, ROW_FIELDS, LedgerError, Row
from gateway.store.ledger.write_queue import QueuedLedger, Snapshot
from gateway.store.sqlite.wal import Wal

FLUSH_DELAY_SECONDS = 0.01
MAX_STAGED_ROWS = 100  # Larger batches share index pages, so staging gains nothing.
CHECKPOINT_TIMEOUT_SECONDS = 0.4
MAX_RETRIED_ROWS = 500  # Retrying a longer queue on every request would delay exits.

_INSERT = (
    "INSERT INTO ledger (account, seq, kind, at_ms, agent, market, verdict, run, decision, key,"
    " body, hash) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
)
_SAVE_SNAPSHOT = (
    "INSERT INTO snapshot (account, seq, body) VALUES (?, ?, ?)"
    " ON CONFLICT (account) DO UPDATE SET seq = excluded.seq, body = excluded.body"
)
_FIND = f"SELECT {ROW_FIELDS} FROM ledger WHERE account = ? AND key = ? ORDER BY seq"
_ROWS_AFTER = f"SELECT {ROW_FIELDS} FROM ledger WHERE account = ? AND seq > ? ORDER BY seq LIMIT ?"
_HEAD = "SELECT hash FROM ledger WHERE account = ? AND kind NOT IN (?, ?) ORDER BY seq DESC LIMIT 1"
_LAST_SEQ = (
    "SELECT max(seq) FROM ledger WHERE account = ?"
    " UNION ALL SELECT seq FROM snapshot WHERE account = ?"
)
_LAST_NONCE_KEY = (
    "SELECT key FROM ledger WHERE account = ? AND key < ':'"
    f" AND key GLOB '{'[0-9]' * 13}:*' ORDER BY key DESC LIMIT 1"
)
_STAGE = "INSERT INTO stash (account, rows) VALUES (?, ?)"
_SELECT_STAGED = "SELECT rows FROM stash WHERE account = ? ORDER BY id"
_DELETE_STAGED = "DELETE FROM stash WHERE account = ?"
_UNWRITABLE = "the ledger cannot be written"

_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(list[Row]).decode


class SqliteLedger(QueuedLedger):
    def __init__(self, account: str, connection: sqlite3.Connection, wal: Wal) -> None:
        self.account = account
        self._connection = connection
        self._wal = wal
        head = self._select(_HEAD, *PRUNABLE_KINDS)
        self._head: bytes = head[0][0] if head else GENESIS
        self._staged_rows = [
            row for (rows,) in self._select(_SELECT_STAGED) for row in _unpack(rows)
        ]
        self._is_flush_scheduled = False
        stored_seqs = [seq or 0 for (seq,) in self._select(_LAST_SEQ, account)]
        super().__init__(max(stored_seqs + [row.seq for row in self._staged_rows]))
        self._record_nonces(key for (key,) in self._select(_LAST_NONCE_KEY))
        with suppress(LedgerError):  # the next write tries again, and reports it
            self._flush_staged()

    async def stage(self, *, urgent: bool = False) -> None:
        if self.failure and len(self._queue) > MAX_RETRIED_ROWS:  # `SqliteDatabase.run` retries.
            raise LedgerError(self.failure)
        if self._wal.checkpoint_done is not None and not urgent:
            await self._wait_for_checkpoint(self._wal.checkpoint_done)
        self._drain_queue(self._write_staged)

    async def commit(self) -> None:
        if self._wal.checkpoint_done is not None:
            await self._wait_for_checkpoint(self._wal.checkpoint_done)
        await super().commit()
        self._flush_staged()

    async def _wait_for_checkpoint(self, pause: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self.failure else CHECKPOINT_TIMEOUT_SECONDS):
                await pause.wait()
        if not pause.is_set() and self._queue:
            self.failure = "the ledger's disk has stalled"
            raise LedgerError(self.failure)

    def load_snapshot_and_rows(self) -> tuple[bytes | None, Iterator[Row]]:
        snapshots = self._select("SELECT seq, body FROM snapshot WHERE account = ?")
        seq, body = snapshots[0] if snapshots else (0, None)
        return body, chain(self._iterate_rows_after(seq), self._staged_rows, self._queue)

    def _iterate_rows_after(self, seq: int) -> Iterator[Row]:
        while page := self._select(_ROWS_AFTER, seq, LOAD_PAGE_ROWS):
            yield from (Row(*fields) for fields in page)
            seq = page[-1][-1]

    def _write_staged(self, rows: list[Row], snapshot: Snapshot | None) -> None:
        has_flush_failed = self._staged_rows and not self._is_flush_scheduled
        if snapshot or has_flush_failed or len(rows) > MAX_STAGED_ROWS:
            return self._write(rows, snapshot)
        try:
            packed = _pack(rows)
        except UnicodeEncodeError:
            return self._write(rows, snapshot)
        try:
            self._connection.execute(_STAGE, (self.account, packed))  # autocommit
        except sqlite3.Error as error:
            raise LedgerError(f"{_UNWRITABLE}: {error}") from error
        self._staged_rows += rows
        if not self._is_flush_scheduled:
            self._schedule_flush()
        return None

    def _schedule_flush(self) -> None:
        self._is_flush_scheduled = True
        asyncio.get_running_loop().call_later(FLUSH_DELAY_SECONDS, self._run_scheduled_flush)

    def _run_scheduled_flush(self) -> None:
        if self._wal.checkpoint_done is not None:
            self._schedule_flush()
            return
        self._is_flush_scheduled = False
        with suppress(LedgerError):  # the next write tries again, and reports it
            self._flush_staged()

    def _flush_staged(self) -> None:
        if self._staged_rows:
            self._write([], None)

    def _write(self, rows: list[Row], snapshot: Snapshot | None) -> None:
        rows = self._staged_rows + rows
        hashed_rows, head = hash_rows(self.account, self._head, rows)
        records = [(*values, row.body, digest) for row, values, digest in hashed_rows]
        self._record_nonces([row.key for row in rows])
        try:
            with self._connection as transaction:
                transaction.execute("BEGIN")
                transaction.executemany(_INSERT, records)
                if self._staged_rows:
                    transaction.execute(_DELETE_STAGED, (self.account,))
                if snapshot is not None:
                    transaction.execute(_SAVE_SNAPSHOT, (self.account, *snapshot))
        except sqlite3.Error as error:
            raise LedgerError(f"{_UNWRITABLE}: {error}") from error
        self._head, self._staged_rows = head, []

    async def _flush(self) -> None:
        await self._wal.sync()

    def _find_stored_rows(self, key: str) -> list[Row]:
        staged = [row for row in self._staged_rows if row.key == key]
        if self._has_new_nonce(key):
            return staged
        return [Row(*fields) for fields in self._select(_FIND, to_storable_text(key))] + staged

    def _select(self, query: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(query, (self.account, *values)).fetchall()
        except sqlite3.Error as error:
            raise LedgerError(f"the ledger cannot be read: {error}") from error
