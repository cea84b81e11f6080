"""The books of spot pairs and outcomes: holdings, realised PnL, budgets and valuation."""

import pytest
from msgspec.structs import replace

from gateway.common.clock import DAY_MS
from gateway.model import events
from gateway.model.account import CLOCK_SLACK_MS, RecentBuy, get_latest_cloid
from gateway.model.holding import Holding, SpotStop, list_pending_spot_orders, list_spot_buys
from gateway.model.order import Status
from gateway.model.request import Trace
from gateway.portfolio.exposure import get_exposure_headroom_usd, get_gross_exposure_usd
from gateway.portfolio.spot_budget import BudgetUsage, get_budget_usage, get_tighter_budget
from tests.risk.harness import NOW_MS, dec, long
from tests.risk.spot_harness import OUTCOME, SpotHarness, buy, sell
from tests.support.wire_orders import build_policy, make_cloid, with_cloid

TRACE = Trace("run")


def list_reductions(harness):
    return [
        (result.trade, result.market, result.agent, result.size, result.pnl_usd, result.cause)
        for result in harness.results
        if isinstance(result, events.Reduced)
    ]


def test_buys_add_up_at_their_cost_with_fees():
    harness = SpotHarness()
    first = harness.send_order(buy(4), trace=TRACE)
    assert harness.get_holding() == Holding("T1", "@7", "bot", NOW_MS, TRACE)
    assert harness.account.spot_positions["@7"].last_px == 10
    harness.fill_spot_order(first, fee=5, fee_size="0.5")
    harness.advance_clock(1000)
    harness.fill_spot_order(harness.send_order(buy(6)), price=9, fee=2)
    expected = Holding("T1", "@7", "bot", NOW_MS, TRACE, dec("9.5"), dec(96), dec(7))
    position, account = harness.account.spot_positions["@7"], harness.account
    assert position.holdings == {"bot": expected}
    assert (position.last_px, position.lot, position.bought_ms) == (9, 1, NOW_MS + 1000)
    assert (account.cash_usd, account.trades_made, account.orders_made) == (904, 2, 2)
    assert (position.orders, len(account.finished)) == ({}, 2)
    assert [usage.day_trades for usage in account.get_usages("bot")] == [2, 2]


def test_sales_realise_the_average_cost_and_end_the_trade():
    harness = SpotHarness()
    harness.fill_spot_order(harness.send_order(buy(10), trace=TRACE), fee=10)
    harness.fill_spot_order(harness.send_order(sell(4)), price=12, fee=2)
    assert list_reductions(harness) == [("T1", "@7", "bot", 4, 2, "exit")]
    assert harness.results[0].price == 12
    holding = harness.get_holding()
    assert (holding.size, holding.cost_usd, holding.fees_usd) == (6, 66, 6)
    assert harness.account.total.losses.get_weight_usd(NOW_MS, 60_000) == 0
    harness.advance_clock(5)
    harness.fill_spot_order(harness.send_order(sell(6)), price=9, fee=3)
    assert list_reductions(harness) == [("T1", "@7", "bot", 6, -15, "exit")]
    ended = harness.results[1]
    trade = ended.trade
    assert (trade.id, trade.market, trade.agent, trade.side) == ("T1", "@7", "bot", 1)
    assert (trade.filled, trade.cost_usd, trade.proceeds_usd) == (10, 100, 102)
    assert (trade.entry_fees_usd, trade.exit_fees_usd, ended.pnl_usd) == (10, 5, -13)
    assert (trade.limit_px, trade.trace, trade.opened_ms) == (11, TRACE, NOW_MS)
    assert (harness.account.spot_positions, harness.account.cash_usd) == ({}, 987)
    for usage in harness.account.get_usages("bot"):
        assert (usage.day_pnl_usd, usage.week_pnl_usd, usage.streak.length) == (-13, -13, 1)
        assert usage.losses.get_weight_usd(harness.now_ms, 60_000) == 15


def test_a_loss_that_is_booked_late_decays_from_its_fill():
    harness = SpotHarness().buy_tokens(10)
    sale = harness.send_order(sell(10))
    harness.advance_clock(30_000 + CLOCK_SLACK_MS)
    details = events.SpotFill(dec(10), "bot")
    harness.fill_order(sale.cloid, price=dec("9.95"), spot=details, time_ms=NOW_MS)
    assert harness.account.total.losses.get_weight_usd(harness.now_ms, 60_000) == dec("0.25")


def test_dust_ends_its_trade_and_joins_the_next():
    harness = SpotHarness()
    harness.fill_spot_order(harness.send_order(buy(5), trace=TRACE), fee=5, fee_size="0.5")
    harness.change(spot_stops=[SpotStop("@7", "bot", dec(8))])
    harness.fill_spot_order(harness.send_order(sell(3)))
    assert not harness.get_holding().is_dust
    harness.set_mark(11, "@7")
    harness.fill_spot_order(harness.send_order(sell(1)))
    dust = harness.get_holding()
    assert (dust.size, dust.is_dust, dust.sold, dust.stop_px) == (dec("0.5"), True, None, None)
    harness.advance_clock(1000)
    harness.buy_tokens(2)
    assert (dust.id, dust.opened_ms, dust.trace, dust.is_dust) == ("T2", NOW_MS + 1000, None, False)


def test_a_sale_of_dust_counts_and_reports_no_trade():
    harness = SpotHarness().buy_tokens(1)
    harness.get_holding().is_dust = True
    harness.sell_externally(1, 7)
    assert (harness.results, harness.account.total.day_pnl_usd) == ([], -3)


def test_a_stop_outlives_its_trade_while_a_buy_rests():
    harness = SpotHarness().buy_tokens().buy_tokens(agent="other")
    harness.send_order(buy(2, 9, "Gtc"))
    for agent in ("bot", "other"):
        harness.get_holding(agent).size += dec("0.5")
        harness.change(spot_stops=[SpotStop("@7", agent, dec(8)), SpotStop("@7", agent, dec(7))])
        harness.fill_spot_order(harness.send_order(sell(5), agent=agent))
    assert [harness.get_holding(agent).stop_px for agent in ("bot", "other")] == [8, None]


@pytest.mark.parametrize(("is_settlement", "cause"), [(True, "settlement"), (False, "outside")])
def test_an_external_sale_is_shared_among_the_agents_with_its_fee(is_settlement, cause):
    harness = SpotHarness().buy_tokens(2).buy_tokens(6, agent="other").buy_tokens(4, agent="third")
    harness.sell_externally(5, 12, fee=10, is_settlement=is_settlement)
    expected = [("T1", "@7", "bot", 2, 0, cause), ("T2", "@7", "other", 3, 0, cause)]
    assert list_reductions(harness) == expected
    holdings = harness.account.spot_positions["@7"].holdings
    assert {agent: holding.size for agent, holding in holdings.items()} == {"other": 3, "third": 4}


def test_an_agents_sale_takes_only_its_own_holding():
    harness = SpotHarness().buy_tokens(2).buy_tokens(6, agent="other")
    harness.fill_spot_order(harness.send_order(sell(4), agent="other"))
    assert [harness.get_holding(agent).size for agent in ("bot", "other")] == [2, 2]


def test_a_buy_without_its_record_opens_a_trade_of_its_own():
    harness = SpotHarness().buy_tokens(agent="other")
    harness.apply_fill(1, 4, "0.5", market="#10", spot=events.SpotFill(dec(4), "bot"))
    expected = Holding("T2", "#10", "bot", NOW_MS, size=dec(4), cost_usd=dec(2))
    assert (harness.get_holding(market=OUTCOME), harness.account.trades_made) == (expected, 2)


@pytest.mark.parametrize("cause", ["guardian", "stop"])
def test_the_gateways_own_sale_names_its_cause(cause):
    harness = SpotHarness().buy_tokens().buy_tokens(agent="other")
    sale, holding = harness.send_order(sell(2)), harness.get_holding()
    sale.is_repair, holding.failures, holding.stop_px = True, 2, dec(8)
    if cause == "stop":
        harness.change(spot_stops=[SpotStop("@7", "bot", dec(8), is_triggered=True)])
    else:
        harness.change(close=[("@7", "T1"), ("#10", "T9")])
    assert (holding.close_cause, holding.failures) == (cause, 0)
    assert holding.stop_px == (None if cause == "stop" else 8)
    assert harness.get_holding("other").close_cause is None
    harness.fill_spot_order(sale)
    assert harness.results[0].cause == cause


def test_an_order_is_reserved_until_its_final_size_is_booked():
    harness = SpotHarness()
    order, positions = harness.send_order(buy(10, 9, "Gtc")), harness.account.spot_positions
    assert list_pending_spot_orders(positions) == []
    harness.advance_clock(7)
    harness.request_cancel(order.cloid)
    harness.advance_clock(7)
    harness.request_cancel(order.cloid)
    assert (order.cancel_requested_ms, list_pending_spot_orders(positions)) == (NOW_MS + 7, [order])
    harness.fill_spot_order(order, 1)
    assert (order.status, order.changed_ms) == (Status.OPEN, NOW_MS + 14)
    harness.advance_clock(7)
    harness.end_order(order.cloid, final_size=4)
    harness.end_order(order.cloid, final_size=6)
    assert (order.changed_ms, positions["@7"].get_pending_cost_usd()) == (NOW_MS + 21, 27)
    harness.fill_spot_order(order, 3)
    assert (positions["@7"].orders, harness.account.total.day_trades) == ({}, 1)


def test_reports_move_an_order_through_its_statuses():
    harness = SpotHarness()
    immediate, resting = harness.decide_and_apply([buy(2), buy(2, 9, "Gtc")]).placed.values()
    harness.report_status(resting.cloid, Status.UNKNOWN)
    assert list_pending_spot_orders(harness.account.spot_positions) == [immediate, resting]
    assert resting.status is Status.UNKNOWN
    harness.advance_clock(7)
    harness.acknowledge_orders(immediate.cloid, resting.cloid)
    assert (immediate.status, resting.status) == (Status.SENT, Status.OPEN)
    assert (immediate.changed_ms, resting.changed_ms) == (NOW_MS, NOW_MS + 7)
    harness.end_order(immediate.cloid, final_size=5)
    assert immediate.final_size == 2


@pytest.mark.parametrize("elapsed_ms", [0, DAY_MS])
def test_a_buy_that_never_fills_is_not_a_trade_of_its_day(elapsed_ms):
    harness = SpotHarness()
    order = harness.send_order(buy(5, 9, "Gtc"))
    harness.advance_clock(elapsed_ms)
    harness.buy_tokens()
    harness.end_order(order.cloid, error="rejected")
    assert [usage.day_trades for usage in harness.account.get_usages("bot")] == [1, 1]
    assert (order.error, harness.get_holding().failures) == ("rejected", 0)


def test_rejected_sales_are_counted_until_one_fills():
    harness = SpotHarness().buy_tokens()
    harness.advance_clock(7)
    for error in ("no match", None, "no match"):
        harness.end_order(harness.send_order(sell(2)).cloid, error=error)
    holding = harness.get_holding()
    assert (holding.failures, holding.failed_ms) == (2, NOW_MS + 7)
    assert harness.account.total.day_trades == 1
    harness.fill_spot_order(harness.send_order(sell(2)))
    assert holding.failures == 0


def test_orders_are_listed_and_reserved_by_agent_and_side():
    harness = SpotHarness().buy_tokens().buy_tokens(agent="other")
    bid = harness.send_order(buy(2, 9, "Gtc"))
    harness.send_order(buy(3, 8, "Gtc"), agent="other")
    harness.send_order(sell(2, 11, "Gtc"))
    harness.send_order(sell(1, 11, "Gtc"), agent="other")
    harness.place(long())
    positions = harness.account.spot_positions
    position = positions["@7"]
    assert [position.get_pending_cost_usd(agent) for agent in ("bot", None)] == [18, 42]
    assert [position.get_free_size(agent) for agent in ("bot", "other", "third")] == [3, 4, 0]
    assert (list_spot_buys(positions, "bot"), harness.state.count_open_orders()) == ([bid], 5)


def test_a_sale_is_found_by_its_callers_cloid_once_the_exchange_has_it():
    harness, cloid = SpotHarness().buy_tokens(), make_cloid(1)
    sale = harness.decide_and_apply([with_cloid(1, sell(2, 11, "Gtc"))]).placed[0]
    harness.send_order(with_cloid(2, sell(2, 11, "Gtc")))
    assert (sale.aliases, get_latest_cloid(harness.account, cloid)) == ((cloid,), cloid)
    harness.acknowledge_orders(sale.cloid)
    assert get_latest_cloid(harness.account, cloid) == sale.cloid != cloid


def test_a_budget_counts_its_own_kind_and_scope():
    harness = SpotHarness().buy_tokens().buy_tokens(3, agent="other").buy_tokens(20, "0.5", OUTCOME)
    harness.send_order(buy(2, 9, "Gtc"))
    harness.send_order(buy(2, 8, "Gtc"), agent="other")
    harness.realize_loss(4, agent="other")
    policy, account = harness.policy, harness.account
    usages = [
        get_budget_usage(policy, account, kind, agent, NOW_MS)
        for kind, agent in (("spot", None), ("spot", "bot"), ("spot", "new"), ("outcomes", None))
    ]
    assert usages == [
        BudgetUsage("spot", 200, 4, 114),
        BudgetUsage("spot", 200, 0, 68),
        BudgetUsage("spot", 200, 0, 0),
        BudgetUsage("outcomes", 50, 4, 10),
    ]
    assert (usages[0].headroom_usd, replace(usages[0], limit_usd=dec(9)).headroom_usd) == (82, 0)
    assert get_budget_usage(build_policy(), account, "spot", None, NOW_MS).limit_usd == 0
    own_policy = build_policy({"spot": {"max_cost_usd": 100}})
    assert get_tighter_budget(policy, policy, account, "spot", "bot", NOW_MS) == usages[0]
    assert get_tighter_budget(policy, own_policy, account, "spot", "bot", NOW_MS).headroom_usd == 32


@pytest.mark.parametrize(
    ("mode", "expected_usd"), [("unified", (882, 138, 1902)), ("standard", (900, 0, 1800))]
)
def test_holdings_are_equity_and_not_collateral(mode, expected_usd):
    harness = SpotHarness(mode=mode).buy_tokens(10)
    harness.send_order(buy(2, 9, "Gtc"))
    harness.set_mark(12, "@7")
    state = harness.state
    assert state.get_equity_usd() == 1020
    headroom_usd = get_exposure_headroom_usd(harness.policy, state)
    assert (state.get_collateral_usd(), get_gross_exposure_usd(state), headroom_usd) == expected_usd


def test_a_buy_shows_no_gain_until_a_later_quote():
    harness = SpotHarness().buy_tokens(10)
    buys = [RecentBuy(dec(4), dec(8), NOW_MS), RecentBuy(dec(2), dec(11), NOW_MS)]
    harness.health.recent_spot_buys["@7"] = buys
    assert harness.state.get_holdings_usd() == 92
    buys.append(RecentBuy(dec(9), dec(5), NOW_MS))
    assert harness.state.get_holdings_usd() == 72
    harness.advance_clock(1)
    assert harness.state.get_holdings_usd() == 100
    harness.apply_event(events.Valued(dec(1000), 0, spot_marks={"@7": dec(7)}))
    del harness.state.markets.quotes["@7"]
    assert harness.state.get_holdings_usd() == 70
