"""The values that the paper exchange keeps. Their field names are its state file's format."""

from decimal import Decimal
from typing import Any, Literal

from msgspec import Struct

from gateway.common.decimals import ZERO

MICRO_USD = Decimal("0.000001")
SPOT = "spot"  # the balance that sits beside those of the dexes
SPOT_TOKEN = "PURR"
SPOT_PAIR = f"{SPOT_TOKEN}/USDC"

Mode = Literal["disabled", "default", "unifiedAccount", "portfolioMargin"]


class ActionRejectedError(Exception):
    """The whole action fails, with `status: "err"` and this text."""


class PaperOrder(Struct, omit_defaults=True, gc=False):
    oid: int
    user: str
    coin: str
    is_buy: bool
    limit_px: Decimal
    size: Decimal  # what is left; zero on an open position stop means the whole position
    original_size: Decimal
    reduce_only: bool
    placed_ms: int
    tif: str | None = None
    cloid: str | None = None
    tpsl: Literal["tp", "sl"] | None = None
    trigger_px: Decimal | None = None  # None once it has fired
    is_market: bool = False
    is_position_tpsl: bool = False
    parent: int | None = None  # set only while dormant
    children: tuple[int, ...] = ()
    sibling: int | None = None
    builder_rate: Decimal = ZERO
    trail: Trail | None = None
    twap_id: int | None = None
    status: str = "open"
    status_ms: int = 0

    @property
    def dormant(self) -> bool:
        return self.parent is not None

    @property
    def fires_on_rise(self) -> bool:
        return self.is_buy == (self.tpsl == "sl")


class Trail(Struct, frozen=True):
    distance: Decimal
    is_share: bool  # of the best mark; otherwise the distance is a price
    activation_px: Decimal | None  # None once it trails


class Twap(Struct):
    id: int
    coin: str
    is_buy: bool
    size: Decimal  # what is left
    reduce_only: bool
    slices_left: int
    next_ms: int
    minutes: int = 0
    started_ms: int = 0
    executed_size: Decimal = ZERO
    executed_usd: Decimal = ZERO


TwapStatus = Literal["activated", "finished", "terminated"]


class TwapUpdate(Struct, frozen=True):
    user: str
    time_ms: int
    twap: Twap
    status: TwapStatus


class Liquidation(Struct, frozen=True):
    mark: Decimal
    method: Literal["market", "backstop"]


class PaperFill(Struct, frozen=True, omit_defaults=True, gc=False):
    user: str
    coin: str
    price: Decimal
    size: Decimal
    is_buy: bool
    time_ms: int
    start_position: Decimal
    closed_pnl_usd: Decimal
    fee_usd: Decimal
    oid: int
    tid: int
    crossed: bool
    cloid: str | None = None
    builder_fee_usd: Decimal = ZERO
    liquidation: Liquidation | None = None
    twap_id: int | None = None
    fee_tokens: Decimal = ZERO  # a spot buy pays its fee in the token
    fee_token: str | None = None
    direction: str | None = None  # set for a settlement or a dust conversion


class LedgerUpdate(Struct, frozen=True):
    """A funding payment or a transfer, with its delta as the exchange reports it."""

    user: str
    time_ms: int
    id: int
    delta: dict[str, Any]


class CashFlow(Struct, frozen=True):
    """A balance change that is not perp PnL, a perp fee or funding, at the time it happens."""

    user: str
    pool: str  # a dex, or SPOT
    amount_usd: Decimal  # negative for a debit
    cause: str  # the ledger row's type, or "spotFill"


class Withdrawal(Struct, frozen=True):
    """Debited, and waiting for its ledger row."""

    amount_usd: Decimal  # the fee included
    requested_ms: int
    due_ms: int


class Leverage(Struct, frozen=True):
    value: int
    is_cross: bool


class PaperPosition(Struct):
    isolated: bool
    size: Decimal = ZERO  # negative when short
    cost_usd: Decimal = ZERO  # signed like the size
    margin_usd: Decimal = ZERO  # isolated only, without unrealised PnL
    funding_since_open_usd: Decimal = ZERO
    funding_since_change_usd: Decimal = ZERO

    @property
    def entry_px(self) -> Decimal:
        return self.cost_usd / self.size

    def compute_pnl_usd(self, mark: Decimal) -> Decimal:
        return self.size * mark - self.cost_usd


class AgentApproval(Struct, frozen=True):
    name: str = ""
    valid_until_ms: int | None = None


class Funds(Struct):
    """An account without its orders and history. It is saved as one row."""

    address: str
    mode: Mode = "disabled"
    master: str | None = None
    is_vault: bool = False
    cash_usd: dict[str, Decimal] = {}  # by dex, or SPOT
    positions: dict[str, PaperPosition] = {}
    leverage: dict[str, Leverage] = {}
    funding_paid_usd: dict[str, Decimal] = {}
    agents: dict[str, AgentApproval] = {}
    builder_max_rates: dict[str, Decimal] = {}
    twaps: dict[int, Twap] = {}
    twap_history: list[TwapUpdate] = []
    moves_margin: bool = False  # an order takes the margin that it lacks from other dexes
    volume_usd: Decimal = ZERO
    allowance: int | None = None  # overrides `Limits.address_actions`
    requests_used: int = 0
    last_request_ms: int = 0
    cancel_at_ms: int | None = None
    scheduled_cancels_ms: list[int] = []
    requests_today: int = 0  # on the UTC day of `last_request_ms`
    pending_withdrawals: list[Withdrawal] = []
    spot_tokens: dict[str, Decimal] = {}
    spot_entry_usd: dict[str, Decimal] = {}  # the cost of each token balance


class Counters(Struct):
    funded_until_ms: int
    last_oid: int = 1_000_000
    last_id: int = 1_000_000  # of fills, ledger entries and TWAPs


def format_decimal(value: Decimal) -> str:
    """A number as the exchange writes it in replies: always with a decimal point."""
    plain = f"{value.normalize():f}" if value else "0"
    return plain if "." in plain else plain + ".0"


def format_usd(value: Decimal) -> str:
    return format_decimal(value.quantize(MICRO_USD))
