"""What a serving gateway loads, and what a command prints while that gateway is frozen."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.gateway import COMMAND, Gateway

# Each costs 5 to 40 MB of resident memory, and only an optional feature needs it.
HEAVY_LIBRARIES = {
    "PIL",
    "alembic",
    "apprise",
    "eth_account",
    "exchange_calendars",
    "hyperliquid",
    "matplotlib",
    "mcp",
    "numpy",
    "optuna",
    "pandas",
    "psycopg",
    "pydantic_ai",
    "rich.console",
    "talib",
}
PRINT_MODULES_AT_EXIT = (
    "import atexit, json, sys; from gateway.cli.main import main;"
    "atexit.register(lambda: print(json.dumps(list(sys.modules)))); main()"
)


@pytest.fixture
def gateway(tmp_path):
    command = [sys.executable, "-c", PRINT_MODULES_AT_EXIT]
    with Gateway(tmp_path / "home", policy="drop-in", command=command) as gateway:
        gateway.command = COMMAND
        yield gateway


def test_status_reports_a_frozen_gateway_and_still_gets_its_reply(gateway):
    command = [*COMMAND, "status", "--json", "--home", gateway.home]
    gateway.process.send_signal(signal.SIGSTOP)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            notice = process.stderr.readline()
        finally:
            gateway.process.send_signal(signal.SIGCONT)
        assert b"Waiting for the gateway's reply" in notice
        assert float(json.load(process.stdout)["equity_usd"]) == 10_000


def test_a_serving_gateway_imports_no_heavy_library(gateway):
    reply = gateway.sdk(gateway.add_agent("bot")).market_open("BTC", True, 0.0002)
    assert "filled" in str(reply)
    gateway.cli("status")
    gateway.stop()
    modules = set(json.loads(gateway.log.splitlines()[-1]))
    assert "gateway.oms.engine" in modules
    assert not modules & HEAVY_LIBRARIES
