"""Builds wire-format orders and submits them to the order engine as one agent."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from gateway.common.decimals import ZERO
from gateway.model.changes import Changes
from gateway.model.events import Decided
from gateway.model.instrument import Market
from gateway.model.order import Order, Role, Status
from gateway.model.position import Position
from gateway.model.rejection import Code, Refusal, RejectedError, build_rejection
from gateway.model.request import Caller, Request, Trace
from gateway.model.trade import Trade
from gateway.protocol import actions
from gateway.risk.exit_orders import get_emergency_exit_price
lazy from gateway.oms.results import OrderResult
lazy from gateway.oms.tags import get_trace_tags

if TYPE_CHECKING:  # a backtest sizes entries without loading the OMS
    from gateway.oms.engine import OrderEngine

SETTLE_TIMEOUT_SECONDS = 2
# A stop or target move holds two of the exchange's order slots until the old order ends.
MAX_CONCURRENT_MOVES = 20
MAX_CLOSE_ATTEMPTS = 3  # A thin order book fills an exit only in part.


def build_limit_order(
    market: Market,
    side: int,
    size: Decimal,
    price: Decimal,
    tif: actions.TimeInForce,
    *,
    reduce_only: bool = False,
) -> actions.WireOrder:
    kind = actions.OrderKind(limit=actions.Limit(tif))
    return actions.WireOrder(
        market.asset,
        side > 0,
        actions.format_number(price),
        actions.format_number(size),
        reduce_only,
        kind,
    )


def build_trigger_order(
    market: Market, position_side: int, size: Decimal, level: Decimal, tpsl: Literal["tp", "sl"]
) -> actions.WireOrder:
    price = actions.format_number(level)
    kind = actions.OrderKind(trigger=actions.Trigger(True, price, tpsl))
    return actions.WireOrder(
        market.asset, position_side < 0, price, actions.format_number(size), True, kind
    )


def is_working(order: Order) -> bool:
    return order.status is not Status.ENDED and not order.cancel_requested_ms


def get_targets(position: Position, trade: Trade) -> list[Order]:
    """Return the trade's working targets, nearest first."""
    orders, target_role = position.orders, Role.TARGET
    targets = [
        order
        for cloid in trade.orders
        if (order := orders[cloid]).role is target_role and is_working(order)
    ]
    if len(targets) > 1:
        targets.sort(key=lambda order: trade.side * order.level)
    return targets


@dataclass
class OrderClient:
    engine: OrderEngine
    agent: str
    get_caller: Callable[[str], Caller | None]  # Returns None for a revoked agent.
    channel: str
    trace: Trace | None = None
    ledger_id: int = 0  # The row of its first decision.
    cutoff_count: int = field(init=False)  # Its requests count as received at its creation.

    def __post_init__(self) -> None:
        self.cutoff_count = len(self.engine.state.runtime.entry_cutoffs)

    @property
    def caller(self) -> Caller:
        """The agent's current policy, or the account's if the agent is revoked."""
        engine = self.engine
        return self.get_caller(self.agent) or Caller(
            self.agent, engine.policy, engine.policy_version
        )

    def get_position(self, market: Market) -> Position | None:
        return self.engine.state.get_agent_position(market.name, self.agent)

    def get_side_position(self, market: Market, side: int) -> Position | None:
        """Unlike `get_position`, this also finds resting entries against the held side."""
        position = self.engine.state.account.get_position(market.name, side)
        return position if position and position.agent == self.agent else None

    def list_positions(self) -> list[Position]:
        return [
            position
            for position in self.engine.state.account.own_positions.values()
            if position.agent == self.agent
        ]

    def get_market(self, subject: Trade | Order | Position) -> Market:
        if market := self.engine.state.markets.find_market(subject.market):
            return market
        raise build_rejection(Code.UNKNOWN_MARKET, "the exchange's markets have not been read yet")

    def get_last_entry_side(self, market: Market) -> int | None:
        """Return the side of the agent's latest filled entry that the state still retains."""
        for order in reversed(self.engine.state.account.finished.values()):
            is_own = (order.agent, order.market) == (self.agent, market.name)
            if is_own and order.role is Role.ENTRY and order.booked:
                return order.side
        return None

    def build_request(self, action: actions.Action, **options: Any) -> Request:
        return Request(
            self.caller,
            action,
            channel=self.channel,
            trace=self.trace,
            managed=True,
            cutoff_count=self.cutoff_count,
            **options,
        )

    async def submit_request(self, request: Request) -> OrderResult:
        response = await self.engine.submit(request)
        self.ledger_id = self.ledger_id or response.ledger_id
        return response

    async def record_refusal(self, request: Request, market: Market, refusal: Refusal) -> None:
        """Record a refusal from a preview, whose request is never submitted."""
        version = request.caller.policy_version
        event = Decided(
            self.channel, request.action, version, Changes(), {0: refusal}, [], self.trace
        )
        tags = {"agent": self.agent, "market": market.name} | get_trace_tags(self.trace)
        self.ledger_id = self.engine.record_event(event, verdict=refusal.code.value, **tags)
        await self.engine.sync_ledger(self.ledger_id)

    async def send_action(self, action: actions.Action, trade: Trade | None = None) -> OrderResult:
        """Submit `action`. Raise `RejectedError` if any item fails."""
        return await self._send_request(self.build_request(action, trade=trade and trade.id))

    async def _send_request(self, request: Request) -> OrderResult:
        response = await self.submit_request(request)
        if refusal := response.find_failure():
            raise RejectedError(refusal)
        return response

    async def wait_until_settled(self, market: Market) -> None:
        """Wait until fills are booked and replaced orders have ended, for consistent reads."""

        def is_settled() -> bool:
            positions = self.engine.state.account.list_positions(market.name)
            return not any(item.pending_cloids for item in positions if item.agent == self.agent)

        await self.engine.wait_until(is_settled, SETTLE_TIMEOUT_SECONDS)

    async def tighten_stop(self, trade: Trade, stop_px: Decimal) -> None:
        await self.tighten_stops([trade], stop_px)

    async def tighten_stops(self, trades: list[Trade], stop_px: Decimal) -> None:
        """Place a stop for each of `trades`, which share a market, in one signed action."""
        market = self.get_market(trades[0])
        stops = [
            build_trigger_order(market, trade.side, trade.exposure, stop_px, "sl")
            for trade in trades
        ]
        trade_ids = tuple(trade.id for trade in trades)
        await self._send_request(
            self.build_request(actions.PlaceOrders(stops, "na"), item_trades=trade_ids)
        )

    async def cancel_orders(self, orders: Iterable[Order]) -> None:
        """Cancel `orders`, ignoring those that have already ended."""
        references = [
            actions.CloidRef(self.get_market(order).asset, order.cloid) for order in orders
        ]
        for start in range(0, len(references), actions.MAX_BATCH):
            try:
                await self.send_action(
                    actions.CancelByCloid(references[start : start + actions.MAX_BATCH])
                )
            except RejectedError as rejection:
                if rejection.refusal.code is not Code.UNKNOWN_ORDER:
                    raise

    def get_exit_px(self, market: Market, side: int) -> Decimal:
        """Return an exit's limit price. A stale or missing quote never blocks an exit."""
        position, engine = self.get_position(market), self.engine
        fallback_px = (position and position.loosest_px) or market.get_tick_size(ZERO)
        return get_emergency_exit_price(engine.state, market, side, engine.clock(), fallback_px)

    async def reduce_position(
        self, market: Market, side: int, size: Decimal, trade: Trade | None = None
    ) -> tuple[Decimal, Decimal]:
        """Send one market exit on `side`. Return the filled size and its value in USD."""
        order = build_limit_order(
            market, side, size, self.get_exit_px(market, side), "Ioc", reduce_only=True
        )
        response = await self.send_action(actions.PlaceOrders([order], "na"), trade)
        return response.get_fill()

    async def reduce_trades(
        self, market: Market, trades: list[Trade], size: Decimal
    ) -> tuple[Decimal, Decimal]:
        """Reduce the whole position with one order, or else each of `trades` in order."""
        side, position = -trades[0].side, self.get_position(market)
        if position and len(trades) == len(position.trades) > 1:
            return await self.reduce_position(market, side, size)
        filled = value_usd = ZERO
        for trade in trades:
            if (part := min(size - filled, trade.held)) > 0:
                try:
                    more_size, more_usd = await self.reduce_position(market, side, part, trade)
                except RejectedError:
                    if not filled:  # Otherwise the result must report what has filled.
                        raise
                    break
                filled, value_usd = filled + more_size, value_usd + more_usd
        return filled, value_usd

    def list_working_entries(self, trades: list[Trade]) -> list[Order]:
        get_order = self.engine.state.account.get_order
        entries = (get_order(trade.market, trade.entry) for trade in trades if trade.entry)
        return [entry for entry in entries if entry and is_working(entry)]

    async def close_trades(self, market: Market, trades: list[Trade]) -> tuple[Decimal, Decimal]:
        """Close `trades` and cancel their unfilled entries. Return the size and value closed."""
        size = value_usd = ZERO
        for _ in range(MAX_CLOSE_ATTEMPTS):
            find_position = partial(self.engine.state.account.find_trade_position, market.name)
            trades = [trade for trade in trades if find_position(trade.id)]
            if not trades or (position := self.get_position(market)) is None:
                break
            entries = self.list_working_entries(trades)
            cancelling = self.cancel_orders(entry for entry in entries if not entry.is_immediate)
            held = [trade for trade in trades if trade.held]
            is_whole = position.trades.keys() <= {trade.id for trade in trades}
            if is_whole and len(position.trades) > 1 and held:
                exits = [self.reduce_position(market, -position.side, position.held)]
            else:
                exits = [
                    self.reduce_position(market, -position.side, trade.held, trade)
                    for trade in held
                ]
            results = await asyncio.gather(*exits, cancelling, return_exceptions=True)
            await self.wait_until_settled(market)
            for result in results:
                if isinstance(result, tuple):
                    size, value_usd = size + result[0], value_usd + result[1]
                elif result and any(trade.exposure for trade in trades):
                    raise result
        return size, value_usd
