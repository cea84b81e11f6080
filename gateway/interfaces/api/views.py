"""Response models for entries, trades, positions and orders."""

from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from typing import Literal

from pydantic import Field

from gateway.common.cooperative import map_batches
from gateway.common.decimals import ZERO
from gateway.execution import exit_rules as exits
from gateway.execution.account_services import AccountServices
from gateway.execution.entry_executor import EntryStatus as EntryState
from gateway.execution.exit_rules import TradeExitState
from gateway.execution.order_client import get_targets
from gateway.execution.twap_exits import TwapExit
from gateway.interfaces.api.schemas import Number, ResponseModel
from gateway.model.account import State
from gateway.model.order import Order, Role, Status, format_side
from gateway.model.position import Position as Book
from gateway.oms.account_status import build_trade_views, find_unprotected_ids, get_rounded_pnl_usd
from gateway.portfolio.valuation import get_position_risk_usd
from gateway.protocol.actions import format_number

TRADES_PER_BATCH = 20
TRADES_PER_SUM = 60


class EntryView(ResponseModel):
    id: str = Field(description="Names this entry. As a `trade`, it means all of its trades.")
    status: EntryState
    market: str
    side: str
    trades: list[str] = Field(description="One for each slice of a chase or a TWAP.")
    size: Number = Field(description="Filled so far, or resting.")
    entry: Number | None
    stop: Number | None
    target: Number | None
    risk_usd: Number
    detail: str | None


class TargetView(ResponseModel):
    price: Number
    size: Number


class TradeView(ResponseModel):
    id: str
    market: str
    side: Literal["long", "short"]
    status: Literal["pending", "open", "closed"]
    size: Number = Field(description="Held now; for a closed trade, all that it filled.")
    entry: Number
    stop: Number
    target: Number | None
    pnl_usd: Number = Field(description="After fees and funding, with the part already closed.")
    peak_profit_usd: Number
    worst_pnl_usd: Number
    worst_drawdown_usd: Number = Field(description="The deepest fall from a peak of profit.")
    opened_ms: int


class OpenTradeView(TradeView):
    entry_id: str | None = Field(description="Common to the slices of a chase or a TWAP.")
    targets: list[TargetView]
    pending: Number
    mark: Number | None
    risk_usd: Number
    is_protected: bool
    exits: dict[str, Number]


class ClosedTradeView(TradeView):
    exit: Number
    closed_by: str | None
    closed_ms: int


class PositionView(ResponseModel):
    market: str
    side: Literal["long", "short"]
    size: Number
    entry: Number = Field(description="Weighted by the size held.")
    mark: Number | None
    risk_usd: Number
    pnl_usd: Number
    leverage: int | None
    margin_mode: Literal["isolated", "cross"] | None
    trades: list[str]


class OrderView(ResponseModel):
    id: str
    market: str
    trade: str | None
    role: Role
    side: Literal["buy", "sell"]
    size: Number
    filled: Number
    price: Number = Field(description="The limit, or for a stop or target the trigger.")
    status: str
    updated_ms: int


def get_extremes(exit_state: TradeExitState) -> dict[str, Decimal]:
    return {
        "peak_profit_usd": exit_state.peak_usd,
        "worst_pnl_usd": exit_state.worst_usd,
        "worst_drawdown_usd": exit_state.drawdown_usd,
    }


def render_targets(orders: Iterable[Order]) -> list[TargetView]:
    return [
        TargetView(price=order.level, size=order.remaining)
        for order in orders
        if order.role is Role.TARGET
    ]


def render_twap_exit(services: AccountServices, twap: TwapExit) -> EntryView:
    return EntryView(
        id=twap.id,
        status="working",
        market=twap.market,
        side="sell" if twap.side > 0 else "buy",
        trades=twap.trade_ids,
        size=max(ZERO, twap.size - services.twap_exits.get_remaining_size(twap)),
        entry=None,
        stop=None,
        target=None,
        risk_usd=ZERO,
        detail=twap.error or f"closing {format_number(twap.size)} in {twap.slices} slices",
    )


async def render_open_trades(
    services: AccountServices, positions: Iterable[Book], trade_ids: list[str] | None = None
) -> list[OpenTradeView]:
    """Render those of `trade_ids` that are open, or else all trades, without delaying an order."""
    views = []
    for position in positions:
        # Shared stops are matched once, for all batches.
        unprotected_ids = find_unprotected_ids(position, ()) if position.has_shared_stops else None
        views += await map_batches(
            partial(_render_trade_batch, services, position, unprotected_ids),
            position.trades if trade_ids is None else trade_ids,
            TRADES_PER_BATCH,
        )
    return views


def _render_trade_batch(
    services: AccountServices,
    position: Book,
    unprotected_ids: set[str] | None,
    trade_ids: Iterable[str],
) -> list[OpenTradeView]:
    trades = position.get_open_trades(trade_ids)
    services.exit_monitor.evaluate_trades(position, trades, skip_same_pnl=True)
    views = []
    for view in build_trade_views(services.engine.state, position, trades, unprotected_ids):
        exit_state = services.exit_monitor.get_exit_state(position.trades[view.id])
        views.append(
            OpenTradeView(
                id=view.id,
                market=view.market,
                side=view.side,
                status="open" if view.size else "pending",
                size=view.size,
                entry=view.entry_px,
                stop=view.stop_px,
                target=view.target_px,
                pnl_usd=view.pnl_usd,
                opened_ms=view.opened_ms,
                entry_id=exit_state.entry,
                targets=render_targets(get_targets(position, position.trades[view.id])),
                pending=view.pending,
                mark=view.mark_px,
                risk_usd=view.risk_usd,
                is_protected=view.is_protected,
                exits=_render_exits(exit_state),
                **get_extremes(exit_state),
            )
        )
    return views


def _render_exits(exit_state: TradeExitState) -> dict[str, Decimal]:
    if not (exit_state.own_exits or exit_state.policy_exits):
        return {}
    effective = exits.get_effective_exits(exit_state)
    settings = {name: value for name, value in vars(effective).items() if value is not None}
    if effective.pull_back_pct is None:
        del settings["pull_back_from_r"]
    return settings


async def render_positions(state: State, positions: Iterable[Book]) -> list[PositionView]:
    """Render those that hold quantity, without delaying an order."""
    return [view for position in positions if (view := await _render_position(state, position))]


async def _render_position(state: State, position: Book) -> PositionView | None:
    quote = state.markets.quotes.get(position.market)

    def list_amounts(trade_ids: Iterable[str]) -> list[tuple[Decimal, Decimal, Decimal]]:
        return [
            (trade.held, trade.held * trade.entry_px, get_rounded_pnl_usd(trade, quote))
            for trade in position.get_open_trades(trade_ids)
        ]

    trade_ids = list(position.trades) if position.held else []
    amounts = await map_batches(list_amounts, trade_ids, TRADES_PER_SUM)
    size, cost_usd, pnl_usd = (sum([row[index] for row in amounts], ZERO) for index in range(3))
    if not (size and position.held):
        return None
    leverage = state.account.leverage.get(position.market)
    return PositionView(
        market=position.market,
        side=format_side(position.side),
        size=position.held,
        entry=round(cost_usd / size, 8),
        mark=quote.mark if quote else None,
        risk_usd=round(get_position_risk_usd(state, position), 2),
        pnl_usd=pnl_usd,
        leverage=leverage.value if leverage else None,
        margin_mode=("cross" if leverage.is_cross else "isolated") if leverage else None,
        trades=list(position.trades),
    )


def render_order(order: Order) -> OrderView:
    status, filled = str(order.status), max(order.booked, order.final_size or ZERO)
    if order.status is Status.ENDED:
        status = "filled" if filled >= order.size else "rejected" if order.error else "cancelled"
    elif order.cancel_requested_ms:
        status = "cancelling"
    return OrderView(
        id=order.cloid,
        market=order.market,
        trade=order.trade,
        role=order.role,
        side="buy" if order.side > 0 else "sell",
        size=order.size,
        filled=filled,
        price=order.level,
        status=status,
        updated_ms=order.changed_ms,
    )
