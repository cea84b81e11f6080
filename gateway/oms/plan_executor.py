"""Executes a recorded decision, and collects a result for each item of the request."""

import asyncio
from typing import Any

from gateway.model.account import Leverage
from gateway.model.changes import Changes
from gateway.model.events import AlgoOrderChanged, LeverageSet, Maintained
from gateway.model.order import Order, Role, Status
from gateway.model.rejection import Code, Refusal, format_usd
from gateway.oms.event_store import EventStore
from gateway.oms.order_sender import ACTION_LIFE_MS, NO_REPLY_REFUSAL, OrderSender
from gateway.oms.results import (
    ActionResult,
    CancelledResult,
    Failure,
    OrderResult,
    RestingResult,
    WaitingResult,
    is_unknown,
)
from gateway.portfolio import stop_coverage
from gateway.portfolio.margin import get_margin_top_up_usd
from gateway.portfolio.position_updater import count_recent_failures
from gateway.protocol import actions
from gateway.risk.amendments import CANCEL_MISSING
from gateway.risk.decision import Batch, Decision

CANCEL_TIMEOUT_SECONDS = 6
STOP_REPAIR_TIMEOUT_SECONDS = 2


class PlanExecutor:
    def __init__(self, event_store: EventStore, sender: OrderSender) -> None:
        self._event_store, self._sender, self._state = event_store, sender, event_store.state
        self._cancelling: set[tuple[str, int]] = set()  # TWAPs and trailing stops, by market and id

    async def execute_decision(
        self, decision: Decision, result: OrderResult, tags: dict[str, Any]
    ) -> None:
        for index, refusal in decision.refused.items():
            result.refuse_item(index, refusal)
        for index, order in decision.placed.items():
            if order.status is not Status.SENT:  # held locally, and possibly cancelled since
                result.items[index] = WaitingResult()
        if decision.held_oids or decision.held_cancels:
            result.items |= {index: RestingResult(oid) for index, oid in decision.held_oids.items()}
            result.items |= dict.fromkeys(decision.held_cancels, CancelledResult())
            result.has_run = True
        steps = [self._place_batch(batch, decision, result, tags) for batch in decision.batches]
        if decision.cancelled:
            steps.append(self._report_cancels(decision.cancelled, result))
        steps += [
            self._forward_action(index, action, result, tags)
            for index, action in decision.forward.items()
        ]
        if len(steps) == 1:
            await steps[0]
        else:
            result.has_run |= bool(decision.placed) and not steps
            await asyncio.gather(*steps)

    async def _place_batch(
        self, batch: Batch, decision: Decision, result: OrderResult, tags: dict[str, Any]
    ) -> None:
        action_result, item_results = await self._sender.place_batch(batch, **tags)
        result.has_run |= action_result.error is None
        by_cloid = {
            order.cloid: status for order, status in zip(batch.orders, item_results, strict=True)
        }
        first_order, entry_error = batch.orders[0], None
        if first_order.role is Role.ENTRY:
            if isinstance(item_results[0], Failure):
                entry_error = item_results[0]
            elif len(item_results) > 1 and isinstance(item_results[1], Failure):
                stop = batch.orders[1]  # a spot buy has none
                by_cloid[stop.cloid] = await self._wait_for_repaired_stop(stop) or item_results[1]
        for index, order in decision.placed.items():
            if order.cloid in by_cloid:
                result.items[index] = by_cloid[order.cloid]
            if entry_error and order.trade == first_order.trade:
                # The stop monitor cancels any order that was accepted with a failed entry.
                result.items[index] = entry_error
                if index in decision.clamp_refusals and "could not immediately match" in str(
                    entry_error
                ):
                    result.refuse_item(index, decision.clamp_refusals[index])
        get_order = self._state.account.get_order
        replaced = [get_order(new.market, new.replaces) for new in batch.orders if new.replaces]
        if replaced:
            await self._wait_until_cancelled(
                [order for order in replaced if order and order.cancel_requested_ms]
            )

    async def _wait_for_repaired_stop(self, stop: Order) -> RestingResult | None:
        """Wait for the replacement of a rejected `stop`. Return None on timeout.

        Clients raise on any error status, so the replacement is reported instead of the rejection.
        """

        def find_active_stops() -> list[Order]:
            position = self._state.account.get_position(stop.market, stop.position_side)
            trade = position.trades.get(stop.trade or "") if position else None
            orders = position.get_orders(trade) if position and trade else [stop]
            stops = [order for order in orders if order.role is Role.STOP]
            return [
                stop_order
                for stop_order in stops
                if (stop_order is stop and not trade) or stop_coverage.is_retained(stop_order)
            ]

        await self._event_store.condition.wait_until(find_active_stops, STOP_REPAIR_TIMEOUT_SECONDS)
        oid = next(
            (
                stop_order.oid
                for stop_order in find_active_stops()
                if stop_coverage.is_retained(stop_order)
            ),
            None,
        )
        return RestingResult(oid) if oid else None

    async def _wait_until_cancelled(self, orders: list[Order]) -> None:
        requested_ms, unsettled = self._event_store.clock(), list(orders)

        def is_settled(order: Order) -> bool:
            if order.status is Status.ENDED:
                return order.final_size is not None
            return self._find_replacement_error(order, requested_ms) is not None

        def are_all_settled() -> bool:  # amortised O(1), since it runs after every event
            while unsettled and is_settled(unsettled[-1]):
                unsettled.pop()
            return not unsettled

        await self._event_store.condition.wait_until(are_all_settled, CANCEL_TIMEOUT_SECONDS)

    def _find_replacement_error(self, order: Order, requested_ms: int) -> str | None:
        """Return the placement error that keeps the stop `order` from being replaced, if any."""
        position = self._state.account.get_position(order.market, order.position_side)
        if order.role is not Role.STOP or position is None or order.cancel_sent_ms:
            return None
        trades = (
            [position.trades[order.trade]]
            if order.trade in position.trades
            else position.trades.values()
        )
        if not any(count_recent_failures(trade, requested_ms) > 1 for trade in trades):
            return None
        finished = reversed(self._state.account.finished.values())
        return next((order.error for order in finished if order.is_repair and order.error), None)

    async def _report_cancels(self, cancelled: dict[int, Order], result: OrderResult) -> None:
        groups = {index: self._list_cancelling(order) for index, order in cancelled.items()}
        await self._wait_until_cancelled([order for group in groups.values() for order in group])
        result.has_run = True
        for index, cancelling in groups.items():
            self._report_cancel(index, cancelling, result)

    def _list_cancelling(self, order: Order) -> list[Order]:
        """The caller may use the cloid of any replaced order, whose own cancel can be late."""
        if not (order.replaces or order.aliases):
            return [order]
        cloids = {cloid for cloid in (order.replaces, *order.aliases) if isinstance(cloid, str)}
        replaced = [self._state.account.get_order(order.market, cloid) for cloid in sorted(cloids)]
        return [order, *(order for order in replaced if order and order.cancel_requested_ms)]

    def _report_cancel(self, index: int, cancelling: list[Order], result: OrderResult) -> None:
        order = cancelling[0]
        if all(order.status is Status.ENDED for order in cancelling):
            has_filled = max(order.booked, order.final_size or 0) >= order.size
            result.items[index] = CANCEL_MISSING if has_filled else CancelledResult()
        elif error := self._find_replacement_error(order, self._event_store.clock()):
            detail = f"this stop stays until another can take its place: {error}"
            result.refuse_item(index, Refusal(Code.EXCHANGE_ERROR, detail))
        else:
            result.items[index] = NO_REPLY_REFUSAL

    async def _forward_action(
        self, index: int, action: actions.TradingAction, result: OrderResult, tags: dict[str, Any]
    ) -> None:
        if isinstance(action, actions.UpdateLeverage):
            result.items[index] = await self.set_leverage(action, by_caller=True, **tags)
            return
        market = self._state.markets.by_asset[actions.get_primary_asset(action)].name
        if isinstance(action, actions.Cancel | actions.TwapCancel):
            await self._cancel_native_order(index, market, action, result, tags)
            return
        adds_risk = isinstance(action, actions.UpdateIsolatedMargin) and action.micro_usd < 0
        action_result = await self._sender.forward_action(action, urgent=not adds_risk, **tags)
        _store_action_result(result, index, action_result)
        if isinstance(action, actions.TwapOrder | actions.TrailingStop):
            for native_id in _find_order_ids(action_result.response):
                is_twap = isinstance(action, actions.TwapOrder)
                self._event_store.record_event(AlgoOrderChanged(market, native_id, is_twap), **tags)

    async def _cancel_native_order(
        self,
        index: int,
        market: str,
        action: actions.Cancel | actions.TwapCancel,
        result: OrderResult,
        tags: dict[str, Any],
    ) -> None:
        """Cancel a TWAP or trailing stop. A duplicate is answered locally to save an action."""
        native_id = action.cancels[0].oid if isinstance(action, actions.Cancel) else action.twap_id
        position = self._state.account.own_positions.get(market)
        if (
            position is None
            or native_id not in position.algo_orders
            or (market, native_id) in self._cancelling
        ):
            result.refuse_item(index, CANCEL_MISSING)
            return
        self._cancelling.add((market, native_id))
        try:
            action_result = await self._sender.forward_action(action, urgent=True, **tags)
        finally:
            self._cancelling.remove((market, native_id))
        _store_action_result(result, index, action_result)
        if not action_result.error:
            self._event_store.record_event(
                AlgoOrderChanged(market, native_id, is_gone=True), **tags
            )

    async def set_own_leverage(self, action: actions.UpdateLeverage, **tags: Any) -> Failure | None:
        """Set a leverage that the gateway chose, after adding the margin that it requires."""
        state, market = self._state, self._state.markets.by_asset[action.asset].name
        requested = Leverage(action.leverage, action.is_cross)
        if top_up_usd := get_margin_top_up_usd(state, market, requested):
            is_long = state.account.own_positions[market].side > 0
            top_up = actions.UpdateIsolatedMargin(action.asset, is_long, int(top_up_usd.scaleb(6)))
            if error := (await self._sender.forward_action(top_up, urgent=False, **tags)).error:
                self._release_market(market)
                return error
            position = state.account.own_positions.get(market)
            if position and position.held and (position.side > 0) == is_long:
                reason = f"{format_usd(top_up_usd)} of margin added, for {action.leverage}x"
                changes = Changes(margin_removed_usd={market: -top_up_usd})
                self._event_store.record_event(Maintained([reason], changes), **tags)
        return await self.set_leverage(action, by_caller=False, **tags)

    async def set_leverage(
        self, action: actions.UpdateLeverage, *, by_caller: bool, **tags: Any
    ) -> Failure | None:
        """Return the failure, if any. No entry in the market is decided meanwhile."""
        state, market = self._state, self._state.markets.by_asset[action.asset].name
        current = state.account.leverage.get(market)
        requested = Leverage(action.leverage, action.is_cross, by_caller)
        if current and (current.value, current.is_cross) == (requested.value, requested.is_cross):
            requested = Leverage(
                requested.value, requested.is_cross, by_caller or current.by_caller
            )
        action_result = None
        try:
            action_result = await self._sender.forward_action(action, urgent=False, **tags)
            if action_result.error is None:
                self._event_store.record_event(LeverageSet(market, requested), **tags)
                state.runtime.leverage_known.add(market)
            if position := state.account.own_positions.get(market):
                position.margin_changed_ms = self._event_store.clock()
        finally:
            if action_result is None or is_unknown(
                action_result.error
            ):  # it may still run, so entries wait
                state.runtime.leverage_known.discard(market)
                self._event_store.tasks.spawn(
                    self._release_market_later(market, ACTION_LIFE_MS / 1000)
                )
            else:
                self._release_market(market)
        return action_result.error

    def _release_market(self, market: str) -> None:
        self._state.runtime.leverage_changing.discard(market)
        self._event_store.condition.notify_waiters()

    async def _release_market_later(self, market: str, delay_seconds: float) -> None:
        await asyncio.sleep(delay_seconds)
        self._release_market(market)


def _store_action_result(result: OrderResult, index: int, action_result: ActionResult) -> None:
    status = action_result.error or next(iter(action_result.parse_statuses()), None)
    result.items[index], result.response = status, action_result.response


def _find_order_ids(value: Any) -> list[int]:
    if isinstance(value, list):
        return [order_id for element in value for order_id in _find_order_ids(element)]
    if not isinstance(value, dict):
        return []
    ids = [value[key] for key in ("oid", "twapId") if isinstance(value.get(key), int)]
    return ids + _find_order_ids(list(value.values()))
