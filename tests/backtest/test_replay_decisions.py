"""A bot trades through the real order engine, and its ledger is then replayed over candles."""

from decimal import Decimal

import pytest

from gateway.backtest.decision_reader import load_from_decisions
from gateway.backtest.policy_comparison import compare_policies
from gateway.marketdata.history import ReplaySeries
from gateway.model.candle import Candle
from gateway.reports.search import Query
from gateway.reports.trades import iterate_closed_trades
from tests.oms import test_spot
from tests.reports.harness import store_rows
from tests.support.harness import engine_scenario
from tests.support.wire_orders import build_policy, buy, long_bracket, orders, sell, stop, target

BAR_MS = 10_000


def record_ledger(tmp_path, steps, channel="exchange"):
    """Each step is a price, and what the bot sends just before the bar at that price ends."""
    rows, candles = [], []

    @engine_scenario()
    async def trade(harness):
        for price, action in steps:
            await harness.wait((BAR_MS - harness.clock() % BAR_MS) / 1000)
            opened, closed = candles[-1].close if candles else Decimal(price), Decimal(price)
            extremes = max(opened, closed), min(opened, closed)
            candles.append(Candle(harness.clock() // BAR_MS * BAR_MS, opened, *extremes, closed))
            await harness.move_price(price)
            if action:
                await harness.send(
                    action(harness) if callable(action) else orders(*action), channel=channel
                )
        rows.extend(harness.ledger.rows)

    trade()
    ledger_reader = store_rows(tmp_path / "home", rows)
    return ledger_reader, [ReplaySeries("ETH", candles)]


def replay_ledger(ledger_reader, series, *policies, query=None):
    policies_by_name = {str(index): build_policy(keys) for index, keys in enumerate(policies)}
    return compare_policies(
        load_from_decisions(ledger_reader, query or Query()), series, policies_by_name
    ).outcomes


@pytest.mark.parametrize("policy", [{}, test_spot.BUDGETS], ids=["refused", "accepted"])
def test_spot_orders_are_counted_as_skipped(tmp_path, policy):
    rows = []

    @engine_scenario(policy)
    async def trade(harness):
        await test_spot.prepare(harness)
        await harness.send(orders(test_spot.buy(20)))
        assert bool(test_spot.get_holding(harness)) == bool(policy)
        await harness.send(orders(*long_bracket("0.2")))
        rows.extend(harness.ledger.rows)

    trade()
    script = load_from_decisions(store_rows(tmp_path / "home", rows), Query())
    assert script.skipped == {"spot or outcome order": 1}
    assert [call.market for call in script.calls] == ["ETH"]


def summarize_trades(outcome):
    return [
        tuple(map(float, (trade.size, trade.entry_px, trade.exit_px))) for trade in outcome.trades
    ]


def test_the_same_policy_makes_the_same_trades_with_the_bots_own_stops_and_exits(tmp_path):
    steps = [
        (3000, long_bracket("0.2")),
        (3040, [stop(3020, "0.2")]),
        (3000, long_bracket("0.1")),
        (3030, [sell("0.1", 2900) | {"r": True}]),
        (3060, None),
        (3060, None),
    ]
    (same,) = replay_ledger(*record_ledger(tmp_path, steps), {})
    assert summarize_trades(same) == [(0.2, 3000.1, 3019.9), (0.1, 3000.1, 3029.9)]
    assert (same.refused, same.closed_at_end) == ({}, 0)


@pytest.mark.parametrize(("channel", "price"), [("exchange", 3150), ("v1", "3001.5")])
def test_a_market_entry_keeps_its_planned_risk(tmp_path, channel, price):
    steps = [(3000, long_bracket("0.2", price=price)), (3000, None), (2900, None), (2900, None)]
    ledger_reader, series = record_ledger(tmp_path, steps, channel)
    (original,), (replayed,) = (
        iterate_closed_trades(ledger_reader, Query()),
        replay_ledger(ledger_reader, series, {})[0].trades,
    )
    assert (replayed.planned_risk_usd, replayed.r) == (original.planned_risk_usd, original.r)


def test_a_cancelled_entry_stays_cancelled(tmp_path):
    def cancel(harness):
        entry = next(order for order in harness.open if not order.reduce_only)
        return {"type": "cancel", "cancels": [{"a": 1, "o": entry.oid}]}

    resting = [
        buy("0.1", 2980) | {"t": {"limit": {"tif": "Gtc"}}},
        stop(2940, "0.1"),
        target(3100, "0.1"),
    ]
    steps = [(3000, resting), (3000, cancel), (3000, None), (2960, None), (2960, None)]
    (same,) = replay_ledger(*record_ledger(tmp_path, steps), {})
    assert (same.accepted, same.trades) == (1, [])


def test_a_looser_policy_takes_what_was_refused_and_a_tighter_one_refuses_more(tmp_path):
    steps = [
        (3000, long_bracket("0.2")),
        (3000, long_bracket("1")),
        (3000, None),
        (2900, None),
        (2900, None),
    ]
    policies = {}, {"max_risk_per_trade_usd": 80}, {"max_risk_per_trade_usd": 5}
    same, looser, tighter = replay_ledger(*record_ledger(tmp_path, steps), *policies)
    assert [outcome.refused.get("trade_risk_cap") for outcome in (same, looser, tighter)] == [
        1,
        None,
        2,
    ]
    assert sorted(summarize_trades(looser)) == [(0.2, 3000.1, 2939.9), (1, 3000.1, 2939.9)]
    assert same.saved_usd == round(same.total.pnl_usd - looser.total.pnl_usd, 2)
    assert abs(tighter.saved_usd + looser.total.pnl_usd) <= Decimal("0.01")
