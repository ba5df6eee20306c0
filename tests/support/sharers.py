"""A service that takes, makes and passes on refs. It needs no library, so that it runs in any pod."""

import hashlib
import os
import random
import tempfile
from pathlib import Path

import aiokt as kt


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Sharer:
    def __init__(self, given=b""):
        self.kept = digest(given)

    def digest(self, data, *, also=b""):
        return digest(data + also)

    async def digest_async(self, data):
        return digest(data)

    def echo(self, value):
        return value

    def where(self, value):
        return kt.context().replica

    def make(self, size, seed=0):
        return noise(size, seed)

    def make_zeros(self, size):
        return bytes(size)

    def make_ref(self, size, seed=0, ttl=None):
        return kt.ref(noise(size, seed), ttl)

    async def digest_nested(self, refs):
        return [digest(await each.get_async()) for each in refs]

    def keep(self, data):
        self.kept = digest(data)

    def get_kept(self):
        return self.kept

    def add_one(self, array):
        array += 1
        return int(array.sum())

    def backing_files(self, array):
        """The files that this process has mapped for it."""
        start = array.ctypes.data
        with open("/proc/self/maps") as maps:
            rows = [line.split() for line in maps]
        return [row[-1] for row in rows if start <= int(row[0].partition("-")[0], 16) < start + array.nbytes]

    def read_file(self, path):
        with open(path, "rb") as file:
            return file.read()

    def put_files(self, key, files, **options):
        with tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            kt.put(key, folder, contents=True, **options)

    def digest_files(self, key):
        with tempfile.TemporaryDirectory() as folder:
            kt.get(key, folder, contents=True)
            return {path.name: digest(path.read_bytes()) for path in Path(folder).iterdir()}

    def crash(self):
        os._exit(1)
