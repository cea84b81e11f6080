"""The schedule of an entry's slices. The chase is replaced by a list of outcomes."""

import asyncio

import pytest

from gateway.execution import twap
from gateway.execution.entry_executor import EntryExecutor, ExecutionParameters
from gateway.model.rejection import Code, build_rejection
from tests.execution.harness import build_eth_intent, create_client, expect_rejection
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import dec


def create_twap(agent, monkeypatch, outcomes, **fields):
    """Return an executor of 3 slices 2 s apart, and the list of each slice's time and risk."""
    calls, outcomes, clock = [], iter(outcomes), agent.harness.clock
    start_ms, intent = clock(), build_eth_intent(agent)

    async def chase_entry(executor, up_to_usd):
        calls.append((clock() - start_ms, round(up_to_usd)))
        if isinstance(outcome := next(outcomes), Code):
            raise build_rejection(outcome, "why")
        return outcome

    monkeypatch.setattr(twap, "chase_entry", chase_entry)
    parameters = ExecutionParameters(False, 3, 2)
    return EntryExecutor(
        "E1", create_client(agent), intent, parameters, budget_usd=dec(30), **fields
    ), calls


@pytest.mark.parametrize(
    ("outcomes", "expected", "detail"),
    [
        ([Code.STALE_PRICE, False, True], True, None),
        ([True, True, Code.STALE_PRICE], False, "backstay: stale_price: why"),
    ],
)
@with_agent()
async def test_slices_continue_after_a_transient_refusal(
    agent, monkeypatch, outcomes, expected, detail
):
    (executor, calls), saved = create_twap(agent, monkeypatch, outcomes), []
    start_ms = agent.harness.clock()
    executor.on_wait = lambda: saved.append(
        (executor.next_slice, executor.next_slice_ms - start_ms)
    )
    assert (await twap.run_twap(executor), executor.detail) == (expected, detail)
    assert (calls, saved) == ([(0, 10), (2000, 20), (4000, 30)], [(1, 2000), (2, 4000)])


@with_agent()
async def test_another_refusal_or_a_stop_ends_the_twap(agent, monkeypatch):
    executor, _ = create_twap(agent, monkeypatch, [Code.HALTED])
    with expect_rejection("halted"):
        await twap.run_twap(executor)
    executor, calls = create_twap(agent, monkeypatch, [True])
    running = asyncio.create_task(twap.run_twap(executor))
    await agent.harness.wait()
    executor.stop("stopped")
    await agent.harness.wait()
    assert (running.result(), len(calls)) == (False, 1)


@pytest.mark.parametrize(("due_ms", "expected_ms"), [(1500, 1500), (-1000, 0), (9000, 2000)])
@with_agent()
async def test_a_resumed_slice_keeps_its_time(agent, monkeypatch, due_ms, expected_ms):
    fields = {"next_slice": 2, "next_slice_ms": agent.harness.clock() + due_ms}
    executor, calls = create_twap(agent, monkeypatch, [True], **fields)
    assert (await twap.run_twap(executor), calls) == (True, [(expected_ms, 30)])


@pytest.mark.parametrize("is_stopped", [False, True])
@with_agent()
async def test_a_resumed_slice_waits_for_the_reconciled_account(agent, monkeypatch, is_stopped):
    engine, (executor, calls) = (
        agent.harness.engine,
        create_twap(agent, monkeypatch, [True], next_slice=2),
    )
    monkeypatch.setattr(type(engine), "is_ready", False)
    running = asyncio.create_task(twap.run_twap(executor))
    await agent.harness.wait(3)
    if is_stopped:
        executor.stop("stopped")
    else:
        monkeypatch.setattr(type(engine), "is_ready", True)
        engine.notify_waiters()
    await agent.harness.wait(0.1)
    assert (running.result(), calls) == ((False, []) if is_stopped else (True, [(3000, 30)]))
