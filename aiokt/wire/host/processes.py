"""Processes that need not be our children: telling them from later owners of their pid, and ending them."""

import asyncio
import contextlib
import errno
import functools
import os
import select
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_GLANCE = 0.05  # between looks, on a system that cannot report an exit
_KILL_TIMEOUT = 10.0


@dataclass(frozen=True)
class Process:
    pid: int
    birth: str | None  # None: it had exited by the time it was looked at

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(pid, _birth(pid))

    def alive(self) -> bool:
        return self.birth is not None and _birth(self.pid) == self.birth

    def signal(self, number: int) -> None:
        if self.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self, timeout: float) -> bool:
        """Block until it has exited, and say whether it has."""
        deadline = time.monotonic() + timeout
        with _exit_notice(self.pid) as notice, selectors.DefaultSelector() as selector:
            if notice is not None:
                selector.register(notice, selectors.EVENT_READ)
                return not self.alive() or bool(selector.select(timeout))
            while self.alive() and time.monotonic() < deadline:
                time.sleep(_GLANCE)
        return not self.alive()

    async def exited(self) -> None:
        loop, noticed = asyncio.get_running_loop(), asyncio.Event()
        with _exit_notice(self.pid) as notice:
            if notice is None:
                while await asyncio.to_thread(self.alive):  # noqa: ASYNC110
                    await asyncio.sleep(_GLANCE)
            elif await asyncio.to_thread(self.alive):
                loop.add_reader(notice, noticed.set)
                try:
                    await noticed.wait()
                finally:
                    loop.remove_reader(notice)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.wait(_KILL_TIMEOUT)

    def kill_session(self) -> None:
        """Kill whatever is left of the session that it led. Only for a process that lived a moment ago:
        once a session is empty, its number may go to a stranger."""
        deadline = time.monotonic() + _KILL_TIMEOUT
        while (members := _session(self.pid)) and time.monotonic() < deadline:
            for member in members:
                member.signal(signal.SIGKILL)
            for member in members:
                member.wait(deadline - time.monotonic())


def _session(leader: int) -> list[Process]:
    members = []
    for pid in _pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                members.append(Process.of(pid))
    return [member for member in members if member.birth is not None]


if sys.platform == "linux":

    def _pids() -> list[int]:
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]

    def _birth(pid: int) -> str | None:
        try:
            state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except (OSError, ValueError):
            return None
        # A main thread is a zombie while the others, and so the process's files, are still going.
        threads, started = int(fields[16]), int(fields[18])
        return None if state in b"ZX" and threads <= 1 else f"{_boot()}:{started}"

    @functools.cache
    def _boot() -> str:
        try:
            return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        except OSError:
            return ""

    def _watch(pid: int, cleanup: contextlib.ExitStack) -> int:
        if not hasattr(os, "pidfd_open"):
            raise OSError(errno.ENOSYS, "this Python was built without pidfd_open")
        descriptor = os.pidfd_open(pid)
        cleanup.callback(os.close, descriptor)
        return descriptor

else:

    def _ps(*arguments: str) -> list[str]:
        fixed = {"LC_ALL": "C", "TZ": "UTC"}
        answer = subprocess.run(["/bin/ps", *arguments], env=fixed, capture_output=True, text=True)
        return answer.stdout.split()

    def _pids() -> list[int]:
        return [int(word) for word in _ps("-A", "-o", "pid=")]

    def _birth(pid: int) -> str | None:
        state, *started = _ps("-o", "state=", "-o", "lstart=", "-p", str(pid)) or ["Z"]
        return None if state.startswith("Z") else " ".join(started)

    def _watch(pid: int, cleanup: contextlib.ExitStack) -> int:
        queue = cleanup.enter_context(contextlib.closing(select.kqueue()))
        queue.control([select.kevent(pid, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_EXIT)], 0)
        return queue.fileno()


@contextlib.contextmanager
def _exit_notice(pid: int) -> Iterator[int | None]:
    """A descriptor that turns readable when `pid` exits; None if it has, or the system offers none."""
    with contextlib.ExitStack() as cleanup:
        try:
            notice = _watch(pid, cleanup)
        except OSError:
            notice = None
        yield notice
