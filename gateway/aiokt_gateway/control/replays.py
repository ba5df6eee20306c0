"""Gives each pod the calls that the service's record says to replay.

A pod that has been told sends no call to a worker before that has run them. So a replica begins to take
calls only once it has been told, and a change is done once all that take calls have been.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from aiokt.wire.backoff import backoff
from aiokt.wire.calls.replayed import for_replays, way_out
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import Error, MethodNotFound, PodTerminatedError
from aiokt.wire.schema.loading import ReplayedCall
from aiokt.wire.schema.rules import require
from aiokt.wire.storage.blobs import lacked_by, send
from aiokt_gateway.control.records import Record
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.state import ServiceState
from aiokt_gateway.store.objects.base import Blobs
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_GRACE = 30.0  # for a value that has been uploaded. After a longer broadcast it is uploaded again
_LONGEST_PAUSE = 10.0


@dataclass
class _Delivery:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    digests: tuple[str, ...] = ()  # those being sent, which must not be collected meanwhile
    is_due: bool = False
    failures: int = 0
    not_before: float = 0.0


def replayed_digests(record: Record) -> tuple[str, ...]:
    return tuple(call.digest for call in record.replays)


class Replays:
    def __init__(self, service: ServiceState, blobs: Blobs, tasks: Tasks) -> None:
        self.blobs = blobs  # of this service alone, so that a token which may only call cannot name its code
        self._service = service
        self._tasks = tasks
        self._deliveries: WeakKeyDictionary[Replica, _Delivery] = WeakKeyDictionary()
        self._collected_at = 0.0

    def has_told(self, replica: Replica) -> bool:
        state = replica.state
        return state is not None and (state.replays or ()) == replayed_digests(self._service.record)

    async def check(self, call: ReplayedCall) -> None:
        serving, name = self._service.serving, self._service.key.name
        if serving is None or serving.interface is None or call.method not in serving.interface.methods:
            raise MethodNotFound(f"{name} has no method {call.method!r:.100} to replay")
        require(call.codec in serving.spec.allowed_serialization, f"{name} does not allow {call.codec!r:.20}")
        require(not await self.blobs.missing([call.digest]), "the value to replay was not uploaded")

    def tell_those_behind(self, now: float) -> None:
        for replica in self._service.replicas.values():
            if self.has_told(replica):
                replica.replay_failure = None
            elif replica.connected and not replica.leaving:
                delivery = self._deliveries.setdefault(replica, _Delivery())
                if not delivery.is_due and now >= delivery.not_before:
                    delivery.is_due = True
                    work = partial(self._try_to_tell, replica, delivery)
                    self._tasks.start(f"replays for {replica.name}", work, on_end=self._service.wake)

    async def tell(self, replica: Replica) -> None:
        delivery = self._deliveries.setdefault(replica, _Delivery())
        async with delivery.lock:
            if self.has_told(replica):
                return
            delivery.digests = replayed_digests(self._service.record)
            try:
                await self._send(replica, self._service.record.replays)
            finally:
                delivery.digests = ()

    async def _send(self, replica: Replica, calls: tuple[ReplayedCall, ...]) -> None:
        pod = for_replays(replica.operate)
        lacked = await lacked_by(pod, [call.digest for call in calls])
        async with self.blobs.on_disk(lacked) as directory:
            gone = await asyncio.to_thread(directory.absent, lacked)
            for call in calls:
                if call.digest in gone:
                    raise Error(f"the gateway has lost a value to replay. {way_out(call.method)}")
            await send(pod, {digest: directory.path(digest) for digest in lacked})
        await replica.operate("replays.set", {"calls": list(map(dataclass_codec.dump, calls))})

    def collect_soon(self, now: float) -> None:
        """Values may be large and change all the time, so they cannot wait for the hourly collection."""
        if now - self._collected_at > _GRACE:
            self._collected_at = now
            self._tasks.start(f"collecting the replays of {self._service.key}", self._collect)

    async def _collect(self) -> None:
        stored = replayed_digests(self._service.record)

        async def in_use() -> set[str]:
            sent = (digest for each in self._deliveries.values() for digest in each.digests)
            return {*stored, *sent, *replayed_digests(self._service.record)}

        try:
            await self.blobs.collect(in_use, _GRACE)
        except (OSError, Error) as error:
            logger.warning("could not collect the replays of %s: %s", self._service.key, error)

    async def _try_to_tell(self, replica: Replica, delivery: _Delivery) -> None:
        try:
            await self.tell(replica)
        except Exception as error:  # whatever the pod's trouble, it is shown and tried again
            delivery.failures += 1
            delivery.not_before = time.monotonic() + backoff(delivery.failures, 0.25, _LONGEST_PAUSE)
            if replica.connected and not isinstance(error, PodTerminatedError):  # else it is going
                replica.replay_failure = f"it could not be given the calls to replay: {error}"
        else:
            delivery.failures = 0
        finally:
            delivery.is_due = False
