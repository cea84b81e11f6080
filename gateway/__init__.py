"""Backstay: a signing proxy for Hyperliquid."""
