"""The stop maintenance rules, and the matching of stops to quantities."""

import pytest

from gateway.model import events
from gateway.model.order import Status
from gateway.portfolio import stop_coverage
from gateway.risk.stop_maintenance import find_obsolete_algo_orders, plan_scheduled_cancel
from tests.risk.harness import (
    NOW_MS,
    RiskHarness,
    bid,
    buy,
    create_long_harness,
    create_resting_harness,
    create_short_harness,
    dec,
    long,
    ltc,
    offer,
    sell,
    sl,
    tp,
)
from tests.risk.text import format_changes, format_value
from tests.support.wire_orders import MANAGE, make_cloid


def describe_new_stop(number, size, trade="T1"):
    return [
        f"#{number} stop sell {size}@85.5 on 95 {trade} by_gateway is_repair",
        f"{trade}: stop placed for {size} at 95",
    ]


def remove_stop(harness):
    harness.end_order(1)
    return harness


def test_a_protected_position_needs_no_changes():
    in_flight = RiskHarness()
    in_flight.decide_and_apply(long())
    in_flight.decide_and_apply([bid(), sl()])
    for harness in (
        create_long_harness(),
        create_short_harness(),
        create_resting_harness(tp(110, "0.5")),
        in_flight,
    ):
        assert harness.describe_maintenance() == []
    in_flight.fill_order(0)
    assert in_flight.describe_maintenance() == []


def test_a_lost_stop_is_placed_again_once():
    harness = remove_stop(create_long_harness(2))
    assert harness.describe_maintenance() == describe_new_stop(2, 2)
    harness.guard()
    assert harness.describe_maintenance() == []
    assert (
        remove_stop(create_short_harness()).describe_maintenance()[0]
        == "#2 stop buy 1@115.5 on 105 T1 by_gateway is_repair"
    )


def test_each_level_gets_its_own_stop_of_at_least_the_minimum():
    harness = create_long_harness().place([sl(97, "0.95")])
    harness.end_order(1)
    harness.end_order(2)
    assert harness.describe_maintenance()[2:] == [
        "T1: stop placed for 0.95 at 97",
        "T1: stop placed for 0.12 at 95",
    ]


def test_a_partial_fill_gets_a_stop_of_its_own():
    harness = create_resting_harness(size=2)
    harness.fill_order(0, "0.5", 98)
    assert harness.describe_maintenance() == describe_new_stop(2, "0.5")
    assert remove_stop(harness).describe_maintenance() == describe_new_stop(2, 2)


def test_a_fill_that_is_reported_and_not_yet_booked_needs_its_stop():
    harness = RiskHarness()
    harness.decide_and_apply(long(2))
    assert remove_stop(harness).describe_maintenance() == []
    harness.end_order(0, "1.5")
    assert harness.describe_maintenance() == describe_new_stop(2, "1.5")


def test_a_child_in_flight_covers_only_once_its_parent_has_filled_in_full():
    harness = RiskHarness()
    harness.decide_and_apply([bid(98, 2), sl(95, 2)])
    harness.acknowledge_orders(0)
    assert harness.describe_maintenance() == []
    harness.fill_order(0, 1, 98)
    assert harness.describe_maintenance() == describe_new_stop(2, 1)
    harness.fill_order(0, 1, 98)
    assert harness.describe_maintenance() == []


def test_a_contingent_stop_counts_only_at_the_trades_level_and_until_cancelled():
    harness = create_resting_harness(tp()).place([sl(96)], trade="T1")
    harness.end_order(3)
    assert harness.describe_maintenance()[1] == "T1: stop placed for 1 at 96"
    harness = create_resting_harness()
    harness.request_cancel(1)
    assert harness.describe_maintenance() == describe_new_stop(2, 1)
    harness = remove_stop(create_resting_harness(tp()))
    harness.decide_and_apply([sl(95, "0.5")], trade="T1")
    assert harness.describe_maintenance() == describe_new_stop(4, "0.5")


def test_a_stop_under_the_minimum_covers_only_if_it_closes_everything_or_has_triggered():
    harness = RiskHarness().place([bid(98, "0.11"), sl(95, "0.11")])
    harness.fill_order(0, price=98)
    assert harness.describe_maintenance() == []
    harness.place(long())
    assert harness.describe_maintenance() == describe_new_stop(4, "0.12")
    harness.end_order(1, "0.11")
    assert harness.describe_maintenance() == []


@pytest.mark.parametrize(("level", "gaps"), [("111.12", 0), ("111.11", 1)])
def test_a_stop_is_large_enough_if_it_is_worth_ten_dollars_after_full_slippage(level, gaps):
    harness = RiskHarness()
    harness.set_mark(110)
    harness.place([offer(110, "0.1"), sl(level, "0.1", is_buy=True)])
    harness.fill_order(0, price=110)
    harness.place([offer(110), sl(112, is_buy=True)])
    assert len(harness.run_maintenance().changes.orders) == gaps


def test_a_wider_stop_covers_nothing_and_a_position_level_one_covers_any_trade():
    harness = remove_stop(create_long_harness().place(long())).place([sl("94.9")])
    assert harness.describe_maintenance() == describe_new_stop(5, 1)
    harness.place([sl(95, "0.4"), sl(95, "0.35")])
    assert harness.describe_maintenance() == describe_new_stop(7, "0.25")


def test_stops_go_to_the_tightest_quantities_and_to_held_ones_before_unfilled_ones():
    harness = remove_stop(create_resting_harness(size=2))
    harness.fill_order(0, 1, 98)
    harness.place([sl(95, "1.5")])
    match = stop_coverage.match_stops(
        harness.book, harness.run_maintenance().quantities[::-1], stop_coverage.is_retained
    )
    assert [(quantity.size, quantity.is_held) for quantity, _ in match.covered] == [
        (1, True),
        (dec("0.5"), False),
    ]
    assert [(gap.size, gap.is_held) for gap in match.gaps] == [(dec("0.5"), False)]
    harness = remove_stop(create_long_harness().place(long(1, 97)))
    harness.end_order(3)
    harness.place([sl(97)])
    assert harness.describe_maintenance() == describe_new_stop(5, 1)


def test_an_unprotected_quantity_past_its_stop_level_is_closed_with_an_alert():
    harness = remove_stop(create_long_harness(2))
    harness.set_mark("95.001")
    assert harness.describe_maintenance() == describe_new_stop(2, 2)
    harness.set_mark(95)
    reason = "2 SOL has no stop, and is being closed"
    assert harness.describe_maintenance() == [
        "#2 exit sell 2@85.5 Ioc T1 is_repair",
        f"T1: {reason}",
    ]
    assert harness.run_maintenance().alerts == [reason]
    harness.guard()
    assert (harness.describe_maintenance(), harness.run_maintenance().alerts) == ([], [])
    harness = remove_stop(create_short_harness())
    harness.set_mark(110)
    assert harness.describe_maintenance()[0] == "#2 exit buy 1@121 Ioc T1 is_repair"


def test_only_the_unprotected_quantity_is_closed_rounded_up_to_the_minimum():
    harness = remove_stop(create_long_harness()).place([sl(95, "0.95")])
    harness.set_mark(90)
    assert (
        harness.describe_maintenance()[0] == "#3 exit sell 0.14@81 Ioc T1 is_repair"
    )  # 10 / (81 x 0.9)
    harness = remove_stop(create_long_harness("0.1"))
    harness.set_mark(90)
    assert harness.describe_maintenance()[0] == "#2 exit sell 0.1@81 Ioc T1 is_repair"
    harness = remove_stop(create_long_harness(2).place([sl(97)]))
    harness.end_order(2)
    harness.set_mark(90)
    assert harness.describe_maintenance()[0] == "#3 exit sell 2@81 Ioc T1 is_repair"


def test_a_crossed_trade_is_closed_even_after_one_that_is_not():
    harness = remove_stop(create_long_harness(1, 99).place(long(1, 95)))
    harness.end_order(3)
    harness.get_trade(2).failures, harness.get_trade(2).retry_ms = 3, NOW_MS
    assert harness.run_maintenance().alerts == ["1 SOL has no stop, and is being closed"]


def test_a_deferred_close_consumes_no_cloid():
    harness = remove_stop(create_long_harness(1, 99).place(long(2, 95)))
    harness.decide_and_apply([sell(1)], trade="T2")
    harness.fill_order(4)
    harness.set_mark(98)
    assert [text[:7] for text in harness.describe_maintenance()[:2]] == ["#5 exit", "#6 stop"]
    assert harness.describe_maintenance(can_close_unprotected=False)[0].startswith("#5 stop")
    assert harness.run_maintenance(can_close_unprotected=False).alerts == []


def test_no_stop_is_tried_for_quantities_that_wait_to_be_closed():
    harness = remove_stop(create_long_harness())
    assert harness.describe_maintenance(can_close_unprotected=False) == describe_new_stop(2, 1)
    harness.get_trade(1).failures, harness.get_trade(1).retry_ms = 3, NOW_MS
    assert harness.describe_maintenance(can_close_unprotected=False) == []


def test_a_stop_in_flight_or_pending_cancel_prevents_a_close():
    harness = remove_stop(create_long_harness())
    harness.guard()
    harness.set_mark(90)
    assert harness.describe_maintenance() == []
    harness.acknowledge_orders(2)
    harness.request_cancel(2)
    assert harness.describe_maintenance() == []
    harness.request_cancel(2, sent=True)
    assert harness.describe_maintenance()[0] == "#3 exit sell 1@81 Ioc T1 is_repair"


def test_a_stop_that_is_cancelled_in_flight_is_replaced():
    harness = remove_stop(create_long_harness())
    harness.decide_and_apply([sl()])
    harness.request_cancel(2)
    assert harness.describe_maintenance() == describe_new_stop(3, 1)


def test_after_three_failed_stops_the_quantities_are_closed_and_their_entry_cancelled():
    harness = remove_stop(create_resting_harness(size=2))
    harness.fill_order(0, "0.5", 98)
    for number, wait_ms in ((2, 100), (3, 200), (4, 400)):
        assert harness.describe_maintenance() == describe_new_stop(number, 2)
        harness.guard()
        harness.end_order(number, error="no")
        harness.advance_clock(wait_ms - 1)
        assert harness.run_maintenance().changes.orders == []
        harness.advance_clock(1)
    assert harness.describe_maintenance() == [
        describe_new_stop(5, 2)[0],
        "#6 exit sell 0.5@90 Ioc T1 is_repair",
        "cancel SOL #0",
        describe_new_stop(5, 2)[1],
        "T1: entry cancelled: it cannot be given a stop",
        "T1: 0.5 SOL has no stop, and is being closed",
    ]


def test_unfilled_quantities_through_their_level_get_a_stop_and_are_not_closed():
    harness = RiskHarness()
    harness.decide_and_apply(long())
    remove_stop(harness).end_order(0, 1)
    harness.set_mark(90)
    assert harness.describe_maintenance() == describe_new_stop(2, 1)


def test_a_stop_that_triggered_and_did_not_fill_in_two_seconds_is_cancelled():
    harness = create_long_harness().place([tp()])
    harness.report_status(1, Status.TRIGGERED)
    harness.report_status(2, Status.TRIGGERED)
    harness.advance_clock(2000)
    assert harness.describe_maintenance() == []
    harness.advance_clock(1)
    assert harness.describe_maintenance() == ["cancel SOL #1", "T1: a stop fired and did not fill"]
    harness.guard()
    harness.set_mark(80)
    assert harness.describe_maintenance() == ["cancel now SOL #1"]


@pytest.mark.parametrize(("flag", "cause"), [("halted", "halt"), ("locked", "lockout")])
def test_a_halt_or_lockout_cancels_resting_entries_and_keeps_the_stops(flag, cause):
    harness = create_long_harness().place([bid(), sl()])
    harness.decide_and_apply(long())
    setattr(harness.account, flag, True)
    assert harness.describe_maintenance() == [
        "cancel SOL #2",
        f"T2: entry cancelled by the {cause}",
    ]


def test_a_flattened_trade_is_closed_once_even_without_a_price():
    harness = create_long_harness(2).place([bid(), sl()])
    harness.change(close=[("SOL", "T1"), ("SOL", "T2")])
    assert harness.describe_maintenance() == [
        "#4 exit sell 2@90 Ioc T1 is_repair",
        "T1: closed for the owner",
    ]
    harness.set_mark("100.0001")
    harness.now_ms += 15_001
    assert harness.describe_maintenance()[0] == "#4 exit sell 2@60.001 Ioc T1 is_repair"
    del harness.state.markets.quotes["SOL"]
    assert harness.describe_maintenance()[0] == "#4 exit sell 2@57 Ioc T1 is_repair"
    remove_stop(harness).set_mark(90)
    assert len(harness.run_maintenance().changes.orders) == 1


def test_a_close_does_not_wait_for_the_entry_or_for_another_trades_close():
    harness = create_long_harness()
    harness.decide_and_apply(long(2))
    harness.fill_order(2, 1)
    harness.change(close=[("SOL", "T1"), ("SOL", "T2")])
    assert harness.run_maintenance().reasons == [
        "T1: closed for the owner",
        "T2: closed for the owner",
    ]


def test_planned_orders_are_placed_once_the_entry_is_final_for_what_is_held():
    harness = create_resting_harness(tp(110, "0.5"), tp(120, 2), size=2)
    harness.fill_order(0, 1, 98)
    harness.guard()
    assert harness.describe_maintenance() == []
    harness.end_order(0, 1)
    assert harness.describe_maintenance() == [
        "#2 target sell 0.5@99 on 110 T1 is_repair",
        "#3 target sell 1@108 on 120 T1 is_repair",
        *["T1: target placed after the fill"] * 2,
    ]


def create_partly_filled_harness(size=1):
    harness = RiskHarness()
    harness.decide_and_apply(long(2))
    harness.acknowledge_orders(1)
    harness.fill_order(0, size)
    return harness


def test_a_stop_larger_than_its_fill_is_resized_once_the_entry_is_final():
    harness = create_partly_filled_harness()
    assert harness.describe_maintenance() == []
    harness.end_order(0, 1)
    assert harness.describe_maintenance() == [
        "#2 stop sell 1@85.5 on 95 T1 replaces=#1 aliases=#1,101 is_repair",
        "T1: stop cut to 1",
    ]
    harness.set_mark(95)
    assert harness.describe_maintenance() == []
    harness.set_mark(100)
    harness.get_trade().retry_ms = NOW_MS + 1
    assert harness.describe_maintenance() == []
    harness.get_trade().retry_ms = NOW_MS
    harness.guard()
    assert harness.describe_maintenance() == []
    harness.acknowledge_orders(2)
    assert harness.describe_maintenance() == ["cancel now SOL #1"]


def test_a_stop_is_never_resized_below_the_minimum():
    harness = create_partly_filled_harness("0.05")
    harness.end_order(0, "0.05")
    assert harness.run_maintenance().reasons == ["T1: stop cut to 0.12"]
    assert create_long_harness("0.1").describe_maintenance() == []


def test_after_a_reduction_orders_are_resized_only_if_they_could_close_another_trade():
    harness = create_resting_harness(tp(110, 2), size=2)
    harness.fill_order(0, price=98)
    harness.fill_order(2, "0.5", 110)
    harness.apply_fill(-1, "0.5")
    harness[2].oid = None
    assert harness.describe_maintenance() == []
    harness.place([bid(), sl()])
    assert harness.describe_maintenance()[:2] == [
        "#5 stop sell 1@85.5 on 95 T1 replaces=#1 aliases=#1,101 is_repair",
        "#6 target sell 1@99 on 110 T1 replaces=#2 aliases=#2 is_repair",
    ]
    harness.change(close=[("SOL", "T1")])
    assert harness.run_maintenance().reasons == ["T1: closed for the owner"]


def test_a_later_trades_later_order_is_resized_too():
    harness = create_resting_harness()
    harness.place([*long(2), tp(110, 1), tp(120, 2)])
    harness.fill_order(3, 1)
    assert harness.run_maintenance().reasons == ["T2: target cut to 1"]


@pytest.mark.parametrize(
    ("count", "kept"),
    [(6, "0,1,2,3,4,5,#1,101"), (8, "0,1,2,3,6,7,#1,101"), (7, "0,1,2,3,5,6,#1,101")],
)
def test_a_resized_order_keeps_its_first_and_last_four_aliases(count, kept):
    harness = create_partly_filled_harness()
    harness.end_order(0, 1)
    harness[1].aliases = tuple(range(count))
    assert format_value(harness.run_maintenance().changes.orders[0].aliases) == kept


def test_the_gateways_stop_is_cancelled_once_superseded_and_not_also_resized():
    harness = RiskHarness(MANAGE)
    harness.decide_and_apply([buy(2)])
    harness.acknowledge_orders(1)
    harness.fill_order(0, 1)
    harness.place([sl(96, 2)])
    assert harness.describe_maintenance() == []
    harness.end_order(0, 1)
    assert harness.describe_maintenance() == [
        "cancel SOL #1",
        "T1: the stop at 95 is no longer needed",
    ]


def test_the_callers_redundant_stops_are_cancelled_only_when_slots_run_short():
    harness = create_long_harness().place([sl(97), sl(90), tp()])
    harness.decide_and_apply([sl(91)])
    harness.health.external_order_count = 944
    assert harness.describe_maintenance() == []
    harness.health.external_order_count = 945
    assert harness.describe_maintenance() == [
        "cancel SOL #1",
        "cancel SOL #3",
        "T1: the stop at 95 is no longer needed",
        "SOL: the stop at 90 is no longer needed",
    ]


def test_of_equal_stops_the_larger_is_kept():
    harness = remove_stop(create_long_harness(2)).place([sl(95, 2), sl(95, 1)])
    harness.health.external_order_count = 950
    assert harness.describe_maintenance()[0] == "cancel SOL #3"


@pytest.mark.parametrize("is_free", [False, True])
def test_a_needed_stop_is_cancelled_only_after_its_replacement_is_acknowledged(is_free):
    harness = remove_stop(create_long_harness()).place([sl()], trade=None if is_free else "T1")
    harness.request_cancel(2)
    assert harness.describe_maintenance() == describe_new_stop(3, 1)
    harness.guard()
    assert harness.describe_maintenance() == []
    harness.acknowledge_orders(3)
    assert harness.describe_maintenance() == ["cancel now SOL #2"]


def test_a_redundant_stop_stays_while_another_trade_has_none():
    harness = create_long_harness().place(long()).place([sl(96)], trade="T1")
    harness.end_order(3)
    harness.request_cancel(1)
    assert harness.describe_maintenance() == describe_new_stop(5, 1, "T2")
    harness.guard()
    harness.acknowledge_orders(5)
    assert harness.describe_maintenance() == ["cancel now SOL #1"]


@pytest.mark.parametrize("status", [Status.SENT, Status.UNKNOWN])
def test_no_stop_is_removed_while_an_entry_is_in_flight_but_a_target_is(status):
    harness = create_long_harness().place([sl(96), tp()])
    harness.decide_and_apply([bid(), sl()])
    if status is Status.UNKNOWN:
        harness.report_status(4, status)
    harness.request_cancel(1)
    harness.request_cancel(3)
    assert harness.describe_maintenance() == ["cancel now SOL #3"]
    harness.acknowledge_orders(4)
    harness.request_cancel(3, sent=True)
    assert harness.describe_maintenance() == ["cancel now SOL #1"]


def test_a_cancel_is_sent_again_after_a_second_and_a_half():
    harness = create_long_harness()
    harness.request_cancel(1, sent=True)
    harness.guard()
    harness.advance_clock(1499)
    assert harness.describe_maintenance() == []
    harness.advance_clock(1)
    assert harness.describe_maintenance() == ["cancel now SOL #1"]


@pytest.mark.parametrize(("mark", "is_near"), [("98.981", False), ("98.98", True), (None, True)])
def test_an_entry_within_one_percent_of_the_mark_is_covered_before_its_cancel(mark, is_near):
    harness = create_resting_harness()
    harness.set_mark(mark) if mark else harness.expire_quote()
    assert harness.describe_maintenance() == []
    harness.request_cancel(0)
    assert harness.describe_maintenance() == (
        describe_new_stop(2, 1) if is_near else ["cancel now SOL #0"]
    )


def test_an_entrys_cancel_waits_a_second_for_its_cover_unless_that_failed():
    def create_cancelling_harness():
        harness = create_resting_harness(size=2)
        harness.fill_order(0, "0.5", 98)
        harness.request_cancel(0)
        assert harness.describe_maintenance() == describe_new_stop(2, 2)
        harness.guard()
        harness.advance_clock(999)
        assert harness.describe_maintenance() == []
        return harness

    for event in (
        lambda harness: harness.advance_clock(1),
        lambda harness: harness.acknowledge_orders(2),
        lambda harness: harness.end_order(2, 0, "no"),
    ):
        event(harness := create_cancelling_harness())
        assert harness.describe_maintenance() == ["cancel now SOL #0"]


def test_an_unprotected_entry_that_is_being_cancelled_is_not_covered_twice():
    harness = remove_stop(create_resting_harness(price="99.5"))
    harness.request_cancel(0)
    assert harness.describe_maintenance() == describe_new_stop(2, 1)
    harness = create_resting_harness(price="99.5")
    harness.request_cancel(0)
    harness.set_mark(95)
    assert harness.describe_maintenance() == describe_new_stop(2, 1)


def test_only_a_contingent_target_is_cancelled_without_its_parent():
    harness = create_resting_harness(tp())
    harness.request_cancel(2)
    assert harness.describe_maintenance() == ["cancel now SOL #2"]
    harness.request_cancel(0)
    assert harness.describe_maintenance() == ["cancel now SOL #0"]
    harness.end_order(0)
    harness.advance_clock(1500)
    assert harness.describe_maintenance() == ["cancel now SOL #2", "cancel now SOL #1"]
    harness = create_resting_harness().place([sl(96)], trade="T1")
    harness.request_cancel(1)
    assert harness.describe_maintenance() == []


def test_an_incremental_pass_covers_dirty_trades_and_pending_cancels():
    harness = create_long_harness().place(long()).place(long())

    def list_pass_trades(**options):
        return [trade.id for trade in harness.run_maintenance(**options).trades]

    harness.request_cancel(3)
    harness.decide_and_apply([sell()], trade="T1")
    harness.book.dirty_trade_ids = {"T3": None}
    assert (list_pass_trades(is_full_pass=False), list_pass_trades(is_full_pass=True)) == (
        ["T3", "T2"],
        ["T1", "T2", "T3"],
    )
    harness.place([tp()])
    harness.request_cancel(7)
    assert list_pass_trades(is_full_pass=False) == ["T3", "T2"]
    harness.place([sl(90)])
    assert list_pass_trades(is_full_pass=False) == ["T1", "T2", "T3"]


def test_a_twap_is_cancelled_on_request_or_when_its_trades_end():
    harness = create_long_harness()
    harness.apply_event(events.AlgoOrderChanged("SOL", 7))
    harness.change(cancel_algo_markets=["SOL"])
    harness.apply_event(events.AlgoOrderChanged("SOL", 8))
    assert find_obsolete_algo_orders(harness.book) == [7]
    harness.fill_order(1)
    assert find_obsolete_algo_orders(harness.book) == [7, 8]


def test_a_scheduled_cancel_excludes_required_stops_and_other_agents():
    harness = (
        RiskHarness()
        .place(ltc(bid(), sl()), agent="other")
        .place(long())
        .place([bid(), sl(), tp()])
    )
    harness.place([sl(90), tp() | {"c": make_cloid(9)}])
    harness.decide_and_apply([sl(97)], trade="T2")
    changes = plan_scheduled_cancel(harness.state, "bot")
    assert format_changes(changes, NOW_MS) == [
        f"cancel SOL {name}" for name in ("#3", "#4", "#6", "#7", "c9")
    ]
    assert (changes.cancel_all_ms, changes.cancel_algo_markets) == ({"bot": 0}, ["SOL"])


@pytest.mark.parametrize(("pause_ms", "is_placed"), [(5000, False), (5001, True)])
def test_backoff_is_ignored_after_the_clock_moves_backwards(pause_ms, is_placed):
    harness = remove_stop(create_long_harness())
    harness.get_trade().retry_ms = NOW_MS + pause_ms
    assert bool(harness.describe_maintenance()) == is_placed


def test_of_equal_stops_the_callers_is_kept_and_the_gateways_cancelled():
    harness = RiskHarness(MANAGE).place([buy()]).place([sl()], trade="T1")
    assert harness.describe_maintenance()[0] == "cancel SOL #1"


def test_an_entry_with_nothing_unfilled_exposes_only_what_is_held():
    harness = create_resting_harness()
    harness.end_order(1)
    harness.get_trade().pending = dec(0)
    assert stop_coverage.get_exposed_quantities(harness.book, harness.get_trade()) == []


@pytest.mark.parametrize("other_units", [None, "trade", "external"])
def test_an_unanswered_close_is_repeated_only_if_it_cannot_close_other_quantities(other_units):
    harness = create_long_harness()
    if other_units == "trade":
        harness.place(long())
    elif other_units == "external":
        harness.apply_fill(1, 1)
    harness.change(close=[("SOL", "T1")])
    (exit_order,) = harness.run_maintenance().changes.orders
    harness.guard()
    harness.report_status(exit_order.cloid, Status.UNKNOWN)
    harness.book.dirty_trade_ids.clear()
    harness.advance_clock(1999)
    assert harness.run_maintenance(is_full_pass=False).changes.orders == []
    harness.advance_clock(1)
    sizes = [order.size for order in harness.run_maintenance(is_full_pass=False).changes.orders]
    assert sizes == ([] if other_units else [1])
