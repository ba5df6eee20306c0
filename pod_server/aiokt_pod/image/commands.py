"""Running one command of an image step: its output streams, and nothing that it starts outlives it."""

import asyncio
import contextlib
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from aiokt.wire.errors import StartupError
from aiokt_pod.children import Child

_TAIL_LINES = 60
_LONGEST_LINE = 8192
_DRAIN_SECONDS = 2  # a process that left the group may hold the pipe open for ever


class _Lines(asyncio.Protocol):
    def __init__(self, output: Callable[[str], None]) -> None:
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self.closed = asyncio.Event()
        self._output = output
        self._rest = b""

    def data_received(self, data: bytes) -> None:
        *lines, self._rest = re.split(rb"[\r\n]", self._rest + data)
        if len(self._rest) > _LONGEST_LINE:
            lines.append(self._rest)
            self._rest = b""
        for line in filter(bytes.strip, lines):
            self.tail.append(text := line[:_LONGEST_LINE].decode(errors="replace"))
            self._output(text)

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"\n")
        self.closed.set()


async def run(
    words: Sequence[str], what: str, *, env: dict[str, str], cwd: Path, output: Callable[[str], None]
) -> None:
    """Raises a StartupError, with the last of the output, if the command fails."""
    lines = _Lines(output)
    read_end, write_end = os.pipe()
    with contextlib.ExitStack() as stack:
        pipe = stack.enter_context(open(read_end, "rb", buffering=0))  # noqa: ASYNC230
        try:
            child = Child(words, stdout=write_end, stderr=write_end, env=env, cwd=cwd)
        except OSError as error:
            raise StartupError(f"{what} could not start {words[0]}: {error.strerror}") from None
        finally:
            os.close(write_end)
        try:
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: lines, pipe)
            stack.callback(transport.close)
            await asyncio.shield(child.exited)
        finally:
            child.kill_group()
            code = await asyncio.shield(child.exited)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(lines.closed.wait(), _DRAIN_SECONDS)
    if code:
        ending = f"was killed by signal {-code}" if code < 0 else f"failed with exit code {code}"
        raise StartupError("\n".join([f"{what} {ending}{':' if lines.tail else ''}", *lines.tail]))
