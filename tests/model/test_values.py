"""Conversions and accessors of the model's small value types."""

from decimal import Decimal

import pytest

from gateway.model import market_names
from gateway.model.account_identity import AccountIdentity
from gateway.model.candle import build_candle_query
from gateway.model.holding import SpotListing
from gateway.model.instrument import MarginTier, Market, Markets, SpotMarket, create_outcome_market
from gateway.model.order import parse_side
from gateway.model.rejection import Code, Refusal, RejectedError, build_rejection
from gateway.model.runner_status import RunnerStatus
from tests.support import virtual_time

D = Decimal
TIERS = (MarginTier(D(0), 50), MarginTier(D(1000), 10), MarginTier(D(2000), 5))
BTC = Market("BTC", 0, 5, TIERS)


def test_a_candle_query_has_the_exchanges_field_names():
    request = {"coin": "BTC", "interval": "1h", "startTime": 1, "endTime": 2}
    assert build_candle_query("BTC", "1h", 1, 2) == {"type": "candleSnapshot", "req": request}


def test_a_side_is_parsed_from_either_word():
    assert list(map(parse_side, ("long", "buy", "short", "sell"))) == [1, 1, -1, -1]


def test_only_a_vault_is_named_in_actions():
    identities = [AccountIdentity("main", "0x1", "b", vault) for vault in (True, False)]
    assert [identity.vault_address for identity in identities] == ["0x1", None]


def test_a_rejection_offers_its_refusals_values_unless_it_has_its_own():
    refusal = Refusal(Code.HALTED, "why", would_pass={"size": D(1)})
    error = RejectedError(refusal, retry_after_seconds=3)
    assert (str(error), error.refusal) == ("backstay: halted: why", refusal)
    assert (error.changes, error.retry_after_seconds) == ({"size": 1}, 3)
    assert RejectedError(refusal, {}).changes == {}
    error = build_rejection(Code.HALTED, "why", percent=5)
    assert (error.refusal, error.changes) == (Refusal(Code.HALTED, "why"), {"percent": 5})


def test_a_status_drops_its_last_jobs_until_it_fits():
    def encode_status(jobs, max_bytes):
        status = RunnerStatus("run", "paper", True, 0, 0, D(0), 0, D(0), D(0), 0, jobs)
        return status.encode_truncated(max_bytes)

    expected = encode_status([1, 2], 1000)
    assert expected.endswith('"threads":[1,2]}')
    assert encode_status([1, 2, 3], len(expected)) == expected
    assert encode_status([1], 1).endswith('"threads":[]}')


@pytest.mark.parametrize(
    ("text", "normalized", "policy_name"),
    [
        ("XYZ-TSLA/USDC:USDC", "xyz:tsla", "xyz:TSLA"),
        ("ETH-USD-PERP.HYPERLIQUID", "eth", "ETH"),
        ("BINANCE:ETHUSDT", "eth", "ETH"),
        ("#Bitcoin.", "btc", "BTC"),
        ("$XRP", "xrp", "XRP"),
        ("kPEPE-PERP", "kpepe", "kPEPE"),
        ("PURR-USDC-SPOT", "purr/usdc", "PURR/USDC"),
        ("xyz:EURUSD", "xyz:eur", "xyz:EURUSD"),
        ("Doge", "doge", "Doge"),
    ],
)
def test_a_market_name_is_normalized(text, normalized, policy_name):
    assert market_names.normalize_symbol(text) == normalized
    assert market_names.to_policy_name(text) == policy_name


def test_a_clients_dex_prefix_is_lower_case():
    assert market_names.to_exchange_name("XYZ-TSLA/USDC:USDC") == "xyz:TSLA"


def test_a_price_of_five_or_more_digits_has_a_tick_of_one():
    assert [BTC.get_tick_size(D(price)) for price in (9999, 10_000, 100_000)] == [D("0.1"), 1, 1]


def test_the_maintenance_deductions_of_the_tiers_add_up():
    assert BTC.get_maintenance_terms(D(2000)) == (D("0.1"), 1000 * D("0.04") + 2000 * D("0.05"))


def test_only_a_bridged_token_is_also_named_without_its_prefix():
    for token, expected in (("UETH", True), ("UNI", False)):
        market = SpotMarket("@1", 10_001, 2, (), token=token, symbol=f"{token}/USDC")
        assert market.has_name(f" {token[1:].lower()}/usdc") is expected


def test_a_listing_holds_a_pair_or_an_outcome():
    pair = SpotMarket("@1", 10_001, 2, (), token="ABC", symbol="ABC/USDC")
    outcome = create_outcome_market(1, 0, "Yes", "Rain", "It rains.")
    for market, expected in ((pair, SpotListing(pair)), (outcome, SpotListing(None, outcome))):
        assert (SpotListing.from_market(market), expected.market) == (expected, market)


def test_markets_that_are_set_directly_are_always_listed_and_live():
    markets = Markets([BTC, Market("xyz:TSLA", 110_000, 3, TIERS, "xyz")])
    assert (markets.dexes, markets.unread_dexes) == (["", "xyz"], set())
    assert markets.watchlist.has_live_quote("BTC")
    assert virtual_time.run_in_virtual_time(markets.watchlist.wait_for_live_quote("BTC"))
    assert virtual_time.run_in_virtual_time(markets.spot_catalog.load_listing("spot"))
