"""Two-sided quoting and entry ladders, against the paper exchange and under audit."""

from decimal import Decimal

import msgspec
import pytest

from gateway.paper.faults import Unknowns
from gateway.policy.loader import read_policy
from gateway.portfolio.exposure import get_gross_exposure_usd
from gateway.portfolio.valuation import get_open_risk_usd
from gateway.protocol import actions
from tests.simulation.harness import create_harness

both_exchanges = pytest.mark.parametrize(
    "unknowns",
    [
        Unknowns(),
        Unknowns(dormant_children_survive_close=False, opening_cancels_opposite_stops=True),
    ],
    ids=["children survive", "children are cancelled"],
)


def create_preset_harness(preset="market-maker", **scenario):
    return create_harness(read_policy(preset)[0].model_dump(exclude_unset=True), **scenario)


def get_statuses(reply):
    reply = reply if isinstance(reply, dict) else msgspec.json.decode(reply)
    assert reply["status"] == "ok", reply
    return reply["response"]["data"]["statuses"]


def place_quotes(harness, *quotes):
    """Each quote is a side, a size and a price. Return their oids."""
    reply = harness.send([harness.order(*quote, "Gtc") for quote in quotes])
    return [status["resting"]["oid"] for status in get_statuses(reply)]


def sweep_to(harness, price):
    harness.do(harness.simulation.exchange.sweep_price, "ETH", Decimal(price), seconds=1)


def list_quotes(harness):
    return sorted((order.limit_px, order.size, order.reduce_only) for order in harness.orders())


def get_state(harness):
    return harness.simulation.process.engine.state


@both_exchanges
def test_fills_cross_zero_in_both_directions_and_always_have_a_stop(unknowns):
    with create_preset_harness(unknowns=unknowns) as harness:
        place_quotes(harness, (1, 1, 2991), (-1, 2, 3009), (1, "1.5", 2980))
        sweep_to(harness, 2990)
        assert (harness.held, harness.stops()[0]) == (1, (Decimal("2931.2"), 1))
        sweep_to(harness, 3010)
        assert (harness.held, harness.stops()[-1]) == (-1, (Decimal("3069.1"), 1))
        assert list_quotes(harness) == [(2980, Decimal("1.5"), False)]
        assert [order.size for order in harness.orders("sl") if not order.is_buy] == [1.5]
        sweep_to(harness, 2979)
        assert (harness.held, harness.stops()) == (0.5, [(Decimal("2920.4"), 0.5)])
        # 1 x (3009 - 2991) + 1 x (3009 - 2980), less 0.015% of 13,479 traded
        assert get_state(harness).account.total.day_pnl_usd == Decimal("44.97815")


@both_exchanges
def test_a_round_trip_leaves_no_stop_but_those_of_resting_entries(unknowns):
    with create_preset_harness(unknowns=unknowns) as harness:
        place_quotes(harness, (1, 1, 2991), (-1, 1, 3009), (-1, "0.5", 3030))
        sweep_to(harness, 2990)
        sweep_to(harness, 3010)
        assert harness.held == 0
        assert [(order.is_buy, order.size) for order in harness.orders("sl")] == [(True, 0.5)]
        assert get_state(harness).account.total.day_trades == 2  # a fill that only closes is none


def test_a_market_counts_as_its_worse_side():
    with create_preset_harness() as harness:
        state = get_state(harness)
        place_quotes(harness, (-1, 2, 3010), (-1, 2, 3020))
        risk_usd = get_open_risk_usd(state)
        assert (round(risk_usd), get_gross_exposure_usd(state)) == (264, 12_060)
        place_quotes(harness, (1, 2, 2990), (1, 2, 2980))  # the sum would pass both limits
        assert (get_open_risk_usd(state), get_gross_exposure_usd(state)) == (risk_usd, 12_060)
        for side, price in ((1, 2970), (-1, 3030)):
            assert "portfolio_risk_cap" in str(harness.send([harness.order(side, 1, price, "Gtc")]))


@pytest.mark.parametrize("uses_modify", [True, False], ids=["modify", "cancel and place"])
def test_a_requote_of_twenty_orders_takes_two_round_trips_and_three_items_each(uses_modify):
    def build_ladder(offset):
        levels = range(1, 11)
        return [(side, "0.1", 3000 + offset - side * 3 * n) for side in (1, -1) for n in levels]

    with create_preset_harness() as harness:
        oids = place_quotes(harness, *build_ladder(0))
        state, traced = get_state(harness), harness.simulation.traced
        item_count = sum(state.account.hourly_actions.values())
        traced.clear()
        wires = [harness.order(*quote, "Alo") for quote in build_ladder(1)]
        if uses_modify:
            harness.send(actions.BatchModify(list(map(actions.Change, oids, wires, strict=True))))
        else:
            harness.cancel(*harness.orders())
            harness.send(wires)
        harness.wait(3)
        assert [price for price, _, _ in list_quotes(harness)] == sorted(
            price for _, _, price in build_ladder(1)
        )
        assert len({event[0] for event in traced if event[1] == "signed"}) == 2
        assert len([event for event in traced if event[1] == "signed"]) == 1 + 20
        assert sum(state.account.hourly_actions.values()) - item_count == 3 * 20


def test_a_second_plain_sell_rests_as_an_entry_and_does_not_cancel_the_first():
    with create_preset_harness("drop-in") as harness:
        harness.send([harness.order(1, "0.02", 3010)])
        place_quotes(harness, (-1, "0.02", 3010))
        place_quotes(harness, (-1, "0.02", 3020))
        size = Decimal("0.02")
        assert list_quotes(harness) == [(3010, size, True), (3020, size, False)]
        sweep_to(harness, 3021)
        assert (harness.held, harness.stops()) == (-size, [(3171, size)])


@pytest.mark.parametrize(
    ("preset", "price", "code"),
    [("drop-in", 3010, "direction_conflict"), ("default", 3030, "stop_required")],
)
def test_a_plain_sell_that_would_cancel_a_resting_exit_is_refused(preset, price, code):
    with create_preset_harness(preset) as harness:
        harness.send(harness.bracket("0.02"))
        place_quotes(harness, (-1, "0.02", 3020))
        assert code in str(harness.send([harness.order(-1, "0.02", price, "Gtc")]))
        assert list_quotes(harness) == [(3020, Decimal("0.02"), True)]


def test_a_plain_modify_of_a_resting_exit_does_not_cancel_another():
    with create_preset_harness("drop-in") as harness:
        harness.send([harness.order(1, "0.02", 3010)])
        _, oid = place_quotes(harness, (-1, "0.01", 3010), (-1, "0.01", 3020))
        harness.send(actions.Modify(oid, harness.order(-1, "0.02", 3030, "Gtc")))
        assert list_quotes(harness) == [
            (3010, Decimal("0.01"), True),
            (3030, Decimal("0.02"), False),
        ]


def test_a_quote_that_no_cap_admits_still_rests_as_an_exit():
    with create_preset_harness() as harness:
        place_quotes(harness, (1, 1, 2991), (-1, "0.1", 3100))
        sweep_to(harness, 2990)
        place_quotes(harness, (-1, 5, 3009))
        assert list_quotes(harness)[0] == (3009, 1, True)


def test_closing_a_market_cancels_the_quotes_of_both_sides():
    with create_preset_harness() as harness:
        place_quotes(harness, (1, 1, 2991), (1, 1, 2950), (-1, 1, 3050))
        sweep_to(harness, 2990)
        assert "error" not in harness.call("tighten_stop", market="ETH", stop=2945)
        assert "error" not in harness.call("close_trade", market="ETH", seconds=2)
        assert (harness.held, harness.simulation.account.orders) == (0, {})


@both_exchanges
def test_a_flip_while_the_gateway_is_down_is_booked_and_covered_after_the_restart(unknowns):
    with create_preset_harness(unknowns=unknowns) as harness:
        place_quotes(harness, (1, 1, 2991), (-1, 1, 3009), (-1, "0.5", 3012))
        harness.do(harness.simulation.kill, "crash", 5)
        sweep_to(harness, 2990)
        sweep_to(harness, 3013)
        harness.wait(6)
        account = get_state(harness).account
        assert (harness.held, harness.stops()) == (-0.5, [(Decimal("3072.2"), 0.5)])
        assert (account.own_positions["ETH"].held, account.external_positions) == (0.5, {})


def test_a_ladder_lowers_the_gateways_own_leverage_instead_of_being_refused():
    with create_preset_harness("drop-in") as harness:
        harness.send([harness.order(1, "0.05", 3010)])
        for price in (2940, 2880, 2820, 2760, 2500):
            place_quotes(harness, (1, "0.05", price))
        assert harness.simulation.account.funds.leverage["ETH"].value < 10
        sweep_to(harness, 2380)
        assert harness.held == Decimal("0.05")  # only the last rung has not reached its stop
        assert not any(fill.liquidation for fill in harness.simulation.account.fills)


def test_the_gateways_stop_follows_a_modified_entry_up_and_never_down():
    with create_preset_harness("drop-in") as harness:
        (oid,) = place_quotes(harness, (1, "0.1", 2500))
        harness.send(actions.Modify(oid, harness.order(1, "0.1", 2900, "Gtc")))
        assert [order.trigger_px for order in harness.orders("sl")] == [2755]
        reply = harness.send(
            actions.Modify(harness.orders()[0].oid, harness.order(1, "0.1", 2700, "Gtc"))
        )
        assert "cancel the entry, and place a new one" in str(reply)
        assert list_quotes(harness) == [(2900, Decimal("0.1"), False)]
