"""Classifies the orders of a batch by their effect on the position, not by their flags."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from gateway.model.instrument import Market, is_spot_asset
from gateway.model.rejection import Code, Refusal
from gateway.protocol.actions import IMMEDIATE, TimeInForce, Trigger, WireOrder
from gateway.risk.decision import DecisionContext
from gateway.risk.opposite_orders import ExitAllocator

FLOAT_ERROR_LOTS = Decimal("1e-6")  # A size this close below a lot means that lot, as in 0.3 - 0.1.


class Leg(Struct, gc=False):
    item: int
    wire: WireOrder
    market: Market
    side: int
    size: Decimal
    price: Decimal
    level: Decimal  # the trigger price, or else the limit price
    trigger: Trigger | None
    tif: TimeInForce | None
    is_stop: bool

    @property
    def is_immediate(self) -> bool:
        return self.tif in IMMEDIATE


class Bracket(Struct):
    entry: Leg
    exit_legs: list[Leg] = []

    def accepts_leg(self, leg: Leg) -> bool:
        if leg.market is not self.entry.market or leg.side == self.entry.side:
            return False
        return not leg.is_immediate


class Classification(Struct):
    brackets: list[Bracket] = []
    exit_legs: list[Leg] = []  # stops, targets and exits for existing positions
    entry_refusal: Refusal | None = None


def resolve_market(context: DecisionContext, asset: int) -> Market | Refusal:
    if market := context.state.markets.by_asset.get(asset):
        return market
    if is_spot_asset(asset):
        return Refusal(Code.ACTION_NOT_ALLOWED, f"asset {asset} is not a perpetual market")
    return Refusal(Code.UNKNOWN_MARKET, f"asset {asset} is not listed")


def parse_leg(
    context: DecisionContext, item: int, wire: WireOrder, spot_market: Market | None = None
) -> Leg | Refusal:
    market = spot_market or resolve_market(context, wire.asset)
    if isinstance(market, Refusal):
        return market
    size, price, trigger = Decimal(wire.size), Decimal(wire.price), wire.kind.trigger
    side, tif = 1 if wire.is_buy else -1, wire.kind.limit.tif if wire.kind.limit else None
    level = Decimal(trigger.trigger_px) if trigger else price
    is_stop = trigger is not None and trigger.tpsl == "sl"
    leg = Leg(item, wire, market, side, size, price, level, trigger, tif, is_stop)
    if level < market.get_tick_size(level):
        return Refusal(Code.BAD_REQUEST, f"the price {level:f} is below the market's tick")
    leg.size = market.round_size(size)
    if size and leg.size == size:
        return leg
    leg.size = market.round_size(size + market.lot * FLOAT_ERROR_LOTS)
    if not leg.size and (size or not leg.trigger):  # a trigger of size 0 means the whole position
        return Refusal(Code.ORDER_TOO_SMALL, f"the size {wire.size} is below one lot, {market.lot}")
    if leg.size != size:
        direction = "down" if leg.size < size else "up"
        context.record_repair(f"size {wire.size} rounded {direction} to {leg.size:f}")
    return leg


def classify_orders(context: DecisionContext, wires: list[WireOrder]) -> Classification:
    classification = Classification()
    allocator = ExitAllocator(context)
    allocator.select_quoted_markets(wires)
    unassigned_legs: list[Leg] = []
    for item, wire in enumerate(wires):
        if is_spot_asset(wire.asset):  # see `decide_spot_exits`
            continue
        leg = parse_leg(context, item, wire)
        if isinstance(leg, Refusal):
            context.decision.refused[item] = leg
            # An entry must not be sent without a leg that was intended for it.
            classification.entry_refusal = classification.entry_refusal or leg
        elif _is_trigger_entry(context, leg, wires):
            classification.brackets.append(Bracket(leg))
        elif leg.trigger or wire.reduce_only:
            for bracket in reversed(classification.brackets):
                if bracket.accepts_leg(leg):
                    bracket.exit_legs.append(leg)
                    break
            else:
                unassigned_legs.append(leg)
        else:
            if closing := allocator.allocate_exit_size(wire, leg.size):
                classification.exit_legs.append(replace(leg, size=closing))
                leg.size -= closing
            if leg.size:
                classification.brackets.append(Bracket(leg))
    for leg in unassigned_legs:
        owner = next(
            (bracket for bracket in classification.brackets if _is_leading_trigger(leg, bracket)),
            None,
        )
        (owner.exit_legs if owner else classification.exit_legs).append(leg)
    for bracket in classification.brackets:
        for leg in _list_position_level_legs(context, bracket):
            bracket.exit_legs.remove(leg)
            classification.exit_legs.append(leg)
    return classification


def _is_trigger_entry(context: DecisionContext, leg: Leg, wires: list[WireOrder]) -> bool:
    """Python clients send stops without reduce-only, so that flag alone does not decide."""
    if leg.trigger is None or leg.wire.reduce_only or not leg.size:
        return False
    market_wires = [(item, wire) for item, wire in enumerate(wires) if wire.asset == leg.wire.asset]
    following = next((wire for item, wire in market_wires if item > leg.item), None)
    if following and following.reduce_only and following.is_buy != leg.wire.is_buy:
        return True  # it brings its own exit orders
    if any(
        wire.is_buy != leg.wire.is_buy and not (wire.reduce_only or wire.kind.trigger)
        for _, wire in market_wires
    ):
        return False  # it belongs to that limit or market entry
    return not any(
        position.agent == context.agent and position.trades and position.side != leg.side
        for position in context.state.account.list_positions(leg.market.name)
    )


def _list_position_level_legs(context: DecisionContext, bracket: Bracket) -> list[Leg]:
    """An entry without a stop is not a bracket, so these legs stay with the held position."""
    entry, has_stop = bracket.entry, False
    for leg in bracket.exit_legs:
        if leg.is_stop and leg.item > entry.item:
            return []
        has_stop |= leg.is_stop
    if context.request.managed or not bracket.exit_legs:
        return []
    position = context.state.get_agent_position(entry.market.name, context.agent, entry.side)
    if position is None or position.reported_size <= 0:
        return []
    is_managed = context.own_policy.stops.mode == "manage"
    return [leg for leg in bracket.exit_legs if is_managed or not (leg.trigger or has_stop)]


def _is_leading_trigger(leg: Leg, bracket: Bracket) -> bool:
    """A trigger listed before an entry belongs to it, unless it has one of the same type."""
    has_same_type = any(other_leg.is_stop == leg.is_stop for other_leg in bracket.exit_legs)
    return leg.trigger is not None and bracket.accepts_leg(leg) and not has_same_type
