"""Holdings and their budgets, as shown by every interface."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.account import State
from gateway.model.holding import Holding, iterate_holdings
from gateway.model.instrument import OutcomeMarket, SpotKind, get_coin_kind
from gateway.model.policy import Policy
from gateway.portfolio.spot_budget import SPOT_KINDS, BudgetUsage, get_budget_usage
from gateway.risk.spot_sales import get_sellable_size


class HoldingView(Struct):
    id: str
    market: str
    name: str  # a pair's symbol, or an outcome's title and side
    kind: SpotKind
    agent: str
    size: Decimal
    buying: Decimal  # resting or in flight
    selling: Decimal
    entry_px: Decimal | None  # the average cost, with fees
    mark_px: Decimal
    cost_usd: Decimal
    pnl_usd: Decimal  # unrealised
    gateway_stop_px: Decimal | None  # not on the exchange: it acts only while the gateway runs
    state: Literal["held", "buying", "closing", "below_minimum"]


class BudgetView(Struct):
    kind: SpotKind
    max_cost_usd: Decimal
    used_usd: Decimal
    decay_usd: Decimal
    available_usd: Decimal


def build_holding_view(state: State, holding: Holding) -> HoldingView:
    position = state.account.spot_positions[holding.market]
    market, mark = state.markets.spot_by_name.get(holding.market), state.get_spot_mark(position)
    buying, selling = (
        sum([order.remaining for order in position.list_orders(holding.agent, side)], ZERO)
        for side in (1, -1)
    )
    view = HoldingView(
        id=holding.id,
        market=holding.market,
        name=market.symbol if market else holding.market,
        kind=get_coin_kind(holding.market),
        agent=holding.agent,
        size=holding.size,
        buying=buying,
        selling=selling,
        entry_px=round(holding.cost_usd / holding.size, 8) if holding.size else None,
        mark_px=mark,
        cost_usd=round(holding.cost_usd, 2),
        pnl_usd=round(holding.size * mark - holding.cost_usd, 2) + 0,  # never -0.00
        gateway_stop_px=holding.stop_px,
        state="closing" if holding.close_cause else "held",
    )
    if isinstance(market, OutcomeMarket):
        view.name = f"{market.title}: {market.side_name}"
    if not holding.size or (market and not get_sellable_size(state, market, holding.size)):
        view.state = "buying" if buying else "below_minimum"
    return view


def list_holding_views(state: State, agent: str | None = None) -> list[HoldingView]:
    holdings = iterate_holdings(state.account.spot_positions, agent)
    return [build_holding_view(state, holding) for holding in holdings]


def build_budget_view(usage: BudgetUsage) -> BudgetView:
    amounts_usd = (usage.limit_usd, usage.used_usd, usage.decay_usd, usage.headroom_usd)
    return BudgetView(usage.kind, *(round(amount_usd, 2) for amount_usd in amounts_usd))


def list_budget_views(policy: Policy, state: State, now_ms: int) -> list[BudgetView]:
    """Return the account's budgets that are set or in use."""
    usages = [get_budget_usage(policy, state.account, kind, None, now_ms) for kind in SPOT_KINDS]
    return [build_budget_view(usage) for usage in usages if usage.limit_usd or usage.used_usd]
