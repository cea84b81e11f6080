"""The inputs of an algorithm's backtest."""

import zlib
from collections.abc import Sequence
from decimal import Decimal
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec import Struct, field

from gateway.common.errors import UserError
from gateway.indicators.candle_series import PRICE_COLUMNS, CandleSeries, FundingSeries
from gateway.model.account import BASE_TAKER_FEE
from gateway.model.calendar import Calendar
from gateway.model.instrument import Market
from gateway.model.policy import MAX_USD, Policy
from gateway.policy.loader import compute_version

if TYPE_CHECKING:  # msgspec would resolve a lazy import, and a replay has no algorithm
    from gateway.algorithms.definition import Algorithm

_SETTING_RANGES = {
    "balance_usd": (10, MAX_USD),
    "taker_fee_pct": (0, 1),
    "maker_fee_pct": (-1, 1),
    "slippage_pct": (0, 5),
    "funding_rate_pct": (-4, 4),
}


class MarketHistory(Struct, frozen=True):
    candles: CandleSeries  # at the algorithm's interval, or one that divides it
    instrument: Market | None = None  # None: the paper exchange's listing, or an estimate
    funding: FundingSeries | None = None
    notes: Sequence[str] = ()  # about the data; every result repeats them


class BacktestSettings(Struct, frozen=True):
    """The default fees and funding rate are the exchange's base rates."""

    balance_usd: Decimal = Decimal(10_000)
    taker_fee_pct: Decimal = 100 * BASE_TAKER_FEE
    maker_fee_pct: Decimal = Decimal("0.015")
    slippage_pct: Decimal = Decimal("0.01")  # of every fill other than a resting entry's
    funding_rate_pct: Decimal = Decimal("0.00125")  # for each hour that has no recorded rate
    start_ms: int | None = None  # earlier bars only warm up the indicators
    end_ms: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _SETTING_RANGES.items():
            value = Decimal(getattr(self, name))
            if not (value.is_finite() and low <= value <= high):
                raise UserError(f"{name} must be from {low} to {high:,}, not {value}")


class BacktestInputs(Struct, frozen=True):
    algorithm: Algorithm
    histories: list[MarketHistory]
    policy: Policy
    settings: BacktestSettings = BacktestSettings()
    calendar: Calendar = field(default_factory=Calendar)  # for `blackout` and exchange hours

    def compute_fingerprint(self) -> str:
        """Return a hash of the rules, policy, events, settings and candles."""
        checksums = [
            zlib.crc32(np.ascontiguousarray(getattr(history.candles, name)).data)
            for history in self.histories
            for name in ("time_ms", *PRICE_COLUMNS)
        ]
        rules = (
            self.algorithm.compute_fingerprint(),
            compute_version(self.policy),
            self.calendar.events,
        )
        return sha256(msgspec.json.encode([rules, self.settings, checksums])).hexdigest()[:16]
