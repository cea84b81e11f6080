"""The paper exchange over HTTP and websocket."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from decimal import Decimal
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import WSMsgType, web
from msgspec import Struct
from yarl import URL

from gateway.common.clock import Clock, wall_clock_ms
from gateway.exchange.errors import ExchangeError, RequestRejectedError
from gateway.exchange.interface import ExchangeClient
from gateway.paper.connection import Connection
from gateway.paper.endpoint import Endpoint, ServerError, parse_query
from gateway.paper.exchange import PaperExchange
from gateway.paper.faults import Fault, Faults, Unknowns
from gateway.paper.limits import REAL_LIMITS, Limits
from gateway.paper.market_controls import MAX_CONGESTION_DELAY_MS
from gateway.paper.prices import LivePrices, create_price_source
from gateway.paper.rate_limiter import DEFAULT_CLIENT_ADDRESS
from gateway.paper.records import ActionRejectedError, Mode, format_decimal
from gateway.paper.spot import LendingOperation
from gateway.paper.state_file import StateFile
from gateway.protocol.actions import MAX_BODY_BYTES, Address
from gateway.protocol.signing import Source

# With followed prices, these go upstream: synthetic history would be wrong.
_FOLLOWED_READS = ("candleSnapshot", "fundingHistory", "predictedFundings", "recentTrades")


class _Control(Struct, forbid_unknown_fields=True):
    pass


class _Price(_Control):
    coin: str
    price: Decimal


class _NewAccount(_Control):
    address: Address
    usdc: Decimal = Decimal(10_000)
    agent: Address | None = None
    mode: Mode = "disabled"
    master: Address | None = None
    is_vault: bool = False
    spot_usdc: Decimal | None = None
    moves_margin: bool = False


class _Reset(_Control):
    address: Address
    usdc: Decimal


class _Settlement(_Control):
    coin: str
    payout: Decimal


class _Transfer(_Control):
    address: Address
    usdc: Decimal
    dex: str = ""


class _ForcedFault(_Control):
    fault: Fault


class _Rewards(_Control):
    address: Address
    usdc: Decimal


class _Lending(_Control):
    address: Address
    operation: LendingOperation
    usdc: Decimal


class _SpotFill(_Control):
    address: Address
    size: Decimal
    price: Decimal


class _Congestion(_Control):
    duration_ms: int
    delay_ms: int = MAX_CONGESTION_DELAY_MS


_CONTROLS = {
    "price": _Price,
    "account": _NewAccount,
    "reset": _Reset,
    "transfer": _Transfer,
    "rewards": _Rewards,
    "lending": _Lending,
    "spot-fill": _SpotFill,
    "settle": _Settlement,
    "congestion": _Congestion,
    "fault": _ForcedFault,
}


class PaperServer:
    def __init__(self, exchange: PaperExchange) -> None:
        self.url = ""
        self.exchange = exchange
        self.endpoint = Endpoint(exchange)
        self._endpoints = {DEFAULT_CLIENT_ADDRESS: self.endpoint}
        self.followed: ExchangeClient | None = None
        self.resources = AsyncExitStack()

    async def close(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.drop_sockets()
        await self.resources.aclose()

    def _get_endpoint(self, request: web.Request) -> Endpoint:
        address = request.remote or DEFAULT_CLIENT_ADDRESS
        if address not in self._endpoints:
            self._endpoints[address] = Endpoint(self.exchange, client_address=address)
        return self._endpoints[address]

    def create_application(self) -> web.Application:
        app = web.Application(client_max_size=2 * MAX_BODY_BYTES, middlewares=[_map_http_errors])
        app.router.add_post("/info", self._info)
        app.router.add_post("/exchange", self._act)
        app.router.add_get("/ws", self._websocket)
        app.router.add_post(f"/paper/{{control:{'|'.join(_CONTROLS)}}}", self._control)
        return app

    async def _info(self, request: web.Request) -> web.Response:
        query = parse_query(await request.read())
        source = self.followed if query.get("type") in _FOLLOWED_READS else None
        return _build_json_response(await (source or self._get_endpoint(request)).info(query))

    async def _act(self, request: web.Request) -> web.Response:
        return _build_json_response(await self._get_endpoint(request).act(await request.read()))

    async def _websocket(self, request: web.Request) -> web.WebSocketResponse:
        websocket = web.WebSocketResponse(max_msg_size=MAX_BODY_BYTES, compress=False, timeout=1)
        async with self._get_endpoint(request).connect() as socket:
            await websocket.prepare(request)
            writer = asyncio.create_task(_forward(socket, websocket))
            try:
                with suppress(ExchangeError):
                    async for message in websocket:
                        if message.type is WSMsgType.TEXT:
                            await socket.send(message.data)
            finally:
                writer.cancel()
        return websocket

    async def _control(self, request: web.Request) -> web.Response:
        # A web page can reach loopback too, but its browser then sends an Origin.
        if not ip_address(request.remote or "0.0.0.0").is_loopback or "Origin" in request.headers:
            return _build_control_error(
                "the paper controls answer only programs on this machine", 403
            )
        schema = _CONTROLS[request.match_info["control"]]
        try:
            result = self._apply(msgspec.json.decode(await request.read(), type=schema))
        except (ValueError, msgspec.MsgspecError, ActionRejectedError) as error:
            return _build_control_error(str(error), 400)
        return _build_json_response(msgspec.json.encode({"status": "ok"} | result))

    def _apply(self, control: Any) -> dict[str, str]:
        exchange = self.exchange
        if isinstance(control, _ForcedFault):
            exchange.faults.force(control.fault)
            return {}
        if isinstance(control, _Congestion):
            exchange.start_congestion(control.duration_ms, control.delay_ms)
            return {}
        if isinstance(control, _Price):
            if self.followed:
                raise ValueError("prices follow another exchange, so they cannot be set")
            exchange.set_price(control.coin, control.price)
            # The caller's next order or read must see this price and its fills.
            exchange.publish_history()
            exchange.push_states()
            return {"coin": control.coin, "price": format_decimal(control.price)}
        if isinstance(control, _Settlement):
            if self.followed:
                raise ValueError("outcomes follow another exchange, so they cannot be settled")
            exchange.settle_outcome(control.coin, control.payout)
            exchange.list_starting_spot_markets()
            exchange.publish_history()
            exchange.push_states()
            return {"coin": control.coin, "payout": format_decimal(control.payout)}
        if isinstance(control, _Transfer):
            exchange.transfer(control.address, control.usdc, dex=control.dex)
        elif isinstance(control, _Reset):
            exchange.reset_account(control.address, control.usdc)
        elif isinstance(control, _Rewards):
            exchange.claim_rewards(control.address, control.usdc)
        elif isinstance(control, _Lending):
            exchange.borrow_lend(control.address, control.operation, control.usdc)
        elif isinstance(control, _SpotFill):
            exchange.trade_spot(control.address, control.size, control.price)
        else:
            exchange.open_account(
                control.address,
                control.usdc,
                mode=control.mode,
                master=control.master,
                is_vault=control.is_vault,
            )
            if control.spot_usdc:
                exchange.open_spot_balance(control.address, control.spot_usdc)
            if control.moves_margin:
                exchange.enable_margin_moves(control.address)
            if control.agent:
                exchange.approve_agent(control.address, control.agent)
        return {"equity": format_decimal(exchange.get_equity(control.address))}


async def _forward(socket: Connection, websocket: web.WebSocketResponse) -> None:
    with suppress(ConnectionError):
        async for frame in socket:
            await websocket.send_str(frame)
    await websocket.close()


def _build_json_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")


def _build_control_error(reason: str, status: int) -> web.Response:
    return _build_json_response(msgspec.json.encode({"status": "err", "response": reason}), status)


@web.middleware
async def _map_http_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except (RequestRejectedError, ServerError) as error:
        if error.status in (429, 500):
            return _build_json_response(b"null", error.status)
        return web.Response(text=str(error), status=error.status)
    except ExchangeError as error:
        return web.Response(text=str(error), status=504)


async def serve_paper(
    *,
    state_file: Path | None,
    prices: str = "walk",
    host: str = "127.0.0.1",
    port: int = 0,
    seed: int | None = None,
    source: Source = "b",
    faults: Faults | None = None,
    unknowns: Unknowns | None = None,
    limits: Limits = REAL_LIMITS,
    clock: Clock = wall_clock_ms,
) -> PaperServer:
    """Raises `ValueError` for unusable `prices` or `state_file`, `OSError` for the address."""
    exchange = PaperExchange(
        clock,
        seed=seed or 0,
        source=source,
        faults=faults,
        unknowns=unknowns,
        limits=limits,
        markets={},
    )
    server = PaperServer(exchange)
    async with AsyncExitStack() as resources:
        if state_file:
            saved = StateFile(state_file, exchange.state)
            resources.callback(saved.close)
            exchange.block_listeners.append(saved.save)
        price_source = create_price_source(
            exchange, prices, secrets.randbits(64) if seed is None else seed
        )
        resources.push_async_callback(price_source.close)
        await price_source.start()
        server.followed = price_source.client if isinstance(price_source, LivePrices) else None
        runner = web.AppRunner(server.create_application(), access_log=None, shutdown_timeout=1)
        await runner.setup()
        resources.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, host, port).start()
        server.url = str(URL.build(scheme="http", host=host, port=runner.addresses[0][1]))
        resources.push_async_callback(_stop, asyncio.create_task(price_source.run()))
        server.resources = resources.pop_all()
    return server


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
