import json

import pytest
from structlog.testing import capture_logs

from gateway.interfaces.proxy.actions import UNSOLICITED_ACTIONS
from gateway.protocol.actions import MAX_BODY_BYTES, get_action_type
from gateway.protocol.signing import Wallet
from tests.exchange.fakes import SHARED, needs_shared
from tests.interfaces.proxy.harness import BOT, OK, sign_action

GOOD = json.dumps(sign_action(), separators=(",", ":"))
STRANGER = Wallet(b"\x99" * 32)


async def post(http, body, path="/exchange", **options):
    data = body if isinstance(body, str | bytes) else json.dumps(body)
    response = await http.session.post(f"http://127.0.0.1:{http.port}{path}", data=data, **options)
    assert response.status == 200
    return await response.json()


async def get_refusal(http, body, **options):
    reply = await post(http, body, **options)
    assert reply["status"] == "err"
    return reply["response"]


@pytest.mark.parametrize("path", ["/exchange", "//exchange"])
async def test_either_signing_source_finds_the_agent(http, node, path):
    for source in "abba":
        assert await post(http, sign_action(source=source), path) == OK
    assert [request.caller.name for request in node.engine.requests] == ["bot"] * 4


async def test_a_client_that_expects_100_continue_is_answered(http):
    assert await post(http, GOOD, expect100=True) == OK


async def test_a_repeat_has_the_same_key_however_it_is_spelled_and_a_shared_nonce_does_not(
    http, node
):
    await post(http, GOOD)
    await post(http, json.dumps(sign_action(source="a"), sort_keys=True, indent=2))
    await post(http, sign_action({"type": "noop"}))
    first, repeat, other = (request.key for request in node.engine.requests)
    assert first == repeat != other


@needs_shared
async def test_every_captured_request_is_attributed_to_its_signer(http, node):
    lines = (SHARED / "clients" / "requests.jsonl").read_text().splitlines()
    for captured in map(json.loads, lines):
        body, signer = captured["body"], captured["signer_address"]
        node.add_agent(signer, signer)
        if body["action"]["type"] in UNSOLICITED_ACTIONS:
            assert (await get_refusal(http, body)).startswith("backstay: action_not_allowed: ")
            continue
        assert await post(http, body) == OK, captured["operation"]
        request = node.engine.requests[-1]
        assert (request.caller.name, request.signed_ms) == (signer, body["nonce"])
        assert get_action_type(request.action) == body["action"]["type"]
        assert not isinstance(request.action, dict)
        vault = body.get("vaultAddress")
        assert request.vault == (vault and "0x" + vault[-40:].lower())
    assert len(node.engine.requests) > 60


BAD = {
    "empty": ("", "bad_request"),
    "cut short": (GOOD[:-9], "bad_request"),
    "not an object": ("[]", "bad_request"),
    "not UTF-8": (GOOD.encode().replace(b"Ioc", b"\xff\xfe"), "bad_request"),
    "NaN price": (GOOD.replace('"3000"', '"NaN"'), "bad_request"),
    "bare NaN": (GOOD.replace('"3000"', "NaN"), "bad_request"),
    "numeric price": (GOOD.replace('"3000"', "3000"), "bad_request"),
    "negative size": (GOOD.replace('"0.1"', '"-0.1"'), "bad_request"),
    "huge size": (GOOD.replace('"0.1"', '"1e400"'), "bad_request"),
    "huge nonce": (GOOD.replace('"nonce":1', f'"nonce":{2**70}'), "bad_request"),
    "huge asset": (GOOD.replace('"a":1', '"a":' + "9" * 5000), "bad_request"),
    "unknown field": (GOOD.replace('"a":1', '"a":1,"z\\n":1'), "bad_request"),
    "huge unknown": (sign_action() | {"action": {"type": "x", "n": 2**70}}, "bad_request"),
    "deep": ('{"action":' + "[" * 100_000, "bad_request"),
    "oversized": (GOOD + " " * MAX_BODY_BYTES, "bad_request"),
    "zero signature": (
        sign_action() | {"signature": {"r": "0x0", "s": "0x0", "v": 27}},
        "bad_request",
    ),
    "odd user action": (sign_action({"type": "usdSend", "signatureChainId": 5}), "bad_request"),
    "altered after signing": (GOOD.replace('"0.1"', '"9"'), "unknown_client"),
    "a stranger's": (sign_action(wallet=STRANGER), "unknown_client"),
}


@pytest.mark.parametrize("case", BAD)
async def test_bad_input_is_refused_before_the_engine_and_the_proxy_keeps_serving(http, node, case):
    body, code = BAD[case]
    text = await get_refusal(http, body)
    assert text.startswith(f"backstay: {code}: ")
    assert len(text) < 400
    assert node.engine.requests == []
    assert await post(http, GOOD) == OK


async def test_a_burst_of_bad_input_leaves_one_escaped_log_line_per_kind(http):
    with capture_logs() as lines:
        for nonce in range(50):
            await post(http, BAD["unknown field"][0])
            await post(http, sign_action(wallet=STRANGER, nonce=nonce))
    assert len(lines) == 2
    assert all(line["detail"].isprintable() for line in lines)


async def test_ccxts_start_up_actions_are_refused_without_a_record_or_a_warning(http, node):
    with capture_logs() as lines:
        for kind in UNSOLICITED_ACTIONS:
            assert "action_not_allowed" in await get_refusal(http, sign_action({"type": kind}))
    assert lines == node.engine.requests == []


async def test_a_withdrawal_by_an_agent_reaches_the_engine_under_its_name(http, node):
    from eth_account import Account
    from hyperliquid.utils.signing import sign_withdraw_from_bridge_action

    action = {"type": "withdraw3", "destination": BOT.address, "amount": "5", "time": 7}
    signature = sign_withdraw_from_bridge_action(Account.from_key(b"\x11" * 32), action, True)
    await post(http, {"action": action, "nonce": 7, "signature": signature})
    assert [(request.caller.name, request.action) for request in node.engine.requests] == [
        ("bot", action)
    ]


async def test_a_padded_unknown_action_is_recorded_by_its_type_alone(http, node):
    await post(http, sign_action({"type": "somethingNew", "padding": "x" * 100_000}))
    assert node.engine.requests[0].action == {"type": "somethingNew"}


async def test_an_agent_without_the_trade_scope_cannot_trade(http, node):
    node.bot.scopes = {"read"}
    assert (await get_refusal(http, GOOD)).startswith("backstay: scope_required: ")
    assert node.engine.requests == []


async def test_healthz_answers_200_only_once_the_gateway_can_trade(http, node):
    response = await http.get("/healthz")
    assert response.status == 200
    assert await response.json() == {"ready": True, "can_enter": False, "blocked": {"halted": 1}}
    node.ready = False
    assert (await http.get("/healthz")).status == 503


async def test_no_depth_of_nesting_causes_a_server_error(http):
    for depth in range(900, 1010):
        nested = "[" * depth + "]" * depth
        await get_refusal(http, GOOD.replace('"type":"order"', f'"type":"x","deep":{nested}'))
        response = await http.post("/info", data=f'{{"type":"x","deep":{nested}}}')
        assert response.status == 422
