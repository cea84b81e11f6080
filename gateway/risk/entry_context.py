"""The input of the pre-trade checks for one entry."""

from decimal import Decimal

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.account import Leverage, LimitUsage, State
from gateway.model.instrument import Market, Quote
from gateway.model.policy import Policy
from gateway.model.position import Position
from gateway.model.rejection import Code
from gateway.model.risk_math import Costs, get_unit_risk, select_better_price, shift_price
from gateway.model.trade import Trade
from gateway.portfolio.trade_totals import SideTotals, TradeTotals, measure_trade
from gateway.risk.decision import DecisionContext, SideCache
from gateway.risk.order_classifier import Bracket, Leg

Scopes = tuple[tuple[Policy, LimitUsage, str | None], ...]


def get_costs(state: State, policy: Policy, market: Market, extra_rate: Decimal = ZERO) -> Costs:
    fee_rate = state.get_taker_fee(market) + extra_rate
    return Costs(fee_rate, fee_rate + policy.stops.slippage_allowance_pct / 100)


def get_band_px(policy: Policy, market: Market, side: int, mark: Decimal) -> Decimal:
    """Return the worst fill price that `max_entry_deviation_pct` allows."""
    return market.round_price(shift_price(mark, side, policy.max_entry_deviation_pct), up=side < 0)


def get_scopes(context: DecisionContext) -> Scopes:
    """Each limit applies twice: to the whole account, and to the agent alone."""
    account, agent = context.state.account, context.agent
    agent_usage = account.agents.get(agent) or LimitUsage()
    return (context.policy, account.total, None), (context.own_policy, agent_usage, agent)


class EntryContext(Struct):
    context: DecisionContext
    bracket: Bracket
    market: Market
    side: int
    size: Decimal
    price: Decimal  # the worst fill price; the checks can only improve it
    costs: Costs
    position: Position | None  # on the entry's side
    quote: Quote
    scopes: Scopes
    market_policy: Policy  # the caller's, with the overrides of the entry's market
    positions: tuple[Position, ...]  # the market's, on both sides
    batch_trades: list[Trade]  # the batch's accepted trades
    side_cache: SideCache
    batch_market_trades: list[Trade] = []  # the batch's accepted trades on this side of the market
    replaced: Trade | None = None  # the trade whose resting entry this one replaces
    freed_usd: Decimal = ZERO  # the risk of that resting entry
    # Earlier modifies of the same request: each new trade, and each old one with negative sizes.
    modified: TradeTotals | None = None
    opposite: Position | None = None
    batch_opposite_trades: list[Trade] = []
    stop_leg: Leg | None = None
    stop_px: Decimal = ZERO
    target_px: Decimal | None = None
    leverage: Leverage = Leverage(1, is_cross=False)
    # Cached result of `get_risk_headroom`, which does not depend on the size, price or stop.
    risk_headroom: tuple[Code, Decimal, str] | None = None
    unbooked_totals: list[SideTotals] | None = None  # cached by `list_unbooked_totals`

    @property
    def expected_px(self) -> Decimal:
        """The limit price if the order rests, or else the mark."""
        return select_better_price(self.side, self.price, self.quote.mark)

    @property
    def touch_px(self) -> Decimal:
        """The price that an order must cross to fill immediately."""
        return self.quote.mid or self.quote.mark

    def get_unbooked_sizes(self) -> list[tuple[Decimal, Trade]]:
        """The entry size that this request adds to each trade, or removes (negative) from it."""
        trades = self.batch_trades + (self.modified.trades if self.modified else [])
        sizes = [(trade.pending, trade) for trade in trades]
        return [*sizes, (-self.replaced.pending, self.replaced)] if self.replaced else sizes

    def list_unbooked_totals(self) -> list[SideTotals]:
        """The totals of `get_unbooked_sizes`. A side can occur more than once."""
        if self.unbooked_totals is not None:
            return self.unbooked_totals
        totals = self.unbooked_totals = []
        if self.batch_trades:
            totals += self.context.get_batch_totals().by_side.values()
        if self.modified:
            totals += self.modified.by_side.values()
        if old := self.replaced:
            totals.append(measure_trade(self.context.state, old, -old.pending, -self.freed_usd))
        return totals

    def get_batch_side_totals(self) -> SideTotals | None:
        """The totals of `batch_market_trades`, if there are any."""
        if not self.batch_market_trades:
            return None
        return self.context.get_batch_totals().by_side[self.market.name, self.side]

    @property
    def is_stop_attached(self) -> bool:
        """Whether the gateway chose the stop, for this entry or for the one that it replaces."""
        return (
            self.stop_leg is None or self.stop_leg.item in self.context.request.attached_stop_items
        )

    @property
    def has_other_trades(self) -> bool:
        """Whether the market has, or will have, other trades on either side."""
        has_opposite = self.batch_opposite_trades or (self.opposite and self.opposite.trades)
        return bool(has_opposite) or self.has_same_side_trades

    @property
    def has_same_side_trades(self) -> bool:
        return bool(self.batch_market_trades or (self.position and self.position.trades))

    def set_replaced_trade(self, old: Trade) -> None:
        self.replaced = old
        self.freed_usd = old.pending * get_unit_risk(old.side, old.limit_px, old.stop_px, old.costs)
