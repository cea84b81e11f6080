"""The result of `decide_request`: a refusal or an exact action for each item of a request."""

from decimal import Decimal

from msgspec import Struct, field

from gateway.common.decimals import ZERO
from gateway.model.account import State
from gateway.model.changes import Changes
from gateway.model.client_order_id import OWN_CLOID_PREFIX
from gateway.model.held_order import HeldOrder
from gateway.model.order import Order, Role
from gateway.model.policy import Policy
from gateway.model.rejection import Refusal
from gateway.model.request import Request
from gateway.model.trade import Trade
from gateway.portfolio.limits import Caps
from gateway.portfolio.trade_totals import TradeTotals
from gateway.protocol.actions import (
    Builder,
    Grouping,
    PlaceOrders,
    TradingAction,
    UpdateLeverage,
    WireOrder,
)


class Batch(Struct):
    """Orders that are sent in one signed action."""

    action: PlaceOrders
    orders: list[Order]


class Deferred(Struct):
    """An order that is decided after the rest of its request has been executed."""

    order: WireOrder
    item: int | None
    after_cancel_of: Order | None = None
    booked_before: Decimal = ZERO  # by `after_cancel_of`, when this order was deferred
    is_attached_stop: bool = False  # the gateway chose it
    stop_of: Trade | None = None  # supplies the stop level, which may tighten meanwhile


class Decision(Struct):
    changes: Changes = field(default_factory=Changes)
    batches: list[Batch] = []
    forward: dict[int, TradingAction] = {}  # actions that create no `Order`
    placed: dict[int, Order] = {}
    cancelled: dict[int, Order] = {}
    refused: dict[int, Refusal] = {}
    deferred: list[Deferred] = []
    held_oids: dict[int, int] = {}  # of the items that the gateway holds
    held_cancels: list[int] = []  # the items that cancel a held order
    repairs: list[str] = []
    clamp_refusals: dict[
        int, Refusal
    ] = {}  # the cause of a clamp, reported if the entry does not fill
    leverage_first: dict[str, UpdateLeverage] = {}  # to be set before deciding again

    @property
    def refusal(self) -> Refusal | None:
        return next(iter(self.refused.values())) if self.refused else None

    @property
    def can_wait(self) -> bool:
        """False if it places an order, or modifies a resting exit, which starts with a cancel."""
        return not self.placed and all(
            order.role is Role.ENTRY for order in self.cancelled.values()
        )


class ExitCosts(Struct, frozen=True):
    """The state's inputs to the depth check of an entry on one side of one market."""

    side_risk_usd: Decimal
    other_risk_usd: Decimal  # of the other markets
    other_sizes: dict[tuple[str, int], tuple[Decimal, Decimal]]  # with the loosest stop, by side
    limit_usd: Decimal  # of the account's total exit cost


class SideCache(Struct):
    """Results that are equal for all of a decision's entries on one side of one market.

    They depend only on the state, the policies and the time, which are constant in a decision.
    """

    has_passed_checks: bool = False  # those in `SIDE_CHECKS`
    caps: tuple[Caps, Caps] | None = None  # the account's and the agent's
    exposure_headroom_usd: Decimal | None = None
    exit_costs: ExitCosts | None = None


class DecisionContext(Struct):
    """The inputs of one decision, and the `Decision` under construction."""

    policy: Policy  # the account's
    state: State
    request: Request
    now_ms: int
    agent: str  # the caller's name
    own_policy: Policy  # the caller's
    decision: Decision = field(default_factory=Decision)
    prefers_exits: bool = False  # resting orders against a position are exits as far as they fit
    # The agent's share, cached by priority and time: copies with a later `now_ms` share it.
    available_actions: dict[tuple[int, int], int | None] = {}
    batch_totals: TradeTotals | None = None  # see `get_batch_totals`
    side_caches: dict[tuple[str, int, int], SideCache] = {}  # by market, side and time

    def get_side_cache(self, market: str, side: int) -> SideCache:
        return self.side_caches.setdefault((market, side, self.now_ms), SideCache())

    def get_batch_totals(self) -> TradeTotals:
        """Return the totals of the trades that the decision has accepted so far."""
        totals = self.batch_totals = self.batch_totals or TradeTotals()
        for trade in self.decision.changes.trades[len(totals.trades) :]:
            totals.add_trade(self.state, trade)
        return totals

    def add_order(
        self, order: Order, item: int | None, requested_cloid: str | None = None
    ) -> Order:
        """Add `order` to the decision, under `requested_cloid` if that is unused."""
        account, changes = self.state.account, self.decision.changes
        order.cloid = changes.generate_cloid(account, self.agent, self.now_ms)
        if requested_cloid or self.request.fired_orders:
            self._apply_requested_cloid(order, requested_cloid and requested_cloid.lower())
        changes.orders.append(order)
        if item is not None:
            self.decision.placed[item] = order
        return order

    def _apply_requested_cloid(self, order: Order, cloid: str | None) -> None:
        account, changes = self.state.account, self.decision.changes
        if held := self._find_fired_order(cloid):
            order.client_oid, cloid = held.oid, held.wire.cloid
            order.aliases += (held.oid, cloid) if cloid else (held.oid,)
        elif cloid and not [
            other for other in changes.orders if other.cloid == cloid or cloid in other.aliases
        ]:
            is_used = cloid in account.finished or any(
                cloid in position.orders for position in account.own_positions.values()
            )
            is_used = is_used or any(
                cloid in spot.orders for spot in account.spot_positions.values()
            )
            if not is_used and not cloid.startswith(OWN_CLOID_PREFIX):
                order.cloid = cloid
            elif cloid not in order.aliases:
                order.aliases += (cloid,)
        if cloid and cloid != order.cloid and not cloid.startswith(OWN_CLOID_PREFIX):
            order.client_cloid = cloid

    def _find_fired_order(self, cloid: str | None) -> HeldOrder | None:
        fired_orders = self.request.fired_orders
        if not fired_orders:
            return None
        return next((held for held in fired_orders if held.placeholder_cloid == cloid), None)

    def add_batch(
        self, orders: list[Order], grouping: Grouping = "na", builder: Builder | None = None
    ) -> None:
        self.decision.batches.append(build_batch(self.state, orders, grouping, builder))

    def record_repair(self, text: str) -> None:
        self.decision.repairs.append(text)


def build_decision_context(
    policy: Policy, state: State, request: Request, now_ms: int
) -> DecisionContext:
    caller = request.caller
    return DecisionContext(policy, state, request, now_ms, caller.name, caller.policy)


def build_batch(
    state: State, orders: list[Order], grouping: Grouping = "na", builder: Builder | None = None
) -> Batch:
    wires = [order.to_wire(state.markets.get_asset(order.market)) for order in orders]
    return Batch(PlaceOrders(wires, grouping, builder), orders)
