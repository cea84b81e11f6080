"""Fill processing. Risk is released in the same step that books the loss."""

from collections.abc import Iterator
from decimal import Decimal

from msgspec.structs import replace

from gateway.common.decimals import ZERO
from gateway.model.account import (
    BASE_TAKER_FEE,
    CLOCK_SLACK_MS,
    Account,
    ExternalPosition,
    LimitUsage,
)
from gateway.model.client_order_id import find_cloid_agent
from gateway.model.events import Filled, Reduced
from gateway.model.order import Order, Role
from gateway.model.position import Position
from gateway.model.risk_math import Costs
from gateway.model.trade import Lot, Trade, add_to_lots
from gateway.portfolio.order_state_machine import OrderEvent, apply_transition
from gateway.portfolio.position_updater import PositionUpdater
from gateway.protocol.actions import format_number


def apply_fill(
    updater: PositionUpdater, holder: PositionUpdater, order: Order | None, fill: Filled
) -> None:
    """`updater` is for the position of `order`, and `holder` for the one that can hold quantity."""
    account, position = updater.account, updater.position
    account.last_prices[fill.market] = fill.price
    set_net_size(
        account, fill.market, account.positions.get(fill.market, ZERO) + fill.side * fill.size
    )
    if fill.is_valued:
        account.cash_usd -= fill.side * fill.size * fill.price + fill.fee_usd
    if order:
        order.booked, order.changed_ms = order.booked + fill.size, updater.now_ms
        if order.booked >= order.size:
            apply_transition(order, OrderEvent.ENDED)
            order.final_size = order.booked
    updater.is_urgent |= not (
        order and order.cloid in position.orders and order.role is Role.ENTRY and order.is_immediate
    )
    trade, own_size = None, ZERO
    if order and order.role is Role.ENTRY:
        # The exchange nets the two sides.
        if holder is not updater and holder.position.held and not fill.is_detached:
            own_size = _close_quantity(holder, fill, min(fill.size, holder.position.held), order)
            holder.is_urgent = updater.is_urgent = True
        if own_size < fill.size:
            trade = _apply_entry_fill(updater, order, _deduct_size(fill, own_size))
            own_size = fill.size if trade else own_size
        elif order.cloid in position.orders:
            updater.handle_entry_change(order)
    elif order and fill.side != position.side:
        own_size = _close_quantity(updater, fill, min(fill.size, position.held), order)
    previous = account.external_positions.get(fill.market)
    if not fill.is_detached:
        own_size += close_excess_quantity(updater if position.held else holder, fill)
    external = account.external_positions.get(fill.market)
    if external and external is not previous and external.size * fill.side > 0:
        _record_external_fill(external, previous, fill)
    if own_size < fill.size:
        pnl_usd = (fill.closed_pnl_usd - fill.fee_usd) * (fill.size - own_size) / fill.size
        # If an entry's record was lost, the PnL still counts towards its agent's caps.
        lost_cloid = (previous and previous.lost_cloid) or fill.lost_cloid
        agent = find_cloid_agent(lost_cloid, account.agents) if lost_cloid else None
        _book_day_pnl(updater, fill, agent, pnl_usd)
        if fill.closed_pnl_usd:
            _book_loss(updater, fill, agent, pnl_usd)
    if order:
        updater.index_order(order)
    updater.tighten_to_stops(trade)


def _deduct_size(fill: Filled, size: Decimal) -> Filled:
    """Return what is left of `fill` after `size`, with its share of the fee."""
    if not size:
        return fill
    fee_usd = fill.fee_usd - fill.fee_usd * size / fill.size
    return replace(fill, size=fill.size - size, fee_usd=fee_usd)


def _record_external_fill(
    external: ExternalPosition, previous: ExternalPosition | None, fill: Filled
) -> None:
    # A known order opens external quantity only if it is booked out of order. Recovery closes it.
    own_cloid = fill.lost_cloid or fill.cloid
    external.lost_cloid = own_cloid if previous is None or previous.lost_cloid else None
    if previous is None or previous.size * external.size < 0:
        external.filled_px = fill.price
    elif previous.filled_px:
        cost_usd = previous.size * previous.filled_px + (external.size - previous.size) * fill.price
        external.filled_px = cost_usd / external.size


def set_net_size(account: Account, market: str, size: Decimal) -> None:
    if size:
        account.positions[market] = size
    else:
        account.positions.pop(market, None)
        account.last_prices.pop(market, None)


def close_excess_quantity(updater: PositionUpdater, fill: Filled) -> Decimal:
    """Close the held quantity that exceeds the exchange position, and return its size."""
    account, position = updater.account, updater.position
    net_size = account.positions.get(position.market, ZERO)
    excess_size = position.held - max(ZERO, position.side * net_size)
    closed = _close_quantity(updater, fill, excess_size, None) if excess_size > 0 else ZERO
    update_external_position(account, position)
    return closed


def update_external_position(account: Account, position: Position) -> None:
    size = account.positions.get(position.market, ZERO) - position.side * position.held
    previous = account.external_positions.get(position.market)
    if not size:
        account.external_positions.pop(position.market, None)
    elif previous is None or previous.size != size:
        same_side = previous if previous and previous.size * size > 0 else ExternalPosition(size)
        filled_px = same_side.filled_px if abs(size) < abs(same_side.size) else None
        account.external_positions[position.market] = ExternalPosition(
            size, None, same_side.lost_cloid, filled_px
        )


def _apply_entry_fill(updater: PositionUpdater, entry: Order, fill: Filled) -> Trade | None:
    position = updater.position
    trade = position.trades.get(entry.trade or "") or _restore_trade(updater, entry)
    if trade is None:
        return None
    updater.update_totals(trade, -1)
    add_to_lots(trade.lots, fill.size, trade.stop_px)
    cost_usd = fill.size * fill.price
    trade.filled += fill.size
    trade.filled_ms = trade.filled_ms or updater.now_ms
    trade.cost_usd += cost_usd
    trade.entry_fees_usd += fill.fee_usd
    trade.pending = entry.remaining if trade.entry else ZERO
    updater.update_totals(trade, 1)
    _book_day_pnl(updater, fill, trade.agent, -fill.fee_usd)
    if trade.side * (fill.price - trade.first_stop_px) <= 0:
        text = (
            f"{trade.id} filled {format_number(fill.size)} {fill.market} "
            f"at {format_number(fill.price)}, past "
            f"its stop at {format_number(trade.first_stop_px)}; "
            "it is closed once the mark is past it too"
        )
        updater.alerts.append(("filled_past_stop", text))
    leverage = updater.account.leverage.get(position.market)
    margin_usd = cost_usd / leverage.value if leverage else ZERO
    position.raw_usd += margin_usd - position.side * cost_usd - fill.fee_usd
    if trade.entry:
        updater.handle_entry_change(entry)
    else:
        position.loosest = None
    return trade


def _restore_trade(updater: PositionUpdater, entry: Order) -> Trade | None:
    """Recreate the trade of an expired `entry` that filled late, so that it gets a stop."""
    position, stop_px = updater.position, entry.stop_px
    is_taken = any(
        other.trades and other.agent != entry.agent
        for other in updater.account.list_positions(position.market)
    )
    if is_taken or stop_px is None or entry.trade is None:
        return None
    trade = create_held_trade(
        entry.trade, position.market, entry.agent, entry.side, stop_px, updater.now_ms
    )
    trade.limit_px = entry.price
    updater.add_trade(trade)
    for order in position.orders.values():  # their cancels are still under way
        if order.trade == trade.id:
            position.unassigned_cloids.pop(order.cloid, None)
            trade.orders.append(order.cloid)
    return trade


def create_held_trade(
    trade_id: str, market: str, agent: str, side: int, stop_px: Decimal, now_ms: int
) -> Trade:
    """Create a trade for a quantity that no recorded decision opened."""
    costs = Costs(BASE_TAKER_FEE, BASE_TAKER_FEE + Decimal("0.001"))
    return Trade(trade_id, market, agent, side, stop_px, stop_px, stop_px, costs, now_ms, ZERO)


def _iterate_lots_to_close(
    position: Position, order: Order | None, fill: Filled
) -> Iterator[tuple[Trade, Lot]]:
    """Yield the lots of `order`'s trade first: tightest first for a stop, else loosest first."""
    direction = -position.side if order and order.role is Role.STOP else position.side
    if own_trade := position.trades.get((order and order.trade) or ""):
        for lot in sorted(own_trade.lots, key=lambda lot: direction * lot.stop_px):
            yield own_trade, lot
    all_lots = [(trade, lot) for trade in position.trades.values() for lot in trade.lots]
    all_lots.sort(key=lambda pair: direction * pair[1].stop_px)
    if fill.is_detached:  # its own entry was booked last, and the other trades had not begun
        all_lots.sort(key=lambda pair: -pair[0].filled_ms)
    yield from all_lots


def _close_quantity(
    updater: PositionUpdater, fill: Filled, size: Decimal, order: Order | None
) -> Decimal:
    position, remaining_size = updater.position, size
    if not size:
        return ZERO
    position.raw_usd -= position.raw_usd * size / position.held
    cause = "outside" if order is None else str(order.role)
    if order and order.role is Role.ENTRY:
        cause = str(Role.EXIT)
    elif order and order.is_repair and order.is_immediate:
        cause = "guardian"
    elif fill.is_liquidation:
        cause = "liquidation"
    for trade, lot in _iterate_lots_to_close(position, order, fill):
        closed_size = min(remaining_size, lot.size)
        fee_usd = fill.fee_usd * closed_size / fill.size
        updater.update_totals(trade, -1)
        lot.size -= closed_size
        trade.lots = [lot for lot in trade.lots if lot.size]
        trade.proceeds_usd += closed_size * fill.price
        trade.exit_fees_usd += fee_usd
        updater.update_totals(trade, 1)
        position.loosest = None
        exit_pnl_usd = trade.side * closed_size * (fill.price - trade.entry_px) - fee_usd
        _book_day_pnl(updater, fill, trade.agent, round(exit_pnl_usd, 10))
        pnl_usd = round(exit_pnl_usd - trade.entry_fees_usd * closed_size / trade.filled, 10)
        _book_loss(updater, fill, trade.agent, pnl_usd)
        updater.results.append(
            Reduced(trade.id, trade.market, trade.agent, closed_size, fill.price, pnl_usd, cause)
        )
        updater.end_if_empty(trade)
        remaining_size -= closed_size
        if not remaining_size:
            break
    return size


def _get_usages(account: Account, agent: str | None) -> tuple[LimitUsage, ...]:
    return account.get_usages(agent) if agent else (account.total,)


def _book_day_pnl(
    updater: PositionUpdater, fill: Filled, agent: str | None, pnl_usd: Decimal
) -> None:
    """Daily PnL counts each fee when it is paid, so a close excludes its entry's fee."""
    for usage in _get_usages(updater.account, agent):
        usage.add_day_pnl(pnl_usd, fill.time_ms, updater.now_ms)


def _book_loss(updater: PositionUpdater, fill: Filled, agent: str | None, pnl_usd: Decimal) -> None:
    """For loss decay. A loss that is found late decays from the time of its fill."""
    if pnl_usd < 0:
        at_ms = min(updater.now_ms, fill.time_ms + CLOCK_SLACK_MS)
        for usage in _get_usages(updater.account, agent):
            usage.losses.add_loss(at_ms, -round(pnl_usd, 8), updater.account.loss_memory_ms)
