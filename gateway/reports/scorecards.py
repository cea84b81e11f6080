"""Scorecards by agent, strategy or signal source, in total and per market."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Literal, NamedTuple

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.events import Ended, Rebased, Reduced, Transferred
from gateway.reports.search import Query
from gateway.reports.signals import KIND as SIGNAL_KIND
from gateway.reports.signals import Signal, format_decision_id, load_withdrawn_ids, matches_query
from gateway.reports.statistics import StatisticsAccumulator, TradeStatistics
from gateway.reports.trades import ClosedTrade, build_closed_trade, round_decimal
lazy from gateway.reports.ledger_reader import LedgerReader, StoredRow

MAX_CARDS = 200

Grouping = Literal["agent", "strategy", "source"]


class SignalCounts(Struct):
    """Counts of a source's calls, and of its later edits and deletions."""

    calls: int = 0
    imported: int = 0  # of the calls: not captured live
    edits: int = 0
    deletions: int = 0
    withdrawn: int = 0  # imported, and then corrected; in no other count


class Scorecard(Struct):
    name: str | None  # None: the trades that name no strategy
    total: TradeStatistics
    markets: dict[str, TradeStatistics]
    signals: SignalCounts | None = None


class Scorecards(Struct):
    by: Grouping
    total: TradeStatistics
    cards: list[Scorecard]  # the best PnL first
    cards_left_out: int  # those with the fewest trades; the total includes them
    markets: dict[str, TradeStatistics]
    open_realised_usd: Decimal | None  # partial closes of trades still open; in no other figure


class GroupedTrade(NamedTuple):
    name: str | None
    trade: ClosedTrade
    balance_usd: Decimal


class TradeHistory:
    """Yields each closed trade with its group and the preceding balance, in one ledger scan."""

    def __init__(self, reader: LedgerReader, query: Query, by: Grouping, name: str | None) -> None:
        self._reader, self._query, self._by, self._name = reader, query, by, name
        self._sources: dict[tuple[str | None, ...], tuple[str, int]] = {}
        self.signal_counts: defaultdict[str | None, SignalCounts] = defaultdict(SignalCounts)
        self._withdrawn_ids = load_withdrawn_ids(reader) if by == "source" else set()
        self.open_realised_usd: defaultdict[str, Decimal] = defaultdict(Decimal)

    def __iter__(self) -> Iterator[GroupedTrade]:
        balance_usd, has_rebased = ZERO, False
        kinds = ["trade", "transfer", "rebase", SIGNAL_KIND if self._by == "source" else "close"]
        for row in self._reader.iterate_kinds(*kinds):
            if row.kind == "trade":
                ended = row.decode_body(Ended)
                trade = build_closed_trade(ended, row.at_ms)
                for trade_id in (trade.id, *ended.trade.merged_ids):
                    self.open_realised_usd.pop(trade_id, None)
                name = self._get_group(trade)
                is_grouped = name is not None or self._by != "source"
                if is_grouped and self._name in (None, name) and self._matches_query(row):
                    yield GroupedTrade(name, trade, balance_usd)
                balance_usd += trade.pnl_usd
            elif row.kind == "transfer":
                balance_usd += row.decode_body(Transferred).usd
            elif row.kind == "rebase":
                rebase = row.decode_body(Rebased)
                if not (rebase.positions and has_rebased):  # the first read's peak is its equity
                    balance_usd = rebase.peak_usd if rebase.positions else rebase.cash_usd
                has_rebased = True
            elif row.kind == SIGNAL_KIND:
                self._record_signal(row)
            elif self._matches_query(row):
                close = row.decode_body(Reduced)
                self.open_realised_usd[close.trade] += close.pnl_usd

    def _matches_query(self, row: StoredRow) -> bool:
        query = self._query
        return (
            query.agent in (None, row.agent)
            and query.market in (None, row.market)
            and query.run in (None, row.run)
            and query.covers_time(row.at_ms)
        )

    def _get_group(self, trade: ClosedTrade) -> str | None:
        if self._by != "source":
            return trade.agent if self._by == "agent" else trade.strategy
        for key in ((trade.agent, trade.decision), (trade.agent, trade.run, trade.decision)):
            source, recorded_ms = self._sources.get(key, (None, 0))
            # A call that was recorded after the entry could have been picked for its outcome.
            if source is not None and recorded_ms <= trade.opened_ms:
                return source
        return None

    def _record_signal(self, row: StoredRow) -> None:
        signal = row.decode_body(Signal)
        self._sources[row.agent, format_decision_id(row.seq)] = signal.source, row.at_ms
        if row.decision is not None:
            self._sources.setdefault((row.agent, row.run, row.decision), (signal.source, row.at_ms))
        query = self._query
        is_own = query.agent in (None, row.agent) and query.run in (None, row.run)
        if is_own and self._name in (None, signal.source) and matches_query(signal, query):
            counts = self.signal_counts[signal.source]
            if row.seq in self._withdrawn_ids:
                counts.withdrawn += 1
                return
            counts.calls += signal.event == "call"
            counts.imported += signal.event == "call" and not signal.live
            counts.edits += signal.event == "edit"
            counts.deletions += signal.event == "deletion"


def compute_each(accumulators: Mapping[str, StatisticsAccumulator]) -> dict[str, TradeStatistics]:
    return {key: accumulators[key].compute_statistics() for key in sorted(accumulators)}


def compute_scorecards(
    reader: LedgerReader, query: Query, by: Grouping = "agent", name: str | None = None
) -> Scorecards:
    history, total = TradeHistory(reader, query, by, name), StatisticsAccumulator()
    groups: defaultdict[str | None, StatisticsAccumulator] = defaultdict(StatisticsAccumulator)
    markets: defaultdict[str | None, dict[str, StatisticsAccumulator]] = defaultdict(
        lambda: defaultdict(StatisticsAccumulator)
    )
    market_totals: defaultdict[str, StatisticsAccumulator] = defaultdict(StatisticsAccumulator)
    for group, trade, balance_usd in history:
        by_market = market_totals[trade.market], markets[group][trade.market]
        for accumulator in (total, groups[group], *by_market):
            accumulator.add_trade(trade, balance_usd)
    names = sorted(
        {*groups, *history.signal_counts}, key=lambda key: (-groups[key].trades, key or "")
    )
    cards = [
        Scorecard(
            key,
            groups[key].compute_statistics(),
            compute_each(markets[key]),
            history.signal_counts[key] if by == "source" else None,
        )
        for key in names[:MAX_CARDS]
    ]
    cards.sort(key=lambda card: -card.total.pnl_usd)
    # A partial close names its agent and market, and nothing else.
    is_known = by != "source" and name is None and query.run is None
    open_usd = round_decimal(sum(history.open_realised_usd.values(), ZERO)) if is_known else None
    return Scorecards(
        by,
        total.compute_statistics(),
        cards,
        len(names) - len(cards),
        compute_each(market_totals),
        open_usd,
    )
