"""The home's candles and funding rates, in a SQLite file that any local process can open."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct
lazy import numpy as np

from gateway.common.clock import HOUR_MS
from gateway.common.errors import UserError
from gateway.common.progress import track_wait
from gateway.model.candle import INTERVALS_MS
from gateway.model.price_source import PRICE_WARNINGS, SOURCE_GROUPS, PriceSource
lazy from gateway.indicators.candle_series import CandleSeries, FundingSeries
lazy from gateway.marketdata import candle_records
lazy from gateway.marketdata.candle_records import StoredHistory

CHUNK_CANDLES = 2048  # an append rewrites one chunk, of at most 96 KiB
BUSY_TIMEOUT_SECONDS = 30
_MAX_TIME_MS = 2**62
_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS candle_chunks (
    source TEXT, market TEXT COLLATE NOCASE, interval_ms INTEGER, chunk_index INTEGER,
    first_ms INTEGER, last_ms INTEGER, candle_count INTEGER, records BLOB,
    PRIMARY KEY (market, source, interval_ms, chunk_index)
);
CREATE TABLE IF NOT EXISTS funding_rates (
    source TEXT, market TEXT COLLATE NOCASE, time_ms INTEGER, rate REAL,
    PRIMARY KEY (market, source, time_ms)
) WITHOUT ROWID;
"""
_IN_SERIES = "source = ? AND market = ? AND interval_ms = ?"


class MissingCandlesError(UserError):
    """The store has no candle of the market, interval and range."""


class SeriesKey(Struct, frozen=True):
    source: PriceSource
    market: str
    interval_ms: int

    def to_tuple(self) -> tuple[str, str, int]:
        return self.source, self.market, self.interval_ms


class SeriesSummary(Struct, frozen=True):
    key: SeriesKey
    first_ms: int
    last_ms: int
    candle_count: int


def format_interval(interval_ms: int) -> str:
    names = (name for name, duration_ms in INTERVALS_MS.items() if duration_ms == interval_ms)
    return next(names, f"{interval_ms / 1000:.0f}s")


def format_time(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms // 1000, UTC):%Y-%m-%d %H:%M}"


def describe_gaps(candles: CandleSeries) -> list[str]:
    if not (gaps := candle_records.find_gaps(candles)):
        return []
    missing_count = round(sum(end - start for start, end in gaps) / candles.interval_ms)
    start_ms, end_ms = max(gaps, key=lambda gap: gap[1] - gap[0])
    return [
        f"{candles.market} has gaps ({len(gaps):,}; missing candles: {missing_count:,}). "
        f"The longest is from {format_time(start_ms)} to {format_time(end_ms)} UTC."
    ]


@dataclass(frozen=True)
class CandleStore:
    """Every method blocks, and raises `UserError` if the file cannot be used."""

    path: Path

    @contextmanager
    def _connect(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Run one transaction. A read of a missing file creates none."""
        try:
            if write:
                self.path.touch(0o600)
            location = self.path if self.path.exists() else ":memory:"
            with closing(sqlite3.connect(location, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
                with track_wait(f"a lock on {self.path}"):
                    connection.executescript(_SCHEMA)
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
                connection.commit()
        except (sqlite3.Error, OSError) as error:
            raise UserError(f"the candle store {self.path.name} cannot be used: {error}") from None

    def list_series(self, market: str | None = None) -> list[SeriesSummary]:
        with self._connect() as connection:
            rows = connection.execute(
                "SELECT source, market, interval_ms, min(first_ms), max(last_ms), sum(candle_count)"
                " FROM candle_chunks WHERE :market IS NULL OR market = :market"
                " GROUP BY market, source, interval_ms ORDER BY market, interval_ms, source",
                {"market": market},
            )
            return [SeriesSummary(SeriesKey(*row[:3]), *row[3:]) for row in rows]

    def find_series(
        self, market: str, interval_ms: int, start_ms: int | None, end_ms: int | None
    ) -> list[SeriesSummary]:
        """Return the series that overlap the range, and can be resampled to `interval_ms`."""
        return [
            summary
            for summary in self.list_series(market)
            if interval_ms % summary.key.interval_ms == 0
            and summary.last_ms >= (start_ms or 0)
            and (end_ms is None or summary.first_ms < end_ms)
        ]

    def save_candles(self, source: PriceSource, candles: CandleSeries) -> int:
        """Insert or replace `candles` in one transaction, and return how many are new."""
        key, new_count = SeriesKey(source, candles.market, candles.interval_ms), 0
        chunk_ms = CHUNK_CANDLES * candles.interval_ms
        with self._connect(write=True) as connection:
            for index in np.unique(candles.time_ms // chunk_ms).tolist():
                bounds = index * chunk_ms, (index + 1) * chunk_ms
                stored = _read_series(connection, key, *bounds)
                merged = candle_records.merge_series(candles.slice_time(*bounds), stored)
                new_count += len(merged) - len(stored)
                summary = int(merged.time_ms[0]), int(merged.time_ms[-1]), len(merged)
                connection.execute(
                    "INSERT OR REPLACE INTO candle_chunks VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                    (
                        *key.to_tuple(),
                        index,
                        *summary,
                        candle_records.build_records(merged).tobytes(),
                    ),
                )
        return new_count

    def delete_series(self, key: SeriesKey) -> None:
        with self._connect(write=True) as connection:
            connection.execute(f"DELETE FROM candle_chunks WHERE {_IN_SERIES}", key.to_tuple())

    def read_series(
        self, key: SeriesKey, start_ms: int = 0, end_ms: int | None = None
    ) -> CandleSeries:
        with self._connect() as connection:
            return _read_series(connection, key, start_ms, end_ms or _MAX_TIME_MS)

    def save_funding(
        self, source: PriceSource, market: str, rates: Iterable[tuple[int, float]]
    ) -> None:
        with self._connect(write=True) as connection:
            connection.executemany(
                "INSERT OR REPLACE INTO funding_rates VALUES (?, ?, ?, ?)",
                ((source, market, *row) for row in rates),
            )

    def get_funding_range(self, source: PriceSource, market: str) -> tuple[int, int] | None:
        """Return the times of the first and last stored payments."""
        with self._connect() as connection:
            first_ms, last_ms = connection.execute(
                "SELECT min(time_ms), max(time_ms) FROM funding_rates"
                " WHERE source = ? AND market = ?",
                (source, market),
            ).fetchone()
        return None if first_ms is None else (first_ms, last_ms)

    def read_funding(
        self, source: PriceSource, market: str, start_ms: int, end_ms: int
    ) -> FundingSeries:
        """Return the payments in [start_ms, end_ms], each dated at its whole hour."""
        with self._connect() as connection:
            rows = connection.execute(
                "SELECT time_ms, rate FROM funding_rates"
                " WHERE source = ? AND market = ? AND time_ms >= ? AND time_ms < ?"
                " ORDER BY time_ms",
                (source, market, start_ms, end_ms // HOUR_MS * HOUR_MS + HOUR_MS),
            ).fetchall()
        times = np.array([row[0] // HOUR_MS * HOUR_MS for row in rows], np.int64)
        return FundingSeries(times, np.array([row[1] for row in rows], np.float64))

    def load(
        self,
        market: str,
        interval_ms: int,
        start_ms: int = 0,
        end_ms: int | None = None,
        *,
        sources: tuple[PriceSource, ...] | None = None,
    ) -> StoredHistory:
        """Return the candles that open in [start_ms, end_ms), resampled where necessary.

        Real prices are preferred, and never joined with invented ones. `sources` selects one group.
        """
        stored = self.list_series(market)
        keys = [summary.key for summary in stored if interval_ms % summary.key.interval_ms == 0]
        keys.sort(key=lambda key: -key.interval_ms)
        read_end_ms = end_ms and end_ms + interval_ms
        for group in [sources] if sources else SOURCE_GROUPS:
            candles, used = CandleSeries.from_candles(market, interval_ms, []), []
            for key in (key for source in group for key in keys if key.source == source):
                part = self.read_series(key, start_ms, read_end_ms).resample(interval_ms)
                merged = candle_records.merge_series(candles, part.slice_time(start_ms, end_ms))
                if len(merged) > len(candles) and key.source not in used:
                    used.append(key.source)
                candles = merged
            if len(candles):
                first_ms, last_ms = int(candles.time_ms[0]), int(candles.time_ms[-1])
                funding = self.read_funding(group[0], market, first_ms, last_ms + interval_ms)
                notes = [PRICE_WARNINGS[source] for source in used if source in PRICE_WARNINGS]
                candles = replace(candles, market=market, is_synthetic=bool(notes))
                notes += describe_gaps(candles)
                return StoredHistory(candles, funding, tuple(used), notes)
        available = "; ".join(
            f"{format_interval(summary.key.interval_ms)} from {format_time(summary.first_ms)} "
            f"to {format_time(summary.last_ms)}"
            for summary in stored[:5]
        )
        raise MissingCandlesError(
            f"the store has no {format_interval(interval_ms)} candles of {market} in that range"
            + (f" (it has {available})" if available else "")
            + "; `backstay candles import` and `candles update` add some"
        )

    def load_window(
        self,
        market: str,
        interval_ms: int,
        count: int,
        start_ms: int | None,
        end_ms: int | None,
        warm_up_count: int = 0,
    ) -> StoredHistory:
        """Like `load`, for `count` intervals: the first from `start_ms`, or else the last.

        The `warm_up_count` intervals before them are included.
        """
        low_ms, high_ms = start_ms or 0, _MAX_TIME_MS if end_ms is None else end_ms
        usable = self.find_series(market, interval_ms, start_ms, end_ms)
        for group in SOURCE_GROUPS:
            if stored := [summary for summary in usable if summary.key.source in group]:
                if start_ms is None:
                    stored_end_ms = max(
                        summary.last_ms + summary.key.interval_ms for summary in stored
                    )
                    high_ms = min(high_ms, stored_end_ms // interval_ms * interval_ms)
                    low_ms = high_ms - count * interval_ms
                else:
                    low_ms = max(low_ms, min(summary.first_ms for summary in stored))
                    high_ms = min(high_ms, low_ms + count * interval_ms)
                low_ms = max(0, low_ms - warm_up_count * interval_ms)
                return self.load(market, interval_ms, low_ms, high_ms, sources=group)
        return self.load(market, interval_ms, low_ms, high_ms)  # raises with what is stored


def _read_series(
    connection: sqlite3.Connection, key: SeriesKey, start_ms: int, end_ms: int
) -> CandleSeries:
    chunk_ms = CHUNK_CANDLES * key.interval_ms
    chunks = connection.execute(
        f"SELECT records FROM candle_chunks WHERE {_IN_SERIES} AND chunk_index BETWEEN ? AND ?"
        " ORDER BY chunk_index",
        (*key.to_tuple(), start_ms // chunk_ms, (end_ms - 1) // chunk_ms),
    )
    records = np.frombuffer(b"".join(chunk for (chunk,) in chunks), candle_records.RECORD_TYPE)
    series = candle_records.build_series(key.market, key.interval_ms, records)
    return series.slice_time(start_ms, end_ms)
