"""One end of a session: frames in and out as messages, with no I/O of its own.

A message is `[received, frames]`. The frames queued in one loop tick leave together, so the cost of
a call falls under load, and a lone call leaves at once. `received` counts the peer's messages
that held frames. Each is kept until the peer has counted it, so a session can move to a new
connection with nothing missing or repeated.

A chunk is a message by itself: a fixed header and raw bytes, which a relay passes on without a copy.
"""

import struct
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import msgpack

from aiokt.wire.codecs.parts import Buffer
from aiokt.wire.errors import ProtocolError
from aiokt.wire.protocol.endpoints import Endpoint
from aiokt.wire.protocol.frames import CALL, CHUNK, LANE, RESULT, Frame, fault
from aiokt.wire.schema.resuming import NO_LANE

# A full message leaves before the tick ends, so that the peer can start on it. With larger ones, a
# hundred calls cross the hops as one convoy, and keep only one core busy.
_BATCH_FRAMES = 32
_BATCH_BYTES = 128 * 1024
_ACKNOWLEDGE_AFTER = 512 * 1024
_CONGESTED_AFTER = 16 * 1024 * 1024
_OPEN_IF_ALONE = {CALL: 1, RESULT: 0}  # then nothing is likely to join the frame, and it leaves at once
_CHUNK_HEADER = struct.Struct("!cQQq")  # mark, received, call, lane
_CHUNK_MARK = b"\xc1"  # the one byte that msgpack does not use


class Carrier(Protocol):
    def write(self, message: bytes, tail: Buffer = b"", /) -> None: ...


class Channel:
    def __init__(self, endpoint: Endpoint, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self.endpoint = endpoint
        self.carrier: Carrier | None = None
        self.received = 0
        self.backlog = 0  # bytes sent and not yet acknowledged
        self.call_soon = call_soon
        self._pack = msgpack.Packer(unicode_errors="surrogatepass").pack
        self._outbox: list[Frame] = []
        self._outbox_bytes = 0
        self._flush_due = False
        self._kept: deque[tuple[bytes, Buffer]] = deque()
        self._acknowledged = 0
        self._unreported = 0
        self._closed = False
        endpoint.connect(self.send, self.congested)

    def send(self, frame: Frame) -> None:
        last = frame[-1][-1] if frame[0] == LANE else frame[-1]
        if type(last) is bytes:
            self._outbox_bytes += len(last)
        elif type(last) is memoryview:
            return self._send_chunk(frame[1], frame[2] if frame[0] == LANE else NO_LANE, last)
        elif type(last) is list:
            self._outbox_bytes += 9 * len(last)
        outbox = self._outbox
        outbox.append(frame)
        if self._flush_due:
            if self._outbox_bytes >= _BATCH_BYTES or len(outbox) >= _BATCH_FRAMES:
                self.flush()
        elif self._outbox_bytes >= _BATCH_BYTES or len(self.endpoint.calls) == _OPEN_IF_ALONE.get(frame[0]):
            self.flush()
        else:
            self._flush_due = True
            self.call_soon(self._end_of_tick)

    def _send_chunk(self, call: int, lane: int, data: memoryview) -> None:
        self.flush()
        self._write(_CHUNK_HEADER.pack(_CHUNK_MARK, self.received, call, lane), data)

    def _end_of_tick(self) -> None:
        self._flush_due = False
        self.flush()

    def flush(self) -> None:
        frames, self._outbox, self._outbox_bytes = self._outbox, [], 0
        if frames:
            self._write(self._pack((self.received, frames)), b"")

    def _write(self, message: bytes, tail: Buffer) -> None:
        if self._closed:
            return
        self._unreported = 0
        self._kept.append((message, tail))
        self.backlog += len(message) + len(tail)
        if self.carrier is not None:
            self.carrier.write(message, tail)

    def acknowledge(self) -> None:
        """Send a message with no frames. It also serves as the heartbeat."""
        if self.carrier is not None:
            self._unreported = 0
            self.carrier.write(self._pack((self.received, ())))

    def congested(self) -> bool:
        """Whether the peer is so far behind that frames with no credit, such as logs, should be dropped."""
        return self.backlog > _CONGESTED_AFTER

    def receive(self, message: Buffer) -> None:
        """Deliver a message's frames. Raises ProtocolError if the session cannot go on."""
        received, frames = _parse(message)
        self._release(received)
        if not frames:
            return
        self.received += 1
        self._unreported += len(message)
        deliver, grammar = self.endpoint.deliver, self.endpoint.accepts
        for frame in frames:
            if grammar is None or (problem := fault(frame, grammar)) is None:
                deliver(frame)
            else:
                self._refuse(frame, ProtocolError(problem))
        if self._unreported > _ACKNOWLEDGE_AFTER:
            self.acknowledge()

    def _refuse(self, frame: Any, error: ProtocolError) -> None:
        if type(frame) is not list or len(frame) < 2 or type(frame[1]) is not int or frame[1] <= 0:
            raise error
        self.endpoint.refuse(frame[1], error)

    def _release(self, received: Any) -> None:
        if type(received) is not int or not 0 <= received <= self._acknowledged + len(self._kept):
            raise ProtocolError("the peer counts messages that were never sent")
        while self._acknowledged < received:
            self._acknowledged += 1
            message, tail = self._kept.popleft()
            self.backlog -= len(message) + len(tail)

    def attach(self, carrier: Carrier, received: int = 0) -> None:
        """Carry on over `carrier`, repeating all after the `received` messages that the peer has."""
        self._release(received)
        self.carrier = carrier
        for message, tail in self._kept:
            carrier.write(message, tail)

    def detach(self) -> None:
        self.carrier = None

    def start_over(self) -> None:
        """Begin a session with another peer. The calls stay open, and all that was on its way is dropped."""
        self._outbox, self._outbox_bytes = [], 0
        self._kept.clear()
        self.received = self.backlog = self._acknowledged = self._unreported = 0

    def close(self, error: Exception) -> None:
        """End the session. Open calls fail with `error` at a caller, and are cancelled at a callee."""
        self._closed = True
        self.carrier = None
        self._kept.clear()
        self.backlog = 0
        self.endpoint.close(error)


def _parse(message: Buffer) -> tuple[Any, list[Any]]:
    if message[:1] == _CHUNK_MARK and len(message) >= _CHUNK_HEADER.size:
        _, received, call, lane = _CHUNK_HEADER.unpack_from(message)
        data = memoryview(message)[_CHUNK_HEADER.size :]
        return received, [[CHUNK, call, data] if lane == NO_LANE else [LANE, call, lane, [CHUNK, 0, data]]]
    try:
        received, frames = msgpack.unpackb(message, unicode_errors="surrogatepass")
    except (ValueError, TypeError):
        raise ProtocolError("a message must be the msgpack array [received, frames]") from None
    if type(frames) is not list:
        raise ProtocolError("a message's frames must be an array")
    return received, frames
