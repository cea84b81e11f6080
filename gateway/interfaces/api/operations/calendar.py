"""Economic events and exchange hours."""

from datetime import UTC, datetime
from datetime import date as Date  # noqa: N812
from itertools import islice
from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from gateway.common.clock import DAY_MS, HOUR_MS
from gateway.common.cooperative import collect_cooperatively
from gateway.common.errors import UserError
from gateway.interfaces.api.operation import Call, operation
from gateway.interfaces.api.schemas import ANY_CASE, Input, Name, Output, ResponseModel
from gateway.marketdata.calendar.fields import get_day_span
from gateway.model.calendar import EconomicEvent, ExchangeHours, Impact
from gateway.model.policy import Blackout
from gateway.model.rejection import Code, build_rejection
from gateway.model.underlyings import ALWAYS_OPEN, find_underlying_exchange
from gateway.risk.checks.schedule import get_blackout_window

MAX_EVENTS = 200
LISTED_SESSIONS = 5
MinImpact = Annotated[Literal["low", "medium", "high"], ANY_CASE]
Currency = Annotated[str, StringConstraints(pattern="^[A-Za-z]{3}$", to_upper=True)]


class EventQuery(Input):
    date: Date | None = Field(None, description="The first UTC day. Default: from now.")
    end_date: Date | None = Field(None, description="The last UTC day.")
    hours: Annotated[float, Field(gt=0, le=8784)] | None = Field(None, description="Default: 24.")
    impact: MinImpact | None = Field(None, description="The lowest impact to list.")
    currency: Currency | None = None

    @model_validator(mode="after")
    def _check_period(self) -> Self:
        if self.end_date and self.hours:
            raise ValueError("give `end_date` or `hours`, not both")
        if self.date and self.end_date and self.end_date < self.date:
            raise ValueError("`end_date` is before `date`")
        if not all(1970 <= day.year < 2100 for day in (self.date, self.end_date) if day):
            raise ValueError("a date must be between 1970 and 2099")
        return self


class EventView(ResponseModel):
    time: str = Field(description="ISO 8601, in UTC.")
    time_ms: int
    all_day: bool
    title: str
    currency: str
    impact: Impact
    forecast: str | None
    previous: str | None
    source: str
    blackout_ms: list[int] | None = Field(description="When your policy refuses entries for it.")


class SourceView(ResponseModel):
    name: str
    updated_ms: int
    covers_until_ms: int


class EventList(Output):
    events: list[EventView]
    complete: bool = Field(description="False: the period may have events that are not listed.")
    sources: list[SourceView]


class HoursQuery(Input):
    market: Name | None = Field(None, description="For the exchange of its underlying.")
    exchange: Annotated[str, StringConstraints(pattern=r"^[\w/]{2,12}$")] | None = Field(
        None, description="A code such as XNYS, XLON, XTKS or CMES."
    )

    @model_validator(mode="after")
    def _check_subject(self) -> Self:
        if (self.market is None) == (self.exchange is None):
            raise ValueError("give either `market` or `exchange`")
        return self


class SessionView(ResponseModel):
    open: str
    close: str
    open_ms: int
    close_ms: int


class MarketHours(Output):
    exchange: str
    timezone: str
    is_open: bool
    sessions: list[SessionView] = Field(description="The current one, and the next few.")
    source: str = Field(description="Scheduled holidays are as of this release of the library.")


def _format_iso(time_ms: int) -> str:
    return f"{datetime.fromtimestamp(time_ms // 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _render_event(event: EconomicEvent, blackout: Blackout | None) -> EventView:
    window = None
    if blackout and event.matches(blackout.impact, blackout.currencies):
        window = list(get_blackout_window(blackout, event))
    return EventView(
        time=_format_iso(event.time_ms),
        time_ms=event.time_ms,
        all_day=bool(event.duration_ms),
        title=event.title,
        currency=event.currency,
        impact=event.impact,
        forecast=event.forecast,
        previous=event.previous,
        source=event.source,
        blackout_ms=window,
    )


@operation("list_economic_events")
async def list_economic_events(call: Call, args: EventQuery) -> EventList:
    """Scheduled releases in the next `hours`, or from `date` to `end_date`."""
    calendar = call.engine.state.calendar
    start_ms = get_day_span(args.date, UTC)[0] if args.date else call.engine.clock()
    end_ms = start_ms + int((args.hours or 24) * HOUR_MS)
    if args.end_date:
        end_ms = get_day_span(args.end_date, UTC)[0] + DAY_MS
    currencies = [args.currency] if args.currency else None
    matches = (
        event
        for event in calendar.list_events(start_ms, end_ms - 1)
        if event.matches(args.impact or "holiday", currencies)
    )
    events = list(islice(matches, MAX_EVENTS + 1))
    is_covered = (calendar.get_coverage_end_ms(start_ms) or 0) >= end_ms
    blackout = call.client.caller.policy.blackout
    return EventList(
        events=await collect_cooperatively(
            _render_event(event, blackout) for event in events[:MAX_EVENTS]
        ),
        complete=is_covered and len(events) <= MAX_EVENTS,
        sources=[
            SourceView.model_validate(source, from_attributes=True) for source in calendar.sources
        ],
    )


async def _load_hours(call: Call, name: str) -> ExchangeHours:
    if call.node is None:
        raise build_rejection(Code.ACTION_NOT_ALLOWED, "exchange hours need a running gateway")
    try:
        return await call.node.calendar_service.get_hours(name)
    except UserError as error:
        raise build_rejection(Code.BAD_REQUEST, str(error)) from None


@operation("get_market_hours")
async def get_market_hours(call: Call, args: HoursQuery) -> MarketHours:
    """Whether an `exchange` such as XNYS, or a `market`'s underlying, is open; next sessions."""
    name, now_ms = args.exchange, call.engine.clock()
    if args.market:
        market = call.resolve_market(args.market).name
        name = find_underlying_exchange(market, call.client.caller.policy.underlying_exchanges)
    if name is None:
        detail = f"the exchange of {call.market_name}'s underlying is not known; give `exchange`"
        raise build_rejection(Code.BAD_REQUEST, detail)
    if name == ALWAYS_OPEN:
        return MarketHours(
            exchange=name, timezone="UTC", is_open=True, sessions=[], source="Hyperliquid"
        )
    hours = await _load_hours(call, name)
    sessions = [session for session in hours.sessions if session[1] > now_ms][:LISTED_SESSIONS]
    if not sessions:
        raise build_rejection(Code.BAD_REQUEST, f"the holidays of {name} are not recorded yet")
    return MarketHours(
        exchange=hours.exchange,
        timezone=hours.timezone,
        is_open=sessions[0][0] <= now_ms,
        sessions=[
            SessionView(
                open=_format_iso(start), close=_format_iso(end), open_ms=start, close_ms=end
            )
            for start, end in sessions
        ],
        source=hours.source,
    )


OPERATIONS = [list_economic_events, get_market_hours]
