"""Searches candles for the next bar on which an order or an automatic exit can act."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gateway.common.decimals import convert_float
from gateway.execution import exit_rules
from gateway.execution.exit_rules import TradeExitState
from gateway.indicators.candle_series import BLOCK_BARS, CandleSeries
from gateway.model.policy import Exits
from gateway.model.trade import Trade

BEFORE_CLOSE_MS = 1000  # keeps the fills inside a bar in that bar's hour and day
_FIRST_EXIT_SPAN_BARS = 8


class MonitoredTrade(NamedTuple):
    trade: Trade
    state: TradeExitState
    exits: Exits


def find_touch_bar(
    candles: CandleSeries, start: int, stop: int, lower_px: float, upper_px: float
) -> int:
    """Return the first bar from `start` that reaches `lower_px` or `upper_px`, or else `stop`."""
    while start < stop:
        end = min(stop, start + BLOCK_BARS)
        touches = (candles.low[start:end] <= lower_px) | (candles.high[start:end] >= upper_px)
        if touches[offset := int(touches.argmax())]:
            return start + offset
        if end == stop:
            break
        lows, highs = candles.block_extremes
        blocks = slice(end // BLOCK_BARS, (stop - 1) // BLOCK_BARS + 1)
        touches = (lows[blocks] <= lower_px) | (highs[blocks] >= upper_px)
        if not touches[offset := int(touches.argmax())]:
            break
        start = max(end, (blocks.start + offset) * BLOCK_BARS)
    return stop


def find_automatic_exit_bar(
    candles: CandleSeries, start: int, stop: int, trades: Sequence[MonitoredTrade]
) -> int:
    """Return the first bar from `start` on which an automatic exit may be due, or else `stop`.

    `trades` are held on one side. Their states are advanced over the bars before the result.
    """
    size = _FIRST_EXIT_SPAN_BARS
    while trades and start < stop:
        end = min(stop, start + size)
        if _skip_span(candles, start, end, trades):
            start, size = end, 2 * size
        elif end - start == 1:
            return start
        else:
            size = max(1, (end - start) // 4)
    return stop


def _skip_span(
    candles: CandleSeries, start: int, stop: int, trades: Sequence[MonitoredTrade]
) -> bool:
    """Record the best price of these bars and return True, if no exit can be due in them.

    The rules are given the best price, the worst close and the latest time together. Each rule is
    monotonic in all three, so if none is due then, none is due on any of the bars.
    """
    closes = candles.close[start:stop]
    if trades[0].trade.side > 0:
        best_index = start + int(candles.high[start:stop].argmax())
        best, worst = candles.high[best_index], closes[closes.argmin()]
    else:
        best_index = start + int(candles.low[start:stop].argmin())
        best, worst = candles.low[best_index], closes[closes.argmax()]
    best_px, worst_px = convert_float(best), convert_float(worst)
    latest_ms = int(candles.time_ms[stop - 1]) + candles.interval_ms + BEFORE_CLOSE_MS
    for trade, state, exits in trades:
        probe = replace(state)
        exit_rules.observe_best_px(probe, trade, best_px, state.peak_ms)
        if exit_rules.find_due_exit(exits, probe, trade, worst_px, latest_ms):
            return False
    best_ms = int(candles.time_ms[best_index]) + candles.interval_ms
    for trade, state, _ in trades:
        exit_rules.observe_best_px(state, trade, best_px, best_ms)
    return True
