"""Typed results of a request: one `ItemResult` for each order, cancel or modify in it."""

import re
from decimal import Decimal
from typing import Any

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.rejection import Code, Refusal

_NUMBER = re.compile(r"\d+(\.\d+)?")


class RestingResult(Struct, frozen=True):
    oid: int


class FilledResult(Struct, frozen=True):
    oid: int
    size: Decimal
    average_px: Decimal


class WaitingResult(Struct, frozen=True):
    """An accepted stop or target that has no oid yet."""

    state: str = "waitingForFill"  # or "waitingForTrigger"


class CancelledResult(Struct, frozen=True):
    pass


class ExchangeRejection(Struct, frozen=True):
    message: str  # the exchange's own text

    def __str__(self) -> str:
        return self.message


Failure = Refusal | ExchangeRejection
ItemResult = RestingResult | FilledResult | WaitingResult | CancelledResult | Failure


class OrderResult(Struct):
    items: dict[int, ItemResult | None] = {}  # by index in the request; None: nothing to report
    response: Any = None  # the exchange's response to a forwarded action
    has_run: bool = False  # whether anything reached the exchange or was applied locally
    refusal: Refusal | None = None  # the first item that the gateway refused
    trades: list[str] = []  # IDs of the trades that the request opened
    ledger_id: int = 0  # sequence number of the decision row

    def refuse_item(self, index: int, refusal: Refusal) -> None:
        self.items[index] = refusal
        self.refusal = self.refusal or refusal

    def find_item_failure(self) -> Failure | None:
        """Return the first unknown outcome, because it may have traded, else the first failure."""
        failures = [item for _, item in sorted(self.items.items()) if isinstance(item, Failure)]
        return min(failures, key=lambda failure: not is_unknown(failure), default=None)

    def find_failure(self) -> Refusal | None:
        """Return why the request was not executed in full, or None if it was."""
        failure = self.refusal or self.find_item_failure()
        if isinstance(failure, ExchangeRejection):
            return Refusal(Code.EXCHANGE_ERROR, failure.message)
        return failure

    def get_fill(self) -> tuple[Decimal, Decimal]:
        """Return the size and USD value that the first order filled immediately."""
        item = self.items.get(0)
        return (
            (item.size, item.size * item.average_px)
            if isinstance(item, FilledResult)
            else (ZERO, ZERO)
        )


class ActionResult(Struct):
    """The exchange's reply to one signed action."""

    nonce: int
    response: Any = None  # set if the exchange processed the action
    error: Failure | None = None
    is_nonce_spent: bool = False  # it has no reply, but it has reached the exchange
    is_throttled: bool = False  # rejected because the address's action allowance is exhausted

    def parse_statuses(self) -> list[ItemResult | None]:
        data = self.response.get("data") if isinstance(self.response, dict) else None
        statuses = data.get("statuses") if isinstance(data, dict) else None
        return list(map(_parse_status, statuses)) if isinstance(statuses, list) else []


def is_unknown(item: ItemResult | None) -> bool:
    return isinstance(item, Refusal) and item.code is Code.OUTCOME_UNKNOWN


def _parse_status(status: Any) -> ItemResult | None:
    """Return None if `status` has an unrecognised shape."""
    match status:
        case "waitingForFill" | "waitingForTrigger":
            return WaitingResult(status)
        case "success":
            return CancelledResult()
        case {"resting": {"oid": oid}} if type(oid) is int:
            return RestingResult(oid)
        case {"filled": {"oid": oid, "totalSz": str(size), "avgPx": str(price)}} if (
            type(oid) is int and _NUMBER.fullmatch(size) and _NUMBER.fullmatch(price)
        ):
            return FilledResult(oid, Decimal(size), Decimal(price))
        case {"error": error}:
            return ExchangeRejection(str(error))
    return None
