"""Runs the systems in turn, each alone and afresh for every repeat, and meters their processes."""

import compileall
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from aiokt._client.connection.local import stop_gateway
from aiokt.wire.host.servers import log_tail
from benchmarks import project
from benchmarks.driver import ROW_TIMEOUT
from benchmarks.rows import CLUSTER_SYSTEMS, ROWS, SYSTEMS, Scale

_REPOSITORY = Path(__file__).parent.parent


def run(pythons: dict[str, str], rows: list[str], scale: Scale, repeats: int, env: dict[str, str]) -> Any:
    """`pythons` has each system's interpreter. Gives the samples and the errors, by row and system."""
    results: dict[str, Any] = {"samples": {}, "errors": {}, "versions": {}}
    for package in "aiokt", "gateway", "pod_server":  # as installing them would
        compileall.compile_dir(_REPOSITORY / package, quiet=1)
    names = list(pythons)
    for repeat in range(repeats):
        turn = repeat % len(names)  # so that drift in the machine's speed favours nobody
        for system in names[turn:] + names[:turn]:
            wanted = [row for row in rows if system in ROWS[row].systems]
            for message in _drive(system, pythons[system], wanted, scale, env):
                _note(results, system, message)
                if "row" in message:
                    outcome = message.get("error") or f"{message['figures']['value']:.4g}"
                    print(f"[{repeat + 1}/{repeats}] {system} {message['row']}: {outcome}", file=sys.stderr)
    return results


def _note(results: dict[str, Any], system: str, message: dict[str, Any]) -> None:
    if "version" in message:
        results["versions"][system] = message["version"]
    elif "error" in message:
        results["errors"].setdefault(message["row"], {})[system] = message["error"]
    else:
        results["samples"].setdefault(message["row"], {}).setdefault(system, []).append(message["figures"])


def _drive(
    system: str, python: str, rows: list[str], scale: Scale, env: dict[str, str]
) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        scratch, unanswered = Path(directory), list(rows)
        project.create(scratch / "project")
        plan = {"driver": SYSTEMS[system].driver, "project": str(scratch / "project"), "rows": rows}
        with _driver(python, scratch, env) as (driver, lines), contextlib.suppress(OSError):
            for message in map(json.loads, lines):
                answer: dict[str, Any] = {}
                if "plan" in message:
                    answer = {**plan, "scale": asdict(scale)}
                elif "usage" in message:
                    answer = {} if system in CLUSTER_SYSTEMS else _usage(driver.pid, **message["usage"])
                else:
                    unanswered = [row for row in unanswered if row != message.get("row")]
                    yield message
                print(json.dumps(answer), file=lines, flush=True)
        if unanswered:
            print(log_tail(scratch / "driver.log"), file=sys.stderr)
        for row in unanswered:
            yield {"row": row, "error": "the driver ended early"}


@contextlib.contextmanager
def _driver(python: str, scratch: Path, env: dict[str, str]) -> Iterator[tuple[psutil.Popen, Any]]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("AIOKT_", "KT_"))}
    own = {
        "AIOKT_HOME": str(scratch / "home"),
        "RAY_TMPDIR": str(scratch),
        "PYTHONPATH": f"{scratch / 'project'}{os.pathsep}{_REPOSITORY}",
    }
    ours, theirs = socket.socketpair()
    with theirs, (scratch / "driver.log").open("wb") as log:
        driver = psutil.Popen(
            [python, "-m", "benchmarks.driver", str(theirs.fileno())],
            env=inherited | own | env,
            cwd=scratch / "project",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
        )
    ours.settimeout(ROW_TIMEOUT + 60)
    try:
        with ours, ours.makefile("rw") as lines:
            yield driver, lines
    finally:
        family = _family([driver.pid])
        for process in psutil.wait_procs(family, timeout=10)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        stop_gateway(scratch / "home")


def _family(roots: list[int]) -> list[psutil.Process]:
    members = set()
    for pid in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            members |= {psutil.Process(pid), *psutil.Process(pid).children(recursive=True)}
    return list(members)


def _usage(driver: int, daemons: list[int], pss: bool) -> dict[str, float]:
    """The caller's own process counts. Children that have exited, such as wrk, do not."""
    usage = {"cpu_seconds": 0.0, "rss_mb": 0.0, "pss_mb": 0.0}
    for process in _family([driver, *daemons]):
        with contextlib.suppress(psutil.NoSuchProcess):
            usage["cpu_seconds"] += sum(process.cpu_times()[:2])
            usage["rss_mb"] += process.memory_info().rss / 1e6
            if pss:  # too slow to read inside a timed row
                usage["pss_mb"] += process.memory_full_info().pss / 1e6
    return usage
