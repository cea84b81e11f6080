"""Manages the home's economic calendar, which all of its accounts share."""

import re
from typing import Annotated, Any

from msgspec import Meta

from gateway.common.clock import HOUR_MS
from gateway.common.errors import UserError
from gateway.custody.agent_registry import validate_name
from gateway.marketdata.calendar import feeds
from gateway.marketdata.calendar.store import build_file_source
from gateway.model.calendar import EconomicEvent, Impact
from gateway.node.admin.registry import CommandArgs, Requirement, admin_command
from gateway.node.node import Node


class ImportArgs(CommandArgs):
    name: str
    events: Annotated[list[EconomicEvent], Meta(min_length=1)]  # sorted by time


class ListArgs(CommandArgs):
    start_ms: int | None = None
    end_ms: int | None = None
    hours: float | None = None
    impact: Impact = "holiday"
    currencies: list[str] | None = None


class UpdateArgs(CommandArgs):
    names: list[str] = []  # noqa: RUF012
    url: str | None = None
    contact: str | None = None


class SourceName(CommandArgs):
    name: str


def _describe_sources(node: Node) -> dict[str, Any]:
    calendar, now_ms = node.calendar_service.calendar, node.clock()
    return {
        "as_of_ms": now_ms,
        "current_until_ms": calendar.get_coverage_end_ms(now_ms),
        "sources": calendar.sources,
    }


@admin_command("calendar_import", Requirement.RECORDS, creates_home=True, any_node=True)
async def import_events(node: Node, args: ImportArgs, by: str) -> dict[str, Any]:
    source = build_file_source(validate_name(args.name), args.events, node.clock())
    await node.calendar_service.save_source(source)
    return {"imported": len(args.events)} | _describe_sources(node)


@admin_command("calendar_list", Requirement.RECORDS, any_node=True)
async def list_events(node: Node, args: ListArgs, by: str) -> dict[str, Any]:
    await node.calendar_service.load_sources()
    start_ms = node.clock() if args.start_ms is None else args.start_ms
    end_ms = args.end_ms or (start_ms + int(args.hours * HOUR_MS) if args.hours else 2**53)
    events = node.calendar_service.calendar.list_events(start_ms, end_ms)
    matching = [event for event in events if event.matches(args.impact, args.currencies)]
    return {"events": matching} | _describe_sources(node)


@admin_command("calendar_update", Requirement.RECORDS, creates_home=True, any_node=True)
async def update_feeds(node: Node, args: UpdateArgs, by: str) -> dict[str, Any]:
    """Turn on and fetch the feeds `names`, or fetch all that are on."""
    sources = await node.calendar_service.load_sources()
    stored = {name: item for name, item in sources.items() if item.url}
    names, built_in = [name.lower() for name in args.names] or list(stored), ", ".join(feeds.FEEDS)
    if not names:
        raise UserError(f"no feed is on. Name one to turn it on: {built_in}")
    if args.url is not None:
        feeds.check_feed_url(args.url)
        if len(args.names) != 1:
            raise UserError("--url needs exactly one feed name")
    if args.contact and not re.fullmatch(r"[\w.+-]{1,64}@[\w.-]{1,200}", args.contact, re.ASCII):
        raise UserError("--contact must be an email address")
    errors = []
    for name in map(validate_name, names):
        previous, feed = stored.get(name), feeds.FEEDS.get(name)
        url = args.url or (previous.url if previous else feed.url if feed else None)
        try:
            if url is None:
                raise UserError(f"{name!r} is not a built-in feed ({built_in}): give its --url")
            contact = args.contact or (previous.contact if previous else None)
            await node.calendar_service.update_feed(name, url, contact)
        except UserError as error:
            errors.append(str(error))
    return {"errors": errors} | _describe_sources(node)


@admin_command("calendar_remove", Requirement.RECORDS, any_node=True)
async def remove_source(node: Node, args: SourceName, by: str) -> dict[str, Any]:
    await node.calendar_service.remove_source(args.name)
    return _describe_sources(node)
