"""A bot's `twapOrder`, run by the gateway with a stop 5% from the mark."""

import pytest

from gateway.execution.entry_executor import ExecutionParameters
from gateway.execution.wire_twap import execute_twap_request, is_gateway_twap
from gateway.model.held_order import FIRST_HELD_OID
from gateway.model.request import Request
from gateway.oms import controls
from gateway.protocol.actions import parse_action
from tests.execution.harness import build_eth_intent, list_saved_keys
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import build_refusal
from tests.support.wire_orders import ETH, MANAGE, build_policy, buy, orders, twap_action


def build_request(agent, action, **fields):
    return Request(agent.host.caller_of("bot"), parse_action(action), **fields)


def build_twap(size="0.1", minutes=10, *, is_buy=True):
    action = twap_action(size, is_buy=is_buy, reduce=False)
    action["twap"]["m"] = minutes
    return action


def build_cancel(twap_id):
    return {"type": "twapCancel", "a": ETH, "t": twap_id}


async def send_action(agent, action, **fields):
    return await execute_twap_request(agent.host.services, build_request(agent, action, **fields))


@with_agent(MANAGE)
async def test_the_gateway_runs_only_a_twap_entry_in_manage_mode(agent):
    def is_gateways(action):
        return is_gateway_twap(agent.harness.engine, build_request(agent, action))

    assert is_gateways(build_twap()) is is_gateways(build_cancel(FIRST_HELD_OID + 1)) is True
    for action in (build_cancel(FIRST_HELD_OID), twap_action("0.1"), orders(buy("0.1", 3100))):
        assert is_gateways(action) is False
    agent.host.policy = build_policy({})
    assert is_gateways(build_twap()) is False


@pytest.mark.parametrize(
    ("size", "minutes", "side", "slices", "seconds"),
    [
        ("0.10009", 5, 1, 10, 30),
        ("0.0072", 10, 1, 2, 300),
        ("0.0102", 10, -1, 3, 200),
        ("0.4", 10_080, 1, 100, 6048),
    ],
)
@with_agent(MANAGE, max_risk_per_trade_usd=100)
async def test_a_twap_is_recorded_and_started(agent, size, minutes, side, slices, seconds):
    result = await send_action(
        agent, build_twap(size, minutes, is_buy=side > 0), key="k", channel="ws"
    )
    status = {"running": {"twapId": FIRST_HELD_OID + result.ledger_id}}
    assert result.response == {"type": "twapOrder", "data": {"status": status}}
    (executor,) = agent.host.services.entries.list_executors("bot")
    assert executor.intent == build_eth_intent(
        agent, side, 3000 - 150 * side, None, size=size[:6], can_chase=True
    )
    assert (executor.parameters, executor.exits) == (
        ExecutionParameters(False, slices, seconds),
        {},
    )
    assert list_saved_keys(agent, "entry") == [f"E{result.ledger_id}"]
    (row,) = [row for row in agent.harness.ledger.rows if row.seq == result.ledger_id]
    assert (row.agent, row.market, row.key, row.verdict) == ("bot", "ETH", "k", "accepted")
    first, child = agent.harness.get_rows("decision")
    assert (first["door"], child["door"], first["policy_version"]) == ("ws", "ws", "1")
    assert first["request"]["type"] == "twapOrder"


@pytest.mark.parametrize(
    ("size", "minutes", "code", "detail"),
    [
        ("0.1", 4, "bad_request", "a TWAP lasts 5 to 10080 minutes, not 4"),
        ("0.1", 10_081, "bad_request", "a TWAP lasts 5 to 10080 minutes, not 10081"),
        ("0.0071", 5, "order_too_small", "a TWAP needs two slices worth $10 each: size 0.0072"),
    ],
)
@with_agent(MANAGE)
async def test_a_twap_outside_the_limits_is_refused(agent, size, minutes, code, detail):
    assert (await send_action(agent, build_twap(size, minutes))).items == {
        0: build_refusal(code, detail)
    }


@with_agent(MANAGE)
async def test_a_cancel_stops_only_its_twap(agent):
    first, _ = [await send_action(agent, build_twap()) for _ in range(2)]
    executors = agent.host.services.entries.list_executors("bot")
    result = await send_action(agent, build_cancel(FIRST_HELD_OID + first.ledger_id))
    assert result.response == {"type": "twapCancel", "data": {"status": "success"}}
    assert [executor.detail for executor in executors] == ["it was cancelled", None]


@with_agent(MANAGE)
async def test_a_twap_that_was_received_before_a_flatten_is_refused(agent):
    await controls.flatten_account(agent.harness.engine, "owner")
    await controls.resume_account(agent.harness.engine, "owner")
    assert (await send_action(agent, build_twap(), cutoff_count=0)).refusal is not None
    assert (await send_action(agent, build_twap())).refusal is None
    assert (
        await send_action(agent, build_cancel(FIRST_HELD_OID + 1))
    ).refusal.code == "unknown_order"
