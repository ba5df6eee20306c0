"""The short-lived service that mounts a volume, so that a client can reach its files.

A pod imports it by name from its gateway's aiokt, which may be an older one, so it stays in this module.
"""

from collections.abc import Iterator
from pathlib import Path

from aiokt._resources.trees import Piece, TreeWriter, inside, read_tree
from aiokt._resources.volume import Volume


class VolumeFiles:
    """The service. Each instance serves one transfer."""

    def __init__(self, volume: str) -> None:
        self._volume = Volume(volume)
        self._writer: TreeWriter | None = None

    def __enter__(self) -> "VolumeFiles":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._writer:
            self._writer.close()

    def path(self) -> Path:
        return self._volume.path

    def receive(self, destination: str, name: str, batch: list[Piece]) -> None:
        root = self._volume.path
        self._writer = self._writer or TreeWriter(root / destination, name, root)
        self._writer.write(batch)

    def send(self, source: str) -> Iterator[list[Piece]]:
        root = self._volume.path
        if not ((path := inside(root, source)).is_file() or path.is_dir()):
            raise FileNotFoundError(f"{self._volume!r} has no file or folder {source!r}")
        yield from read_tree(path, root)
