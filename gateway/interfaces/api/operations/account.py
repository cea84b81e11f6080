"""The agent, its account, its budget, and its own trades, orders and fills."""

from decimal import Decimal
from functools import partial
from typing import Any, Literal

import msgspec
from pydantic import Field

from gateway.common.cooperative import map_batches
from gateway.common.decimals import ZERO
from gateway.execution import exit_rules, position_sizing
from gateway.execution.entry_manager import get_progress
from gateway.execution.exit_monitor import EXCURSION_KIND, Excursion
from gateway.execution.exit_rules import TradeExitState
from gateway.execution.managed_triggers import get_trigger_progress, list_trigger_entries
from gateway.interfaces.api.operation import Call, operation
from gateway.interfaces.api.schemas import Input, Name, Number, Output, ResponseModel, TimeMs
from gateway.interfaces.api.views import (
    ClosedTradeView,
    EntryView,
    OpenTradeView,
    OrderView,
    PositionView,
    get_extremes,
    render_open_trades,
    render_order,
    render_positions,
    render_twap_exit,
)
from gateway.model.account import LimitUsage
from gateway.model.events import KINDS, Ended, Filled, Reduced
from gateway.model.order import format_side
from gateway.oms.account_status import get_action_allowance, get_daily_loss, get_exposure
from gateway.policy.loader import to_dict
from gateway.portfolio.limits import get_account_caps, get_agent_caps, get_drawdown_pct
from gateway.risk import allowance
from gateway.store.key_value_backend import RowQuery
from gateway.store.ledger.interface import Row

PAGE_ROWS = 200
RECENT_ROWS = 20
ROWS_PER_BATCH = 40


class PollInput(Input):
    updated_since: TimeMs | None = Field(None, description="The last answer's `as_of`.")
    market: Name | None = None


class PollOutput(Output):
    as_of: int = Field(description="Pass it as `updated_since`: rows may repeat, none is missed.")
    more: bool = Field(False, description="The page was full; ask again with `as_of`.")


class Identity(Output):
    agent: str
    account: str
    network: str
    scopes: list[str]
    expires_ms: int | None
    policy: dict[str, Any]


class Overview(Output):
    equity_usd: Number
    drawdown_pct: Number
    today_pnl_usd: Number = Field(description="This agent's, realised, since 00:00 UTC.")
    positions: list[PositionView]


class Budget(Output):
    available_usd: Number = Field(description="The most that the next trade may risk.")
    trade_cap_usd: Number
    portfolio_cap_usd: Number
    used_usd: Number
    decay_usd: Number = Field(description="What recent losses take off both caps.")
    recovers_at_ms: int | None
    blocked: str | None = Field(description="The code for which every entry is now refused.")
    blocked_reason: str | None
    blocked_until_ms: int | None = Field(description="Null if a cause has no known end.")
    lockout_equity_usd: Number
    exposure_usd: Number = Field(description="The account's gross notional, with resting entries.")
    max_exposure_usd: Number
    gap_5_pct_loss_usd: Number
    gap_10_pct_loss_usd: Number
    daily_loss_usd: Number
    max_daily_loss_usd: Number | None
    actions_left: int | None = Field(description="Of the account's allowance on the exchange.")
    actions_reserved: int
    actions_available: int | None = Field(description="Yours, for targets and resting orders.")


class Trades(PollOutput):
    positions: list[PositionView]
    trades: list[OpenTradeView | ClosedTradeView]


class Orders(PollOutput):
    orders: list[OrderView]
    entries: list[EntryView] = Field(description="TWAPs, chases and entries awaiting approval.")


class FillView(ResponseModel):
    id: str
    time_ms: int
    market: str
    side: Literal["buy", "sell"]
    size: Number
    price: Number
    fee_usd: Number
    closed_pnl_usd: Number
    order: str | None


class Fills(PollOutput):
    fills: list[FillView]


@operation("whoami", None)
async def whoami(call: Call, args: Input) -> Identity:
    """Your name, scopes, network (paper or live) and policy."""
    return Identity(
        agent=call.agent.name,
        account=call.engine.identity.address,
        network=call.services.network,
        scopes=sorted(call.agent.scopes),
        expires_ms=call.agent.expires_ms,
        policy=to_dict(call.client.caller.policy),
    )


@operation("get_account")
async def get_account(call: Call, args: Input) -> Overview:
    """Equity and your positions."""
    account, equity_usd = call.engine.state.account, call.engine.state.get_equity_usd()
    usage = account.agents.get(call.agent.name) or LimitUsage()
    return Overview(
        equity_usd=round(equity_usd, 2),
        drawdown_pct=round(get_drawdown_pct(account.peak_usd, equity_usd), 2),
        today_pnl_usd=round(usage.get_day_totals(call.engine.clock())[0], 2),
        positions=await render_positions(call.engine.state, call.client.list_positions()),
    )


@operation("get_risk_budget")
async def get_risk_budget(call: Call, args: Input) -> Budget:
    """The risk you may take now. Losses shrink the caps for a while."""
    engine, account, now_ms = call.engine, call.engine.state.account, call.engine.clock()
    name = call.agent.name
    all_caps = (
        get_agent_caps(engine.policy, engine.state, call.client.caller, now_ms),
        get_account_caps(engine.policy, engine.state, now_ms),
    )
    tightest = min(all_caps, key=lambda caps: caps.portfolio_usd - caps.used_usd)
    trade_usd = position_sizing.get_trade_cap_usd(call.client)
    remaining_usd = min(
        trade_usd,
        tightest.portfolio_usd - tightest.used_usd,
        *(caps.market_usd for caps in all_caps),
    )
    remaining_usd = min(remaining_usd, position_sizing.get_daily_budget_usd(call.client))
    exposure = get_exposure(call.client.caller.policy, engine.state)
    daily_loss = min(
        get_daily_loss(engine.policy, account.total, now_ms),
        get_daily_loss(call.client.caller.policy, account.agents.get(name) or LimitUsage(), now_ms),
        key=lambda loss: (loss.limit_usd or Decimal("Infinity")) - loss.loss_usd,
    )
    actions = get_action_allowance(engine.state, now_ms)
    status = engine.get_entry_status(call.client.caller)
    blocked = next(iter(status.blockers), None)
    binding = (tightest, min(all_caps, key=lambda caps: caps.trade_usd))
    recovered_ms = max(caps.recovered_ms for caps in binding)
    limit_pct = call.client.caller.policy.max_drawdown_pct
    return Budget(
        available_usd=ZERO if blocked else position_sizing.floor_to_cents(max(ZERO, remaining_usd)),
        trade_cap_usd=position_sizing.floor_to_cents(trade_usd),
        portfolio_cap_usd=position_sizing.floor_to_cents(tightest.portfolio_usd),
        used_usd=round(tightest.used_usd, 2),
        decay_usd=round(max(caps.decay_usd for caps in binding), 2),
        recovers_at_ms=recovered_ms if recovered_ms > now_ms else None,
        blocked=blocked.code if blocked else None,
        blocked_reason=". ".join(blocker.detail for blocker in status.blockers) or None,
        blocked_until_ms=status.get_until_ms(),
        lockout_equity_usd=round(account.peak_usd * (1 - limit_pct / 100), 2),
        exposure_usd=exposure.gross_usd,
        max_exposure_usd=exposure.limit_usd,
        gap_5_pct_loss_usd=exposure.gap_5_pct_loss_usd,
        gap_10_pct_loss_usd=exposure.gap_10_pct_loss_usd,
        daily_loss_usd=daily_loss.loss_usd,
        max_daily_loss_usd=daily_loss.limit_usd,
        actions_left=actions.left,
        actions_reserved=actions.reserved,
        actions_available=allowance.count_available(engine.state, name, now_ms),
    )


async def _read_page(call: Call, kind: str, args: PollInput) -> tuple[list[Row], int, bool]:
    """Return a page of rows (oldest first), the next `updated_since`, and whether more follow."""
    event_queue, agent, as_of = call.services.event_queue, call.agent.name, call.engine.clock()
    market = args.market and call.resolve_market(args.market).name
    if args.updated_since is None:
        search = RowQuery(agent, (kind,), RECENT_ROWS, market=market, newest_first=True)
        return (await event_queue.query_rows(search))[::-1], as_of, False
    limit, since_ms = PAGE_ROWS, args.updated_since
    while True:
        rows = await event_queue.query_rows(
            RowQuery(agent, (kind,), limit, market=market, since_ms=since_ms)
        )
        if len(rows) < limit:
            return rows, as_of, False
        if rows[-1].at_ms > since_ms:
            return rows, rows[-1].at_ms, True
        limit *= 2  # A page within one millisecond would never advance `updated_since`.


def _decode_detail(row: Row) -> Excursion | Reduced:
    if row.kind == EXCURSION_KIND:
        return msgspec.json.decode(row.body, type=Excursion)
    return msgspec.json.decode(row.body, type=Reduced)


async def _render_closed_trades(call: Call, rows: list[Row]) -> list[ClosedTradeView]:
    causes: dict[str, str] = {}
    excursions: dict[str, Excursion] = {}
    if rows:
        kinds, since_ms = (KINDS[Reduced], EXCURSION_KIND), rows[0].at_ms
        search = RowQuery(
            call.agent.name, kinds, 25 * PAGE_ROWS, call.market_name, since_ms=since_ms
        )
        detail_rows = await call.services.event_queue.query_rows(search)
        for detail in await map_batches(partial(map, _decode_detail), detail_rows, PAGE_ROWS):
            if isinstance(detail, Excursion):
                excursions[detail.trade] = detail
            else:
                causes[detail.trade] = detail.cause

    def render_row(row: Row) -> ClosedTradeView:
        ended = msgspec.json.decode(row.body, type=Ended)
        trade = ended.trade
        exit_state = TradeExitState(trade.id, trade.agent, trade.market, trade.opened_ms)
        stored = excursions.get(trade.id)
        for extremes in filter(None, map(excursions.get, (trade.id, *trade.merged_ids))):
            exit_state.peak_usd += extremes.peak_usd
            exit_state.worst_usd += extremes.worst_usd
            exit_state.drawdown_usd += extremes.drawdown_usd
        exit_rules.observe_pnl(exit_state, ended.pnl_usd)
        stop_px: Decimal = stored.stop_px if stored and stored.stop_px else trade.stop_px
        return ClosedTradeView(
            id=trade.id,
            market=trade.market,
            side=format_side(trade.side),
            status="closed",
            size=trade.filled,
            entry=round(trade.entry_px, 8),
            stop=stop_px,
            target=(stored and stored.target_px) or trade.target_px,
            pnl_usd=round(ended.pnl_usd, 2),
            opened_ms=trade.opened_ms,
            exit=round(trade.proceeds_usd / trade.filled, 8),
            closed_by=next(filter(None, map(causes.get, (trade.id, *trade.merged_ids))), None),
            closed_ms=row.at_ms,
            **get_extremes(exit_state),
        )

    return await map_batches(partial(map, render_row), rows, ROWS_PER_BATCH)


@operation("list_trades")
async def list_trades(call: Call, args: PollInput) -> Trades:
    """Positions, open trades, and those closed lately or since updated_since (the last as_of)."""
    call.services.exit_monitor.finish_closed_trades()
    rows, as_of, more = await _read_page(call, KINDS[Ended], args)
    closed = await _render_closed_trades(call, rows)
    books = [
        position
        for position in call.client.list_positions()
        if call.market_name in (None, position.market)
    ]
    trades = await render_open_trades(call.services, books)
    positions = await render_positions(call.engine.state, books)
    return Trades(as_of=as_of, more=more, positions=positions, trades=[*trades, *closed])


@operation("list_orders")
async def list_orders(call: Call, args: PollInput) -> Orders:
    """Working orders, and those ended since updated_since."""
    name, market = call.agent.name, args.market and call.resolve_market(args.market).name
    orders = [
        order for position in call.client.list_positions() for order in position.orders.values()
    ]
    if (since_ms := args.updated_since) is not None:
        ended = call.engine.state.account.finished.values()
        orders += [order for order in ended if order.agent == name and order.changed_ms >= since_ms]
    orders = [order for order in orders if market in (None, order.market)]
    return Orders(
        as_of=call.engine.clock(),  # before the batches, so that a change during them is not missed
        orders=await map_batches(partial(map, render_order), orders, ROWS_PER_BATCH),
        entries=[
            EntryView(**msgspec.structs.asdict(get_progress(executor)))
            for executor in call.services.entries.list_executors(name, market)
        ]
        + [
            EntryView(
                **msgspec.structs.asdict(
                    get_trigger_progress(entry, call.engine.state.markets.by_name[entry.market])
                )
            )
            for entry in list_trigger_entries(call.engine.state.account, name, market)
        ]
        + [
            render_twap_exit(call.services, twap)
            for twap in call.services.twap_exits.list_exits(name, market)
        ],
    )


@operation("list_fills")
async def list_fills(call: Call, args: PollInput) -> Fills:
    """Your latest fills, or those since updated_since."""
    rows, as_of, more = await _read_page(call, KINDS[Filled], args)
    fills = [
        FillView(
            id=fill.id,
            time_ms=fill.time_ms,
            market=fill.market,
            side="buy" if fill.side > 0 else "sell",
            size=fill.size,
            price=fill.price,
            fee_usd=fill.fee_usd,
            closed_pnl_usd=fill.closed_pnl_usd,
            order=fill.cloid,
        )
        for fill in (msgspec.json.decode(row.body, type=Filled) for row in rows)
    ]
    return Fills(as_of=as_of, more=more, fills=fills)


OPERATIONS = [whoami, get_account, get_risk_budget, list_trades, list_orders, list_fills]
