"""Signals give the same result with and without the order engine."""

import random
from decimal import Decimal

import numpy as np
import pytest
from msgspec.structs import replace

from gateway.backtest import engine
from gateway.backtest.engine import ScheduledInput, run_backtest
from gateway.backtest.recorded_inputs import SignalInput
from gateway.backtest.signal_environment import UnsupportedEventError
from gateway.common.clock import DAY_MS, HOUR_MS, MINUTE_MS
from gateway.indicators.candle_series import CandleSeries, FundingSeries
from gateway.marketdata.history import ReplaySeries
from gateway.model.candle import Candle
from gateway.model.policy import Policy

START_MS, BAR_COUNT, SIGNAL_COUNT = 1_735_689_600_000, 150, 25
BALANCE_USD = Decimal(10_000)
MARKETS = [("BTC", 100_000, 0), ("DOGE", 0.2, 5), ("xyz:TSLA", 400, 3), ("NEW", 1.02, 4)]
POLICIES = [
    {},
    {"exits": {"trailing_pct": 0.5}},
    {"exits": {"break_even_at_r": 0.5, "pull_back_pct": 40, "max_age_minutes": 3000}},
    {"max_drawdown_pct": 0.5},
    {"stops": {"mode": "manage"}, "min_reward_to_risk": None, "max_leverage": 25},
    {"trading_hours": {"timezone": "UTC", "from": "00:00", "to": "01:30"}},
    {"max_daily_loss_usd": 40, "max_consecutive_losses": {"count": 2, "pause_minutes": 240}},
]


def generate_series(seed, market, price, decimals, span_ms):
    """A random walk with price gaps, missing bars and some recorded funding."""
    generator = np.random.default_rng(seed)
    close = price * np.exp(np.cumsum(generator.normal(0, 0.004, BAR_COUNT)))
    gaps = (generator.random(BAR_COUNT) < 0.1) * generator.normal(0, 0.004, BAR_COUNT)
    opens = np.append(price, close[:-1]) * (1 + gaps)
    high = np.maximum(opens, close) * (1 + 0.004 * generator.random(BAR_COUNT))
    low = np.minimum(opens, close) * (1 - 0.004 * generator.random(BAR_COUNT))
    is_kept = generator.random(BAR_COUNT) > 0.05
    columns = (column.round(decimals)[is_kept] for column in (opens, high, low, close, close))
    time_ms = (START_MS + span_ms * np.arange(BAR_COUNT))[is_kept]
    rates = generator.normal(0, 0.0001, 100).round(8)
    funding = FundingSeries(START_MS + HOUR_MS * np.arange(100), rates)
    return ReplaySeries(market, CandleSeries(market, span_ms, time_ms, *columns), funding)


def generate_signal(generator, bars):
    index, side = generator.randrange(len(bars.candles)), generator.choice((1, 1, 1, -1))
    at_ms, price = int(bars.candles.time_ms[index]), bars.candles.open[index]
    distance = side * price * generator.uniform(0.003, 0.025) * generator.choice((1, 1, 1, 6))

    def get_level(multiple):
        return Decimal(f"{price + multiple * distance:.5g}")

    entry = get_level(-0.3) if generator.random() < 0.4 else None
    stop = get_level(-1) if generator.random() < 0.9 else None
    ratio = generator.uniform(0.8, 3)
    more_targets = (get_level(1.3 * ratio),) if generator.random() < 0.25 else ()
    levels = entry, stop, get_level(ratio), more_targets
    return ScheduledInput(at_ms, SignalInput(index, at_ms, bars.market, "source", side, *levels))


def run_without(class_name, policy, schedule, series):
    """Return the result in whole seconds: the order engine's clock drifts by a millisecond."""

    def refuse_environment(*arguments):
        raise UnsupportedEventError(class_name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, class_name, refuse_environment)
        result = run_backtest(policy, schedule, series, BALANCE_USD, int)
    trades = [
        replace(trade, opened_ms=trade.opened_ms // 1000, closed_ms=trade.closed_ms // 1000)
        for trade in result.trades
    ]
    locked = result.locked_ms and result.locked_ms // 1000
    return replace(result, trades=trades, locked_ms=locked, equity_usd=round(result.equity_usd, 3))


@pytest.mark.parametrize("seed", range(2 * len(POLICIES)))
def test_random_signals_give_the_order_engines_result(seed):
    generator = random.Random(seed)
    span_ms = generator.choice((MINUTE_MS, HOUR_MS, 4 * HOUR_MS, DAY_MS))
    series = [
        generate_series(seed + index, *market, span_ms)
        for index, market in enumerate(generator.sample(MARKETS, 1 + seed % 2))
    ]
    signals = [generate_signal(generator, generator.choice(series)) for _ in range(SIGNAL_COUNT)]
    schedule = sorted(signals, key=lambda scheduled: scheduled.at_ms)
    policy = Policy.model_validate(POLICIES[seed % len(POLICIES)])
    expected = run_without("SignalEnvironment", policy, schedule, series)
    assert expected.trades
    assert run_without("BacktestEnvironment", policy, schedule, series) == expected


@pytest.mark.parametrize(
    ("keys", "last_price"),
    [({}, 2400), ({"max_leverage": 1}, 2400), ({"margin_mode": "cross"}, 2900)],
    ids=["liquidation", "gap past the stop's limit price", "cross margin"],
)
def test_an_unsupported_event_restarts_on_the_order_engine(keys, last_price):
    prices = map(Decimal, (3000, 3000, last_price, last_price))
    candles = [Candle(START_MS + n * HOUR_MS, *[price] * 4) for n, price in enumerate(prices)]
    signal = SignalInput(1, START_MS, "ETH", "source", 1, None, Decimal(2950), Decimal(3100))
    inputs = Policy(**keys), [ScheduledInput(START_MS, signal)], [ReplaySeries("ETH", candles)]
    with pytest.raises(UnsupportedEventError, match="BacktestEnvironment"):
        run_without("BacktestEnvironment", *inputs)
    (expected,) = run_without("SignalEnvironment", *inputs).trades
    (actual,) = run_backtest(*inputs, BALANCE_USD, int).trades
    assert (actual.exit_px, actual.pnl_usd) == (expected.exit_px, expected.pnl_usd)
