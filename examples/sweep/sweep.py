"""Try several learning rates on one dataset, and bring the checkpoints back.

    python sweep.py DESTINATION

The dataset is put once and mounted, so it is on each replica's disk, and no call carries it. Each trial puts
its checkpoint under a key of its own, where it outlives the replicas.
"""

import asyncio
import csv
import json
import random
import sys
import tempfile
from pathlib import Path

import aiokt as kt

DATASET, CHECKPOINTS = "sweep/dataset", "sweep/checkpoints"
RATES = (0.0001, 0.001, 0.01, 0.1)
EPOCHS = 20


class Trainer:
    def __init__(self) -> None:
        with open("dataset/points.csv", newline="") as file:
            self.points = [(float(x), float(y)) for x, y in csv.reader(file)]

    def train(self, rate: float) -> float:
        """Fit a line, and give its mean squared error."""
        slope = intercept = 0.0
        for _ in range(EPOCHS):
            for x, y in self.points:
                error = slope * x + intercept - y
                slope, intercept = slope - rate * error * x, intercept - rate * error
        loss = sum((slope * x + intercept - y) ** 2 for x, y in self.points) / len(self.points)
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = Path(folder, "checkpoint.json")
            checkpoint.write_text(json.dumps({"slope": slope, "intercept": intercept, "loss": loss}))
            kt.put(f"{CHECKPOINTS}/{rate}.json", src=checkpoint)
        return loss


def put_dataset() -> None:
    """Points near y = 3x + 1. They are the same each time, so a second run sends nothing."""
    noise = random.Random(0)
    points = [(x := noise.uniform(-1, 1), 3 * x + 1 + noise.gauss(0, 0.1)) for _ in range(500)]
    with tempfile.TemporaryDirectory() as folder:
        with open(Path(folder, "points.csv"), "w", newline="") as file:
            csv.writer(file).writerows(points)
        kt.put(DATASET, src=folder, contents=True)


async def main(destination: Path) -> None:
    await asyncio.to_thread(put_dataset)
    compute = kt.Compute(cpus=0.5, replicas=2, mounts={"dataset": DATASET}).serving(concurrency=1)
    async with kt.cls(Trainer).ephemeral(compute) as trainer:
        losses = await asyncio.gather(*map(trainer.train, RATES))
    await kt.get_async(CHECKPOINTS, dest=destination, contents=True)
    await kt.rm_async(CHECKPOINTS, recursive=True)
    for loss, rate in sorted(zip(losses, RATES, strict=True)):
        print(f"{loss:.4f} {destination / f'{rate}.json'}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(Path(sys.argv[1])))
