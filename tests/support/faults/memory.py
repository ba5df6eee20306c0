"""A bound on a process's peak memory."""

import contextlib
import re
from pathlib import Path

import psutil

MIB = 1024**2


def _peak(pid):
    if not psutil.LINUX:  # no other kernel lets the peak be reset
        return psutil.Process(pid).memory_info().rss
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@contextlib.contextmanager
def growing_at_most(mib, *pids):
    for pid in pids if psutil.LINUX else ():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = {pid: _peak(pid) for pid in pids}
    yield
    grown = [(_peak(pid) - before[pid]) // MIB for pid in pids]
    assert max(grown) <= mib, f"the processes grew by {grown} MiB"
