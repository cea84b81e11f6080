"""Acquires account locks, and writes all owned ledgers in group commits."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from hashlib import sha256

import msgspec

from gateway.store.ledger.hash_chain import GENESIS, PRUNABLE_KINDS
from gateway.store.ledger.interface import LOAD_PAGE_ROWS, ROW_FIELDS, LedgerError, Row
from gateway.store.ledger.write_queue import NONCE_KEY_PATTERN
from gateway.store.postgres.ledger import UNREACHABLE_MESSAGE, PostgresLedger, Tip
from gateway.store.postgres.lock_session import LEASE_SECONDS, LockSession, get_uptime_seconds

MAX_COMMIT_BYTES = 2**20
RECENT_ROWS = 200  # Loaded by a new owner node, even if the snapshot is newer.

# Rows are sent as one JSON value, which costs far less CPU than one parameter per field.
_WRITE = """
WITH snapshots AS (
    INSERT INTO snapshot (account, seq, body)
    SELECT s->>0, (s->>1)::bigint, decode(s->>2, 'base64') FROM jsonb_array_elements(%s::jsonb) s
    ON CONFLICT (account) DO UPDATE SET seq = excluded.seq, body = excluded.body
)
INSERT INTO ledger
    (account, seq, kind, at_ms, agent, market, verdict, run, decision, key, body, hash)
SELECT r->>0, (r->>1)::bigint, r->>2, (r->>3)::bigint, r->>4, r->>5, r->>6, r->>7, r->>8, r->>9,
    decode(r->>10, 'base64'), decode(r->>11, 'base64')
FROM jsonb_array_elements(%s::jsonb) r
"""
_FIND = f"""
SELECT requested.number, found.*
FROM jsonb_array_elements(%s::jsonb) WITH ORDINALITY requested(pair, number),
LATERAL (
    SELECT {ROW_FIELDS} FROM ledger
    WHERE (account, key) >= (pair->>0, pair->>1) AND (account, key) <= (pair->>0, pair->>1)
        AND account = pair->>0 AND key IS NOT NULL
    ORDER BY key, seq
) found
"""
_TRY_LOCKS = "SELECT key FROM unnest(%s::bigint[]) key WHERE pg_try_advisory_lock(key)"
_TIPS = """
SELECT name, tip.seq, tip.hash FROM unnest(%s::text[]) name,
LATERAL (SELECT seq, hash FROM ledger WHERE account = name ORDER BY seq DESC LIMIT 1) tip
"""
# Every collation sorts digits before letters, and numbers of equal length by their value.
_SNAPSHOTS_AND_HEADS = """
SELECT name, snapshot.seq, snapshot.body, (
    SELECT hash FROM ledger WHERE account = name AND kind <> ALL(%s) ORDER BY seq DESC LIMIT 1
), (
    SELECT key FROM ledger WHERE account = name AND key < 'a' AND key ~ %s
    ORDER BY key DESC LIMIT 1
) FROM unnest(%s::text[]) name LEFT JOIN snapshot ON account = name
"""
_ROWS_AFTER = f"""
SELECT name, page.* FROM unnest(%s::text[], %s::bigint[]) requested(name, after), LATERAL (
    SELECT {ROW_FIELDS} FROM ledger WHERE account = name AND seq > after ORDER BY seq LIMIT %s
) page ORDER BY name, seq
"""


_Batch = tuple[PostgresLedger, int, bool]  # Row count, and whether the batch has the snapshot.


@cache
def compute_lock_key(account: str) -> int:
    return int.from_bytes(sha256(f"backstay account {account}".encode()).digest()[:8], signed=True)


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class LedgerWriter:
    def __init__(self, session: LockSession) -> None:
        self.ledgers: dict[str, PostgresLedger] = {}
        self.loss_listeners: list[Callable[[PostgresLedger], None]] = []
        self.ownership_lock = asyncio.Lock()  # Held while acquiring locks or replacing the session.
        self._session = session
        self._is_resuming = False
        self._last_heartbeat_at = get_uptime_seconds()
        self._dirty_ledgers: dict[PostgresLedger, None] = {}
        self._lookups: list[tuple[str, str, Callable[[list[Row]], None]]] = []
        self._has_work = asyncio.Event()

    def is_lease_expired(self) -> bool:
        """Return True if this process paused for so long that its locks may have expired."""
        return get_uptime_seconds() - self._last_heartbeat_at > LEASE_SECONDS and bool(self.ledgers)

    def record_heartbeat(self) -> None:
        if self.is_lease_expired():
            cause = (
                f"this node was paused for {get_uptime_seconds() - self._last_heartbeat_at:.1f} s"
            )
            self._session.abort(cause)
            for account in list(self.ledgers):
                self.drop_account(account, cause)
        self._last_heartbeat_at = get_uptime_seconds()

    def get_unavailable_reason(self) -> str | None:
        if self.is_lease_expired():
            return "this node was paused, and may have lost its locks"
        return self._session.get_unavailable_reason() or (
            "reconnecting" if self._is_resuming else None
        )

    async def acquire_accounts(self, accounts: Iterable[str]) -> list[PostgresLedger]:
        """Try to lock `accounts`. Return the ledgers of those that were free."""
        async with self.ownership_lock:
            if self._is_resuming:
                raise LedgerError(self.get_unavailable_reason())
            locked = list(await self._try_locks(set(accounts) - self.ledgers.keys()))
            if not locked:
                return []
            tips = await self._fetch_tips(locked)
            initial_states = await self._session.execute(
                _SNAPSHOTS_AND_HEADS, [list(PRUNABLE_KINDS), NONCE_KEY_PATTERN, locked]
            )
            tails = await self._fetch_tails(
                {
                    name: min(seq or 0, tips.get(name, Tip()).seq - RECENT_ROWS)
                    for name, seq, *_ in initial_states
                }
            )
            self.record_heartbeat()
            await self._session.execute("SELECT")  # Fails if an earlier pause ended the session.
            for name, seq, body, head, last_nonce_key in initial_states:
                snapshot, tip = None if body is None else (seq, body), tips.get(name, Tip())
                self.ledgers[name] = PostgresLedger(
                    name, self, tip, head or GENESIS, snapshot, tails[name], last_nonce_key
                )
            return [self.ledgers[name] for name in locked]

    async def _fetch_tails(self, after: dict[str, int]) -> dict[str, list[Row]]:
        tails: dict[str, list[Row]] = {name: [] for name in after}
        while after:
            values = [list(after), list(after.values()), LOAD_PAGE_ROWS]
            page, after = await self._session.execute(_ROWS_AFTER, values), {}
            for name, *fields in page:
                tails[name].append(row := Row(*fields))
                if len(tails[name]) % LOAD_PAGE_ROWS == 0:
                    after[name] = row.seq
        return tails

    async def release_account(self, ledger: PostgresLedger) -> None:
        """Release the account's lock. The unlock is queued after its last write."""
        if ledger.lock_loss_reason is None:
            self.drop_account(ledger.account, "this node has handed the account over")
            with suppress(LedgerError):  # The lock was released with the session.
                await self._unlock(ledger.account)

    async def _unlock(self, account: str) -> None:
        await self._session.execute("SELECT pg_advisory_unlock(%s)", [compute_lock_key(account)])

    def drop_account(self, account: str, cause: str) -> None:
        ledger = self.ledgers.pop(account)
        ledger.lock_loss_reason = cause
        ledger.fail_waiters(cause)
        self._dirty_ledgers.pop(ledger, None)
        for listener in self.loss_listeners:
            listener(ledger)

    async def reconnect(self) -> None:
        """Open a new session, and resume each account that no other node has locked or written."""
        async with self.ownership_lock:
            self._is_resuming = True
            await self._session.open()
            locked = await self._try_locks(self.ledgers)
            tips = await self._fetch_tips(locked)
            for account, ledger in list(self.ledgers.items()):
                if account not in locked or not ledger.resume_at(tips.get(account, Tip())):
                    self.drop_account(account, "another node took the account over")
            for account in locked - self.ledgers.keys():
                await self._unlock(account)
            self._is_resuming = False
        for ledger in self.ledgers.values():
            self.schedule_write(ledger)

    async def _try_locks(self, accounts: Iterable[str]) -> set[str]:
        by_key = {compute_lock_key(account): account for account in accounts}
        return {by_key[key] for (key,) in await self._session.execute(_TRY_LOCKS, [list(by_key)])}

    async def _fetch_tips(self, accounts: Iterable[str]) -> dict[str, Tip]:
        rows = await self._session.execute(_TIPS, [list(accounts)])
        return {account: Tip(seq, digest) for account, seq, digest in rows}

    def schedule_write(self, ledger: PostgresLedger) -> None:
        if ledger.lock_loss_reason is None:
            self._dirty_ledgers[ledger] = None
            self._has_work.set()

    def schedule_lookup(
        self, account: str, key: str, on_result: Callable[[list[Row]], None]
    ) -> None:
        self._lookups.append((account, key, on_result))
        self._has_work.set()

    async def run(self) -> None:
        """Run the write loop. Work that arrives during one statement is batched into the next."""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            try:
                if self._is_resuming or self._session.failure:
                    raise LedgerError(self.get_unavailable_reason())
                await self._find_and_write()
            except LedgerError:
                self._lookups.clear()
                for ledger in self.ledgers.values():
                    ledger.fail_waiters(UNREACHABLE_MESSAGE)

    async def _find_and_write(self) -> None:
        """Queue both statements at once. Answer lookups before marking the batch as stored."""
        lookups, self._lookups = self._lookups, []
        find_query = (
            self._session.execute(_FIND, [_encode_json([item[:2] for item in lookups])])
            if lookups
            else None
        )
        snapshots, rows, batches = self._build_commit()
        write_query = (
            self._session.execute(_WRITE, [_encode_json(snapshots), _encode_json(rows)])
            if snapshots or rows
            else None
        )
        if find_query and write_query:
            found, _ = await asyncio.gather(find_query, write_query)
        else:
            found = await query if (query := find_query or write_query) else []
        results: list[list[Row]] = [[] for _ in lookups]
        for number, *fields in found:
            results[number - 1].append(Row(*fields))
        for (_, _, on_result), stored in zip(lookups, results, strict=True):
            on_result(stored)
        for ledger, count, with_snapshot in batches:
            ledger.mark_stored(count, with_snapshot=with_snapshot)
            if ledger.has_work:
                self.schedule_write(ledger)
        if self._dirty_ledgers:
            self._has_work.set()

    def _build_commit(self) -> tuple[list[object], list[object], list[_Batch]]:
        snapshots: list[object] = []
        rows: list[object] = []
        batches, remaining_bytes = [], MAX_COMMIT_BYTES
        while self._dirty_ledgers and remaining_bytes > 0:
            ledger = next(iter(self._dirty_ledgers))
            del self._dirty_ledgers[ledger]
            batch, snapshot, size_bytes = ledger.get_next_batch(remaining_bytes)
            rows += ((*values, row.body, digest) for row, values, digest in batch)
            snapshots += [(ledger.account, *snapshot)] if snapshot else []
            batches.append((ledger, len(batch), snapshot is not None))
            remaining_bytes -= size_bytes
        return snapshots, rows, batches
