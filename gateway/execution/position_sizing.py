"""Sizes and prices an `EntryIntent` as a request to the order engine. Nothing is sent."""

from decimal import ROUND_FLOOR, Decimal

from msgspec import Struct
from msgspec.structs import replace

from gateway.common.decimals import ZERO
from gateway.execution.order_client import (
    SETTLE_TIMEOUT_SECONDS,
    OrderClient,
    build_limit_order,
    build_trigger_order,
)
from gateway.execution.target_ladder import Ladder, divide_size
from gateway.model.instrument import Market, Quote
from gateway.model.policy import Policy
from gateway.model.rejection import Code, Refusal, build_rejection
from gateway.model.request import Request
from gateway.model.risk_math import (
    Costs,
    get_min_order_size,
    get_unit_risk,
    select_better_price,
    shift_price,
)
from gateway.model.risk_math import get_size_for_risk as size_for_risk
from gateway.portfolio.headroom import get_daily_headroom
from gateway.portfolio.limits import get_entry_caps
from gateway.protocol import actions
from gateway.risk.checks.managed_orders import (
    check_breakout,
    check_daily_headroom,
    check_free_margin,
)
from gateway.risk.checks.order import compute_cap_headroom
from gateway.risk.decision import Decision
from gateway.risk.entry_context import get_band_px
from gateway.risk.entry_context import get_costs as costs_of
from gateway.risk.exit_orders import round_stop_px

CENT = Decimal("0.01")
# Shares of the deviation band that successive tries may pay. Risk is counted from the worst
# price, so a first try at the band's edge would leave much of the stated risk unused.
CHASE_STEPS: tuple[Decimal, ...] = (Decimal("0.1"), Decimal("0.4"), Decimal(1))
STOP_ATRS = Decimal("1.5")
MAX_DERIVED_STOP_PCT = 25
TARGET_RATIO = 2
USABLE_HEADROOM = Decimal("0.99")  # Of the leverage and depth limits, which move with prices.
ALWAYS_FITTED_CODES = (
    Code.ACCOUNT_LEVERAGE_CAP,
    Code.MARKET_DEPTH,
    Code.DAILY_LOSS_CAP,
    Code.WEEKLY_LOSS_CAP,
)
_CODES_FITTED_BY_DEFAULT = (*ALWAYS_FITTED_CODES, Code.NOTIONAL_CAP)  # Without `risk_usd`.
MAX_FITS = 3  # The engine's size limits, the daily loss limit and free margin.


class EntryIntent(Struct, frozen=True):
    market: Market
    side: int
    stop_px: Decimal | None
    target_px: Decimal | None
    entry_px: Decimal | None = None
    risk_usd: Decimal | None = None  # None uses all the headroom under the caps.
    size: Decimal | None = None  # An explicit size, instead of `risk_usd`.
    ladder: Ladder = ()  # Several targets. `target_px` is then their weighted mean.
    can_chase: bool = False  # Whether an explicit `size` may take several orders.
    is_trigger: bool = False  # Whether the entry waits until the mark reaches `entry_px`.

    @property
    def is_single_order(self) -> bool:
        return self.size is not None and not self.can_chase


class SizingAttempt(Struct, frozen=True):
    price: Decimal
    rests: bool


class SizedRequest(Struct, frozen=True):
    request: Request
    limited_by: Code | None = None  # The limit that reduced the size.
    decision: Decision | None = None  # if `request` has been previewed
    refusal: Refusal | None = None


class SizingResult(Struct, frozen=True):
    request: Request
    decision: Decision
    refusal: Refusal | None
    limited_by: Code | None


def get_last_quote(client: OrderClient, market: Market) -> Quote:
    """Return the latest quote. The risk engine decides whether it is stale."""
    if quote := client.engine.state.markets.quotes.get(market.name):
        return quote
    raise build_rejection(Code.STALE_PRICE, f"{market.name} has no price yet")


def get_chase_px(
    client: OrderClient, intent: EntryIntent, share: Decimal, anchor_px: Decimal
) -> Decimal:
    """Return the mid plus `share` of the band, within the bands of `anchor_px` and the mark."""
    market, side, policy = intent.market, intent.side, client.caller.policy
    quote = get_last_quote(client, market)
    price = shift_price(quote.mid or quote.mark, side, policy.max_entry_deviation_pct * share)
    edge_px = get_band_px(policy, market, side, select_better_price(side, anchor_px, quote.mark))
    return select_better_price(side, market.round_price(price, up=side > 0), edge_px)


def get_first_attempt(client: OrderClient, intent: EntryIntent) -> SizingAttempt:
    """Return a limit order if `entry_px` is better than the market, or else a market order."""
    market, side, quote = intent.market, intent.side, get_last_quote(client, intent.market)
    if intent.entry_px is not None:
        entry_px = market.round_price(intent.entry_px, up=side < 0)
        is_passive = side * ((quote.mid or quote.mark) - entry_px) > 0
        if is_passive or intent.is_single_order or intent.is_trigger:
            return SizingAttempt(entry_px or intent.entry_px, rests=True)
    share = CHASE_STEPS[0 if intent.size is None else -1]
    return SizingAttempt(get_chase_px(client, intent, share, quote.mark), rests=False)


def get_expected_entry_px(client: OrderClient, intent: EntryIntent) -> Decimal:
    """Return the price from which a default stop and target are measured."""
    attempt, mark = get_first_attempt(client, intent), get_last_quote(client, intent.market).mark
    if intent.is_trigger:
        return attempt.price
    return select_better_price(intent.side, attempt.price, mark) if attempt.rests else mark


def is_entry_past_market(client: OrderClient, intent: EntryIntent) -> bool:
    """Return True if `entry_px` is above the market for a long, or below it for a short."""
    if intent.entry_px is None or intent.is_single_order:
        return False
    quote = get_last_quote(client, intent.market)
    prices = (quote.mark, quote.mid or quote.mark)
    return all(intent.side * (intent.entry_px - price) > 0 for price in prices)


def compute_volatility_stop(policy: Policy, side: int, entry_px: Decimal, atr: Decimal) -> Decimal:
    distance_pct = min(100 * STOP_ATRS * atr / entry_px, Decimal(MAX_DERIVED_STOP_PCT))
    return shift_price(
        entry_px, -side, min(max(distance_pct, 2 * policy.stops.min_distance_pct), Decimal(99))
    )


def compute_default_target(
    policy: Policy, intent: EntryIntent, entry_px: Decimal, stop_px: Decimal
) -> Decimal:
    """Return a target that meets `min_reward_to_risk` even for a fill at the band's edge."""
    market, side = intent.market, intent.side
    edge_px = get_band_px(policy, market, side, entry_px)
    default_distance = TARGET_RATIO * abs(entry_px - stop_px)
    needed = abs(edge_px - entry_px) + (policy.min_reward_to_risk or 0) * abs(edge_px - stop_px)
    target_px = max(entry_px + side * max(default_distance, needed), entry_px / 100)
    return market.round_price(target_px, up=side > 0)


def add_required_target(client: OrderClient, intent: EntryIntent) -> EntryIntent:
    """Add the default target if `intent` has a stop and no target, and the policy needs one."""
    policy = client.caller.policy
    if intent.target_px or not intent.stop_px or not policy.min_reward_to_risk:
        return intent
    entry_px = get_expected_entry_px(client, intent)
    target_px = compute_default_target(policy, intent, entry_px, intent.stop_px)
    return replace(intent, target_px=target_px)


def get_costs(client: OrderClient, market: Market) -> Costs:
    return costs_of(client.engine.state, client.caller.policy, market)


def get_unit_risk_usd(client: OrderClient, intent: EntryIntent, price: Decimal) -> Decimal:
    stop_px = round_stop_px(intent.market, intent.side, intent.stop_px or price)
    return get_unit_risk(intent.side, price, stop_px, get_costs(client, intent.market))


def build_entry_request(
    client: OrderClient,
    intent: EntryIntent,
    attempt: SizingAttempt,
    size: Decimal,
    risk_usd: Decimal | None,
) -> Request:
    market, side = intent.market, intent.side
    orders = [
        build_limit_order(market, side, size, attempt.price, "Gtc" if attempt.rests else "Ioc")
    ]
    if intent.is_trigger:
        orders[0].kind = actions.OrderKind(trigger=actions.Trigger(True, orders[0].price, "sl"))
    if intent.stop_px:
        orders.append(build_trigger_order(market, side, size, intent.stop_px, "sl"))
    if intent.ladder:
        targets = divide_size(market, side, size, intent.ladder)
        orders += [build_trigger_order(market, side, part, px, "tp") for px, part in targets]
    elif intent.target_px:
        orders.append(build_trigger_order(market, side, size, intent.target_px, "tp"))
    action = actions.PlaceOrders(orders, "na")
    return client.build_request(action, risk_limit_usd=risk_usd, entries_only=True)


def get_tightest_cap(client: OrderClient, intent: EntryIntent) -> tuple[Decimal, str]:
    """Return the headroom for a new entry on this side of the market, and the name of its cap."""
    engine, market = client.engine, intent.market.name
    all_caps = get_entry_caps(engine.policy, engine.state, client.caller, engine.clock(), market)
    return compute_cap_headroom(all_caps, engine.state, market, intent.side)[1:]


def get_risk_headroom_usd(client: OrderClient, intent: EntryIntent) -> Decimal:
    """Return the risk that the tightest cap leaves for a new entry in this market."""
    return get_tightest_cap(client, intent)[0]


def floor_to_cents(amount_usd: Decimal) -> Decimal:
    return amount_usd.quantize(CENT, ROUND_FLOOR)


def get_trade_cap_usd(client: OrderClient, market: str | None = None) -> Decimal:
    engine = client.engine
    all_caps = get_entry_caps(engine.policy, engine.state, client.caller, engine.clock(), market)
    return min(caps.trade_usd for caps in all_caps)


def get_min_entry_size(client: OrderClient, market: Market, price: Decimal) -> Decimal:
    """Return the smallest valid size at both the limit `price` and the mark."""
    return get_min_order_size(market, price, get_last_quote(client, market).mark)


def get_size_for_risk(
    client: OrderClient, intent: EntryIntent, price: Decimal, risk_usd: Decimal
) -> Decimal:
    """Return the largest size within `risk_usd`, or zero if the stop is on the wrong side."""
    market, side = intent.market, intent.side
    stop_px = round_stop_px(market, side, intent.stop_px or price)
    if side * (price - stop_px) <= 0:
        return ZERO
    return size_for_risk(market, side, price, stop_px, get_costs(client, market), risk_usd)


def build_full_request(client: OrderClient, intent: EntryIntent) -> SizedRequest:
    """Build one request for the whole of `intent`."""
    attempt, market = get_first_attempt(client, intent), intent.market
    if intent.size is not None:
        return SizedRequest(build_entry_request(client, intent, attempt, intent.size, None))
    remaining_usd = get_risk_headroom_usd(client, intent)
    risk_usd = remaining_usd if intent.risk_usd is None else intent.risk_usd
    size = get_size_for_risk(client, intent, attempt.price, risk_usd)
    min_size = get_min_entry_size(client, market, attempt.price)
    if size and risk_usd > remaining_usd:
        # Size at the best price, so that the risk engine cannot make it fit by repricing.
        quote = get_last_quote(client, market)
        best_px = select_better_price(intent.side, attempt.price, quote.mid or quote.mark)
        size = max(size, get_size_for_risk(client, intent, best_px, risk_usd)) + market.lot
    return build_fitted_request(client, intent, attempt, max(size, min_size), risk_usd)


def build_fitted_request(
    client: OrderClient,
    intent: EntryIntent,
    attempt: SizingAttempt,
    size: Decimal,
    risk_usd: Decimal,
) -> SizedRequest:
    """Size down to the limits other than the risk caps. An explicit `size` is never changed."""
    sized = SizedRequest(build_entry_request(client, intent, attempt, size, risk_usd))
    min_size = get_min_entry_size(client, intent.market, attempt.price)
    codes = _CODES_FITTED_BY_DEFAULT if intent.risk_usd is None else ALWAYS_FITTED_CODES
    for _ in range(MAX_FITS if intent.size is None else 0):
        sized = _preview_request(client, intent, sized)
        refusal = sized.refusal
        if not refusal or refusal.code not in codes:
            break
        size = get_offered_size(intent.market, refusal, min_size)
        if size < min_size:
            break
        sized = SizedRequest(
            build_entry_request(client, intent, attempt, size, risk_usd), refusal.code
        )
    return sized


def _preview_request(client: OrderClient, intent: EntryIntent, sized: SizedRequest) -> SizedRequest:
    decision = client.engine.preview_decision(sized.request)
    refusal = _find_refusal(client, intent, decision)
    return SizedRequest(sized.request, sized.limited_by, decision, refusal)


def get_offered_size(market: Market, refusal: Refusal, min_size: Decimal) -> Decimal:
    """Return the size that `refusal` offers, less a margin if its limit moves with prices."""
    size = refusal.would_pass.get("size", ZERO)
    if refusal.code in (Code.ACCOUNT_LEVERAGE_CAP, Code.MARKET_DEPTH) and size >= min_size:
        return max(min_size, market.round_size(size * USABLE_HEADROOM))
    return size


def get_daily_budget_usd(client: OrderClient) -> Decimal:
    engine = client.engine
    return get_daily_headroom(engine.policy, engine.state, client.caller, engine.clock())[0]


def check_daily_budget(
    client: OrderClient, intent: EntryIntent, decision: Decision
) -> Refusal | None:
    """Keep a size that the gateway chooses within the daily and weekly loss limits."""
    if decision.refusal or intent.size is not None:
        return None
    engine, trade = client.engine, decision.changes.trades[0]
    headroom_usd, code = get_daily_headroom(
        engine.policy, engine.state, client.caller, engine.clock()
    )
    if refusal := check_daily_headroom(trade, headroom_usd, code):
        size = get_size_for_risk(client, intent, trade.limit_px, headroom_usd)
        if size >= get_min_entry_size(client, intent.market, trade.limit_px):
            return replace(refusal, would_pass={"size": size})
    return refusal


def _find_refusal(client: OrderClient, intent: EntryIntent, decision: Decision) -> Refusal | None:
    refusal = decision.refusal or check_daily_budget(client, intent, decision)
    return refusal or check_free_margin(client.engine.state, intent.market, decision)


def _evaluate_trigger_entry(client: OrderClient, intent: EntryIntent) -> SizingResult:
    """Estimate the size at the trigger price. Recent losses may decay before the entry fires."""
    attempt, policies = (
        get_first_attempt(client, intent),
        (client.engine.policy, client.caller.policy),
    )
    risk_usd = intent.risk_usd or min(policy.max_risk_per_trade_usd for policy in policies)
    min_size = get_min_order_size(intent.market, attempt.price, attempt.price)
    size = intent.size or max(min_size, get_size_for_risk(client, intent, attempt.price, risk_usd))
    request = build_entry_request(client, intent, attempt, size, None)
    decision = client.engine.preview_decision(request)
    return SizingResult(request, decision, decision.refusal, None)


def evaluate_entry(client: OrderClient, intent: EntryIntent) -> SizingResult:
    """Size `intent` as one entry and run every pre-trade check on it. Nothing is sent."""
    if intent.is_trigger:
        return _evaluate_trigger_entry(client, intent)
    sized, refusal = build_full_request(client, intent), None
    sized = sized if sized.decision else _preview_request(client, intent, sized)
    assert sized.decision is not None
    if intent.entry_px and not intent.is_single_order:
        policy, mark = client.caller.policy, get_last_quote(client, intent.market).mark
        refusal = check_breakout(policy, intent.market, intent.side, intent.entry_px, mark)
    return SizingResult(sized.request, sized.decision, refusal or sized.refusal, sized.limited_by)


async def evaluate_when_settled(client: OrderClient, intent: EntryIntent) -> SizingResult:
    """Evaluate `intent` once the market has a live quote and no pending fill or cancel."""

    def is_busy(result: SizingResult) -> bool:
        return result.refusal is not None and result.refusal.code is Code.MARKET_BUSY

    # This also subscribes to a thin market's book, without which its depth is unknown.
    await client.engine.state.markets.watchlist.wait_for_live_quote(intent.market.name)
    if not is_busy(result := evaluate_entry(client, intent)):
        return result
    await client.engine.wait_until(
        lambda: not is_busy(evaluate_entry(client, intent)), SETTLE_TIMEOUT_SECONDS
    )
    return evaluate_entry(client, intent)
