"""Trade tracking and automatic exits, on a long of 0.1 ETH at 3000.1 with its stop at 2940."""

import pytest

from gateway.execution import exit_monitor
from gateway.execution.exit_rules import DueExit
from gateway.model.policy import Exits
from gateway.model.rejection import Code, build_rejection
from tests.execution.harness import (
    create_client,
    create_manager,
    get_market,
    list_events,
    list_rows,
    list_saved_keys,
    open_trades,
)
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import dec
from tests.support.wire_orders import build_policy

TRACE = {"run": "run-1"}


def record_exits(monkeypatch, agent, outcomes):
    """Replace each exit by the next of `outcomes`, and return the list of their start seconds."""
    seconds, clock = [], agent.harness.clock
    start_ms, outcomes = clock(), iter(outcomes)

    async def execute_exit(client, trade, due):
        seconds.append((clock() - start_ms) // 1000)
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(exit_monitor, "execute_exit", execute_exit)
    return seconds


@with_agent()
async def test_a_stopped_out_trade_has_each_alert_once_and_an_excursion(agent):
    await open_trades(agent, "0.1", trace=TRACE)
    for price in (3050, "2969.9", 2971, 2969):
        await agent.harness.move_price(price)
    await agent.harness.move_price(2930, gap=True)
    await agent.harness.wait(1)
    opened = {"text": "T1 is long 0.1 ETH", "trade": "T1", "price": "3000.10000000"}
    assert list_events(agent, "trade_opened", run="run-1") == [opened]
    warning = {"text": "T1 is half way to its stop", "trade": "T1", "price": "2969.9"}
    assert list_events(agent, "early_warning") == [warning]
    assert [event["text"] for event in list_events(agent, "stop_check")] == [
        "T1 is at or near its stop"
    ]
    ((name, market, excursion),) = list_rows(agent, "excursion")
    assert (name, market, excursion.pop("trade")) == ("bot", "ETH", "T1")
    figures = {key: float(value) for key, value in excursion.items()}
    assert figures.pop("drawdown_usd") == pytest.approx(4.85 - figures["worst_usd"])
    assert figures.pop("worst_usd") in (-3.25, -6.15)  # at 2969, or at the stop
    assert figures == {"peak_usd": 4.85, "stop_px": 2940, "target_px": 3200}
    assert list(agent.host.services.exit_monitor._exit_states) == []


@pytest.mark.parametrize(
    ("cause", "price", "event_type"),
    [("stop", 2940, "stop_check"), ("target", 3200, "target_reached")],
)
@with_agent()
async def test_a_fill_that_precedes_its_mark_fires_the_alert(agent, cause, price, event_type):
    await open_trades(agent, "0.1")
    agent.harness.exchange.set_price("ETH", dec(price))
    agent.harness.exchange.set_price("ETH", dec(3000))
    await agent.harness.wait(1.5)
    (close,), (event,) = agent.harness.get_rows("close"), list_events(agent, event_type)
    assert (close["cause"], event["price"]) == (cause, close["price"])


@pytest.mark.parametrize(
    ("side", "mark", "field", "expected"),
    [
        ("long", 3300, "peak_usd", "19.85"),  # 0.1 x (3200 - 3000.1), less the fee of 0.135
        ("long", 2900, "worst_usd", "-6.15"),
        ("short", 2700, "peak_usd", "19.86"),
        ("short", 3100, "worst_usd", "-6.14"),
    ],
)
@with_agent()
async def test_a_mark_past_a_level_counts_as_that_level(agent, side, mark, field, expected):
    (trade,), monitor = await open_trades(agent, "0.1", side=side), agent.host.services.exit_monitor
    position = agent.harness.engine.state.account.own_positions["ETH"]
    monitor._track_price(position, trade, monitor.get_exit_state(trade), dec(mark))
    assert getattr(monitor.get_exit_state(trade), field) == dec(expected)


@with_agent()
async def test_a_trailing_stop_moves_at_most_every_two_seconds_and_then_closes(agent):
    harness = agent.harness
    await open_trades(agent, "0.1", exits={"trailing_pct": 3}, trace=TRACE)
    await harness.move_price(3110)
    await harness.move_price(3150)
    await harness.wait(0.5)
    assert harness.list_stops() == ["0.1@3016.7"]
    await harness.wait(2)
    assert harness.list_stops() == ["0.1@3055.5"]
    await harness.move_price(3155)  # less than a step
    await harness.move_price(3060)
    assert harness.get_position_size() == 0
    events = list_events(agent, "auto_exit", run="run-1")
    assert [(event["text"], event["trade"], event["data"]) for event in events] == [
        ("T1 stop moved to 3016.7 by trailing", "T1", {"rule": "trailing", "closed": False}),
        ("T1 stop moved to 3055.5 by trailing", "T1", {"rule": "trailing", "closed": False}),
        ("T1 closed by trailing", "T1", {"rule": "trailing", "closed": True}),
    ]
    decision = harness.get_rows("decision")[-1]
    assert decision["door"] == "auto"
    assert decision["trace"] == TRACE | {"rationale": "automatic exit: trailing"}
    assert agent.host.services.exit_monitor._in_flight_count == 0


@with_agent()
async def test_an_exit_reports_whether_it_took_effect(agent):
    (trade,), client = await open_trades(agent, "0.1"), create_client(agent)
    dues = (DueExit("", dec(2950)), DueExit("", dec(2950)), DueExit(""))
    assert [await exit_monitor.execute_exit(client, trade, due) for due in dues] == [
        True,
        False,
        True,
    ]


@with_agent()
async def test_a_failing_close_raises_an_alert_and_is_retried_with_backoff(agent, monkeypatch):
    rejection = build_rejection(Code.EXCHANGE_ERROR, "down")
    seconds = record_exits(monkeypatch, agent, [rejection, *[False] * 9])
    await open_trades(agent, "0.1", exits={"max_age_minutes": "0.001"})
    await agent.harness.wait(125)
    assert [second - seconds[0] for second in seconds] == [0, 2, 6, 14, 30, 62, 122]
    ((_, market, alert),) = list_rows(agent, "alert")
    assert (market, alert["topic"]) == ("ETH", "auto_exit_failed")
    assert alert["text"] == (
        "T1: the max_age exit failed, and is tried again: backstay: exchange_error: down"
    )
    assert list_events(agent, "auto_exit") == []


@with_agent()
async def test_a_successful_move_resets_the_backoff(agent, monkeypatch):
    seconds = record_exits(monkeypatch, agent, [False, False, True, False, False, False])
    await open_trades(agent, "0.1")
    await agent.harness.wait(0.5)
    await agent.set_exits(market="ETH", trailing_pct=1)
    await agent.harness.wait(16)
    assert [second - seconds[1] for second in seconds[1:]] == [0, 4, 6, 8, 12]


@with_agent(exits={"max_age_minutes": 60})
async def test_a_revoked_agents_trade_keeps_its_policys_exits(agent):
    agent.host.policy = build_policy({"exits": {"trailing_pct": 9}})
    (trade,), monitor = await open_trades(agent, "0.1"), agent.host.services.exit_monitor
    for policy, expected in (({"trailing_pct": 8}, {}), (None, {"max_age_minutes": 60})):
        if policy:
            agent.host.policy = build_policy({"exits": policy})
        else:
            agent.host.revoke("bot")
        await agent.harness.wait(1.1)
        assert monitor.get_exit_state(trade).policy_exits == {"trailing_pct": 8} | expected


@with_agent()
async def test_the_exit_state_is_stored_and_belongs_to_one_trade(agent):
    (trade,), monitor = await open_trades(agent, "0.1"), agent.host.services.exit_monitor
    monitor.set_exits(trade, {"trailing_pct": dec(9)})
    assert monitor.has_unsaved_exit_state is True
    await agent.harness.wait(0.1)
    assert (list_saved_keys(agent, "trade"), monitor.has_unsaved_exit_state) == (["T1"], False)
    await agent.harness.move_price(3050)
    await agent.harness.wait(1.1)
    await agent.host.restart(meanwhile=lambda: agent.harness.exchange.set_price("ETH", dec(3010)))
    monitor = agent.host.services.exit_monitor
    state = monitor.get_exit_state(trade)
    assert (state.best_px, state.own_exits, state.entry[0]) == (3050, {"trailing_pct": 9}, "E")
    trade.opened_ms += 1
    assert monitor.get_exit_state(trade).own_exits == {}


@pytest.mark.parametrize(
    ("count", "expected"), [(5, [3010] * 5), (6, [3010] + [dec("3000.1")] * 5)]
)
@with_agent()
async def test_of_many_trades_only_those_with_exits_are_evaluated_at_once(agent, count, expected):
    trades, monitor = await open_trades(agent, *["0.01"] * count), agent.host.services.exit_monitor
    monitor.set_exits(trades[0], {"trailing_pct": dec(9)})
    quotes = agent.harness.engine.state.markets.quotes
    quotes["ETH"] = type(quotes["ETH"])(dec(3010), None, agent.harness.clock())
    monitor.evaluate_moved_markets()
    assert [monitor.get_exit_state(trade).best_px for trade in trades] == expected
    assert monitor.has_backlog.is_set() is (count > 5)
    await agent.harness.wait(0.01)
    assert [monitor.get_exit_state(trade).best_px for trade in trades] == [3010] * count
    monitor.evaluate_moved_markets()
    assert not monitor.has_backlog.is_set()


@with_agent()
async def test_a_resting_entry_does_not_hide_a_held_trade_from_the_monitor(agent):
    await open_trades(agent, "0.001", market="BTC", entry=99_500, keep_resting=True)
    await open_trades(agent, "0.1", entry=2950, keep_resting=True)
    (trade,), monitor = await open_trades(agent, "0.1"), agent.host.services.exit_monitor
    quotes = agent.harness.engine.state.markets.quotes
    quotes["ETH"] = type(quotes["ETH"])(dec(3010), None, agent.harness.clock())
    agent.host.services.on_quotes()
    assert monitor.get_exit_state(trade).best_px == 3010


@with_agent()
async def test_concurrent_stop_moves_are_limited_and_closes_are_not(agent, monkeypatch):
    monkeypatch.setattr(exit_monitor, "MAX_CONCURRENT_MOVES", 2)
    trades, monitor = await open_trades(agent, *["0.01"] * 4), agent.host.services.exit_monitor
    await agent.harness.wait(0.1)
    for trade in trades:
        settings = (
            {"max_age_minutes": dec("0.001")} if trade.id == "T4" else {"trailing_pct": dec(1)}
        )
        monitor.set_exits(trade, settings)
    await monitor.run_due_exits(agent.harness.engine.state.account.own_positions["ETH"], trades)
    assert [(trade.held, trade.loosest_px) for trade in trades[:3]] == [
        (dec("0.01"), dec(level)) for level in ("2970.1", "2970.1", 2940)
    ]
    assert trades[3].held == 0


@with_agent(min_reward_to_risk=None)
async def test_a_trade_without_a_target_or_a_fresh_quote_still_reaches_its_maximum_age(agent):
    await open_trades(agent, "0.1", target=None, exits={"max_age_minutes": "0.02"})
    state = agent.harness.engine.state
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(state), "get_fresh_quote", lambda *_: None)
        await agent.harness.wait(2.5)
    assert [event["text"] for event in list_events(agent, "auto_exit")] == ["T1 closed by max_age"]


@with_agent()
async def test_an_unchanged_pnl_is_skipped_only_on_request(agent):
    (trade,), monitor = await open_trades(agent, "0.1"), agent.host.services.exit_monitor
    position, calls = agent.harness.engine.state.account.own_positions["ETH"], []
    monitor._track_price = lambda *_: calls.append(len(calls))
    counts = []
    for funding_usd, options in (
        (0, {"skip_same_pnl": True}),
        (0, {}),
        (1, {"skip_same_pnl": True}),
    ):
        trade.funding_usd += funding_usd
        monitor.evaluate_trades(position, [trade], **options)
        counts.append(len(calls))
    trade.funding_usd -= 1
    assert counts == [0, 1, 2]


@with_agent()
async def test_an_exit_in_flight_is_not_sent_again_and_is_awaited_for_two_seconds(agent):
    harness = agent.harness
    trades = await open_trades(agent, "0.1")
    harness.exchange.start_congestion(100, 3000)
    start_ms = harness.clock()
    await create_manager(agent).set_exits(get_market(agent), trades, Exits(trailing_pct=1))
    assert harness.clock() - start_ms == 2000
    await harness.wait(1.5)
    assert (len(harness.batches), harness.list_stops()) == (2, ["0.1@2970.1"])
