"""One connection, carrying messages as WebSocket frames.

The `websockets` library shakes hands; the framing is ours because it is on every call's path. Here
a message is handed on from inside `buffer_updated`, with no task or queue in between, and a large one
stays in the buffer that the kernel filled. A pod and its workers use the same framing over a socket
pair, with no handshake.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import cast
from weakref import WeakKeyDictionary

from aiokt.wire.codecs.parts import Buffer
from aiokt.wire.errors import ProtocolError
from aiokt.wire.protocol.buffers import borrow
from aiokt.wire.protocol.frames import MESSAGE_LIMIT, WINDOW

GREETING_LIMIT = 64 * 1024

_FINAL, _MASKED = 0x80, 0x80
_CONTINUATION, _BINARY, _CLOSE, _PING, _PONG = 0x0, 0x2, 0x8, 0x9, 0xA
# Masks keep web pages from forging traffic past old proxies. We are no page, so our key is zero,
# which leaves the bytes as they are and saves both ends a pass over them.
_ZERO_KEY = bytes(4)
_INBOX_SIZE = 32 * 1024  # a larger frame is read into a buffer of its own
_CLOSE_TIMEOUT = 5.0

# One for all the links of a loop, since each takes out what it has read before the next one reads.
_inboxes: WeakKeyDictionary[asyncio.AbstractEventLoop, memoryview] = WeakKeyDictionary()


class Link(asyncio.BufferedProtocol):
    """Messages wait for `read` until `deliver_to` is called."""

    def __init__(self, *, dialer: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self._key, self._mask_bit = (_ZERO_KEY, _MASKED) if dialer else (b"", 0)
        if self._loop not in _inboxes:
            _inboxes[self._loop] = memoryview(bytearray(_INBOX_SIZE))
        self._inbox = _inboxes[self._loop]
        self._unfinished: memoryview | None = None  # holds the start of a frame
        self._filled = 0
        self._fragments = bytearray()
        self._early: list[bytes] = []
        self._arrival = asyncio.Event()
        self._on_message: Callable[[Buffer], None] = self._hold
        self.transport: asyncio.Transport
        self.limit = MESSAGE_LIMIT if dialer else GREETING_LIMIT
        self.heard = True  # set by any bytes; cleared by whoever watches for silence
        self.fault: ProtocolError | None = None
        self.closed: asyncio.Future[None] = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._arrival.set()
        if not self.closed.done():
            self.closed.set_result(None)

    async def wait_closed(self) -> None:
        await asyncio.shield(self.closed)

    async def read(self) -> bytes:
        while not self._early:
            if self.closed.done():
                raise ConnectionAbortedError("the connection closed during the greeting")
            self._arrival.clear()
            await self._arrival.wait()
        return self._early.pop(0)

    def deliver_to(self, on_message: Callable[[Buffer], None]) -> None:
        """`on_message` may raise ProtocolError, which closes the connection and sets `fault`."""
        self.limit = MESSAGE_LIMIT
        self._on_message = on_message
        early, self._early = self._early, []
        try:
            for message in early:
                on_message(message)
        except ProtocolError as error:
            self._fail(error)
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def _hold(self, message: Buffer) -> None:
        self._early.append(bytes(message))
        self._arrival.set()
        self.transport.pause_reading()

    def write(self, message: bytes, tail: Buffer = b"", opcode: int = _BINARY) -> None:
        """Send `message + tail`. The tail is not copied, and must never change."""
        if self.transport.is_closing():
            return
        size, first, mask = len(message) + len(tail), _FINAL | opcode, self._mask_bit
        if size < 126:
            header = bytes((first, mask | size))
        elif size < 65536:
            header = struct.pack("!BBH", first, mask | 126, size)
        else:
            header = struct.pack("!BBQ", first, mask | 127, size)
        self.transport.write(header + self._key + message)
        if tail:
            self.transport.write(tail)

    def close(self, code: int = 1000, reason: str = "") -> None:
        if not self.transport.is_closing():
            self.write(struct.pack("!H", code) + reason.encode("ascii", "replace")[:123], opcode=_CLOSE)
            self.transport.close()
            if self.transport.get_write_buffer_size():
                self._loop.call_later(_CLOSE_TIMEOUT, self.abort)

    def abort(self) -> None:
        if not self.closed.done():
            self.transport.abort()

    def _fail(self, error: ProtocolError) -> None:
        self.fault = error
        self.close(1002, str(error))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox if self._unfinished is None else self._unfinished[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self.heard, start = True, 0
        unfinished, self._unfinished = self._unfinished, None
        data = self._inbox[:nbytes].tobytes() if unfinished is None else unfinished[: self._filled + nbytes]
        try:
            while (end := self._take_frame(data, start)) <= len(data):
                start = end
                if start == len(data) or self.transport.is_closing():
                    return
        except ProtocolError as error:
            self._fail(error)
        except Exception as error:
            # The rest of the message is lost, so the session must end: resumed, its calls would hang.
            self._loop.call_exception_handler({"message": "a message was not handled", "exception": error})
            self._fail(ProtocolError(f"a message was not handled ({type(error).__name__})"))
        else:
            self._filled = len(data) - start
            if unfinished is None or start or end > len(unfinished):
                unfinished = borrow(max(end - start, _INBOX_SIZE))
                unfinished[: self._filled] = data[start:]
            self._unfinished = unfinished

    def _take_frame(self, data: Buffer, start: int) -> int:
        """Handle the frame at `start` if all of it is here. Gives its end, as far as that is known."""
        body = start + 2
        if body > len(data):
            return body
        first, size = data[start], data[start + 1] & ~_MASKED
        if size >= 126:
            body += 2 if size == 126 else 8
            if body > len(data):
                return body
            size = int.from_bytes(data[start + 2 : body])
        if size + len(self._fragments) > self.limit:
            raise ProtocolError(f"a message may hold at most {self.limit} bytes")
        masked = data[start + 1] & _MASKED
        body += 4 if masked else 0
        end = body + size
        if end <= len(data):
            payload: Buffer = data[body:end]
            if masked and (key := data[body - 4 : body]) != _ZERO_KEY:
                payload = _unmask(payload, bytes(key))
            if first == _FINAL | _BINARY:
                self._on_message(payload)
            else:
                self._take_other(first, bytes(payload))
        return end

    def _take_other(self, first: int, payload: bytes) -> None:
        opcode = first & ~_FINAL
        if opcode in (_BINARY, _CONTINUATION):  # a proxy may cut messages up
            self._fragments += payload
            if first & _FINAL:
                message, self._fragments = bytes(self._fragments), bytearray()
                self._on_message(message)
        elif opcode == _PING:
            if self.transport.get_write_buffer_size() < MESSAGE_LIMIT:
                self.write(payload[:125], opcode=_PONG)
        elif opcode == _CLOSE:
            if payload[:2] == struct.pack("!H", 1002):
                self.fault = ProtocolError(payload[2:].decode("ascii", "replace"))
            self.close()
        elif opcode != _PONG:
            raise ProtocolError("the channel carries only binary messages, without compression")


def _unmask(payload: Buffer, key: bytes) -> bytes:
    mask = (key * (len(payload) // 4 + 1))[: len(payload)]
    return (int.from_bytes(payload) ^ int.from_bytes(mask)).to_bytes(len(payload))


async def link_over(end: socket.socket) -> Link:
    """A link over one end of a socket pair."""
    with contextlib.suppress(OSError):  # unlike TCP's, this buffer does not grow by itself
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, WINDOW)
    _, link = await asyncio.get_running_loop().create_unix_connection(Link, sock=end)
    link.limit = MESSAGE_LIMIT
    return link
