"""Runs recorded inputs over candles under one policy. An input executes at the next bar's open."""

import asyncio
import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from gateway.backtest.bar_search import (
    BEFORE_CLOSE_MS,
    MonitoredTrade,
    find_automatic_exit_bar,
    find_touch_bar,
)
from gateway.backtest.decision_reader import has_exits, is_entry
from gateway.backtest.recorded_inputs import (
    Amendment,
    BracketInput,
    RecordedInput,
    SignalInput,
    SizedEntry,
)
from gateway.backtest.replay_environment import ReplayEnvironment
from gateway.backtest.signal_environment import SignalEnvironment, UnsupportedEventError
from gateway.common.clock import DAY_MS, HOUR_MS
from gateway.common.decimals import convert_float
from gateway.common.virtual_time import VirtualLoop
from gateway.execution import exit_rules, position_sizing
from gateway.execution.exit_monitor import execute_exit
from gateway.execution.order_client import OrderClient, is_working
from gateway.execution.target_ladder import TargetLevel, get_mean_target_px
from gateway.indicators.candle_series import IntArray
from gateway.marketdata.history import ReplaySeries
from gateway.model.calendar import Calendar
from gateway.model.candle import Candle
from gateway.model.instrument import Market
from gateway.model.order import Order, Role
from gateway.model.policy import Policy
from gateway.model.position import Position
from gateway.model.rejection import Refusal, RejectedError
from gateway.model.request import Caller, Request, Trace
from gateway.model.risk_math import shift_price
from gateway.model.trade import Trade
from gateway.policy.merge import get_own_cap_usd, merge_policies
from gateway.protocol import actions
from gateway.reports.trades import ClosedTrade
from gateway.risk.checks.schedule import has_schedule
from gateway.risk.decision import Decision
lazy from gateway.backtest.environment import BacktestEnvironment

SIGNAL_AGENT = "signals"
SIGNAL_ENTRY_TTL_MS = DAY_MS
EVENTS_PER_PROGRESS_REPORT = 64

# Event types, in processing order for equal timestamps.
_HOUR, _BAR_RANGE, _SERIES_END, _BAR_OPEN, _INPUT = range(5)
_Event = tuple[int, int, str, Any]


class ScheduledInput(NamedTuple):
    at_ms: int  # when its bar opens
    call: RecordedInput


class RunResult(Struct):
    trades: list[ClosedTrade]  # the `decision` of each is its input's index in the schedule
    refusals: dict[int, Refusal]  # by that index
    closed_at_end: int
    locked_ms: int | None
    equity_usd: Decimal


class BacktestEngine:
    def __init__(
        self,
        environment: ReplayEnvironment,
        signal_risk_usd: Decimal | None,
        agent_policies: Mapping[str, Policy],
    ) -> None:
        self._environment, self._engine = environment, environment.engine
        self._signal_risk_usd, policy = signal_risk_usd, environment.engine.policy
        self._callers = {
            name: Caller(name, merge_policies(policy, own), "", own_cap_usd=get_own_cap_usd(own))
            for name, own in agent_policies.items()
        }
        environment.engine.get_current_caller = lambda caller: self._callers.get(
            caller.name, caller
        )
        policies = [policy, *(caller.policy for caller in self._callers.values())]
        self._has_exits = any(has_exits(policy.exits) for policy in policies)
        self._has_schedule = any(map(has_schedule, policies))
        self._skipped_bars: dict[str, tuple[ReplaySeries, int, int]] = {}  # with start and stop
        self._size_ratios: dict[str, Decimal] = {}  # replayed to recorded, by recorded trade ID
        self._exit_states: dict[str, exit_rules.TradeExitState] = {}
        self._replayed_trade_ids: dict[str, str] = {}  # by the recorded trade's id
        self._expiring: dict[str, Trade] = {}
        self.refusals: dict[int, Refusal] = {}
        self.closed_at_end = 0

    def _generate_bar_events(self, bars: ReplaySeries, inputs_ms: list[int]) -> Iterator[_Event]:
        """Each bar is chosen after the previous one has been processed."""
        market, index = bars.market, bars.count_before(inputs_ms[0])
        range_offset_ms = bars.span_ms - BEFORE_CLOSE_MS
        while index < len(bars.candles):
            bar = bars.get_candle(index)
            yield bar.time_ms, _BAR_OPEN, market, bar
            self._skipped_bars.pop(market, None)
            yield bar.time_ms + range_offset_ms, _BAR_RANGE, market, bar
            start, later = index + 1, bisect_right(inputs_ms, bar.time_ms + range_offset_ms)
            stop = min(
                [len(bars.candles) - 1, *map(bars.count_before, inputs_ms[later : later + 1])]
            )
            index = self._find_next_bar(bars, start, max(start, stop))
            self._skipped_bars[market] = bars, start, index
        yield bars.get_candle(-1).time_ms + range_offset_ms, _SERIES_END, market, None

    def _find_next_bar(self, bars: ReplaySeries, start: int, stop: int) -> int:
        """Return the first bar from `start` on which anything can happen, or else `stop`."""
        position = self._environment.positions.get(bars.market)
        if position is None:
            return stop
        # Funding moves the liquidation price, so the range is read again each day.
        stop = min(stop, start + DAY_MS // bars.span_ms)
        low, high = self._environment.get_inert_range(bars.market)
        stop = find_touch_bar(bars.candles, start, stop, float(low), float(high))
        if not self._has_exits:
            return stop
        return find_automatic_exit_bar(bars.candles, start, stop, self._list_monitored(position))

    def _list_monitored(self, position: Position) -> list[MonitoredTrade]:
        exits, states = self._create_client(position.agent).caller.policy.exits, self._exit_states
        trades = [trade for trade in position.trades.values() if trade.lots]
        for trade in trades:
            if trade.id not in states:
                states[trade.id] = exit_rules.TradeExitState(trade.id, trade.agent, trade.market, 0)
        return [MonitoredTrade(trade, states[trade.id], exits) for trade in trades]

    def _update_skipped_prices(self, at_ms: int) -> None:
        """Set each open market's price to the last one before `at_ms` among its skipped bars."""
        environment = self._environment
        for market, (bars, start, stop) in self._skipped_bars.items():
            if market in environment.positions:
                candles, times_ms = bars.candles, bars.candles.time_ms.data
                if (index := bisect_left(times_ms, at_ms, start, stop) - 1) >= start:
                    has_closed = times_ms[index] + bars.span_ms - BEFORE_CLOSE_MS < at_ms
                    price = (candles.close if has_closed else candles.open).item(index)
                    environment.prices[market] = convert_float(price)

    async def run(
        self,
        schedule: list[ScheduledInput],
        series: list[ReplaySeries],
        progress: Callable[[int], None],
    ) -> None:
        environment = self._environment
        positions, prices = environment.positions, environment.prices
        quiet_range, inputs_ms = environment.get_inert_range, [at for at, _ in schedule]
        events: Iterable[_Event] = heapq.merge(
            [
                (at_ms, _INPUT, call.market, (index, call))
                for index, (at_ms, call) in enumerate(schedule)
            ],
            _generate_hour_events(series, inputs_ms[0]),
            *(self._generate_bar_events(bars, inputs_ms) for bars in series),
            key=itemgetter(0, 1),
        )
        for count, (at_ms, event_type, market, payload) in enumerate(events):
            if not count % EVENTS_PER_PROGRESS_REPORT:
                progress(at_ms)
            self._update_skipped_prices(at_ms)
            if event_type == _HOUR:
                if positions:
                    await environment.advance_hour(at_ms)
                    if self._has_schedule and any(
                        position.pending for position in positions.values()
                    ):
                        await environment.advance_to(at_ms)  # a closed window cancels entries
                    if payload and self._expiring:  # a bar's prices may fill an entry first
                        await self._cancel_expired_entries(at_ms)
            elif event_type == _INPUT:
                await self._execute_input(at_ms, *payload)
            elif event_type == _SERIES_END:
                await self._close_at_series_end(at_ms, market)
            elif market not in positions:
                prices[market] = payload.open if event_type == _BAR_OPEN else payload.close
            elif event_type == _BAR_OPEN:
                low, high = quiet_range(market)
                if not low < payload.open < high:
                    await environment.advance_to(at_ms)
                    await environment.move_price(market, payload.open, gaps=True)
                prices[market] = payload.open
            else:
                low, high = quiet_range(market)
                if not (low < payload.low and payload.high < high):
                    await environment.advance_to(at_ms)
                    await environment.simulate_bar(market, payload)
                prices[market] = payload.close
                if self._has_exits and market in positions:
                    await self._run_exits(at_ms, market, payload)

    def _create_client(self, agent: str, index: int | None = None) -> OrderClient:
        trace = None if index is None else Trace(decision=str(index))
        return OrderClient(self._engine, agent, self._callers.get, "replay", trace)

    async def _execute_input(self, at_ms: int, index: int, call: RecordedInput) -> None:
        environment = self._environment
        if isinstance(call, Amendment) and call.market not in environment.positions:
            return
        await environment.advance_to(at_ms, call.market)
        market = environment.markets.by_name[call.market]
        if isinstance(call, Amendment):
            await self._apply_amendment(self._create_client(call.by), market, call)
        elif isinstance(call, SignalInput):
            await self._enter_signal(index, market, call)
        elif isinstance(call, BracketInput):
            request = _build_recorded_request(self._create_client(call.by, index), market, call)
            opened = await self._submit_entry(index, market, request)
            for recorded, replayed in zip(call.trades, opened, strict=False):
                self._replayed_trade_ids[recorded.id] = replayed.id
                if call.is_priced_by_gateway:
                    self._size_ratios[recorded.id] = replayed.exposure / recorded.pending
        await environment.wait_until_idle()

    async def _enter_signal(self, index: int, market: Market, call: SignalInput) -> None:
        """Size and check as `open_trade` does, without its default stop and target."""
        client = self._create_client(
            call.by if isinstance(call, SizedEntry) else SIGNAL_AGENT, index
        )
        risk_usd = (isinstance(call, SizedEntry) and call.risk_usd) or self._signal_risk_usd
        intent = build_signal_intent(client, market, call, risk_usd)
        sizing = position_sizing.evaluate_entry(client, intent)
        if sizing.refusal:
            self.refusals[index] = sizing.refusal
            return
        opened = await self._submit_entry(index, market, sizing.request, sizing.decision)
        if not isinstance(call, SizedEntry):
            self._expiring |= {trade.id: trade for trade in opened}
        elif opened and call.trades:
            recorded_size = call.filled_size or call.trades[0].pending
            for recorded in call.trades:
                self._replayed_trade_ids[recorded.id] = opened[0].id
                self._size_ratios[recorded.id] = opened[0].exposure / recorded_size

    async def _submit_entry(
        self, index: int, market: Market, request: Request, decision: Decision | None = None
    ) -> list[Trade]:
        result = await self._environment.submit_entry(request, decision)
        position = self._environment.positions.get(market.name)
        opened = position.get_open_trades(result.trades) if position else []
        if not opened and (refusal := result.find_failure()):
            self.refusals[index] = refusal
        return opened

    async def _apply_amendment(self, client: OrderClient, market: Market, call: Amendment) -> None:
        if (position := client.get_position(market)) is None:
            return

        def get_replayed_trade(recorded_id: str | None) -> Trade | None:
            return position.trades.get(self._replayed_trade_ids.get(recorded_id or "", ""))

        def matches_recorded(order: Order, recorded_order: Order) -> bool:
            is_same_kind = order.role is recorded_order.role and (
                recorded_order.role is Role.ENTRY or order.level == recorded_order.level
            )
            return is_same_kind and order.trade == (
                recorded_order.trade and self._replayed_trade_ids.get(recorded_order.trade, "")
            )

        working = list(filter(is_working, position.orders.values()))
        to_cancel = [
            order
            for order in working
            if any(matches_recorded(order, recorded_order) for recorded_order in call.cancel)
        ]
        for order in call.place:
            if (trade := get_replayed_trade(order.trade)) or order.trade is None:
                price = (
                    client.get_exit_px(market, order.side) if order.is_immediate else order.price
                )
                size = order.size * self._size_ratios.get(order.trade or "", 1)
                scaled = replace(order, price=price, size=market.round_size(size, up=True))
                wire_order = replace(scaled.to_wire(market.asset), cloid=None)
                with suppress(RejectedError):  # the same checks apply as to the original caller
                    await client.send_action(actions.PlaceOrders([wire_order], "na"), trade)
        with suppress(RejectedError):
            await client.cancel_orders(filter(is_working, to_cancel))
        with suppress(RejectedError):
            await client.close_trades(
                market, list(filter(None, map(get_replayed_trade, call.close)))
            )

    async def _cancel_expired_entries(self, at_ms: int) -> None:
        environment = self._environment
        self._expiring = {key: trade for key, trade in self._expiring.items() if trade.entry}
        for trade in self._expiring.values():
            if at_ms - trade.opened_ms >= SIGNAL_ENTRY_TTL_MS - BEFORE_CLOSE_MS:
                await environment.advance_to(at_ms)
                if entry := self._engine.state.account.get_order(trade.market, trade.entry or ""):
                    await self._create_client(trade.agent).cancel_orders([entry])
                    await environment.refresh_account()

    async def _run_exits(self, at_ms: int, market: str, bar: Candle) -> None:
        """Evaluate at the bar's close, so that its best price cannot move a stop inside the bar."""
        environment = self._environment
        for trade, state, exits in self._list_monitored(environment.positions[market]):
            best_px = bar.high if trade.side > 0 else bar.low
            filled_inside = trade.filled_ms >= at_ms
            exit_rules.observe_best_px(state, trade, bar.close if filled_inside else best_px, at_ms)
            now_ms = at_ms + 2 * BEFORE_CLOSE_MS
            if due := exit_rules.find_due_exit(exits, state, trade, bar.close, now_ms):
                await environment.advance_to(at_ms)
                with suppress(RejectedError):  # it is due again at the next bar
                    stop_px = due.stop_px and round(due.stop_px, 12)
                    client = self._create_client(trade.agent)
                    await execute_exit(client, trade, replace(due, stop_px=stop_px))
                await environment.wait_until_idle()

    async def _close_at_series_end(self, at_ms: int, market: str) -> None:
        if position := self._environment.positions.get(market):
            await self._environment.advance_to(at_ms)
            client, trades = self._create_client(position.agent), list(position.trades.values())
            self.closed_at_end += sum(bool(trade.held) for trade in trades)
            await client.close_trades(client.get_market(position), trades)
            await self._environment.refresh_account()


def build_signal_intent(
    client: OrderClient, market: Market, call: SignalInput, risk_usd: Decimal | None
) -> position_sizing.EntryIntent:
    intent = position_sizing.EntryIntent(
        market, call.side, call.stop, call.target, call.entry, risk_usd
    )
    if call.target and call.more_targets:
        prices = call.target, *call.more_targets
        ladder = tuple(TargetLevel(price, Decimal(100) / len(prices)) for price in prices)
        intent = replace(intent, target_px=get_mean_target_px(ladder), ladder=ladder)
    stops = client.caller.policy.stops
    if call.stop is None and stops.mode == "manage":
        from_px = position_sizing.get_first_attempt(client, intent).price
        stop_px = round(shift_price(from_px, -call.side, stops.attach_distance_pct), 12)
        intent = replace(intent, stop_px=stop_px)
    return intent


def _build_recorded_request(client: OrderClient, market: Market, call: BracketInput) -> Request:
    """Reprice market orders at the replay's price, and reduce their size if the risk would grow."""
    orders = [replace(order, asset=market.asset, cloid=None) for order in call.orders]
    for index, order in enumerate(orders):
        if is_entry(order) and order.kind.limit and order.kind.limit.tif in actions.IMMEDIATE:
            side, size = 1 if order.is_buy else -1, Decimal(order.size)
            stop_px = call.trades[0].first_stop_px if len(call.trades) == 1 else None
            intent = position_sizing.EntryIntent(market, side, stop_px, None)
            price = position_sizing.get_first_attempt(client, intent).price
            if stop_px is not None:
                max_size = position_sizing.get_size_for_risk(
                    client, intent, price, call.trades[0].risk_usd
                )
                size = min(size, max_size or size)
            if not call.is_priced_by_gateway:
                price = client.get_exit_px(market, side)  # the risk checks clamp it to the band
            orders[index] = replace(
                order, price=actions.format_number(price), size=actions.format_number(size)
            )
    # The close of a flip is a decision of its own, and has already been replayed.
    request = client.build_request(actions.PlaceOrders(orders, "na"), entries_only=True)
    if not call.is_priced_by_gateway or len(call.trades) != 1:
        return request
    # The gateway chose the size, and would have chosen one that fits this policy.
    decision, price = client.engine.preview_decision(request), Decimal(orders[0].price)
    intent = position_sizing.EntryIntent(
        market, call.trades[0].side, call.trades[0].first_stop_px, None
    )
    refusal = decision.refusal or position_sizing.check_daily_budget(client, intent, decision)
    if refusal and refusal.code in position_sizing.ALWAYS_FITTED_CODES:
        min_size = position_sizing.get_min_entry_size(client, market, price)
        if (size := position_sizing.get_offered_size(market, refusal, min_size)) >= min_size:
            orders = [replace(order, size=actions.format_number(size)) for order in orders]
    return replace(request, action=actions.PlaceOrders(orders, "na"))


def _list_first_of_each_hour(times_ms: IntArray) -> list[int]:
    if not len(times_ms):
        return []
    hours_ms = np.arange(times_ms[0] // HOUR_MS * HOUR_MS, times_ms[-1] + 1, HOUR_MS)
    return list(dict.fromkeys(times_ms[times_ms.searchsorted(hours_ms)].tolist()))


def _generate_hour_events(series: list[ReplaySeries], from_ms: int) -> Iterator[_Event]:
    """Yield the first open or range of each hour in any market. The payload is True for an open."""
    first_events: dict[int, _Event] = {}  # by hour
    for bars in series:
        opens_ms = bars.candles.time_ms[bars.count_before(from_ms) :]
        ranges_ms = opens_ms + (bars.span_ms - BEFORE_CLOSE_MS)
        for at_ms, is_open in chain(
            zip(_list_first_of_each_hour(opens_ms), repeat(True)),
            zip(_list_first_of_each_hour(ranges_ms), repeat(False)),
        ):
            if (first := first_events.get(at_ms // HOUR_MS)) is None or at_ms < first[0]:
                first_events[at_ms // HOUR_MS] = at_ms, _HOUR, bars.market, is_open
    yield from sorted(first_events.values())


def run_backtest(
    policy: Policy,
    schedule: list[ScheduledInput],
    series: list[ReplaySeries],
    balance_usd: Decimal,
    progress: Callable[[int], None],
    signal_risk_usd: Decimal | None = None,
    agent_policies: Mapping[str, Policy] = frozendict(),
    calendar: Calendar | None = None,
) -> RunResult:
    """`schedule` must be sorted and non-empty.

    If `signal_risk_usd` is None, a signal risks all that the caps leave.
    """
    start_ms = schedule[0].at_ms - BEFORE_CLOSE_MS

    async def run_schedule(environment: ReplayEnvironment) -> RunResult:
        environment.engine.state.calendar = calendar or Calendar()
        engine = BacktestEngine(environment, signal_risk_usd, agent_policies)
        await engine.run(schedule, series, progress)
        return RunResult(
            environment.trades,
            engine.refusals,
            engine.closed_at_end,
            environment.locked_ms,
            environment.get_equity_usd(),
        )

    async def select_environment_and_run() -> RunResult:
        are_signals = all(type(call) is SignalInput for _, call in schedule)
        if are_signals and SIGNAL_AGENT not in agent_policies:
            with suppress(UnsupportedEventError):
                return await run_schedule(SignalEnvironment(policy, series, balance_usd, start_ms))
        environment = BacktestEnvironment(policy, series, balance_usd, start_ms)
        await environment.engine.start()
        try:
            return await run_schedule(environment)
        finally:
            await environment.engine.stop()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(select_environment_and_run())
