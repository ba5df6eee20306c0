"""Turning manifests back into files: one directory per revision, and copies into an image."""

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

from aiokt.wire.storage.atomic import replacing
from aiokt.wire.storage.blobs import BlobStore
from aiokt.wire.storage.manifest import Entry
from aiokt.wire.storage.removal import remove_tree

# Files are dated this far back, so that a write shows however coarse the file system's clock is.
_BACKDATE_SECONDS = 2

_Stamp = tuple[int, ...]


class _Checkout(NamedTuple):
    path: Path
    manifest: str | None
    stamps: dict[Entry, _Stamp]


class Checkouts:
    """Directories of code. Methods block.

    User code may write to its files, so they are never links to blobs. Those that a new revision
    shares with the last one, and that nothing has touched, are links to that one's.
    """

    def __init__(self, directory: str | os.PathLike[str], blobs: BlobStore) -> None:
        self._directory = Path(directory)
        self._blobs = blobs
        self._made: dict[str, _Checkout] = {}  # oldest first
        self._lock = threading.Lock()

    def create(self, name: str, manifest_digest: str | None) -> Path:
        """The directory with those files. Asking again for the same leaves it as it is."""
        path = self._path(name)
        with self._lock:
            if name in self._made and self._made[name].manifest == manifest_digest and path.is_dir():
                return path
            entries = self._blobs.manifest(manifest_digest) if manifest_digest else []
            self._made.pop(name, None)
            remove_tree(path)
            try:
                self._made[name] = _Checkout(path, manifest_digest, self._fill(path, entries))
            except BaseException:
                remove_tree(path)
                raise
        return path

    def remove(self, name: str) -> None:
        with self._lock:
            self._made.pop(name, None)
            remove_tree(self._path(name))

    def _path(self, name: str) -> Path:
        if name in ("", ".", "..") or "/" in name:
            raise ValueError(f"{name!r} cannot name a checkout: it must be a plain directory name")
        return self._directory / name

    def _fill(self, path: Path, entries: list[Entry]) -> dict[Entry, _Stamp]:
        _make_directories(path, entries)
        previous = next(reversed(self._made.values()), None)
        stamps = {}
        if previous:
            stamps = _link_untouched(previous, path, entries)
            _link_bytecode(previous.path, path, {entry.path for entry in stamps})
        date = time.time() - _BACKDATE_SECONDS
        for entry in entries:
            if entry not in stamps:
                with open(target := f"{path}/{entry.path}", "xb") as file:
                    os.fchmod(file.fileno(), _mode(entry))
                    _copy(self._blobs, entry, file)
                os.utime(target, (date, date))
                stamps[entry] = _stamp(target)
        return stamps


def unpack(blobs: BlobStore, manifest_digest: str, destination: str | os.PathLike[str]) -> None:
    """Copy a manifest's files into a directory, over those of the same name. Blocks."""
    entries = blobs.manifest(manifest_digest)
    _make_directories(Path(destination), entries)
    for entry in entries:
        with replacing(os.path.join(destination, entry.path), mode=_mode(entry), durable=False) as file:
            _copy(blobs, entry, file)


def _make_directories(root: Path, entries: list[Entry]) -> None:
    for directory in sorted({"", *(entry.path.rpartition("/")[0] for entry in entries)}):
        os.makedirs(root / directory, exist_ok=True)


def _mode(entry: Entry) -> int:
    return 0o755 if entry.executable else 0o644


def _copy(blobs: BlobStore, entry: Entry, file: BinaryIO) -> None:
    with blobs.path(entry.digest).open("rb") as blob:
        # The limits were checked against the sizes that the manifest states.
        if (size := os.fstat(blob.fileno()).st_size) != entry.size:
            raise ValueError(f"the manifest gives {entry.path!r} {entry.size} bytes, but it has {size}")
        shutil.copyfileobj(blob, file)


def _stamp(path: str) -> _Stamp:
    status = os.lstat(path)  # without ctime, which linking changes
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode


def _link_untouched(previous: _Checkout, path: Path, entries: list[Entry]) -> dict[Entry, _Stamp]:
    linked = {}
    for entry in entries:
        if stamp := previous.stamps.get(entry):
            try:
                if _stamp(source := f"{previous.path}/{entry.path}") == stamp:
                    os.link(source, f"{path}/{entry.path}")
                    linked[entry] = stamp
            except OSError:
                continue  # deleted, or a file system without links: it gets copied
    return linked


def _link_bytecode(old: Path, new: Path, sources: set[str]) -> None:
    for directory in {source[: source.rfind("/") + 1] for source in sources}:
        cache = f"{directory}__pycache__"
        with contextlib.suppress(OSError):
            names = os.listdir(old / cache)
            os.mkdir(new / cache)
            for name in names:
                if name.endswith(".pyc") and f"{directory}{name.partition('.')[0]}.py" in sources:
                    os.link(f"{old}/{cache}/{name}", f"{new}/{cache}/{name}")
