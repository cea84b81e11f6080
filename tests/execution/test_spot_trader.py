"""One agent's spot orders. PURR is at 1, buys fill at 1.0001 and sells at 0.9999."""

import pytest
from msgspec.structs import astuple

from gateway.execution import spot_trader
from gateway.execution.spot_trader import BuyIntent, SpotTrader
from gateway.model.rejection import Code, build_rejection
from gateway.oms.results import FilledResult, OrderResult
from tests.execution.harness import (
    create_client,
    create_preview_client,
    expect_rejection,
    format_orders,
    get_market,
    list_events,
)
from tests.interfaces.api.agent import LONG
from tests.interfaces.api.test_spot import PAIR, with_spot_agent
from tests.risk import spot_harness
from tests.risk.harness import build_refusal, dec
from tests.risk.spot_harness import OUTCOME, SpotHarness
from tests.support import virtual_time

COPILOT = {"approval": {"mode": "copilot", "expires_seconds": 2}}


def build_intent(market=spot_harness.PAIR, size=None, usd=None, limit=None, stop=None):
    return BuyIntent(market, *map(dec, (size, usd, limit, stop)))


def build_buy_orders(harness, intent):
    trader = SpotTrader(create_preview_client(harness))
    action = virtual_time.run_in_virtual_time(trader._build_buy_request(intent)).action
    assert action.grouping == "na"
    return [text.partition(" in ")[0] for text in format_orders(action)]


async def create_trader(agent):
    await agent.quote_spot(market=PAIR, size=20)  # loads the listing
    return SpotTrader(create_client(agent)), get_market(agent, PAIR)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"size": 3}, ["buy 3@10.05 Ioc"]),
        ({"usd": 100}, ["buy 9@10.05 Ioc"]),
        ({"usd": "10.05"}, ["buy 1@10.05 Ioc"]),
        ({"usd": 100, "limit": "8.00009"}, ["buy 12@8 Gtc"]),
        ({"size": 3, "limit": 11}, ["buy 3@10.05 Gtc"]),
        ({"size": 3, "limit": "0.000000001"}, ["buy 3@0.0001 Gtc"]),
        ({"size": 3, "stop": "9.00001"}, ["buy 3@10.05 Ioc", "sell 0@9.0001 sl on 9.0001 reduce"]),
        ({"market": OUTCOME, "usd": 10}, ["buy 19@0.5025 Ioc"]),
    ],
)
def test_a_buy_is_priced_within_the_band_and_sized_within_its_cost(fields, expected):
    assert build_buy_orders(SpotHarness(), build_intent(**fields)) == expected


def test_a_buy_needs_a_whole_lot_and_an_outcome_costs_less_than_one():
    harness = SpotHarness()
    with expect_rejection("order_too_small", "one lot of ABC/USDC costs 10.05 USDC"):
        build_buy_orders(harness, build_intent(usd=10))
    harness.set_mark("0.999", OUTCOME.name)
    assert build_buy_orders(harness, build_intent(OUTCOME, 5)) == ["buy 5@0.99999 Ioc"]
    harness.state.markets.quotes.clear()  # the checks then refuse the buy as stale
    assert build_buy_orders(harness, build_intent(usd="0.5")) == ["buy 1@1 Ioc"]


@pytest.mark.parametrize(
    ("size", "refusal", "expected"),
    [
        (9, build_refusal("cost_cap", "", 90, "55.59", size=5), {"size": 5}),
        (None, build_refusal("cost_cap", "", 90, "55.59", size=5), {"usd": dec("55.5")}),
        (None, build_refusal("cost_cap", "", 90, "55.59"), {}),
        (None, build_refusal("market_depth", "", size=5), {"size": 5, "usd": None}),
        (None, build_refusal("order_too_small", "", 5, 10, size=2), {"size": 2, "usd": None}),
    ],
)
def test_an_offer_is_in_the_callers_unit(size, refusal, expected):
    rejection = spot_trader._build_buy_rejection(build_intent(size=size), refusal)
    assert (rejection.refusal, rejection.changes) == (refusal, expected)


def test_a_missing_spot_balance_is_explained():
    refusal = build_refusal("exchange_error", "Insufficient spot balance asset=1")
    assert spot_trader._build_buy_rejection(build_intent(), refusal).refusal.detail == (
        f"{refusal.detail}; a standard account pays from its spot balance, which the owner funds"
    )


@with_spot_agent()
async def test_a_buy_reports_its_fill_or_its_resting_order(agent):
    trader, market = await create_trader(agent)
    detail = f"this agent has bought no {PAIR}, and may sell only what it bought"
    with expect_rejection("no_position", detail):
        await trader.sell(market, None, dec(100), None)
    for method in (trader.quote_buy, trader.buy):
        with expect_rejection("cost_cap") as caught:
            await method(build_intent(market, usd=200))
        assert list(caught.value.changes) == ["usd"]
    resting = await trader.buy(build_intent(market, 20, limit="0.8"))
    assert astuple(resting) == ("resting", agent.harness.open[0].cloid, 0, None)
    filled = await trader.buy(build_intent(market, 20))
    assert astuple(filled) == (
        "filled",
        agent.harness.batches[-1].orders[0].cloid,
        20,
        dec("1.0001"),
    )
    assert 19 < trader.find_holding(market).size < 20
    assert ([order.cloid for order in trader.list_orders(PAIR)], trader.list_orders("@9")) == (
        [resting.id],
        [],
    )


@pytest.mark.parametrize(
    ("size", "percent", "limit", "expected", "open_sizes"),
    [
        (None, 25, None, "sell 15@0.9 Ioc", [12, 20]),
        (40, 100, None, "sell 40@0.9 Ioc", [12, 20]),
        (41, 100, None, "sell 41@0.9 Ioc", [12]),  # the resting sale holds 20 of 60.96
        (None, 70, None, "sell 42@0.9 Ioc", [12]),
        (55, 100, None, "sell 60@0.9 Ioc", [12]),  # the rest would be under the minimum
        (60, 1, None, "sell 60@0.9 Ioc", []),
        (None, 100, None, "sell 60@0.9 Ioc", []),
        (99, 100, None, "sell 60@0.9 Ioc", []),
        (11, 100, None, "sell 11@0.9091 Ioc", [12, 20]),
        (None, 50, "1.5", "sell 30@1.5 Gtc", [12, 20, 30]),
    ],
)
@with_spot_agent()
async def test_a_sale_cancels_only_the_orders_in_its_way(
    agent, size, percent, limit, expected, open_sizes
):
    trader, market = await create_trader(agent)
    await trader.buy(build_intent(market, 61))
    await trader.buy(build_intent(market, 12, limit="0.9"))
    await trader.sell(market, dec(20), dec(100), dec("1.6"))
    result = await trader.sell(market, dec(size), dec(percent), dec(limit))
    assert format_orders(agent.harness.batches[-1])[0].startswith(expected)
    assert [order.size for order in agent.harness.open] == open_sizes
    assert (result.status, result.price) == (
        ("resting", None) if limit else ("filled", dec("0.9999"))
    )


@with_spot_agent()
async def test_a_cancel_selects_by_cloid_oid_or_market(agent):
    trader, market = await create_trader(agent)
    cloids = [(await trader.buy(build_intent(market, 12, limit="0.9"))).id for _ in range(3)]
    assert await trader.cancel_selected(None, "@9") == []
    assert await trader.cancel_selected(f" {cloids[0].upper()}", None) == cloids[:1]
    assert await trader.cancel_selected(str(agent.harness.open[0].oid), PAIR) == cloids[1:2]
    assert (await trader.cancel_selected(None, PAIR), agent.harness.open) == (cloids[2:], [])


@with_spot_agent(COPILOT)
async def test_a_buy_in_copilot_mode_waits_and_reports_its_result(agent):
    (trader, market), approvals = await create_trader(agent), agent.harness.engine.approvals
    with expect_rejection("cost_cap"):
        await trader.buy(build_intent(market, 200))
    results = [await trader.buy(build_intent(market, 20)) for _ in range(3)]
    assert {result.status for result in results} == {"pending"}
    approved, cancelled, expired = (result.id for result in results)
    await agent.harness.wait()
    approvals.resolve_approval(approved, approve=True, by="owner")
    assert await trader.cancel_selected(None, "@9") == []
    assert await trader.cancel_selected(cancelled, PAIR) == [cancelled]
    await agent.harness.wait()
    assert agent.harness.get_rows("decision")[-1]["ticket"] == approved
    assert agent.harness.get_rows("approval")[1] == {
        "id": cancelled,
        "outcome": "rejected",
        "by": "bot",
    }
    await agent.harness.wait(1.5)
    events = {
        event["data"].pop("id"): event for event in list_events(agent, "entry_finished", PAIR)
    }
    assert events.pop(approved) == {
        "text": f"the buy of {PAIR} is filled",
        "data": {"status": "filled"},
    }
    assert events[cancelled]["data"] == events[expired]["data"] == {"status": "refused"}
    assert events[expired]["text"].endswith("the owner did not approve within 2 seconds")
    await agent.open_trade(**LONG)
    assert await trader.cancel_selected(None, None) == []


@with_spot_agent()
async def test_a_failed_cancel_does_not_block_a_sale(agent):
    async def reject_cancel(_):
        raise build_rejection(Code.EXCHANGE_ERROR, "down")

    trader, market = await create_trader(agent)
    await trader.buy(build_intent(market, 21))
    trader.client.cancel_orders = reject_cancel
    assert (await trader.sell(market, None, dec(100), None)).size == 20
    assert agent.harness.get_rows("decision")[-1]["request"]["grouping"] == "na"


@with_spot_agent()
async def test_a_partly_filled_limit_buy_is_resting_and_a_percentage_is_exact(agent):
    trader, market = await create_trader(agent)
    resting = await trader.buy(build_intent(market, 12, limit="0.9"))
    result = OrderResult(items={0: FilledResult(agent.harness.open[0].oid, dec(5), dec(1))})
    assert astuple(await trader._wait_for_result(market, result)) == ("resting", resting.id, 5, 1)
    await trader.buy(build_intent(market, 81))
    assert (await trader.sell(market, None, dec("49.5"), None)).size == 40  # of 80.94
