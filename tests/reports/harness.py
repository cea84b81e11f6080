"""An agent on a running gateway, and helpers that build ledgers without one."""

import asyncio
import base64
import json
import random
import sqlite3
from contextlib import closing
from decimal import Decimal
from unittest.mock import patch

import msgspec
import requests
from click.testing import CliRunner

from gateway.cli.main import backstay
from gateway.common.errors import UserError
from gateway.model.candle import Candle
from gateway.reports.ledger_reader import LedgerReader
from gateway.store.ledger.hash_chain import GENESIS, PRUNABLE_KINDS, compute_row_hash
from gateway.store.ledger.interface import Row
from gateway.store.sqlite.database import SqliteDatabase
from gateway.store.tables import AccountRecord, HomeRecord

START_MS = 1_735_689_600_000  # 2025-01-01
HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(50)).decode()
PERMISSIVE_POLICY = """
loss_decay_minutes: 0.0001
max_entries_per_minute: 1000000
rates: {requests_per_minute: 1000000, trade_writes_per_minute: 1000000}
"""


class Agent:
    def __init__(self, gateway, name, *args):
        self.gateway, self.keys = gateway, gateway.add_agent(name, None, *args)
        self._session = requests.Session()
        self._session.headers["Authorization"] = f"Bearer {self.keys['token']}"

    def post(self, operation, **arguments):
        return self._session.post(f"{self.gateway.url}/v1/{operation}", json=arguments, timeout=300)

    def __call__(self, operation, **arguments):
        response = self.post(operation, **arguments)
        assert response.status_code == 200, response.text
        return response.json()

    def get_refusal(self, operation, **arguments):
        return self.post(operation, **arguments).json()["error"]["message"]

    def round_trip(self, market="ETH", stop=2970, **trace):
        """Quote, open and close a long at an unmoved price, which loses the spread and fees."""
        intent = {"market": market, "side": "long", "stop": stop, "risk_usd": 5}
        intent["trace"] = trace or None
        self("quote_trade", **intent)
        self("open_trade", **intent)
        self("close_trade", market=market, trace=trace or None)


def run_command(home, *args, status=0):
    """Run a command in this process, which spares its imports. Returns what it printed."""
    with patch("os.nice"):
        result = CliRunner().invoke(backstay, [*map(str, args), "--home", str(home)])
    if isinstance(result.exception, UserError) and status:
        return str(result.exception)
    assert result.exit_code == status, (result.output, result.exception)
    return json.loads(result.stdout) if "--json" in args else result.output


def build_row(kind, at_ms=START_MS, body=None, **tags):
    return Row(kind, at_ms, msgspec.json.encode(body or {}), **tags)


def store_rows(home, rows, account="main", records=()):
    """Append rows to an account's ledger, in a home that is made if need be."""

    async def write():
        home.mkdir(mode=0o700, exist_ok=True)
        database = SqliteDatabase(home / "backstay.db")
        names = {"name": account, "address": account, "owner": account}
        policy = {"policy_source": "default", "policy_text": "max_leverage: 10"}
        record = AccountRecord(**names, **policy, created_ms=START_MS)
        database.save_records(HomeRecord(network="paper"), record, *records)
        for item in rows:
            database.get_ledger(account).append(item)
        await database.close()

    asyncio.run(write())
    return LedgerReader(home / "backstay.db", account)


def execute_sql(reader, script):
    with closing(sqlite3.connect(reader.location)) as connection:
        connection.executescript(script)


def rehash_ledger(reader):
    """Recompute all hashes, as an attacker would after an edit."""
    with closing(sqlite3.connect(reader.location)) as connection, connection:
        head, query = GENESIS, "SELECT * FROM ledger WHERE account = 'main' ORDER BY seq"
        for *values, body, _ in connection.execute(query).fetchall():
            digest = compute_row_hash(head, tuple(values), body)
            statement = "UPDATE ledger SET hash = ? WHERE account = ? AND seq = ?"
            connection.execute(statement, (digest, *values[:2]))
            head = head if values[2] in PRUNABLE_KINDS else digest


def generate_random_walk(count, span_ms, seed, price=100_000, volatility=0.004, start_ms=START_MS):
    """Candles of a seeded random walk, in whole dollars."""
    generator, candles = random.Random(seed), []
    for index in range(count):
        close = round(price * (1 + generator.gauss(0, volatility)))
        wicks = [round(price * abs(generator.gauss(0, volatility / 2))) for _ in range(2)]
        prices = price, max(price, close) + wicks[0], min(price, close) - wicks[1], close
        candles.append(Candle(start_ms + index * span_ms, *map(Decimal, prices)))
        price = close
    return candles


def write_candles(path, candles):
    lines = (f"{c.time_ms},{c.open},{c.high},{c.low},{c.close}\n" for c in candles)
    path.write_text("t,o,h,l,c\n" + "".join(lines))
    return path


def write_calls(path, candles, count, seed, stop_multiple=1):
    """Longs and shorts at random bars' closes, a third of them with a limit price."""
    generator, lines = random.Random(seed), ["time,source,market,side,entry,stop,target\n"]
    for index in sorted(generator.sample(range(len(candles) - 1), count)):
        price, side = float(candles[index].close), generator.choice((1, -1))
        risk = side * price * generator.uniform(0.004, 0.02) * stop_multiple
        entry = round(price - risk / 4) if generator.random() < 1 / 3 else ""
        stop, target = round(price - risk), round(price + risk * generator.uniform(0.7, 3))
        source, side_name = generator.choice(("alpha", "beta")), "long" if side > 0 else "short"
        at_ms = candles[index + 1].time_ms - 1
        lines.append(f"{at_ms},{source},BTC,{side_name},{entry},{stop},{target}\n")
    path.write_text("".join(lines))
    return path
