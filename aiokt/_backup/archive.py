"""The backup file: a ZIP archive, whose layout `docs/backup.md` gives. Everything here blocks."""

import contextlib
import hashlib
import json
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.errors import Error
from aiokt.wire.schema.backup import JOBS_PAGE_LIMIT, SavedJob, SavedSecret, SavedService
from aiokt.wire.schema.rules import require
from aiokt.wire.storage.atomic import replacing
from aiokt.wire.storage.blobs import Piece, digest_of
from aiokt.wire.version import VERSION

T = TypeVar("T")

FORMAT = 1
_INDEX = "aiokt-backup.json"
# What reading a damaged archive can raise. A bad flag may even claim a password, or another compression.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError, Error)


@dataclass(frozen=True)
class BackupIndex:
    format: int
    version: str  # of the aiokt that wrote it
    namespace: str
    created: float
    contents: dict[str, str] = field(default_factory=dict)  # each member but the blobs, with its SHA-256


def _blob(digest: str) -> str:
    return f"blobs/{digest}"


class BackupWriter:
    def __init__(self, archive: zipfile.ZipFile, namespace: str) -> None:
        self.blobs: set[str] = set()
        self.index = BackupIndex(FORMAT, VERSION, namespace, time.time())
        self._archive = archive
        self._pages = 0
        self._member: IO[bytes] | None = None
        self._hash = hashlib.sha256()

    def add_service(self, service: SavedService) -> None:
        self._add(f"services/{service.name}.json", json.dumps(dataclass_codec.dump(service)).encode())

    def add_jobs(self, jobs: Sequence[SavedJob]) -> None:
        self._pages += 1
        page = plain.pack(dataclass_codec.dump(jobs))
        if len(page) > JOBS_PAGE_LIMIT:
            raise Error(f"the results of job {jobs[-1].id} take more than {JOBS_PAGE_LIMIT >> 20} MiB")
        self._add(f"jobs/{self._pages:08}.msgpack", page)

    def add_secret(self, secret: SavedSecret) -> None:
        self._add(f"secrets/{secret.name}.msgpack", plain.pack(dataclass_codec.dump(secret)))

    def add_pieces(self, pieces: Sequence[Piece]) -> None:
        for digest, _, data, last in pieces:
            if self._member is None:
                self._member = self._archive.open(_blob(digest), "w", force_zip64=not last)
                self._hash = hashlib.sha256()
            self._member.write(data)
            self._hash.update(data)
            if last:
                self.close_blob()
                if self._hash.hexdigest() != digest:
                    raise Error(f"the gateway's copy of blob {digest} is damaged")
                self.blobs.add(digest)

    def close_blob(self) -> None:
        member, self._member = self._member, None
        if member is not None:
            member.close()

    def _add(self, name: str, data: bytes) -> None:
        self._archive.writestr(name, data)
        self.index.contents[name] = digest_of(data)


@contextlib.contextmanager
def writing(path: Path, namespace: str) -> Iterator[BackupWriter]:
    """The file appears, whole and private, only if the block ends well."""
    earlier = _index_of_earlier(path)
    if earlier and earlier.namespace != namespace:
        raise ValueError(
            f"{path} is a backup of {earlier.namespace}, so it is not replaced; name another file"
        )
    with (
        replacing(path.resolve(), mode=0o600, durable=True) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        writer = BackupWriter(archive, namespace)
        try:
            yield writer
        finally:
            writer.close_blob()
        if earlier and earlier.contents and not writer.index.contents:  # as after a loss of everything
            raise Error(f"{namespace} is empty and {path} is not, so it is not replaced; name another file")
        archive.writestr(_INDEX, json.dumps(dataclass_codec.dump(writer.index), indent=1))


def _index_of_earlier(path: Path) -> BackupIndex | None:
    """None if there is nothing to lose. Raises if what is there is no backup."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return None
    if path.is_file():
        with contextlib.suppress(*_DAMAGE), zipfile.ZipFile(path) as archive:
            return dataclass_codec.load(BackupIndex, json.loads(_read(archive, _INDEX)), strict=False)
    raise ValueError(f"{path} exists and is no backup, so it is not replaced; name another file")


@dataclass(frozen=True)
class _Member:
    archive: zipfile.ZipFile
    name: str

    def open(self, mode: Literal["rb"], /) -> IO[bytes]:
        return self.archive.open(self.name)


class BackupReader:
    def __init__(self, archive: zipfile.ZipFile, index: BackupIndex) -> None:
        self.index = index
        self.services, self.pages, self.secrets = (
            sorted(name for name in index.contents if name.startswith(f"{kind}/"))
            for kind in ("services", "jobs", "secrets")
        )
        self._archive = archive

    def service(self, member: str) -> SavedService:
        return dataclass_codec.load(SavedService, json.loads(self._read(member)))

    def jobs(self, member: str) -> list[SavedJob]:
        """The newest first, within a page and from page to page."""
        return dataclass_codec.load(list[SavedJob], plain.unpack(self._read(member)))

    def secret(self, member: str) -> SavedSecret:
        return dataclass_codec.load(SavedSecret, plain.unpack(self._read(member)))

    def blobs(self, service: SavedService) -> dict[str, _Member]:
        return {digest: _Member(self._archive, _blob(digest)) for digest in service.blobs}

    def verify(self) -> None:
        known = {*self.services, *self.pages, *self.secrets}
        for member in self.index.contents.keys() - known:
            raise ValueError(f"{member} is of an unknown kind")
        for digest in {digest for member in self.services for digest in self.service(member).blobs}:
            with self._archive.open(_info(self._archive, _blob(digest))) as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
            require(found == digest, f"{_blob(digest)} has been changed")
        for member in self.pages:
            self.jobs(member)
        for member in self.secrets:
            self.secret(member)

    def _read(self, member: str) -> bytes:
        data = _read(self._archive, member)
        require(digest_of(data) == self.index.contents[member], f"{member} has been changed")
        return data


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BackupReader]:
    """Reads all of it first. Raises a ValueError that says why, unless it is a whole backup."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        require(is_zip, f"{path} is not a backup: `kt backup` writes a ZIP archive, and this is none")
        with _blaming(f"{path} is cut short or damaged"):
            archive = zipfile.ZipFile(file)
        require(_INDEX in archive.namelist(), f"{path} is not a backup: the archive has no {_INDEX}")
        with _blaming(f"{path} is damaged"):
            index: Any = json.loads(_read(archive, _INDEX))
            require(isinstance(index, dict) and "format" in index, f"{_INDEX} names no format")
        writer = f"aiokt {index.get('version')!s:.30}"
        require(
            index["format"] == FORMAT,
            f"{path} has format {index['format']!r:.20}, from {writer}. This aiokt reads {FORMAT}: upgrade",
        )
        other = "" if index.get("version") == VERSION else f", or needs {writer}, which wrote it"
        with _blaming(f"{path} is damaged{other}"):
            reader = BackupReader(archive, dataclass_codec.load(BackupIndex, index))
            reader.verify()
        yield reader


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{what}: {str(error) or 'it ends too soon'}. Nothing was changed") from None


def _info(archive: zipfile.ZipFile, member: str) -> zipfile.ZipInfo:
    try:
        return archive.getinfo(member)
    except KeyError:
        raise ValueError(f"{member} is missing") from None


def _read(archive: zipfile.ZipFile, member: str) -> bytes:
    info = _info(archive, member)
    require(info.file_size <= JOBS_PAGE_LIMIT, f"{member} is too large")
    with archive.open(info) as file:
        return file.read(info.file_size + 1)
