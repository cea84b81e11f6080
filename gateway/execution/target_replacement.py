"""Replaces the targets of many trades, with one signed action for each level of the ladder."""

from itertools import zip_longest

from gateway.common.tasks import await_all
from gateway.execution.order_client import OrderClient, build_trigger_order, get_targets
from gateway.execution.target_ladder import Ladder, divide_size
from gateway.model.instrument import Market
from gateway.model.order import Order
from gateway.model.rejection import Refusal, RejectedError
from gateway.model.trade import Trade
from gateway.oms.results import Failure
from gateway.protocol import actions

type _Move = tuple[Trade, Order | None, actions.WireOrder]  # the old target, if any, and the new


async def replace_targets(
    client: OrderClient, market: Market, trades: list[Trade], ladder: Ladder
) -> None:
    """A trade's first failure leaves its other targets unchanged, and is raised at the end."""
    moves_by_trade, surplus_targets = list[list[_Move]](), list[Order]()
    for trade in trades:
        position = client.get_side_position(market, trade.side)
        old = get_targets(position, trade) if position and trade.id in position.trades else []
        new = [
            build_trigger_order(market, trade.side, size, price, "tp")
            for price, size in divide_size(market, trade.side, trade.exposure, ladder)
        ]
        moves_by_trade.append([(trade, *pair) for pair in zip_longest(old[: len(new)], new)])
        surplus_targets += old[len(new) :]
    refusals: dict[str | None, Refusal] = {}  # by trade

    async def submit_action(action: actions.Action, trade_ids: tuple[str, ...]) -> None:
        result = await client.submit_request(client.build_request(action, item_trades=trade_ids))
        if refusal := result.find_failure():
            for index, item in result.items.items():
                if isinstance(item, Failure):
                    refusals[trade_ids[index]] = refusal

    for level_moves in zip_longest(*moves_by_trade):
        moves = [move for move in level_moves if move and move[0].id not in refusals]
        await await_all(submit_action(*request) for request in _group_moves(moves))
    await client.cancel_orders(order for order in surplus_targets if order.trade not in refusals)
    if refusals:
        raise RejectedError(next(iter(refusals.values())))


def _group_moves(moves: list[_Move]) -> list[tuple[actions.Action, tuple[str, ...]]]:
    """Return the actions for `moves`, each with the trade ID of each of its items."""
    requests: list[tuple[actions.Action, tuple[str, ...]]] = []
    changes, orders = dict[str, actions.Change](), dict[str, actions.WireOrder]()
    for trade, old, new in moves:
        if old is None:
            orders[trade.id] = new
        elif old.tif:  # its replacement is deferred, and keeps its trade only as the sole item
            requests.append((actions.Modify(old.cloid, new), (trade.id,)))
        else:
            changes[trade.id] = actions.Change(old.cloid, new)
    if changes:
        requests.append((actions.BatchModify(list(changes.values())), tuple(changes)))
    if orders:
        requests.append((actions.PlaceOrders(list(orders.values()), "na"), tuple(orders)))
    return requests
