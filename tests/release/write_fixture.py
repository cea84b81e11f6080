"""Writes a release's fixture with that release's own code: see docs/testing.md.

Usage: python -m tests.release.write_fixture OUTPUT_DIRECTORY
"""

import json
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import requests

from tests.release.json_keys import list_json_keys
from tests.release.names import NAME_LISTS
from tests.support.gateway import Gateway, run_backstay
from tests.support.postgres import Postgres, find_postgres_binaries

# A home stores the absolute paths of its policies, so it is written at the documented location.
HOME = Path("/var/lib/backstay")
RUNNER_DECISION = {
    "rationale": "The range holds.",
    "action": {"type": "wait"},
    "alerts": [{"price": 120_000, "thesis": "Range breaks up"}],
}


class ModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        function = {"name": "answer", "arguments": json.dumps(RUNNER_DECISION)}
        call = {"id": "call_1", "type": "function", "function": function}
        message = {"role": "assistant", "tool_calls": [call]}
        body = {"id": "1", "object": "chat.completion", "created": 1, "model": "scripted"}
        body["choices"] = [{"index": 0, "message": message, "finish_reason": "tool_calls"}]
        body["usage"] = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def call_api(agent, operation, **arguments):
    headers = {"Authorization": f"Bearer {agent['token']}"}
    response = requests.post(f"{agent['url']}/v1/{operation}", json=arguments, headers=headers)
    assert response.ok, response.text
    return response.json()


def run_runner(gateway, project):
    server = HTTPServer(("127.0.0.1", 0), ModelHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    run_backstay("runner", "new", project, check=True)
    (project / "policy.yaml").write_text("max_risk_per_trade_usd: 10\n")
    shutil.copy(project / "policy.yaml", policy := HOME / "policies/runner.yaml")
    agent = gateway.cli("agent", "add", "runner", "--policy", policy)
    model = {"model": "local:scripted", "base_url": f"http://127.0.0.1:{server.server_port}"}
    (project / "agent.yaml").write_text(json.dumps({"markets": ["BTC"], "models": [model]}))
    (project / ".env").write_text(f"BACKSTAY_URL={gateway.url}\nBACKSTAY_TOKEN={agent['token']}\n")
    run_backstay("runner", "run", project, "--once", check=True)


def trade_main_account(gateway):
    agent = gateway.add_agent("trader")
    gateway.add_agent("former")
    gateway.cli("agent", "revoke", "former")
    gateway.price("BTC", 100_000)
    gateway.price("ETH", 3000)
    signal = {"source": "alpha", "post": "4711", "text": "BTC long, SL 99k", "stop": 99_000}
    call_api(agent, "record_signal", market="BTC", side="long", **signal)
    trace = {"run": "run-1", "strategy": "breakout", "rationale": "Higher lows"}
    long = {"side": "long", "trace": trace}
    call_api(agent, "open_trade", market="ETH", stop=2950, target=3100, **long)
    gateway.price("ETH", 3110)
    exits = {"trailing_pct": 5, "break_even_at_r": 3}
    first = {"exits": exits, "idempotency_key": "first-btc"}
    call_api(agent, "open_trade", market="BTC", stop=99_000, target=104_000, **long, **first)
    call_api(agent, "open_trade", market="ETH", stop=3060, **long)
    gateway.price("ETH", 3059)
    gateway.price("BTC", 100_500)
    call_api(agent, "write_note", path="btc/levels", text="Support at 99,000 → hold")
    alert = {"above": 3300, "thesis": "Range breaks up", "setup": "Long, stop 3250"}
    call_api(agent, "set_alerts", market="ETH", alerts=[alert])
    call_api(agent, "watchlist", add=["SOL"])
    return agent


def lock_second_account(gateway):
    (policy := HOME / "policies/second.yaml").write_text("max_drawdown_pct: 1\n")
    gateway.cli("account", "add", "second", "--policy", policy)
    agent = gateway.add_agent("loser", None, "--account", "second")
    gateway.price("SOL", 150)
    time.sleep(5)  # The new account is reconciled.
    call_api(agent, "open_trade", market="SOL", side="long", stop=148)
    gateway.price("SOL", 135)
    return agent


def write_archive(base_name, files, agents):
    tokens = {name: agent["token"] for name, agent in agents.items()}
    (files / "tokens.json").write_text(json.dumps(tokens))
    shutil.make_archive(base_name, "xztar", files, owner="root", group="root")


def write_postgres_fixture(output_directory, scratch):
    """Write `VERSION-postgres.tar.xz` beside `output_directory`: a node's home and a SQL dump."""
    files = scratch / "postgres"
    files.mkdir()
    assert not HOME.exists(), f"{HOME} must not exist"
    gateway = Gateway(HOME)
    with Postgres() as server:
        url = server.create_database()
        gateway.start().stop()
        gateway.run("database", "move", env={"BACKSTAY_DATABASE_URL": url}).check_returncode()
        with gateway:
            agents = {"trader": trade_main_account(gateway), "loser": lock_second_account(gateway)}
            gateway.cli("halt", "--account", "main")
            gateway.cli("ledger", "checkpoint", files / "checkpoint.json", "--account", "main")
            gateway.perform("notify_add", url="json://127.0.0.1:9/fixture-token", account="main")
        options = ["--no-owner", "--file", files / "database.sql"]
        subprocess.run([find_postgres_binaries() / "pg_dump", *options, url], check=True)
    gateway.log_file.unlink()
    shutil.move(HOME, files / "home")
    write_archive(f"{output_directory}-postgres", files, agents)


def write_fixture(output_directory, scratch):
    files = scratch / "files"
    files.mkdir()
    assert not HOME.exists(), f"{HOME} must not exist"
    with Gateway(HOME) as gateway:
        agents = {"trader": trade_main_account(gateway)}
        run_runner(gateway, scratch / "runner")
        agents["loser"] = lock_second_account(gateway)
        for command in (
            ["halt"],
            ["ledger", "checkpoint", files / "checkpoint.json"],
            ["evidence", "export", files / "evidence.zip"],
            ["signals", "export", files / "signals.jsonl"],
            ["signals", "export", files / "signals.csv"],
        ):
            gateway.cli(*command, "--account", "main")
        notifier = {"url": "json://127.0.0.1:9/fixture-token", "account": "main"}
        gateway.perform("notify_add", **notifier)
        gateway.cli("backup", files / "backup.zip")
    gateway.log_file.unlink()
    shutil.move(HOME, files / "home")
    shutil.copytree(scratch / "runner/.state", files / "runner-state")
    write_archive(output_directory / "files", files, agents)
    name_lists = {name: list_names() for name, list_names in NAME_LISTS.items()}
    name_lists["json_keys"] = list_json_keys(files / "home", scratch)
    for name, lines in name_lists.items():
        (output_directory / f"{name}.txt").write_text("".join(f"{x}\n" for x in sorted(set(lines))))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_fixture(Path(sys.argv[1]).resolve(), Path(directory))
        write_postgres_fixture(Path(sys.argv[1]).resolve(), Path(directory))
