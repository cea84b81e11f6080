"""TradingView alerts, posted to a real gateway."""

import json

import pytest
import requests

from gateway.common.data_directory import DataDirectory
from gateway.interfaces.webhook.message import parse_fields, parse_message
from gateway.model.rejection import RejectedError
from tests.support.gateway import Gateway


class AlertSender:
    def __init__(self, gateway, name):
        self.gateway, self.name = gateway, name
        self.token = gateway.perform("agent_add", name=name)["token"]
        webhook = gateway.perform("agent_webhook", name=name)
        self.url, self.secret = webhook["webhook_url"], webhook["webhook_secret"]

    def post(self, message, expected_status=200):
        text = message if isinstance(message, str) else json.dumps(message)
        response = requests.post(self.url, data=text, timeout=30)
        assert response.status_code == expected_status, response.text
        return response.json()

    def get_position_size(self):
        headers = {"Authorization": f"Bearer {self.token}"}
        account = requests.post(f"{self.gateway.url}/v1/get_account", headers=headers).json()
        signs = {"long": 1, "short": -1}
        return sum(signs[position["side"]] * position["size"] for position in account["positions"])


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("webhook") / "home") as running:
        yield running
    assert "Traceback" not in running.log


def test_a_strategy_is_followed_through_a_reversal_and_a_late_exit(gateway):
    sender = AlertSender(gateway, "strategy")
    for action, size, position_size in [("buy", 0.1, 0.1), ("sell", 0.15, -0.05)]:
        sender.post(
            f"EMA cross (9, 21): order {action} @ {size} filled on ETHUSDT.P. "
            f"New strategy position is {position_size}"
        )
        assert sender.get_position_size() == position_size
    order = {"action": "buy", "ticker": "ETHUSD", "contracts": 0.02, "price": 3000}
    sender.post(order | {"market_position": "short"})
    assert sender.get_position_size() == -0.03
    sender.post("close ETH pct=50", 400)
    sender.post("close ETH 0.01")
    assert sender.get_position_size() == -0.02
    sender.post(order | {"contracts": 0.01, "market_position": "flat", "unknown": 1})
    assert sender.post("buy 0.03 ETH", 422)["error"]["code"] == "no_position"
    assert sender.get_position_size() == 0


def test_a_repeat_never_trades_twice_and_no_file_holds_the_secret(gateway):
    sender = AlertSender(gateway, "repeats")
    sender.url = f"{gateway.url}/webhook"
    timed = {"secret": sender.secret, "action": "long", "market": "SOL", "size": 1}
    timed["time"] = "2027-01-06T10:00:00Z"
    untimed, close = f"{sender.secret} BUY SOL size=0.5", f"close SOL secret={sender.secret}"
    assert [sender.post(timed)["replayed"] for _ in range(2)] == [False, True]
    sender.post(close)
    sender.post(untimed)
    sender.post(f"{sender.secret} long SOL 1 {sender.secret} leverage=50", 400)
    gateway.cli("halt")  # its sync covers the stored answers, which a kill could otherwise take
    gateway.cli("resume")
    gateway.kill()
    gateway.start()
    assert sender.post(timed)["replayed"]
    assert sender.post(untimed)["replayed"]
    assert sender.get_position_size() == 0.5
    sender.post(close)
    assert sender.get_position_size() == 0
    assert "close SOL" in gateway.run("ledger", "search", "--agent", "repeats", "--json").stdout
    for path in [gateway.log_file, *gateway.home.rglob("*")]:
        assert not path.is_file() or sender.secret.encode() not in path.read_bytes()


def test_a_secret_can_be_replaced_or_revoked_and_works_only_as_a_webhook(gateway):
    sender = AlertSender(gateway, "revoked")
    headers = {"Authorization": f"Bearer {sender.secret}"}
    assert requests.post(f"{gateway.url}/v1/whoami", headers=headers).status_code == 401
    assert requests.post(f"{gateway.url}/webhook/{sender.token}").status_code == 401
    assert "over 8192" in sender.post("x" * 9000, 400)["error"]["message"]
    new_url = gateway.cli("agent", "webhook", "revoked")["webhook_url"]
    sender.post("close BTC", 401)
    sender.url = new_url
    sender.post("close BTC", 422)
    gateway.perform("agent_webhook", name="revoked", revoke=True)
    sender.post("close BTC", 401)


def test_a_database_rollback_does_not_revive_a_revoked_secret(gateway):
    sender, database = AlertSender(gateway, "rollback"), DataDirectory(gateway.home).database
    gateway.stop()
    old_database = database.read_bytes()
    gateway.start()
    gateway.perform("agent_webhook", name="rollback", revoke=True)
    gateway.stop()
    database.write_bytes(old_database)
    gateway.start()
    sender.post("close BTC", 401)


@pytest.mark.parametrize(
    "text", ["buy ETH 0.1 sl=2940", "ETH, Buy, qty = 0.1; stop=2940\n", "side=buy 0.1 ETH SL=2940"]
)
def test_text_forms_are_equivalent(text):
    message = parse_message(parse_fields(text))
    assert (message.market, message.side) == ("ETH", 1)
    assert message.arguments == {"size": "0.1", "stop": "2940"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no `market`"),
        ("ETH", "`action` must be"),
        ("do not buy ETH", "'not' is not understood"),
        ("buy ETH size=1 qty=2", "two values"),
        ('{"action": "buy", "size": {{close}}}', "not valid JSON"),
        ("buy ETH position_size=NaN", "must be a number"),
    ],
)
def test_an_unclear_message_is_refused_with_its_cause(text, cause):
    with pytest.raises(RejectedError, match=cause):
        parse_message(parse_fields(text))
