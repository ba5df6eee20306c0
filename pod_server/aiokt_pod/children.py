"""Child processes that lead a process group, and how they ended."""

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any

_OUTPUT_LIMIT = 8 * 1024 * 1024


class Child:
    """Not asyncio's Process: with uvloop that copies the server, and leaks descriptors into the child."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, **options)
        self.pid = self._process.pid
        self.exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        threading.Thread(target=self._wait, name=f"wait-{self.pid}", daemon=True).start()

    def _wait(self) -> None:
        code = self._process.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.exited.get_loop().call_soon_threadsafe(self.exited.set_result, code)

    def kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


async def run_shell(command: str, env: dict[str, str] | None, directory: str | None) -> tuple[int, str, str]:
    # Files, since a pipe stays open for as long as anything that the command left in the background.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        child = Child(["/bin/sh", "-c", command], env=env, cwd=directory, stdout=stdout, stderr=stderr)
        try:
            code = await asyncio.shield(child.exited)
        except asyncio.CancelledError:
            child.kill_group()
            raise
        return code, await asyncio.to_thread(_tail, stdout), await asyncio.to_thread(_tail, stderr)


def _tail(file: IO[bytes]) -> str:
    skipped = max(0, os.fstat(file.fileno()).st_size - _OUTPUT_LIMIT)
    text = os.pread(file.fileno(), _OUTPUT_LIMIT, skipped).decode(errors="replace")
    return f"[aiokt dropped the first {skipped} bytes]\n{text}" if skipped else text
