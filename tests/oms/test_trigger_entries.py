"""Trigger entries: held by the gateway, and checked when they fire."""

import json
from types import SimpleNamespace

import pytest

from gateway.execution.account_services import AccountServices
from gateway.execution.owner_controls import OwnerControls, list_cancellable_orders
from gateway.interfaces.proxy.order_view import OrderStreamView, OrderView
from gateway.marketdata.service import MarketData
from gateway.model.request import Caller
from gateway.oms import controls
from gateway.store.key_value_backend import MemoryStorage
from tests.paper.trader import USER
from tests.support.harness import engine_scenario
from tests.support.wire_orders import (
    MANAGE,
    D,
    build_policy,
    cancel_action,
    long_bracket,
    make_cloid,
    modify_action,
    schedule_cancel_action,
    stop,
    target,
    with_cloid,
)


def buy_stop(level=3050, size="0.1", **options):
    return stop(level, size, is_buy=True, reduce=False, **options)


def build_breakout(level=3050, size="0.1"):
    return [buy_stop(level, size), stop(3020, size), target(3200, size)]


def start_services(harness):
    def get_caller(name):
        return Caller(name, build_policy(*harness.layers), "1")

    market_data = MarketData(harness.client.info, harness.clock)
    services = AccountServices(
        harness.engine, get_caller, market_data, MemoryStorage(harness.ledger)
    )
    services.start()
    harness.feed.listeners.append(services.on_quotes)
    return services


def create_order_view(harness):
    accounts = {"main": SimpleNamespace(engine=harness.engine)}
    return OrderView(
        SimpleNamespace(accounts=accounts, names_by_address={USER: "main"}, cluster=None)
    )


async def read_info(harness, query_type):
    query = {"type": query_type, "user": USER}
    reply = await harness.client.info(query)
    return json.loads(await create_order_view(harness).rewrite_reply(USER, query, reply))


async def get_held_status(harness, reference):
    reply = await create_order_view(harness).resolve_reference(USER, reference)
    return reply["order"]["status"]


def record_updates(harness):
    updates = []

    def receive_frame(message):
        updates.extend((row["order"]["oid"], row["status"]) for row in json.loads(message)["data"])

    OrderStreamView(harness.engine, {"type": "orderUpdates"}, receive_frame)
    return updates


@engine_scenario()
async def test_a_trigger_entry_survives_a_power_cut_and_fires_once_with_its_stop(harness):
    entry, *exits = build_breakout()
    oid = await harness.place_resting(with_cloid(1, entry), *exits)
    assert harness.executed == []
    await harness.restart(power_cut=True)
    start_services(harness)
    parent = (await read_info(harness, "frontendOpenOrders"))[-1]
    assert (parent["oid"], parent["cloid"]) == (oid, make_cloid(1))
    assert (parent["triggerCondition"], len(parent["children"])) == ("Price above 3050", 2)
    await harness.move_price(3049)
    assert harness.get_position_size() == 0
    await harness.move_price(3051)
    await harness.restart(power_cut=True)
    start_services(harness)
    await harness.wait(3)
    assert (harness.list_stops(), harness.list_targets()) == (["0.1@3020"], ["0.1@3200"])
    assert len(harness.batches) == 1
    (fill,) = await read_info(harness, "userFills")
    assert (fill["oid"], fill["cloid"], fill["sz"]) == (oid, make_cloid(1), "0.1")
    assert await harness.send_for_statuses(cancel_action(oid + 2)) == ["success"]
    assert [row["oid"] for row in await read_info(harness, "openOrders")] == [oid + 1]


@engine_scenario(MANAGE)
async def test_a_straddle_gets_attached_stops_and_its_second_side_closes_the_first(harness):
    start_services(harness)
    await harness.place(buy_stop(), stop(2950, "0.1", reduce=False))
    await harness.move_price(3060)
    assert (harness.get_position_size(), harness.list_stops()) == (D("0.1"), ["0.1@2907"])
    await harness.move_price(2940)
    assert (harness.get_position_size(), harness.open) == (0, [])


@engine_scenario()
async def test_a_stop_limit_entry_rests_after_a_gap(harness):
    start_services(harness)
    oid = await harness.place_resting(buy_stop(market=False, price=3055), *build_breakout()[1:])
    await harness.move_price(3100, gap=True)
    assert harness.list_entries() == ["0.1@3055"]
    assert await harness.send_for_statuses(cancel_action(oid)) == ["success"]
    assert harness.open == []


@engine_scenario(max_open_positions=1, max_trades_per_day=1)
async def test_a_refusal_at_the_trigger_is_reported_as_a_rejected_order(harness):
    start_services(harness)
    updates = record_updates(harness)
    oid = await harness.place_resting(*build_breakout())
    await harness.place(*long_bracket())
    await harness.move_price(3060)
    assert harness.get_position_size() == D("0.1")
    assert updates[3:] == [(oid, "rejected"), (oid + 1, "canceled"), (oid + 2, "canceled")]
    assert "daily_trade_cap" in harness.get_rows("agent_event")[-1]["text"]
    assert await get_held_status(harness, oid) == "rejected"


@pytest.mark.parametrize(
    ("wires", "code"),
    [
        ([buy_stop()], "stop_required"),
        ([buy_stop(), stop(3060, "0.1"), target(3200, "0.1")], "stop_wrong_side"),
        ([buy_stop(), stop(3020, "0.1"), target(3060, "0.1")], "reward_to_risk"),
        (build_breakout(size="1"), "trade_risk_cap"),
        (build_breakout(size="0.001"), "order_too_small"),
    ],
)
@engine_scenario()
async def test_an_entry_that_could_not_pass_at_its_trigger_is_refused_at_once(harness, wires, code):
    await harness.expect_refusal(wires, code)
    assert harness.engine.state.account.trigger_entries == {}


@engine_scenario()
async def test_a_held_entry_and_its_exits_are_modified_and_cancelled(harness):
    start_services(harness)
    updates = record_updates(harness)
    entry, *exits = build_breakout()
    oid = await harness.place_resting(with_cloid(1, entry), *exits)
    await harness.expect_refusal(modify_action(oid, buy_stop(3010)), "stop_wrong_side")
    await harness.expect_refusal(cancel_action(oid + 1), "stop_required")
    await harness.expect_refusal(cancel_action(oid), "unknown_order", agent="other")
    moved = with_cloid(1, buy_stop(3080, "0.2"))
    await harness.send_for_statuses(modify_action(make_cloid(1), moved, oid + 1, stop(3040, "0.2")))
    assert updates[3:5] == [(oid + 3, "open"), (oid, "canceled")]
    await harness.move_price(3070)
    assert harness.get_position_size() == 0
    await harness.move_price(3081)
    assert (harness.list_stops(), harness.list_targets()) == (["0.2@3040"], ["0.2@3200"])


@pytest.mark.parametrize("cause", ["cancel", "schedule", "halt", "flatten", "revocation"])
@engine_scenario()
async def test_a_cancelled_entry_never_fires(harness, cause):
    oid, engine = await harness.place_resting(*build_breakout()), harness.engine
    if cause == "cancel":
        assert await harness.send_for_statuses(cancel_action(oid + 1, oid)) == ["success"] * 2
    elif cause == "schedule":
        await harness.send(schedule_cancel_action(harness.clock() + 6000))
        await harness.wait(7)
    elif cause == "halt":
        await controls.halt_account(engine, "owner")
        await controls.resume_account(engine, "owner")
    elif cause == "flatten":
        await controls.flatten_account(engine, "owner")
    else:
        await controls.cancel_agent_entries(engine, "bot", "owner")
    await harness.restart(power_cut=cause != "schedule")
    start_services(harness)
    await harness.move_price(3060)
    assert (harness.executed, await read_info(harness, "openOrders")) == ([], [])
    assert await get_held_status(harness, oid) == "canceled"


@engine_scenario()
async def test_an_entry_stays_held_while_the_ledger_fails(harness):
    start_services(harness)
    await harness.place(*build_breakout())
    harness.ledger.disk_error = "no space left on device"
    await harness.send(cancel_action(1))
    await harness.move_price(3055)
    assert harness.get_position_size() == 0
    harness.ledger.disk_error = None
    await harness.wait(4)
    assert harness.get_position_size() == D("0.1")


@engine_scenario(MANAGE)
async def test_a_stop_sent_after_its_trigger_entry_joins_it(harness):
    start_services(harness)
    await harness.place(buy_stop())
    first_stop_oid = await harness.place_resting(stop(3000, "0.1"))
    await harness.expect_refusal([stop(3060, "0.1")], "no_position")
    await harness.place(stop(3020, "0.1"), target(3200, "0.1"))
    assert await harness.send_for_statuses(cancel_action(first_stop_oid)) == ["success"]
    await harness.move_price(3051)
    assert (harness.list_stops(), harness.list_targets()) == (["0.1@3020"], ["0.1@3200"])


@pytest.mark.parametrize("command", ["cancel ETH", "cancel OID", "close ETH"])
@engine_scenario()
async def test_the_owner_sees_and_cancels_a_trigger_entry(harness, command):
    owner, account = OwnerControls(start_services(harness), "owner"), harness.engine.state.account
    oid = await harness.place_resting(*build_breakout())
    assert [(row.id, row.role) for row in await list_cancellable_orders(account)] == [
        (str(oid), "trigger")
    ]
    verb, subject = command.replace("OID", str(oid)).split()
    summary = await (owner.close if verb == "close" else owner.cancel_orders)(subject)
    assert ("trigger entr" in summary, account.trigger_entries) == (True, {})
