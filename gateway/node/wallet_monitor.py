"""Checks periodically that the exchange still accepts a live home's API wallets."""

import asyncio
from http import HTTPStatus

import structlog

from gateway.common.clock import DAY_MS
from gateway.common.errors import UserError
from gateway.exchange.errors import ExchangeError, RequestRejectedError
from gateway.exchange.networks import NETWORKS
from gateway.node.node import Node
from gateway.node.wallets.authorization import WalletStatus, fetch_wallet_status
from gateway.store.tables import AccountRecord

CHECK_INTERVAL_SECONDS = 3600
CHECK_SPACING_SECONDS = 10  # a check costs up to 80 request weight

log = structlog.get_logger()


async def check_wallet(node: Node, record: AccountRecord, *, urgent: bool = False) -> WalletStatus:
    wallet = node.vault.get_wallet(record.address).address
    node.wallet_statuses[record.name] = status = await fetch_wallet_status(
        node.exchange_client, wallet, record.owner, urgent=urgent
    )
    return status


async def require_approved_wallet(node: Node) -> None:
    """One approved wallet is enough: an expired one must not leave other accounts unmonitored.

    `monitor_wallets` checks the rest later, so that the engines' first reads get the weight.
    It also checks them if no request weight is left now, because exits must not wait for it.
    """
    errors = []
    try:
        for record in list(node.records.values()):
            errors.append((await check_wallet(node, record, urgent=True)).fault)
            if not errors[-1]:
                break
    except ExchangeError as error:
        if isinstance(error, RequestRejectedError) and error.status == HTTPStatus.TOO_MANY_REQUESTS:
            log.warning("the API wallet's check is postponed", cause=str(error))
            return
        raise UserError(f"cannot check the API wallet at {node.exchange_url}: {error}") from None
    if all(errors):
        raise UserError(
            f"{errors[0]}. If it is new, approve it at {NETWORKS[node.network].approval_page}. "
            "If it has lapsed, never approve it again: run `backstay wallet rotate`."
        )


async def monitor_wallets(node: Node) -> None:
    """Log a wallet's warning after every check, and raise it as an alert at most once a day."""
    checked_names = set(node.wallet_statuses)
    last_alert_ms: dict[str, int] = {}
    while True:
        for name, record in list(node.records.items()):
            if name not in checked_names:
                await asyncio.sleep(CHECK_SPACING_SECONDS)
                try:
                    await check_wallet(node, record)
                except ExchangeError as error:
                    log.warning("the API wallet cannot be checked", cause=str(error))
            for warning in node.get_wallet_warnings(name):
                log.warning("the API wallet needs attention", account=name, cause=warning)
                is_due = node.clock() - last_alert_ms.get(name, -DAY_MS) >= DAY_MS
                if is_due and name in node.accounts:
                    last_alert_ms[name] = node.clock()
                    node.accounts[name].engine.raise_alert("wallet_expiring", warning)
        checked_names.clear()
        await asyncio.sleep(CHECK_INTERVAL_SECONDS)
