"""The owner's controls over one position, trade or order, whichever agent opened it.

Orders pass through the decision function under the name of that agent, which may be revoked.
Failures raise `UserError`, or `RejectedError` for a refusal.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal

from msgspec import Struct

from gateway.common.cooperative import map_batches
from gateway.common.errors import UserError
from gateway.execution.account_services import AccountServices
from gateway.execution.managed_triggers import get_entry_name
from gateway.execution.order_client import OrderClient, is_working
from gateway.execution.spot_controls import SpotControls, find_spot_controls
from gateway.execution.trade_manager import TradeManager
from gateway.marketdata.symbols import find_exact_matches
from gateway.model.account import Account, find_order
from gateway.model.changes import Changes
from gateway.model.events import Maintained
from gateway.model.holding import list_spot_orders
from gateway.model.instrument import Market
from gateway.model.order import Order, Role
from gateway.model.trade import Trade
from gateway.oms import controls
from gateway.protocol.actions import format_number

CHANNEL = "owner"
ORDERS_PER_BATCH = 150
OWNER_AGENT = "(owner)"  # holds an external position while it is being closed


class OrderView(Struct):
    id: str
    market: str
    trade: str | None
    role: str  # a `Role`, or "trigger" for a trigger entry
    side: str
    size: Decimal
    price: Decimal


def _build_order_views(orders: Iterable[Order]) -> list[OrderView]:
    return [
        OrderView(
            str(order.oid or order.cloid),
            order.market,
            order.trade,
            order.role,
            "buy" if order.side > 0 else "sell",
            order.remaining,
            order.level,
        )
        for order in orders
        if is_working(order) and order.role is not Role.STOP and not order.is_immediate
    ]


def list_unattached_orders(account: Account) -> list[OrderView]:
    """Return the trigger entries and resting spot orders, which belong to no open trade."""
    triggers = [
        OrderView(
            str(entry.orders[0].oid),
            entry.market,
            None,
            "trigger",
            "buy" if entry.side > 0 else "sell",
            entry.size,
            entry.trigger_px,
        )
        for entry in account.trigger_entries.values()
    ]
    return triggers + _build_order_views(list_spot_orders(account.spot_positions))


async def list_cancellable_orders(account: Account) -> list[OrderView]:
    """Return the resting entries, targets and exits. Stops are shown with their trades."""
    positions = account.own_positions.values()
    orders = (order for position in positions for order in position.orders.values())
    views = await map_batches(_build_order_views, orders, ORDERS_PER_BATCH)
    return list_unattached_orders(account) + views


@dataclass
class OwnerControls:
    """`subject` is a market in any spelling, or a trade ID. Each method returns a summary."""

    services: AccountServices
    by: str

    @property
    def _account(self) -> Account:
        return self.services.engine.state.account

    def _create_manager(self, agent: str) -> TradeManager:
        services = self.services
        client = OrderClient(services.engine, agent, services.get_caller, CHANNEL)
        return TradeManager(services, client)

    def _find_holdings(self, subject: str) -> SpotControls | None:
        return find_spot_controls(self.services, self.by, CHANNEL, subject)

    def _find_market(self, subject: str) -> Market | None:
        matches = find_exact_matches(
            self.services.engine.state.markets, subject, self._account.own_positions
        )
        if len(matches) > 1:
            names = ", ".join(market.name for market in matches)
            raise UserError(f"{subject[:80]!r} names several markets: {names}")
        return matches[0] if matches else None

    def _find_trade(self, subject: str) -> Trade | None:
        trade_id = subject.strip().upper()
        return next(
            (trade for trade in self._account.iterate_trades() if trade.id == trade_id), None
        )

    def _select_trades(self, subject: str) -> tuple[Market, list[Trade]]:
        trade = self._find_trade(subject)
        market = self._find_market(trade.market if trade else subject)
        position = market and self._account.own_positions.get(market.name)
        if market and position and position.trades:
            return market, [trade] if trade else list(position.trades.values())
        if market and market.name in self._account.external_positions:
            raise UserError(
                f"{market.name} was opened outside the gateway: close all of it, or adopt it first"
            )
        raise UserError(f"no trade is open for {subject[:80]!r}: see `backstay status`")

    def _list_market_trades(self, market: Market) -> list[Trade]:
        """Include the resting entries on the side that is not held."""
        positions = self._account.list_positions(market.name)
        return [trade for position in positions for trade in position.trades.values()]

    def _record_request(self, text: str, agent: str, market: str | None) -> None:
        event = Maintained([f"asked to {text}"], Changes(), self.by)
        self.services.engine.record_event(event, agent=agent, market=market)

    async def close(self, subject: str) -> str:
        """Close in full. The request is durable, and the stop monitor retries until it fills."""
        if holdings := self._find_holdings(subject):
            return await holdings.close()
        is_trade = self._find_trade(subject) is not None
        market = None if is_trade else self._find_market(subject)
        if (
            market
            and await self._cancel_triggers(market.name, market)
            and not (
                self._list_market_trades(market) or market.name in self._account.external_positions
            )
        ):
            return f"The trigger entries in {market.name} are cancelled; nothing was held."
        if market is None or market.name not in self._account.external_positions:
            market, trades = self._select_trades(subject)
            trades = trades if is_trade else self._list_market_trades(market)
            await self._close_trades(trades, is_whole_market=not is_trade)
            return f"{_format_subject(market, trades)} is closed."
        await self._close_trades(self._list_market_trades(market), is_whole_market=True)
        engine = self.services.engine
        await controls.adopt_position(engine, market.name, OWNER_AGENT, None, self.by)
        await self._close_trades(self._list_market_trades(market), is_whole_market=True)
        return f"{market.name} is closed."

    async def _close_trades(self, trades: list[Trade], *, is_whole_market: bool) -> None:
        if not trades:
            return
        entries = self.services.entries
        executors = entries.find_executors(trades)
        if is_whole_market:
            executors = entries.list_executors(trades[0].agent, trades[0].market)
        for executor in executors:
            executor.stop("the owner closed its trade")
        await controls.close_trades(self.services.engine, trades, self.by)

    async def close_part(self, subject: str, percent: Decimal) -> str:
        if holdings := self._find_holdings(subject):
            return await holdings.close_part(percent)
        market, trades = self._select_trades(subject)
        name, agent = _format_subject(market, trades), trades[0].agent
        self._record_request(f"close {format_number(percent)}% of {name}", agent, market.name)
        closed = await self._create_manager(agent).close_part(market, trades, percent)
        if closed.price is None:
            raise UserError(f"nothing of {name} was closed: the order did not fill")
        size, price = format_number(closed.size), format_number(closed.price)
        return f"Closed {size} of {name} at {price}."

    async def tighten_stop(self, subject: str, stop_px: Decimal) -> str:
        if holdings := self._find_holdings(subject):
            return await holdings.tighten_stop(stop_px)
        market, trades = self._select_trades(subject)
        name, agent = _format_subject(market, trades), trades[0].agent
        request = f"move the stop of {name} to {format_number(stop_px)}"
        self._record_request(request, agent, market.name)
        await self._create_manager(agent).tighten_stop(market, trades, stop_px)
        levels = [trade.side * trade.loosest_px for trade in trades if trade.exposure]
        if not levels:
            return f"{name} has closed."
        return f"The stop of {name} is at {format_number(abs(min(levels)))}."

    async def cancel_orders(self, subject: str) -> str:
        """Cancel one order by its oid or cloid, a trade's entry, or a market's orders but stops."""
        if holdings := self._find_holdings(subject):
            return await holdings.cancel_orders()
        market = self._find_market(subject)
        trigger_count = await self._cancel_triggers(subject.strip(), market)
        if trigger_count and not (market and market.name in self._account.own_positions):
            return (
                f"Cancelled {trigger_count} trigger {'entries' if trigger_count > 1 else 'entry'}."
            )
        agent, order_id, market_name = self._resolve_orders(subject.strip())
        self._record_request(
            f"cancel {order_id or f'the orders in {market_name}'}", agent, market_name
        )
        cancelled = await self._create_manager(agent).cancel_orders(order_id, market_name)
        orders = [self._account.get_order(market_name, cloid) for cloid in cancelled]
        if any(order and not order.is_finished for order in orders):
            raise UserError(
                "the exchange has not confirmed the cancel yet; the gateway keeps trying"
            )
        if not (count := len(cancelled) + trigger_count):
            raise UserError(f"no order was cancelled in {market_name}: only stops are left there")
        return f"Cancelled {count} order{'s' * (count > 1)} in {market_name}."

    async def _cancel_triggers(self, subject: str, market: Market | None) -> int:
        """Cancel the trigger entries in `market`, or with the ID `subject`. Return the count."""
        engine, count = self.services.engine, 0
        for entry in list(self._account.trigger_entries.values()):
            names = (str(entry.orders[0].oid), get_entry_name(entry))
            if subject.upper() in names or (market and market.name == entry.market):
                changes = Changes(released={entry.id: "canceled"})
                event = Maintained([f"cancel the trigger entry {names[1]}"], changes, self.by)
                engine.record_event(event, agent=entry.agent, market=entry.market)
                count += 1
        if count:
            await engine.sync_ledger(engine.ledger.last_seq)
        return count

    def _resolve_orders(self, subject: str) -> tuple[str, str | None, str]:
        """Return the agent, the order ID (None for a whole market) and the market's name."""
        account = self._account
        if trade := self._find_trade(subject):
            return trade.agent, trade.id, trade.market
        is_oid = subject.isascii() and subject.isdigit() and len(subject) <= 20
        for position in account.own_positions.values():
            if order := find_order(account, position, int(subject) if is_oid else subject.lower()):
                if order.role is Role.STOP:
                    raise UserError(
                        f"that stop protects an open {order.market} trade: tighten it, or close"
                    )
                return position.agent, subject, position.market
        market = self._find_market(subject)
        if market and (held := account.own_positions.get(market.name)):
            return held.agent, None, market.name
        raise UserError(f"no order is working for {subject[:80]!r}: see `backstay status`")

    async def set_agent_paused(self, agent: str, *, is_paused: bool) -> None:
        for executor in self.services.entries.list_executors(agent) if is_paused else ():
            executor.stop("the owner paused the agent")
        await controls.set_agent_paused(self.services.engine, agent, self.by, is_paused=is_paused)


def _format_subject(market: Market, trades: list[Trade]) -> str:
    return f"{market.name} ({trades[0].id})" if len(trades) == 1 else market.name
