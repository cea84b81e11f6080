"""The interface of one account's ledger."""

from collections.abc import Callable, Iterator
from typing import Protocol

from msgspec import Struct

ROW_FIELDS = "kind, at_ms, body, agent, market, verdict, run, decision, key, seq"  # `Row` order
LOAD_PAGE_ROWS = 1000


class LedgerError(Exception):
    """The ledger cannot be read or written."""


class Row(Struct, gc=False):
    kind: str
    at_ms: int
    body: bytes  # JSON
    agent: str | None = None
    market: str | None = None
    verdict: str | None = None  # "accepted", or a refusal code
    run: str | None = None
    decision: str | None = None
    key: str | None = None  # Links a request to its response, and detects duplicates.
    seq: int = 0


class Ledger(Protocol):
    """An append-only log of rows.

    Exit orders wait for `stage` and `find`, so both time out after half a second, and fail
    immediately while the storage is known to be unreachable.
    """

    failure: str | None  # The last write's error; reset to None by a successful write.
    # Called for a snapshot after the queue has dropped rows, because replay would miss them.
    encode_state: Callable[[], bytes] | None

    @property
    def last_seq(self) -> int: ...

    @property
    def synced_seq(self) -> int:
        """The sequence number of the last row known to survive a power loss."""

    def mark_rows_lost(
        self, through_seq: int, at_ms: int, cause: str, *, is_rollback: bool = False
    ) -> None:
        """Queue a marker for the lost rows from `last_seq + 1` to `through_seq`."""

    def append(self, row: Row) -> int:
        """Queue `row` and return its sequence number. Never blocks or raises."""

    async def stage(self, *, urgent: bool = False) -> None:
        """Persist queued rows against a process crash. On `LedgerError` they stay queued.

        If `urgent` is true, do not wait for a running WAL checkpoint.
        """

    async def commit(self) -> None:
        """Like `stage`, but also make the rows visible to other connections immediately."""

    async def sync(self, seq: int) -> None:
        """Persist rows up to `seq` against power loss. Concurrent calls share one sync."""

    async def find_rows(self, key: str) -> list[Row]:
        """Return the stored and queued rows with `key`, oldest first."""

    def save_snapshot(self, body: bytes) -> None:
        """Queue the account state as of the last appended row, for the next commit."""

    def load_snapshot_and_rows(self) -> tuple[bytes | None, Iterator[Row]]:
        """Return the latest snapshot, and the stored and queued rows after it."""
