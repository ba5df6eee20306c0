"""The last release, taken from this repository's history, and a client of it in a process of its own."""

import asyncio
import contextlib
import io
import itertools
import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import aiokt as kt

COMMIT = "8e70847"

_CLIENT = """
import asyncio, json, sys
import aiokt as kt, fault_informant

assert kt.__file__.startswith(sys.argv[1]), kt.__file__

async def service(name):
    return await kt.Cls.from_name_async(name)

async def answer(number, expression):
    try:
        scope = {}
        exec(f"async def run(): return {expression}", globals(), scope)
        reply = [number, await scope["run"](), None]
    except Exception as error:
        reply = [number, str(error), type(error).__name__]
    print(json.dumps(reply, default=repr), file=replies, flush=True)

async def main():
    async with asyncio.TaskGroup() as tasks:
        while line := await asyncio.to_thread(sys.stdin.readline):
            tasks.create_task(answer(*json.loads(line)))

replies, sys.stdout = sys.stdout, sys.stderr
asyncio.run(main())
"""


def _write_metadata(directory):
    """Its `kt install` reads there what the gateway needs, and would otherwise find this release's list."""
    needs = tomllib.loads((directory / "pyproject.toml").read_text())["project"]["dependencies"]
    (info := directory / "aiokt-0.1.0.dist-info").mkdir()
    lines = "Metadata-Version: 2.1", "Name: aiokt", "Version: 0.1.0", *(f"Requires-Dist: {n}" for n in needs)
    (info / "METADATA").write_text("\n".join(lines))


class LastRelease:
    def __init__(self, directory):
        root = Path(__file__).parents[3]
        paths = "aiokt", "gateway", "pod_server", "pyproject.toml"
        if subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=root, capture_output=True).returncode:
            pytest.skip(f"this checkout's history lacks {COMMIT}; `git fetch --unshallow` brings it")
        archive = subprocess.check_output(["git", "archive", "--format=zip", "-0", COMMIT, *paths], cwd=root)
        zipfile.ZipFile(io.BytesIO(archive)).extractall(directory)
        _write_metadata(directory)
        self.directory = directory
        self._path = os.pathsep.join(map(str, [directory, directory / "gateway", directory / "pod_server"]))

    def _environment(self, environment):
        """It may write bytecode, or each of its processes would compile it anew."""
        return {**environment, "PYTHONPATH": self._path, "PYTHONDONTWRITEBYTECODE": ""}

    def kt(self, environment, *words):
        command = [sys.executable, "-P", "-m", "aiokt.cli", *words]
        subprocess.run(command, env=self._environment(environment), stdin=subprocess.DEVNULL, check=True)

    @contextlib.asynccontextmanager
    async def client(self, project):
        """Gives a function that has the client work out an expression, which may await."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", _CLIENT, str(self.directory)),
            cwd=project,
            env=self._environment(os.environ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        numbers, replies, reading = itertools.count(), {}, asyncio.Lock()

        async def evaluate(expression):
            process.stdin.write(json.dumps([number := next(numbers), expression]).encode() + b"\n")
            async with reading:
                while number not in replies:
                    of, *reply = json.loads(await process.stdout.readline())
                    replies[of] = reply
            value, error = replies.pop(number)
            if error is not None:
                raise getattr(kt, error, AssertionError)(value)
            return value

        try:
            yield evaluate
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
