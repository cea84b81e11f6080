"""Fuzz targets for the parsers. Each has valid `SEEDS`, and a `check` that says if input passed.

`check` raises if the parser fails in any way but its own error, or accepts something unsound.
"""

TARGETS = ("actions", "policies", "candles", "signals", "websocket")
