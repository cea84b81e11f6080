"""A restart at which the request weight is spent, prices are missing, or rows were lost."""

from decimal import Decimal

import pytest

from gateway.exchange.errors import ExchangeError
from gateway.protocol import actions
from tests.simulation.harness import create_harness


def restart_gateway(harness):
    harness.do(harness.simulation.kill, "crash", 0.5, seconds=1)
    while not harness.simulation.process.is_serving:
        harness.wait(0.5)


def test_an_exit_is_signed_after_a_restart_with_the_request_weight_spent():
    with create_harness() as harness:
        harness.send(harness.bracket(), seconds=2)
        limiter = harness.simulation.process.link._limiter
        harness.do(limiter.settle_weight, 0, 1170 - limiter._used, seconds=0)
        restart_gateway(harness)
        harness.send([harness.order(-1, "0.1", 2900, reduce=True)])
        assert harness.held == 0
        harness.wait(60)


@pytest.mark.parametrize(("side", "price", "stop_px"), [(1, 3010, 2950), (-1, 2990, 3050)])
def test_a_position_without_a_quote_keeps_its_value_in_the_equity(side, price, stop_px):
    with create_harness() as harness:
        simulation = harness.simulation
        orders = [harness.order(side, "0.3", price), harness.stop("0.3", stop_px, -side)]
        harness.send([*orders, harness.target("0.3", 3000 + 200 * side, -side)], seconds=2)
        harness.do(simulation.set_prices, are_silent=True)
        restart_gateway(harness)
        state = simulation.process.engine.state
        assert "ETH" not in state.markets.quotes
        assert state.account.positions == {"ETH": side * Decimal("0.3")}
        assert abs(state.get_equity_usd() - simulation.auditor.view.get_equity_usd()) < 1


def place_hip3_entry(harness, seconds):
    harness.market = harness.simulation.exchange.get_market("xyz:TSLA")
    harness.do(harness.simulation.process.engine.state.markets.watchlist.watch, ["xyz:TSLA"])
    harness.send(actions.UpdateLeverage(harness.market.asset, False, 5), seconds=1)
    orders = [harness.order(1, "0.5", 398, "Gtc"), harness.stop("0.5", 390)]
    harness.send([*orders, harness.target("0.5", 430)], seconds=seconds)


def test_a_power_cut_leaves_no_unrecorded_entry_on_a_hip3_dex():
    with create_harness(coins=("ETH", "xyz:TSLA"), sync_ms=150) as harness:
        place_hip3_entry(harness, seconds=0.1)
        harness.do(harness.simulation.kill, "power_cut", 0.5, seconds=15)
        assert not harness.simulation.account.orders


def test_an_unrecorded_stop_is_cancelled_after_the_last_trade_of_its_dex():
    with create_harness(coins=("ETH", "xyz:TSLA"), sync_ms=150) as harness:
        place_hip3_entry(harness, seconds=2)
        [entry] = harness.orders()
        cancel = actions.Cancel([actions.OidRef(harness.market.asset, entry.oid)])
        harness.do(harness.simulation.set_disk, is_failing=True, seconds=0)
        harness.send(cancel, seconds=0)
        while harness.orders():
            harness.wait(0.001)
        harness.do(harness.simulation.kill, "power_cut", 0.5, seconds=0.1)
        assert len(harness.stops()) == 1
        harness.do(harness.simulation.set_disk, is_failing=False, seconds=15)
        assert not harness.simulation.account.orders


@pytest.mark.parametrize("coin", ["ETH", "xyz:TSLA"])
def test_an_exit_is_signed_after_a_restart_at_which_every_read_fails(coin):
    with create_harness(coins=("ETH", "xyz:TSLA")) as harness:
        simulation = harness.simulation
        harness.market = simulation.exchange.get_market(coin)
        mark = simulation.exchange.get_mark(coin)
        reply = harness.call("open_trade", 2, market=coin, side="long", stop=str(mark - 8))
        size = simulation.account.get_position_size(coin)
        assert size, reply
        simulation.faults.rates = {"read_5xx": 1}
        restart_gateway(harness)
        harness.send([harness.order(-1, size, mark - 20, reduce=True)])
        assert simulation.account.get_position_size(coin) == 0
        simulation.faults.rates = {}
        harness.wait(60)


def test_an_entry_waits_40_seconds_for_an_exit_that_a_killed_process_may_have_sent():
    with create_harness() as harness:
        harness.send(harness.bracket(), seconds=2)
        harness.simulation.schedule_kill(3, "crash", 0.5)
        harness.send([harness.order(-1, "0.1", 2900, reduce=True)], seconds=32)
        assert harness.simulation.kills == {"signed": 1}
        assert "market_busy" in harness.send(harness.bracket(), seconds=9)["response"]
        harness.send(harness.bracket(), seconds=2.5)
        assert harness.held == Decimal("0.2")


def test_an_unrecorded_entry_is_recovered_without_a_quote_or_a_reading():
    with create_harness(sync_ms=150) as harness:
        simulation = harness.simulation
        harness.send(actions.UpdateLeverage(1, False, 10))
        harness.send(harness.bracket(), seconds=0.06)
        harness.do(simulation.set_prices, are_silent=True, seconds=0)
        harness.do(simulation.kill, "power_cut", 0.5, seconds=0.51)
        simulation.process.engine.reconciler._balance.on_reading = lambda reading: None
        harness.wait(8)
        [trade] = simulation.process.engine.state.account.iterate_trades()
        assert (trade.held, trade.entry_px) == (Decimal("0.1"), Decimal("3000.1"))


def test_a_trigger_entry_is_listed_after_a_restart_at_which_every_read_fails():
    with create_harness() as harness:
        arguments = {"side": "long", "entry": "3050", "stop": "3000", "keep_resting": True}
        harness.call("open_trade", market="ETH", **arguments)
        harness.simulation.faults.rates = {"read_5xx": 1}
        restart_gateway(harness)
        [entry] = harness.call("list_orders", has_key=False)["entries"]
        assert (entry["entry"], entry["status"]) == (3050, "resting")


def test_a_catch_up_that_makes_progress_is_retried_within_seconds():
    with create_harness() as harness:
        simulation = harness.simulation
        read, failing_kinds = simulation.network.read, ["userAbstraction"] * 7 + ["userRateLimit"]

        async def read_or_fail(query):
            if failing_kinds and query["type"] == failing_kinds[0]:
                raise ExchangeError(failing_kinds.pop(0))
            return await read(query)

        simulation.network.read = read_or_fail
        restart_gateway(harness)
        while failing_kinds:
            harness.wait(0.5)
        harness.wait(5)
        assert simulation.process.engine.is_ready


def test_an_unrecorded_entry_is_recovered_with_the_request_weight_spent():
    with create_harness(sync_ms=150) as harness:
        harness.send(actions.UpdateLeverage(1, False, 10))
        limiter = harness.simulation.process.link._limiter
        harness.send(harness.bracket(), seconds=0.06)
        harness.do(limiter.settle_weight, 0, 1040 - limiter._used, seconds=0)
        harness.do(harness.simulation.kill, "power_cut", 0.5, seconds=8)
        harness.send([harness.order(-1, "0.1", 2900, reduce=True)])
        assert harness.held == 0
        harness.wait(60)


def test_an_unrecorded_order_is_not_read_with_the_weight_that_exits_need():
    with create_harness(sync_ms=150) as harness:
        harness.send(actions.UpdateLeverage(1, False, 10))
        limiter = harness.simulation.process.link._limiter
        harness.send(harness.bracket(price=2990, tif="Gtc"), seconds=0.06)
        harness.do(limiter.settle_weight, 0, 1090 - limiter._used, seconds=0)
        harness.do(harness.simulation.kill, "power_cut", 0.5, seconds=20)
        assert harness.simulation.process.link._limiter._used <= 1128
        harness.wait(60)
        assert not harness.orders()
