"""Replays signals on a `SimulatedAccount`, with the paper exchange's fills and no order engine.

A signal's orders never race, so nothing needs signing, serialising or reconciling. An event whose
outcome depends on more of the exchange raises `UnsupportedEventError`, and the replay starts again
on `BacktestEnvironment`. Both give the same result.
"""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple, cast

from gateway.backtest.inputs import BacktestSettings
from gateway.backtest.replay_environment import ReplayEnvironment
from gateway.backtest.simulated_account import SimulatedAccount
from gateway.common.clock import HOUR_MS
from gateway.common.decimals import ZERO
from gateway.marketdata.history import ReplaySeries
from gateway.model.events import Funded, Valued
from gateway.model.instrument import MIN_ORDER_USD, Market, is_spot_coin
from gateway.model.order import Order, Role, Status
from gateway.model.policy import Policy
from gateway.model.position import Position
from gateway.model.request import Request
from gateway.model.risk_math import get_min_stop_size
from gateway.oms.results import OrderResult
from gateway.paper.faults import Unknowns
from gateway.paper.limits import NO_LIMITS
from gateway.paper.listings import STARTING_PRICES
from gateway.paper.market_controls import MarketControls
from gateway.paper.order_entry import MAX_PRICE_DISTANCE
from gateway.paper.records import MICRO_USD, format_decimal
from gateway.paper.state import ExchangeState
from gateway.portfolio.limits import get_drawdown_pct
from gateway.portfolio.margin import get_held_margin, get_liquidation_px
from gateway.risk.decision import Decision
lazy from gateway.oms.engine import OrderEngine

_INFINITY = Decimal("Infinity")


class UnsupportedEventError(Exception):
    """Only the order engine and the paper exchange can simulate what the message names."""


class _WorkingOrders(NamedTuple):
    """The orders of one market that a price move can reach, and the range that reaches none."""

    orders: list[Order]
    inert_range: tuple[Decimal, Decimal]


class SignalEnvironment(ReplayEnvironment):
    """It is also its own `engine`, with the methods that an `OrderClient` calls."""

    def __init__(
        self, policy: Policy, series: Sequence[ReplaySeries], balance_usd: Decimal, start_ms: int
    ) -> None:
        if policy.margin_mode == "cross":
            raise UnsupportedEventError("cross margin")
        if any(is_spot_coin(bars.market) or "/" in bars.market for bars in series):
            raise UnsupportedEventError("a spot market")
        exchange = MarketControls(lambda: 0, ExchangeState(0, 0, Unknowns(), NO_LIMITS))
        exchange.relist(STARTING_PRICES)
        super().__init__(exchange, series, start_ms)
        settings = BacktestSettings(balance_usd=balance_usd)
        self._account = account = SimulatedAccount(policy, settings, (), start_ms)
        self.policy, self.policy_version, self.state = policy, "", account.state
        self.state.markets, self.preview_decision = self.markets, account.preview_decision
        self.engine = cast("OrderEngine", self)
        self._books = exchange.state.books
        self._working: dict[str, _WorkingOrders] = {}  # by market, until its position changes

    def clock(self) -> int:
        return self._account.now_ms

    def get_equity_usd(self) -> Decimal:
        return self.state.get_equity_usd()

    async def wait_until(self, predicate: Callable[[], object], timeout_seconds: float) -> None:
        """Every request has settled by the time that it returns."""

    async def wait_until_idle(self) -> None:
        pass

    async def submit_entry(self, request: Request, decision: Decision | None) -> OrderResult:
        return self._execute_decision(decision or self.preview_decision(request))

    async def submit(self, request: Request) -> OrderResult:
        return self._execute_decision(self.preview_decision(request))

    def _execute_decision(self, decision: Decision) -> OrderResult:
        """`decision` is a bracket, a stop move, a market close, or cancels of entries."""
        if decision.refusal:
            return OrderResult(refusal=decision.refusal)
        account = self._account
        for entry in decision.cancelled.values():
            self._cancel_entry(entry)
        if order := decision.placed.get(0):
            mark = self.prices[order.market]
            self._working.pop(order.market, None)
            if order.role is Role.STOP:
                account.replace_stop(
                    self.positions[order.market].trades[order.trade or ""], decision
                )
                return OrderResult()
            order.size = Decimal(format_decimal(order.size))  # as the exchange reports it
            account.place_orders(decision)
            position = self.positions[order.market]
            if order.is_immediate:
                self._fill_taker_order(position, order, order.size, mark)
                account.end_obsolete_orders(position)
            elif not 0 < order.side * (mark - order.price) <= mark * MAX_PRICE_DISTANCE:
                raise UnsupportedEventError("a limit entry that does not rest")
            else:
                self._check_notional(position, mark)
        return OrderResult(trades=[trade.id for trade in decision.changes.trades])

    def _check_notional(self, position: Position, price: Decimal) -> None:
        if position.exposure * price >= self._books[position.market].level_usd:
            raise UnsupportedEventError("a position larger than a level of the order book")

    def _cancel_entry(self, entry: Order) -> None:
        self._working.pop(entry.market, None)
        self._account.cancel_entry(self.positions[entry.market], entry)

    def _fill_taker_order(
        self, position: Position, order: Order, size: Decimal, mark: Decimal
    ) -> None:
        book = self._books[order.market]
        price = book.get_touch_price(order.side > 0, mark)
        self._check_notional(position, price)
        if order.side * (price - order.price) > 0:
            raise UnsupportedEventError("a fill past the order's limit price")
        if order.role is not Role.ENTRY:
            size = min(size, position.held)
            if size * mark < MIN_ORDER_USD and size < position.held:
                if order.role is not Role.TARGET:
                    raise UnsupportedEventError("a stop under the minimum order value")
                self._account.end_orders([order])  # the exchange rejects it
                return
            for entry in _list_resting_entries(position):
                if entry.side * (entry.price - price) >= 0:  # self-trade prevention
                    self._cancel_entry(entry)
        fee_rate = self.state.get_taker_fee(book.market)
        self.trades += self._account.fill_order(order, size, price, fee_rate)

    def _compute_liquidation_px(self, position: Position) -> Decimal:
        if not position.held:
            return ZERO if position.side > 0 else _INFINITY
        market, side = self._books[position.market].market, position.side
        margin = get_held_margin(self.state, market, side, self.state.account.leverage[market.name])
        return get_liquidation_px(market, side, margin, self.prices[market.name])

    def _check_liquidation(self, position: Position, mark: Decimal) -> None:
        if position.side * (mark - self._compute_liquidation_px(position)) <= 0:
            raise UnsupportedEventError("a liquidation")

    def _get_working_orders(self, position: Position) -> _WorkingOrders:
        if working := self._working.get(position.market):
            return working
        orders, adverse = [], [self._compute_liquidation_px(position)]
        favourable: list[Decimal] = []
        for order in position.orders.values():
            if order.role is Role.ENTRY or position.trades[order.trade or ""].lots:
                (favourable if order.role is Role.TARGET else adverse).append(order.level)
                orders.append(order)
            elif order.role is Role.STOP:  # the move that fills its entry can reach it
                orders.append(order)
        lower, upper = (adverse, favourable) if position.side > 0 else (favourable, adverse)
        inert_range = max(lower, default=ZERO), min(upper, default=_INFINITY)
        working = self._working[position.market] = _WorkingOrders(orders, inert_range)
        return working

    def get_inert_range(self, market: str) -> tuple[Decimal, Decimal]:
        return self._get_working_orders(self.positions[market]).inert_range

    def _fill_reached_orders(self, name: str, price: Decimal, *, gaps: bool) -> bool:
        """Fill the orders that a move to `price` reaches. Return True if there were any."""
        if (position := self.positions.get(name)) is None:
            return False
        orders, (low, high) = self._get_working_orders(position)
        if low < price < high:
            return False
        account, market = self._account, self._books[name].market
        reached = [order for order in orders if _is_reached(order, price)]
        reached.sort(key=lambda order: _get_fill_rank(order, gaps=gaps))
        # The stop monitor resizes orders between two moves, never during one.
        for order, size in [
            (order, _get_working_size(market, position, order)) for order in reached
        ]:
            if order.status is Status.ENDED:
                continue
            if order.role is Role.ENTRY:
                self._check_liquidation(position, price if gaps else order.price)
                account.fill_resting_entry(market, order)
                continue
            mark = price if gaps else order.level
            self._check_liquidation(position, mark)
            self._fill_taker_order(position, order, size, mark)
            if not position.held:
                account.end_obsolete_orders(position)
        account.end_obsolete_orders(position)
        self._check_liquidation(position, price)
        self._working.pop(name, None)
        return bool(reached)

    async def move_price(self, market: str, price: Decimal, *, gaps: bool) -> None:
        has_fills = self._fill_reached_orders(market, price, gaps=gaps)
        self.prices[market] = price
        self._publish_quotes([market])
        if has_fills:
            self._value_account()

    async def advance_to(self, at_ms: int, *more_markets: str) -> None:
        account, markets = self._account, self._list_open_markets()
        self._accrue_funding(at_ms)
        account.now_ms = self.state.runtime.confirmed_ms = max(account.now_ms, at_ms)
        for market in markets:  # a stop may have been moved to the mark
            self._fill_reached_orders(market, self.prices[market], gaps=True)
        for market, accrued_usd in self._accrued_funding_usd.items():
            if size := self.state.account.positions.get(market):
                price = self.prices[market]
                paid_usd = (size * price * (accrued_usd / price)).quantize(MICRO_USD)
                account.apply_event(Funded("", at_ms - at_ms % HOUR_MS, market, -paid_usd))
                self._working.pop(market, None)
        self._accrued_funding_usd.clear()
        self._publish_quotes([*markets, *more_markets])
        if account.has_schedule:
            self._cancel_entries(account.is_entry_window_closed)
        self._value_account()

    def _cancel_entries(self, is_due: Callable[[str], bool]) -> None:
        for market, position in list(self.positions.items()):
            if position.pending and is_due(market):
                for entry in _list_resting_entries(position):
                    self._cancel_entry(entry)

    async def refresh_account(self) -> None:
        self._value_account()

    def _value_account(self) -> None:
        account, equity_usd = self.state.account, self.state.get_equity_usd()
        drawdown_pct = get_drawdown_pct(account.peak_usd, equity_usd)
        locks = drawdown_pct >= self.policy.max_drawdown_pct and not account.locked
        if locks or equity_usd > account.peak_usd or drawdown_pct > account.deepest_drawdown_pct:
            self._account.apply_event(Valued(equity_usd, locks=locks))
        if locks:
            self.locked_ms = self.clock()
            self._cancel_entries(lambda market: True)


def _list_resting_entries(position: Position) -> list[Order]:
    if not position.pending:
        return []
    return list(filter(None, map(position.get_entry, position.trades.values())))


def _is_reached(order: Order, price: Decimal) -> bool:
    """A resting entry fills once the market has traded through its price."""
    if order.role is Role.ENTRY:
        return order.side * (order.price - price) > 0
    direction = order.side if order.role is Role.STOP else -order.side
    return direction * (price - order.level) >= 0


def _get_fill_rank(order: Order, *, gaps: bool) -> tuple[bool, Decimal, bool]:
    """Orders fill in the order in which the price passes them. In a gap, entries fill first."""
    is_entry = order.role is Role.ENTRY
    direction = order.side if order.role is Role.STOP else -order.side
    return gaps and not is_entry, direction * order.level, is_entry


def _get_working_size(market: Market, position: Position, order: Order) -> Decimal:
    """Return the size of `order` once the stop monitor has fitted it to what its trade holds."""
    held = position.trades[order.trade or ""].held
    if not held:
        return order.size
    size = max(held, get_min_stop_size(market, order.level))
    return size if order.role is Role.STOP else min(order.size, size)
