"""The owner's controls over one trade, order or running entry of an agent."""

from decimal import Decimal

import pytest

from gateway.common.errors import UserError
from gateway.execution.owner_controls import OwnerControls
from gateway.oms import controls
from tests.interfaces.api.agent import LONG, with_agent
from tests.interfaces.api.test_spot import PAIR, with_spot_agent
from tests.interfaces.api.test_trigger_entries import HELD

TWAP = LONG | {"risk_usd": 20, "minutes": 10, "slices": 4}


def list_requests(harness):
    rows = harness.get_rows("guard")
    return [row["reasons"][0] for row in rows if row.get("by") == "owner"]


async def open_two_trades(agent):
    for _ in range(2):
        await agent.open_trade(**LONG, size=0.1)
    return OwnerControls(agent.host.services, "owner")


@with_agent()
async def test_the_owner_tightens_reduces_and_closes_one_trade_or_the_market(agent):
    owner, harness = await open_two_trades(agent), agent.harness
    assert await owner.tighten_stop(" t2", Decimal(2970)) == "The stop of ETH (T2) is at 2970."
    await harness.wait()
    assert harness.list_stops() == ["0.1@2940", "0.1@2970"]
    assert await owner.close_part("eth", Decimal(25)) == "Closed 0.05 of ETH at 2999.9."
    assert await owner.close("T2") == "ETH (T2) is closed."
    assert 0 < harness.get_position_size() <= Decimal("0.1")
    assert await owner.close("ETH") == "ETH (T1) is closed."
    assert (harness.get_position_size(), harness.open) == (0, [])
    assert list_requests(harness) == [
        "asked to move the stop of ETH (T2) to 2970",
        "asked to close 25% of ETH",
        "close ETH (T2)",
        "close ETH (T1)",
    ]
    with pytest.raises(UserError, match="no trade is open for 'ETH'"):
        await owner.close("ETH")


@with_agent()
async def test_the_owner_cancels_anything_but_a_stop(agent):
    owner, harness = await open_two_trades(agent), agent.harness
    await agent.open_trade(**HELD, risk_usd=5)
    stop, target = (next(o for o in harness.open if o.tpsl == kind) for kind in ("sl", "tp"))
    with pytest.raises(UserError, match="that stop protects an open ETH trade"):
        await owner.cancel_orders(str(stop.oid))
    assert await owner.cancel_orders(f" {target.cloid.upper()}") == "Cancelled 1 order in ETH."
    assert await owner.cancel_orders("ETH") == "Cancelled 2 orders in ETH."
    assert (harness.list_targets(), len(harness.list_stops())) == ([], 2)
    with pytest.raises(UserError, match="only stops are left"):
        await owner.cancel_orders("ETH")


@pytest.mark.parametrize(
    ("control", "detail"),
    [
        (lambda owner, engine: controls.halt_account(engine, "owner"), "owner's halt ended it"),
        (lambda owner, engine: controls.flatten_account(engine, ""), "owner's flatten ended it"),
        (lambda owner, engine: owner.close("T1"), "owner closed its trade"),
        (lambda owner, engine: owner.close("ETH"), "owner closed its trade"),
        (
            lambda owner, engine: owner.set_agent_paused("bot", is_paused=True),
            "owner paused the agent",
        ),
    ],
)
@with_agent()
async def test_an_owners_control_ends_a_twap(agent, control, detail):
    harness, opened = agent.harness, await agent.open_twap(**TWAP)
    await harness.wait(1)
    await control(OwnerControls(agent.host.services, "owner"), harness.engine)
    await harness.wait(200)
    [event] = await agent.events("entry_finished")
    assert event["text"] == f"{opened['id']} partial: the {detail}"
    assert [fill.is_buy for fill in harness.fills].count(True) == 1


@with_spot_agent()
async def test_a_whole_sale_cancels_the_resting_buy_and_a_partial_one_does_not(agent):
    await agent.buy_spot(market=PAIR, size=60)
    await agent.buy_spot(market=PAIR, size=20, price=0.8)
    sold = await agent.sell_spot(market=PAIR, percent=50)
    assert (sold["size"], sold["price"], len(agent.harness.open)) == (29, 0.9999, 1)
    assert (await agent.sell_spot(market=PAIR, size=30))["size"] == 30
    assert agent.harness.open == []


@with_spot_agent({"approval": {"mode": "copilot"}})
async def test_an_agent_cancels_only_its_own_pending_spot_buy(agent):
    pending = [await caller.buy_spot(market=PAIR, usd=30) for caller in (agent, agent.other())]
    await agent.harness.wait()
    assert (await agent.cancel_orders(market=PAIR))["cancelled"] == [pending[0]["id"]]
    await agent.harness.wait()
    assert list(agent.harness.engine.approvals.pending) == [pending[1]["id"]]
    assert agent.harness.executed == []
