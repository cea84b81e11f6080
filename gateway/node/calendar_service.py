"""Keeps the node's `Calendar` current: the stored file, the feeds and the exchanges' hours.

Parsing a feed and computing hours run in a worker process, so that no order waits for them and
the gateway never imports pandas. The file is read and written in a thread.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import structlog
from anyio import BrokenWorkerProcess, fail_after, to_process
from msgspec.structs import replace

from gateway.common.clock import DAY_MS, MINUTE_MS, Clock, get_abs_elapsed_ms
from gateway.common.errors import UserError
from gateway.common.private_files import sync_directory
from gateway.marketdata.calendar import feeds, store
from gateway.marketdata.calendar.exchange_hours import compute_exchange_hours
from gateway.marketdata.calendar.fields import ParseOptions
from gateway.marketdata.calendar.files import parse_calendar
from gateway.marketdata.calendar.store import Source
from gateway.model.calendar import Calendar, ExchangeHours
from gateway.node.policy_service import FileStamp, read_file_stamp
lazy from gateway.node.report_jobs import run_at_low_priority

POLL_INTERVAL_SECONDS = 1
RETRY_MS = 10 * MINUTE_MS  # the weekly feed blocks clients that ask much more often
JOB_TIMEOUT_SECONDS = 60
HOURS_AHEAD_MS = 366 * DAY_MS
HOURS_MAX_AGE_MS = 30 * DAY_MS
MAX_HOURS_ERRORS = 1000

log = structlog.get_logger()


type Sources = dict[str, Source]


class _Snapshot(NamedTuple):
    """One version of the file. A damaged one has an `error`, and an empty calendar."""

    stamp: FileStamp
    sources: Sources
    calendar: Calendar
    error: str | None = None


def _read_snapshot(path: Path) -> _Snapshot:
    stamp = read_file_stamp(path)
    try:
        sources = {source.name: source for source in store.read_sources(path)}
    except UserError as error:
        return _Snapshot(stamp, {}, Calendar(), str(error))
    return _Snapshot(stamp, sources, store.build_calendar(sources.values()))


class CalendarService:
    def __init__(self, path: Path, clock: Clock, share_file: Callable[[], None]) -> None:
        """`share_file` passes a change of `path` to the other nodes of a cluster."""
        self.calendar = Calendar()
        self._path, self._clock, self._share_file = path, clock, share_file
        self._feed_errors: dict[str, str] = {}
        self._feed_attempts_ms: dict[str, int] = {}
        self._hours_attempts_ms: dict[str, int] = {}
        self._hours_lock = asyncio.Lock()
        self._file_lock = asyncio.Lock()
        self._publish_snapshot(_read_snapshot(path))

    def _publish_snapshot(self, snapshot: _Snapshot) -> None:
        self._snapshot, calendar, loaded = snapshot, self.calendar, snapshot.calendar
        if snapshot.error:
            log.error("the calendar is empty", cause=snapshot.error)
        calendar.events, calendar.coverage = loaded.events, loaded.coverage
        self._publish_feed_errors()

    def _publish_feed_errors(self) -> None:
        self.calendar.sources = [
            replace(status, error=self._feed_errors.get(status.name))
            for status in self._snapshot.calendar.sources
        ]

    def _has_file_changed(self) -> bool:
        return read_file_stamp(self._path) != self._snapshot.stamp

    async def _reload_file(self) -> None:
        async with self._file_lock:
            if self._has_file_changed():
                self._publish_snapshot(await asyncio.to_thread(_read_snapshot, self._path))

    async def load_sources(self) -> Sources:
        """Raise `UserError` if the file is damaged, so that no change overwrites it."""
        await self._reload_file()
        if self._snapshot.error:
            raise UserError(self._snapshot.error)
        return self._snapshot.sources

    async def _change_sources(self, change: Callable[[Sources], Sources]) -> None:
        """`change` runs in a thread. No `await` separates replacing the file from sharing it."""
        staged_path = self._path.with_name(f".{self._path.name}.staged")

        def stage_change(stored: Sources) -> _Snapshot:
            sources = change(stored)
            store.write_sources(staged_path, list(sources.values()))
            return _Snapshot(None, sources, store.build_calendar(sources.values()))

        await self.load_sources()
        async with self._file_lock:
            snapshot = await asyncio.to_thread(stage_change, self._snapshot.sources)
            if self._snapshot.error or self._has_file_changed():
                staged_path.unlink()
                raise UserError(f"{self._path.name} has just been changed elsewhere: try again")
            staged_path.replace(self._path)
            self._share_file()
            self._publish_snapshot(snapshot._replace(stamp=read_file_stamp(self._path)))
        await asyncio.to_thread(sync_directory, self._path.parent)

    async def save_source(self, source: Source, *, must_exist: bool = False) -> None:
        """A file replaces the source of its name. A feed keeps its past events."""

        def add_source(sources: Sources) -> Sources:
            stored = sources.get(source.name)
            if must_exist and stored is None:
                return sources
            if stored and (stored.url is None) != (source.url is None):
                raise UserError(f"another source is named {source.name!r}: choose another name")
            merged = store.merge_update(stored, source) if source.url else source
            return sources | {source.name: merged}

        await self._change_sources(add_source)

    async def remove_source(self, name: str) -> None:
        if name not in await self.load_sources():
            raise UserError(f"no source is named {name[:80]!r}: see `backstay calendar list`")
        self._feed_errors.pop(name, None)
        await self._change_sources(
            lambda sources: {key: source for key, source in sources.items() if key != name}
        )

    async def update_feed(self, name: str, url: str, contact: str | None) -> None:
        """Fetch the feed, which turns it on. On failure its stored events remain."""
        was_on = name in self._snapshot.sources
        self._feed_attempts_ms[name] = now_ms = self._clock()
        try:
            data = await feeds.fetch_feed(url, contact)
            parsed = await _run_in_worker(parse_calendar, data, ParseOptions(), now_ms)
            self._feed_errors.pop(name, None)
            source = feeds.build_feed_source(name, url, contact, parsed.events, now_ms)
            await self.save_source(source, must_exist=was_on)  # it may have been removed meanwhile
        except (UserError, OSError) as error:
            self._feed_errors[name] = str(error)
            self._publish_feed_errors()
            raise UserError(f"the feed {name} cannot be read: {error}") from None

    async def get_hours(self, name: str) -> ExchangeHours:
        """Return the hours of the exchange `name`, computing them if they are missing or old."""
        calendar, name = self.calendar, name.upper()
        if self._are_hours_due(name):
            async with self._hours_lock:
                if self._are_hours_due(name):
                    await self._load_hours(name)
        if name not in calendar.hours:
            raise UserError(calendar.hours_errors[name])
        return calendar.hours[name]

    def _are_hours_due(self, name: str) -> bool:
        attempt_ms, now_ms = self._hours_attempts_ms.get(name), self._clock()
        max_age_ms = MINUTE_MS if name in self.calendar.hours_errors else HOURS_MAX_AGE_MS
        return attempt_ms is None or get_abs_elapsed_ms(attempt_ms, now_ms) > max_age_ms

    async def _load_hours(self, name: str) -> None:
        calendar, now_ms = self.calendar, self._clock()
        try:
            period = now_ms, now_ms + HOURS_AHEAD_MS
            calendar.hours[name] = await _run_in_worker(compute_exchange_hours, name, *period)
            calendar.hours_errors.pop(name, None)
        except UserError as error:
            if len(calendar.hours_errors) >= MAX_HOURS_ERRORS:
                oldest = next(iter(calendar.hours_errors))
                del calendar.hours_errors[oldest], self._hours_attempts_ms[oldest]
            calendar.hours_errors[name] = str(error)
        self._hours_attempts_ms[name] = now_ms

    async def run_hours_updates(self, list_exchanges: Callable[[], list[str]]) -> None:
        while True:
            for name in list_exchanges():
                with suppress(UserError):  # an entry's refusal names the error
                    await self.get_hours(name)
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def update_due_feeds(self) -> None:
        await self._reload_file()
        for source in self._snapshot.sources.values():
            if source.url and self._is_feed_due(source, source.url):
                try:
                    await self.update_feed(source.name, source.url, source.contact)
                except UserError as error:
                    log.warning("a calendar feed is not updated", cause=str(error))

    def _is_feed_due(self, source: Source, url: str) -> bool:
        now_ms = self._clock()
        last_ms = self._feed_attempts_ms.get(source.name, source.updated_ms)
        age_ms = get_abs_elapsed_ms(source.updated_ms, now_ms)
        is_old = age_ms >= feeds.get_feed(source.name, url).refresh_ms
        has_expired = now_ms >= source.coverage[-1][1]
        return (is_old or has_expired) and get_abs_elapsed_ms(last_ms, now_ms) >= RETRY_MS

    async def run_feed_updates(self) -> None:
        while True:
            await self.update_due_feeds()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)


async def _run_in_worker[T](function: Callable[..., T], *args: Any) -> T:
    """Raise every failure as `UserError`: a bad feed must not stop the gateway."""
    try:
        with fail_after(JOB_TIMEOUT_SECONDS):
            job = partial(function, *args)
            return await to_process.run_sync(run_at_low_priority, job, cancellable=True)
    except UserError:
        raise
    except TimeoutError, BrokenWorkerProcess:
        raise UserError(f"the worker did not finish in {JOB_TIMEOUT_SECONDS} seconds") from None
    except Exception as error:
        raise UserError(f"the worker failed: {error!r:.200}") from None
