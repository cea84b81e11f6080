"""Long-run reports on approvals, restarts, stale marks and rebases, each reduced to a scenario."""

import asyncio
from decimal import Decimal

import pytest
from msgspec.structs import replace

from fuzz.simulation import ADDRESS
from gateway.exchange.errors import ExchangeError
from gateway.oms import controls
from gateway.oms.reconciliation.account_client import AccountReading
from gateway.paper.faults import Unknowns
from gateway.protocol import actions
from tests.simulation.harness import create_harness

COPILOT = {"approval": {"mode": "copilot", "bot_wait_seconds": 2}}


def resolve_approvals(harness, *, approve, seconds=0.5):
    simulation = harness.simulation
    approvals = simulation.process.engine.approvals
    for ticket in list(approvals.pending):
        simulation.auditor.on_approval("ann", ticket, approves=approve)
        harness.do(approvals.resolve_approval, ticket, approve=approve, by="owner", seconds=0)
    harness.wait(seconds)


@pytest.mark.parametrize("outcome", ["rejected", "expired"])
def test_an_unapproved_entry_is_not_signed_after_a_part_of_it_becomes_an_exit(outcome):
    with create_harness(COPILOT) as harness:
        harness.send(harness.bracket(price=2990, tif="Gtc"))
        resolve_approvals(harness, approve=True)
        exits = [harness.stop("0.1", 3060, side=1), harness.target("0.1", 2900, side=1)]
        first, second = (harness.order(-1, "0.1", price, "Gtc") for price in (3020, 3030))
        harness.send([first, *exits, second, *exits])
        harness.fill(harness.orders()[0], "0.1")
        if outcome == "rejected":
            resolve_approvals(harness, approve=False)
        harness.wait(2)
        resting = [(order.size, order.reduce_only) for order in harness.orders()]
        assert resting == [(Decimal("0.1"), True)]
        assert not harness.simulation.process.engine.approvals.pending


def test_a_fired_open_trade_trigger_is_signed_after_its_approval():
    with create_harness(COPILOT) as harness:
        harness.call(
            "open_trade", market="ETH", side="long", entry="3050", stop="3000", keep_resting=True
        )
        harness.jump_to(3051, seconds=1)
        assert harness.held == 0
        resolve_approvals(harness, approve=True)
        assert harness.held > 0


def test_an_exit_is_signed_after_a_restart_whose_first_listing_read_fails():
    with create_harness() as harness:
        simulation = harness.simulation
        harness.send(harness.bracket(), seconds=2)
        harness.do(simulation.kill, "crash", 0.5, seconds=0)
        simulation.faults.rates = {"read_429": 1}
        harness.wait(0.9)
        simulation.faults.rates = {}
        for _ in range(150):
            harness.wait(0.01)
            if simulation.process.is_serving:
                break
        harness.send([harness.order(-1, "0.1", 2900, reduce=True)])
        assert harness.held == 0


def test_a_default_target_is_computed_from_the_live_mark():
    with create_harness({"min_reward_to_risk": 2}, coins=("ETH", "BTC")) as harness:
        harness.do(harness.simulation.exchange.set_price, "BTC", Decimal(99_100), seconds=0)
        reply = harness.call(
            "open_trade", market="BTC", side="short", stop="100400", risk_usd="6", seconds=2
        )
        assert reply.get("status") == "filled", reply


def test_a_stop_past_the_mark_counts_at_the_mark_in_the_acceptance_check():
    with create_harness() as harness:
        harness.send(harness.bracket(), seconds=2)
        holding = harness.simulation.auditor.books.get_holding("ETH")
        holding.required_stops, required_stops = (
            [(Decimal(3100), holding.held)],
            holding.required_stops,
        )
        risk_usd = holding.compute_max_risk_usd()
        holding.required_stops = required_stops
        assert Decimal("0.27") < risk_usd < 1  # two fees and the slippage allowance on $300


def test_accepting_the_exchanges_balance_waits_for_a_reported_fill():
    with create_harness() as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        simulation.faults.rates = {"missing_event": 1}
        harness.send(harness.bracket(), seconds=0.2)
        simulation.faults.rates = {}
        harness.jump_to(3200, seconds=1)
        harness.do(lambda: simulation.process.spawn(controls.accept_exchange(engine, "owner")))
        harness.wait(10)
        assert engine.state.account.own_positions == {}
        assert (harness.held, harness.stops(), engine.is_ready) == (0, [], True)


def test_an_exit_is_signed_after_a_restart_with_no_prices():
    with create_harness() as harness:
        harness.send(harness.bracket(), seconds=2)
        harness.do(harness.simulation.set_prices, are_silent=True)
        harness.do(harness.simulation.kill, "crash", 0.5, seconds=3)
        harness.send([harness.order(-1, "0.1", 2900, reduce=True)])
        assert harness.held == 0


def test_a_fill_during_an_acceptance_does_not_turn_a_withdrawal_into_a_loss():
    with create_harness() as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        balance_check = engine.reconciler._balance
        read_account = balance_check.read_account

        async def read_before_stop_fills():
            balance_check.read_account = read_account
            reading = await read_account()
            await asyncio.sleep(0.01)
            simulation.exchange.set_price("ETH", Decimal(2950))
            await asyncio.sleep(0.2)
            return reading

        harness.send(harness.bracket(), seconds=6)
        harness.do(simulation.exchange.transfer, ADDRESS, -simulation.scenario.funds_usd / 3)
        harness.do(simulation.process.spawn, engine.refresh_account())
        balance_check.read_account = read_before_stop_fills
        harness.do(simulation.process.spawn, balance_check.accept_exchange("owner"), seconds=15)
        assert (engine.state.account.locked, engine.state.account.positions) == (False, {})


def test_a_cancel_by_cloid_prefers_the_orders_own_cloid_to_an_alias_on_the_other_side():
    with create_harness() as harness:
        harness.send(harness.bracket(), seconds=2)
        sale, extra_stop = harness.order(-1, "0.3", 3020, "Gtc"), harness.stop("0.1", 2940)
        sale.cloid = extra_stop.cloid = "0x" + "7" * 32
        harness.send([sale, harness.stop("0.3", 3050, side=1), harness.target("0.3", 2900, side=1)])
        harness.send([extra_stop])
        assert len(harness.orders()) == 1
        harness.call("cancel_orders", market="ETH")
        assert harness.orders() == []


def test_a_trigger_entry_does_not_fire_on_the_old_mark_of_an_unwatched_market():
    with create_harness(coins=("ETH", "BTC")) as harness:
        exchange = harness.simulation.exchange
        harness.market = exchange.get_market("BTC")
        harness.do(exchange.set_price, "BTC", Decimal(99_000), seconds=0)
        entry = harness.stop("0.001", 99_500, side=1)
        entry.reduce_only = False
        harness.send([entry, harness.stop("0.001", 98_000), harness.target("0.001", 110_000)])
        harness.wait(2)
        assert harness.simulation.account.get_position_size("BTC") == 0
        harness.do(exchange.set_price, "BTC", Decimal(99_500), seconds=2)
        assert harness.simulation.account.get_position_size("BTC") == Decimal("0.001")


def test_a_stop_that_a_tighter_shared_stop_makes_redundant_gets_a_status():
    with create_harness() as harness:
        shared_stop, second_entry = harness.stop("0.3", 2970), harness.order(1, "0.05", 3010)
        reply = harness.send([*harness.bracket(), shared_stop, second_entry], seconds=2)
        assert None not in reply["response"]["data"]["statuses"]
        assert sum(size for level, size in harness.stops() if level == 2970) == Decimal("0.15")


def test_a_missed_entry_and_exit_are_booked_before_a_later_fill_on_the_other_side():
    with create_harness() as harness:
        simulation = harness.simulation
        sale = harness.order(-1, "0.1", 3005, "Gtc")
        harness.send([sale, harness.stop("0.1", 3060, side=1), harness.target("0.1", 2800, side=1)])
        simulation.faults.rates = {"missing_event": 1}
        harness.send(harness.bracket(price=3001), seconds=0.1)
        harness.send([harness.order(-1, "0.1", 2950, reduce=True)], seconds=0.1)
        simulation.faults.rates = {}
        harness.jump_to(3006, seconds=20)
        assert (harness.held, harness.stops()) == (Decimal("-0.1"), [(3060, Decimal("0.1"))])
        assert simulation.process.engine.state.account.external_positions == {}


def test_a_deposit_does_not_delay_the_booking_of_an_earlier_withdrawal():
    unknowns = Unknowns(state_pushes_on_change=False, spot_state_in_phase=False)
    with create_harness(unknowns=unknowns) as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        harness.do(simulation.exchange.transfer, ADDRESS, Decimal(-4000), seconds=0)
        while engine.is_ready:
            harness.wait(0.1)
        harness.wait(1.8)
        harness.do(simulation.exchange.transfer, ADDRESS, Decimal(1000), seconds=4)
        assert (engine.is_ready, engine.state.account.peak_usd) == (True, 7000)


def test_an_unanswered_exit_whose_nonce_is_spent_blocks_entries_for_under_30_seconds():
    with create_harness() as harness:
        harness.send(harness.bracket(), seconds=2)
        harness.do(harness.simulation.exchange.start_post_only, 1000, seconds=0)
        harness.force("lost_reply")
        harness.send([harness.order(-1, "0.1", 2900, reduce=True)], seconds=33)
        assert harness.held == Decimal("0.1")
        harness.send(harness.bracket(), seconds=2.5)
        assert harness.held == Decimal("0.2")


@pytest.mark.parametrize("transit_usd", [-50, 5000])
def test_a_withdrawal_keeps_its_age_across_a_reading_with_a_transfer_in_transit(transit_usd):
    with create_harness() as harness:
        engine, now_ms = harness.simulation.process.engine, harness.simulation.clock()
        debits = engine.reconciler._balance.debits
        for elapsed_ms, usd in ((0, 6000), (2000, 6000 + transit_usd), (4000, 6000)):
            debits._clock = lambda elapsed_ms=elapsed_ms: now_ms + elapsed_ms
            reading = AccountReading("standard", now_ms, Decimal(usd), Decimal(usd), {}, [])
            debits.track_candidate(reading)
        assert debits.is_stable
        debits.reset()


def test_an_acceptance_keeps_a_fill_of_the_same_millisecond_as_its_reading():
    with create_harness() as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        balance_check = engine.reconciler._balance
        read_account = balance_check.read_account
        harness.send(harness.bracket(), seconds=6)
        fill_ms = simulation.account.fills[-1].time_ms

        async def read_before_fill():
            balance_check.read_account = read_account
            return AccountReading("standard", fill_ms, Decimal(7000), Decimal(7000), {}, [])

        harness.do(simulation.exchange.transfer, ADDRESS, Decimal(-3000))
        harness.do(simulation.process.spawn, engine.refresh_account())
        balance_check.read_account = read_before_fill
        harness.do(simulation.process.spawn, balance_check.accept_exchange("owner"), seconds=15)
        assert engine.state.account.positions == {"ETH": Decimal("0.1")}
        assert harness.stops() == [(2950, Decimal("0.1"))]


def test_a_streamed_fill_is_booked_as_soon_as_the_missed_fills_before_it_are_read():
    with create_harness(unknowns=Unknowns(snapshot_row_count=5)) as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        harness.send(harness.bracket("0.3", 2990, "Gtc"), seconds=6)
        [entry] = harness.orders()
        simulation.network.link.drop_sockets()
        for _ in range(8):
            simulation.exchange.fill_resting(ADDRESS, entry.oid, Decimal("0.01"))
        harness.wait(2.5)
        harness.do(simulation.exchange.fill_resting, ADDRESS, entry.oid, Decimal("0.02"), seconds=0)
        while not engine.state.account.positions:
            harness.wait(0.05)
        assert engine.state.account.positions == {"ETH": Decimal("0.1")}
        harness.wait(1)
        assert engine.is_ready


def test_a_reading_between_a_transfer_and_a_fill_matches_whichever_was_booked_first():
    with create_harness() as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        transactions, debit_ms = engine.reconciler.transactions, simulation.clock()
        harness.send(harness.bracket(), seconds=1)
        harness.do(
            transactions.book_provisional, Decimal(-500), debit_ms, Decimal(10_000), seconds=0
        )
        reading = AccountReading("standard", debit_ms, Decimal(9500), Decimal(9500), {}, [])
        reading.requested_ms = simulation.clock()
        assert engine.reconciler._balance._matches_state(reading)
        harness.do(transactions.book_provisional, Decimal(500), debit_ms + 1, Decimal(9500))


def test_a_fill_between_the_two_reads_of_a_unified_account_refuses_no_entry():
    with create_harness(mode="unifiedAccount", latency_ms=60) as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        harness.send(actions.UpdateLeverage(1, False, 10))
        read = simulation.network.read

        async def read_after_fill(query):
            if query["type"] == "spotClearinghouseState":
                simulation.network.read = read
                simulation.send("ann", actions.PlaceOrders(harness.bracket("0.3"), "na"))
                await asyncio.sleep(0.2)
            return await read(query)

        simulation.network.read = read_after_fill
        harness.do(simulation.process.spawn, engine.refresh_account(), seconds=0)
        for _ in range(30):
            harness.wait(0.05)
            assert engine.is_ready
        assert harness.held == Decimal("0.3")


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_an_own_resting_bid_is_not_depth_for_an_exit(is_cancelled):
    policy = {"max_risk_per_trade_usd": 50, "min_reward_to_risk": None}
    with create_harness(policy, level_usd=100) as harness:
        arguments = {"market": "ETH", "side": "long", "stop": "2990", "risk_usd": "50"}
        harness.wait(6)
        free_size = harness.call("quote_trade", **arguments, has_key=False)["size"]
        harness.send([harness.order(1, "0.6", 2999, "Gtc"), harness.stop("0.6", 2989)], seconds=5.5)
        [bid] = harness.orders()
        if is_cancelled:
            harness.cancel(bid)
        assert harness.call("quote_trade", **arguments, has_key=False)["size"] <= free_size


def test_an_acceptance_keeps_a_position_that_one_bad_reading_lacks():
    with create_harness(mode="unifiedAccount") as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        balance_check = engine.reconciler._balance
        read_account = balance_check.read_account

        async def read_without_positions():
            balance_check.read_account = read_account
            return replace(await read_account(), positions={})

        async def accept_exchange():
            balance_check.is_unexplained, balance_check.read_account = True, read_without_positions
            with pytest.raises(ExchangeError, match="disagree"):
                async with engine.reconciler._lock:
                    await balance_check.accept_exchange("owner")

        harness.send(harness.bracket(), seconds=6)
        harness.do(simulation.process.spawn, accept_exchange(), seconds=6)
        assert harness.stops() == [(2950, Decimal("0.1"))]


def test_a_missed_round_trip_does_not_close_a_later_position_on_the_other_side():
    with create_harness() as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        ask = [harness.order(-1, "0.03", 3015, "Gtc"), harness.stop("0.03", 3050, 1)]
        harness.send([*ask, harness.target("0.03", 2800, 1)], seconds=1)
        harness.send(harness.bracket("0.02", 2985, "Gtc"), seconds=1)
        simulation.faults.rates = {"missing_event": 1}
        harness.jump_to(3060, seconds=0.1)
        simulation.faults.rates = {}
        harness.jump_to(2984, seconds=0.5)
        assert engine.state.account.positions == {"ETH": Decimal("0.02")}
        harness.wait(35)
        assert (harness.held, harness.stops()) == (Decimal("0.02"), [(2950, Decimal("0.02"))])
        assert [trade.held for trade in engine.state.account.iterate_trades()] == [harness.held]
        assert engine.state.account.total.day_pnl_usd < -1


def test_an_acceptance_does_not_skip_a_fill_that_the_history_lists_late():
    with create_harness() as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        harness.send(harness.bracket("0.1", 2990, "Gtc"), seconds=6)
        simulation.faults.rates = {"missing_event": 1}
        harness.jump_to(2989, seconds=0.05)
        simulation.faults.rates = {}
        harness.do(simulation.process.spawn, controls.accept_exchange(engine, "owner"), seconds=8)
        assert [trade.held for trade in engine.state.account.iterate_trades()] == [Decimal("0.1")]
        assert not engine.state.account.external_positions


def test_the_loss_of_a_missed_close_is_not_booked_as_a_withdrawal():
    with create_harness() as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        harness.wait(4)
        harness.send(harness.bracket("0.3"), seconds=0.5)
        simulation.faults.rates = {"missing_event": 1}
        harness.jump_to(2940, seconds=0.05)
        simulation.faults.rates = {}
        engine.reconciler.transactions.can_poll_fills = lambda: False
        for _ in range(12):
            harness.do(simulation.process.spawn, engine.refresh_account(), seconds=0.5)
            assert engine.state.account.provisional_debit_usd == 0
        assert (engine.state.account.positions, engine.state.account.peak_usd) == ({}, 10_000)


def test_a_missed_round_trip_does_not_close_a_later_trade_on_its_own_side():
    with create_harness() as harness:
        simulation, engine = harness.simulation, harness.simulation.process.engine
        harness.send(harness.bracket("0.05", 2985, "Gtc", stop=2900), seconds=1)
        simulation.faults.rates = {"missing_event": 1}
        harness.send(harness.bracket("0.05"), seconds=0.2)
        harness.send([harness.order(-1, "0.05", 2900, reduce=True)], seconds=0.2)
        simulation.faults.rates = {}
        harness.jump_to(2984, seconds=35)
        [trade] = engine.state.account.iterate_trades()
        assert (trade.id, trade.held, trade.entry_px) == ("T1", Decimal("0.05"), 2985)
