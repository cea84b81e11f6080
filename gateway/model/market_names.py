"""Converts the names that people and trading clients give a market to the exchange's own."""

import re
import unicodedata

_CLIENT_FORMATS = (
    re.compile(r"(?:(\w+)[-:])?(\w+)/(usd\w{0,2}):\3", re.IGNORECASE),  # ccxt and freqtrade
    re.compile(r"(?:(\w+):)?(\w+)-usd-perp(?:\.hyperliquid)?", re.IGNORECASE),  # NautilusTrader
)
_SUFFIX = re.compile(r"(?<=.)([-/_ ]?(usd[ct]?)(:usd[ct]|\.p)?)?([-_ ]?perp)?$")
_CHART_VENUE = re.compile(r"^(hyperliquid|binance|bitget|bitstamp|bybit|coinbase|kraken|okx):")
_NAUTILUS_SPOT = re.compile(r"(\w+)-(\w+)-spot(?:\.hyperliquid)?")
_HASHTAG = re.compile(r"^#(?=\d*[a-z])")  # `#10` is an outcome
COMMON_NAMES = {"bitcoin": "btc", "xbt": "btc", "ethereum": "eth", "solana": "sol"}
# `xyz:EURUSD` and the spot pair `PURR/USDC` are listed under these very names.
_LISTED_FORMAT = re.compile(r"\w+:\w+|\w+/usdc", re.IGNORECASE)


def to_exchange_name(symbol: str) -> str:
    """Return `xyz:TSLA` for `XYZ-TSLA/USDC:USDC`, or `symbol` if it is in no client's format."""
    for client_format in _CLIENT_FORMATS:
        if match := client_format.fullmatch(symbol):
            dex, coin = match.group(1, 2)
            return f"{dex.lower()}:{coin}" if dex else coin
    return symbol


def normalize_symbol(text: str) -> str:
    symbol = unicodedata.normalize("NFKC", text).strip().lstrip("$").rstrip(".").casefold()
    symbol = _CHART_VENUE.sub("", symbol)
    symbol = _HASHTAG.sub("", symbol)
    if pair := _NAUTILUS_SPOT.fullmatch(symbol):
        return "/".join(pair.groups())
    if (name := to_exchange_name(symbol)) != symbol:
        return name
    symbol = _SUFFIX.sub("", symbol, count=1)
    return COMMON_NAMES.get(symbol, symbol)


def guess_market_name(text: str) -> str:
    """Return the exchange's spelling of `text` without a listing: `BTC` for `btcusdt`."""
    dex, separator, coin = normalize_symbol(text).rpartition(":")
    is_thousands = re.search(r"(?<![A-Za-z])k[A-Z]{2}", text)  # kPEPE, but not KAS
    return dex + separator + (coin[0] + coin[1:].upper() if is_thousands else coin.upper())


def to_policy_name(symbol: str) -> str:
    """Return `BTC` for `BTC-PERP` or `Bitcoin`. A name that needs no change keeps its case."""
    is_literal = _LISTED_FORMAT.fullmatch(symbol) and not _CHART_VENUE.match(symbol.casefold())
    if is_literal or normalize_symbol(symbol) == symbol.casefold():
        return symbol
    return guess_market_name(symbol)
