"""Turning manifests back into files: one directory per revision, and copies into an image."""

import contextlib
import glob
import os
import shutil
import threading
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

from aiokt.wire.storage.atomic import replacing
from aiokt.wire.storage.blobs import BlobStore, open_directory
from aiokt.wire.storage.manifest import Entry
from aiokt.wire.storage.removal import remove_tree

# Files are dated this far back, so that a write shows however coarse the file system's clock is.
_BACKDATE_SECONDS = 2

_LINK_AHEAD_FROM = 500  # files

_Stamp = tuple[int, ...]


class _Checkout(NamedTuple):
    path: Path
    manifest: str | None
    stamps: dict[Entry, _Stamp]
    merged: tuple[Path, ...] = ()  # the directory that `path` is a link to, and then earlier links


class Checkouts:
    """Directories of code. Methods block.

    User code may write to its files, so they are never links to blobs. Those that a new revision
    shares with the last one, and that nothing has touched, are links to that one's.
    """

    def __init__(self, directory: str | os.PathLike[str], blobs: BlobStore) -> None:
        self._directory = Path(directory)
        self._blobs = blobs
        self._made: dict[str, _Checkout] = {}  # oldest first
        self._ahead: dict[Entry, _Stamp] = {}  # what `link_ahead` has put in its directory
        self._ahead_path = self._directory / ".ahead"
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
            made = self._made.pop(name, None)
            for path in self._path(name), *(made.merged if made else ()):
                path.unlink() if path.is_symlink() else remove_tree(path)

    def differences(self, old: str, new: str) -> list[str]:
        with self._lock:
            return _differences(self._made[old], self._made[new])

    def merge(self, old: str, new: str) -> None:
        """Bring the directory of `old` up to `new`, which becomes a link to it.

        A live instance may hold paths into it, and have written files there.
        """
        with self._lock:
            before, after = self._made[old], self._made[new]
            merged = (*before.merged, before.path)
            changed = _differences(before, after)
            for name in changed:
                _remove_with_bytecode(merged[0], name)
            for name in {entry.path for entry in after.stamps}.intersection(changed):
                _make_way(merged[0], name)
                os.replace(after.path / name, merged[0] / name)
            _move_what_is_lacking(after.path, merged[0])
            remove_tree(after.path)
            after.path.symlink_to(merged[0])
            del self._made[old]
            kept = {entry: before.stamps.get(entry, stamp) for entry, stamp in after.stamps.items()}
            self._made[new] = after._replace(stamps=kept, merged=merged)

    def _path(self, name: str) -> Path:
        if name in ("", ".", "..") or "/" in name:
            raise ValueError(f"{name!r} cannot name a checkout: it must be a plain directory name")
        return self._directory / name

    def link_ahead(self) -> None:
        """Link the latest files into a directory that no one uses, so that the next revision need not."""
        with self._lock, contextlib.suppress(OSError):
            latest = next(reversed(self._made.values()), None)
            if latest and len(latest.stamps) >= _LINK_AHEAD_FROM and not self._ahead:
                remove_tree(self._ahead_path)
                _make_directories(self._ahead_path, entries := list(latest.stamps))
                linked = _link_untouched(latest, self._ahead_path, entries)
                for entry in latest.stamps.keys() - linked.keys():
                    _remove_empty_parents(self._ahead_path, entry)
                self._ahead = linked

    def _take_ahead(self, path: Path, entries: list[Entry]) -> dict[Entry, _Stamp]:
        """The files are still links to those in use, so each is looked at again."""
        ahead, self._ahead, wanted = self._ahead, {}, set(entries)
        if not ahead:
            return {}
        try:
            os.rename(self._ahead_path, path)
            with open_directory(path) as root:
                stale = [e for e, stamp in ahead.items() if e not in wanted or _stamp(e.path, root) != stamp]
            for entry in stale:
                del ahead[entry]
                (path / entry.path).unlink()
                _remove_empty_parents(path, entry)
        except OSError:
            remove_tree(path)
            return {}
        return ahead

    def _fill(self, path: Path, entries: list[Entry]) -> dict[Entry, _Stamp]:
        stamps = self._take_ahead(path, entries)
        lacking = [entry for entry in entries if entry not in stamps]
        _make_directories(path, lacking)
        if previous := next(reversed(self._made.values()), None):
            stamps |= _link_untouched(previous, path, lacking)
            _link_bytecode(previous.path, path, {e.path for e in stamps if e in previous.stamps})
        date = time.time() - _BACKDATE_SECONDS
        for entry in lacking:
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


def _differences(old: _Checkout, new: _Checkout) -> list[str]:
    names = {entry.path for entry in old.stamps.keys() ^ new.stamps.keys()}
    return sorted(name for name in names if not _is_hidden(new.path, name))


def _is_hidden(root: Path, name: str) -> bool:
    """Behind a link, such as a mount, whose files are not the checkout's to change."""
    return any((root / part).is_symlink() for part in [Path(name), *Path(name).parents[:-1]])


def _move_what_is_lacking(source: Path, destination: Path) -> None:
    """Such as a folder for output, which importing the new code has made."""
    present = set(os.listdir(destination))
    for entry in list(os.scandir(source)):
        if entry.name not in present:
            os.rename(entry, destination / entry.name)
        elif entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
            inner = destination / entry.name
            if inner.is_dir() and not inner.is_symlink():
                _move_what_is_lacking(Path(entry), inner)


def _make_way(root: Path, name: str) -> None:
    """The service may have written a file where the project now has a directory, or the reverse."""
    for parent in reversed(Path(name).parents[:-1]):
        if not (root / parent).is_dir():
            (root / parent).unlink(missing_ok=True)
            (root / parent).mkdir()
    if (root / name).is_dir():
        remove_tree(root / name)


def _remove_with_bytecode(root: Path, name: str) -> None:
    """And the directories that this leaves empty, which could still be imported."""
    path = root / name
    with contextlib.suppress(OSError):
        path.unlink()
        for compiled in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
            compiled.unlink()
        with contextlib.suppress(OSError):
            (path.parent / "__pycache__").rmdir()
        for directory in Path(name).parents[:-1]:
            (root / directory).rmdir()


def _make_directories(root: Path, entries: list[Entry]) -> None:
    for directory in sorted({"", *(entry.path.rpartition("/")[0] for entry in entries)}):
        os.makedirs(root / directory, exist_ok=True)


def _remove_empty_parents(root: Path, entry: Entry) -> None:
    """An empty directory could still be imported."""
    with contextlib.suppress(OSError):
        for directory in Path(entry.path).parents[:-1]:
            (root / directory).rmdir()


def _mode(entry: Entry) -> int:
    return 0o755 if entry.executable else 0o644


def _copy(blobs: BlobStore, entry: Entry, file: BinaryIO) -> None:
    with blobs.path(entry.digest).open("rb") as blob:
        # The limits were checked against the sizes that the manifest states.
        if (size := os.fstat(blob.fileno()).st_size) != entry.size:
            raise ValueError(f"the manifest gives {entry.path!r} {entry.size} bytes, but it has {size}")
        shutil.copyfileobj(blob, file)


def _stamp(path: str, directory: int | None = None) -> _Stamp:
    status = os.lstat(path, dir_fd=directory)  # without ctime, which linking changes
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
