"""What an object of the data store is made of: a value's parts or a folder's files, each in chunks.

The format is a series of msgpack scalars: the version, the codec or nil, and then each item's fields.
An item's chunks are the SHA-256 digests, joined, of each 4 MiB of it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import msgpack

from aiokt.wire.errors import LimitExceeded
from aiokt.wire.storage.manifest import MAX_FILES, check_tree

LISTING_VERSION = 1
CHUNK_BYTES = 4 << 20  # a whole number of pages, so that chunks can be mapped side by side
MAX_LISTING_BYTES = 30 << 20  # it travels as an operation's argument
DRAFT_SUFFIX = ".aiokt-part"  # of a file that is being written, which is never listed
_DIGEST_BYTES = 32
_KINDS = ("file", "executable", "folder", "link")

Sizes = dict[str, int]  # of chunks, by digest


class ListedItem(NamedTuple):
    path: str  # relative, with forward slashes. A value's parts are numbered
    size: int = 0
    digests: bytes = b""
    kind: Literal["file", "executable", "folder", "link"] = "file"  # a folder is listed only if it is empty
    target: str = ""  # of a link
    modified: int = 0  # nanoseconds since the epoch

    def chunks(self) -> Iterator[tuple[str, int, int]]:
        """The digest, offset and size of each."""
        for number, offset in enumerate(range(0, self.size, CHUNK_BYTES)):
            digest = self.digests[number * _DIGEST_BYTES : (number + 1) * _DIGEST_BYTES]
            yield digest.hex(), offset, min(CHUNK_BYTES, self.size - offset)


@dataclass(frozen=True)
class Listing:
    """With many items, every method blocks."""

    items: Sequence[ListedItem]
    codec: str | None = None  # of a value

    @cached_property
    def size(self) -> int:
        return sum(item.size for item in self.items)

    @cached_property
    def sizes(self) -> Sizes:
        sizes: Sizes = {}
        for item in self.items:
            for digest, _, size in item.chunks():
                if sizes.setdefault(digest, size) != size:
                    raise ValueError(f"the listing gives the chunk {digest} two sizes")
        return sizes

    def pack(self) -> bytes:
        scalars = itertools.chain((LISTING_VERSION, self.codec), *self.items)
        packed = b"".join(map(msgpack.Packer(unicode_errors="surrogatepass").pack, scalars))
        check_size(len(self.items), len(packed))
        return packed

    @classmethod
    def parse(cls, packed: bytes) -> Self:
        """One whose items are safe to create under one directory, or a `ValueError` that says why not."""
        check_size(0, len(packed))
        scalars = msgpack.Unpacker(max_array_len=0, max_map_len=0, unicode_errors="surrogatepass")
        scalars.feed(packed)
        version, codec = next(scalars, None), next(scalars, None)
        if version != LISTING_VERSION:
            raise ValueError(f"the data has format {version!r:.20}, and this aiokt reads 1; upgrade it")
        rows = zip(*[scalars] * len(ListedItem._fields), strict=True)
        items = list(map(_item, itertools.islice(rows, MAX_FILES + 1)))
        check_size(len(items), 0)
        if scalars.tell() != len(packed) or not isinstance(codec, str | None):
            raise ValueError("the listing is malformed")
        check_tree([item.path for item in items])
        listing = cls(items, codec)
        listing.sizes  # noqa: B018  (checks them, and in this thread)
        return listing


def stays_inside(target: str, depth: int) -> bool:
    """Whether a link that lies `depth` folders down cannot lead above them, even by way of such others."""
    names = [name for name in target.split("/") if name not in ("", ".")]
    climbs = names.count("..")
    is_relative = bool(target) and not target.startswith("/") and "\0" not in target
    return is_relative and climbs <= depth and ".." not in names[climbs:]


def _item(row: tuple[Any, ...]) -> ListedItem:
    item = ListedItem(*row)
    if tuple(map(type, row)) != (str, int, bytes, str, str, int) or item.kind not in _KINDS or item.size < 0:
        raise ValueError(f"an item of a listing must be {', '.join(ListedItem._fields)}")
    if len(item.digests) != -(-item.size // CHUNK_BYTES) * _DIGEST_BYTES:
        raise ValueError(f"the listing has the wrong number of chunks for {item.path!r:.200}")
    return item


def check_size(items: int, packed: int) -> None:
    if items > MAX_FILES or packed > MAX_LISTING_BYTES:
        raise LimitExceeded(
            f"at most {MAX_FILES:,} files can be stored at once, whose names and hashes take up to "
            f"{MAX_LISTING_BYTES >> 20} MiB; send them in several parts"
        )
