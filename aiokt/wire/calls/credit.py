"""Values of any size, sent one way on one call, never faster than the far end takes them.

Credit runs from end to end, so a relay holds at most one window of a call, and a stream that no one
reads stops only its own sender.
"""

import asyncio
import contextlib
import mmap
from collections import deque
from collections.abc import Callable, Iterator

from aiokt.wire.codecs import Payload
from aiokt.wire.codecs.parts import Buffer, size_of
from aiokt.wire.errors import LimitExceeded, ProtocolError
from aiokt.wire.host.shared_memory import SHARE_FROM, SharedCopy, claim, offer_soon
from aiokt.wire.protocol.buffers import copy_of
from aiokt.wire.protocol.frames import (
    BEGIN,
    CHUNK,
    CHUNK_SIZE,
    CREDIT,
    INLINE_LIMIT,
    ITEM,
    PART_LIMIT,
    SHARE,
    VALUE_LIMIT,
    WINDOW,
    Frame,
    cost,
)


def check_size(payload: Payload) -> None:
    if size_of(payload) > VALUE_LIMIT or (isinstance(payload, list) and len(payload) > PART_LIMIT):
        raise LimitExceeded(
            f"a value may hold at most {VALUE_LIMIT >> 30} GiB, in at most {PART_LIMIT} large buffers; "
            "stream it from a generator, or put it on a volume"
        )


# What a value leaves as: frames, and perhaps a copy to wait for.
_Steps = Iterator["Frame | asyncio.Future[SharedCopy]"]


def _steps_for(kind: int, call: int, payload: Payload, same_host: bool) -> _Steps:
    if isinstance(payload, bytes) and len(payload) <= INLINE_LIMIT:
        yield [kind, call, payload]
        return
    parts = [memoryview(part) for part in ([payload] if isinstance(payload, bytes) else payload)]
    sizes = [len(part) for part in parts]
    if same_host and sum(sizes) >= SHARE_FROM:
        yield (copy := asyncio.wrap_future(offer_soon(parts)))
        if copy.exception() is None:  # else there is no memory or thread for it, and chunks need neither
            yield [SHARE, call, copy.result().ticket, sizes]
            copy.result().claimed()  # or there would be no credit to go on with
            yield [kind, call, None]
            return
    yield [BEGIN, call, sizes]
    for part in parts:
        for start in range(0, len(part), CHUNK_SIZE):
            # A copy, because a generator may change its buffer while the last chunks are still here.
            yield [CHUNK, call, copy_of(part[start : start + CHUNK_SIZE])]
    yield [kind, call, None]


class Outflow:
    def __init__(self, send: Callable[[Frame], None], call: int, credit: int, *, same_host: bool) -> None:
        self._send = send
        self._same_host = same_host
        self._copying = False
        self._call = call
        self._credit = credit
        self._values: deque[_Steps] = deque()
        self._pumping = False
        self._stopped = False
        self._ready = asyncio.Event()

    def push(self, kind: int, payload: Payload) -> None:
        """Queue a value, as an ITEM or as the RESULT."""
        is_small = type(payload) is bytes and len(payload) <= INLINE_LIMIT
        if is_small and self._credit > 0 and not (self._values or self._pumping or self._stopped):
            self._credit -= cost(frame := [kind, self._call, payload])  # as most items of a stream go
            self._send(frame)
            return
        check_size(payload)
        if not self._stopped:
            self._values.append(_steps_for(kind, self._call, payload, self._same_host))
            self._pump()

    def grant(self, credit: int) -> None:
        self._credit += credit
        self._pump()

    def stop(self) -> None:
        self._stopped = True
        self._values.clear()
        self._ready.set()

    @property
    def blocked(self) -> bool:
        return bool(self._values) or (self._credit <= 0 and not self._stopped)

    async def drain(self) -> None:
        """Wait until all has left and there is credit for more, or until no more can be sent."""
        while self.blocked:
            self._ready.clear()
            await self._ready.wait()

    def _copied(self, _: object) -> None:
        self._copying = False
        self._pump()

    def _pump(self) -> None:
        if self._pumping:  # a peer in this process grants credit from inside `send`
            return
        self._pumping = True
        try:
            while self._values and self._credit > 0 and not self._copying:
                frame = next(self._values[0])
                if not isinstance(frame, list):
                    self._copying = True
                    frame.add_done_callback(self._copied)
                    break
                if frame[0] not in (BEGIN, CHUNK, SHARE):
                    self._values.popleft()
                self._credit -= cost(frame)
                self._send(frame)
        finally:
            self._pumping = False
        if not self.blocked:
            self._ready.set()


def _room_for(size: int) -> memoryview:
    if size <= INLINE_LIMIT:
        return memoryview(bytearray(size))
    # Unlike a bytearray, an anonymous map costs nothing until it is written.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # where there are huge pages, they save most faults
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class _Assembly:
    """The parts of one value, as their chunks arrive."""

    def __init__(self, sizes: list[int]) -> None:
        try:
            self.parts: list[Buffer] = [_room_for(size) for size in sizes]
        except (OSError, MemoryError):
            raise LimitExceeded(f"there is no memory for a value of {sum(sizes)} bytes") from None
        self._unfilled = deque(memoryview(part) for part in self.parts if part)

    def add(self, chunk: memoryview) -> None:
        if not self._unfilled or len(chunk) > len(self._unfilled[0]):
            raise ProtocolError("a chunk runs past the size that was announced")
        room = self._unfilled.popleft()
        room[: len(chunk)] = chunk
        if len(chunk) < len(room):
            self._unfilled.appendleft(room[len(chunk) :])

    def finish(self) -> Payload:
        if self._unfilled:
            raise ProtocolError("a value ended before all its chunks had arrived")
        return self.parts


class Inflow:
    def __init__(self, send: Callable[[Frame], None], call: int) -> None:
        self._send = send
        self._call = call
        self._assembly: _Assembly | None = None
        self._mapped: Payload | None = None
        self._items: deque[Payload] = deque()
        self._held = 0  # credit used by what the reader has not taken yet
        self._received = 0  # credit used by all that has come
        self._ending: BaseException | None = None
        self._changed = asyncio.Event()

    def accept(self, frame: Frame) -> None:
        """Take in a BEGIN, CHUNK, SHARE or ITEM frame."""
        self._held += (price := cost(frame))
        self._received += price
        kind = frame[0]
        if kind == ITEM:
            self._items.append(self.value(frame[2]))
            self._changed.set()
            return  # it is repaid as it is taken
        if kind == BEGIN:
            self._assembly = _Assembly(frame[2])
        elif kind == SHARE:
            self._mapped = claim(frame[2], frame[3])
        elif self._assembly is None:
            raise ProtocolError("a chunk arrived before its value was announced")
        else:
            self._assembly.add(frame[2])
        self._repay()

    def value(self, body: bytes | None) -> Payload:
        """The value that an ITEM or a RESULT stands for: its own body, or what came before it."""
        if body is not None:
            return body
        assembly, mapped, self._assembly, self._mapped = self._assembly, self._mapped, None, None
        if mapped is not None:
            return mapped
        if assembly is None:
            raise ProtocolError("a value has neither a body nor chunks")
        return assembly.finish()

    def end(self, ending: BaseException) -> None:
        """Have `take` raise `ending` once the items already here have been read."""
        self._ending = self._ending or ending
        self._assembly = self._mapped = None
        self._changed.set()

    def settle(self) -> int:
        """The cost of all that has come. The sender is told of it in place of credit, so none is owed."""
        self._held = 0
        return self._received

    def unread(self) -> tuple[int, bool]:
        """How many items wait to be taken, and whether the sender has no credit until they are."""
        return len(self._items), self._held >= WINDOW

    def discard(self) -> None:
        self._items.clear()

    async def take(self) -> Payload:
        while not self._items:
            if self._ending is not None:
                raise self._ending
            self._changed.clear()
            await self._changed.wait()
        item = self._items.popleft()
        self._repay()
        return item

    def _repay(self) -> None:
        if self._held >= WINDOW // 4 and not self._items and self._ending is None:
            credit, self._held = self._held, 0
            self._send([CREDIT, self._call, credit])
