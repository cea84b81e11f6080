"""Secrets: the API wallets and the agents' credentials."""
