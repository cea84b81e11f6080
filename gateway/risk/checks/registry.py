"""The pre-trade checks for an entry, in order. The first refusal is returned."""

from collections.abc import Callable, Iterable
from itertools import filterfalse

from gateway.model.account import MAX_QUOTE_AGE_MS
from gateway.model.rejection import Code, Refusal
from gateway.risk.checks import (
    account,
    direction,
    leverage,
    loss_limits,
    order,
    schedule,
    size_limits,
    spot,
)
from gateway.risk.entry_context import EntryContext

EntryCheck = Callable[[EntryContext], Refusal | None]


def check_price_age(entry: EntryContext) -> Refusal | None:
    if entry.context.state.get_fresh_quote(entry.market.name, entry.context.now_ms):
        return None
    seconds = MAX_QUOTE_AGE_MS // 1000
    return Refusal(Code.STALE_PRICE, f"{entry.market.name} has had no price for {seconds} seconds")


ENTRY_CHECKS: list[EntryCheck] = [
    account.check_halt,
    account.check_drawdown,
    account.check_ledger,
    account.check_nonce_time,
    account.check_reconciled,
    account.check_external_stops,
    account.check_market_allowed,
    account.check_side_allowed,
    schedule.check_blackout,
    schedule.check_trading_hours,
    schedule.check_underlying_open,
    check_price_age,
    account.check_outcome_known,
    account.check_losses_booked,
    account.check_market_settled,
    account.check_market_holder,
    direction.check_direction,
    account.check_exchange_capacity,
    account.check_entry_rate,
    loss_limits.check_weekly_loss,
    account.check_daily_loss,
    loss_limits.check_loss_streak,
    account.check_daily_trades,
    account.check_open_positions,
    order.resolve_stop,
    direction.check_resting_exits,
    order.check_stop_distance,
    order.clamp_price_to_band,
    order.clamp_price_to_risk_caps,
    order.clamp_price_to_reward_ratio,
    order.check_min_order_value,
    size_limits.check_notional,
    size_limits.check_account_leverage,
    size_limits.check_market_depth,
    leverage.resolve_leverage,
    leverage.fit_stop_before_liquidation,
]

# Those of `ENTRY_CHECKS` that read only the entry's market and side, and nothing of its batch.
# A decision skips them once an entry on that side has passed.
SIDE_CHECKS = frozenset(
    {
        account.check_halt,
        account.check_drawdown,
        account.check_ledger,
        account.check_nonce_time,
        account.check_reconciled,
        account.check_external_stops,
        account.check_market_allowed,
        account.check_side_allowed,
        schedule.check_blackout,
        schedule.check_trading_hours,
        schedule.check_underlying_open,
        check_price_age,
        account.check_outcome_known,
        account.check_losses_booked,
        account.check_market_settled,
        account.check_market_holder,
        loss_limits.check_weekly_loss,
        account.check_daily_loss,
        loss_limits.check_loss_streak,
    }
)

# Those of `ENTRY_CHECKS` that refuse an entry whatever its market, side and size.
ACCOUNT_CHECKS: list[EntryCheck] = [
    account.check_halt,
    account.check_drawdown,
    account.check_ledger,
    account.check_reconciled,
    account.check_external_stops,
    schedule.check_blackout,
    schedule.check_trading_hours,
    check_price_age,
    account.check_exchange_capacity,
    account.check_entry_rate,
    loss_limits.check_weekly_loss,
    account.check_daily_loss,
    loss_limits.check_loss_streak,
    account.check_daily_trades,
]


# The checks for a buy in a spot pair or an outcome market.
SPOT_CHECKS: list[EntryCheck] = [
    spot.check_market_allowed,
    *ACCOUNT_CHECKS,
    account.check_nonce_time,
    spot.check_side_allowed,
    account.check_losses_booked,
    spot.check_holding_settled,
    account.check_open_positions,
    order.clamp_price_to_band,
    spot.check_stop_side,
    spot.check_min_value,
    spot.check_budget,
    spot.check_notional,
    spot.check_shared_collateral,
]


def run_spot_checks(entry: EntryContext) -> Refusal | None:
    return next(filter(None, (check(entry) for check in SPOT_CHECKS)), None)


def run_entry_checks(entry: EntryContext) -> Refusal | None:
    checks: Iterable[EntryCheck] = ENTRY_CHECKS
    if entry.side_cache.has_passed_checks:
        checks = filterfalse(SIDE_CHECKS.__contains__, checks)
    for check in checks:
        if refusal := check(entry):
            return refusal
    entry.side_cache.has_passed_checks = True
    return None
