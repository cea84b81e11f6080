"""The two sides of a market: which position comes first, and how their usage is totalled.

The exchange nets the sides, so a market uses as much of a limit as its worse side. A side counts
in full even while the other holds quantity, because a stop can close that quantity first.
"""

from collections.abc import Callable, Iterable
from decimal import Decimal

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.account import Account, get_opposite_key
from gateway.model.position import Position

Measure = Callable[[Position], Decimal]


class SideUsage(Struct, frozen=True):
    """One market's usage of a limit, by side, after a request's changes."""

    own_usd: Decimal
    opposite_usd: Decimal
    offset_usd: Decimal  # added to the current total, it gives the usage of all other markets

    def get_headroom_usd(self, limit_usd: Decimal) -> Decimal:
        """Return what the market's `limit_usd` leaves for the own side: negative if exceeded."""
        is_exceeded = self.opposite_usd > limit_usd and self.opposite_usd > self.own_usd
        return limit_usd - (self.opposite_usd if is_exceeded else self.own_usd)


NO_USAGE = SideUsage(ZERO, ZERO, ZERO)


def arrange_positions(account: Account, market: str) -> None:
    """Remove `market`'s empty positions, and store the one that holds quantity under its name."""
    positions, opposite_key = account.own_positions, get_opposite_key(market)
    first, second = positions.get(market), positions.get(opposite_key)
    if first and second:
        if first.trades and second.trades:
            first.is_two_sided = second.is_two_sided = True
        if (
            (second.held and not first.held)
            or first.is_empty
            or (second.trades and not first.trades)
        ):
            # Native algo orders stay under the market's name. These were for the other side.
            first.algo_orders, second.algo_orders = {}, second.algo_orders | first.algo_orders
            for algo_order in second.algo_orders.values():
                algo_order.cancel_requested = True
            first, second = positions[market], positions[opposite_key] = second, first
        if second.is_empty:
            del positions[opposite_key]
    if first and first.is_empty:
        del positions[market]


def sum_worse_sides(positions: Iterable[Position], measure: Measure) -> Decimal:
    """Return the sum, over markets, of the larger `measure` of each market's sides."""
    worst_usd: dict[str, Decimal] = {}
    for position in positions:
        if (amount_usd := measure(position)) >= worst_usd.get(position.market, ZERO):
            worst_usd[position.market] = amount_usd
    return sum(worst_usd.values(), ZERO)


def compute_side_usage(
    account: Account,
    market: str,
    side: int,
    measure: Measure,
    changes: Iterable[tuple[str, int, Decimal]],
) -> SideUsage:
    """Return the usage of `market` if each amount in `changes` is added to its market and side."""
    added_usd = {market: [ZERO, ZERO]}  # by market: on `side`, and on the opposite side
    for name, changed_side, amount_usd in changes:
        if name not in added_usd:
            added_usd[name] = [ZERO, ZERO]
        added_usd[name][changed_side != side] += amount_usd
    offset_usd = ZERO
    for name, totals_usd in added_usd.items():
        worse_usd = ZERO
        for position in account.list_positions(name):
            current_usd = measure(position)
            totals_usd[position.side != side] += current_usd
            worse_usd = max(worse_usd, current_usd)
        offset_usd -= worse_usd
        if name != market:
            offset_usd += max(totals_usd)
    own_usd, opposite_usd = added_usd[market]
    return SideUsage(own_usd, opposite_usd, offset_usd)
