"""examples/rl_loop, while replicas are added and workers and pods are killed."""

import asyncio
import contextlib
import importlib
import itertools
import shutil
import sys
from pathlib import Path

import psutil
import pytest

import aiokt as kt
from support.faults.waiting import status_when

pytestmark = pytest.mark.anyio


@pytest.fixture
def example(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).parents[2] / "examples" / "rl_loop" / "train.py", tmp_path / "rl_loop.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("rl_loop")
    del sys.modules["rl_loop"]


def processes_of(replica):
    """Its pod server first."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            environment = process.environ()
            is_ours = environment.get("AIOKT_POD_DIR", "").startswith(str(kt.config.home))
            if is_ours and environment["POD_NAME"] == replica:
                return [process, *process.children()]
    raise AssertionError(f"{replica} has no process")


def check(version, steps):
    assert {step.weights_version for step in steps} == {version}
    assert len({step.replica for step in steps}) == 1
    assert steps[0].position == 0
    for step, following in itertools.pairwise(steps):
        assert following.position == max(0, step.position + step.move)


async def test_no_episode_sees_stale_weights_or_the_state_of_another(example, capsys):
    async def until_played_on(wanted):
        while not wanted(await rounds.get()):
            pass

    async def kill(replica, choose):
        """Again and again, if need be, until that is in the middle of an episode."""
        while "lost its worker" not in capsys.readouterr().out:
            await status_when(name, lambda s: any(r.name == replica and r.in_flight for r in s.replicas))
            for process in choose(await asyncio.to_thread(processes_of, replica)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            while not rounds.empty():
                rounds.get_nowait()
            await rounds.get()  # it may have begun before
            await until_played_on(lambda replicas: replica in replicas)

    async def train():
        async for version, episodes in example.train(rollouts):
            for steps in episodes:
                check(version, steps)
            rounds.put_nowait({steps[0].replica for steps in episodes})

    async with kt.testing.gateway(), asyncio.TaskGroup() as tasks:
        rollouts = await kt.cls(example.Rollouts).to_async(example.compute())
        name, rounds = rollouts.service_name, asyncio.Queue()
        training = tasks.create_task(train())
        [first] = await rounds.get()
        await until_played_on(lambda replicas: len(replicas) > 1)
        await kill(first, lambda processes: processes[1:])
        await kill(first, lambda processes: processes)
        training.cancel()
        await asyncio.wait([training])

        await example.main(2)
        assert "round 2: " in capsys.readouterr().out
