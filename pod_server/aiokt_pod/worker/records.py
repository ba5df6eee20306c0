"""How a worker's output says which call wrote it, on a pipe that anything else may write to as well.

A record is a marker, the call's number, a size and that many bytes. Each fits in one atomic write, so
no other writer can land inside it. Bytes outside records belong to no call.
"""

import select
import struct
from collections.abc import Iterator

UNTAGGED = 0

_MARKER = b"\xff\x00aiokt\xfe"  # never part of UTF-8 text
_HEADER = struct.Struct(f"!{len(_MARKER)}sQH")
_ROOM = select.PIPE_BUF - _HEADER.size


def records(call: int, data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _ROOM):
        piece = data[start : start + _ROOM]
        yield _HEADER.pack(_MARKER, call, len(piece)) + piece


class RecordReader:
    def __init__(self) -> None:
        self._held = b""

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """The (call, bytes) pieces that `data` completes, with neighbours of one call joined."""
        runs: list[tuple[int, list[bytes]]] = []
        for call, piece in self._split(self._held + data):
            if runs and runs[-1][0] == call:
                runs[-1][1].append(piece)
            elif piece:
                runs.append((call, [piece]))
        return [(call, b"".join(pieces)) for call, pieces in runs]

    def _split(self, data: bytes) -> Iterator[tuple[int, bytes]]:
        done = 0
        while (start := data.find(_MARKER, done)) >= 0:
            body = start + _HEADER.size
            if body > len(data):
                break
            _, call, size = _HEADER.unpack_from(data, start)
            if body + size > len(data):
                break
            if start > done:
                yield UNTAGGED, data[done:start]
            done = body + size
            yield call, data[body:done]
        else:
            start = data.rfind(_MARKER[:1], max(done, len(data) - len(_MARKER)))
            if start < 0 or not _MARKER.startswith(data[start:]):
                start = len(data)
        yield UNTAGGED, data[done:start]
        self._held = data[start:]
