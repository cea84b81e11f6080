"""Puts a home on PostgreSQL: by moving its SQLite database there, or as a further node."""

from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection, insert, select

from gateway.app.offline_command import update_database
from gateway.app.process import lock_home
from gateway.cluster.cluster import require_common_exchange
from gateway.common.data_directory import DataDirectory
from gateway.common.errors import UserError
from gateway.common.private_files import write_private_file
from gateway.common.progress import track_progress
from gateway.node.notifications.config_file import encrypt_plaintext_urls, load_cipher
from gateway.reports import signing
from gateway.store.database import translate_database_errors
from gateway.store.engines import get_read_only_engine
from gateway.store.postgres.connection import SCHEMA_LOCK, PostgresServer
from gateway.store.table_copy import TABLES, copy_tables
from gateway.store.tables import AccountRecord, HomeRecord, SharedFileRecord


def move_database(
    home: DataDirectory, server: PostgresServer, passphrase: Callable[[], str] = str
) -> dict[str, Any]:
    """All or nothing. The SQLite file is kept, under another name.

    `passphrase` is called only if a live home still has plaintext notifier URLs.
    """
    home.require_initialized()
    with lock_home(home):
        if home.database_url.exists():
            raise UserError(
                f"{home.path} is already on {PostgresServer.from_url_file(home.database_url)}"
            )
        update_database(home)
        encrypt_plaintext_urls(home, lambda: load_cipher(home, passphrase))
        server.upgrade_schema()
        reader = get_read_only_engine(home.database)
        writer = server.create_engine(
            idle_in_transaction_session_timeout="10min", synchronous_commit="on"
        )
        try:
            with (
                track_progress("Copying to PostgreSQL"),
                translate_database_errors(server),
                reader.connect() as source,
                writer.begin() as target,
            ):
                _require_empty(server, target)
                counts = copy_tables(source, target)
                signing.get_public_key(
                    home.checkpoint_key
                )  # made now, so that a joining home finds it
                for path in filter(lambda item: item.exists(), home.shared_files):
                    shared = insert(SharedFileRecord).values(name=path.name, data=path.read_bytes())
                    target.execute(shared)
                target.exec_driver_sql("ANALYZE ledger")
        finally:
            reader.dispose()
            writer.dispose()
        write_private_file(home.database_url, server.url.encode())
        moved_path = home.database.with_name(f"moved-{home.database.name}")
        for path in sorted(home.path.glob(f"{home.database.name}*"), reverse=True):
            path.rename(path.with_name(f"moved-{path.name}"))
    return {"database": repr(server), "rows": counts, "kept": str(moved_path)}


def _require_empty(server: PostgresServer, target: Connection) -> None:
    target.exec_driver_sql(f"SELECT pg_advisory_xact_lock({SCHEMA_LOCK}, 0)")
    tables: list[Any] = [*TABLES, SharedFileRecord]
    if any(target.execute(select(item).limit(1)).first() for item in tables):
        raise UserError(f"{server} is in use by another home. Give an empty database.")


def join_cluster(home: DataDirectory, server: PostgresServer) -> dict[str, Any]:
    """An empty database makes this the first node of a new cluster."""
    with lock_home(home):
        if home.location.exists() or home.vault.exists():
            raise UserError(
                f"{home.path} is a home already. Join with a new --home, "
                "or take this one along with `backstay database move`."
            )
        server.upgrade_schema()
        engine = server.create_engine()
        try:
            with translate_database_errors(server), engine.connect() as connection:
                binding = connection.execute(select(HomeRecord)).first()
                files: Sequence[Any] = connection.execute(select(SharedFileRecord)).all()
                accounts = len(connection.execute(select(AccountRecord)).all())
        finally:
            engine.dispose()
        if binding:
            require_common_exchange(binding.network, binding.exchange_url)
        for name, data in files:  # reports read their key without opening a node
            if name == home.checkpoint_key.name:
                write_private_file(home.checkpoint_key, data)
        write_private_file(home.database_url, server.url.encode())
    return {"database": repr(server), "accounts": accounts}
