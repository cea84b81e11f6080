"""Sends notifications for ledger rows that need the owner. Each target has a queue and a task."""

import asyncio
from functools import partial

import msgspec
import structlog

from gateway.common.command_line import qualify_commands
from gateway.common.errors import UserError
from gateway.custody.encryption import Cipher
from gateway.exchange.networks import PAPER
from gateway.node.entry_report import list_trading_callers
from gateway.node.node import Node
from gateway.node.notifications.account_monitor import AccountMonitor
from gateway.node.notifications.config_file import (
    Target,
    encrypt_plaintext_urls,
    load_paper_cipher,
    read_targets,
)
from gateway.node.notifications.message import Message, Topic, build_row_message
from gateway.node.notifications.targets import deliver
from gateway.node.policy_service import FileStamp, read_file_stamp
from gateway.oms.engine import OrderEngine
from gateway.store.ledger.interface import Row

MAX_LINES = 20  # per message; further rows are only counted
RETRY_SECONDS = (2, 15, 60)
PAUSE_SECONDS = 1  # between messages, so that a burst is batched
FILL_DELAY_SECONDS = 0.1  # so that an order does not wait for a check of the notifiers' file
APPROVAL_REPEAT_MS = 30_000  # a drop-in bot retries as soon as its wait times out
NOTIFIED_KINDS = ("alert", "close", "approval_wanted", "fill")
NOTIFIED_CLOSE_CAUSES = ("stop", "liquidation")

log = structlog.get_logger()


def format_title(node: Node, account: str, subject: str) -> str:
    return f"Backstay, {account} on {node.network}: {subject}"


def get_cipher(node: Node) -> Cipher:
    """The vault must be open."""
    return load_paper_cipher(node.home) if node.network == PAPER else node.vault.cipher


def get_url(node: Node, target: Target) -> str:
    url = target.url or target.decrypt_url(get_cipher(node))
    if url is None:
        key_path = node.home.paper_notifier_key if node.network == PAPER else node.home.vault
        raise UserError(
            f"the URL of the notifier {target.id} was not encrypted with the key in {key_path}: "
            f"run `backstay notify remove {target.id}`, and add it again"
        )
    return url


class Notifier:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._queues: dict[Target, list[Message]] = {}
        self._targets: dict[str, list[Target]] = {}  # by account
        self._stamp: FileStamp = None
        self._pending_fills: dict[str, list[Row]] = {}  # by account
        self._dropped_counts: dict[Target, int] = {}
        self._tasks: dict[Target, asyncio.Task[None]] = {}
        self._last_approval_ms: dict[tuple[str, str | None], int] = {}

    def follow(self, engine: OrderEngine) -> None:
        engine.add_listener(NOTIFIED_KINDS, partial(self._on_row, engine.identity.name))

    def close(self) -> None:
        self._pending_fills.clear()
        for task in self._tasks.values():
            task.cancel()

    def _should_notify(self, account: str, row: Row) -> bool:
        if row.kind == "close":
            return msgspec.json.decode(row.body)["cause"] in NOTIFIED_CLOSE_CAUSES
        if row.kind == "alert":
            return True
        last_approval_ms = self._last_approval_ms.get((account, row.agent), -APPROVAL_REPEAT_MS)
        is_bot = msgspec.json.decode(row.body)["door"] in ("exchange", "ws")
        if is_bot and row.at_ms - last_approval_ms < APPROVAL_REPEAT_MS:
            return False
        self._last_approval_ms[account, row.agent] = row.at_ms
        return True

    def _on_row(self, account: str, row: Row) -> None:
        if row.kind == "fill":
            if not self._pending_fills:
                asyncio.get_running_loop().call_later(FILL_DELAY_SECONDS, self._enqueue_fills)
            self._pending_fills.setdefault(account, []).append(row)
        elif self._should_notify(account, row):
            asyncio.get_running_loop().call_soon(self._enqueue_rows, account, [row], None)

    def _list_targets(self, account: str, topic: Topic | None) -> list[Target]:
        home = self._node.home
        if (stamp := read_file_stamp(home.notifiers)) != self._stamp:
            try:
                targets = read_targets(home)
            except UserError as error:
                log.error("no notification was sent", cause=str(error))
                return []
            self._stamp, self._targets = stamp, {}
            for target in targets:
                self._targets.setdefault(target.account, []).append(target)
        targets = self._targets.get(account, [])
        return [target for target in targets if topic is None or topic in target.topics]

    def _enqueue_fills(self) -> None:
        pending_fills, self._pending_fills = self._pending_fills, {}
        for account, rows in pending_fills.items():
            self._enqueue_rows(account, rows, "fills")

    def _enqueue_rows(self, account: str, rows: list[Row], topic: Topic | None) -> None:
        for row in rows if self._list_targets(account, topic) else ():
            self.send_message(account, build_row_message(row, topic))

    def send_message(self, account: str, message: Message) -> None:
        for target in self._list_targets(account, message.topic):
            queue = self._queues.setdefault(target, [])
            queue.append(message)
            # Fills are dropped first, and alerts last.
            queue.sort(key=lambda queued: (not queued.is_alert, queued.topic == "fills"))
            if len(queue) > MAX_LINES:
                queue.pop()
                self._dropped_counts[target] = self._dropped_counts.get(target, 0) + 1
            if target not in self._tasks:
                self._tasks[target] = asyncio.create_task(self._drain_queue(target))

    async def _drain_queue(self, target: Target) -> None:
        try:
            while messages := self._queues.pop(target, None):
                lines = [message.line for message in messages]
                if dropped_count := self._dropped_counts.pop(target, 0):
                    lines.append(f"And {dropped_count} more: see the console.")
                title = format_title(self._node, target.account, messages[0].title)
                body = qualify_commands("\n".join(lines), self._node.home.path, target.account)
                await self._deliver_with_retries(target, title, body)
                await asyncio.sleep(PAUSE_SECONDS)
        finally:
            del self._tasks[target]

    async def _deliver_with_retries(self, target: Target, title: str, body: str) -> None:
        for wait_seconds in (0, *RETRY_SECONDS):
            await asyncio.sleep(wait_seconds)
            # Read again: it may have been removed, or re-encrypted by a passphrase change.
            stored = {current.id: current for current in self._list_targets(target.account, None)}
            if target.id not in stored:
                return
            try:
                url = get_url(self._node, stored[target.id])
            except (UserError, OSError) as error:
                log.error("a notifier's URL cannot be decrypted", cause=str(error))
                break
            if await deliver(url, title, body):
                return
        log.warning("a notification was not delivered", **target.get_public_fields())
        self._node.append_audit_record(
            target.account, "notifier_failed", target.get_public_fields()
        )


def start_notifier(node: Node) -> None:
    """Call before the engines start, so that their start-up alerts are sent too."""
    try:
        if encrypt_plaintext_urls(node.home, partial(get_cipher, node)):
            node.share_vault()
    except (UserError, OSError) as error:  # a full disk must not prevent the start
        log.error("the notifier URLs stay unencrypted until the next start", cause=str(error))
    notifier = Notifier(node)

    def start_monitor(engine: OrderEngine) -> None:
        account = engine.identity.name
        list_callers = partial(list_trading_callers, node, account)
        monitor = AccountMonitor(engine, list_callers, partial(notifier.send_message, account))
        engine.tasks.spawn(monitor.run())

    node.registry.start_listeners += [notifier.follow, start_monitor]
    node.resources.callback(notifier.close)
