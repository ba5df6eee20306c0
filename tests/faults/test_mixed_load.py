"""Faults in a seeded order, under mixed work. `--faults` and `--calls` make the run longer."""

import asyncio
import contextlib
import random
import time
import types

import httpx
import psutil
import pytest

import aiokt as kt
from support.faults.stage import ClusterStage, LocalStage
from support.faults.workload import HANG, Workload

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


def shuffled(kinds, count, chance):
    """Whole decks, so that every kind comes up."""
    decks = (chance.sample(kinds, len(kinds)) for _ in range(count // len(kinds) + 1))
    return [kind for deck in decks for kind in deck][:count]


async def suffer(stage, workload, faults, calls):
    start = workload.ended.total()
    async with workload.running():
        for number, fault in enumerate(faults):
            await workload.until_ended(start + calls * number // len(faults))
            await workload.until_ended(workload.ended.total() + 100)
            print(f"{time.strftime('%X')} {fault} after {workload.ended.total():,} calls")
            async with asyncio.timeout(2 * HANG):
                await getattr(stage, fault)()
                await stage.settled()
        await workload.until_ended(max(start + calls, workload.ended.total() + 100))


async def back_to(baseline, stage):
    grown = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(45):  # a lost session lingers for 30 s
            while grown != {}:
                with contextlib.suppress(psutil.Error, FileNotFoundError, httpx.HTTPError):  # one is leaving
                    held = await stage.holdings()
                    grown = {
                        name: (baseline[name], now) for name, now in held.items() if now > baseline[name]
                    }
                await asyncio.sleep(0.1)
    assert grown == {}


@pytest.mark.timeout(0)  # every wait has its own limit
async def test_nothing_is_lost_or_run_twice(stage, request):
    faults, calls = request.config.getoption("--faults"), request.config.getoption("--calls")
    harmless, deadly = (
        shuffled(kinds, len(kinds) if faults is None else faults // 2, stage.random)
        for kinds in (stage.harmless, stage.deadly)
    )
    workload = Workload(stage.subject, stage.gang, random.Random(stage.random.random()))
    await stage.settled()
    await stage.gang.relay("", stage.subject, "")  # so that every rank has a session in the baseline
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
