"""After a failing disk and a crash, a second sale never reaches the owner's tokens."""

import asyncio
from decimal import Decimal

import pytest

from gateway.exchange.errors import ExchangeError
from gateway.oms import controls
from gateway.paper.limits import REAL_LIMITS
from tests.oms.test_spot import BUDGETS, buy, get_balance, get_holding, prepare, sell
from tests.paper.trader import USER
from tests.support.harness import engine_scenario
from tests.support.wire_orders import orders

OWNER_SIZE, DUST_SIZE = Decimal("499.65"), Decimal("0.965")


async def buy_beside_owner(harness):
    await prepare(harness)
    harness.exchange.trade_spot(USER, Decimal(500), Decimal(1))
    await harness.place(buy(50))


async def crash_and_start(harness):
    await harness.kill(power_cut=True)
    harness.ledger.disk_error = None
    await harness.start()


def block_history(harness):
    """Drop the stream's fills, and fail reads of fills and orders. Return the undo function."""
    info, connect = harness.link.info, harness.link.connect

    async def fail_history_read(body, **options):
        if any(kind in str(body) for kind in ("userFills", "OpenOrders")):
            raise ExchangeError("the read timed out")
        return await info(body, **options)

    def fail_connection(*_, **__):
        raise ExchangeError("the connection timed out")

    harness.link.info, harness.link.connect = fail_history_read, fail_connection
    return lambda: vars(harness.link).update(info=info, connect=connect)


@pytest.mark.parametrize(
    "lost_sale", [sell(30), sell(30, "1.5", tif="Gtc")], ids=["filled", "open"]
)
@engine_scenario(BUDGETS)
async def test_a_sale_waits_until_the_history_can_be_read(harness, lost_sale):
    await buy_beside_owner(harness)
    harness.ledger.disk_error = "disk full"
    await harness.place(lost_sale)
    restore_history = block_history(harness)
    await crash_and_start(harness)
    await harness.expect_refusal([sell(49)], "market_busy")
    restore_history()
    await harness.wait(5)
    await harness.place(sell(49))
    await harness.move_price(2, "PURR/USDC")
    assert get_balance(harness) == OWNER_SIZE + DUST_SIZE


@pytest.mark.parametrize("delay_seconds", [2.5, 12])
@pytest.mark.parametrize("is_flatten", [False, True])
@engine_scenario(BUDGETS)
async def test_a_lost_sale_that_is_in_flight_at_the_start_is_not_repeated(
    harness, delay_seconds, is_flatten
):
    await buy_beside_owner(harness)
    act, bodies = harness.link.act, []

    async def store_body(body, **_):
        bodies.append(body)
        await asyncio.Event().wait()

    async def deliver_body():
        await asyncio.sleep(delay_seconds)
        await act(bodies[0])

    harness.ledger.disk_error, harness.link.act = "disk full", store_body
    selling = asyncio.create_task(harness.submit(orders(sell(30))))
    await harness.wait(0.1)
    harness.link.act, delivering = act, asyncio.create_task(deliver_body())
    await crash_and_start(harness)
    await (
        controls.flatten_account(harness.engine, "owner") if is_flatten else harness.place(sell(49))
    )
    await asyncio.wait([selling, delivering])
    assert get_balance(harness) == OWNER_SIZE + DUST_SIZE
    assert get_holding(harness).size == DUST_SIZE


@engine_scenario(BUDGETS)
async def test_a_holding_that_was_bought_after_the_start_is_sold_at_once(harness):
    await buy_beside_owner(harness)
    await harness.restart()
    await harness.place(buy("0.5", 41, 10_107))
    started_ms = harness.clock()
    await harness.place(sell("0.49", 39, 10_107))
    assert harness.clock() - started_ms < 1000


@engine_scenario(BUDGETS)
async def test_an_unanswered_sale_holds_back_only_its_own_tokens_until_it_expires(harness):
    await buy_beside_owner(harness)
    act = harness.link.act
    harness.link.act = lambda *_, **__: asyncio.Event().wait()
    selling = asyncio.create_task(harness.submit(orders(sell(30, "1.5", tif="Gtc"))))
    await harness.wait(0.1)
    harness.link.act = act
    await harness.restart()
    flattening = asyncio.create_task(controls.flatten_account(harness.engine, "owner"))
    await harness.wait(12)
    assert get_holding(harness).size == 30 + DUST_SIZE
    await harness.wait(20)
    assert get_holding(harness).size == DUST_SIZE
    await asyncio.gather(selling, flattening, return_exceptions=True)


@engine_scenario(BUDGETS, limits=REAL_LIMITS)
async def test_a_sale_after_a_start_is_not_held_back_by_the_request_weight(harness):
    await buy_beside_owner(harness)
    await crash_and_start(harness)
    limiter = harness.client._limiter
    limiter.settle_weight(0, 1100 - limiter._used)
    await harness.place(sell(49))
    assert get_holding(harness).size == DUST_SIZE


@engine_scenario(BUDGETS)
async def test_a_lost_buy_is_booked_although_the_history_is_read_late(harness):
    await prepare(harness)
    await harness.engine.sync_ledger(harness.ledger.last_seq)
    harness.ledger.sync = lambda seq: asyncio.sleep(0)
    await harness.place(buy(50))
    await harness.kill(power_cut=True)
    del harness.ledger.sync
    await harness.wait(30)
    restore_history = block_history(harness)
    await harness.start()
    await harness.wait(5)
    restore_history()
    await harness.wait(30)
    assert harness.engine.state.account.spot_positions["PURR/USDC"].size == 49 + DUST_SIZE
