"""An account's stored algorithms and runs. Field names are part of the stored format."""

import secrets
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from gateway.common.errors import UserError
from gateway.store.key_value import KeyValueStore
lazy from gateway.algorithms.definition import Algorithm

MAX_VERSIONS_PER_AGENT = 1000
MAX_FINISHED_RUNS_PER_AGENT = 100

type Parameters = dict[str, int | float]
RunKind = Literal["backtest", "walk_forward", "optimization", "live"]
RunStatus = Literal["queued", "running", "stopping", "completed", "stopped", "failed"]


class AlgorithmSummary(Struct):
    """The counts cover every version, so that editing an algorithm does not reset them."""

    agent: str
    name: str
    latest_version: int = 0
    trial_count: int = 0
    holdout_count: int = 0  # optimisations that have reported a hold-out


class AlgorithmVersion(Struct, frozen=True):
    name: str
    version: int
    definition: dict[str, Any]
    created_ms: int

    def load_algorithm(self) -> Algorithm:
        return Algorithm.model_validate(self.definition)


class JobOptions(Struct, frozen=True, omit_defaults=True):
    start_ms: int | None = None
    end_ms: int | None = None
    settings: dict[str, float] = {}  # fields of `BacktestSettings`
    search: dict[str, Any] = {}  # fields of `OptimizationSettings` or `WalkForwardSettings`


class LiveMarketState(Struct, omit_defaults=True):
    last_bar_ms: int  # the open time of the last bar that was decided
    must_close: bool = False
    expiries_ms: dict[str, int] = {}  # of limit entries, by `Trace.decision`


class Run(Struct, omit_defaults=True):
    id: str
    agent: str
    kind: RunKind
    algorithm: str
    version: int
    created_ms: int
    status: RunStatus = "queued"
    finished_ms: int | None = None
    parameters: Parameters = {}
    problem: str | None = None  # why it failed, or a live run's latest refusal or error
    # Backtests, walk-forward runs and optimisations.
    options: JobOptions = JobOptions()
    prior_trials: int | None = None  # fixed at the first start, so that a resumed run agrees
    counted_trials: int = 0
    suggestions: list[Parameters] = []
    progress: dict[str, Any] | None = None
    result_json: str | None = None
    # Live runs.
    markets: dict[str, LiveMarketState] = {}
    refusals: dict[str, int] = {}
    backtest_id: str | None = None

    @property
    def is_active(self) -> bool:
        return self.status in ("queued", "running", "stopping")


class AlgorithmRepository:
    """An `async` method is durable on return, and raises `LedgerError` with nothing changed."""

    def __init__(self, key_values: KeyValueStore) -> None:
        self._summaries = key_values.open_namespace("algorithm", AlgorithmSummary)
        self._versions = key_values.open_namespace("algorithm_version", AlgorithmVersion)
        self._runs = key_values.open_namespace("algorithm_run", Run)

    def list_algorithms(self, agent: str | None = None) -> list[AlgorithmSummary]:
        summaries = (
            self._summaries if agent is None else self._summaries.get_records(agent).values()
        )
        return sorted(summaries, key=lambda summary: (summary.agent, summary.name))

    def get_summary(self, agent: str, name: str) -> AlgorithmSummary:
        summaries = self._summaries.get_records(agent)
        if summary := summaries.get(name.strip().casefold()):
            return summary
        names = ", ".join(list(summaries)[:20]) or "none"
        raise UserError(f"no algorithm is named {name!r:.80}; the saved ones are: {names}")

    def get_version(self, agent: str, name: str, version: int | None = None) -> AlgorithmVersion:
        """The default `version` is the latest."""
        summary = self.get_summary(agent, name)
        key = f"{summary.name.casefold()}:{version or summary.latest_version}"
        if record := self._versions.get_records(agent).get(key):
            return record
        raise UserError(f"{summary.name} has the versions 1 to {summary.latest_version}")

    async def add_version(self, agent: str, algorithm: Algorithm, now_ms: int) -> AlgorithmVersion:
        """Return the latest version, without adding one, if it has the same definition."""
        key, definition = algorithm.name.casefold(), algorithm.to_plain()
        versions = self._versions.get_records(agent)
        summary = self._summaries.get_records(agent).get(key)
        summary = summary or AlgorithmSummary(agent, algorithm.name)
        record = versions.get(f"{key}:{summary.latest_version}")
        if record is None or record.definition != definition:
            if len(versions) >= MAX_VERSIONS_PER_AGENT:
                raise UserError(f"an agent can save {MAX_VERSIONS_PER_AGENT:,} algorithm versions")
            summary.latest_version += 1
            record = AlgorithmVersion(summary.name, summary.latest_version, definition, now_ms)
            self._versions.put_record(agent, f"{key}:{record.version}", record)
        # After a failure both records stay queued, and a repeat returns the same version.
        self._summaries.put_record(agent, key, summary)
        await self._summaries.save_records(agent, {})
        return record

    def count_trials(self, run: Run, completed_count: int, *, has_holdout: bool = False) -> None:
        """Add the trials of `run` that were not counted yet to its algorithm's."""
        summary = self.get_summary(run.agent, run.algorithm)
        summary.trial_count += max(0, completed_count - run.counted_trials)
        summary.holdout_count += has_holdout
        run.counted_trials = max(completed_count, run.counted_trials)
        self._summaries.put_record(run.agent, summary.name.casefold(), summary)
        self.update_run(run)

    def list_runs(self, agent: str | None = None) -> list[Run]:
        """Return the newest first."""
        runs = self._runs if agent is None else self._runs.get_records(agent).values()
        return sorted(runs, key=lambda run: run.created_ms)[::-1]

    def get_run(self, run_id: str, agent: str | None = None) -> Run:
        key = run_id.strip().lower()
        for run in self._runs if agent is None else self._runs.get_records(agent).values():
            if run.id == key:
                return run
        raise UserError(f"there is no run {run_id!r:.80}")

    def update_run(self, run: Run) -> None:
        """Queue `run` for the next periodic save."""
        self._runs.put_record(run.agent, run.id, run)

    async def save_run(self, run: Run) -> None:
        await self._runs.save_records(run.agent, {run.id: run})

    def prune_runs(self, agent: str) -> Iterator[str]:
        """Delete the oldest finished runs that no live run refers to, and yield their ids."""
        runs = self.list_runs(agent)
        referenced = {run.backtest_id for run in runs}
        finished = [run for run in runs if not run.is_active and run.id not in referenced]
        for run in finished[MAX_FINISHED_RUNS_PER_AGENT:]:
            self._runs.delete_record(agent, run.id)
            yield run.id


def create_run(agent: str, kind: RunKind, version: AlgorithmVersion, now_ms: int) -> Run:
    run_id = f"{kind.replace('_', '-')}-{secrets.token_hex(5)}"
    return Run(run_id, agent, kind, version.name, version.version, now_ms)


def request_stop(run: Run, *, close: bool) -> None:
    """Mark an active `run`. With `close`, a live run also closes its trades at the market."""
    run.status = "stopping"
    for state in run.markets.values():
        state.must_close |= close
