"""The entry that a held trigger becomes when it fires."""

from gateway.execution import managed_triggers
from gateway.execution.entry_manager import EntryProgress
from gateway.model.held_order import ManagedTerms
from tests.execution.harness import build_intent, build_ladder
from tests.risk.harness import SOL, RiskHarness, dec, sl, tp
from tests.support.wire_orders import MANAGE

BUY_TRIGGER = sl(105, 2, is_buy=True) | {"r": False}
SELL_TRIGGER = sl(95, 2) | {"r": False}


def hold_entry(*wires, **options):
    harness = RiskHarness(MANAGE)
    harness.decide_and_apply(list(wires), **options)
    (entry,) = harness.account.trigger_entries.values()
    return harness.account, entry


def test_a_fired_entry_has_the_tightest_stop_and_the_ladder():
    wires = BUY_TRIGGER, sl(99, 2), sl(100, 2), tp(110, "0.5"), tp(120, "1.5")
    _, entry = hold_entry(*wires, trigger_terms=ManagedTerms("E1", dec(9)))
    ladder = build_ladder((110, 25), (120, 75))
    expected = build_intent(1, 100, "117.5", risk=9, ladder=ladder, can_chase=True)
    assert managed_triggers.build_fired_intent(entry, SOL) == expected


def test_a_fired_entry_keeps_a_fixed_size():
    wires = SELL_TRIGGER, sl(101, 2, is_buy=True), sl(100, 2, is_buy=True), tp(80, 0, is_buy=True)
    _, entry = hold_entry(*wires, trigger_terms=ManagedTerms("E1", has_fixed_size=True))
    expected = build_intent(-1, 100, 80, size=2, can_chase=True)
    assert managed_triggers.build_fired_intent(entry, SOL) == expected
    detail = "a trigger entry: it is checked and sent when the mark falls to 95"
    expected = EntryProgress("E1", "resting", "SOL", "short", [], 2, 95, 100, 80, 0, detail)
    assert managed_triggers.get_trigger_progress(entry, SOL) == expected


def test_a_bots_bare_trigger_is_listed_by_its_oid():
    account, entry = hold_entry(BUY_TRIGGER)
    assert managed_triggers.build_fired_intent(entry, SOL) == build_intent(
        stop=None, can_chase=True
    )
    assert managed_triggers.get_entry_name(entry) == str(entry.orders[0].oid)
    queries = ("bot", None), ("bot", "SOL"), ("bot", "LTC"), ("other", None)
    found = [managed_triggers.list_trigger_entries(account, *query) for query in queries]
    assert found == [[entry], [entry], [], []]
