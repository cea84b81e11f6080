"""Pre-trade checks on the account and the market, independent of the entry's prices."""

from bisect import bisect_right
from decimal import Decimal

from gateway.common.clock import DAY_MS, MINUTE_MS, get_abs_elapsed_ms, get_day_end_ms
from gateway.model.account import State
from gateway.model.holding import iterate_holdings
from gateway.model.instrument import MAX_OPEN_ORDERS
from gateway.model.order import Role, Status, format_side
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal, format_usd
from gateway.portfolio.limits import get_drawdown_pct
from gateway.risk import allowance
from gateway.risk.entry_context import EntryContext

MAX_UNCONFIRMED_MS = 15_000
RESERVED_ORDER_SLOTS = 100
_IN_FLIGHT_STATUSES = (Status.SENT, Status.UNKNOWN)


def check_halt(entry: EntryContext) -> Refusal | None:
    account = entry.context.state.account
    if account.halted:
        reason = account.halt_reason or "the owner has halted entries"
        return Refusal(Code.HALTED, f"{reason}; exits still work")
    if entry.context.agent in account.paused_agents:
        return Refusal(Code.AGENT_PAUSED, "the owner has paused this agent; exits still work")
    return _check_entry_cutoffs(entry)


def _check_entry_cutoffs(entry: EntryContext) -> Refusal | None:
    """An entry can wait for a listing, a quote, an approval or a cancel before its decision."""
    context, count = entry.context, entry.context.request.cutoff_count
    for cutoff in () if count is None else context.state.runtime.entry_cutoffs[count:]:
        if cutoff.agent in (None, context.agent):
            detail = f"this entry was received before the owner's {cutoff.control}, which ended it"
            return Refusal(Code.REQUEST_EXPIRED, detail)
    return None


def check_drawdown(entry: EntryContext) -> Refusal | None:
    context, account = entry.context, entry.context.state.account
    limit_pct = context.own_policy.max_drawdown_pct
    seen_pct = get_drawdown_pct(account.peak_usd, context.state.get_equity_usd())
    if seen_pct >= limit_pct:
        seen_pct = min(seen_pct, _get_drawdown_at_peak_marks_pct(context.state))
    if account.locked or limit_pct < context.policy.max_drawdown_pct:
        seen_pct = max(seen_pct, account.deepest_drawdown_pct)
    if not account.locked and seen_pct < limit_pct:
        return None
    return Refusal(
        Code.DRAWDOWN_LOCKOUT,
        f"equity fell {seen_pct:.2f}% from its peak, and the limit is {limit_pct}%; "
        "the owner can run `backstay unlock`",
        seen=round(seen_pct, 2),
        limit=limit_pct,
    )


def _get_drawdown_at_peak_marks_pct(state: State) -> Decimal:
    """A quote from before the peak shows no fall from it."""
    account, quotes = state.account, state.markets.quotes
    marks = {
        market: price
        for market, price in account.last_prices.items()
        if market in quotes and quotes[market].at_ms < state.runtime.peak_raised_ms
    }
    return get_drawdown_pct(account.peak_usd, state.get_equity_usd(marks))


def check_ledger(entry: EntryContext) -> Refusal | None:
    if failure := entry.context.state.runtime.ledger_failure:
        return build_ledger_refusal(failure)
    return None


def build_ledger_refusal(failure: str) -> Refusal:
    detail = f"the ledger cannot be written ({failure:.200}); exits still work"
    return Refusal(Code.LEDGER_UNAVAILABLE, detail)


def check_nonce_time(entry: EntryContext) -> Refusal | None:
    """An older request may have traded just before a power loss discarded its record."""
    context = entry.context
    signed_ms = context.request.signed_ms
    if (
        signed_ms is None
        or context.state.runtime.started_ms <= signed_ms <= context.now_ms + DAY_MS
    ):
        return None
    return Refusal(
        Code.REQUEST_EXPIRED,
        f"the nonce {signed_ms} is from before the gateway started, or over a day ahead; "
        "sign again with the current time in milliseconds",
    )


def check_reconciled(entry: EntryContext) -> Refusal | None:
    health = entry.context.state.runtime
    if health.unreconciled_reason:
        return Refusal(Code.UNRECONCILED, health.unreconciled_reason)
    if get_abs_elapsed_ms(health.confirmed_ms, entry.context.now_ms) > MAX_UNCONFIRMED_MS:
        seconds = MAX_UNCONFIRMED_MS // 1000
        return Refusal(Code.UNRECONCILED, f"the account could not be read for {seconds} seconds")
    return None


def check_external_stops(entry: EntryContext) -> Refusal | None:
    for market, external_position in entry.context.state.account.external_positions.items():
        if external_position.risk_usd is None:
            return Refusal(
                Code.UNPROTECTED_POSITION,
                f"a {market} position that the gateway did not open has no stop; "
                "the owner can give it one, close it, or run `backstay adopt`",
            )
    return None


def check_market_allowed(entry: EntryContext) -> Refusal | None:
    market, allowed = entry.market, entry.context.own_policy.allowed_markets
    if market.delisted or not market.settles_in_usdc:
        reason = "is delisted" if market.delisted else "does not settle in USDC"
        return Refusal(Code.MARKET_NOT_ALLOWED, f"{market.name} {reason}")
    if allowed is None or market.name.casefold() in map(str.casefold, allowed):
        return None
    detail = f"{market.name} is not among the allowed markets: {', '.join(allowed):.300}"
    return Refusal(Code.MARKET_NOT_ALLOWED, detail)


def check_side_allowed(entry: EntryContext) -> Refusal | None:
    allowed = entry.market_policy.allowed_sides
    if allowed is None or (side := format_side(entry.side)) in allowed:
        return None
    detail = (
        f"a {side} is not allowed in {entry.market.name}; allowed sides: [{', '.join(allowed)}]"
    )
    return Refusal(Code.SIDE_NOT_ALLOWED, detail)


def check_outcome_known(entry: EntryContext) -> Refusal | None:
    for position in entry.positions:
        for order in position.filter_pending_orders(Status.UNKNOWN):
            if order.role is Role.ENTRY:
                return Refusal(
                    Code.OUTCOME_UNKNOWN,
                    f"an earlier {order.market} entry got no answer, and may have filled; "
                    "check the position in a few seconds",
                )
    return None


def check_losses_booked(entry: EntryContext) -> Refusal | None:
    """A close whose fill is not yet booked may be a loss that must reduce the caps first."""
    state = entry.context.state
    for spot_position in state.account.spot_positions.values():
        if any(order.status is Status.ENDED for order in spot_position.list_orders(side=-1)):
            return build_busy_refusal(spot_position.market)
    for market in state.runtime.unbooked_closes:
        return build_busy_refusal(market)
    for position in state.account.own_positions.values():
        for order in position.filter_pending_orders(Status.ENDED):
            is_opposed = order.side * state.account.positions.get(order.market, 0) < 0
            if order.role is not Role.ENTRY or (is_opposed and order.final_size is not None):
                return build_busy_refusal(position.market)
    return None


def check_market_settled(entry: EntryContext) -> Refusal | None:
    name = entry.market.name
    is_busy = name in entry.context.state.runtime.leverage_changing
    for position in entry.positions:
        is_busy = is_busy or _is_settling(entry, position)
    return build_busy_refusal(name) if is_busy else None


def _is_settling(entry: EntryContext, position: Position) -> bool:
    for order in position.get_pending_orders() if position.pending_cloids else ():
        # A delayed close or obsolete stop would otherwise reduce the new trade.
        can_reduce = order.cancel_requested_ms or (order.tif and order.is_immediate)
        if can_reduce and order.role is not Role.ENTRY and order.status in _IN_FLIGHT_STATUSES:
            return True
    if position.trades and position.exposure:
        return False
    # Only residual orders are left, and they are being cancelled.
    is_reversal = position.side != entry.side and not position.is_two_sided
    return is_reversal or position.agent != entry.context.agent or bool(position.algo_orders)


def build_busy_refusal(market: str) -> Refusal:
    return Refusal(Code.MARKET_BUSY, f"{market} is still settling; try again in a moment")


def check_market_holder(entry: EntryContext) -> Refusal | None:
    name = entry.market.name
    if name in entry.context.state.account.external_positions:
        return Refusal(Code.MARKET_TAKEN, f"{name} has a position that the gateway did not open")
    for position in entry.positions:
        if position.agent != entry.context.agent:
            return Refusal(Code.MARKET_TAKEN, f"another agent has a position or order in {name}")
    return None


def check_exchange_capacity(entry: EntryContext) -> Refusal | None:
    context, leg_count = entry.context, len(entry.bracket.exit_legs) + 2
    if refusal := check_slots_and_weight(
        context.state, len(context.decision.changes.orders) + leg_count
    ):
        return refusal
    return allowance.check_entry(context, leg_count, is_immediate=entry.bracket.entry.is_immediate)


def check_slots_and_weight(state: State, new_orders: int) -> Refusal | None:
    """Refuse if order slots or request weight are scarce. Not for tighter stops or market exits."""
    open_orders = state.count_open_orders()
    if new_orders and open_orders + new_orders > MAX_OPEN_ORDERS - RESERVED_ORDER_SLOTS:
        cause = f"{open_orders} of the exchange's {MAX_OPEN_ORDERS} orders are open"
    elif not state.runtime.has_spare_weight:
        cause = "this minute's request weight is nearly spent"
    else:
        return None
    return Refusal(Code.EXCHANGE_RESERVE, f"{cause}; the rest is kept for stops and exits")


def check_entry_rate(entry: EntryContext) -> Refusal | None:
    if (child := entry.context.request.slice) and child.index:
        return None
    for policy, usage, _ in entry.scopes:
        if limit := policy.max_entries_per_minute:
            times = usage.entry_times_ms
            count = len(times) - bisect_right(times, entry.context.now_ms - MINUTE_MS)
            if count + len(entry.batch_trades) >= limit:
                until_ms = times[-limit] + MINUTE_MS if count >= limit else None
                detail = f"the limit is {limit} entries a minute"
                return Refusal(Code.RATE_LIMITED, detail, until_ms=until_ms)
    return None


def check_daily_loss(entry: EntryContext) -> Refusal | None:
    for policy, usage, _ in entry.scopes:
        limit_usd, loss_usd = (
            policy.max_daily_loss_usd,
            -usage.get_day_totals(entry.context.now_ms)[0],
        )
        if limit_usd and loss_usd >= limit_usd:
            detail = (
                f"{format_usd(loss_usd)} was lost today, and the limit is {format_usd(limit_usd)}"
            )
            until_ms = get_day_end_ms(entry.context.now_ms)
            return Refusal(
                Code.DAILY_LOSS_CAP,
                f"{detail}; wait for 00:00 UTC",
                loss_usd,
                limit_usd,
                until_ms=until_ms,
            )
    return None


def check_daily_trades(entry: EntryContext) -> Refusal | None:
    if (child := entry.context.request.slice) and not child.is_counted:
        return None
    for policy, usage, _ in entry.scopes:
        count = (
            usage.get_day_totals(entry.context.now_ms)[1]
            + len(entry.batch_trades)
            - bool(entry.replaced)
        )
        if policy.max_trades_per_day and count >= policy.max_trades_per_day:
            detail = f"the limit is {policy.max_trades_per_day} trades a day; wait for 00:00 UTC"
            return Refusal(
                Code.DAILY_TRADE_CAP, detail, until_ms=get_day_end_ms(entry.context.now_ms)
            )
    return None


def check_open_positions(entry: EntryContext) -> Refusal | None:
    account = entry.context.state.account
    if entry.position and entry.position.trades and entry.position.agent == entry.context.agent:
        return None  # the market already counts in both scopes
    for policy, _, agent in entry.scopes:
        if limit := policy.max_open_positions:
            markets = {trade.market for trade in entry.batch_trades}
            markets.update(() if agent else account.external_positions)
            for position in account.own_positions.values():
                if position.trades and agent in (None, position.agent):
                    markets.add(position.market)
            if account.spot_positions:
                holdings = iterate_holdings(account.spot_positions, agent)
                markets.update(holding.market for holding in holdings if not holding.is_dust)
            if entry.market.name not in markets and len(markets) >= limit:
                detail = f"{len(markets)} markets are open, and the limit is {limit}; close one"
                return Refusal(Code.OPEN_POSITION_CAP, detail)
    return None
