"""Spot pairs and outcomes over `/v1`, and the owner's controls for them."""

from decimal import Decimal

import pytest

from gateway.common.errors import UserError
from gateway.exchange.errors import ExchangeError
from gateway.execution.owner_controls import OwnerControls
from gateway.paper.spot_listings import create_spot_pair
from tests.interfaces.api.agent import LONG, with_agent
from tests.paper.trader import USER

D = Decimal
PAIR = "PURR/USDC"
BUDGETS = {"spot": {"max_cost_usd": 100}, "outcomes": {"max_cost_usd": 50}}
TERMS = "class:priceBinary|underlying:BTC|expiry:20270503-0600|targetPrice:78213|period:1d"


def with_spot_agent(*layers):
    return with_agent(BUDGETS, *layers, mode="unifiedAccount")


async def reload_listings(agent):
    agent.harness.engine.state.markets.spot_catalog.invalidate_listings()
    await agent.harness.wait(2)


@with_spot_agent()
async def test_an_agent_finds_an_outcome_quotes_it_buys_it_and_is_paid(agent):
    market = agent.harness.exchange.list_outcome("Recurring", TERMS, D("0.25"))
    await reload_listings(agent)
    yes, no = (await agent.search_spot(query="btc", kind="outcomes"))["markets"]
    assert (yes["market"], yes["side"], yes["price"], no["price"]) == ("#20", "Yes", 0.25, 0.75)
    assert yes["terms"]["expiry"] == "2027-05-03T06:00:00+00:00"
    quote = await agent.quote_spot(market="#20", usd=20)
    assert (quote["size"], quote["payout_usd"], agent.harness.executed) == (79, 79, [])
    assert quote["expected_cost_usd"] <= quote["max_cost_usd"] <= 20
    bought = await agent.buy_spot(market="#20", usd=20)
    assert (bought["status"], bought["holding"]["name"]) == ("filled", "Recurring: Yes")
    agent.harness.exchange.settle_outcome(market.name, D(1))
    await reload_listings(agent)
    assert [e["data"]["cause"] for e in await agent.events("trade_reduced")] == ["settlement"]
    [trade] = await agent.trades()
    assert (trade["market"], trade["pnl_usd"]) == ("#20", 59.19)
    await agent.refused("market_not_allowed", "buy_spot", market="#20", usd=20)


@with_spot_agent()
async def test_a_refusal_offers_an_amount_that_passes(agent):
    for arguments in ({"usd": 500}, {"size": 500}, {"usd": 4}):
        code = "order_too_small" if arguments == {"usd": 4} else "cost_cap"
        error = await agent.refused(code, "quote_spot", market="purr", **arguments)
        await agent.quote_spot(**error["would_pass"])
    await agent.refused("bad_request", "buy_spot", market=PAIR)
    await agent.refused("unknown_market", "buy_spot", market="NOPE/USDC", usd=20)
    await agent.refused("no_position", "sell_spot", market=PAIR)


@with_agent()
async def test_without_a_budget_a_buy_names_the_missing_key(agent):
    error = await agent.refused("action_not_allowed", "buy_spot", market=PAIR, usd=20)
    assert "spot.max_cost_usd" in error["message"]


@with_spot_agent()
async def test_a_gateway_run_stop_frees_no_budget_survives_a_restart_and_sells(agent):
    await agent.refused("stop_wrong_side", "buy_spot", market=PAIR, usd=80, stop=1.1)
    bought = await agent.buy_spot(market=PAIR, usd=80, stop=0.9)
    assert (bought["holding"]["gateway_stop_px"], agent.harness.open) == (0.9, [])
    await agent.refused("cost_cap", "buy_spot", market=PAIR, usd=30)
    await agent.refused("stop_loosened", "set_spot_stop", market=PAIR, stop=0.8)
    await agent.set_spot_stop(market=PAIR, stop=0.95)
    await agent.sell_spot(market=PAIR, price=1.5)
    await agent.host.restart()
    await agent.harness.wait(9)  # sales wait for the history after a start
    await agent.harness.move_price("0.94", PAIR)
    await agent.harness.wait(2)
    [holding] = (await agent.get_holdings())["holdings"]
    assert (holding["size"] < 1, holding["state"], agent.harness.open) == (
        True,
        "below_minimum",
        [],
    )
    assert len(await agent.events("stop_out")) == 1


@with_spot_agent()
async def test_a_stop_on_a_remainder_below_the_minimum_alerts_and_sells_once_it_can(agent):
    await agent.buy_spot(market=PAIR, size=12, stop=0.9)
    await agent.harness.move_price("0.7", PAIR, gap=True)
    await agent.harness.wait(20)
    assert (len(agent.harness.fills), agent.harness.alerts) == (1, ["unsold_holding"])
    await agent.harness.move_price("0.95", PAIR, gap=True)
    assert agent.harness.fills[-1].size == 11


@with_spot_agent()
async def test_a_partial_sale_leaves_no_remainder_below_the_minimum(agent):
    await agent.buy_spot(market="HYPE/USDC", size=1)
    assert (await agent.sell_spot(market="@107", percent=50))["size"] == 0.49
    assert (await agent.sell_spot(market="hype", percent=70))["size"] == 0.5


@with_spot_agent()
async def test_cancel_orders_reaches_spot_orders(agent):
    first = await agent.buy_spot(market=PAIR, usd=20, price=0.8)
    second = await agent.buy_spot(market=PAIR, usd=20, price=0.7)
    third = await agent.buy_spot(market="#10", usd=20, price=0.4)
    assert (first["status"], len((await agent.get_holdings())["orders"])) == ("resting", 3)
    assert (await agent.cancel_orders(id=first["id"]))["cancelled"] == [first["id"]]
    assert (await agent.cancel_orders(market=PAIR))["cancelled"] == [second["id"]]
    assert (await agent.cancel_orders())["cancelled"] == [third["id"]]


@with_spot_agent()
async def test_a_spot_pairs_name_does_not_mean_the_perpetual(agent):
    agent.harness.exchange.relist({create_spot_pair("UETH", 151, 4, 9): D(3000)})
    await reload_listings(agent)
    error = await agent.refused("unknown_market", "open_trade", **LONG | {"market": "ETH/USDC"})
    assert "the perpetual is ETH" in error["message"]
    await agent.open_trade(**LONG | {"market": "ETH/USDC:USDC"})
    assert (await agent.buy_spot(market="ETH/USDC", usd=30))["holding"]["market"] == "@151"
    await agent.refused("unknown_market", "close_trade", market="ETH/USDC")


@with_spot_agent({"approval": {"mode": "copilot"}})
async def test_in_copilot_a_buy_waits_for_the_owner_and_a_sale_does_not(agent):
    pending = await agent.buy_spot(market=PAIR, usd=30)
    await agent.harness.wait(30)
    assert (pending["status"], agent.harness.executed) == ("pending", [])
    agent.harness.engine.approvals.resolve_approval(pending["id"], approve=True, by="owner")
    await agent.harness.wait()
    assert [e["data"]["status"] for e in await agent.events("entry_finished")] == ["filled"]
    assert (await agent.sell_spot(market=PAIR))["size"] == 28


@with_spot_agent()
async def test_the_owner_sets_a_stop_cancels_and_sells_for_every_agent(agent):
    owner = OwnerControls(agent.host.services, "owner")
    await agent.buy_spot(market=PAIR, usd=40)
    await agent.other().buy_spot(market=PAIR, usd=30)
    await agent.buy_spot(market=PAIR, usd=20, price=0.8)
    assert (
        await owner.tighten_stop(PAIR, D("0.7")) == "The gateway-run stop of PURR/USDC is at 0.7."
    )
    assert await owner.cancel_orders(PAIR) == "Cancelled 1 order in PURR/USDC."
    assert await owner.close_part("T1", D(50)) == "Sold 19 PURR/USDC."
    assert await owner.close("purr/usdc") == "PURR/USDC is sold."
    assert agent.harness.exchange.state.accounts[USER].funds.spot_tokens["PURR"] < 2
    with pytest.raises(UserError, match="no agent holds HYPE/USDC"):
        await owner.close("HYPE/USDC")


@pytest.mark.parametrize("market", [PAIR, "#10"])
@with_spot_agent()
async def test_a_holding_is_sold_after_a_restart_while_no_listing_can_be_read(agent, market):
    await agent.buy_spot(market=market, size=40)
    info = agent.harness.link.info

    async def fail_listing_read(query, **options):
        if any(kind in str(query) for kind in ("spotMeta", "outcomeMeta")):
            raise ExchangeError("the read timed out")
        return await info(query, **options)

    agent.harness.link.info = fail_listing_read
    await agent.host.restart()
    assert (await agent.sell_spot(market=market))["size"] >= 39
