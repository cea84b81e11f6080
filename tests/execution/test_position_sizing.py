"""Entry prices and sizes. The mark is 100, so the deviation band is from 99.5 to 100.5."""

import asyncio

import pytest
from msgspec.structs import replace

from gateway.execution import position_sizing as sizing
from gateway.execution.position_sizing import SizingAttempt
from gateway.model.rejection import Code
from tests.execution.harness import (
    SIDES,
    build_intent,
    build_ladder,
    create_preview_client,
    expect_rejection,
    format_orders,
)
from tests.risk.harness import SOL, RiskHarness, build_refusal, dec, long, short
from tests.support import virtual_time


def create_client(mid=None, own_policy=None, **keys):
    harness = RiskHarness(**keys)
    harness.set_mark(100, mid=mid)
    return create_preview_client(harness, own_policy)


def describe_entry(client, intent):
    result = sizing.evaluate_entry(client, intent)
    code = result.refusal and result.refusal.code
    assert result.decision == client.engine.preview_decision(result.request)
    return format_orders(result.request.action)[0], result.limited_by, code


def test_a_market_without_a_quote_is_refused():
    client = create_client()
    del client.engine.state.markets.quotes["SOL"]
    with expect_rejection("stale_price", "SOL has no price yet"):
        sizing.get_last_quote(client, SOL)


@pytest.mark.parametrize(
    ("side", "mid", "share", "anchor", "expected"),
    [
        (1, None, "0.1", 100, "100.05"),
        (-1, None, "0.4", 100, "99.8"),
        (1, "100.111", "0.1", 100, "100.17"),
        (-1, "100.111", "0.1", 100, "100.06"),
        (1, None, 1, 99, "99.495"),
        (-1, None, 1, 101, "100.5"),
        (1, "100.4", 1, 101, "100.5"),
        (-1, "99.6", 1, 99, "99.5"),
    ],
)
def test_a_chase_price_is_within_both_bands(side, mid, share, anchor, expected):
    price = sizing.get_chase_px(create_client(mid), build_intent(side), dec(share), dec(anchor))
    assert price == dec(expected)


@pytest.mark.parametrize(
    ("fields", "mid", "price", "rests", "expected_px"),
    [
        ({}, None, "100.05", False, 100),
        ({"side": -1}, "100.2", "100.14", False, 100),
        ({}, "99.8", "99.85", False, 100),
        ({"size": 1}, None, "100.5", False, 100),
        ({"entry": "99.9999"}, None, "99.999", True, "99.999"),
        ({"entry": "100.001", "side": -1}, None, "100.01", True, "100.01"),
        ({"entry": 100}, None, "100.05", False, 100),
        ({"entry": "100.1"}, "100.2", "100.1", True, 100),
        ({"entry": 101, "size": 1}, None, 101, True, 100),
        ({"entry": 101, "size": 1, "can_chase": True}, None, "100.5", False, 100),
        ({"entry": 101, "is_trigger": True}, None, 101, True, 101),
        ({"entry": "0.00001"}, None, "0.00001", True, "0.00001"),
    ],
)
def test_the_first_attempt_rests_only_at_a_passive_or_explicit_price(
    fields, mid, price, rests, expected_px
):
    client, intent = create_client(mid), build_intent(**fields)
    assert sizing.get_first_attempt(client, intent) == SizingAttempt(dec(price), rests)
    assert sizing.get_expected_entry_px(client, intent) == dec(expected_px)


@pytest.mark.parametrize(
    ("fields", "mid", "expected"),
    [
        ({}, None, False),
        ({"entry": "100.01"}, None, True),
        ({"entry": 100}, None, False),
        ({"entry": "100.1"}, "100.2", False),
        ({"entry": "99.9"}, "99.8", False),
        ({"entry": "99.9", "side": -1}, None, True),
        ({"entry": 101, "size": 1}, None, False),
    ],
)
def test_an_entry_is_past_the_market_if_past_both_mark_and_mid(fields, mid, expected):
    assert sizing.is_entry_past_market(create_client(mid), build_intent(**fields)) is expected


@pytest.mark.parametrize(
    ("side", "atr", "min_pct", "expected"),
    [(1, 4, 1, 194), (-1, 4, 1, 206), (1, 40, 1, 150), (1, 1, 3, 188), (1, 1, 60, 2)],
)
def test_a_volatility_stop_is_bounded(side, atr, min_pct, expected):
    policy = RiskHarness(stops={"min_distance_pct": min_pct}).policy
    assert sizing.compute_volatility_stop(policy, side, dec(200), dec(atr)) == expected


@pytest.mark.parametrize(
    ("side", "stop", "ratio", "expected"),
    [
        (1, "94.999", None, "110.01"),
        (-1, "105.0001", None, "89.999"),
        (1, "99.9", None, "100.5"),
        (1, 95, 3, 117),  # 100.5 + 3 x 5.5
        (-1, 105, 3, 83),
        (-1, 160, None, 1),
    ],
)
def test_the_default_target_meets_the_ratio_at_the_bands_edge(side, stop, ratio, expected):
    policy, intent = RiskHarness(min_reward_to_risk=ratio).policy, build_intent(side)
    assert sizing.compute_default_target(policy, intent, dec(100), dec(stop)) == dec(expected)


def test_a_target_is_added_only_if_the_policy_requires_one():
    client = create_client(min_reward_to_risk=1)
    expected = build_intent(entry=98, target=104)
    assert sizing.add_required_target(client, build_intent(entry=98)) == expected
    for intent in (build_intent(target=120), build_intent(stop=None)):
        assert sizing.add_required_target(client, intent) == intent
    assert sizing.add_required_target(create_client(), build_intent()) == build_intent()


@pytest.mark.parametrize(
    ("side", "stop", "unit_usd", "size"),
    [
        (1, "94.9991", "5.195", "1.92"),  # 5 + 0.1% of (100 + 95)
        (-1, "105.009", "5.205", "1.92"),
        (1, "99.5", "0.6995", "14.29"),
        (1, None, "0.2", 0),
        (1, 101, 0, 0),
    ],
)
def test_the_size_follows_from_the_rounded_stop_and_the_fees(side, stop, unit_usd, size):
    harness, market = RiskHarness(fee="0.0005"), replace(SOL, fee_scale=dec(2))
    client, intent = create_preview_client(harness), build_intent(side, stop, market=market)
    assert sizing.get_unit_risk_usd(client, intent, dec(100)) == dec(unit_usd)
    assert sizing.get_size_for_risk(client, intent, dec(100), dec(10)) == dec(size)


@pytest.mark.parametrize(
    ("fields", "rests", "expected"),
    [
        ({"stop": None}, False, ["buy 2@101 Ioc"]),
        (
            {"side": -1, "stop": 105, "target": 90},
            True,
            ["sell 2@101 Gtc", "buy 2@105 sl on 105 reduce", "buy 2@90 tp on 90 reduce"],
        ),
        (
            {"stop": None, "is_trigger": True, "ladder": build_ladder((120, 75), (110, 25))},
            True,
            [
                "buy 2@101 sl on 101",
                "sell 0.5@110 tp on 110 reduce",
                "sell 1.5@120 tp on 120 reduce",
            ],
        ),
    ],
)
def test_an_entry_request_holds_the_entry_its_stop_and_its_targets(fields, rests, expected):
    attempt, intent = SizingAttempt(dec(101), rests), build_intent(**fields)
    request = sizing.build_entry_request(create_client(), intent, attempt, dec(2), dec(7))
    assert format_orders(request.action) == expected
    assert (request.action.grouping, request.risk_limit_usd) == ("na", 7)
    assert request.entries_only is request.managed is True
    assert all(
        order.kind.trigger.is_market for order in request.action.orders if order.kind.trigger
    )


def test_the_trade_cap_is_the_lower_of_the_accounts_and_the_agents():
    def build_limits(usd):
        return {"markets": {"SOL": {"max_risk_per_trade_usd": usd}}}

    for account_usd, own_usd in ((10, 20), (20, 10)):
        client = create_client(own_policy=build_limits(own_usd), **build_limits(account_usd))
        assert sizing.get_trade_cap_usd(client) == 25
        assert sizing.get_trade_cap_usd(client, "SOL") == 10
        assert sizing.get_tightest_cap(client, build_intent()) == (10, "the trade cap")
    assert sizing.floor_to_cents(dec("1.239")) == dec("1.23")


@pytest.mark.parametrize(
    ("fields", "keys", "expected"),
    [
        ({}, {}, ("buy 4.95@100.05 Ioc", None, None)),  # 25 / 5.05
        ({"risk": 25}, {}, ("buy 4.95@100.05 Ioc", None, None)),
        ({"risk": 10, "entry": 99}, {}, ("buy 2.5@99 Gtc", None, None)),
        ({"risk": 26}, {}, ("buy 5.21@100.05 Ioc", None, "trade_risk_cap")),  # 26 / 5, and a lot
        ({"risk": 26}, {"mid": "99.8"}, ("buy 5.42@99.85 Ioc", None, "trade_risk_cap")),
        ({"risk": 26, "entry": 99}, {}, ("buy 6.51@99 Gtc", None, "trade_risk_cap")),
        ({"risk": 26, "stop": 101}, {}, ("buy 0.1@100.05 Ioc", None, "stop_wrong_side")),
        ({"risk": "0.1"}, {}, ("buy 0.1@100.05 Ioc", None, "trade_risk_cap")),
        ({"size": 9}, {}, ("buy 9@100.5 Ioc", None, "trade_risk_cap")),
        ({"entry": 101}, {}, ("buy 4.95@100.05 Ioc", None, "entry_deviation")),
        ({"entry": 101, "size": 1}, {}, ("buy 1@101 Gtc", None, None)),
        ({"entry": 99}, {"max_position_notional_usd": 200}, ("buy 2@99 Gtc", "notional_cap", None)),
        (
            {"entry": 99, "risk": 20},
            {"max_position_notional_usd": 200},
            ("buy 5@99 Gtc", None, "notional_cap"),
        ),
        (
            {"entry": 99},
            {"max_position_notional_usd": 10},
            ("buy 6.25@99 Gtc", None, "notional_cap"),
        ),
        ({}, {"max_position_notional_usd": "10.01"}, ("buy 0.1@100.05 Ioc", "notional_cap", None)),
        (
            {"entry": 99, "risk": 20},
            {"max_account_leverage": "0.2"},
            ("buy 1.98@99 Gtc", "account_leverage_cap", None),
        ),
        ({"entry": 99}, {"max_daily_loss_usd": 8}, ("buy 2@99 Gtc", "daily_loss_cap", None)),
        (
            {"entry": 99},
            {"max_weekly_loss_usd": "0.44"},
            ("buy 0.11@99 Gtc", "weekly_loss_cap", None),
        ),
        ({"entry": 99}, {"max_daily_loss_usd": "0.4"}, ("buy 6.25@99 Gtc", None, "daily_loss_cap")),
        ({"size": 2}, {"max_daily_loss_usd": 8}, ("buy 2@100.5 Ioc", None, None)),
    ],
)
def test_an_entry_is_sized_to_its_risk_and_fitted_to_the_other_limits(fields, keys, expected):
    assert describe_entry(create_client(**keys), build_intent(**fields)) == expected


def test_a_fitted_request_keeps_its_risk_limit_and_an_explicit_size():
    client, attempt = create_client(max_account_leverage="0.2"), SizingAttempt(dec(99), True)
    for size, expected in ((None, "buy 1.98@99 Gtc"), (5, "buy 5@99 Gtc")):
        intent = build_intent(size=size)
        request = sizing.build_fitted_request(client, intent, attempt, dec(5), dec(20)).request
        assert (format_orders(request.action)[0], request.risk_limit_usd) == (expected, 20)
    assert sizing.build_full_request(client, build_intent()).request.risk_limit_usd == 25


@pytest.mark.parametrize(
    ("code", "offered", "expected"),
    [
        (Code.MARKET_DEPTH, 3, "2.97"),
        (Code.ACCOUNT_LEVERAGE_CAP, 1, 1),
        (Code.ACCOUNT_LEVERAGE_CAP, "0.5", "0.5"),
        (Code.NOTIONAL_CAP, 3, 3),
        (Code.NOTIONAL_CAP, None, 0),
    ],
)
def test_an_offered_size_has_a_margin_if_its_limit_moves_with_prices(code, offered, expected):
    refusal = build_refusal(code, "", **({"size": offered} if offered else {}))
    assert sizing.get_offered_size(SOL, refusal, dec(1)) == dec(expected)


@pytest.mark.parametrize(
    ("fields", "own_usd", "expected"),
    [
        ({}, 30, ("buy 2.5@105 sl on 105", None, None)),
        ({}, 20, ("buy 2@105 sl on 105", None, None)),
        ({"risk": 5}, 25, ("buy 0.5@105 sl on 105", None, None)),
        ({"size": 1}, 25, ("buy 1@105 sl on 105", None, None)),
        ({"stop": 106}, 25, ("buy 0.1@105 sl on 105", None, "stop_wrong_side")),
    ],
)
def test_a_trigger_entry_is_sized_at_its_trigger_price(fields, own_usd, expected):
    client = create_client(own_policy={"max_risk_per_trade_usd": own_usd})
    assert describe_entry(client, build_intent(entry=105, is_trigger=True, **fields)) == expected


@SIDES
def test_the_headroom_is_that_of_the_intents_side(side):
    harness = RiskHarness(max_portfolio_risk_usd=30).place(long(4) if side > 0 else short(4))
    client = create_preview_client(harness)
    assert sizing.get_risk_headroom_usd(client, build_intent(side)) == 10
    assert sizing.get_risk_headroom_usd(client, build_intent(-side)) == 25
    assert sizing.get_daily_budget_usd(client) == 40


@pytest.mark.parametrize(("busy_count", "expected"), [(0, None), (2, None), (9, Code.MARKET_BUSY)])
def test_an_evaluation_waits_for_a_live_quote_and_while_the_market_is_busy(busy_count, expected):
    client, calls = create_client(), []
    preview_decision, refusal = client.engine.preview_decision, build_refusal("market_busy", "")

    def preview_while_busy(request):
        decision = preview_decision(request)
        is_busy = asyncio.get_running_loop().time() < busy_count
        return replace(decision, refused={0: refusal}) if is_busy else decision

    async def wait_for_live_quote(name):
        calls.append(name)

    async def wait_until(condition, timeout_seconds):
        calls.append(condition())
        await asyncio.sleep(timeout_seconds)
        calls.append(condition())

    client.engine.preview_decision, client.engine.wait_until = preview_while_busy, wait_until
    client.engine.state.markets.watchlist.wait_for_live_quote = wait_for_live_quote
    evaluation = sizing.evaluate_when_settled(client, build_intent(size=1))
    result = virtual_time.run_in_virtual_time(evaluation)
    assert (result.refusal and result.refusal.code) == expected
    assert calls == (["SOL", False, expected is None] if busy_count else ["SOL"])
