"""Calendar feeds. None is fetched until the owner turns it on."""

import asyncio
from importlib.metadata import version

import aiohttp
from msgspec import Struct
from yarl import URL

from gateway.common.clock import DAY_MS, HOUR_MS
from gateway.common.errors import UserError
from gateway.common.network import is_loopback
from gateway.common.progress import track_wait
from gateway.marketdata.calendar.store import Source, get_covered_weeks
from gateway.model.calendar import EconomicEvent

FETCH_TIMEOUT_SECONDS = 30
MAX_FEED_BYTES = 2 * 1024 * 1024


class Feed(Struct, frozen=True):
    url: str
    refresh_ms: int = 6 * HOUR_MS
    max_age_ms: int = 3 * DAY_MS  # events are added and moved, so older data is not current


FEEDS = {
    "forexfactory": Feed(
        "https://nfs.faireconomy.media/ff_calendar_thisweek.json", HOUR_MS, 2 * DAY_MS
    ),
    "bls": Feed("https://www.bls.gov/schedule/news_release/bls.ics", DAY_MS, 7 * DAY_MS),
    "bea": Feed(
        "https://www.bea.gov/news/schedule/ics/online-calendar-subscription.ics", DAY_MS, 7 * DAY_MS
    ),
}


def get_feed(name: str, url: str) -> Feed:
    """Return the built-in settings of the feed `name`, or the defaults."""
    return FEEDS.get(name) or Feed(url)


def check_feed_url(text: str) -> None:
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if not url.host or not (
        url.scheme == "https" or (url.scheme == "http" and is_loopback(url.host))
    ):
        raise UserError("a feed's URL must start with https://, unless it is on loopback")


async def fetch_feed(url: str, contact: str | None) -> bytes:
    """Errors name only the host, because the path of a private calendar is its credential."""
    host = URL(url).host
    user_agent = f"Backstay/{version('backstay')}" + (f" ({contact})" if contact else "")
    try:
        with track_wait(f"the calendar feed at {host}"):
            async with (
                asyncio.timeout(FETCH_TIMEOUT_SECONDS),
                aiohttp.ClientSession(
                    headers={"User-Agent": user_agent}, trust_env=not is_loopback(host or "")
                ) as session,
                session.get(url, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    needs_contact = response.status == 403 and not contact
                    hint = (
                        "; it may require --contact with an email address" if needs_contact else ""
                    )
                    raise UserError(f"{host} answered HTTP {response.status}{hint}")
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_FEED_BYTES:
                        raise UserError(f"{host} sent more than {MAX_FEED_BYTES >> 20} MB")
                return bytes(body)
    except TimeoutError:
        raise UserError(f"{host} did not answer in {FETCH_TIMEOUT_SECONDS} seconds") from None
    except aiohttp.ClientError as error:
        raise UserError(f"{host} cannot be reached: {type(error).__name__}") from None


def build_feed_source(
    name: str, url: str, contact: str | None, events: list[EconomicEvent], now_ms: int
) -> Source:
    """A feed covers its events' weeks, up to its maximum age."""
    start_ms, end_ms = get_covered_weeks(events)
    start_ms, end_ms = min(start_ms, now_ms), min(end_ms, now_ms + get_feed(name, url).max_age_ms)
    return Source(name, now_ms, [(start_ms, end_ms)], events, url, contact)
