"""How much CPU, memory and GPU the pod's processes use."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from aiokt.wire.schema.status import Usage
from aiokt_pod import cgroup

_COMMAND_TIMEOUT = 4.0


class Meter:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._time = time.monotonic()

    def read(self, workers: list[int], gpus: str | None) -> Usage:
        """Blocks. `gpus` lists the pod's devices for nvidia-smi, is "" for all, and None for none."""
        roots = [os.getpid(), *workers]
        processes = list(_from_proc(roots) if os.path.exists("/proc/self/stat") else _from_ps(roots))
        seconds, now = sum(used for used, _ in processes), time.monotonic()
        cores = max(0.0, seconds - self._seconds) / (now - self._time)
        self._seconds, self._time = seconds, now
        memory = sum(resident for _, resident in processes)
        return Usage(cores, memory, cgroup.memory_limit(), *_from_nvidia_smi(gpus))


def _from_proc(roots: list[int]) -> Iterator[tuple[float, int]]:
    ticks, page = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
    pending, seen = set(roots), set()
    while pending:
        seen.add(pid := pending.pop())
        with contextlib.suppress(OSError, IndexError):  # it has just ended
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            yield sum(map(int, fields[11:15])) / ticks, int(fields[21]) * page  # with reaped children's time
            for thread in os.listdir(f"/proc/{pid}/task"):
                pending |= (
                    set(map(int, Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split())) - seen
                )


def _from_ps(roots: list[int]) -> Iterator[tuple[float, int]]:
    for pid, group, clock, kibibytes in map(str.split, _lines_of("ps", "-axo", "pid=,pgid=,time=,rss=")):
        if int(pid) in roots or int(group) in roots[1:]:
            parts = reversed(clock.replace("-", ":").split(":"))
            seconds = sum(float(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
            yield seconds, int(kibibytes) * 1024


def _from_nvidia_smi(gpus: str | None) -> tuple[float | None, int | None]:
    if gpus is None or not shutil.which("nvidia-smi"):
        return None, None
    query = ["--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
    rows = [line.split(", ") for line in _lines_of("nvidia-smi", *query, *([f"--id={gpus}"] if gpus else []))]
    # A MIG device reports "[N/A]".
    busy = [int(row[0]) / 100 for row in rows if row[0].isdigit()]
    memory = [int(row[-1]) << 20 for row in rows if row[-1].isdigit()]
    return sum(busy) / len(busy) if busy else None, sum(memory) if memory else None


def _lines_of(*command: str) -> list[str]:
    try:
        return subprocess.check_output(command, text=True, timeout=_COMMAND_TIMEOUT).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
