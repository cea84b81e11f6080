"""The entry status of a node's accounts and agents."""

from collections.abc import Iterable, Iterator, Sequence

from gateway.common.cooperative import map_batches
from gateway.model.rejection import Refusal
from gateway.model.request import Caller
from gateway.node.node import Node
from gateway.oms.engine import OrderEngine

BATCH_AGENTS = 8


def list_trading_callers(node: Node, account: str) -> list[Caller]:
    return [
        agent.caller
        for agent in node.agents
        if agent.account == account and "trade" in agent.scopes
    ]


async def find_own_blockers(
    engine: OrderEngine, callers: Iterable[Caller]
) -> dict[str, list[Refusal]]:
    """Return, by agent, the blockers whose codes do not block the whole account."""

    def check_callers(batch: Sequence[Caller]) -> Iterator[tuple[str, list[Refusal]]]:
        shared_codes = {blocker.code for blocker in engine.get_entry_status().blockers}
        for caller in batch:
            blockers = engine.get_entry_status(caller).blockers
            if own := [blocker for blocker in blockers if blocker.code not in shared_codes]:
                yield caller.name, own

    return dict(await map_batches(check_callers, callers, BATCH_AGENTS))


async def collect_agent_blockers(node: Node, account: str) -> dict[str, list[Refusal]]:
    """`find_own_blockers` for the agents of the running `account`."""
    callers = list_trading_callers(node, account)
    return await find_own_blockers(node.accounts[account].engine, callers)
