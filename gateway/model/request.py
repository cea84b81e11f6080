"""The request that an interface submits to the `OrderEngine`."""

from decimal import Decimal

from msgspec import Struct

from gateway.model.held_order import HeldOrder, ManagedTerms
from gateway.model.policy import Policy
from gateway.protocol.actions import Action


class Caller(Struct, frozen=True):
    name: str
    policy: Policy  # the agent's policy, merged with the account's
    policy_version: str
    own_cap_usd: Decimal | None = None  # from the agent's policy file; bounds auto-risk


class Trace(Struct, frozen=True, omit_defaults=True):
    """Caller-supplied metadata. It is recorded, and does not affect the decision."""

    run: str | None = None
    decision: str | None = None
    strategy: str | None = None
    confidence: Decimal | None = None
    rationale: str | None = None


class Slice(Struct, frozen=True, omit_defaults=True):
    """A child order's position within its entry. The limits count an entry once."""

    entry_id: str
    index: int = 0
    is_counted: bool = True  # False once an earlier child counts as the day's trade


class Request(Struct, frozen=True):
    caller: Caller
    action: Action
    key: str | None = None  # idempotency key: a repeat gets the first response
    channel: str = "exchange"
    signed_ms: int | None = None
    expires_ms: int | None = None
    vault: str | None = None
    trace: Trace | None = None
    trade: str | None = None  # the trade that these stops, targets and exits belong to
    item_trades: tuple[str, ...] = ()  # instead of `trade`: one trade for each order of `action`
    risk_limit_usd: Decimal | None = None  # the caller's own risk limit for each entry
    managed: bool = False  # the gateway selects the leverage and cancels superseded stops
    approved: bool = False  # the owner has approved these entries
    ticket: str | None = None  # the approval ID
    slice: Slice | None = None  # set on each child order of a chase or TWAP
    attached_stop_items: frozenset[int] = frozenset()  # stops that the gateway chose earlier
    entries_only: bool = False  # the second half of a flip, which must not close again
    fired_orders: list[HeldOrder] | None = None  # of the trigger entry that `action` sends
    trigger_terms: ManagedTerms | None = None  # stored with a trigger entry in `action`
    cutoff_count: int | None = None  # the length of `RuntimeStatus.entry_cutoffs` on receipt

    def get_item_trade(self, item: int) -> str | None:
        return self.item_trades[item] if self.item_trades else self.trade
