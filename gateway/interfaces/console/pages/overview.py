"""The overview page: open risk and stop coverage."""

from typing import Any

from gateway.common.command_line import format_command
from gateway.common.cooperative import collect_cooperatively, end_time_slice
from gateway.common.decimals import ZERO
from gateway.execution.owner_controls import list_unattached_orders
from gateway.interfaces.console.charts import (
    CANDLE_COUNT,
    Chart,
    build_trade_chart,
    compute_percentage,
    select_interval,
)
from gateway.interfaces.console.request_context import RequestContext
from gateway.model.account import MAX_QUOTE_AGE_MS
from gateway.node.admin.approvals import collect_approval_views
from gateway.node.admin.controls import list_warnings
from gateway.node.entry_report import collect_agent_blockers
from gateway.oms.account_status import AccountStatus, TradeView
from gateway.oms.controls import can_accept_exchange
from gateway.oms.status_collector import collect_statuses
from gateway.portfolio.limits import get_portfolio_cap_usd
from gateway.risk.allowance import LOW_SPARE_ACTIONS

MAX_CHARTS = 8
MAX_TRADES_LISTED = 100
MAX_APPROVALS_SHOWN = 20
MAX_ACCOUNTS_SHOWN = 10


def _list_unprotected_markets(status: AccountStatus) -> list[str]:
    markets = [trade.market for trade in status.trades if not trade.is_protected]
    return markets + [position.market for position in status.outside if position.risk_usd is None]


async def _collect_other_accounts(context: RequestContext) -> list[tuple[AccountStatus, list[str]]]:
    """Return each other account's status and unprotected markets, most urgent first."""
    running = context.node.accounts
    engines = [
        running[name].engine
        for name in context.accounts
        if name != context.account and name in running
    ]
    statuses = [
        (status, _list_unprotected_markets(status)) for status in await collect_statuses(engines)
    ]

    def get_urgency(pair: tuple[AccountStatus, list[str]]) -> tuple[object, ...]:
        status, unprotected = pair
        return (
            bool(unprotected),
            status.approvals_waiting,
            status.locked,
            not status.ready,
            status.caps.used_usd,
        )

    return sorted(statuses, key=get_urgency, reverse=True)


def _build_chart_row(context: RequestContext, trade: TradeView) -> tuple[TradeView, Chart, str]:
    interval = select_interval(context.node.clock() - trade.opened_ms)
    candles = context.node.market_data.get_cached_candles(trade.market, interval, CANDLE_COUNT)
    return trade, build_trade_chart(trade, candles), interval


async def load_page(context: RequestContext) -> dict[str, Any]:
    feed, other_accounts = await context.feed.get_latest(), await _collect_other_accounts(context)
    node, engine = context.node, context.engine
    agent_blockers = await collect_agent_blockers(node, context.account)
    await end_time_slice()
    (status,) = await collect_statuses([engine])
    now_ms, caps = status.as_of_ms, status.caps
    daily_loss, actions = status.daily_loss, status.actions
    trades = sorted(status.trades, key=lambda trade: (trade.is_protected, trade.opened_ms))
    full_cap_usd = get_portfolio_cap_usd(engine.policy, engine.state.account)
    quoted_ms = max((quote.at_ms for quote in engine.state.markets.quotes.values()), default=0)
    return {
        "status": status,
        "unprotected": _list_unprotected_markets(status),
        "others": other_accounts[:MAX_ACCOUNTS_SHOWN],
        "others_usd": sum(other.caps.used_usd for other, _ in other_accounts),
        "remote_accounts": [name for name in context.accounts if name not in node.accounts],
        "listed": trades[MAX_CHARTS:MAX_TRADES_LISTED],
        "approvals": await collect_approval_views(engine, MAX_APPROVALS_SHOWN),
        "feed": feed,
        "orders": list_unattached_orders(engine.state.account)[:MAX_TRADES_LISTED],
        "status_command": format_command("status", node.home.path, context.account),
        "full_cap_usd": full_cap_usd,
        "auto_risk": engine.policy.auto_risk,
        "used_pct": compute_percentage(caps.used_usd, full_cap_usd),
        "cap_pct": compute_percentage(caps.portfolio_usd, full_cap_usd),
        "exposure_pct": compute_percentage(status.exposure.gross_usd, status.exposure.limit_usd),
        "daily_loss_pct": compute_percentage(daily_loss.loss_usd, daily_loss.limit_usd or ZERO),
        "has_spare_actions": actions.left is None
        or actions.left - actions.reserved >= LOW_SPARE_ACTIONS,
        "cushion_pct": compute_percentage(
            status.equity_usd - status.lockout_usd, status.peak_usd - status.lockout_usd
        ),
        "is_connected": engine.stream.up,
        "has_fresh_prices": now_ms - quoted_ms <= MAX_QUOTE_AGE_MS,
        "confirmed_ms": engine.state.runtime.confirmed_ms,
        "blockers": context.qualify_blockers(status.entries.blockers),
        "agent_blockers": {
            name: context.qualify_blockers(blockers) for name, blockers in agent_blockers.items()
        },
        "can_accept_exchange": can_accept_exchange(engine),
        "closing": {
            trade.id for trade in engine.state.account.iterate_trades() if trade.close_requested
        },
        "warnings": [
            context.qualify_commands(warning) for warning in list_warnings(node, context.account)
        ],
        "charted": await collect_cooperatively(
            _build_chart_row(context, trade) for trade in trades[:MAX_CHARTS]
        ),
    }
