"""Imports and exports signals as JSON Lines or CSV, including files edited by hand."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import Any, TextIO

import msgspec
from msgspec import Struct

from gateway.common import cell_parsers
from gateway.common.cell_parsers import CellError, DateOrder
from gateway.common.errors import UserError
from gateway.common.table_reader import (
    Table,
    TableError,
    decode_text,
    iterate_lines,
    normalize_name,
    read_table,
)
from gateway.model.market_names import guess_market_name
from gateway.reports import signals
from gateway.reports.csv_format import create_csv_writer, format_iso_time, unescape_formula
from gateway.reports.search import Query
from gateway.reports.signals import MAX_REVISIONS, PRICES, Capture, Signal
lazy from gateway.reports.ledger_reader import LedgerReader

FORMAT = "backstay.signals/1"
MAX_FILE_BYTES = 500 * 2**20
MAX_JSON_KEYS = 100

_COLUMNS = (
    *("id", "captured_at", "source", "post", "event", "live", "market", "side", *PRICES),
    *("text", "image_sha256", "agent", "format", "more_targets"),
)
_COLUMN_ALIASES = {
    "captured_at": "time timestamp datetime captured capturedms",
    "source": "channel",
    "market": "coin symbol ticker pair asset instrument",
    "side": "direction action",
    "entry": "entryprice price limit",
    "stop": "stoploss sl stopprice slprice stoplossprice",
    "text": "message",
}
_FIELDS = {
    alias: field
    for field in (*_COLUMNS, "image", "date")
    for alias in (field.replace("_", ""), *_COLUMN_ALIASES.get(field, "").split())
}
_TARGET_NAME = re.compile(r"(?:tp|target|takeprofit)(?:s|price)?(\d?\d?)")
_TARGET_SEPARATOR = re.compile(r"\s*[/;|]\s*|\s+-\s+|,\s+")
_PRICE_WORDS = {
    "entry": r"entr[yi]",
    "stop": r"stop|invalid|(?<![a-z])sl(?![a-z])",
    "target": r"target|take.?profit|(?<![a-z])tps?(?![a-z])",
}
_AT_MARKET = ("market", "mkt", "now", "cmp")
_SIDES = {"buy": "long", "sell": "short"}


class SignalFile(Struct):
    captures: list[Capture]  # oldest first, and none marked live
    unread_columns: list[str]  # those that hold a value


def export_signals(
    reader: LedgerReader, query: Query, source: str | None, file: TextIO, as_csv: bool
) -> int:
    """Write the matching signals and return their count. Only JSON Lines includes images."""
    write_row, count = create_csv_writer(file, _COLUMNS) if as_csv else None, 0
    for row, signal in signals.iterate_signals(reader, query, source):
        fields = msgspec.structs.asdict(signal) | {"id": row.seq, "agent": row.agent}
        fields |= {"captured_at": format_iso_time(signal.captured_ms), "format": FORMAT}
        fields["more_targets"] = " / ".join(f"{price:f}" for price in signal.more_targets) or None
        record = {name: fields[name] for name in _COLUMNS}
        if write_row:
            write_row(record.values())
        else:
            record["image"] = signals.load_image(reader, row.agent, signal)
            file.write(msgspec.json.encode(record).decode() + "\n")
        count += 1
    return count


def read_signals(
    path: Path, source: str | None = None, date_order: DateOrder | None = None
) -> SignalFile:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB: split it")
    try:
        return parse_signals(path.read_bytes(), source, date_order)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def parse_signals(
    file: bytes, source: str | None = None, date_order: DateOrder | None = None
) -> SignalFile:
    """`source` is the default source. `date_order` is needed only if every date is ambiguous."""
    table = _read_signal_table(decode_text(file))
    if not table.rows:
        raise UserError("it holds no signals")
    columns, target_indexes = _map_columns(table.names)
    unread_columns = table.find_unread_columns([*columns.values(), *target_indexes])
    date_index, time_index = columns.pop("date", None), columns.pop("captured_at", None)
    if date_index is None:
        date_index, time_index = time_index, None
    if date_index is None:
        raise UserError("it has no time column")
    times_ms = table.parse_times(date_index, time_index=time_index, date_order=date_order)
    prices = _parse_prices(
        table, columns.pop("entry", None), columns.pop("stop", None), target_indexes
    )
    cells = {name: table.get_column(index, strip=name != "text") for name, index in columns.items()}
    captures, revision_counts = [], Counter[tuple[str | None, ...]]()
    for index, line_number in enumerate(table.line_numbers):
        fields = {name: column[index] for name, column in cells.items() if column[index]}
        try:
            capture = _build_capture(fields | prices[index], times_ms[index], source)
            post = capture.agent, capture.signal.source, capture.signal.post
            revision_counts[post] += 1
            if capture.signal.post and revision_counts[post] > MAX_REVISIONS:
                raise ValueError(
                    f"over {MAX_REVISIONS} records are of the post {capture.signal.post!r}; "
                    "`post` is the id of one message"
                )
        except ValueError as error:
            raise UserError(f"line {line_number}: {error}") from None
        captures.append(capture)
    captures.sort(key=lambda capture: capture.signal.captured_ms)
    return SignalFile(captures, unread_columns)


def _is_header(names: list[str]) -> bool:
    fields = set(filter(None, map(_FIELDS.get, names)))
    return len(fields) > 1 and not fields.isdisjoint(("captured_at", "date"))


def _read_signal_table(text: str) -> Table:
    if text.lstrip().startswith(("{", "[")):
        return _read_json_lines(text)
    expected = "a time column, and others such as source, market, side, entry, stop and target"
    table = read_table(text, _is_header, expected_header=expected)
    table.rows = [list(map(unescape_formula, row)) for row in table.rows]
    return table


def _read_json_lines(text: str) -> Table:
    decode = msgspec.json.Decoder(dict[str, Any], float_hook=Decimal).decode
    names: dict[str, None] = {}
    rows = []
    for line_number, line in enumerate(iterate_lines(text), 1):
        if not line.strip():
            continue
        try:
            record = decode(line)
        except (ValueError, RecursionError) as error:
            raise TableError(f"line {line_number}: {error}; put one object on each line") from None
        except ArithmeticError:
            raise TableError(f"line {line_number}: a number is out of range") from None
        names |= dict.fromkeys(record)
        if len(names) > MAX_JSON_KEYS:
            raise TableError(f"line {line_number}: the records have over {MAX_JSON_KEYS} keys")
        rows.append((line_number, [_format_json_value(record.get(name)) for name in names]))
    return Table(list(names), rows)


def _format_json_value(value: object) -> str:
    if isinstance(value, list):
        return " / ".join(map(str, value))
    return "" if value is None else str(value)


def _map_columns(names: Sequence[str]) -> tuple[dict[str, int], list[int]]:
    """Return the column index of each field, and the indexes of the targets in their order."""
    columns: dict[str, int] = {}
    for index, name in enumerate(names):
        match = _TARGET_NAME.fullmatch(normalize_name(name))
        field = f"target {match[1] or 1:0>2}" if match else _FIELDS.get(normalize_name(name))
        if field in columns:
            raise UserError(f"{name!r:.40} gives the {field} a second time")
        if field:
            columns[field] = index
    target_fields = sorted(field for field in columns if field.startswith("target"))
    target_fields += ["more_targets"] * ("more_targets" in columns)
    target_indexes = [columns.pop(field) for field in target_fields]
    for price in PRICES:  # An ignored price column would change the replayed trade.
        is_read = target_indexes if price == "target" else price in columns
        similar_names = (name for name in names if re.search(_PRICE_WORDS[price], name.lower()))
        if not is_read and (ignored := next(similar_names, None)):
            raise UserError(f"{ignored!r:.40} is not read: if it is the {price}, name it {price}")
    return columns, target_indexes


def _parse_prices(
    table: Table, entry_index: int | None, stop_index: int | None, target_indexes: list[int]
) -> list[dict[str, Any]]:
    """Return each row's price fields. All prices of a file share one regional format."""
    columns = [("entry", entry_index), ("stop", stop_index)]
    columns += [("target", index) for index in target_indexes]
    cells = [
        (row_index, field, part)
        for field, index in columns
        if index is not None
        for row_index, cell in enumerate(table.get_column(index))
        for part in (_TARGET_SEPARATOR.split(cell) if field == "target" else [cell])
        if not cell_parsers.is_missing(cell)
        and (field != "entry" or cell.lower() not in _AT_MARKET)
    ]
    default_separator = None if table.delimiter == ";" else "."
    try:
        numbers = cell_parsers.parse_numbers([part for *_, part in cells], default_separator)
    except CellError as error:
        row_index, field, _ = cells[error.index]
        raise TableError(f"line {table.line_numbers[row_index]}: the {field} {error}") from None
    rows: list[dict[str, Any]] = [{} for _ in table.rows]
    for (row_index, field, _), number in zip(cells, numbers, strict=True):
        if number is not None and field in rows[row_index]:
            rows[row_index].setdefault("more_targets", []).append(number)
        elif number is not None:
            rows[row_index][field] = number
    return rows


def _build_capture(fields: dict[str, Any], captured_ms: int | None, source: str | None) -> Capture:
    if fields.get("format", FORMAT).lower() != FORMAT:
        raise ValueError(f"the format is {fields['format']!r:.40}, and this release reads {FORMAT}")
    if captured_ms is None:
        raise ValueError("it has no time")
    if not fields.setdefault("source", source):
        raise ValueError("it names no source; add a source column, or give --source")
    if side := fields.get("side"):
        fields["side"] = _SIDES.get(side.lower(), side.lower())
        if fields["side"] not in _SIDES.values():
            raise ValueError(f"the side {side!r:.40} is neither long nor short")
    elif any(name in fields for name in PRICES):
        raise ValueError("it has prices and no side; the side goes in a column named side")
    if "event" in fields:
        fields["event"] = fields["event"].lower()
    if "market" in fields:
        fields["market"] = guess_market_name(fields["market"])
    signal = msgspec.convert(fields | {"captured_ms": captured_ms, "live": False}, Signal)
    if signal.post is None and signal.event not in (None, "call"):
        raise ValueError(f"a `post` column must say which post this is the {signal.event} of")
    capture = msgspec.convert(fields | {"signal": signal}, Capture)
    if capture.image is not None:
        signals.detect_image_type(capture.image)
        capture.signal.image_sha256 = sha256(capture.image).hexdigest()
    return capture
