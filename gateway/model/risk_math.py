"""Pure risk and sizing formulas. `side` is 1 for a long or buy, and -1 for a short or sell."""

from decimal import Decimal

from msgspec import Struct

from gateway.common.decimals import ZERO
from gateway.model.instrument import MIN_ORDER_USD, TRIGGER_SLIPPAGE, Market

PRICE_RATIO_AFTER_SLIPPAGE = 1 - TRIGGER_SLIPPAGE
_ONE, _HUNDRED = Decimal(1), Decimal(100)  # an `int` operand is converted on every use


class Costs(Struct, frozen=True, array_like=True, gc=False):
    """Fractions of the price that are lost in addition to the stop distance."""

    entry_rate: Decimal  # fees
    exit_rate: Decimal  # fee and slippage allowance


def get_unit_risk(side: int, entry_px: Decimal, stop_px: Decimal, costs: Costs) -> Decimal:
    distance = entry_px - stop_px if side > 0 else stop_px - entry_px
    return max(ZERO, distance + entry_px * costs.entry_rate + stop_px * costs.exit_rate)


def get_size_for_risk(
    market: Market, side: int, entry_px: Decimal, stop_px: Decimal, costs: Costs, risk_usd: Decimal
) -> Decimal:
    """Return the largest size that risks at most `risk_usd`. `stop_px` must be a losing price."""
    lot_risk_usd = get_unit_risk(side, entry_px, stop_px, costs) * market.lot
    return max(ZERO, risk_usd) // lot_risk_usd * market.lot


def get_price_for_risk(
    side: int, size: Decimal, stop_px: Decimal, costs: Costs, risk_usd: Decimal
) -> Decimal:
    """Return the worst entry price at which `size` risks at most `risk_usd`."""
    return (risk_usd / size + stop_px * (side - costs.exit_rate)) / (side + costs.entry_rate)


def get_price_for_ratio(stop_px: Decimal, target_px: Decimal, ratio: Decimal) -> Decimal:
    """Return the worst entry price at which reward-to-risk is at least `ratio`."""
    return (target_px + ratio * stop_px) / (1 + ratio)


def get_min_order_size(market: Market, limit_px: Decimal, mark: Decimal) -> Decimal:
    """Return the smallest size that meets the minimum order value at `limit_px` and at `mark`."""
    return market.round_size(MIN_ORDER_USD / min(limit_px, mark), up=True)


def get_min_stop_size(market: Market, price: Decimal) -> Decimal:
    """Return the smallest size that meets the minimum order value after maximum slippage."""
    return market.round_size(MIN_ORDER_USD / (price * PRICE_RATIO_AFTER_SLIPPAGE), up=True)


def shift_price(price: Decimal, direction: int, pct: Decimal) -> Decimal:
    fraction = pct / _HUNDRED
    return price * (_ONE + fraction if direction > 0 else _ONE - fraction)


def select_better_price(side: int, first_px: Decimal, second_px: Decimal) -> Decimal:
    """Return the lower price for a buy (`side` = 1), or the higher for a sell (`side` = -1)."""
    is_second_better = second_px < first_px if side > 0 else second_px > first_px
    return second_px if is_second_better else first_px
