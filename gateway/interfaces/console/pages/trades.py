"""The owner's actions on one trade, order or external position."""

from collections.abc import Callable
from decimal import Decimal

from gateway.common.decimals import ZERO
from gateway.common.errors import UserError
from gateway.common.prices import parse_percent, parse_price
from gateway.execution.owner_controls import list_cancellable_orders
from gateway.interfaces.console.render import render_template
from gateway.interfaces.console.request_context import ActionResponse, RequestContext
from gateway.oms.account_status import build_trade_views
from gateway.oms.controls import plan_adoption
from gateway.portfolio.limits import get_account_caps


def _parse_field(context: RequestContext, name: str, parse: Callable[[str], Decimal]) -> Decimal:
    try:
        return parse(context.get_field(name))
    except ValueError as error:
        raise UserError(str(error)) from None


async def _run_on_subject(context: RequestContext, command: str, **args: Decimal) -> ActionResponse:
    result = await context.run_command(command, subject=context.get_field("subject"), **args)
    return ActionResponse(result["summary"])


async def show_trade(context: RequestContext) -> ActionResponse:
    state, trade_id = context.engine.state, context.get_field("subject")
    for position in state.account.own_positions.values():
        if trade := position.trades.get(trade_id):
            (view,) = build_trade_views(state, position, [trade])
            orders = [
                order
                for order in await list_cancellable_orders(state.account)
                if order.market == trade.market and order.trade in (None, trade.id)
            ]
            dialog = await render_template("dialogs/trade", trade=view, orders=orders)
            return ActionResponse(dialog=dialog)
    raise UserError(f"{trade_id[:40]} is no longer open")


async def close_trade(context: RequestContext) -> ActionResponse:
    if "percent" not in context.fields:
        return await _run_on_subject(context, "close")
    percent = _parse_field(context, "percent", parse_percent)
    return await _run_on_subject(context, "close", percent=percent)


async def tighten_stop(context: RequestContext) -> ActionResponse:
    stop_px = _parse_field(context, "stop", parse_price)
    return await _run_on_subject(context, "tighten", stop_px=stop_px)


async def cancel_order(context: RequestContext) -> ActionResponse:
    return await _run_on_subject(context, "cancel")


async def review_adoption(context: RequestContext) -> ActionResponse:
    """No cap refuses an adoption, since any stop is better than none, so the owner is asked."""
    engine, stop_px = context.engine, _parse_field(context, "stop", parse_price)
    fields = {name: context.get_field(name) for name in ("market", "agent", "stop")}
    (trade,) = plan_adoption(engine, fields["market"], fields["agent"], stop_px).trades
    caps = get_account_caps(engine.policy, engine.state, engine.clock())
    risk_usd = trade.compute_risk_usd()
    counted_usd = engine.state.account.external_positions[trade.market].risk_usd or ZERO
    total_usd = caps.used_usd - counted_usd + risk_usd
    limits = (("trade", risk_usd, caps.trade_usd), ("portfolio", total_usd, caps.portfolio_usd))
    dialog = await render_template(
        "dialogs/adoption",
        fields=fields,
        trade=trade,
        risk_usd=risk_usd,
        total_usd=total_usd,
        exceeded=[(name, usd, cap_usd) for name, usd, cap_usd in limits if usd > cap_usd],
    )
    return ActionResponse(dialog=dialog)


async def adopt_position(context: RequestContext) -> ActionResponse:
    market, stop_px = context.get_field("market"), _parse_field(context, "stop", parse_price)
    await context.run_command(
        "adopt", market=market, agent=context.get_field("agent"), stop_px=stop_px
    )
    return ActionResponse(f"{market} is adopted.")
