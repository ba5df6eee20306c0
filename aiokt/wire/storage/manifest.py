"""The list of files in a snapshot, each named by the hash of its content.

The format is ASCII JSON: `{"version": 1, "files": [[path, digest, size, executable], ...]}`, sorted by path.
Bytes of a name that are not UTF-8 are written as lone surrogates, as `os.fsdecode` gives them.
"""

import functools
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from aiokt.wire.errors import LimitExceeded
from aiokt.wire.schema.rules import are_digests, check_digest

FORMAT_VERSION = 1
MAX_FILES = 200_000
MAX_TOTAL_BYTES = 32 << 30
MAX_MANIFEST_BYTES = 64 << 20
MAX_PATH_LENGTH = 4096

_NOT_NAMES = frozenset({"", ".", ".."})


class Entry(NamedTuple):
    path: str  # relative, with forward slashes
    digest: str  # SHA-256, in hex
    size: int
    executable: bool = False


_new_entry: Callable[[Any], Entry] = functools.partial(tuple.__new__, Entry)


def pack_manifest(entries: Iterable[Entry]) -> bytes:
    """The same files give the same bytes, in whatever order they come."""
    files = sorted(entries)
    check_limits(len(files), sum(entry.size for entry in files))
    return json.dumps({"version": FORMAT_VERSION, "files": files}, separators=(",", ":")).encode()


def parse_manifest(data: bytes) -> list[Entry]:
    """Entries that are safe to create under one directory, or a `ValueError` that says why not."""
    rows = _rows(data)
    check_limits(len(rows), 0)
    entries = list(map(_new_entry if _are_sound(rows) else _entry, rows))
    check_limits(len(entries), sum(entry.size for entry in entries))
    check_tree([entry.path for entry in entries])
    return entries


def check_limits(files: int, total_bytes: int) -> None:
    if files > MAX_FILES:
        raise LimitExceeded(f"more than {MAX_FILES:,} files cannot be sent at once")
    if total_bytes > MAX_TOTAL_BYTES:
        raise LimitExceeded(f"more than {MAX_TOTAL_BYTES >> 30} GiB of files cannot be sent at once")


def _rows(data: bytes) -> list[object]:
    if len(data) > MAX_MANIFEST_BYTES:
        raise LimitExceeded(f"a manifest may take {MAX_MANIFEST_BYTES >> 20} MiB at most")
    # Each of these can become an object of 60 bytes. A file takes five, and more only for an odd name.
    check_limits(sum(map(data.count, b"[{,")) // 10, 0)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the manifest is not valid JSON: {error}") from None
    match document:
        case {"version": version} if version != FORMAT_VERSION:
            raise ValueError(
                f"the manifest has format {version!r:.20}, and this aiokt reads {FORMAT_VERSION}; upgrade it"
            )
        case {"version": _, "files": list(rows)}:
            return rows
    raise ValueError("the manifest must be an object with 'version' and a list of 'files'")


def _are_sound(rows: list[Any]) -> bool:
    """As `_entry` would find, but by columns, which is several times as fast."""
    if set(map(type, rows)) != {list} or set(map(len, rows)) != {4}:
        return False
    _, digests, sizes, _ = columns = list(zip(*rows, strict=True))
    types = [set(map(type, column)) for column in columns]
    return types == [{str}, {str}, {int}, {bool}] and min(sizes) >= 0 and are_digests(digests)


def _entry(row: object) -> Entry:
    if type(row) is list and len(row) == 4:
        path, digest, size, executable = row
        if type(path) is str and type(size) is int and size >= 0 and type(executable) is bool:
            return Entry(path, check_digest(digest), size, executable)
    raise ValueError("a file in the manifest must be [path, digest, size, executable]")


def check_tree(paths: list[str]) -> None:
    files: set[str] = set()
    directories: set[str] = set()
    are_plain = _are_plain(paths)
    for path in paths:
        if problem := "is listed twice" if path in files else not are_plain and _problem_with(path):
            raise ValueError(f"the manifest path {path!r:.200} {problem}")
        files.add(path)
        while (path := path.rpartition("/")[0]) and path not in directories:
            directories.add(path)
        if len(directories) > MAX_FILES:
            raise LimitExceeded(f"more than {MAX_FILES:,} directories cannot be sent at once")
    if clashes := files & directories:
        raise ValueError(f"the manifest path {min(clashes)!r:.200} is both a file and a directory")


def _are_plain(paths: list[str]) -> bool:
    """Whether it is clear, from all at once, that there is no problem with any."""
    joined = f"/{'/'.join(paths)}/"
    is_odd = any(each in joined for each in ("\0", "//", "/./", "/../"))
    return joined.isascii() and not is_odd and max(map(len, paths)) <= MAX_PATH_LENGTH


def _problem_with(path: str) -> str | None:
    if len(path) > MAX_PATH_LENGTH:
        return f"is longer than {MAX_PATH_LENGTH} characters"
    if "\0" in path:
        return "contains a NUL"
    if not _NOT_NAMES.isdisjoint(names := path.split("/")):
        if path.startswith("/"):
            return "is absolute"
        return "leaves its directory" if ".." in names else "has an empty or '.' part"
    if not path.isascii() and not _spells_its_bytes(path):
        return "is not a file name"
    return None


def _spells_its_bytes(path: str) -> bool:
    # Escaped bytes that form valid UTF-8 would be a second spelling of another path.
    try:
        return path.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape") == path
    except UnicodeEncodeError:
        return False
