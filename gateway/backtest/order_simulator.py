"""Fills one market's orders from its candles, and applies funding, liquidation and exit rules.

Within a bar the order is: the open, the adverse extreme, the favourable extreme, and the automatic
exits at the close.
"""

from bisect import bisect_left, bisect_right
from decimal import Decimal

import numpy as np

from gateway.backtest.bar_search import (
    BEFORE_CLOSE_MS,
    MonitoredTrade,
    find_automatic_exit_bar,
    find_touch_bar,
)
from gateway.backtest.simulated_account import SimulatedAccount
from gateway.backtest.timeline import MarketBars
from gateway.common.clock import DAY_MS
from gateway.common.decimals import convert_float
from gateway.execution import exit_rules
from gateway.execution.exit_rules import TradeExitState
from gateway.execution.order_client import get_targets
from gateway.execution.position_sizing import EntryIntent
from gateway.model.events import Funded
from gateway.model.order import Order
from gateway.model.policy import Exits
from gateway.model.position import Position
from gateway.model.trade import Trade
from gateway.portfolio.margin import get_held_margin, get_liquidation_px


class OrderSimulator:
    """`index` is the current bar among the market's own, and `stop` follows the last."""

    def __init__(
        self,
        account: SimulatedAccount,
        bars: MarketBars,
        index: int,
        stop: int,
        exits: Exits | None = None,
    ) -> None:
        self._account, self.bars, self.index, self._stop = account, bars, index, stop
        self._candles, self._market = bars.candles, bars.instrument
        self._policy_exits = exit_rules.get_enabled_settings(account.policy.exits)
        self._own_exits = exit_rules.get_explicit_settings(exits)
        self._exit_states: dict[str, TradeExitState] = {}
        self._expiry_times_ms: dict[str, int] = {}  # of the resting entries, by trade
        self.last_exit_ms: int | None = None
        self._payment_count = 0  # funding payments up to here are booked
        # A price strictly between these two reaches no order and no liquidation.
        self._lower_px, self._upper_px = -np.inf, np.inf
        self._review_index = stop  # when resting entries and liquidation are next checked

    def _get_position(self) -> Position | None:
        return self._account.positions.get(self._market.name)

    def get_booked_funding_usd(self) -> float:
        return self.bars.funding_paid_usd[self._payment_count]

    def book_funding(self) -> None:
        """Book the payments that are due. Those of the current UTC day are one separate event."""
        account, times_ms = self._account, self.bars.funding_times_ms
        due_count = bisect_right(times_ms, account.now_ms, self._payment_count)
        size = account.state.account.positions.get(self._market.name)
        if size and due_count > self._payment_count:
            paid_usd, day_start_ms = self.bars.funding_paid_usd, account.now_ms // DAY_MS * DAY_MS
            start = self._payment_count
            for stop in (bisect_left(times_ms, day_start_ms, start, due_count), due_count):
                if stop > start:
                    usd = round(size * convert_float(paid_usd[start] - paid_usd[stop]), 6)
                    account.apply_event(Funded("", times_ms[stop - 1], self._market.name, usd))
                start = stop
        self._payment_count = due_count

    def process_open(self) -> None:
        """Process expiries and a gap."""
        index, open_px = self.index, self._candles.open[self.index]
        if index >= self._review_index:
            is_closed = self._account.is_entry_window_closed(self._market.name)
            self.cancel_entries(expired_only=not is_closed)
            self._update_bounds()
        if not self._lower_px < open_px < self._upper_px:
            self._process_prices(convert_float(open_px), convert_float(open_px), is_gap=True)

    def open_trade(self, intent: EntryIntent, expiry_ms: int | None) -> None:
        """Enter at the current bar's open. An entry that rests is cancelled at `expiry_ms`."""
        trade = self._account.open_trade(intent, convert_float(self._candles.open[self.index]))
        if trade is None:
            return
        if trade.entry and expiry_ms:
            self._expiry_times_ms[trade.id] = expiry_ms
        if self._policy_exits or self._own_exits:
            self._exit_states[trade.id] = TradeExitState(
                trade.id,
                trade.agent,
                trade.market,
                trade.opened_ms,
                own_exits=self._own_exits,
                policy_exits=self._policy_exits,
            )
        self._update_bounds()

    def process_range(self) -> None:
        """Process the rest of the bar. The account's clock is `BEFORE_CLOSE_MS` before its end."""
        candles, index = self._candles, self.index
        low, high = candles.low[index], candles.high[index]
        if low <= self._lower_px or high >= self._upper_px:
            self._process_prices(convert_float(low), convert_float(high), is_gap=False)
        if self._exit_states:
            self._run_automatic_exits()

    def _process_prices(self, low: Decimal, high: Decimal, *, is_gap: bool) -> None:
        """A gap fills stops and targets at its price. Otherwise they fill at their levels."""
        if (position := self._get_position()) is None:
            return
        side = position.side
        adverse_px, favourable_px = (low, high) if side > 0 else (high, low)
        filled_now = self._fill_entries(position, adverse_px) if self._expiry_times_ms else []
        trades = [trade for trade in position.trades.values() if trade.lots]
        for trade in sorted(trades, key=lambda trade: -side * trade.loosest_px):
            if side * (adverse_px - trade.loosest_px) <= 0:
                price = adverse_px if is_gap else trade.loosest_px
                if self._liquidate(position, price, is_gap=is_gap):
                    break
                self._close_trade(trade, price, "stop")
        self._liquidate(position, adverse_px, is_gap=is_gap)
        for trade in trades:
            # The favourable price may have come before a resting entry filled.
            for target in get_targets(position, trade) if trade.id not in filled_now else ():
                if trade.lots and side * (favourable_px - target.level) >= 0:
                    price = favourable_px if is_gap else target.level
                    self._close_trade(trade, price, "target", target)
        self._update_bounds()

    def _fill_entries(self, position: Position, adverse_px: Decimal) -> list[str]:
        """A resting entry fills at its own price, once the market has traded through it."""
        filled = []
        for trade in position.get_open_trades(list(self._expiry_times_ms)):
            entry = position.get_entry(trade)
            if entry and trade.side * (entry.price - adverse_px) > 0:
                self._account.fill_resting_entry(self._market, entry)
                del self._expiry_times_ms[trade.id]
                filled.append(trade.id)
        return filled

    def _compute_liquidation_px(self, position: Position, reference_px: Decimal) -> Decimal | None:
        if not position.held:
            return None
        state = self._account.state
        margin = get_held_margin(
            state, self._market, position.side, state.account.leverage[position.market]
        )
        return get_liquidation_px(self._market, position.side, margin, reference_px)

    def _liquidate(self, position: Position, reached_px: Decimal, *, is_gap: bool) -> bool:
        """Liquidate if `reached_px` is past the liquidation price. Only the margin is lost."""
        side, liquidation_px = position.side, self._compute_liquidation_px(position, reached_px)
        if liquidation_px is None or side * (reached_px - liquidation_px) > 0:
            return False
        account, market = self._account, self._market
        margin = get_held_margin(
            account.state, market, side, account.state.account.leverage[market.name]
        )
        bankruptcy_px = round(-side * margin.raw_usd / margin.size, 10)
        price = account.add_slippage(market, -side, reached_px if is_gap else liquidation_px)
        is_bankrupt = side * (price - bankruptcy_px) <= 0
        self.cancel_entries()
        for trade in list(position.trades.values()):
            fill_px = bankruptcy_px if is_bankrupt else price
            account.close_trade(market, trade, fill_px, "liquidation", has_fee=not is_bankrupt)
        self._exit_states.clear()
        self.last_exit_ms = account.now_ms
        return True

    def _close_trade(
        self, trade: Trade, price: Decimal, reason: str, order: Order | None = None
    ) -> None:
        account = self._account
        fill_px = account.add_slippage(self._market, -trade.side, price)
        account.close_trade(self._market, trade, fill_px, reason, order)
        if not trade.lots:
            self._exit_states.pop(trade.id, None)
            self.last_exit_ms = account.now_ms

    def close_position(self, price: Decimal, reason: str) -> None:
        self.cancel_entries()
        if position := self._get_position():
            for trade in list(position.trades.values()):
                self._close_trade(trade, price, reason)
        self._update_bounds()

    def cancel_entries(self, *, expired_only: bool = False) -> None:
        if not self._expiry_times_ms or (position := self._get_position()) is None:
            return
        for trade in position.get_open_trades(list(self._expiry_times_ms)):
            is_due = not expired_only or self._expiry_times_ms[trade.id] <= self._account.now_ms
            if is_due and (entry := position.get_entry(trade)):
                self._account.cancel_entry(position, entry)
                del self._expiry_times_ms[trade.id]
                self._exit_states.pop(trade.id, None)

    def _list_monitored_trades(self, position: Position) -> list[MonitoredTrade]:
        states = self._exit_states
        return [
            MonitoredTrade(trade, states[key], exit_rules.get_effective_exits(states[key]))
            for key, trade in position.trades.items()
            if trade.lots
        ]

    def _run_automatic_exits(self) -> None:
        """The rules run at the close, so that a bar's best price cannot move a stop inside it."""
        if (position := self._get_position()) is None:
            return
        account, candles, index = self._account, self._candles, self.index
        close_px, close_ms = convert_float(candles.close[index]), account.now_ms + BEFORE_CLOSE_MS
        best_px = convert_float((candles.high if position.side > 0 else candles.low)[index])
        account.set_mark(position.market, close_px)
        for trade, state, exits in self._list_monitored_trades(position):
            has_filled_inside = trade.filled_ms == account.now_ms
            exit_rules.observe_best_px(
                state, trade, close_px if has_filled_inside else best_px, close_ms
            )
            if due := exit_rules.find_due_exit(exits, state, trade, close_px, close_ms):
                if due.stop_px is None:
                    self._close_trade(trade, close_px, due.reason)
                else:
                    account.tighten_stop(self._market, trade, round(due.stop_px, 12))
                self._update_bounds()

    def _update_bounds(self) -> None:
        self._lower_px, self._upper_px, self._review_index = -np.inf, np.inf, self._stop
        if (position := self._get_position()) is None:
            return
        side, trades = position.side, position.trades.values()
        adverse = [trade.loosest_px if trade.lots else trade.limit_px for trade in trades]
        targets = [
            order.level for trade in trades if trade.lots for order in get_targets(position, trade)
        ]
        review_times_ms = list(self._expiry_times_ms.values())
        if review_times_ms and self._account.has_schedule:
            review_times_ms.append(self._account.now_ms)  # a closed window cancels resting entries
        nearest_px = max(adverse) if side > 0 else min(adverse)
        if (liquidation_px := self._compute_liquidation_px(position, nearest_px)) is not None:
            adverse.append(liquidation_px)
            # Funding moves the liquidation price by under twice the amount paid per unit.
            turnover_usd = self.bars.funding_turnover_usd
            margin_usd = max(0, float(side * (nearest_px - liquidation_px)) / 2)
            count = bisect_right(turnover_usd, turnover_usd[self._payment_count] + margin_usd)
            review_times_ms += self.bars.funding_times_ms[count - 1 : count]
        lower, upper = (adverse, targets) if side > 0 else (targets, adverse)
        self._lower_px = float(max(lower, default=-np.inf))
        self._upper_px = float(min(upper, default=np.inf))
        if review_times_ms:
            self._review_index = int(self._candles.time_ms.searchsorted(min(review_times_ms)))

    def find_order_bar(self, start: int, stop: int) -> int:
        """Return the first bar from `start` on which an order or a rule can act, or else `stop`."""
        if (position := self._get_position()) is None:
            return stop
        stop = min(stop, max(start, self._review_index))
        stop = find_touch_bar(self._candles, start, stop, self._lower_px, self._upper_px)
        if not self._exit_states:
            return stop
        trades = self._list_monitored_trades(position)
        return find_automatic_exit_bar(self._candles, start, stop, trades)
