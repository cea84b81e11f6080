"""The owner's controls. Each is durable when it returns, unless `ledger.failure` is set."""

from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

from gateway.common.errors import UserError
from gateway.exchange.errors import ExchangeError
from gateway.model.account import EntryCutoff, State
from gateway.model.changes import Changes
from gateway.model.events import Event, Halted, Maintained, Unlocked
from gateway.model.holding import (
    Holding,
    iterate_holdings,
    list_pending_spot_orders,
    list_spot_buys,
)
from gateway.model.risk_math import shift_price
from gateway.model.trade import Lot, Trade
from gateway.oms.action_queue import EXHAUSTED
from gateway.oms.engine import OrderEngine
from gateway.oms.reconciliation.orphan_recovery import add_adopted_trade
from gateway.portfolio.limits import get_drawdown_pct
from gateway.portfolio.trigger_entries import select_trigger_cancels
from gateway.protocol.actions import format_number
from gateway.risk.exit_orders import round_stop_px
from gateway.risk.spot_maintenance import list_unsold_markets

FLATTEN_TIMEOUT_SECONDS = 10


async def _apply_event(engine: OrderEngine, event: Event, **tags: str) -> None:
    seq = engine.record_event(event, **tags)
    engine.stop_monitor.check_all_markets()
    await engine.sync_ledger(seq)


async def _wait_until_settled(engine: OrderEngine) -> None:
    account = engine.state.account

    def is_settled() -> bool:
        has_pending = any(position.pending_cloids for position in account.own_positions.values())
        has_buys = account.halted and list_spot_buys(account.spot_positions)
        return not (has_pending or has_buys or list_pending_spot_orders(account.spot_positions))

    await engine.wait_until(is_settled, 3)


def _end_undecided_entries(
    engine: OrderEngine, control: str, by: str, agent: str | None = None
) -> None:
    engine.state.runtime.entry_cutoffs.append(EntryCutoff(control, agent))
    for pending in list(engine.approvals.pending.values()):
        if agent in (None, pending.agent):
            engine.approvals.resolve_approval(pending.id, approve=False, by=by)


def _build_entry_cancels(engine: OrderEngine, agent: str | None = None) -> Changes:
    trades = [
        trade for trade in engine.state.account.iterate_trades() if agent in (None, trade.agent)
    ]
    spot_buys = list_spot_buys(engine.state.account.spot_positions, agent)
    return Changes(
        cancel=[(trade.market, trade.entry) for trade in trades if trade.entry]
        + [(order.market, order.cloid) for order in spot_buys],
        released=select_trigger_cancels(engine.state.account, agent),
    )


async def halt_account(engine: OrderEngine, by: str) -> None:
    """Refuse entries and cancel resting ones. Stops and exits still work."""
    _end_undecided_entries(engine, "halt", by)
    await _apply_event(engine, Halted(by, halted=True, reason=engine.state.account.halt_reason))
    await _wait_until_settled(engine)


async def resume_account(engine: OrderEngine, by: str) -> None:
    await _apply_event(engine, Halted(by, halted=False))


async def set_agent_paused(engine: OrderEngine, agent: str, by: str, *, is_paused: bool) -> None:
    """A pause refuses the entries of `agent`, and cancels those that rest or await approval."""
    changes = Changes()
    if is_paused:
        _end_undecided_entries(engine, "pause", by, agent)
        changes = _build_entry_cancels(engine, agent)
    changes.paused[agent] = is_paused
    reason = "agent paused" if is_paused else "agent resumed"
    await _apply_event(engine, Maintained([reason], changes, by), agent=agent)
    await _wait_until_settled(engine)


async def flatten_account(engine: OrderEngine, by: str) -> None:
    """Close all of the gateway's trades. The stop monitor retries until they are closed."""
    _end_undecided_entries(engine, "flatten", by)
    changes, account = _build_entry_cancels(engine), engine.state.account
    changes.close = [(trade.market, trade.id) for trade in account.iterate_trades()]
    changes.close += [(held.market, held.id) for held in iterate_holdings(account.spot_positions)]
    await _apply_event(engine, Maintained(["flatten"], changes, by))
    await _wait_until_closed(engine, changes)


async def close_trades(engine: OrderEngine, trades: list[Trade], by: str) -> None:
    """Close `trades` of one market, and cancel their entries. The stop monitor retries."""
    market, agent = trades[0].market, trades[0].agent
    changes = Changes(
        cancel=[(market, trade.entry) for trade in trades if trade.entry],
        close=[(market, trade.id) for trade in trades],
    )
    reason = f"close {market}" + (f" ({trades[0].id})" if len(trades) == 1 else "")
    await _apply_event(engine, Maintained([reason], changes, by), agent=agent, market=market)
    await _wait_until_closed(engine, changes)


async def close_holdings(engine: OrderEngine, holdings: list[Holding], by: str) -> None:
    """Sell `holdings` of one market, and cancel their orders. The spot monitor retries."""
    market = holdings[0].market
    changes = Changes(close=[(market, holding.id) for holding in holdings])
    await _apply_event(engine, Maintained([f"close {market}"], changes, by), market=market)
    await _wait_until_closed(engine, changes)


def list_unclosed_markets(state: State, changes: Changes) -> list[str]:
    """Return the markets in which a trade or holding of `changes.close` is still open."""
    account = state.account
    unclosed = [key[0] for key in changes.close if account.find_trade_position(*key)]
    return sorted({*unclosed, *list_unsold_markets(state, changes)})


async def _wait_until_closed(engine: OrderEngine, changes: Changes) -> None:
    def list_open_markets() -> list[str]:
        return list_unclosed_markets(engine.state, changes)

    throttle = engine.sender.action_queue
    is_closed = await engine.wait_until(lambda: not list_open_markets(), FLATTEN_TIMEOUT_SECONDS)
    if not is_closed and throttle.is_active:  # the exchange then takes one action per interval
        is_closed = await engine.wait_until(
            lambda: not list_open_markets(), FLATTEN_TIMEOUT_SECONDS + 2
        )
    if not is_closed:
        cause = f": {EXHAUSTED}" if throttle.is_active else ""
        markets = ", ".join(list_open_markets())
        raise UserError(f"{markets} could not be closed yet{cause}; the gateway keeps trying")
    await _wait_until_settled(engine)


async def unlock_account(
    engine: OrderEngine, by: str, agent_limits_pct: Iterable[Decimal] = ()
) -> None:
    """Accept an unexplained balance, and end a lockout. Only the latter resets the peak.

    An agent is locked out if the drawdown has reached its own limit, one of `agent_limits_pct`.
    """
    account = engine.state.account
    drawdown = get_drawdown_pct(account.peak_usd, engine.state.get_equity_usd())
    limit_pct = min([engine.policy.max_drawdown_pct, *agent_limits_pct])
    was_locked = account.locked or max(drawdown, account.deepest_drawdown_pct) >= limit_pct
    await accept_exchange(engine, by)
    if was_locked:
        await _apply_event(engine, Unlocked(by, engine.state.get_equity_usd()))


def can_accept_exchange(engine: OrderEngine) -> bool:
    """Return True if the balance is unexplained, as opposed to merely unread."""
    return engine.reconciler.can_accept_exchange


async def accept_exchange(engine: OrderEngine, by: str) -> None:
    """Accept an unexplained balance. The drawdown and any lockout are unchanged."""
    try:
        await engine.reconciler.accept_exchange(by)
    except ExchangeError as error:
        raise UserError(f"the account cannot be read, so it stays as it is: {error}") from None
    await engine.sync_ledger(engine.ledger.last_seq)


async def reread_account(engine: OrderEngine, by: str) -> None:
    """Book a change that was made on the exchange, and accept what stays unexplained."""
    await engine.reconciler.read_allowance()
    await engine.reconcile_account()
    await accept_exchange(engine, by)


async def cancel_agent_entries(engine: OrderEngine, agent: str, by: str) -> None:
    """Cancel a revoked agent's entries and pending approvals. Its stops remain."""
    _end_undecided_entries(engine, "revocation", by, agent)
    changes = _build_entry_cancels(engine, agent)
    if changes.cancel or changes.released:
        await _apply_event(engine, Maintained(["the agent was revoked"], changes, by), agent=agent)


async def adopt_position(
    engine: OrderEngine, market: str, agent: str, stop_px: Decimal | None, by: str
) -> None:
    """Assign an external position to `agent`, with a stop at `stop_px` or the policy's."""
    with suppress(ExchangeError):
        await engine.reconcile_account()
    changes = plan_adoption(engine, market, agent, stop_px)
    await _apply_event(engine, Maintained(["adopted"], changes, by), agent=agent, market=market)
    await _wait_until_settled(engine)


def plan_adoption(engine: OrderEngine, market: str, agent: str, stop_px: Decimal | None) -> Changes:
    """Return the changes of `adopt_position`. The state is not modified."""
    state = engine.state
    external, tracked_position = (
        state.account.external_positions.get(market),
        state.account.own_positions.get(market),
    )
    position = engine.reconciler.orphans.positions.get(market)
    quote = state.get_fresh_quote(market, engine.clock())
    if external is None or position is None:
        raise UserError(f"there is no {market!r} position that was opened outside the gateway")
    side = 1 if external.size > 0 else -1
    if tracked_position and (tracked_position.agent, tracked_position.side) != (agent, side):
        raise UserError(
            f"{tracked_position.agent!r} has orders in {market}; cancel them, or adopt for it"
        )
    if quote is None:
        raise UserError(f"{market} has no fresh price")
    if stop_px is None:
        stop_px = shift_price(quote.mark, -side, engine.policy.stops.attach_distance_pct)
    if not stop_px.is_finite() or not 0 < stop_px < 10**12 or side * (quote.mark - stop_px) <= 0:
        direction = "below" if side > 0 else "above"
        raise UserError(f"the stop must be {direction} the mark of {format_number(quote.mark)}")
    changes = Changes()
    lot = Lot(abs(external.size), round_stop_px(state.markets.by_name[market], side, stop_px))
    add_adopted_trade(state, changes, market, agent, lot, position.entry_px, engine.clock())
    return changes
