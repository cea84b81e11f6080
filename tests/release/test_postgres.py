"""A PostgreSQL database that release 0.1.0 wrote opens whole: see `write_fixture.py`."""

import json
import subprocess
import tarfile
from decimal import Decimal
from pathlib import Path

import requests

from gateway.store.tables import HEAD
from tests.support.gateway import Gateway
from tests.support.postgres import execute_sql, find_postgres_binaries

ARCHIVE = Path(__file__).parent / "0.1.0-postgres.tar.xz"
LEDGER_QUERY = "SELECT * FROM ledger WHERE kind NOT IN ('read', 'quote')"  # retention deletes those


def restore_database(postgres, directory):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="tar")
    url = postgres.create_database()
    options = ["--set", "ON_ERROR_STOP=1", "--file", directory / "database.sql"]
    subprocess.run(
        [find_postgres_binaries() / "psql", *options, url], check=True, stdout=subprocess.DEVNULL
    )
    (directory / "home/database.url").write_text(url)
    return url


def test_the_database_is_migrated_with_its_records(postgres, tmp_path):
    url = restore_database(postgres, tmp_path)
    stored_rows = set(execute_sql(url, LEDGER_QUERY))
    tokens = json.loads((tmp_path / "tokens.json").read_text())
    assert execute_sql(url, "SELECT * FROM alembic_version") == [("0004",)]

    with Gateway(tmp_path / "home") as gateway:

        def call_api(agent, operation, **arguments):
            headers = {"Authorization": f"Bearer {tokens[agent]}"}
            return requests.post(
                f"{gateway.url}/v1/{operation}", json=arguments, headers=headers
            ).json()

        main, second = (gateway.perform("status", account=name) for name in ("main", "second"))
        assert (main["halted"], main["locked"], second["locked"]) == (True, False, True)
        assert Decimal(second["peak_usd"]) == 10_000
        [trade] = main["trades"]
        assert (trade["id"], trade["agent"], trade["is_protected"]) == ("T2", "trader", True)
        assert [Decimal(trade[key]) for key in ("stop_px", "target_px")] == [99_000, 104_000]
        agents = gateway.perform("agent_list", account="main")
        assert [agent["name"] for agent in agents] == ["trader"]
        [notifier] = gateway.perform("notify_list", account="main")
        assert notifier["service"] == "JSON"

        trades = {row["id"]: row for row in call_api("trader", "list_trades")["trades"]}
        assert trades.keys() == {"T1", "T2", "T3"}
        assert trades["T2"]["exits"] == {"trailing_pct": 5, "break_even_at_r": 3}
        [note] = call_api("trader", "read_notes", path="btc/levels")["notes"]
        assert note["text"] == "Support at 99,000 → hold"
        assert float(call_api("loser", "whoami")["policy"]["max_drawdown_pct"]) == 1
        entry = {"market": "BTC", "side": "long", "stop": 99_000}
        assert call_api("trader", "open_trade", **entry)["error"]["code"] == "halted"
        assert call_api("loser", "open_trade", **entry)["error"]["code"] == "drawdown_lockout"
        assert call_api("trader", "close_trade", trade="T2")["size"] == float(trade["size"])

        assert gateway.cli("ledger", "verify", "--checkpoint", tmp_path / "checkpoint.json")["ok"]
        verified = gateway.cli("ledger", "verify")
        assert verified["ok"]
        assert [account["account"] for account in verified["accounts"]] == ["main", "second"]

    assert execute_sql(url, "SELECT * FROM alembic_version") == [(HEAD,)]
    assert len(stored_rows) > 60 and stored_rows < set(execute_sql(url, LEDGER_QUERY))
    [(notifiers,)] = execute_sql(url, "SELECT data FROM shared_file WHERE name = 'notify.json'")
    assert b"fixture-token" not in notifiers
