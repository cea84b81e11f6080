"""`runner new`, `validate`, `run` and `chat`. The extra's libraries load only when one is used."""

import os
import shlex
import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
lazy import asyncio

import click

from gateway.cli.common import (
    format_command_line,
    get_shared_option,
    home_option,
    output_options,
    print_result,
)
from gateway.common.errors import UserError

if TYPE_CHECKING:
    from gateway.runner.context import RunnerContext
    from gateway.runner.job_queue import Job
    from gateway.runner.project import Project

EXTRA_MODULES = ("pydantic_ai", "genai_prices", "dotenv", "filelock")
MODES = {"dry_run": "dry run: decisions are quoted and recorded, not sent", "trade": "trading"}

directory_argument = click.argument("path", metavar="[DIRECTORY]", default=".", type=Path)


def _require_extra() -> None:
    if not all(map(find_spec, EXTRA_MODULES)):
        raise UserError(
            "the runner is an optional extra. In Backstay's source directory, run: "
            'pip install ".[runner]"'
        )


def _load_project(path: Path) -> Project:
    _require_extra()
    from gateway.common.logging import configure_logs
    from gateway.runner.project import load_project

    configure_logs()
    return load_project(path, os.environ)


def _run_until_signal(coroutine: Coroutine[Any, Any, None]) -> None:
    import sqlite3

    from gateway.runner.errors import JobError, describe_error

    async def run_task() -> None:
        task = asyncio.ensure_future(coroutine)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(run_task())
    except* sqlite3.Error as errors:
        raise UserError(
            f"the project's .state cannot be written: {describe_error(errors)}"
        ) from None
    except* JobError as errors:
        raise UserError(describe_error(errors)) from None


def _print_lines(*lines: str) -> None:
    """Through `show`, which keeps a model's control characters from the terminal."""
    if not get_shared_option("json"):
        print_result(lines, iter)


def _format_greeting(context: RunnerContext) -> str:
    identity = context.identity
    markets = ", ".join(context.markets)
    mode = MODES[context.settings.mode]
    return f"{identity['agent']} on {identity['network']}, in {markets}; {mode}."


def _print_job(job: Job) -> None:
    import msgspec

    from gateway.runner.status_publisher import summarize_job

    if get_shared_option("json"):
        click.echo(msgspec.json.encode(summarize_job(job)))
    failed = "FAILED: " if job.status == "failed" else ""
    _print_lines(f"{job.subject} {job.kind}: {failed}{' '.join(job.outcome.split())}")
    if job.rationale:
        _print_lines(f"  {' '.join(job.rationale.split())}")


def _format_usage(context: RunnerContext) -> str:
    run, today = context.usage_tracker.get_run_cost(), context.usage_tracker.get_daily_cost()
    return (
        f"This run: {run.tokens:,} tokens, ${run.usd:.4f}. "
        f"Today: {today.tokens:,} tokens, ${today.usd:.4f} of ${context.settings.limits.daily_usd}."
    )


@click.group()
def runner() -> None:
    """An AI trader that is defined by a directory, and trades through the gateway."""


@runner.command()
@click.argument("path", metavar="NAME", type=Path)
@click.option(
    "--preset",
    type=click.Choice(["conservative", "default"], case_sensitive=False),
    default="conservative",
    show_default=True,
    help="The policy that it starts with.",
)
@home_option
def new(path: Path, preset: str) -> None:
    """Create an agent's project directory."""
    _require_extra()
    from gateway.policy import loader
    from gateway.runner.project import create_project

    create_project(path, loader.read_policy(preset)[1])
    name, policy, directory = (
        shlex.quote(str(item)) for item in (path.resolve().name, path / "policy.yaml", path)
    )
    _print_lines(
        f"Made {path}. Next:\n",
        f"  1. {format_command_line(f'agent add {name} --policy {policy}')}",
        f"  2. Put its token, and a model's key, in {path / '.env'}",
        f"  3. Edit {path / 'strategy.md'} and {path / 'agent.yaml'}",
        f"  4. backstay runner run {directory} --once",
    )


@runner.command()
@directory_argument
@click.option("--offline", is_flag=True, help="Check the files alone: no key, gateway or source.")
@output_options
def validate(path: Path, offline: bool) -> None:
    """Check a project, its keys, its token and its sources. No model is called."""
    project = _load_project(path)
    settings = project.settings
    result: dict[str, Any] = {
        "mode": settings.mode,
        "models": [choice.model for choice in settings.models],
        "markets": settings.markets,
    }

    async def check() -> None:
        from gateway.runner.context import open_context
        from gateway.runner.sources import fetch_posts

        async with open_context(project) as context:
            result["markets"] = context.markets
            result.update({key: context.identity[key] for key in ("agent", "network")})
            posts = {item.name: len(await fetch_posts(project, item)) for item in settings.sources}
            result["sources"] = posts

    def format_lines(_: Any) -> Iterator[str]:
        yield f"{path} is valid; {MODES[settings.mode]}."
        yield from (f"  {key}: {', '.join(result[key])}" for key in ("models", "markets"))
        if "agent" in result:
            yield f"  the gateway holds {result['agent']} to its policy, on {result['network']}"
        yield from (
            f"  posts listed by {name}: {n}" for name, n in result.get("sources", {}).items()
        )

    if not offline:
        _run_until_signal(check())
    print_result(result, format_lines)


@runner.command()
@directory_argument
@click.option("--once", is_flag=True, help="Look at each market and source once, then stop.")
@output_options
def run(path: Path, once: bool) -> None:
    """Watch, decide and manage trades, until stopped."""
    project, failed = _load_project(path), False
    from gateway.runner.context import open_context
    from gateway.runner.main_loop import Runner, acquire_runner_lock

    def report(job: Job) -> None:
        nonlocal failed
        failed |= once and job.status == "failed"
        _print_job(job)

    async def run_jobs() -> None:
        nonlocal failed
        async with open_context(project) as context:
            _print_lines(_format_greeting(context))
            try:
                if not once:
                    await Runner(context, report).run_forever()
                elif not await Runner(context, report).run_once():
                    failed = True
            finally:
                _print_lines(_format_usage(context))

    with acquire_runner_lock(project):
        _run_until_signal(run_jobs())
    sys.exit(int(failed))


@runner.command()
@directory_argument
@home_option
def chat(path: Path) -> None:
    """Talk with the agent, a line at a time. It remembers. End with Ctrl-D."""
    project = _load_project(path)
    from gateway.runner import chat as talk
    from gateway.runner.context import open_context
    from gateway.runner.errors import JobError

    async def run_chat() -> None:
        async with open_context(project) as context:
            _print_lines(_format_greeting(context))
            while (message := _read_line()) is not None:
                if not message:
                    continue
                try:
                    reply = await talk.answer_message(context, message)
                except JobError as error:
                    _print_lines(f"No answer: {error}")
                    continue
                _print_lines(reply.text)
                markets = reply.start_threads
                if markets and not await talk.start_jobs(context, markets, message, _print_job):
                    _print_lines(f"Queued for the running runner: {', '.join(markets)}")
            _print_lines(_format_usage(context))

    _run_until_signal(run_chat())


def _read_line() -> str | None:
    """Nothing else runs in a chat meanwhile, so this may block; Ctrl-C must then reach it."""
    handlers = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError, KeyboardInterrupt:
        return None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
