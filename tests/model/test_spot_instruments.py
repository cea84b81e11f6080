"""The IDs, names and ticks of spot pairs and outcomes."""

from decimal import Decimal

import pytest

from gateway.model.instrument import (
    Markets,
    OutcomeMarket,
    SpotMarket,
    create_outcome_market,
    get_coin_kind,
)


def test_an_outcomes_ids_encode_its_number_and_side():
    names = {"token": "+121", "symbol": "#121", "side_name": "No", "title": "Rain"}
    expected = OutcomeMarket("#121", 100_000_121, 0, (), outcome=12, description="Text", **names)
    assert create_outcome_market(12, 1, "No", "Rain", "Text") == expected
    assert create_outcome_market(12, 1, "", "", "", settles_in_usdc=False).settles_in_usdc is False


@pytest.mark.parametrize(
    ("name", "asset", "kind"),
    [("PURR/USDC", 10_000, "spot"), ("@107", 10_107, "spot"), ("#121", 100_000_121, "outcomes")],
)
def test_a_name_gives_its_asset_without_a_listing(name, asset, kind):
    assert (Markets().get_asset(name), get_coin_kind(name)) == (asset, kind)


@pytest.mark.parametrize(
    ("price", "tick"), [("123456", "1"), ("12345", "1"), ("40", "0.001"), ("0.0001", "0.000001")]
)
def test_a_pairs_price_has_five_figures_and_eight_decimals_less_the_sizes(price, tick):
    pair = SpotMarket("@107", 10_107, 2, (), token="HYPE", symbol="HYPE/USDC")
    assert pair.get_tick_size(Decimal(price)) == Decimal(tick)
