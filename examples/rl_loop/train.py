"""Learn to walk down a corridor, with REINFORCE and rollouts on autoscaled replicas.

    python train.py [ROUNDS]

Each round, the trainer pushes its weights to every rollout worker, plays some episodes, and learns from them.
Replicas may come and go meanwhile. One that starts later is given the weights before it takes a call, and an
episode whose worker dies is played again from its start.
"""

import asyncio
import itertools
import math
import random
import sys
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiokt as kt

LENGTH = 5  # of the corridor. The reward is at its right end
STEP_LIMIT = 12
EPISODES = 8  # in each round
LEARNING_RATE = 2.0


@dataclass
class Step:
    position: int
    move: int  # -1 or 1
    reward: float
    done: bool
    weights_version: int
    replica: str


def chance_of_right(weight: float) -> float:
    return 1 / (1 + math.exp(-weight))


class Rollouts:
    """Sessions share workers, so an episode's state is kept under its own key."""

    def __init__(self) -> None:
        self.version, self.weights = 0, [0.0] * LENGTH
        self.positions: dict[str, int] = {}

    async def set_weights(self, version: int, weights: list[float]) -> None:
        self.version, self.weights = version, weights

    async def begin(self, episode: str) -> None:
        self.positions[episode] = 0

    async def step(self, episode: str) -> Step:
        await asyncio.sleep(0.01)  # stands in for a simulator
        position = self.positions[episode]
        move = 1 if random.random() < chance_of_right(self.weights[position]) else -1
        self.positions[episode] = max(0, position + move)
        done = position + move == LENGTH
        return Step(position, move, float(done), done, self.version, kt.context().replica)

    async def end(self, episode: str) -> None:
        del self.positions[episode]


async def play(rollouts: kt.Cls) -> list[Step]:
    while True:
        key, steps = uuid.uuid4().hex, []
        try:
            async with rollouts.session() as episode:
                await episode.begin(key)
                while len(steps) < STEP_LIMIT and not (steps and steps[-1].done):
                    steps.append(await episode.step(key))
                await episode.end(key)
                return steps
        except kt.SessionLost:
            print("an episode lost its worker, and starts again")


def learn(weights: list[float], episodes: list[list[Step]]) -> None:
    returns = [steps[-1].reward * 0.9 ** len(steps) for steps in episodes]
    baseline, before = sum(returns) / len(returns), list(weights)
    for steps, earned in zip(episodes, returns, strict=True):
        for step in steps:
            gradient = (step.move == 1) - chance_of_right(before[step.position])
            weights[step.position] += LEARNING_RATE * (earned - baseline) * gradient


async def train(rollouts: kt.Cls) -> AsyncIterator[tuple[int, list[list[Step]]]]:
    weights = [0.0] * LENGTH
    for version in itertools.count(1):
        # To set weights twice does no harm, so this may be retried if a replica dies in the middle of it.
        await rollouts.set_weights.options(replay=True, retries=5).broadcast(version, weights)
        episodes = await asyncio.gather(*(play(rollouts) for _ in range(EPISODES)))
        learn(weights, episodes)
        yield version, episodes


def compute() -> kt.Compute:
    return kt.Compute(cpus=0.1).autoscale(min_scale=1, max_scale=3, target=1, window="2s")


async def main(rounds: int) -> None:
    async with kt.cls(Rollouts).ephemeral(compute()) as rollouts:
        async for version, episodes in train(rollouts):
            length = sum(map(len, episodes)) / len(episodes)
            replicas = {steps[0].replica for steps in episodes}
            print(f"round {version}: {length:.1f} steps on average, on {len(replicas)} replicas")
            if version >= rounds:
                return


if __name__ == "__main__":
    if len(sys.argv) > 2 or not all(word.isdecimal() for word in sys.argv[1:]):
        sys.exit(__doc__)
    asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 40))
