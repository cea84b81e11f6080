"""Ledger search. The cost of a page does not depend on the ledger's size."""

import time
from collections.abc import Iterator
from operator import attrgetter, itemgetter
from typing import Any, BinaryIO, NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
lazy from sqlalchemy import func, select

from gateway.common.errors import UserError
from gateway.model.rejection import Code
lazy from gateway.reports.ledger_reader import (
    LEDGER,
    Condition,
    LedgerReader,
    StoredRow,
    match_without_index,
)

FORMAT = "backstay.ledger/1"
REFUSED = "refused"  # As a verdict filter, matches every refusal code.
MAX_PAGE_ROWS = 200
PAGE_BYTES = 2**20
PAGE_SECONDS = 0.015
WINDOW_ROWS = 2000  # Maximum number of rows that one query scans.

_CODES = {code.value for code in Code}
_TAGS = ("decision", "run", "verdict", "kind", "market", "agent")


class Query(Struct, frozen=True, kw_only=True, omit_defaults=True):
    agent: str | None = None
    run: str | None = None
    decision: str | None = None
    market: str | None = None
    verdict: str | None = None
    kind: str | None = None
    since_ms: int | None = None
    until_ms: int | None = None  # not included

    def __post_init__(self) -> None:
        for name in ("verdict", "kind"):
            if value := getattr(self, name):
                msgspec.structs.force_setattr(self, name, value.strip().lower())
        if self.verdict not in (None, "accepted", REFUSED, *_CODES):
            raise UserError(
                f"{self.verdict!r:.60} is no verdict: give accepted, refused or a refusal's code"
            )

    @property
    def tags(self) -> dict[str, str]:
        """The indexed filters, most selective first."""
        tags = {name: value for name in _TAGS if (value := getattr(self, name)) is not None}
        if self.verdict == REFUSED:
            del tags["verdict"]
        return tags

    def build_conditions(self, indexed: str | None) -> list[Condition]:
        where = [
            LEDGER[name] == value if name == indexed else match_without_index(name, value)
            for name, value in self.tags.items()
        ]
        if self.verdict == REFUSED:
            where.append(LEDGER.verdict.concat("") != "accepted")
        if self.since_ms is not None:
            where.append(LEDGER.at_ms + 0 >= self.since_ms)
        if self.until_ms is not None:
            where.append(LEDGER.at_ms + 0 < self.until_ms)
        return where

    def covers_time(self, at_ms: int) -> bool:
        return (self.since_ms or 0) <= at_ms and (self.until_ms is None or at_ms < self.until_ms)


class LedgerEntry(Struct, omit_defaults=True):
    id: int
    kind: str
    at_ms: int
    body: Any
    agent: str | None = None
    market: str | None = None
    verdict: str | None = None
    run: str | None = None
    decision: str | None = None


class Page(Struct):
    rows: list[LedgerEntry]  # newest first
    next: int | None  # pass it as `before`. A page can be short, or empty, and still have one.


def fetch_page(
    reader: LedgerReader, query: Query, *, before: int | None = None, limit: int = 50
) -> Page:
    deadline, limit = time.monotonic() + PAGE_SECONDS, max(1, min(limit, MAX_PAGE_ROWS))
    first_seq, last_seq = _find_seq_range(reader, query)
    upper_seq = last_seq if before is None else min(last_seq, before - 1)
    entries: list[LedgerEntry] = []
    size_bytes = 0
    plans = _build_scan_plans(reader, query)
    while upper_seq >= first_seq:
        (indexed, parts), lower_seq = _select_scan_window(reader, plans, upper_seq)
        within, row_limit = (
            LEDGER.seq.between(max(lower_seq, first_seq), upper_seq),
            limit + 1 - len(entries),
        )
        rows: list[StoredRow] = []
        for part in parts:
            rows += reader.list_rows(
                *part.build_conditions(indexed), within, limit=row_limit, newest_first=True
            )
        for row in sorted(rows, key=attrgetter("seq"), reverse=True):
            if len(entries) == limit or size_bytes > PAGE_BYTES:
                return Page(entries, row.seq + 1)
            size_bytes += len(row.body)
            entries.append(
                LedgerEntry(row.seq, row.kind, row.at_ms, row.decode_body(object), *row[4:9])
            )
        upper_seq = lower_seq - 1
        if time.monotonic() > deadline:
            break
    return Page(entries, upper_seq + 1 if upper_seq >= first_seq else None)


def fetch_full_page(
    reader: LedgerReader, query: Query, *, before: int | None = None, limit: int
) -> Page:
    """Like `fetch_page`, but with no deadline: fetch until there are `limit` rows or no more."""
    result = fetch_page(reader, query, before=before, limit=limit)
    while result.next is not None and len(result.rows) < limit:
        next_page = fetch_page(reader, query, before=result.next, limit=limit - len(result.rows))
        result = Page(result.rows + next_page.rows, next_page.next)
    return result


class _ScanPlan(NamedTuple):
    """An index to scan, and the subqueries whose union is the requested query."""

    indexed: str | None
    parts: list[Query]


def _build_scan_plans(reader: LedgerReader, query: Query) -> list[_ScanPlan]:
    plans = [_ScanPlan(name, [query]) for name in query.tags]
    if query.verdict == REFUSED:
        codes = [code for code in reader.iterate_distinct("verdict") if code in _CODES]
        plans.append(_ScanPlan("verdict", [replace(query, verdict=code) for code in codes]))
    return plans or [_ScanPlan(None, [query])]


def _select_scan_window(
    reader: LedgerReader, plans: list[_ScanPlan], upper_seq: int
) -> tuple[_ScanPlan, int]:
    """Return the plan whose next `WINDOW_ROWS` entries reach furthest back, and that `seq`."""
    windows = []
    for plan in plans:
        windows.append((plan, _find_window_start(reader, plan, upper_seq)))
        if windows[-1][1] == 0:
            break
    return min(windows, key=itemgetter(1))


def _find_window_start(reader: LedgerReader, plan: _ScanPlan, upper_seq: int) -> int:
    if plan.indexed is None:
        return upper_seq - WINDOW_ROWS
    older = (
        select(LEDGER.seq)
        .where(reader.account_condition, LEDGER.seq <= upper_seq)
        .order_by(LEDGER.seq.desc())
    )
    window_start = 0
    for part in plan.parts:
        entries = older.where(LEDGER[plan.indexed] == part.tags[plan.indexed])
        furthest = reader.fetch_value(entries.offset(WINDOW_ROWS // len(plan.parts)).limit(1))
        window_start = max(window_start, furthest or 0)
    return window_start


def _find_seq_range(reader: LedgerReader, query: Query) -> tuple[int, int]:
    """Return the range of `seq` that covers the query's time range.

    The clock can step back, so each bound is the outermost of the many rows nearest to that time.
    """
    span = [1, reader.get_last_seq()]
    for end, at_ms in enumerate((query.since_ms, query.until_ms)):
        if at_ms is not None:
            within = LEDGER.at_ms < at_ms if end else LEDGER.at_ms >= at_ms
            inward = LEDGER.at_ms.desc() if end else LEDGER.at_ms
            rows = select(LEDGER.seq).where(reader.account_condition, within).order_by(inward)
            nearest = rows.limit(2 * WINDOW_ROWS).subquery().c.seq
            outermost = reader.fetch_value(select(func.max(nearest) if end else func.min(nearest)))
            if outermost is None:
                return 1, 0
            span[end] = outermost
    return span[0], span[1]


def iterate_matches(
    reader: LedgerReader, query: Query, *, newest_first: bool = False, before: int | None = None
) -> Iterator[StoredRow]:
    """Yield every matching row. `before` applies with `newest_first`."""
    where = query.build_conditions(next(iter(query.tags), None))
    if newest_first:
        return reader.iterate_newest_first(*where, before=before)
    return reader.iterate_rows(*where)


class ExportLine(Struct, omit_defaults=True):
    """A row in an export, with its body exactly as it was hashed."""

    seq: int
    kind: str
    at_ms: int
    agent: str | None
    market: str | None
    verdict: str | None
    run: str | None
    decision: str | None
    key: str | None
    body: Raw
    hash: str
    previous: str | None = None  # The chain head that this row's hash covers.

    def to_stored_row(self, account: str) -> StoredRow:
        *columns, body, digest, _ = msgspec.structs.astuple(self)
        return StoredRow._make((account, *columns, bytes(body), bytes.fromhex(digest)))


def encode_line(row: StoredRow, previous: bytes | None = None) -> bytes:
    line = ExportLine(
        *row[1:10], Raw(row.body), row.hash.hex(), previous.hex() if previous else None
    )
    return msgspec.json.encode(line) + b"\n"


def export_rows(reader: LedgerReader, query: Query, file: BinaryIO) -> int:
    """Write the matches as JSON Lines after a header line, and return their number."""
    header = {"format": FORMAT, "account": reader.account, "query": query}
    file.write(msgspec.json.encode(header) + b"\n")
    count = 0
    for row in iterate_matches(reader, query):
        file.write(encode_line(row))
        count += 1
    return count
