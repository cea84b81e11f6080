"""Account events. Each event is one ledger row, and `Account` is their fold."""

from decimal import Decimal
from typing import Any

from msgspec import Struct, field

from gateway.common.decimals import ZERO
from gateway.model.account import Leverage
from gateway.model.changes import Changes
from gateway.model.held_order import HeldOrderUpdate
from gateway.model.order import Status
from gateway.model.rejection import Refusal
from gateway.model.request import Trace
from gateway.model.trade import Trade


class EventBase(Struct, omit_defaults=True, gc=False):
    pass


class Decided(EventBase):
    channel: str = field(name="door")
    request: Any
    policy_version: str
    changes: Changes
    refusals: dict[int, Refusal] = {}  # by item
    repairs: list[str] = []
    trace: Trace | None = None
    ticket: str | None = None


class Maintained(EventBase):
    """Changes that the stop monitor or the owner made without an agent's request."""

    reasons: list[str]
    changes: Changes
    by: str = "guardian"


class Signed(EventBase):
    action: Any
    nonce: int
    expires_ms: int
    item_count: int = 0


class Report(EventBase):
    market: str
    cloid: str
    status: Status
    oid: int | None = None
    final_size: Decimal | None = None
    error: str | None = None


class Reported(EventBase):
    """Order status reports from an action response, the websocket or a REST read."""

    reports: list[Report]
    reply: Any = None
    nonce: int | None = None


class SpotFill(EventBase):
    """The details of a fill in a spot pair or an outcome."""

    held_size: Decimal  # the part that changes agents' holdings; the rest is the owner's
    agent: str | None = None  # None: a sale by the owner or the exchange
    fee_size: Decimal = ZERO  # the fee, if it is paid in the token; `fee_usd` is then its value
    lot: Decimal = ZERO  # 0 if the market was not listed
    is_settlement: bool = False

    def get_cash_change_usd(self, fill: Filled) -> Decimal:
        """Return the USDC that `held_size` brought in. It is negative for a buy."""
        fee_usd = ZERO if self.fee_size else fill.fee_usd * self.held_size / fill.size
        return -fill.side * self.held_size * fill.price - fee_usd


class Filled(EventBase):
    id: str
    time_ms: int
    market: str
    side: int
    size: Decimal
    price: Decimal
    fee_usd: Decimal
    closed_pnl_usd: Decimal
    cloid: str | None = None  # None: not an order of the gateway's
    is_valued: bool = True
    lost_cloid: str | None = None  # a gateway cloid whose order record was lost
    is_liquidation: bool = False
    spot: SpotFill | None = None
    # Part of a round trip that was found late, and ended before the present position began.
    is_detached: bool = False


class Funded(EventBase):
    id: str
    time_ms: int
    market: str
    usd: Decimal


class Transferred(EventBase):
    id: str
    time_ms: int
    usd: Decimal
    equity_before_usd: Decimal
    # Change of `Account.provisional_debit_usd`: positive for a debit that has no ledger row yet.
    provisional_change_usd: Decimal = ZERO
    is_spot: bool = False  # balances a spot fill; see `oms/reconciliation/spot_fills.py`


class Valued(EventBase):
    """An exchange read of the account that matched the local state."""

    equity_usd: Decimal
    booked_from_ms: int = 0
    locks: bool = False
    spot_marks: dict[str, Decimal] = {}  # at which `equity_usd` values the holdings
    marks: dict[str, Decimal] = {}  # and the perpetual positions


class Rebased(EventBase):
    """The local cash and positions were reset to an exchange read."""

    reason: str
    mode: str
    cash_usd: Decimal
    peak_usd: Decimal
    positions: dict[str, Decimal]
    marks: dict[str, Decimal] = {}
    booked_from_ms: int = 0
    booked: dict[str, int] = {}
    time_ms: int = 0  # of the read, by the exchange's clock


class Unlocked(EventBase):
    by: str
    peak_usd: Decimal
    is_reset: bool = False  # by `paper reset`, which also clears the usage of every limit


class Halted(EventBase):
    by: str
    halted: bool
    reason: str | None = None  # set if the gateway halted itself


class LeverageSet(EventBase):
    market: str
    leverage: Leverage


class AlgoOrderChanged(EventBase):
    """The exchange accepted a native algo order with this `id`, or removed it if `is_gone`."""

    market: str
    id: int
    is_twap: bool = False
    is_gone: bool = False


class CapChosen(EventBase):
    by: str
    cap_usd: Decimal


Event = (
    Decided
    | Maintained
    | Signed
    | Reported
    | Filled
    | Funded
    | Transferred
    | Valued
    | Rebased
    | Unlocked
    | Halted
    | LeverageSet
    | AlgoOrderChanged
    | CapChosen
)


class Reduced(EventBase):
    """Part of a trade was closed. Like `Ended`, it is derived and changes no state."""

    trade: str
    market: str
    agent: str
    size: Decimal
    price: Decimal
    pnl_usd: Decimal  # after entry and exit fees
    cause: str  # stop, target, exit, guardian, liquidation, settlement or outside


class Ended(EventBase):
    trade: Trade
    pnl_usd: Decimal  # after fees and funding


class HeldOrdersChanged(EventBase):
    market: str
    agent: str
    updates: list[HeldOrderUpdate]


Result = Reduced | Ended | HeldOrdersChanged

KINDS: dict[type[Event | Result], str] = {
    Decided: "decision",
    Maintained: "guard",
    Signed: "action",
    Reported: "report",
    Filled: "fill",
    Funded: "funding",
    Transferred: "transfer",
    Valued: "equity",
    Rebased: "rebase",
    Unlocked: "unlock",
    Halted: "halt",
    LeverageSet: "leverage",
    AlgoOrderChanged: "passed",
    CapChosen: "risk_cap",
    Reduced: "close",
    Ended: "trade",
    HeldOrdersChanged: "held",
}
