"""An order that the gateway has sent or will send, and its wire format."""

from decimal import Decimal
from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from gateway.common.decimals import ZERO
from gateway.model.client_order_id import OWN_CLOID_PREFIX
from gateway.model.instrument import is_spot_coin
from gateway.protocol.actions import (
    IMMEDIATE,
    Limit,
    OrderKind,
    TimeInForce,
    Trigger,
    WireOrder,
    format_number,
)


class Role(StrEnum):
    ENTRY = "entry"
    STOP = "stop"
    TARGET = "target"
    EXIT = "exit"


class Status(StrEnum):
    """Stored values. The transitions are in `portfolio/order_state_machine.py`."""

    PLANNED = "planned"  # held locally until its entry is final
    SENT = "sent"
    UNKNOWN = "unknown"  # sent, with no response
    DORMANT = "dormant"  # contingent on a parent that is not fully filled
    OPEN = "open"
    TRIGGERED = "triggered"
    ENDED = "ended"


# A planned order may have been sent, if a power loss discarded the record of that.
UNACKNOWLEDGED_STATUSES = (Status.PLANNED, Status.SENT, Status.UNKNOWN)


class Order(Struct, omit_defaults=True, gc=False):
    cloid: str
    market: str
    agent: str
    role: Role
    side: int
    size: Decimal
    price: Decimal
    changed_ms: int
    tif: TimeInForce | None = None
    trigger_px: Decimal | None = None
    trade: str | None = None  # None: it applies to the whole position
    parent: str | None = None
    replaces: str | None = None  # cancelled once this one is acknowledged
    aliases: tuple[int | str, ...] = ()  # other IDs by which the caller refers to it
    by_gateway: bool = False
    client_cloid: str | None = None  # shown to callers in place of `cloid`
    client_oid: int | None = None  # shown in place of `oid`, if the gateway held the order first
    split_id: str | None = None  # common to the parts of a leg that several entries share
    is_for_position: bool = False  # sent with size 0, so it also applies to later entries
    is_made_reduce_only: bool = False  # a resting exit that the caller sent without that flag
    is_repair: bool = False  # sent by the stop monitor
    stop_px: Decimal | None = None  # of a finished entry, in case of a late fill
    is_market: bool = True
    status: Status = Status.SENT
    oid: int | None = None
    booked: Decimal = ZERO  # total size of the processed fills
    final_size: Decimal | None = None  # the final filled size, once it is known
    cancel_requested_ms: int = field(default=0, name="cancel_wanted_ms")
    cancel_sent_ms: int = 0
    error: str | None = None
    placed_ms: int = 0  # set for a spot or outcome buy

    @property
    def is_reduce_only(self) -> bool:
        """Spot pairs and outcomes take no reduce-only order, so a sale there is a plain one."""
        return self.role is not Role.ENTRY and not is_spot_coin(self.market)

    @property
    def remaining(self) -> Decimal:
        """The size that can still fill, or that has filled and is not yet booked."""
        if self.final_size is None and not self.booked:
            return self.size
        return max(ZERO, (self.size if self.final_size is None else self.final_size) - self.booked)

    @property
    def level(self) -> Decimal:
        return self.trigger_px or self.price

    @property
    def caller_cloid(self) -> str | None:
        """The cloid that the caller chose, if any."""
        return self.client_cloid if self.cloid.startswith(OWN_CLOID_PREFIX) else self.cloid

    @property
    def position_side(self) -> int:
        """The side of the position that the order opens or reduces."""
        return self.side if self.role is Role.ENTRY else -self.side

    @property
    def is_immediate(self) -> bool:
        return self.tif in IMMEDIATE

    @property
    def is_finished(self) -> bool:
        return self.status is Status.ENDED and self.final_size is not None and not self.remaining

    def to_wire(self, asset: int) -> WireOrder:
        if self.tif:
            kind = OrderKind(limit=Limit(self.tif))
        else:
            level, is_stop = format_number(self.level), self.role is Role.STOP
            kind = OrderKind(trigger=Trigger(self.is_market, level, "sl" if is_stop else "tp"))
        is_reduce_only = self.is_reduce_only
        price, size = format_number(self.price), format_number(self.size)
        return WireOrder(
            asset, self.side > 0, price, size, is_reduce_only, kind, self.cloid or None
        )


def parse_side(side: str) -> int:
    return 1 if side in ("long", "buy") else -1


def format_side(sign: int) -> Literal["long", "short"]:
    return "long" if sign > 0 else "short"
