"""Compares policies: what each would have refused, and what its refusals saved and cost."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gateway.backtest.differences import Difference, find_differences
from gateway.backtest.engine import RunResult, ScheduledInput, run_backtest
from gateway.backtest.recorded_inputs import Amendment, RecordedInputs, SignalInput, SizedEntry
from gateway.backtest.signal_pricing import price_signals
from gateway.common.decimals import ZERO
from gateway.common.errors import UserError
from gateway.marketdata.calendar.loader import load_calendar
from gateway.marketdata.history import ReplaySeries, match_market_name
from gateway.model.policy import Policy, Stops
from gateway.paper.assumptions import PAPER_EXECUTION
from gateway.policy.loader import compute_version
from gateway.policy.merge import merge_policies
from gateway.reports.csv_format import format_iso_time
from gateway.reports.scorecards import compute_each
from gateway.reports.statistics import StatisticsAccumulator, TradeStatistics
from gateway.reports.trades import ClosedTrade, round_decimal

MAX_POLICIES = 8
BALANCE_USD = Decimal(10_000)
ASSUMPTIONS = [
    "A call acts at the open of the first bar that starts at or after it.",
    "Inside a bar the price goes against the position first, so a stop comes before a target.",
    "A stop fills at its level, or at the open of a bar that gaps past it.",
    *PAPER_EXECUTION,
    "In an hour without a stored funding rate, longs pay shorts 0.00125%.",
    "What is open when its candles end is closed at the last price.",
]

_UNLIMITED_USD = Decimal(10**9)
_SAMPLE_RISK_USD = Decimal(100)

ProgressCallback = Callable[[float], None]  # receives the completed fraction, 0 to 1


class RefusedCall(Struct):
    id: int
    at_ms: int
    market: str
    by: str
    code: str
    detail: str
    would_have_made_usd: Decimal | None  # None: it cannot be traded even with no limits


class PolicyResult(Struct):
    policy: str
    policy_version: str
    accepted: int
    refused: dict[str, int]  # by code
    saved_usd: Decimal  # what the refused calls would have lost
    cost_usd: Decimal  # what they would have won
    unpriced: int  # refused calls in neither figure
    closed_at_end: int
    locked_out_ms: int | None
    final_equity_usd: Decimal
    total: TradeStatistics
    markets: dict[str, TradeStatistics]
    callers: dict[str, TradeStatistics]  # by source or agent
    refusals: list[RefusedCall]
    trades: list[ClosedTrade]  # `decision` is the call's id, and `agent` its source or agent


class ReplayReport(Struct):
    format: Literal["backstay.replay/1"]
    entries: int
    skipped: dict[str, int]  # by reason
    bar_ms: dict[str, int]  # by market
    assumptions: list[str]
    outcomes: list[PolicyResult]
    difference_count: int
    differences: list[Difference]


def compare_policies(
    script: RecordedInputs,
    series: list[ReplaySeries],
    policies: dict[str, Policy],
    balance_usd: Decimal = BALANCE_USD,
    progress: ProgressCallback = lambda share: None,
    notes: Sequence[str] = (),
    calendar_path: Path | None = None,
) -> ReplayReport:
    if not 0 < len(policies) <= MAX_POLICIES:
        raise UserError(f"a replay takes 1 to {MAX_POLICIES} policies")
    schedule, skipped = _schedule_inputs(script, series)
    entry_count = sum(not isinstance(scheduled.call, Amendment) for scheduled in schedule)
    if not entry_count:
        raise UserError(" ".join([_describe_empty_replay(skipped, series), *notes]))
    markets = {scheduled.call.market for scheduled in schedule}
    series = [bars for bars in series if bars.market in markets]
    start_ms, end_ms = schedule[0].at_ms, max(bars.get_candle(-1).time_ms for bars in series) + 1
    merged_policies = [
        merge_policies(policy, own)
        for policy in policies.values()
        for own in (Policy(), *script.agent_policies.values())
    ]
    calendar = load_calendar(calendar_path, merged_policies, markets, start_ms, end_ms)
    run_count = len(policies) + 1  # and those with no limits

    def report_progress(run: int, batch: int, batch_count: int, at_ms: int) -> None:
        elapsed = min(1, (at_ms - start_ms) / (end_ms - start_ms))
        progress((run + (batch + elapsed) / batch_count) / run_count)

    results = {
        name: run_backtest(
            policy,
            schedule,
            series,
            balance_usd,
            partial(report_progress, run, 0, 1),
            None,
            script.agent_policies,
            calendar,
        )
        for run, (name, policy) in enumerate(policies.items())
    }
    refused = sorted({index for result in results.values() for index in result.refusals})
    unlimited = _run_without_limits(
        schedule, refused, series, partial(report_progress, run_count - 1)
    )
    progress(1)
    outcomes = [
        _build_outcome(name, policies[name], result, schedule, unlimited, balance_usd, entry_count)
        for name, result in results.items()
    ]
    spans = {bars.market: bars.span_ms for bars in series}
    differences = find_differences(schedule, results, script.results)
    return ReplayReport(
        "backstay.replay/1",
        entry_count,
        dict(skipped),
        spans,
        [*notes, *ASSUMPTIONS],
        outcomes,
        len(differences),
        differences,
    )


def _schedule_inputs(
    script: RecordedInputs, series: list[ReplaySeries]
) -> tuple[list[ScheduledInput], Counter[str]]:
    by_name, schedule, skipped = {bars.market: bars for bars in series}, [], Counter(script.skipped)
    names = {
        symbol: match_market_name(symbol, by_name)
        for symbol in {call.market for call in script.calls}
    }
    for call in sorted(script.calls, key=lambda call: (call.at_ms, call.id)):
        bars, is_amendment = by_name.get(names[call.market] or ""), isinstance(call, Amendment)
        bar = bars and bars.find_first_from(call.at_ms)
        if bars and bar and (is_amendment or bar.time_ms - call.at_ms < bars.span_ms):
            schedule.append(ScheduledInput(bar.time_ms, replace(call, market=bars.market)))
        elif not is_amendment:
            skipped["no candle follows it" if bars else f"no candles for {call.market:.40}"] += 1
    return sorted(schedule, key=lambda scheduled: scheduled.at_ms), skipped


def _describe_empty_replay(skipped: Counter[str], series: list[ReplaySeries]) -> str:
    reasons = [f"{count} skipped: {reason}" for reason, count in skipped.most_common(5)]
    for bars in series[:5]:
        first, last = (format_iso_time(bars.get_candle(end).time_ms) for end in (0, -1))
        reasons.append(f"the {bars.market} candles run from {first} to {last}")
    return f"there is nothing to replay ({'; '.join(reasons) or 'no entry was found'})."


def _run_without_limits(
    schedule: list[ScheduledInput],
    refused: list[int],
    series: list[ReplaySeries],
    progress: Callable[[int, int, int], None],
) -> dict[int, list[ClosedTrade]]:
    """Return the trades that each refused input makes without limits, by index in `schedule`."""
    if not refused:
        return {}
    are_signals = type(schedule[0].call) is SignalInput
    # A bot manages its own exits, so the mandatory stop is too far away to interfere.
    distance_pct = Stops().attach_distance_pct if are_signals else Decimal(50)
    policy = Policy(
        max_risk_per_trade_usd=_UNLIMITED_USD,
        max_portfolio_risk_usd=_UNLIMITED_USD,
        min_reward_to_risk=None,
        max_drawdown_pct=Decimal(100),
        max_daily_loss_usd=None,
        max_account_leverage=Decimal(100),
        max_leverage=1,
        stops=Stops(
            mode="manage", min_distance_pct=Decimal("1e-6"), attach_distance_pct=distance_pct
        ),
    )
    if are_signals:
        calls = {index: schedule[index].call for index in refused}
        signals = {index: call for index, call in calls.items() if isinstance(call, SignalInput)}
        return price_signals(
            signals,
            series,
            policy,
            _SAMPLE_RISK_USD,
            lambda count: progress(count, len(signals), schedule[0].at_ms),
        )
    # A market has one agent at a time, so each agent runs alone.
    batches = [
        [index for index, scheduled in enumerate(schedule) if scheduled.call.by == agent]
        for agent in dict.fromkeys(schedule[index].call.by for index in refused)
    ]
    trades_by_index: dict[int, list[ClosedTrade]] = {}
    for number, indexes in enumerate(batches):
        if batch := [schedule[index] for index in indexes]:
            result = run_backtest(
                policy,
                batch,
                series,
                _UNLIMITED_USD,
                partial(progress, number, len(batches)),
                _SAMPLE_RISK_USD,
            )
            trades_by_index |= {
                index: []
                for batch_index, index in enumerate(indexes)
                if batch_index not in result.refusals
            }
            for trade in result.trades:
                trades_by_index.setdefault(indexes[int(trade.decision or 0)], []).append(trade)
    return trades_by_index


def _build_outcome(
    name: str,
    policy: Policy,
    result: RunResult,
    schedule: list[ScheduledInput],
    unlimited: dict[int, list[ClosedTrade]],
    balance_usd: Decimal,
    entry_count: int,
) -> PolicyResult:
    refusals = []
    for index, refusal in result.refusals.items():
        call, pnl_usd = schedule[index].call, None
        has_own_risk = isinstance(call, SizedEntry) and call.risk_usd
        if index in unlimited and isinstance(call, SignalInput) and not has_own_risk:
            total_r = sum((trade.r or ZERO for trade in unlimited[index]), ZERO)
            pnl_usd = round_decimal(total_r * policy.max_risk_per_trade_usd, 2)
        elif index in unlimited:
            pnl_usd = round_decimal(sum((trade.pnl_usd for trade in unlimited[index]), ZERO), 2)
        input_fields = call.id, call.at_ms, call.market, call.by
        refusals.append(RefusedCall(*input_fields, refusal.code.value, refusal.detail, pnl_usd))
    total, trades = StatisticsAccumulator(), []
    markets: defaultdict[str, StatisticsAccumulator] = defaultdict(StatisticsAccumulator)
    callers: defaultdict[str, StatisticsAccumulator] = defaultdict(StatisticsAccumulator)
    for trade in result.trades:
        call, before_usd = schedule[int(trade.decision or 0)].call, balance_usd + total.pnl_usd
        trades.append(replace(trade, agent=call.by, decision=str(call.id)))
        for accumulator in (total, markets[trade.market], callers[call.by]):
            accumulator.add_trade(trade, before_usd)
    pnls_usd = [
        refused.would_have_made_usd
        for refused in refusals
        if refused.would_have_made_usd is not None
    ]
    return PolicyResult(
        policy=name,
        policy_version=compute_version(policy),
        accepted=entry_count - len(refusals),
        refused=dict(Counter(refused.code for refused in refusals).most_common()),
        saved_usd=sum((-usd for usd in pnls_usd if usd < 0), ZERO),
        cost_usd=sum((usd for usd in pnls_usd if usd > 0), ZERO),
        unpriced=len(refusals) - len(pnls_usd),
        closed_at_end=result.closed_at_end,
        locked_out_ms=result.locked_ms,
        final_equity_usd=round_decimal(result.equity_usd),
        total=total.compute_statistics(),
        markets=compute_each(markets),
        callers=compute_each(callers),
        refusals=refusals,
        trades=trades,
    )
