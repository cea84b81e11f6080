"""Hyperliquid's wire types, rounding, signing and clients."""
