"""The arguments of a replayed call as they are stored: one blob, which the gateway never opens.

It holds the length of a header, the header `[salt, sizes]`, and the parts. The salt makes each broadcast's
digest its own, so that a worker which has run one is not taken to have run the next.
"""

import hashlib
import io
import mmap
import os
from collections import deque
from pathlib import Path
from typing import IO, Any, Literal

from aiokt.wire.codecs import Payload, plain
from aiokt.wire.storage.blobs import Operate

_LENGTH_BYTES = 4


def for_replays(operate: Operate, **arguments: Any) -> Operate:
    """Turns an upload of blobs to a peer's store of replayed values."""
    return lambda name, given: operate(name.replace("blobs.", "replays."), given | arguments)


def way_out(method: str) -> str:
    handle = f"{method}.options" if method else "options"
    return f"Replace it with {handle}(replay=True).broadcast(...), or drop it with replay=False"


class _PartsReader(io.RawIOBase):
    def __init__(self, parts: list[memoryview]) -> None:
        self._left = deque(part for part in parts if part)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            return 0
        part = self._left.popleft()
        size = min(len(part), len(buffer))
        buffer[:size] = part[:size]
        if size < len(part):
            self._left.appendleft(part[size:])
        return size


class ReplayedValue:
    """A source for an upload, which copies no part. Making one blocks."""

    def __init__(self, payload: Payload) -> None:
        parts = [memoryview(part) for part in ([payload] if isinstance(payload, bytes) else payload)]
        header = plain.pack([os.urandom(12), list(map(len, parts))])
        self._parts = [memoryview(len(header).to_bytes(_LENGTH_BYTES) + header), *parts]
        digest = hashlib.sha256()
        for part in self._parts:
            digest.update(part)
        self.digest = digest.hexdigest()

    def open(self, mode: Literal["rb"], /) -> IO[bytes]:
        return io.BufferedReader(_PartsReader(self._parts))


def map_value(path: Path) -> Payload:
    """It stays readable after the file is deleted. Blocks."""
    with path.open("rb") as file:
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    end = _LENGTH_BYTES + int.from_bytes(whole[:_LENGTH_BYTES])
    _, sizes = plain.unpack(bytes(whole[_LENGTH_BYTES:end]))
    return [whole[end : (end := end + size)] for size in sizes]
