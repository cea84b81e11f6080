"""Closes and cancels."""

from decimal import Decimal

from pydantic import Field

from gateway.execution.spot_trader import SpotTrader
from gateway.interfaces.api.operation import Call, operation
from gateway.interfaces.api.operations.amendments import (
    TradesAmended,
    TradeSelector,
    render_settled_trades,
)
from gateway.interfaces.api.rate_limiter import RateBucket
from gateway.interfaces.api.schemas import Minutes, Name, Number, Percent, Write, Written
from gateway.interfaces.api.trade_fields import Slices
from gateway.marketdata.spot_symbols import find_spot_market


class Close(TradeSelector):
    percent: Percent = Decimal(100)
    minutes: Minutes | None = Field(None, description="Close as a TWAP. Default: at once.")
    slices: Slices = 5


class CancelOrders(Write):
    id: Name | None = Field(None, coerce_numbers_to_str=True)
    market: Name | None = None


class Closed(TradesAmended):
    size: Number
    price: Number | None
    pnl_usd: Number = Field(description="Realised by this call, after fees.")
    trade_pnl_usd: Number = Field(description="The trades' total, with the rest at the mark.")
    twap: str | None = Field(description="The id of the TWAP that closes the rest.")


class Cancelled(Written):
    cancelled: list[str]


@operation("close_trade", "trade", bucket=RateBucket.EXITS, destructive=True)
async def close_trade(call: Call, args: Close) -> Closed:
    """Close a trade or a market's position. With `percent` (50 is half), take partial profit."""
    twap_id = None
    if args.minutes:
        twap_id = f"X{call.ledger_id}"
        _, trades = call.find_trades(args.trade, args.market)
        result = await call.manager.close_in_slices(
            twap_id, trades, args.percent, args.minutes, args.slices
        )
    elif args.percent < 100:
        result = await call.manager.close_part(
            *call.find_trades(args.trade, args.market), args.percent
        )
    else:
        result = await call.manager.close_trades(*call.resolve_selector(args.trade, args.market))
    views = await render_settled_trades(call, result.market, result.trades)
    return Closed(
        trades=views,
        size=result.size,
        price=result.price,
        pnl_usd=result.pnl_usd,
        trade_pnl_usd=result.trade_pnl_usd,
        twap=twap_id,
    )


@operation("cancel_orders", "trade", bucket=RateBucket.EXITS, destructive=True)
async def cancel_orders(call: Call, args: CancelOrders) -> Cancelled:
    """Cancel an order, TWAP or waiting entry by id; with no id, all but the stops."""
    spot_trader = SpotTrader(call.client)
    spot_market = find_spot_market(call.engine.state.markets, args.market or "")
    approvals = call.engine.approvals.pending.values()
    pending_markets = {p.trades[0].market for p in approvals if p.agent == call.agent.name}
    if spot_market and spot_market.name in call.held_markets | pending_markets:
        return Cancelled(cancelled=await spot_trader.cancel_selected(args.id, spot_market.name))
    order_id, market_name = call.resolve_selector(args.id, args.market)
    if order_id and (cancelled := await spot_trader.cancel_selected(order_id, None)):
        return Cancelled(cancelled=cancelled)
    cancelled = await call.manager.cancel_orders(order_id, market_name)
    if not (order_id or market_name):
        cancelled = [*cancelled, *await spot_trader.cancel_selected(None, None)]
    return Cancelled(cancelled=cancelled)


OPERATIONS = [close_trade, cancel_orders]
