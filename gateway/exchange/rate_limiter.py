"""The exchange's limit on request weight per IP address, allocated by priority."""

from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, BinaryIO

import msgspec

from gateway.common.clock import MINUTE_MS, Clock

IP_WEIGHT_PER_MINUTE = 1200
THROTTLED_PAUSE_MS = 10_000
CALLER_YIELD_MS = 6000  # callers' reads pause for this long after one of the gateway's is refused

_MAX_UNSAVED_WEIGHT = 19  # so that few actions pay for a write of the usage file
_URGENT_READ_ROWS = 100
_DEFAULT_WEIGHT = 20
_WEIGHTS = {
    "l2Book": 2,
    "allMids": 2,
    "clearinghouseState": 2,
    "spotClearinghouseState": 2,
    "orderStatus": 2,
    "exchangeStatus": 2,
    "userRole": 60,
}
# Queries whose weight grows with the response: (rows per unit of weight, maximum rows).
_ROW_WEIGHTS = {
    "candleSnapshot": (60, 5000),
    "userFills": (20, 2000),
    "userFillsByTime": (20, 2000),
    "historicalOrders": (20, 2000),
    "userTwapSliceFills": (20, 2000),
    "userTwapSliceFillsByTime": (20, 2000),
    "recentTrades": (20, 500),
    "fundingHistory": (20, 500),
    "userFunding": (20, 500),
    "userNonFundingLedgerUpdates": (20, 500),
    "twapHistory": (20, 500),
    "delegatorHistory": (20, 500),
    "delegatorRewards": (20, 500),
    "validatorStats": (20, 500),
}


class RequestPriority(IntEnum):
    """The percentage of the limit that may be in use after a request of this class.

    Stops and exits are not listed: they are counted, and never delayed.
    """

    READ = 60
    POSITION_READ = 72  # a bot reads its positions before it closes
    ENTRY = 82
    URGENT_READ = 86  # this and the following are the gateway's own
    STATE_READ = 90
    FILL_READ = 94  # a missing stop is placed only after its fill is read
    EXIT_READ = 98  # an exit waits for it


_URGENT_PRIORITIES = {
    "clearinghouseState": RequestPriority.STATE_READ,
    "spotClearinghouseState": RequestPriority.STATE_READ,
    "orderStatus": RequestPriority.FILL_READ,
    "userFillsByTime": RequestPriority.FILL_READ,
    "perpDexs": RequestPriority.STATE_READ,
    "meta": RequestPriority.STATE_READ,
}


# Set in a task whose urgent reads an exit waits for.
is_reading_for_exit = ContextVar("is_reading_for_exit", default=False)


def get_read_priority(query: dict[str, Any], *, urgent: bool) -> RequestPriority:
    if urgent and is_reading_for_exit.get():
        return RequestPriority.EXIT_READ
    if urgent:
        return _URGENT_PRIORITIES.get(query["type"], RequestPriority.URGENT_READ)
    return (
        RequestPriority.POSITION_READ
        if query["type"] == "clearinghouseState"
        else RequestPriority.READ
    )


def get_action_weight(items: int) -> int:
    return 1 + items // 40


def has_row_weight(query: dict[str, Any]) -> bool:
    return query["type"] in _ROW_WEIGHTS


def get_read_weight(query: dict[str, Any], rows: int | None = None) -> int:
    """Return the weight of `query`, or its maximum if `rows` is None."""
    rows_per_unit, max_rows = _ROW_WEIGHTS.get(query["type"], (1, 0))
    rows = max_rows if rows is None else min(rows, max_rows)
    return _WEIGHTS.get(query["type"], _DEFAULT_WEIGHT) + rows // rows_per_unit


def get_reserved_weight(query: dict[str, Any], *, urgent: bool) -> int:
    """Return the weight to reserve while a read is in flight.

    The gateway reads only rows that it has missed. Reserving the maximum for those would let ten
    concurrent reads of 20 weight each occupy the whole limit.
    """
    return get_read_weight(query, _URGENT_READ_ROWS if urgent else None)


class WeightLimiter:
    """The weight spent in the last minute, plus that of requests still in flight.

    The exchange's window outlives a process. `usage_file` carries the usage across a restart,
    after which callers could otherwise spend the weight that is reserved for exits.
    """

    def __init__(
        self, weight_per_minute: int, clock: Clock, usage_file: BinaryIO | None = None
    ) -> None:
        self._limit = weight_per_minute
        self._clock = clock
        self._usage_file, self._unsaved_weight = usage_file, 0
        self._spent = deque(_load_usage(usage_file, clock()) if usage_file else ())
        self._used = sum(weight for _, weight in self._spent)
        self._paused_until_ms = self._yielding_until_ms = 0

    def allows(self, weight: int, priority: RequestPriority) -> bool:
        now_ms = self._expire()
        if now_ms < self._paused_until_ms and priority < RequestPriority.URGENT_READ:
            return False
        if priority < RequestPriority.ENTRY and now_ms < self._yielding_until_ms:
            return False
        fits = (self._used + weight) * 100 <= self._limit * priority
        if (
            not fits and priority >= RequestPriority.URGENT_READ
        ):  # weight that expires must go to its retry
            self._yielding_until_ms = now_ms + CALLER_YIELD_MS
        return fits

    def reserve_weight(self, weight: int) -> None:
        self._used += weight

    def settle_weight(self, reserved: int, spent: int) -> None:
        """Replace a reservation by the actual weight, dated after the exchange has counted it."""
        self._used += spent - reserved
        self._spent.append((self._expire(), spent))
        self._unsaved_weight += spent
        if self._usage_file and self._unsaved_weight > _MAX_UNSAVED_WEIGHT:
            self._unsaved_weight = 0
            with suppress(OSError, ValueError):  # a full disk or a closed file fails no request
                self._usage_file.seek(0)
                self._usage_file.write(msgspec.json.encode(list(self._spent)) + b"\n")

    def record_throttling(self) -> None:
        """Pause after HTTP 429, which shows that another client on this IP address uses weight."""
        self._paused_until_ms = self._clock() + THROTTLED_PAUSE_MS

    def _expire(self) -> int:
        now_ms = self._clock()
        while self._spent and self._spent[0][0] <= now_ms - MINUTE_MS:
            self._used -= self._spent.popleft()[1]
        return now_ms


def _load_usage(usage_file: BinaryIO, now_ms: int) -> list[tuple[int, int]]:
    """Return the first line's (time_ms, weight) pairs. A time after `now_ms` predates a reboot."""
    with suppress(OSError, msgspec.DecodeError):
        usage_file.seek(0)
        usage = msgspec.json.decode(
            usage_file.read().partition(b"\n")[0], type=list[tuple[int, int]]
        )
        return [(time_ms, weight) for time_ms, weight in usage if time_ms <= now_ms]
    return []
