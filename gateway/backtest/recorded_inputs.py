"""Loads backtest inputs from recorded signals or recorded decisions."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

import msgspec
from msgspec import Struct
lazy from sqlmodel import select

from gateway.common.cell_parsers import DateOrder
from gateway.common.decimals import ZERO
from gateway.common.errors import UserError
from gateway.model.market_names import guess_market_name
from gateway.model.order import Order
from gateway.model.policy import Policy
from gateway.model.trade import Trade
from gateway.policy import loader
from gateway.protocol import actions
from gateway.reports.search import Query
from gateway.reports.signal_io import read_signals
from gateway.reports.signals import Signal, is_further_call, matches_query
lazy from gateway.reports.ledger_reader import LedgerReader, fetch_rows
lazy from gateway.store.tables import AccountRecord

MAX_INPUTS = 100_000


class RecordedInput(Struct):
    id: int  # its ledger row, or its number in a file
    at_ms: int
    market: str
    by: str  # the source or the agent


class SignalInput(RecordedInput):
    """A signal. The policy decides its size."""

    side: int
    entry: Decimal | None
    stop: Decimal | None
    target: Decimal | None
    more_targets: tuple[Decimal, ...] = ()


class SizedEntry(SignalInput):
    """An agent's entry that the gateway sized. The replayed policy sizes it again."""

    risk_usd: Decimal | None = None  # None: all that the caps leave
    trades: list[Trade] = []  # one for each child order of the original entry
    filled_size: Decimal = ZERO  # of the original entry, once it has closed


class RecordedResult(Struct):
    """What an entry did when it was recorded."""

    code: str | None  # of its refusal
    size: Decimal = ZERO  # filled, once its trades have closed
    pnl_usd: Decimal | None = None  # None: it has not closed


class BracketInput(RecordedInput):
    """An entry with its stops and targets, as the caller sent them."""

    orders: list[actions.WireOrder]
    trades: list[Trade]  # opened by the original request
    is_priced_by_gateway: bool


class Amendment(RecordedInput):
    """Stops, targets, exits and cancels, for whichever of their trades the replay has opened."""

    place: list[Order] = []
    cancel: list[Order] = []
    close: list[str] = []


class RecordedInputs(Struct):
    calls: list[RecordedInput] = []
    skipped: Counter[str] = msgspec.field(default_factory=Counter)  # by reason
    results: dict[int, RecordedResult] = {}  # by input ID
    agent_policies: dict[str, Policy] = {}  # each tightens the replayed policy for its agent

    def add(self, call: RecordedInput) -> None:
        if len(self.calls) == MAX_INPUTS:
            raise UserError(f"a replay takes at most {MAX_INPUTS:,} calls: choose a shorter time")
        self.calls.append(call)

    def get_first_input_times_ms(self) -> dict[str, int]:
        """Return the time of the first input for each market."""
        return {
            call.market: call.at_ms for call in sorted(self.calls, key=lambda call: -call.at_ms)
        }


def load_from_signals(signals: Iterable[tuple[int, Signal]]) -> RecordedInputs:
    """Use each signal as first captured, and ignore later edits and deletions."""
    script, posts = RecordedInputs(), defaultdict[tuple[str, str], list[Signal]](list)
    for number, signal in signals:
        earlier = posts[signal.source, signal.post or f"\0{number}"]
        is_repeat = earlier and not is_further_call(signal, earlier)
        if signal.event in ("edit", "deletion") or is_repeat:
            script.skipped["edit, deletion or repeat"] += 1
        elif signal.market is None or signal.side is None:
            script.skipped["no market and side"] += 1
        else:
            side, market = 1 if signal.side == "long" else -1, guess_market_name(signal.market)
            prices = signal.entry, signal.stop, signal.target, signal.more_targets
            script.add(
                SignalInput(number, signal.captured_ms, market, signal.source, side, *prices)
            )
        earlier.append(signal)
    return script


def load_from_file(
    path: Path, query: Query, source: str | None, date_order: DateOrder | None = None
) -> RecordedInputs:
    """Signals are numbered from 1 in order of time. Those that name no source get the file's."""
    return load_from_signals(
        (number, capture.signal)
        for number, capture in enumerate(
            read_signals(path, source or path.stem, date_order).captures, 1
        )
        if source in (None, capture.signal.source)
        and query.agent in (None, capture.agent)
        and matches_query(capture.signal, query)
    )


def load_account_policy(ledger_reader: LedgerReader) -> Policy:
    columns = AccountRecord.policy_text, AccountRecord.policy_source
    ((text, source),) = fetch_rows(
        ledger_reader.location, select(*columns).filter_by(name=ledger_reader.account)
    )
    return loader.parse_policy(text, source)
