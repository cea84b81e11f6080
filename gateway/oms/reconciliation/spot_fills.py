"""Books the spot and outcome fills that change an agent's holding.

Equity includes the holdings at their marks. In a unified account they are paid from the balance
that the gateway tracks. In a standard account they are paid from the spot balance, which it does
not track, so a buy's cost is booked as a deposit and a sale's proceeds as a withdrawal. Transfers
leave the drawdown unchanged, so only the holding's loss counts towards it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from decimal import Decimal

from gateway.common.clock import get_abs_elapsed_ms
from gateway.common.decimals import ZERO
from gateway.model.account import CLOCK_SLACK_MS, RecentBuy
from gateway.model.client_order_id import OWN_CLOID_PREFIX, RECOVERED_AGENT, find_cloid_agent
from gateway.model.events import Filled, SpotFill, Transferred
from gateway.model.holding import SpotPosition
from gateway.model.order import Order
from gateway.oms.event_store import EventStore
from gateway.protocol.actions import format_number
from gateway.protocol.responses import WireFill
from gateway.risk import allowance

MAX_RECENT_BALANCES = 64
GAP_MEMORY_MS = 10_000  # by then, a read has listed the fill that was missed
QUOTE_LAG_MS = 2000  # a quote that arrives this soon after a fill may be from before it


class SpotFillProcessor:
    def __init__(self, event_store: EventStore, on_cash_change: Callable[[Decimal], None]) -> None:
        self._event_store, self._state = event_store, event_store.state
        self._on_cash_change = on_cash_change
        # By market: the account's token balance after each recent fill. A push can lag behind them.
        self.balances: defaultdict[str, deque[Decimal]] = defaultdict(
            lambda: deque(maxlen=MAX_RECENT_BALANCES)
        )
        self.gap_markets: set[str] = set()  # a fill did not start at the previous fill's balance
        self._gap_ms: dict[str, int] = {}  # the time of the last fill that followed a gap
        self.booked_ms = 0
        self.list_agent_names: Callable[[], Iterable[str]] = lambda: ()
        self.on_lost_buy: Callable[[str], None] = lambda market: None

    def book_fill(self, fill: WireFill, order: Order | None) -> bool:
        """Return False, and book nothing, if `fill` affects only the owner's tokens."""
        state, side = self._state, 1 if fill.side == "B" else -1
        position = state.account.spot_positions.get(fill.coin)
        order = order if order and order.side == side and order.oid in (None, fill.oid) else None
        agent = order.agent if order else self._find_lost_agent(fill)
        fee_size = fill.fee if fill.fee_token != "USDC" and side > 0 else ZERO
        held_size = fill.sz if agent and side > 0 else _get_sold_size(position, fill, agent)
        if not (held_size or order):
            balances = self.balances.get(fill.coin) if position else None
            if balances and balances[-1] == fill.start_position:  # this saves a read of the fills
                balances.append(fill.start_position + fill.signed_size - fee_size)
            return False
        self._track_balance(fill, fill.start_position + fill.signed_size - fee_size)
        market = state.markets.spot_by_name.get(fill.coin)
        is_settlement = fill.coin.startswith("#") and fill.dir == "Settlement"
        fee_usd = fill.fee if fill.fee_token == "USDC" else fee_size * fill.px
        event = Filled(fill.id, fill.time, fill.coin, side, fill.sz, fill.px, fee_usd, ZERO)
        event.cloid = order.cloid if order else None
        details = SpotFill(
            held_size, agent, fee_size, market.lot if market else ZERO, is_settlement
        )
        # A rebase took the exchange's balance, which already included this fill.
        is_tracked = state.account.is_unified and fill.time >= state.account.rebased_ms
        tracked_usd = fill.get_spot_usdc_change(is_usdc_pair=True) if is_tracked else ZERO
        if side < 0:
            state.runtime.unbooked_closes.pop(fill.coin, None)
        elif agent and order is None:  # the record of a later sale may be lost too
            self.on_lost_buy(fill.coin)
        self._record_fill(event, details, tracked_usd)
        if agent and fill.time >= state.runtime.started_ms:
            allowance.record_actions(state.runtime, agent, -fill.px * fill.sz, self.booked_ms)
        return True

    def may_follow_missed_fill(self, fill: WireFill, order: Order | None) -> bool:
        """Return True if a missed fill may precede `fill`, and the two do not commute.

        A sale takes the average cost of the buys before it, and a settlement what each agent holds.
        """
        position, side = self._state.account.spot_positions.get(fill.coin), fill.signed_size
        if position is None or (order is None and side > 0):
            return False
        balances = self.balances.get(fill.coin)
        has_gap = (
            bool(balances and balances[-1] != fill.start_position)
            or get_abs_elapsed_ms(self._gap_ms.get(fill.coin, 0), fill.time) < GAP_MEMORY_MS
            or (fill.dir == "Settlement" and fill.sz != position.size)
        )
        return has_gap and any(
            other.remaining and (order is None or other.side * side < 0)
            for other in position.orders.values()
        )

    def book_shortfall(
        self, position: SpotPosition, size: Decimal, agent: str | None = None
    ) -> None:
        """Book tokens that left the account without a fill, as a withdrawal at the mark."""
        now_ms, name = self._event_store.clock(), position.market
        market, mark = (
            self._state.markets.spot_by_name.get(name),
            self._state.get_spot_mark(position),
        )
        event = Filled(f"{now_ms}:{name}:shortfall", now_ms, name, -1, size, mark, ZERO, ZERO)
        self._record_fill(event, SpotFill(size, agent, lot=market.lot if market else ZERO), ZERO)
        text = (
            f"{format_number(size)} {name} that agents held has left the account "
            "without a fill, and was written off at the mark"
        )
        self._event_store.raise_alert("holding_missing", text, name)

    def _find_lost_agent(self, fill: WireFill) -> str | None:
        """Return the agent of an order whose record was lost in a power loss."""
        if not (fill.cloid and fill.cloid.startswith(OWN_CLOID_PREFIX)):
            return None
        names = (*self._state.account.agents, *self.list_agent_names())
        return find_cloid_agent(fill.cloid, names) or RECOVERED_AGENT

    def _track_balance(self, fill: WireFill, balance: Decimal) -> None:
        balances = self.balances[fill.coin]
        if (balances[-1] if balances else ZERO) != fill.start_position:
            self.gap_markets.add(fill.coin)
            if balances:
                self._gap_ms[fill.coin] = max(fill.time, self._gap_ms.get(fill.coin, 0))
        balances.append(balance)

    def _record_fill(self, event: Filled, details: SpotFill, tracked_usd: Decimal) -> None:
        """`tracked_usd` is the change of the exchange balance that `Account.cash_usd` follows."""
        event.spot, self.booked_ms = details, self._event_store.clock()
        transfer_usd = tracked_usd - details.get_cash_change_usd(event)
        if event.side > 0:  # first, so that the fee and the spread count as a loss
            self._record_transfer(event, transfer_usd)
            self._store_recent_buy(event, details)
        position = self._state.account.spot_positions.get(event.market)
        agents = [*position.holdings] if position and len(position.holdings) == 1 else [None]
        self._event_store.record_event(event, agent=details.agent or agents[0], market=event.market)
        if event.side < 0:
            self._record_transfer(event, transfer_usd)
        if tracked_usd:
            self._on_cash_change(tracked_usd)

    def _store_recent_buy(self, fill: Filled, details: SpotFill) -> None:
        until_ms = min(self.booked_ms, fill.time_ms + CLOCK_SLACK_MS) + QUOTE_LAG_MS
        state, buy = self._state, RecentBuy(fill.size - details.fee_size, fill.price, until_ms)
        held_markets = state.account.spot_positions
        buys = {market: state.list_unquoted_buys(market) for market in held_markets}
        buys.setdefault(fill.market, []).append(buy)
        state.runtime.recent_spot_buys = buys

    def _record_transfer(self, fill: Filled, usd: Decimal) -> None:
        if round(usd, 10):
            equity_usd = self._state.get_equity_usd()
            event = Transferred(f"{fill.id}:spot", fill.time_ms, usd, equity_usd, is_spot=True)
            self._event_store.record_event(event, market=fill.market)


def _get_sold_size(position: SpotPosition | None, fill: WireFill, agent: str | None) -> Decimal:
    """Return the part of `fill` that agents held. An external sale uses the owner's first."""
    if position is None or fill.side == "B":
        return ZERO
    if agent:
        holding = position.holdings.get(agent)
        return min(fill.sz, holding.size) if holding else ZERO
    if fill.dir == "Settlement":
        return min(fill.sz, position.size)
    if fill.time <= position.bought_ms:  # it may have been processed before; see `SpotBalanceCheck`
        return ZERO
    return max(ZERO, min(fill.sz, position.size - max(ZERO, fill.start_position - fill.sz)))
