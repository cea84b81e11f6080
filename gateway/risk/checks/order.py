"""Pre-trade checks on an entry's stop, target, size and price.

A check whose name starts with `clamp_` can also reprice the entry. It refuses only if the new price
could not fill.
"""

from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from operator import attrgetter, itemgetter

from gateway.common.decimals import ZERO
from gateway.model.account import State
from gateway.model.instrument import MIN_ORDER_USD
from gateway.model.rejection import Code, Refusal, format_usd
from gateway.model.risk_math import (
    get_min_order_size,
    get_min_stop_size,
    get_price_for_ratio,
    get_price_for_risk,
    get_size_for_risk,
    get_unit_risk,
    select_better_price,
    shift_price,
)
from gateway.portfolio.limits import Caps, get_entry_caps
from gateway.portfolio.sides import NO_USAGE, compute_side_usage
from gateway.portfolio.stop_coverage import is_retained
from gateway.portfolio.valuation import get_position_risk_usd
from gateway.protocol.actions import format_number
from gateway.risk.checks.size_limits import describe_fitting_size, get_fitting_size
from gateway.risk.decision import SideCache
from gateway.risk.entry_context import EntryContext, get_band_px
from gateway.risk.exit_orders import round_stop_px

_CAP_NAMES = {
    Code.TRADE_RISK_CAP: "the trade cap",
    Code.MARKET_RISK_CAP: "the market cap",
    Code.PORTFOLIO_RISK_CAP: "the portfolio cap",
}


def resolve_stop(entry: EntryContext) -> Refusal | None:
    """Set `entry.stop_px` to the level of the loosest stop needed to cover the whole size."""
    stops = [leg for leg in entry.bracket.exit_legs if leg.is_stop]
    uncovered = entry.size
    if len(stops) > 1:
        stops.sort(key=attrgetter("level"), reverse=entry.side > 0)  # the tightest first
    for leg in stops:
        if uncovered > ZERO:
            entry.stop_leg = leg
            uncovered -= leg.size or entry.size
    if entry.stop_leg:
        level = entry.stop_leg.level
        if entry.is_stop_attached:
            entry.risk_headroom = get_risk_headroom(entry)
            unit_risk_usd = get_unit_risk(entry.side, entry.expected_px, level, entry.costs)
            if entry.size * unit_risk_usd > entry.risk_headroom[1]:
                # A modify moved the entry away from the gateway's stop, which may follow it.
                level = select_better_price(-entry.side, level, _get_attached_stop_price(entry))
    elif entry.context.own_policy.stops.mode == "manage":
        level = _get_attached_stop_price(entry)
    else:
        is_opposed = entry.opposite is not None and entry.opposite.held > 0
        cause = ", and other resting orders already close the position" * is_opposed
        return Refusal(
            Code.STOP_REQUIRED,
            f"this {entry.market.name} entry has no stop{cause}; send it in one batch with a "
            'reduce-only trigger order of `tpsl: "sl"`',
        )
    entry.stop_px = round_stop_px(entry.market, entry.side, level)
    return None


def _get_attached_stop_price(entry: EntryContext) -> Decimal:
    """Return the policy's stop level, or the caller's position-level stop if that is tighter."""
    side, settings = entry.side, entry.context.own_policy.stops
    level = shift_price(entry.expected_px, -side, settings.attach_distance_pct)
    nearest_px = shift_price(entry.expected_px, -side, settings.min_distance_pct)
    level = select_better_price(side, level, entry.market.round_price(nearest_px, up=side < 0))
    for stop in entry.position.get_shared_stops() if entry.position else ():
        if stop.is_for_position and is_retained(stop) and side * (entry.price - stop.level) > 0:
            level = select_better_price(-side, level, stop.level)
    return level


def check_stop_distance(entry: EntryContext) -> Refusal | None:
    min_distance_pct, fill_px = entry.context.own_policy.stops.min_distance_pct, entry.expected_px
    if entry.side * (entry.touch_px - entry.stop_px) <= 0:
        # The book leads the mark, and a limit price cannot prevent a fill at a better price.
        fill_px = select_better_price(entry.side, fill_px, entry.touch_px)
    nearest_px = shift_price(fill_px, -entry.side, min_distance_pct)
    if entry.side * (nearest_px - entry.stop_px) >= 0:
        return None
    nearest_px = entry.market.round_price(nearest_px, up=entry.side < 0)
    is_wrong_side = entry.side * (fill_px - entry.stop_px) <= 0
    fault = "on the wrong side of" if is_wrong_side else f"within {min_distance_pct}% of"
    return Refusal(
        Code.STOP_WRONG_SIDE if is_wrong_side else Code.STOP_TOO_CLOSE,
        f"the stop at {format_number(entry.stop_px)} is {fault} the entry at "
        f"{format_number(fill_px)}; put it at {format_number(nearest_px)} or further",
        seen=entry.stop_px,
        limit=nearest_px,
        would_pass={"stop": nearest_px},
    )


def clamp_price_to_band(entry: EntryContext) -> Refusal | None:
    policy, mark = entry.context.own_policy, entry.quote.mark
    limit_px = get_band_px(policy, entry.market, entry.side, mark)
    if entry.side * (entry.price - limit_px) <= 0:
        return None
    refusal = Refusal(
        Code.ENTRY_DEVIATION,
        f"the book is past {format_number(limit_px)}, which "
        f"is {policy.max_entry_deviation_pct}% from "
        f"the mark of {format_number(mark)}; rest an order at that price or a better one",
        seen=entry.price,
        limit=limit_px,
    )
    return _clamp_price(entry, limit_px, refusal)


def get_risk_headroom(
    entry: EntryContext, *, in_any_market: bool = False
) -> tuple[Code, Decimal, str]:
    """Return the code, headroom and description of the cap with the least headroom.

    `in_any_market` leaves out the open risk and the overrides of the entry's market.
    """
    context = entry.context
    changes = [(part.market, part.side, part.risk_usd) for part in entry.list_unbooked_totals()]
    market = None if in_any_market else entry.market.name
    cache = SideCache() if in_any_market else entry.side_cache
    cache.caps = cache.caps or get_entry_caps(
        context.policy, context.state, context.request.caller, context.now_ms, market
    )
    headroom = compute_cap_headroom(cache.caps, context.state, market, entry.side, changes)
    stated_usd = context.request.risk_limit_usd
    if stated_usd is not None and stated_usd < headroom[1]:
        return Code.TRADE_RISK_CAP, stated_usd, "the stated risk"
    return headroom


def compute_cap_headroom(
    all_caps: Iterable[Caps],
    state: State,
    market: str | None,
    side: int,
    changes: Iterable[tuple[str, int, Decimal]] = (),
) -> tuple[Code, Decimal, str]:
    """Like `get_risk_headroom`, for a new entry on `side`. `changes` is risk not yet in `state`."""
    usage = NO_USAGE
    if market:
        measure = partial(get_position_risk_usd, state)
        usage = compute_side_usage(state.account, market, side, measure, changes)
    headrooms = []
    for caps in all_caps:
        headrooms += [
            (caps.trade_usd, Code.TRADE_RISK_CAP, caps),
            (
                usage.get_headroom_usd(caps.portfolio_usd - caps.used_usd - usage.offset_usd),
                Code.PORTFOLIO_RISK_CAP,
                caps,
            ),
            (usage.get_headroom_usd(caps.market_usd), Code.MARKET_RISK_CAP, caps),
        ]
    headroom_usd, code, caps = min(headrooms, key=itemgetter(0))
    name = _CAP_NAMES[code]
    if caps.decay_usd:
        name += f", less {format_usd(caps.decay_usd)} of recent losses,"
    return code, max(ZERO, headroom_usd), name


def clamp_price_to_risk_caps(entry: EntryContext) -> Refusal | None:
    side, stop_px, costs = entry.side, entry.stop_px, entry.costs
    code, headroom_usd, cap = entry.risk_headroom or get_risk_headroom(entry)
    if entry.size * get_unit_risk(side, entry.price, stop_px, costs) <= headroom_usd:
        return None
    risk_usd = entry.size * get_unit_risk(side, entry.expected_px, stop_px, costs)
    fitting_size = get_size_for_risk(entry.market, side, entry.price, stop_px, costs, headroom_usd)
    fitting_size = get_fitting_size(entry, fitting_size)
    refusal = Refusal(
        code,
        f"size {format_number(entry.size)} risks {format_usd(risk_usd)} or more at the stop of "
        f"{format_number(stop_px)}, and {cap} leaves {format_usd(headroom_usd)}; "
        f"{describe_fitting_size(fitting_size)}",
        seen=round(risk_usd, 2),
        limit=round(headroom_usd, 2),
        would_pass={"size": fitting_size} if fitting_size else {},
    )
    return _clamp_price(
        entry, get_price_for_risk(side, entry.size, stop_px, costs, headroom_usd), refusal
    )


def clamp_price_to_reward_ratio(entry: EntryContext) -> Refusal | None:
    policy, side = entry.context.own_policy, entry.side
    ratio = policy.min_reward_to_risk
    targets = [leg for leg in entry.bracket.exit_legs if not leg.is_stop]
    for leg in targets:
        if side * (leg.level - entry.expected_px) <= 0:
            detail = f"the target at {format_number(leg.level)} is on the losing side of the entry"
            return Refusal(Code.REWARD_TO_RISK, detail, seen=leg.level)
    if len(targets) == 1:
        entry.target_px = targets[0].level
    elif targets:
        weights = [min(leg.size, entry.size) or entry.size for leg in targets]
        weighted = [leg.level * weight for leg, weight in zip(targets, weights, strict=True)]
        entry.target_px = sum(weighted, ZERO) / sum(weights)
    if ratio is None or (entry.target_px is None and policy.stops.mode == "manage"):
        return None
    passing_px = entry.price + ratio * (entry.price - entry.stop_px)
    if entry.target_px and side * (entry.target_px - passing_px) >= 0:
        return None
    seen = None
    if entry.target_px:
        distance = entry.expected_px - entry.stop_px
        seen = round((entry.target_px - entry.expected_px) / distance, 2)
    passing_px = entry.market.round_price(max(ZERO, passing_px), up=side > 0)
    fault = "the entry has no target" if seen is None else f"reward-to-risk is {seen} at best"
    if seen is not None and seen >= ratio:
        fault = f"reward-to-risk is under {ratio} at any price that can fill"
    advice = (
        f"a target at {format_number(passing_px)} would pass" if passing_px else "use a nearer stop"
    )
    refusal = Refusal(
        Code.REWARD_TO_RISK,
        f"{fault}, and the minimum ratio is {ratio}; {advice}",
        seen=seen,
        limit=ratio,
        would_pass={"target": passing_px} if passing_px else {},
    )
    if entry.target_px is None:
        return refusal
    return _clamp_price(entry, get_price_for_ratio(entry.stop_px, entry.target_px, ratio), refusal)


def _clamp_price(entry: EntryContext, limit_px: Decimal, refusal: Refusal) -> Refusal | None:
    """Clamp `entry.price` to `limit_px`. Return `refusal` if that price could not fill."""
    limit_px = entry.market.round_price(max(ZERO, limit_px), up=entry.side < 0)
    if (
        entry.side * (limit_px - entry.touch_px) <= 0
        or entry.side * (limit_px - entry.stop_px) <= 0
    ):
        return refusal
    entry.price = select_better_price(entry.side, entry.price, limit_px)
    entry.context.decision.clamp_refusals[entry.bracket.entry.item] = refusal
    return None


def check_min_order_value(entry: EntryContext) -> Refusal | None:
    """The exchange is reported to apply its minimum at the mark, whatever the limit price."""
    value_usd = entry.size * entry.quote.mark
    # A child is as large as its parent, and is exempt only if it closes the whole position.
    is_child_constrained = not entry.bracket.entry.is_immediate and entry.has_same_side_trades
    if value_usd >= MIN_ORDER_USD and not is_child_constrained:
        return None
    # The offered size also passes if the exchange applies the minimum at the limit price.
    min_size = get_min_order_size(entry.market, entry.price, entry.quote.mark)
    advice = ""
    if is_child_constrained:
        min_size = max(min_size, get_min_stop_size(entry.market, entry.stop_px))
        if entry.size >= min_size:
            return None
        advice = f", and size {format_number(min_size)} is the least whose stop passes too"
    return Refusal(
        Code.ORDER_TOO_SMALL,
        "Order must have minimum value of $10. "
        f"This one is worth {format_usd(value_usd)} at the mark{advice}",
        seen=round(value_usd, 2),
        limit=MIN_ORDER_USD,
        would_pass={"size": min_size},
    )
