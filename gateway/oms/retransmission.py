"""Retransmits an unanswered action. Every copy has the same nonce, so at most one runs."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from gateway.exchange.errors import RequestRejectedError

REPLY_TIMEOUT_SECONDS = 6
FIRST_BACKOFF_SECONDS = 0.1
NONCE_SPENT = sentinel("NONCE_SPENT")  # an unanswered copy has reached the exchange

Transmit = Callable[[], Coroutine[Any, Any, Any]]


def _is_success(reply: Any) -> bool:
    return isinstance(reply, dict) and reply.get("status") == "ok"


def _is_error(reply: Any) -> bool:
    return isinstance(reply, dict) and reply.get("status") == "err"


async def transmit_until_answered(
    transmit: Transmit, is_resolved: Callable[[], bool], retransmit_seconds: float
) -> Any:
    """Return the reply, `RequestRejectedError` if the action did not run, or None if unknown.

    An unknown outcome is `NONCE_SPENT` instead if a copy was rejected as a duplicate.
    `transmit` sends one copy, and returns the same. `is_resolved` is true once the stream has
    shown the outcome. No copy is sent after `retransmit_seconds`.
    """
    loop = asyncio.get_running_loop()
    next_copy_time, deadline = loop.time(), loop.time() + retransmit_seconds
    backoff, copies = FIRST_BACKOFF_SECONDS, list[asyncio.Task[Any]]()
    is_copy_due, has_arrived, may_have_run, is_duplicate = True, False, False, False
    try:
        while True:
            if is_copy_due:
                copies.append(asyncio.Task(transmit(), loop=loop, eager_start=True))
                next_copy_time = loop.time() + REPLY_TIMEOUT_SECONDS
            await _wait_for_any(copies, next_copy_time - loop.time())
            completed = [copy for copy in copies if copy.done()]
            for copy in completed:
                copies.remove(copy)
                reply = copy.result()
                # A failure can precede the nonce check, so it says nothing about other copies.
                is_failure = isinstance(reply, RequestRejectedError) or _is_error(reply)
                if _is_success(reply) or (is_failure and not copies and not may_have_run):
                    return reply
                may_have_run |= not isinstance(reply, RequestRejectedError)
                has_arrived |= isinstance(reply, dict)
                is_duplicate |= _is_error(reply) and "duplicate nonce" in str(reply.get("response"))
                next_copy_time = min(next_copy_time, loop.time() + backoff)
                backoff *= 2
            may_retransmit = not has_arrived and next_copy_time <= deadline
            if is_resolved() or not (copies or may_retransmit):
                return NONCE_SPENT if is_duplicate else None
            is_copy_due = may_retransmit and not completed
            if not may_retransmit:
                next_copy_time = loop.time() + REPLY_TIMEOUT_SECONDS
    finally:
        for copy in copies:
            copy.cancel()


async def _wait_for_any(copies: list[asyncio.Task[Any]], seconds: float) -> None:
    if not copies:
        await asyncio.sleep(seconds)
    elif not any(copy.done() for copy in copies):
        await asyncio.wait(copies, timeout=max(0, seconds), return_when=asyncio.FIRST_COMPLETED)
