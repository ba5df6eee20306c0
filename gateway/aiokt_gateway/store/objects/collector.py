"""Deletes the blobs that no record needs, and keeps this gateway's cache within its limit."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiokt.wire.errors import Error
from aiokt.wire.schema.spec import ServiceSpec
from aiokt_gateway.clock import clock
from aiokt_gateway.store.objects.base import DATA_AREA, Objects

logger = logging.getLogger(__name__)

_TRIM_EVERY = 60.0
_COLLECT_EVERY = 600.0
_GRACE = 3600.0  # between an upload and the deploy that names it


class Kept(NamedTuple):
    specs: list[ServiceSpec]  # of every kept revision
    replayed: set[str]  # the digests of the values to replay
    refs: set[str]  # the ids of those in either, and of what is mounted


class BlobCollector:
    """`kept` gives what all the records of a namespace need, or None if they are not all known.

    `is_our_turn` only saves work: it does no harm if several gateways collect at once.
    """

    def __init__(
        self,
        objects: Objects,
        kept: Callable[[str], Awaitable[Kept | None]],
        is_our_turn: Callable[[], bool],
    ) -> None:
        self._objects = objects
        self._kept = kept
        self._is_our_turn = is_our_turn

    async def run(self) -> None:
        """The first pass is at once, since a local gateway may exit before a second is due."""
        due = time.monotonic()
        while True:
            if time.monotonic() >= due and self._is_our_turn():
                await self.collect_all()
                due = time.monotonic() + _COLLECT_EVERY
            if not clock.is_disputed():
                await self._objects.trim_cache()
            await asyncio.sleep(_TRIM_EVERY)

    async def collect_all(self, older_than: float = _GRACE) -> None:
        try:
            namespaces = await self._objects.namespaces()
        except (OSError, Error) as error:
            logger.warning("could not collect blobs: %s", error)
            return
        for namespace in sorted(each for each in namespaces if not each.endswith(DATA_AREA)):
            try:
                await self._collect(namespace, older_than)
            except (OSError, ValueError, Error) as error:
                logger.warning("could not collect the blobs of %s: %s", namespace, error)

    async def _collect(self, namespace: str, older_than: float) -> None:
        blobs = self._objects.blobs(namespace)

        async def in_use() -> set[str] | None:
            real_namespace, _, service = namespace.partition(".")
            if (kept := await self._kept(real_namespace)) is None:
                return None
            if service:
                return kept.replayed
            distinct = {(frozenset(spec.manifests()), frozenset(spec.blobs())): spec for spec in kept.specs}
            return {digest for spec in distinct.values() for digest in await blobs.sizes(spec)}

        if not clock.is_disputed():
            await blobs.collect(in_use, older_than)
