import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from gateway.store.ledger.interface import LedgerError, Row
from gateway.store.sqlite import ledger as ledger_module
from gateway.store.sqlite.database import SqliteDatabase

CRASH_SCRIPT = Path(__file__).with_name("crash_with_staged_rows.py")


@pytest.fixture
async def database(tmp_path):
    opened = SqliteDatabase(tmp_path / "db")
    yield opened
    await opened.close()


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


async def wait_for_flush(path, count):
    async with asyncio.timeout(10):
        while len(execute_sql(path, "SELECT seq FROM ledger")) < count:  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def test_staged_rows_are_flushed_identically_after_a_crash(tmp_path, database):
    crashed = tmp_path / "crashed"
    await asyncio.to_thread(subprocess.run, [sys.executable, CRASH_SCRIPT, crashed], check=True)
    assert execute_sql(crashed, "SELECT count(*) FROM stash") == [(3,)]
    reopened = SqliteDatabase(crashed)
    for at_ms, account in enumerate("aaba"):
        database.get_ledger(account).append(Row("decision", at_ms, b"{}", "bot", key="k"))
        await database.get_ledger(account).commit()
    every_row = "SELECT * FROM ledger ORDER BY account, seq"
    assert execute_sql(crashed, every_row) == execute_sql(database.path, every_row)
    assert execute_sql(crashed, "SELECT count(*) FROM stash") == [(0,)]
    assert reopened.get_ledger("a").last_seq == 3
    await reopened.close()


async def test_a_staged_row_is_found_and_loaded_once_before_and_after_its_flush(database):
    ledger, row = database.get_ledger("a"), Row("decision", 1, b"{}", key="k")
    ledger.append(row)
    await ledger.stage()
    assert execute_sql(database.path, "SELECT seq FROM ledger") == []
    assert await ledger.find_rows("k") == list(ledger.load_snapshot_and_rows()[1]) == [row]
    await wait_for_flush(database.path, 1)
    assert await ledger.find_rows("k") == list(ledger.load_snapshot_and_rows()[1]) == [row]


async def test_a_key_is_found_in_any_sort_position_and_after_a_restart(tmp_path):
    keys = ["1700000000000:b", "1900000000000:a", "v1:x", "1800000000000:c", "99:d"]
    for count in (1, 2):
        database = SqliteDatabase(tmp_path / "db")
        ledger = database.get_ledger("a")
        for key in keys:
            assert len(await ledger.find_rows(key)) == count - 1
            ledger.append(Row("decision", 1, b"{}", key=key))
            await ledger.commit()
            assert len(await ledger.find_rows(key)) == count
        await database.close()


async def test_a_commit_makes_staged_rows_visible_to_readers(database):
    ledger = database.get_ledger("a")
    ledger.append(Row("decision", 1, b"{}"))
    await ledger.stage()
    await ledger.commit()
    assert execute_sql(database.path, "SELECT seq FROM ledger") == [(1,)]


async def test_a_failed_flush_fails_the_ledger_without_losing_rows(database):
    ledger = database.get_ledger("a")
    trigger = "BEFORE INSERT ON ledger BEGIN SELECT RAISE(FAIL, 'broken'); END"
    execute_sql(database.path, f"CREATE TRIGGER fault {trigger}")
    ledger.append(Row("decision", 1, b"{}"))
    await ledger.stage()
    await asyncio.sleep(2 * ledger_module.FLUSH_DELAY_SECONDS)
    ledger.append(Row("decision", 2, b"{}"))
    with pytest.raises(LedgerError, match="broken"):
        await ledger.stage()
    assert "broken" in ledger.failure
    execute_sql(database.path, "DROP TRIGGER fault")
    await ledger.stage()
    assert ledger.failure is None
    assert execute_sql(database.path, "SELECT seq, at_ms FROM ledger") == [(1, 1), (2, 2)]


async def test_a_stalled_checkpoint_times_out_the_write(database, monkeypatch):
    monkeypatch.setattr(ledger_module, "CHECKPOINT_TIMEOUT_SECONDS", 0.01)
    ledger, database._wal.checkpoint_done = database.get_ledger("a"), asyncio.Event()
    ledger.append(Row("decision", 1, b"{}"))
    with pytest.raises(LedgerError, match="stalled"):
        await ledger.stage()
    database._wal.checkpoint_done = None
    await ledger.stage()
    assert ledger.failure is None


async def test_an_exit_is_committed_in_the_middle_of_a_checkpoint(database):
    ledger, database._wal.checkpoint_done = database.get_ledger("a"), asyncio.Event()
    ledger.append(Row("decision", 1, b"{}"))
    await ledger.stage(urgent=True)
    assert execute_sql(database.path, "SELECT count(*) FROM stash") == [(1,)]
    database._wal.checkpoint_done = None


async def test_a_long_queue_is_retried_by_maintenance_and_not_by_each_request(database):
    ledger = database.get_ledger("a")
    for _ in range(ledger_module.MAX_RETRIED_ROWS + 1):
        ledger.append(Row("decision", 1, b"{}"))
    ledger.failure = "the disk is full"
    with pytest.raises(LedgerError, match="full"):
        await ledger.stage()
    await database.flush()
    assert ledger.failure is None


async def test_a_lone_surrogate_can_be_staged(database):
    ledger = database.get_ledger("a")
    ledger.append(Row("decision", 1, b"{}", key="\ud800"))
    await ledger.stage()
    assert len(await ledger.find_rows("\ud800")) == 1
