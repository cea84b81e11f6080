"""The address's action allowance: a reserve for closes and needed stops, and a share per agent.

The exchange grants 10,000 actions plus one per USDC traded, and never renews them. Each item of
a batch counts. A cancel has a higher limit but increments the same counter, so it is reserved
when its order is placed, and is never refused. A unified account also has a daily limit.
"""

from collections.abc import Iterator
from decimal import Decimal
from enum import IntEnum

from gateway.common.clock import HOUR_MS, MINUTE_MS
from gateway.common.decimals import ZERO
from gateway.model.account import Account, RuntimeStatus, State
from gateway.model.instrument import MIN_ORDER_USD
from gateway.model.order import Order, Role, Status
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal
from gateway.model.trade import Trade
from gateway.portfolio import stop_coverage
from gateway.risk.decision import DecisionContext

UNIFIED_DAILY_ACTIONS = 50_000
BASE_RESERVE = 20
ACTIONS_PER_ORDER = 2  # its cancel, and its placement or replacement by the stop monitor
RISK_STEPS = 3  # reserved stop moves between a trade's first stop and its entry price
ACTIONS_PER_TRADE = 4 + 2 * RISK_STEPS  # its close, a stop repair, a retry of each, those moves
EXPIRY_PENALTY = 5  # the exchange's multiplier for an action that arrives after `expiresAfter`
THROTTLE_INTERVAL_MS = 10_000  # an exhausted address gets one action per interval
LOW_SPARE_ACTIONS = 500
SOLE_AGENT_WEIGHT = 9  # a sole agent leaves a tenth for a later one
MARKET_CLOSE_PCT = Decimal(1)  # a close priced this far through the mark is a market order
MAX_FAILURES = 3


class Priority(IntEnum):
    """The value is how many actions a request must leave above the reserve."""

    MARKET_ENTRY = 0  # only volume earns actions, so these are the last to be refused
    TIGHTER_STOP = 30
    OPTIONAL = 100


def count_reserved(state: State) -> int:
    """The actions needed to protect and close every trade, and to cancel every order."""
    count = BASE_RESERVE + state.runtime.external_order_count
    for position in state.account.own_positions.values():
        count += ACTIONS_PER_TRADE * len(position.trades)
        count += ACTIONS_PER_ORDER * (len(position.orders) + len(position.algo_orders))
    for spot_position in state.account.spot_positions.values():
        count += ACTIONS_PER_ORDER * (len(spot_position.orders) + len(spot_position.holdings))
    return count


def count_daily_left(account: Account, now_ms: int) -> int | None:
    """None without a daily limit. Its window is undocumented, so the last 24 hours count."""
    if account.mode != "unified":
        return None
    first_hour = now_ms // HOUR_MS - 24
    used = sum([count for hour, count in account.hourly_actions.items() if hour >= first_hour])
    return UNIFIED_DAILY_ACTIONS - used


def count_left(state: State, now_ms: int) -> int | None:
    """The lower of both limits, negative if overdrawn. None until the allowance is read."""
    actions_left, daily_left = state.runtime.actions_left, count_daily_left(state.account, now_ms)
    if actions_left is None:
        return daily_left
    return int(actions_left) if daily_left is None else min(int(actions_left), daily_left)


def count_spare(state: State, now_ms: int) -> int | None:
    """The actions above the reserve, negative inside it."""
    actions_left = count_left(state, now_ms)
    return None if actions_left is None else actions_left - count_reserved(state)


def can_replace_orders(state: State) -> bool:
    """Whether the stop monitor can resize every open order without spending the reserve."""
    spare = count_spare(state, state.account.last_nonce)  # a nonce is a timestamp
    return spare is None or spare >= ACTIONS_PER_ORDER * state.count_open_orders()


def describe_allowance(state: State, now_ms: int) -> str:
    actions_left = count_left(state, now_ms) or 0
    text = f"the account has {max(0, actions_left)} exchange actions left"
    if actions_left == count_daily_left(state.account, now_ms):
        return f"{text} of a unified account's {UNIFIED_DAILY_ACTIONS} in 24 hours"
    return f"{text}, and earns one for each USDC that it trades"


def get_usage(health: RuntimeStatus, agent: str, now_ms: int) -> Decimal:
    """The actions that `agent` spent and has not earned back. One is forgiven per minute."""
    usage, minute = health.action_usage.get(agent, (ZERO, 0))
    return max(ZERO, usage - max(0, now_ms // MINUTE_MS - minute))


def record_actions(
    health: RuntimeStatus, agent: str | None, count: Decimal | int, now_ms: int
) -> None:
    """A negative `count` is a refund, or the USDC volume of a fill."""
    if health.actions_left is not None:
        health.actions_left -= count
    if agent:
        usage = max(ZERO, get_usage(health, agent, now_ms) + count)
        health.action_usage[agent] = usage, now_ms // MINUTE_MS


def count_available(
    state: State, agent: str, now_ms: int, priority: Priority = Priority.OPTIONAL
) -> int | None:
    """The actions that `agent` may spend now: its usage may not exceed what it leaves to others."""
    spare = count_spare(state, now_ms)
    if spare is None:
        return None
    spare -= priority
    agents = state.account.agents
    weight = 1 if len(agents) > (agent in agents) else SOLE_AGENT_WEIGHT
    usage = int(get_usage(state.runtime, agent, now_ms))
    return max(0, (weight * spare - usage) // (weight + 1))


def check_spending(context: DecisionContext, cost: int, priority: Priority) -> Refusal | None:
    """Refuse if `cost` actions, added to those of the decision so far, exceed the agent's share."""
    state, changes = context.state, context.decision.changes
    cost += (1 + ACTIONS_PER_ORDER) * (len(changes.orders) + len(context.decision.deferred))
    cost += ACTIONS_PER_TRADE * len(changes.trades)
    cache, key = context.available_actions, (priority, context.now_ms)
    if key not in cache:
        cache[key] = count_available(state, context.agent, context.now_ms, priority)
    available = cache[key]
    if available is None or cost <= available:
        return None
    detail = (
        f"{describe_allowance(state, context.now_ms)}; this request needs {cost} and this agent's "
        f"share is {available}; the rest is kept for other agents, stops and exits"
    )
    return Refusal(Code.EXCHANGE_RESERVE, detail, Decimal(cost), Decimal(available))


def check_entry(context: DecisionContext, leg_count: int, *, is_immediate: bool) -> Refusal | None:
    """An entry expires soon, so each of its legs is budgeted at the expiry penalty."""
    priority = Priority.MARKET_ENTRY if is_immediate else Priority.OPTIONAL
    return check_spending(context, ACTIONS_PER_TRADE + EXPIRY_PENALTY * leg_count, priority)


def check_exit_order(
    context: DecisionContext, order: Order, *, is_modify: bool = False
) -> Refusal | None:
    """For a stop, target or exit. Only a real close or a needed stop may spend the reserve."""
    position = context.state.account.get_position(order.market, order.position_side)
    assert position is not None
    scope = position.trades.get(order.trade or "", position)
    is_tighter = order.role is Role.STOP and (
        position.side * (order.level - (scope.loosest_px or order.level)) > 0
    )
    priority = Priority.TIGHTER_STOP if is_tighter else Priority.OPTIONAL
    refusal = check_spending(context, 1 + ACTIONS_PER_ORDER + is_modify, priority)
    if refusal is None:
        return None
    if order.is_immediate:
        advice = _find_close_fault(context, position, order)
    elif order.role is Role.STOP:
        advice = _find_stop_fault(context, position, order)
    else:
        advice = "a market close still passes"
    if advice is None:
        return None
    return Refusal(refusal.code, f"{refusal.detail}; {advice}", refusal.seen, refusal.limit)


def _find_close_fault(context: DecisionContext, position: Position, close: Order) -> str | None:
    """Return why `close` would spend an action and earn none, or None if it can fill."""
    quote = context.state.get_fresh_quote(position.market, context.now_ms)
    held = position.trades[close.trade].exposure if close.trade else position.exposure

    def is_large(order: Order) -> bool:
        value_usd = order.size * (quote.mark if quote else order.price)
        return value_usd >= MIN_ORDER_USD or order.size >= position.reported_size

    def is_market(order: Order) -> bool:
        if quote is None:
            return is_large(order)
        distance_pct = 100 * order.side * (order.price - quote.mark) / quote.mark
        return is_large(order) and distance_pct >= MARKET_CLOSE_PCT

    if not is_large(close):
        return f"a partial close must be worth ${MIN_ORDER_USD}"
    daily_left = count_daily_left(context.state.account, context.now_ms)
    is_daily_scarce = daily_left is not None and daily_left < count_reserved(context.state)
    if is_daily_scarce and 2 * close.size < held:
        return "a close of half the size or more still passes"  # volume earns no daily actions
    is_limit = not is_market(close)
    in_flight = [order for order in _list_in_flight(context, position, close) if order.is_immediate]
    if sum([order.size for order in in_flight if is_limit or is_market(order)], ZERO) >= held:
        return "a close of this size is already in flight"
    failures = [
        order for order in _list_failures(context, position, close) if is_limit or is_market(order)
    ]
    if quote and is_limit:
        is_marketable = close.side * (close.price - (quote.mid or quote.mark)) > 0
        if not is_marketable or len(failures) >= MAX_FAILURES:
            return f"a close priced {MARKET_CLOSE_PCT}% or more through the mark still passes"
    return _find_retry_fault(context, failures)


def _find_stop_fault(context: DecisionContext, position: Position, stop: Order) -> str | None:
    """Return why `stop` is not needed, or None if it is."""
    trades = [position.trades[stop.trade]] if stop.trade else list(position.trades.values())
    trades = [trade for trade in trades if trade.held] or trades
    in_flight = _list_in_flight(context, position, stop)
    levels = [sent.level for sent in in_flight if sent.role is Role.STOP and sent.size >= stop.size]
    is_duplicate = any(position.side * (level - stop.level) >= 0 for level in levels)
    is_full_size = stop.size >= sum([trade.held or trade.exposure for trade in trades], ZERO)
    is_risk_step = is_full_size and any(
        _crosses_risk_step(trade, stop.level, levels) for trade in trades
    )
    if is_duplicate or not (is_risk_step or _covers_gap(position, stop)):
        return "the current stop stays, and a market close still passes"
    return _find_retry_fault(context, list(_list_failures(context, position, stop)))


def _covers_gap(position: Position, stop: Order) -> bool:
    quantities = stop_coverage.get_exposed_quantities(position, *position.trades.values())
    before = stop_coverage.match_stops(position, quantities, stop_coverage.is_retained_or_sent).gaps
    after = stop_coverage.match_stops(
        position, quantities, stop_coverage.is_retained_or_sent, stop
    ).gaps
    return stop_coverage.sum_sizes(after) < stop_coverage.sum_sizes(before)


def _crosses_risk_step(trade: Trade, level: Decimal, in_flight_levels: list[Decimal]) -> bool:
    """Levels only tighten, so this is true at most `RISK_STEPS` times per trade."""
    distance = trade.entry_px - trade.first_stop_px
    if trade.side * distance <= 0:
        return False

    def count_steps(stop_px: Decimal) -> int:
        return min(RISK_STEPS, int(RISK_STEPS * (stop_px - trade.first_stop_px) / distance))

    return count_steps(level) > max(map(count_steps, [trade.loosest_px, *in_flight_levels]))


def _list_in_flight(context: DecisionContext, position: Position, order: Order) -> list[Order]:
    """Return the in-flight exit orders for the quantity of `order`, including this request's."""
    orders = position.filter_pending_orders(Status.SENT) + context.decision.changes.orders
    orders = [sent for sent in orders if (sent.market, sent.side) == (order.market, order.side)]
    return [sent for sent in orders if sent.trade in (None, order.trade)]


def _list_failures(context: DecisionContext, position: Position, order: Order) -> Iterator[Order]:
    """Orders like `order` that the exchange rejected since the last success, newest first."""
    opened_ms = max(trade.opened_ms for trade in position.trades.values())
    kind = order.market, order.role, order.is_immediate
    for previous in reversed(context.state.account.finished.values()):
        if (previous.market, previous.role, previous.is_immediate) != kind or previous.is_repair:
            continue
        if previous.changed_ms < opened_ms or not previous.error:
            return
        if not previous.error.startswith("backstay:"):  # those never reached the exchange
            yield previous


def _find_retry_fault(context: DecisionContext, failures: list[Order]) -> str | None:
    if len(failures) < MAX_FAILURES:
        return None
    wait_ms = failures[0].changed_ms + THROTTLE_INTERVAL_MS - context.now_ms
    if not 0 < wait_ms <= THROTTLE_INTERVAL_MS:
        return None
    return (
        f"the exchange rejected the last {len(failures)} attempts ({failures[0].error:.100}), "
        f"so retry in {-(-wait_ms // 1000)} s"
    )
