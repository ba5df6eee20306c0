"""A service that tells what its worker sees."""

import importlib
import os
from pathlib import Path

import aiokt as kt

SCRATCH = kt.Volume("contract-scratch", size="100Mi")


class Inspector:
    def variables(self, *names):
        return [os.environ.get(name) for name in names]

    def read(self, path):
        return Path(path).read_text()

    def attribute(self, module, name):
        return getattr(importlib.import_module(module), name)

    def secret_file(self, secret, name):
        path = kt.Secret(secret).path / name
        return path.read_bytes(), bool(path.stat().st_mode & 0o222) and os.access(path, os.W_OK)

    def write_scratch(self, name, text):
        (SCRATCH.path / name).write_text(text)

    def read_volume(self, volume, name):
        return (kt.Volume(volume).path / name).read_text()


def deploy(name, **options):
    return kt.cls(Inspector, name=name).to(kt.Compute(cpus="10m", **options))
