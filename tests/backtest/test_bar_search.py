import random

import numpy as np

from gateway.backtest.bar_search import find_touch_bar
from gateway.indicators.candle_series import BLOCK_BARS
from tests.support.candles import generate_walk


def test_the_block_search_finds_the_bar_that_a_scan_finds():
    candles, generator = generate_walk(6 * BLOCK_BARS + 7, seed=1), random.Random(1)
    for _ in range(500):
        start, stop = sorted(generator.choices(range(len(candles)), k=2))
        ratio = 1 + generator.random() ** 2
        lower_px, upper_px = candles.close[start] / ratio, candles.close[start] * ratio
        touches = (candles.low <= lower_px) | (candles.high >= upper_px)
        expected = min([stop, *(start + np.flatnonzero(touches[start:stop])[:1])])
        assert find_touch_bar(candles, start, stop, lower_px, upper_px) == expected
