"""The routes that a Hyperliquid client expects."""

import asyncio
from collections.abc import Awaitable
from typing import Any, cast

import msgspec
from aiohttp import WSCloseCode, WSMsgType, hdrs, web
from aiohttp.log import server_logger
from aiohttp.typedefs import Handler

from gateway.custody.agent_registry import Agent
from gateway.exchange.errors import ExchangeError
from gateway.exchange.websocket import Stream
from gateway.interfaces.proxy.actions import ActionHandler
from gateway.interfaces.proxy.aliases import Aliases
from gateway.interfaces.proxy.health import HealthReport
from gateway.interfaces.proxy.info import InfoService, parse_query
from gateway.interfaces.proxy.websocket_session import ProxyServices, WebsocketSession
from gateway.marketdata.info_cache import classify_read_error
from gateway.marketdata.subscriptions import SubscriptionMultiplexer
from gateway.model.rejection import Code, Refusal
from gateway.node.node import Node
from gateway.oms.cached_reads import CachedReads
from gateway.protocol.actions import MAX_BODY_BYTES, BadRequestError
from gateway.web.body_errors import BROKEN_BODY, READ_ERRORS, refuse_broken_bodies
from gateway.web.forwarding_headers import FORWARDED_HEADER, MISDIRECTED
from gateway.web.log_throttle import LogThrottle
from gateway.web.origin_check import create_origin_middleware
from gateway.web.send_queue import SendQueue
from gateway.web.throttle import THROTTLES, Throttles

MAX_SOCKETS = 256
SOCKETS_PER_FURTHER_ACCOUNT = 4
MAX_MESSAGE_BYTES = 2 * MAX_BODY_BYTES  # so that a body just over its limit still gets a reply
_ORDER_HANDLER = web.AppKey[Handler]("order_handler")


def mount(app: web.Application, node: Node) -> None:
    services = create_services(node)
    app[THROTTLES] = services.throttles
    handlers = _ProxyHandlers(node, services)
    app.middlewares.insert(0, refuse_broken_bodies)
    check_origin = create_origin_middleware(
        node.settings.allowed_hosts, node.settings.allowed_origins
    )
    app.middlewares.insert(0, check_origin)
    app[_ORDER_HANDLER] = lambda request: check_origin(request, handlers.handle_exchange)
    # The SDK doubles the slash when its base URL ends in one.
    for root in ("/", "//"):
        app.router.add_post(f"{root}exchange", handlers.handle_exchange)
        app.router.add_post(f"{root}info", handlers.handle_info)
        app.router.add_get(f"{root}ws", handlers.handle_websocket)
    app.router.add_get("/healthz", handlers.handle_health)
    app.on_startup.append(handlers.open)
    app.on_shutdown.append(handlers.close)


def bypass_router_for_orders(runner: web.AppRunner) -> None:
    """Pass `POST /exchange` straight to the origin check and its handler. Call after `setup`.

    No other middleware or response hook applies to that route.
    """
    server = cast("web.Server", runner.server)
    route_request, handle_order = server.request_handler, runner.app[_ORDER_HANDLER]

    def dispatch_request(request: Any) -> Awaitable[web.StreamResponse]:
        is_order = request.raw_path == "/exchange" and request.method == hdrs.METH_POST
        if is_order and hdrs.EXPECT not in request.headers:  # the router sends `100 Continue`
            return handle_order(request)
        return route_request(request)

    server.request_handler = dispatch_request


def create_services(node: Node) -> ProxyServices:
    def find_account_stream(address: str) -> Stream | None:
        account = node.accounts.get(node.names_by_address.get(address, ""))
        return account.engine.stream if account else None

    def find_cached_reads(address: str) -> CachedReads | None:
        account = node.accounts.get(node.names_by_address.get(address, ""))
        return account.engine.cached_reads if account else None

    log_throttle = LogThrottle(node.clock)
    aliases = Aliases(node, log_throttle)
    multiplexer = SubscriptionMultiplexer(node.exchange_client, node.clock, find_account_stream)
    reads = InfoService(
        node.market_data, node.feed, multiplexer, aliases, node.clock, find_cached_reads
    )
    throttles = Throttles()
    actions = ActionHandler(node, log_throttle, throttles)
    return ProxyServices(actions, reads, multiplexer, aliases, node.feed.markets, throttles)


class _ProxyHandlers:
    def __init__(self, node: Node, services: ProxyServices) -> None:
        self._node = node
        self._sessions: set[WebsocketSession] = set()
        self._services = services
        self._health_report = HealthReport(node)
        self._log_filter = LogThrottle(node.clock)
        node.agents.listeners.append(self._on_revoked)
        node.stop_listeners.append(self._on_leaving)

    async def open(self, _: web.Application) -> None:
        server_logger.addFilter(self._log_filter)
        self._services.reads.subscribe_mids("")

    async def close(self, _: web.Application) -> None:
        for session in self._sessions:
            session.outbox.end(WSCloseCode.GOING_AWAY, "the gateway is stopping")
        await self._services.multiplexer.close()
        server_logger.removeFilter(self._log_filter)

    async def handle_health(self, _: web.Request) -> web.Response:
        body = await self._health_report.build_body()
        return _create_json_response(body, 200 if body["ready"] else 503)

    async def handle_exchange(self, request: web.Request) -> web.Response:
        actions = self._services.actions
        try:
            body = await _read_body(request)
        except BadRequestError as error:
            return _create_json_response(
                await actions.reject_request(Refusal(Code.BAD_REQUEST, str(error)))
            )
        channel = request.headers.get(FORWARDED_HEADER) if self._node.cluster else None
        reply = await actions.handle_action(
            body,
            "ws" if channel == "ws" else "exchange",
            is_forwarded=bool(channel),
            may_queue=channel != "ws",
        )
        return _create_json_response(reply, MISDIRECTED if reply is None else 200)

    async def handle_info(self, request: web.Request) -> web.Response:
        await self._services.throttles.read.wait()
        try:
            reply = await self._services.reads.handle_query(parse_query(await _read_body(request)))
        except (BadRequestError, ExchangeError) as error:
            # Plain text, like the exchange's own: the SDK loses the reason in a JSON error.
            status, refusal = classify_read_error(error)
            return web.Response(status=status, text=str(refusal))
        return web.Response(body=reply, content_type="application/json")

    async def handle_websocket(self, request: web.Request) -> web.StreamResponse:
        node = self._node
        max_sockets = MAX_SOCKETS + SOCKETS_PER_FURTHER_ACCOUNT * (len(node.records) - 1)
        if len(self._sessions) >= max_sockets:
            refusal = Refusal(Code.RATE_LIMITED, f"{max_sockets} websockets are open already")
            return web.Response(status=429, text=str(refusal))
        websocket = web.WebSocketResponse(max_msg_size=MAX_MESSAGE_BYTES, compress=False)
        await websocket.prepare(request)
        outbox, is_forwarded = SendQueue(websocket), FORWARDED_HEADER in request.headers
        relay = (
            node.cluster.create_relay(outbox, is_forwarded=is_forwarded) if node.cluster else None
        )
        session = WebsocketSession(self._services, outbox, relay)
        self._sessions.add(session)
        send_task = asyncio.create_task(_run_send_queue(session.outbox, request))
        try:
            async for message in websocket:
                if message.type is WSMsgType.TEXT:
                    await session.receive(message.data.encode())
                elif message.type is WSMsgType.BINARY:
                    await session.receive(message.data)
        finally:
            session.outbox.end(WSCloseCode.OK, "closed")
            await session.finish()
            self._sessions.remove(session)
            await send_task
        return websocket

    def _on_revoked(self, agent: Agent) -> None:
        for session in self._sessions:
            if session.uses_alias(agent.client_address):
                session.outbox.end(WSCloseCode.POLICY_VIOLATION, "the agent is no longer active")

    async def _on_leaving(self, account: str) -> None:
        self._services.multiplexer.remove_account(self._node.records[account].address)


async def _run_send_queue(outbox: SendQueue, request: web.Request) -> None:
    transport = request.transport
    if not await outbox.run() and transport is not None:
        transport.abort()  # a plain close would wait for the client to read


async def _read_body(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise BadRequestError(f"the body is over the limit of {MAX_BODY_BYTES} bytes") from None
    except READ_ERRORS:
        raise BadRequestError(BROKEN_BODY) from None


def _create_json_response(reply: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(reply)
    return web.Response(body=body, status=status, content_type="application/json")
