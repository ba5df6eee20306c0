"""Notices that the gateway no longer has a service's files, and gets them back from pods that do."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import Error, TransientError
from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.storage.blobs import pull
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.state import ServiceState, loss_of
from aiokt_gateway.store.objects.base import Blobs

logger = logging.getLogger(__name__)

_UNSIZED_LIMIT = 256 * 1024**2  # for a blob whose size no manifest tells: a pod must not fill the disk
_ANSWER_TIMEOUT = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_ASK_AGAIN_EVERY = 50  # tries. A pod may have been slow, or our disk full


class LostFiles:
    def __init__(self, service: ServiceState, blobs: Blobs, *, suspect: bool) -> None:
        self.was_mended_by_pods = False  # whatever else was on the gateway's disk is still lost
        self._service = service
        self._blobs = blobs
        self._due = asyncio.Event()
        self._looking = asyncio.Lock()
        self._fetching = asyncio.Lock()
        self._asked: WeakKeyDictionary[Caller, set[str]] = WeakKeyDictionary()  # in vain, by session
        if suspect:
            self._due.set()

    async def run(self) -> None:
        """While files are lost, a pod that has them may connect, or someone may upload them."""
        while await self._due.wait():
            for tries in itertools.count(1):
                if tries % _ASK_AGAIN_EVERY == 0:
                    self._asked.clear()
                with contextlib.suppress(TransientError):
                    await self.mend()
                    if not self._service.lost:
                        break
                await asyncio.sleep(backoff(tries, _FIRST_PAUSE, _LONGEST_PAUSE))
            self._due.clear()

    async def look(self) -> dict[str, int | None]:
        """Bring the service's state up to date. Gives what is lost, with sizes.

        A bucket that is away says nothing of what is lost: its TransientError is raised, and the state stays.
        """
        service = self._service
        async with self._looking:
            lacking: dict[str, int | None] = {}
            lost = {}
            for revision in service.record.current():
                if found := await self._lacking(revision):
                    lacking |= found
                    lost[revision.uid] = len(found)
                    if revision.uid not in service.lost:
                        logger.error("%s: %s", service.key, loss_of(revision))
                        service.log_buffer.event(loss_of(revision))
            if service.lost and not lost:  # those that failed for want of files need not wait their turn
                for replica in service.replicas.values():
                    replica.forget_failures(but=())
            if lost != service.lost:
                service.lost = lost
                service.wake()
                self._due.set()
            return lacking

    async def mend(self) -> None:
        """A manifest that comes back may show that more is lost, so this goes on while there is news."""
        async with self._fetching:
            fetched = False
            while (lacking := await self.look()) and (replica := self._yet_to_ask(lacking)):
                fetched |= await self._fetch(replica, lacking)
            if fetched and not lacking:
                self.was_mended_by_pods = True
                logger.info("%s: its pods gave the lost files back", self._service.key)
                self._service.log_buffer.event("its pods gave the lost files back")

    async def explaining(self, revision: Revision, load: Callable[[], Awaitable[None]]) -> None:
        """A load that fails for want of a file says so, whichever hop noticed."""
        try:
            await load()
        except Exception as error:
            with contextlib.suppress(TransientError):
                await self.look()
            if revision.uid in self._service.lost:
                raise Error(loss_of(revision)) from error
            raise

    async def _lacking(self, revision: Revision) -> dict[str, int | None]:
        try:
            return await self._blobs.lacking(revision.spec)
        except TransientError:
            raise
        except (OSError, ValueError, Error):  # a manifest that cannot be read; the load says why
            return {}

    def _yet_to_ask(self, lacking: dict[str, int | None]) -> Replica | None:
        for replica in self._service.replicas.values():
            if replica.connected and lacking.keys() - self._asked.get(replica.connection.caller, set()):
                return replica
        return None

    async def _fetch(self, replica: Replica, lacking: dict[str, int | None]) -> bool:
        """Says whether it gave anything. The store takes only what has the right hash."""

        async def ask(name: str, arguments: dict[str, object]) -> object:
            async with asyncio.timeout(_ANSWER_TIMEOUT):
                return await replica.operate(name, arguments)

        caller, gave = replica.connection.caller, False
        limits = {digest: _UNSIZED_LIMIT if size is None else size for digest, size in lacking.items()}
        try:
            async for batch in pull(ask, limits):
                # Under one name, so that each try's remains replace the last one's.
                await self._blobs.write(f"from-{self._service.key.name}", batch)
                gave = True
        except Exception as error:  # it may be of an earlier release, or be going, or lie
            logger.warning("%s cannot give lost files back: %s", replica.name, error)
        self._asked.setdefault(caller, set()).update(lacking.keys() & (await self.look()).keys())
        return gave
