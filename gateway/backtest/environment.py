"""A real order engine on a private paper exchange, with a clock that can jump forward.

The engine's timers use the event loop's virtual time, which advances only while every task waits. A
jump between events therefore costs nothing.
"""

import asyncio
from collections.abc import Sequence
from decimal import Decimal
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from gateway.backtest.replay_environment import ReplayEnvironment
from gateway.common.clock import HOUR_MS
from gateway.exchange.client import RateLimitedClient
from gateway.marketdata.history import ReplaySeries
from gateway.model.account_identity import AccountIdentity
from gateway.model.events import Ended
from gateway.model.policy import Policy
from gateway.model.request import Request
from gateway.oms.engine import OrderEngine
from gateway.oms.results import OrderResult
from gateway.paper.exchange import PaperExchange
from gateway.paper.in_memory_client import InMemoryClient
from gateway.paper.limits import NO_LIMITS
from gateway.paper.order_book import BASE_FUNDING_RATE
from gateway.paper.state import Block
from gateway.protocol.signing import Wallet
from gateway.reports.trades import build_closed_trade
from gateway.risk.decision import Decision
from gateway.store.ledger.interface import Row
from gateway.store.ledger.memory import MemoryLedger

ADDRESS = "0x" + "11" * 20
IDLE_SECONDS = 1e-5  # the shortest sleep: it ends once nothing else can run


class BacktestEnvironment(ReplayEnvironment):
    def __init__(
        self, policy: Policy, series: Sequence[ReplaySeries], balance_usd: Decimal, start_ms: int
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._offset_ms = start_ms - self._get_loop_time_ms()
        self.exchange = exchange = PaperExchange(self.clock, limits=NO_LIMITS)
        super().__init__(exchange, series, start_ms)
        wallet = Wallet(sha256(b"replay").digest())
        has_dexes = any(":" in market for market in self.prices)
        exchange.open_account(
            ADDRESS, balance_usd, mode="unifiedAccount" if has_dexes else "disabled"
        )
        exchange.approve_agent(ADDRESS, wallet.address)
        exchange.block_listeners.append(self._on_block)
        transport = InMemoryClient(exchange, signer=wallet.address)
        client = RateLimitedClient(transport, self.clock, weight_per_minute=None)
        identity, ledger = AccountIdentity("replay", ADDRESS, exchange.source), MemoryLedger()
        self.engine = OrderEngine(
            identity, wallet, client, self.markets, ledger, policy, "", self.clock
        )
        self.engine.add_listener(("trade", "equity"), self._on_row)
        self._has_account_updates = False

    def _get_loop_time_ms(self) -> int:
        return int(self._loop.time() * 1000)

    def clock(self) -> int:
        return self._offset_ms + self._get_loop_time_ms()

    def get_equity_usd(self) -> Decimal:
        return self.exchange.get_equity(ADDRESS)

    def get_inert_range(self, market: str) -> tuple[Decimal, Decimal]:
        return self.exchange.get_inert_range(market)

    async def submit_entry(self, request: Request, decision: Decision | None) -> OrderResult:
        result = await self.engine.submit(replace(request, approved=True))
        await self.wait_until_idle()
        return result

    def _on_block(self, block: Block) -> None:
        self._has_account_updates |= bool(block.accounts)

    def _on_row(self, row: Row) -> None:
        if row.kind == "trade":
            self.trades.append(
                build_closed_trade(msgspec.json.decode(row.body, type=Ended), row.at_ms)
            )
        elif self.locked_ms is None and self.engine.state.account.locked:
            self.locked_ms = row.at_ms

    def _jump_to(self, at_ms: int, *more_markets: str) -> None:
        """Pay the accrued funding as one payment. `prices` must not trigger any order."""
        markets, state = [*self._list_open_markets(), *more_markets], self.exchange.state
        self._accrue_funding(at_ms)
        self.exchange.set_prices({market: self.prices[market] for market in markets})
        for market, accrued_usd in self._accrued_funding_usd.items():
            state.books[market].funding_rate = accrued_usd / self.prices[market]
        last_hour_ms = at_ms - at_ms % HOUR_MS
        state.counters.funded_until_ms = max(state.counters.funded_until_ms, last_hour_ms - HOUR_MS)
        self._offset_ms += max(0, at_ms - self.clock())
        self.exchange.advance()
        for market in self._accrued_funding_usd:
            state.books[market].funding_rate = BASE_FUNDING_RATE
        self._accrued_funding_usd.clear()
        self._publish_quotes(markets)

    async def advance_to(self, at_ms: int, *more_markets: str) -> None:
        self._jump_to(at_ms, *more_markets)
        self.engine.cancel_entries_in_closed_windows()
        await self.refresh_account()

    async def wait_until_idle(self) -> None:
        self._has_account_updates = True
        while self._has_account_updates:
            self._has_account_updates = False
            await asyncio.sleep(IDLE_SECONDS)

    async def refresh_account(self) -> None:
        await self.wait_until_idle()
        await self.engine.refresh_account()
        await self.wait_until_idle()

    async def move_price(self, market: str, price: Decimal, *, gaps: bool) -> None:
        (self.exchange.set_price if gaps else self.exchange.sweep_price)(market, price)
        self.prices[market] = price
        self._publish_quotes([market])
        if self._has_account_updates:
            await self.refresh_account()
