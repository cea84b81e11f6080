"""Client order IDs that the gateway generates."""

import zlib
from collections.abc import Iterable
from functools import lru_cache

OWN_CLOID_PREFIX = "0xba57"
RECOVERED_AGENT = "(recovered)"  # owns an order whose cloid names no known agent


@lru_cache(maxsize=1024)
def get_agent_tag(agent: str) -> str:
    return f"{OWN_CLOID_PREFIX}{zlib.crc32(agent.encode()):08x}"


def find_cloid_agent(cloid: str, agents: Iterable[str]) -> str | None:
    return next((agent for agent in agents if cloid.startswith(get_agent_tag(agent))), None)


def build_cloid(agent: str, now_ms: int, count: int) -> str:
    """Encode the gateway prefix and `agent`, so that an order is recognised without its record."""
    return f"{get_agent_tag(agent)}{now_ms:012x}{count % 2**32:08x}"
