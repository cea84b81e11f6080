"""One stop or target for several entries of a batch: its parts, and their cancel or modify."""

import pytest

from tests.risk.harness import RiskHarness, bid, create_long_harness, dec, ltc, offer, sl, tp
from tests.support.wire_orders import cancel_action, modify_action


def describe_legs(wires):
    """Return the role, size and level of each stop and target, by its entry's price."""
    orders = RiskHarness().decide_and_apply(wires).changes.orders
    prices = {order.trade: float(order.price) for order in orders if order.role == "entry"}
    legs = [order for order in orders if order.role != "entry"]
    return sorted((prices[leg.trade], leg.role.value, float(leg.size), leg.level) for leg in legs)


def create_split_harness():
    """Three filled entries of size 1, with a part each of one stop and one target."""
    harness = RiskHarness().place([bid(99), bid(98), bid(97), sl(95, 3), tp(110, 3)])
    for order in list(harness.book.orders.values()):
        if order.role == "entry":
            harness.fill_order(order.cloid, price=order.price)
    for order in list(harness.book.orders.values()):
        harness.acknowledge_orders(order.cloid)
    return harness, [order for order in harness.book.orders.values() if order.role == "target"]


def list_cancels(decision):
    return [cloid for _, cloid in decision.changes.cancel]


def test_the_nearest_legs_go_to_the_entry_that_fills_first():
    wires = [bid(97, 2), bid(99, 2), sl(94, 3), sl(95, 1), tp(120, 3), tp(110, 1)]
    assert describe_legs(wires) == [
        (97, "stop", 2, 94),
        (97, "target", 2, 120),
        (99, "stop", 1, 95),
        (99, "stop", 2, 94),
        (99, "target", 1, 110),
        (99, "target", 1, 120),
    ]


def test_a_partial_target_is_shared_in_proportion_and_rounded_up():
    legs = describe_legs([bid(99, 2), bid(98, 1), sl(95, 3), tp(110, 1)])
    assert [leg for leg in legs if leg[1] == "target"] == [
        (98, "target", 0.33, 110),
        (99, "target", 0.67, 110),
    ]


def test_a_target_that_fits_its_own_entry_is_not_shared():
    legs = describe_legs([bid(99), sl(95), bid(98), sl(95), tp(110)])
    assert [leg for leg in legs if leg[1] == "target"] == [(98, "target", 1, 110)]


def test_a_leg_is_not_shared_with_another_market():
    wires = [*ltc(bid(99)), bid(98), sl(95, 2)]
    assert RiskHarness().get_refusal_code(wires) == "stop_required"


def test_a_whole_position_stop_covers_every_entry():
    assert describe_legs([bid(99), bid(98, 2), sl(95, 0)]) == [
        (98, "stop", 2, 95),
        (99, "stop", 1, 95),
    ]


def test_a_cancel_of_one_part_cancels_the_working_others():
    harness, (first, second, third) = create_split_harness()
    assert first.split_id == second.split_id == third.split_id == first.cloid
    assert list_cancels(harness.ask(cancel_action(second.oid))) == [
        second.cloid,
        first.cloid,
        third.cloid,
    ]
    harness.request_cancel(first.cloid)
    harness.end_order(third.cloid, final_size=1)
    assert list_cancels(harness.ask(cancel_action(second.oid))) == [second.cloid]


def test_a_cancel_of_one_entry_and_its_stop_leaves_the_other_entrys_part():
    harness = RiskHarness().place([bid(99), bid(98), sl(95, 2)])
    entry, stop = harness.book.get_orders(harness.get_trade(1))
    assert list_cancels(harness.ask(cancel_action(entry.cloid, stop.cloid))) == [
        entry.cloid,
        stop.cloid,
    ]


@pytest.mark.parametrize(
    ("size", "spans_trades"), [("0.5", False), (1, False), ("1.01", True), (0, True)]
)
def test_a_modify_of_one_part_spans_the_trades_if_it_is_larger_than_its_own(size, spans_trades):
    harness, (first, *others) = create_split_harness()
    decision = harness.ask(modify_action(first.oid, tp(115, size)))
    assert decision.placed[0].trade == (None if spans_trades else first.trade)
    assert list_cancels(decision) == [order.cloid for order in others] * spans_trades


def test_a_cancel_of_a_whole_position_order_includes_its_replacement():
    harness = create_long_harness().place([tp(110, 0)]).place([tp(130, 0)])
    harness.decide_and_apply(modify_action(102, tp(120, 0)))
    assert list_cancels(harness.ask(cancel_action(102))) == [harness[2].cloid, harness[4].cloid]


def test_a_modified_resting_exit_stays_reduce_only():
    harness = create_long_harness().place([offer(104) | {"r": True}])
    (deferred,) = harness.ask(modify_action(102, offer(105))).deferred
    assert (deferred.order.reduce_only, dec(deferred.order.price)) == (True, 105)
