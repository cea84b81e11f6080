"""A freqtrade strategy that buys once, trails its stop on the exchange, and sells at 3200."""

from freqtrade.persistence import Trade
from freqtrade.strategy import IStrategy


class Trailing(IStrategy):
    timeframe = "1m"
    stoploss = -0.02
    trailing_stop = True

    def populate_indicators(self, dataframe, metadata):
        return dataframe

    def populate_entry_trend(self, dataframe, metadata):
        return dataframe.assign(enter_long=1)

    def populate_exit_trend(self, dataframe, metadata):
        return dataframe

    def confirm_trade_entry(self, *args, **kwargs):
        return not Trade.get_trades_proxy()

    def custom_exit(self, pair, trade, current_time, current_rate, current_profit, **kwargs):
        return "target" if current_rate > 3199 else None
