"""Targets for real frameworks. Each imports its own, so that the module loads without any."""

import os
import subprocess
import sys

import aiokt as kt

LIBRARIES = kt.Volume("gang-libraries", size="2Gi")


def install(requirement):
    """Once for all the pods that mount the volume."""
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", requirement]
    env = {**os.environ, "TMPDIR": str(LIBRARIES.path)}  # so that pip moves the files, and does not copy them
    subprocess.run([*command, "--target", LIBRARIES.path / "site"], env=env, check=True)


class Torch:
    def __init__(self, from_volume=False, fails_on=None):
        if from_volume:
            sys.path.append(str(LIBRARIES.path / "site"))
        if kt.context().rank == fails_on:
            raise KeyError("no such dataset")
        import torch.distributed

        torch.distributed.init_process_group("gloo")

    def launch(self):
        import torch

        names = "GROUP_RANK", "ROLE_RANK", "ROLE_NAME"
        return torch.distributed.is_torchelastic_launched(), *map(os.environ.get, names)

    def all_reduce(self, raises_on=None, exits_on=None):
        import torch

        rank = torch.distributed.get_rank()
        if rank == raises_on:
            raise ValueError("bad shard")
        if rank == exits_on:
            os._exit(3)
        total = torch.tensor(rank + 1)
        torch.distributed.all_reduce(total)
        return total.item()


class Jax:
    def __init__(self):
        import jax

        jax.distributed.initialize(
            num_processes=int(os.environ["JAX_NUM_PROCESSES"]), process_id=int(os.environ["JAX_PROCESS_ID"])
        )

    def all_gather(self):
        import jax
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(jax.numpy.array(jax.process_index() + 1)).tolist()


class TensorFlow:
    def __init__(self):
        import tensorflow as tf

        self.strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def all_reduce(self):
        import tensorflow as tf

        def total():
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.constant(kt.context().rank + 1.0))

        return float(self.strategy.run(total))
