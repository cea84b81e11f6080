import json

import pytest

from tests.clients.venue import HERE, needs_node_clients


@needs_node_clients
@pytest.mark.parametrize("transport", ["http", "websocket"])
def test_nktkas_trades_a_bracket_and_follows_it(venue, transport):
    seen = json.loads(venue.run_client("node", HERE / "nktkas_bot.mjs", transport))
    assert seen["mid"] == pytest.approx(3000, abs=1)
    assert "no such coin" in seen["badCoin"]
    assert "backstay: stop_required: " in seen["bareEntry"]
    assert "backstay: stop_loosened: " in seen["loosened"]
    assert (len(seen["bracket"]), seen["bracket"][0]["filled"]["totalSz"]) == (3, "0.2")
    assert (seen["held"], seen["fills"]) == ("0.2", ["Open Long", "Close Long"])
    assert {"open", "filled", "canceled"} <= set(seen["statuses"])
    assert (venue.stop_levels, venue.position("ETH")) == ({"ETH": [2940, 2960]}, 0)
