"""A file or folder as a stream of bounded batches, and back. It blocks.

It is for peers of the first release, which know no other form, and for more files than a listing holds.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from aiokt.wire.storage.atomic import replacing

BATCH_BYTES = 2 << 20
_PIECE_OVERHEAD = 64

# The path is relative to what is sent, so it is empty for a lone file. "more" is a file's part but its last.
Kind = Literal["folder", "more", "file", "program"]
Piece = tuple[bytes, Kind, bytes]


def inside(root: Path, path: str | Path) -> Path:
    """Where `path` really leads, which must be under `root` even by way of symbolic links."""
    real = Path(os.path.realpath(root / path))
    if not real.is_relative_to(os.path.realpath(root)):
        raise ValueError(f"{os.fspath(path)!r} leads outside {root}")
    return real


def read_tree(source: Path, boundary: Path | None = None) -> Iterator[list[Piece]]:
    """Links are followed, within `boundary`. Broken and circular ones, pipes and sockets are skipped."""
    batch: list[Piece] = []
    size = 0
    for piece in _pieces(source, "", boundary, ()):
        batch.append(piece)
        size += len(piece[0]) + len(piece[2]) + _PIECE_OVERHEAD
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(path: Path, name: str, boundary: Path | None, trail: tuple[Path, ...]) -> Iterator[Piece]:
    real = inside(boundary, path) if boundary else Path(os.path.realpath(path))
    if real.is_file():
        with real.open("rb") as file:
            while len(data := file.read(BATCH_BYTES)) == BATCH_BYTES:
                yield os.fsencode(name), "more", data
            yield os.fsencode(name), "program" if os.fstat(file.fileno()).st_mode & 0o100 else "file", data
    elif real.is_dir() and not any(visited.is_relative_to(real) for visited in trail):
        yield os.fsencode(name), "folder", b""
        for child in sorted(os.listdir(real)):
            yield from _pieces(path / child, os.path.join(name, child), boundary, (*trail, real))


class TreeWriter:
    """Recreates a tree at `destination`. A file appears only once whole; `close` drops one that is not."""

    def __init__(self, destination: Path, name: str, boundary: Path | None = None) -> None:
        """A lone file goes under `name` if the destination is a folder."""
        self.destination = destination
        self._name = name
        self._boundary = boundary
        self._draft = contextlib.ExitStack()
        self._file: BinaryIO | None = None

    def write(self, batch: list[Piece]) -> None:
        for name, kind, data in batch:
            if kind == "folder":
                self._place(name).mkdir(parents=True, exist_ok=True)
                continue
            if not self._file:
                if not name and self.destination.is_dir():
                    self.destination /= self._name
                (path := self._place(name)).parent.mkdir(parents=True, exist_ok=True)
                self._file = self._draft.enter_context(replacing(path, mode=0o644, durable=False))
            self._file.write(data)
            if kind != "more":
                os.fchmod(self._file.fileno(), 0o755 if kind == "program" else 0o644)
                self._file = None
                self._draft.close()

    def close(self) -> None:
        self._file = None
        self._draft.__exit__(EOFError, EOFError("the transfer ended within a file"), None)

    def _place(self, name: bytes) -> Path:
        if self._boundary:
            return inside(self._boundary, self.destination / os.fsdecode(name))
        return inside(self.destination, os.fsdecode(name))
