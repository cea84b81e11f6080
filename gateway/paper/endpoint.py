"""The exchange's API as one client address reaches it: per-IP limits and network faults."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.exchange.errors import ExchangeError, RequestRejectedError
from gateway.exchange.rate_limiter import get_action_weight, get_read_weight
from gateway.paper import fault_injection
from gateway.paper.connection import Connection, Post
from gateway.paper.exchange import PaperExchange
from gateway.paper.faults import Fault, Faults
from gateway.paper.info import InfoRequest, UnknownMarketError
from gateway.paper.rate_limiter import DEFAULT_CLIENT_ADDRESS
from gateway.protocol.actions import BadRequestError

HEARTBEAT_SECONDS = 1.0
LOST_AFTER_SECONDS = 5.0
MALFORMED = "Failed to deserialize the JSON body into the target type"
TOO_MANY_REQUESTS = "the exchange answered 429: null"

_encode = msgspec.json.encode


class ServerError(ExchangeError):
    """An HTTP 5xx. An action may have run."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(f"the exchange answered {status}: {reason}")
        self.status = status


class Endpoint:
    """With `signer`, every action is taken to be signed by that address, which is faster."""

    def __init__(
        self,
        exchange: PaperExchange,
        faults: Faults | None = None,
        *,
        signer: str | None = None,
        heartbeat_seconds: float = HEARTBEAT_SECONDS,
        client_address: str = DEFAULT_CLIENT_ADDRESS,
    ) -> None:
        self.exchange = exchange
        self.traffic = exchange.get_traffic(client_address)
        exchange.state.faults = faults or exchange.faults
        self.sockets: list[Connection] = []
        self._signer = signer
        self._heartbeat_seconds = heartbeat_seconds
        self._lag: fault_injection.ReadLag | None = None
        self._in_flight: set[asyncio.Task[bytes]] = set()

    async def info(self, query: dict[str, Any]) -> bytes:
        exchange, faults = self.exchange, self.exchange.faults
        exchange.advance()
        try:
            read = InfoRequest(exchange.state, query)
            base_weight = get_read_weight({"type": read.type}, 0)
            self._check_rate_limit(read.type, base_weight, "read_429")
            if faults.should_fire("read_5xx"):
                self.traffic.count_request(read.type, base_weight)
                raise ServerError("Bad Gateway", 502)
            answer = read.build_response()
        except BadRequestError as error:
            raise RequestRejectedError(f"{MALFORMED}: {error}", 422) from None
        except UnknownMarketError as error:
            raise ServerError(str(error), 500) from None
        rows = len(answer) if isinstance(answer, list) else 0
        self.traffic.count_request(read.type, get_read_weight(query, rows))
        if self._lag and exchange.state.now_ms < self._lag.until_ms:
            answer = self._lag.rewind(read, answer)
        if read.type in fault_injection.BALANCE_READS and faults.should_fire("zero_balance"):
            answer = fault_injection.build_empty_balance(exchange, read)
        reply = _encode(answer)
        if faults.should_fire("slow_read"):
            await asyncio.sleep(faults.random.uniform(0.2, 3))
        return reply

    async def act(self, body: bytes) -> bytes:
        faults, weight = self.exchange.faults, get_action_weight(count_batch_items(body))
        self._check_rate_limit("exchange", weight, "action_429")
        self.traffic.count_request("exchange", weight)
        if faults.should_fire("lost_request"):
            await asyncio.sleep(LOST_AFTER_SECONDS)
            raise ExchangeError("the exchange did not answer")
        if faults.should_fire("action_5xx"):
            if faults.random.random() < 0.5:
                self._deliver(body)
            raise ServerError("Bad Gateway", 502)
        delay_seconds = self.exchange.get_action_delay_ms() / 1000
        if faults.should_fire("reordered"):
            delay_seconds = max(delay_seconds, faults.random.uniform(0.05, 4))
        if delay_seconds:
            # The action runs even if its sender is cancelled.
            task = asyncio.create_task(self._deliver_late(body, delay_seconds))
            self._in_flight.add(task)
            task.add_done_callback(self._in_flight.discard)
            reply = await asyncio.shield(task)
        else:
            reply = self._deliver(body)
        if faults.should_fire("lost_reply"):
            await asyncio.sleep(LOST_AFTER_SECONDS)
            raise ExchangeError("the exchange did not answer")
        if faults.should_fire("late_reply"):
            await asyncio.sleep(faults.random.uniform(0.5, LOST_AFTER_SECONDS))
        return reply

    def _check_rate_limit(self, kind: str, weight: int, fault: Fault) -> None:
        """An injected failure costs its weight: whether a real one does is not documented."""
        if self.traffic.has_capacity(weight):
            if not self.exchange.faults.should_fire(fault):
                return
            self.traffic.count_request(kind, weight)
        self.traffic.refused += 1
        raise RequestRejectedError(TOO_MANY_REQUESTS, 429)

    async def _deliver_late(self, body: bytes, delay_seconds: float) -> bytes:
        await asyncio.sleep(delay_seconds)
        return self._deliver(body)

    def _deliver(self, body: bytes) -> bytes:
        exchange, faults = self.exchange, self.exchange.faults
        if faults.should_fire("post_only_window"):
            exchange.start_post_only(faults.random.randint(5_000, 180_000))
        if faults.should_fire("lagging_read"):
            self._lag = fault_injection.ReadLag.begin(exchange, faults.random.randint(200, 2000))
        try:
            return _encode(exchange.act(body, signer=self._signer))
        except BadRequestError as error:
            raise RequestRejectedError(f"{MALFORMED}: {error}", 422) from None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        if not self.traffic.try_add_connection():
            raise RequestRejectedError(TOO_MANY_REQUESTS, 429)
        socket = Connection(
            self.exchange,
            self.traffic,
            heartbeat_seconds=self._heartbeat_seconds,
            answer_post=self._answer_post,
            on_close=self._remove_socket,
        )
        self.sockets.append(socket)
        try:
            yield socket
        finally:
            socket.close()

    def _remove_socket(self, socket: Connection) -> None:
        self.sockets.remove(socket)
        self.traffic.remove_connection()

    async def _answer_post(self, post: Post | None) -> dict[str, Any]:
        try:
            if post is None:
                raise RequestRejectedError(MALFORMED, 422)
            if post.type == "action":
                return {"type": "action", "payload": Raw(await self.act(bytes(post.payload)))}
            query = parse_query(bytes(post.payload))
            data = Raw(await self.info(query))
        except ExchangeError as error:
            return {"type": "error", "payload": str(error)}
        return {"type": "info", "payload": {"type": query["type"], "data": data}}

    def drop_sockets(self) -> None:
        for socket in list(self.sockets):
            socket.close()


def parse_query(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
        raise RequestRejectedError(f"{MALFORMED}: {error}", 422) from None


class _Batch(Struct):
    orders: list[Raw] = []
    cancels: list[Raw] = []
    modifies: list[Raw] = []


class _Batched(Struct):
    action: _Batch


def count_batch_items(body: bytes) -> int:
    """The length of an action's batch, which decides its weight."""
    try:
        batch = msgspec.json.decode(body, type=_Batched).action
    except msgspec.MsgspecError, RecursionError, UnicodeError:
        return 1  # it is refused as soon as it is read in full
    return max(1, len(batch.orders), len(batch.cancels), len(batch.modifies))
