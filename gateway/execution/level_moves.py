"""Moves the stops or targets of many trades, within the exchange's order slots.

A move holds two slots until the old order ends. Batches run concurrently while that leaves
entries their slots, so a few hundred trades take the round trips of one.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from gateway.common.tasks import await_all
from gateway.execution.order_client import MAX_CONCURRENT_MOVES, OrderClient
from gateway.model.instrument import MAX_OPEN_ORDERS, Market
from gateway.model.rejection import RejectedError
from gateway.model.trade import Trade
from gateway.risk.checks.account import RESERVED_ORDER_SLOTS
from gateway.risk.exit_orders import MAX_OPTIONAL_ORDERS

MAX_BATCH_TRADES = 79  # the most items that a request weight of 2 carries
MAX_ORDERS_FOR_ENTRIES = MAX_OPEN_ORDERS - RESERVED_ORDER_SLOTS

MoveBatch = Callable[[list[Trade]], Coroutine[Any, Any, None]]


async def move_levels(
    client: OrderClient, market: Market, trades: list[Trade], move_batch: MoveBatch
) -> None:
    """Call `move_batch` for each batch of open trades. Raise the first refusal at the end."""
    failure, queue = None, deque(trades)
    while queue:
        try:
            await await_all(await _start_batches(client, queue, move_batch))
        except RejectedError as rejection:
            failure = failure or rejection
        await client.wait_until_settled(market)
    if failure:
        raise failure


async def _start_batches(
    client: OrderClient, queue: deque[Trade], move_batch: MoveBatch
) -> list[asyncio.Task[None]]:
    """The first batch may take half of the free slots, and the others those open to entries."""
    count_open_orders = client.engine.state.count_open_orders
    order_count, tasks = count_open_orders(), list[asyncio.Task[None]]()
    slot_count = max(MAX_CONCURRENT_MOVES, (MAX_OPTIONAL_ORDERS - order_count) // 2)
    while batch := _pop_open_trades(queue, min(slot_count, MAX_BATCH_TRADES)):
        tasks.append(asyncio.create_task(move_batch(batch)))
        await asyncio.sleep(0)  # so that it is sent while the next one is decided
        order_count = max(order_count + len(batch), count_open_orders())
        slot_count = MAX_ORDERS_FOR_ENTRIES - order_count
    return tasks


def _pop_open_trades(queue: deque[Trade], max_count: int) -> list[Trade]:
    trades: list[Trade] = []
    while queue and len(trades) < max_count:
        if (trade := queue.popleft()).exposure:
            trades.append(trade)
    return trades
