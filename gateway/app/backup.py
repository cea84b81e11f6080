"""Backs up a home to one zip file, and restores it. The copy is always SQLite."""

import asyncio
import os
import shutil
import sqlite3
import tempfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec
from msgspec import Struct
from sqlalchemy import select

from gateway.app.offline_command import update_database
from gateway.common.clock import wall_clock_ms
from gateway.common.data_directory import DataDirectory
from gateway.common.errors import UserError
from gateway.common.private_files import write_private_file
from gateway.common.progress import track_progress, track_wait
from gateway.custody.agent_registry import suspend_stored_agents
from gateway.model.events import KINDS, Halted
from gateway.node.notifications import config_file
from gateway.node.policy_service import PolicySubject
from gateway.policy import loader
from gateway.store.database import translate_database_errors
from gateway.store.engines import get_read_only_engine, is_postgres
from gateway.store.ledger.interface import Row
from gateway.store.sqlite.database import SqliteDatabase
from gateway.store.table_copy import copy_tables
from gateway.store.tables import HEAD, AccountRecord, AgentRecord, OutboxRecord, SharedFileRecord

FORMAT = 1
MANIFEST = "backstay-backup.json"
MAX_MANIFEST_BYTES = 2**16
COPY_CHUNK_BYTES = 2**20
WAL_HEADER_BYTES = 32
MAX_PAPER_COPY_ATTEMPTS = 10
_CORRUPTION_ERRORS = (
    BadZipFile,
    KeyError,
    EOFError,
    RuntimeError,
    ValueError,
    zlib.error,
    msgspec.DecodeError,
)


class _Header(Struct):
    format: int


class _Manifest(_Header):
    at_ms: int
    home: str
    files: list[str]  # a zip file's own list has no checksum


def _get_shared_members(home: DataDirectory) -> list[Path]:
    """The metrics token may be replaced after a backup, and the notifier key decrypts its URLs."""
    excluded = (home.metrics_token, home.paper_notifier_key)
    return [path for path in home.shared_files if path not in excluded]


def _get_members(home: DataDirectory) -> list[Path]:
    """The database comes last: a directory is a home only once it has one."""
    return [
        *_get_shared_members(home),
        home.settings,
        home.paper_state,
        home.candles,
        home.database,
    ]


def create_backup(
    home: DataDirectory, path: Path, passphrase: Callable[[], str] = str
) -> dict[str, Any]:
    """Write a consistent snapshot to `path`. Gateways may be running.

    `passphrase` is called only if a live home still has plaintext notifier URLs.
    """
    home.require_initialized()
    if path.exists():
        raise UserError(f"{path} exists, and a backup never replaces another")
    if not path.parent.is_dir():
        raise UserError(f"there is no directory {path.parent}")
    at_ms = wall_clock_ms()
    with (
        tempfile.TemporaryDirectory(dir=path.parent, prefix=".backstay-") as directory,
        track_progress("Backing up"),
    ):
        copy = DataDirectory(Path(directory))
        if is_postgres(home.location):
            asyncio.run(_copy_postgres(home, copy))
        else:
            _copy_sqlite_home(home, copy)
        config_file.encrypt_plaintext_urls(copy, lambda: config_file.load_cipher(home, passphrase))
        if home.paper_state.exists():
            _copy_paper_state(home.paper_state, copy.paper_state)
        if home.candles.exists():
            _copy_sqlite(home.candles, copy.candles)
        if home.settings.exists():
            shutil.copyfile(home.settings, copy.settings)
        database = SqliteDatabase(copy.database)
        rows = {
            record.name: database.get_ledger(record.name).last_seq
            for record in database.list_records(AccountRecord)
        }
        asyncio.run(database.close())
        members = list(filter(Path.exists, _get_members(copy)))
        manifest = _Manifest(FORMAT, at_ms, str(home.path), [member.name for member in members])
        temporary_path = copy.path / "backup.zip"
        temporary_path.touch(0o600)
        with temporary_path.open("wb") as file:
            with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(MANIFEST, msgspec.json.encode(manifest))
                for member in members:
                    with (
                        member.open("rb") as source,
                        archive.open(member.name, "w", force_zip64=True) as packed,
                    ):
                        _copy_stream(
                            source, packed, f"Packing {member.name}", member.stat().st_size
                        )
            file.flush()
            os.fsync(file.fileno())
        temporary_path.rename(path)
    has_notifier_key = home.paper_notifier_key.exists()
    return {
        "file": str(path),
        "bytes": path.stat().st_size,
        "last_rows": rows,
        "notifier_key": str(home.paper_notifier_key) if has_notifier_key else None,
    }


def _copy_stream(source: IO[bytes], target: IO[bytes], description: str, size_bytes: int) -> None:
    with track_progress(description, size_bytes) as activity:
        while chunk := source.read(COPY_CHUNK_BYTES):
            activity.completed += target.write(chunk)


def _copy_sqlite(source: Path, target: Path) -> None:
    try:
        with (
            closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True)) as original,
            closing(sqlite3.connect(target)) as copy,
        ):
            with track_wait(f"a lock on {source}"):  # this times out, where `backup` would hang
                original.execute("PRAGMA schema_version")
            original.backup(copy)
    except sqlite3.Error as error:
        raise UserError(f"{source} cannot be copied: {error}") from None


def _copy_paper_state(source: Path, target: Path) -> None:
    """The paper exchange locks its database exclusively. Copying the file and then the WAL is
    consistent, unless the WAL was reset in between, which changes its header."""
    log, copied_log = (path.with_name(f"{path.name}-wal") for path in (source, target))

    def read_log(max_bytes: int = -1) -> bytes:
        with suppress(FileNotFoundError), log.open("rb") as file:
            return file.read(max_bytes)
        return b""

    for _ in range(MAX_PAPER_COPY_ATTEMPTS):
        header = read_log(WAL_HEADER_BYTES)
        shutil.copyfile(source, target)
        copied_log.write_bytes(read_log())
        if header == read_log(WAL_HEADER_BYTES):
            with closing(sqlite3.connect(target)) as copy:
                copy.execute("PRAGMA wal_checkpoint")
            return
    raise UserError(f"{source} changes too fast to be copied: stop the gateway first")


def _copy_sqlite_home(home: DataDirectory, copy: DataDirectory) -> None:
    _copy_sqlite(home.database, copy.database)
    # After the database, so that no account lacks its wallet.
    for path in filter(Path.exists, _get_shared_members(home)):
        shutil.copyfile(path, copy.path / path.name)
    update_database(copy)


async def _copy_postgres(home: DataDirectory, copy: DataDirectory) -> None:
    database = SqliteDatabase(copy.database)
    names = {path.name for path in _get_shared_members(home)}
    try:
        with (
            translate_database_errors(home.location),
            get_read_only_engine(home.location).connect() as source,
        ):
            if source.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() != HEAD:
                raise UserError("the database is of another release: back it up with that one")
            with database.engine.begin() as target:
                copy_tables(source, target)
            files: Sequence[Any] = source.execute(select(SharedFileRecord)).all()
            messages = source.execute(select(OutboxRecord)).all()
        for name, data in files:
            if name in names:
                write_private_file(copy.path / name, data)
        for message in sorted(messages):
            ledger, key = database.get_ledger(message.account), f"mail:{message.id}"
            if not await ledger.find_rows(key):
                ledger.append(
                    Row(message.kind, wall_clock_ms(), message.body, message.agent, key=key)
                )
    finally:
        await database.close()


async def restore_backup(home: DataDirectory, path: Path, by: str) -> dict[str, Any]:
    """Restore `path` into the new `home`, whose lock the caller must hold.

    The backup lacks later losses, lockouts, revocations and request keys. So every account is
    halted, and every agent is suspended.
    """
    if home.location.exists() or home.vault.exists():
        raise UserError(f"{home.path} is a home already. Restore into a new --home.")
    with tempfile.TemporaryDirectory(dir=home.path, prefix=".restore-") as directory:
        copy = DataDirectory(Path(directory))
        manifest = _extract_archive(path, copy)
        database = SqliteDatabase(copy.database)
        try:
            accounts = database.list_records(AccountRecord)
            agents = [
                record for record in database.list_records(AgentRecord) if record.revoked_ms is None
            ]
            _relocate_policies(database, [*accounts, *agents], Path(manifest.home), home)
            suspended = suspend_stored_agents(database, wall_clock_ms())
            for agent in suspended:
                body = msgspec.json.encode({"by": by})
                row = Row("agent_suspended", wall_clock_ms(), body, agent.name)
                database.get_ledger(agent.account).append(row)
            reason = "the database was restored from a backup"
            halted = msgspec.json.encode(Halted(by, halted=True, reason=reason))
            for account in accounts:
                ledger = database.get_ledger(account.name)
                await ledger.sync(ledger.append(Row(KINDS[Halted], wall_clock_ms(), halted)))
        finally:
            await database.close()
        is_key_missing = not _restore_paper_notifier_key(
            copy, DataDirectory(Path(manifest.home)), home
        )
        for member in filter(Path.exists, _get_members(copy)):
            if not (home.path / member.name).exists():  # settings that were put here first stay
                member.rename(home.path / member.name)
    return {
        "home": str(home.path),
        "made_ms": manifest.at_ms,
        "accounts": [record.name for record in accounts],
        "agents": len(agents),
        "suspended": [{"account": record.account, "name": record.name} for record in suspended],
        "missing_notifier_key": str(home.paper_notifier_key) if is_key_missing else None,
    }


def _restore_paper_notifier_key(
    copy: DataDirectory, original: DataDirectory, new: DataDirectory
) -> bool:
    """Copy the key from the original home. Return False if it is needed and was not found."""
    targets = []
    if copy.paper_passphrase.exists():
        with suppress(UserError):  # a damaged notify.json must not prevent the restore
            targets = [target for target in config_file.read_targets(copy) if target.encrypted_urls]
    for source in (new, original):
        with suppress(OSError, UserError):
            key = source.paper_notifier_key.read_bytes()
            cipher = config_file.load_paper_cipher(source)
            if any(target.decrypt_url(cipher) for target in targets):
                write_private_file(new.paper_notifier_key, key)
                return True
    return not targets


def _extract_archive(path: Path, copy: DataDirectory) -> _Manifest:
    try:
        with ZipFile(path) as archive:
            with archive.open(MANIFEST) as file:
                data = file.read(MAX_MANIFEST_BYTES)
            if (file_format := msgspec.json.decode(data, type=_Header).format) != FORMAT:
                raise UserError(f"{path} has format {file_format}, not {FORMAT}: upgrade Backstay")
            manifest = msgspec.json.decode(data, type=_Manifest)
            for member in _get_members(copy):
                if member == copy.database or member.name in manifest.files:
                    member.touch(0o600)
                    with archive.open(member.name) as packed, member.open("wb") as unpacked:
                        size_bytes = archive.getinfo(member.name).file_size
                        _copy_stream(packed, unpacked, f"Unpacking {member.name}", size_bytes)
                        unpacked.flush()
                        os.fsync(unpacked.fileno())
            return manifest
    except _CORRUPTION_ERRORS as error:
        raise UserError(f"{path} is not a Backstay backup, or is damaged: {error}") from None


def _relocate_policies(
    database: SqliteDatabase, subjects: list[PolicySubject], old: Path, new: DataDirectory
) -> None:
    """Copy each policy into the new home, unless its file is outside any home and unchanged."""
    copies: dict[tuple[Path, str], Path] = {}
    for subject in subjects:
        source, text = subject.policy_source, subject.policy_text
        if source is None or text is None or source in loader.PRESETS:
            continue
        path = Path(source)
        is_in_a_home = (
            path.is_relative_to(old) or DataDirectory(path.parent.parent).location.exists()
        )
        if not is_in_a_home and _read_policy_text(source) == text:
            continue
        if (path, text) not in copies:
            is_taken = new.policies / path.name in copies.values()
            name = f"{len(copies)}-{path.name}" if is_taken else path.name
            copies[path, text] = new.policies / name
            loader.write_copy(copies[path, text], text.encode())
        database.update_fields(subject, policy_source=str(copies[path, text]))


def _read_policy_text(source: str) -> str | None:
    try:
        return loader.read_policy(source)[1]
    except UserError:
        return None
