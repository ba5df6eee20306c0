"""A service that tells what it finds in its directory."""

import hashlib
import os
from pathlib import Path

import aiokt as kt

AT_IMPORT = os.path.exists("model")


def seen(path):
    if path.is_dir():
        return {child.name: seen(child) for child in path.iterdir()}
    return path.read_text() if path.stat().st_size < 100 else hashlib.sha256(path.read_bytes()).hexdigest()


class Mounter:
    def look(self, path="model"):
        assert AT_IMPORT
        return seen(Path(path))

    def facts(self, path):
        return (status := os.stat(path)).st_mode & 0o777, status.st_ino, status.st_ctime_ns

    def spoil(self, path):
        os.chmod(path, 0o644)
        Path(path).write_text("spoilt")

    def put(self, key):
        kt.put(key, src=__file__, force=True)

    def remove(self, key, **options):
        kt.rm(key, **options)
