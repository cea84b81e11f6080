"""Renders an `OrderResult` in the exchange's reply format."""

from typing import Any

from gateway.oms.results import (
    CancelledResult,
    FilledResult,
    ItemResult,
    OrderResult,
    RestingResult,
    WaitingResult,
)
from gateway.protocol import actions

_CANCELS = actions.Cancel, actions.CancelByCloid


def render_reply(action: actions.Action, result: OrderResult) -> dict[str, Any]:
    items = result.items
    if isinstance(action, _CANCELS):
        statuses = [_render_status(items.get(index)) for index in range(len(action.cancels))]
        return _render_success({"type": "cancel", "data": {"statuses": statuses}})
    orders = None
    if isinstance(action, actions.PlaceOrders):
        orders = action.orders
    elif isinstance(action, actions.BatchModify):
        orders = [change.order for change in action.modifies]
    if not (result.has_run and orders) and (failure := result.find_item_failure()):
        return {"status": "err", "response": str(failure)}
    if orders is None:
        return _render_success(result.response or {"type": "default"})
    statuses = [_render_status(items.get(index), order.cloid) for index, order in enumerate(orders)]
    return _render_success({"type": "order", "data": {"statuses": statuses}})


def _render_status(item: ItemResult | None, cloid: str | None = None) -> Any:
    """`cloid` is the caller's, which can differ from the one that was sent to the exchange."""
    cloid_field = {} if cloid is None else {"cloid": cloid}
    match item:
        case None:
            return None
        case WaitingResult():
            return item.state
        case RestingResult():
            return {"resting": {"oid": item.oid, **cloid_field}}
        case FilledResult():
            fill = {"totalSz": f"{item.size:f}", "avgPx": f"{item.average_px:f}", "oid": item.oid}
            return {"filled": fill | cloid_field}
        case CancelledResult():
            return "success"
    return {"error": str(item)}


def _render_success(response: Any) -> dict[str, Any]:
    return {"status": "ok", "response": response}
