"""The wiring of an account's services, and their background tasks."""

import asyncio

from structlog.testing import capture_logs

from gateway.execution.account_services import Note
from tests.execution.harness import list_events, list_saved_keys, open_trades
from tests.interfaces.api.agent import LONG, with_agent
from tests.interfaces.api.test_trigger_entries import HELD


@with_agent()
async def test_every_service_reports_to_the_event_queue(agent):
    await open_trades(agent, "0.1")
    await agent.close_trade(trade="T1", minutes=0.05, slices=2)
    await agent.open_twap(**LONG, risk_usd=5, minutes=0.05, slices=2)
    await agent.open_trade(**HELD, risk_usd=5)
    await agent.harness.move_price(3013)
    await agent.harness.wait(2)
    counts = [len(list_events(agent, name)) for name in ("exit_finished", "entry_finished")]
    assert (counts, len(list_events(agent, "trade_opened"))) == ([1, 1], 4)


@with_agent()
async def test_records_that_no_exit_needs_are_saved_every_ten_seconds(agent):
    services, note = agent.host.services, Note("a", "text", 1)
    await agent.harness.wait()
    services.notes.put_record("bot", "a", note)
    services.watchlists.put_record("bot", "ETH", 2)
    services.cursors.put_record("bot", "events", 3)
    await agent.harness.wait(9)
    assert list_saved_keys(agent, "note") == []
    await agent.harness.wait(1)
    saved = [list_saved_keys(agent, kind) for kind in ("note", "watch", "cursor")]
    assert saved == [["a"], ["ETH"], ["events"]]
    await agent.host.restart()
    services = agent.host.services
    assert [*services.notes, *services.watchlists, *services.cursors] == [note, 2, 3]
    assert (services.network, services.wait_counts["bot"]) == ("paper", 0)


@with_agent()
async def test_a_dismissal_ends_only_that_agents_entries_and_waits(agent):
    services = agent.host.services
    await agent.open_twap(**LONG, risk_usd=5, minutes=1, slices=2)
    await agent.harness.wait(0.1)
    (executor,), queue = services.entries.list_executors("bot"), services.event_queue
    waits = [asyncio.create_task(queue.wait_for_events(name, 999, 1)) for name in ("other", "bot")]
    await agent.harness.wait(0.1)
    services.dismiss_agent("other")
    await agent.harness.wait(0.1)
    assert ([wait.done() for wait in waits], executor.detail) == ([True, False], None)
    services.dismiss_agent("bot")
    assert executor.detail == "the agent is no longer active"
    await asyncio.gather(*waits)


@with_agent()
async def test_a_failed_evaluation_is_logged_and_does_not_reach_the_price_feed(agent, monkeypatch):
    services = agent.host.services
    with capture_logs() as logs, monkeypatch.context() as patch:
        patch.setattr(services.exit_monitor, "evaluate_moved_markets", None)
        services.on_quotes()
    assert [log["event"] for log in logs] == ["watch_failed"]
