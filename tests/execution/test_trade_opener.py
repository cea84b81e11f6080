"""Default levels, trigger entries and TWAP limits. The ATR is 20, so a default stop is 30 away."""

import pytest
from msgspec.structs import replace

from gateway.execution.entry_executor import ExecutionParameters
from gateway.execution.entry_manager import EntryProgress
from gateway.model.held_order import ManagedTerms
from gateway.model.policy import Exits
from gateway.oms.results import OrderResult
from tests.execution.harness import (
    build_eth_intent,
    create_opener,
    expect_rejection,
    format_orders,
    list_fills,
    list_saved_keys,
    open_trades,
)
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import build_refusal, dec
from tests.support.wire_orders import MANAGE

BARE = {"stop": None, "target": None}
BREAKOUT = {"entry": 3100, "stop": 3050, "target": 3300}


def create_fixed_atr_opener(agent, atr=20):
    async def fetch_atr(market):
        assert market.name == "ETH"
        return dec(atr)

    agent.host.services.market_data.fetch_atr = fetch_atr
    return create_opener(agent)


def list_verdicts(agent):
    rows = agent.harness.ledger.rows
    return [(row.market, row.verdict) for row in rows if row.kind == "decision"]


@pytest.mark.parametrize(
    ("fields", "keep_resting", "expected"),
    [
        (BARE, False, ["3001.5", "2970", "3060"]),
        (BARE | {"side": -1}, False, ["2998.5", "3030", "2940"]),
        ({"stop": None}, False, ["3001.5", "2970", "3200"]),
        ({"target": None}, False, ["3001.5", "2940", "3120"]),
        (BARE | {"size": "0.1"}, False, ["3015", "2970", "3060"]),
        (BARE | {"entry": 2990}, True, ["2990", "2960", "3050"]),
        (BARE | {"entry": 3100}, True, ["3100", "3070", "3161"]),  # 3115.5 + 45.5
        (BARE | {"entry": 3001}, False, ["3001.5", "2970", "3060"]),
    ],
)
@with_agent()
async def test_missing_levels_get_defaults(agent, fields, keep_resting, expected):
    opener, intent = create_fixed_atr_opener(agent), build_eth_intent(agent, **fields)
    sizing = await opener.quote_trade(intent, **{"keep_resting": True} if keep_resting else {})
    assert [order.price for order in sizing.request.action.orders] == expected


@with_agent(MANAGE)
async def test_in_manage_mode_only_a_single_order_stays_bare(agent):
    opener = create_fixed_atr_opener(agent)
    for size, order_count in (("0.1", 1), (None, 3)):
        sizing = await opener.quote_trade(build_eth_intent(agent, **BARE, size=size))
        assert len(format_orders(sizing.request.action)) == order_count


@with_agent()
async def test_a_default_stop_needs_an_atr(agent):
    detail = "ETH has too few candles to show its volatility; give a `stop`"
    with expect_rejection("stop_required", detail):
        await create_fixed_atr_opener(agent, None).open_trade(build_eth_intent(agent, **BARE))


@with_agent()
async def test_a_bare_order_against_the_last_closed_trade_is_refused(agent):
    opener = create_fixed_atr_opener(agent)
    await open_trades(agent, "0.1")
    await agent.close_trade(market="ETH")
    detail = (
        "your last ETH trade was on the other side and is closed, so this would open a new one; "
        "to do so, give a `stop`, or use open_trade with `size`"
    )
    with expect_rejection("stop_required", detail, {"stop": 3030}):
        await opener.place_entry(build_eth_intent(agent, -1, None, 2800, size="0.1"))
    await opener.quote_trade(build_eth_intent(agent, -1, 3060, 2800, size="0.1"))
    await opener.quote_trade(build_eth_intent(agent, -1, **BARE))
    progress = await opener.place_entry(build_eth_intent(agent, **BARE, entry=2990, size="0.1"))
    assert (progress.status, progress.stop) == ("resting", 2960)


@pytest.mark.parametrize("method", ["quote_trade", "open_trade"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"keep_resting": True}),
        ({"target": None}, {"keep_resting": True}),
        ({"stop": 3150}, {"keep_resting": True, "stop": 3050}),
        ({"entry": None}, {"stop": 2950}),
    ],
)
@with_agent()
async def test_a_breakout_is_offered_as_a_trigger_if_that_passes(agent, method, fields, expected):
    intent = build_eth_intent(agent, **BREAKOUT | fields)
    with expect_rejection(
        "entry_deviation" if intent.entry_px else "stop_wrong_side", None, expected
    ):
        await getattr(create_opener(agent), method)(intent)


@pytest.mark.parametrize(
    ("risk", "size", "expected_size"), [(5, None, "0.0895"), (None, "0.1", "0.1")]
)
@with_agent()
async def test_a_trigger_entry_is_held_with_its_terms(agent, risk, size, expected_size):
    intent = build_eth_intent(agent, **BREAKOUT, risk=risk, size=size, can_chase=True)
    progress = await create_opener(agent).open_trade(
        intent, Exits(trailing_pct=2), keep_resting=True
    )
    detail = "a trigger entry: it is checked and sent when the mark rises to 3100"
    figures = dec(expected_size), 3100, 3050, 3300, 0
    assert progress == EntryProgress("E1", "resting", "ETH", "long", [], *figures, detail)
    (entry,) = agent.harness.engine.state.account.trigger_entries.values()
    assert entry.terms == ManagedTerms("E1", dec(risk), size is not None, {"trailing_pct": 2})


@with_agent()
async def test_a_refused_trigger_entry_is_recorded(agent):
    opener, intent = create_opener(agent), build_eth_intent(agent, **BREAKOUT | {"stop": 3150})
    for method in (opener.quote_trade, opener.open_trade):
        with expect_rejection("stop_wrong_side", None, {"stop": 3050}):
            await method(intent, keep_resting=True)
    assert list_verdicts(agent) == [("ETH", "stop_wrong_side")]


@pytest.mark.parametrize(
    ("size", "seconds", "slices", "limit"),
    [("0.0102", 60, 4, 3), ("0.2", 3, 4, 3), ("0.007", 60, 3, 2), ("0.005", 60, 2, 1)],
)
@with_agent()
async def test_a_twaps_slices_must_meet_the_minimum_size_and_time(
    agent, size, seconds, slices, limit
):
    opener, intent = create_opener(agent), build_eth_intent(agent, size=size)
    detail = f"a slice must be worth $10 and last 1 s, so {limit} would fit"
    with expect_rejection("order_too_small", detail, {"slices": limit} if limit > 1 else {}):
        await opener.open_twap(intent, dec(seconds) / 60, slices)


@pytest.mark.parametrize(
    ("cap", "slices", "expected"),
    [
        (25, 4, {"risk_usd": 25, "slices": 4}),
        ("0.5", 4, {"risk_usd": dec("0.5"), "slices": 2}),
        ("0.3", 4, {}),
    ],
)
@with_agent()
async def test_a_refused_twap_is_offered_the_slices_that_its_smaller_size_allows(
    agent, cap, slices, expected
):
    agent.host.policy = agent.host.policy.model_copy(update={"max_risk_per_trade_usd": dec(cap)})
    with expect_rejection("trade_risk_cap", None, expected):
        await create_opener(agent).open_twap(build_eth_intent(agent, risk=30), dec(1), slices)
    assert list_verdicts(agent) == [("ETH", "trade_risk_cap")]


@with_agent()
async def test_a_twap_is_saved_before_the_response_and_runs_for_its_minutes(agent):
    intent = build_eth_intent(agent, size="0.3")
    await create_opener(agent).open_twap(intent, dec("0.05"), 3)
    assert list_saved_keys(agent, "entry") == ["E1"]
    await agent.harness.wait(2.5)
    fills = agent.harness.fills
    assert [fill.time_ms - fills[0].time_ms for fill in fills] == [0, 1000, 2000]
    assert list_fills(agent) == pytest.approx([0.1] * 3, abs=0.00011)


@pytest.mark.parametrize("is_twap", [False, True])
@with_agent()
async def test_a_trades_exits_are_saved_and_tracked_before_the_response(agent, is_twap):
    opener, intent, exits = create_opener(agent), build_eth_intent(agent), Exits(trailing_pct=9)
    await (
        opener.open_twap(intent, dec(1), 2, exits) if is_twap else opener.open_trade(intent, exits)
    )
    assert agent.host.services.key_values.unsaved == {}
    (trade,) = agent.harness.engine.state.account.iterate_trades()
    exit_state = agent.host.services.exit_monitor.get_exit_state(trade)
    assert (exit_state.own_exits, exit_state.best_px) == ({"trailing_pct": 9}, dec("3000.1"))


@pytest.mark.parametrize("fields", [{"stop": None}, {"target": None}])
@with_agent()
async def test_a_default_level_is_measured_from_a_live_quote(agent, fields):
    markets, opener = agent.harness.engine.state.markets, create_fixed_atr_opener(agent)

    async def wait_for_live_quote(name):
        markets.quotes[name] = replace(markets.quotes[name], mark=dec(3010), mid=dec(3010))

    markets.watchlist.wait_for_live_quote = wait_for_live_quote
    orders = (await opener.quote_trade(build_eth_intent(agent, **fields))).request.action.orders
    assert [order.price for order in orders[1:]] == (
        ["2980", "3200"] if "stop" in fields else ["2940", "3150"]
    )


@with_agent()
async def test_a_trigger_entry_that_fails_at_its_submission_offers_nothing(agent):
    async def refuse_request(_):
        return OrderResult(refusal=build_refusal("halted", "why", size=1))

    opener = create_opener(agent)
    opener.client.submit_request = refuse_request
    with expect_rejection("halted", "why", {}):
        await opener.open_trade(build_eth_intent(agent, **BREAKOUT), keep_resting=True)


@with_agent()
async def test_a_sized_twap_may_chase_and_is_not_a_resting_entry(agent):
    await create_opener(agent).open_twap(build_eth_intent(agent, size="0.2"), dec(1), 2)
    (executor,) = agent.host.services.entries.list_executors("bot")
    assert (executor.intent.can_chase, executor.parameters) == (
        True,
        ExecutionParameters(False, 2, 30),
    )
