"""Every refusal needs a valid reason; otherwise refusing everything would pass the audit."""

from collections.abc import Callable
from decimal import Decimal

from msgspec import Struct

from fuzz.auditor.caps import CapAuditor
from fuzz.auditor.daily_loss import DailyLossAuditor
from fuzz.auditor.evidence import AuditedRequest, Leg
from fuzz.auditor.exchange_view import ExchangeView
from fuzz.auditor.money import LossAuditor
from fuzz.auditor.owner_limits import OwnerLimitAuditor, apply_market_limits
from fuzz.auditor.positions import ShadowPositions
from fuzz.auditor.reserve import is_recovery_delayed, is_scarce
from gateway.common.decimals import ZERO
from gateway.paper.margin import get_leverage
from gateway.protocol import actions

ORDERS_READ_MS = 7000
SMALL_USD = Decimal(10) / Decimal("0.9")  # the exchange's minimum, after a stop's full slippage


class PlainEntry(Struct):
    """One entry, with at most one stop and one target."""

    entry: Leg
    stop: Leg | None
    target: Leg | None


def parse_plain_entry(view: ExchangeView, request: AuditedRequest) -> PlainEntry | None:
    if (
        not isinstance(request.action, actions.PlaceOrders)
        or request.is_misaddressed
        or request.is_repeat
    ):
        return None
    entry, *exit_legs = request.legs
    stops = [leg for leg in exit_legs if leg.kind == "sl"]
    targets = [leg for leg in exit_legs if leg.kind == "tp"]
    is_plain = all(leg.asset == entry.asset and leg.side != entry.side for leg in exit_legs)
    is_plain &= len(stops) <= 1 and len(targets) <= 1 and len(stops + targets) == len(exit_legs)
    if not (is_plain and entry.may_open and view.get_coin(entry.asset)):
        return None
    return PlainEntry(entry, next(iter(stops), None), next(iter(targets), None))


def get_valid_refusal_codes(
    view: ExchangeView,
    books: ShadowPositions,
    caps: CapAuditor,
    money: LossAuditor,
    daily_loss: DailyLossAuditor,
    owner_limits: OwnerLimitAuditor,
    request: AuditedRequest,
    plain: PlainEntry,
) -> set[str]:
    """Return the valid refusal codes for `plain`, with rounding in the gateway's favour."""
    entry, side = plain.entry, plain.entry.side
    coin = view.get_coin(entry.asset) or ""
    limits = apply_market_limits(request.limits, coin)
    market, mark, holding = view.books[coin].market, view.books[coin].mark, books.get_holding(coin)
    ticks = 3 * market.get_tick_size(mark * Decimal("1.1"))
    expected_px = side * min(side * entry.price, side * mark)
    reaching_px = side * min(side * entry.price, side * mark + ticks)  # the least that trades
    attached_px = expected_px * (1 - side * limits.stops.attach_distance_pct / 100)
    stop_px = plain.stop.level if plain.stop else attached_px
    distance = side * (expected_px - stop_px)
    # An attached stop is drawn up to one that the caller placed for the whole position.
    levels = [stop_px, *(() if plain.stop else books.position_stop_levels(coin, side))]
    nearest = min(side * (expected_px - level) for level in levels)
    reward = side * (plain.target.level - reaching_px) if plain.target else ZERO
    needs_reward = plain.target is not None or limits.stops.mode == "require"
    least_reward = (limits.min_reward_to_risk or ZERO) * (distance + ticks)
    leverage = get_leverage(view.account, market)
    mode = "cross" if leverage.is_cross else "isolated"
    own_side = books.get_holding(coin, side)
    exposure = own_side.exposure if own_side else ZERO
    has_external = (
        bool(books.get_external_sizes())
        or view.clock() - books.external_changed_ms < ORDERS_READ_MS
    )

    def is_past_caps() -> bool:
        risk_usd = caps.compute_risk_usd(request, entry, reaching_px, stop_px)
        return has_external or risk_usd > caps.compute_min_headroom_usd(request, coin, side)

    def may_be_liquidated() -> bool:
        """Only a flat market with a stop inside half the initial margin is surely safe."""
        maximum = max(leverage.value, min(limits.max_leverage, market.max_leverage))
        stop_distance = (distance + mark * limits.max_entry_deviation_pct / 100) / expected_px
        is_cross = leverage.is_cross or limits.margin_mode == "cross"
        return bool(holding) or is_cross or stop_distance * maximum * Decimal("2.2") >= 1

    def is_limited(key: str) -> bool:
        return getattr(limits, key) is not None or getattr(view.limits, key) is not None

    def is_past_notional() -> bool:
        value_usd = (exposure + entry.size) * max(mark, entry.price)
        return value_usd > (limits.max_position_notional_usd or 10**12)

    reasons: dict[str, Callable[[], object]] = {
        "request_expired": lambda: (
            request.signed_ms is not None and request.signed_ms < view.started_ms
        ),
        "unreconciled": lambda: (
            view.is_balance_settling or not view.can_be_valued or is_recovery_delayed(view)
        ),
        "market_depth": lambda: money.may_exceed_depth(
            coin, exposure + entry.size, caps.compute_risk_usd(request, entry, expected_px, stop_px)
        ),
        "unprotected_position": lambda: has_external,
        "market_not_allowed": lambda: coin not in (limits.allowed_markets or [coin]),
        "market_taken": lambda: has_external or (holding and holding.agent != request.agent),
        "direction_conflict": lambda: request.call and books.get_holding(coin, -side),
        "rate_limited": lambda: is_limited("max_entries_per_minute"),
        "exchange_reserve": lambda: is_scarce(view),
        "account_leverage_cap": lambda: money.may_exceed_leverage(
            request, entry.size * max(mark, entry.price)
        ),
        "daily_trade_cap": lambda: is_limited("max_trades_per_day") and books.own_stops,
        "open_position_cap": lambda: is_limited("max_open_positions") and not holding,
        "notional_cap": is_past_notional,
        "order_too_small": lambda: (
            (entry.size - market.lot) * min(expected_px, stop_px) < SMALL_USD
            or any(0 < leg.size < market.lot for leg in request.legs)
        ),
        "stop_required": lambda: plain.stop is None and limits.stops.mode == "require",
        "stop_wrong_side": lambda: nearest <= ticks,
        "stop_too_close": lambda: (
            nearest - ticks < max(mark, expected_px) * limits.stops.min_distance_pct / 100
        ),
        "stop_past_liquidation": may_be_liquidated,
        "entry_deviation": lambda: mark * limits.max_entry_deviation_pct / 100 < ticks,
        "trade_risk_cap": is_past_caps,
        "market_risk_cap": is_past_caps,
        "portfolio_risk_cap": is_past_caps,
        "reward_to_risk": lambda: needs_reward and reward <= least_reward,
        "leverage_cap": lambda: holding and leverage.value > limits.max_leverage,
        "margin_mode": lambda: holding and limits.margin_mode not in (mode, "either"),
        "approval_rejected": lambda: limits.approval.mode == "copilot",
        "approval_expired": lambda: limits.approval.mode == "copilot",
    }
    return (
        {code for code, holds in reasons.items() if holds()}
        | daily_loss.get_valid_refusal_codes(request, ZERO)
        | owner_limits.get_valid_refusal_codes(request, entry)
    )
