"""Runs a node as the gateway server."""

import asyncio
import gc
import os
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import structlog
import uvloop
from aiohttp import web

from gateway.app import bootstrap
from gateway.app.admin_server import start_admin_server
from gateway.app.huge_pages import collapse_heap
from gateway.app.process import get_local_actor, lock_home, wait_for_signal
from gateway.app.routes import create_app
from gateway.common.data_directory import DataDirectory
from gateway.common.errors import UserError
from gateway.common.logging import configure_logs
from gateway.exchange.networks import PAPER, validate_exchange_url
from gateway.interfaces.proxy.routes import bypass_router_for_orders
from gateway.node import wallet_monitor
from gateway.node.account_creation import FIRST_ACCOUNT, add_paper_account
from gateway.node.node import Node
from gateway.node.notifications import dispatcher
from gateway.node.settings import Settings, read_settings
from gateway.policy import loader
from gateway.store.tables import AccountRecord

WRITE_RETRY_SECONDS = 0.1
DRAIN_TIMEOUT_SECONDS = 10  # for requests in flight at shutdown

log = structlog.get_logger()


@dataclass(frozen=True)
class ServeOptions:
    port: int | None
    account: str | None
    policy: str | None
    prices: str | None
    exchange_url: str | None


def run_gateway(
    home: DataDirectory,
    options: ServeOptions,
    get_passphrase: Callable[[], str],
    announce: Callable[[Node], None],
) -> None:
    """Run the gateway until SIGINT, SIGTERM or a background task failure."""
    if options.policy is not None:
        loader.read_policy(options.policy)
    settings = read_settings(home)
    configure_logs(settings.log_level, settings.log_format)
    tls_context = _create_tls_context(settings)
    port = settings.port if options.port is None else options.port

    def announce_safely(node: Node) -> None:
        with suppress(OSError):  # stdout may be a file on a full disk
            announce(node)

    async def run_server(listener: socket.socket) -> None:
        async with bootstrap.open_node(home) as node:
            node.url = settings.get_url(listener.getsockname()[1])
            await _start_node(node, options, get_passphrase)
            app = create_app(node)
            bootstrap.start_background_services(node)
            runner = web.AppRunner(app, access_log=None, shutdown_timeout=DRAIN_TIMEOUT_SECONDS)
            await runner.setup()
            bypass_router_for_orders(runner)
            try:
                await start_admin_server(node, get_local_actor())
                await web.SockSite(runner, listener, ssl_context=tls_context, backlog=1024).start()
                _tune_interpreter()
                node.serving = True
                asyncio.get_running_loop().call_soon(announce_safely, node)  # after the handlers
                await wait_for_signal(node.failed)
                node.serving = False
            finally:
                await runner.cleanup()  # before any engine stops
            if node.failed.done():
                log.error("a background task crashed", exc_info=node.failed.exception())
                raise UserError("the gateway stopped after a fault: see its log")
        log.info("stopped; stops stay on the exchange")

    with lock_home(home), _bind_socket(settings.host, port) as listener:
        uvloop.run(run_server(listener))


async def _start_node(node: Node, options: ServeOptions, get_passphrase: Callable[[], str]) -> None:
    url = node.binding.exchange_url
    if options.exchange_url is not None:
        url = validate_exchange_url(options.exchange_url)
    if options.prices and (node.network != PAPER or url):
        raise UserError(
            f"--prices is for the built-in paper exchange, not for {url or node.network}"
        )
    if cluster := bootstrap.get_cluster(node):
        await cluster.prepare_to_serve(url)
    if not node.records:
        name = options.account or FIRST_ACCOUNT
        add_paper_account(node, name, options.policy or "default", get_local_actor())
    elif options.policy is not None and node.cluster:
        raise UserError(
            "on PostgreSQL, --policy would undo other nodes' changes at every restart. "
            "Leave it out, and set the policy once with `backstay policy use`."
        )
    elif options.policy is not None:
        # The first account, so that adding a second does not break a service's command line.
        record = node.registry.get_record(options.account or next(iter(node.records)))
        if not _try_write(use_policy := partial(_use_policy, node, record, options.policy)):
            node.spawn_task(_retry_write(use_policy))
    node.binding.exchange_url = url  # saved only after a successful start
    bootstrap.unlock_vault(node, get_passphrase)
    await bootstrap.open_exchange_client(node, options.prices or "walk")
    if node.network != PAPER:
        await wallet_monitor.require_approved_wallet(node)
    dispatcher.start_notifier(node)
    await bootstrap.start_accounts(node)
    if node.network != PAPER:
        node.spawn_task(wallet_monitor.monitor_wallets(node))
    if not _try_write(save_binding := partial(node.database.save_records, node.binding)):
        node.spawn_task(_retry_write(save_binding))


def _use_policy(node: Node, record: AccountRecord, source: str) -> None:
    node.enforcer.set_account_policy(record, source, get_local_actor())


def _try_write(write: Callable[[], None]) -> bool:
    """A full disk must not prevent the start, because exits need the gateway."""
    try:
        write()
    except (UserError, OSError) as error:
        log.error("a start-up option is not saved yet, and will be retried", cause=str(error))
        return False
    return True


async def _retry_write(write: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(WRITE_RETRY_SECONDS)
        with suppress(UserError, OSError):
            return write()


def _tune_interpreter() -> None:
    gc.freeze()  # a full collection would walk every imported module while an order waits
    # A collection holds the event loop for about 0.5 microseconds per young object.
    gc.set_threshold(1000, 1, 1000)
    # An order releases the GIL about 20 times, and a busy thread would hold it 5 ms each time.
    sys.setswitchinterval(0.0002)
    collapse_heap()


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UserError(f"cannot listen on {host}:{port}: {cause}. Try another --port.") from None


def _create_tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = f"{settings.tls_cert} and {settings.tls_key}"
        raise UserError(f"{files} are not a readable certificate and its key: {error}") from None
    return context
