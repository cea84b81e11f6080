"""The owner's controls. Each returns the account's status afterwards."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import msgspec

from gateway.common.cooperative import collect_cooperatively
from gateway.common.errors import UserError
from gateway.execution.owner_controls import list_cancellable_orders
from gateway.node.admin.registry import CommandArgs, Requirement, admin_command
from gateway.node.entry_report import collect_agent_blockers
from gateway.node.node import Node
from gateway.node.policy_markets import list_market_faults
from gateway.node.quarantine import quarantine_account
from gateway.node.watermarks import is_rollback_halt
from gateway.oms import controls
from gateway.oms.engine import OrderEngine
from gateway.oms.status_collector import collect_statuses


class AdoptArgs(CommandArgs):
    market: str
    agent: str
    stop_px: Decimal


def require_saved(engine: OrderEngine, command: str) -> None:
    if failure := engine.ledger.failure:
        raise UserError(
            f"`{command}` is not saved ({failure}). A running gateway applies it, and saves it "
            f"once the database can be written. If the gateway stops before then, or was not "
            f"running, run `backstay {command}` again."
        )


def list_warnings(node: Node, account: str) -> list[str]:
    callers = (agent.caller for agent in node.agents if agent.account == account)
    policies = [
        node.policies.active_policies[account].policy,
        *{caller.policy_version: caller.policy for caller in callers}.values(),
    ]
    market_faults = (fault for policy in policies for fault in list_market_faults(node, policy))
    return [
        *(f"Not in force: {error}" for error in node.enforcer.get_errors(account)),
        *dict.fromkeys(market_faults),
        *node.get_wallet_warnings(account),
    ]


async def _encode_items(items: Sequence[object]) -> list[msgspec.Raw]:
    """Hundreds of items take over a millisecond to encode, so this yields in between."""
    return await collect_cooperatively(msgspec.Raw(msgspec.json.encode(item)) for item in items)


@admin_command("status", Requirement.ENGINES)
async def get_status(node: Node, args: CommandArgs, by: str) -> dict[str, Any]:
    account = node.registry.get_running(args.account)
    halt_reason = account.engine.state.account.halt_reason
    (status,) = await collect_statuses([account.engine])
    return msgspec.structs.asdict(status) | {
        "trades": await _encode_items(status.trades),
        "orders": await _encode_items(await list_cancellable_orders(account.engine.state.account)),
        "paused_agents": list(account.engine.state.account.paused_agents),
        "agent_blockers": await collect_agent_blockers(node, account.name),
        "network": node.network,
        "policy": node.records[account.name].policy_source,
        "url": node.url if node.serving else None,
        "exchange_url": node.exchange_url,
        "warnings": list_warnings(node, account.name) + ([halt_reason] if halt_reason else []),
    }


@admin_command("halt", Requirement.ENGINES)
async def halt_account(node: Node, args: CommandArgs, by: str) -> dict[str, Any]:
    engine = node.registry.get_running(args.account).engine
    await controls.halt_account(engine, by)
    # On SQLite, the watermark file carries a halt across a restart if the ledger cannot.
    if engine.ledger.failure and (node.cluster or not await node.watermarks.save_watermarks()):
        require_saved(engine, "halt")
    return await get_status(node, args, by)


@admin_command("resume", Requirement.ENGINES)
async def resume_account(node: Node, args: CommandArgs, by: str) -> dict[str, Any]:
    engine = node.registry.get_running(args.account).engine
    node.watermarks.restore_lost_peaks()
    suspended = []
    if node.cluster and is_rollback_halt(engine):  # a SQLite home has a copy of its revocations
        suspended = await quarantine_account(node, engine.identity.name, by)
    await controls.resume_account(engine, by)
    require_saved(engine, "resume")
    report = await get_status(node, args, by)
    report["warnings"] += [
        f"{name!r} may have been revoked in the lost rows: run `backstay agent confirm {name}` "
        f"or `backstay agent reissue {name}`"
        for name in suspended
    ]
    return report


@admin_command("flatten", Requirement.ENGINES)
async def flatten_account(node: Node, args: CommandArgs, by: str) -> dict[str, Any]:
    await controls.flatten_account(node.registry.get_running(args.account).engine, by)
    return await get_status(node, args, by)


@admin_command("unlock", Requirement.ENGINES)
async def unlock_account(node: Node, args: CommandArgs, by: str) -> dict[str, Any]:
    engine = node.registry.get_running(args.account).engine
    callers = [agent.caller for agent in node.agents if agent.account == engine.identity.name]
    await controls.unlock_account(
        engine, by, [caller.policy.max_drawdown_pct for caller in callers]
    )
    require_saved(engine, "unlock")
    return await get_status(node, args, by)


@admin_command("accept_exchange", Requirement.ENGINES)
async def accept_exchange(node: Node, args: CommandArgs, by: str) -> dict[str, Any]:
    engine = node.registry.get_running(args.account).engine
    await controls.accept_exchange(engine, by)
    require_saved(engine, "unlock")
    return await get_status(node, args, by)


@admin_command("adopt", Requirement.ENGINES)
async def adopt_position(node: Node, args: AdoptArgs, by: str) -> dict[str, Any]:
    account = node.registry.get_running(args.account)
    if node.agents.find_by_name(account.name, args.agent) is None:
        raise UserError(f"no active agent is named {args.agent!r}: see `backstay agent list`")
    await controls.adopt_position(account.engine, args.market, args.agent, args.stop_px, by)
    require_saved(account.engine, "adopt")
    return await get_status(node, args, by)
