"""One entry's approval, child orders and remaining risk."""

import asyncio

import pytest
from msgspec.structs import replace

from gateway.execution.entry_executor import ChildOrder, EntryExecutor, ExecutionParameters
from gateway.execution.position_sizing import SizingAttempt
from gateway.model.order import Role, Status
from gateway.model.request import Slice
from gateway.oms.results import OrderResult
from tests.execution.harness import (
    SIDES,
    build_eth_intent,
    build_intent,
    build_ladder,
    create_client,
    create_preview_client,
    expect_rejection,
    format_orders,
    get_market,
    list_rows,
    open_trades,
)
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import RiskHarness, create_resting_harness, dec, long
from tests.support.wire_orders import build_policy

COPILOT = {"approval": {"mode": "copilot", "expires_seconds": 7}}


def create_executor(agent, parameters=None, **fields):
    intent = build_eth_intent(agent, **fields)
    return EntryExecutor("E1", create_client(agent), intent, parameters or ExecutionParameters())


def create_preview_executor(harness, intent, **fields):
    return EntryExecutor(
        "E1", create_preview_client(harness), intent, ExecutionParameters(), **fields
    )


@pytest.mark.parametrize(
    ("booked", "final_size", "is_unknown", "filled", "exposure"),
    [(1, None, False, 1, 4), (1, 3, False, 3, 3), (0, 0, False, 0, 0), (0, 0, True, 0, 4)],
)
def test_a_child_counts_in_full_until_its_size_is_final(
    booked, final_size, is_unknown, filled, exposure
):
    order = replace(
        create_resting_harness(size=4)[0], booked=dec(booked), final_size=dec(final_size)
    )
    children = [ChildOrder(order, None, dec(3), is_unknown)] * 2
    executor = create_preview_executor(RiskHarness(), build_intent(), children=children)
    assert (executor.filled, executor.risk_usd) == (2 * filled, 6 * exposure)


@SIDES
def test_each_amendment_is_reported_and_a_stop_only_tightens(side):
    changes = []
    executor = create_preview_executor(RiskHarness(), build_intent(side, stop=None))
    executor.on_change = lambda: changes.append(side * (100 - executor.intent.stop_px))
    for distance in (5, 5, 6, "4.5"):
        executor.tighten_stop(100 - side * dec(distance))
    executor.set_targets(ladder := build_ladder((110, 75), (120, 25)))
    executor.set_exits({"trailing_pct": 1})
    assert changes == [5, 4.5, 4.5, 4.5]
    assert (executor.intent.target_px, executor.intent.ladder) == (112.5, ladder)


@pytest.mark.parametrize(
    ("keys", "up_to_usd", "max_size", "expected"),
    [
        ({}, 20, None, 3),  # the first child has used 5
        ({}, "5.5", None, "0.1"),
        ({}, "5.49", None, 0),
        ({"markets": {"SOL": {"max_risk_per_trade_usd": 15}}}, 20, None, 2),
        ({"max_portfolio_risk_usd": 12}, 20, None, "1.4"),
        ({"max_daily_loss_usd": 11}, 20, None, "1.2"),
        ({}, 20, 3, "1.4"),  # 20 / 25 of 3, less the first child
    ],
)
def test_a_child_is_sized_from_the_risk_that_is_left(keys, up_to_usd, max_size, expected):
    harness = RiskHarness(**keys).place(long())
    children = [ChildOrder(harness[0], harness.get_trade(), dec(5))]
    executor = create_preview_executor(
        harness, build_intent(), children=children, budget_usd=dec(25), max_size=dec(max_size)
    )
    assert executor.get_child_size(SizingAttempt(dec(100), False), dec(up_to_usd)) == dec(expected)


@pytest.mark.parametrize(
    ("fields", "budget_usd", "expected"),
    [({}, 10, "2.5"), ({"size": 1}, 10, "1"), ({}, "0.1", "0.11")],
)
def test_a_repriced_request_is_within_the_approved_risk(fields, budget_usd, expected):
    intent = build_intent(entry=99, **fields)
    executor = create_preview_executor(RiskHarness(), intent, budget_usd=dec(budget_usd))
    request = executor._build_repriced_request()
    assert format_orders(request.action)[0] == f"buy {expected}@99 Gtc"
    assert request.risk_limit_usd == dec(budget_usd)


@pytest.mark.parametrize(
    ("parameters", "entry", "expected"),
    [
        (
            ExecutionParameters(False, 2, 45),
            None,
            "in 2 slices over 1.5 minutes, each at the market then",
        ),
        (None, None, "at the market when you approve, paying up to 0.5%"),
        (ExecutionParameters(True), 2990, "as a limit order that rests until it is cancelled"),
        (None, 2990, "as a limit order for 3 s, then chased up to 0.5%"),
    ],
)
@with_agent(COPILOT)
async def test_an_approval_describes_the_entry_and_bounds_its_risk(
    agent, parameters, entry, expected
):
    executor = create_executor(agent, parameters, entry=entry, risk=10)
    approvals, authorizing = (
        agent.harness.engine.approvals,
        asyncio.create_task(executor.authorize_entry()),
    )
    await agent.harness.wait(1)
    pending = approvals.pending["E1"]
    assert (executor.state, pending.manner) == ("pending", expected)
    assert pending.expires_ms - agent.harness.clock() == 6000
    assert 9.9 < executor.budget_usd == pending.trades[0].risk_usd < 10
    assert approvals.request_builders["E1"]().risk_limit_usd == executor.budget_usd
    approvals.resolve_approval("E1", approve=True, by="owner")
    request = await authorizing
    assert (executor.state, request.risk_limit_usd) == ("working", executor.budget_usd)
    await executor.send_child(await executor.authorize_entry())
    assert agent.harness.get_rows("decision")[-1]["ticket"] == "E1"


@with_agent(COPILOT)
async def test_a_stop_withdraws_the_approval_and_keeps_its_first_reason(agent):
    executor = create_executor(agent)
    authorizing = asyncio.create_task(executor.authorize_entry())
    await agent.harness.wait()
    executor.stop("first")
    executor.stop("second")
    with expect_rejection("approval_rejected"):
        await authorizing
    await agent.harness.wait()
    assert list_rows(agent, "approval") == [
        ("bot", "ETH", {"id": "E1", "outcome": "rejected", "by": "bot"})
    ]
    with expect_rejection("request_expired", "first"):
        await executor.send_child(None)


@with_agent(max_position_notional_usd=300)
async def test_a_child_is_refused_after_a_revocation_or_a_switch_to_copilot(agent):
    executor = create_executor(agent)
    request = await executor.authorize_entry()
    assert executor.size_note == "sized down to fit `notional_cap`; see get_risk_budget"
    agent.host.policy = build_policy(COPILOT)
    with expect_rejection("approval_rejected", "copilot was turned on; send the rest again"):
        await executor.send_child(request)
    agent.host.revoked.add("bot")
    with expect_rejection("request_expired", "the agent is no longer active"):
        await executor.send_child(request)


@with_agent()
async def test_only_the_first_child_that_trades_counts_as_the_days_trade(agent):
    executor = create_executor(agent, risk=5)
    request = await executor.authorize_entry()
    agent.harness.exchange.set_price("ETH", dec(3005))
    missed = await executor.send_child(request)
    agent.harness.exchange.set_price("ETH", dec(3000))
    children = [await executor.send_child(request) for _ in range(2)]
    assert (missed.exposure, missed.is_unknown) == (0, False)
    assert [child.trade.slice for child in children] == [Slice("E1", 1), Slice("E1", 2, False)]
    assert children[0].order.booked == children[0].order.size
    assert children[0].unit_risk_usd == dec("67.113675")  # 61.5 + 1.350675 + 4.263
    assert "ticket" not in agent.harness.get_rows("decision")[-1]


@with_agent()
async def test_a_child_with_an_unknown_outcome_ends_the_entry(agent):
    await agent.set_leverage(market="ETH", leverage=10)
    executor = create_executor(agent, risk=5)
    request = await executor.authorize_entry()
    agent.harness.force_faults("lost_request")
    with expect_rejection("outcome_unknown", None, {}):
        await executor.send_child(request)
    assert executor.children[0].is_unknown is True


@with_agent()
async def test_an_exchange_rejection_names_the_dex_without_margin(agent):
    executor = create_executor(agent)
    executor.intent = build_intent(stop=390, target=430, market=get_market(agent, "xyz:TSLA"))
    with expect_rejection("exchange_error", None, {}) as caught:
        await executor.send_child(await executor.authorize_entry())
    assert caught.value.refusal.detail.endswith(
        "=110000; unless the account is unified, xyz needs USDC of its own"
    )


@with_agent()
async def test_a_child_is_rebuilt_from_its_trade_or_its_finished_order(agent):
    first, second = await open_trades(agent, "0.1", "0.2")
    executor, account = create_executor(agent, stop=2900), agent.harness.engine.state.account
    await agent.tighten_stop(market="ETH", stop=2950)
    await agent.close_trade(trade="T2")
    unit_usd = dec("80.61975")  # 75 + 0.045% of 3015 + 0.145% of 2940
    for trade, size, expected in ((first, "0.1", first), (second, "0.2", None)):
        child = executor.build_child(trade.id)
        assert (child.filled, child.trade, child.order.role) == (dec(size), expected, Role.ENTRY)
        assert child.order.cloid in account.finished
    finished, account.finished = account.finished, {}
    child = executor.build_child("T1")
    account.finished = finished
    order = child.order
    assert (order.market, order.agent, order.role, order.side) == ("ETH", "bot", Role.ENTRY, 1)
    assert (order.trade, order.status, order.price) == ("T1", Status.ENDED, 3015)
    assert order.size == order.booked == order.final_size == dec("0.1")
    assert child.unit_risk_usd == unit_usd
    executor.children = [child]
    executor.stop_if_closed()
    assert executor.detail is None
    executor.children.append(executor.build_child("T2"))
    executor.stop_if_closed()
    assert executor.detail == "a part of it was closed"


@with_agent()
async def test_a_child_that_the_checks_refuse_is_offered_a_fix(agent):
    executor = create_executor(agent, risk=20)
    request = await executor.authorize_entry()
    assert executor.max_size == dec("0.298")  # 20 / 67.11
    agent.host.policy = build_policy({"max_risk_per_trade_usd": 10})
    with expect_rejection("trade_risk_cap", None, {"risk_usd": 10}):
        await executor.send_child(replace(request, caller=executor.client.caller))


@with_agent()
async def test_a_response_without_a_trade_or_a_failure_is_an_exchange_error(agent):
    async def submit_nothing(_):
        return OrderResult()

    executor = create_executor(agent)
    executor.client.submit_request = submit_nothing
    with expect_rejection("exchange_error", "no entry was made"):
        await executor.send_child(await executor.authorize_entry())
