"""The trades and orders on one side of one market.

A market has one agent, and at most one `Position` for each side. The exchange nets positions, so
at most one of the two holds quantity. Only fills change the held size.
"""

from collections.abc import Iterable, Iterator
from decimal import Decimal

from msgspec import Struct, field

from gateway.common.decimals import ZERO
from gateway.model.order import Order, Role, Status
from gateway.model.trade import Trade


class NativeAlgoOrder(Struct):
    """A TWAP or trailing stop that the exchange executes."""

    is_twap: bool
    cancel_requested: bool = field(default=False, name="cancel_wanted")


class Position(Struct):
    market: str
    agent: str
    side: int
    trades: dict[str, Trade] = {}
    orders: dict[str, Order] = {}
    algo_orders: dict[int, NativeAlgoOrder] = field(default_factory=dict, name="passed")
    raw_usd: Decimal = ZERO  # isolated margin less the position's signed cost
    margin_changed_ms: int = 0
    is_two_sided: bool = False  # the market has had trades on both sides at once since it opened
    # Totals and indexes, so that decision time does not depend on the number of trades.
    held: Decimal = ZERO
    pending: Decimal = ZERO
    pending_cost_usd: Decimal = ZERO
    risk_usd: Decimal = ZERO
    loosest: Decimal | None = None  # cached; None if invalidated
    tightest: Decimal | None = None  # no stop level is tighter; None if unknown
    # Orders that belong to no open trade.
    unassigned_cloids: dict[str, None] = field(default_factory=dict, name="unbound")
    # Orders awaiting a response, a fill or a cancel.
    pending_cloids: dict[str, None] = field(default_factory=dict, name="unsettled")
    # Trades changed since the stop monitor's last pass.
    dirty_trade_ids: dict[str, None] = field(default_factory=dict, name="touched")

    @property
    def is_empty(self) -> bool:
        return not (self.trades or self.orders or self.algo_orders)

    @property
    def exposure(self) -> Decimal:
        return self.held + self.pending

    @property
    def loosest_px(self) -> Decimal | None:
        if self.loosest is None:
            levels = [trade.loosest_px for trade in self.trades.values()]
            self.loosest = (min if self.side > 0 else max)(levels, default=None)
        return self.loosest

    def find_tightest_px(self) -> Decimal | None:
        levels = [trade.get_tightest_px() for trade in self.trades.values()]
        return (max if self.side > 0 else min)(levels, default=None)

    @property
    def reported_size(self) -> Decimal:
        """The held size, including fills that are reported and not yet booked."""
        ended = [order for order in self.get_pending_orders() if order.final_size is not None]
        return self.held + self.side * sum(order.side * order.remaining for order in ended)

    def get_pending_orders(self) -> list[Order]:
        return list(map(self.orders.__getitem__, self.pending_cloids))

    def filter_pending_orders(self, status: Status) -> list[Order]:
        orders = self.orders
        return [order for cloid in self.pending_cloids if (order := orders[cloid]).status is status]

    def get_open_trades(self, ids: Iterable[str | None]) -> list[Trade]:
        """Return the trades in `ids` that are still open."""
        return [trade for trade_id in ids if (trade := self.trades.get(trade_id or ""))]

    def get_orders(self, trade: Trade) -> list[Order]:
        return [self.orders[cloid] for cloid in trade.orders]

    def get_entry(self, trade: Trade) -> Order | None:
        return self.orders[trade.entry] if trade.entry else None

    def get_shared_orders(self) -> Iterator[Order]:
        """Yield the orders that the caller placed for the whole position, without a trade ID."""
        orders = (self.orders[cloid] for cloid in self.unassigned_cloids)
        return (order for order in orders if order.trade is None)

    def get_shared_stops(self) -> Iterator[Order]:
        return (order for order in self.get_shared_orders() if order.role is Role.STOP)

    @property
    def has_shared_stops(self) -> bool:
        return bool(self.unassigned_cloids) and any(self.get_shared_stops())

    def has_pending_cancel(self) -> bool:
        return any(order.cancel_requested_ms for order in self.get_pending_orders())

    def has_entry_in_flight(self) -> bool:
        return any(
            order.role is Role.ENTRY and order.status in (Status.SENT, Status.UNKNOWN)
            for order in self.get_pending_orders()
        )
