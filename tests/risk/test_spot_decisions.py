"""The exact decisions on spot buys and sales, and the gateway's own maintenance of holdings."""

import pytest
from msgspec.structs import replace

from gateway.model.account import EntryCutoff
from gateway.model.changes import Changes
from gateway.model.holding import SpotStop
from gateway.model.order import Status
from gateway.model.request import Trace
from gateway.risk import allowance
from gateway.risk.spot_maintenance import list_unsold_markets, plan_spot_maintenance
from gateway.risk.spot_sales import FILL_WAIT_MS, get_market_sale_px, get_sellable_size
from tests.risk.harness import NOW_MS, build_refusal, dec, long, sl, tp
from tests.risk.spot_harness import OUTCOME, PAIR, SpotHarness, buy, sell
from tests.risk.text import format_changes
from tests.support.wire_orders import cancel_action, make_cloid, modify_action, with_cloid

SALE = "#1 exit sell 5@9 Ioc market=@7"


def build_stop(level):
    return sl(level) | {"a": PAIR.asset}


def describe_maintenance(harness):
    plan = plan_spot_maintenance(
        harness.state, harness.state.markets.spot_by_name["@7"], harness.now_ms
    )
    return format_changes(plan.changes, harness.now_ms) + plan.reasons


def test_a_buy_is_clamped_to_the_band_and_risks_its_whole_cost():
    harness, wires = SpotHarness(), [with_cloid(1, buy(4, 11)), build_stop(8), buy(2, 9, "Gtc")]
    options = {"managed": True, "trace": Trace("run"), "own": {"loss_decay_minutes": 90}}
    assert harness.describe_decision(wires, **options) == [
        f"c1 entry buy 4@10.05 Ioc T1 market=@7 placed_ms={NOW_MS}",
        f"#1 entry buy 2@9 Gtc T2 market=@7 placed_ms={NOW_MS}",
        "send c1 na",
        "send #1 na",
        "entry price 11 clamped to 10.05",
    ]
    changes = harness.ask(wires, **options).changes
    trade = changes.trades[0]
    assert (trade.entry, trade.trace, trade.opened_ms) == (make_cloid(1), Trace("run"), NOW_MS)
    assert (trade.risk_usd, changes.loss_memory_ms) == (dec("40.2"), 5_400_000)
    assert changes.spot_stops == [SpotStop("@7", "bot", dec(8))]


def test_the_budget_counts_the_batch_recent_losses_and_only_its_own_kind():
    harness = SpotHarness().buy_tokens(10)
    harness.realize_loss(5)
    others = [buy(40, "0.5", market=OUTCOME), buy(3)]
    assert harness.get_refusal([*others, buy(7, "9.285", "Gtc")]) is None
    assert harness.get_refusal([buy(3), buy(7)]) == build_refusal(
        "cost_cap",
        "size 7 costs up to $70.00, and `spot.max_cost_usd`, less $5.00 of recent losses, "
        "leaves $65.00; size 6 would pass",
        70,
        65,
        size=6,
    )
    assert harness.get_refusal([buy(9), buy(1)]).detail.endswith("leaves $5.00; no order fits")
    assert harness.get_refusal([buy(9), buy(1)]).would_pass == {}
    assert SpotHarness().get_refusal([buy(20)]) is None
    assert SpotHarness().get_refusal([buy(19), buy(2)]).would_pass == {"size": 1}


@pytest.mark.parametrize(
    ("keys", "own", "expected_usd"),
    [
        ({"max_position_notional_usd": 190}, None, 15),
        ({"markets": {"ABC/USDC": {"max_position_notional_usd": 190}}}, None, 15),
        ({}, {"max_position_notional_usd": 130}, 31),
    ],
)
def test_the_notional_cap_counts_holdings_at_the_mark_and_open_buys(keys, own, expected_usd):
    harness = SpotHarness(spot={"max_cost_usd": 900}, **keys).buy_tokens().buy_tokens(agent="other")
    harness.send_order(buy(3, 5, "Gtc"))
    harness.send_order(buy(2, 8, "Gtc"), agent="other")
    harness.set_mark(12, "@7")
    refusal = harness.get_refusal([buy(2, 12), buy(3, 12)], own=own)
    assert (refusal.code, refusal.limit) == ("notional_cap", expected_usd)
    assert "`max_position_notional_usd` leaves" in refusal.detail


def test_a_markets_override_applies_to_that_market_only():
    harness = SpotHarness(
        markets={"ABC/USDC": {"allowed_sides": ["short"]}}, allowed_sides=["long", "short"]
    )
    detail = "`allowed_sides` allows no long in @7"
    assert harness.get_refusal([buy(2)]) == build_refusal("side_not_allowed", detail)
    assert harness.get_refusal([buy(20, "0.5", market=OUTCOME)]) is None


@pytest.mark.parametrize(
    ("changes", "allowed", "detail"),
    [
        ({"delisted": True}, None, "@7 has settled or is delisted"),
        ({"settles_in_usdc": False}, None, "@7 is not quoted in USDC"),
        ({}, ["SOL", "LTC"], "@7 is not among the allowed markets: SOL, LTC"),
        ({}, ["SOL", "abc/usdc"], None),
    ],
)
def test_a_buy_needs_an_allowed_market(changes, allowed, detail):
    harness = SpotHarness(allowed_markets=allowed)
    harness.state.markets.update_spot([replace(PAIR, **changes)])
    assert harness.get_refusal([buy(2)]) == (detail and build_refusal("market_not_allowed", detail))


def test_the_minimum_order_is_met_at_the_mark_or_the_limit():
    harness = SpotHarness()
    assert harness.get_refusal([buy(1, 9, "Gtc")]) is None
    harness.set_mark(3, "@7")
    detail = "Order must have minimum value of 10 USDC. This one is worth $6.00"
    assert harness.get_refusal([buy(2, 3)]) == build_refusal(
        "order_too_small", detail, 6, 10, size=4
    )


def test_a_unified_buy_counts_towards_the_account_leverage():
    harness = SpotHarness(mode="unified", spot={"max_cost_usd": 5000}, max_account_leverage="0.5")
    bid = harness.send_order(buy(10, 9, "Gtc"))
    refusal = harness.get_refusal([buy(10), buy(40, "10.05")])
    assert (refusal.code, refusal.limit) == ("account_leverage_cap", dec("308.86"))
    assert "`max_account_leverage` leaves" in refusal.detail
    modify = modify_action(bid.oid, buy(60, 9, "Gtc"))
    assert harness.get_refusal(modify, own={"max_position_notional_usd": 530}).limit == 530
    assert harness.get_refusal(modify).limit == dec("499.81")
    harness.account.mode = "standard"
    assert harness.get_refusal([buy(60)]) is None


def test_a_gateway_run_stop_is_below_the_price_and_only_rises():
    harness = SpotHarness()
    detail = "the stop at 10 must be below the price of 10"
    wrong_side = build_refusal("stop_wrong_side", detail, 10, 10)
    assert harness.get_refusal([buy(2), build_stop(10)], managed=True) == wrong_side
    harness.buy_tokens().decide_and_apply([build_stop(8)], managed=True)
    assert harness.get_holding().stop_px == 8
    assert harness.get_refusal([build_stop(8)], managed=True) is None
    assert harness.get_refusal([build_stop(10)], managed=True) == wrong_side
    detail = "the stop at 7 is below the current one at 8"
    loosened = build_refusal("stop_loosened", detail, 7, 8)
    assert harness.get_refusal([build_stop(7)], managed=True) == loosened
    missing = build_refusal("no_position", "this agent holds no @7")
    assert harness.get_refusal([build_stop(8)], managed=True, agent="other") == missing
    for trigger in ({"b": True}, {"t": tp(11)["t"]}):
        assert (
            harness.get_refusal_code([build_stop(8) | trigger], managed=True)
            == "action_not_allowed"
        )


def test_an_order_needs_a_budget_and_a_listing():
    harness, own = SpotHarness(), {"spot": None}
    detail = "asset 10007 is refused until the policy sets `spot.max_cost_usd`"
    assert harness.get_refusal([sell(2)], own=own) == build_refusal("action_not_allowed", detail)
    harness.buy_tokens()
    assert harness.get_refusal([buy(2)], own=own) == build_refusal("action_not_allowed", detail)
    assert harness.get_refusal([sell(2)], own=own) is None
    unlisted = build_refusal("unknown_market", "asset 10008 is not listed")
    assert harness.ask([buy(2) | {"a": 10_008}, *long()]).refused == dict.fromkeys(
        range(3), unlisted
    )
    detail = "a reduce-only buy of ABC/USDC reduces nothing"
    assert harness.get_refusal([buy(2) | {"r": True}]) == build_refusal("no_position", detail)


def test_sales_are_cut_to_the_free_size():
    harness = SpotHarness().buy_tokens()
    wires = [sell(2, "9.00001"), sell(9) | {"r": True}, sell(1)]
    assert harness.describe_decision(wires) == [
        "#1 exit sell 2@9.0001 Ioc market=@7",
        "#2 exit sell 3@9 Ioc market=@7",
        "send #1,#2 na",
        "refuse 2: no_position",
        "size 9 cut to 3, which this agent can sell",
        "reduce-only removed: spot takes none",
    ]
    detail = "this agent holds 5 ABC/USDC, and its other sell orders cover that"
    assert harness.get_refusal(wires).detail == detail
    assert harness.describe_decision([sell(5)]) == [SALE, "send #1 na"]
    harness.send_order(sell(5, 11, "Gtc"))
    assert harness.get_refusal([sell(1)]).detail == detail
    detail = "this agent has bought no ABC/USDC, and may sell only what it bought"
    assert harness.get_refusal([sell(1)], agent="other") == build_refusal("no_position", detail)
    harness.buy_tokens(agent="other").get_holding("other").size = dec("0.5")
    harness.send_order(buy(2, 9, "Gtc"), agent="other")
    assert harness.get_refusal([sell(1)], agent="other").detail.endswith("is less than one lot")


def test_a_sale_below_the_minimum_is_refused_only_on_a_fresh_quote():
    harness = SpotHarness().buy_tokens()
    assert harness.get_refusal([sell(1)]) is None
    harness.set_mark("4.123", "@7")
    assert harness.get_refusal([sell(2, 5, "Gtc")]) is None
    detail = "Order must have minimum value of 10 USDC. 2 ABC/USDC is worth $8.25"
    assert harness.get_refusal([sell(2, 4)]) == build_refusal("order_too_small", detail, "8.25", 10)
    harness.now_ms += 15_001
    assert harness.get_refusal([sell(2, 4)]) is None


def test_an_oversized_sale_waits_briefly_for_its_own_unbooked_fill():
    harness = SpotHarness().buy_tokens().buy_tokens(agent="other")
    order = harness.send_order(buy(2))
    assert harness.get_refusal([sell(7)]) is None
    harness.end_order(order.cloid, final_size=2)
    harness.advance_clock(FILL_WAIT_MS - 1)
    assert harness.get_refusal([sell(7)]).detail.startswith("@7 is still settling")
    assert harness.get_refusal([sell(5)]) is harness.get_refusal([sell(7)], agent="other") is None
    harness.advance_clock(1)
    assert harness.get_refusal([sell(7)]) is None


def test_only_a_market_sale_spends_the_reserve():
    harness = SpotHarness().buy_tokens()
    harness.health.has_spare_weight = False
    wires = [sell(2), sell(2, 10), sell(2, 9, "Gtc")]
    assert [harness.get_refusal_code([wire]) for wire in wires] == [None, None, "exchange_reserve"]
    harness.health.has_spare_weight, harness.health.actions_left = True, dec(1)
    assert [bool(harness.get_refusal([wire])) for wire in wires] == [False, True, True]
    holding = harness.get_holding()
    holding.failures, holding.failed_ms = allowance.MAX_FAILURES - 1, NOW_MS
    assert harness.get_refusal(wires[:1]) is None
    holding.failures += 1
    harness.advance_clock(allowance.THROTTLE_INTERVAL_MS - 1)
    assert harness.get_refusal_code(wires[:1]) == "exchange_reserve"
    harness.advance_clock(1)
    assert harness.get_refusal(wires[:1]) is None


def test_a_buy_waits_only_for_its_own_unanswered_buy_or_close():
    harness = SpotHarness().buy_tokens(2).buy_tokens(agent="other")
    sale, bid = harness.send_order(sell(1, 11, "Gtc")), harness.send_order(buy(2, 9, "Gtc"))
    sale.status = Status.UNKNOWN
    assert harness.get_refusal([buy(2)]) is None
    bid.status = Status.UNKNOWN
    assert harness.get_refusal([buy(2)]).detail.startswith("an earlier @7 buy got no answer")
    assert harness.get_refusal([buy(2)], agent="other") is None
    harness.get_holding("other").close_cause = "stop"
    harness.set_mark(2, "@7")
    assert harness.get_refusal([buy(6, 2)], agent="other").detail.startswith("@7 is still")
    harness.set_mark("1.9", "@7")
    harness.send_order(buy(6, "1.9"), agent="other")
    assert harness.get_holding("other").close_cause is None
    harness.get_holding("other").close_cause = "stop"
    assert harness.get_refusal_code([buy(6, "1.9")], agent="other") == "market_busy"


def test_a_modify_cancels_first_and_frees_the_old_orders_cost():
    harness = SpotHarness()
    bid = harness.send_order(with_cloid(10, buy(20, 9, "Gtc")))
    harness.fill_spot_order(bid, 5)
    reference = make_cloid(10).upper().replace("X", "x")
    assert harness.describe_decision(modify_action(reference, buy(20, 10, "Gtc"))) == [
        "cancel @7 c10",
        "later 0: buy 15@10 Gtc in 10007 after c10 filled 5",
    ]
    assert harness.get_refusal(modify_action(bid.oid, buy(16, 10, "Gtc"))).limit == 155
    detail = "a modify cannot change an order's side or type"
    assert harness.get_refusal(modify_action(bid.oid, sell(5))) == build_refusal(
        "bad_request", detail
    )
    cancel = cancel_action(bid.oid, asset=PAIR.asset)
    assert harness.ask(cancel).cancelled == {0: bid}
    assert harness.get_refusal_code(cancel, agent="other") == "unknown_order"
    assert harness.get_refusal_code(cancel_action(bid.oid, asset=10_008)) == "unknown_order"
    bid.status = Status.ENDED
    assert harness.get_refusal_code(cancel) == "unknown_order"


def test_an_entry_from_before_a_cutoff_is_refused_and_a_sale_is_not():
    harness = SpotHarness().buy_tokens()
    harness.health.entry_cutoffs += [EntryCutoff("flatten"), EntryCutoff("pause", "other")]
    detail = "this entry was received before the owner's flatten, which ended it"
    assert harness.get_refusal([buy(2)], cutoff_count=0) == build_refusal("request_expired", detail)
    assert harness.get_refusal([sell(2)], cutoff_count=0) is harness.get_refusal([buy(2)]) is None
    assert harness.get_refusal([buy(2)], cutoff_count=1) is None
    assert "pause" in harness.get_refusal([buy(2)], cutoff_count=1, agent="other").detail


def test_a_market_sale_is_priced_to_meet_the_minimum_order():
    harness = SpotHarness().buy_tokens().buy_tokens(2, "0.5", OUTCOME)
    state = harness.state
    assert [get_sellable_size(state, PAIR, dec(size)) for size in ("1.9", "0.9")] == [1, 0]
    assert [get_market_sale_px(state, PAIR, dec(size), NOW_MS) for size in (2, 1)] == [9, 10]
    assert get_market_sale_px(state, OUTCOME, dec(2), NOW_MS) == dec("0.45")
    harness.set_mark("3.5", "@7")
    prices = [get_market_sale_px(state, PAIR, dec(size), NOW_MS) for size in (3, 2)]
    assert prices == [dec("3.3334"), dec("3.15")]
    assert get_sellable_size(SpotHarness().state, PAIR, dec(5)) == 0


@pytest.mark.parametrize(("field", "cause"), [("halted", "halt"), ("locked", "lockout")])
def test_a_halt_or_lockout_cancels_resting_buys_once(field, cause):
    harness = SpotHarness().buy_tokens()
    for wire in (buy(2, 9, "Gtc"), buy(2), sell(2, 11, "Gtc")):
        harness.send_order(wire)
    assert describe_maintenance(harness) == []
    setattr(harness.account, field, True)
    assert describe_maintenance(harness) == ["cancel @7 #1", f"@7: buy cancelled by the {cause}"]
    harness.request_cancel(1)
    assert describe_maintenance(harness) == []


def test_a_gateway_run_stop_fires_at_a_fresh_mark():
    harness = SpotHarness().buy_tokens()
    harness.get_holding().stop_px = dec(8)
    assert describe_maintenance(harness) == []
    harness.set_mark(8, "@7")
    plan = plan_spot_maintenance(harness.state, PAIR, NOW_MS)
    assert plan.changes == Changes(spot_stops=[SpotStop("@7", "bot", dec(8), is_triggered=True)])
    assert plan.reasons == ["T1: the gateway-run stop at 8 was reached"]
    harness.now_ms += 15_001
    assert describe_maintenance(harness) == []


def test_a_closing_holding_is_sold_with_backoff_once_nothing_prevents_it():
    harness = SpotHarness().buy_tokens()
    holding, changes = harness.get_holding(), Changes(close=[("@7", "T1")])
    harness.change(changes)
    sold = [f"{SALE} is_repair", "T1: 5 ABC/USDC is being sold"]
    assert (describe_maintenance(harness), list_unsold_markets(harness.state, changes)) == (
        sold,
        ["@7"],
    )
    assert list_unsold_markets(harness.state, Changes(close=[("@7", "T2")])) == []
    for failures, backoff_ms in ((1, 200), (2, 1000), (50, 300_000)):
        holding.failures, holding.failed_ms = failures, NOW_MS - backoff_ms + 1
        assert describe_maintenance(harness) == []
        holding.failed_ms -= 1
        assert describe_maintenance(harness) == sold
    harness.health.unverified_spot_markets.add("@7")
    assert (describe_maintenance(harness), harness.get_refusal_code([sell(2)])) == (
        [],
        "market_busy",
    )
    harness.health.unverified_spot_markets.clear()
    harness.state.markets.update_spot([replace(PAIR, delisted=True)])
    assert describe_maintenance(harness) == []
    harness.set_mark(1, "@7")
    assert list_unsold_markets(harness.state, changes) == []
    del harness.state.markets.spot_by_name["@7"]
    assert list_unsold_markets(harness.state, changes) == ["@7"]


def test_a_close_cancels_its_own_orders_and_sells_around_an_unanswered_sale():
    harness = SpotHarness().buy_tokens().buy_tokens(agent="other")
    offer = harness.send_order(sell(2, 11, "Gtc"))
    harness.send_order(sell(2, 11, "Gtc"), agent="other")
    harness.send_order(buy(2))
    harness.change(close=[("@7", "T1")])
    assert describe_maintenance(harness) == ["cancel @7 #2", "@7: cancelled to sell the holding"]
    offer.status, offer.cancel_requested_ms = Status.UNKNOWN, NOW_MS
    assert describe_maintenance(harness)[0] == "#5 exit sell 3@9 Ioc market=@7 is_repair"
    harness.set_mark(4, "@7")
    assert describe_maintenance(harness) == []
