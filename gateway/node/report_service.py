"""Runs reports for the server, in a thread or a worker process, never on the event loop."""

import asyncio
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from anyio import BrokenWorkerProcess, CapacityLimiter, fail_after, to_process
from msgspec.structs import replace

from gateway.charts.equity import Curve
from gateway.common.cell_parsers import DateOrder
from gateway.common.cooperative import collect_cooperatively
from gateway.common.errors import UserError
from gateway.custody.agent_registry import validate_name
from gateway.exchange.networks import PAPER
from gateway.marketdata import history
from gateway.model.instrument import Markets
from gateway.model.policy import Policy
from gateway.node import report_jobs
from gateway.node.node import Node
from gateway.reports import equity_curve, leaderboard, search, signals, trades
from gateway.reports.evidence import Manifest
from gateway.reports.ledger_reader import LedgerReader, translate_storage_errors
from gateway.reports.scorecards import Grouping, Scorecards, compute_scorecards
from gateway.reports.search import Page, Query
from gateway.reports.signal_import import ImportPlan, plan_encoded_import
from gateway.reports.signing import get_key_path, get_public_key
from gateway.reports.verify import (
    Checkpoint,
    Verification,
    make_checkpoint,
    parse_checkpoint,
    verify_ledger,
)
from gateway.store.ledger.interface import LedgerError
lazy from gateway.backtest.policy_comparison import ReplayReport

MAX_PENDING, MAX_PENDING_PER_CALLER = 64, 6
JOB_TIMEOUT_SECONDS = 300


class ReportsBusyError(UserError):
    pass


class _Workers:
    """One worker process for the long jobs, and one thread for pages."""

    def __init__(self) -> None:
        self.worker, self.thread = CapacityLimiter(1), ThreadPoolExecutor(1, "ledger-search")
        self.waiting: Counter[tuple[str, str | None]] = Counter()
        self.signal_registries: dict[str, signals.SignalRegistry] = {}


_WORKERS: WeakKeyDictionary[Node, _Workers] = WeakKeyDictionary()


class ReportService:
    """One account's reports. With `agent`, every result is limited to that agent's own records.

    Every method raises `UserError`, with a message that can be shown as it is.
    """

    def __init__(self, node: Node, account: str, agent: str | None = None) -> None:
        if node not in _WORKERS:
            _WORKERS[node] = _Workers()
        self._node, self._workers, self._agent = node, _WORKERS[node], agent
        self._reader, self._key_file = (
            LedgerReader(node.home.location, account),
            get_key_path(node.home),
        )

    def _restrict_query(self, query: Query) -> Query:
        return query if self._agent is None else replace(query, agent=self._agent)

    @asynccontextmanager
    async def _reserve_slot(self) -> AsyncIterator[None]:
        waiting, caller = self._workers.waiting, (self._reader.account, self._agent)
        is_full = self._agent is not None and waiting.total() >= MAX_PENDING
        if is_full or waiting[caller] >= MAX_PENDING_PER_CALLER:
            raise ReportsBusyError("too many reports are being made; try again in a few seconds")
        waiting[caller] += 1
        try:
            with suppress(LedgerError):  # what was written before can still be reported
                await self._node.database.get_ledger(self._reader.account).commit()
            yield
        finally:
            waiting[caller] -= 1

    async def _run_in_thread[T](self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        async with self._reserve_slot():
            return await asyncio.wrap_future(self._workers.thread.submit(function, *args, **kwargs))

    async def _run_in_process[T](self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        job = partial(function, *args, **kwargs)
        try:
            async with self._reserve_slot():
                with fail_after(JOB_TIMEOUT_SECONDS):
                    return await to_process.run_sync(
                        report_jobs.run_at_low_priority,
                        job,
                        cancellable=True,
                        limiter=self._workers.worker,
                    )
        except TimeoutError:
            raise UserError(
                f"this takes over {JOB_TIMEOUT_SECONDS} s: use the command line"
            ) from None
        except BrokenWorkerProcess:
            raise ReportsBusyError("the process that makes reports has ended: try again") from None

    async def search_ledger(self, query: Query, before: int | None = None, limit: int = 50) -> Page:
        restricted = self._restrict_query(query)
        return await self._run_in_thread(
            search.fetch_page, self._reader, restricted, before=before, limit=limit
        )

    async def list_trades(
        self, query: Query, before: int | None = None, limit: int = 50
    ) -> trades.TradePage:
        return trades.to_trade_page(
            await self.search_ledger(replace(query, kind="trade"), before, limit)
        )

    async def verify_ledger(self, checkpoint: bytes | None = None) -> Verification:
        """`checkpoint` is the contents of one that this home signed."""
        if checkpoint is None:
            return await self._run_in_process(verify_ledger, self._reader)
        own_key = await self._run_in_thread(get_public_key, self._key_file)
        return await self._run_in_process(
            verify_ledger, self._reader, parse_checkpoint(checkpoint), own_key
        )

    async def create_checkpoint(self) -> Checkpoint:
        return await self._run_in_process(
            make_checkpoint, self._reader, self._key_file, self._node.clock()
        )

    async def compute_scorecards(
        self, query: Query, by: Grouping = "agent", name: str | None = None
    ) -> Scorecards:
        return await self._run_in_process(
            compute_scorecards, self._reader, self._restrict_query(query), by, name
        )

    def _get_latest_equity(self) -> tuple[int, Decimal] | None:
        account = self._node.accounts.get(self._reader.account)
        if account is None or not account.engine.is_ready:
            return None
        return self._node.clock(), account.engine.state.get_equity_usd()

    async def compute_equity_curve(
        self, query: Query, by: Grouping = "agent", name: str | None = None
    ) -> Curve:
        return await self._run_in_process(
            equity_curve.compute_curve,
            self._reader,
            self._restrict_query(query),
            by,
            name,
            self._get_latest_equity(),
        )

    async def plot_equity_curve(
        self, query: Query, by: Grouping = "agent", name: str | None = None
    ) -> bytes:
        return await self._run_in_process(
            report_jobs.plot_equity_curve,
            self._reader,
            self._restrict_query(query),
            by,
            name,
            self._get_latest_equity(),
        )

    async def compute_leaderboard(self) -> leaderboard.Leaderboard:
        return await self._run_in_process(
            leaderboard.compute_leaderboard, self._reader.location, self._node.clock()
        )

    async def get_leaderboard_names(self) -> dict[str, str]:
        """Return the leaderboard names, by agent."""
        accounts = await self._run_in_thread(leaderboard.list_participants, self._reader.location)
        names = accounts.get(self._reader.account, {})
        return {agent: name for agent, name in names.items() if self._agent in (None, agent)}

    async def set_leaderboard_name(self, agent: str, name: str | None, by: str) -> None:
        """Put an agent on the leaderboard under this name, or with None take it off."""
        name = None if name is None else validate_name(name)
        change = partial(leaderboard.set_participant, self._reader.account, agent, name)
        with translate_storage_errors():
            is_done = await self._node.database.run_transaction(change)
        if not is_done:
            raise UserError(f"the name {name!r} is taken on the leaderboard: give another")
        self._node.append_audit_record(
            self._reader.account, "leaderboard", {"name": name, "by": by}, agent=agent
        )

    async def build_manifest(self, query: Query) -> Manifest:
        """Return the evidence manifest for the query's run and agent."""
        now_ms, restricted = self._node.clock(), self._restrict_query(query)
        return await self._run_in_process(
            report_jobs.build_manifest, self._reader, self._key_file, restricted, now_ms
        )

    @asynccontextmanager
    async def export_file(
        self, name: report_jobs.FileName, query: Query, source: str | None = None
    ) -> AsyncIterator[Path]:
        """Yield a temporary file, which counts as a pending report until the block exits."""
        export = report_jobs.Export(name, self._reader, self._restrict_query(query), source)
        async with self._reserve_slot():
            with tempfile.NamedTemporaryFile(prefix="backstay-") as file:
                await self._run_in_process(
                    export.write_file, Path(file.name), self._key_file, self._node.clock()
                )
                yield Path(file.name)

    async def get_signal_image(self, signal_id: int) -> tuple[bytes, str] | None:
        """Return the image and its content type."""
        image = await self._run_in_thread(
            signals.load_image_by_seq, self._reader, signal_id, self._agent
        )
        return None if image is None else (image, signals.detect_image_type(image))

    @property
    def _signal_registry(self) -> signals.SignalRegistry:
        node, account = self._node, self._reader.account
        registries = self._workers.signal_registries
        if account not in registries:
            registries[account] = signals.SignalRegistry(node.database, account, node.clock)
        return registries[account]

    async def record_signal(self, capture: signals.Capture, **tags: Any) -> signals.RecordedSignal:
        if self._agent is not None:
            capture.agent = self._agent
        append = partial(self._node.append_audit_record, self._reader.account, **tags)
        try:
            return await self._signal_registry.add_signal(capture, append, self._agent is not None)
        except ValueError as error:
            raise UserError(str(error)) from None

    async def search_signals(
        self, query: Query, *, source: str | None, text: str, before: int | None, limit: int
    ) -> Page:
        search = partial(signals.search_signals, self._reader, self._restrict_query(query))
        return await self._run_in_process(
            search, source=source, text=text, before=before, limit=limit
        )

    async def plan_signal_import(
        self, file: bytes, source: str | None, date_order: DateOrder | None, *, replaces: bool
    ) -> ImportPlan:
        summary, captures, withdrawals = await self._run_in_process(
            plan_encoded_import,
            self._reader,
            file,
            source,
            date_order,
            self._agent,
            replaces=replaces,
        )
        return ImportPlan(
            await collect_cooperatively(
                msgspec.json.decode(item, type=signals.Capture) for item in captures
            ),
            await collect_cooperatively(
                msgspec.json.decode(item, type=signals.Withdrawal) for item in withdrawals
            ),
            summary,
        )

    async def import_signals(
        self, captures: Iterable[signals.Capture], withdrawals: Iterable[signals.Withdrawal]
    ) -> None:
        append = partial(self._node.append_audit_record, self._reader.account)
        for withdrawal in withdrawals:
            self._signal_registry.withdraw_signal(withdrawal, append)
            await asyncio.sleep(0)
        for capture in captures:
            capture.signal.live = False
            await self.record_signal(capture)
            await asyncio.sleep(0)  # an order waits for one signal at most

    async def select_candles(
        self, first_calls_ms: dict[str, int], interval: str | None, *, of_decisions: bool
    ) -> history.CandleSelection:
        """Decisions are replayed on the prices at which they were made."""
        node = self._node
        markets, paper_from_ms = node.feed.markets if node.accounts else None, None
        if node.network == PAPER and not node.follows_prices:
            paper_from_ms = min(record.created_ms for record in node.records.values())
            if not node.serving:  # if it last followed live prices, it kept no history
                markets = Markets([])
        selection = await history.select_candles(
            node.candles,
            markets,
            first_calls_ms,
            interval,
            paper_from_ms=paper_from_ms,
            needs_own_prices=of_decisions,
        )
        if paper_from_ms and not node.serving and not selection.has_real_prices:
            raise UserError(
                "the paper exchange's candles need the gateway: start it, "
                "or give --exchange mainnet or --candles"
            )
        return selection

    async def run_replay(
        self,
        query: Query,
        policies: dict[str, Policy],
        *,
        of_decisions: bool = False,
        source: str | None = None,
        candle_file: bytes | None = None,
        max_trades: int = 0,
    ) -> ReplayReport:
        job = report_jobs.ReplayJob(
            self._reader,
            self._restrict_query(query),
            of_decisions,
            source,
            self._agent is None,
            self._node.home.calendar,
        )
        if candle_file is not None:
            return await self._run_in_process(job.run_replay, candle_file, policies, max_trades)
        first_calls_ms = await self._run_in_process(job.get_first_calls_ms)
        candles = await self.select_candles(first_calls_ms, None, of_decisions=of_decisions)
        return await self._run_in_process(job.run_replay, candles, policies, max_trades)
