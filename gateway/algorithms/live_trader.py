"""Trades one market of a live run, as an ordinary caller of the execution layer.

A bar is saved as decided before its entry is sent, so a restart can lose an entry but never repeat
one. An exit is sent first and saved later, so a restart repeats its check and never misses it.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import msgspec

from gateway.algorithms.live_candles import LiveCandles
from gateway.algorithms.records import AlgorithmRepository, Run
from gateway.algorithms.strategy import EntrySignal, Holding, Strategy
from gateway.common.clock import MINUTE_MS
from gateway.common.errors import UserError
from gateway.execution.account_services import AccountServices
from gateway.execution.entry_executor import EntryExecutor
from gateway.execution.exit_rules import get_explicit_settings
from gateway.execution.order_client import OrderClient, is_working
from gateway.execution.trade_opener import TradeOpener
from gateway.marketdata.candle_downloader import SETTLE_MS, CandleDownloader
from gateway.marketdata.symbols import resolve_market
from gateway.model.events import KINDS, Ended
from gateway.model.instrument import Market
from gateway.model.position import Position
from gateway.model.rejection import Code, RejectedError, build_rejection
from gateway.model.request import Trace
from gateway.model.trade import Trade
from gateway.oms.tags import get_trace_tags
from gateway.store.key_value_backend import RowQuery
from gateway.store.ledger.interface import LedgerError, Row

CHANNEL = "algorithm"
RECORD_KIND = "algorithm"
MAX_ENTRY_DELAY_MS = 5 * MINUTE_MS  # or half a bar; a later entry is not the one that was tested
CANDLE_TIMEOUT_MS = 15_000  # an interval without trades may have no candle
RETRY_SECONDS = 2
READY_TIMEOUT_SECONDS = 10
RECENT_TRADE_ROWS = 100


class LiveTrader:
    def __init__(
        self,
        services: AccountServices,
        repository: AlgorithmRepository,
        downloader: CandleDownloader,
        run: Run,
        strategy: Strategy,
        market_name: str,
        can_trade: Callable[[], bool],
    ) -> None:
        self._services, self._engine, self._repository = services, services.engine, repository
        self._run, self._strategy, self._can_trade = run, strategy, can_trade
        self._market_name, self._state = market_name, run.markets[market_name]
        self._interval_ms = strategy.algorithm.interval_ms
        self._candles = LiveCandles(
            downloader, market_name, self._interval_ms, strategy.history_bars
        )
        self._checked_ms = 0  # the latest bar close that needs no further read
        self._last_exit_ms: int | None = None
        self._has_read_exits = self._has_failed = False
        self.wake_event = asyncio.Event()

    async def run(self) -> None:
        """Return once the run is stopping and has no trade in this market."""
        self._engine.add_listener([KINDS[Ended]], self._record_exit)
        try:
            while True:
                self.wake_event.clear()
                delay_seconds = await self._try_step()
                if self._run.status == "stopping":
                    if not self._get_holding().trade_count:
                        return
                    delay_seconds = min(delay_seconds, RETRY_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay_seconds):
                        await self.wake_event.wait()
        finally:
            self._engine.remove_listener([KINDS[Ended]], self._record_exit)

    async def _try_step(self) -> float:
        """Return the seconds until the next step. No error ends the run, which may hold trades."""
        try:
            problem = self._run.problem
            await self._step()
        except (UserError, RejectedError, LedgerError) as error:
            self._record_problem(str(error))
            self._has_failed = True
            return RETRY_SECONDS
        except Exception:
            self._engine.log.exception("algorithm_step_failed", run=self._run.id)
            self._record_problem("an internal error; see the gateway's log")
            return MINUTE_MS / 1000
        if self._has_failed and self._run.problem == problem:
            self._record_problem(None)
        self._has_failed = False
        due_ms = self._checked_ms + self._interval_ms + SETTLE_MS - self._engine.clock()
        if self._state.must_close or due_ms < -SETTLE_MS / 2:
            return RETRY_SECONDS
        # The wall clock can jump, and the loop's clock stops while the machine sleeps.
        return min(max(due_ms, 1), MINUTE_MS) / 1000

    async def _step(self) -> None:
        if self._state.must_close:
            await self._close_trades()
        self._restore_exits()
        close_ms = (self._engine.clock() - SETTLE_MS) // self._interval_ms * self._interval_ms
        try:
            await self._cancel_expired_entries()
        finally:  # a failed cancel must not delay an exit
            if close_ms > self._checked_ms:
                await self._decide_bars(close_ms)

    async def _decide_bars(self, close_ms: int) -> None:
        state, strategy, interval_ms = self._state, self._strategy, self._interval_ms
        is_holding = self._get_holding().trade_count > 0
        candles = await self._candles.update(state.last_bar_ms, close_ms, is_holding=is_holding)
        first_index = int(candles.time_ms.searchsorted(state.last_bar_ms, side="right"))
        if first_index < len(candles):
            signals = await asyncio.to_thread(strategy.compute_signals, candles)
            for index in range(first_index, len(candles)):
                decision = strategy.decide(signals, index, self._get_holding())
                state.last_bar_ms = int(candles.time_ms[index])
                self._repository.update_run(self._run)
                if decision.close_reason:
                    state.must_close = True
                    await self._close_trades(decision.close_reason)
                if decision.entry and strategy.cooldown_bars and not self._has_read_exits:
                    await self._read_last_exit()
                    decision = strategy.decide(signals, index, self._get_holding())
                if decision.entry and not state.must_close and self._run.status == "running":
                    await self._try_to_enter(decision.entry, state.last_bar_ms + interval_ms)
        is_overdue = self._engine.clock() - close_ms > CANDLE_TIMEOUT_MS
        if state.last_bar_ms + interval_ms >= close_ms or is_overdue:
            self._checked_ms = close_ms

    def _get_market(self) -> Market:
        return resolve_market(self._engine.state.markets, self._market_name)

    def _create_client(self, decision: str | None = None, reason: str | None = None) -> OrderClient:
        run = self._run
        trace = Trace(run.id, decision, f"{run.algorithm} v{run.version}", rationale=reason)
        return OrderClient(self._engine, run.agent, self._services.get_caller, CHANNEL, trace)

    def _is_own(self, trace: Trace | None) -> bool:
        return trace is not None and trace.run == self._run.id

    def _list_positions(self) -> list[Position]:
        positions = self._engine.state.account.list_positions(self._market_name)
        return [position for position in positions if position.agent == self._run.agent]

    def _list_trades(self) -> list[Trade]:
        trades = (
            trade for position in self._list_positions() for trade in position.trades.values()
        )
        return [trade for trade in trades if self._is_own(trade.trace) and trade.exposure]

    def _list_executors(self) -> list[EntryExecutor]:
        executors = self._services.entries.list_executors(self._run.agent, self._market_name)
        return [executor for executor in executors if self._is_own(executor.client.trace)]

    def _get_holding(self) -> Holding:
        """An entry counts once, whether it awaits approval or has filled in several trades."""
        sides = {trade.trace: trade.side for trade in self._list_trades()}
        sides |= {
            executor.client.trace: executor.intent.side for executor in self._list_executors()
        }
        return Holding(next(iter(sides.values()), 0), len(sides), self._last_exit_ms)

    def _record_exit(self, row: Row) -> None:
        if (row.agent, row.market) == (self._run.agent, self._market_name):
            trade = msgspec.json.decode(row.body, type=Ended).trade
            if self._is_own(trade.trace):
                self._last_exit_ms = max(row.at_ms, self._last_exit_ms or 0)

    async def _read_last_exit(self) -> None:
        """A trade may have ended before this process started."""
        query = RowQuery(
            self._run.agent,
            (KINDS[Ended],),
            RECENT_TRADE_ROWS,
            self._market_name,
            newest_first=True,
        )
        for row in await self._services.event_queue.query_rows(query):
            self._record_exit(row)
        self._has_read_exits = True

    def _restore_exits(self) -> None:
        """A crash can come between an entry and the save of its automatic exits."""
        monitor = self._services.exit_monitor
        for trade in self._list_trades():
            if not monitor.get_exit_state(trade).own_exits:
                monitor.set_exits(trade, get_explicit_settings(self._strategy.exits))

    async def _close_trades(self, reason: str = "requested") -> None:
        """`must_close` stays set, and the next step retries, until nothing is left."""
        executors, detail = self._list_executors(), "its algorithm exited"
        for executor in executors:
            executor.stop(detail)
        if trades := self._list_trades():
            client = self._create_client(reason=f"exit: {reason}")
            await client.close_trades(self._get_market(), trades)
        await self._services.entries.stop_entries(executors, detail)
        self._state.must_close = self._get_holding().trade_count > 0
        self._repository.update_run(self._run)

    async def _cancel_expired_entries(self) -> None:
        """A stopping run cancels every entry."""
        now_ms, expiries_ms = self._engine.clock(), self._state.expiries_ms

        def is_expired(trace: Trace | None) -> bool:
            expiry_ms = expiries_ms.get((trace and trace.decision) or "", now_ms + 1)
            return self._run.status == "stopping" or expiry_ms <= now_ms

        executors = [
            executor for executor in self._list_executors() if is_expired(executor.client.trace)
        ]
        await self._services.entries.stop_entries(executors, "its algorithm cancelled it")
        entries = (
            position.get_entry(trade)
            for position in self._list_positions()
            for trade in position.trades.values()
            if self._is_own(trade.trace) and is_expired(trade.trace)
        )
        if orders := [
            order for order in entries if order and is_working(order) and not order.is_immediate
        ]:
            client = self._create_client(reason="the limit entry expired")
            await client.cancel_orders(orders)
            await client.wait_until_settled(self._get_market())
        self._state.expiries_ms = {key: ms for key, ms in expiries_ms.items() if ms > now_ms}

    async def _try_to_enter(self, entry: EntrySignal, signal_ms: int) -> None:
        try:
            await self._enter(entry, signal_ms)
        except RejectedError as rejection:
            refusals, code = self._run.refusals, rejection.refusal.code.value
            refusals[code] = refusals.get(code, 0) + 1
            self._record_problem(str(rejection))

    async def _enter(self, entry: EntrySignal, signal_ms: int) -> None:
        engine, run = self._engine, self._run
        deadline_ms = signal_ms + min(MAX_ENTRY_DELAY_MS, self._interval_ms // 2)
        decision = f"{run.id}:{self._market_name}:{signal_ms}"
        client = self._create_client(decision)  # before any wait, so that a flatten ends the entry
        if engine.clock() <= deadline_ms:
            if entry.expiry_ms:
                self._state.expiries_ms[decision] = entry.expiry_ms
            await self._repository.save_run(run)
            await engine.wait_until(lambda: engine.is_ready, READY_TIMEOUT_SECONDS)
        if engine.clock() > deadline_ms:
            raise build_rejection(Code.REQUEST_EXPIRED, "an entry signal was seen too late")
        if not self._can_trade():
            raise build_rejection(Code.SCOPE_REQUIRED, f"the agent {run.agent} may not trade")
        if run.status != "running":
            return
        market = self._get_market()
        row_id = engine.append_audit_record(
            RECORD_KIND,
            {"event": "entry_signal", "signal": entry, "trace": client.trace},
            agent=run.agent,
            market=market.name,
            **get_trace_tags(client.trace),
        )
        intent = self._strategy.build_intent(market, entry)
        await TradeOpener(self._services, client, f"E{row_id}").open_trade(
            intent, self._strategy.exits, keep_resting=intent.entry_px is not None
        )
        self._record_problem(None)

    def _record_problem(self, text: str | None) -> None:
        problem = text and f"{self._market_name}: {text:.300}"
        if problem or self._run.problem:
            self._run.problem = problem
            self._repository.update_run(self._run)
