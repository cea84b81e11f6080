"""The gateway and its baselines, each a real process in front of an exchange of its own."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import requests

from benchmarks.load import Signer
from gateway.paper.limits import LIMIT_NAMES
from tests.support.gateway import Gateway, wait_until
from tests.support.postgres import Postgres

# Every rule is enabled, with limits so high that none refuses.
POLICY = """
max_risk_per_trade_usd: 1000000
max_portfolio_risk_usd: 1000000
max_market_risk_pct: 90
allowed_markets: [BTC, ETH]
max_open_positions: 5
max_account_leverage: 100
max_position_notional_usd: 1000000
max_daily_loss_usd: 1000000
max_trades_per_day: 1000000
max_entries_per_minute: 1000000
rates: {requests_per_minute: 1000000, trade_writes_per_minute: 1000000}
"""
BASELINE_KEY = "0x" + "11" * 32
BASELINE_ACCOUNT = "0x" + "aa" * 20
BACKENDS = {
    "bare": os.environ["ECC_BACKEND_CLASS"],  # libsecp256k1; see `benchmarks/__init__.py`
    "bare, SDK as installed": "eth_keys.backends.NativeECCBackend",
}


@dataclass
class Target:
    url: str
    upstream_url: str
    key: str
    account: str
    pid: int

    def __post_init__(self) -> None:
        self.sign = Signer(self.key)
        self._session = requests.Session()

    def control_upstream(self, **settings: object) -> dict[str, Any]:
        return self._session.post(f"{self.upstream_url}/control", json=settings, timeout=30).json()

    def get_cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


class BenchmarkHarness:
    def __init__(self, stack: ExitStack, baselines: list[str], *, on_postgres: bool) -> None:
        self._stack = stack
        self.directory = Path(stack.enter_context(TemporaryDirectory()))
        upstream_url, _ = self._spawn_module("upstream")
        gateway = Gateway(
            self.directory / "home",
            "--exchange-url",
            upstream_url,
            policy=POLICY,
            without=LIMIT_NAMES,
        )
        if on_postgres:
            _move_to_postgres(gateway, stack.enter_context(Postgres(fsync=True)))
        self.process = stack.enter_context(gateway)
        self.agent = agent = gateway.add_agent()
        self.gateway = Target(
            gateway.url, upstream_url, agent["client_key"], agent["account"], gateway.process.pid
        )
        self.targets = {name: self._start_baseline(name) for name in ("direct", *baselines)}
        self.targets["gateway"] = self.gateway
        for target in self.targets.values():
            target.control_upstream(fund=True)
        wait_until(lambda: float(gateway.cli("status")["equity_usd"]) > 10**6)

    def _start_baseline(self, name: str) -> Target:
        url, pid = upstream_url, _ = self._spawn_module("upstream")
        address = Signer(BASELINE_KEY).wallet.address
        account = {"address": BASELINE_ACCOUNT, "agent": address}
        requests.post(f"{upstream_url}/paper/account", json=account, timeout=30).raise_for_status()
        if name in BACKENDS:
            url, pid = self._spawn_module(
                "bare", upstream_url, address, ECC_BACKEND_CLASS=BACKENDS[name]
            )
        return Target(url, upstream_url, BASELINE_KEY, BASELINE_ACCOUNT, pid)

    def _spawn_module(self, module: str, *args: str, **env: str) -> tuple[str, int]:
        command = [sys.executable, "-m", f"benchmarks.{module}", *args]
        process = subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, text=True)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process.stdout.readline().strip(), process.pid

    def call_operation(self, operation: str, **arguments: Any) -> Any:
        headers = {"Authorization": f"Bearer {self.agent['token']}"}
        url = f"{self.gateway.url}/v1/{operation}"
        response = requests.post(url, json=arguments, headers=headers, timeout=60)
        if not response.ok:
            raise RuntimeError(f"{operation} failed: {response.text}")
        return response.json() if "json" in response.headers["Content-Type"] else response.text

    def set_round_trip(self, milliseconds: int) -> None:
        for target in self.targets.values():
            target.control_upstream(delay_seconds=milliseconds / 1000)


def _move_to_postgres(gateway: Gateway, server: Postgres) -> None:
    gateway.start().stop()  # the home keeps its policy and exchange URL
    result = gateway.run(
        "database", "move", env={"BACKSTAY_DATABASE_URL": server.create_database()}
    )
    if result.returncode:
        raise RuntimeError(f"`database move` failed: {result.stderr}")
    gateway.args = gateway.args[: gateway.args.index("--policy")]


@contextmanager
def open_harness(*baselines: str, on_postgres: bool = False) -> Iterator[BenchmarkHarness]:
    with ExitStack() as stack:
        yield BenchmarkHarness(stack, list(baselines), on_postgres=on_postgres)
