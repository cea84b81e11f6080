"""Replacing the targets of several trades."""

from gateway.execution.target_replacement import replace_targets
from gateway.model.rejection import Code, Refusal
from gateway.oms.results import OrderResult
from tests.execution.harness import (
    build_ladder,
    create_client,
    expect_rejection,
    get_market,
    open_trades,
)
from tests.interfaces.api.agent import with_agent
from tests.support.wire_orders import buy, limit, stop

THREE_TARGETS = {"target": None, "targets": [3200, 3300, 3400]}
LADDER = build_ladder((3500, 50), (3600, 50))


def record_requests(client, refused_trade=None):
    """Return the list of each request's type and trades. Requests for `refused_trade` fail."""
    submit_request, requests = client.submit_request, []

    async def submit_or_refuse(request):
        requests.append((type(request.action).__name__, *request.item_trades))
        if refused_trade not in request.item_trades:
            return await submit_request(request)
        result = OrderResult(items={0: None})
        result.refuse_item(request.item_trades.index(refused_trade), Refusal(Code.HALTED, "why"))
        return result

    client.submit_request = submit_or_refuse
    return requests


@with_agent()
async def test_each_level_is_one_action_for_all_trades(agent):
    trades = await open_trades(agent, "0.1") + await open_trades(agent, "0.3", **THREE_TARGETS)
    requests = record_requests(client := create_client(agent))
    await replace_targets(client, get_market(agent), trades, LADDER)
    await agent.harness.wait()
    assert agent.harness.list_targets() == ["0.05@3500", "0.15@3500", "0.05@3600", "0.15@3600"]
    assert requests == [
        ("BatchModify", "T1", "T2"),
        ("BatchModify", "T2"),
        ("PlaceOrders", "T1"),
        ("CancelByCloid",),
    ]


@with_agent()
async def test_a_trades_failure_leaves_its_other_targets(agent):
    trades = await open_trades(agent, "0.3", "0.3", **THREE_TARGETS)
    requests = record_requests(client := create_client(agent), "T2")
    with expect_rejection("halted", "why"):
        await replace_targets(client, get_market(agent), trades, LADDER)
    await agent.harness.wait()
    assert requests[1:] == [("BatchModify", "T1"), ("CancelByCloid",)]
    assert [text for text in agent.harness.list_targets() if text.endswith("@3400")] == ["0.1@3400"]


@with_agent()
async def test_a_resting_limit_target_is_modified_alone(agent):
    await agent.harness.place(
        buy("0.1", 3100), stop(2940, "0.1"), limit(False, 3200, "0.1") | {"r": True}
    )
    trades, client = list(agent.harness.engine.state.account.iterate_trades()), create_client(agent)
    requests = record_requests(client)
    await replace_targets(client, get_market(agent), trades, LADDER)
    await agent.harness.wait()
    assert requests == [("Modify", "T1"), ("PlaceOrders", "T1")]
    assert agent.harness.list_targets() == ["0.05@3500", "0.05@3600"]
    request = agent.harness.get_rows("decision")[-1]["request"]
    assert (request["grouping"], request["orders"][0]["t"]["trigger"]["tpsl"]) == ("na", "tp")
