"""`backstay mcp`."""

import os
import re
lazy import asyncio

import click
lazy from yarl import URL

from gateway.cli.common import home_option
from gateway.common.errors import UserError
lazy from gateway.interfaces.mcp.stdio import serve_stdio

DEFAULT_URL = "http://127.0.0.1:8787"


def _parse_gateway_url(text: str) -> str:
    try:
        url = URL(text.strip())
        if url.scheme in ("http", "https") and url.host and not (url.user or url.query_string):
            return str(url).rstrip("/").removesuffix("/mcp").removesuffix("/v1")
    except ValueError:
        pass
    raise UserError(f"BACKSTAY_URL must be the gateway's address, such as {DEFAULT_URL}")


@click.command()
@home_option
def mcp() -> None:
    """Serve MCP on standard input and output, for a running gateway.

    It reads BACKSTAY_TOKEN, and BACKSTAY_URL (default http://127.0.0.1:8787).
    `backstay agent add` prints a ready config for each client.
    """
    url = _parse_gateway_url(os.environ.get("BACKSTAY_URL", DEFAULT_URL))
    token = os.environ.get("BACKSTAY_TOKEN", "").strip()
    if not re.fullmatch(r"[!-~]+", token):
        raise UserError("set BACKSTAY_TOKEN to the token that `backstay agent add` printed")

    asyncio.run(serve_stdio(url, token))
