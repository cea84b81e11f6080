"""The wording of an entry's refusal, and the arguments that would pass. The mark is 100."""

import pytest

from gateway.execution.position_sizing import evaluate_entry
from gateway.execution.rejection_hints import build_rejection
from tests.execution.harness import build_intent, build_ladder, create_preview_client
from tests.risk.harness import RiskHarness, build_refusal, dec, long

BUDGET_HINT = "; get_risk_budget shows what is used and when it recovers"
RATIO = {"min_reward_to_risk": 1}


def reject_intent(fields, harness=None, refusal=None, **keys):
    client, intent = create_preview_client(harness or RiskHarness(**keys)), build_intent(**fields)
    return build_rejection(client, intent, refusal or evaluate_entry(client, intent).refusal)


@pytest.mark.parametrize(
    ("fields", "keys", "expected"),
    [
        ({"risk": 30}, {}, {"risk_usd": 25}),
        ({"risk": "0.1"}, {}, {"risk_usd": "0.51"}),  # 0.1 x 5.05, rounded up
        ({"size": 9}, {}, {"size": "4.54"}),  # 25 / 5.5
        ({"stop": 103}, {}, {"stop": 97}),
        ({"stop": 97, "side": -1}, {}, {"stop": 103}),
        ({"stop": 300}, {"max_leverage": 2}, {"stop": 75}),
        ({"stop": 100}, {}, {"stop": "99.9"}),
        ({"stop": 103, "risk": 30}, {}, {"stop": 97, "risk_usd": 25}),
        ({"target": 99}, RATIO, {"target": 110}),
        ({"target": 102, "entry": 99}, RATIO, {"target": 103}),
        ({"target": 102, "entry": 99, "ladder": build_ladder((101, 50), (103, 50))}, RATIO, {}),
        ({"entry": 99, "risk": 20}, {"max_position_notional_usd": 200}, {"risk_usd": 8}),
        ({}, {"allowed_markets": ["LTC"]}, {}),
        ({}, {"max_position_notional_usd": 5}, {}),
        ({}, {"max_risk_per_trade_usd": "0.001"}, {}),
    ],
)
def test_a_rejection_offers_only_changes_that_pass_together(fields, keys, expected):
    changes = reject_intent(fields, **keys).changes
    assert changes == {name: dec(value) for name, value in expected.items()}


@pytest.mark.parametrize(
    ("fields", "refusal", "expected"),
    [
        ({}, build_refusal("stop_past_liquidation", "", limit=92), {"stop": "92.4"}),
        ({}, build_refusal("stop_past_liquidation", "", stop=96, leverage=2), {"stop": 96}),
        ({}, build_refusal("order_too_small", "", size="0.1"), {"risk_usd": "0.51"}),
        ({}, build_refusal("notional_cap", "", size="0.3"), {"risk_usd": "1.51"}),
        ({}, build_refusal("notional_cap", "", size=0), {}),
        ({"size": 1}, build_refusal("notional_cap", "", size="0.3"), {"size": "0.3"}),
    ],
)
def test_an_offer_is_restated_in_the_callers_arguments(fields, refusal, expected):
    changes = reject_intent(fields, refusal=refusal).changes
    assert changes == {name: dec(value) for name, value in expected.items()}


@pytest.mark.parametrize(
    ("side", "stop", "text"),
    [(1, 103, "long's stop goes below"), (-1, 97, "short's stop goes above")],
)
def test_a_stop_on_the_wrong_side_is_explained(side, stop, text):
    assert reject_intent({"side": side, "stop": stop}).refusal.detail == (
        f"a {text} its entry at 100, and this one is at {stop}; "
        "check the side, and that `stop` is a price"
    )


@pytest.mark.parametrize(
    ("risk", "cap", "subject", "seen", "limit"),
    [
        (30, "25.009", "this trade", "30.00", "25.00"),
        (None, "0.3", "the least order", "0.51", "0.30"),
        ("0.4", "0.3", "the least order", "0.51", "0.30"),
    ],
)
def test_a_cap_is_stated_in_risk(risk, cap, subject, seen, limit):
    detail = f"{subject} risks ${seen}, and the trade cap leaves ${limit}{BUDGET_HINT}"
    refusal = reject_intent({"risk": risk}, max_risk_per_trade_usd=cap).refusal
    assert refusal == build_refusal("trade_risk_cap", detail, seen, limit)


def test_a_full_portfolio_offers_no_risk():
    rejection = reject_intent({}, RiskHarness(max_portfolio_risk_usd="5.2").place(long()))
    assert (rejection.refusal.code, rejection.changes) == ("portfolio_risk_cap", {})


def test_a_risk_below_the_minimum_order_is_too_small():
    detail = "the exchange's least order risks $0.51 at this stop"
    refusal = reject_intent({"risk": "0.1"}, max_risk_per_trade_usd="0.51").refusal
    assert refusal == build_refusal("order_too_small", detail, "0.1", "0.51")


@pytest.mark.parametrize(
    ("code", "size", "expected"),
    [
        ("notional_cap", None, "full"),
        ("notional_cap", 1, "full; size 1; size 2"),
        ("trade_risk_cap", 1, "full; size 1; size 2"),
        ("halted", None, "full; size 1; size 2"),
    ],
)
def test_a_size_is_named_only_to_a_caller_who_chose_one(code, size, expected):
    rejection = reject_intent({"size": size}, refusal=build_refusal(code, "full; size 1; size 2"))
    assert rejection.refusal == build_refusal(code, expected)
