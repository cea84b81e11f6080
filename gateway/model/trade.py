"""A trade: one entry order, the quantity that it filled, and that quantity's stop levels."""

from decimal import ROUND_CEILING, Decimal

from msgspec import Struct, field

from gateway.common.decimals import ZERO
from gateway.model.request import Slice, Trace
from gateway.model.risk_math import Costs, get_unit_risk, select_better_price

_RISK_STEP = Decimal("1e-12")  # so that running totals add and subtract exactly


class Lot(Struct, array_like=True, gc=False):
    """A held quantity with one stop level."""

    size: Decimal
    stop_px: Decimal


def add_to_lots(lots: list[Lot], size: Decimal, stop_px: Decimal) -> None:
    """Add `size` to the lot at `stop_px`, or append one."""
    for lot in lots:
        if lot.stop_px == stop_px:
            lot.size += size
            return
    lots.append(Lot(size, stop_px))


class Trade(Struct, omit_defaults=True, gc=False):
    id: str
    market: str
    agent: str
    side: int
    limit_px: Decimal  # the worst price at which the entry can fill
    stop_px: Decimal  # the stop level of the unfilled quantity
    first_stop_px: Decimal
    costs: Costs
    opened_ms: int
    pending: Decimal
    entry: str | None = None  # the entry's cloid, until its last fill is booked
    target_px: Decimal | None = None
    trace: Trace | None = None
    lots: list[Lot] = []
    orders: list[str] = []
    risk_usd: Decimal = ZERO
    filled: Decimal = ZERO
    filled_ms: int = 0
    cost_usd: Decimal = ZERO  # of the filled quantity
    entry_fees_usd: Decimal = ZERO
    exit_fees_usd: Decimal = ZERO
    proceeds_usd: Decimal = ZERO  # of the closed quantity
    funding_usd: Decimal = ZERO
    close_requested: bool = field(default=False, name="close_wanted")
    failures: int = 0  # consecutive failures of stops and closes
    retry_ms: int = 0
    requested_stop_px: Decimal | None = None  # a tighter `stop_px` that was sent; it frees no risk
    is_recovered: bool = False  # rebuilt from the exchange's orders, because its record was lost
    slice: Slice | None = None
    ended_slices: Trade | None = None  # the closed trades of its entry, recorded when it ends
    merged_ids: tuple[str, ...] = ()  # the later slices that a closed trade includes

    @property
    def is_counted(self) -> bool:
        """Whether it counts towards `max_trades_per_day`."""
        return self.slice is None or self.slice.is_counted

    @property
    def held(self) -> Decimal:
        lots = self.lots
        return lots[0].size if len(lots) == 1 else sum([lot.size for lot in lots], ZERO)

    @property
    def exposure(self) -> Decimal:
        return self.held + self.pending

    @property
    def entry_px(self) -> Decimal:
        return self.cost_usd / self.filled if self.filled else self.limit_px

    @property
    def loosest_px(self) -> Decimal:
        level = self.stop_px if self.pending or not self.lots else self.lots[0].stop_px
        for lot in self.lots:
            if lot.stop_px is not level:
                level = select_better_price(self.side, level, lot.stop_px)
        return level

    def get_replacement_stop_px(self) -> Decimal:
        """The stop of a modified entry. A stop's acknowledgement can follow the entry's cancel."""
        return select_better_price(-self.side, self.stop_px, self.requested_stop_px or self.stop_px)

    def get_tightest_px(self) -> Decimal:
        level = self.stop_px
        for lot in self.lots:
            level = select_better_price(-self.side, level, lot.stop_px)
        return level

    def compute_risk_usd(self, best_exit_px: Decimal | None = None) -> Decimal:
        """The loss at the stops, each valued no better than `best_exit_px` if that is given."""
        side, costs = self.side, self.costs
        risk_usd = ZERO
        if self.pending:
            exit_px = self.stop_px
            if best_exit_px:
                exit_px = select_better_price(side, exit_px, best_exit_px)
            risk_usd = self.pending * get_unit_risk(side, self.limit_px, exit_px, costs)
        for lot in self.lots:
            exit_px = (
                select_better_price(side, lot.stop_px, best_exit_px)
                if best_exit_px
                else lot.stop_px
            )
            risk_usd += lot.size * get_unit_risk(side, self.entry_px, exit_px, costs)
        return risk_usd.quantize(_RISK_STEP, ROUND_CEILING)
