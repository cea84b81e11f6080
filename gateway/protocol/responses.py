"""The parts of the exchange's replies that the gateway reads. Other fields are ignored."""

from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from gateway.common.decimals import ZERO

MAX_WITHDRAWAL_DELAY_MS = 3_600_000
_MIN_MICROSECOND_NONCE = 10**14
_TERMINAL_SUFFIXES = ("canceled", "cancelled", "cancel", "rejected")
_BORROW_LEND_SIGNS = {"supply": -1, "repay": -1, "withdraw": 1, "borrow": 1}


def decode_rows[Row](raw_rows: list[Raw], row_type: type[Row]) -> list[Row]:
    """Skip rows that are not of `row_type`. Reconciliation detects their effect on the state."""
    rows = []
    for raw in raw_rows:
        try:
            rows.append(msgspec.json.decode(raw, type=row_type))
        except msgspec.ValidationError:
            continue
    return rows


def is_terminal_status(status: str) -> bool:
    return status == "filled" or status.lower().endswith(_TERMINAL_SUFFIXES)


def _require_finite(*numbers: Decimal) -> None:
    if not all(map(Decimal.is_finite, numbers)):
        raise ValueError("a number is not finite")


class Reply(Struct, rename="camel", gc=False):
    pass


class UserFrame(Reply, kw_only=True):
    user: str

    def is_for(self, address: str) -> bool:
        return self.user.lower() == address


class WireFill(Reply):
    coin: str
    px: Decimal
    sz: Decimal
    side: Literal["A", "B"]
    time: int
    start_position: Decimal
    closed_pnl: Decimal
    oid: int
    fee: Decimal
    tid: int
    cloid: str | None = None
    fee_token: str = "USDC"
    dir: Any = None
    liquidation: Any = None  # unvalidated, so that an unknown shape cannot lose the fill

    def __post_init__(self) -> None:
        _require_finite(self.px, self.sz, self.start_position, self.closed_pnl, self.fee)

    @property
    def signed_size(self) -> Decimal:
        return self.sz if self.side == "B" else -self.sz

    def is_liquidation_of(self, address: str) -> bool:
        """The counterparty's fill carries `liquidation` too."""
        match self.liquidation:
            case {"liquidatedUser": str(user)}:
                return user.lower() == address.lower()
        return False

    def get_spot_usdc_change(self, *, is_usdc_pair: bool) -> Decimal:
        """A spot fee is paid in the token received."""
        fee_usd = self.fee if self.fee_token == "USDC" else ZERO
        return (-self.signed_size * self.px if is_usdc_pair else ZERO) - fee_usd

    @property
    def id(self) -> str:
        return f"{self.time}:{self.coin}:{self.tid}:{self.oid}"

    @property
    def is_closing(self) -> bool:
        return self.start_position > 0 if self.side == "A" else self.start_position < 0

    @property
    def is_perp(self) -> bool:
        return not (self.coin.startswith(("@", "#")) or "/" in self.coin)


class SliceFill(Reply):
    """A TWAP's fills are listed separately from other fills."""

    fill: WireFill

    @property
    def id(self) -> str:
        return self.fill.id

    @property
    def time(self) -> int:
        return self.fill.time


class HistoryFrame(UserFrame):
    """A frame of any channel that has a snapshot. Each uses one of the lists."""

    is_snapshot: bool = False
    fills: list[Raw] = []
    twap_slice_fills: list[Raw] = []
    fundings: list[Raw] = []
    non_funding_ledger_updates: list[Raw] = []

    @property
    def rows(self) -> list[Raw]:
        return (
            self.fills or self.twap_slice_fills or self.fundings or self.non_funding_ledger_updates
        )


class OpenOrder(Reply):
    coin: str
    side: Literal["A", "B"]
    limit_px: Decimal
    sz: Decimal
    oid: int
    timestamp: int
    orig_sz: Decimal
    cloid: str | None = None
    reduce_only: bool = False
    trigger_px: Decimal = ZERO
    is_trigger: bool | None = None  # absent from stream frames
    order_type: str = ""
    children: list[OpenOrder] = []

    def __post_init__(self) -> None:
        _require_finite(self.limit_px, self.sz, self.orig_sz, self.trigger_px)

    @property
    def sign(self) -> int:
        return 1 if self.side == "B" else -1

    @property
    def is_market_stop(self) -> bool:
        return self.order_type == "Stop Market" and self.reduce_only and self.trigger_px > 0


class OrderUpdate(Reply):
    order: OpenOrder
    status: str

    @property
    def is_terminal(self) -> bool:
        return is_terminal_status(self.status)


class OrdersFrame(UserFrame):
    orders: list[OpenOrder]
    dex: str = ""


class OrderLookup(Reply):
    order: OrderUpdate | None = None


class PositionLeverage(Reply):
    type: str
    value: int
    raw_usd: Decimal | None = None

    @property
    def is_cross(self) -> bool:
        return self.type == "cross"


class AssetData(UserFrame):
    coin: str
    leverage: PositionLeverage


class WirePosition(Reply):
    coin: str
    szi: Decimal
    entry_px: Decimal
    position_value: Decimal
    leverage: PositionLeverage
    liquidation_px: Decimal | None = None

    def __post_init__(self) -> None:
        optional = (self.liquidation_px or ZERO, self.leverage.raw_usd or ZERO)
        _require_finite(self.szi, self.entry_px, self.position_value, *optional)


class AssetPosition(Reply):
    position: WirePosition


class MarginSummary(Reply):
    account_value: Decimal

    def __post_init__(self) -> None:
        _require_finite(self.account_value)


class Clearinghouse(Reply):
    margin_summary: MarginSummary
    asset_positions: list[AssetPosition]
    time: int

    @property
    def positions(self) -> list[WirePosition]:
        return [asset.position for asset in self.asset_positions if asset.position.szi]

    @property
    def is_used(self) -> bool:
        return bool(self.positions or self.margin_summary.account_value)


class StatesFrame(UserFrame):
    clearinghouse_states: list[tuple[str, Clearinghouse]]


class Balance(Reply):
    coin: str
    total: Decimal

    def __post_init__(self) -> None:
        _require_finite(self.total)


class SpotState(Reply):
    balances: list[Balance]
    token_to_available_after_maintenance: list[tuple[int, Decimal]] = []  # if it backs positions


class SpotFrame(UserFrame):
    spot_state: SpotState


class SpotPair(Reply):
    index: int
    tokens: tuple[int, int]  # base, quote


class SpotToken(Reply):
    index: int
    name: str


class SpotMeta(Reply):
    universe: list[SpotPair]
    tokens: list[SpotToken]

    def get_usdc_flags(self) -> dict[str, bool]:
        """Whether each pair is quoted in USDC, by its coin name."""
        usdc_indexes = {token.index for token in self.tokens if token.name == "USDC"}
        return {f"@{pair.index}": pair.tokens[1] in usdc_indexes for pair in self.universe}


class Fees(Reply):
    user_cross_rate: Decimal

    def __post_init__(self) -> None:
        _require_finite(self.user_cross_rate)


class RateLimit(Reply):
    n_requests_used: int
    n_requests_cap: int
    n_requests_surplus: int = 0


class FundingDelta(Reply):
    coin: str
    usdc: Decimal

    def __post_init__(self) -> None:
        _require_finite(self.usdc)


class Funding(Reply):
    time: int
    delta: FundingDelta

    @property
    def id(self) -> str:
        return f"{self.time}:{self.delta.coin}:funding"


class StreamedFunding(FundingDelta):
    time: int


class TransferDelta(Reply):
    type: str
    usdc: Decimal = ZERO
    amount: Decimal = ZERO
    net_withdrawn_usd: Decimal = ZERO
    fee: Decimal = ZERO
    token: Any = "USDC"
    user: str = ""
    destination: str = ""
    vault: str = ""
    source_dex: str = ""
    destination_dex: str = ""
    to_perp: bool = False
    operation: str = ""
    nonce: int | None = None

    def __post_init__(self) -> None:
        _require_finite(self.usdc, self.amount, self.net_withdrawn_usd, self.fee)


class Transfer(Reply):
    time: int
    hash: str
    delta: TransferDelta

    @property
    def id(self) -> str:
        return f"{self.time}:{self.hash}:{self.delta.type}:{self.delta.usdc or self.delta.amount}"

    @property
    def debit_time(self) -> int:
        """A withdrawal's row comes minutes after its debit, whose time is its nonce."""
        nonce = self.delta.nonce
        if self.delta.type != "withdraw" or nonce is None:
            return self.time
        request_ms = nonce // 1000 if nonce >= _MIN_MICROSECOND_NONCE else nonce
        return request_ms if 0 <= self.time - request_ms <= MAX_WITHDRAWAL_DELAY_MS else self.time

    def get_equity_change_usd(self, account: str, *, counts_spot: bool) -> Decimal:
        """Amounts are unsigned. A type that is not known here shows up as an unexplained jump."""
        delta = self.delta
        sends, receives = delta.user.lower() == account, delta.destination.lower() == account
        into_vault = 1 if delta.vault.lower() == account else -1
        match delta.type:
            case "deposit" | "vaultLeaderCommission":
                return delta.usdc
            case "withdraw":
                return -delta.usdc - delta.fee
            case "internalTransfer" | "subAccountTransfer":
                return delta.usdc * (receives - sends)
            case "accountClassTransfer" if not counts_spot:
                return delta.usdc if delta.to_perp else -delta.usdc
            case "spotTransfer" if counts_spot and delta.token == "USDC":
                return delta.amount * (receives - sends)
            case "rewardsClaim" if counts_spot and delta.token == "USDC":
                return delta.amount
            case "borrowLend" if counts_spot and delta.token == "USDC":
                return delta.amount * _BORROW_LEND_SIGNS.get(delta.operation, 0)
            case "send" if delta.token == "USDC":
                sends &= counts_spot or delta.source_dex != "spot"
                receives &= counts_spot or delta.destination_dex != "spot"
                return delta.amount * (receives - sends)
            case "vaultCreate" | "vaultDeposit":
                return into_vault * delta.usdc
            case "vaultDistribution":
                return -into_vault * delta.usdc
            case "vaultWithdraw":
                return -into_vault * delta.net_withdrawn_usd
        return ZERO
