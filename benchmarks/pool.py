"""From saving a new function to its first result on a warm pool, and what many versions leave behind."""

import argparse
import asyncio
import importlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import aiokt as kt
from benchmarks import project
from benchmarks.loads import expect

_SETTLE = 1.0  # as between a person's edits


async def _measure(root: Path, versions: int) -> None:
    async with kt.testing.gateway():
        pool = await kt.pool("bench").to_async(kt.Compute(cpus=1))
        worker = psutil.Process(await pool.fn(os.getppid)())
        taken = []
        for version in range(versions):
            await asyncio.sleep(_SETTLE)
            (root / f"new_{version}.py").write_text(f"def answer():\n    return {version}\n")
            importlib.invalidate_caches()
            start = time.perf_counter()
            expect(await pool.fn(importlib.import_module(f"new_{version}").answer)(), version)
            taken.append(time.perf_counter() - start)
        await asyncio.sleep(_SETTLE)
        processes = [worker, *worker.children(recursive=True)]
        memory = sum(each.memory_info().rss for each in processes) >> 20
    print(f"A new function's first result: {statistics.median(taken):.3f} s, at worst {max(taken):.3f} s")
    print(f"After {versions} versions: {len(processes)} processes, {memory} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, default=20)
    parser.add_argument("--files", type=int, default=100, help="in the project")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        project.create(root := Path(scratch, "project"))
        project.grow(root, options.files)
        sys.path.insert(0, str(root))
        asyncio.run(_measure(root, options.versions))


if __name__ == "__main__":
    main()
