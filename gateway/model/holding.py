"""The tokens that agents bought in spot pairs and outcome markets. Field names are a stored format.

The exchange has one balance for each token. The part that no `Holding` accounts for is the owner's.
"""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Self

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.instrument import OutcomeMarket, SpotMarket
from gateway.model.order import Order, Role, Status
from gateway.model.request import Trace
from gateway.model.trade import Trade


class Holding(Struct, omit_defaults=True):
    """One agent's tokens in one market, at their average cost."""

    id: str  # of the buy that opened it
    market: str
    agent: str
    opened_ms: int
    trace: Trace | None = None
    size: Decimal = ZERO  # after fees in the token, so it can be off the lot grid
    cost_usd: Decimal = ZERO  # of `size`, with `fees_usd`
    fees_usd: Decimal = ZERO
    sold: Trade | None = None  # the totals of its sales, for the trade report
    is_dust: bool = False  # sold down to less than one lot, and reported as an ended trade
    stop_px: Decimal | None = None  # the gateway sells at this mark; it is not on the exchange
    close_cause: str | None = None  # set while the gateway sells it: `stop` or `guardian`
    failures: int = 0  # consecutive sales that the exchange rejected
    failed_ms: int = 0


class SpotStop(Struct, frozen=True, omit_defaults=True):
    """A change of a gateway-run stop."""

    market: str
    agent: str
    price: Decimal
    is_triggered: bool = False


class SpotListing(Struct, frozen=True, omit_defaults=True):
    """A market as it was listed at a buy. Each type has its own field, so that it decodes."""

    pair: SpotMarket | None = None
    outcome: OutcomeMarket | None = None

    @classmethod
    def from_market(cls, market: SpotMarket) -> Self:
        return cls(outcome=market) if isinstance(market, OutcomeMarket) else cls(market)

    @property
    def market(self) -> SpotMarket | None:
        return self.pair or self.outcome


class SpotPosition(Struct, omit_defaults=True):
    """The holdings and working orders of all agents in one market."""

    market: str
    last_px: Decimal  # the last recorded price, for a valuation without a quote
    holdings: dict[str, Holding] = {}  # by agent
    orders: dict[str, Order] = {}  # by cloid
    lot: Decimal = ZERO  # a smaller holding is dust
    bought_ms: int = 0  # the exchange's time of the last buy
    listing: SpotListing | None = None  # a sale after a restart needs no read

    @property
    def size(self) -> Decimal:
        return sum([holding.size for holding in self.holdings.values()], ZERO)

    def list_orders(self, agent: str | None = None, side: int = 0) -> list[Order]:
        return [
            order
            for order in self.orders.values()
            if agent in (None, order.agent) and side in (0, order.side)
        ]

    def get_pending_orders(self) -> list[Order]:
        """Return the orders that await a response, a fill or a cancel."""
        return [
            order
            for order in self.orders.values()
            if order.status is not Status.OPEN or order.cancel_requested_ms
        ]

    def get_pending_cost_usd(self, agent: str | None = None) -> Decimal:
        """The cost of the buys that rest, are in flight, or have unbooked fills."""
        return sum([order.remaining * order.price for order in self.list_orders(agent, 1)], ZERO)

    def get_free_size(self, agent: str) -> Decimal:
        """The size that `agent` holds and has not offered for sale."""
        holding = self.holdings.get(agent)
        offered = sum([order.remaining for order in self.list_orders(agent, -1)], ZERO)
        return max(ZERO, holding.size - offered) if holding else ZERO


SpotPositions = Mapping[str, SpotPosition]


def iterate_holdings(positions: SpotPositions, agent: str | None = None) -> Iterator[Holding]:
    for position in positions.values():
        for holding in position.holdings.values():
            if agent in (None, holding.agent):
                yield holding


def list_spot_orders(positions: SpotPositions, agent: str | None = None) -> list[Order]:
    return [order for position in positions.values() for order in position.list_orders(agent)]


def list_spot_buys(positions: SpotPositions, agent: str | None = None) -> list[Order]:
    return [order for order in list_spot_orders(positions, agent) if order.role is Role.ENTRY]


def list_pending_spot_orders(positions: SpotPositions) -> list[Order]:
    return [order for position in positions.values() for order in position.get_pending_orders()]
