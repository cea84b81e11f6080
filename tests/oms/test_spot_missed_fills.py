"""Spot and outcome fills that the stream drops are booked as if none had been dropped."""

from decimal import Decimal

import pytest

from tests.oms.test_spot import (
    BUDGETS,
    MODES,
    PAIR,
    YES,
    buy,
    get_balance,
    get_holding,
    prepare,
    sell,
)
from tests.oms.test_spot_lost_sales import DUST_SIZE, OWNER_SIZE
from tests.paper.trader import USER
from tests.support.harness import engine_scenario


async def fill_without_event(harness, oid, size):
    harness.exchange.faults.rates["missing_event"] = 1
    harness.fill(oid, size)
    await harness.wait(0.1)
    harness.exchange.faults.rates.clear()


@MODES
@engine_scenario(BUDGETS)
async def test_a_settlement_after_a_missed_sale_pays_each_agent_its_own_tokens(harness, mode):
    await prepare(harness, mode)
    await harness.place(buy(40, "0.51", YES))
    await harness.place(buy(50, "0.51", YES), agent="other")
    oid = await harness.place_resting(sell(40, "0.6", YES, "Gtc"))
    await fill_without_event(harness, oid, 30)
    harness.exchange.settle_outcome("#10", Decimal(1))
    await harness.wait(15)
    closes = [
        (row["agent"], Decimal(row["size"]), row["cause"]) for row in harness.get_rows("close")
    ]
    assert closes == [("bot", 30, "exit"), ("bot", 10, "settlement"), ("other", 50, "settlement")]
    assert (harness.engine.state.account.spot_positions, harness.status.ready) == ({}, True)


@MODES
@engine_scenario(BUDGETS)
async def test_a_sale_takes_the_average_cost_of_a_missed_buy(harness, mode):
    await prepare(harness, mode)
    await harness.place(buy(40))
    oid = await harness.place_resting(buy(100, "0.5", tif="Gtc"))
    await fill_without_event(harness, oid, 40)
    await harness.place(sell(30, "0.9"))
    await harness.wait(15)
    holding = get_holding(harness)
    assert round(holding.cost_usd / holding.size, 2) == Decimal("0.75")


@pytest.mark.parametrize("owner_size", [0, OWNER_SIZE])
@engine_scenario(BUDGETS)
async def test_a_sale_whose_fill_is_never_listed_is_booked_once(harness, owner_size):
    await prepare(harness)
    harness.exchange.state.accounts[USER].funds.spot_tokens["PURR"] = Decimal(owner_size)
    await harness.place(buy(50))
    harness.exchange.block_listeners.insert(0, lambda block: block.fills.clear())
    await harness.place(sell(30))
    harness.exchange.state.accounts[USER].fills.pop()
    del harness.exchange.block_listeners[0]
    await harness.wait(90)
    assert "holding_missing" in harness.alerts
    await harness.place(sell(49))
    assert (get_balance(harness), get_holding(harness, PAIR).size) == (
        owner_size + DUST_SIZE,
        DUST_SIZE,
    )


@MODES
@pytest.mark.parametrize("is_settled", [True, False])
@engine_scenario(BUDGETS)
async def test_a_later_fill_of_the_same_buy_does_not_hide_a_missed_one(harness, mode, is_settled):
    await prepare(harness, mode)
    await harness.place(buy(30, "0.51", YES))
    oid = await harness.place_resting(buy(60, "0.4", YES, "Gtc"))
    await fill_without_event(harness, oid, 20)
    harness.fill(oid, 10)
    await harness.wait(0.1)
    if is_settled:
        harness.exchange.settle_outcome("#10", Decimal(0))
    else:
        await harness.place(sell(30, "0.45", YES))
    await harness.wait(15)
    [close] = harness.get_rows("close")
    assert round(Decimal(close["pnl_usd"]), 2) == (-27 if is_settled else Decimal("1.49"))
