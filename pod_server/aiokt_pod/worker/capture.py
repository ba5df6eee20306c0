"""Sending what Python code prints to the server, tagged with the call that wrote it."""

import faulthandler
import io
import os
import select
import sys
from typing import Any

from aiokt._context import current
from aiokt_pod.worker.records import UNTAGGED, records


class _TaggingWriter(io.RawIOBase):
    """Holds nothing back, so a crash or a blocked loop loses nothing."""

    mode = "wb"

    def __init__(self, pipe: int, descriptor: int, name: str) -> None:
        self._pipe = pipe
        self._descriptor = descriptor
        self.name = name

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Stay open: a wrapper that the user puts around `sys.stdout.buffer` closes it when collected."""

    def write(self, data: Any) -> int:
        data = bytes(data)
        for record in records(getattr(current.get(), "number", UNTAGGED), data):
            while True:
                try:
                    os.write(self._pipe, record)
                    break
                except BlockingIOError:  # a child shares the pipe, and made it non-blocking
                    select.select([], [self._pipe], [])
        return len(data)


def capture_output() -> None:
    pipe = os.dup(1)  # our own, so that records never land in a file that the user points stdout at
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_TaggingWriter(pipe, *each), "utf-8", "backslashreplace", write_through=True)
        for each in ((1, "<stdout>"), (2, "<stderr>"))
    )
    # The C stack, which Python 3.14 adds, would push the user's frames out of a crash's last lines.
    no_c_stack = {"c_stack": False} if sys.version_info >= (3, 14) else {}
    faulthandler.enable(pipe, all_threads=False, **no_c_stack)
