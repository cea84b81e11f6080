"""Agent events, as they are parsed from the ledger and awaited."""

import asyncio

import pytest

from gateway.execution.agent_events import AgentEventBody, parse_agent_event
from tests.execution.harness import open_trades
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import dec


@with_agent()
async def test_a_reduction_a_stop_out_and_the_end_of_a_trade_are_events(agent):
    await open_trades(agent, "0.2")
    await agent.close_trade(market="ETH", percent=50)
    await agent.harness.move_price(2940, gap=True)
    rows = await agent.host.services.event_queue.wait_for_events("bot", 0, 0)
    events = [parse_agent_event(row) for row in rows if row.kind != "agent_event"]
    reduced = {"cause": "exit", "size": 0.1, "pnl_usd": -0.29}  # 0.02, and fees of 0.27
    stopped = {"cause": "stop", "size": 0.1, "pnl_usd": -6.29}
    assert events == [
        AgentEventBody(
            "trade_reduced", "0.1 ETH closed by exit: $-0.29", "T1", dec("2999.9"), reduced
        ),
        AgentEventBody("stop_out", "0.1 ETH closed by stop: $-6.29", "T1", dec("2939.9"), stopped),
        AgentEventBody(
            "trade_closed", "T1 is closed: $-6.58 in all", "T1", data={"pnl_usd": -6.58}
        ),
    ]


@pytest.mark.parametrize(("woken", "expected"), [("bot", [True, False]), (None, [True, True])])
@with_agent()
async def test_a_wait_ends_at_a_wake_of_its_agent_or_of_all(agent, woken, expected):
    queue = agent.host.services.event_queue
    waits = [asyncio.create_task(queue.wait_for_events(name, 0, 1)) for name in ("bot", "other")]
    await agent.harness.wait(0.1)
    queue.wake_waiters(woken)
    await agent.harness.wait(0.1)
    assert [wait.done() for wait in waits] == expected
    assert await asyncio.gather(*waits) == [[], []]


@with_agent()
async def test_an_idle_poll_skips_the_ledger_until_the_next_event(agent):
    queue, storage, cursors = agent.host.services.event_queue, agent.host.storage, []
    query_rows, event = storage.query_rows, AgentEventBody("alert", "text")

    async def record_query(search):
        cursors.append(search.after_seq)
        return await query_rows(search)

    storage.query_rows = record_query
    queue.post_event("bot", "ETH", event)
    (row,) = await queue.wait_for_events("bot", 0, 0)
    for after in (row.seq, row.seq + 1, row.seq + 1):
        assert await queue.wait_for_events("bot", after, 0) == []
    assert await queue.wait_for_events("bot", 0, 0) == [row]
    waiting = asyncio.create_task(queue.wait_for_events("bot", row.seq + 1, 9))
    await agent.harness.wait(0.1)
    queue.post_event("other", "ETH", event)
    queue.post_event("bot", "ETH", event)
    assert list(map(parse_agent_event, await waiting)) == [event]
    assert cursors == [0, row.seq, 0, row.seq + 1]
