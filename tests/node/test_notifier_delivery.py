import asyncio
import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gateway.cli.main import backstay
from gateway.common.command_line import format_command, qualify_commands
from gateway.common.data_directory import DataDirectory
from gateway.common.errors import UserError
from gateway.node.notifications import dispatcher, targets
from gateway.node.notifications.config_file import Target, write_targets
from gateway.node.notifications.message import Message
from gateway.store.ledger.interface import Row

FILL = {"id": "1", "time_ms": 0, "market": "ETH", "side": 1, "size": "1", "price": "3000"}
FILL |= {"fee_usd": "0", "closed_pnl_usd": "0"}
CLOSE = {"trade": "T1", "market": "ETH", "agent": "bot", "size": "1", "price": "2655"}


class DeliveryHarness:
    """Its notifier `basic` has no optional topic, and `fills` has one."""

    def __init__(self, directory, monkeypatch):
        self.home, self.identity = DataDirectory(directory), SimpleNamespace(name="main")
        self.sent, self.on_delivery = [], lambda: True
        fills = Target("b", "main", "JSON", "fills", topics=("fills",))
        write_targets(self.home, [Target("a", "main", "JSON", "basic"), fills])
        monkeypatch.setattr(dispatcher, "deliver", self.deliver)
        monkeypatch.setattr(dispatcher, "RETRY_SECONDS", (0, 0))
        monkeypatch.setattr(dispatcher, "PAUSE_SECONDS", 0)
        monkeypatch.setattr(dispatcher, "FILL_DELAY_SECONDS", 0)
        self.notifier = dispatcher.Notifier(SimpleNamespace(home=self.home, network="testnet"))
        self.notifier.follow(self)

    def add_listener(self, kinds, listener):
        self.listener = listener

    async def deliver(self, url, title, body):
        self.sent.append((url, body))
        return self.on_delivery()

    async def publish_row(self, kind, body):
        self.listener(Row(kind, 0, json.dumps(body).encode()))
        for _ in range(20):
            await asyncio.sleep(0)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    return DeliveryHarness(tmp_path, monkeypatch)


async def test_optional_topics_go_only_to_notifiers_that_chose_them(harness):
    harness.notifier.send_message("main", Message("Daily summary", "text", "summary"))
    await harness.publish_row("fill", FILL)
    assert harness.sent == [("fills", "Bought 1 ETH at 3000.")]


async def test_a_liquidation_is_sent_to_every_notifier(harness):
    await harness.publish_row("close", CLOSE | {"pnl_usd": "-198", "cause": "liquidation"})
    assert [body[:20] for _, body in harness.sent] == ["Liquidated: -$198.00"] * 2


async def test_a_removed_notifier_gets_no_retry(harness):
    harness.on_delivery = lambda: write_targets(harness.home, [])  # and the delivery fails
    await harness.publish_row("fill", FILL)
    assert len(harness.sent) == 1


async def test_a_command_in_a_notification_names_its_home_and_account(harness):
    await harness.publish_row("alert", {"topic": "lockout", "text": "run `backstay unlock`"})
    assert f"`backstay unlock --account main --home {harness.home.path}`" in harness.sent[0][1]


async def test_a_plain_webhook_receives_json_at_its_exact_url():
    received = []

    async def handle_request(request):
        received.append((request.path, dict(request.query), (await request.json())["message"]))
        return web.Response()

    async with RawTestServer(handle_request) as server:
        url = str(server.make_url("/hooks/a-b?token=x%20y&method=1"))
        assert await targets.deliver(url, "title", "body")
    assert received == [("/hooks/a-b", {"token": "x y", "method": "1"}, "body")]


async def test_the_worker_restarts_after_a_crash_and_exits_when_idle(monkeypatch):
    is_first_call = iter([True])

    async def handle_request(request):
        if next(is_first_call, False):
            targets._worker.process.kill()
        return web.Response()

    monkeypatch.setenv("BACKSTAY_PASSPHRASE", "not-for-the-worker")
    monkeypatch.setattr(targets, "IDLE_TIMEOUT_SECONDS", 0.5)
    async with RawTestServer(handle_request) as server:
        url = str(server.make_url("/hook"))
        assert not await targets.deliver(url, "title", "body")
        assert await targets.deliver(url, "title", "body")
    process = targets._worker.process
    environment = await asyncio.to_thread(Path(f"/proc/{process.pid}/environ").read_bytes)
    assert b"not-for-the-worker" not in environment
    assert await asyncio.to_thread(process.wait, 30) == -signal.SIGKILL


async def test_a_remote_webhook_must_use_https():
    assert await targets.get_service_name("https://hooks.example.invalid/a") == "JSON"
    with pytest.raises(UserError, match="https://"):
        await targets.get_service_name("http://hooks.example.invalid/a")


def test_a_formatted_command_has_only_options_that_the_command_takes():
    pending = [([], backstay)]
    while pending:
        words, command = pending.pop()
        if hasattr(command, "list_commands"):
            names = command.list_commands(None)
            pending += [([*words, name], command.get_command(None, name)) for name in names]
            continue
        added = format_command(" ".join(words), "/home", "main").split()[len(words) + 1 :: 2]
        assert set(added) <= {option for param in command.params for option in param.opts}, words


def test_qualified_commands_are_quoted_for_a_shell():
    text = qualify_commands("`backstay resume`, `backstay serve --home x`", "/my home", "a;b")
    assert text == "`backstay resume --account 'a;b' --home '/my home'`, `backstay serve --home x`"
