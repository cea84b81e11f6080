"""The leverage and the portfolio cap that an agent sets."""

import pytest
from msgspec.structs import replace

from gateway.execution.account_settings import set_leverage, set_portfolio_cap
from gateway.model.account import Leverage
from gateway.model.events import KINDS, CapChosen
from tests.execution.harness import create_client, expect_rejection, get_market, list_rows
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import dec
from tests.support.wire_orders import build_policy

AUTO_RISK = {"auto_risk": {"min_usd": 50, "max_usd": 150, "interval_minutes": "0.05"}}


@pytest.mark.parametrize(
    ("allowed", "is_cross_now", "only_isolated", "mode", "expected"),
    [
        ("cross", False, False, None, "cross"),
        ("cross", True, True, None, "isolated"),
        ("isolated", True, False, None, "isolated"),
        ("either", True, False, None, "cross"),
        ("either", False, False, None, "isolated"),
        ("either", False, False, "cross", "cross"),
    ],
)
@with_agent(margin_mode="either")
async def test_the_policy_chooses_a_margin_mode_that_is_not_given(
    agent, allowed, is_cross_now, only_isolated, mode, expected
):
    await agent.set_leverage(
        market="ETH", leverage=2, margin_mode="cross" if is_cross_now else "isolated"
    )
    agent.host.policy, actions = build_policy({"margin_mode": allowed}), []
    client, market = create_client(agent), replace(get_market(agent), only_isolated=only_isolated)

    async def record_action(action):
        actions.append((action.asset, Leverage(action.leverage, action.is_cross)))

    client.send_action = record_action
    assert await set_leverage(client, market, 3, mode) == expected
    assert actions == [(market.asset, Leverage(3, expected == "cross"))]


@with_agent(AUTO_RISK)
async def test_the_cap_moves_within_its_bounds_once_per_interval(agent):
    client = create_client(agent)
    for cap_usd, nearest_usd in ((49, 50), (151, 150)):
        detail, changes = (
            "the cap must be from $50.00 to $150.00",
            {"portfolio_cap_usd": nearest_usd},
        )
        with expect_rejection("portfolio_risk_cap", detail, changes) as caught:
            await set_portfolio_cap(client, dec(cap_usd))
        assert (caught.value.refusal.seen, caught.value.refusal.limit) == (cap_usd, nearest_usd)
    assert await set_portfolio_cap(client, dec(150)) == 150
    for seconds, expected in ((0.999, 3), (0.001, 2), (1.999, 1)):
        await agent.harness.wait(seconds)
        with expect_rejection("rate_limited", "the cap may move once in 0.05 minutes") as caught:
            await set_portfolio_cap(client, dec(50))
        assert caught.value.retry_after_seconds == expected
    await agent.harness.wait(0.001)
    assert await set_portfolio_cap(client, dec(50)) == 50
    await agent.harness.restart(power_cut=True)
    assert list_rows(agent, KINDS[CapChosen])[-1] == (
        "bot",
        None,
        {"by": "bot", "cap_usd": "50"},
    )


@with_agent()
async def test_the_cap_needs_auto_risk(agent):
    with expect_rejection("action_not_allowed", "the owner has not turned on `auto_risk`"):
        await set_portfolio_cap(create_client(agent), dec(50))


@with_agent(AUTO_RISK)
async def test_the_cap_does_not_move_while_the_ledger_fails(agent):
    agent.harness.ledger.failure = "disk full"
    with expect_rejection("ledger_unavailable", "the ledger cannot be written: disk full"):
        await set_portfolio_cap(create_client(agent), dec(50))
    agent.harness.ledger.failure = None
