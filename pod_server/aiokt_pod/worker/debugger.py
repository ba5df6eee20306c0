"""pdb for one call, reading and writing at the terminal of its caller."""

import bdb
import contextlib
import io
import os
import pdb
import socket
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import IO, TYPE_CHECKING, Any, cast

import msgpack

from aiokt._context import current, place
from aiokt.wire.codecs import plain
from aiokt.wire.schema import debugging
from aiokt_pod.worker.skipping import warn_skipped

if TYPE_CHECKING:
    from aiokt_pod.worker.call import WorkerCall

_MACHINERY = ("aiokt", "aiokt_pod", "asyncio", "concurrent", "threading")
_BOOT = os.path.join(os.path.dirname(__file__), "boot.py")

_debuggers: dict[tuple["WorkerCall", int], "Debugger"] = {}  # by call and thread


def debugger_for(call: "WorkerCall", debug_socket: socket.socket) -> "Debugger":
    key = call, threading.get_ident()
    if (debugger := _debuggers.get(key)) is None:
        debugger = _debuggers[key] = Debugger(call, Console(call, debug_socket))
        call.at_end += (lambda: _debuggers.pop(key).close(),)
    return debugger


class Console(io.TextIOBase):
    """The caller's terminal, as a file. It needs no event loop. Once the call is cancelled, input ends."""

    def __init__(self, call: "WorkerCall", debug_socket: socket.socket) -> None:
        self._call = call
        self._log = sys.stdout
        self._unsent: list[str] = []
        self._replies = msgpack.Unpacker(unicode_errors="surrogatepass")
        # We keep both ends: macOS loses a socket that is closed while it is being handed over.
        self._near, self._far = socket.socketpair()
        self._near.settimeout(None)
        greeting = plain.pack([call.number, debugging.PREFIX + os.urandom(8).hex()])
        socket.send_fds(debug_socket, [greeting], [self._far.fileno()])

    def write(self, text: str) -> int:
        if current.get() is not self._call:  # pdb makes this `sys.stdout` while it runs a statement
            return self._log.write(text)
        self._unsent.append(text)
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        line = self._exchange(debugging.ASK)
        if line is None:
            warn_skipped("a breakpoint", "the caller's terminal is not available")
            return "continue\n"
        return line

    def release(self) -> None:
        self._exchange(debugging.RESUME)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._near.shutdown(socket.SHUT_RDWR)
        self._near.close()
        self._far.close()

    def _exchange(self, verb: str) -> str | None:
        text, self._unsent = "".join(self._unsent), []
        *earlier, last = (
            text[start : start + debugging.TEXT_LIMIT]
            for start in range(0, len(text) or 1, debugging.TEXT_LIMIT)
        )
        for piece in earlier:
            self._request(debugging.SAY, piece)
        return self._request(verb, last)

    def _request(self, verb: str, text: str) -> str | None:
        with contextlib.suppress(OSError):
            self._near.sendall(plain.pack(plain.pack([verb, text])))
            while data := self._near.recv(debugging.LINE_LIMIT):
                self._replies.feed(data)
                for reply in self._replies:
                    return reply if isinstance(reply, str) else None
        return ""


def _is_machinery(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _MACHINERY or frame.f_code.co_filename == _BOOT


def _own_code(frame: FrameType | None) -> Iterator[CodeType]:
    """What the user's frames run, from this one outwards."""
    while frame is not None:
        if not _is_machinery(frame):
            yield frame.f_code
        frame = frame.f_back


class Debugger(pdb.Pdb):
    """It stops only in its own call's code, though other calls run on the same loop or thread."""

    def __init__(self, call: "WorkerCall", console: Console) -> None:
        file = cast(IO[str], console)
        super().__init__(stdin=file, stdout=file, nosigint=True, readrc=False)
        self.breaks = {}  # bdb shares them between all the debuggers of a process
        self.prompt = f"(Pdb rank {place.rank}) " if place.world_size > 1 else "(Pdb) "
        self._call = call
        self._console = console
        self._numbers: list[int] = []  # of our breakpoints
        self._visited: set[CodeType] = set()
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._console.hang_up()
        for number in self._numbers:
            self.clear_bpbynumber(number)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._closed:
            if sys.gettrace() == self.trace_dispatch:  # only this thread can stop its own tracing
                sys.settrace(None)
            return None
        if current.get() is not self._call or _is_machinery(frame):
            return None
        return super().trace_dispatch(frame, event, arg)

    def set_trace(self, frame: FrameType | None = None, **options: Any) -> None:
        self._visited.update(_own_code(frame))
        super().set_trace(frame, **options)

    def setup(self, f: FrameType | None, tb: Any) -> None:
        self._visited.update(_own_code(f))
        super().setup(f, tb)

    def stop_here(self, frame: FrameType) -> bool:
        """A step out of the target does not lead into the libraries that encode its result."""
        return super().stop_here(frame) and not self._visited.isdisjoint(_own_code(frame))

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        hidden = next((n for n, (frame, _) in enumerate(stack[:index]) if not _is_machinery(frame)), index)
        return stack[hidden:], index - hidden

    def set_break(self, *args: Any, **kwargs: Any) -> Any:
        if (refusal := super().set_break(*args, **kwargs)) is None:
            self._numbers.append(len(bdb.Breakpoint.bpbynumber) - 1)
        return refusal

    def set_continue(self) -> None:
        self._console.release()
        super().set_continue()

    def set_quit(self) -> None:
        self._console.release()
        super().set_quit()
