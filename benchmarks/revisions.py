"""Calls or jobs a second of this checkout, as a ratio to an earlier commit's.

Both run at once, and take turns in short bursts, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

_REPOSITORY = Path(__file__).parent.parent
_PACKAGES = "aiokt", "gateway", "pod_server"
_IN_FLIGHT, _EACH = 100, 40
_JOBS = 2000
_ROWS = "async_echo", "sync_echo", "alone", "jobs"

_CALLER = f"""
import asyncio, sys, time
import aiokt as kt

async def async_echo(value):
    return value

def sync_echo(value):
    return value

async def in_turn(remote):
    for number in range({_EACH}):
        assert await remote(number) == number

async def calls(remote):
    await asyncio.gather(*(in_turn(remote) for _ in range({_IN_FLIGHT})))
    return {_IN_FLIGHT * _EACH}

async def alone(remote):
    for _ in range(5):
        await in_turn(remote)
    return {5 * _EACH}

async def job(remote, number):
    assert await (await remote.spawn(number)).result() == number

async def jobs(remote):
    await asyncio.gather(*(job(remote, number) for number in range({_JOBS})))
    return {_JOBS}

async def main():
    async with kt.testing.gateway():
        first, second = [await kt.fn(f).to_async(kt.Compute()) for f in (async_echo, sync_echo)]
        rows = {{"async_echo": (calls, first), "sync_echo": (calls, second)}}
        rows |= {{"alone": (alone, first), "jobs": (jobs, first)}}
        while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
            burst, remote = rows[name]
            began = time.perf_counter()
            print(await burst(remote) / (time.perf_counter() - began), flush=True)

if __name__ == "__main__":
    asyncio.run(main())
"""


@contextlib.contextmanager
def _caller(source: Path, project: Path) -> Iterator[subprocess.Popen[str]]:
    path = os.pathsep.join(map(str, [source, source / "gateway", source / "pod_server"]))
    command, env = [sys.executable, "caller.py"], os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(
        command, cwd=project, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield process


def _burst(caller: subprocess.Popen[str], target: str) -> float:
    assert caller.stdin and caller.stdout
    print(target, file=caller.stdin, flush=True)
    return float(caller.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.revisions", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=_ROWS[:2])
    parser.add_argument("--turns", type=int, default=60)
    options = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", options.commit, *_PACKAGES], cwd=_REPOSITORY)
    with tempfile.TemporaryDirectory() as scratch:
        source, project = Path(scratch, "source"), Path(scratch, "project")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(source, filter="data")
        project.mkdir()
        (project / "caller.py").write_text(_CALLER)
        with _caller(source, project) as earlier, _caller(_REPOSITORY.absolute(), project) as present:
            for target in options.rows:
                pairs = [(_burst(earlier, target), _burst(present, target)) for _ in range(options.turns + 1)]
                low, ratio, high = statistics.quantiles(now / before for before, now in pairs[1:])
                before, now = map(statistics.median, zip(*pairs[1:], strict=True))
                print(
                    f"{target}: {ratio:.3f}x (quartiles {low:.2f}, {high:.2f}); {before:.0f} to {now:.0f}/s"
                )


if __name__ == "__main__":
    main()
