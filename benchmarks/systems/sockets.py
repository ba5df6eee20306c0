"""The floor: bytes over TCP through as many processes as a call crosses, with no framing or decoding."""

import asyncio
import socket
import sys
import threading
from typing import Any

from benchmarks.loads import Call
from benchmarks.systems import System, listener

_HOPS = 3


class Sockets(System):
    async def start(self) -> None:
        self._hops, port = [], 0
        for _ in range(_HOPS):
            onward = port
            listening, port = listener()
            with listening:
                arguments = "-m", __name__, str(listening.fileno()), str(onward)
                hop = await asyncio.create_subprocess_exec(
                    sys.executable, *arguments, pass_fds=[listening.fileno()]
                )
                self._hops.append(hop)
        self._socket = _connect(port)

    async def stop(self) -> None:
        for hop in self._hops:
            hop.terminate()
            await hop.wait()

    async def echo(self, function: str) -> Call:
        async def call(number: int) -> int:
            self._socket.sendall(number.to_bytes(8))
            return int.from_bytes(self._socket.recv(8, socket.MSG_WAITALL))

        return call

    def for_arrays(self, echo: Call) -> Call:
        import numpy

        async def call(array: Any) -> Any:
            answer = numpy.empty_like(array)
            await asyncio.gather(
                asyncio.to_thread(self._socket.sendall, array),
                asyncio.to_thread(self._socket.recv_into, answer, array.nbytes, socket.MSG_WAITALL),
            )
            return answer

        return call


def _connect(port: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _pump(source: socket.socket, sink: socket.socket) -> None:
    buffer = memoryview(bytearray(1024 * 1024))
    while size := source.recv_into(buffer):
        sink.sendall(buffer[:size])


def _hop(descriptor: int, onward: int) -> None:
    """Pass bytes on to the port `onward` and back; the last hop has none, and echoes."""
    near, _ = socket.socket(fileno=descriptor).accept()
    near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    far = _connect(onward) if onward else near
    if onward:
        threading.Thread(target=_pump, args=(far, near), daemon=True).start()
    _pump(near, far)


if __name__ == "__main__":
    _hop(int(sys.argv[1]), int(sys.argv[2]))
