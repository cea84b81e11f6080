import pytest


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:8787", None, 200),
        ("LOCALHOST:8787", "http://localhost:8787", 200),
        ("[::1]:8787", "http://[::1]:8787", 200),
        ("gateway.example", "https://gateway.example", 200),
        ("gateway.example:443", "https://gateway.example", 200),
        ("127.0.0.1:8787", "https://console.example", 200),
        ("rebound.example:8787", "http://rebound.example:8787", 403),
        ("localhost.rebound.example", None, 403),
        ("rebound.example@localhost", None, 403),
        ("localhost:port", None, 403),
        ("", None, 403),
        ("127.0.0.1:8787", "https://other.example", 403),
        ("127.0.0.1:8787", "http://127.0.0.1:3000", 403),
        ("127.0.0.1:8787", "null", 403),
        ("127.0.0.1:8787", "http://[", 403),
    ],
)
async def test_only_the_gateways_own_names_and_pages_are_admitted(http, host, origin, status):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    assert (await http.get("/healthz", headers=headers)).status == status


@pytest.mark.parametrize("path", ["/ws", "/info", "/exchange", "/any-other-path"])
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_the_origin_check_applies_to_every_path(http, method, path):
    response = await http.request(method, path, headers={"Origin": "https://other.example"})
    assert response.status == 403
    assert "allowed_origins" in await response.text()
