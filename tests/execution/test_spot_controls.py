"""The owner's controls over holdings. PURR is at 1, and a buy's fee is paid in tokens."""

from gateway.execution.spot_controls import find_spot_controls
from tests.execution.harness import expect_rejection, list_rows
from tests.execution.test_owner_controls import create_owner, expect_error
from tests.interfaces.api.test_spot import PAIR, with_spot_agent
from tests.risk.harness import dec


def get_holdings(agent):
    return agent.harness.engine.state.account.spot_positions[PAIR].holdings


@with_spot_agent()
async def test_a_subject_is_a_market_a_holding_or_an_order(agent):
    def describe_subject(subject):
        found = find_spot_controls(agent.host.services, "ann", "owner", subject)
        return found and ([holding.agent for holding in found.holdings], found.order_id)

    await agent.buy_spot(market=PAIR, size=20)
    cloid = (await agent.other().buy_spot(market=PAIR, size=20, price=0.8))["id"]
    assert describe_subject("purr/usdc") == (["bot", "other"], None)
    assert describe_subject(f" {get_holdings(agent)['bot'].id} ") == (["bot"], None)
    for subject in (cloid.upper(), str(agent.harness.open[0].oid)):
        assert describe_subject(subject) == (["other"], cloid)
    assert describe_subject("ETH") is None


@with_spot_agent()
async def test_each_control_applies_to_every_agents_holding(agent):
    owner, other = create_owner(agent), agent.other()
    for caller in (agent, other):
        await caller.buy_spot(market=PAIR, size=31)
    cloids = [
        (await caller.buy_spot(market=PAIR, size=12, price=0.9))["id"]
        for caller in (agent, agent, other)
    ]
    assert await owner.cancel_orders(cloids[0]) == f"Cancelled 1 order in {PAIR}."
    assert await owner.cancel_orders(PAIR) == f"Cancelled 2 orders in {PAIR}."
    with expect_error(f"no order is open in {PAIR}"):
        await owner.cancel_orders(PAIR)
    summary = await owner.tighten_stop(PAIR, dec("0.500001"))
    assert summary == f"The gateway-run stop of {PAIR} is at 0.50001."
    assert [holding.stop_px for holding in get_holdings(agent).values()] == [dec("0.50001")] * 2
    assert await owner.close_part(PAIR, dec(50)) == f"Sold 30 {PAIR}."
    assert [(name, row["door"]) for name, _, row in list_rows(agent, "decision")[-2:]] == [
        ("bot", "owner"),
        ("other", "owner"),
    ]
    assert await owner.close(PAIR) == f"{PAIR} is sold."
    assert "ann" in [row.get("by") for row in agent.harness.get_rows("guard")]


@with_spot_agent()
async def test_a_holding_under_the_minimum_order_is_skipped_or_reported(agent):
    owner = create_owner(agent)
    await agent.buy_spot(market=PAIR, size=61)
    await agent.other().buy_spot(market=PAIR, size=12)
    await agent.harness.move_price("0.5", PAIR)
    assert await owner.close_part(PAIR, dec(50)) == f"Sold 30 {PAIR}."
    with expect_error(
        f"11 {PAIR} is worth less than the minimum order; "
        "the gateway sells it once it is worth more"
    ):
        await owner.close(PAIR)
    with expect_rejection("order_too_small"):
        await owner.close_part(get_holdings(agent)["other"].id, dec(50))
