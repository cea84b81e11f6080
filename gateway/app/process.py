"""Process-level helpers shared by the server and the offline commands."""

import asyncio
import os
import pwd
import resource
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.common.data_directory import DataDirectory
from gateway.common.errors import UserError
from gateway.common.progress import track_wait

LOCK_TIMEOUT_SECONDS = 10


def get_local_actor() -> str:
    """Return the ledger's `by` value for the CLI. Only the home's OS user can run it."""
    try:
        return f"cli:{pwd.getpwuid(os.geteuid()).pw_name}"
    except KeyError:
        return f"cli:{os.geteuid()}"


def disable_core_dumps() -> None:
    """A core file would contain the keys."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def lock_home(home: DataDirectory) -> Iterator[None]:
    """Wait for a running command to finish, but fail immediately if a server holds the lock."""
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    with track_wait(f"another process to release {home.path}"):
        while not home.try_lock():
            if home.has_control_file() or time.monotonic() > deadline:
                raise UserError(
                    f"{home.path} is already in use by another Backstay process. "
                    "Stop that one, or choose another --home."
                )
            time.sleep(0.05)
    disable_core_dumps()
    try:
        yield
    finally:
        home.unlock()


async def wait_for_signal(*futures: asyncio.Future[None]) -> None:
    """Return on SIGINT or SIGTERM, or when any of `futures` completes."""
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[None] = loop.create_future()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, signalled.cancel)
    await asyncio.wait([signalled, *futures], return_when=asyncio.FIRST_COMPLETED)
