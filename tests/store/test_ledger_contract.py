"""The contract that every ledger backend meets, and the in-memory ledger's fault injection."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from hashlib import sha256
from types import SimpleNamespace

import pytest

from gateway.reports.ledger_reader import LedgerReader
from gateway.reports.verify import verify_ledger
from gateway.store.ledger.hash_chain import MAX_TEXT_CHARS
from gateway.store.ledger.interface import LedgerError, Row
from gateway.store.ledger.memory import MemoryLedger
from gateway.store.postgres.connection import PostgresServer
from gateway.store.postgres.database import PostgresDatabase
from gateway.store.postgres.ledger import PostgresLedger
from gateway.store.sqlite.database import SqliteDatabase


def build_row(key=None, size=2):
    return Row("decision", 1, b"{" + b" " * (size - 2) + b"}", key=key)


async def commit_until_stored(ledger):
    """Retry, because a PostgreSQL commit times out during a reconnect or on a busy machine."""
    async with asyncio.timeout(60):
        while True:
            with suppress(LedgerError):
                return await ledger.commit()
            await asyncio.sleep(0.05)


@asynccontextmanager
async def open_memory(_request, _tmp_path):
    ledger = MemoryLedger()

    @contextmanager
    def fail_storage():
        ledger.disk_error = "disk full"
        yield
        ledger.disk_error = None

    async def load():
        return ledger.load_snapshot_and_rows()

    yield SimpleNamespace(
        ledger=ledger, fail_storage=fail_storage, load_snapshot_and_rows=load, commit=ledger.commit
    )


@asynccontextmanager
async def open_sqlite(_request, tmp_path):
    database = SqliteDatabase(tmp_path / "db")
    ledger = database.get_ledger("a")

    @contextmanager
    def fail_storage():
        with closing(sqlite3.connect(database.path)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    async def load():
        return ledger.load_snapshot_and_rows()

    yield SimpleNamespace(
        ledger=ledger,
        fail_storage=fail_storage,
        load_snapshot_and_rows=load,
        commit=ledger.commit,
        location=database.path,
    )
    await database.close()


@asynccontextmanager
async def open_postgres(request, tmp_path):
    server = request.getfixturevalue("postgres")
    (location := tmp_path / "database.url").write_text(url := server.create_database())
    database = await PostgresDatabase.open(PostgresServer(url))
    (ledger,) = await database.writer.acquire_accounts(["a"])

    async def load():
        """Reacquire the lock, because this backend reads its stored rows only then."""
        await database.writer.release_account(ledger)
        (reloaded,) = await database.writer.acquire_accounts(["a"])
        return reloaded.load_snapshot_and_rows()

    yield SimpleNamespace(
        ledger=ledger,
        fail_storage=server.frozen,
        load_snapshot_and_rows=load,
        commit=lambda: commit_until_stored(ledger),
        location=location,
    )
    await database.close()


BACKENDS = {"memory": open_memory, "sqlite": open_sqlite, "postgres": open_postgres}


@pytest.fixture(params=BACKENDS)
async def backend(request, tmp_path):
    async with BACKENDS[request.param](request, tmp_path) as opened:
        yield opened


async def test_a_key_finds_stored_and_queued_rows_oldest_first(backend):
    ledger = backend.ledger
    ledger.append(build_row("k"))
    ledger.append(build_row("other"))
    await backend.commit()
    ledger.append(build_row("k"))
    assert [row.seq for row in await ledger.find_rows("k")] == [1, 3]
    assert await ledger.find_rows("missing") == []


async def test_postgres_finds_each_nonce_key_before_and_after_a_takeover(postgres):
    keys = ["1700000000000:b", "1800000000000:c", "1750000000000:d", "v1:x", "99:d", "19:e"]
    database = await PostgresDatabase.open(PostgresServer(postgres.create_database()))
    for count in (1, 2):
        (ledger,) = await database.writer.acquire_accounts(["a"])
        for key in reversed(keys) if count == 2 else keys:
            assert len(await ledger.find_rows(key)) == count - 1
            ledger.append(build_row(key))
            assert len(await ledger.find_rows(key)) == count
            await commit_until_stored(ledger)
            assert len(await ledger.find_rows(key)) == count
        await database.writer.release_account(ledger)
    await database.close()


async def test_load_returns_the_snapshot_and_only_the_rows_after_it(backend):
    ledger = backend.ledger
    ledger.append(build_row())
    ledger.save_snapshot(b"state")
    for _ in range(2500):
        ledger.append(build_row())
    await backend.commit()
    await ledger.sync(ledger.last_seq)
    snapshot, rows = await backend.load_snapshot_and_rows()
    assert (snapshot, [row.seq for row in rows]) == (b"state", list(range(2, 2502)))


async def test_a_failed_write_keeps_its_rows_and_recovers(backend):
    ledger = backend.ledger
    with backend.fail_storage():
        ledger.append(build_row("k"))
        with pytest.raises(LedgerError):
            await ledger.commit()
        assert ledger.failure
        if isinstance(ledger, PostgresLedger):  # A lookup needs the server too.
            with pytest.raises(LedgerError):
                await ledger.find_rows("k")
        else:
            assert len(await ledger.find_rows("k")) == 1
    await backend.commit()
    assert ledger.failure is None
    assert len(await ledger.find_rows("k")) == 1
    assert [row.seq for row in (await backend.load_snapshot_and_rows())[1]] == [1]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"], indirect=True)
async def test_both_databases_store_any_text_identically(backend):
    long_key = "1" * 10_000
    keys = ["nul\0", "\ud800", "a\nb", long_key, long_key + "2"]
    for key in keys:
        backend.ledger.append(build_row(key))
    await backend.commit()
    assert [len(await backend.ledger.find_rows(key)) for key in keys] == [1] * len(keys)
    reader = LedgerReader(backend.location, "a")
    truncated = [key[:MAX_TEXT_CHARS] + sha256(key.encode()).hexdigest() for key in keys[3:]]
    assert [row.key for row in reader.iterate_rows()] == ["nul\\x00", "\\ud800", "a\nb", *truncated]
    assert verify_ledger(reader).ok


async def test_rows_that_overflow_the_queue_are_recorded_as_lost():
    ledger = MemoryLedger(max_queued_bytes=25_000)
    ledger.disk_error = "disk full"
    assert [ledger.append(build_row(size=10_000)) for _ in range(5)] == [1, 2, 3, 4, 5]
    assert ledger.failure
    ledger.disk_error = None
    await ledger.commit()
    assert [(r.seq, r.kind) for r in ledger.rows] == [
        (1, "decision"),
        (2, "decision"),
        (5, "rows_lost"),
    ]
    assert json.loads(ledger.rows[-1].body)["first_seq"] == 3
    assert ledger.append(build_row()) == 6


async def test_a_crash_loses_queued_rows_and_a_power_loss_unsynced_ones():
    ledger = MemoryLedger()
    await ledger.sync(ledger.append(build_row("k")))
    ledger.append(build_row("k"))
    ledger.save_snapshot(b"unsynced")
    await ledger.commit()
    ledger.append(build_row("k"))
    ledger.simulate_crash()
    assert (ledger.last_seq, ledger.load_snapshot_and_rows()[0]) == (2, b"unsynced")
    ledger.simulate_power_loss()
    assert (
        ledger.last_seq,
        ledger.load_snapshot_and_rows()[0],
        len(await ledger.find_rows("k")),
    ) == (1, None, 1)
