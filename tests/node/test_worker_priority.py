"""A backtest worker must not take the CPU from the gateway."""

import asyncio
import os
import sys

import pytest
import uvloop

from gateway.node.algorithm_workers import WorkerPool


@pytest.mark.skipif(sys.platform != "linux", reason="SCHED_IDLE is specific to Linux")
@pytest.mark.parametrize(("is_long", "policy"), [(True, "SCHED_IDLE"), (False, "SCHED_OTHER")])
def test_a_worker_shares_the_session_and_a_search_runs_only_on_an_idle_core(
    monkeypatch, is_long, policy
):
    processes, create_process = [], asyncio.create_subprocess_exec

    async def record_process(*args, **options):
        processes.append(await create_process(*args, **options))
        return processes[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", record_process)

    async def inspect_worker():
        async with WorkerPool().start_worker(is_long=is_long):
            pid = processes[0].pid
            assert (os.getsid(pid), os.getpgid(pid)) == (os.getsid(0), pid)
            assert os.sched_getscheduler(pid) == getattr(os, policy)

    uvloop.run(inspect_worker())
