"""Perpetual, spot and outcome markets: IDs, precision, margin tiers and quotes."""

from collections.abc import Iterable
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from functools import cache
from typing import ClassVar, Literal

from msgspec import Struct

from gateway.common.clock import get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.model.depth import BookDepth, ImpactPrices

MIN_ORDER_USD = Decimal(10)
MAX_OPEN_ORDERS = 1000  # at this count the exchange also rejects stops and exits
TRIGGER_SLIPPAGE = Decimal("0.1")
PRICE_FIGURES = 5
PRICE_DECIMALS = 6
SPOT_PRICE_DECIMALS = 8
OUTCOME_TICK = Decimal("0.00001")
FIRST_SPOT_ASSET, FIRST_OUTCOME_ASSET = 10_000, 100_000_000
MAX_BOOK_AGE_MS = 12_000  # `l2Book` is pushed every 5 s
MAX_IMPACT_AGE_MS = 60_000

_BRIDGED_TOKENS = frozenset({"UBTC", "UETH", "USOL", "UPUMP", "UFART", "UXPL", "UBONK", "UENA"})
_STEPS = [Decimal(1).scaleb(-decimals) for decimals in range(13)]


def get_dex_name(market: str) -> str:
    return market.rpartition(":")[0]


SpotKind = Literal["spot", "outcomes"]  # each is also the policy key that holds its budget


def is_spot_asset(asset: int) -> bool:
    """Whether `asset` is a spot pair or an outcome, as opposed to a perpetual."""
    return FIRST_SPOT_ASSET <= asset < 100_000 or asset >= FIRST_OUTCOME_ASSET


def is_spot_coin(name: str) -> bool:
    return name.startswith(("@", "#")) or "/" in name


def get_asset_kind(asset: int) -> SpotKind:
    return "outcomes" if asset >= FIRST_OUTCOME_ASSET else "spot"


def get_coin_kind(name: str) -> SpotKind:
    return "outcomes" if name.startswith("#") else "spot"


@cache
def _get_maintenance_rate(max_leverage: int) -> Decimal:
    return Decimal(1) / (2 * max_leverage)


class MarginTier(Struct, frozen=True):
    from_usd: Decimal
    max_leverage: int


class Market(Struct, frozen=True):
    name: str
    asset: int
    size_decimals: int
    tiers: tuple[MarginTier, ...]
    dex: str = ""
    only_isolated: bool = False
    delisted: bool = False
    settles_in_usdc: bool = True
    fee_scale: Decimal = Decimal(1)  # HIP-3 dexes charge a multiple of the base rate

    @property
    def max_leverage(self) -> int:
        return self.tiers[0].max_leverage

    @property
    def lot(self) -> Decimal:
        return _STEPS[self.size_decimals]

    def get_tick_size(self, price: Decimal) -> Decimal:
        decimals = PRICE_FIGURES - 1 - price.adjusted()
        limit = PRICE_DECIMALS - self.size_decimals
        decimals = decimals if decimals < limit else limit  # `min` and `max` cost twice as much
        return _STEPS[decimals if decimals > 0 else 0]

    def round_price(self, price: Decimal, *, up: bool) -> Decimal:
        return price.quantize(self.get_tick_size(price), ROUND_CEILING if up else ROUND_FLOOR)

    def round_size(self, size: Decimal, *, up: bool = False) -> Decimal:
        return size.quantize(_STEPS[self.size_decimals], ROUND_CEILING if up else ROUND_FLOOR)

    def get_maintenance_terms(self, notional_usd: Decimal) -> tuple[Decimal, Decimal]:
        """Return the rate and deduction: maintenance margin = notional x rate - deduction."""
        rate = deduction = ZERO
        for tier in self.tiers:
            if tier.from_usd > notional_usd:
                break
            tier_rate = _get_maintenance_rate(tier.max_leverage)
            if tier.from_usd:
                deduction += tier.from_usd * (tier_rate - rate)
            rate = tier_rate
        return rate, deduction


class SpotMarket(Market, frozen=True, kw_only=True):
    """A spot pair. It is paid in full, and takes no trigger or reduce-only order."""

    kind: ClassVar[SpotKind] = "spot"
    min_order_usd: ClassVar[Decimal] = MIN_ORDER_USD
    token: str  # the name of its balance
    symbol: str  # such as `HYPE/USDC`, where `name` is `@107`
    wei_decimals: int = 0

    def get_tick_size(self, price: Decimal) -> Decimal:
        decimals = PRICE_FIGURES - 1 - price.adjusted()
        return _STEPS[max(0, min(decimals, SPOT_PRICE_DECIMALS - self.size_decimals))]

    def has_name(self, text: str) -> bool:
        """Ignores case. `ETH/USDC` also names `UETH/USDC`, as in the web app and in ccxt."""
        names = [self.name, self.symbol]
        if self.token in _BRIDGED_TOKENS:
            names.append(self.symbol.removeprefix("U"))
        return text.strip().casefold() in map(str.casefold, names)


class OutcomeMarket(SpotMarket, frozen=True, kw_only=True):
    """One side of a HIP-4 outcome. A token pays from 0 to 1 USDC at settlement."""

    kind: ClassVar[SpotKind] = "outcomes"
    min_order_usd: ClassVar[Decimal] = Decimal(1)  # sources say 1 or 10; the exchange decides
    outcome: int
    side_name: str
    title: str
    description: str

    def get_tick_size(self, price: Decimal) -> Decimal:
        return OUTCOME_TICK


def create_outcome_market(
    outcome: int,
    side_index: int,
    side_name: str,
    title: str,
    description: str,
    *,
    settles_in_usdc: bool = True,
) -> OutcomeMarket:
    encoding = 10 * outcome + side_index
    return OutcomeMarket(
        f"#{encoding}",
        FIRST_OUTCOME_ASSET + encoding,
        size_decimals=0,
        tiers=(),
        settles_in_usdc=settles_in_usdc,
        token=f"+{encoding}",
        symbol=f"#{encoding}",
        outcome=outcome,
        side_name=side_name,
        title=title,
        description=description,
    )


class SpotCatalog:
    """The source of spot and outcome listings. This base class is for listings set directly."""

    async def load_listing(self, kind: SpotKind, *, is_missing_market: bool = False) -> bool:
        """Read the listing if it is outdated. Return False if it has never been read."""
        return True

    def invalidate_listings(self) -> None:
        """Make the next `load_listing` read the exchange."""


class Quote(Struct, frozen=True):
    mark: Decimal
    mid: Decimal | None  # None while a side of the book is empty
    at_ms: int


class Watchlist:
    """The markets in use. This base class is for quotes that are set directly, as in a replay."""

    def watch(self, names: Iterable[str]) -> None:
        """Mark the markets `names` as in use now."""

    def has_live_quote(self, name: str) -> bool:
        """Mark `name` as in use, and return whether its quote is recent enough for an entry."""
        return True

    async def wait_for_live_quote(self, name: str) -> bool:
        """Returns False on a timeout."""
        return True


class Markets:
    """The listed markets and their latest prices. The feed updates it in place."""

    def __init__(self, markets: Iterable[Market] = ()) -> None:
        self.by_asset: dict[int, Market] = {}
        self.by_name: dict[str, Market] = {}
        # Spot pairs and outcomes. They are listed only once an account uses them.
        self.spot_by_asset: dict[int, SpotMarket] = {}
        self.spot_by_name: dict[str, SpotMarket] = {}
        self.spot_catalog = SpotCatalog()
        self.quotes: dict[str, Quote] = {}
        self.book_depths: dict[str, BookDepth] = {}  # of the markets in use
        self.impact_prices: dict[str, ImpactPrices] = {}
        self.watchlist = Watchlist()
        self.unread_dexes: set[str] = set()  # whose markets are not listed here yet
        self.priority_dexes: set[str] = set()  # an account uses them, so the feed reads them first
        self.exit_dexes: set[str] = set()  # they hold a position whose listing is not on record
        self.update(markets)
        # All of the exchange's; empty until their list is read.
        self.dexes = list(dict.fromkeys(market.dex for market in self.by_name.values()))

    def update(self, markets: Iterable[Market]) -> None:
        for market in markets:
            self.by_asset[market.asset] = self.by_name[market.name] = market

    def update_spot(self, markets: Iterable[SpotMarket]) -> None:
        for market in markets:
            self.spot_by_asset[market.asset] = self.spot_by_name[market.name] = market

    def find_market(self, name: str) -> Market | None:
        """Return the market of any type that has the exchange's coin name `name`."""
        return self.by_name.get(name) or self.spot_by_name.get(name)

    def get_asset(self, name: str) -> int:
        """A spot or outcome name encodes its asset, so a cancel needs no listing."""
        if market := self.find_market(name):
            return market.asset
        if name == "PURR/USDC":
            return FIRST_SPOT_ASSET
        return {"@": FIRST_SPOT_ASSET, "#": FIRST_OUTCOME_ASSET}[name[0]] + int(name[1:])

    def estimate_slippage_usd(
        self, name: str, side: int, size: Decimal, now_ms: int, book: BookDepth | None = None
    ) -> Decimal | None:
        """The loss against the mark of a market order of `size` on `side` (1 buy, -1 sell).

        Excludes fees, is never negative, and is convex and non-decreasing in `size`. Returns
        None if the market has neither a recent order book nor recent impact prices. `book`
        replaces the market's own.
        """
        book = book or self.book_depths.get(name)
        if book is not None and get_abs_elapsed_ms(book.at_ms, now_ms) <= MAX_BOOK_AGE_MS:
            impact_usd = book.estimate_impact_usd(side, size)
        else:
            prices = self.impact_prices.get(name)
            if prices is None or get_abs_elapsed_ms(prices.at_ms, now_ms) > MAX_IMPACT_AGE_MS:
                return None
            impact_usd = prices.estimate_impact_usd(name, side, size)
        quote = self.quotes.get(name)
        if quote is None or quote.mid is None:
            return impact_usd
        # A favourable gap between the mid and the mark may close, so only an adverse one counts.
        basis = side * (quote.mid - quote.mark)
        return impact_usd + size * basis if basis > 0 else impact_usd
