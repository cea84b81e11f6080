"""Closing in slices. The minimum slice is 0.0042 ETH: $10 at 10% below the exit's limit of 2700."""

import pytest

from gateway.execution.order_client import OrderClient
from gateway.model.rejection import Code, build_rejection
from tests.execution.harness import (
    TRACE,
    create_client,
    list_events,
    list_fills,
    list_rows,
    list_saved_keys,
    open_trades,
)
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import dec


async def start_exit(agent, trades, size, seconds, slices, exit_id="X1"):
    twap_exits, minutes = agent.host.services.twap_exits, dec(seconds) / 60
    return await twap_exits.start_exit(
        exit_id, create_client(agent), trades, dec(size), minutes, slices
    )


def list_exit_ids(agent, market=None):
    return [twap.id for twap in agent.host.services.twap_exits.list_exits("bot", market)]


@pytest.mark.parametrize(
    ("side", "sign", "price"), [("long", 1, "2999.9"), ("short", -1, "3000.1")]
)
@with_agent()
async def test_each_slice_closes_its_share_on_time(agent, side, sign, price):
    harness, trades = agent.harness, await open_trades(agent, "0.1", "0.1", side=side)
    assert await start_exit(agent, trades, "0.1", 6, 3) == (
        dec("0.0334"),
        dec("0.0334") * dec(price),
    )
    await harness.wait(0.1)
    assert list_saved_keys(agent, "twap_exit") == list_exit_ids(agent, "ETH") == ["X1"]
    assert list_exit_ids(agent, "BTC") == []
    await harness.wait(4.5)
    assert [sign * size for size in list_fills(agent)[2:]] == [-0.0334, -0.0333, -0.0333]
    times_ms = [fill.time_ms - harness.fills[2].time_ms for fill in harness.fills[2:]]
    assert times_ms == pytest.approx([0, 2000, 4000], abs=1)
    assert list_events(agent, "exit_finished", run=TRACE.run) == [
        {"text": "X1 has closed its size", "data": {"id": "X1", "status": "filled"}}
    ]
    assert harness.get_rows("decision")[-1]["trace"] == {"run": TRACE.run}
    assert list_saved_keys(agent, "twap_exit") == harness.alerts == []


@pytest.mark.parametrize(
    ("size", "seconds", "slices", "expected"),
    [("0.012", 3, 9, [-0.006] * 2), ("0.12", 3, 9, [-0.04] * 3), ("0.004", 3, 9, [-0.004])],
)
@with_agent()
async def test_the_slice_count_fits_the_size_and_the_duration(
    agent, size, seconds, slices, expected
):
    await start_exit(agent, await open_trades(agent, size), size, seconds, slices)
    await agent.harness.wait(3)
    assert list_fills(agent)[1:] == expected


@with_agent()
async def test_a_new_twap_replaces_only_one_of_the_same_trades(agent):
    first, second = await open_trades(agent, "0.1", "0.1")
    await start_exit(agent, [first], "0.1", 6, 2)
    await start_exit(agent, [second], "0.1", 6, 2, "X2")
    await start_exit(agent, [second], "0.02", 6, 2, "X3")
    assert list_exit_ids(agent) == ["X1", "X3"]
    await agent.harness.wait(4)
    assert (first.held, second.held) == (0, dec("0.03"))
    assert {event["data"]["id"] for event in list_events(agent, "exit_finished")} == {"X1", "X3"}


@with_agent()
async def test_a_slice_closes_nothing_that_another_exit_has_closed(agent):
    await start_exit(agent, await open_trades(agent, "0.3"), "0.3", 3, 3)
    await agent.close_trade(market="ETH", percent=50)
    await agent.harness.wait(2.5)
    assert list_fills(agent) == [0.3, -0.1, -0.1, -0.1]


@with_agent()
async def test_a_slice_leaves_out_the_size_of_an_exit_in_flight(agent):
    await start_exit(agent, await open_trades(agent, "0.3"), "0.2", 3, 2)
    agent.harness.exchange.start_congestion(1000, 2000)
    await agent.close_trade(market="ETH", percent=20)
    assert list_fills(agent) == [0.3, -0.1, -0.06, -0.04]


@with_agent()
async def test_a_failing_twap_retries_each_second_and_then_raises_an_alert(agent, monkeypatch):
    times_ms, trades = [], await open_trades(agent, "0.1")

    async def reject_exit(*_):
        times_ms.append(agent.harness.clock())
        raise build_rejection(Code.EXCHANGE_ERROR, "down")

    monkeypatch.setattr(OrderClient, "reduce_trades", reject_exit)
    assert await start_exit(agent, trades, "0.05", 6, 2) == (0, 0)
    await agent.harness.wait(15)
    assert [time_ms - times_ms[0] for time_ms in times_ms] == [0, *range(3000, 13_001, 1000)]
    text = "X1 ended with 0.05 still to close: backstay: exchange_error: down"
    assert list_events(agent, "exit_finished") == [
        {"text": text, "data": {"id": "X1", "status": "partial"}}
    ]
    ((_, market, alert),) = list_rows(agent, "alert")
    assert (market, alert["topic"], alert["text"]) == ("ETH", "auto_exit_failed", text)


@with_agent()
async def test_a_restart_resumes_the_remaining_slices(agent):
    await start_exit(agent, await open_trades(agent, "0.2"), "0.2", 6, 2)
    await agent.harness.wait(0.1)
    await agent.host.restart()
    await agent.harness.wait(1.5)
    assert list_fills(agent) == [0.2, -0.1, -0.1]
