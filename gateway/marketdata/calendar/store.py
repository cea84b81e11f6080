"""`calendar.json`: the imported files and the feeds, each with its events and coverage."""

from collections.abc import Iterable
from datetime import datetime, time, timedelta
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Literal
from zoneinfo import ZoneInfo

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gateway.common.errors import UserError
from gateway.common.private_files import write_private_file
from gateway.model.calendar import (
    IMPACT_RANKS,
    Calendar,
    EconomicEvent,
    Interval,
    SourceStatus,
    merge_intervals,
)

MAX_EVENTS = 100_000  # about 20 years of the weekly feed
MAX_SOURCES = 1000
WEEK_TIMEZONE = "America/New_York"  # the weekly feed's week starts on Sunday there


class Source(Struct, frozen=True, omit_defaults=True):
    name: str
    updated_ms: int
    coverage: list[Interval]
    events: list[EconomicEvent]
    url: str | None = None  # set for a feed
    contact: str | None = None  # an email address for the feed's User-Agent


class _File(Struct):
    format: Literal["backstay.calendar/1"]
    sources: list[Source]


def read_sources(path: Path) -> list[Source]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_File).sources
    except FileNotFoundError:
        return []
    except (OSError, UnicodeError, msgspec.MsgspecError) as error:
        raise UserError(
            f"{path} cannot be read ({error}): delete it, and import the calendar again"
        ) from None


def write_sources(path: Path, sources: list[Source]) -> None:
    if len(sources) > MAX_SOURCES or sum(len(source.events) for source in sources) > MAX_EVENTS:
        raise UserError(
            f"the calendar holds at most {MAX_EVENTS:,} events from {MAX_SOURCES:,} sources: "
            "remove one with `backstay calendar remove`"
        )
    write_private_file(path, msgspec.json.encode(_File("backstay.calendar/1", sources)))


def get_covered_weeks(events: list[EconomicEvent]) -> Interval:
    """Return the whole weeks from the first of the sorted `events` to the last."""

    def get_sunday_ms(time_ms: int, weeks_ahead: int) -> int:
        zone = ZoneInfo(WEEK_TIMEZONE)
        day = datetime.fromtimestamp(time_ms // 1000, zone).date()
        sunday = day + timedelta(days=7 * weeks_ahead - day.isoweekday() % 7)
        return int(datetime.combine(sunday, time(), zone).timestamp()) * 1000

    return get_sunday_ms(events[0].time_ms, 0), get_sunday_ms(events[-1].time_ms, 1)


def build_file_source(name: str, events: list[EconomicEvent], now_ms: int) -> Source:
    """A file covers its events' weeks, and the time from its import to its first event."""
    start_ms, end_ms = get_covered_weeks(events)
    return Source(name, now_ms, [(min(start_ms, now_ms), end_ms)], events)


def merge_update(stored: Source | None, update: Source) -> Source:
    """Replace the events from the start of `update`. Earlier ones stay, for backtests."""
    if stored is None:
        return update
    start_ms = update.coverage[0][0]
    if start_ms <= stored.coverage[0][0]:
        return update
    events = [event for event in stored.events if event.time_ms < start_ms]
    coverage = [(from_ms, min(to_ms, start_ms)) for from_ms, to_ms in stored.coverage]
    return replace(
        update, events=events + update.events, coverage=merge_intervals(coverage + update.coverage)
    )


def build_calendar(sources: Iterable[Source]) -> Calendar:
    """An event that several sources list appears once, with its highest impact."""
    calendar = Calendar()
    labelled: list[EconomicEvent] = []
    for source in sources:
        labelled += [replace(event, source=source.name) for event in source.events]
        calendar.coverage += source.coverage
        calendar.sources.append(
            SourceStatus(
                source.name,
                is_feed=source.url is not None,
                updated_ms=source.updated_ms,
                covers_until_ms=source.coverage[-1][1],
                event_count=len(source.events),
            )
        )
    # Grouped by time, because sorting one large index would hold the GIL while orders wait.
    get_time_ms = attrgetter("time_ms")
    for _, simultaneous in groupby(sorted(labelled, key=get_time_ms), get_time_ms):
        events: dict[tuple[str, str], EconomicEvent] = {}
        for event in simultaneous:
            key = event.currency, event.title.casefold()
            if key not in events or IMPACT_RANKS[event.impact] > IMPACT_RANKS[events[key].impact]:
                events[key] = event
        calendar.events += [events[key] for key in sorted(events)]
    calendar.coverage = merge_intervals(calendar.coverage)
    return calendar
