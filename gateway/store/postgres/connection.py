"""PostgreSQL connection settings. The URL's password never appears in a message."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Engine, create_engine

from gateway.common.errors import UserError
from gateway.common.progress import track_wait
from gateway.store import schema
from gateway.store.database import translate_database_errors

MIN_SERVER_VERSION = 14  # the first with idle_session_timeout
SESSION_TIMEOUT_SECONDS = (
    4  # The server ends a silent session after this long, releasing its locks.
)
REPLY_TIMEOUT_SECONDS, MIGRATION_TIMEOUT_SECONDS = 120, 1800  # of one statement
# The first key of each two-key advisory lock. Account locks use the single-key form.
SCHEMA_LOCK, NODE_LOCK = 0x62730001, 0x62730002

_DEFAULT_PARAMETERS = {
    "application_name": "backstay",
    "connect_timeout": 2,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
_INVALID_URL_MESSAGE = (
    "the database URL must look like postgresql://user:password@host:5432/name, "
    "with any @ : / ? # or % in the password percent-encoded"
)


class _MonitoredConnection(psycopg.Connection[Any]):
    """Reports each wait, and times out on a frozen server, whose kernel still acknowledges TCP."""

    description: str
    reply_timeout_seconds: float

    def wait[Result](
        self, gen: PQGen[Result], interval: float = 0.1, timeout: float | None = None
    ) -> Result:
        started_at, timeout = time.monotonic(), timeout or self.reply_timeout_seconds
        try:
            with track_wait(self.description):
                return super().wait(gen, interval, timeout)
        except psycopg.OperationalError:
            if time.monotonic() - started_at < timeout:
                raise
            self.pgconn.finish()  # the statement is still active
            raise psycopg.OperationalError(f"the server did not answer in {timeout:g} s") from None


class PostgresServer:
    def __init__(self, url: str) -> None:
        self.url = url.strip()
        if not self.url.startswith(("postgresql://", "postgres://")) or not self.url.isprintable():
            raise UserError(_INVALID_URL_MESSAGE)
        try:
            self._url_parts: dict[str, Any] = conninfo_to_dict(self.url)
        except psycopg.Error, UnicodeError:  # its message quotes the URL
            raise UserError(_INVALID_URL_MESSAGE) from None
        host, port, name = (str(self._url_parts.get(key, "")) for key in ("host", "port", "dbname"))
        # An unencoded password spills into these fields, which error messages include.
        if "@" in host + name or port.strip("0123456789,"):
            raise UserError(_INVALID_URL_MESSAGE)
        self.has_password = "password" in self._url_parts
        self._description = f"PostgreSQL at {host or 'its socket'}{port and ':'}{port}/{name}"

    @classmethod
    def from_url_file(cls, path: Path) -> Self:
        try:
            return cls(path.read_text("utf-8-sig"))
        except UnicodeError:
            raise UserError(f"{path} is not UTF-8 text") from None
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    def __repr__(self) -> str:
        return self._description

    def build_parameters(self, **settings: str) -> dict[str, Any]:
        """Return psycopg connection parameters that apply the server `settings`."""
        settings = {"idle_in_transaction_session_timeout": f"{SESSION_TIMEOUT_SECONDS}s"} | settings
        options = [
            self._url_parts.get("options", ""),
            *(f"-c {k}={v}" for k, v in settings.items()),
        ]
        return (
            _DEFAULT_PARAMETERS
            | self._url_parts
            | {"options": " ".join(options), "client_encoding": "UTF8"}
        )

    def create_engine(
        self, reply_timeout_seconds: float = REPLY_TIMEOUT_SECONDS, /, **settings: str
    ) -> Engine:
        parameters = self.build_parameters(**settings)

        def open_connection() -> _MonitoredConnection:
            with track_wait(self._description):
                connection = _MonitoredConnection.connect(**parameters)
            connection.description = self._description
            connection.reply_timeout_seconds = reply_timeout_seconds
            return connection

        return create_engine(
            "postgresql+psycopg://",
            creator=open_connection,
            pool_pre_ping=True,
            hide_parameters=True,
        )

    def upgrade_schema(self) -> None:
        engine = self.create_engine(
            MIGRATION_TIMEOUT_SECONDS, idle_in_transaction_session_timeout="60s"
        )
        try:
            with translate_database_errors(self), engine.begin() as connection:
                if (connection.dialect.server_version_info or ()) < (MIN_SERVER_VERSION,):
                    raise UserError(f"{self} is too old: {MIN_SERVER_VERSION} or later is needed")
                if connection.exec_driver_sql("SHOW server_encoding").scalar() != "UTF8":
                    raise UserError(f"{self} must be created with ENCODING 'UTF8'")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({SCHEMA_LOCK}, 0)")
                schema.upgrade_schema(connection)
        finally:
            engine.dispose()


def shut_down_socket(connection: psycopg.BaseConnection[Any]) -> None:
    """Shut down the socket, failing blocked calls in any thread. Needs no server response."""
    with (
        suppress(psycopg.Error, OSError),
        socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)
