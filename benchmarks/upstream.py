"""A cheap exchange with an adjustable round trip: the paper one, without its signature check."""

import asyncio
import time
from decimal import Decimal

import msgspec
import uvloop
from aiohttp import web

from gateway.common.clock import wall_clock_ms
from gateway.paper.exchange import PaperExchange
from gateway.paper.limits import LIMIT_NAMES, REAL_LIMITS
from gateway.paper.server import PaperServer

FUNDS_USD = Decimal(10**7)
# The push intervals stay real: without them, each order would push the list of all open orders.
LIMITS = REAL_LIMITS.without(*(name for name in LIMIT_NAMES if not name.endswith("_push_ms")))


class Upstream(PaperServer):
    def __init__(self) -> None:
        super().__init__(PaperExchange(wall_clock_ms, limits=LIMITS))
        self.delay_seconds = 0.0
        self.actions: list[tuple[float, float]] = []  # when each arrived, and when it was answered
        self.reads: list[float] = []

    def create_application(self) -> web.Application:
        app = super().create_application()
        app.router.add_post("/control", self._handle_control)
        return app

    async def _info(self, request: web.Request) -> web.Response:
        self.reads.append(time.monotonic())
        await asyncio.sleep(self.delay_seconds)
        return await super()._info(request)

    async def _act(self, request: web.Request) -> web.Response:
        arrived, body = time.monotonic(), await request.read()
        if self.delay_seconds:
            await asyncio.sleep(self.delay_seconds)
        signer = next(iter(self.exchange.state.masters))
        reply = msgspec.json.encode(self.exchange.act(body, signer=signer))
        self.actions.append((arrived, time.monotonic()))
        return web.Response(body=reply, content_type="application/json")

    async def _handle_control(self, request: web.Request) -> web.Response:
        """Apply the posted settings, and return the timestamps recorded since the last call."""
        settings, exchange = await request.json(), self.exchange
        self.delay_seconds = settings.get("delay_seconds", self.delay_seconds)
        address = next(iter(exchange.state.accounts))
        if settings.get("fund"):
            exchange.transfer(address, FUNDS_USD)
        for _ in range(settings.get("new_outcome_count", 0)):
            exchange.list_outcome()
        if oid := settings.get("part_fill"):
            exchange.fill_resting(address, oid, Decimal("0.01"))
        timestamps = {"now": time.monotonic(), "actions": self.actions, "reads": self.reads}
        self.actions, self.reads = [], []
        return web.json_response(timestamps)


async def serve() -> None:
    runner = web.AppRunner(Upstream().create_application(), access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve())
