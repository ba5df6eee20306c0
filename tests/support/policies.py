"""A target whose workers each have weights and a count of their own."""

import os
import time
import zlib
from pathlib import Path

import aiokt as kt


def wait_for(flag):
    while not Path(flag).exists():
        time.sleep(0.02)


class Policy:
    def __init__(self, flags=None):
        """It cannot start while the folder `flags` holds "broken", and waits while that holds "slow"."""
        if flags and Path(flags, "broken").exists():
            raise RuntimeError("it is broken")
        while flags and Path(flags, "slow").exists():
            time.sleep(0.02)
        self.version, self.checksum, self.sets, self.steps = 0, 0, 0, 0

    def set(self, version, weights=b""):
        if version < 0:
            raise ValueError("no such version")
        self.version, self.checksum, self.sets = version, zlib.crc32(weights), self.sets + 1
        return version

    def get(self):
        return self.version, self.checksum

    def count_sets(self):
        return self.sets

    def step(self):
        self.steps += 1
        return kt.context().replica, os.getpid(), self.steps

    async def block(self, flag):
        wait_for(flag)

    def wait(self, flag):
        wait_for(flag)

    def crash(self):
        os._exit(1)

    def pass_on_a_crash(self):
        raise kt.WorkerCrashed("another service's worker died")


class Renamed(Policy):
    set = None


class Stricter(Policy):
    def set(self, version, weights, more):
        pass
