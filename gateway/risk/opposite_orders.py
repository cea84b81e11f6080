"""Orders against a held position that lack the reduce-only flag.

One that trades at once is an exit. One that rests is an exit while the position is large enough
for all resting exits, because the exchange cancels the rest. Otherwise it is an entry with a stop.
"""

from collections.abc import Iterable
from decimal import Decimal

from msgspec import Struct, field

from gateway.common.decimals import ZERO
from gateway.model.account import Account
from gateway.model.order import Order, Role, Status
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal
from gateway.protocol.actions import IMMEDIATE, WireOrder, format_number
from gateway.risk.decision import DecisionContext


def get_reported_size(account: Account, position: Position) -> Decimal:
    """Return the held size, net of the reported fills of both sides."""
    opposite = account.get_position(position.market, -position.side)
    return position.reported_size - (max(ZERO, opposite.reported_size) if opposite else ZERO)


def _list_resting_orders(position: Position | None) -> list[Order]:
    return [
        order
        for order in (position.orders.values() if position else ())
        if order.tif and not (order.is_immediate or order.cancel_requested_ms)
        if order.status not in (Status.PLANNED, Status.ENDED)
    ]


def find_farthest_converted_exit(position: Position) -> Order | None:
    """Return the last to fill of the resting exits that the gateway made reduce-only."""
    exits = [order for order in _list_resting_orders(position) if order.is_made_reduce_only]
    return max(exits, key=lambda order: position.side * order.price, default=None)


def get_uncommitted_size(account: Account, position: Position, price: Decimal) -> Decimal:
    """Return the size that an exit at `price` can have, with no resting exit left to be cut."""
    side = position.side
    if farthest := find_farthest_converted_exit(position):
        price = side * max(side * price, side * farthest.price)
    opposite = account.get_position(position.market, -side)
    orders = [order for order in _list_resting_orders(position) if order.role is not Role.ENTRY]
    orders += [
        order
        for order in _list_resting_orders(opposite)
        if order.role is Role.ENTRY and side * (price - order.price) >= 0
    ]
    return get_reported_size(account, position) - sum([order.remaining for order in orders], ZERO)


def is_passive(context: DecisionContext, wire: WireOrder, position: Position) -> bool:
    """Return True if `wire`, a limit order against `position`, is expected to rest."""
    tif = wire.kind.limit and wire.kind.limit.tif
    quote = context.state.markets.quotes.get(position.market)
    if tif in IMMEDIATE or quote is None:
        return tif == "Alo"
    return tif == "Alo" or position.side * (Decimal(wire.price) - (quote.mid or quote.mark)) > 0


def check_managed_exit(
    context: DecisionContext, wire: WireOrder, position: Position
) -> Refusal | None:
    """Refuse a resting `/v1` exit for which the exchange would cancel an earlier one."""
    if not context.request.managed or wire.kind.trigger or not is_passive(context, wire, position):
        return None
    account = context.state.account
    held_size = get_reported_size(account, position)
    free_size = get_uncommitted_size(account, position, Decimal(wire.price))
    if min(Decimal(wire.size), held_size) <= free_size:
        return None
    return Refusal(
        Code.NO_POSITION,
        f"resting orders already close {format_number(min(held_size, held_size - free_size))} of "
        f"the {format_number(held_size)} {position.market} held; cancel one, or exit at the market",
    )


class ExitAllocator(Struct):
    """Divides the held quantities among the plain opposite orders of one request."""

    context: DecisionContext
    closed_sizes: dict[str, Decimal] = {}
    quoted_markets: set[str] = field(default_factory=set)  # whose resting orders are entries

    def find_position(self, wire: WireOrder) -> Position | None:
        """Return the caller's position if `wire` is a plain limit order against it."""
        context = self.context
        if wire.reduce_only or wire.kind.trigger or context.request.entries_only:
            return None
        market, side = context.state.markets.by_asset.get(wire.asset), -1 if wire.is_buy else 1
        if market is None:
            return None
        return context.state.get_agent_position(market.name, context.agent, side)

    def select_quoted_markets(self, wires: Iterable[WireOrder]) -> None:
        """In a two-sided market, or if they do not all fit, the passive orders are entries."""
        context = self.context
        if context.prefers_exits or context.own_policy.approval.mode == "copilot":
            return
        totals: dict[str, Decimal] = {}
        for wire in wires:
            position = self.find_position(wire)
            if position is None or position.market in self.quoted_markets:
                continue
            name = position.market
            totals[name] = totals.get(name, ZERO) + Decimal(wire.size)
            if is_passive(self.context, wire, position) and (
                position.is_two_sided or totals[name] > self._get_available_size(wire, position)
            ):
                self.quoted_markets.add(name)

    def allocate_exit_size(self, wire: WireOrder, size: Decimal) -> Decimal:
        """Return how much of `size` is sent as a reduce-only exit."""
        position = self.find_position(wire)
        if position is None:
            return ZERO
        if position.market in self.quoted_markets and is_passive(self.context, wire, position):
            return ZERO
        closed_size = self.closed_sizes.get(position.market, ZERO)
        size = max(ZERO, min(size, self._get_available_size(wire, position) - closed_size))
        self.closed_sizes[position.market] = closed_size + size
        return size

    def _get_available_size(self, wire: WireOrder, position: Position) -> Decimal:
        account = self.context.state.account
        if is_passive(self.context, wire, position):
            return get_uncommitted_size(account, position, Decimal(wire.price))
        return get_reported_size(account, position)
