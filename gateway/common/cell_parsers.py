"""Parses a column of numbers or times. The regional format is decided from the whole column."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from functools import cache, partial
from typing import Literal

lazy from dateutil import parser as date_parser

from gateway.common.clock import DAY_MS, wall_clock_ms

DateOrder = Literal["day-first", "month-first"]

MAX_CELL_LENGTH = 80
_MISSING_WORDS = frozenset({"", "-", "null", "none", "nan", "na", "n/a", "#n/a"})

_IGNORED_IN_NUMBER = re.compile(r"^[$€£]\s*|\s*(?:[$€£]|usd[ct]?)$|(?<=\d)[ '\u2019](?=\d{3}\b)")
_NUMBER = re.compile(r"(?P<digits>[-+]?[0-9.,]*[0-9][.,]?)(?P<suffix>e[-+]?[0-9]{1,3}| ?[kmb])?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2}(?:[.,]\d{2,3})*[.,]\d{3}")
_EXPONENTS = {"k": "e3", "m": "e6", "b": "e9"}

_EPOCH_TIME = re.compile(r"(?P<integer>[0-9]{9,19})(?:[.,](?P<fraction>[0-9]{1,9}))?")
_SERIAL_DATE = re.compile(r"[2-6][0-9]{4}(?:[.,][0-9]+)?")  # days since `_SERIAL_EPOCH`
_UNIX_EPOCH = datetime(1970, 1, 1)
_SERIAL_EPOCH = datetime(1899, 12, 30)
_NUMERIC_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)")
_TIME_OF_DAY_START = re.compile(r"(?<=\d)(?:T|,? +(?:at )?)(?=\d\d?(?::\d\d| ?[AaPp][Mm]))")
_ZONE_BEFORE_OFFSET = re.compile(r"(?:UTC|GMT)(?=[-+]\d)")  # dateutil would invert the offset
# Only abbreviations that name one offset. CST, IST and BST name several.
_ZONE_HOURS = {"UTC": 0, "GMT": 0, "Z": 0, "EST": -5, "EDT": -4, "PST": -8, "PDT": -7}
_ZONE_HOURS |= {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_DEFAULT_DATES = datetime(2000, 1, 1), datetime(2004, 3, 3)  # they differ in every field


class CellError(ValueError):
    """The cell at `index` cannot be parsed. The message starts with its value."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


class AmbiguousDateCellError(CellError):
    """No date in the column shows whether the day or the month is first."""


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING_WORDS


def _parse_cells[T](
    cells: Sequence[str], parse: Callable[[str], T], blank_words: Collection[str] = ()
) -> list[T | None]:
    """Call `parse` once for each distinct cell."""
    values: dict[str, T | None] = dict.fromkeys(cells)
    for cell in values:
        try:
            if len(cell) > MAX_CELL_LENGTH:
                raise ValueError(f"is over {MAX_CELL_LENGTH} characters long")
            if not is_missing(cell) and cell.lower() not in blank_words:
                values[cell] = parse(cell)
        except ValueError as error:
            raise CellError(cells.index(cell), f"{cell!r:.40} {error}") from None
    return list(map(values.__getitem__, cells))


def parse_numbers(
    cells: Sequence[str],
    default_decimal_separator: str | None = ".",
    blank_words: Collection[str] = (),
) -> list[Decimal | None]:
    """Return each cell's number, or None if it is missing or in `blank_words`.

    The other cells decide whether the separator of `1.234` or `1,234` is decimal. If they do not,
    only `default_decimal_separator` is accepted in that position.
    """
    split_number = cache(_split_number)
    parts = _parse_cells(cells, split_number, blank_words)
    separators = {_detect_decimal_separator(part[0]) for part in set(parts) if part} - {None}
    column_separator = next(iter(separators)) if len(separators) == 1 else None

    def convert(cell: str) -> Decimal:
        digits, exponent = split_number(cell)
        separator = _detect_decimal_separator(digits) or column_separator
        if separator is None and _AMBIGUOUS_NUMBER.fullmatch(digits):
            if separators or digits[-4] != default_decimal_separator:
                raise ValueError(
                    "may have a decimal or a thousands separator; "
                    f"write {digits}0 or {digits[:-4]}{digits[-3:]}"
                )
            separator = default_decimal_separator
        integer, _, fraction = digits.partition(separator or ".")
        if _GROUPED_INTEGER.fullmatch(integer):
            integer = re.sub("[.,]", "", integer)
        if "." in integer + fraction or "," in integer + fraction:
            raise ValueError("is not a number like 98000.5")
        return Decimal(f"{integer}.{fraction}{exponent}")

    return _parse_cells(cells, convert, blank_words)


def _split_number(cell: str) -> tuple[str, str]:
    """Return the digits with their separators, and the exponent in `Decimal`'s notation."""
    text = unicodedata.normalize("NFKC", cell).lower().replace("\u2212", "-")
    match = _NUMBER.fullmatch(_IGNORED_IN_NUMBER.sub("", text))
    if match is None:
        raise ValueError("is not a number like 98000.5")
    suffix = (match["suffix"] or "").strip()
    return match["digits"], _EXPONENTS.get(suffix, suffix)


def _detect_decimal_separator(digits: str) -> str | None:
    """Return None if `digits` has no separator, or one that may be of either kind."""
    index = max(digits.rfind("."), digits.rfind(","))
    if index < 0 or _AMBIGUOUS_NUMBER.fullmatch(digits):
        return None
    last = digits[index]
    return last if digits.count(last) == 1 else ".,".replace(last, "")


def parse_times(
    cells: Sequence[str], date_order: DateOrder | None = None, timezone: tzinfo = UTC
) -> list[int | None]:
    """Return each cell's Unix milliseconds, or None if it is missing.

    `timezone` applies to a time without an offset. `date_order` is needed only if every date in
    `cells` is valid in both orders.
    """
    with suppress(ValueError):
        return _parse_uniform_times(cells, timezone)
    parse_date = cache(partial(_parse_date, date_order or _detect_date_order(cells)))
    parse_time_of_day = cache(_parse_time_of_day)

    def parse_time(cell: str) -> int:
        text = unicodedata.normalize("NFKC", cell)
        if match := _EPOCH_TIME.fullmatch(text):
            value = Decimal(f"{match['integer']}.{match['fraction'] or 0}")
            return int(value * 1000 / _get_units_per_second(int(value)))
        if _SERIAL_DATE.fullmatch(text):
            seconds = round(float(text.replace(",", ".")) * 86_400)
            return _convert_to_ms(_SERIAL_EPOCH + timedelta(seconds=seconds), timezone)
        try:
            with suppress(ValueError):
                return _convert_to_ms(datetime.fromisoformat(text), timezone)
            date_text, time_text = _split_timestamp(text)
            timestamp = datetime.combine(parse_date(date_text), parse_time_of_day(time_text))
            return _convert_to_ms(timestamp, timezone)
        except ValueError, ArithmeticError:
            raise ValueError("is not a Unix time or a date like 2026-03-01 14:30") from None

    return _parse_cells(cells, parse_time)


def _parse_uniform_times(cells: Sequence[str], timezone: tzinfo) -> list[int | None]:
    """The fast path: all integers of one unit, or all ISO 8601. Raises `ValueError` otherwise."""
    if not any(map(str.isdecimal, cells)):
        timestamps = map(datetime.fromisoformat, cells)
        return [_convert_to_ms(timestamp, timezone) for timestamp in timestamps]
    values = list(map(int, cells))
    units_per_second = get_common_units_per_second(min(values), max(values))
    return [value * 1000 // units_per_second for value in values]


def get_common_units_per_second(first_time: int, last_time: int) -> int:
    """Return the unit of a range of Unix times. Raises `ValueError` if it has no single unit."""
    units_per_second = _get_units_per_second(first_time)
    if units_per_second != _get_units_per_second(last_time):
        raise ValueError("the units differ")
    return units_per_second


def _get_units_per_second(epoch_time: int) -> int:
    """Seconds, milliseconds, microseconds and nanoseconds differ in their digit count."""
    text = str(epoch_time)
    units = {9: 1, 10: 1, 13: 10**3, 16: 10**6, 19: 10**9}.get(len(text))
    # Digits such as 2026010114 are a date and an hour, and would parse as 2034.
    if units is None or (
        text.startswith("20") and epoch_time * 1000 // units > wall_clock_ms() + 365 * DAY_MS
    ):
        raise ValueError("is neither in seconds nor in milliseconds since 1970")
    return units


def _convert_to_ms(timestamp: datetime, timezone: tzinfo) -> int:
    if timestamp.tzinfo is None and timezone is UTC:  # `replace` would triple the time
        return round((timestamp - _UNIX_EPOCH).total_seconds() * 1000)
    aware = timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=timezone)
    return round(aware.timestamp() * 1000)


def _split_timestamp(text: str) -> tuple[str, str]:
    date_text, *rest = _TIME_OF_DAY_START.split(text, maxsplit=1)
    return date_text.removesuffix("UTC").strip(), rest[0] if rest else "00:00"


def _detect_date_order(cells: Sequence[str]) -> DateOrder:
    """Return the order that the first decisive date shows. Dates with dots are day-first."""
    ambiguous_index = None
    for index, cell in enumerate(cells):
        text = unicodedata.normalize("NFKC", cell[:MAX_CELL_LENGTH])
        if match := _NUMERIC_DATE.fullmatch(_split_timestamp(text)[0]):
            first, second = int(match[1]), int(match[3])
            if max(first, second) > 12:
                return "day-first" if first > 12 else "month-first"
            if ambiguous_index is None and first != second and match[2] != ".":
                ambiguous_index = index
    if ambiguous_index is not None:
        raise AmbiguousDateCellError(
            ambiguous_index,
            f"{cells[ambiguous_index]!r:.40} may have the day or the month first; "
            "give the date order, or write it like 2026-03-01 14:30",
        )
    return "day-first"


def _parse_date(date_order: DateOrder, text: str) -> date:
    if match := _NUMERIC_DATE.fullmatch(text):  # dateutil would swap an invalid day and month
        day, month = (match[1], match[3]) if date_order == "day-first" else (match[3], match[1])
        return date(int(match[4]) + (2000 if len(match[4]) == 2 else 0), int(month), int(day))
    first, second = (date_parser.parse(text, default=default) for default in _DEFAULT_DATES)
    if first != second or first.time() != time() or first.tzinfo:
        raise ValueError("the date is incomplete")
    return first.date()


def _parse_time_of_day(text: str) -> time:
    def get_offset_seconds(name: str | None, offset: int | None) -> int | None:
        if offset is None and name and name not in _ZONE_HOURS:
            raise ValueError(f"the time zone {name} is ambiguous")
        return _ZONE_HOURS[name] * 3600 if offset is None and name else offset

    text = _ZONE_BEFORE_OFFSET.sub("", text)
    parsed = date_parser.parse(text, default=_DEFAULT_DATES[0], tzinfos=get_offset_seconds)
    if parsed.date() != _DEFAULT_DATES[0].date():
        raise ValueError("the time of day contains a date")
    return parsed.timetz()
