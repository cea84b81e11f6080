"""The baseline: a proxy that recovers and re-signs with the official SDK, and nothing else."""

import asyncio
import itertools
import sys
import time

import aiohttp
from aiohttp import web
from eth_account import Account
from hyperliquid.utils.signing import recover_agent_or_user_from_l1_action, sign_l1_action


async def serve(upstream_url: str, client_address: str) -> None:
    wallet, nonces = Account.create(), itertools.count(time.time_ns() // 1_000_000)
    session = aiohttp.ClientSession(upstream_url)

    async def exchange(request: web.Request) -> web.Response:
        body = await request.json()
        action = body["action"]
        signer = recover_agent_or_user_from_l1_action(
            action, body["signature"], None, body["nonce"], None, False
        )
        if signer.lower() != client_address:
            raise web.HTTPForbidden
        nonce = next(nonces)
        signature = sign_l1_action(wallet, action, None, nonce, None, False)
        signed = {"action": action, "nonce": nonce, "signature": signature}
        async with session.post("/exchange", json=signed) as response:
            return web.Response(body=await response.read(), content_type="application/json")

    app = web.Application()
    app.router.add_post("/exchange", exchange)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
