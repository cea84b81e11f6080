"""The ledger's hash chain, one per account.

A row's hash covers all its own columns and the hash of the last chained row before it. Prunable
rows (reads and quotes) do not advance the chain head, so the oldest of them can be deleted.
"""

from collections.abc import Iterable
from hashlib import sha256

import msgspec

from gateway.store.ledger.interface import Row

GENESIS = bytes(32)
PRUNABLE_KINDS = ("read", "quote")
LOST_KIND = "rows_lost"  # Replaces rows that were lost to a queue overflow or a database rollback.
MAX_TEXT_CHARS = 400  # A PostgreSQL index entry holds at most 2704 bytes.

Columns = tuple[str | int | None, ...]  # Every column except `body` and `hash`, in table order.
HashedRow = tuple[Row, Columns, bytes]  # A row, its stored values and its hash.
_encode = msgspec.json.Encoder().encode


def compute_row_hash(previous: bytes, values: Columns, body: bytes) -> bytes:
    return sha256(previous + _encode(values) + body).digest()


def hash_rows(account: str, head: bytes, rows: Iterable[Row]) -> tuple[list[HashedRow], bytes]:
    """Chain `rows` onto the hash `head`. Return the hashed rows and the new chain head."""
    hashed_rows = []
    for row in rows:
        tags = row.agent, row.market, row.verdict, row.run, row.decision, row.key
        values: Columns = (account, row.seq, row.kind, row.at_ms, *tags)
        if not _is_storable("".join(filter(None, tags))):
            values = (*values[:4], *(tag and to_storable_text(tag) for tag in tags))
        digest = compute_row_hash(head, values, row.body)
        hashed_rows.append((row, values, digest))
        if row.kind not in PRUNABLE_KINDS:
            head = digest
    return hashed_rows, head


def _is_storable(text: str) -> bool:
    return len(text) <= MAX_TEXT_CHARS and text.isprintable()


def to_storable_text(text: str) -> str:
    """Escape NULs and lone surrogates, and truncate long text with a digest of the whole.

    Both databases accept the result. One rejected row would block the write queue permanently.
    """
    if _is_storable(text):
        return text
    raw = text.encode(errors="backslashreplace").replace(b"\0", b"\\x00")
    text = raw.decode()
    return text if len(text) <= MAX_TEXT_CHARS else text[:MAX_TEXT_CHARS] + sha256(raw).hexdigest()
