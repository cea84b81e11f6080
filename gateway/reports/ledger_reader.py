"""Reads one account's ledger, from any process or thread.

Each query is short and runs in its own transaction. A long one would prevent SQLite from restarting
its WAL, which slows every order.
"""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Executable, func, select
from sqlmodel import SQLModel

from gateway.common.errors import UserError
from gateway.common.progress import track_progress, track_wait
from gateway.store.database import translate_database_errors
from gateway.store.engines import get_read_only_engine
from gateway.store.tables import AccountRecord, LedgerRecord, StagingRecord

STREAM_PAGE_ROWS = 250  # a row can be as large as a request, 256 kB

LEDGER = SQLModel.metadata.tables[str(LedgerRecord.__tablename__)].c
Condition = ColumnElement[bool]


class StoredRow(NamedTuple):
    """A ledger row. The fields before `body` are those that its hash covers, in that order."""

    account: str
    seq: int
    kind: str
    at_ms: int
    agent: str | None
    market: str | None
    verdict: str | None
    run: str | None
    decision: str | None
    key: str | None
    body: bytes
    hash: bytes

    def decode_body[T](self, body_type: type[T]) -> T:
        try:
            return msgspec.json.decode(self.body, type=body_type)
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise UserError(
                f"row {self.seq} cannot be read ({error}): run `backstay ledger verify`"
            ) from None


_ROWS = select(*(LEDGER[name] for name in StoredRow._fields))


class StorageError(UserError):
    """A database failure, as opposed to an invalid request."""


@contextmanager
def translate_storage_errors() -> Iterator[None]:
    try:
        with translate_database_errors("the database cannot be read"):
            yield
    except UserError as error:
        raise StorageError(str(error)) from None


_get_engine = cache(get_read_only_engine)


def fetch_rows(location: Path, query: Executable) -> Sequence[Any]:
    try:
        with (
            track_wait(f"the database of {location.parent}"),
            translate_storage_errors(),
            _get_engine(location).connect() as connection,
        ):
            return connection.execute(query).all()
    except UnicodeEncodeError:
        raise UserError("what is searched for is not valid Unicode") from None


def list_account_names(location: Path) -> list[str]:
    accounts = SQLModel.metadata.tables[str(AccountRecord.__tablename__)].c
    return [
        name
        for (name,) in fetch_rows(location, select(accounts.name).order_by(accounts.created_ms))
    ]


def has_staged_rows(location: Path) -> bool:
    """Return True if committed rows await a flush from staging: briefly, or after a crash."""
    return bool(fetch_rows(location, select(func.count()).select_from(StagingRecord))[0][0])


class LedgerReader(NamedTuple):
    location: Path
    account: str

    @property
    def account_condition(self) -> Condition:
        return LEDGER.account == self.account

    def fetch_value(self, query: Executable) -> Any:
        rows = fetch_rows(self.location, query)
        return rows[0][0] if rows else None

    def get_last_seq(self) -> int:
        return int(
            self.fetch_value(select(func.max(LEDGER.seq)).where(self.account_condition)) or 0
        )

    def iterate_distinct(self, column: str) -> Iterator[str]:
        """Yield an indexed column's distinct values, with one index lookup each."""
        first, value = select(func.min(LEDGER[column])).where(self.account_condition), ""
        while (value := self.fetch_value(first.where(LEDGER[column] > value))) is not None:
            yield value

    def list_rows(
        self, *where: Condition, limit: int, newest_first: bool = False
    ) -> list[StoredRow]:
        order = LEDGER.seq.desc() if newest_first else LEDGER.seq
        query = _ROWS.where(self.account_condition, *where).order_by(order).limit(limit)
        return list(map(StoredRow._make, fetch_rows(self.location, query)))

    def find_latest(self, *where: Condition) -> StoredRow | None:
        return next(iter(self.list_rows(*where, limit=1, newest_first=True)), None)

    def iterate_rows(
        self, *where: Condition, after: int = 0, through: int | None = None
    ) -> Iterator[StoredRow]:
        """Yield matching rows, oldest first, excluding those appended during iteration."""
        through = self.get_last_seq() if through is None else through
        where = (*where, LEDGER.seq <= through)
        with track_progress("Reading the ledger", through - after) as activity:
            while page := self.list_rows(*where, LEDGER.seq > after, limit=STREAM_PAGE_ROWS):
                yield from page
                activity.completed += page[-1].seq - after
                after = page[-1].seq

    def iterate_newest_first(self, *where: Condition, before: int | None) -> Iterator[StoredRow]:
        """Yield matching rows that are older than the row `before`."""
        before = before or self.get_last_seq() + 1
        with track_progress("Searching the ledger"):
            while page := self.list_rows(
                *where, LEDGER.seq < before, limit=STREAM_PAGE_ROWS, newest_first=True
            ):
                yield from page
                before = page[-1].seq

    def iterate_kinds(self, *kinds: str, agent: str | None = None) -> Iterator[StoredRow]:
        """Yield rows of `kinds`, oldest first, with one index scan per kind."""
        through = self.get_last_seq()
        agent_filter = [] if agent is None else [match_without_index("agent", agent)]
        streams = [
            self.iterate_rows(LEDGER.kind == kind, *agent_filter, through=through) for kind in kinds
        ]
        return heapq.merge(*streams, key=attrgetter("seq"))


def match_without_index(column: str, value: str) -> Condition:
    """Return an equality condition that cannot use an index, to force the planner's choice."""
    return LEDGER[column].concat("") == value
