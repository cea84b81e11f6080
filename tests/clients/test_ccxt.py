import json

import pytest

from tests.clients.venue import CLIENTS_PYTHON, HERE, needs_python_clients
from tests.support.gateway import wait_until

pytestmark = needs_python_clients


def trade(venue, transport):
    seen = json.loads(venue.run_client(CLIENTS_PYTHON, HERE / "ccxt_bot.py", transport))
    assert (seen["balance"], seen["last"]) == (10_000, pytest.approx(3000, abs=1))
    assert "backstay: stop_required: " in seen["bare_entry"]
    assert venue.stop_levels == {"ETH": [2940, 2960]}
    assert venue.position("ETH") == 0
    wait_until(lambda: not venue.orders())
    assert not any(fill.builder_fee_usd for fill in venue.fills())
    assert "approveBuilderFee" not in venue.gateway.log
    return seen


def test_ccxt_reads_markets_and_trades_default_brackets(venue):
    seen = trade(venue, "http")
    assert {"BTC/USDC:USDC", "XYZ-TSLA/USDC:USDC"} <= set(seen["markets"])
    assert len(seen["closes"]) == 20
    assert (seen["cancelled"], seen["filled"], seen["closed"]) == ("canceled", 0.2, 0.2)
    assert seen["held"] == [["long", 0.2]]
    assert seen["tightened"] == 2960
    assert "backstay: stop_loosened: " in seen["loosened"]
    assert sorted(seen["trades"]) == ["buy", "sell"]


def test_ccxt_pro_trades_and_watches_over_the_websocket(venue):
    seen = trade(venue, "websocket")
    assert [seen["bid"], seen["close"]] == pytest.approx([3000, 3000], abs=1)
    assert seen["watched"] == ["canceled", "closed", "closed"]
