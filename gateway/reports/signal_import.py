"""Compares an imported file with the recorded signals."""

from collections import defaultdict

import msgspec
from msgspec import Struct

from gateway.common.cell_parsers import DateOrder
from gateway.reports.ledger_reader import LedgerReader
from gateway.reports.search import Query
from gateway.reports.signal_io import SignalFile, parse_signals
from gateway.reports.signals import Capture, Signal, Withdrawal, iterate_signals, normalize_market


class ImportSummary(Struct):
    imported: int
    known: int  # recorded before
    withdrawn: int  # earlier imports that the file corrects
    absent: int  # earlier imports within the file's time range that it lacks, and that stay
    unread_columns: list[str]


class ImportPlan(Struct):
    captures: list[Capture]
    withdrawals: list[Withdrawal]
    summary: ImportSummary


def _get_identity(signal: Signal) -> tuple[object, ...]:
    return signal.captured_ms, signal.intent, signal.content


def _is_correction(new: Signal, old: Signal) -> bool:
    """Return True if `new` and `old` are two versions of one row of a file."""
    is_same_market = normalize_market(new.market) == normalize_market(old.market)
    is_same_text = bool(new.text) and new.text == old.text
    if new.captured_ms == old.captured_ms:
        return is_same_market or is_same_text
    return is_same_text and new.intent == old.intent


def plan_import(
    reader: LedgerReader, file: SignalFile, agent: str | None, *, replaces: bool
) -> ImportPlan:
    """Return what an import would record. Signals that were captured live are never withdrawn.

    `agent` overrides the file's own agent column. With `replaces`, every earlier import of the
    file's sources within its time range is withdrawn, unless the file repeats it.
    """
    type SourceKey = tuple[str | None, str]
    new: defaultdict[SourceKey, dict[tuple[object, ...], Capture]] = defaultdict(dict)
    for capture in file.captures:
        capture.agent = agent or capture.agent
        new[capture.agent, capture.signal.source].setdefault(_get_identity(capture.signal), capture)
    identities = {key: set(captures) for key, captures in new.items()}
    missing = []
    for row, old in iterate_signals(reader, Query(agent=agent), None):
        if (key := (row.agent, old.source)) in identities:
            if (identity := _get_identity(old)) in identities[key]:
                new[key].pop(identity, None)
            elif not old.live:
                missing.append((row, old))
    new_by_key: defaultdict[tuple[object, ...], list[Signal]] = defaultdict(list)
    for key, captures in new.items():
        for signal in (capture.signal for capture in captures.values()):
            new_by_key[key, signal.captured_ms].append(signal)
            new_by_key[key, signal.text, signal.intent] = [signal]
    first_ms, last_ms = (file.captures[index].signal.captured_ms for index in (0, -1))
    withdrawals, absent_count = [], 0
    for row, old in missing:
        key, is_in_range = (row.agent, old.source), first_ms <= old.captured_ms <= last_ms
        # A later file may repeat a source's usual text and prices, so those match only in range.
        candidates = (
            new_by_key[key, old.captured_ms] + new_by_key[key, old.text, old.intent] * is_in_range
        )
        if (replaces and is_in_range) or any(_is_correction(signal, old) for signal in candidates):
            withdrawals.append(Withdrawal(row.seq, old.source, old.post or "", row.agent))
        else:
            absent_count += is_in_range
    added = [capture for captures in new.values() for capture in captures.values()]
    added.sort(key=lambda capture: capture.signal.captured_ms)
    known_count = len(file.captures) - len(added)
    summary = ImportSummary(
        len(added), known_count, len(withdrawals), absent_count, file.unread_columns
    )
    return ImportPlan(added, withdrawals, summary)


def plan_encoded_import(
    reader: LedgerReader,
    file: bytes,
    source: str | None,
    date_order: DateOrder | None,
    agent: str | None,
    *,
    replaces: bool,
) -> tuple[ImportSummary, list[bytes], list[bytes]]:
    """Return the summary, captures and withdrawals, from a worker process.

    Each record is JSON, which the gateway decodes in time slices. Unpickling would block it.
    """
    plan = plan_import(reader, parse_signals(file, source, date_order), agent, replaces=replaces)
    encode = msgspec.json.encode
    return plan.summary, list(map(encode, plan.captures)), list(map(encode, plan.withdrawals))
