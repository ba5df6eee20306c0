"""PyTorch DDP on two pods of two processes. Run `python train.py`, and kill a pod while it trains.

The loss streams back at every step. After a fault, the run goes on from its checkpoint on a volume.
"""

import argparse
import asyncio
import os
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import aiokt as kt

CHECKPOINTS = kt.Volume("ddp-checkpoints", size="100Mi")
CHECKPOINT_EVERY = 10
BATCH = 64
PAUSE = 0.1  # after each step: this model is too small to leave time to kill a pod


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


def take_step(model, optimizer, step, rank=0, world_size=1):
    """A step's batch follows from its number, so a resumed run sees the same data."""
    batch = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    inputs = batch[rank::world_size]
    loss = torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(dim=1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


class Trainer:
    def __init__(self):
        torch.set_num_threads(1)
        dist.init_process_group("gloo")
        self.model, self.optimizer = make_model()
        self.parallel = DistributedDataParallel(self.model)

    def train(self, run, steps):
        rank, world_size = dist.get_rank(), dist.get_world_size()
        path = CHECKPOINTS.path / f"{run}.pt"
        for step in range(self._restore(path), steps):
            loss = take_step(self.parallel, self.optimizer, step, rank, world_size)
            dist.all_reduce(loss)
            time.sleep(PAUSE)
            if rank == 0:
                if (step + 1) % CHECKPOINT_EVERY == 0 or step + 1 == steps:
                    self._save(path, step + 1)
                yield step, loss.item() / world_size

    def weights(self):
        return dict(self.model.state_dict())

    def _restore(self, path):
        saved = torch.load(path) if path.exists() else _snapshot(*make_model(), step=0)
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        return saved["step"]

    def _save(self, path, step):
        draft = path.with_suffix(".draft")
        torch.save(_snapshot(self.model, self.optimizer, step), draft)
        os.replace(draft, path)  # a pod may be killed at any moment


def _snapshot(model, optimizer, step):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}


async def follow(trainer, run, steps, attempts=5):
    for attempt in range(1, attempts + 1):
        try:
            async for _rank, (step, loss) in trainer.train(run, steps):
                print(f"step {step} loss {loss:.4f}", flush=True)
            return
        except kt.TransientError as error:
            if attempt == attempts:
                raise
            print(f"resuming after {type(error).__name__}: {error}", flush=True)


async def main(run, steps):
    image = kt.Image() if kt.config.backend == "local" else kt.Image().pip_install(["torch", "numpy"])
    compute = kt.Compute(cpus=1, image=image, volumes=[CHECKPOINTS])
    async with kt.cls(Trainer).ephemeral(compute.distribute("pytorch", workers=2, num_proc=2)) as trainer:
        await follow(trainer, run, steps)
        ranks = await trainer.weights()

    alone, optimizer = make_model()
    for step in range(steps):
        take_step(alone, optimizer, step)
    for weights in ranks:
        torch.testing.assert_close(weights, dict(alone.state_dict()), atol=1e-4, rtol=0)
    print(f"the weights of all {len(ranks)} ranks match a single process's")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default=os.urandom(4).hex(), help="name an earlier run to go on with it")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    torch.set_num_threads(1)
    asyncio.run(main(options.run, options.steps))
