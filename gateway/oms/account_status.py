"""The account's status, as shown by every interface."""

from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.account import LimitUsage, State
from gateway.model.instrument import Quote
from gateway.model.order import Role
from gateway.model.policy import Policy
from gateway.model.position import Position
from gateway.model.request import Trace
from gateway.model.risk_math import select_better_price
from gateway.model.trade import Lot, Trade
from gateway.oms.engine import OrderEngine
from gateway.oms.spot_status import BudgetView, HoldingView, list_budget_views, list_holding_views
from gateway.portfolio import stop_coverage
from gateway.portfolio.exposure import estimate_gap_loss_usd, get_gross_exposure_usd
from gateway.portfolio.limits import Caps, get_account_caps, get_drawdown_pct
from gateway.portfolio.position_updater import get_trade_pnl_usd
from gateway.portfolio.valuation import get_trade_risk_usd, is_recorded_risk_exact
from gateway.risk import allowance
from gateway.risk.entry_status import EntryStatus


class TradeView(Struct):
    id: str
    market: str
    agent: str
    side: Literal["long", "short"]
    size: Decimal
    pending: Decimal  # resting or in flight
    entry_px: Decimal
    mark_px: Decimal | None
    stop_px: Decimal  # the loosest stop of its lots
    lots: list[Lot]
    target_px: Decimal | None
    risk_usd: Decimal
    pnl_usd: Decimal  # after fees and funding so far
    is_protected: bool
    opened_ms: int
    trace: Trace | None


class ExternalPositionView(Struct):
    market: str
    size: Decimal
    risk_usd: Decimal | None  # None: it has no stop


class Exposure(Struct):
    gross_usd: Decimal  # held, resting and in flight
    limit_usd: Decimal  # `max_account_leverage` times equity
    gap_5_pct_loss_usd: Decimal
    gap_10_pct_loss_usd: Decimal


class DailyLoss(Struct):
    loss_usd: Decimal  # since 00:00 UTC, with fees and funding; 0 while in profit
    limit_usd: Decimal | None


class ActionAllowance(Struct):
    """The address's action allowance on the exchange."""

    left: int | None  # None until it is read
    reserved: int


class AccountStatus(Struct):
    account: str
    address: str
    as_of_ms: int
    policy_version: str
    ready: bool
    doubt: str | None
    ledger_failure: str | None
    halted: bool
    locked: bool
    equity_usd: Decimal
    peak_usd: Decimal
    lockout_usd: Decimal
    drawdown_pct: Decimal
    caps: Caps
    trades: list[TradeView]
    outside: list[ExternalPositionView]
    open_orders: int
    approvals_waiting: int
    exposure: Exposure
    daily_loss: DailyLoss
    actions: ActionAllowance
    entries: EntryStatus
    holdings: list[HoldingView]
    budgets: list[BudgetView]


def find_unprotected_ids(position: Position, trades: Iterable[Trade]) -> set[str]:
    """Return the IDs of the trades with a gap in stop coverage. Shared stops make this O(n)."""
    covered_trades = position.trades.values() if position.has_shared_stops else trades
    quantities = stop_coverage.get_exposed_quantities(position, *covered_trades)
    return {
        gap.trade.id
        for gap in stop_coverage.match_stops(position, quantities, stop_coverage.is_active).gaps
    }


def build_trade_views(
    state: State,
    position: Position,
    trades: Collection[Trade],
    unprotected_ids: set[str] | None = None,
) -> list[TradeView]:
    if unprotected_ids is None:
        unprotected_ids = find_unprotected_ids(position, trades)
    is_exact = is_recorded_risk_exact(state, position)
    return [
        _build_trade_view(
            state,
            position,
            trade,
            trade.risk_usd if is_exact else get_trade_risk_usd(state, trade),
            trade.id not in unprotected_ids,
        )
        for trade in trades
    ]


def _build_trade_view(
    state: State, position: Position, trade: Trade, risk_usd: Decimal, is_protected: bool
) -> TradeView:
    quote = state.markets.quotes.get(trade.market)
    target_px, target_role = None, Role.TARGET
    for order in position.get_orders(trade):
        if order.role is target_role and not order.cancel_requested_ms:
            level = order.level
            target_px = select_better_price(trade.side, target_px, level) if target_px else level
    return TradeView(
        id=trade.id,
        market=trade.market,
        agent=trade.agent,
        side="long" if trade.side > 0 else "short",
        size=trade.held,
        pending=trade.pending,
        entry_px=round(trade.entry_px, 8).normalize() + 0,
        mark_px=quote.mark if quote else None,
        stop_px=trade.loosest_px,
        lots=trade.lots,
        target_px=target_px,
        risk_usd=round(risk_usd, 2),
        pnl_usd=get_rounded_pnl_usd(trade, quote),
        is_protected=is_protected,
        opened_ms=trade.opened_ms,
        trace=trade.trace,
    )


def get_rounded_pnl_usd(trade: Trade, quote: Quote | None) -> Decimal:
    return round(get_trade_pnl_usd(trade, quote.mark if quote else trade.entry_px), 2)


def _round_caps(caps: Caps) -> Caps:
    amounts = (caps.trade_usd, caps.market_usd, caps.portfolio_usd, caps.used_usd, caps.decay_usd)
    trade_usd, market_usd, portfolio_usd, used_usd, decay_usd = (
        round(amount, 2) for amount in amounts
    )
    return Caps(trade_usd, market_usd, portfolio_usd, used_usd, decay_usd, caps.recovered_ms)


def get_exposure(policy: Policy, state: State) -> Exposure:
    return Exposure(
        gross_usd=round(get_gross_exposure_usd(state), 2),
        limit_usd=round(policy.max_account_leverage * max(ZERO, state.get_equity_usd()), 2),
        gap_5_pct_loss_usd=round(estimate_gap_loss_usd(state, Decimal(5)), 2),
        gap_10_pct_loss_usd=round(estimate_gap_loss_usd(state, Decimal(10)), 2),
    )


def get_daily_loss(policy: Policy, usage: LimitUsage, now_ms: int) -> DailyLoss:
    return DailyLoss(
        round(max(ZERO, -usage.get_day_totals(now_ms)[0]), 2), policy.max_daily_loss_usd
    )


def get_action_allowance(state: State, now_ms: int) -> ActionAllowance:
    actions_left = allowance.count_left(state, now_ms)
    return ActionAllowance(actions_left and max(0, actions_left), allowance.count_reserved(state))


def get_account_status(engine: OrderEngine, *, with_trades: bool = True) -> AccountStatus:
    state, account, now_ms = engine.state, engine.state.account, engine.clock()
    equity_usd, positions = (
        state.get_equity_usd(),
        account.own_positions.values() if with_trades else (),
    )
    return AccountStatus(
        account=engine.identity.name,
        address=engine.identity.address,
        as_of_ms=now_ms,
        policy_version=engine.policy_version,
        ready=engine.is_ready,
        doubt=state.runtime.unreconciled_reason,
        ledger_failure=engine.ledger.failure,
        halted=account.halted,
        locked=account.locked,
        equity_usd=round(equity_usd, 2),
        peak_usd=round(account.peak_usd, 2),
        lockout_usd=round(account.peak_usd * (1 - engine.policy.max_drawdown_pct / 100), 2),
        drawdown_pct=round(get_drawdown_pct(account.peak_usd, equity_usd), 2),
        caps=_round_caps(get_account_caps(engine.policy, state, now_ms)),
        trades=[
            view
            for position in positions
            for view in build_trade_views(state, position, position.trades.values())
        ],
        outside=[
            ExternalPositionView(name, external.size, external.risk_usd)
            for name, external in account.external_positions.items()
        ],
        open_orders=state.count_open_orders(),
        approvals_waiting=len(engine.approvals.pending),
        exposure=get_exposure(engine.policy, state),
        daily_loss=get_daily_loss(engine.policy, account.total, now_ms),
        actions=get_action_allowance(state, now_ms),
        entries=engine.get_entry_status(),
        holdings=list_holding_views(state),
        budgets=list_budget_views(engine.policy, state, now_ms),
    )
