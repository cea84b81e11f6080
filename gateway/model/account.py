"""Account state: every input of a risk decision other than the policy, request and time."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import lru_cache

from msgspec import Struct, field

from gateway.common.clock import DAY_MS, MINUTE_MS, get_abs_elapsed_ms, get_week_end_ms
from gateway.common.decimals import ZERO
from gateway.model.calendar import Calendar
from gateway.model.depth import BookDepth
from gateway.model.held_order import HeldOrderUpdate
from gateway.model.holding import SpotPosition, list_spot_orders
from gateway.model.instrument import Market, Markets, Quote, is_spot_coin
from gateway.model.loss_history import LossLog
from gateway.model.loss_streak import LossStreak
from gateway.model.order import Order, Status
from gateway.model.position import Position
from gateway.model.trade import Trade
from gateway.model.trigger_entry import TriggerEntry

BASE_TAKER_FEE = Decimal("0.00045")
MAX_QUOTE_AGE_MS = 15_000
CLOCK_SLACK_MS = 5000  # tolerated difference between the local and exchange clocks
# Increment when a stored field changes meaning, and migrate in `oms/snapshot.py`.
SNAPSHOT_VERSION = 1


class LimitUsage(Struct):
    """The usage of the limits by the account or by one agent."""

    risk_usd: Decimal = ZERO
    losses: LossLog = field(default_factory=LossLog)
    day: int = 0
    day_pnl_usd: Decimal = ZERO
    day_trades: int = 0
    entry_times_ms: list[int] = []  # within the last minute
    week_end_ms: int = 0
    week_pnl_usd: Decimal = ZERO
    streak: LossStreak = field(default_factory=LossStreak)

    def roll_day(self, now_ms: int) -> None:
        if now_ms // DAY_MS > self.day:
            self.day, self.day_pnl_usd, self.day_trades = now_ms // DAY_MS, ZERO, 0

    def count_entry(self, now_ms: int) -> None:
        self.roll_day(now_ms)
        self.day_trades += 1
        self.entry_times_ms.append(now_ms)
        del self.entry_times_ms[: bisect_right(self.entry_times_ms, now_ms - MINUTE_MS)]

    def add_day_pnl(self, pnl_usd: Decimal, event_ms: int, now_ms: int) -> None:
        """Add `pnl_usd` to the day and the week, unless `event_ms` is in an earlier one."""
        self.roll_day(now_ms)
        if (event_ms + CLOCK_SLACK_MS) // DAY_MS >= now_ms // DAY_MS:
            self.day_pnl_usd += pnl_usd
        if now_ms >= self.week_end_ms:
            self.week_end_ms, self.week_pnl_usd = get_week_end_ms(now_ms), ZERO
        if get_week_end_ms(event_ms + CLOCK_SLACK_MS) > now_ms:
            self.week_pnl_usd += pnl_usd

    def get_week_pnl_usd(self, now_ms: int) -> Decimal:
        """Return the realised PnL since Monday 00:00 UTC, net of fees and funding."""
        return self.week_pnl_usd if now_ms < self.week_end_ms else ZERO

    def get_day_totals(self, now_ms: int) -> tuple[Decimal, int]:
        """Return the UTC day's realised PnL, net of fees and funding, and its trade count."""
        return (ZERO, 0) if now_ms // DAY_MS > self.day else (self.day_pnl_usd, self.day_trades)


class Leverage(Struct, frozen=True):
    value: int
    is_cross: bool
    by_caller: bool = False


class ExternalPosition(Struct):
    """A position that the gateway did not open."""

    size: Decimal  # signed
    risk_usd: Decimal | None = None  # None: no stop covers it
    lost_cloid: str | None = None  # set if the gateway opened it and lost the record
    filled_px: Decimal | None = None  # average price, if every fill was observed

    def get_entry_px(self, read_px: Decimal) -> Decimal:
        """Prefer `filled_px`: `read_px` can lag, and includes the gateway's own quantity."""
        return self.filled_px or read_px


@lru_cache(maxsize=1024)
def get_opposite_key(market: str) -> str:
    """Return the key of `market`'s second position in `Account.own_positions`."""
    return market + " opposite"


class Account(Struct):
    """The durable state: a fold of the ledger's events. Field names are a stored format."""

    version: int = SNAPSHOT_VERSION
    # By market name. A market's second position, which holds nothing, is under `get_opposite_key`.
    own_positions: dict[str, Position] = field(default_factory=dict, name="books")
    spot_positions: dict[str, SpotPosition] = {}  # spot pairs and outcomes, by market name
    finished: dict[str, Order] = {}  # recent orders, for late fills and reused cloids
    cloid_of: dict[int, str] = {}  # by oid
    total: LimitUsage = field(default_factory=LimitUsage)
    agents: dict[str, LimitUsage] = {}
    loss_memory_ms: int = 60 * MINUTE_MS
    positions: dict[str, Decimal] = {}  # signed net size on the exchange
    last_prices: dict[str, Decimal] = {}  # of `positions`, at the last fill or valuation
    external_positions: dict[str, ExternalPosition] = field(default_factory=dict, name="outside")
    leverage: dict[str, Leverage] = {}
    listings: dict[str, Market] = {}  # as last traded: an exit after a restart needs no read
    cancel_all_ms: dict[str, int] = {}  # by agent
    mode: str | None = None  # None until the account was first valued
    cash_usd: Decimal = ZERO  # equity less the signed value of the positions
    peak_usd: Decimal = ZERO
    deepest_drawdown_pct: Decimal = ZERO  # since the last unlock
    locked: bool = False
    halted: bool = False
    halt_reason: str | None = None  # set if the gateway halted itself
    paused_agents: dict[str, int] = {}  # when the owner paused each
    chosen_cap_usd: Decimal | None = None  # auto-risk
    cap_chosen_ms: int = 0
    booked_from_ms: int = 0  # all fills, funding and transfers before this are booked
    booked: dict[str, int] = {}  # timestamps of later transactions, by ID
    trades_made: int = 0
    orders_made: int = 0
    last_nonce: int = 0
    hourly_actions: dict[int, int] = {}  # items signed in the last day, by hour since the epoch
    provisional_debit_usd: Decimal = ZERO  # booked as withdrawn; its ledger row has not arrived
    provisional_debit_ms: int = 0  # when it last increased
    rebased_ms: int = 0  # `cash_usd` includes every transfer before this exchange time
    trigger_entries: dict[int, TriggerEntry] = {}  # by ID
    ended_held_orders: dict[int, HeldOrderUpdate] = {}  # recent ones, by oid
    held_orders_made: int = 0

    @property
    def is_unified(self) -> bool:
        return self.mode == "unified"

    def get_order(self, market: str, cloid: str) -> Order | None:
        if (first := self.own_positions.get(market)) and (order := first.orders.get(cloid)):
            return order  # the usual case, on the path of every report
        if market in self.spot_positions and cloid in self.spot_positions[market].orders:
            return self.spot_positions[market].orders[cloid]
        position = self.find_order_position(market, cloid)
        return position.orders[cloid] if position else self.finished.get(cloid)

    def list_positions(self, market: str) -> tuple[Position, ...]:
        """Return the positions of `market`. Only the first can hold quantity."""
        if (position := self.own_positions.get(market)) is None:
            return ()
        opposite = self.own_positions.get(get_opposite_key(market))
        return (position, opposite) if opposite else (position,)

    def get_position(self, market: str, side: int) -> Position | None:
        first = self.own_positions.get(market)
        if first is None or first.side == side:
            return first
        opposite = self.own_positions.get(get_opposite_key(market))
        return opposite if opposite and opposite.side == side else None

    def find_order_position(self, market: str, cloid: str) -> Position | None:
        first = self.own_positions.get(market)
        if first is None or cloid in first.orders:
            return first
        opposite = self.own_positions.get(get_opposite_key(market))
        return opposite if opposite and cloid in opposite.orders else None

    def find_trade_position(self, market: str, trade_id: str) -> Position | None:
        for position in self.list_positions(market):
            if trade_id in position.trades:
                return position
        return None

    def iterate_orders(self) -> Iterator[Order]:
        """Yield the recently finished orders, oldest first, and then the working ones."""
        yield from self.finished.values()
        yield from list_spot_orders(self.spot_positions)
        for position in self.own_positions.values():
            yield from position.orders.values()

    def iterate_trades(self) -> Iterator[Trade]:
        return (
            trade for position in self.own_positions.values() for trade in position.trades.values()
        )

    def get_usages(self, agent: str) -> tuple[LimitUsage, LimitUsage]:
        if agent not in self.agents:
            self.agents[agent] = LimitUsage()
        return self.total, self.agents[agent]


class EntryCutoff(Struct, frozen=True):
    """An owner's control that ends the entries which were received before it."""

    control: str
    agent: str | None = None  # None: every agent


class RecentBuy(Struct, frozen=True):
    """A spot or outcome fill that a quote received up to `until_ms` may predate."""

    size: Decimal
    price: Decimal
    until_ms: int


class RuntimeStatus(Struct):
    """State that is not persisted, and is rebuilt after each start."""

    started_ms: int = 0
    unreconciled_reason: str | None = "the account has not been read yet"
    confirmed_ms: int = 0  # when an exchange read last matched the local state
    peak_raised_ms: int = 0  # by a read, whose marks can be newer than the quotes
    spot_confirmed_ms: int = 0  # when the token balances last matched the booked fills
    ledger_failure: str | None = None
    has_spare_weight: bool = True
    actions_left: Decimal | None = None  # of the address's allowance
    external_order_count: int = 0
    taker_fee: Decimal = BASE_TAKER_FEE
    dex_equity_usd: dict[str, Decimal] = {}  # as last read, if each dex has its own margin
    leverage_known: set[str] = set()  # markets whose setting was sent or read since the start
    leverage_changing: set[str] = set()
    unbooked_closes: dict[str, int] = {}  # when a close was first indicated, by market
    action_usage: dict[str, tuple[Decimal, int]] = {}  # by agent: net actions spent, and minute
    # By market: its last book, and that book without the account's own resting orders.
    exit_books: dict[str, tuple[BookDepth, BookDepth]] = {}
    action_expiry_ms: dict[str, int] = {}  # by cloid, for orders whose action got no reply
    recent_spot_buys: dict[str, list[RecentBuy]] = {}  # by market
    entry_cutoffs: list[EntryCutoff] = []
    unverified_spot_markets: set[str] = set()  # an earlier process may have an unrecorded sale


class State(Struct):
    markets: Markets
    account: Account = field(default_factory=Account)
    runtime: RuntimeStatus = field(default_factory=RuntimeStatus)
    vault: str | None = None  # the sub-account or vault that is traded, if any
    calendar: Calendar = field(default_factory=Calendar)

    def get_fresh_quote(self, market: str, now_ms: int) -> Quote | None:
        quote = self.markets.quotes.get(market)
        return (
            quote if quote and get_abs_elapsed_ms(quote.at_ms, now_ms) <= MAX_QUOTE_AGE_MS else None
        )

    def get_equity_usd(self, marks: Mapping[str, Decimal] = {}) -> Decimal:
        """Compute equity from fills and marks, so that a wrong balance read cannot change it."""
        equity_usd = self.account.cash_usd
        for name, size in self.account.positions.items():
            if self.is_valued(name):
                equity_usd += size * (marks.get(name) or self.get_position_mark(name))
        return equity_usd + self.get_holdings_usd() if self.account.spot_positions else equity_usd

    def get_position_mark(self, market: str) -> Decimal:
        """Return the mark of a held `market` or, until a quote arrives, its last recorded price."""
        quote = self.markets.quotes.get(market)
        return quote.mark if quote else self.account.last_prices.get(market, ZERO)

    def get_spot_mark(self, position: SpotPosition) -> Decimal:
        quote = self.markets.quotes.get(position.market)
        return quote.mark if quote else position.last_px

    def get_holdings_usd(self) -> Decimal:
        """The value of the agents' spot tokens and outcomes. The owner's are not in the equity."""
        return sum(map(self._get_holding_value_usd, self.account.spot_positions.values()), ZERO)

    def list_unquoted_buys(self, market: str) -> list[RecentBuy]:
        """Return the fills in `market` that its quote may predate."""
        quote, buys = self.markets.quotes.get(market), self.runtime.recent_spot_buys.get(market, ())
        return [buy for buy in buys if quote and quote.at_ms <= buy.until_ms]

    def _get_holding_value_usd(self, position: SpotPosition) -> Decimal:
        """A buy shows no gain until a later quote: the price may have fallen to its fill."""
        mark, size, value_usd = self.get_spot_mark(position), position.size, ZERO
        for buy in self.list_unquoted_buys(position.market):
            bought_size = min(size, buy.size)
            size, value_usd = size - bought_size, value_usd + bought_size * min(mark, buy.price)
        return value_usd + size * mark

    def get_collateral_usd(self) -> Decimal:
        """The equity that backs perpetual positions once every open spot buy has filled."""
        collateral_usd = self.get_equity_usd()
        for position in self.account.spot_positions.values():
            collateral_usd -= self._get_holding_value_usd(position)
            collateral_usd -= position.get_pending_cost_usd() if self.account.is_unified else ZERO
        return collateral_usd

    def is_valued(self, market: str) -> bool:
        instrument = self.markets.by_name.get(market)
        return instrument is None or instrument.settles_in_usdc

    def get_taker_fee(self, market: Market | None) -> Decimal:
        return self.runtime.taker_fee * (market.fee_scale if market else 1)

    def count_open_orders(self) -> int:
        own_count = sum([len(position.orders) for position in self.account.own_positions.values()])
        for spot_position in self.account.spot_positions.values():
            own_count += len(spot_position.orders)
        return own_count + self.runtime.external_order_count

    def get_agent_position(self, market: str, agent: str, side: int = 0) -> Position | None:
        """Return `agent`'s position on `side`, or by default the one that can hold quantity."""
        account = self.account
        position = account.get_position(market, side) if side else account.own_positions.get(market)
        return position if position and position.agent == agent else None


def get_latest_cloid(account: Account, cloid: str) -> str:
    """Return the exchange cloid of the newest order that has `cloid` as an alias."""
    for order in reversed([*account.finished.values(), *list_spot_orders(account.spot_positions)]):
        if order.client_cloid == cloid and order.oid is not None and is_spot_coin(order.market):
            return order.cloid
    if cloid not in account.finished and not any(
        cloid in candidate.orders for candidate in account.own_positions.values()
    ):
        return cloid
    for orders in (
        *(position.orders for position in account.own_positions.values()),
        account.finished,
    ):
        for order in reversed(orders.values()):
            if cloid in order.aliases and order.oid is not None:
                return order.cloid
    return cloid


def find_order(account: Account, position: Position, reference: int | str) -> Order | None:
    """Return the working order with the oid or cloid `reference`, or its replacement."""
    cloid = account.cloid_of.get(reference) if isinstance(reference, int) else reference
    exact_match = position.orders.get(cloid or "")
    if exact_match and exact_match.status is Status.ENDED:
        exact_match = None
    if exact_match and not exact_match.cancel_requested_ms:
        return exact_match
    for order in reversed(position.orders.values()):
        is_alias = reference in order.aliases
        if is_alias and order.status is not Status.ENDED and not order.cancel_requested_ms:
            return order
    return exact_match
