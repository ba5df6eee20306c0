"""How a process reaches a namespace's data: through its own pod if it has one there, or else the gateway."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from aiokt._client.connection import repeating
from aiokt._client.connection.features import require_feature
from aiokt._client.connection.locators import url_of
from aiokt._client.connection.repeating import SessionSource
from aiokt._resources.access import client_or_default
from aiokt.wire.calls.operations import operate
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.data.links import linked
from aiokt.wire.data.reading import ChunkReader, ChunkSource, in_directory, through_gateway
from aiokt.wire.schema.data import OWN_POD_VARIABLE, OpenedObject
from aiokt.wire.schema.shards import service_named
from aiokt.wire.storage.blobs import Operate
from aiokt.wire.storage.listing import Listing

if TYPE_CHECKING:
    from aiokt._client.connection.session import ClientSession


@dataclass(frozen=True)
class DataAccess:
    namespace: str
    client: SessionSource | None = None  # None: this process's pod, or else the default client
    has_no_token: bool = False  # it is the worker that acts, for a caller, and not the service's code

    @property
    def own_pod(self) -> str | None:
        env = os.environ
        is_own_gateway = self.client is None or url_of(self.client._locator) == env.get("AIOKT_API_URL")
        is_allowed = self.has_no_token or bool(env.get("AIOKT_TOKEN"))
        is_here = is_own_gateway and is_allowed and self.namespace == env.get("POD_NAMESPACE")
        return env.get(OWN_POD_VARIABLE) if is_here else None

    async def gateway(self, name: str, arguments: dict[str, Any]) -> Any:
        """Every operation on data is safe to repeat."""
        client = self.client or cast(SessionSource, await asyncio.to_thread(client_or_default, None))
        ask = partial(_ask, name, arguments)
        return await repeating.repeat(client, self.namespace, ask, service=service_named(name, arguments))

    @contextlib.asynccontextmanager
    async def nearest(self) -> AsyncIterator[Operate]:
        """A pod keeps what the block has begun or opened for as long as that lasts."""
        if (url := self.own_pod) is None:
            yield self.gateway
        else:
            async with linked(url, is_own_pod=True) as pod:
                yield pod


async def _ask(name: str, arguments: dict[str, Any], session: "ClientSession") -> Any:
    require_feature(session.welcome, "data", "data store")
    in_place = {"in_place": True} if session.caller.same_host and name in ("data.begin", "data.open") else {}
    return await operate(session.caller, name, arguments | in_place)


class Readable(NamedTuple):
    opened: OpenedObject
    listing: Listing
    reader: ChunkReader


async def open_object(operate: Operate, id: str, **arguments: Any) -> Readable:
    async def ask() -> OpenedObject:
        answer = await operate("data.open", {"id": id, **arguments})
        return dataclass_codec.load(OpenedObject, answer, strict=False)

    def sources(opened: OpenedObject) -> Sequence[ChunkSource]:
        near = [] if opened.directory is None else [in_directory(opened.directory)]
        return near + [through_gateway(operate, id, holder) for holder in opened.holders]

    async def find() -> Sequence[ChunkSource]:
        return sources(await ask())

    opened = await ask()
    listing = await asyncio.to_thread(Listing.parse, opened.listing)
    return Readable(opened, listing, ChunkReader(sources(opened), find))
