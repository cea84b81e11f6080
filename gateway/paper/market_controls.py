"""The paper exchange's time, prices and listings. Accounts are added by `PaperExchange`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal

from msgspec import structs

from gateway.common.clock import Clock
from gateway.common.decimals import ZERO
from gateway.model.instrument import Market, OutcomeMarket, SpotMarket, get_dex_name
from gateway.paper import listings, mark_updates, spot_listings, spot_settlement, timers
from gateway.paper.faults import Faults
from gateway.paper.limits import Limits
from gateway.paper.order_book import OrderBook
from gateway.paper.state import NO_SLOT, Block, ExchangeState

LOWEST_PRICE = Decimal("0.000001")
HIGHEST_PRICE = Decimal(10) ** 9
MAX_CONGESTION_DELAY_MS = 15_000


class MarketControls:
    def __init__(self, clock: Clock, state: ExchangeState) -> None:
        self.clock = clock
        self.state = state
        self.block_listeners: list[Callable[[Block], None]] = []
        self._inert_ranges: dict[str, tuple[Decimal, Decimal]] = {}

    @property
    def faults(self) -> Faults:
        return self.state.faults

    @property
    def limits(self) -> Limits:
        return self.state.limits

    def disable_limits(self, *names: str) -> None:
        self.state.limits = self.limits.without(*names)

    # Time and prices

    def advance(self) -> None:
        """Run the timers that are due. Every other method calls this."""
        state = self.state
        if (now_ms := self.clock()) > state.now_ms:
            state.now_ms = now_ms
        if state.now_ms >= state.due_ms:
            timers.run_due_timers(state)
            self._publish()

    @contextmanager
    def _step(self) -> Iterator[ExchangeState]:
        self.advance()
        try:
            yield self.state
        finally:
            self._publish()

    def _publish(self) -> None:
        block, self.state.block = self.state.block, Block()
        if block.accounts:
            self._inert_ranges.clear()
        for listener in tuple(self.block_listeners):
            listener(block)

    def set_price(self, coin: str, price: Decimal) -> None:
        """Jump to a price. Its fills, triggers and liquidations are done on return."""
        book = self._get_book(coin)
        check_move(book, price)
        self.advance()
        has_events = self._move(book, price)
        if isinstance(book.market, OutcomeMarket):
            has_events |= self._move(self._get_other_side(book), 1 - price)
        if has_events or self.block_listeners:
            self._publish()

    def set_prices(self, prices: Mapping[str, Decimal]) -> None:
        moves = [(self._get_book(coin), check_price(price)) for coin, price in prices.items()]
        with self._step():
            for book, price in moves:
                self._move(book, price)

    def push_states(self) -> None:
        """Push every price and account channel now, without waiting for its interval."""
        with self._step() as state:
            state.block.pushes_all_states = True

    def publish_history(self) -> None:
        """Make every row so far visible to history reads, without waiting for their lag."""
        self.advance()
        self.state.history_published_ms = self.state.now_ms

    def sweep_price(self, coin: str, price: Decimal) -> None:
        """Move to `price` without a gap, so that each crossed stop fills at its trigger."""
        book = self._get_book(coin)
        check_move(book, price)
        while book.is_liquid:
            low, high = self.get_inert_range(coin)
            rising = price > book.mark
            if low == high:  # the range is unknown, so step by 0.1%
                low, high = book.mark * Decimal("0.999"), book.mark * Decimal("1.001")
            if (price <= high) if rising else (price >= low):
                break
            next_price = book.market.round_price(high if rising else low, up=rising)
            next_price = (
                max(next_price, book.get_touch_price(True))
                if rising
                else min(next_price, book.get_touch_price(False))
            )
            if (next_price >= price) if rising else (next_price <= price):
                break
            self.set_price(coin, next_price)
        self.set_price(coin, price)

    def get_inert_range(self, coin: str) -> tuple[Decimal, Decimal]:
        """Return the open interval of marks that cause no event, cached until a change."""
        if coin not in self._inert_ranges:
            self._inert_ranges[coin] = mark_updates.get_inert_range(
                self.state, self._get_book(coin)
            )
        return self._inert_ranges[coin]

    def _move(self, book: OrderBook, price: Decimal) -> bool:
        state, coin = self.state, book.market.name
        low, high = self.get_inert_range(coin)
        book.mark = price
        book.candles.record(state.now_ms, float(price))
        state.block.books[coin] = book
        if low < price < high:
            return False
        mark_updates.process_mark(state, book)
        self._inert_ranges.clear()
        return True

    # Markets

    def relist(self, markets: Mapping[Market, Decimal]) -> None:
        """Add or change listings. A price is used only for a market that is new.

        A market whose asset id goes to another is delisted.
        """
        with self._step() as state:
            for market, price in markets.items():
                state.put_market(market, check_price(price))
            for book in state.books.values():
                market = book.market
                if isinstance(market, SpotMarket):
                    continue
                if market.asset != NO_SLOT and state.by_asset.get(market.asset) is not book:
                    state.put_market(structs.replace(market, asset=NO_SLOT, delisted=True), ZERO)
                if book.market.delisted and market.name in state.block.books:
                    mark_updates.settle_delisted_market(state, book)
            self._inert_ranges.clear()

    def list_market(
        self, name: str, price: Decimal, *, size_decimals: int = 2, max_leverage: int = 10
    ) -> Market:
        """List a market in its dex's next slot. `abc:GOLD` creates the dex `abc` if need be."""
        if name in self.state.books:
            raise ValueError(f"{name} is already listed")
        dexes, dex = dict(self.state.get_dexes()), get_dex_name(name)
        dexes.setdefault(dex, [])
        asset = listings.get_first_asset(list(dexes).index(dex)) + len(dexes[dex])
        market = listings.create_market(name, asset, size_decimals, max_leverage)
        self.relist({market: price})
        return market

    def list_starting_spot_markets(self) -> None:
        """List the default spot pairs, and one outcome, unless they are listed."""
        self.relist(dict(spot_listings.STARTING_SPOT_PRICES.items()))
        if not self.state.list_spot_markets("outcomes"):
            self.list_outcome()

    def list_outcome(
        self,
        title: str = spot_listings.OUTCOME_TITLE,
        description: str = spot_listings.OUTCOME_DESCRIPTION,
        price: Decimal = Decimal("0.5"),
    ) -> OutcomeMarket:
        """List an outcome under the next number. Return its Yes side, which costs `price`."""
        markets = [book.market for book in self.state.spot_by_asset.values()]
        number = 1 + max((m.outcome for m in markets if isinstance(m, OutcomeMarket)), default=0)
        yes_side, no_side = spot_listings.create_outcome_sides(number, title, description)
        self.relist({yes_side: price, no_side: 1 - price})
        return yes_side

    def settle_outcome(self, coin: str, payout_px: Decimal) -> None:
        """Each token of `coin` pays `payout_px`, and each of the other side the rest of 1."""
        book = self._get_book(coin)
        if not isinstance(book.market, OutcomeMarket) or book.market.delisted:
            listed = ", ".join(m.name for m in self.state.list_spot_markets("outcomes")[:12])
            raise ValueError(f"{coin} is not an unsettled outcome; these are: {listed}")
        if not (payout_px.is_finite() and 0 <= payout_px <= 1):
            raise ValueError(f"the payout must be from 0 to 1, not {payout_px}")
        with self._step() as state:
            for side, side_px in ((book, payout_px), (self._get_other_side(book), 1 - payout_px)):
                if isinstance(side.market, OutcomeMarket):
                    spot_settlement.settle_side(state, side.market, side_px)

    def _get_other_side(self, book: OrderBook) -> OrderBook:
        return self.state.spot_by_asset[book.market.asset ^ 1]

    def list_dexes(self, dex_count: int) -> None:
        """Add `dex_count` dexes, each named `dex<index>` with the one market `dex<index>:COIN`."""
        first_index = len(self.state.get_dexes())
        markets = [
            listings.create_market(f"dex{index}:COIN", listings.get_first_asset(index), 2, 10)
            for index in range(first_index, first_index + dex_count)
        ]
        self.relist(dict.fromkeys(markets, Decimal(100)))

    def delist(self, coin: str) -> None:
        """Cancel its orders and settle its positions at the mark. It keeps its slot."""
        book = self._get_book(coin)
        self.relist({structs.replace(book.market, delisted=True): book.mark})

    def set_depth(self, coin: str, usd_per_level: Decimal, levels: int) -> None:
        """Levels lie 0.01% apart. With none, the book is empty and no trigger fires."""
        if usd_per_level <= 0 or levels < 0:
            raise ValueError("a level must hold a positive amount, and their count be 0 or more")
        with self._step() as state:
            book = state.block.books[coin] = self._get_book(coin)
            book.level_usd, book.level_count = usd_per_level, levels
            state.schedule_mark_update(coin)

    def set_funding_rate(self, coin: str, hourly_rate: Decimal) -> None:
        with self._step() as state:
            book = state.block.books[coin] = self._get_book(coin)
            book.funding_rate = hourly_rate

    def freeze_markets(self, coins: set[str]) -> None:
        """Empty these markets' books, and refill the others'."""
        changed = [b for coin, b in self.state.books.items() if b.frozen != (coin in coins)]
        if changed:
            with self._step() as state:
                for book in changed:
                    book.frozen = not book.frozen
                    state.block.books[book.market.name] = book
                    state.schedule_mark_update(book.market.name)

    def start_post_only(self, duration_ms: int) -> None:
        with self._step() as state:
            state.post_only_until_ms = state.now_ms + duration_ms

    def start_congestion(self, duration_ms: int, delay_ms: int = MAX_CONGESTION_DELAY_MS) -> None:
        """For `duration_ms`, each action runs, and is checked for expiry, `delay_ms` late."""
        if duration_ms < 0 or not 0 <= delay_ms <= MAX_CONGESTION_DELAY_MS:
            raise ValueError(
                f"duration_ms must be 0 or more, and delay_ms from 0 to {MAX_CONGESTION_DELAY_MS}"
            )
        self.state.congested_until_ms = self.clock() + duration_ms
        self.state.congestion_delay_ms = delay_ms

    def get_action_delay_ms(self) -> int:
        state = self.state
        return state.congestion_delay_ms if self.clock() < state.congested_until_ms else 0

    def get_market(self, coin: str) -> Market:
        return self._get_book(coin).market

    def get_markets(self) -> list[Market]:
        return [book.market for _, book in sorted(self.state.by_asset.items())]

    def get_mark(self, coin: str) -> Decimal:
        return self._get_book(coin).mark

    def _get_book(self, coin: str) -> OrderBook:
        if coin not in self.state.books:
            for market in self.state.list_spot_markets("spot"):
                if market.has_name(coin):
                    return self.state.books[market.name]
            listed = ", ".join(list(self.state.books)[:12])
            raise ValueError(f"{coin!r:.40} is not a paper market; these are: {listed}")
        return self.state.books[coin]


def check_move(book: OrderBook, price: Decimal) -> None:
    check_market_price(book.market, price)


def check_market_price(market: Market, price: Decimal) -> None:
    tick = market.get_tick_size(check_price(price))
    if isinstance(market, OutcomeMarket) and price >= 1 - tick:
        raise ValueError(f"a price of {market.name} must be more than one tick below 1")
    if price <= min(Decimal(1), tick):
        raise ValueError(f"a price of {market.name} must be above its tick of {tick:f}")


def check_price(price: Decimal) -> Decimal:
    if not (price.is_finite() and LOWEST_PRICE <= price <= HIGHEST_PRICE):
        raise ValueError(f"a price must be from {LOWEST_PRICE:f} to {HIGHEST_PRICE:,}")
    return price
