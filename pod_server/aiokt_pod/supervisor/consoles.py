"""Carrying notes between a worker's debuggers and their callers.

A breakpoint in async code stops the worker's loop, and its link with it. So each debugger makes a
socket of its own, and hands us one end through the debug socket.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

import msgpack

from aiokt.wire.codecs import plain
from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.protocol.frames import BODY_LIMIT, CANCEL, NOTE, Frame
from aiokt_pod.logs.output import awaited_call


@dataclass
class _Console:
    call: int
    end: socket.socket
    bodies: msgpack.Unpacker = field(default_factory=msgpack.Unpacker)


class Consoles:
    def __init__(self, debug_socket: socket.socket, worker: Caller, drain_output: Callable[[], None]) -> None:
        debug_socket.setblocking(False)
        self._debug_socket = debug_socket
        self._worker = worker
        self._drain_output = drain_output
        self.open: dict[str, _Console] = {}  # by topic
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(debug_socket, self._accept)

    def close(self) -> None:
        for topic in list(self.open):
            self._hang_up(topic)
        self._loop.remove_reader(self._debug_socket)
        self._debug_socket.close()

    def _accept(self) -> None:
        try:
            greeting, descriptors, _, _ = socket.recv_fds(self._debug_socket, 1024, 1)
        except OSError:  # on macOS, the worker has gone
            self._loop.remove_reader(self._debug_socket)
            return
        for descriptor in descriptors:
            call, topic = plain.unpack(greeting)
            end = socket.socket(fileno=descriptor)
            end.setblocking(False)
            self.open[topic] = _Console(call, end)
            self._loop.add_reader(end, self._read, topic)

    def _read(self, topic: str) -> None:
        console = self.open[topic]
        try:
            data = console.end.recv(BODY_LIMIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data or awaited_call(self._worker.calls.get(console.call)) is None:
            self._hang_up(topic)
            return
        console.bodies.feed(data)
        self._drain_output()  # so that what the call printed goes ahead of the prompt
        for body in console.bodies:
            self._worker.deliver([NOTE, console.call, topic, body])

    def intercept(self, frame: Frame) -> bool:
        """See a frame on its way to the worker. True if it was for a debugger, which now has it."""
        if frame[0] == NOTE and (console := self.open.get(frame[2])) and console.call == frame[1]:
            try:
                console.end.sendall(frame[3])  # one line at a time, so there is room
            except OSError:
                self._hang_up(frame[2])
            return True
        if frame[0] == CANCEL:
            for topic in [topic for topic, each in self.open.items() if each.call == frame[1]]:
                self._hang_up(topic)
        return False

    def _hang_up(self, topic: str) -> None:
        end = self.open.pop(topic).end
        self._loop.remove_reader(end)
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)  # the worker holds a copy, so to close would not be enough
        end.close()
