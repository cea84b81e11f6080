"""Where secrets come from: a file, the environment or a prompt. Never an argument."""

import os
import signal
import sys
from pathlib import Path

import click

from gateway.common.data_directory import DataDirectory
from gateway.common.errors import UserError
from gateway.common.progress import suspend_display
lazy from gateway.node.settings import read_settings

MAX_SECRET_BYTES = 4096


def read_secret_file(path: Path) -> str:
    with path.expanduser().open("rb") as file:
        if os.fstat(file.fileno()).st_mode & 0o004:
            raise UserError(f"every user can read {path}. Run: chmod 600 {path}")
        data = file.read(MAX_SECRET_BYTES + 1)
    if len(data) > MAX_SECRET_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_SECRET_BYTES} bytes for a secret")
    try:
        return data.decode("utf-8-sig").strip("\r\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text") from None


def read_secret(
    variable: str, prompt: str, *, confirm: bool = False, fallback: Path | None = None
) -> str:
    """From `variable`, the file named in `variable`_FILE, the `fallback` file, or a prompt."""
    # Taken out of the environment, so that no child process inherits it.
    if value := os.environ.pop(variable, None):
        return value
    if path := os.environ.get(f"{variable}_FILE") or fallback:
        return read_secret_file(Path(path))
    if not sys.stdin.isatty():
        raise UserError(f"there is no terminal to ask on: set {variable}_FILE or {variable}")
    # An event loop's own handler would leave the prompt waiting after Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with suspend_display():
            return str(click.prompt(prompt, hide_input=True, confirmation_prompt=confirm, err=True))
    finally:
        signal.signal(signal.SIGINT, handler)


def read_passphrase(home: DataDirectory, *, confirm: bool = False) -> str:
    path = read_settings(home).passphrase_file
    return read_secret("BACKSTAY_PASSPHRASE", "Vault passphrase", confirm=confirm, fallback=path)
