"""Records a source's signals as published. They are ledger rows, so edits are detectable."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from hashlib import sha256
from itertools import islice
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
lazy from sqlmodel import select

from gateway.common.clock import DAY_MS, Clock
from gateway.common.errors import UserError
from gateway.model.market_names import guess_market_name
from gateway.reports.search import LedgerEntry, Page, Query, iterate_matches
from gateway.store.ledger.interface import Row
from gateway.store.ledger.write_queue import ROW_OVERHEAD_BYTES
lazy from gateway.reports.ledger_reader import (
    LEDGER,
    LedgerReader,
    StoredRow,
    match_without_index,
    translate_storage_errors,
)
lazy from gateway.store.database import Database
lazy from gateway.store.tables import SignalImageRecord

KIND, WITHDRAWAL_KIND = "signal", "signal_withdrawal"
MAX_TARGETS = 10
MAX_TEXT_CHARS = 16_000
MAX_IMAGE_BYTES = 2 * 2**20
MAX_REVISIONS = 200  # of one post
MAX_BYTES_PER_DAY = 256 * 2**20  # of one agent
PRICES = ("entry", "stop", "target")
LOWEST_PX, HIGHEST_PX = Decimal("1e-8"), Decimal("1e9")

Name = Annotated[str, Meta(min_length=1, max_length=200, pattern=r"\A[^\x00]*\Z")]
Time = Annotated[int, Meta(ge=0, lt=10**13)]
SignalEvent = Literal["call", "edit", "deletion"]

_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"RIFF": "webp"}


class Signal(Struct, kw_only=True, omit_defaults=True):
    source: Name
    captured_ms: Time  # if live, by the gateway's clock
    post: Name | None = None  # the source's own id, which ties an edit or deletion to its call
    event: SignalEvent | None = None  # None: inferred from the post's earlier records.
    live: bool = False
    text: Annotated[str, Meta(max_length=MAX_TEXT_CHARS)] = ""
    image_sha256: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")] | None = None
    market: Name | None = None
    side: Literal["long", "short"] | None = None
    entry: Decimal | None = None  # None: at market
    stop: Decimal | None = None
    target: Decimal | None = None
    more_targets: Annotated[tuple[Decimal, ...], Meta(max_length=MAX_TARGETS - 1)] = ()

    def __post_init__(self) -> None:
        prices = [(name, getattr(self, name)) for name in PRICES]
        for name, price in (*prices, *(("target", price) for price in self.more_targets)):
            if price is not None and not (price.is_finite() and LOWEST_PX <= price <= HIGHEST_PX):
                raise ValueError(f"the {name} must be a price above zero and up to {HIGHEST_PX:,f}")
        if self.side and not self.market:
            raise ValueError("a side needs a market")

    @property
    def content(self) -> tuple[bool, str, str | None]:
        return self.event == "deletion", self.text, self.image_sha256

    @property
    def intent(self) -> tuple[object, ...]:
        market = normalize_market(self.market)
        return market, self.side, self.entry, self.stop, self.target, self.more_targets


class Withdrawal(Struct):
    """Takes an imported signal out of every report. Its row stays in the ledger."""

    signal: int  # its row
    source: str
    post: str
    agent: str | None = None


class RecordedSignal(Struct):
    id: int
    event: SignalEvent
    is_new: bool
    decision: str  # a trade whose trace has this decision counts for the source


class Capture(Struct):
    signal: Signal
    agent: Name | None = None
    image: bytes | None = None


@lru_cache(maxsize=1024)
def normalize_market(symbol: str | None) -> str | None:
    """Return one key for all spellings of a market."""
    return symbol and guess_market_name(symbol).casefold()


def _build_key(agent: str | None, source: str, post: str) -> str:
    return f"{KIND}:{_compute_digest([agent, source, post])}"


def is_further_call(signal: Signal, earlier: Sequence[Signal]) -> bool:
    """Return True if `signal` is another call in the post of `earlier`, and not an edit of it."""
    if signal.event in ("edit", "deletion") or not (signal.market and earlier):
        return False
    market = normalize_market(signal.market)
    return all(
        record.market
        and (
            normalize_market(record.market) != market
            or (record.captured_ms == signal.captured_ms and record.intent != signal.intent)
        )
        for record in earlier
    )


def format_decision_id(seq: int) -> str:
    return f"signal-{seq}"


def detect_image_type(image: bytes) -> str:
    """Return the MIME type. Only formats that cannot contain a script are accepted."""
    if len(image) > MAX_IMAGE_BYTES:
        raise ValueError(f"an image may have {MAX_IMAGE_BYTES:,} bytes, not {len(image):,}")
    for magic, name in _IMAGE_TYPES.items():
        if image.startswith(magic) and (name != "webp" or image[8:12] == b"WEBP"):
            return f"image/{name}"
    raise ValueError("an image must be PNG, JPEG, GIF or WebP")


class SignalRegistry:
    def __init__(self, database: Database, account: str, clock: Clock) -> None:
        self._database, self._account, self._clock = database, account, clock
        self._write_lock = asyncio.Lock()
        self._day = 0
        self._bytes_today: Counter[str | None] = Counter()

    async def add_signal(
        self, capture: Capture, append: Callable[..., int], is_metered: bool
    ) -> RecordedSignal:
        """`append(kind, body, **tags)` writes the row. Raises `ValueError` for a bad capture."""
        signal, image = capture.signal, capture.image
        if image is not None:
            detect_image_type(image)
            signal.image_sha256 = sha256(image).hexdigest()
        if signal.post is None:
            if signal.event not in (None, "call"):
                raise ValueError(f"`post` must say which post this is the {signal.event} of")
            signal.post = _compute_digest(signal)[:16]
        key = _build_key(capture.agent, signal.source, signal.post)
        async with self._write_lock:
            rows = await self._database.get_ledger(self._account).find_rows(key)
            if duplicate := _classify_revision(signal, rows):
                return duplicate
            if is_metered:
                self._charge_quota(capture)
            if image and (digest := signal.image_sha256):
                record = SignalImageRecord(
                    account=self._account, agent=capture.agent or "", sha256=digest, data=image
                )
                with translate_storage_errors():
                    await self._database.run_transaction(lambda session: session.merge(record))
            seq = append(KIND, signal, agent=capture.agent, market=signal.market, key=key)
        return RecordedSignal(seq, signal.event or "call", True, format_decision_id(seq))

    def withdraw_signal(self, withdrawal: Withdrawal, append: Callable[..., int]) -> None:
        key = _build_key(withdrawal.agent, withdrawal.source, withdrawal.post)
        append(WITHDRAWAL_KIND, withdrawal, agent=withdrawal.agent, key=key)

    def _charge_quota(self, capture: Capture) -> None:
        """Enforce the daily quota. Signals are never deleted, so an agent could fill the disk."""
        if (day := self._clock() // DAY_MS) != self._day:
            self._day, self._bytes_today = day, Counter()
        size_bytes = ROW_OVERHEAD_BYTES + len(capture.signal.text) + len(capture.image or b"")
        if self._bytes_today[capture.agent] + size_bytes > MAX_BYTES_PER_DAY:
            raise ValueError(
                f"an agent may record {MAX_BYTES_PER_DAY // 2**20} MB of signals a day"
            )
        self._bytes_today[capture.agent] += size_bytes


def _compute_digest(value: object) -> str:
    return sha256(msgspec.json.encode(value)).hexdigest()


def _classify_revision(signal: Signal, rows: list[Row]) -> RecordedSignal | None:
    """Return the record that `signal` duplicates. Otherwise set `signal.event`; return None."""
    withdrawn = {
        msgspec.json.decode(row.body, type=Withdrawal).signal
        for row in rows
        if row.kind == WITHDRAWAL_KIND
    }
    earlier = [
        (row.seq, msgspec.json.decode(row.body, type=Signal))
        for row in rows
        if row.kind == KIND and row.seq not in withdrawn
    ]
    if signal.live:
        earlier = [(seq, record) for seq, record in earlier if record.live]
        market = normalize_market(signal.market)
        candidates = [
            (seq, record)
            for seq, record in earlier
            if not (market and record.market) or normalize_market(record.market) == market
        ][-1:]
    else:
        identity = signal.captured_ms, signal.intent
        candidates = [
            (seq, record)
            for seq, record in earlier
            if (record.captured_ms, record.intent) == identity
        ]
    for seq, record in candidates:
        if record.content == signal.content:
            return RecordedSignal(seq, record.event or "call", False, format_decision_id(seq))
    if signal.live and signal.event == "deletion" and not earlier:
        raise ValueError(f"the post {signal.post!r} of {signal.source!r} was never recorded")
    if len(earlier) >= MAX_REVISIONS and signal.event != "deletion":
        raise ValueError(f"a post can have {MAX_REVISIONS} records, and {signal.post!r} has")
    if signal.event in (None, "call"):
        is_call = not earlier or is_further_call(signal, [record for _, record in earlier])
        signal.event = "call" if is_call else "edit"
    return None


def load_withdrawn_ids(reader: LedgerReader) -> set[int]:
    return {row.decode_body(Withdrawal).signal for row in reader.iterate_kinds(WITHDRAWAL_KIND)}


def matches_query(signal: Signal, query: Query) -> bool:
    """Match the market in any spelling, and the time range against the capture time."""
    is_market = normalize_market(query.market) in (None, normalize_market(signal.market))
    return is_market and query.covers_time(signal.captured_ms)


def iterate_signals(
    reader: LedgerReader,
    query: Query,
    source: str | None,
    *,
    newest_first: bool = False,
    before: int | None = None,
) -> Iterator[tuple[StoredRow, Signal]]:
    """Yield matching signals, without those that were withdrawn. See `iterate_matches`."""
    withdrawn_ids = load_withdrawn_ids(reader)
    tags = msgspec.structs.replace(query, kind=KIND, market=None, since_ms=None, until_ms=None)
    for row in iterate_matches(reader, tags, newest_first=newest_first, before=before):
        signal = row.decode_body(Signal)
        is_selected = source in (None, signal.source) and matches_query(signal, query)
        if is_selected and row.seq not in withdrawn_ids:
            yield row, signal


def search_signals(
    reader: LedgerReader,
    query: Query,
    *,
    source: str | None,
    text: str,
    before: int | None,
    limit: int,
) -> Page:
    """Return the newest signals before the row `before` whose text contains `text`."""
    matches = (
        LedgerEntry(row.seq, KIND, row.at_ms, signal, row.agent)
        for row, signal in iterate_signals(reader, query, source, newest_first=True, before=before)
        if text.casefold() in signal.text.casefold()
    )
    rows = list(islice(matches, limit + 1))
    return Page(rows[:limit], rows[limit - 1].id if len(rows) > limit else None)


def load_image(reader: LedgerReader, agent: str | None, signal: Signal) -> bytes | None:
    if (digest := signal.image_sha256) is None:
        return None
    keys = {"account": reader.account, "agent": agent or "", "sha256": digest}
    image: bytes | None = reader.fetch_value(select(SignalImageRecord.data).filter_by(**keys))
    if image is not None and sha256(image).hexdigest() != digest:
        raise UserError(f"the image {digest} was changed after it was recorded")
    return image


def load_image_by_seq(reader: LedgerReader, seq: int, agent: str | None) -> bytes | None:
    """Return the image of the signal at `seq`. If `agent` is given, it must have recorded it."""
    agent_filter = [] if agent is None else [match_without_index("agent", agent)]
    row = reader.find_latest(LEDGER.seq == seq, match_without_index("kind", KIND), *agent_filter)
    return load_image(reader, row.agent, row.decode_body(Signal)) if row else None
