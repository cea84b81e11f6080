"""An agent's alerts on a price, a time or an economic event."""

import pytest

from gateway.common.clock import DAY_MS, format_time_ms
from gateway.execution import price_alerts
from gateway.execution.price_alerts import Alert
from gateway.model.calendar import Calendar, EconomicEvent
from tests.execution.harness import expect_rejection, list_events, list_saved_keys
from tests.interfaces.api.agent import with_agent
from tests.risk.harness import NOW_MS, dec


def build_alert(alert_id="A1", group=None, market="ETH", **conditions):
    conditions = {name: value if "ms" in name else dec(value) for name, value in conditions.items()}
    return Alert(
        alert_id, group or alert_id, "bot", market, "thesis", "setup", NOW_MS, **conditions
    )


async def replace_alerts(agent, *alerts, cancel=(), replace_all=False):
    service = agent.host.services.alerts
    await service.replace_alerts("bot", "ETH", list(alerts), list(cancel), replace_all=replace_all)
    return list(service.armed.get_records("bot"))


@pytest.mark.parametrize(
    ("conditions", "mark", "expected"),
    [
        ({"above": 10}, 10, "ETH is at or above 10"),
        ({"below": 10}, 10, "ETH is at or below 10"),
        ({"above": 11, "below": 9, "at_ms": NOW_MS + 1}, 10, None),
        ({"above": 11, "below": 9, "at_ms": NOW_MS}, None, "the time has come"),
    ],
)
def test_an_alert_triggers_at_its_level_or_time(conditions, mark, expected):
    assert build_alert(**conditions).find_trigger_cause(dec(mark), NOW_MS) == expected


@with_agent()
async def test_alerts_are_replaced_by_id_group_or_market_within_the_limit(agent, monkeypatch):
    monkeypatch.setattr(price_alerts, "MAX_ALERTS", 4)
    alerts = [build_alert(f"A{n}", "A1" if n < 3 else None, above=3100) for n in range(1, 5)]
    other_market = build_alert("B1", market="BTC", above=200_000)
    assert await replace_alerts(agent, *alerts) == ["A1", "A2", "A3", "A4"]
    with expect_rejection("bad_request", "an agent has at most 4 alerts; cancel some"):
        await replace_alerts(agent, other_market)
    assert await replace_alerts(agent, other_market, cancel=[" a3"]) == ["A1", "A2", "A4", "B1"]
    assert await replace_alerts(agent, cancel=["A1"]) == ["A4", "B1"]
    assert await replace_alerts(agent, replace_all=True) == ["B1"]


@with_agent()
async def test_an_alert_that_is_due_or_has_no_calendar_is_refused(agent):
    with expect_rejection(
        "bad_request", "it would fire at once: ETH is at or above 2999"
    ) as caught:
        await replace_alerts(agent, build_alert(above=2999))
    assert caught.value.refusal.seen == 3000
    with expect_rejection("bad_request", "the owner has no current calendar"):
        await replace_alerts(agent, build_alert(before_event_ms=1))


@with_agent()
async def test_the_first_alert_of_a_group_cancels_the_others(agent):
    alerts = (
        build_alert(above=3010),
        build_alert("A2", "A1", above=3005),
        build_alert("A3", below=2000),
    )
    await replace_alerts(agent, *alerts)
    assert agent.host.services.alerts.trigger_due_alerts() is False
    await agent.harness.move_price("3010.1")
    data = {"alert": "A1", "thesis": "thesis", "setup": "setup"}
    assert list_events(agent, "alert") == [
        {"text": "ETH is at or above 3010", "price": "3010.1", "data": data}
    ]
    await agent.host.restart()
    assert await replace_alerts(agent) == ["A3"]


@with_agent()
async def test_an_event_alert_fires_before_the_next_event_of_its_impact(agent):
    events = [
        EconomicEvent(NOW_MS + seconds * 1000, title, "USD", impact)
        for seconds, title, impact in ((2, "Near", "high"), (3, "Minor", "low"), (4, "CPI", "high"))
    ]
    agent.harness.engine.state.calendar = Calendar(events, [(NOW_MS, NOW_MS + DAY_MS)])
    await replace_alerts(agent, build_alert(market=None, before_event_ms=2000))
    await agent.harness.wait(1.9)
    assert list_events(agent, "alert", None) == []
    await agent.harness.wait(0.2)
    (event,) = list_events(agent, "alert", None)
    assert event["text"] == f"'CPI' (USD) is at {format_time_ms(NOW_MS + 4000)}"


@with_agent()
async def test_a_time_alert_fires_once_and_its_removal_is_saved(agent):
    await replace_alerts(agent, build_alert(at_ms=NOW_MS + 1500))
    assert list_saved_keys(agent, "alert") == ["A1"]
    await agent.harness.wait(2.1)
    assert [event["text"] for event in list_events(agent, "alert")] == ["the time has come"]
    assert list_saved_keys(agent, "alert") == []
