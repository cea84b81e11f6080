"""The stored form of a running entry."""

import msgspec
import pytest

from gateway.execution.entry_executor import ChildOrder, EntryExecutor, ExecutionParameters
from gateway.execution.entry_records import (
    MAX_OVERDUE_MS,
    UnfinishedEntry,
    build_record,
    restore_twap,
)
from gateway.model.request import Slice
from tests.execution.harness import TRACE, build_intent, build_ladder, create_preview_client
from tests.risk.harness import NOW_MS, RiskHarness, create_resting_harness, dec, long, round_trip


def create_twap():
    harness = RiskHarness().place(long(), slice=Slice("E1")).place(long(), slice=Slice("E2"))
    client = create_preview_client(harness.place(long()))
    client.channel, client.trace = "mcp", TRACE
    ladder = build_ladder((110, 50), (120, 50))
    intent = build_intent(target=115, risk=20, size=3, ladder=ladder, can_chase=True)
    parameters, exits = ExecutionParameters(False, 3, 60), {"trailing_pct": dec(2)}
    executor = EntryExecutor("E1", client, intent, parameters, exits, is_approved=True)
    executor.budget_usd, executor.max_size = dec(19), dec("2.9")
    executor.next_slice, executor.next_slice_ms = 1, NOW_MS
    executor.children = [executor.build_child("T1")]
    return harness, executor


def test_a_twap_is_restored_with_every_field_and_its_own_trades():
    harness, executor = create_twap()
    record = round_trip(build_record(executor), UnfinishedEntry)
    assert msgspec.structs.astuple(record)[:4] == ("E1", "bot", "SOL", None)
    harness.advance_clock(MAX_OVERDUE_MS)
    restored = restore_twap(record, create_preview_client(harness))
    assert (restored.client.channel, restored.client.trace) == ("mcp", TRACE)
    restored.client, restored.stop_event = executor.client, executor.stop_event
    assert restored == executor


@pytest.mark.parametrize(
    "cause", ["stopped", "unstarted", "overdue", "unlisted", "closed", "reduced"]
)
def test_a_twap_is_not_restored_if(cause):
    harness, executor = create_twap()
    match cause:
        case "stopped":
            executor.stop_event.set()
        case "unstarted":
            executor.next_slice = 0
        case "overdue":
            harness.advance_clock(MAX_OVERDUE_MS + 1)
        case "unlisted":
            del harness.state.markets.by_name["SOL"]
        case "closed":
            harness = RiskHarness()
        case "reduced":
            harness.get_trade().ended_slices = harness.get_trade(2)
    assert restore_twap(build_record(executor), create_preview_client(harness)) is None


def test_a_record_names_the_order_that_is_working():
    (_, executor), order = create_twap(), create_resting_harness()[0]
    executor.children.append(ChildOrder(order, None, dec(1)))
    assert build_record(executor).waiting_order == order.cloid
