"""Shared `Decimal` constants."""

from decimal import Decimal

ZERO = Decimal(0)


def convert_float(value: float) -> Decimal:
    """Round to 12 significant digits, so that float error cannot move a price by a tick."""
    return Decimal(f"{float(value):.12g}")
