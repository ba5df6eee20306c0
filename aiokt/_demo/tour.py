"""The steps of the demo. They use nothing but the public interface."""

import asyncio
import collections
import importlib
import importlib.resources
import re
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiokt as kt

_SMALL_CALLS = 5000


class Tour:
    def __init__(self, project: Path, say: Callable[[str, str], None]) -> None:
        self._say = say
        self._steps = 0
        self._file = project / "analysis.py"
        project.mkdir()
        self._file.write_bytes((importlib.resources.files(__package__) / "analysis.py").read_bytes())
        sys.path.insert(0, str(project))
        self._analyse = importlib.import_module("analysis").analyse
        self._sources = {
            path.name: path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        }

    async def run(self) -> None:
        self._step(
            "Deploy a function on two replicas, behind a gateway on this machine",
            "remote = await kt.fn(analyse).to_async(kt.Compute(cpus=1, replicas=2))",
        )
        remote = await self._deploy()
        self._step(
            "Find the most tangled functions in Python's standard library",
            "await asyncio.gather(*(remote(name, source) for name, source in files))",
        )
        worst = await self._survey(remote, "branches")
        await self._show_speed(remote)
        self._step("See what it prints, as it prints it", f"await remote({worst!r}, source, verbose=True)")
        await remote(worst, self._sources[worst], verbose=True)
        await self._show_error(remote)
        self._step(
            "Edit analysis.py and deploy again, into the same replicas",
            "- MEASURE = branches",
            "+ MEASURE = lines",
        )
        self._file.write_text(self._file.read_text().replace("MEASURE = branches", "MEASURE = lines"))
        await self._survey(await self._deploy(), "lines")
        self._step("Clean up", "await remote.teardown()")
        await remote.teardown()

    async def _deploy(self) -> Any:
        started = time.perf_counter()
        # The time to live ends the service, and then its gateway, even if this process is killed.
        compute = kt.Compute(cpus=1, replicas=2, inactivity_ttl="5m")
        remote = await kt.fn(self._analyse).to_async(compute, stream_logs=False)
        self._result(f"Ready in {time.perf_counter() - started:.2f} s at {remote.endpoint()}")
        return remote

    async def _survey(self, remote: Any, unit: str) -> str:
        """Gives the name of the file with the highest score."""
        started = time.perf_counter()
        findings = await asyncio.gather(*(remote(name, source) for name, source in self._sources.items()))
        seconds = time.perf_counter() - started
        lines = sum(source.count(b"\n") for source in self._sources.values())
        shares = collections.Counter(finding.replica for finding in findings)
        self._result(f"{len(findings)} files, {lines:,} lines, in {seconds:.2f} s")
        self._result(", ".join(f"{files} on {replica}" for replica, files in sorted(shares.items())))
        findings.sort(key=lambda finding: finding.score, reverse=True)
        for finding in findings[:3]:
            self._result(f"{finding.score:>5} {unit}  {finding.function}() in {finding.file}")
        return str(findings[0].file)

    async def _show_speed(self, remote: Any) -> None:
        self._step(
            "Make many small calls at once",
            f'await asyncio.gather(*(remote("tiny.py", b"x = 1") for _ in range({_SMALL_CALLS})))',
        )
        started = time.perf_counter()
        await asyncio.gather(*(remote("tiny.py", b"x = 1") for _ in range(_SMALL_CALLS)))
        self._result(f"{_SMALL_CALLS / (time.perf_counter() - started):,.0f} calls a second")

    async def _show_error(self, remote: Any) -> None:
        self._step("Catch a remote error as its own class", 'await remote("broken.py", b"def oops(:")')
        try:
            await remote("broken.py", b"def oops(:")
        except SyntaxError as error:
            where = re.search(r'analysis\.py", (line .*)', vars(error)["remote_traceback"])
            self._result(f"SyntaxError: {error}")
            self._result(f"raised on {vars(error)['pod_name']}, from analysis.py, {where and where[1]}")

    def _step(self, title: str, *code: str) -> None:
        self._steps += 1
        self._say(f"\n{self._steps}. {title}", "bold")
        for line in code:
            self._say(f"   {line}", "cyan")

    def _result(self, line: str) -> None:
        self._say(f"   {line}", "")
