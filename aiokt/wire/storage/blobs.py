"""Files kept under the hash of their content, and moving them to and from a peer."""

import asyncio
import contextlib
import fcntl
import hashlib
import io
import os
import re
import time
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Literal, Protocol

from aiokt.wire.errors import Error, LimitExceeded, ProtocolError
from aiokt.wire.schema.rules import are_digests, check_digest
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.storage.atomic import flush_to_disk
from aiokt.wire.storage.manifest import MAX_MANIFEST_BYTES, MAX_TOTAL_BYTES, Entry, parse_manifest

BATCH_BYTES = 1 << 20
_PIECE_OVERHEAD = 100  # the digest and framing, so that tiny files also fill a batch
_DIGESTS_PER_QUESTION = 10_000
_DIGESTS_PER_READ = 1000
_FLUSHING_THREADS = 16
_CLOCK_TICK = 0.02  # by which a file's times may lag the clock
_UPLOAD_ID = re.compile(r"[\w-]{1,64}", re.ASCII)

Operate = Callable[[str, dict[str, Any]], Awaitable[Any]]  # performs an operation at a peer
Piece = tuple[str, int, bytes, bool]  # digest, offset, data, last


class UploadGap(ValueError):
    """A piece came without those before it."""


class Openable(Protocol):
    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...


class FileSource(str):
    """A file's path. Making a `Path` for each would take a third of the time to package a project."""

    __slots__ = ()

    def open(self, mode: Literal["rb"], /) -> IO[bytes]:
        return open(self, mode)

    def read_bytes(self) -> bytes:
        return Path(self).read_bytes()


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of_file(path: str | Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while data := file.read(1 << 16):
            digest.update(data)
    return digest.hexdigest()


def stamp_of(status: os.stat_result) -> str:
    """It changes when the file does."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class BlobStore:
    """A directory of blobs. Every method blocks, and may run in several threads or processes at once.

    A blob gets its name only once it is whole, checked and (if `durable`) on the disk. Its
    modification time says when it was last wanted.
    """

    def __init__(self, directory: str | os.PathLike[str], *, durable: bool = True) -> None:
        self.directory = Path(directory)
        # The directory's name is the format's version.
        self._whole = os.path.join(directory, "sha256")
        self._partial = os.path.join(directory, "partial")
        self._durable = durable

    def path(self, digest: str) -> Path:
        return Path(self._whole, check_digest(digest))

    def manifest(self, digest: str) -> list[Entry]:
        try:
            with self.path(digest).open("rb") as file:
                # Any blob can be named as a manifest, so read only enough to know that it is too large.
                data = file.read(min(os.fstat(file.fileno()).st_size, MAX_MANIFEST_BYTES + 1))
        except FileNotFoundError:
            raise FileNotFoundError(f"blob {digest} was never uploaded, or has expired") from None
        return parse_manifest(data)

    def needed_by(self, spec: ServiceSpec) -> set[str]:
        """Raises ValueError for a bad manifest."""
        return spec.blobs() | {entry.digest for each in spec.manifests() for entry in self.manifest(each)}

    def sizes(self, spec: ServiceSpec) -> dict[str, int | None]:
        """As `needed_by`, but passing over manifests that are lost. Only a manifest tells a size."""
        sizes: dict[str, int | None] = dict.fromkeys(spec.blobs())
        for manifest in spec.manifests():
            with contextlib.suppress(FileNotFoundError):
                sizes |= {entry.digest: entry.size for entry in self.manifest(manifest)}
        return sizes

    def absent(self, digests: Iterable[str]) -> list[str]:
        """Unlike `missing`, it writes nothing."""
        return [digest for digest in digests if not os.path.exists(f"{self._whole}/{check_digest(digest)}")]

    def read(self, digests: Iterable[str], offset: int = 0) -> list[list[Any]]:
        """One batch of pieces, from `offset` in the first blob on. Blobs that are not stored are left out."""
        batch, room = [], BATCH_BYTES
        for digest in digests:
            with contextlib.suppress(FileNotFoundError), self.path(digest).open("rb") as file:
                file.seek(offset)
                data = file.read(room)
                batch.append([digest, offset, data, len(data) < room])
                if (room := room - len(data) - _PIECE_OVERHEAD) <= 0:
                    break
            offset = 0
        return batch

    def missing(self, digests: Iterable[str]) -> list[str]:
        """Those not stored. The others count as new again, so that `collect` spares them."""
        absent, asked = [], list(digests)
        with self._locked(fcntl.LOCK_SH), open_directory(self._whole) as whole:
            for digest in dict.fromkeys(asked if are_digests(asked) else map(check_digest, asked)):
                try:
                    os.utime(digest, dir_fd=whole)
                except FileNotFoundError:
                    absent.append(digest)
        return absent

    def write(self, upload: str, pieces: Iterable[Sequence[Any]]) -> None:
        """Take `[digest, offset, data, last]` pieces; those of one blob come in order."""
        if not isinstance(upload, str) or not _UPLOAD_ID.fullmatch(upload):
            raise ValueError(f"{upload!r:.100} is not an upload id: use up to 64 letters, digits, - and _")
        finished: dict[str, str] = {}
        with self._locked(fcntl.LOCK_SH):
            for digest, offset, data, last in map(checked_piece, pieces):
                if digest in finished:
                    continue  # a piece too many must not change what was verified
                draft = f"{self._partial}/{upload}.{digest}"
                try:
                    _extend(draft, offset, data)
                    if last:
                        if (digest_of_file(draft) if offset else digest_of(data)) != digest:
                            raise ValueError(f"the data uploaded as blob {digest} has another hash")
                        finished[digest] = draft
                except BaseException:
                    Path(draft).unlink(missing_ok=True)
                    raise
            self._publish(finished)

    def add(self, chunks: Mapping[str, bytes | memoryview]) -> None:
        """For a caller that knows their hashes to be right. They are not flushed."""
        with self._locked(fcntl.LOCK_SH):
            for digest, data in chunks.items():
                draft = Path(self._partial, f"{os.urandom(8).hex()}.{check_digest(digest)}")
                try:
                    draft.write_bytes(data)
                    os.replace(draft, f"{self._whole}/{digest}")
                except BaseException:
                    draft.unlink(missing_ok=True)
                    raise

    def flush(self, digests: Collection[str]) -> None:
        if digests:
            _flush_all([f"{self._whole}/{check_digest(digest)}" for digest in digests])
            flush_to_disk(self._whole)

    def lacking(self, sizes: Mapping[str, int]) -> list[str]:
        """Those not stored, or cut short, as a power cut can leave one that was not flushed."""
        return [
            digest
            for digest, size in sizes.items()
            if not (found := self._stat(digest)) or found.st_size != size
        ]

    def checked_chunks(self, digests: Iterable[str]) -> list[bytes]:
        """Raises FileNotFoundError. One that is damaged is deleted, so that it is sent again."""
        chunks = []
        for digest in digests:
            try:
                chunks.append(self.path(digest).read_bytes())
            except FileNotFoundError:
                raise FileNotFoundError(f"its chunk {digest[:12]} is missing") from None
            if digest_of(chunks[-1]) != digest:
                self.remove([digest])
                raise FileNotFoundError(f"its chunk {digest[:12]} is damaged")
        return chunks

    def are_intact(self, sizes: Mapping[str, int], checked: float | None) -> bool:
        """Those that have not changed since they were `checked` are not read again."""
        try:
            return all(
                (found := self._stat(digest)) is not None
                and found.st_size == size
                and (
                    found.st_ctime + _CLOCK_TICK < (checked or 0)
                    or digest_of_file(self.path(digest)) == digest
                )
                for digest, size in sizes.items()
            )
        except FileNotFoundError:
            return False

    def remove(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self.path(digest).unlink(missing_ok=True)

    def _stat(self, digest: str) -> os.stat_result | None:
        try:
            return os.stat(f"{self._whole}/{check_digest(digest)}")
        except FileNotFoundError:
            return None

    def collect(self, keep: set[str], older_than: float) -> None:
        """Delete partial uploads, and blobs not in `keep`, that nobody wanted for `older_than` seconds."""
        cutoff = time.time() - older_than  # before the wait for the lock, during which more may be wanted
        with self._locked(fcntl.LOCK_EX):
            for directory in (self._whole, self._partial):
                for name in set(os.listdir(directory)) - keep:
                    with contextlib.suppress(FileNotFoundError):  # a reader found it damaged
                        if os.stat(path := f"{directory}/{name}").st_mtime <= cutoff:
                            os.unlink(path)

    def _publish(self, drafts: dict[str, str]) -> None:
        flush = self._durable and drafts
        if flush:
            _flush_all(list(drafts.values()))
        for digest, draft in drafts.items():
            os.replace(draft, f"{self._whole}/{digest}")
        if flush:
            flush_to_disk(self._whole)

    @contextlib.contextmanager
    def _locked(self, how: int) -> Iterator[None]:
        for directory in (self.directory, self._whole, self._partial):
            os.makedirs(directory, mode=0o700, exist_ok=True)
        with open(self.directory / "lock", "a+b") as lock:
            fcntl.flock(lock, how)
            yield


@contextlib.contextmanager
def open_directory(path: str | Path) -> Iterator[int]:
    """Names are found sooner from a descriptor than by a long path."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush_all(paths: list[str]) -> None:
    """A journal commits concurrent flushes together, where serial ones each wait for the disk."""
    shares = filter(None, (paths[number::_FLUSHING_THREADS] for number in range(_FLUSHING_THREADS)))
    with ThreadPoolExecutor(_FLUSHING_THREADS) as pool:
        list(pool.map(lambda share: list(map(flush_to_disk, share)), shares))


def checked_piece(piece: object) -> Piece:
    match piece:
        case [digest, int(offset), bytes() | bytearray() | memoryview() as data, bool(last)] if offset >= 0:
            if offset + len(data) > MAX_TOTAL_BYTES:
                raise LimitExceeded(f"a file may take {MAX_TOTAL_BYTES >> 30} GiB at most")
            return check_digest(digest), offset, bytes(data), last
    raise ValueError("a piece of a blob must be [digest, offset, data, last]")


def _extend(draft: str, offset: int, data: bytes) -> None:
    with open(draft, "ab" if offset else "wb") as file:
        if (received := file.tell()) != offset:
            raise UploadGap(f"an upload resumed at byte {offset}, but {received} had arrived; send it again")
        file.write(data)


async def pull(operate: Operate, limits: Mapping[str, int]) -> AsyncGenerator[list[Piece], None]:
    """Batches of those blobs that a peer has, each in order and within its limit. Hashes are not checked."""
    digests, start, offset = list(limits), 0, 0
    while asked := digests[start : start + _DIGESTS_PER_READ]:
        answer = await operate("blobs.read", {"digests": asked, "offset": offset})
        batch, done = [checked_piece(piece) for piece in answer], 0
        for digest, at, data, last in batch:
            expected = asked[done : done + 1] if offset else asked[done:]
            if digest not in expected or at != offset or at + len(data) > limits[digest]:
                raise ProtocolError(f"it sent a piece of blob {digest} that was not asked for")
            if not last and not done and len(data) < BATCH_BYTES:  # or it could go on for ever
                raise ProtocolError(f"it sent too little of blob {digest}")
            done, offset = asked.index(digest, done) + last, 0 if last else at + len(data)
        if batch:
            yield batch
        elif offset:
            raise ProtocolError(f"it broke off in the middle of blob {asked[0]}")
        start += done if batch else len(asked)


async def push(operate: Operate, sources: Mapping[str, Openable | bytes]) -> None:
    """Give a peer the blobs it lacks."""
    await send(operate, {digest: sources[digest] for digest in await lacked_by(operate, list(sources))})


async def lacked_by(operate: Operate, digests: list[str]) -> list[str]:
    """Whatever a peer answers, this is a part of `digests`."""
    lacking: set[str] = set()
    for start in range(0, len(digests), _DIGESTS_PER_QUESTION):
        asked = digests[start : start + _DIGESTS_PER_QUESTION]
        lacking.update(await operate("blobs.missing", {"digests": asked}))
    return [digest for digest in digests if digest in lacking]


async def send(operate: Operate, sources: Mapping[str, Openable | bytes]) -> None:
    if not sources:
        return
    upload = os.urandom(12).hex()
    pieces = (piece for digest, source in sources.items() for piece in _pieces(digest, source))
    while batch := await asyncio.to_thread(_next_batch, pieces):
        await operate("blobs.write", {"upload": upload, "pieces": batch})


def _next_batch(pieces: Iterator[list[Any]]) -> list[list[Any]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[2]) + _PIECE_OVERHEAD
        if size >= BATCH_BYTES:
            break
    return batch


def _pieces(digest: str, source: Openable | bytes) -> Iterator[list[Any]]:
    name = source if isinstance(source, Path | FileSource) else f"blob {digest}"
    seen, offset, last = hashlib.sha256(), 0, False
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
            while not last:
                data = file.read(BATCH_BYTES)
                seen.update(data)
                last = len(data) < BATCH_BYTES
                if last and seen.hexdigest() != digest:
                    raise Error(f"{name} changed while it was being sent. Try again, or list it in .ktignore")
                yield [digest, offset, data, last]
                offset += len(data)
    except OSError as error:
        raise Error(f"{name} could not be read while it was being sent: {error.strerror}") from error
