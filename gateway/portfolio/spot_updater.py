"""The reducer's part for spot pairs and outcomes: orders, holdings and their realised PnL."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from gateway.common.clock import DAY_MS
from gateway.common.decimals import ZERO
from gateway.model.account import CLOCK_SLACK_MS, Account
from gateway.model.changes import Changes
from gateway.model.events import Ended, Filled, Reduced, Report, Result, SpotFill
from gateway.model.holding import Holding, SpotPosition, SpotStop
from gateway.model.instrument import is_spot_coin
from gateway.model.order import Order, Status
from gateway.model.risk_math import Costs
from gateway.model.trade import Trade
from gateway.portfolio.order_state_machine import OrderEvent, apply_transition
from gateway.portfolio.position_updater import get_trade_pnl_usd, store_finished_order

NO_COSTS = Costs(ZERO, ZERO)


def create_spot_trade(
    trade_id: str, market: str, agent: str, size: Decimal, price: Decimal, now_ms: int
) -> Trade:
    """Its stop level is 0, so its planned risk is its whole cost."""
    return Trade(trade_id, market, agent, 1, price, ZERO, ZERO, NO_COSTS, now_ms, size)


def has_spot_changes(account: Account, changes: Changes) -> bool:
    return bool(account.spot_positions) or any(
        is_spot_coin(trade.market) for trade in changes.trades
    )


class SpotUpdater(Struct):
    account: Account
    now_ms: int
    results: list[Result]

    def apply_changes(self, changes: Changes) -> Changes:
        """Apply the changes to spot and outcome markets, and return the others."""
        positions = self.account.spot_positions
        for trade in changes.trades:
            if is_spot_coin(trade.market):
                self._add_buy(trade)
        for listing in changes.spot_listings:
            if listing.market:
                positions[listing.market.name].listing = listing
        for order in changes.orders:
            if is_spot_coin(order.market):
                self.account.orders_made += 1
                self.account.finished.pop(order.cloid, None)
                positions[order.market].orders[order.cloid] = order
        for market, cloid in changes.cancel:
            if market in positions and (cancelled := positions[market].orders.get(cloid)):
                cancelled.cancel_requested_ms = cancelled.cancel_requested_ms or self.now_ms
        for market, holding_id in changes.close:
            for holding in positions[market].holdings.values() if market in positions else ():
                if holding.id == holding_id:
                    holding.close_cause, holding.failures = "guardian", 0
        for stop in changes.spot_stops:
            self._apply_stop(stop)
        return replace(
            changes,
            trades=[trade for trade in changes.trades if not is_spot_coin(trade.market)],
            orders=[order for order in changes.orders if not is_spot_coin(order.market)],
            cancel=[key for key in changes.cancel if not is_spot_coin(key[0])],
            close=[key for key in changes.close if not is_spot_coin(key[0])],
        )

    def _get_position(self, market: str, price: Decimal) -> SpotPosition:
        return self.account.spot_positions.setdefault(market, SpotPosition(market, price))

    def _open_holding(self, position: SpotPosition, agent: str, trade_id: str) -> Holding:
        """Return the holding of `agent`. Dust joins the trade `trade_id`."""
        holding = position.holdings.setdefault(
            agent, Holding(trade_id, position.market, agent, self.now_ms)
        )
        if holding.is_dust:
            holding.id, holding.opened_ms, holding.trace = trade_id, self.now_ms, None
            holding.is_dust = False
        return holding

    def _add_buy(self, trade: Trade) -> None:
        position = self._get_position(trade.market, trade.limit_px)
        holding = self._open_holding(position, trade.agent, trade.id)
        holding.trace, holding.close_cause = holding.trace or trade.trace, None
        self.account.trades_made += 1
        for usage in self.account.get_usages(trade.agent):
            usage.count_entry(self.now_ms)

    def _apply_stop(self, stop: SpotStop) -> None:
        holding = self.account.spot_positions[stop.market].holdings[stop.agent]
        if stop.is_triggered:
            holding.stop_px, holding.close_cause, holding.failures = None, "stop", 0
        else:
            holding.stop_px = max(stop.price, holding.stop_px or ZERO)

    def apply_report(self, order: Order, report: Report) -> None:
        position = self.account.spot_positions[order.market]
        if report.status is Status.UNKNOWN:
            apply_transition(order, OrderEvent.TIMED_OUT)
        elif report.status is Status.ENDED:
            if apply_transition(order, OrderEvent.ENDED):
                order.changed_ms, order.error = self.now_ms, report.error
                if report.error and order.side < 0:
                    holding = position.holdings[order.agent]
                    holding.failures, holding.failed_ms = holding.failures + 1, self.now_ms
            if report.final_size is not None:
                max_size = order.size if order.final_size is None else order.final_size
                order.final_size = min(max_size, report.final_size)
        elif not order.is_immediate and apply_transition(order, OrderEvent.ACCEPTED):
            order.changed_ms = self.now_ms
        self._remove_finished(position, order)

    def apply_fill(self, fill: Filled, details: SpotFill) -> None:
        position = self._get_position(fill.market, fill.price)
        position.last_px, position.lot = fill.price, details.lot or position.lot
        order = self.account.get_order(fill.market, fill.cloid) if fill.cloid else None
        if order:
            order.booked, order.changed_ms = order.booked + fill.size, self.now_ms
            if order.booked >= order.size:
                apply_transition(order, OrderEvent.ENDED)
                order.final_size = order.booked
        if fill.side > 0 and details.agent:
            trade_id = (order and order.trade) or f"T{self.account.trades_made + 1}"
            self.account.trades_made += order is None
            self._book_buy(self._open_holding(position, details.agent, trade_id), fill, details)
            position.bought_ms = max(position.bought_ms, fill.time_ms)
        else:
            unassigned_size = details.held_size
            for holding in position.holdings.values():
                size = min(unassigned_size, holding.size)
                if size and details.agent in (None, holding.agent):
                    unassigned_size -= size
                    self._book_sale(holding, size, fill, details, order)
        self._remove_finished(position, order)

    def _book_buy(self, holding: Holding, fill: Filled, details: SpotFill) -> None:
        cost_usd = -details.get_cash_change_usd(fill)
        self.account.cash_usd -= cost_usd
        holding.size += fill.size - details.fee_size
        holding.cost_usd += cost_usd
        holding.fees_usd += fill.fee_usd

    def _book_sale(
        self, holding: Holding, size: Decimal, fill: Filled, details: SpotFill, order: Order | None
    ) -> None:
        cost_usd, entry_fees_usd = holding.cost_usd, holding.fees_usd
        if size < holding.size:
            cost_usd = round(cost_usd * size / holding.size, 10)
            entry_fees_usd = round(entry_fees_usd * size / holding.size, 10)
        proceeds_usd, exit_fee_usd = size * fill.price, fill.fee_usd * size / fill.size
        self.account.cash_usd += proceeds_usd - exit_fee_usd
        holding.size -= size
        holding.cost_usd -= cost_usd
        holding.fees_usd -= entry_fees_usd
        holding.failures = 0
        pnl_usd = round(proceeds_usd - exit_fee_usd - cost_usd, 10)
        self._book_pnl(holding.agent, pnl_usd, fill.time_ms)
        if holding.is_dust:
            return
        cause = "settlement" if details.is_settlement else "exit" if details.agent else "outside"
        if order and order.is_repair:
            cause = holding.close_cause or "guardian"
        self.results.append(
            Reduced(holding.id, holding.market, holding.agent, size, fill.price, pnl_usd, cause)
        )
        sold = holding.sold = holding.sold or create_spot_trade(
            holding.id, holding.market, holding.agent, ZERO, ZERO, holding.opened_ms
        )
        sold.filled += size
        sold.cost_usd += cost_usd - entry_fees_usd
        sold.entry_fees_usd += entry_fees_usd
        sold.proceeds_usd += proceeds_usd
        sold.exit_fees_usd += exit_fee_usd
        if not holding.size or holding.size < self.account.spot_positions[holding.market].lot:
            self._end_trade(holding, sold)

    def _end_trade(self, holding: Holding, sold: Trade) -> None:
        sold.limit_px = (sold.cost_usd + sold.entry_fees_usd) / sold.filled
        sold.trace = holding.trace
        self.results.append(Ended(sold, get_trade_pnl_usd(sold)))
        holding.sold, holding.is_dust = None, True
        if not self.account.spot_positions[holding.market].list_orders(holding.agent, 1):
            holding.stop_px = holding.close_cause = None

    def _book_pnl(self, agent: str, pnl_usd: Decimal, fill_ms: int) -> None:
        for usage in self.account.get_usages(agent):
            usage.add_day_pnl(pnl_usd, fill_ms, self.now_ms)
            if pnl_usd < 0:
                at_ms = min(self.now_ms, fill_ms + CLOCK_SLACK_MS)
                usage.losses.add_loss(at_ms, -round(pnl_usd, 8), self.account.loss_memory_ms)

    def _remove_finished(self, position: SpotPosition, order: Order | None) -> None:
        """Archive `order` if it is finished, and drop the holdings that are empty."""
        if order and order.is_finished and position.orders.pop(order.cloid, None):
            store_finished_order(self.account, order)
            if order.side > 0 and not order.booked:
                self._uncount_buy(order)
        for agent, holding in list(position.holdings.items()):
            if not holding.size and not position.list_orders(agent):
                del position.holdings[agent]
        if not position.holdings:
            del self.account.spot_positions[position.market]

    def _uncount_buy(self, order: Order) -> None:
        """A buy that never filled does not count towards `max_trades_per_day` on its own day."""
        for usage in self.account.get_usages(order.agent):
            usage.day_trades -= order.placed_ms // DAY_MS == usage.day
