"""The transport to an exchange over HTTP and websocket."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from gateway.common.progress import track_wait
from gateway.exchange.connection_pool import (
    CONNECT_TIMEOUT_SECONDS,
    KEEP_ALIVE_SECONDS,
    ConnectionPool,
)
from gateway.exchange.dialer import create_proxy_headers, find_proxy
from gateway.exchange.errors import ExchangeError, RequestRejectedError, check_status
from gateway.exchange.transport import Socket

ACTION_TIMEOUT_SECONDS = 20  # congestion can delay an action by 15 s
READ_TIMEOUT_SECONDS = 10
MAX_FRAME_BYTES = 16 * 1024 * 1024

_NEVER_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)
_WARMING_READS = ("clearinghouseState", "exchangeStatus")


class HttpTransport:
    """Actions have a connection pool of their own, in which no request waits for another."""

    def __init__(self, base_url: str) -> None:
        base = URL(base_url.rstrip("/"))
        self._info_url, self._ws_url = base / "info", base / "ws"
        self._info_path = self._info_url.raw_path.encode()
        self._action_path = (base / "exchange").raw_path.encode()
        self._description = f"the exchange at {base.origin()}"
        proxy = find_proxy(base)
        self._proxy_options: dict[str, Any] = {}
        if proxy:  # the credentials stay out of the URL, which errors quote
            self._proxy_options = {
                "proxy": proxy.origin(),
                "proxy_headers": create_proxy_headers(proxy),
            }
        self._actions = ConnectionPool(base, proxy)
        self.is_warm = self._actions.is_warm
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        self._actions.close()
        await self._reads().close()

    async def info(self, query: dict[str, Any], *, urgent: bool = False) -> bytes:
        with track_wait(self._description):
            return check_status(*await self._read(query, urgent))

    async def act(self, body: bytes, *, items: int, urgent: bool) -> bytes:
        with track_wait(self._description):
            reply = await self._actions.post(self._action_path, body, ACTION_TIMEOUT_SECONDS)
        return check_status(*reply)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Socket]:
        try:
            async with self._reads().ws_connect(
                self._ws_url,
                max_msg_size=MAX_FRAME_BYTES,
                timeout=aiohttp.ClientWSTimeout(ws_close=1),
                **self._proxy_options,
            ) as websocket:
                yield _Socket(websocket)
        except (aiohttp.ClientError, OSError) as error:
            raise ExchangeError(f"the exchange's websocket failed: {_describe(error)}") from None

    def _reads(self) -> aiohttp.ClientSession:
        """Made on first use, because it needs a running loop."""
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(READ_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS),
            headers={"Content-Type": "application/json"},
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        return self._session

    async def _read(self, query: dict[str, Any], urgent: bool) -> tuple[int, bytes]:
        session, body = self._reads(), msgspec.json.encode(query)
        if urgent and query["type"] in _WARMING_READS:
            # These keep a connection open, so a stop after a quiet hour needs no TLS handshake.
            return await self._actions.post(
                self._info_path, body, READ_TIMEOUT_SECONDS, warming=True
            )
        if session.closed:
            raise RequestRejectedError("the link to the exchange is closed")
        try:
            async with session.post(
                self._info_url, data=body, allow_redirects=False, **self._proxy_options
            ) as response:
                return response.status, await response.read()
        except _NEVER_SENT as error:
            raise RequestRejectedError(
                f"the exchange cannot be reached: {_describe(error)}"
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            raise ExchangeError(f"the exchange did not answer: {_describe(error)}") from None


class _Socket:
    def __init__(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        self._websocket = websocket

    async def send(self, text: str) -> None:
        try:
            await self._websocket.send_str(text)
        except (aiohttp.ClientError, OSError) as error:
            raise ExchangeError(f"the exchange's websocket failed: {_describe(error)}") from None

    async def __aiter__(self) -> AsyncIterator[str]:
        async for message in self._websocket:
            if message.type is aiohttp.WSMsgType.TEXT:
                yield message.data


def _describe(error: Exception) -> str:
    return str(error) or ("timed out" if isinstance(error, TimeoutError) else type(error).__name__)
