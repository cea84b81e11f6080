"""An account that changes only through the gateway's sizing, decision function and reducer.

It stands in for the order engine and the exchange: a decision is applied at once, and the caller
says when and at which price an order fills.
"""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, cast

from msgspec import Struct

from gateway.backtest.inputs import BacktestSettings
from gateway.common.decimals import ZERO
from gateway.execution import position_sizing
from gateway.execution.order_client import OrderClient, build_trigger_order
from gateway.execution.position_sizing import EntryIntent
from gateway.model import events
from gateway.model.account import Leverage, State
from gateway.model.changes import Changes
from gateway.model.depth import ImpactPrices
from gateway.model.instrument import Market, Markets, Quote
from gateway.model.order import Order, Role, Status
from gateway.model.policy import Policy
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal
from gateway.model.request import Caller, Request
from gateway.model.trade import Trade
from gateway.portfolio.margin import get_margin_top_up_usd
from gateway.portfolio.reducer import Reducer
from gateway.protocol.actions import PlaceOrders
from gateway.reports.trades import ClosedTrade, build_closed_trade
from gateway.risk.checks.schedule import find_closed_window, has_schedule
from gateway.risk.decision import Decision
from gateway.risk.engine import decide_request

if TYPE_CHECKING:
    from gateway.oms.engine import OrderEngine

CHANNEL = "backtest"
_MICRO_USD = Decimal("1e-6")


class RefusalCount(Struct):
    count: int
    first_time_ms: int
    first_detail: str


class TradeRecord(Struct, gc=False):
    trade: ClosedTrade
    target_px: Decimal | None
    exit_reason: str


class SimulatedAccount:
    def __init__(
        self, policy: Policy, settings: BacktestSettings, instruments: Iterable[Market], now_ms: int
    ) -> None:
        self.policy, self.policy_version, self.now_ms = policy, "", now_ms
        self.state = State(Markets(instruments))
        self.positions = self.state.account.own_positions
        self.state.runtime.unreconciled_reason = None
        self.state.runtime.taker_fee = settings.taker_fee_pct / 100
        self._maker_fee, self._slippage = settings.maker_fee_pct / 100, settings.slippage_pct / 100
        caller = Caller(CHANNEL, policy, "")
        # Sizing uses only the engine's `policy`, `state`, `clock` and `preview_decision`.
        engine = cast("OrderEngine", self)
        self.client = OrderClient(engine, caller.name, lambda name: caller, CHANNEL)
        self.trades: list[TradeRecord] = []
        self.refusals: dict[str, RefusalCount] = {}
        self.size_limits: Counter[str] = Counter()  # entries that a limit made smaller, by code
        self.has_added_targets = False
        self.has_schedule = has_schedule(self.policy)
        balance_usd = settings.balance_usd
        self.apply_event(events.Rebased(CHANNEL, "standard", balance_usd, balance_usd, {}))

    def clock(self) -> int:
        return self.now_ms

    def preview_decision(self, request: Request) -> Decision:
        return decide_request(self.policy, self.state, request, self.now_ms)

    def apply_event(self, event: events.Event) -> list[events.Result]:
        reducer = Reducer(self.state.account, self.now_ms)
        reducer.apply_event(event)
        return reducer.results

    def set_mark(self, market: str, mark: Decimal) -> None:
        self.state.markets.quotes[market] = Quote(mark, mark, self.now_ms)

    def add_slippage(self, market: Market, side: int, price: Decimal) -> Decimal:
        """Return the fill price of a market order on `side`."""
        slipped_px = price + side * price * self._slippage
        return market.round_price(slipped_px, up=side > 0) or slipped_px

    def is_entry_window_closed(self, market: str) -> bool:
        policy = self.policy
        return find_closed_window(policy, policy, self.state, market, self.now_ms) is not None

    def record_refusal(self, refusal: Refusal) -> None:
        if refusal.code not in self.refusals:
            self.refusals[refusal.code.value] = RefusalCount(0, self.now_ms, refusal.detail)
        self.refusals[refusal.code].count += 1

    def open_trade(self, intent: EntryIntent, mark: Decimal) -> Trade | None:
        """Size and check `intent` as the `open_trade` operation does. Return None if refused."""
        market, state, now_ms = intent.market, self.state, self.now_ms
        if state.account.locked and Code.DRAWDOWN_LOCKOUT in self.refusals:
            self.refusals[Code.DRAWDOWN_LOCKOUT].count += 1  # no owner unlocks a backtest
            return None
        fill_px = self.add_slippage(market, intent.side, mark)
        state.runtime.confirmed_ms = now_ms
        state.markets.quotes[market.name] = Quote(
            mark, mark + intent.side * mark * self._slippage, now_ms
        )
        # Candles have no order book, so depth does not limit the size of an entry.
        state.markets.impact_prices[market.name] = ImpactPrices(mark, mark, mark, now_ms)
        if intent.target_px is None:
            intent = position_sizing.add_required_target(self.client, intent)
            self.has_added_targets |= intent.target_px is not None
        sizing = position_sizing.evaluate_entry(self.client, intent)
        decision = sizing.decision
        if sizing.refusal:
            self.record_refusal(sizing.refusal)
            return None
        entry, trade = decision.placed[0], decision.changes.trades[0]
        if entry.is_immediate and entry.side * (fill_px - entry.price) > 0:
            detail = f"slippage moves the fill to {fill_px}, past the limit price of {entry.price}"
            self.record_refusal(Refusal(Code.ENTRY_DEVIATION, detail))
            return None
        if sizing.limited_by:
            self.size_limits[sizing.limited_by.value] += 1
        self.place_orders(decision)
        if entry.is_immediate:
            self.fill_order(entry, entry.size, fill_px, state.get_taker_fee(market))
        return trade

    def place_orders(self, decision: Decision) -> None:
        """Set the leverage that `decision` needs, and book its orders as acknowledged."""
        for name, action in decision.leverage_first.items():
            leverage = Leverage(action.leverage, action.is_cross)
            if top_up_usd := get_margin_top_up_usd(self.state, name, leverage):
                changes = Changes(margin_removed_usd={name: -top_up_usd})
                self.apply_event(events.Maintained([], changes))
            self.apply_event(events.LeverageSet(name, leverage))
            self.state.runtime.leverage_known.add(name)
        for order in decision.changes.orders:
            if not order.is_immediate:
                order.status = Status.DORMANT if order.parent else Status.OPEN
        self.apply_event(events.Decided(CHANNEL, None, "", decision.changes))

    def fill_order(
        self, order: Order, size: Decimal, price: Decimal, fee_rate: Decimal
    ) -> list[ClosedTrade]:
        """Return the trades that the fill closed."""
        now_ms, fee_usd = self.now_ms, (size * price * fee_rate).quantize(_MICRO_USD)
        fill = events.Filled(
            "", now_ms, order.market, order.side, size, price, fee_usd, ZERO, order.cloid
        )
        return [
            build_closed_trade(result, now_ms)
            for result in self.apply_event(fill)
            if isinstance(result, events.Ended)
        ]

    def fill_resting_entry(self, market: Market, entry: Order) -> None:
        self.fill_order(entry, entry.size, entry.price, self._maker_fee * market.fee_scale)

    def cancel_entry(self, position: Position, entry: Order) -> None:
        self.end_orders([entry])
        self.end_obsolete_orders(position)

    def close_trade(
        self,
        market: Market,
        trade: Trade,
        price: Decimal,
        reason: str,
        order: Order | None = None,
        *,
        has_fee: bool = True,
    ) -> None:
        """Fill `order` at `price`. An exit that has no order is booked as a fill of the stop."""
        position = self.positions[market.name]
        size = min(trade.held, order.size) if order else trade.held
        order = order or next(
            child for child in position.get_orders(trade) if child.role is Role.STOP
        )
        fee_rate = self.state.get_taker_fee(market) if has_fee else ZERO
        for closed in self.fill_order(order, size, price, fee_rate):
            self.trades.append(TradeRecord(closed, trade.target_px, reason))
        self.end_obsolete_orders(position)

    def tighten_stop(self, market: Market, trade: Trade, stop_px: Decimal) -> None:
        order = build_trigger_order(market, trade.side, trade.exposure, stop_px, "sl")
        request = self.client.build_request(PlaceOrders([order], "na"), trade=trade.id)
        decision = self.preview_decision(request)
        if decision.refusal is None:
            self.replace_stop(trade, decision)

    def replace_stop(self, trade: Trade, decision: Decision) -> None:
        """Place the stop in `decision`, and end the earlier stops of `trade`."""
        orders = self.positions[trade.market].get_orders(trade)
        self.place_orders(decision)
        self.end_orders([order for order in orders if order.role is Role.STOP])

    def end_obsolete_orders(self, position: Position) -> None:
        orders = position.get_pending_orders()
        self.end_orders([order for order in orders if order.cancel_requested_ms])

    def end_orders(self, orders: list[Order]) -> None:
        reports = [
            events.Report(order.market, order.cloid, Status.ENDED, final_size=order.booked)
            for order in orders
        ]
        if reports:
            self.apply_event(events.Reported(reports))
