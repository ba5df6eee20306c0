"""What the gateway, other pods and this pod's own processes may each do with its data."""

import asyncio
import contextlib
import hmac
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from functools import partial
from typing import Any

from aiokt.wire.backoff import backoff
from aiokt.wire.codecs import Payload, dataclass_codec
from aiokt.wire.data import links
from aiokt.wire.data.batches import asked_batch
from aiokt.wire.data.values import upload_value
from aiokt.wire.errors import DataLost, ProtocolError, TransientError
from aiokt.wire.schema.data import ChunkHolder, OpenedObject, check_object_id, new_object_id
from aiokt.wire.storage.blobs import Operate
from aiokt.wire.storage.listing import Listing, Sizes
from aiokt.wire.transport.link import Link
from aiokt_pod.data.cache import ChunkCache
from aiokt_pod.data.objects import PodObjects
from aiokt_pod.data.requests import GatewayRequests
from aiokt_pod.settings import PodSettings

Operations = Mapping[str, Callable[..., Coroutine[Any, Any, Any]]]

_TRIES_TO_STORE = 30  # about five minutes of them, besides the waits for a gateway


class PodData:
    def __init__(self, settings: PodSettings, own_grant: str) -> None:
        self.gateway = GatewayRequests()
        self.cache = ChunkCache(settings.directory / "data", settings.name)
        self.objects = PodObjects(self.cache, self.gateway)
        self._own_grant = own_grant
        self._links: set[asyncio.Task[None]] = set()
        self.operations: Operations = {
            "data.answer": self.gateway.answer,
            "data.listing": self._listing,
            "data.read": self._read,
            "data.review": self.objects.review,
        }

    async def aclose(self) -> None:
        for task in self._links:
            task.cancel()
        await asyncio.gather(*self._links, return_exceptions=True)
        await self.objects.aclose()

    def enter(self, link: Link, grant: str) -> None:
        self._links.add(task := asyncio.create_task(self._serve(link, grant)))
        task.add_done_callback(self._links.discard)

    def admits(self, grant: str) -> bool:
        return self._is_own(grant) or self.objects.may_know(grant)

    @contextlib.asynccontextmanager
    async def as_own_process(self) -> AsyncIterator[Operate]:
        with contextlib.ExitStack() as protected:
            yield partial(_perform, _OwnProcess(self.objects, protected).operations)

    async def store_result(self, payload: Payload, codec: str, attempt: str) -> list[Any]:
        """Of a job. Gives the id and the size. The work is done, so an outage of the store is waited out."""
        id = new_object_id()
        for failures in range(1, _TRIES_TO_STORE + 1):
            try:
                async with self.as_own_process() as operate:
                    return [id, (await upload_value(operate, id, payload, codec, {"attempt": attempt})).size]
            except (DataLost, TransientError) as error:  # the first, if the gateway lost its way here
                failure = error
            await asyncio.sleep(backoff(failures, 0.5, 15.0))
        raise failure

    def _is_own(self, grant: str) -> bool:
        return hmac.compare_digest(grant.encode(errors="replace"), self._own_grant.encode())

    async def _serve(self, link: Link, grant: str) -> None:
        if self._is_own(grant):
            async with self.as_own_process() as operate:
                await links.serve(link, operate, is_own_pod=True)
        else:
            granted = {"data.read": partial(self._read_granted, grant)}
            await links.serve(link, partial(_perform, granted), is_own_pod=False)

    async def _listing(self, id: str) -> bytes:
        return self.objects.known(id).packed

    async def _read(self, id: str, digests: list[str]) -> list[bytes]:
        found = self.objects.known(id)
        return await self.objects.read(found, asked_batch(found.sizes, digests), may_fetch=False)

    async def _read_granted(self, grant: str, digests: list[str], may_fetch: bool) -> list[bytes]:
        found = await self.objects.wait_for_grant(grant)
        return await self.objects.read(found, asked_batch(found.sizes, digests), may_fetch=may_fetch)


class _OwnProcess:
    """To it the pod is a store, with the gateway's operations. What it has begun or opened is `protected`."""

    def __init__(self, objects: PodObjects, protected: contextlib.ExitStack) -> None:
        self._objects = objects
        self._protected = protected
        self._begun: dict[str, tuple[bytes, Sizes]] = {}
        self.operations: Operations = {
            "data.begin": self._begin,
            "data.commit": self._commit,
            "data.open": self._open,
            "data.read": self._read,
        }

    async def _begin(self, id: str, listing: bytes, **_: str) -> Any:
        cache, sizes = self._objects.cache, (await asyncio.to_thread(Listing.parse, listing)).sizes
        self._protected.enter_context(cache.protecting(sizes))
        await self._objects.reserve(sizes)
        self._begun[check_object_id(id)] = listing, sizes
        return {
            "missing": [each for each in sizes if each not in cache.present],
            "directory": str(cache.directory),
        }

    async def _commit(self, id: str, checked: bool, **terms: str) -> list[str]:
        packed, sizes = self._begun[id]
        if not (missing := await asyncio.to_thread(self._objects.cache.store.lacking, sizes)):
            await self._objects.publish(id, packed, sizes, **terms)
        return missing

    async def _open(self, id: str, whole: bool = False) -> Any:
        found, directory = await self._objects.open(check_object_id(id)), None
        if whole:
            self._protected.enter_context(self._objects.cache.protecting(found.sizes))
            directory = str((await self._objects.make_whole(found)).directory)
        lasts = None if found.expires == math.inf else max(found.expires - time.monotonic(), 1e-3)
        return dataclass_codec.dump(OpenedObject(found.packed, (ChunkHolder(),), directory, lasts=lasts))

    async def _read(self, id: str, digests: list[str]) -> list[bytes]:
        found = await self._objects.open(check_object_id(id))
        return await self._objects.read(found, asked_batch(found.sizes, digests), may_fetch=True)


def _perform(operations: Operations, name: str, arguments: dict[str, Any]) -> Coroutine[Any, Any, Any]:
    if name not in operations:
        raise ProtocolError(f"this grant does not allow {name!r:.60}")
    return operations[name](**arguments)
