"""Reads candles from the CSV and JSON layouts of exchanges, data vendors and spreadsheets."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gateway.common import cell_parsers, table_reader
from gateway.common.cell_parsers import DateOrder
from gateway.common.errors import UserError
from gateway.common.progress import track_progress
from gateway.common.table_reader import Header, Table, TableError, find_column, normalize_name
from gateway.indicators.candle_series import PRICE_COLUMNS, CandleSeries, IntArray
from gateway.marketdata.candle_records import RECORD_TYPE, Records, build_candles, build_series
from gateway.model.candle import Candle

MAX_FILE_BYTES = 2**30
_MIN_PRICE, _MAX_PRICE = 1e-12, 1e13
# In order of precedence: some vendors give the time in several columns.
_TIME_NAMES = (
    *("t", "opentime", "timeopen", "unix", "unixtimestamp", "timestamp", "ts", "starttime"),
    *("datetime", "date", "time", "gmttime", "localtime", "timeutc", "dateutc", "timems"),
    "price",  # yfinance's header has three rows, and this name above the dates
)
_VALUE_NAMES = {
    "open": ("open", "o", "openprice"),
    "high": ("high", "h", "highprice"),
    "low": ("low", "l", "lowprice"),
    "close": ("close", "c", "closeprice", "closelast", "last", "price"),
    "volume": ("volume", "v", "vol", "basevolume", "volumebtc", "volumeeth", "tickvol"),
}
_POSITIONAL_NAMES = ["time", *PRICE_COLUMNS]
_EXPECTED_HEADER = "columns named time, open, high, low and close"


class CandleFileError(UserError, ValueError):
    """The message names the file, the line and the cause."""


@dataclass(frozen=True)
class CandleFile:
    candles: CandleSeries
    notes: list[str]


@dataclass(frozen=True)
class _Columns:
    time: int
    time_of_day: int | None
    values: list[int]  # open, high, low, close and, if there is one, volume


def read_candles(path: Path) -> list[Candle]:
    return build_candles(read_candle_file(path).candles)


def read_candle_file(
    path: Path, market: str = "", date_order: DateOrder | None = None
) -> CandleFile:
    """Return the candles, oldest first. A time without an offset is in UTC."""
    try:
        if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
            raise TableError(f"it is over {MAX_FILE_BYTES // 2**20} MB; split it")
        with track_progress("Reading candles"):
            text = table_reader.decode_text(path.read_bytes())
        # NumPy parses a file a third faster than its lines, and decompresses it by its suffix.
        is_plain = text.isascii() and len(text) == byte_count and path.suffix.lower() == ".csv"
        records, notes = _parse_text(text, date_order, path.absolute() if is_plain else None)
        records = _sort_records(records)
        return CandleFile(build_series(market, _detect_interval_ms(records), records), notes)
    except OSError as error:
        raise CandleFileError(f"{path} cannot be read: {error.strerror}") from None
    except table_reader.AmbiguousDateError as error:
        hint = "`backstay candles import` takes --date-order"
        raise CandleFileError(f"{path}: {error} ({hint})") from None
    except TableError as error:
        raise CandleFileError(f"{path}: {error}") from None


def _parse_text(
    text: str, date_order: DateOrder | None, ascii_path: Path | None
) -> tuple[Records, list[str]]:
    if not text or text.isspace():
        raise TableError("it holds no candles")
    if text[:1000].lstrip().startswith(("[", "{")):
        return _parse_table(_read_json_table(text), date_order)
    header = table_reader.find_header(text, _is_first_row, _EXPECTED_HEADER)
    if _is_data_row(list(map(normalize_name, header.names))):
        has_time_column = ":" in header.names[1]  # MetaTrader
        names = ["date"] * has_time_column + _POSITIONAL_NAMES + [""] * len(header.names)
        header = replace(header, names=names[: len(header.names)], line_count=header.line_count - 1)
    if (records := _parse_plain_csv(text, header, date_order, ascii_path)) is not None:
        return records, []
    rows = table_reader.read_rows(text, header)
    return _parse_table(Table(header.names, rows, header.delimiter), date_order)


def _is_data_row(cells: list[str]) -> bool:
    return len(cells) > 4 and cells[0][:4].isdecimal() and all(map(str.isdecimal, cells[1:5]))


def _is_first_row(cells: list[str]) -> bool:
    known_count = sum(not set(names).isdisjoint(cells) for names in _VALUE_NAMES.values())
    return known_count >= 3 or _is_data_row(cells)


def _find_columns(names: list[str]) -> _Columns:
    # The exchange's own candles have both `t` and `T`, which is the closing time.
    names = ["" if name == "T" and "t" in names else name for name in names]

    def find_first(aliases: Sequence[str]) -> int | None:
        indexes = (find_column(names, [alias]) for alias in aliases)
        return next((index for index in indexes if index is not None), None)

    values = {name: find_first(aliases) for name, aliases in _VALUE_NAMES.items()}
    time = find_first(_TIME_NAMES)
    if time is None or time in values.values():
        time = 0 if not names[0] else None  # pandas leaves its index unnamed
    for name, index in ({"time": time} | values).items():
        if index is None and name != "volume":
            raise TableError(f"the header has no {name} column")
    assert time is not None
    time_of_day = find_first(["time"]) if normalize_name(names[time]) == "date" else None
    return _Columns(time, time_of_day, [index for index in values.values() if index is not None])


def _parse_plain_csv(
    text: str, header: Header, date_order: DateOrder | None, ascii_path: Path | None
) -> Records | None:
    """The fast path, in NumPy's parser. Return None if a row needs `_parse_table`."""
    columns = _find_columns(header.names)
    if header.delimiter == ";" or columns.time_of_day is not None:
        return None
    first_row = next(table_reader.read_rows(text, header), (0, []))[1]
    is_unix_time = "".join(first_row[columns.time : columns.time + 1]).isdecimal()
    types = dict.fromkeys(columns.values, "f8") | {columns.time: "i8" if is_unix_time else "O"}
    row_type = np.dtype([(str(n), types.get(n, "U1")) for n in range(len(header.names))])
    try:
        with warnings.catch_warnings(action="error"):
            rows = np.loadtxt(
                ascii_path or table_reader.iterate_lines(text),
                row_type,
                skiprows=header.line_count,
                comments=None,
                delimiter=header.delimiter,
                quotechar='"',
                ndmin=1,
            )
        records = np.zeros(len(rows), RECORD_TYPE)
        times = rows[str(columns.time)]
        records["time_ms"] = (
            _convert_unix_times(times)
            if is_unix_time
            else cell_parsers.parse_times(times.tolist(), date_order)
        )
    except ValueError, TypeError, UserWarning:
        return None
    for name, index in zip(PRICE_COLUMNS, columns.values, strict=False):
        records[name] = rows[str(index)]
    return records if _find_valid_rows(records).all() else None


def _convert_unix_times(times: IntArray) -> IntArray:
    """Return milliseconds. Raises `ValueError` unless all `times` are Unix times of one unit."""
    units_per_second = cell_parsers.get_common_units_per_second(int(times.min()), int(times.max()))
    return times * 1000 if units_per_second == 1 else times // (units_per_second // 1000)


def _read_json_table(text: str) -> Table:
    """Accept a list of [time, open, high, low, close, volume] lists, or a list of objects."""
    decoder = msgspec.json.Decoder(list[list[Any] | dict[str, Any]], float_hook=str)
    try:
        items = decoder.decode(text)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise TableError(f"it is not a JSON list of candles: {error}") from None
    names = list(items[0]) if items and isinstance(items[0], dict) else _POSITIONAL_NAMES
    rows = (map(item.get, names) if isinstance(item, dict) else item for item in items)
    return Table(names, enumerate((list(map(str, row)) for row in rows), 1))


def _parse_table(table: Table, date_order: DateOrder | None) -> tuple[Records, list[str]]:
    columns = _find_columns(table.names)
    table = _filter_rows(table, lambda row: row[:1] != ["Ticker"])  # yfinance
    prices = columns.values[:4]
    priced = _filter_rows(
        table,
        lambda row: any(
            n >= len(row) or not cell_parsers.is_missing(row[n].strip()) for n in prices
        ),
    )
    if not priced.rows:
        raise TableError("it holds no candles")
    times = priced.parse_times(columns.time, time_index=columns.time_of_day, date_order=date_order)
    values = priced.parse_numbers(columns.values)
    required: list[Sequence[object]] = [times, *values[:4]]
    for name, column in zip(_POSITIONAL_NAMES, required, strict=False):
        if None in column:
            raise TableError(f"line {priced.line_numbers[column.index(None)]}: it has no {name}")
    records = np.zeros(len(times), RECORD_TYPE)
    records["time_ms"] = times
    for name, numbers in zip(PRICE_COLUMNS, values, strict=False):
        records[name] = [float(number or 0) for number in numbers]
    if not (is_valid := _find_valid_rows(records)).all():
        raise TableError(
            f"line {priced.line_numbers[is_valid.argmin()]}: prices must be above zero and under "
            "1e13, with open and close between low and high, and the volume must not be negative"
        )
    skipped_count = len(table.rows) - len(priced.rows)
    note = f"Skipped {skipped_count:,} {'row' if skipped_count == 1 else 'rows'} without prices."
    return records, [note] if skipped_count else []


def _filter_rows(table: Table, predicate: Callable[[list[str]], bool]) -> Table:
    rows = zip(table.line_numbers, table.rows, strict=True)
    return Table(table.names, (row for row in rows if predicate(row[1])), table.delimiter)


def _find_valid_rows(records: Records) -> NDArray[np.bool]:
    low, high, volume = records["low"], records["high"], records["volume"]
    is_valid: NDArray[np.bool] = (low >= _MIN_PRICE) & (high < _MAX_PRICE)
    for name in ("open", "close"):
        is_valid &= (low <= records[name]) & (records[name] <= high)
    is_valid &= (volume >= 0) & np.isfinite(volume)
    return is_valid


def _sort_records(records: Records) -> Records:
    """Sort by time, and drop exact duplicates, which overlapping downloads produce."""
    if (np.diff(records["time_ms"]) > 0).all():
        return records
    records = records[np.argsort(records["time_ms"], kind="stable")]
    records = records[np.append(True, records[1:] != records[:-1])]
    times = records["time_ms"]
    if len(repeated := times[1:][np.diff(times) == 0]):
        raise TableError(f"it has two candles at time {repeated[0]}")
    return records


def _detect_interval_ms(records: Records) -> int:
    """Return the most frequent spacing, or the shortest if every spacing is a multiple of that."""
    if len(records) < 2:
        raise TableError("it needs at least two candles, to show their interval")
    spacings, counts = np.unique(np.diff(records["time_ms"]), return_counts=True)
    return int(spacings[counts.argmax() if (spacings % spacings[0]).any() else 0])
