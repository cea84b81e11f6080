"""The request types of `/exchange`.

Field order matters: it is the order in which the exchange hashes an action.
"""

from decimal import Decimal
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

MAX_BODY_BYTES = 256 * 1024
MAX_BATCH = 200

Number = Annotated[str, Meta(pattern=r"\A[0-9]{1,13}(\.[0-9]{1,24})?\Z")]
Cloid = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{32}\Z")]
Address = Annotated[str, Meta(pattern=r"\A(0x)?[0-9a-fA-F]{40}\Z")]
Scalar = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{1,64}\Z")]
Unsigned = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Batch = Meta(min_length=1, max_length=MAX_BATCH)
TimeInForce = Literal["Gtc", "Ioc", "Alo", "FrontendMarket"]
IMMEDIATE = ("Ioc", "FrontendMarket")


class BadRequestError(ValueError):
    """A body that is not a well-formed request. The message names the cause."""


class Wire(Struct, forbid_unknown_fields=True, omit_defaults=True, rename="camel", gc=False):
    pass


class Limit(Wire):
    tif: TimeInForce


class Trigger(Wire):
    is_market: bool
    trigger_px: Number
    tpsl: Literal["tp", "sl"]


class OrderKind(Wire):
    limit: Limit | None = None
    trigger: Trigger | None = None

    def __post_init__(self) -> None:
        if (self.limit is None) == (self.trigger is None):
            raise ValueError("An order needs exactly one of `limit` and `trigger`")


class WireOrder(Wire):
    asset: Unsigned = field(name="a")
    is_buy: bool = field(name="b")
    price: Number = field(name="p")
    size: Number = field(name="s")
    reduce_only: bool = field(name="r")
    kind: OrderKind = field(name="t")
    cloid: Cloid | None = field(name="c", default=None)


class Builder(Wire):
    address: Address = field(name="b")
    fee_tenths_bp: Unsigned = field(name="f")


class Priority(Wire):
    rate_e8: Unsigned = field(name="p")


Grouping = Literal["na", "normalTpsl", "positionTpsl"] | Priority


class PlaceOrders(Wire, tag="order"):
    orders: Annotated[list[WireOrder], Batch]
    grouping: Grouping
    builder: Builder | None = None


class OidRef(Wire):
    asset: Unsigned = field(name="a")
    oid: Unsigned = field(name="o")


class CloidRef(Wire):
    asset: Unsigned
    cloid: Cloid


class Cancel(Wire, tag="cancel"):
    cancels: Annotated[list[OidRef], Batch]
    fast: bool = field(name="f", default=False)


class CancelByCloid(Wire, tag="cancelByCloid"):
    cancels: Annotated[list[CloidRef], Batch]
    fast: bool = field(name="f", default=False)


class Change(Wire):
    oid: Unsigned | Cloid
    order: WireOrder


class Modify(Wire, tag="modify"):
    oid: Unsigned | Cloid
    order: WireOrder
    always_place: bool = field(name="a", default=False)


class BatchModify(Wire, tag="batchModify"):
    modifies: Annotated[list[Change], Batch]
    always_place: bool = field(name="a", default=False)


class UpdateLeverage(Wire, tag="updateLeverage"):
    asset: Unsigned
    is_cross: bool
    leverage: Unsigned


class UpdateIsolatedMargin(Wire, tag="updateIsolatedMargin"):
    asset: Unsigned
    is_buy: bool
    micro_usd: Annotated[int, Meta(ge=-(10**18), le=10**18)] = field(name="ntli")


class ScheduleCancel(Wire, tag="scheduleCancel"):
    time: Unsigned | None = None


class Noop(Wire, tag="noop"):
    pass


class Twap(Wire):
    asset: Unsigned = field(name="a")
    is_buy: bool = field(name="b")
    size: Number = field(name="s")
    reduce_only: bool = field(name="r")
    minutes: Unsigned = field(name="m")
    randomize: bool = field(name="t")


class TwapOrder(Wire, tag="twapOrder"):
    twap: Twap


class TwapCancel(Wire, tag="twapCancel"):
    asset: Unsigned = field(name="a")
    twap_id: Unsigned = field(name="t")


class Retracement(Wire):
    pct: Annotated[str, Meta(pattern=r"\A[0-9]{1,3}(\.[0-9]{1,8})?%\Z")] | None = None
    px: Number | None = None


class TrailingStop(Wire, tag="trailingStop"):
    asset: Unsigned
    is_buy: bool
    size: Number = field(name="sz")
    reduce_only: bool
    retracement: Retracement
    activation_px: Number | None


TradingAction = (
    PlaceOrders
    | Cancel
    | CancelByCloid
    | Modify
    | BatchModify
    | UpdateLeverage
    | UpdateIsolatedMargin
    | ScheduleCancel
    | Noop
    | TwapOrder
    | TwapCancel
    | TrailingStop
)
# Any other action stays a dict in the sender's key order, which is enough to find its signer.
Action = TradingAction | dict[str, Any]


class Signature(Wire):
    r: Scalar
    s: Scalar
    v: Literal[27, 28]


class Envelope(Wire):
    action: Any
    nonce: Unsigned
    signature: Signature
    vault_address: Address | None = None
    expires_after: Unsigned | None = None


class _TradingEnvelope(Envelope):
    action: TradingAction


class _Typed(Struct):
    type: Annotated[str, Meta(max_length=64)]


_TRADING_TYPES = {kind.__struct_config__.tag for kind in get_args(TradingAction)}
_envelope_decoder = msgspec.json.Decoder(Envelope)
_trading_decoder = msgspec.json.Decoder(_TradingEnvelope)


def parse_envelope(body: bytes) -> Envelope:
    """Parse `body` into an envelope whose `action` is an `Action`. Raises `BadRequestError`."""
    if len(body) > MAX_BODY_BYTES:
        raise BadRequestError(f"the body is over the limit of {MAX_BODY_BYTES} bytes")
    try:
        try:
            return _trading_decoder.decode(body)
        except msgspec.ValidationError:  # another type of action, or an error reported below
            envelope = _envelope_decoder.decode(body)
            envelope.action = parse_action(envelope.action)
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise BadRequestError(str(error)[:300]) from None
    except RecursionError:
        raise BadRequestError("the JSON is nested too deeply") from None
    return envelope


def parse_action(fields: Any) -> Action:
    known = msgspec.convert(fields, _Typed).type in _TRADING_TYPES
    action: Action = msgspec.convert(fields, TradingAction) if known else fields
    return action


def get_action_type(action: Action) -> str:
    return str(action["type"] if isinstance(action, dict) else action.__struct_config__.tag)


def get_primary_asset(action: Action, item: int = 0) -> int:
    """Return the asset of `action`, or of the batch's `item`, or -1 if it has none."""
    match action:
        case PlaceOrders():
            return action.orders[item].asset
        case Cancel() | CancelByCloid():
            return action.cancels[item].asset
        case Modify():
            return action.order.asset
        case BatchModify():
            return action.modifies[item].order.asset
        case TwapOrder():
            return action.twap.asset
        case UpdateLeverage() | UpdateIsolatedMargin() | TwapCancel() | TrailingStop():
            return action.asset
    return -1


def format_number(value: Decimal) -> str:
    """Format `value` as the exchange hashes it: no exponent and no trailing zeros."""
    return f"{value.normalize():f}"


def format_reply_number(value: Decimal) -> str:
    """Format `value` as the exchange writes it in replies: always with a decimal point."""
    text = format_number(value)
    return text if "." in text else f"{text}.0"


def normalize_address(address: str) -> str:
    return "0x" + address[-40:].lower()
