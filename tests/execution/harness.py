"""Builds the execution package's objects on the risk harness, or on a real order engine.

On the risk harness SOL is at 100, with no fees, an equity of 1,000 and a trade cap of 25. On the
paper exchange ETH is at 3000, buys fill at 3000.1 and sells at 2999.9, and the taker fee is 0.045%.
"""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from gateway.execution.order_client import OrderClient
from gateway.execution.position_sizing import EntryIntent
from gateway.execution.target_ladder import TargetLevel
from gateway.execution.trade_manager import TradeManager
from gateway.execution.trade_opener import TradeOpener
from gateway.model.rejection import RejectedError
from gateway.model.request import Caller, Trace
from gateway.risk.engine import decide_request
from tests.risk.harness import SOL, dec
from tests.risk.text import format_wire_order
from tests.support.wire_orders import build_policy

TRACE = Trace(run="run-1")
SIDES = pytest.mark.parametrize("side", [1, -1])


def create_preview_client(harness, own_policy=None):
    """Return a client that can preview requests on the `RiskHarness`, and cannot send them."""

    def preview_decision(request):
        return decide_request(harness.policy, harness.state, request, harness.now_ms)

    engine = SimpleNamespace(
        state=harness.state,
        policy=harness.policy,
        clock=lambda: harness.now_ms,
        preview_decision=preview_decision,
    )
    caller = Caller("bot", build_policy(*harness.layers, own_policy or {}), "1")
    return OrderClient(engine, "bot", {"bot": caller}.get, "api")


def build_intent(side=1, stop=95, target=None, entry=None, risk=None, size=None, **fields):
    market = fields.pop("market", SOL)
    return EntryIntent(market, side, *map(dec, (stop, target, entry, risk, size)), **fields)


def build_ladder(*levels):
    """Each of `levels` is a price and a percentage."""
    return tuple(TargetLevel(dec(price), dec(percent)) for price, percent in levels)


def format_orders(action):
    return [format_wire_order(order) for order in action.orders]


def get_market(agent, name="ETH"):
    return agent.harness.engine.state.markets.find_market(name)


def build_eth_intent(agent, side=1, stop=2940, target=3200, **fields):
    return build_intent(side, stop, target, market=get_market(agent), **fields)


def create_client(agent):
    return OrderClient(agent.harness.engine, agent.name, agent.host.caller_of, "api", TRACE)


def create_manager(agent):
    return TradeManager(agent.host.services, create_client(agent))


def create_opener(agent, entry_id="E1"):
    return TradeOpener(agent.host.services, create_client(agent), entry_id)


async def open_trades(agent, *sizes, market="ETH", side="long", **arguments):
    """Open a trade for each of `sizes`, and return the new `Trade` objects."""
    levels = {
        ("ETH", "long"): {"stop": 2940, "target": 3200},
        ("ETH", "short"): {"stop": 3060, "target": 2800},
        ("BTC", "long"): {"stop": 99_000, "target": 110_000},
    }[market, side]
    trade_ids = []
    for size in sizes:
        opened = await agent.open_trade(market=market, side=side, size=size, **levels | arguments)
        trade_ids += opened["trades"]
    trades = agent.harness.engine.state.account.iterate_trades()
    return [trade for trade in trades if trade.id in trade_ids]


def list_rows(agent, kind):
    """Return the agent, the market and the decoded body of each ledger row of `kind`."""
    rows = [row for row in agent.harness.ledger.rows if row.kind == kind]
    return [(row.agent, row.market, json.loads(row.body)) for row in rows]


def list_events(agent, event_type, market="ETH", **tags):
    """Return the bodies of the events of `event_type`, which must have `market` and `tags`."""
    rows = [row for row in agent.harness.ledger.rows if row.kind == "agent_event"]
    bodies = []
    for row in rows:
        if (body := json.loads(row.body)).pop("type") == event_type:
            assert (row.agent, row.market) == (agent.name, market)
            assert {name: getattr(row, name) for name in tags} == tags
            bodies.append(body)
    return bodies


def list_fills(agent):
    """Return each fill's size as a float, negative for a sale."""
    return [float(fill.size if fill.is_buy else -fill.size) for fill in agent.harness.fills]


def list_saved_keys(agent, kind):
    return [key[2] for key in dict(agent.host.storage.load()) if key[0] == kind]


@contextmanager
def expect_rejection(code, detail=None, changes=None):
    """`detail` and `changes` are compared if they are given."""
    with pytest.raises(RejectedError) as caught:
        yield caught
    refusal = caught.value.refusal
    assert refusal.code == code, refusal
    assert detail is None or refusal.detail == detail
    assert changes is None or caught.value.changes == changes
