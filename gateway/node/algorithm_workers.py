"""Starts `backtest.job_worker` processes, a limited number at a time."""

import asyncio
import os
import pickle
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import msgspec

from gateway.backtest.job_messages import (
    BacktestJob,
    Command,
    Failed,
    Finished,
    PlotJob,
    Progressed,
    Report,
)
from gateway.common.errors import UserError

SHORT_JOB_TIMEOUT_SECONDS = 300
# Nothing else is inherited: the gateway's environment may hold the vault's passphrase.
_INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "TMPDIR", "PYTHONPATH", "MPLCONFIGDIR")
_INHERITED_PREFIX = "PG"  # libpq's settings, for a shared study


def build_worker_environment() -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED_VARIABLES or name.startswith(_INHERITED_PREFIX)
    }
    return inherited | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None and process.stdout is not None
        self._input, self._output = process.stdin, process.stdout

    def send_job(self, job: BacktestJob | PlotJob) -> None:
        self._write(pickle.dumps(job))

    def send_command(self, command: Command) -> None:
        self._write(msgspec.json.encode(command) + b"\n")

    def _write(self, data: bytes) -> None:
        if not self._input.is_closing():
            self._input.write(data)

    async def wait_for_result(
        self, timeout_seconds: float, on_progress: Callable[[Progressed], None] = lambda _: None
    ) -> Finished:
        """Raise `UserError` if the job fails, or reports nothing for `timeout_seconds`."""
        while True:
            try:
                line = await asyncio.wait_for(self._output.readline(), timeout_seconds)
            except TimeoutError:
                raise UserError(f"it took over {timeout_seconds} s; use fewer bars") from None
            if not line.endswith(b"\n"):
                raise UserError("its worker process ended unexpectedly; see the gateway's log")
            report: Report = msgspec.json.decode(line, type=Report)
            if isinstance(report, Failed):
                raise UserError(report.problem)
            if isinstance(report, Finished):
                return report
            on_progress(report)


def _set_idle_scheduling(pid: int) -> None:
    """Let the gateway preempt `pid` at once. At any niceness it would finish its time slice."""
    if sys.platform == "linux":
        with suppress(OSError):  # it has exited, or a sandbox denies the call
            os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


class WorkerPool:
    """Short jobs have their own slot, so that a backtest never waits for an optimisation."""

    def __init__(self) -> None:
        self._short_slots = asyncio.Semaphore(1)
        self._long_slots = asyncio.Semaphore(max(1, (os.process_cpu_count() or 1) - 1))

    @asynccontextmanager
    async def start_worker(self, *, is_long: bool) -> AsyncIterator[Worker]:
        """Wait for a slot. The process is killed when the block exits."""
        async with self._long_slots if is_long else self._short_slots:
            try:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "gateway.backtest.job_worker"),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.PIPE,
                    env=build_worker_environment(),
                    # Ctrl-C must leave the job resumable, not failed. A new session would void its
                    # niceness, because Linux's autogroups share the CPU equally among sessions.
                    preexec_fn=os.setpgrp,  # uvloop has no `process_group`
                )
            except OSError as error:
                raise UserError(f"no worker process can be started: {error.strerror}") from None
            try:
                if is_long:
                    _set_idle_scheduling(process.pid)
                yield Worker(process)
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
