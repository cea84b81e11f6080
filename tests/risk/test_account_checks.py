"""Pre-trade checks on the account and the market. Each limit is tested on both sides."""

import pytest
from msgspec.structs import replace

from gateway.model import events
from gateway.model.account import ExternalPosition
from gateway.model.events import Valued
from gateway.model.order import Status
from tests.risk.harness import (
    NOW_MS,
    SOL,
    RiskHarness,
    bid,
    build_refusal,
    create_long_harness,
    create_resting_harness,
    create_short_harness,
    dec,
    long,
    ltc,
    sell,
    short,
    tp,
)
from tests.support.wire_orders import leverage_action, modify_action

BUSY = build_refusal("market_busy", "SOL is still settling; try again in a moment")
DAY_MS, UNTIL_MIDNIGHT_MS = 86_400_000, 16 * 3_600_000


def test_a_halt_refuses_entries_until_it_is_lifted():
    harness = RiskHarness()
    harness.apply_event(events.Halted("owner", halted=True))
    assert harness.get_refusal(long()) == build_refusal(
        "halted", "the owner has halted entries; exits still work"
    )
    harness.apply_event(events.Halted("owner", halted=False))
    assert harness.get_refusal_code(long()) is None


def build_lockout_refusal(seen, limit):
    detail = f"equity fell {seen}% from its peak, and the limit is {limit}%; "
    return build_refusal(
        "drawdown_lockout", detail + "the owner can run `backstay unlock`", seen, limit
    )


def test_the_drawdown_limit_holds_before_any_read_confirms_it():
    harness = RiskHarness()
    harness.account.cash_usd, harness.account.deepest_drawdown_pct = dec("800.01"), dec(30)
    assert harness.get_refusal_code(long()) is None
    harness.account.cash_usd = dec(800)
    assert harness.get_refusal(long()) == build_lockout_refusal("20.00", 20)


def test_a_lockout_persists_after_equity_recovers():
    harness = RiskHarness()
    harness.apply_event(events.Valued(dec("876.54"), locks=True))
    harness.apply_event(events.Valued(dec(1000)))
    assert harness.get_refusal(long()) == build_lockout_refusal("12.35", 20)
    harness.apply_event(events.Unlocked("owner", dec(900)))
    assert (
        harness.get_refusal_code(long(), own={"max_drawdown_pct": 1}),
        harness.account.peak_usd,
    ) == (
        None,
        900,
    )


def test_an_agents_stricter_drawdown_limit_latches_too():
    harness = RiskHarness()
    harness.apply_event(events.Valued(dec(900)))
    assert harness.get_refusal_code(long()) is None
    assert harness.get_refusal(long(), own={"max_drawdown_pct": 10}) == build_lockout_refusal(
        "10.00", 10
    )
    harness.account.cash_usd = dec(850)
    assert harness.get_refusal(long(), own={"max_drawdown_pct": 10}) == build_lockout_refusal(
        "15.00", 10
    )


def test_a_failing_ledger_refuses_entries():
    harness = RiskHarness()
    harness.health.ledger_failure = "disk full"
    detail = "the ledger cannot be written (disk full); exits still work"
    assert harness.get_refusal(long()) == build_refusal("ledger_unavailable", detail)


def test_a_nonce_must_lie_between_the_start_and_a_day_ahead():
    harness = RiskHarness()
    codes = [
        harness.get_refusal_code(long(), signed_ms=NOW_MS + ms) for ms in (0, DAY_MS, DAY_MS + 1)
    ]
    assert codes == [None, None, "request_expired"]
    assert harness.get_refusal(long(), signed_ms=NOW_MS - 1) == build_refusal(
        "request_expired",
        "the nonce 1799999999999 is from before the gateway started, or over a day ahead; "
        "sign again with the current time in milliseconds",
    )


def test_unreconciled_state_or_a_stale_read_refuses_entries():
    harness = RiskHarness()
    harness.health.confirmed_ms -= 15_000
    assert harness.get_refusal_code(long()) is None
    harness.health.confirmed_ms -= 1
    assert harness.get_refusal(long()) == build_refusal(
        "unreconciled", "the account could not be read for 15 seconds"
    )
    harness.health.unreconciled_reason = "a jump"
    assert harness.get_refusal(long()) == build_refusal("unreconciled", "a jump")


def test_a_price_is_fresh_for_fifteen_seconds():
    harness = RiskHarness()
    harness.now_ms = harness.health.confirmed_ms = NOW_MS + 15_000
    assert harness.get_refusal_code(long()) is None
    harness.now_ms += 1
    assert harness.get_refusal(long()) == build_refusal(
        "stale_price", "SOL has had no price for 15 seconds"
    )
    del harness.state.markets.quotes["SOL"]
    assert harness.get_refusal_code(long()) == "stale_price"


def test_an_external_position_blocks_every_market_until_it_has_a_stop_and_then_its_own():
    harness = RiskHarness()
    harness.apply_fill(1, 1, market="LTC")
    assert harness.get_refusal(long()) == build_refusal(
        "unprotected_position",
        "a LTC position that the gateway did not open has no stop; "
        "the owner can give it one, close it, or run `backstay adopt`",
    )
    harness.account.external_positions["LTC"].risk_usd = dec(0)
    assert harness.get_refusal_code(long()) is None
    detail = "LTC has a position that the gateway did not open"
    assert harness.get_refusal(ltc(*long())) == build_refusal("market_taken", detail)


def test_only_allowed_markets_are_entered_whatever_their_case():
    assert RiskHarness(allowed_markets=["sol"]).get_refusal_code(long()) is None
    detail = "SOL is not among the allowed markets: BTC, LTC"
    assert RiskHarness(allowed_markets=["BTC", "LTC"]).get_refusal(long()) == build_refusal(
        "market_not_allowed", detail
    )
    assert RiskHarness(allowed_markets=[]).get_refusal_code(long()) == "market_not_allowed"


@pytest.mark.parametrize(
    ("listing", "why"),
    [({"delisted": True}, "is delisted"), ({"settles_in_usdc": False}, "does not settle in USDC")],
)
def test_a_market_that_cannot_be_valued_is_not_entered(listing, why):
    harness = RiskHarness()
    harness.update_market(SOL, **listing)
    assert harness.get_refusal(long()) == build_refusal("market_not_allowed", f"SOL {why}")


def test_an_unanswered_entry_blocks_its_market_but_an_unanswered_stop_does_not():
    harness = RiskHarness()
    harness.decide_and_apply(long())
    harness.report_status(1, Status.UNKNOWN)
    assert harness.get_refusal_code(long()) is None
    harness.report_status(0, Status.UNKNOWN)
    assert harness.get_refusal(long()) == build_refusal(
        "outcome_unknown",
        "an earlier SOL entry got no answer, and may have filled; "
        "check the position in a few seconds",
    )
    assert harness.get_refusal_code(ltc(*long())) is None


def test_a_close_that_is_not_yet_booked_blocks_every_market():
    harness = create_long_harness()
    harness.decide_and_apply(long())
    harness.end_order(2, 1)
    assert harness.get_refusal_code(ltc(*long())) is None
    harness.end_order(1, 1)
    assert harness.get_refusal(ltc(*long())) == BUSY


def test_an_indicated_close_blocks_entries_in_every_market():
    harness = RiskHarness()
    harness.health.unbooked_closes["SOL"] = harness.now_ms
    assert harness.get_refusal(ltc(*long())) == BUSY


def test_an_entry_waits_for_a_change_of_leverage():
    harness = RiskHarness()
    harness.health.leverage_changing.add("SOL")
    assert harness.get_refusal(long()) == BUSY


def test_residual_orders_block_only_another_agent_or_side():
    harness = create_long_harness()
    harness.apply_fill(-1, 1)
    assert harness.get_refusal_code(long()) is None
    assert harness.get_refusal(short()) == harness.get_refusal(long(), agent="other") == BUSY
    harness.apply_event(events.AlgoOrderChanged("SOL", 7))
    assert harness.get_refusal(long()) == BUSY


def test_a_closed_trade_with_a_pending_entry_blocks_the_opposite_side():
    harness = create_resting_harness()
    harness.get_trade().pending = harness.book.pending = dec(0)
    assert harness.get_refusal(short()) == BUSY


def test_a_market_has_one_agent_and_managed_or_immediate_entries_one_direction():
    detail = "another agent has a position or order in SOL"
    assert create_long_harness().get_refusal(long(), agent="other") == build_refusal(
        "market_taken", detail
    )
    detail = "SOL has a long that is held or resting; close or cancel it first"
    assert create_resting_harness().get_refusal(short(), managed=True) == build_refusal(
        "direction_conflict", detail
    )
    detail = "SOL has a short that is held or being entered; close it first"
    assert RiskHarness().get_refusal([*short(), *long()]) == build_refusal(
        "direction_conflict", detail
    )
    assert create_short_harness().get_refusal_code(short()) is None
    assert RiskHarness().get_refusal_code([*short(), *ltc(*long())]) is None


def build_reserve_refusal(cause):
    return build_refusal("exchange_reserve", f"{cause}; the rest is kept for stops and exits")


def test_entries_leave_a_hundred_order_slots():
    harness = create_long_harness()
    harness.health.external_order_count = (
        896  # and one stop; an entry counts its legs, and one to spare
    )
    assert harness.get_refusal_code(long()) is None
    assert harness.get_refusal([*long(), tp()]) == build_reserve_refusal(
        "897 of the exchange's 1000 orders are open"
    )
    harness.health.external_order_count = 894
    assert harness.get_refusal_code(long() * 2) is None
    harness.health.external_order_count = 895
    assert harness.get_refusal_code(long() * 2) == "exchange_reserve"
    harness.health.external_order_count = 990
    assert harness.get_refusal_code(leverage_action(5)) is None


def test_entries_leave_request_weight():
    harness = RiskHarness()
    harness.health.has_spare_weight = False
    assert harness.get_refusal(long()) == build_reserve_refusal(
        "this minute's request weight is nearly spent"
    )


def test_the_entry_rate_counts_the_last_minute_and_the_batch():
    harness = create_long_harness(max_entries_per_minute=2)
    assert harness.get_refusal_code(long()) is None
    harness.advance_clock(59_999)
    assert harness.get_refusal(long() * 2) == build_refusal(
        "rate_limited", "the limit is 2 entries a minute"
    )
    assert harness.get_refusal_code(long(), own={"max_entries_per_minute": 1}) == "rate_limited"
    assert (
        harness.get_refusal_code(ltc(*long()), agent="other", own={"max_entries_per_minute": 1})
        is None
    )
    harness.advance_clock(1)
    harness.decide_and_apply(long() * 2)
    assert harness.account.total.entry_times_ms == [harness.now_ms] * 2


def test_the_daily_loss_limit_ends_the_utc_day():
    harness = RiskHarness(max_daily_loss_usd=10)
    harness.realize_loss("9.99")
    assert harness.get_refusal_code(long()) is None
    harness.realize_loss("0.01")
    harness.advance_clock(UNTIL_MIDNIGHT_MS - 1)
    detail = "$10.00 was lost today, and the limit is $10.00; wait for 00:00 UTC"
    assert harness.get_refusal(long()) == replace(
        build_refusal("daily_loss_cap", detail, 10, 10), until_ms=harness.now_ms + 1
    )
    harness.advance_clock(1)
    assert harness.get_refusal_code(long()) is None


def test_trades_per_day_count_the_batch_but_not_a_modified_or_unfilled_entry():
    harness = create_resting_harness(max_trades_per_day=2)
    detail = "the limit is 2 trades a day; wait for 00:00 UTC"
    assert harness.get_refusal(long() * 2) == replace(
        build_refusal("daily_trade_cap", detail), until_ms=1_800_057_600_000
    )
    harness.decide_and_apply(long())
    assert (
        harness.get_refusal_code(long()),
        harness.get_refusal_code(modify_action(100, bid(97))),
    ) == (
        "daily_trade_cap",
        None,
    )
    harness.end_order(2)
    assert harness.get_refusal_code(long()) == "market_busy"  # its obsolete stop is still in flight
    harness.acknowledge_orders(3)
    assert (harness.get_refusal_code(long()), harness.account.agents["bot"].day_trades) == (None, 1)
    harness.advance_clock(UNTIL_MIDNIGHT_MS)
    harness.decide_and_apply(long())
    harness.end_order(0)  # yesterday's
    assert harness.account.total.day_trades == 1


def test_open_positions_count_markets_held_entered_and_external():
    full = build_refusal("open_position_cap", "1 markets are open, and the limit is 1; close one")
    single_limit = {"max_open_positions": 1}
    batch_refusal = RiskHarness(single_limit).get_refusal([*long(), *ltc(*long())])
    assert batch_refusal == replace(full, detail=f"LTC: {full.detail}", market="LTC")
    harness = create_long_harness(**single_limit)
    assert (harness.get_refusal_code(long()), harness.get_refusal(ltc(*long()), agent="other")) == (
        None,
        full,
    )
    harness.decide_and_apply([sell()])
    harness.fill_order(2)
    assert harness.get_refusal_code(ltc(*long())) is None
    harness.account.external_positions["A"] = ExternalPosition(dec(1), dec(1))
    assert harness.get_refusal(ltc(*long())) == full


def test_an_agents_own_position_limit_counts_only_its_markets():
    harness, single_limit = create_long_harness(), {"max_open_positions": 1}
    harness.account.external_positions["A"] = ExternalPosition(dec(1), dec(1))
    assert harness.get_refusal_code(ltc(*long()), own=single_limit) == "open_position_cap"
    assert harness.get_refusal_code(ltc(*long()), own=single_limit, agent="other") is None


def test_reads_and_prices_are_stale_after_the_clock_moves_backwards():
    harness = RiskHarness()
    harness.now_ms -= 15_001
    assert harness.get_refusal_code(long()) == "unreconciled"
    harness.health.confirmed_ms = harness.now_ms
    assert harness.get_refusal_code(long()) == "stale_price"


def test_a_pause_refuses_only_that_agents_entries():
    harness = RiskHarness()
    harness.change(paused={"bot": True})
    assert harness.get_refusal_code(long()) == "agent_paused"
    assert harness.get_refusal_code(long(), agent="other") is None


def test_a_quote_from_before_the_peak_shows_no_drawdown():
    harness = create_long_harness(2, max_drawdown_pct=2)
    harness.advance_clock(100)
    harness.set_mark(100)
    harness.apply_event(Valued(dec(1040), marks={"SOL": dec(120)}))
    harness.state.runtime.peak_raised_ms = harness.now_ms + 1
    assert harness.get_refusal_code(long()) != "drawdown_lockout"
    harness.state.runtime.peak_raised_ms = harness.now_ms
    assert harness.get_refusal_code(long()) == "drawdown_lockout"
