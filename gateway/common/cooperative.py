"""Long loops that yield to the event loop, so that they do not delay an order."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from itertools import batched
from time import perf_counter

TIME_SLICE_SECONDS = 0.0003
SLICE_PAUSE_SECONDS = 0.001  # an order needs several event loop iterations, which all fit in this
BATCH_PAUSE_SECONDS = 0.002


async def end_time_slice() -> None:
    await asyncio.sleep(SLICE_PAUSE_SECONDS)


async def collect_cooperatively[T](items: Iterable[T]) -> list[T]:
    """Return `list(items)`, pausing after each time slice. State may change between two items."""
    results, slice_end = [], perf_counter() + TIME_SLICE_SECONDS
    for item in items:
        results.append(item)
        if perf_counter() > slice_end:
            await end_time_slice()
            slice_end = perf_counter() + TIME_SLICE_SECONDS
    return results


async def iterate_batches[G, T](
    groups: Iterable[G], get_items: Callable[[G], Iterable[T]], batch_size: int
) -> AsyncIterator[tuple[G, list[T]]]:
    """Yield each group with up to `batch_size` of its items, pausing after that many items.

    It counts items instead of measuring time, so it is deterministic in virtual time.
    """
    item_count = 0
    for group in list(groups):
        for batch in batched(list(get_items(group)), batch_size, strict=False):
            if item_count >= batch_size:
                item_count = 0
                await asyncio.sleep(BATCH_PAUSE_SECONDS)
            item_count += len(batch)
            yield group, list(batch)


async def map_batches[T, R](
    convert_batch: Callable[[Sequence[T]], Iterable[R]], items: Iterable[T], batch_size: int
) -> list[R]:
    """Concatenate `convert_batch` of each batch. Other tasks run, and change state, in between.

    It never sleeps, so it adds no delay on an idle event loop, and none in virtual time.
    """
    results: list[R] = []
    for index, batch in enumerate(batched(list(items), batch_size, strict=False)):
        if index:
            await asyncio.sleep(0)
        results += convert_batch(batch)
    return results
