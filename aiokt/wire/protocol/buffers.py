"""Buffers for chunks, used again and again.

The allocator hands memory of this size back to the kernel, and faulting it in afresh would cost more than
everything else that a relay does with a chunk.
"""

from collections import deque

from aiokt.wire.protocol.frames import CHUNK_SIZE

_SIZE = CHUNK_SIZE + 256  # with its headers, and those of the next
_lent: deque[bytearray] = deque(maxlen=16)  # oldest first


def borrow(size: int) -> memoryview:
    """At least `size` bytes, of any content. They are given back when the last view of them goes."""
    if not _SIZE // 4 < size <= _SIZE:
        return memoryview(bytearray(size))
    view = memoryview(_oldest_if_free() or bytearray(_SIZE))
    _lent.append(view.obj)  # type: ignore[arg-type]
    return view


def _oldest_if_free() -> bytearray | None:
    try:
        buffer = _lent.popleft()
    except IndexError:
        return None
    try:
        buffer.append(buffer.pop())  # refused while there is a view
    except BufferError:
        _lent.append(buffer)
        return None
    return buffer


def copy_of(data: memoryview) -> memoryview:
    copy = borrow(len(data))[: len(data)]
    copy[:] = data
    return copy
