import asyncio
import socket
import ssl
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web

from gateway.exchange import http_transport
from gateway.exchange.client import HttpExchangeClient
from gateway.exchange.errors import ExchangeError, RequestRejectedError
from gateway.exchange.rate_limiter import RequestPriority, WeightLimiter


@pytest.fixture
async def upstream():
    state = SimpleNamespace(status=200, body=b"[]", seen=[], held=set(), release=asyncio.Event())

    async def handle(request):
        state.seen.append(request)
        if request.path in state.held:
            await state.release.wait()
        if state.status is None:
            request.transport.abort()
        headers = {"Location": "/elsewhere", "Set-Cookie": "a=b"}
        return web.Response(status=state.status or 200, body=state.body, headers=headers)

    app = web.Application()
    app.router.add_route("*", "/{path}", handle)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    state.link = HttpExchangeClient(
        f"http://127.0.0.1:{runner.addresses[0][1]}/", weight_per_minute=1200
    )
    yield state
    state.release.set()
    await state.link.close()
    await runner.cleanup()


async def exhaust_weight(call):
    for count in range(2000):
        try:
            await call()
        except RequestRejectedError:
            return count
    pytest.fail("the budget never ran out")


async def test_reads_run_out_before_entries_and_exits_never_do(upstream):
    link = upstream.link
    assert await exhaust_weight(lambda: link.info({"type": "meta"})) == 36
    assert link.has_spare_weight()
    assert await exhaust_weight(lambda: link.act(b"{}", items=120, urgent=False)) == 66
    assert not link.has_spare_weight()
    assert await exhaust_weight(lambda: link.info({"type": "userFees"}, urgent=True)) == 2
    assert await exhaust_weight(lambda: link.info({"type": "meta"}, urgent=True)) == 2
    assert await link.act(b"{}", items=200, urgent=True) == b"[]"


async def test_polling_leaves_weight_for_the_read_that_comes_before_a_close(upstream):
    assert await exhaust_weight(lambda: upstream.link.info({"type": "openOrders"})) == 36
    assert await exhaust_weight(lambda: upstream.link.info({"type": "clearinghouseState"})) == 72
    assert upstream.link.has_spare_weight()


async def test_long_replies_cost_more_even_when_asked_for_all_at_once(upstream):
    upstream.body = b"[" + b"1," * 1999 + b"1]"
    reads = [upstream.link.info({"type": "userFills"}) for _ in range(20)]
    results = await asyncio.gather(*reads, return_exceptions=True)
    assert results.count(upstream.body) == 720 // 120
    assert upstream.link.has_spare_weight()


def test_spent_weight_returns_after_a_minute():
    now = SimpleNamespace(ms=0)
    budget = WeightLimiter(100, lambda: now.ms)
    budget.reserve_weight(60)
    budget.settle_weight(60, 60)
    now.ms = 59_999
    assert not budget.allows(1, RequestPriority.READ)
    now.ms = 60_000
    assert budget.allows(60, RequestPriority.READ)


async def test_a_429_pauses_reads_and_entries_but_not_exits(upstream):
    upstream.status = 429
    with pytest.raises(RequestRejectedError):
        await upstream.link.info({"type": "allMids"})
    upstream.status = 200
    assert not upstream.link.has_spare_weight()
    assert await upstream.link.act(b"{}", items=1, urgent=True) == b"[]"


async def test_stuck_reads_leave_actions_their_warm_connection(upstream):
    await upstream.link.act(b"{}", items=1, urgent=True)
    upstream.held.add("/info")
    reads = [asyncio.create_task(upstream.link.info({"type": "l2Book"})) for _ in range(200)]
    await asyncio.sleep(0.05)
    await upstream.link.act(b"{}", items=1, urgent=False)
    first, second = (request for request in upstream.seen if request.path == "/exchange")
    assert first.transport is second.transport
    assert "Cookie" not in second.headers
    assert not any(read.done() for read in reads)
    upstream.release.set()
    await asyncio.gather(*reads)


async def test_the_engines_own_polling_keeps_the_connection_for_actions_open(upstream):
    await upstream.link.info({"type": "clearinghouseState"}, urgent=True)
    await upstream.link.act(b"{}", items=1, urgent=True)
    read, action = upstream.seen
    assert (read.path, action.path) == ("/info", "/exchange")
    assert read.transport is action.transport


@pytest.mark.parametrize(
    ("named", "is_trusted", "is_sent"),
    [("127.0.0.1", True, True), ("127.0.0.1", False, False), ("localhost", True, False)],
)
async def test_an_action_goes_over_tls_only_to_a_server_with_a_valid_certificate(
    tmp_path, monkeypatch, named, is_trusted, is_sent
):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(named).configure_cert(context)
    (authority if is_trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    received = []

    async def answer(reader, writer):
        for _ in range(2):
            received.append(await reader.readuntil(b"{}"))
            writer.write(OK_HEAD + b"Content-Length: 2\r\n\r\n[]")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        link = HttpExchangeClient(url, weight_per_minute=None)
        for _ in range(2):
            action = link.act(b"{}", items=1, urgent=True)
            (outcome,) = await asyncio.gather(action, return_exceptions=True)
            assert outcome == b"[]" if is_sent else isinstance(outcome, RequestRejectedError)
        await link.close()
    assert len(received) == (2 if is_sent else 0)


@pytest.mark.parametrize(
    ("status", "certainly_not_run"),
    [(422, True), (429, True), (307, False), (502, False), (None, False)],
)
async def test_only_a_4xx_says_that_an_action_did_not_run(upstream, status, certainly_not_run):
    upstream.status = status
    with pytest.raises(ExchangeError) as caught:
        await upstream.link.act(b"{}", items=1, urgent=True)
    assert isinstance(caught.value, RequestRejectedError) == certainly_not_run
    assert len(upstream.seen) == 1  # neither repeated nor redirected


async def test_an_action_that_times_out_may_have_run(upstream, monkeypatch):
    monkeypatch.setattr(http_transport, "ACTION_TIMEOUT_SECONDS", 0.2)
    upstream.held.add("/exchange")
    with pytest.raises(ExchangeError) as caught:
        await upstream.link.act(b"{}", items=1, urgent=True)
    assert not isinstance(caught.value, RequestRejectedError)


async def test_an_action_that_cannot_connect_did_not_run():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        link = HttpExchangeClient(url, weight_per_minute=None)
        with pytest.raises(RequestRejectedError):
            await link.act(b"{}", items=1, urgent=True)
        http = http_transport.HttpTransport(url)
        with pytest.raises(ExchangeError):
            async with http.connect():
                pass
        await http.close()
        await link.close()


OK_HEAD = b"HTTP/1.1 200 OK\r\n"


@pytest.mark.parametrize(
    ("reply", "is_whole"),
    [
        (OK_HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n[\r\n1\r\n]\r\n0\r\n\r\n", True),
        (OK_HEAD + b"Connection: close\r\nContent-Length: 2\r\n\r\n[]", True),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + OK_HEAD + b"Content-Length: 2\r\n\r\n[]", True),
        (OK_HEAD + b"Content-Length: 9\r\n\r\n[]", False),
        (b"not HTTP", False),
    ],
)
async def test_an_actions_reply_is_taken_whole_or_its_outcome_is_unknown(reply, is_whole):
    async def answer_once(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer_once, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        link = HttpExchangeClient(url, weight_per_minute=None)
        for _ in range(2):  # the second must not go down the connection that was closed
            action = link.act(b"{}", items=1, urgent=True)
            (outcome,) = await asyncio.gather(action, return_exceptions=True)
            assert outcome == b"[]" if is_whole else type(outcome) is ExchangeError
            await asyncio.sleep(0.05)
        await link.close()


async def test_a_read_that_had_no_connection_spends_no_weight():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        link = HttpExchangeClient(url, weight_per_minute=100)
        for _ in range(5):
            with pytest.raises(RequestRejectedError) as rejection:
                await link.info({"type": "userFees"}, urgent=True)
            assert rejection.value.status == 503
        assert link.has_spare_weight()
        await link.close()
