"""Reports what blocks an account's entries, upcoming events, and the daily summary."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from gateway.common.clock import DAY_MS, HOUR_MS, MINUTE_MS, format_time_ms
from gateway.common.decimals import ZERO
from gateway.model.rejection import Code, Refusal, format_usd
from gateway.model.request import Caller
from gateway.node.entry_report import find_own_blockers
from gateway.node.notifications.activity_monitor import ActivityMonitor
from gateway.node.notifications.message import Message
from gateway.oms.engine import OrderEngine
from gateway.portfolio.valuation import get_open_risk_usd
from gateway.reports.event_formatter import format_signed_usd
from gateway.risk.checks.schedule import SCHEDULE_CODES

CHECK_INTERVAL_SECONDS = 30
MIN_CHECK_INTERVAL_SECONDS = 1
TRANSIENT_DELAY_MS = 2 * MINUTE_MS
BLOCKER_REPEAT_MS = HOUR_MS
EVENT_NOTICE_MS = 30 * MINUTE_MS
_WAKING_KINDS = ("close", "policy", "agent_policy")
# The owner caused these, or they have an alert of their own.
_UNREPORTED_CODES = (
    Code.HALTED,
    Code.AGENT_PAUSED,
    Code.LEDGER_UNAVAILABLE,
    Code.UNRECONCILED,
    Code.UNPROTECTED_POSITION,
)
# These occur briefly in normal trading, so they are reported only if they last.
_TRANSIENT_CODES = (
    Code.STALE_PRICE,
    Code.EXCHANGE_RESERVE,
    Code.RATE_LIMITED,
    Code.TRADE_RISK_CAP,
    Code.MARKET_RISK_CAP,
    Code.PORTFOLIO_RISK_CAP,
    Code.ACCOUNT_LEVERAGE_CAP,
)

BlockerKey = tuple[str | None, Code, bool]  # agent (None: the account), code, and has a known end


class AccountMonitor:
    def __init__(
        self,
        engine: OrderEngine,
        list_callers: Callable[[], list[Caller]],
        send_message: Callable[[Message], None],
    ) -> None:
        """`list_callers` returns the active agents that can trade."""
        self._engine, self._list_callers, self._send_message = engine, list_callers, send_message
        self._activity = ActivityMonitor(engine)
        self._blocked_since_ms: dict[BlockerKey, int] = {}
        self._reported_ms: dict[BlockerKey, int] = {}
        self._announced_until_ms = 0
        self._day, self._day_totals = engine.clock() // DAY_MS, (ZERO, 0)
        self._wakeup = asyncio.Event()
        engine.add_listener(_WAKING_KINDS, lambda _: self._wakeup.set())

    async def run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_INTERVAL_SECONDS):
                    await self._wakeup.wait()
            await asyncio.sleep(MIN_CHECK_INTERVAL_SECONDS)
            self._wakeup.clear()
            try:
                callers, now_ms = self._list_callers(), self._engine.clock()
                await self._check_blockers(callers, now_ms)
                self._activity.check_silence({caller.name for caller in callers})
                self._announce_events(now_ms)
                self._send_due_summary(now_ms)
            except Exception:  # the next check must still run
                self._engine.log.exception("account_monitor_failed")

    async def _check_blockers(self, callers: list[Caller], now_ms: int) -> None:
        shared = self._engine.get_entry_status().blockers
        blockers_by_agent: list[tuple[str | None, list[Refusal]]] = [(None, shared)]
        blockers_by_agent += (await find_own_blockers(self._engine, callers)).items()
        previous_ms, self._blocked_since_ms = self._blocked_since_ms, {}
        for agent, blockers in blockers_by_agent:
            for blocker in blockers:
                key = agent, blocker.code, blocker.until_ms is not None
                self._blocked_since_ms[key] = since_ms = previous_ms.get(key, now_ms)
                if self._is_report_due(key, since_ms, now_ms):
                    self._reported_ms[key] = now_ms
                    self._report_blocker(agent, blocker)

    def _is_report_due(self, key: BlockerKey, since_ms: int, now_ms: int) -> bool:
        agent, code, _ = key
        if code in _UNREPORTED_CODES or (code is Code.DRAWDOWN_LOCKOUT and agent is None):
            return False
        if code in _TRANSIENT_CODES and now_ms - since_ms < TRANSIENT_DELAY_MS:
            return False
        reported_ms = self._reported_ms.get(key, -BLOCKER_REPEAT_MS)
        return reported_ms < since_ms and now_ms - reported_ms >= BLOCKER_REPEAT_MS

    def _report_blocker(self, agent: str | None, blocker: Refusal) -> None:
        if blocker.code in SCHEDULE_CODES and blocker.until_ms:
            line = f"Entries paused{f' ({agent})' if agent else ''}: {blocker.detail}."
            self._send_message(Message("Entries paused", line, "schedule"))
        else:
            body = {"topic": "entries_blocked", "text": f"{blocker.detail} ({blocker.code})"}
            self._engine.append_audit_record("alert", body, agent=agent)

    def _announce_events(self, now_ms: int) -> None:
        start_ms = max(now_ms, self._announced_until_ms + 1)
        self._announced_until_ms = end_ms = now_ms + EVENT_NOTICE_MS
        for event in self._engine.state.calendar.list_events(start_ms, end_ms):
            if event.impact == "high" and event.time_ms >= start_ms:
                line = f"{event.title} ({event.currency}) is at {format_time_ms(event.time_ms)}."
                self._send_message(Message("High-impact event", line, "schedule"))

    def _send_due_summary(self, now_ms: int) -> None:
        usage = self._engine.state.account.total
        if usage.day == self._day:  # otherwise nothing happened, or the next day's has begun
            self._day_totals = usage.day_pnl_usd, usage.day_trades
        if now_ms // DAY_MS > self._day:
            self._send_message(Message("Daily summary", self._format_summary(), "summary"))
            self._day, self._day_totals = now_ms // DAY_MS, (ZERO, 0)

    def _format_summary(self) -> str:
        state, (pnl_usd, trade_count) = self._engine.state, self._day_totals
        blockers = self._engine.get_entry_status().blockers
        entries = f"refused: {blockers[0].detail}" if blockers else "allowed"
        return (
            f"{format_time_ms(self._day * DAY_MS)[:10]}: {format_signed_usd(pnl_usd)} "
            f"realised; entries: {trade_count}. Equity is {format_usd(state.get_equity_usd())}, "
            f"with {format_usd(get_open_risk_usd(state))} at risk. Entries are {entries}."
        )
