"""What the gateway does by itself in a spot or outcome market: cancels, stops and closes."""

from msgspec import Struct, field

from gateway.common.clock import get_abs_elapsed_ms
from gateway.model.account import State
from gateway.model.changes import Changes
from gateway.model.holding import Holding, SpotPosition, SpotStop, iterate_holdings
from gateway.model.instrument import SpotMarket
from gateway.model.order import Order, Role, Status
from gateway.protocol.actions import format_number
from gateway.risk.spot_sales import get_market_sale_px, get_sellable_size

_BACKOFF_MS = (0, 200, 1000, 5000, 5000, 15_000, 15_000, 60_000, 60_000, 300_000)


class SpotMaintenance(Struct):
    """The changes that one market needs now."""

    changes: Changes = field(default_factory=Changes)
    reasons: list[str] = []

    def cancel_orders(self, orders: list[Order], reason: str) -> None:
        for order in orders:
            if not (order.is_immediate or order.cancel_requested_ms):
                self.changes.cancel.append((order.market, order.cloid))
                self.reasons.append(f"{order.market}: {reason}")


def plan_spot_maintenance(state: State, market: SpotMarket, now_ms: int) -> SpotMaintenance:
    """`state` is not modified."""
    account, plan = state.account, SpotMaintenance()
    position, quote = (
        account.spot_positions[market.name],
        state.get_fresh_quote(market.name, now_ms),
    )
    if account.halted or account.locked:
        cause = "halt" if account.halted else "lockout"
        plan.cancel_orders(position.list_orders(side=1), f"buy cancelled by the {cause}")
    for holding in position.holdings.values():
        if holding.close_cause:
            plan.cancel_orders(position.list_orders(holding.agent), "cancelled to sell the holding")
            _plan_sale(plan, state, market, position, holding, now_ms)
        elif holding.stop_px and quote and quote.mark <= holding.stop_px:
            plan.changes.spot_stops.append(SpotStop(market.name, holding.agent, quote.mark, True))
            level = format_number(holding.stop_px)
            plan.reasons.append(f"{holding.id}: the gateway-run stop at {level} was reached")
    return plan


def _plan_sale(
    plan: SpotMaintenance,
    state: State,
    market: SpotMarket,
    position: SpotPosition,
    holding: Holding,
    now_ms: int,
) -> None:
    """Sell once no other sell order works: a partial sale could leave an unsellable remainder.

    An unanswered sale takes long to resolve, so it holds back only its own tokens.
    """
    backoff_ms = _BACKOFF_MS[min(holding.failures, len(_BACKOFF_MS) - 1)]
    is_due = get_abs_elapsed_ms(holding.failed_ms, now_ms) >= backoff_ms
    size = get_sellable_size(state, market, position.get_free_size(holding.agent))
    sales = position.list_orders(holding.agent, -1)
    if market.delisted or not (size and is_due):
        return
    if any(sale.status is not Status.UNKNOWN for sale in sales):
        return
    if sales and not get_sellable_size(state, market, holding.size - size):
        return
    if market.name in state.runtime.unverified_spot_markets:
        return
    cloid = plan.changes.generate_cloid(state.account, holding.agent, now_ms)
    price = get_market_sale_px(state, market, size, now_ms)
    sale = Order(cloid, market.name, holding.agent, Role.EXIT, -1, size, price, now_ms, "Ioc")
    sale.is_repair = True
    plan.changes.orders.append(sale)
    plan.reasons.append(f"{holding.id}: {format_number(size)} {market.symbol} is being sold")


def list_unsold_markets(state: State, changes: Changes) -> list[str]:
    """Return the markets of the holdings in `changes.close` that can still be sold."""
    return [
        holding.market
        for holding in iterate_holdings(state.account.spot_positions)
        if (holding.market, holding.id) in changes.close
        if (market := state.markets.spot_by_name.get(holding.market)) is None
        or get_sellable_size(state, market, holding.size)
    ]
