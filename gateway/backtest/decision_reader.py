"""Turns the decisions in a ledger into backtest inputs."""

from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct
lazy from sqlmodel import col, select

from gateway.backtest.recorded_inputs import (
    Amendment,
    BracketInput,
    RecordedInputs,
    RecordedResult,
    SizedEntry,
)
from gateway.common.decimals import ZERO
from gateway.model.changes import Changes
from gateway.model.events import Decided, Maintained
from gateway.model.instrument import is_spot_asset
from gateway.model.order import Order, Role
from gateway.model.policy import Exits, Policy
from gateway.model.rejection import Code
from gateway.model.trade import Trade
from gateway.policy import loader
from gateway.protocol import actions
from gateway.reports.search import Query
from gateway.reports.trades import decode_trade
lazy from gateway.reports.ledger_reader import LedgerReader, StoredRow, fetch_rows
lazy from gateway.store.tables import AgentRecord, PolicyRecord

_SIZING_OPERATIONS = ("open_trade", "open_twap")
# These refusals do not depend on the policy, and callers respond by resending the order.
_NON_POLICY_CODES = {
    *(Code.BAD_REQUEST, Code.ACTION_NOT_ALLOWED, Code.REQUEST_EXPIRED, Code.UNKNOWN_MARKET),
    Code.AGENT_PAUSED,
    *(Code.HALTED, Code.LEDGER_UNAVAILABLE, Code.UNRECONCILED, Code.UNPROTECTED_POSITION),
    *(Code.STALE_PRICE, Code.MARKET_BUSY, Code.OUTCOME_UNKNOWN, Code.EXCHANGE_RESERVE),
    *(Code.EXCHANGE_ERROR, Code.APPROVAL_REJECTED, Code.APPROVAL_EXPIRED),
}


def load_from_decisions(ledger_reader: LedgerReader, query: Query) -> RecordedInputs:
    reader = _DecisionReader(_versions_with_exits(ledger_reader))
    for row in ledger_reader.iterate_kinds("decision", "guard", "call", "trade"):
        is_selected = query.run in (None, row.run) and query.agent in (None, row.agent)
        reader.read(row, takes_entries=is_selected and query.covers_time(row.at_ms))
    for call in reader.script.calls:
        if isinstance(call, SizedEntry):
            call.filled_size = reader.script.results[call.id].size
    reader.script.calls = [
        call for call in reader.script.calls if query.market in (None, call.market)
    ]
    return reader.script


def load_agent_policies(ledger_reader: LedgerReader) -> dict[str, Policy]:
    """Return each agent's own policy. Of agents that shared a name, the latest counts."""
    columns = AgentRecord.name, col(AgentRecord.policy_text), col(AgentRecord.policy_source)
    statement = select(*columns).filter_by(account=ledger_reader.account).order_by("created_ms")
    files = {
        name: (text, source) for name, text, source in fetch_rows(ledger_reader.location, statement)
    }
    return {name: loader.parse_policy(*file) for name, file in files.items() if file[0] is not None}


def _versions_with_exits(ledger_reader: LedgerReader) -> set[str]:
    stored = fetch_rows(ledger_reader.location, select(PolicyRecord.version, PolicyRecord.body))
    exits = {version: msgspec.json.decode(body)["exits"] for version, body in stored}
    return {version for version, keys in exits.items() if has_exits(Exits(**keys))}


def has_exits(exits: Exits) -> bool:
    return any(value for name, value in exits if name != "pull_back_from_r")


class _CallBody(Struct):
    operation: str
    arguments: Any = None


class _EntryCall(Struct):
    """An agent's call that left the size to the gateway."""

    risk_usd: Decimal | None
    entry_px: Decimal | None
    replayed: SizedEntry | None = None


def _parse_entry_call(row: StoredRow) -> _EntryCall | None:
    body = row.decode_body(_CallBody)
    arguments = body.arguments if isinstance(body.arguments, dict) else {}
    if body.operation not in _SIZING_OPERATIONS or arguments.get("size"):
        return None
    risk_usd, entry_px = (arguments.get(name) for name in ("risk_usd", "entry"))
    return _EntryCall(risk_usd and Decimal(str(risk_usd)), entry_px and Decimal(str(entry_px)))


class _DecisionReader:
    def __init__(self, versions_with_exits: set[str]) -> None:
        self.script, self._versions_with_exits = RecordedInputs(), versions_with_exits
        self._markets: dict[int, str] = {}  # by asset
        self._orders: dict[str, Order] = {}  # by cloid
        self._trades: dict[str, int] = {}  # the input's ID, by trade ID
        self._calls: dict[str, _EntryCall] = {}  # by entry ID
        self._latest_calls: dict[str | None, _EntryCall | None] = {}  # by agent
        self._entered: set[tuple[str, str]] = set()  # agent and market

    def read(self, row: StoredRow, *, takes_entries: bool) -> None:
        if row.kind == "call":
            self._track_call(row)
            return
        if row.kind == "trade":
            self._add_result(row)
            return
        if row.kind == "guard":
            guarded = row.decode_body(Maintained)
            self._track_orders(guarded.changes)
            # The replay's own stop monitor repeats all other maintenance.
            if guarded.by != "guardian" or guarded.reasons == ["scheduled cancel"]:
                changes = guarded.changes
                self._add_amendments(row, Changes(cancel=changes.cancel, close=changes.close))
            return
        decided = row.decode_body(Decided)
        changes = decided.changes
        orders = _parse_orders(decided) if takes_entries else []
        if spot_count := sum(map(_is_spot_order, orders)):
            self.script.skipped["spot or outcome order"] += spot_count
        if changes.trades or not (changes.orders or changes.cancel):
            self._add_entries(row, decided, orders)
        elif decided.channel != "auto" or decided.policy_version not in self._versions_with_exits:
            self._add_amendments(
                row, changes
            )  # the replayed policy's automatic exits replace recorded ones
        self._track_orders(changes)

    def _track_call(self, row: StoredRow) -> None:
        if row.decode_body(_CallBody).operation in (*_SIZING_OPERATIONS, "place_order"):
            call = self._latest_calls[row.agent] = _parse_entry_call(row)
            if call:
                self._calls[f"E{row.seq}"] = call

    def _find_call(self, row: StoredRow, decided: Decided) -> _EntryCall | None:
        """A refused decision, or one from format 1, does not name its call: use the latest."""
        if child := next((trade.slice for trade in decided.changes.trades if trade.slice), None):
            return self._calls.get(child.entry_id)
        return self._latest_calls.get(row.agent) if decided.channel in ("v1", "mcp") else None

    def _add_result(self, row: StoredRow) -> None:
        trade = decode_trade(row)
        if result := self.script.results.get(self._trades.get(trade.id, 0)):
            result.size += trade.size
            result.pnl_usd = (result.pnl_usd or ZERO) + trade.pnl_usd

    def _track_orders(self, changes: Changes) -> None:
        for order in changes.orders:
            if (order.agent, order.market) in self._entered:
                self._orders[order.cloid] = order

    def _add_entries(
        self, row: StoredRow, decided: Decided, orders: list[actions.WireOrder]
    ) -> None:
        if any(map(_is_spot_order, orders)) and not decided.changes.trades:
            return  # a spot order may have caused the refusal
        entries = [order for order in orders if is_entry(order) and not _is_spot_order(order)]
        if not entries:
            return
        if row.verdict in _NON_POLICY_CODES or row.market is None:
            self.script.skipped[f"refused as {row.verdict}"] += 1
            return
        opened = decided.changes.trades
        self._markets[orders[0].asset] = row.market
        self._markets |= {o.asset: trade.market for o, trade in zip(entries, opened, strict=False)}
        for asset in dict.fromkeys(order.asset for order in entries):
            if (market := self._markets.get(asset)) is None:
                self.script.skipped["market not recorded"] += 1
                continue
            legs = [order for order in orders if order.asset == asset]
            trades = [trade for trade in opened if trade.market == market]
            input_fields = row.seq, row.at_ms, market, row.agent or ""
            call = self._find_call(row, decided)
            replayed: SizedEntry | BracketInput
            if call and call.replayed and call.replayed.market == market:
                replayed = call.replayed  # a further child order of a chase or TWAP
                replayed.trades += trades
            else:
                if call:
                    replayed = call.replayed = _build_sized_entry(input_fields, call, legs, trades)
                else:
                    replayed = BracketInput(
                        *input_fields, legs, trades, decided.channel in ("v1", "mcp")
                    )
                self.script.add(replayed)
                self.script.results[row.seq] = RecordedResult(None if trades else row.verdict)
            self._trades |= dict.fromkeys((trade.id for trade in trades), replayed.id)
            self._entered.add((row.agent or "", market))

    def _add_amendments(self, row: StoredRow, changes: Changes) -> None:
        amendments: dict[tuple[str, str], Amendment] = {}

        def get_amendment(agent: str, market: str) -> Amendment:
            return amendments.setdefault(
                (agent, market), Amendment(row.seq, row.at_ms, market, agent)
            )

        removed_cloids = [cloid for _, cloid in changes.cancel] + [
            order.replaces for order in changes.orders
        ]
        for order in changes.orders:
            if order.role is not Role.ENTRY:
                get_amendment(order.agent, order.market).place.append(order)
        for order in filter(None, (self._orders.get(cloid or "") for cloid in removed_cloids)):
            get_amendment(order.agent, order.market).cancel.append(order)
        for agent, market in sorted(self._entered) if changes.close else ():
            if closed := [t for name, t in changes.close if name == market and t in self._trades]:
                get_amendment(agent, market).close += closed
        for key, call in amendments.items():
            if key in self._entered:
                self.script.add(call)


def _parse_orders(decided: Decided) -> list[actions.WireOrder]:
    if decided.request.get("type") != "order" or "orders" not in decided.request:
        return []
    return msgspec.convert(decided.request, actions.PlaceOrders).orders


def _is_spot_order(order: actions.WireOrder) -> bool:
    return is_spot_asset(order.asset)


def _build_sized_entry(
    input_fields: tuple[int, int, str, str],
    call: _EntryCall,
    legs: list[actions.WireOrder],
    trades: list[Trade],
) -> SizedEntry:
    triggers = [leg.kind.trigger for leg in legs if leg.kind.trigger]
    stops, targets = (
        [Decimal(trigger.trigger_px) for trigger in triggers if trigger.tpsl == purpose]
        for purpose in ("sl", "tp")
    )
    prices = call.entry_px, next(iter(stops), None), next(iter(targets), None), tuple(targets[1:])
    return SizedEntry(*input_fields, 1 if legs[0].is_buy else -1, *prices, call.risk_usd, trades)


def is_entry(order: actions.WireOrder) -> bool:
    return order.kind.limit is not None and not order.reduce_only
