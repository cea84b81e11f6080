"""How reports, fills, funding and transfers change positions."""

import msgspec
import pytest

from gateway.model import events
from gateway.model.account import Account, ExternalPosition
from gateway.model.client_order_id import build_cloid
from gateway.model.events import Reduced
from gateway.model.order import Order, Role, Status
from gateway.model.position import NativeAlgoOrder
from gateway.model.risk_math import Costs
from gateway.model.trade import Lot
from gateway.portfolio.fills import create_held_trade
from gateway.portfolio.position_updater import count_recent_failures, get_trade_pnl_usd
from gateway.portfolio.reducer import scale_peak_usd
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
    short,
    sl,
    tp,
)
from tests.support.wire_orders import make_cloid, modify_action, with_cloid


def describe_closes(harness):
    return [
        (result.trade, result.size, result.cause)
        for result in harness.results
        if isinstance(result, Reduced)
    ]


def get_decay_usd(usage, now_ms=NOW_MS):
    return usage.losses.get_weight_usd(now_ms, 100_000)


def test_fills_turn_reserved_size_into_held_size():
    harness = RiskHarness()
    harness.decide_and_apply(long(3))
    assert (harness.book.risk_usd, harness.is_urgent) == (dec("16.5"), False)
    harness.advance_clock(5)
    harness.fill_order(0, 1, 99, fee="0.1")
    assert harness.describe_order(0) == "#0 entry buy 3@100.5 Ioc T1 booked=1"
    assert (harness.book.risk_usd, harness.is_urgent) == (15, False)  # 4 + 2 x 5.5
    harness.advance_clock(5)
    harness.fill_order(0, 2, "100.5", fee="0.2")
    trade, account = harness.get_trade(), harness.account
    assert (
        harness.describe_order(0)
        == "#0 entry buy 3@100.5 Ioc T1 stop_px=95 status=ended booked=3 final_size=3"
    )
    assert (harness.describe_lots(), trade.entry_px, trade.entry, trade.pending) == (
        ["3@95"],
        100,
        None,
        0,
    )
    assert (trade.filled_ms, trade.entry_fees_usd) == (NOW_MS + 5, dec("0.3"))
    assert (account.cash_usd, harness.book.raw_usd) == (dec("699.7"), dec("-270.3"))
    assert (account.positions, account.external_positions) == ({"SOL": 3}, {})
    assert (account.booked, account.total.day_pnl_usd) == ({"fill": NOW_MS + 10}, dec("-0.3"))


def test_a_shorts_margin_state_includes_its_proceeds():
    assert create_short_harness(2).book.raw_usd == 220
    harness = RiskHarness()
    harness.decide_and_apply(short(2))
    del harness.account.leverage["SOL"]
    harness.fill_order(0, is_valued=False)
    assert (harness.book.raw_usd, harness.account.cash_usd) == (200, 1000)


def test_a_close_books_its_loss_with_both_fees_and_frees_its_risk_in_one_step():
    harness = RiskHarness()
    harness.decide_and_apply(long(4))
    harness.fill_order(0, fee="0.4")
    harness.fill_order(1, 1, 95, fee="0.2", pnl=-5)
    assert harness.results == [Reduced("T1", "SOL", "bot", 1, 95, dec("-5.3"), "stop")]
    assert (harness.book.risk_usd, harness.book.raw_usd, harness.is_urgent) == (
        15,
        dec("-270.3"),
        True,
    )
    for usage in (harness.account.total, harness.account.agents["bot"]):
        assert (usage.day_pnl_usd, get_decay_usd(usage)) == (
            dec("-5.6"),
            dec("5.3"),
        )  # the whole entry fee
    assert get_trade_pnl_usd(harness.get_trade(), dec(110)) == dec("24.4")  # 95 + 330 - 400 - 0.6
    harness.apply_event(events.Funded("f", NOW_MS, "SOL", dec(-1)))
    harness.fill_order(1, 3, 102, fee="0.3", pnl=6)
    reduced, ended = harness.results
    assert (reduced.pnl_usd, ended.pnl_usd, ended.trade.id) == (dec("5.4"), dec("-0.9"), "T1")
    assert (harness.account.total.day_pnl_usd, get_decay_usd(harness.account.total)) == (
        dec("-0.9"),
        dec("5.3"),
    )
    assert (harness.account.own_positions, harness.account.positions) == ({}, {})
    assert harness.account.cash_usd == dec("999.1")


def test_a_shorts_loss_is_a_rise():
    harness = create_short_harness(2)
    harness.fill_order(1, price=105)
    assert [result.pnl_usd for result in harness.results] == [-10, -10]


def test_results_are_rounded_to_ten_places_and_losses_to_eight():
    harness = RiskHarness()
    harness.decide_and_apply(long(3))
    harness.fill_order(0, fee=1)
    harness.fill_order(1, 1)
    assert (harness.results[0].pnl_usd, get_decay_usd(harness.account.total)) == (
        dec("-0.3333333333"),
        dec("0.33333333"),
    )


def test_a_close_at_cost_or_a_small_win_is_no_loss():
    harness = create_long_harness(2)
    harness.fill_order(1, 1)
    harness.fill_order(1, 1, "100.5")
    assert harness.account.total.losses.totals == []


def test_a_late_reported_loss_decays_from_its_fill_time():
    harness = create_long_harness()
    harness.advance_clock(86_400_000)
    harness.fill_order(1, price=90, time_ms=harness.now_ms - 25_000)
    assert (
        get_decay_usd(harness.account.total, harness.now_ms),
        harness.account.total.get_day_totals(harness.now_ms),
    ) == (
        8,
        (-10, 0),
    )


@pytest.mark.parametrize(
    ("leg", "named_trade", "expected"),
    [
        (sell("1.5"), None, [("T2", 1, "exit"), ("T1", dec("0.5"), "exit")]),
        (tp(110, "1.5"), None, [("T2", 1, "target"), ("T1", dec("0.5"), "target")]),
        (sl(90, "1.5"), None, [("T3", 1, "stop"), ("T1", dec("0.5"), "stop")]),
        (sell(1), "T3", [("T3", 1, "exit")]),
    ],
)
def test_a_stop_closes_the_tightest_quantities_and_anything_else_the_loosest(
    leg, named_trade, expected
):
    harness = create_long_harness().place(long(1, 93)).place(long(1, 97))
    harness.decide_and_apply([leg], trade=named_trade)
    harness.fill_order(6, fee=3)
    assert describe_closes(harness) == expected
    assert sum(result.pnl_usd for result in harness.results if isinstance(result, Reduced)) == -3


def test_a_shorts_loosest_quantities_are_its_highest():
    harness = create_short_harness().place(short(1, 107))
    harness.apply_fill(1, 1)
    assert describe_closes(harness) == [("T2", 1, "outside")]


@pytest.mark.parametrize(("leg", "left"), [(sell(), "1@97"), (sl(90), "1@95")])
def test_within_a_trade_too_a_stop_takes_the_tightest_quantities(leg, left):
    harness = create_long_harness(2).place([sl(97)], trade="T1")
    harness.decide_and_apply([leg], trade="T1")
    harness.end_order(2)
    harness.fill_order(3)
    assert harness.describe_lots() == [left]


def test_only_a_repair_close_has_the_stop_monitor_as_its_cause():
    harness = create_long_harness(2)
    harness.end_order(1)
    harness.guard()
    harness.fill_order(2, 1)
    assert describe_closes(harness) == [("T1", 1, "stop")]
    harness.change(close=[("SOL", "T1")])
    harness.guard()
    harness.fill_order(3)
    assert describe_closes(harness) == [("T1", 1, "guardian")]


def test_an_external_fill_reduces_the_external_position_first():
    harness = create_long_harness(2)
    harness.apply_fill(1, 1, fee=1)
    assert (harness.account.external_positions, harness.is_urgent) == (
        {"SOL": ExternalPosition(1, filled_px=100)},
        True,
    )
    assert (harness.account.total.day_pnl_usd, harness.account.agents["bot"].day_pnl_usd) == (-1, 0)
    harness.account.external_positions["SOL"].risk_usd = dec(3)
    harness.decide_and_apply([sell("0.5")])
    harness.fill_order(2)
    assert harness.account.external_positions == {"SOL": ExternalPosition(1, 3, filled_px=100)}
    harness.apply_fill(-1, "0.5", 98, fee=1, pnl=-1)
    assert harness.results == []
    assert harness.account.external_positions == {
        "SOL": ExternalPosition(dec("0.5"), filled_px=100)
    }
    harness.apply_fill(-1, "1.25", 96, fee=5, pnl=-5)
    assert (describe_closes(harness), harness.account.external_positions) == (
        [("T1", dec("0.75"), "outside")],
        {},
    )
    assert harness.account.agents["bot"].day_pnl_usd == -6  # 0.75 x 4 and 3/5 of the fee
    assert (harness.account.total.day_pnl_usd, list(harness.account.agents)) == (-13, ["bot"])
    harness.apply_fill(-1, 2)
    assert (describe_closes(harness), harness.account.external_positions) == (
        [("T1", dec("0.75"), "outside")],
        {"SOL": ExternalPosition(dec("-1.25"), filled_px=100)},
    )


def test_a_position_is_the_gateways_own_only_while_all_of_it_came_from_lost_orders():
    harness, marks = RiskHarness(), []
    steps = [
        (1, "0.5", "a"),
        (1, 1, "b"),
        (-1, "1.25", None),
        (-1, 1, "c"),
        (-1, 1, None),
        (-1, 1, "d"),
    ]
    for side, size, lost in steps:
        harness.apply_fill(side, size, lost_cloid=lost)
        marks.append(harness.account.external_positions["SOL"].lost_cloid)
    assert marks == ["a", "b", "b", "c", None, None]
    harness = create_long_harness()
    harness.apply_fill(1, 1, lost_cloid="a")
    harness.fill_order(0, 1)
    assert harness.account.external_positions == {
        "SOL": ExternalPosition(1, lost_cloid="a", filled_px=100)
    }
    harness.apply_event(events.Rebased("", "disabled", dec(0), dec(0), {"SOL": dec(-1)}))
    assert harness.account.external_positions == {"SOL": ExternalPosition(-1)}


def test_external_quantities_cost_what_they_filled_at_while_every_fill_was_seen():
    harness, read_px, prices = RiskHarness(), dec(7), []
    for side, size, price in [(1, "0.2", 100), (1, "0.6", 104), (-1, "0.5", 90), (-1, 1, 95)]:
        harness.apply_fill(side, size, price)
        prices.append(harness.account.external_positions["SOL"].get_entry_px(read_px))
    harness.apply_event(events.Rebased("", "disabled", dec(0), dec(0), {"SOL": dec(-3)}))
    harness.apply_fill(-1, 1, 99)
    assert [*prices, harness.account.external_positions["SOL"].get_entry_px(read_px)] == [
        100,
        103,
        103,
        95,
        read_px,
    ]


def test_an_external_position_in_a_snapshot_of_0_1_0_takes_the_price_that_is_read():
    snapshot = b'{"outside":{"SOL":{"size":"1","risk_usd":null,"lost_cloid":null}}}'
    assert (
        msgspec.json.decode(snapshot, type=Account).external_positions["SOL"].get_entry_px(dec(7))
        == 7
    )


def test_a_trade_that_ended_before_its_record_was_missed_counts_against_its_agent():
    harness = create_long_harness()
    harness.apply_fill(1, 1, market="LTC", lost_cloid=build_cloid("bot", 0, 0))
    harness.apply_fill(-1, 1, 94, pnl=-6, market="LTC")
    harness.apply_fill(1, 1, market="LTC", lost_cloid=build_cloid("stranger", 0, 0))
    harness.apply_fill(-1, 1, 99, pnl=-1, market="LTC")
    assert (harness.account.total.day_pnl_usd, harness.account.agents["bot"].day_pnl_usd) == (
        -7,
        -6,
    )


def test_an_oversized_stop_that_closes_external_quantities_books_their_loss_to_the_account():
    harness = create_long_harness(2)
    harness.apply_fill(-1, 1)
    harness.apply_fill(1, 2)
    harness.fill_order(1, "1.5", 94, pnl=-9)
    assert (harness.account.total.day_pnl_usd, harness.account.agents["bot"].day_pnl_usd) == (
        -9,
        -6,
    )
    harness.fill_order(1, "0.5", 94, pnl=-3)
    assert (harness.results, harness.account.total.day_pnl_usd) == ([], -12)


def test_a_late_fill_of_an_old_exit_does_not_close_the_next_sides_quantities():
    harness = create_long_harness()
    harness.apply_fill(-1, 1)
    harness.end_order(1)
    harness.place(short())
    harness.fill_order(1)
    external = harness.account.external_positions["SOL"]
    assert (harness.book.held, external.size, external.filled_px) == (1, -1, 100)
    assert harness.account.finished[external.lost_cloid].role is Role.STOP  # for recovery


def test_a_stop_that_is_being_cancelled_can_end_after_its_entry_fills_late():
    harness = RiskHarness()
    harness.decide_and_apply(long(2))
    harness.acknowledge_orders(1)
    harness.end_order(0)
    harness.fill_order(0, 1)
    harness.end_order(1)
    assert (harness.describe_lots(), harness.get_trade().orders) == (["1@95"], [])


def test_an_expired_entry_gets_its_stop_when_it_fills_late():
    harness = RiskHarness()
    harness.decide_and_apply(long(2))
    harness.end_order(0)
    harness.end_order(1)
    assert (harness.account.own_positions, harness.results) == ({}, [])
    harness.advance_clock(7)
    harness.fill_order(0, 1, pnl=-1)
    trade = harness.get_trade()
    assert (harness.describe_lots(), trade.limit_px, trade.first_stop_px) == (
        ["1@95"],
        dec("100.5"),
        95,
    )
    assert (trade.costs, trade.opened_ms) == (Costs(dec("0.00045"), dec("0.00145")), NOW_MS + 7)
    assert (trade.pending, harness.is_urgent, harness.account.total.day_pnl_usd) == (0, True, 0)
    assert harness.describe_maintenance()[0] == "#2 stop sell 1@85.5 on 95 T1 by_gateway is_repair"


@pytest.mark.parametrize(
    ("legs", "agent", "outside"), [(long(), "bot", 0), (long(), "other", 1), (short(2), "bot", 0)]
)
def test_a_late_fill_joins_only_its_own_agents_side(legs, agent, outside):
    harness = RiskHarness()
    harness.decide_and_apply(long())
    harness.end_order(0)
    harness.end_order(1)
    harness.place(legs, agent=agent)
    harness.fill_order(0, pnl=-2)
    is_revived = (legs, agent) == (long(), "bot")
    assert ("T1" in harness.book.trades, len(harness.account.external_positions)) == (
        is_revived,
        outside,
    )
    assert harness.account.total.day_pnl_usd == -2 * outside


def test_a_late_fill_takes_its_trades_level_and_is_then_bound_by_tighter_stops():
    harness = RiskHarness()
    harness.decide_and_apply(long(3))
    harness.fill_order(0, 1)
    harness.end_order(0, 1)
    harness.place([sl(97, "1.5")], trade="T1")
    harness[2].size = dec("1.5")
    harness.fill_order(0, 1)
    assert (harness.describe_lots(), harness.book.pending) == (["0.5@95", "1.5@97"], 0)


def test_statuses_only_move_forward():
    harness = create_long_harness()
    harness.decide_and_apply([tp()])
    harness.report_status(2, Status.UNKNOWN)
    assert (harness[2].status, harness.is_urgent) == (Status.UNKNOWN, True)
    harness.advance_clock(1)
    harness.acknowledge_orders(2)
    assert (harness.describe_order(2), harness.is_urgent) == (
        "#2 target sell 1@99 on 110 status=open oid=102",
        False,
    )
    harness.report_status(2, Status.UNKNOWN, oid=555)
    assert (harness[2].status, harness[2].oid, 555 in harness.account.cloid_of) == (
        Status.OPEN,
        102,
        False,
    )
    for status in (Status.TRIGGERED, Status.ENDED):
        harness.advance_clock(1)
        harness.report_status(2, status)
        changed_ms = harness.now_ms
        harness.advance_clock(1)
        for late in (Status.OPEN, Status.TRIGGERED, status):
            harness.report_status(2, late, error="late")
            assert (harness[2].status, harness[2].changed_ms, harness[2].error) == (
                status,
                changed_ms,
                None,
            )


def test_the_smallest_reported_final_size_is_used():
    harness = RiskHarness()
    harness.decide_and_apply(long(2))
    harness.report_status(0, Status.OPEN)
    assert (harness[0].status, harness[0].oid, harness.account.cloid_of) == (Status.SENT, None, {})
    for reported, pending, is_urgent in ((2, 2, False), (3, 2, True), (1, 1, True), (2, 1, False)):
        harness.end_order(0, reported)
        assert (harness.book.pending, harness.is_urgent) == (pending, is_urgent)
    harness = RiskHarness()
    harness.decide_and_apply(long(2))
    harness.end_order(0, 3)
    assert harness.book.pending == 2


def test_the_end_of_anything_but_a_whole_immediate_entry_is_urgent():
    harness = create_long_harness()
    harness.decide_and_apply([sell()])
    harness.end_order(2, 1)
    assert harness.is_urgent
    harness = create_resting_harness()
    harness.fill_order(0, "0.5")
    assert harness.is_urgent


def test_a_report_of_an_unknown_or_finished_order_changes_only_its_oid():
    harness = RiskHarness()
    harness.apply_event(events.Reported([events.Report("SOL", make_cloid(1), Status.OPEN, 5)]))
    assert harness.account.cloid_of == {}
    harness.place(long())
    harness.report_status(0, Status.ENDED, 7, 0)
    assert (harness[0].final_size, harness.account.cloid_of[7], harness.is_urgent) == (
        1,
        harness[0].cloid,
        False,
    )


def test_a_dormant_childs_acknowledgement_is_urgent_if_a_cancel_is_pending():
    harness = RiskHarness()
    harness.decide_and_apply([bid(90), sl(85)])
    harness.request_cancel(0)
    harness.acknowledge_orders(0, 1)
    assert harness.is_urgent


def test_a_dormant_childs_acknowledgement_is_urgent_if_a_position_stop_must_grow():
    harness = RiskHarness().place(long()).place([sl(96, 0)])
    harness.decide_and_apply([bid(98), sl(95)])
    harness.acknowledge_orders(3, 4)
    assert (harness[4].status, harness.is_urgent) == (Status.DORMANT, True)


@pytest.mark.parametrize(("index", "is_urgent"), [(0, False), (1, True)])
def test_a_sent_cancel_is_urgent_unless_it_is_an_entrys(index, is_urgent):
    harness = RiskHarness().place([bid(), sl()])
    harness.request_cancel(index, sent=True)
    assert harness.is_urgent is is_urgent


@pytest.mark.parametrize(("first", "is_urgent"), [(long(), True), ([bid(), sl()], False)])
def test_a_second_trade_is_urgent_only_if_the_first_holds_quantity(first, is_urgent):
    harness = RiskHarness().place(first)
    harness.decide_and_apply([bid(), sl()])
    assert harness.is_urgent is is_urgent


def report_open(harness, *names):
    reports = [events.Report("SOL", harness[name].cloid, Status.OPEN) for name in names]
    harness.apply_event(events.Reported(reports))


def test_one_event_tightens_each_trade_to_its_own_stop():
    harness = RiskHarness().place(long()).place(long())
    harness.decide_and_apply([sl(96), sl(97)], item_trades=("T1", "T2"))
    report_open(harness, 4, 5)
    assert (harness.describe_lots(1), harness.describe_lots(2)) == (["1@96"], ["1@97"])


def test_a_stop_binds_even_if_the_same_event_acknowledges_its_replacement():
    harness = RiskHarness().place(long())
    harness.decide_and_apply([sl(97), sl(96)], item_trades=("T1", "T1"))
    harness[3].replaces = harness[2].cloid
    report_open(harness, 2, 3)
    assert harness.describe_lots() == ["1@97"]


def test_children_are_contingent_until_their_parent_is_fully_filled():
    harness = RiskHarness()
    harness.decide_and_apply([bid(98, 2), sl(95, 2), tp(110, 2)])
    harness.acknowledge_orders(0, 1)
    assert (harness[1].status, harness.is_urgent) == (Status.DORMANT, False)
    harness.fill_order(0, 1, 98)
    assert harness[1].status is Status.DORMANT
    harness.end_order(0, 2)
    assert (harness[1].status, harness[2].status, harness[2].cancel_requested_ms) == (
        Status.OPEN,
        Status.SENT,
        0,
    )
    harness.fill_order(0, 1, 98)
    harness.acknowledge_orders(2)
    assert harness[2].status is Status.OPEN


def test_children_end_with_a_partly_filled_parent_and_its_target_is_planned_again():
    harness = create_resting_harness(tp(110, 2), size=2).place([sl(94)], trade="T1")
    harness.fill_order(0, 1, 98)
    harness.advance_clock(5)
    harness.end_order(0, None)
    assert harness[1].cancel_requested_ms == 0
    harness.end_order(0, "1.5")
    assert [harness[n].cancel_sent_ms for n in (1, 2, 3)] == [NOW_MS + 5, NOW_MS + 5, 0]
    assert (
        harness.describe_order(4)
        == f"#4 target sell 2@99 on 110 T1 changed_ms={NOW_MS} status=planned"
    )
    assert harness[4].cloid == build_cloid("bot", NOW_MS + 5, 4)
    harness.advance_clock(5)
    harness.fill_order(0, "0.5", 98)
    assert (harness[1].cancel_sent_ms, harness.account.orders_made) == (NOW_MS + 5, 5)


def test_a_target_is_not_planned_again_if_nothing_filled_or_it_had_ended():
    harness = create_resting_harness(tp())
    harness.end_order(0)
    assert (harness.account.orders_made, harness[2].cancel_sent_ms, harness.results) == (
        3,
        NOW_MS,
        [],
    )
    harness = create_resting_harness(tp())
    harness.end_order(1, None)
    harness.end_order(0, "0.5")
    assert (harness[1].cancel_requested_ms, harness[2].cancel_requested_ms) == (0, NOW_MS)


def test_tightening_frees_risk_only_once_it_is_acknowledged():
    harness = create_long_harness(2)
    harness.decide_and_apply(modify_action(101, sl(97, 2)))
    assert (harness.book.risk_usd, harness[1].cancel_requested_ms) == (10, 0)
    harness.advance_clock(5)
    harness.acknowledge_orders(2)
    assert (harness.book.risk_usd, harness.describe_lots(), harness.get_trade().stop_px) == (
        6,
        ["2@97"],
        95,
    )
    harness.advance_clock(5)
    harness.request_cancel(1)
    assert (harness[1].cancel_requested_ms, harness[1].cancel_sent_ms, harness.is_urgent) == (
        NOW_MS + 5,
        0,
        True,
    )
    harness.end_order(2)
    assert harness.describe_lots() == ["2@97"]


@pytest.mark.parametrize("trade", [None, "T1"])
def test_a_stop_that_was_cancelled_in_flight_tightens_all_the_same_unless_the_cancel_has_gone(
    trade,
):
    for is_sent, lots in ((False, ["1@97"]), (True, ["1@95"])):
        harness = create_long_harness()
        harness.decide_and_apply([sl(97)], trade=trade)
        harness.request_cancel(2, sent=is_sent)
        harness.acknowledge_orders(2)
        assert harness.describe_lots() == lots


def test_a_position_level_stop_tightens_the_loosest_quantities_first():
    harness = create_long_harness(2).place(long(1, 93)).place(long(1, 98))
    harness.place([sl(97, 2)])
    assert [harness.describe_lots(n) for n in (1, 2, 3)] == [["1@95", "1@97"], ["1@97"], ["1@98"]]
    assert harness.is_urgent
    harness.place([sl(94, 4), sl(94, 4)])
    assert (harness.describe_lots(1), harness.is_urgent) == (["1@95", "1@97"], False)
    harness = create_short_harness().place(short(1, 107)).place([sl("104.5", is_buy=True)])
    assert (harness.describe_lots(1), harness.describe_lots(2)) == (["1@105"], ["1@104.5"])


def test_a_trades_stop_tightens_only_that_trade():
    harness = create_long_harness().place(long(2, 93)).place([sl("95.5", "0.5")], trade="T1")
    assert (harness.describe_lots(1), harness.describe_lots(2)) == (
        ["0.5@95", "0.5@95.5"],
        ["2@93"],
    )
    harness.place([tp(110)], trade="T2")
    harness.place([tp(120)], trade="T2")
    assert (
        harness.describe_lots(2),
        harness.get_trade(2).target_px,
        harness.get_trade(1).target_px,
    ) == (
        ["2@93"],
        110,
        None,
    )


@pytest.mark.parametrize(
    ("stop", "level"),
    [
        (sl("95.5", 2), "95.5"),
        (sl(97, "1.99"), 95),
        (sl(94, 2), 95),
        (sl("97.5", 2), "97.5"),
        (sl(98, 2), 95),
    ],
)
def test_only_a_full_tighter_stop_before_the_entry_tightens_its_unfilled_quantities(stop, level):
    harness = create_resting_harness(size=2)
    harness.fill_order(0, "0.5", 98)
    harness.place([stop], trade="T1")
    assert harness.get_trade().stop_px == dec(level)


def test_any_tighter_stop_tightens_quantities_that_have_filled_and_are_not_yet_booked():
    harness = create_resting_harness()
    harness.end_order(0, 1)
    harness.place([sl(99)], trade="T1")
    harness.fill_order(0, price=98)
    assert (harness.get_trade().stop_px, harness.describe_lots(), harness[0].stop_px) == (
        99,
        ["1@99"],
        99,
    )


def test_repair_failures_back_off_and_expire():
    harness = create_long_harness()
    harness.end_order(1, error="the caller's stop")
    harness.place([sl()])
    harness.change(close=[("SOL", "T1")])
    trade, waits = harness.get_trade(), []
    assert (trade.failures, harness[1].error) == (0, "the caller's stop")
    for number in range(3, 11):
        harness.guard()
        if number == 10:
            harness.report_status(number, Status.UNKNOWN)
        else:
            harness.end_order(number, error="no")
        waits.append(trade.retry_ms - harness.now_ms)
        harness.advance_clock(waits[-1])
    assert waits == [100, 200, 400, 1000, 2000, 5000, 5000, 5000]
    assert [count_recent_failures(trade, harness.now_ms + ms) for ms in (9999, 10_000)] == [8, 0]
    harness.end_order(2)
    harness.guard()
    harness.acknowledge_orders(11)
    assert (trade.failures, harness.is_urgent) == (0, True)


def test_the_end_of_a_trade_cancels_its_orders_and_that_of_the_last_all_orders():
    harness = create_long_harness().place(long(1, 97)).place([tp()])
    harness.apply_fill(-1, 1)
    assert [bool(harness[n].cancel_requested_ms) for n in (1, 3, 4)] == [True, False, False]
    harness.apply_fill(-1, 1)
    assert (
        harness[4].cancel_requested_ms,
        harness.book.raw_usd,
        harness.results[1].trade.orders,
    ) == (
        NOW_MS,
        0,
        [],
    )
    assert harness[4].final_size is None
    harness.end_order(4, None)  # with nothing left to close, it cannot have filled
    assert harness[4].cloid in harness.account.finished


def test_a_trade_outlives_its_quantities_while_its_entry_rests():
    harness = create_resting_harness(size=2)
    harness.fill_order(0, 1, 98)
    harness.apply_fill(-1, 1)
    assert (harness.get_trade().pending, harness[1].cancel_requested_ms) == (1, 0)


def test_a_planned_order_is_cancelled_at_once_or_sent_under_its_cloid():
    harness = create_resting_harness(tp(110, "0.8"), tp(120, "0.5"))
    harness.change(cancel=[("SOL", harness[3].cloid), ("SOL", make_cloid(9))])
    assert (harness[3].is_finished, harness[3].cloid in harness.book.orders) == (True, False)
    harness.fill_order(0, "0.6", 98)
    harness.end_order(0, "0.6")
    harness.advance_clock(5)
    harness.guard()
    assert harness.describe_order(2) == "#2 target sell 0.6@99 on 110 T1"


def test_changes_mark_the_trades_that_the_stop_monitor_must_see():
    harness = create_long_harness()

    def get_dirty_trades(change, *arguments, **options):
        harness.book.dirty_trade_ids.clear()
        change(*arguments, **options)
        return list(harness.book.dirty_trade_ids), harness.is_urgent

    assert get_dirty_trades(harness.decide_and_apply, long()) == (["T1", "T2"], True)
    assert get_dirty_trades(harness.decide_and_apply, long()) == (["T3"], False)
    assert get_dirty_trades(harness.acknowledge_orders, 3) == (["T2"], False)
    assert get_dirty_trades(harness.change, close=[("SOL", "T2")])[0] == ["T2"]
    harness.place([sl(90), tp()])
    assert get_dirty_trades(harness.end_order, 7)[0] == []
    assert get_dirty_trades(harness.end_order, 6)[0] == ["T1", "T2", "T3"]
    assert get_dirty_trades(harness.apply_fill, -1, "0.5")[0] == ["T1"]
    harness.end_order(2)
    assert get_dirty_trades(harness.end_order, 3)[0] == []


def test_only_the_latest_finished_orders_are_remembered():
    harness = create_long_harness()
    for number in range(1999):
        old = Order(make_cloid(number), "SOL", "bot", Role.EXIT, -1, dec(1), dec(1), 0)
        harness.account.finished[old.cloid], old.oid = old, 5000 + number if number % 2 else None
    harness.account.cloid_of |= {1: "one", 5997: make_cloid(997), 5999: make_cloid(999)}
    harness.account.finished.pop(harness[0].cloid)
    harness.end_order(1)
    assert len(harness.account.finished) == 2000
    harness.decide_and_apply([sell()])
    harness.end_order(2)
    assert (len(harness.account.finished), next(iter(harness.account.finished))) == (
        1001,
        make_cloid(1000),
    )
    assert sorted(harness.account.cloid_of) == [1, 101]


def test_an_adopted_position_is_no_entry_and_brings_its_stop():
    harness = RiskHarness()
    harness.place([with_cloid(5, buy()), sl()])
    harness.fill_order(1)
    harness.apply_fill(1, 2)
    adopted, other = (
        create_held_trade(f"T{n}", "SOL", "owner", 1, dec(90), NOW_MS) for n in (2, 3)
    )
    for trade in (adopted, other):
        trade.lots, trade.filled, trade.cost_usd = [Lot(dec(1), dec(90))], dec(1), dec(100)
    stop = Order(
        make_cloid(5), "SOL", "owner", Role.STOP, -1, dec(2), dec(80), 0, trigger_px=dec(92)
    )
    stop.oid, stop.status = 77, Status.OPEN
    harness.change(trades=[adopted, other], orders=[stop])
    assert (
        harness.account.external_positions,
        harness.account.total.day_trades,
        harness.book.agent,
    ) == (
        {},
        1,
        "owner",
    )
    assert (harness.describe_lots(2), harness.describe_lots(3), harness.account.cloid_of[77]) == (
        ["1@92"],
        ["1@92"],
        make_cloid(5),
    )
    assert (make_cloid(5) in harness.account.finished, harness.account.trades_made) == (False, 3)


def test_funding_is_shared_by_size_with_external_quantities():
    harness = create_long_harness().place(long(2))
    harness.apply_fill(1, 1)
    for _ in range(2):
        harness.apply_event(events.Funded("f", 7, "SOL", dec(-2)))
    assert [trade.funding_usd for trade in harness.account.iterate_trades()] == [-1, -2]
    assert (harness.book.raw_usd, harness.account.cash_usd, harness.account.booked["f"]) == (
        -273,
        596,
        7,
    )
    for harness in (RiskHarness(), create_resting_harness()):
        harness.apply_event(events.Funded("f", 7, "SOL", dec(3)))
        assert harness.account.cash_usd == 1003
    harness = create_short_harness()
    harness.apply_fill(-1, 1)
    harness.apply_event(events.Funded("f", 7, "SOL", dec(4)))
    assert harness.get_trade().funding_usd == 2
    harness.account.positions.clear()
    harness.apply_event(events.Funded("f", 7, "SOL", dec(4)))
    assert harness.get_trade().funding_usd == 6


def test_a_transfer_scales_the_peak():
    harness = RiskHarness()
    harness.apply_event(events.Transferred("t", 7, dec(400), equity_before_usd=dec(800)))
    assert (harness.account.peak_usd, harness.account.cash_usd, harness.account.booked) == (
        1500,
        1400,
        {"t": 7},
    )


@pytest.mark.parametrize(
    ("peak", "before", "after", "scaled"),
    [(9, 0, 5, 5), (0, 4, 5, 5), (9, 0, -5, 0), (9, 4, -1, 0), (1, "0.3", "0.1", "0.33333333")],
)
def test_the_scaled_peak_of_an_empty_or_tiny_account(peak, before, after, scaled):
    assert scale_peak_usd(dec(peak), dec(before), dec(after)) == dec(scaled)


def test_a_read_raises_the_peak_and_prunes_older_transaction_ids():
    harness = RiskHarness()
    harness.account.booked = {"a": 9, "b": 10}
    for equity, from_ms in ((2000, 10), (1500, 5), (1800, 0)):
        harness.apply_event(events.Valued(dec(equity), from_ms))
    account = harness.account
    assert (account.peak_usd, account.deepest_drawdown_pct, account.locked) == (2000, 25, False)
    assert (account.booked, account.booked_from_ms) == ({"b": 10}, 10)


def test_a_rebase_closes_vanished_quantities_at_the_mark_and_notes_new_positions():
    harness = create_long_harness(2).place(ltc(*long()))
    positions, marks = {"SOL": dec("0.5"), "BTC": dec(3)}, {"SOL": dec(98)}
    booked = {"old": 5, "new": NOW_MS + 1}
    harness.apply_event(
        events.Rebased("", "unified", dec(7), dec(8), positions, marks, NOW_MS + 1, booked)
    )
    account = harness.account
    assert (account.mode, account.cash_usd, account.peak_usd) == ("unified", 7, 8)
    assert (account.positions, account.external_positions) == (
        positions,
        {"BTC": ExternalPosition(3)},
    )
    assert (account.booked, get_decay_usd(account.total)) == ({"new": NOW_MS + 1}, 103)
    assert [result.pnl_usd for result in harness.results] == [-100, -100, -3]


def test_native_algo_orders_nonces_and_the_chosen_cap_are_stored():
    harness = create_long_harness()
    harness.apply_event(events.AlgoOrderChanged("SOL", 7, is_twap=True))
    harness.apply_event(events.AlgoOrderChanged("SOL", 8))
    for _ in range(2):
        harness.apply_event(events.AlgoOrderChanged("SOL", 8, is_gone=True))
    harness.change(cancel_algo_markets=["SOL"])
    assert harness.book.algo_orders == {7: NativeAlgoOrder(is_twap=True, cancel_requested=True)}
    harness.apply_event(events.Signed({}, 55, 0))
    harness.apply_event(events.CapChosen("bot", dec(60)))
    account = harness.account
    assert (account.last_nonce, account.chosen_cap_usd, account.cap_chosen_ms) == (55, 60, NOW_MS)
    harness.apply_event(events.Decided("door", None, "1", harness.ask([offer(110)]).changes))
    assert account.orders_made == 3
    with pytest.raises(AssertionError, match="unreachable, but got: 'news'"):
        harness.apply_event("news")


def test_a_close_releases_its_share_of_the_margin():
    harness = create_long_harness(4)
    harness.fill_order(1, 3)
    assert harness.book.raw_usd == -90


def test_one_urgent_report_makes_its_whole_event_urgent():
    harness = create_long_harness()
    harness.decide_and_apply([tp(), tp(120)])
    report_event = [(harness[2].cloid, Status.UNKNOWN), (harness[3].cloid, Status.OPEN)]
    harness.apply_event(events.Reported([events.Report("SOL", *item) for item in report_event]))
    assert harness.is_urgent
