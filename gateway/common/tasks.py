"""Background tasks that belong to one owner and are cancelled together."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, cast

import structlog

log = structlog.get_logger()


async def await_all(steps: Iterable[Awaitable[Any]]) -> None:
    """Await all of `steps`, then raise the first exception, if any."""
    for result in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


class TaskSet:
    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}  # a dict keeps cancellation order stable
        self.is_closed = False

    def spawn[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        if self.is_closed:
            task.cancel()
        self._running[task] = None
        task.add_done_callback(self._on_task_done)
        return task

    def spawn_later(self, seconds: float, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Spawn `work()` after `seconds`. A timer costs the caller less than a sleeping task."""

        def start_task() -> None:
            if not self.is_closed:
                self.spawn(work())

        asyncio.get_running_loop().call_later(seconds, start_task)

    async def run_shielded[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` in its own task, so that cancelling the caller does not interrupt it."""
        return await asyncio.shield(self.spawn(work))

    def add_current_task(self) -> asyncio.Task[Any]:
        """Return the caller's task, which `close` cancels until it is passed to `remove_task`."""
        if self.is_closed:
            raise asyncio.CancelledError
        task = cast("asyncio.Task[Any]", asyncio.current_task())
        self._running[task] = None
        return task

    def remove_task(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._running.pop(task, None)
        if not task.cancelled() and (error := task.exception()):
            log.error("task_failed", exc_info=error)

    async def close(self) -> None:
        self.is_closed = True
        running = list(self._running)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
