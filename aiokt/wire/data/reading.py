"""Reading an object's chunks from whichever of its holders gives them right."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import DataLost, Error, TransientError
from aiokt.wire.schema.data import ChunkHolder
from aiokt.wire.storage.blobs import BlobStore, Operate, digest_of
from aiokt.wire.storage.listing import Sizes

_REASONS_SHOWN = 3
_SETBACK_FACTOR = 30  # times what a failure cost, or each batch would wait for the same dead pods


class ChunkSource(NamedTuple):
    name: str
    read: Callable[[list[str]], Awaitable[Any]]
    is_lasting: bool = False  # so that its silence means a delay, not a loss


def through_gateway(gateway: Operate, id: str, holder: ChunkHolder) -> ChunkSource:
    if not holder.replica:
        return ChunkSource(
            "the store", lambda digests: gateway("data.read", {"id": id, "digests": digests}), True
        )
    where = {"id": id, "name": holder.service, "replica": holder.replica}
    return ChunkSource(holder.replica, lambda digests: gateway("data.relay", where | {"digests": digests}))


def in_directory(directory: str) -> ChunkSource:
    def read(digests: list[str]) -> list[bytes]:
        return [store.path(digest).read_bytes() for digest in digests]

    store = BlobStore(directory)
    return ChunkSource("this machine", lambda digests: asyncio.to_thread(read, digests))


class ChunkReader:
    """A source that fails goes to the back for a while. When all have, `find` is asked for others, once."""

    def __init__(
        self, sources: Sequence[ChunkSource], find: Callable[[], Awaitable[Sequence[ChunkSource]]]
    ) -> None:
        self._sources = sources
        self._find = find
        self._setbacks: dict[ChunkSource, tuple[int, float]] = {}  # how many, and until when the last counts

    async def read(self, batch: Sizes) -> dict[str, bytes]:
        failures: dict[ChunkSource, Exception] = {}
        if (chunks := await self._from_any(batch, failures)) is None:
            self._sources, self._setbacks, failures = await self._find(), {}, {}
            if (chunks := await self._from_any(batch, failures)) is None:
                raise _verdict(failures)
        return chunks

    async def _from_any(
        self, batch: Sizes, failures: dict[ChunkSource, Exception]
    ) -> dict[str, bytes] | None:
        while untried := [each for each in self._sources if each not in failures]:
            source = min(untried, key=self._is_set_back)
            began = time.monotonic()
            try:
                return await asyncio.to_thread(checked_batch, batch, await source.read(list(batch)))
            except (Error, OSError, ValueError) as error:
                failures[source] = error.with_traceback(None)
                if not self._is_set_back(source):
                    count = self._setbacks.get(source, (0, 0))[0] + 1
                    now = time.monotonic()
                    first = max(2.0, _SETBACK_FACTOR * (now - began))
                    self._setbacks[source] = count, now + backoff(count, first, 600.0, factor=4)
        return None

    def _is_set_back(self, source: ChunkSource) -> bool:
        return source in self._setbacks and time.monotonic() < self._setbacks[source][1]


def checked_batch(batch: Sizes, chunks: object) -> dict[str, bytes]:
    if not isinstance(chunks, list) or len(chunks) != len(batch):
        raise ValueError("it answered with other chunks than were asked for")
    for (digest, size), data in zip(batch.items(), chunks, strict=True):
        if not isinstance(data, bytes) or len(data) != size or digest_of(data) != digest:
            raise ValueError(f"its chunk {digest[:12]} is damaged")
    return dict(zip(batch, chunks, strict=True))


def _verdict(failures: dict[ChunkSource, Exception]) -> Exception:
    for source, error in failures.items():
        if source.is_lasting and isinstance(error, TransientError):
            return error
    reasons = {source.name: str(error) or type(error).__name__ for source, error in failures.items()}
    shown = "; ".join(f"{name}: {why}" for name, why in list(reasons.items())[:_REASONS_SHOWN])
    return DataLost(
        f"no holder of this data can give it any more ({shown or 'they are all gone'}). Make it again. "
        "A value outlives its pod only if it is stored, as by kt.ref(value, ttl=...) or kt.put"
    )
