"""Recovers orphans: the gateway's own orders and positions whose ledger rows were lost."""

from collections.abc import Callable, Iterable
from decimal import Decimal

from gateway.model.account import State
from gateway.model.changes import Changes
from gateway.model.client_order_id import OWN_CLOID_PREFIX, RECOVERED_AGENT, find_cloid_agent
from gateway.model.events import Maintained
from gateway.model.instrument import get_dex_name, is_spot_coin
from gateway.model.order import Order, Role, Status
from gateway.model.position import Position
from gateway.model.trade import Lot, Trade
from gateway.oms.event_store import EventStore
from gateway.oms.order_sender import OrderSender
from gateway.oms.reconciliation.order_tracker import READ_LAG_MS
from gateway.oms.reconciliation.transactions import TransactionProcessor
from gateway.oms.unrecorded_intervals import CLOCK_TOLERANCE_MS
from gateway.portfolio.fills import create_held_trade
from gateway.protocol import responses
from gateway.protocol.actions import MAX_BATCH, Cancel, OidRef
from gateway.protocol.responses import OpenOrder

RECONCILE_TIMEOUT_SECONDS = 5


def add_adopted_trade(
    state: State, changes: Changes, market: str, agent: str, lot: Lot, read_px: Decimal, now_ms: int
) -> Trade:
    trade_id = f"T{state.account.trades_made + len(changes.trades) + 1}"
    external = state.account.external_positions[market]
    side, entry_px = 1 if external.size > 0 else -1, external.get_entry_px(read_px)
    trade = create_held_trade(trade_id, market, agent, side, lot.stop_px, now_ms)
    trade.limit_px, trade.lots, trade.filled_ms = entry_px, [lot], now_ms
    trade.filled, trade.cost_usd = lot.size, lot.size * entry_px
    changes.trades.append(trade)
    return trade


def _is_exit_of(listed: OpenOrder, position: Position) -> bool:
    """Return False if `listed` predates all open trades: it belonged to an earlier one."""
    latest_ms = listed.timestamp + CLOCK_TOLERANCE_MS
    return any(trade.opened_ms <= latest_ms for trade in position.trades.values())


class OrphanRecovery:
    def __init__(
        self, event_store: EventStore, sender: OrderSender, transactions: TransactionProcessor
    ) -> None:
        self._event_store, self._sender, self._transactions = event_store, sender, transactions
        self._state = event_store.state
        self.positions: dict[str, responses.WirePosition] = {}  # as last read
        self.has_orphaned_orders = False
        self.orphaned_markets: set[str] = set()  # of the orphans in the last list
        # The state lists an agent only after its first entry, whose ledger row may be lost.
        self.list_agent_names: Callable[[], Iterable[str]] = lambda: ()

    async def recover_orders(
        self, listed: list[OpenOrder], dormant: set[int], requested_ms: int
    ) -> list[OpenOrder]:
        """Adopt or cancel the orphans in `listed`, and return the external orders.

        `dormant` holds the oids of child orders whose parent has not filled.
        """
        unknown = [order for order in listed if not self._is_known(order, requested_ms)]
        orphaned = [order for order in unknown if self.is_orphaned(order, requested_ms)]
        self.orphaned_markets = {order.coin for order in orphaned}
        external_orders = [order for order in unknown if order not in orphaned]
        lost_exits = await self._find_lost_exits(external_orders, dormant)
        external_orders = [order for order in external_orders if order not in lost_exits]
        self._state.runtime.external_order_count = len(external_orders)
        self.has_orphaned_orders = bool(orphaned or lost_exits)
        if lost_exits:
            orphaned += await self._recover_exits(lost_exits)
        if orphaned:
            await self._recover_lost_orders(orphaned, dormant)
        self._close_unprotected_orphans(external_orders)
        return external_orders

    def is_orphaned(self, listed: OpenOrder, requested_ms: int) -> bool:
        """Whether `listed` has one of the gateway's cloids and no record."""
        if self._is_known(listed, requested_ms):
            return False
        return any(map(self._is_own, (listed, *listed.children)))

    def _is_known(self, listed: OpenOrder, requested_ms: int) -> bool:
        order = self._transactions.find_own_order(listed.coin, listed.oid, listed.cloid)
        if order is None or order.oid not in (None, listed.oid):
            return False
        return not order.is_finished or requested_ms - order.changed_ms < 2 * READ_LAG_MS

    def _is_own(self, listed: OpenOrder) -> bool:
        if order := self._transactions.find_own_order(listed.coin, listed.oid, listed.cloid):
            return order.oid in (None, listed.oid)
        return (listed.cloid or "").startswith(OWN_CLOID_PREFIX)

    async def _find_lost_exits(
        self, unknown: list[OpenOrder], dormant: set[int]
    ) -> list[OpenOrder]:
        """Return the unrecorded exits that the gateway signed under a caller's cloid.

        They are recognised by their timestamp. An order that may protect the owner's own position
        or entry is never among them, and the exchange's web interface sets no cloid.
        """
        entry_markets = {order.coin for order in unknown if not order.reduce_only}
        candidates = [
            order
            for order in unknown
            if order.cloid and order.oid not in dormant and order.coin not in entry_markets
            if not self._is_modified_externally(order)
            and not self._has_external_position(order.coin)
            if await self._event_store.unrecorded.includes_time(order.timestamp)
        ]
        if candidates:
            await self._transactions.read_fills()
        return [order for order in candidates if not self._has_external_position(order.coin)]

    def _is_modified_externally(self, listed: OpenOrder) -> bool:
        """Detect an external modify, which keeps the cloid and assigns a higher oid."""
        order = self._transactions.find_own_order(listed.coin, listed.oid, listed.cloid)
        return order is not None and listed.oid > (order.oid or 0)

    def _has_external_position(self, market: str) -> bool:
        account, position = self._state.account, self.positions.get(market)
        if external := account.external_positions.get(market):
            return not external.lost_cloid
        return position is not None and market not in account.positions

    async def _recover_exits(self, exits: list[OpenOrder]) -> list[OpenOrder]:
        """Book each exit under its trades, or cancel it. Return those of a lost entry."""
        account, changes = self._state.account, Changes()
        orphans, of_lost_entries = [], []
        for listed in exits:
            position = account.get_position(listed.coin, -listed.sign)
            cloid = (listed.cloid or "").lower()
            is_duplicate = account.get_order(listed.coin, cloid) is not None or any(
                order.cloid == cloid for order in changes.orders
            )
            if listed.coin in account.external_positions:
                of_lost_entries.append(listed)
            elif position and not is_duplicate and _is_exit_of(listed, position):
                changes.orders.append(self._build_order(listed, position.agent, None))
            else:
                orphans.append(listed)
        if changes.orders:
            self._record_recovery(changes)
        if orphans:
            self._event_store.tasks.spawn(self._cancel_orphans(orphans))
        return of_lost_entries

    async def _cancel_orphans(self, orphans: list[OpenOrder]) -> None:
        """Cancel `orphans` once the account is reconciled, which is also when entries resume."""
        health = self._state.runtime
        if await self._event_store.condition.wait_until(
            lambda: not health.unreconciled_reason, RECONCILE_TIMEOUT_SECONDS
        ):
            await self._cancel_orders(
                [order for order in orphans if not self._has_external_position(order.coin)]
            )

    def _record_recovery(self, changes: Changes) -> None:
        reason = "orders of the gateway's own were found without their record"
        self._event_store.record_event(Maintained([reason], changes))
        self._event_store.raise_alert("recovered", reason)

    async def _recover_lost_orders(self, orphaned: list[OpenOrder], dormant: set[int]) -> None:
        """Handle orders whose rows were lost in a power loss: cancel entries, and adopt stops."""
        state, changes = self._state, Changes()
        await self._cancel_orders([order for order in orphaned if not order.reduce_only])
        await self._transactions.read_fills()
        obsolete = [order for order in orphaned if order.reduce_only and not order.is_market_stop]
        for listed in sorted(orphaned, key=lambda order: order.sign * order.trigger_px):
            if listed.is_market_stop:
                trade = self._adopt_for_stop(listed, changes)
                position = state.account.get_position(listed.coin, -listed.sign)
                if listed.oid in dormant:
                    continue
                if owner := trade or (position and position.trades and position):
                    changes.orders.append(self._build_order(listed, owner.agent, trade))
                elif (
                    listed.coin not in state.account.external_positions
                    and not state.runtime.unreconciled_reason
                ):
                    obsolete.append(listed)
        if changes.trades or changes.orders:
            self._record_recovery(changes)
        await self._cancel_orders([order for order in obsolete if order.oid not in dormant])

    def _close_unprotected_orphans(self, external_orders: list[OpenOrder]) -> None:
        """Close gateway-opened positions with no ledger row and no stop in `external_orders`."""
        state, changes = self._state, Changes()
        for market, external in state.account.external_positions.items():
            position, quote = (
                state.account.own_positions.get(market),
                state.markets.quotes.get(market),
            )
            is_opposed = position and position.held and position.side * external.size < 0
            has_owners_stop = any(
                order.coin == market and order.is_market_stop for order in external_orders
            )
            if external.lost_cloid and quote and not (is_opposed or has_owners_stop):
                lot = Lot(abs(external.size), quote.mark)
                trade = self._adopt_trade(market, external.lost_cloid, lot, changes)
                changes.close.append((market, trade.id))
        if changes.trades:
            reason = "an entry was found with neither its record nor its stop, and is being closed"
            self._event_store.record_event(Maintained([reason], changes))
            self._event_store.raise_alert("recovered", reason)

    def _adopt_for_stop(self, stop: OpenOrder, changes: Changes) -> Trade | None:
        state, market = self._state, stop.coin
        external, position = (
            state.account.external_positions.get(market),
            state.account.own_positions.get(market),
        )
        if external is None or external.size * stop.sign > 0:
            return None
        if position and position.held and position.side == stop.sign:
            return None
        adopted = sum(trade.filled for trade in changes.trades if trade.market == market)
        size = min(stop.sz, abs(external.size) - adopted)
        if size <= 0:
            return None
        return self._adopt_trade(market, stop.cloid or "", Lot(size, stop.trigger_px), changes)

    def _adopt_trade(self, market: str, cloid: str, lot: Lot, changes: Changes) -> Trade:
        state, tracked_position = self._state, self._state.account.own_positions.get(market)
        cloid_agent = find_cloid_agent(cloid, (*state.account.agents, *self.list_agent_names()))
        agent = (
            tracked_position.agent
            if tracked_position and tracked_position.trades
            else cloid_agent or RECOVERED_AGENT
        )
        position, now_ms = self.positions.get(market), self._event_store.clock()
        read_px = position.entry_px if position else state.get_position_mark(market)
        trade = add_adopted_trade(state, changes, market, agent, lot, read_px, now_ms)
        trade.is_recovered = True
        state.markets.exit_dexes.add(get_dex_name(market))
        # The caps must include its fee, which is assumed to be the maximum: the taker rate.
        fee_rate = state.get_taker_fee(state.markets.by_name.get(market))
        trade.entry_fees_usd = trade.cost_usd * fee_rate
        return trade

    def _build_order(self, listed: OpenOrder, agent: str, trade: Trade | None) -> Order:
        return Order(
            cloid=(listed.cloid or "").lower(),
            market=listed.coin,
            agent=agent,
            role=Role.STOP if listed.is_market_stop else Role.TARGET,
            side=listed.sign,
            size=listed.sz,
            price=listed.limit_px,
            changed_ms=self._event_store.clock(),
            tif=None if listed.trigger_px else "Gtc",
            trigger_px=listed.trigger_px or None,
            is_market=not listed.order_type.endswith(" Limit"),
            trade=trade.id if trade else None,
            status=Status.OPEN,
            oid=listed.oid,
        )

    async def _cancel_orders(self, orders: list[OpenOrder]) -> None:
        """An order in a market that is not listed yet is left to the next check."""
        markets = self._state.markets
        refs = [
            OidRef(markets.get_asset(order.coin), order.oid)
            for order in orders
            if order.coin in markets.by_name or is_spot_coin(order.coin)
        ][:MAX_BATCH]
        if refs:
            self._event_store.record_event(
                Maintained(["orders without a record are cancelled"], Changes())
            )
            await self._sender.forward_action(Cancel(refs), urgent=True)
