"""Feeds and storage, against a loopback server and with a manual clock."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from gateway.common.clock import DAY_MS, HOUR_MS, MINUTE_MS
from gateway.common.errors import UserError
from gateway.marketdata.calendar import feeds, store
from gateway.marketdata.calendar.store import build_file_source
from gateway.model.calendar import EconomicEvent
from gateway.node import calendar_service
from tests.marketdata.calendar.samples import build_weekly_json, parse_ms

CPI = ("2027-01-13T08:30:00-05:00", "CPI", "USD", "High")
WEEK_END_MS = parse_ms("2027-01-17T05:00")


@pytest.fixture
async def feed(tmp_path, monkeypatch):
    """A service with the weekly feed turned on, on Monday 11 January."""

    async def run_in_this_process(function, *args):
        return function(*args)

    async def handle_request(request):
        feed.user_agents.append(request.headers["User-Agent"])
        return web.Response(status=feed.status, body=feed.body)

    monkeypatch.setattr(calendar_service, "_run_in_worker", run_in_this_process)
    feed = SimpleNamespace(now_ms=parse_ms("2027-01-11T12:00"), status=200, user_agents=[])
    feed.body, feed.path = build_weekly_json(CPI), tmp_path / "calendar.json"
    feed.service = calendar_service.CalendarService(feed.path, lambda: feed.now_ms, lambda: None)
    feed.calendar = feed.service.calendar
    async with RawTestServer(handle_request) as server:
        feed.url = str(server.make_url("/secret-path"))
        await feed.service.update_feed("forexfactory", feed.url, "owner@example.com")
        yield feed


async def advance_clock(feed, duration_ms):
    feed.now_ms += duration_ms
    await feed.service.update_due_feeds()


async def test_a_feed_is_refreshed_when_due_and_follows_a_rescheduled_event(feed):
    assert feed.user_agents[0].endswith("(owner@example.com)")
    feed.body = build_weekly_json(("2027-01-14T08:30:00-05:00", *CPI[1:]))
    await advance_clock(feed, HOUR_MS - 1)
    assert len(feed.user_agents) == 1
    await advance_clock(feed, 1)
    assert [event.time_ms for event in feed.calendar.events] == [parse_ms("2027-01-14T13:30")]
    assert feed.calendar.get_coverage_end_ms(feed.now_ms) == feed.now_ms + 2 * DAY_MS


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (429, b"", "127.0.0.1 answered HTTP 429"),
        (200, b"<html>Request denied</html>", "HTML"),
        (200, b"[]", "no events"),
        (200, b" " * (feeds.MAX_FEED_BYTES + 1), "more than 2 MB"),
    ],
    ids=["status", "html", "empty", "large"],
)
async def test_a_failing_feed_keeps_its_events_and_expires(feed, status, body, message):
    feed.status, feed.body = status, body
    event = EconomicEvent(feed.now_ms + 30 * DAY_MS, "Later", "USD", "high")
    await feed.service.save_source(build_file_source("file.csv", [event], feed.now_ms))
    await advance_clock(feed, DAY_MS)
    await advance_clock(feed, 9 * MINUTE_MS)
    assert len(feed.user_agents) == 2
    assert message in feed.calendar.sources[0].error
    assert [event.title for event in feed.calendar.events] == ["CPI", "Later"]
    assert feed.calendar.get_coverage_end_ms(feed.now_ms) is not None
    await advance_clock(feed, DAY_MS)
    assert feed.calendar.get_coverage_end_ms(feed.now_ms) is None
    await feed.service.remove_source("forexfactory")
    assert feed.calendar.get_coverage_end_ms(feed.now_ms) is not None


async def test_last_weeks_file_is_not_current_and_history_is_kept(feed):
    await advance_clock(feed, WEEK_END_MS - feed.now_ms)
    assert feed.calendar.get_coverage_end_ms(feed.now_ms) is None
    feed.body = build_weekly_json(("2027-01-20T08:30:00-05:00", "GDP", "USD", "High"))
    await advance_clock(feed, 10 * MINUTE_MS)
    restarted = calendar_service.CalendarService(feed.path, lambda: 0, lambda: None).calendar
    assert [event.title for event in restarted.events] == ["CPI", "GDP"]
    assert restarted.coverage == [(WEEK_END_MS - 7 * DAY_MS, feed.now_ms + 2 * DAY_MS)]


async def test_a_damaged_file_is_not_current_and_is_not_overwritten(feed):
    feed.path.write_text("{")
    with pytest.raises(UserError, match="cannot be read"):
        await feed.service.update_feed("forexfactory", feed.url, None)
    assert feed.calendar.get_coverage_end_ms(feed.now_ms) is None
    assert feed.path.read_text() == "{"


@pytest.mark.parametrize("url", ["http://example.invalid/a", "file:///etc/a", "https://", "["])
def test_a_feed_url_must_use_https(url):
    with pytest.raises(UserError, match="https://"):
        feeds.check_feed_url(url)


async def test_concurrent_changes_are_all_kept(feed):
    events = [EconomicEvent(feed.now_ms, "Release", "USD", "high")]
    sources = [build_file_source(name, events, feed.now_ms) for name in ("a.csv", "b.csv")]
    await asyncio.gather(
        *map(feed.service.save_source, sources), feed.service.remove_source("forexfactory")
    )
    assert [source.name for source in store.read_sources(feed.path)] == ["a.csv", "b.csv"]
    assert [source.name for source in feed.calendar.sources] == ["a.csv", "b.csv"]


async def test_a_change_does_not_overwrite_one_from_another_node(feed, monkeypatch):
    write_sources = store.write_sources

    def write_both_files(path, sources):
        write_sources(path, sources)
        write_sources(feed.path, [])

    monkeypatch.setattr(store, "write_sources", write_both_files)
    with pytest.raises(UserError, match="changed elsewhere"):
        await feed.service.update_feed("other", feed.url, None)
    assert await feed.service.load_sources() == {}
