"""Giving the gateway a deploy's blobs, without asking again after each of a large project's."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping, Set
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from aiokt._client.client import AsyncClient

if TYPE_CHECKING:
    from aiokt.wire.storage.blobs import Openable

_MANY = 500
_REFUSAL = "were not uploaded"  # in every release

_last_sent: WeakKeyDictionary[AsyncClient, tuple[str, Set[str]]] = WeakKeyDictionary()  # with its namespace


class BlobUpload:
    """The gateway checks that it has every file of a new revision, so a wrong guess costs only time."""

    def __init__(self, client: AsyncClient, namespace: str, blobs: Mapping[str, "Openable | bytes"]) -> None:
        self._client, self._namespace, self._blobs = client, namespace, blobs
        self._has_guessed = False

    async def send(self, manifest: str | None) -> None:
        blobs = self._blobs
        namespace, sent = _last_sent.get(self._client, (None, frozenset()))
        # The same code again may make no revision, and is how lost files are given back.
        if namespace == self._namespace and len(blobs) >= _MANY and manifest and manifest not in sent:
            blobs, self._has_guessed = {digest: blobs[digest] for digest in blobs.keys() - sent}, True
        await self._client._upload(blobs, self._namespace)
        _last_sent[self._client] = self._namespace, self._blobs.keys()

    async def follow(self, deploy: Callable[[], AsyncGenerator[Any, None]]) -> AsyncGenerator[Any, None]:
        while True:
            try:
                async with contextlib.aclosing(deploy()) as events:
                    async for event in events:
                        yield event
                return
            except ValueError as error:
                if not (self._has_guessed and _REFUSAL in str(error)):
                    raise
            self._has_guessed = False
            await self._client._upload(self._blobs, self._namespace)
