"""Writing listed items under a folder, from the chunks that are there already and those that readers give.

Each file is made as a draft beside its place, and none takes its name until all are whole. A draft that an
interrupted write has left is taken up again. No link is ever followed below the folder.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import stat
import unicodedata
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from aiokt.wire.data.batches import a_few_at_once, batches_of
from aiokt.wire.data.hashing import KnownHashes, finish_in_thread, hash_chunks, read_at
from aiokt.wire.errors import DataStoreError
from aiokt.wire.protocol.endpoints import ignore
from aiokt.wire.storage.blobs import digest_of
from aiokt.wire.storage.listing import DRAFT_SUFFIX, ListedItem, Sizes, stays_inside
from aiokt.wire.storage.manifest import check_tree
from aiokt.wire.storage.removal import remove_tree


class ChunkSupply(Protocol):
    """It vouches for the hashes."""

    async def read(self, batch: Sizes, /) -> dict[str, bytes]: ...


ItemSource = tuple[Sequence[ListedItem], ChunkSupply]

_LOCK = f".lock{DRAFT_SUFFIX}"
_LOCK_POLL = 0.05
_HAS_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


async def write_files(
    dest: str | os.PathLike[str],
    sources: Sequence[ItemSource],
    *,
    force: bool = False,
    known: KnownHashes | None = None,
    on_progress: Callable[[int], None] = ignore,
) -> None:
    """What else `dest` holds stays. `on_progress` hears how many bytes are left to fetch.

    Only `force` lets a folder take the place of a file or a link, or either take that of a folder.
    """
    plan, left = _Plan(dest, force), 0
    await asyncio.to_thread(plan.check, sources)

    async def fetch(work: tuple[ChunkSupply, Sizes]) -> None:
        nonlocal left
        reader, batch = work
        await finish_in_thread(plan.fill, await reader.read(batch))
        on_progress(left := left - sum(batch.values()))

    async with _alone_in(plan.dest):
        await finish_in_thread(plan.prepare)
        hashed = await hash_chunks(plan.present, known) | await hash_chunks(plan.drafts)
        await finish_in_thread(plan.compare, hashed)
        await a_few_at_once(batches_of(plan.reusable), lambda batch: finish_in_thread(plan.reuse, batch))
        lacking = await asyncio.to_thread(plan.lacking, sources)
        on_progress(left := sum(sum(batch.values()) for _, batch in lacking))
        await a_few_at_once(lacking, fetch)
        await finish_in_thread(plan.finish)


def draft_of(path: str) -> str:
    """Its name has a fixed length, since the file's may be as long as a name can be."""
    folder, _, name = path.rpartition("/")
    return f"{folder}/.{digest_of(os.fsencode(name))[:24]}{DRAFT_SUFFIX}"


class _Plan:
    """Its methods block, and are called in the order in which they stand."""

    def __init__(self, dest: str | os.PathLike[str], force: bool) -> None:
        self.dest = os.path.abspath(dest)
        self.present: dict[str, os.stat_result] = {}  # the files that lie where an item is to be
        self.drafts: dict[str, os.stat_result] = {}
        self.reusable: Sizes = {}
        self._force = force
        self._items: list[ListedItem] = []
        self._is_new = {"": False}  # for each folder that is known to be one
        self._changed: list[ListedItem] = []
        self._found: dict[str, tuple[str, int]] = {}  # by digest: a file and an offset
        self._wanted: dict[str, list[tuple[ListedItem, int]]] = {}  # by digest

    def check(self, sources: Sequence[ItemSource]) -> None:
        self._items = [item for items, _ in sources for item in items]
        check_tree([f"{item.path}/{_LOCK}" if item.kind == "folder" else item.path for item in self._items])
        for item in self._items:
            if f"{DRAFT_SUFFIX}/" in f"{item.path}/".casefold():
                raise DataStoreError(f"cannot write {item.path!r}: such names are for unfinished files")
            if item.kind == "link" and not stays_inside(item.target, item.path.count("/")):
                raise DataStoreError(
                    f"the link {item.path!r} would lead out of {self.dest}, to {item.target!r}. "
                    "Get the folder that holds both, or leave the link out"
                )

    def prepare(self) -> None:
        self._check_names_differ()
        for item in self._items:
            if item.kind == "folder":
                self._make_folder(item.path)
            elif not self._make_folder(item.path.rpartition("/")[0]):
                self._look_at(item)

    def compare(self, hashed: Mapping[str, object]) -> None:
        def chunks_in(path: str, status: os.stat_result | None) -> list[tuple[str, int, int]]:
            if status is None or not isinstance(digests := hashed[path], bytes):
                return []
            return list(ListedItem(path, status.st_size, digests).chunks())

        for path, status in (self.present | self.drafts).items():
            self._found |= {digest: (path, offset) for digest, offset, _ in chunks_in(path, status)}
        for item in self._items:
            path, draft = self._path(item), self._draft(item)
            if item.kind == "folder":
                continue
            if self._is_there(item, hashed.get(path)):
                if draft in self.drafts:
                    os.unlink(draft)
                continue
            self._changed.append(item)
            done = set(chunks_in(draft, self.drafts.get(draft)))
            for digest, offset, size in item.chunks():
                if (digest, offset, size) not in done:
                    self._wanted.setdefault(digest, []).append((item, offset))
                    if digest in self._found:
                        self.reusable[digest] = size

    def reuse(self, batch: Sizes) -> None:
        for digest, size in batch.items():
            try:
                data = read_at(*self._found[digest], size)
            except OSError:
                continue
            if digest_of(data) == digest:
                self.fill({digest: data})

    def lacking(self, sources: Sequence[ItemSource]) -> list[tuple[ChunkSupply, Sizes]]:
        unasked, batches = set(self._wanted), []
        for items, reader in sources:
            sizes = {digest: size for item in items for digest, _, size in item.chunks() if digest in unasked}
            unasked.difference_update(sizes)
            batches += [(reader, batch) for batch in batches_of(sizes)]
        return batches

    def fill(self, chunks: Mapping[str, bytes]) -> None:
        for digest, data in chunks.items():
            for item, offset in self._wanted.pop(digest):
                with self._opened_draft(item) as descriptor:
                    rest = memoryview(data)
                    while rest:
                        rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]

    def finish(self) -> None:
        for item in self._changed:
            if item.kind == "link":
                os.symlink(item.target, self._draft(item))
                continue
            if not item.size:
                with self._opened_draft(item):
                    pass
            if item.modified:
                os.utime(self._draft(item), ns=(item.modified, item.modified))
        for item in self._changed:
            try:
                os.replace(self._draft(item), self._path(item))
            except IsADirectoryError:
                self._require_force(self._path(item), "a folder", "a file")
                remove_tree(Path(self._path(item)))
                os.replace(self._draft(item), self._path(item))

    def _path(self, item: ListedItem) -> str:
        return f"{self.dest}/{item.path}"

    def _draft(self, item: ListedItem) -> str:
        return draft_of(self._path(item))

    @contextlib.contextmanager
    def _opened_draft(self, item: ListedItem) -> Iterator[int]:
        mode = 0o777 if item.kind == "executable" else 0o666
        descriptor = os.open(self._draft(item), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
        try:
            yield descriptor
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._path(item)) from None
        finally:
            os.close(descriptor)

    def _make_folder(self, folder: str) -> bool:
        """Gives whether it is new, and so has nothing to look at."""
        if folder not in self._is_new:
            self._make_folder(folder.rpartition("/")[0])
            status = _status(path := f"{self.dest}/{folder}")
            if is_new := status is None or not stat.S_ISDIR(status.st_mode):
                if status is not None:
                    self._require_force(path, "a link" if os.path.islink(path) else "a file", "a folder")
                    os.unlink(path)
                os.mkdir(path)
            self._is_new[folder] = is_new
        return self._is_new[folder]

    def _look_at(self, item: ListedItem) -> None:
        if status := _status(path := self._path(item)):
            if stat.S_ISDIR(status.st_mode):
                self._require_force(path, "a folder", "a file")
            elif stat.S_ISREG(status.st_mode):
                self.present[path] = status
        if status := _status(draft := self._draft(item)):
            is_sound = stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and _has_kind(status, item)
            if is_sound and status.st_size <= item.size:
                self.drafts[draft] = status
            else:
                os.unlink(draft)

    def _is_there(self, item: ListedItem, digests: object) -> bool:
        path = self._path(item)
        if item.kind == "link":
            return os.path.islink(path) and os.readlink(path) == item.target
        return digests == item.digests and _has_kind(self.present[path], item)

    def _require_force(self, path: str, found: str, needed: str) -> None:
        if not self._force:
            raise DataStoreError(
                f"{path} is {found}, where {needed} is to be written. Move it, or replace it with force=True"
            )

    def _check_names_differ(self) -> None:
        if not os.path.exists(f"{self.dest}/{_LOCK.upper()}"):
            return
        seen: dict[str, str] = {}
        for item in self._items:
            path = item.path
            while path:
                if (other := seen.setdefault(unicodedata.normalize("NFD", path).casefold(), path)) != path:
                    raise DataStoreError(
                        f"{other!r} and {path!r} are one name to the file system of {self.dest}. "
                        "Get them into different folders, or leave one out"
                    )
                path = path.rpartition("/")[0]


def _has_kind(status: os.stat_result, item: ListedItem) -> bool:
    return item.kind == ("executable" if status.st_mode & 0o100 else "file")


def _status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except FileNotFoundError:
        return None


@contextlib.asynccontextmanager
async def _alone_in(dest: str) -> AsyncIterator[None]:
    """Writers take turns, as the ranks of one pod must when each gets the same key."""
    held = contextlib.ExitStack()
    try:
        while not await finish_in_thread(_try_lock, dest, held):  # noqa: ASYNC110  (another process has it)
            await asyncio.sleep(_LOCK_POLL)
        yield
    finally:
        await finish_in_thread(held.close)


def _try_lock(dest: str, held: contextlib.ExitStack) -> bool:
    try:
        os.makedirs(dest, exist_ok=True)
    except FileExistsError:
        raise NotADirectoryError(f"{dest} is not a folder. Name the folder to write into") from None
    with contextlib.ExitStack() as opened:
        descriptor = os.open(path := f"{dest}/{_LOCK}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        opened.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _HAS_NO_LOCKS:
                raise
        if (named := _status(path)) is None or not os.path.samestat(named, os.fstat(descriptor)):
            return False  # its last holder has removed it
        opened.callback(Path(path).unlink, missing_ok=True)
        held.push(opened.pop_all())
        return True
