"""Writes an evidence bundle: a signed zip of a run's rows, policies and trades, streamed."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from hashlib import file_digest, sha256
from itertools import islice
from pathlib import Path
from typing import IO, Literal
from zipfile import ZIP_DEFLATED, ZipFile

import msgspec
from msgspec import Struct
from sqlmodel import select

from gateway.common.clock import MINUTE_MS
from gateway.common.errors import UserError
from gateway.paper.assumptions import PAPER_EXECUTION
from gateway.reports import signing
from gateway.reports.evidence_summary import EvidenceSummary, Extent, Summariser
from gateway.reports.ledger_reader import LedgerReader, StoredRow
from gateway.reports.search import Query, encode_line
from gateway.reports.trades import TradeCsvWriter
from gateway.reports.verify import ChainError, ChainWalker, get_pruned_through_seq
from gateway.store.ledger.hash_chain import LOST_KIND
from gateway.store.tables import HomeRecord, PolicyRecord

ROWS, TRADES, MANIFEST, SIGNATURE = "rows.jsonl", "trades.csv", "manifest.json", "signature.json"
MAX_ROWS = 10_000_000
RESPONSE_WINDOW_MS = (
    60 * MINUTE_MS
)  # How long after a run's last row to look for responses and duplicates.

_COMMON_ASSUMPTIONS = [
    "PnL is realised, after fees and funding. Open trades are left out.",
    "Planned risk is the loss from the entry's limit price to its first stop, with costs.",
    "A trace is the caller's own account of a request. The gateway does not check it.",
]
_LIVE_EXECUTION = ["Fills, fees and funding are those that the exchange reported."]


class Manifest(Struct):
    format: Literal["backstay.evidence/1"]
    account: str
    network: str
    run: str | None
    agent: str | None
    made_ms: int
    assumptions: list[str]
    extent: Extent
    summary: EvidenceSummary
    files: dict[str, str]  # SHA-256, by name


class _Trade(Struct):
    id: str
    market: str
    entry: str | None = None


class _Order(Struct):
    trade: str | None = None


class _Changes(Struct):
    trades: list[_Trade] = []
    orders: list[_Order] = []
    close: list[tuple[str, str]] = []


class _Links(Struct):
    """The fields that can link a row to a run without the run's tag."""

    changes: _Changes = msgspec.field(default_factory=_Changes)
    trade: str | _Trade | None = None
    cloid: str | None = None
    of: int = 0
    ledger_id: int = 0


class _RunRowFilter:
    """Selects a run's rows and all others that affect its trades: fills, stops, other exits."""

    def __init__(self, query: Query, last_own: StoredRow) -> None:
        self._query, self._last_own = query, last_own
        self.trades: dict[str, _Trade] = {}  # not yet ended
        self._entries: dict[str | None, _Trade] = {}  # by cloid
        self._filled_markets: dict[str, str] = {}  # each filled trade's market
        self._decisions: set[int] = set()
        self._fill: tuple[StoredRow, bytes] | None = None

    def select_rows(
        self, rows: Iterator[tuple[StoredRow, bytes]]
    ) -> Iterator[tuple[StoredRow, bytes]]:
        query = self._query
        for row_and_hash in rows:
            row = row_and_hash[0]
            is_past = (
                row.seq > self._last_own.seq
                and row.at_ms > self._last_own.at_ms + RESPONSE_WINDOW_MS
            )
            if is_past and not self.trades:
                return
            is_own = query.run in (None, row.run) and query.agent in (None, row.agent)
            if row.kind == "fill":
                if self.trades and (
                    trade := self._entries.get(row.decode_body(_Links).cloid or "")
                ):
                    is_own, self._filled_markets[trade.id] = True, trade.market
                self._fill = None if is_own else row_and_hash  # Its `close` rows come next.
            elif row.kind == "close":
                is_own = is_own or (
                    bool(self.trades) and row.decode_body(_Links).trade in self.trades
                )
                if is_own and self._fill:
                    yield self._fill
                    self._fill = None
            elif row.kind != "trade":
                self._fill = None
                is_own = is_own or self._is_related(row)
                if is_own and row.kind == "decision":
                    self._track_decision(row)
            elif is_own and isinstance(ended := row.decode_body(_Links).trade, _Trade):
                self._untrack_trade(ended.id)
            if is_own:
                yield row_and_hash

    def _is_related(self, row: StoredRow) -> bool:
        if row.kind in ("decision", "guard") and self.trades:
            if self._query.agent not in (None, row.agent):  # a flatten names every agent's trades
                return False
            changes = row.decode_body(_Links).changes
            trade_ids = [order.trade for order in changes.orders] + [
                trade_id for _, trade_id in changes.close
            ]
            return any(trade in self.trades for trade in trade_ids)
        if row.kind in ("replay", "answer"):
            links = row.decode_body(_Links)
            return (links.of or links.ledger_id) in self._decisions
        if row.kind == "funding":
            return row.market in self._filled_markets.values()
        return row.kind == LOST_KIND

    def _track_decision(self, row: StoredRow) -> None:
        self._decisions.add(row.seq)
        for trade in row.decode_body(_Links).changes.trades:
            self.trades[trade.id] = trade
            self._entries[trade.entry] = trade

    def _untrack_trade(self, trade_id: str) -> None:
        if trade := self.trades.pop(trade_id, None):
            self._entries.pop(trade.entry, None)
            self._filled_markets.pop(trade_id, None)


def _find_first_and_last_rows(reader: LedgerReader, query: Query) -> tuple[StoredRow, StoredRow]:
    where = query.build_conditions(next(iter(query.tags), None))
    if (last := reader.find_latest(*where)) is None:
        description = " and ".join(f"the {name} {value!r}" for name, value in query.tags.items())
        raise UserError(f"the ledger has no rows of {description or 'this account'}")
    return next(iter(reader.list_rows(*where, limit=1)), last), last


def write_bundle(
    reader: LedgerReader,
    key_file: Path,
    file: IO[bytes],
    query: Query,
    now_ms: int,
    max_rows: int = MAX_ROWS,
) -> Manifest:
    """Write the bundle to `file`. Without `query.run`, cover the whole agent or account."""
    run, agent = query.run, query.agent
    if query != Query(run=run, agent=agent):
        raise UserError("evidence is of a whole run or agent, and takes no market or time")
    first, last = _find_first_and_last_rows(reader, query)
    summariser = Summariser()
    rows = _RunRowFilter(query, last).select_rows(ChainWalker(reader, first.seq - 1).iterate_rows())
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as bundle:
        try:
            digests = _write_rows(bundle, islice(rows, max_rows), summariser)
            is_truncated = next(rows, None) is not None
        except ChainError as error:
            raise UserError(f"a damaged ledger is not signed: {error}") from None
        # The run may have begun with reads, just before the first of its rows that is left.
        extent = Extent(is_truncated, get_pruned_through_seq(reader) >= max(1, first.seq - 1))
        summary = summariser.build_summary(extent)
        for version in summary.policy_versions:
            text = reader.fetch_value(
                select(PolicyRecord.body).where(PolicyRecord.version == version)
            )
            digests[get_policy_path(version)] = digest = sha256((text or "").encode()).hexdigest()
            if not digest.startswith(version):
                raise UserError(f"the policy version {version} is missing or was changed")
            bundle.writestr(get_policy_path(version), text)
        network = reader.fetch_value(select(HomeRecord.network))
        assumptions = [
            *(PAPER_EXECUTION if network == "paper" else _LIVE_EXECUTION),
            *_COMMON_ASSUMPTIONS,
        ]
        manifest = Manifest(
            "backstay.evidence/1",
            reader.account,
            network,
            run,
            agent,
            now_ms,
            assumptions,
            extent,
            summary,
            digests,
        )
        text = msgspec.json.format(msgspec.json.encode(manifest))
        bundle.writestr(MANIFEST, text)
        bundle.writestr(SIGNATURE, msgspec.json.encode(signing.sign_message(key_file, text)))
    return manifest


def _write_rows(
    bundle: ZipFile, rows: Iterator[tuple[StoredRow, bytes]], summariser: Summariser
) -> dict[str, str]:
    """Write the rows and trades. A zip member is written whole, so trades are spooled first."""
    with tempfile.TemporaryFile() as spool:
        csv_file = io.TextIOWrapper(spool, "utf-8", newline="", write_through=True)
        trades, rows_digest = TradeCsvWriter(csv_file), sha256()
        with bundle.open(ROWS, "w", force_zip64=True) as member:
            for row, previous in rows:
                rows_digest.update(line := encode_line(row, previous))
                member.write(line)
                if trade := summariser.add_row(row):
                    trades.write_trade(trade)
        spool.seek(0)
        trades_digest = file_digest(spool, "sha256")
        spool.seek(0)
        with bundle.open(TRADES, "w", force_zip64=True) as member:
            shutil.copyfileobj(spool, member)
    return {ROWS: rows_digest.hexdigest(), TRADES: trades_digest.hexdigest()}


def get_policy_path(version: str) -> str:
    return f"policies/{version}.json"
