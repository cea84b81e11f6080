import random
from decimal import Decimal

import pytest

from gateway.backtest.engine import ScheduledInput, run_backtest
from gateway.backtest.recorded_inputs import SignalInput
from gateway.backtest.signal_pricing import price_signals
from gateway.marketdata.history import ReplaySeries
from gateway.model.policy import Policy
from tests.support.candles import PERMISSIVE_POLICY, generate_walk

CANDLES = generate_walk(200, seed=4)
POLICY = Policy.model_validate(PERMISSIVE_POLICY | {"max_leverage": 1, "stops": {"mode": "manage"}})


@pytest.mark.parametrize("seed", range(16))
def test_a_signal_priced_alone_makes_the_trade_that_a_replay_makes(seed):
    generator = random.Random(seed)
    index, side = generator.randrange(190), generator.choice((1, -1))

    def get_level(pct):
        return Decimal(round(CANDLES.open[index] * (1 + side * pct / 100)))

    signal = SignalInput(
        id=1,
        at_ms=int(CANDLES.time_ms[index]),
        market="BTC",
        by="source",
        side=side,
        entry=get_level(-1.5) if seed % 2 else None,
        stop=get_level(-3) if seed % 5 else None,
        target=get_level(1),
        more_targets=(get_level(2), get_level(4)) if seed % 3 == 0 else (),
    )
    series, risk_usd = [ReplaySeries("BTC", CANDLES)], Decimal(100)
    schedule = [ScheduledInput(signal.at_ms, signal)]
    expected = run_backtest(POLICY, schedule, series, Decimal(10**6), int, risk_usd).trades
    actual = price_signals({0: signal}, series, POLICY, risk_usd, int)[0]
    assert [(trade.size, trade.entry_px, trade.exit_px) for trade in actual] == [
        (trade.size, trade.entry_px, trade.exit_px) for trade in expected
    ]
    for ours, theirs in zip(actual, expected, strict=True):
        assert float(ours.pnl_usd) == pytest.approx(float(theirs.pnl_usd), abs=0.01)
