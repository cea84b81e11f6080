"""Runs an admin command: in the running gateway, or else in this process.

Every CLI command imports this module, so the offline path is imported lazily.
"""

import json
import select
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any

from gateway.common.data_directory import DataDirectory
from gateway.common.errors import USER_ERROR_STATUS, UserError
from gateway.common.progress import track_wait
lazy from gateway.app.offline_command import run_offline_command

LOCK_TIMEOUT_SECONDS = 60
REPLY_TIMEOUT_SECONDS = 120
PROBE_INTERVAL_SECONDS = 1
SOCKET_TIMEOUT_SECONDS = 15  # a gateway that ignores a probe for this long is frozen


def run_admin_command(
    home: DataDirectory, name: str, args: dict[str, Any], get_passphrase: Callable[[], str]
) -> Any:
    body = json.dumps(args, default=str).encode()
    if gateway := _connect_or_lock(home):
        with track_wait("the gateway's reply"):
            return json.loads(_post_command(*gateway, name, body))
    try:
        return json.loads(run_offline_command(home, name, body, get_passphrase))
    finally:
        home.unlock()


def _read_endpoint(home: DataDirectory) -> Any:
    if not home.control_link.is_symlink():
        return json.loads(home.control.read_bytes())
    port, _, secret = str(home.control_link.readlink()).partition(":")
    return {"port": int(port), "secret": secret}


def _probe_gateway(port: int) -> None:
    """Raise `TimeoutError` if the gateway's event loop does not answer a trivial request."""
    with (
        closing(HTTPConnection("127.0.0.1", port, timeout=SOCKET_TIMEOUT_SECONDS)) as connection,
        suppress(ConnectionError),  # a stopping gateway still answers the commands that it has
    ):
        connection.request("HEAD", "/")
        connection.getresponse()


def _wait_for_reply(connection: HTTPConnection) -> None:
    deadline, poller = time.monotonic() + REPLY_TIMEOUT_SECONDS, select.poll()
    poller.register(connection.sock, select.POLLIN)
    while not poller.poll(1000 * PROBE_INTERVAL_SECONDS):
        if time.monotonic() > deadline:
            raise UserError(
                f"the gateway has not finished the command in {REPLY_TIMEOUT_SECONDS} seconds, "
                "and may still do so: check `backstay status` and its log"
            )
        _probe_gateway(connection.port)


def _connect_or_lock(home: DataDirectory) -> tuple[HTTPConnection, str] | None:
    """Return a connection to the gateway and its secret, or None with the lock of `home` held."""
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    with track_wait(f"another process to release {home.path}"):
        while not home.try_lock():
            with suppress(FileNotFoundError, ConnectionRefusedError, TimeoutError):
                endpoint = _read_endpoint(home)
                connection = HTTPConnection("127.0.0.1", endpoint["port"], SOCKET_TIMEOUT_SECONDS)
                connection.connect()
                return connection, endpoint["secret"]
            if time.monotonic() > deadline:
                raise UserError(f"another process is using {home.path}, and does not answer")
            time.sleep(0.05)  # a gateway is starting or stopping, or another command is running
    return None


def _post_command(connection: HTTPConnection, secret: str, name: str, body: bytes) -> bytes:
    try:
        connection.request("POST", f"/{name}", body, {"Authorization": f"Bearer {secret}"})
        _wait_for_reply(connection)
        response = connection.getresponse()
        reply = response.read()
    except TimeoutError:
        raise UserError(
            f"the gateway is frozen: it has answered nothing for {SOCKET_TIMEOUT_SECONDS} seconds. "
            "Resume or restart its process; stops stay on the exchange. If it resumes, it may "
            "still run this command."
        ) from None
    except (OSError, HTTPException) as error:
        raise UserError(
            f"the gateway did not answer ({error}). It may have acted: check `backstay status`."
        ) from None
    finally:
        connection.close()
    if response.status == USER_ERROR_STATUS:
        raise UserError(reply.decode())
    if response.status != 200:
        raise UserError(f"the gateway failed with HTTP {response.status}: see its log")
    return reply
