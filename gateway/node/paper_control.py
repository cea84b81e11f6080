"""Starts a paper exchange, and calls its control endpoints."""

from decimal import Decimal
from pathlib import Path
from typing import Any

import aiohttp
import msgspec

from gateway.common.errors import UserError
from gateway.common.progress import track_wait
from gateway.paper.server import PaperServer, serve_paper

STARTING_USDC = Decimal(10_000)
TIMEOUT_SECONDS = 30


async def start_paper_exchange(state_file: Path, prices: str, **options: Any) -> PaperServer:
    try:
        return await serve_paper(state_file=state_file, prices=prices, **options)
    except ValueError as error:
        raise UserError(str(error)) from None


async def call_control(url: str, control: str, **fields: object) -> dict[str, str]:
    body = msgspec.json.encode(fields)
    try:
        with track_wait(f"the exchange at {url}"):
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS)) as session,
                session.post(
                    f"{url}/paper/{control}", data=body, allow_redirects=False
                ) as response,
            ):
                reply = msgspec.json.decode(await response.read(), type=dict[str, str])
    except TimeoutError:
        raise UserError(
            f"the paper exchange at {url} did not answer in {TIMEOUT_SECONDS} s"
        ) from None
    except aiohttp.ClientError as error:
        raise UserError(f"the paper exchange at {url} did not answer: {error}") from None
    except msgspec.MsgspecError:
        raise UserError(f"{url} is not a paper exchange (HTTP {response.status})") from None
    if reply.pop("status", None) != "ok":
        raise UserError(f"the paper exchange refused: {reply.get('response')}")
    return reply
