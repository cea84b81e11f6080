"""The pure decision function that every interface calls."""

from decimal import Decimal
from typing import assert_never

from msgspec.structs import replace

from gateway.model.account import State
from gateway.model.instrument import SpotMarket
from gateway.model.order import Order, Status
from gateway.model.policy import Policy
from gateway.model.rejection import Code, Refusal
from gateway.model.request import Request
from gateway.protocol import actions
from gateway.risk import allowance
from gateway.risk.amendments import CANCEL_MISSING, decide_cancels, decide_modifies
from gateway.risk.bracket_builder import OptionalFees, get_allowed_fees, plan_bracket
from gateway.risk.checks.leverage import decide_leverage, decide_margin
from gateway.risk.decision import Decision, DecisionContext, Deferred, build_decision_context
from gateway.risk.exit_orders import build_exit_order, get_closable_position
from gateway.risk.opposite_orders import ExitAllocator
from gateway.risk.order_classifier import Bracket, classify_orders, resolve_market
from gateway.risk.shared_legs import distribute_shared_legs
from gateway.risk.spot_orders import decide_spot_exits, plan_spot_buy
from gateway.risk.trigger_entries import attach_to_trigger_entry, hold_bracket, release_fired_entry

CANCEL_ALL_NOTICE_MS = 5000
MAX_ALGO_ORDERS = 40


def decide_request(policy: Policy, state: State, request: Request, now_ms: int) -> Decision:
    """Check `request` against the account's `policy` and the caller's. `state` is not modified."""
    context = build_decision_context(policy, state, request, now_ms)
    refusal = _check_vault_and_expiry(context) or _decide_action(context, request.action)
    decision = refuse_all(request.action, refusal) if refusal else context.decision
    if decision.refusal and decision.refusal.code is not Code.MARKET_BUSY:  # that one is retried
        return decide_as_exits(policy, state, request, now_ms) or decision
    return decision


def decide_as_exits(policy: Policy, state: State, request: Request, now_ms: int) -> Decision | None:
    """Decide a refused request again, with its resting orders against a position as exits.

    Return None unless that places an exit: no check on entries may block the way out.
    """
    context, action = build_decision_context(policy, state, request, now_ms), request.action
    if not isinstance(action, actions.PlaceOrders) or _check_vault_and_expiry(context):
        return None
    if not any(map(ExitAllocator(context).find_position, action.orders)):
        return None
    context.prefers_exits = True
    is_refused = _decide_action(context, action) is not None
    decision = context.decision
    return None if is_refused or decision.changes.trades or not decision.placed else decision


def refuse_all(action: actions.Action, refusal: Refusal) -> Decision:
    return Decision(refused=dict.fromkeys(range(count_items(action)), refusal))


def find_refused_market(state: State, action: actions.Action, decision: Decision) -> str | None:
    """Return the market that caused `decision.refusal`, which need not be the batch's first."""
    if not decision.refused:
        return None
    item, refusal = next(iter(decision.refused.items()))
    market = state.markets.by_asset.get(actions.get_primary_asset(action, item))
    return refusal.market or (market.name if market else None)


def count_items(action: actions.Action) -> int:
    match action:
        case actions.PlaceOrders():
            return len(action.orders)
        case actions.Cancel() | actions.CancelByCloid():
            return len(action.cancels)
        case actions.BatchModify():
            return len(action.modifies)
    return 1


def _check_vault_and_expiry(context: DecisionContext) -> Refusal | None:
    request = context.request
    if request.vault and actions.normalize_address(request.vault) != context.state.vault:
        return Refusal(Code.ACTION_NOT_ALLOWED, "`vaultAddress` is not this agent's account")
    if request.expires_ms is not None and request.expires_ms < context.now_ms:
        return Refusal(Code.REQUEST_EXPIRED, "Action already expired")
    return None


def _decide_action(context: DecisionContext, action: actions.Action) -> Refusal | None:
    match action:
        case actions.PlaceOrders():
            return release_fired_entry(context) or _decide_orders(context, action)
        case actions.Cancel():
            decide_cancels(context, [(cancel.asset, cancel.oid) for cancel in action.cancels])
        case actions.CancelByCloid():
            decide_cancels(context, [(cancel.asset, cancel.cloid) for cancel in action.cancels])
        case actions.Modify():
            decide_modifies(context, [actions.Change(action.oid, action.order)])
        case actions.BatchModify():
            decide_modifies(context, action.modifies)
        case actions.UpdateLeverage():
            return decide_leverage(context, action)
        case actions.UpdateIsolatedMargin():
            return decide_margin(context, action)
        case actions.ScheduleCancel():
            return _decide_scheduled_cancel(context, action)
        case actions.TwapOrder() | actions.TrailingStop():
            return _decide_native_algo_order(context, action)
        case actions.TwapCancel():
            return _decide_twap_cancel(context, action)
        case actions.Noop():
            pass  # it only consumes a nonce, and the caller's nonces never reach the exchange
        case dict():
            detail = f"{actions.get_action_type(action)!a} is not signed: only trading is"
            return Refusal(Code.ACTION_NOT_ALLOWED, detail)
        case _:
            assert_never(action)
    return None


def _decide_orders(context: DecisionContext, action: actions.PlaceOrders) -> Refusal | None:
    """Exit orders are sent at once. The entries follow, and pass or fail together."""
    decision, classification = context.decision, classify_orders(context, action.orders)
    extras = get_allowed_fees(context, action)
    decide_spot_exits(context, action.orders, extras, classification)
    entry_refusal, orders_to_send = classification.entry_refusal, []
    for leg in classification.exit_legs:
        order = build_exit_order(context, leg, context.request.get_item_trade(leg.item))
        is_flat = isinstance(order, Refusal) and order.code is Code.NO_POSITION
        if is_flat and attach_to_trigger_entry(context, leg):
            continue
        if isinstance(order, Order):
            order = allowance.check_exit_order(context, order) or order
        if isinstance(order, Refusal):
            decision.refused[leg.item] = order
            entry_refusal = entry_refusal or (order if order.code is Code.STOP_REQUIRED else None)
        elif context.add_order(order, leg.item, leg.wire.cloid).status is Status.SENT:
            orders_to_send.append(order)
    if orders_to_send:
        context.add_batch(orders_to_send, builder=extras.builder)
    if not (entry_refusal or decision.placed):
        return _decide_entries(context, classification.brackets, extras)
    legs = [
        leg for bracket in classification.brackets for leg in (bracket.entry, *bracket.exit_legs)
    ]
    if entry_refusal:
        decision.refused |= {
            leg.item: entry_refusal for leg in legs if leg.item not in decision.placed
        }
    else:
        for leg in legs:
            decision.deferred.append(
                Deferred(replace(leg.wire, size=actions.format_number(leg.size)), leg.item)
            )
    return None


def _decide_entries(
    context: DecisionContext, brackets: list[Bracket], extras: OptionalFees
) -> Refusal | None:
    distribute_shared_legs(brackets)
    for bracket in brackets:
        decide_bracket = hold_bracket if bracket.entry.trigger else plan_bracket
        if isinstance(bracket.entry.market, SpotMarket):
            decide_bracket = plan_spot_buy
        if refusal := decide_bracket(context, bracket, extras):
            name = bracket.entry.market.name
            if any(other.entry.market.name != name for other in brackets):
                return replace(refusal, detail=f"{name}: {refusal.detail}", market=name)
            return refusal
    return None


def _decide_scheduled_cancel(
    context: DecisionContext, action: actions.ScheduleCancel
) -> Refusal | None:
    if action.time is not None and action.time < context.now_ms + CANCEL_ALL_NOTICE_MS:
        return Refusal(Code.BAD_REQUEST, "a scheduled cancel must be at least 5 seconds ahead")
    context.decision.changes.cancel_all_ms[context.agent] = action.time or 0
    return None


def _decide_native_algo_order(
    context: DecisionContext, action: actions.TwapOrder | actions.TrailingStop
) -> Refusal | None:
    """A TWAP or trailing stop passes only as an exit, and never counts as stop coverage."""
    order = action.twap if isinstance(action, actions.TwapOrder) else action
    market = resolve_market(context, order.asset)
    if isinstance(market, Refusal):
        return market
    position = get_closable_position(context, market, 1 if order.is_buy else -1, order.reduce_only)
    if isinstance(position, Refusal):
        return position
    if position.reported_size <= 0:
        return Refusal(Code.NO_POSITION, f"nothing of this {market.name} entry has filled")
    if len(position.algo_orders) >= MAX_ALGO_ORDERS:
        detail = f"{market.name} has had {MAX_ALGO_ORDERS} TWAPs and trailing stops; cancel one"
        return Refusal(Code.EXCHANGE_RESERVE, detail)
    cost = 1 + allowance.ACTIONS_PER_ORDER
    if refusal := allowance.check_spending(context, cost, allowance.Priority.OPTIONAL):
        return refusal
    size = actions.format_number(
        market.round_size(min(Decimal(order.size), position.reported_size))
    )
    if not order.reduce_only:
        context.record_repair("made reduce-only")
    rebuilt = replace(order, size=size, reduce_only=True)
    context.decision.forward[0] = (
        actions.TwapOrder(rebuilt) if isinstance(rebuilt, actions.Twap) else rebuilt
    )
    return None


def _decide_twap_cancel(context: DecisionContext, action: actions.TwapCancel) -> Refusal | None:
    market = resolve_market(context, action.asset)
    if isinstance(market, Refusal):
        return market
    position = context.state.get_agent_position(market.name, context.agent)
    if position is None or action.twap_id not in position.algo_orders:
        return CANCEL_MISSING
    context.decision.forward[0] = actions.TwapCancel(market.asset, action.twap_id)
    return None
