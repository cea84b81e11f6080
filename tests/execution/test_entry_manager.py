"""Entries as tasks: their progress, their final event, and what a restart does to them."""

import asyncio

import pytest

from gateway.execution import entry_manager
from gateway.execution.entry_executor import ExecutionParameters
from gateway.execution.entry_manager import EntryProgress
from gateway.oms import controls
from tests.execution.harness import (
    TRACE,
    build_eth_intent,
    create_client,
    expect_rejection,
    list_events,
    list_fills,
    list_saved_keys,
)
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import dec
from tests.support.wire_orders import build_policy

TWAP = ExecutionParameters(False, 2, 2)


async def open_entry(agent, parameters=None, exits=None, entry_id="E1", **fields):
    intent, parameters = build_eth_intent(agent, **fields), parameters or ExecutionParameters()
    entries = agent.host.services.entries
    return await entries.open_entry(entry_id, create_client(agent), intent, parameters, exits or {})


@with_agent()
async def test_a_twap_reports_its_first_slice_and_then_its_result(agent):
    progress = await open_entry(agent, TWAP, {"trailing_pct": dec(9)}, size="0.2", can_chase=True)
    # The risk is 0.1 x (60.1 + 1.350045 + 4.263).
    figures = map(dec, ("0.1", "3000.1", 2940, 3200, "6.57"))
    assert progress == EntryProgress("E1", "working", "ETH", "long", ["T1"], *figures, None)
    await agent.harness.move_price(3010)
    assert list_saved_keys(agent, "entry") == ["E1"]
    await agent.harness.wait(2)
    data = {"id": "E1", "status": "filled", "market": "ETH", "side": "long", "trades": ["T1", "T2"]}
    data |= {"size": 0.2, "entry": 3005.1, "stop": 2940, "target": 3200, "risk_usd": 14.14}
    assert list_events(agent, "entry_finished", run=TRACE.run) == [
        {"text": "E1 filled", "trade": "T1", "data": data | {"detail": None, "code": None}}
    ]
    assert list_saved_keys(agent, "entry") == []
    for trade in agent.harness.engine.state.account.iterate_trades():
        exit_state = agent.host.services.exit_monitor.get_exit_state(trade)
        assert (exit_state.entry, exit_state.own_exits) == ("E1", {"trailing_pct": 9})


@with_agent()
async def test_the_progress_has_the_latest_trades_stop(agent):
    await open_entry(agent, TWAP, size="0.2", can_chase=True)
    (executor,) = agent.host.services.entries.list_executors("bot", "ETH")
    await agent.harness.wait(2.5)
    await agent.tighten_stop(trade="T2", stop=2950)
    assert entry_manager.get_progress(executor).stop == 2950


@with_agent(approval={"mode": "copilot", "expires_seconds": 1})
async def test_an_entry_that_ends_unfilled_after_its_response_reports_its_code(agent):
    progress = await open_entry(agent, side=-1, stop=3060, target=2800)
    assert progress == EntryProgress(
        "E1", "pending", "ETH", "short", [], 0, None, 3060, 2800, 0, None
    )
    await agent.harness.wait(1.5)
    (event,) = list_events(agent, "entry_finished")
    assert event["text"] == (
        "E1 aborted: backstay: approval_expired: the owner did not approve within 1 seconds"
    )
    assert (event["data"]["code"], "trade" in event) == ("approval_expired", False)


@pytest.mark.parametrize(("fault", "status"), [(None, "filled"), ("partial_ioc", "partial")])
@with_agent()
async def test_an_entry_that_ends_in_its_call_posts_no_event(agent, fault, status):
    agent.harness.force_faults(*filter(None, [fault]))
    assert (await open_entry(agent, size="0.1")).status == status
    with expect_rejection("trade_risk_cap"):
        await open_entry(agent, size=1)
    assert (
        list_events(agent, "entry_finished")
        == agent.host.services.entries.list_executors("bot")
        == []
    )


@with_agent(execution_timeout_seconds=30)
async def test_a_call_returns_after_twenty_seconds_and_a_restart_aborts_its_entry(agent):
    harness, start_ms = agent.harness, agent.harness.clock()
    assert (await open_entry(agent, entry=2990)).status == "working"
    assert harness.clock() - start_ms == 20_000
    await agent.host.restart()
    text = "E1 aborted: the gateway restarted; what had filled keeps its stop"
    data = {"id": "E1", "status": "aborted", "market": "ETH"}
    assert list_events(agent, "entry_finished") == [{"text": text, "data": data}]
    assert harness.open == list_saved_keys(agent, "entry") == []


@with_agent()
async def test_a_restart_resumes_every_twap_and_restores_its_trades_exits(agent):
    exits = {"trailing_pct": dec(9)}
    for name in ("E1", "E2"):
        await open_entry(
            agent, ExecutionParameters(False, 3, 3), exits, name, size="0.03", can_chase=True
        )
    agent.host.services.exit_monitor._exit_states.delete_record("bot", "T1")
    await agent.host.services.key_values.save()
    await agent.host.restart()
    await agent.harness.wait(2)
    await agent.host.restart()
    await agent.harness.wait(0.5)
    assert len(list_fills(agent)) == 4
    trade = next(agent.harness.engine.state.account.iterate_trades())
    exit_state = agent.host.services.exit_monitor.get_exit_state(trade)
    assert (exit_state.entry, exit_state.own_exits) == ("E1", exits)
    await agent.harness.wait(1.5)
    assert (len(list_fills(agent)), agent.harness.get_position_size()) == (6, dec("0.06"))


@with_agent()
async def test_a_stop_waits_for_the_entry_and_is_durable(agent):
    await open_entry(agent, TWAP, size="0.2", can_chase=True)
    entries = agent.host.services.entries
    (executor,) = entries.list_executors("bot")
    assert entries.list_executors("other") == entries.list_executors("bot", "BTC") == []
    await entries.stop_entries([executor], "why")
    assert (executor.state, executor.detail) == ("partial", "why")
    await entries.stop_entries([executor], "again")
    await agent.host.restart()
    await agent.harness.wait(2)
    assert list_fills(agent) == [0.1]


@with_agent()
async def test_a_stop_waits_at_most_five_seconds(agent):
    await agent.set_leverage(market="ETH", leverage=10)
    agent.harness.exchange.start_congestion(1000, 8000)
    opening, entries = asyncio.create_task(open_entry(agent)), agent.host.services.entries
    await agent.harness.wait()
    start_ms = agent.harness.clock()
    await entries.stop_entries(entries.list_executors("bot"), "why")
    assert agent.harness.clock() - start_ms == 5000
    await asyncio.wait([opening])
    opening.exception()


@pytest.mark.parametrize(
    ("control", "detail"),
    [
        (controls.halt_account, "the owner's halt ended it"),
        (controls.flatten_account, "the owner's flatten ended it"),
        (controls.resume_account, None),
    ],
)
@with_agent()
async def test_a_halt_or_flatten_stops_every_entry(agent, control, detail):
    await open_entry(agent, TWAP, size="0.2", can_chase=True)
    (executor,) = agent.host.services.entries.list_executors("bot")
    await control(agent.harness.engine, "owner")
    assert executor.detail == detail


@with_agent()
async def test_the_running_entries_of_an_agent_are_limited(agent, monkeypatch):
    monkeypatch.setattr(entry_manager, "MAX_RUNNING_PER_AGENT", 1)
    await open_entry(agent, TWAP)
    with expect_rejection("rate_limited", "1 entries are already running"):
        await open_entry(agent)


@with_agent()
async def test_a_chase_uses_the_entrys_budget_and_a_resting_entry_keeps_its_status(agent):
    agent.harness.force_faults("partial_ioc")
    progress = await open_entry(agent, risk=10)
    assert (progress.status, progress.trades) == ("filled", ["T1", "T2"])
    assert 9 < progress.risk_usd <= 10
    assert (await open_entry(agent, ExecutionParameters(True), entry=2990)).status == "resting"


@with_agent()
async def test_only_a_trades_own_entry_is_found_and_its_amendment_is_stored(agent):
    for entry_id in ("E1", "E2"):
        await open_entry(agent, TWAP, None, entry_id, size="0.2", can_chase=True)
    trade = next(agent.harness.engine.state.account.iterate_trades())
    (executor,) = agent.host.services.entries.find_executors([trade])
    executor.tighten_stop(dec(2950))
    await agent.harness.wait(0.1)
    await agent.host.restart()
    await agent.harness.wait(1)
    assert agent.harness.list_stops() == ["0.1@2940"] * 3 + ["0.1@2950"]


@with_agent(max_risk_per_trade_usd=14)
async def test_a_resumed_twap_is_not_checked_as_a_whole_again(agent):
    await open_entry(agent, TWAP, risk=14)
    await agent.harness.wait(0.1)
    agent.host.policy = build_policy({"max_portfolio_risk_usd": 15})
    await agent.host.restart()
    await agent.harness.wait(1)
    assert len(list_fills(agent)) == 2
