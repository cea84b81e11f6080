"""Fills and transfers that the reducer marks for the owner or for a later read."""

import pytest

from gateway.model import events
from gateway.portfolio.reducer import Reducer
from tests.risk.harness import NOW_MS, bid, create_long_harness, create_resting_harness, dec, sl


@pytest.mark.parametrize(("price", "is_past_stop"), [(95, True), ("95.5", False)])
def test_a_fill_at_or_past_its_stop_raises_an_alert(price, is_past_stop):
    harness = create_resting_harness(size=2)
    reducer, figures = Reducer(harness.account, NOW_MS), map(dec, (2, price, 0, 0))
    reducer.apply_event(events.Filled("fill", NOW_MS, "SOL", 1, *figures, harness[0].cloid))
    text = "T1 filled 2 SOL at 95, past its stop at 95; it is closed once the mark is past it too"
    assert reducer.updaters["SOL"].alerts == [("filled_past_stop", text)] * is_past_stop


def test_a_liquidation_is_the_cause_of_its_close():
    harness = create_long_harness()
    harness.apply_fill(-1, 1, 91, is_liquidation=True)
    assert harness.results[0].cause == "liquidation"


def test_provisional_debits_add_up_and_only_a_new_one_sets_the_time():
    harness, observed = create_long_harness(), []
    for index, change_usd in enumerate(("0.5", 3, 0, -1)):
        harness.advance_clock(1)
        fields = {"equity_before_usd": dec(1000), "provisional_change_usd": dec(change_usd)}
        harness.apply_event(events.Transferred(str(index), NOW_MS, -dec(change_usd), **fields))
        account = harness.account
        observed.append((account.provisional_debit_usd, account.provisional_debit_ms - NOW_MS))
    assert observed == [(0.5, 1), (3.5, 2), (3.5, 2), (2.5, 2)]


@pytest.mark.parametrize(("stop_size", "expected"), [(2, 97), ("1.99", 95)])
def test_a_shared_stop_binds_a_fill_that_is_reported_and_not_yet_booked(stop_size, expected):
    harness = create_long_harness().place([bid(98), sl(95)])
    harness.end_order(2, final_size=1)
    harness.place([sl(97, stop_size)])
    assert harness.get_trade(2).stop_px == expected
