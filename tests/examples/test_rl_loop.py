"""examples/rl_loop, while replicas are added and workers and pods are killed."""

import importlib
import itertools
import sys
from pathlib import Path

import pytest

import aiokt as kt

pytestmark = pytest.mark.anyio

MORTAL = '''
class Mortal(Rollouts):
    victim = None

    async def doom(self, victim):
        self.victim = victim

    async def step(self, episode):
        """Once it is doomed, it kills its worker or its pod in the middle of an episode."""
        import os
        if self.victim and self.positions[episode]:
            os.kill(os.getpid() if self.victim == "worker" else os.getppid(), 9)
            os._exit(1)
        return await super().step(episode)
'''


@pytest.fixture
def example(tmp_path, monkeypatch):
    source = (Path(__file__).parents[2] / "examples" / "rl_loop" / "train.py").read_text()
    (tmp_path / "rl_loop.py").write_text(source + MORTAL)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("rl_loop")
    del sys.modules["rl_loop"]


async def play_a_round(rounds):
    """Gives the replicas that it was played on."""
    version, episodes = await anext(rounds)
    for steps in episodes:
        assert {step.weights_version for step in steps} == {version}
        assert len({step.replica for step in steps}) == 1
        assert steps[0].position == 0
        for step, following in itertools.pairwise(steps):
            assert following.position == max(0, step.position + step.move)
    return {steps[0].replica for steps in episodes}


async def test_no_episode_sees_stale_weights_or_the_state_of_another(example, capsys):
    async with kt.testing.gateway():
        async with kt.cls(example.Mortal).ephemeral(example.compute()) as rollouts:
            rounds = example.train(rollouts)
            while len(await play_a_round(rounds)) == 1:
                pass
            # All die, so the round can only end on workers that began after its broadcast.
            for victim in "worker", "pod":
                await rollouts.doom.broadcast(victim)
                await play_a_round(rounds)
                assert "lost its worker" in capsys.readouterr().out
            await rounds.aclose()

        await example.main(2)
        assert "round 2: " in capsys.readouterr().out
