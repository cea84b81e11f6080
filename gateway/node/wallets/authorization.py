"""Queries the exchange for an address's role and an account's API wallets."""

import asyncio
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Struct

from gateway.common.clock import DAY_MS
from gateway.exchange.errors import ExchangeError, RequestRejectedError
from gateway.exchange.interface import ExchangeClient

WARN_BEFORE_MS = 14 * DAY_MS
WEIGHT_TIMEOUT_SECONDS = 65


class Role(Struct):
    role: str  # missing, user, agent, vault or subAccount
    data: dict[str, str] = {}

    @property
    def master(self) -> str:
        """The account that an API wallet signs for, or the owner of a sub-account."""
        return (self.data.get("user") or self.data.get("master") or "").lower()


class ApiWallet(Struct, rename="camel"):
    name: str
    address: str
    valid_until: int | None = None


async def _query_with_retry(client: ExchangeClient, query: dict[str, Any]) -> bytes:
    """Wait for request weight, which renews within a minute, without using the reserve."""
    for _ in range(WEIGHT_TIMEOUT_SECONDS):
        try:
            return await client.info(query)
        except RequestRejectedError as error:
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                raise
        await asyncio.sleep(1)
    return await client.info(query)


async def query_info[Response](
    client: ExchangeClient,
    response_type: type[Response],
    kind: str,
    *,
    urgent: bool = False,
    **fields: Any,
) -> Response:
    query = {"type": kind, **fields}
    reply = await (client.info(query, urgent=True) if urgent else _query_with_retry(client, query))
    try:
        return msgspec.json.decode(reply, type=response_type)
    except msgspec.MsgspecError as error:
        raise ExchangeError(f"the exchange's answer to {kind} cannot be read: {error}") from None


async def fetch_role(client: ExchangeClient, address: str, *, urgent: bool = False) -> Role:
    return await query_info(client, Role, "userRole", urgent=urgent, user=address)


async def fetch_named_wallets(
    client: ExchangeClient, owner: str, *, urgent: bool = False
) -> list[ApiWallet]:
    """The exchange does not list the one unnamed wallet that an account may have."""
    return await query_info(client, list[ApiWallet], "extraAgents", urgent=urgent, user=owner)


class WalletStatus(Struct):
    fault: str | None = None  # why the wallet cannot sign for the account
    expires_ms: int | None = None  # None for an unnamed wallet, whose expiry is not published

    def get_warning(self, now_ms: int) -> str | None:
        if self.fault is not None or self.expires_ms is None:
            return self.fault
        if self.expires_ms - now_ms > WARN_BEFORE_MS:
            return None
        tense = "expires" if self.expires_ms > now_ms else "expired"
        return (
            f"the API wallet {tense} on {format_utc(self.expires_ms)}. "
            "After that the gateway cannot "
            "place stops or exits: run `backstay wallet rotate`."
        )


def format_utc(at_ms: int) -> str:
    return f"{datetime.fromtimestamp(at_ms / 1000, UTC):%Y-%m-%d %H:%M} UTC"


async def fetch_wallet_status(
    client: ExchangeClient, wallet: str, owner: str, *, urgent: bool = False
) -> WalletStatus:
    # `extraAgents` has a third of the weight of `userRole`.
    for api_wallet in await fetch_named_wallets(client, owner, urgent=urgent):
        if api_wallet.address.lower() == wallet:
            return WalletStatus(expires_ms=api_wallet.valid_until)
    role = await fetch_role(client, wallet, urgent=urgent)
    if role.role == "missing":
        return WalletStatus(f"the API wallet {wallet} is not approved for {owner}")
    if role.role != "agent":
        fault = f"{wallet} is an account of its own, and a master key is never used as API wallet"
        return WalletStatus(fault)
    if role.master != owner:
        return WalletStatus(f"the API wallet {wallet} signs for {role.master}, not for {owner}")
    return WalletStatus()
