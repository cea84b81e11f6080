"""Idempotency: a repeated request gets the stored response, and never trades twice."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.model.rejection import Code, Refusal
from gateway.oms.event_store import EventStore
from gateway.store.ledger.interface import LedgerError

MAX_CACHED_RESPONSES = 2000  # responses kept in memory too, in case the ledger cannot be read


class StoredResponse(Struct, omit_defaults=True):
    """A rendered reply, as stored in a ledger row of kind `answer`."""

    reply: Any
    ledger_id: int = 0  # sequence number of the decision row
    refusal: Refusal | None = None  # the first, if any item was refused
    trades: list[str] = []  # IDs of the trades that the request opened
    fingerprint: str | None = None
    replayed: bool = False


Work = Callable[[], Awaitable[StoredResponse]]


def build_refusal_response(refusal: Refusal) -> StoredResponse:
    return StoredResponse({"status": "err", "response": str(refusal)}, refusal=refusal)


_INTERRUPTED = Refusal(
    Code.OUTCOME_UNKNOWN,
    "this request was already decided, and the gateway stopped before it could answer; "
    "check orders and positions",
)
_CONFLICT = Refusal(Code.IDEMPOTENCY_CONFLICT, "this key was used for a different request")


class IdempotencyCache:
    def __init__(self, event_store: EventStore) -> None:
        self._event_store = event_store
        self._running: dict[str, asyncio.Event | None] = {}  # a duplicate creates the event
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()

    async def run_once(
        self, key: str, agent: str, work: Work, fingerprint: str | None = None, **tags: str | None
    ) -> StoredResponse:
        """Run `work` unless `key` was seen; otherwise return the stored response.

        `work` must append a row with `key` before it trades. A different `fingerprint` under the
        same `key` is refused as a conflict.
        """
        while key in self._running:
            finished = self._running[key] = self._running[key] or asyncio.Event()
            await finished.wait()
        response = self._responses.get(key)
        if response is None:
            self._running[key] = None
            try:
                response = await self._load_response(key)
                if response is None:
                    response = await work()
                    response.fingerprint = fingerprint
                    self._event_store.append_audit_record("answer", response, agent=agent, key=key)
                self._responses[key] = response
                if len(self._responses) > MAX_CACHED_RESPONSES:
                    self._responses.popitem(last=False)
            finally:
                if awaited := self._running.pop(key):
                    awaited.set()
            if not response.replayed:
                return response
        if response.fingerprint not in (None, fingerprint):
            return build_refusal_response(_CONFLICT)
        self._event_store.append_audit_record(
            "replay", {"of": response.ledger_id}, agent=agent, **tags
        )
        return replace(response, replayed=True)

    async def has_seen_key(self, key: str | None) -> bool:
        if key is None:
            return False
        return (
            key in self._responses
            or key in self._running
            or await self._load_response(key) is not None
        )

    async def _load_response(self, key: str) -> StoredResponse | None:
        try:
            rows = await self._event_store.ledger.find_rows(key)
        except LedgerError as error:
            # Entries are refused until the next write succeeds. Exits must still pass.
            self._event_store.ledger.failure = str(error)
            return None
        if not rows:
            return None
        if rows[-1].kind == "answer":
            return replace(msgspec.json.decode(rows[-1].body, type=StoredResponse), replayed=True)
        return replace(build_refusal_response(_INTERRUPTED), ledger_id=rows[0].seq, replayed=True)
