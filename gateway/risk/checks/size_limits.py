"""Limits on an entry's size other than the risk caps: notional, account leverage and depth.

A refusal offers a size that passes all three, or 0 if none does.
"""

from decimal import Decimal
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gateway.common.decimals import ZERO
from gateway.model.instrument import MIN_ORDER_USD
from gateway.model.rejection import Code, Refusal, format_usd
from gateway.model.risk_math import get_unit_risk, select_better_price
from gateway.portfolio.exit_books import get_exit_book
from gateway.portfolio.exposure import (
    get_exposure_headroom_usd,
    get_gross_exposure_usd,
    get_opening_loss_usd,
    get_position_exposure_usd,
)
from gateway.portfolio.limits import get_portfolio_cap_usd, limit_to_equity_share
from gateway.portfolio.sides import SideUsage, compute_side_usage
from gateway.portfolio.valuation import get_open_risk_usd, get_position_risk_usd
from gateway.protocol.actions import format_number
from gateway.risk.decision import ExitCosts
from gateway.risk.entry_context import EntryContext, get_band_px

SIZE_LIMIT_CODES = (Code.NOTIONAL_CAP, Code.ACCOUNT_LEVERAGE_CAP, Code.MARKET_DEPTH)
# The refusals whose offered size comes from `get_fitting_size`, and so depends on depth.
SIZE_REFUSAL_CODES = (
    *SIZE_LIMIT_CODES,
    Code.TRADE_RISK_CAP,
    Code.MARKET_RISK_CAP,
    Code.PORTFOLIO_RISK_CAP,
)
MAX_EXIT_COST_MULTIPLE = Decimal("1.5")  # of the stated risk
_UNIT_SIZE = Decimal(1)


def check_notional(entry: EntryContext) -> Refusal | None:
    limit_usd = entry.market_policy.max_position_notional_usd
    if limit_usd is None or entry.size <= _get_max_size_by_notional(entry):
        return None
    value_usd = (_get_open_size(entry) + entry.size) * _get_unit_notional_usd(entry)
    detail = (
        f"the {entry.market.name} position would be worth "
        f"{format_usd(value_usd)}, and the limit is "
        f"{format_usd(limit_usd)}"
    )
    return _refuse_size(entry, Code.NOTIONAL_CAP, detail, value_usd, limit_usd)


def check_account_leverage(entry: EntryContext) -> Refusal | None:
    if entry.size <= _get_max_size_by_leverage(entry):
        return None
    state, multiple = entry.context.state, entry.context.own_policy.max_account_leverage
    usage = _get_exposure_usage(entry)
    own_usd = usage.own_usd + entry.size * _get_unit_notional_usd(entry)
    exposure_usd = get_gross_exposure_usd(state) + usage.offset_usd
    exposure_usd += max(own_usd, usage.opposite_usd)
    equity_usd = state.get_equity_usd()
    detail = (
        f"gross exposure would be {format_usd(exposure_usd)}, and max_account_leverage allows "
        f"{format_number(multiple)} times the equity of "
        f"{format_usd(equity_usd)} less the costs of entry"
    )
    limit_usd = max(ZERO, multiple * equity_usd)
    return _refuse_size(entry, Code.ACCOUNT_LEVERAGE_CAP, detail, exposure_usd, limit_usd)


def check_market_depth(entry: EntryContext) -> Refusal | None:
    model, name = _build_exit_model(entry), entry.market.name
    costs_usd = model.estimate_cost_and_limit_usd(entry.size)
    if costs_usd is None:
        detail = f"{name} has no recent order book or impact prices, so its exit cost is unknown"
        return Refusal(Code.MARKET_DEPTH, detail, would_pass={"size": ZERO})
    cost_usd, limit_usd = costs_usd
    if cost_usd <= limit_usd:
        return None
    basis = "its stated risk"
    if limit_usd == model.account_limit_usd:
        basis = "the portfolio cap, less the exit cost of the other markets"
    detail = (
        "at the current depth, closing "
        f"{format_number(model.open_size + entry.size)} {name} at its "
        f"stops would lose {format_usd(cost_usd)}, and the "
        f"limit is {format_usd(max(ZERO, limit_usd))}, "
        f"{MAX_EXIT_COST_MULTIPLE} times {basis}"
    )
    return _refuse_size(entry, Code.MARKET_DEPTH, detail, cost_usd, max(ZERO, limit_usd))


def get_fitting_size(entry: EntryContext, max_size: Decimal) -> Decimal:
    """The largest size up to `max_size` that passes these limits and the exchange's minimum."""
    market, side, leg = entry.market, entry.side, entry.bracket.entry
    # The risk caps clamp the price of a smaller size less, so it is sized at the unclamped price.
    edge_px = get_band_px(entry.context.own_policy, market, side, entry.quote.mark)
    entry = replace(
        entry, price=select_better_price(side, market.round_price(leg.price, up=side < 0), edge_px)
    )
    model = _build_exit_model(entry)
    max_size = min(max_size, _get_max_size_by_notional(entry), _get_max_size_by_leverage(entry))
    size = market.round_size(max(ZERO, max_size))
    if not model.allows_size(size):
        size, too_large = ZERO, size
        while too_large - size > market.lot:
            middle = market.round_size((size + too_large) / 2)
            size, too_large = (middle, too_large) if model.allows_size(middle) else (size, middle)
    return size if size * entry.quote.mark >= MIN_ORDER_USD else ZERO


def describe_fitting_size(size: Decimal) -> str:
    return f"size {format_number(size)} would pass" if size else "no size would pass now"


def _refuse_size(
    entry: EntryContext, code: Code, detail: str, seen_usd: Decimal, limit_usd: Decimal
) -> Refusal:
    size = get_fitting_size(entry, entry.size)
    detail = f"{detail}; {describe_fitting_size(size)}"
    return Refusal(code, detail, round(seen_usd, 2), round(limit_usd, 2), {"size": size})


def _get_unit_notional_usd(entry: EntryContext) -> Decimal:
    return max(entry.price, entry.quote.mark)


def _get_open_size(entry: EntryContext) -> Decimal:
    """Held, resting and in flight on the entry's side, without the entry itself."""
    open_size = entry.position.exposure if entry.position else ZERO
    for totals in entry.list_unbooked_totals():
        if totals.side == entry.side and totals.market == entry.market.name:
            open_size += totals.size
    return open_size


def _get_max_size_by_notional(entry: EntryContext) -> Decimal:
    limit_usd = entry.market_policy.max_position_notional_usd
    if limit_usd is None:
        return Decimal("Infinity")
    return limit_usd / _get_unit_notional_usd(entry) - _get_open_size(entry)


def _get_exposure_usage(entry: EntryContext) -> SideUsage:
    state = entry.context.state
    changes = [
        (totals.market, totals.side, totals.exposure_usd) for totals in entry.list_unbooked_totals()
    ]
    measure = partial(get_position_exposure_usd, state)
    return compute_side_usage(state.account, entry.market.name, entry.side, measure, changes)


def _get_max_size_by_leverage(entry: EntryContext) -> Decimal:
    """An entry uses headroom twice: its notional adds exposure, and its costs reduce equity."""
    state, policy = entry.context.state, entry.context.own_policy
    multiple = policy.max_account_leverage
    usage = _get_exposure_usage(entry)
    if (cache := entry.side_cache).exposure_headroom_usd is None:
        cache.exposure_headroom_usd = get_exposure_headroom_usd(policy, state)
    limit_usd = cache.exposure_headroom_usd - usage.offset_usd  # of this market
    for totals in entry.list_unbooked_totals():
        limit_usd -= multiple * totals.opening_loss_usd
    cost_usd = multiple * get_opening_loss_usd(
        entry.side, _UNIT_SIZE, entry.price, entry.quote.mark, entry.costs.entry_rate
    )
    max_size = usage.get_headroom_usd(limit_usd) / (_get_unit_notional_usd(entry) + cost_usd)
    return min(max_size, (limit_usd - usage.opposite_usd) / cost_usd) if cost_usd else max_size


class _ExitModel(Struct, frozen=True):
    """The loss at the stops of the entry's whole market, as a function of the entry's size."""

    entry: EntryContext
    open_size: Decimal
    open_risk_usd: Decimal
    unit_risk_usd: Decimal  # at the expected fill price, which is what is stated once it fills
    account_limit_usd: Decimal

    def estimate_cost_and_limit_usd(self, size: Decimal) -> tuple[Decimal, Decimal] | None:
        entry = self.entry
        excess_usd = _estimate_excess_slippage_usd(
            entry, entry.market.name, entry.side, self.open_size + size, entry.stop_px
        )
        if excess_usd is None:
            return None
        risk_usd = self.open_risk_usd + size * self.unit_risk_usd
        limit_usd = min(MAX_EXIT_COST_MULTIPLE * risk_usd, self.account_limit_usd)
        return risk_usd + excess_usd, limit_usd

    def allows_size(self, size: Decimal) -> bool:
        costs_usd = self.estimate_cost_and_limit_usd(size)
        return costs_usd is not None and costs_usd[0] <= costs_usd[1]


def _compute_exit_costs(entry: EntryContext) -> ExitCosts:
    context, state, name = entry.context, entry.context.state, entry.market.name
    side_risk_usd = get_position_risk_usd(state, entry.position) if entry.position else ZERO
    opposite_usd = get_position_risk_usd(state, entry.opposite) if entry.opposite else ZERO
    other_risk_usd = get_open_risk_usd(state) - max(side_risk_usd, opposite_usd)
    other_sizes = {
        (position.market, position.side): (position.exposure, position.loosest_px)
        for position in state.account.own_positions.values()
        if position.market != name and position.loosest_px
    }
    cap_usd = get_portfolio_cap_usd(context.policy, state.account)
    cap_usd = limit_to_equity_share(cap_usd, context.policy.max_portfolio_risk_pct, state)
    return ExitCosts(side_risk_usd, other_risk_usd, other_sizes, MAX_EXIT_COST_MULTIPLE * cap_usd)


def _build_exit_model(entry: EntryContext) -> _ExitModel:
    """Tightening a stop frees stated risk but not slippage, so other markets' slippage counts."""
    cache, name = entry.side_cache, entry.market.name
    costs = cache.exit_costs = cache.exit_costs or _compute_exit_costs(entry)
    market_risk_usd, other_cost_usd = costs.side_risk_usd - entry.freed_usd, costs.other_risk_usd
    if batch := entry.get_batch_side_totals():
        market_risk_usd += batch.risk_usd
    positions = costs.other_sizes.copy()
    for trade in entry.batch_trades:
        if trade.market != name:
            other_cost_usd += trade.risk_usd
            size, stop_px = positions.get((trade.market, trade.side), (ZERO, trade.stop_px))
            positions[trade.market, trade.side] = size + trade.pending, stop_px
    for (market, side), (size, stop_px) in positions.items():
        other_cost_usd += _estimate_excess_slippage_usd(entry, market, side, size, stop_px) or ZERO
    return _ExitModel(
        entry,
        _get_open_size(entry),
        market_risk_usd,
        get_unit_risk(entry.side, entry.expected_px, entry.stop_px, entry.costs),
        costs.limit_usd - other_cost_usd,
    )


def _estimate_excess_slippage_usd(
    entry: EntryContext, market: str, side: int, size: Decimal, stop_px: Decimal
) -> Decimal | None:
    """The slippage of closing a position beyond the allowance that its stated risk includes."""
    context, markets = entry.context, entry.context.state.markets
    book = get_exit_book(context.state, market)
    slippage_usd = markets.estimate_slippage_usd(market, -side, size, context.now_ms, book)
    quote = markets.quotes.get(market)
    if slippage_usd is None or quote is None:
        return None
    if stop_px > quote.mark:  # the estimate is for the current price, and scales with it
        slippage_usd *= stop_px / quote.mark
    policy = context.own_policy if market == entry.market.name else context.policy
    return max(ZERO, slippage_usd - size * stop_px * policy.stops.slippage_allowance_pct / 100)
