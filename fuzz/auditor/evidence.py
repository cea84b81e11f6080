"""The auditor's inputs: policy limits, requests and signed actions."""

import re
from decimal import Decimal
from typing import Any

from msgspec import Struct

from gateway.model.instrument import is_spot_asset
from gateway.protocol import actions

_CODE = re.compile(r"backstay: (\w+):")


class StopLimits(Struct, frozen=True):
    mode: str
    min_distance_pct: Decimal
    slippage_allowance_pct: Decimal
    attach_distance_pct: Decimal


class ApprovalLimits(Struct, frozen=True):
    mode: str


class RateLimits(Struct, frozen=True):
    trade_writes_per_minute: int


class StreakLimits(Struct, frozen=True):
    count: int
    pause_minutes: Decimal


class BlackoutLimits(Struct, frozen=True):
    impact: str
    before_minutes: int
    after_minutes: int


class HoursLimits(Struct, frozen=True):
    timezone: str
    days: tuple[str, ...]
    from_: str
    to: str


class MarketLimits(Struct, frozen=True):
    max_risk_per_trade_usd: Decimal | None
    max_risk_per_trade_pct: Decimal | None
    max_market_risk_pct: Decimal | None
    max_position_notional_usd: Decimal | None
    max_leverage: int | None
    allowed_sides: tuple[str, ...] | None


class BudgetLimits(Struct, frozen=True):
    max_cost_usd: Decimal


class PolicyLimits(Struct, frozen=True):
    """The keys of a policy file."""

    max_risk_per_trade_usd: Decimal
    max_portfolio_risk_usd: Decimal
    max_market_risk_pct: Decimal
    min_reward_to_risk: Decimal | None
    loss_decay_minutes: Decimal
    max_drawdown_pct: Decimal
    max_entry_deviation_pct: Decimal
    max_leverage: int
    max_account_leverage: Decimal | None
    margin_mode: str
    allowed_markets: tuple[str, ...] | None
    max_open_positions: int | None
    max_position_notional_usd: Decimal | None
    max_daily_loss_usd: Decimal | None
    max_trades_per_day: int | None
    max_entries_per_minute: int | None
    max_risk_per_trade_pct: Decimal | None
    max_portfolio_risk_pct: Decimal | None
    max_weekly_loss_usd: Decimal | None
    max_consecutive_losses: StreakLimits | None
    allowed_sides: tuple[str, ...] | None
    markets: dict[str, MarketLimits]
    blackout: BlackoutLimits | None
    trading_hours: HoursLimits | None
    require_underlying_open: bool
    spot: BudgetLimits | None
    outcomes: BudgetLimits | None
    stops: StopLimits
    approval: ApprovalLimits
    rates: RateLimits


class Leg(Struct, frozen=True):
    """One order, asked for or signed."""

    asset: int
    side: int
    size: Decimal
    price: Decimal
    level: Decimal  # its trigger, or else its price
    kind: str  # a time in force, "sl" or "tp"
    is_market: bool
    reduce_only: bool
    cloid: str | None

    @property
    def is_immediate(self) -> bool:
        return self.kind in actions.IMMEDIATE

    @property
    def is_trigger(self) -> bool:
        return self.kind in ("sl", "tp")

    @property
    def may_open(self) -> bool:
        return not self.reduce_only and not self.is_trigger

    @property
    def may_open_later(self) -> bool:
        """It is a trigger entry, unless it reduces a position."""
        return not self.reduce_only and self.is_trigger and self.size > 0


def parse_legs(action: actions.Action) -> list[Leg]:
    match action:
        case actions.PlaceOrders():
            return [_parse_leg(order) for order in action.orders]
        case actions.Modify():
            return [_parse_leg(action.order)]
        case actions.BatchModify():
            return [_parse_leg(change.order) for change in action.modifies]
    return []


def _parse_leg(order: actions.WireOrder) -> Leg:
    trigger, limit, price = order.kind.trigger, order.kind.limit, Decimal(order.price)
    return Leg(
        order.asset,
        1 if order.is_buy else -1,
        Decimal(order.size),
        price,
        Decimal(trigger.trigger_px) if trigger else price,
        trigger.tpsl if trigger else limit.tif if limit else "",
        bool(trigger and trigger.is_market),
        order.reduce_only,
        order.cloid,
    )


def get_order_references(action: actions.Action) -> list[int | str]:
    """The orders that a cancel or a modify names."""
    match action:
        case actions.Cancel():
            return [cancel.oid for cancel in action.cancels]
        case actions.CancelByCloid():
            return [cancel.cloid for cancel in action.cancels]
        case actions.Modify():
            return [action.oid]
        case actions.BatchModify():
            return [change.oid for change in action.modifies]
    return []


class AuditedCall(Struct, eq=False):
    """An agent's call to `/v1`. Its work may go on after its answer."""

    agent: str
    limits: PolicyLimits
    name: str
    arguments: dict[str, Any]
    # The auditor sets the remaining fields.
    requested_ms: int = 0
    is_approved: bool = False
    seq: int = 0  # of the row that holds its key
    decision_seq: int = 0  # of its latest decision
    body: dict[str, Any] | None = None
    requests: list[AuditedRequest] = []
    child_entries: list[SignedAction] = []  # its entries

    @property
    def key(self) -> str | None:
        return self.arguments.get("idempotency_key")

    def get_decimal(self, name: str) -> Decimal | None:
        return Decimal(self.arguments[name]) if name in self.arguments else None


class AuditedRequest(Struct, eq=False):
    """A caller's request, from the moment that it is made until it is answered."""

    agent: str
    limits: PolicyLimits
    action: actions.Action
    key: str | None = None
    trade: str | None = None  # as an earlier answer named it
    risk_limit_usd: Decimal | None = None
    is_misaddressed: bool = False  # expired, or for another account
    signed_ms: int | None = None
    call: AuditedCall | None = None  # that it is a part of
    is_automatic: bool = False  # an exit that the gateway runs for its agent
    fired_oid: int | None = None  # of the trigger entry that it sends
    item_trades: tuple[str, ...] = ()  # instead of `trade`: the trade named for each order
    item_by_cloid: dict[str, int] = {}  # which order of the request each new cloid stands for
    ticket: str | None = None  # of an approval that preceded the request
    # The auditor sets the remaining fields.
    is_approved: bool = False
    is_revoked: bool = False
    requested_ms: int = 0
    decision_number: int = 0
    decided_ms: int = 0
    account_limits: PolicyLimits | None = None  # at that moment
    legs: list[Leg] = []
    signed: list[SignedAction] = []
    is_repeat: bool = False
    decision_seq: int = 0
    marks_at_request: list[Decimal] = []  # of a fired entry's market
    resting_exits: dict[int, Decimal] = {}  # sizes by oid, when the request arrived

    @property
    def names_trade(self) -> bool:
        return bool(self.trade or self.item_trades)

    def signed_legs(self) -> list[Leg]:
        return [leg for signed in self.signed for leg in signed.legs]


class SignedAction(Struct, eq=False):
    action: actions.Action
    nonce: int
    expires_ms: int | None
    request: AuditedRequest | None  # None: initiated by the gateway
    legs: list[Leg]
    is_in_flight: bool = True
    has_run: bool = False

    @property
    def entry(self) -> Leg | None:
        orders = (leg for leg in self.legs if leg.side > 0 or not is_spot_asset(leg.asset))
        return next((leg for leg in orders if not leg.reduce_only), None)


class AuditedResponse(Struct):
    reply: dict[str, Any]
    trades: list[str]

    @property
    def statuses(self) -> list[Any]:
        """One for each item, or else the one error of the whole action."""
        response = self.reply["response"]
        if self.reply["status"] == "err":
            return [{"error": response}]
        statuses: list[Any] = response.get("data", {}).get("statuses", [])
        return statuses

    @property
    def has_errors(self) -> bool:
        return any(isinstance(status, dict) and "error" in status for status in self.statuses)

    @property
    def codes(self) -> list[str]:
        return [code for status in self.statuses if (code := parse_refusal_code(status))]


def parse_refusal_code(status: Any) -> str | None:
    """The code of a refusal by the gateway. The exchange's own errors have none."""
    results = _CODE.match(status.get("error", "")) if isinstance(status, dict) else None
    return results[1] if results else None
