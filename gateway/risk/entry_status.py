"""Whether a caller can enter now, and if not, why and until when.

Every interface shows this answer. It comes from the pre-trade checks, run on a probe entry.
"""

from bisect import bisect_left
from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from gateway.common.clock import format_time_ms
from gateway.model.account import State
from gateway.model.instrument import Market
from gateway.model.policy import Policy
from gateway.model.rejection import Code, Refusal
from gateway.model.request import Caller, Request
from gateway.model.risk_math import get_min_order_size
from gateway.portfolio.limits import get_decay_window_ms
from gateway.protocol import actions
from gateway.risk.bracket_builder import OptionalFees, build_entry_context
from gateway.risk.checks.order import get_risk_headroom
from gateway.risk.checks.registry import ACCOUNT_CHECKS
from gateway.risk.checks.size_limits import check_account_leverage
from gateway.risk.decision import build_decision_context
from gateway.risk.entry_context import EntryContext
from gateway.risk.order_classifier import classify_orders

MIN_HEADROOM_USD = Decimal("0.01")


class EntryStatus(Struct, frozen=True):
    can_enter: bool  # False if every entry, in any market, would be refused
    blockers: list[Refusal]  # in the order of the checks

    def get_until_ms(self) -> int | None:
        """Return when the last blocker ends, or None if any has no known end."""
        ends = [blocker.until_ms or 0 for blocker in self.blockers]
        return max(ends) if ends and all(ends) else None


def build_probe_entry(
    policy: Policy, state: State, caller: Caller, market: Market, now_ms: int
) -> EntryContext:
    """Build the smallest market buy, for checks that do not depend on its stop or target."""
    quote = state.markets.quotes.get(market.name)
    price = market.round_price(quote.mark, up=True) if quote else Decimal(1)
    size = get_min_order_size(market, price, quote.mark if quote else price)
    order = actions.WireOrder(
        market.asset,
        True,
        actions.format_number(price),
        actions.format_number(size),
        False,
        actions.OrderKind(limit=actions.Limit("Ioc")),
    )
    request = Request(caller, actions.PlaceOrders([order], "na"), entries_only=True)
    context = build_decision_context(policy, state, request, now_ms)
    bracket = classify_orders(context, [order]).brackets[0]
    return build_entry_context(context, bracket, OptionalFees())


def get_entry_status(policy: Policy, state: State, caller: Caller, now_ms: int) -> EntryStatus:
    markets = state.markets.by_name.values()
    quoted = next((item for item in markets if state.get_fresh_quote(item.name, now_ms)), None)
    if (market := quoted or next(iter(markets), None)) is None:
        refusal = Refusal(Code.STALE_PRICE, "the exchange's markets have not been read yet")
        return EntryStatus(False, [refusal])
    entry = build_probe_entry(policy, state, caller, market, now_ms)
    refusals = [check(entry) for check in ACCOUNT_CHECKS]
    is_equity_known = quoted and state.runtime.unreconciled_reason is None
    # A buy of spot tokens or outcomes has its own budget, and can pass while these caps are full.
    if is_equity_known and not (caller.policy.spot or caller.policy.outcomes):
        refusals += [_check_risk_headroom(entry), check_account_leverage(entry)]
    blockers = [refusal for refusal in refusals if refusal]
    return EntryStatus(not blockers, blockers)


def _check_risk_headroom(entry: EntryContext) -> Refusal | None:
    def get_headroom(now_ms: int) -> tuple[Code, Decimal, str]:
        context = replace(entry.context, now_ms=now_ms)
        return get_risk_headroom(replace(entry, context=context), in_any_market=True)

    now_ms = entry.context.now_ms
    code, headroom_usd, cap = get_headroom(now_ms)
    if headroom_usd >= MIN_HEADROOM_USD:
        return None
    times_ms = range(now_ms, now_ms + get_decay_window_ms(entry.context.own_policy) + 2000, 1000)
    index = bisect_left(times_ms, True, key=lambda ms: get_headroom(ms)[1] >= MIN_HEADROOM_USD)
    if index == len(times_ms):
        return Refusal(code, f"{cap} leaves nothing; close a trade or tighten a stop")
    detail = f"{cap} leaves nothing until {format_time_ms(times_ms[index])}"
    return Refusal(code, detail, until_ms=times_ms[index])
