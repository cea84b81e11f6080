"""Decides orders, cancels and modifies in spot pairs and outcome markets."""

from msgspec.structs import replace

from gateway.model.holding import SpotListing, SpotStop
from gateway.model.instrument import SpotMarket, get_asset_kind, is_spot_asset
from gateway.model.order import Order, Role, Status
from gateway.model.rejection import Code, Refusal
from gateway.portfolio.limits import get_decay_window_ms
from gateway.portfolio.spot_updater import create_spot_trade
from gateway.protocol.actions import WireOrder, format_number
from gateway.risk.bracket_builder import OptionalFees, build_entry_context
from gateway.risk.checks.registry import run_spot_checks
from gateway.risk.decision import DecisionContext, Deferred
from gateway.risk.order_classifier import Bracket, Classification, Leg, parse_leg
from gateway.risk.spot_sales import build_sale

_NO_TRIGGERS = Refusal(
    Code.ACTION_NOT_ALLOWED,
    "the exchange takes no trigger order in spot and outcome markets; "
    "send the order without one, or set a gateway-run stop over /v1",
)


def _resolve_spot_market(context: DecisionContext, wire: WireOrder) -> SpotMarket | Refusal:
    """A holding can be sold after its budget has left the policy."""
    kind, state = get_asset_kind(wire.asset), context.state
    has_budget = context.policy.get_budget(kind) and context.own_policy.get_budget(kind)
    if not has_budget and (wire.is_buy or not state.account.spot_positions):
        detail = f"asset {wire.asset} is refused until the policy sets `{kind}.max_cost_usd`"
        return Refusal(Code.ACTION_NOT_ALLOWED, detail)
    market = state.markets.spot_by_asset.get(wire.asset)
    return market or Refusal(Code.UNKNOWN_MARKET, f"asset {wire.asset} is not listed")


def _parse_spot_leg(context: DecisionContext, item: int, wire: WireOrder) -> Leg | Refusal:
    market = _resolve_spot_market(context, wire)
    if isinstance(market, Refusal):
        return market
    trigger = wire.kind.trigger
    if trigger and not (context.request.managed and trigger.tpsl == "sl" and not wire.is_buy):
        return _NO_TRIGGERS
    if wire.is_buy and wire.reduce_only:
        return Refusal(Code.NO_POSITION, f"a reduce-only buy of {market.symbol} reduces nothing")
    return parse_leg(context, item, wire, market)


def decide_spot_exits(
    context: DecisionContext,
    wires: list[WireOrder],
    fees: OptionalFees,
    classification: Classification,
) -> None:
    """Decide the sales and stops in `wires`, and add the buys to `classification`."""
    sales = []
    buys: dict[int, Bracket] = {}
    for item, wire in enumerate(wires):
        if not is_spot_asset(wire.asset):
            continue
        leg, refusal = _parse_spot_leg(context, item, wire), None
        if isinstance(leg, Refusal):
            refusal = leg
            # A buy must not be sent without an order that was intended to go with it.
            classification.entry_refusal = classification.entry_refusal or leg
        elif leg.side > 0:
            buys[wire.asset] = Bracket(leg)
            classification.brackets.append(buys[wire.asset])
        elif leg.trigger and wire.asset in buys:
            buys[wire.asset].exit_legs.append(leg)
        elif leg.trigger:
            refusal = _decide_stop(context, leg)
        else:
            sale = build_sale(context, leg, context.state.markets.spot_by_asset[wire.asset])
            if isinstance(sale, Order):
                sales.append(_add_sale(context, sale, leg))
            else:
                refusal = sale
        if refusal:
            context.decision.refused[item] = refusal
    if sales:
        context.add_batch(sales, builder=fees.builder)


def _add_sale(context: DecisionContext, sale: Order, leg: Leg) -> Order:
    """A sale is not reduce-only, so it must be recognised by its cloid if its record is lost."""
    context.add_order(sale, leg.item)
    if leg.wire.cloid:
        sale.client_cloid = leg.wire.cloid.lower()
        sale.aliases = (sale.client_cloid,)
    return sale


def _decide_stop(context: DecisionContext, leg: Leg) -> Refusal | None:
    name, state = leg.market.name, context.state
    position = state.account.spot_positions.get(name)
    if position is None or (holding := position.holdings.get(context.agent)) is None:
        return Refusal(Code.NO_POSITION, f"this agent holds no {name}")
    level = format_number(leg.level)
    if holding.stop_px and leg.level < holding.stop_px:
        detail = f"the stop at {level} is below the current one at {format_number(holding.stop_px)}"
        return Refusal(Code.STOP_LOOSENED, detail, leg.level, holding.stop_px)
    if (quote := state.get_fresh_quote(name, context.now_ms)) and leg.level >= quote.mark:
        detail = f"the stop at {level} must be below the price of {format_number(quote.mark)}"
        return Refusal(Code.STOP_WRONG_SIDE, detail, leg.level, quote.mark)
    context.decision.changes.spot_stops.append(SpotStop(name, context.agent, leg.level))
    return None


def plan_spot_buy(
    context: DecisionContext, bracket: Bracket, extras: OptionalFees
) -> Refusal | None:
    """A buy pays no builder or priority fee, so `extras` is not passed on."""
    entry = build_entry_context(context, bracket, extras)
    if refusal := run_spot_checks(entry):
        return refusal
    leg, changes = bracket.entry, context.decision.changes
    name, agent, now_ms = leg.market.name, context.agent, context.now_ms
    if entry.price != leg.price:
        context.record_repair(f"entry price {leg.price:f} clamped to {format_number(entry.price)}")
    trade_id = f"T{context.state.account.trades_made + len(changes.trades) + 1}"
    order = Order("", name, agent, Role.ENTRY, 1, leg.size, entry.price, now_ms, leg.tif)
    order.trade, order.placed_ms = trade_id, now_ms
    context.add_order(order, leg.item, leg.wire.cloid)
    trade = create_spot_trade(trade_id, name, agent, leg.size, entry.price, now_ms)
    trade.entry, trade.trace = order.cloid, context.request.trace
    trade.risk_usd = trade.compute_risk_usd()
    changes.trades.append(trade)
    listing = SpotListing.from_market(context.state.markets.spot_by_name[name])
    position = context.state.account.spot_positions.get(name)
    if position is None or position.listing != listing:
        changes.spot_listings += (listing,)
    changes.spot_stops += [SpotStop(name, agent, stop.level) for stop in bracket.exit_legs]
    if (
        window_ms := get_decay_window_ms(context.own_policy)
    ) > context.state.account.loss_memory_ms:
        changes.loss_memory_ms = window_ms
    context.add_batch([order])
    return None


def find_spot_order(context: DecisionContext, asset: int, reference: int | str) -> Order | None:
    """Return the agent's newest working order with the oid or cloid `reference`."""
    market = context.state.markets.spot_by_asset.get(asset)
    position = context.state.account.spot_positions.get(market.name) if market else None
    reference = reference.lower() if isinstance(reference, str) else reference
    for order in reversed(position.list_orders(context.agent) if position else []):
        if order.status is not Status.ENDED and reference in (
            order.oid,
            order.cloid,
            *order.aliases,
        ):
            return order
    return None


def decide_spot_modify(
    context: DecisionContext, item: int, old: Order, wire: WireOrder
) -> Refusal | None:
    """Check a new buy before the cancel, so that a refusal leaves `old` unchanged."""
    leg = _parse_spot_leg(context, item, wire)
    if isinstance(leg, Refusal):
        return leg
    if leg.side != old.side or leg.trigger:
        return Refusal(Code.BAD_REQUEST, "a modify cannot change an order's side or type")
    if leg.size == old.size:
        leg.size = old.remaining
    if leg.side > 0:
        entry = build_entry_context(context, Bracket(leg), OptionalFees())
        replaced = create_spot_trade(
            old.trade or "", old.market, old.agent, old.remaining, old.price, old.placed_ms
        )
        entry.set_replaced_trade(replaced)
        if refusal := run_spot_checks(entry):
            return refusal
    decision = context.decision
    decision.cancelled[item] = old
    decision.changes.cancel.append((old.market, old.cloid))
    replacement = replace(wire, size=format_number(leg.size))
    decision.deferred.append(Deferred(replacement, item, old, old.booked))
    return None
