"""Price impact of a market order, from an order book or from the exchange's impact prices.

Both models measure against their own mid price, so a price move since the snapshot does not
appear as slippage or hide it.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from decimal import Decimal

from msgspec import Struct

from gateway.common.decimals import ZERO

VISIBLE_LEVEL_COUNT = 20  # `l2Book` lists at most this many levels per side
EXHAUSTED_BOOK_SLIPPAGE = Decimal("0.1")  # the exchange's limit for a market trigger

_IMPACT_NOTIONALS_USD = {"BTC": Decimal(20_000), "ETH": Decimal(20_000)}
_DEFAULT_IMPACT_NOTIONAL_USD = Decimal(6_000)

Level = tuple[Decimal, Decimal]  # price, size


class ImpactPrices(Struct, frozen=True):
    """`impactPxs`: the average fill prices of a sell and a buy of the impact notional."""

    bid: Decimal
    ask: Decimal
    mid: Decimal
    at_ms: int

    def estimate_impact_usd(self, name: str, side: int, size: Decimal) -> Decimal:
        """An upper bound up to the impact notional; beyond it the distance grows linearly."""
        distance = self.ask - self.mid if side > 0 else self.mid - self.bid
        if distance <= 0:  # the mid and the impact prices are from different blocks
            distance = self.ask - self.bid
        multiple = size * self.mid / _IMPACT_NOTIONALS_USD.get(name, _DEFAULT_IMPACT_NOTIONAL_USD)
        return size * distance * multiple if multiple > 1 else size * distance


class _BookSide:
    """Cumulative size and cost per level, best level first."""

    def __init__(self, levels: Sequence[Level], mid: Decimal) -> None:
        self._sizes, self._costs_usd, self._distances = [ZERO], [ZERO], [ZERO]
        for price, size in levels:
            distance = abs(price - mid)
            self._distances.append(distance)
            self._sizes.append(self._sizes[-1] + size)
            self._costs_usd.append(self._costs_usd[-1] + size * distance)
        if len(levels) < VISIBLE_LEVEL_COUNT or not self._sizes[-1]:  # no further level is known
            self._excess_distance = max(self._distances[-1], mid * EXHAUSTED_BOOK_SLIPPAGE)
            self._excess_slope = ZERO
        else:  # hidden levels are assumed to be half as dense as the visible ones
            self._excess_distance = self._distances[-1]
            self._excess_slope = self._distances[-1] / self._sizes[-1]

    def estimate_impact_usd(self, size: Decimal) -> Decimal:
        index = bisect_left(self._sizes, size)
        if index < len(self._sizes):
            return self._costs_usd[index] - (self._sizes[index] - size) * self._distances[index]
        excess = size - self._sizes[-1]
        return self._costs_usd[-1] + excess * (self._excess_distance + excess * self._excess_slope)


class BookDepth:
    """An `l2Book` snapshot. Levels have positive prices, and the best comes first."""

    def __init__(self, bids: Sequence[Level], asks: Sequence[Level], at_ms: int) -> None:
        """Raises `ValueError` if both `bids` and `asks` are empty."""
        best_prices = [levels[0][0] for levels in (bids, asks) if levels]
        if not best_prices:
            raise ValueError("the order book has no levels")
        mid = sum(best_prices, ZERO) / len(best_prices)
        self.at_ms, self._levels = at_ms, (bids, asks)
        self._bids, self._asks = _BookSide(bids, mid), _BookSide(asks, mid)

    def subtract_orders(self, sizes: Mapping[tuple[int, Decimal], Decimal]) -> BookDepth:
        """Return the book without `sizes`, which are by side and price."""
        bids, asks = (
            [(price, max(ZERO, size - sizes.get((side, price), ZERO))) for price, size in levels]
            for side, levels in zip((1, -1), self._levels, strict=True)
        )
        return BookDepth(bids, asks, self.at_ms)

    def estimate_impact_usd(self, side: int, size: Decimal) -> Decimal:
        return (self._asks if side > 0 else self._bids).estimate_impact_usd(size)
