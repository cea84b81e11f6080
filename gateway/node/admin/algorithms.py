"""The owner starts, stops and lists algorithm runs."""

from typing import Any

from msgspec import field

from gateway.algorithms.records import AlgorithmRepository, request_stop
from gateway.common.cooperative import collect_cooperatively
from gateway.common.errors import UserError
from gateway.node.admin.agents import NewAgent, add_agent
from gateway.node.admin.registry import CommandArgs, Requirement, admin_command
from gateway.node.algorithm_reports import RunReports, summarize_run
from gateway.node.algorithm_service import AlgorithmService
from gateway.node.node import Node
from gateway.store.engines import get_read_only_engine
from gateway.store.key_value import KeyValueStore
from gateway.store.key_value_sql import SqlStorage

STOP_TIMEOUT_SECONDS = 5


class StartArgs(CommandArgs):
    name: str
    text: str | None = None  # a definition to save first; `name` is then its file's
    agent: str | None = None
    version: int | None = None
    parameters: dict[str, Any] = field(default_factory=dict)


class RunsArgs(CommandArgs):
    run: str | None = None


class StopArgs(CommandArgs):
    run: str
    close: bool = False


def _get_service(node: Node, args: CommandArgs) -> AlgorithmService:
    if not node.serving:
        raise UserError("an algorithm runs inside the gateway: start it with `backstay serve`")
    account = node.registry.get_record(args.account).name
    node.registry.get_running(account)
    return node.algorithms.get_service(account)


def open_repository(node: Node, args: CommandArgs) -> AlgorithmRepository:
    if node.serving:
        return _get_service(node, args).repository
    account = node.registry.get_record(args.account).name
    storage = SqlStorage(node.database, get_read_only_engine(node.home.location), account)
    return AlgorithmRepository(KeyValueStore(storage, node.database.get_ledger(account)))


async def _describe_run(node: Node, args: CommandArgs, run_id: str) -> dict[str, Any]:
    account, repository = node.registry.get_record(args.account).name, open_repository(node, args)
    run = repository.get_run(run_id)
    result = await RunReports(node, account, repository, run).get_result()
    details = {"agent": run.agent, "progress": run.progress, "problem": run.problem}
    return summarize_run(run) | details | {"result": result}


async def save_for_agent(
    node: Node, service: AlgorithmService, agent: str | None, text: str, source_name: str, by: str
) -> tuple[str, str]:
    """Return the agent and the algorithm's name. The default agent is named after the algorithm."""
    account, algorithm = (
        service.services.engine.identity.name,
        await service.parse_definition(text, source_name),
    )
    if node.agents.find_by_name(account, agent or algorithm.name) is None:
        if agent:
            raise UserError(f"no active agent is named {agent!r}: see `backstay agent list`")
        await add_agent(node, NewAgent(account=account, name=algorithm.name), by)
    agent = agent or algorithm.name
    return agent, (await service.repository.add_version(agent, algorithm, node.clock())).name


def _find_owner(repository: AlgorithmRepository, name: str) -> str:
    summaries = repository.list_algorithms()
    agents = [summary.agent for summary in summaries if summary.name.casefold() == name.casefold()]
    if not agents:
        raise UserError(f"there is no file or saved algorithm named {name!r}")
    if len(agents) > 1:
        raise UserError(f"several agents have saved {name}: give --agent")
    return agents[0]


@admin_command("algorithm_start", Requirement.RECORDS)
async def start_algorithm(node: Node, args: StartArgs, by: str) -> dict[str, Any]:
    service = _get_service(node, args)
    if args.text is None:
        agent, name = args.agent or _find_owner(service.repository, args.name), args.name
    else:
        agent, name = await save_for_agent(node, service, args.agent, args.text, args.name, by)
    version = service.repository.get_version(agent, name, args.version)
    run = await service.start_live_run(agent, version, args.parameters, by)
    return summarize_run(run) | {"agent": agent, "network": node.network}


@admin_command("algorithm_stop", Requirement.RECORDS)
async def stop_run(node: Node, args: StopArgs, by: str) -> dict[str, Any]:
    """`args.run` may be an algorithm's name. Offline, the stop applies at the next start."""
    repository = open_repository(node, args)
    named = [
        run
        for run in repository.list_runs()
        if run.is_active and run.kind == "live" and run.algorithm.casefold() == args.run.casefold()
    ]
    run = named[0] if len(named) == 1 else repository.get_run(args.run)
    if node.serving:
        service = _get_service(node, args)
        await service.stop_run(run, by, close=args.close)
        await service.wait_for_run(run, STOP_TIMEOUT_SECONDS)
    elif run.is_active:
        request_stop(run, close=args.close)
        await repository.save_run(run)
    return summarize_run(run) | {"agent": run.agent, "is_serving": node.serving}


@admin_command("algorithm_runs", Requirement.RECORDS)
async def list_runs(node: Node, args: RunsArgs, by: str) -> Any:
    if args.run:
        return await _describe_run(node, args, args.run)
    runs = open_repository(node, args).list_runs()
    return await collect_cooperatively(summarize_run(run) | {"agent": run.agent} for run in runs)
