from decimal import Decimal

import pytest

from gateway.model.depth import BookDepth, ImpactPrices
from gateway.model.instrument import Markets, Quote

D = Decimal


def create_markets(level_count=20, mark=100):
    """One unit per level, at 101, 102, ... and 99, 98, ..."""
    markets = Markets()
    bids, asks = ([(D(100 + s * n), D(1)) for n in range(1, level_count + 1)] for s in (-1, 1))
    markets.book_depths["SOL"] = BookDepth(bids, asks, 0)
    markets.impact_prices["SOL"] = ImpactPrices(D(99), D(102), D(100), 0)
    markets.quotes["SOL"] = Quote(D(mark), D(100), 0)
    return markets


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize(("size", "expected"), [("0", 0), ("1", 1), ("2.5", "4.5"), ("20", 210)])
def test_a_visible_size_walks_the_book(side, size, expected):
    assert create_markets().estimate_slippage_usd("SOL", side, D(size), 0) == D(expected)


def test_size_beyond_the_visible_levels_costs_more_than_if_the_book_continued():
    assert create_markets().estimate_slippage_usd("SOL", 1, D(30), 0) == 510 > sum(range(31))


def test_size_beyond_a_complete_book_loses_ten_percent():
    assert create_markets(2).estimate_slippage_usd("SOL", -1, D(5), 0) == 1 + 2 + 3 * 10


def test_only_an_adverse_gap_between_mark_and_mid_counts():
    markets = create_markets(mark=103)
    assert [markets.estimate_slippage_usd("SOL", side, D(1), 0) for side in (1, -1)] == [1, 4]


@pytest.mark.parametrize(("side", "size", "expected"), [(1, 10, 20), (-1, 60, 60), (-1, 120, 240)])
def test_impact_prices_replace_an_outdated_book(side, size, expected):
    assert create_markets().estimate_slippage_usd("SOL", side, D(size), 13_000) == expected


def test_without_recent_data_there_is_no_estimate():
    assert create_markets().estimate_slippage_usd("SOL", 1, D(1), 61_000) is None
    assert create_markets().estimate_slippage_usd("BTC", 1, D(1), 0) is None


def test_a_book_without_the_accounts_orders_is_thinner():
    book = (
        create_markets(3)
        .book_depths["SOL"]
        .subtract_orders({(1, D(99)): D(2), (-1, D(102)): D("0.5")})
    )
    assert book.at_ms == 0
    assert book.estimate_impact_usd(-1, D(2)) == 2 + 3
    assert book.estimate_impact_usd(1, D(2)) == 1 + 1 + D("1.5")


def test_a_book_needs_a_level():
    with pytest.raises(ValueError, match=r"^the order book has no levels$"):
        BookDepth([], [], 0)


def test_size_beyond_a_short_book_slips_at_least_to_its_last_level():
    book = BookDepth([(D(99), D(1))], [(D(101), D(1)), (D(130), D(1))], 0)
    assert book.estimate_impact_usd(1, D(3)) == 1 + 30 + 30


def test_the_impact_notional_depends_on_the_market():
    markets = create_markets()
    markets.impact_prices["BTC"] = markets.impact_prices["SOL"]
    assert markets.estimate_slippage_usd("BTC", 1, D(400), 60_000) == 400 * 2 * 2  # of $20,000
    assert ImpactPrices(D(100), D(102), D(100), 0).estimate_impact_usd("SOL", -1, D(1)) == 2


def test_a_book_is_used_up_to_its_maximum_age_and_a_small_basis_counts():
    markets = create_markets(mark="99.5")
    slippages = [markets.estimate_slippage_usd("SOL", 1, D(1), ms) for ms in (12_000, 12_001)]
    assert slippages == [D("1.5"), D("2.5")]
