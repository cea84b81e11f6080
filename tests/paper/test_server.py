"""The served exchange: its controls, its price sources, and a real kill."""

import asyncio
import sys
from contextlib import AsyncExitStack
from decimal import Decimal

import aiohttp
import pytest

from gateway.common.clock import wall_clock_ms
from gateway.model.instrument import Market
from gateway.paper import followed_spot, info, prices
from gateway.paper.limits import Limits
from gateway.paper.listings import create_market
from gateway.paper.server import serve_paper
from gateway.protocol.actions import parse_action
from tests.paper.frames import read_frames_until_pong, subscribe
from tests.paper.trader import AGENT, USER, Trader, buy, orders, stop


@pytest.fixture
async def serve(monkeypatch):
    monkeypatch.setattr(prices, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(followed_spot, "POLL_SECONDS", 0.01)
    async with AsyncExitStack() as stack:

        async def start(prices="manual", state_file=None, **options):
            server = await serve_paper(state_file=state_file, prices=prices, **options)
            stack.push_async_callback(server.close)
            return server

        yield start


async def post(url, **options):
    async with aiohttp.request("POST", url, **options) as response:
        is_json = response.content_type == "application/json"
        return response.status, await (response.json() if is_json else response.text())


async def wait_until(predicate):
    for _ in range(2000):
        if predicate():
            return
        await asyncio.sleep(0.01)
    pytest.fail("the condition never held")


async def test_the_account_control_funds_an_account_only_once(serve):
    server = await serve()
    account = {"address": USER, "usdc": 500, "agent": AGENT.address}
    for _ in range(2):
        reply = await post(f"{server.url}/paper/account", json=account)
        assert reply == (200, {"status": "ok", "equity": "500.0"})
    _, reply = await post(f"{server.url}/paper/transfer", json={"address": USER, "usdc": "-100"})
    assert reply["equity"] == "400.0"


@pytest.mark.parametrize(
    ("control", "body", "cause"),
    [
        ("price", '{"coin":"NOPE","price":1}', "'NOPE' is not a paper market"),
        ("price", '{"coin":"BTC","price":"NaN"}', "a price must be from"),
        ("price", '{"coin":"BTC","price":-1}', "a price must be from"),
        ("price", '{"coin":"BTC","price":0.01}', "must be above its tick"),
        ("price", "{", "truncated"),
        ("transfer", f'{{"address":"{USER}","usdc":5}}', "is not a paper account"),
        ("account", '{"address":"me"}', "$.address"),
        ("fault", '{"fault":"typo"}', "typo"),
        ("rewards", f'{{"address":"{USER}","usdc":-5}}', "must be above 0"),
        ("lending", f'{{"address":"{USER}","usdc":5,"operation":"lend"}}', "$.operation"),
        ("spot-fill", f'{{"address":"{USER}","size":0.5,"price":1}}', "a whole number"),
        ("congestion", '{"duration_ms":1,"delay_ms":15001}', "delay_ms from 0 to 15000"),
    ],
)
async def test_a_bad_control_names_the_cause(serve, control, body, cause):
    server = await serve()
    status, reply = await post(f"{server.url}/paper/{control}", data=body)
    assert (status, cause in reply["response"], server.exchange.get_mark("BTC")) == (
        400,
        True,
        100_000,
    )


async def test_the_spot_controls_move_a_unified_accounts_equity(serve):
    server = await serve()
    await post(f"{server.url}/paper/account", json={"address": USER, "mode": "unifiedAccount"})
    for control, fields, expected in [
        ("rewards", {"usdc": 60}, "10060.0"),
        ("lending", {"operation": "supply", "usdc": 1000}, "9060.0"),
        ("spot-fill", {"size": 100, "price": "0.2"}, "9040.0"),
    ]:
        _, reply = await post(f"{server.url}/paper/{control}", json={"address": USER} | fields)
        assert reply["equity"] == expected


async def test_a_connection_over_the_limit_gets_http_429(serve):
    url = f"{(await serve(limits=Limits(ws_connections=1))).url}/ws"
    async with aiohttp.ClientSession() as session, session.ws_connect(url):
        with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
            await session.ws_connect(url)


async def test_the_price_control_publishes_its_price_and_fills_at_once(serve):
    server = await serve(limits=Limits(price_push_ms=10**9, history_lag_ms=10**9))
    trader = Trader(exchange=server.exchange)
    trader.place(buy(), stop(2900))
    async with server.endpoint.connect() as socket:
        await subscribe(socket, "allMids")
        await post(f"{server.url}/paper/price", json={"coin": "ETH", "price": 2890})
        [frame] = await read_frames_until_pong(socket)
    assert frame["data"]["mids"]["ETH"] == "2890.0"
    assert [fill["dir"] for fill in trader.info("userFills")] == ["Close Long", "Open Long"]


async def test_a_web_page_cannot_use_the_controls(serve):
    server = await serve()
    move, origin = {"coin": "BTC", "price": 5}, {"Origin": "https://example.com"}
    status, _ = await post(f"{server.url}/paper/price", json=move, headers=origin)
    assert (status, server.exchange.get_mark("BTC")) == (403, 100_000)


async def test_failures_have_the_real_http_statuses(serve):
    server = await serve(limits=Limits(ip_weight=21))
    status, reason = await post(f"{server.url}/exchange", data="[" * 100_000)
    assert (status, reason[:35]) == (422, "Failed to deserialize the JSON body")
    assert await post(f"{server.url}/info", json={"type": "l2Book", "coin": "NOPE"}) == (500, None)
    assert (await post(f"{server.url}/info", json={"type": "meta"}))[0] == 200
    assert await post(f"{server.url}/info", json={"type": "meta"}) == (429, None)


def test_a_seeded_walk_repeats_and_stays_on_the_tick():
    def walk(seed):
        exchange = Trader().exchange
        source = prices.create_price_source(exchange, "walk", seed)
        for _ in range(50):
            source.tick()
        return {market: exchange.get_mark(market.name) for market in exchange.get_markets()}

    assert walk(1) == walk(1) != walk(2)
    assert all(market.round_price(px, up=True) == px for market, px in walk(1).items())


async def test_a_candle_file_drives_the_market_in_its_name(serve, tmp_path):
    path = tmp_path / "ETHUSDT-1h.csv"
    path.write_text("t,o,h,l,c\n1700000000,2000,2100,1900,2050\n1700003600,2050,2060,1800,1810\n")
    server = await serve(str(path))
    trader = Trader(exchange=server.exchange)
    trader.place(buy(1, 2100), stop(1850))
    await wait_until(lambda: server.exchange.get_mark("ETH") == 1810)
    assert [fill.price for fill in trader.fills] == [Decimal("2000.1"), Decimal("1849.9")]


async def test_unusable_prices_are_an_error_that_names_the_choices():
    with pytest.raises(ValueError, match="walk, manual, live, a URL or a candle file, not 'wlak'"):
        await serve_paper(state_file=None, prices="wlak")


async def test_followed_prices_listings_and_funding_arrive_and_fire_stops(serve):
    leader = await serve()
    leader.exchange.list_market("abc:GOLD", Decimal(4000))
    leader.exchange.set_funding_rate("ETH", Decimal("-0.0002"))
    follower = await serve(leader.url)
    assert follower.exchange.get_markets() == leader.exchange.get_markets()
    trader = Trader(exchange=follower.exchange)
    trader.place(buy(), stop(2900))
    leader.exchange.set_price("ETH", Decimal(2890))
    await wait_until(lambda: trader.held() == 0)
    await wait_until(lambda: trader.info("metaAndAssetCtxs")[1][1]["funding"] == "-0.0002")
    query = {"type": "candleSnapshot", "req": {"coin": "BTC", "interval": "1M", "startTime": 0}}
    await post(f"{follower.url}/info", json=query)
    assert leader.exchange.traffic.requests["candleSnapshot"] == 1
    assert (await post(f"{follower.url}/paper/price", json={"coin": "ETH", "price": 1}))[0] == 400


async def test_nothing_fills_at_a_followed_price_that_has_gone_stale(serve):
    leader, skew_ms = await serve(), [0]
    follower = await serve(leader.url, clock=lambda: wall_clock_ms() + skew_ms[0])
    trader = Trader(exchange=follower.exchange)
    await leader.close()
    await asyncio.sleep(0.05)
    skew_ms[0] = 60_000
    await wait_until(lambda: trader.info("metaAndAssetCtxs")[1][1]["midPx"] is None)
    assert "could not immediately match" in trader.place(buy())[0]["error"]


async def test_followed_spot_markets_trade_and_settle(serve, monkeypatch):
    leader, skew_ms = await serve(), [0]
    leader.exchange.set_price("HYPE/USDC", Decimal(25))
    leader.exchange.set_price("#10", Decimal("0.8"))
    unheld = leader.exchange.list_outcome("Unheld")
    follower = await serve(leader.url, clock=lambda: wall_clock_ms() + skew_ms[0])
    state, trader = follower.exchange.state, Trader(exchange=follower.exchange)
    assert state.list_spot_markets() == leader.exchange.state.list_spot_markets()
    follower.exchange.open_spot_balance(USER, Decimal(1000))
    [pair] = trader.place(buy(2, 26, asset=10_107))
    [outcome] = trader.place(buy(100, "0.3", asset=100_000_011))
    assert (pair["filled"]["avgPx"], outcome["filled"]["avgPx"]) == ("25.001", "0.20001")
    leader.exchange.set_price("HYPE/USDC", Decimal(30))
    leader.exchange.push_states()
    await wait_until(lambda: follower.exchange.get_mark("@107") == 30)
    assert (await post(f"{follower.url}/paper/settle", json={"coin": "#10", "payout": 1}))[0] == 400

    monkeypatch.setitem(info._HANDLERS, "settledOutcome", lambda _: {"settleFraction": "0.25"})
    leader.exchange.settle_outcome("#10", Decimal("0.25"))
    leader.exchange.settle_outcome(unheld.name, Decimal(1))
    skew_ms[0] = 61_000
    await wait_until(lambda: not state.list_spot_markets("outcomes"))
    assert (trader.fills[-1].coin, trader.fills[-1].price) == ("#11", Decimal("0.75"))
    assert leader.exchange.traffic.requests["settledOutcome"] == 1


def test_a_position_keeps_its_market_when_asset_ids_are_reassigned(trader):
    trader.place(buy(), buy(1000, "0.21", asset=2))
    moved = Market("ETH", 2, 4, trader.exchange.get_market("ETH").tiers)
    trader.exchange.relist({create_market("NEW", 1, 2, 5): Decimal(1), moved: Decimal(1)})
    assert [row["name"] for row in trader.info("meta")["universe"][:3]] == ["BTC", "NEW", "ETH"]
    assert (trader.held("ETH"), trader.held("DOGE")) == (1, 0)


SERVE = """
import asyncio, pathlib, sys
from gateway.paper.server import serve_paper
async def main():
    server = await serve_paper(state_file=pathlib.Path(sys.argv[1]), prices="manual")
    print(server.url, flush=True)
    await asyncio.Event().wait()
asyncio.run(main())
"""


async def test_every_acknowledged_order_survives_kill_9(serve, tmp_path):
    path = tmp_path / "paper.db"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SERVE, path, stdout=asyncio.subprocess.PIPE
    )
    try:
        url = (await process.stdout.readline()).decode().strip()
        await post(f"{url}/paper/account", json={"address": USER, "agent": AGENT.address})
        action, first_nonce = parse_action(orders(buy("0.1"), stop(2900, "0.1"))), wall_clock_ms()
        for count in range(30):
            await post(f"{url}/exchange", data=AGENT.sign(action, first_nonce + count, "b"))
    finally:
        process.kill()
        await process.wait()
    trader = Trader(exchange=(await serve(state_file=path)).exchange)
    assert (trader.held(), len(trader.open), len(trader.fills)) == (3, 30, 30)
