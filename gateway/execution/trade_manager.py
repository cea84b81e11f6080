"""Entry points that amend, close and cancel one agent's trades. They raise `RejectedError`."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gateway.common.decimals import ZERO
from gateway.common.tasks import await_all
from gateway.execution.account_services import AccountServices
from gateway.execution.exit_rules import get_explicit_settings
from gateway.execution.level_moves import MoveBatch, move_levels
from gateway.execution.managed_triggers import get_entry_name, list_trigger_entries
from gateway.execution.order_client import (
    OrderClient,
    build_limit_order,
    is_working,
)
from gateway.execution.realised_pnl import RealisedPnlMeter
from gateway.execution.target_ladder import Ladder
from gateway.execution.target_replacement import replace_targets
from gateway.model.account import find_order
from gateway.model.instrument import Market
from gateway.model.order import Order, Role
from gateway.model.policy import Exits
from gateway.model.rejection import Code, Refusal, RejectedError, build_rejection, format_usd
from gateway.model.risk_math import get_min_stop_size
from gateway.model.trade import Trade
from gateway.model.trigger_entry import TriggerEntry
from gateway.portfolio.position_updater import get_trade_pnl_usd
from gateway.protocol import actions
from gateway.risk.checks.managed_orders import check_level_side
from gateway.risk.exit_orders import build_loosened_refusal, round_stop_px


class CloseResult(Struct):
    market: Market
    trades: list[Trade]
    size: Decimal
    price: Decimal | None  # The average fill price.
    pnl_usd: Decimal  # Realised by this close.
    trade_pnl_usd: Decimal  # The trades' total, with any remaining size valued at the mark.


class ExitOrderResult(Struct):
    status: Literal["resting", "partial", "filled"]
    size: Decimal
    price: Decimal
    cloid: str | None  # Of a limit order that is on the book.


@dataclass
class TradeManager:
    services: AccountServices
    client: OrderClient

    def find_trades(self, trade_id: str | None, market_name: str | None) -> list[Trade]:
        """Return the open trades with this trade or entry id, in this market. None matches any."""
        open_trades = [
            trade for position in self.client.list_positions() for trade in position.trades.values()
        ]
        candidates = self.find_trades_by_id(trade_id) if trade_id else open_trades
        if matches := [trade for trade in candidates if market_name in (None, trade.market)]:
            return matches
        subject = " in ".join(filter(None, [trade_id and repr(trade_id), market_name]))
        listing = ", ".join(f"{trade.id} ({trade.market})" for trade in open_trades[:20])
        hint = f"your open trades are {listing}" if listing else "you have no open trade"
        raise build_rejection(Code.NO_POSITION, f"no trade is open for {subject}; {hint}")

    def find_trades_by_id(self, trade_id: str) -> list[Trade]:
        trade_id, monitor = trade_id.strip().upper(), self.services.exit_monitor
        trades = (
            trade for position in self.client.list_positions() for trade in position.trades.values()
        )
        return [
            trade for trade in trades if trade_id in (trade.id, monitor.get_exit_state(trade).entry)
        ]

    async def tighten_stop(
        self, market: Market, trades: list[Trade], stop_px: Decimal | None
    ) -> None:
        """Move the stops to `stop_px`, or with None to the average entry price."""
        side = trades[0].side
        selected = trades if stop_px else [trade for trade in trades if trade.held] or trades
        level = round_stop_px(market, side, stop_px or _get_mean_entry_px(selected))
        tighter = [trade for trade in selected if side * (level - trade.loosest_px) > 0]
        self._check_sides(market, tighter, level, "stop")
        if not tighter and stop_px and all(level != trade.loosest_px for trade in trades):
            raise RejectedError(
                _build_loosened_refusal(
                    stop_px, min(trades, key=lambda trade: side * trade.loosest_px)
                )
            )
        for executor in self.services.entries.find_executors(tighter) if tighter else ():
            executor.tighten_stop(level)
        await self._move_levels(
            market, tighter, lambda batch: self.client.tighten_stops(batch, level)
        )

    async def set_targets(self, market: Market, trades: list[Trade], ladder: Ladder) -> None:
        """Replace each trade's targets with `ladder`."""
        for level in ladder:
            self._check_sides(market, trades, level.price, "target")
        for executor in self.services.entries.find_executors(trades):
            executor.set_targets(ladder)
        await self._move_levels(
            market, trades, lambda batch: replace_targets(self.client, market, batch, ladder)
        )

    async def set_exits(
        self, market: Market, trades: list[Trade], exits: Exits, *, replace_all: bool = False
    ) -> None:
        """Change the given keys of the trades' automatic exits, and run any that is already due."""
        settings, monitor = get_explicit_settings(exits), self.services.exit_monitor
        for trade in trades:
            current = {} if replace_all else monitor.get_exit_state(trade).own_exits
            monitor.set_exits(trade, current | settings)
        for executor in self.services.entries.find_executors(trades):
            executor.set_exits(settings if replace_all else executor.exits | settings)
        await self.services.key_values.try_to_save()
        await monitor.run_due_exits(self.client.get_side_position(market, trades[0].side), trades)

    async def _move_levels(
        self, market: Market, trades: list[Trade], move_batch: MoveBatch
    ) -> None:
        try:
            await move_levels(self.client, market, trades, move_batch)
        finally:  # the trades' alert levels follow
            if trades and (position := self.client.get_side_position(market, trades[0].side)):
                still_open = position.get_open_trades(trade.id for trade in trades)
                self.services.exit_monitor.evaluate_or_defer(position, still_open)

    def _check_sides(
        self, market: Market, trades: list[Trade], level: Decimal, kind: Literal["stop", "target"]
    ) -> None:
        quote = self.client.engine.state.get_fresh_quote(market.name, self.client.engine.clock())
        for trade in trades:
            if refusal := check_level_side(trade, level, kind, quote):
                raise RejectedError(refusal)

    async def close_trades(self, trade_id: str | None, market_name: str | None) -> CloseResult:
        """Close the matching trades, and stop the entries that would add to them."""
        client, reason = self.client, "its trade was closed"
        executors = self.services.entries.list_executors(client.agent, market_name)
        if trade_id:
            name = trade_id.strip().upper()
            executors = [item for item in executors if name == item.id or name in item.trade_ids]
        for executor in executors:  # Including those that have filled nothing yet.
            executor.stop(reason)
        try:
            trades = self.find_trades(trade_id, market_name)
            market = client.get_market(trades[0])
        except RejectedError:
            if not executors:
                raise
            market, trades = executors[0].intent.market, []
        earlier_ids = {trade.id for trade in client.engine.state.account.iterate_trades()}
        meter = RealisedPnlMeter(trades)
        size, value_usd = await client.close_trades(market, trades)
        # What is held closes first. A child order in flight is closed after its response.
        await self.services.entries.stop_entries(executors, reason)
        opened = (child.trade for executor in executors for child in executor.children)
        late_trades = [trade for trade in opened if trade and trade.id not in earlier_ids]
        late_size, late_usd = await client.close_trades(market, late_trades)
        return await self._summarize_close(
            market, trades + late_trades, meter, size + late_size, value_usd + late_usd
        )

    async def close_part(
        self, market: Market, trades: list[Trade], percent: Decimal
    ) -> CloseResult:
        meter, size = RealisedPnlMeter(trades), self._get_part_size(market, trades, percent)
        size, value_usd = await self.client.reduce_trades(market, trades, size)
        return await self._summarize_close(market, trades, meter, size, value_usd)

    async def close_in_slices(
        self, exit_id: str, trades: list[Trade], percent: Decimal, minutes: Decimal, slices: int
    ) -> CloseResult:
        """Start a closing TWAP, and return the result of its first slice."""
        client, market = self.client, self.client.get_market(trades[0])
        entries = self.services.entries
        await entries.stop_entries(entries.find_executors(trades), "its trade is being closed")
        size = sum([trade.held for trade in trades], ZERO)
        if percent < 100:
            size = self._get_part_size(market, trades, percent)
        else:
            await client.cancel_orders(client.list_working_entries(trades))
        meter = RealisedPnlMeter(trades)
        size, value_usd = await self.services.twap_exits.start_exit(
            exit_id, client, trades, size, minutes, slices
        )
        await self.services.key_values.try_to_save()
        return await self._summarize_close(market, trades, meter, size, value_usd)

    def _get_part_size(self, market: Market, trades: list[Trade], percent: Decimal) -> Decimal:
        quote = self.client.engine.state.markets.quotes.get(market.name)
        price = quote.mark if quote else trades[0].entry_px
        return _get_partial_size(market, trades, percent, price)

    async def _summarize_close(
        self,
        market: Market,
        trades: list[Trade],
        meter: RealisedPnlMeter,
        size: Decimal,
        value_usd: Decimal,
    ) -> CloseResult:
        await self.client.wait_until_settled(market)
        price = round(value_usd / size, 8) if size else None
        quote = self.client.engine.state.markets.quotes.get(market.name)
        mark = quote.mark if quote else price
        total_usd = sum(
            [get_trade_pnl_usd(trade, mark or trade.entry_px) for trade in trades], ZERO
        )
        pnl_usd = meter.compute_pnl_usd(trades, size, price)
        return CloseResult(market, trades, size, price, pnl_usd, round(total_usd, 2))

    def is_exit(self, market: Market, side: int, *, has_stop: bool) -> bool:
        """Return True for an order with no stop that opposes the agent's position."""
        position = self.client.get_position(market)
        return not has_stop and position is not None and position.held > 0 and position.side != side

    def _build_exit(
        self, market: Market, side: int, size: Decimal, limit_px: Decimal | None
    ) -> actions.WireOrder:
        price = limit_px or self.client.get_exit_px(market, side)
        tif: actions.TimeInForce = "Gtc" if limit_px else "Ioc"
        return build_limit_order(market, side, size, price, tif, reduce_only=True)

    def quote_exit(
        self, market: Market, side: int, size: Decimal, limit_px: Decimal | None
    ) -> Order:
        """Return the order that `place_exit` would send now."""
        action = actions.PlaceOrders([self._build_exit(market, side, size, limit_px)], "na")
        decision = self.client.engine.preview_decision(self.client.build_request(action))
        if decision.refusal:
            raise RejectedError(decision.refusal, {})
        return decision.placed[0]

    async def place_exit(
        self, market: Market, side: int, size: Decimal, limit_px: Decimal | None
    ) -> ExitOrderResult:
        """Send one reduce-only order, at the market if `limit_px` is None."""
        client, position = self.client, self.client.get_position(market)
        order = self._build_exit(market, side, size, limit_px)
        price = Decimal(order.price)
        earlier_cloids = set(position.orders) if position else set()
        try:
            filled, value_usd = (
                await client.send_action(actions.PlaceOrders([order], "na"))
            ).get_fill()
        except RejectedError as rejection:
            raise RejectedError(rejection.refusal, {}) from None
        orders = position.orders.values() if position else ()
        resting = next(
            (new for new in orders if new.cloid not in earlier_cloids and new.tif == "Gtc"), None
        )
        await client.wait_until_settled(market)
        if resting and resting.remaining and not filled:
            return ExitOrderResult("resting", resting.size, price, resting.cloid)
        is_partial = filled < size and position is not None and position.held > 0
        price, cloid = (
            round(value_usd / filled, 8) if filled else price,
            resting.cloid if resting else None,
        )
        return ExitOrderResult("partial" if is_partial else "filled", filled, price, cloid)

    async def cancel_orders(self, order_id: str | None, market_name: str | None) -> list[str]:
        """Cancel an order or entry, or with no `order_id` all but the stops. Return their ids."""
        client, entries = self.client, self.services.entries
        positions = [
            position
            for position in client.list_positions()
            if market_name in (None, position.market)
        ]
        entry_id = order_id and order_id.strip().upper()
        executors = [
            executor
            for executor in entries.list_executors(client.agent, market_name)
            if entry_id in (None, executor.id)
        ]
        twap_exits = [
            twap
            for twap in self.services.twap_exits.list_exits(client.agent, market_name)
            if entry_id in (None, twap.id)
        ]
        triggers = [
            trigger
            for trigger in list_trigger_entries(
                client.engine.state.account, client.agent, market_name
            )
            if entry_id in (None, get_entry_name(trigger))
        ]
        orders: list[Order] = []
        if order_id is None:
            working = [
                order
                for position in positions
                for order in position.orders.values()
                if is_working(order)
            ]
            cancelled_ids = {order.cloid for order in working if order.role is Role.ENTRY}
            orders = [
                order
                for order in working
                if order.role is not Role.STOP
                and order.parent not in cancelled_ids
                and not order.is_immediate
            ]
        elif not (executors or twap_exits or triggers):
            is_oid = order_id.isascii() and order_id.isdigit()
            reference = int(order_id) if is_oid else order_id.lower()
            found = (
                find_order(self.client.engine.state.account, position, reference)
                for position in positions
            )
            resting = {trade.entry for trade in self.find_trades_by_id(order_id)}
            orders = list(filter(None, found))
            orders += [
                order
                for position in positions
                for order in position.orders.values()
                if order.cloid in resting
            ]
            if not orders:
                detail = f"this agent has no working order or entry {order_id!r}; see list_orders"
                raise build_rejection(Code.UNKNOWN_ORDER, detail)
        for executor in executors:
            executor.stop("it was cancelled")
        for twap in twap_exits:
            self.services.twap_exits.cancel_exit(twap)
        await await_all(
            [
                client.cancel_orders(orders),
                entries.stop_entries(executors, "it was cancelled"),
                self._cancel_triggers(triggers),
            ]
        )
        for position in positions:
            await client.wait_until_settled(client.get_market(position))
        cancelled_cloids = [order.cloid for order in orders if order.booked < order.size]
        entry_ids = [item.id for item in executors] + list(map(get_entry_name, triggers))
        return entry_ids + [twap.id for twap in twap_exits] + cancelled_cloids

    async def _cancel_triggers(self, triggers: list[TriggerEntry]) -> None:
        parents = [trigger.orders[0] for trigger in triggers]
        if references := [actions.OidRef(held.wire.asset, held.oid) for held in parents]:
            await self.client.send_action(actions.Cancel(references))


def _build_loosened_refusal(requested_px: Decimal, trade: Trade) -> Refusal:
    detail = (
        f"the stop is at {actions.format_number(trade.loosest_px)}, and can only move "
        f"{'up' if trade.side > 0 else 'down'}; for less risk, use close_trade with a `percent`"
    )
    return replace(build_loosened_refusal(requested_px, trade.loosest_px), detail=detail)


def _get_mean_entry_px(trades: list[Trade]) -> Decimal:
    size = sum([trade.held for trade in trades], ZERO)
    cost_usd = sum([trade.held * trade.entry_px for trade in trades], ZERO)
    return round(cost_usd / size, 12) if size else trades[0].entry_px


def _get_partial_size(
    market: Market, trades: list[Trade], percent: Decimal, price: Decimal
) -> Decimal:
    held = sum([trade.held for trade in trades], ZERO)
    if not held:
        raise build_rejection(
            Code.NO_POSITION, "nothing has filled yet; leave out `percent` to cancel it"
        )
    size, min_size = market.round_size(held * percent / 100), get_min_stop_size(market, price)
    if size < min_size:
        enough = min(100, (100 * min_size / held).to_integral(ROUND_CEILING))
        detail = (
            f"a part must be worth {format_usd(min_size * price)}, "
            f"and this is {format_usd(size * price)}"
        )
        raise build_rejection(Code.ORDER_TOO_SMALL, detail, percent=enough)
    return size
