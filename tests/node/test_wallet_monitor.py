import asyncio
import io
import json
from types import SimpleNamespace

import pytest

from gateway.common.clock import DAY_MS
from gateway.exchange.client import RateLimitedClient
from gateway.node import wallet_monitor
from tests.exchange.fakes import in_virtual_time
from tests.support.virtual_time import get_loop_time_ms


@in_virtual_time
async def test_an_expiring_wallet_raises_an_alert_after_its_check_and_then_daily(monkeypatch):
    alerts, checked_names = [], set()

    async def check_wallet(node, record):
        checked_names.add(record.name)

    monkeypatch.setattr(wallet_monitor, "check_wallet", check_wallet)
    engine = SimpleNamespace(raise_alert=lambda *alert: alerts.append(alert))
    node = SimpleNamespace(
        clock=get_loop_time_ms,
        wallet_statuses={},
        records={"main": SimpleNamespace(name="main")},
        accounts={"main": SimpleNamespace(engine=engine)},
        get_wallet_warnings=lambda name: ["expires tomorrow"] if name in checked_names else [],
    )
    task = asyncio.create_task(wallet_monitor.monitor_wallets(node))
    await asyncio.sleep(wallet_monitor.CHECK_SPACING_SECONDS + 1)
    assert len(alerts) == 1
    await asyncio.sleep(1.5 * DAY_MS / 1000)
    task.cancel()
    assert alerts == [("wallet_expiring", "expires tomorrow")] * 2


@pytest.mark.parametrize(("spent_weight", "checked_names"), [(720, ["main"]), (1200, [])])
@in_virtual_time
async def test_a_restart_does_not_wait_for_request_weight(spent_weight, checked_names):
    async def query_info(query, urgent):
        return b'[{"name": "gateway", "address": "0xa"}]'

    start_ms = get_loop_time_ms()
    usage_file = io.BytesIO(json.dumps([(start_ms, spent_weight)]).encode())
    transport = SimpleNamespace(info=query_info)
    node = SimpleNamespace(
        exchange_client=RateLimitedClient(transport, get_loop_time_ms, usage_file=usage_file),
        vault=SimpleNamespace(get_wallet=lambda address: SimpleNamespace(address="0xa")),
        records={"main": SimpleNamespace(name="main", address="0xb", owner="0xb")},
        wallet_statuses={},
    )
    await wallet_monitor.require_approved_wallet(node)
    assert (get_loop_time_ms(), list(node.wallet_statuses)) == (start_ms, checked_names)
