"""The candles and funding of a backtest, on one time axis. All of its trials share them."""

from decimal import Decimal
from functools import reduce

import numpy as np

from gateway.backtest.inputs import BacktestInputs, MarketHistory
from gateway.common.clock import HOUR_MS
from gateway.common.decimals import convert_float
from gateway.common.errors import UserError
from gateway.indicators.candle_series import CandleSeries, FloatArray, FundingSeries, IntArray
from gateway.model.instrument import PRICE_DECIMALS, Market, is_spot_coin
from gateway.paper.listings import STARTING_PRICES, create_market

MAX_BARS = 10_000_000  # the timeline's length times the number of markets
ESTIMATED_MAX_LEVERAGE = 10
COARSE_TICK_RATIO = Decimal("0.005")  # of the price
_ESTIMATED_ASSET = 9000  # no listed perpetual has this or a following asset ID


class MarketBars:
    """One market. The `aligned_` arrays have an item for each bar of the timeline."""

    def __init__(
        self, candles: CandleSeries, instrument: Market, timeline_ms: IntArray, rates: FloatArray
    ) -> None:
        """`rates` has the funding rate of each of `list_funding_times(candles)`."""
        self.candles, self.instrument = candles, instrument
        self.timeline_indexes: IntArray | range = range(len(candles))
        self.aligned_open, self.aligned_close = candles.open, candles.close
        if len(timeline_ms) != len(candles):
            self.timeline_indexes = timeline_ms.searchsorted(candles.time_ms)
            latest = candles.time_ms.searchsorted(timeline_ms, "right") - 1
            self.aligned_close = np.append(candles.close, candles.open[0])[latest]
            self.aligned_open = self.aligned_close.copy()
            self.aligned_open[self.timeline_indexes] = candles.open
        payment_times_ms = list_funding_times(candles)
        prices = candles.close[candles.time_ms.searchsorted(payment_times_ms) - 1]
        paid_usd = np.append(0, np.cumsum(prices * rates))
        self.funding_times_ms: list[int] = payment_times_ms.tolist()
        # Per unit held long, after each number of payments.
        self.funding_paid_usd: list[float] = paid_usd.tolist()
        self.funding_turnover_usd: list[float] = np.append(
            0, np.cumsum(abs(prices * rates))
        ).tolist()
        payment_counts = payment_times_ms.searchsorted(timeline_ms + candles.interval_ms, "right")
        self.aligned_value_usd = self.aligned_close - paid_usd[payment_counts]  # net of funding


def list_funding_times(candles: CandleSeries) -> IntArray:
    first_hour = int(candles.time_ms[0]) // HOUR_MS + 1
    last_hour = (int(candles.time_ms[-1]) + candles.interval_ms) // HOUR_MS
    return np.arange(first_hour, last_hour + 1) * HOUR_MS


def list_funding_rates(
    candles: CandleSeries, funding: FundingSeries | None, default_rate: float
) -> tuple[FloatArray, int]:
    """Return the rate of each funding time, and the number of them that are `default_rate`."""
    times_ms = list_funding_times(candles)
    rates = np.full(len(times_ms), np.nan)
    if funding is not None and len(times_ms):
        indexes = (funding.time_ms - times_ms[0]) // HOUR_MS
        is_inside = (indexes >= 0) & (indexes < len(times_ms))
        rates[indexes[is_inside]] = funding.rate[is_inside]
    is_missing = np.isnan(rates)
    rates[is_missing] = default_rate
    return rates, int(is_missing.sum())


def find_instrument(name: str, price: float, index: int) -> Market:
    """Return the paper exchange's listing, or one with a lot worth $1 to $10 at `price`."""
    for market in STARTING_PRICES:
        if market.name == name:
            return market
    decimals = min(PRICE_DECIMALS - 1, max(0, convert_float(price).adjusted()))
    return create_market(name, _ESTIMATED_ASSET + index, decimals, ESTIMATED_MAX_LEVERAGE)


def _check_volume(inputs: BacktestInputs, candles: CandleSeries) -> None:
    """A candle file may omit the volume, which is then read as zero."""
    if candles.volume.any():
        return
    for text in inputs.algorithm.list_formulas():
        nodes = inputs.algorithm.parse_formula(text).root.walk()
        if any(node.operation == "series" and node.name == "volume" for node in nodes):
            raise UserError(
                f"the candles of {candles.market} have no volume, and {text!r:.80} needs it; "
                "use a candle file with a volume column"
            )


class Timeline:
    def __init__(self, inputs: BacktestInputs) -> None:
        settings, self.interval_ms = inputs.settings, inputs.algorithm.interval_ms
        self.notes: list[str] = []
        series = [self._resample(history, inputs) for history in inputs.histories]
        if not series or len({candles.market for candles in series}) < len(series):
            raise UserError("a backtest needs one series of candles for each of its markets")
        self.time_ms: IntArray = reduce(np.union1d, [candles.time_ms for candles in series])
        if len(series) > 1 and np.diff(self.time_ms).min() < self.interval_ms:
            raise UserError("the markets' candles overlap: their bars must open at the same times")
        if len(self.time_ms) * len(series) > MAX_BARS:
            raise UserError(
                f"{len(self.time_ms):,} bars in {len(series)} markets exceed the limit of "
                f"{MAX_BARS:,} in all; use a shorter range or a longer interval"
            )
        self.start = int(self.time_ms.searchsorted(settings.start_ms or 0))
        self.stop = len(self.time_ms)
        if self.stop - self.start < 2:
            raise UserError("the range of the backtest holds fewer than 2 candles")
        self.is_synthetic = any(candles.is_synthetic for candles in series)
        self.markets = []
        for index, (history, candles) in enumerate(zip(inputs.histories, series, strict=True)):
            self.notes += history.notes
            instrument = history.instrument or self._estimate_instrument(candles, index)
            self._check_instrument(instrument, candles)
            _check_volume(inputs, candles)
            rates = self._fill_funding_rates(history, candles, float(settings.funding_rate_pct))
            self.markets.append(MarketBars(candles, instrument, self.time_ms, rates))

    def _resample(self, history: MarketHistory, inputs: BacktestInputs) -> CandleSeries:
        candles = history.candles.slice_time(None, inputs.settings.end_ms)
        candles = candles.resample(self.interval_ms)
        if len(candles) < 2:
            raise UserError(
                f"{candles.market} has {len(candles)} complete {inputs.algorithm.interval} candles "
                "in this range, and a backtest needs at least 2"
            )
        return candles

    def _estimate_instrument(self, candles: CandleSeries, index: int) -> Market:
        market = find_instrument(candles.market, float(candles.open[0]), index)
        if market not in STARTING_PRICES:
            self.notes.append(
                f"The listing of {market.name} is not known: a lot of {market.lot:f} and a maximum "
                f"leverage of {ESTIMATED_MAX_LEVERAGE}x are assumed."
            )
        return market

    def _check_instrument(self, market: Market, candles: CandleSeries) -> None:
        if is_spot_coin(market.name) or "/" in market.name:
            raise UserError(
                f"{market.name} is not a perpetual market, and an algorithm needs stops"
            )
        price = Decimal(float(candles.low.min()))
        if (tick_size := market.get_tick_size(price)) > price / 2:
            raise UserError(
                f"{market.name} has a price of {price:.3g}, and its tick is {tick_size:f}; use "
                "candles in the market's own unit, as for kPEPE"
            )
        if tick_size > price * COARSE_TICK_RATIO:
            self.notes.append(
                f"The tick of {market.name} is {tick_size:f}, which distorts fills at prices near "
                f"{price:.3g}. Check that these candles are in the market's own unit."
            )

    def _fill_funding_rates(
        self, history: MarketHistory, candles: CandleSeries, default_pct: float
    ) -> FloatArray:
        rates, missing_count = list_funding_rates(candles, history.funding, default_pct / 100)
        if missing_count:
            self.notes.append(
                f"{candles.market} has no recorded funding for {missing_count:,} of "
                f"{len(rates):,} hours: {default_pct:g}% an hour is assumed."
            )
        return rates

    def find_open_ms(self, time_ms: int) -> int:
        """Return the open time of the bar that contains `time_ms`."""
        return int(self.time_ms[self.time_ms.searchsorted(time_ms, "right") - 1])

    def get_close_ms(self, index: int) -> int:
        return int(self.time_ms[index]) + self.interval_ms
