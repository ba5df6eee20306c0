"""One namespace's part of the bucket. Its objects never change, and no name is used twice.

    sha256/<first digit>/<digest>.<id>   a copy of a blob
    wanted/<id>                          digests that someone has asked after, one a line
    condemned/<id>                       paths of copies that may be deleted at any moment, one a line

Whoever asks after blobs writes to `wanted/` and then reads `condemned/`. A collector writes to `condemned/`
and then reads `wanted/`. So at least one sees the other, and copies the blob anew before it goes on.
A deletion names one copy, so however late it arrives, it cannot hit the new one.
"""

import asyncio
import itertools
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from aiokt_gateway.store.objects.bucket import PAGE, REQUESTS_AT_ONCE, Bucket, ListedObject
from aiokt_gateway.tasks import for_each

ROOT = "blobs/v1"
_DIGITS = "0123456789abcdef"  # so that a listing is 16 short ones at once
_COPY = re.compile(r"([0-9a-f]{64})\.[0-9a-f]+")

Copies = dict[str, list[ListedObject]]  # by digest, the newest last


def digest_in(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0]


class Catalog:
    def __init__(self, bucket: Bucket, namespace: str) -> None:
        self._bucket = bucket
        self._root = f"{ROOT}/{namespace}"
        self._clock = itertools.count()
        self._listing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._listed: dict[str, tuple[int, Copies]] = {}  # by first digit, with when the listing began
        self._counts: dict[str, int] = {}  # of blobs, when each was last listed

    async def add(self, digest: str, blob: Path | bytes) -> None:
        path = f"{self._root}/sha256/{digest[0]}/{digest}.{_new_id()}"
        await (self._bucket.put_file(path, blob) if isinstance(blob, Path) else self._bucket.put(path, blob))

    async def copies(self, digests: Collection[str] | None = None, *, fresh: bool = True) -> Copies:
        """Of these blobs, or of all. A `fresh` listing began after the question, and others may share it."""
        asked = next(self._clock) if fresh else -1
        shards: dict[str, Copies] = {}

        by_digit = defaultdict(list)
        for digest in digests or ():
            by_digit[digest[0]].append(digest)

        async def list_shard(digit: str) -> None:
            if fresh and 0 < len(few := by_digit.get(digit, [])) < self._counts.get(digit, 0) / PAGE:
                shards[digit] = await self._look_up(digit, few)
                return
            async with self._listing[digit]:
                if digit not in self._listed or self._listed[digit][0] < asked:
                    self._listed[digit] = next(self._clock), await self._list(digit)
                    self._counts[digit] = len(self._listed[digit][1])
                shards[digit] = self._listed[digit][1]

        await for_each(_DIGITS if digests is None else by_digit, list_shard, len(_DIGITS))
        if digests is None:
            return {digest: copies for shard in shards.values() for digest, copies in shard.items()}
        return {digest: copies for digest in digests if (copies := shards[digest[0]].get(digest))}

    def forget_listings(self) -> None:
        self._listed.clear()

    async def want(self, digests: Iterable[str]) -> None:
        await self._note("wanted", digests)

    async def wanted_since(self, cutoff: float) -> set[str]:
        """Deletes the notes from before."""
        wanted: set[str] = set()

        async def read(note: ListedObject) -> None:
            if note.written > cutoff:
                wanted.update(await self._lines(note))
            else:
                await self._bucket.delete(note.path)

        await for_each(await self._bucket.list(f"{self._root}/wanted"), read, REQUESTS_AT_ONCE)
        return wanted

    async def condemn(self, copies: Iterable[ListedObject]) -> None:
        await self._note("condemned", (copy.path for copy in copies))

    async def condemned(self) -> tuple[set[str], list[str]]:
        """The paths of the copies, and of the notes that name them."""
        notes = await self._bucket.list(f"{self._root}/condemned")
        paths = {path for note in notes for path in await self._lines(note)}
        return {path for path in paths if path.startswith(f"{self._root}/sha256/")}, [
            note.path for note in notes
        ]

    async def _look_up(self, digit: str, digests: list[str]) -> Copies:
        """A page for each, so that a small question costs no more as the bucket grows."""
        copies: Copies = {}
        for digest in digests:
            copies |= await self._list(digit, digest)
        if digit in self._listed:
            self._listed[digit][1].update(copies)
        return copies

    async def _list(self, digit: str, starting: str = "") -> Copies:
        copies: Copies = {}
        for listed in sorted(await self._bucket.list(f"{self._root}/sha256/{digit}", starting)):
            if found := _COPY.fullmatch(listed.path.rpartition("/")[2]):
                copies.setdefault(found[1], []).append(listed)
        return copies

    async def _note(self, folder: str, lines: Iterable[str]) -> None:
        await self._bucket.put(f"{self._root}/{folder}/{_new_id()}", "\n".join(lines).encode())

    async def _lines(self, note: ListedObject) -> list[str]:
        return (await self._bucket.get(note.path) or b"").decode(errors="replace").split()


def _new_id() -> str:
    """In order of time, so that a listing which is under way meets a blob's new copy if it misses the old."""
    return f"{time.time_ns():016x}{secrets.token_hex(4)}"
