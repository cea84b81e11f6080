"""What a command prints while it waits or works."""

import asyncio
import io
import json
import socket
import sys
from contextlib import suppress

import pytest

from gateway.app import admin_client
from gateway.common import progress
from gateway.common.data_directory import DataDirectory
from gateway.common.errors import UserError
from gateway.exchange.http_transport import HttpTransport
from gateway.marketdata.calendar.feeds import fetch_feed
from gateway.node.paper_control import call_control
from gateway.store.database import translate_database_errors
from gateway.store.postgres.connection import PostgresServer
from tests.support.gateway import wait_until


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def display(monkeypatch):
    monkeypatch.setattr(progress, "_display", progress._Display())
    monkeypatch.setattr(progress, "REFRESH_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "NOTICE_DELAY_SECONDS", 0)
    with progress.run_display():
        yield progress._display


@pytest.fixture
def silent_port():
    """A listener that accepts connections and never answers, as a frozen process does."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_a_terminal_shows_a_bar_that_is_cleared_when_the_work_ends(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.track_progress("Verifying", 200) as activity:
        activity.completed = 50
        wait_until(lambda: "Verifying:  25%" in terminal.getvalue())
    assert terminal.getvalue().endswith(" \r")
    assert capsys.readouterr().out == ""


def test_a_pipe_gets_no_bar_and_one_notice_for_each_subject(display, capsys):
    for _ in range(2):
        with progress.track_progress("Verifying", 200), progress.track_wait("the exchange"):
            display.refresh()
    assert capsys.readouterr() == ("", "Waiting for the exchange. Ctrl-C stops waiting.\n")


def test_a_prompt_is_not_overwritten(display, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.suspend_display(), progress.track_progress("Backing up"):
        display.refresh()
    assert terminal.getvalue() == ""


def test_a_frozen_gateway_fails_before_the_reply_timeout(tmp_path, silent_port, monkeypatch):
    monkeypatch.setattr(admin_client, "PROBE_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(admin_client, "SOCKET_TIMEOUT_SECONDS", 0.1)
    holder = DataDirectory(tmp_path)
    assert holder.try_lock()
    holder.control.write_text(json.dumps({"port": silent_port, "secret": "secret"}))
    with pytest.raises(UserError, match="the gateway is frozen"):
        admin_client.run_admin_command(DataDirectory(tmp_path), "status", {}, str)
    holder.unlock()


async def read_exchange(url):
    transport = HttpTransport(url)
    try:
        await transport.info({"type": "allMids"})
    finally:
        await transport.close()


@pytest.mark.parametrize(
    ("send_request", "expected"),
    [
        (read_exchange, "the exchange at http://127.0.0.1:"),
        (lambda url: call_control(url, "price"), "the exchange at http://127.0.0.1:"),
        (lambda url: fetch_feed(f"{url}/secret", None), "the calendar feed at 127.0.0.1. "),
    ],
)
async def test_a_silent_server_is_named(send_request, expected, silent_port, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    request = asyncio.create_task(send_request(f"http://127.0.0.1:{silent_port}"))
    await asyncio.to_thread(wait_until, stderr.getvalue)
    request.cancel()
    with suppress(asyncio.CancelledError):
        await request
    assert stderr.getvalue().startswith(f"Waiting for {expected}")


def test_a_statement_without_a_reply_times_out(postgres, capsys):
    server = PostgresServer(postgres.url("postgres"))
    engine = server.create_engine(0.5)
    with (
        pytest.raises(UserError, match=r"did not answer in 0\.5 s"),
        translate_database_errors(server),
        engine.connect() as connection,
    ):
        connection.exec_driver_sql("SELECT pg_sleep(5)")
    with engine.connect() as connection:
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1
    engine.dispose()
    assert f"Waiting for {server}." in capsys.readouterr().err
