"""With many open trades, work runs in small batches and grows at most linearly."""

from gateway.model.events import Report, Reported
from gateway.model.order import Status
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal
from gateway.oms import stop_monitor
from gateway.portfolio import position_updater, trade_totals
from gateway.risk import allowance
from tests.interfaces.api.agent import NO_RATE_LIMIT, with_agent
from tests.support.harness import engine_scenario
from tests.support.wire_orders import (
    D,
    cancel_action,
    long_bracket,
    orders,
    resting_long_bracket,
    stop,
)

COUNT = 23
IDS = [f"T{number + 1}" for number in range(COUNT)]


async def open_many_trades(harness):
    for _ in range(COUNT):
        await harness.place(*long_bracket("0.01"))


def record_calls(monkeypatch, module, name):
    results, function = [], getattr(module, name)

    def record_call(*args, **options):
        results.append(function(*args, **options))
        return results[-1]

    monkeypatch.setattr(module, name, record_call)
    return results


@engine_scenario()
async def test_the_stop_monitor_checks_unchanged_trades_in_batches(harness, monkeypatch):
    await open_many_trades(harness)
    passes = record_calls(monkeypatch, stop_monitor, "plan_maintenance")
    await harness.wait(2 * stop_monitor.FULL_CHECK_SECONDS)
    assert {trade.id for maintenance in passes for trade in maintenance.trades} == set(IDS)
    assert max(len(maintenance.trades) for maintenance in passes) == stop_monitor.TRADES_PER_BATCH


@engine_scenario()
async def test_trades_that_share_a_stop_are_inspected_together_and_once(harness, monkeypatch):
    await open_many_trades(harness)
    await harness.place(stop(2960, "0.23"))
    passes = record_calls(monkeypatch, stop_monitor, "plan_maintenance")
    await harness.wait(stop_monitor.FULL_CHECK_SECONDS)
    assert [len(maintenance.trades) for maintenance in passes] == [COUNT]


@engine_scenario()
async def test_a_batch_of_stops_is_assigned_to_trades_in_one_pass(harness, monkeypatch):
    await open_many_trades(harness)
    oid = await harness.place_resting(stop(2960, "0.23"))
    bindings = record_calls(monkeypatch, position_updater, "get_tightened_lots")
    assert await harness.send_for_statuses(cancel_action(oid)) == ["success"]
    assert harness.list_stops().count("0.01@2960") == COUNT
    assert len(bindings) <= 2


@engine_scenario()
async def test_a_stop_binds_even_if_its_end_is_reported_with_its_acknowledgement(harness):
    await harness.place(*long_bracket())
    harness.force_faults("lost_request")
    await harness.submit(orders(stop(2960, "0.1")))
    (order,) = harness.engine.state.account.own_positions["ETH"].get_shared_stops()
    reports = [Report("ETH", order.cloid, Status.OPEN), Report("ETH", order.cloid, Status.ENDED)]
    harness.engine.event_store.record_event(Reported(reports))
    await harness.wait()
    assert "0.1@2960" in harness.list_stops()


@with_agent(NO_RATE_LIMIT)
async def test_every_trade_observes_a_transient_price(agent):
    harness = agent.harness
    await open_many_trades(harness)
    await harness.wait(2)
    for price in (2965, 3000):
        harness.exchange.set_price("ETH", D(price))
        harness.exchange.push_states()
        await harness.wait(0.02)
    assert [event["trade"] for event in await agent.events("early_warning")] == IDS


@with_agent(NO_RATE_LIMIT)
async def test_a_trade_with_an_automatic_exit_is_checked_without_batching(agent):
    harness = agent.harness
    await open_many_trades(harness)
    await agent.set_exits(trade=IDS[-1], trailing_pct=3)
    await harness.wait(2)
    harness.exchange.set_price("ETH", D(3100))
    harness.exchange.push_states()
    await harness.wait(0.001)
    last = harness.engine.state.account.own_positions["ETH"].trades[IDS[-1]]
    assert agent.host.services.exit_monitor.get_exit_state(last).best_px == 3100


@with_agent(NO_RATE_LIMIT, exits={"trailing_pct": 3})
async def test_trades_are_not_checked_twice_for_one_price(agent):
    await open_many_trades(agent.harness)
    await agent.harness.wait(2)
    agent.harness.exchange.set_price("ETH", D(3001))
    agent.harness.exchange.push_states()
    await agent.harness.wait(0.001)
    assert not agent.host.services.exit_monitor.has_backlog.is_set()


@with_agent(NO_RATE_LIMIT)
async def test_one_trade_is_shown_as_protected_by_a_stop_that_it_shares(agent):
    await open_many_trades(agent.harness)
    await agent.harness.place(stop(2960, "0.23"))
    (reported,) = (await agent.set_target(trade="T7", target=3300))["trades"]
    assert (reported["id"], reported["stop"], reported["is_protected"]) == ("T7", 2960, True)


@with_agent(NO_RATE_LIMIT)
async def test_a_ladder_for_all_trades_takes_one_action_per_level(agent):
    for _ in range(COUNT):
        await agent.harness.place(*long_bracket("0.03"))
    sizes = []
    agent.harness.exchange.after_action.append(lambda _: sizes.append(len(agent.harness.open)))
    ladder = [{"price": 3200}, {"price": 3300}]
    trades = (await agent.set_target(market="ETH", targets=ladder))["trades"]
    expected = [{"price": 3200, "size": 0.015}, {"price": 3300, "size": 0.015}]
    assert [trade["targets"] for trade in trades] == [expected] * COUNT
    await agent.set_target(market="ETH", target=3400)
    assert agent.harness.list_targets() == ["0.03@3400"] * COUNT
    assert [size / COUNT for size in sizes] == [3, 2, 3, 4, 3, 2]


@with_agent(NO_RATE_LIMIT)
async def test_a_trade_whose_target_is_refused_keeps_its_whole_ladder(agent, monkeypatch):
    for _ in range(3):
        await agent.harness.place(*long_bracket("0.03"))
    await agent.set_target(market="ETH", targets=[{"price": 3200}, {"price": 3300}])
    refusal = Refusal(Code.EXCHANGE_RESERVE, "no actions are left")
    monkeypatch.setattr(
        allowance,
        "check_exit_order",
        lambda _, order, **__: refusal if order.trade == "T2" else None,
    )
    reply = await agent.call("set_target", market="ETH", target=3400)
    assert reply.body["error"]["code"] == "exchange_reserve"
    expected = ["0.015@3200", "0.015@3300", "0.03@3400", "0.03@3400"]
    assert sorted(agent.harness.list_targets()) == expected


@with_agent(NO_RATE_LIMIT)
async def test_a_close_of_all_trades_scans_their_levels_once(agent, monkeypatch):
    await open_many_trades(agent.harness)
    scans = record_calls(monkeypatch, Position, "find_tightest_px")
    await agent.close_trade(market="ETH")
    assert scans == [None]


@engine_scenario()
async def test_each_entry_of_a_batch_is_added_to_its_totals_once(harness, monkeypatch):
    await harness.place(*long_bracket("0.01"))  # sets the leverage
    additions = record_calls(monkeypatch, trade_totals, "measure_trade")
    await harness.place(*resting_long_bracket("0.01") * COUNT)
    assert len(harness.list_entries()) == COUNT
    assert len(additions) == COUNT - 1
