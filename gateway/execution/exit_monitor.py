"""Tracks every trade of an account, from any channel, and runs its automatic exits."""

import asyncio
from collections.abc import Callable, Iterable
from decimal import Decimal

import msgspec
from msgspec import Struct

from gateway.common.cooperative import iterate_batches
from gateway.execution import exit_rules
from gateway.execution.exit_rules import DueExit, TradeAlert, TradeExitState
from gateway.execution.order_client import (
    MAX_CONCURRENT_MOVES,
    SETTLE_TIMEOUT_SECONDS,
    OrderClient,
    get_targets,
)
from gateway.model.events import Reduced
from gateway.model.order import format_side
from gateway.model.position import Position
from gateway.model.rejection import RejectedError
from gateway.model.request import Caller, Trace
from gateway.model.risk_math import select_better_price
from gateway.model.trade import Trade
from gateway.protocol.actions import format_number
from gateway.store.ledger.interface import Row
lazy from gateway.execution.agent_events import AgentEventBody, AgentEventQueue
lazy from gateway.oms.engine import OrderEngine
lazy from gateway.store.key_value import KeyValueStore

EXCURSION_KIND = "excursion"
TRADES_PER_BATCH = 5
MOVE_INTERVAL_MS = 2000
MAX_RETRY_MS = 60_000
_ALERT_BY_CAUSE: dict[str, TradeAlert] = {"stop": "stop_check", "target": "target_reached"}
_ALERT_TEXT = {
    "early_warning": "is half way to its stop",
    "stop_check": "is at or near its stop",
    "target_reached": "has reached its target",
}


class Excursion(Struct):
    """A closed trade's best and worst PnL, as a ledger row."""

    trade: str
    peak_usd: Decimal
    worst_usd: Decimal
    drawdown_usd: Decimal
    stop_px: Decimal | None  # The last stop level.
    target_px: Decimal | None


class _RetryState(Struct):
    is_in_flight: bool = False
    move_ms: int = 0  # The earliest time for the next stop move.
    retry_ms: int = 0
    failures: int = 0
    last_close: Reduced | None = None
    observed: tuple[Decimal, ...] = ()  # The inputs of the PnL when the price was last tracked.


async def execute_exit(client: OrderClient, trade: Trade, due: DueExit) -> bool:
    """Close `trade` or move its stop. Return True if that took effect. Raises `RejectedError`."""
    if due.stop_px is None:
        await client.close_trades(client.get_market(trade), [trade])
        return not trade.held
    before_px = exit_rules.get_loosest_stop_px(trade) if trade.lots else None
    await client.tighten_stop(trade, due.stop_px)
    return before_px != (exit_rules.get_loosest_stop_px(trade) if trade.lots else None)


class ExitMonitor:
    def __init__(
        self,
        engine: OrderEngine,
        key_values: KeyValueStore,
        event_queue: AgentEventQueue,
        get_caller: Callable[[str], Caller | None],
    ) -> None:
        self._engine, self._key_values = engine, key_values
        self._event_queue, self._get_caller = event_queue, get_caller
        self._exit_states = key_values.open_namespace("trade", TradeExitState)
        self._retry_states: dict[str, _RetryState] = {}
        self._marks: dict[str, Decimal] = {}  # The last evaluated mark per market.
        self._in_flight_count = 0
        self._is_save_due = False
        self.has_unsaved_exit_state = False  # An exit depends on an unsaved peak.
        self.has_backlog = asyncio.Event()  # Some trades have not seen the latest mark.

    def create_client(self, agent: str, trace: Trace | None = None) -> OrderClient:
        return OrderClient(self._engine, agent, self._get_caller, "auto", trace)

    def get_exit_state(self, trade: Trade) -> TradeExitState:
        exit_state = self._exit_states.get_records(trade.agent).get(trade.id)
        if (
            exit_state is None or exit_state.opened_ms != trade.opened_ms
        ):  # A power loss can reuse ids.
            exit_state = TradeExitState(trade.id, trade.agent, trade.market, trade.opened_ms)
            self._store_state(exit_state)
        return exit_state

    def assign_entry(self, trade: Trade, entry_id: str) -> None:
        exit_state = self.get_exit_state(trade)
        exit_state.entry = entry_id
        self._store_state(exit_state)

    def set_exits(self, trade: Trade, settings: dict[str, Decimal]) -> None:
        if settings != (exit_state := self.get_exit_state(trade)).own_exits:
            exit_state.own_exits = settings
            self._store_state(exit_state)
            self.schedule_save()

    def schedule_save(self) -> None:
        if not self._is_save_due and self._key_values.unsaved:
            self._is_save_due = True
            self._engine.tasks.spawn(self._save())

    async def _save(self) -> None:
        await asyncio.sleep(0)
        self._is_save_due = self.has_unsaved_exit_state = False
        await self._key_values.try_to_save()

    def on_reduced(self, row: Row) -> None:
        part = msgspec.json.decode(row.body, type=Reduced)
        if retry_state := self._retry_states.get(part.trade):
            retry_state.last_close = part

    def evaluate_moved_markets(self) -> None:
        """Evaluate only markets whose mark changed: most quote updates leave it unchanged."""
        state, now_ms = self._engine.state, self._engine.clock()
        for position in list(state.account.own_positions.values()):
            if not position.held:
                continue
            name = position.market
            quote = state.get_fresh_quote(name, now_ms)
            if quote and quote.mark != self._marks.get(name):
                self._marks[name] = quote.mark
                self.evaluate_or_defer(position, list(position.trades.values()))

    def evaluate_or_defer(self, position: Position, trades: list[Trade]) -> None:
        """Evaluate `trades` now. If they are many, all but the urgent ones join the backlog."""
        due_trades = trades
        if len(trades) > TRADES_PER_BATCH:
            due_trades = [trade for trade in trades if self._is_urgent(trade)]
        if len(due_trades) < len(trades):
            self.has_backlog.set()
        self.evaluate_trades(position, due_trades)

    def _is_urgent(self, trade: Trade) -> bool:
        exit_state = self.get_exit_state(trade)
        return bool(exit_state.own_exits or exit_state.policy_exits or exit_state.best_px is None)

    async def evaluate_in_batches(self) -> None:
        self.has_backlog.clear()
        positions = self._engine.state.account.own_positions.values()
        async for position, ids in iterate_batches(
            positions, lambda position: position.trades, TRADES_PER_BATCH
        ):
            self.evaluate_trades(position, position.get_open_trades(ids))
        self.finish_closed_trades()

    def finish_closed_trades(self) -> None:
        account = self._engine.state.account
        for exit_state in self._exit_states:
            if not account.find_trade_position(exit_state.market, exit_state.trade):
                self._finish_trade(exit_state)

    def evaluate_trades(
        self, position: Position, trades: Iterable[Trade], *, skip_same_pnl: bool = False
    ) -> None:
        """With `skip_same_pnl` the extremes are updated, but not always the alert levels."""
        engine, now_ms = self._engine, self._engine.clock()
        quote, caller = (
            engine.state.get_fresh_quote(position.market, now_ms),
            self._get_caller(position.agent),
        )
        policy_settings = exit_rules.get_enabled_settings((caller or engine).policy.exits)
        for trade in [candidate for candidate in trades if candidate.id in position.trades]:
            exit_state = self.get_exit_state(trade)
            effective = policy_settings if caller else policy_settings | exit_state.policy_exits
            if effective != exit_state.policy_exits:
                exit_state.policy_exits = effective
                self._store_state(exit_state)
            if not trade.lots:
                continue
            retry_state = self._retry_states.get(trade.id) or self._retry_states.setdefault(
                trade.id, _RetryState()
            )
            if quote:
                observed = quote.mark, trade.cost_usd, trade.proceeds_usd, trade.funding_usd
                if not (skip_same_pnl and observed == retry_state.observed):
                    retry_state.observed = observed
                    self._track_price(position, trade, exit_state, quote.mark)
            is_free = (
                not (retry_state.is_in_flight or trade.close_requested)
                and now_ms >= retry_state.retry_ms
            )
            if is_free and (exit_state.own_exits or exit_state.policy_exits):
                mark = quote.mark if quote else None
                due = exit_rules.find_due_exit(
                    exit_rules.get_effective_exits(exit_state), exit_state, trade, mark, now_ms
                )
                may_move = (
                    now_ms >= retry_state.move_ms and self._in_flight_count < MAX_CONCURRENT_MOVES
                )
                if due and (due.stop_px is None or may_move):
                    retry_state.is_in_flight, self._in_flight_count = (
                        True,
                        self._in_flight_count + 1,
                    )
                    engine.tasks.spawn(self._run_exit(trade, due, retry_state))

    async def run_due_exits(self, position: Position | None, trades: list[Trade]) -> None:
        """Run the exits that are due for `trades`, and wait, so that a response includes them."""
        if position:
            self.evaluate_trades(position, trades)
        retry_states = [
            self._retry_states[trade.id] for trade in trades if trade.id in self._retry_states
        ]
        await self._engine.wait_until(
            lambda: not any(retry_state.is_in_flight for retry_state in retry_states),
            SETTLE_TIMEOUT_SECONDS,
        )

    def _track_price(
        self, position: Position, trade: Trade, exit_state: TradeExitState, mark: Decimal
    ) -> None:
        if exit_state.best_px is None:
            text = (
                f"{trade.id} is {format_side(trade.side)} "
                f"{format_number(trade.held)} {trade.market}"
            )
            event = AgentEventBody("trade_opened", text, trade.id, round(trade.entry_px, 8))
            self._event_queue.post_event(trade.agent, trade.market, event, trade.trace)
        target_px = next((order.level for order in get_targets(position, trade)), None)
        exit_state.target_px = target_px or exit_state.target_px
        # Clamp the mark: a price past the stop or target can arrive before its fill.
        held_px = select_better_price(-trade.side, mark, exit_rules.get_loosest_stop_px(trade))
        held_px = select_better_price(trade.side, held_px, target_px or held_px)
        has_changed = exit_rules.observe_price(exit_state, trade, held_px, self._engine.clock())
        if exit_rules.arm_alerts(exit_state, trade, target_px, mark) or has_changed:
            self._store_state(exit_state)
        for name in exit_rules.find_crossed_alerts(exit_state, trade.side, mark):
            self._trigger_alert(exit_state, name, mark)

    def _trigger_alert(self, exit_state: TradeExitState, name: TradeAlert, price: Decimal) -> None:
        if exit_state.alerts.pop(name, None) is not None:
            event = AgentEventBody(
                name, f"{exit_state.trade} {_ALERT_TEXT[name]}", exit_state.trade, price
            )
            self._event_queue.post_event(exit_state.agent, exit_state.market, event)
            self._store_state(exit_state)
            self.schedule_save()

    def _finish_trade(self, exit_state: TradeExitState) -> None:
        last = self._retry_states.pop(exit_state.trade, _RetryState()).last_close
        if last and last.cause in _ALERT_BY_CAUSE:
            self._trigger_alert(exit_state, _ALERT_BY_CAUSE[last.cause], last.price)
        if exit_state.best_px is not None:
            body = Excursion(
                exit_state.trade,
                exit_state.peak_usd,
                exit_state.worst_usd,
                exit_state.drawdown_usd,
                exit_state.armed_stop_px,
                exit_state.target_px,
            )
            self._engine.append_audit_record(
                EXCURSION_KIND, body, agent=exit_state.agent, market=exit_state.market
            )
        self._exit_states.delete_record(exit_state.agent, exit_state.trade)

    def _store_state(self, exit_state: TradeExitState) -> None:
        self.has_unsaved_exit_state |= bool(exit_state.own_exits or exit_state.policy_exits)
        self._exit_states.put_record(exit_state.agent, exit_state.trade, exit_state)

    async def _run_exit(self, trade: Trade, due: DueExit, retry_state: _RetryState) -> None:
        engine, rationale = self._engine, f"automatic exit: {due.reason}"
        run = trade.trace.run if trade.trace else None
        client = self.create_client(trade.agent, Trace(run=run, rationale=rationale))
        is_done = False
        try:
            if is_done := await execute_exit(client, trade, due):
                is_moved = due.stop_px is not None and trade.lots
                summary = (
                    f"stop moved to {exit_rules.get_loosest_stop_px(trade)}"
                    if is_moved
                    else "closed"
                )
                event = AgentEventBody(
                    "auto_exit", f"{trade.id} {summary} by {due.reason}", trade.id
                )
                event.data = {"rule": due.reason, "closed": due.stop_px is None}
                self._event_queue.post_event(trade.agent, trade.market, event, client.trace)
        except RejectedError as rejection:
            if trade.held:
                text = f"{trade.id}: the {due.reason} exit failed, and is tried again: {rejection}"
                engine.raise_alert("auto_exit_failed", text, trade.market)
        finally:
            self._in_flight_count -= 1
            retry_state.is_in_flight, retry_state.failures = (
                False,
                0 if is_done else retry_state.failures + 1,
            )
            wait_ms = min(MAX_RETRY_MS, MOVE_INTERVAL_MS * 2 ** min(retry_state.failures, 8) // 2)
            if due.stop_px is not None:
                retry_state.move_ms = engine.clock() + max(MOVE_INTERVAL_MS, wait_ms)
            elif not is_done:
                retry_state.retry_ms = engine.clock() + wait_ms
            engine.notify_waiters()
