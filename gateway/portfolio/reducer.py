"""The event reducer, through which an account's durable state changes.

The OMS writes four fields directly. They are caches and scheduling hints, which it refreshes after
a start: `Position.raw_usd`, `Position.margin_changed_ms`, `Position.dirty_trade_ids` and
`ExternalPosition.risk_usd`.
"""

from decimal import Decimal
from typing import assert_never

from gateway.common.clock import HOUR_MS
from gateway.common.decimals import ZERO
from gateway.model import events
from gateway.model.account import Account, LimitUsage, get_opposite_key
from gateway.model.changes import Changes
from gateway.model.position import NativeAlgoOrder, Position
from gateway.portfolio.fills import (
    apply_fill,
    close_excess_quantity,
    set_net_size,
    update_external_position,
)
from gateway.portfolio.limits import get_drawdown_pct
from gateway.portfolio.position_updater import PositionUpdater
from gateway.portfolio.sides import arrange_positions
from gateway.portfolio.spot_updater import SpotUpdater, has_spot_changes
from gateway.portfolio.trigger_entries import apply_trigger_changes, select_trigger_cancels


class Reducer:
    """Applies one event, and collects an updater per affected position and the derived results."""

    def __init__(self, account: Account, now_ms: int) -> None:
        self.account, self.now_ms = account, now_ms
        self.updaters: dict[str, PositionUpdater] = {}
        self.results: list[events.Result] = []

    def get_updater(self, market: str, side: int = 0) -> PositionUpdater:
        """Return the updater of `market`'s position on `side`, or by default of its first."""
        positions = self.account.own_positions
        first = positions.get(market)
        key = get_opposite_key(market) if first and side == -first.side else market
        if key not in self.updaters:
            if key not in positions:
                positions[key] = Position(market, agent="", side=side or 1)
            self.updaters[key] = PositionUpdater(
                self.account, positions[key], self.now_ms, self.results
            )
        return self.updaters[key]

    def _get_spot_updater(self) -> SpotUpdater:
        return SpotUpdater(self.account, self.now_ms, self.results)

    def _get_order_updater(self, market: str, cloid: str) -> PositionUpdater:
        position = self.account.find_order_position(market, cloid)
        return self.get_updater(market, position.side if position else 0)

    def apply_event(self, event: events.Event) -> None:
        account = self.account
        match event:
            case events.Signed():
                account.last_nonce = event.nonce
                _count_signed_items(account, event.item_count, self.now_ms)
            case events.Reported():
                for report in event.reports:
                    self._apply_report(report)
            case events.Decided() | events.Maintained():
                self._apply_changes(event.changes)
            case events.Filled():
                account.booked[event.id] = event.time_ms
                self._apply_fill(event)
            case events.Funded():
                self._apply_funding(event)
            case events.Transferred():
                self._apply_transfer(event)
            case events.Valued():
                self._apply_valuation(event)
            case events.Rebased():
                self._apply_rebase(event)
            case events.Unlocked():
                account.locked, account.deepest_drawdown_pct = False, ZERO
                account.peak_usd = event.peak_usd
                if event.is_reset:
                    _clear_limit_usage(account)
            case events.Halted():
                account.halted, account.halt_reason = event.halted, event.reason
            case events.LeverageSet():
                account.leverage[event.market] = event.leverage
            case events.AlgoOrderChanged(is_gone=True):
                self.get_updater(event.market).position.algo_orders.pop(event.id, None)
            case events.AlgoOrderChanged():
                self.get_updater(event.market).position.algo_orders[event.id] = NativeAlgoOrder(
                    event.is_twap
                )
            case events.CapChosen():
                account.chosen_cap_usd, account.cap_chosen_ms = event.cap_usd, self.now_ms
            case _:
                assert_never(event)
        if account.trigger_entries and (account.halted or account.locked):
            changes = Changes(released=select_trigger_cancels(account))
            self.results += apply_trigger_changes(account, changes, self.now_ms)
        for updater in self.updaters.values():
            updater.finish_event()
        for updater in self.updaters.values():
            arrange_positions(account, updater.position.market)
        for result in self.results:
            if isinstance(result, events.Ended):
                for usage in account.get_usages(result.trade.agent):
                    usage.streak.add_trade(result.pnl_usd, self.now_ms)

    def _apply_fill(self, fill: events.Filled) -> None:
        if fill.spot:
            self._get_spot_updater().apply_fill(fill, fill.spot)
            return
        order = self.account.get_order(fill.market, fill.cloid) if fill.cloid else None
        holder = self.get_updater(fill.market)
        owner = self.account.find_order_position(fill.market, fill.cloid or "")
        side = owner.side if owner else order.position_side if order else 0
        apply_fill(self.get_updater(fill.market, side), holder, order, fill)

    def _apply_changes(self, changes: Changes) -> None:
        account, now_ms = self.account, self.now_ms
        if changes.held or changes.released or changes.failed:
            self.results += apply_trigger_changes(account, changes, now_ms)
        if has_spot_changes(account, changes):
            changes = self._get_spot_updater().apply_changes(changes)
        account.trades_made += len(changes.trades)
        account.orders_made += len(changes.orders)
        account.loss_memory_ms = max(account.loss_memory_ms, changes.loss_memory_ms)
        for listing in changes.listings:
            account.listings[listing.name] = listing
        for trade in changes.trades:
            updater = self.get_updater(trade.market, trade.side)
            updater.add_trade(trade)
            if trade.lots:  # adopted
                update_external_position(account, updater.position)
                continue
            for usage in account.get_usages(trade.agent) if trade.is_counted else ():
                usage.count_entry(now_ms)
        for order in changes.orders:
            self.get_updater(order.market, order.position_side).add_order(order)
        for order_keys, is_sent in ((changes.cancel, False), (changes.cancel_now, True)):
            for market, cloid in order_keys:
                updater = self._get_order_updater(market, cloid)
                if cloid in updater.position.orders:
                    updater.request_cancel(updater.position.orders[cloid], is_sent=is_sent)
        for market in changes.cancel_algo_markets:
            for algo_order in self.get_updater(market).position.algo_orders.values():
                algo_order.cancel_requested = True
        for market, trade_id in changes.close:
            owner = account.find_trade_position(market, trade_id)
            position = self.get_updater(market, owner.side if owner else 0).position
            position.trades[trade_id].close_requested = True
            position.dirty_trade_ids[trade_id] = None
        for market, removed_usd in changes.margin_removed_usd.items():
            position = self.get_updater(market).position
            position.raw_usd, position.margin_changed_ms = position.raw_usd - removed_usd, now_ms
        for agent, is_paused in changes.paused.items():
            account.paused_agents[agent] = now_ms
            if not is_paused:
                del account.paused_agents[agent]
        for agent, due_ms in changes.cancel_all_ms.items():
            account.cancel_all_ms[agent] = due_ms
            if not due_ms:
                del account.cancel_all_ms[agent]

    def _apply_report(self, report: events.Report) -> None:
        order = self.account.get_order(report.market, report.cloid)
        if order is None:
            return
        if order.oid is None and report.oid is not None:
            order.oid, self.account.cloid_of[report.oid] = report.oid, order.cloid
        if order.market in self.account.spot_positions and order.cloid not in self.account.finished:
            self._get_spot_updater().apply_report(order, report)
        elif order.cloid not in self.account.finished:
            self._get_order_updater(order.market, order.cloid).apply_report(order, report)

    def _apply_funding(self, event: events.Funded) -> None:
        self.account.booked[event.id] = event.time_ms
        self.account.cash_usd += event.usd
        self.account.total.add_day_pnl(event.usd, event.time_ms, self.now_ms)
        position = self.account.own_positions.get(event.market)
        if position and position.held:
            total_size = max(position.held, abs(self.account.positions.get(event.market, ZERO)))
            own_usd = event.usd * position.held / total_size
            position.raw_usd += own_usd
            _, agent_usage = self.account.get_usages(position.agent)
            agent_usage.add_day_pnl(round(own_usd, 10), event.time_ms, self.now_ms)
            for trade in position.trades.values():
                trade.funding_usd += event.usd * trade.held / total_size

    def _apply_transfer(self, event: events.Transferred) -> None:
        account = self.account
        account.booked[event.id] = event.time_ms
        account.cash_usd += event.usd
        before_usd = event.equity_before_usd
        account.peak_usd = scale_peak_usd(account.peak_usd, before_usd, before_usd + event.usd)
        account.provisional_debit_usd += event.provisional_change_usd
        if event.provisional_change_usd > 0:
            account.provisional_debit_ms = self.now_ms

    def _apply_valuation(self, event: events.Valued) -> None:
        account = self.account
        account.peak_usd = max(account.peak_usd, event.equity_usd)
        drawdown = get_drawdown_pct(account.peak_usd, event.equity_usd)
        account.deepest_drawdown_pct = max(account.deepest_drawdown_pct, drawdown)
        account.locked |= event.locks
        account.last_prices |= event.marks
        for market, mark in event.spot_marks.items():
            account.spot_positions[market].last_px = mark
        self._prune_booked_ids(event.booked_from_ms)

    def _prune_booked_ids(self, from_ms: int) -> None:
        account = self.account
        if from_ms > account.booked_from_ms:
            account.booked_from_ms = from_ms
            account.booked = {key: ms for key, ms in account.booked.items() if ms >= from_ms}

    def _apply_rebase(self, event: events.Rebased) -> None:
        account = self.account
        account.mode = event.mode
        account.cash_usd, account.peak_usd = event.cash_usd, event.peak_usd
        account.provisional_debit_usd, account.rebased_ms = ZERO, event.time_ms
        account.booked.update(event.booked)
        self._prune_booked_ids(event.booked_from_ms)
        account.last_prices |= event.marks
        for market in sorted({*account.positions, *event.positions}):
            set_net_size(account, market, event.positions.get(market, ZERO))
            updater = self.get_updater(market)
            # A quantity that disappeared without a fill has no price, so the mark is used.
            price, size = event.marks.get(market, ZERO), updater.position.held
            close_excess_quantity(
                updater, events.Filled("", self.now_ms, market, 0, size, price, ZERO, ZERO)
            )


def _clear_limit_usage(account: Account) -> None:
    """Open risk is kept, because it belongs to the trades."""
    account.total = LimitUsage(account.total.risk_usd)
    account.agents = {name: LimitUsage(usage.risk_usd) for name, usage in account.agents.items()}
    account.chosen_cap_usd, account.cap_chosen_ms, account.hourly_actions = None, 0, {}


def _count_signed_items(account: Account, item_count: int, now_ms: int) -> None:
    hour, counts = now_ms // HOUR_MS, account.hourly_actions
    if hour not in counts:
        counts = account.hourly_actions = {key: counts[key] for key in counts if key >= hour - 24}
    counts[hour] = counts.get(hour, 0) + item_count


def scale_peak_usd(peak_usd: Decimal, before_usd: Decimal, after_usd: Decimal) -> Decimal:
    """Return the peak that keeps the drawdown percentage unchanged across a transfer."""
    if before_usd <= 0 or peak_usd <= 0:
        return max(ZERO, after_usd)
    return round(max(ZERO, peak_usd * after_usd / before_usd), 8)
