"""Faults in a seeded order, under mixed work. `--faults` and `--calls` make the run longer."""

import asyncio
import random
import types

import pytest

import aiokt as kt
from aiokt._blocking import run
from support.faults.running import back_to, shuffled, suffer
from support.faults.stage import ClusterStage, LocalStage
from support.faults.workload import Workload

pytestmark = pytest.mark.anyio


@pytest.fixture
async def stage(backend, request):
    chance = random.Random(request.config.getoption("--fault-seed"))
    if backend == "kubernetes":
        async with ClusterStage(chance, request.getfixturevalue("installation")) as stage:
            await stage.deploy_gang()
            yield stage
    else:
        async with kt.testing.gateway(), LocalStage(chance) as stage:
            await stage.deploy_gang()
            await stage.kill_gateway()  # puts proxies before the pods
            yield stage
        assert not stage.processes()


@pytest.mark.early
@pytest.mark.timeout(0)  # every wait has its own limit
async def test_nothing_is_lost_or_run_twice(stage, request):
    faults, calls = request.config.getoption("--faults"), request.config.getoption("--calls")
    harmless, deadly = (
        shuffled(kinds, len(kinds) if faults is None else faults // 2, stage.random)
        for kinds in (stage.harmless, stage.deadly)
    )
    workload = Workload(stage.subject, stage.gang, random.Random(stage.random.random()))
    workload.has_stored_work = faults is not None
    await stage.settled()
    await stage.gang.relay("", stage.subject, "")  # so that every rank has its sessions in the baseline
    await stage.gang.connect()
    if workload.has_stored_work:  # the session that renews the lease of its refs
        await asyncio.to_thread(run, stage.client._session())
    await suffer(stage, workload, [], 0)
    baseline = await stage.baseline()
    memory = [stage.memory()]

    await suffer(stage, workload, harmless, calls // 2)
    assert not workload.errors, workload.first_error
    await back_to(baseline, stage)
    memory.append(stage.memory())

    await suffer(stage, workload, deadly, calls // 2)
    assert workload.errors or not deadly
    await back_to(baseline, stage)
    memory.append(stage.memory())

    await workload.audit()
    print(f"{len(harmless + deadly)} faults, {workload.ended.total():,} calls: {dict(workload.ended)}")
    print(f"errors: {dict(workload.errors)}\nMiB at the start, halfway and the end: {memory}")


@pytest.mark.parametrize(
    ("error", "recorded"),
    [(None, []), (None, ["call-0"] * 2), (kt.CallLost(), ["call-0"] * 2), (kt.Overloaded(), ["call-0"])],
)
async def test_the_audit_notices_a_wrong_number_of_runs(error, recorded):
    async def runs():
        yield recorded

    workload = Workload(types.SimpleNamespace(runs=runs), None, None)
    workload._end("call-0", error)
    with pytest.raises(AssertionError, match=f"ran {len(recorded)} times"):
        await workload.audit()
