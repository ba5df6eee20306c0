"""Taking up the stored services of this gateway's shards, and passing on the backend's reports."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import Error
from aiokt.wire.protocol.endpoints import ignore
from aiokt_gateway.backends.base import Backend, ReplicaInfo
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.records import readable_record
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Claim, Shard
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_FIRST_TRY_TIMEOUT = 10.0  # how long a slow namespace may keep the others from being served
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0


class Adopter:
    """The backend's observer."""

    def __init__(
        self,
        controller: Controller,
        backend: Backend,
        confirm: Callable[[Shard], Awaitable[None]],
        tasks: Tasks,
    ) -> None:
        self.on_claimed: list[Callable[[Claim], Awaitable[None]]] = []  # before its services are adopted
        self.on_adopted: list[Callable[[Service], None]] = []
        self.tokens_changed: Callable[[], None] = ignore
        self._confirm = confirm
        self._controller = controller
        self._backend = backend
        self._tasks = tasks.child()
        self._reading: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._retrying: set[str] = set()

    async def catch_up(self) -> None:
        """Read what the shards have not. A namespace that cannot be read is tried until it can."""
        reads = [
            self._tasks.start(f"taking up {namespace}", partial(self._read_or_retry, namespace))
            for namespace in self._backend.namespaces()
        ]
        with anyio.move_on_after(_FIRST_TRY_TIMEOUT):
            for read in reads:
                await read.wait()

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def _read_or_retry(self, namespace: str) -> None:
        try:
            await self._read(namespace)
        except (Error, OSError, ValueError) as error:
            if namespace not in self._retrying:
                logger.warning(
                    "Cannot take up the services of %s, and will go on trying: %s", namespace, error
                )
                self._retrying.add(namespace)
                self._tasks.keep_running(f"taking up {namespace}", partial(self._retry, namespace))

    async def _retry(self, namespace: str) -> None:
        failures = 0
        while namespace in self._backend.namespaces() and self._unread(namespace):
            await asyncio.sleep(backoff(failures := failures + 1, _FIRST_PAUSE, _LONGEST_PAUSE))
            await self._read_or_retry(namespace)
        self._retrying.remove(namespace)

    def _unread(self, namespace: str) -> list[Shard]:
        return [shard for shard in self._controller.shards.values() if namespace not in shard.read]

    async def _read(self, namespace: str) -> None:
        async with self._reading[namespace]:
            if not (shards := self._unread(namespace)):
                return
            records = await self._backend.claim_records(namespace, Claim(namespace, shards, {}).covers)
            claim = Claim(namespace, shards, records)
            for prepare in self.on_claimed:
                await prepare(claim)
            await anyio.lowlevel.checkpoint_if_cancelled()  # the namespace may have left again
            self._adopt(claim)

    def _adopt(self, claim: Claim) -> None:
        """In one step, so that nothing sees a service without its replicas."""
        controller, services = self._controller, []
        for key in filter(claim.covers, claim.records):
            if known := controller.services.get(key):  # its namespace has been away
                known.doubt(revision.group for revision in known.record.current())
            elif service := controller.adopt(key, claim.records[key]):
                services.append(service)
        self._backend.report_replicas([key for key in controller.services if claim.covers(key)])
        for shard in claim.shards:
            shard.read.add(claim.namespace)
        for service in services:
            service.wake()
            for adopted in self.on_adopted:
                adopted(service)

    # What the backend asks and reports

    def epoch_of(self, service: ServiceKey) -> int:
        return self._controller.shard_of(service).epoch

    async def confirm_owner(self, service: ServiceKey) -> None:
        await self._confirm(self._controller.shard_of(service))

    async def namespace_found(self, namespace: str) -> None:
        for shard in self._controller.shards.values():
            shard.read.discard(namespace)
        await self._read_or_retry(namespace)

    def record_changed(self, service: ServiceKey, record: bytes | None) -> None:
        # Few have routes, and the others are not worth parsing.
        routed = readable_record(record) if record and b'"routes"' in record else None
        self._controller.routes.note(service, routed)

    def replica_changed(self, replica: ReplicaInfo) -> None:
        if service := self._controller.running(replica.service):
            service.replica_changed(replica)

    def replica_removed(self, replica: ReplicaInfo) -> None:
        if service := self._controller.running(replica.service):
            service.replica_removed(replica)

    def group_edited(self, service: ServiceKey, group: str, what: str) -> None:
        if running := self._controller.running(service):
            running.log_buffer.event(what)
            running.doubt([group])

    def group_refused(self, service: ServiceKey, group: str, error: Exception) -> None:
        if running := self._controller.running(service):
            running.pods_refused(group, error)

    def service_gone(self, service: ServiceKey) -> None:
        known = self._controller.services.get(service)
        if known and self._controller.shard_number(service) in self._controller.shards:
            self._controller.discard(known, purge=True)
