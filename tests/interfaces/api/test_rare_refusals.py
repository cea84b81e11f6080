"""Refusals of `/v1` operations that no other scenario reaches."""

from unittest.mock import patch

from gateway.execution import price_alerts
from gateway.model.instrument import OUTCOME_TICK
from tests.interfaces.api.agent import with_agent
from tests.interfaces.api.test_spot import PAIR, with_spot_agent
from tests.interfaces.api.test_trigger_entries import HELD


@with_agent()
async def test_the_risk_cap_cannot_move_without_auto_risk(agent):
    await agent.refused("action_not_allowed", "set_risk_cap", portfolio_cap_usd=60)


@with_agent(auto_risk={"min_usd": 50, "max_usd": 200})
async def test_the_risk_cap_cannot_move_while_the_ledger_fails(agent):
    agent.harness.ledger.disk_error = "disk full"
    await agent.call("list_trades")
    await agent.harness.wait()
    await agent.refused("ledger_unavailable", "set_risk_cap", portfolio_cap_usd=200)
    assert agent.harness.engine.state.account.chosen_cap_usd is None


@with_agent()
async def test_an_agents_alerts_are_limited_in_number(agent):
    alerts = [{"in_minutes": 5, "thesis": "review"}]
    with patch.object(price_alerts, "MAX_ALERTS", 1):
        await agent.set_alerts(alerts=alerts)
        error = await agent.refused("bad_request", "set_alerts", alerts=alerts)
    assert error["message"].endswith("at most 1 alerts; cancel some")


@with_spot_agent()
async def test_an_amount_below_one_lot_is_not_rounded_up(agent):
    await agent.harness.move_price(30, PAIR, gap=True)
    error = await agent.refused("order_too_small", "buy_spot", market=PAIR, usd=20)
    assert "one lot of PURR/USDC costs 30.15 USDC" in error["message"]


@with_spot_agent()
async def test_an_outcome_is_bought_below_its_payout(agent):
    await agent.harness.move_price("0.999", "#10", gap=True)
    quote = await agent.quote_spot(market="#10", size=20)
    assert quote["max_price"] == float(1 - OUTCOME_TICK)


@with_spot_agent({"approval": {"mode": "copilot"}})
async def test_a_rejected_spot_buy_is_not_sent(agent):
    pending = await agent.buy_spot(market=PAIR, usd=30)
    await agent.harness.wait()
    agent.harness.engine.approvals.resolve_approval(pending["id"], approve=False, by="owner")
    await agent.harness.wait()
    [event] = await agent.events("entry_finished")
    assert event["data"] == {"id": pending["id"], "status": "refused"}
    assert agent.harness.executed == []


@with_agent()
async def test_a_quote_of_an_exit_without_a_position_is_refused(agent):
    exit_order = {"market": "ETH", "side": "sell", "size": 0.1, "reduce_only": True}
    await agent.refused("no_position", "quote_trade", **exit_order)


@with_agent()
async def test_a_refused_trigger_entry_names_the_arguments_that_would_pass(agent):
    error = await agent.refused("trade_risk_cap", "open_trade", **HELD, size=50)
    assert (await agent.open_trade(**error["would_pass"]))["status"] == "resting"


@with_agent()
async def test_a_trigger_entry_is_refused_by_a_halt_after_its_preview(agent):
    engine, submit = agent.harness.engine, agent.harness.engine.submit

    async def halt_and_submit(request):
        engine.state.account.halted = True
        return await submit(request)

    with patch.object(engine, "submit", halt_and_submit):
        await agent.refused("halted", "open_trade", **HELD, risk_usd=5)
    assert engine.state.account.trigger_entries == {}


@with_agent()
async def test_a_fired_trigger_entry_that_does_not_fill_is_reported(agent):
    opened = await agent.open_trade(**HELD, risk_usd=5)
    exchange, book = agent.harness.exchange, agent.harness.exchange.state.books["ETH"]
    exchange.before_action.append(lambda _: setattr(book, "frozen", True))
    exchange.after_action.append(lambda _: setattr(book, "frozen", False))
    await agent.harness.move_price(3013, gap=True)
    await agent.harness.wait(25)
    [event] = await agent.events("entry_finished")
    assert (event["data"]["id"], event["data"]["status"]) == (opened["id"], "aborted")
    assert "the trigger entry at 3012 failed: backstay: exchange_error: " in event["text"]
