"""An entry that was received before an owner's control does not trade after it."""

import asyncio

import pytest

from gateway.execution.order_client import OrderClient
from gateway.oms import controls
from gateway.protocol.actions import parse_action
from tests.oms.test_spot import BUDGETS, buy, prepare
from tests.support.harness import engine_scenario
from tests.support.wire_orders import long_bracket, modify_action, orders


async def flatten_account(engine):
    await controls.flatten_account(engine, "owner")


async def halt_and_resume(engine):
    await controls.halt_account(engine, "owner")
    await controls.resume_account(engine, "owner")


async def pause_and_resume(engine, agent="bot"):
    for is_paused in (True, False):
        await controls.set_agent_paused(engine, agent, "owner", is_paused=is_paused)


CONTROLS = pytest.mark.parametrize("control", [flatten_account, halt_and_resume, pause_and_resume])


async def submit_during_quote_wait(harness, wires, control):
    watchlist, is_live = harness.engine.state.markets.watchlist, False
    wait_for_live_quote, has_live_quote = watchlist.wait_for_live_quote, watchlist.has_live_quote

    async def wait_for_control(market):
        nonlocal is_live
        if not is_live:
            await control(harness.engine)
            is_live = True
        return await wait_for_live_quote(market)

    watchlist.wait_for_live_quote = wait_for_control
    watchlist.has_live_quote = lambda market: is_live and has_live_quote(market)
    return await harness.send(orders(*wires))


@CONTROLS
@pytest.mark.parametrize("wires", [[buy(20)], long_bracket()], ids=["spot", "perpetual"])
@engine_scenario(BUDGETS)
async def test_an_entry_that_waits_for_its_quote_is_refused(harness, control, wires):
    await prepare(harness)
    reply = await submit_during_quote_wait(harness, wires, control)
    assert reply["response"].startswith("backstay: request_expired: this entry was received before")
    assert harness.fills == []
    await harness.place(*wires)


@engine_scenario(BUDGETS)
async def test_a_pause_does_not_end_another_agents_entry(harness):
    await prepare(harness)
    await submit_during_quote_wait(
        harness, [buy(20)], lambda engine: pause_and_resume(engine, "other")
    )
    assert len(harness.fills) == 1


@engine_scenario(BUDGETS)
async def test_a_modify_does_not_replace_its_order_after_a_flatten(harness):
    await prepare(harness)
    oid = await harness.place_resting(buy(50, "0.9", tif="Gtc"))
    modify = modify_action(oid, buy(50, "0.95", tif="Gtc"))
    modifying = asyncio.create_task(harness.send(modify))
    await harness.engine.wait_until(lambda: len(harness.get_rows("decision")) > 1, 1)
    await flatten_account(harness.engine)
    assert "request_expired" in str(await modifying)
    assert harness.open == []


@CONTROLS
@engine_scenario()
async def test_a_calls_request_counts_as_received_with_the_call(harness, control):
    client = OrderClient(harness.engine, "bot", lambda agent: None, "v1")
    await control(harness.engine)
    result = await client.submit_request(
        client.build_request(parse_action(orders(*long_bracket())))
    )
    assert (result.refusal.code, harness.executed) == ("request_expired", [])
