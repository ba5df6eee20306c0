"""What a pod asks of the data store. It asks on the gateway's own session with it, and so needs no token."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiokt.wire.backoff import backoff
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error, JobCancelled, ProtocolError
from aiokt.wire.schema.data import DATA_PATH, check_object_id
from aiokt_gateway.control.loader import service_token
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.service import Service
from aiokt_gateway.routes.auth import Principal
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.data import holds_for, keep_refs
from aiokt_gateway.routes.operations.performing import perform
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.store import data_tables
from aiokt_gateway.store.data_tables import PodCopy
from aiokt_gateway.store.database import StoreError

_AT_ONCE = 256  # of one pod, which itself asks far fewer


class PodRequests:
    def __init__(self, gateway: GatewayState) -> None:
        self._gateway = gateway
        self._open: Counter[Replica] = Counter()

    def take(self, service: Service, replica: Replica, note: Any) -> None:
        number, name, arguments = note
        if self._open[replica] >= _AT_ONCE or not isinstance(arguments, dict):
            raise ValueError(f"a pod may have {_AT_ONCE} requests open, each with a map of arguments")
        self._open[replica] += 1
        work = partial(self._answer, service, replica, int(number), str(name), arguments)
        self._gateway.tasks.start(f"a request of {replica.name}", work, on_end=partial(self._ended, replica))

    def _ended(self, replica: Replica) -> None:
        self._open -= Counter([replica])

    async def _answer(
        self, service: Service, replica: Replica, number: int, name: str, arguments: dict[str, Any]
    ) -> None:
        token = service_token(service.key.name, service.record.credential)
        principal = Principal(service.key.name, service.key.namespace, "call", token)
        context = OperationContext.of(self._gateway, principal, service.key.namespace)
        request = _PodRequest(context, service, replica)
        try:
            outcome = {"answer": await self._patiently(partial(request.perform, name, arguments))}
        except Exception as error:  # of any kind, since the pod waits for as long as its session lasts
            outcome = {"failure": pack_failure(error)}
        with contextlib.suppress(Error):  # it asks again in its next session
            await replica.operate("data.answer", {"number": number, **outcome})

    async def _patiently(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """A call that has run waits for the database as long as it would for a gateway."""
        deadline, failures = time.monotonic() + self._gateway.settings.resume_window, 0
        while time.monotonic() < deadline:
            with contextlib.suppress(StoreError):
                return await work()
            await asyncio.sleep(backoff(failures := failures + 1, 0.1, 2.0))
        return await work()


@dataclass
class _PodRequest:
    context: OperationContext
    service: Service
    replica: Replica

    async def perform(self, name: str, arguments: dict[str, Any]) -> Any:
        if name in ("data.read", "data.relay"):
            return await perform(self.context, name, arguments)
        own: dict[str, Any] = {
            "data.open": self._open,
            "data.links": self._links,
            "data.publish": self._publish,
            "data.confirm": self._confirm,
        }
        if name not in own:
            raise ProtocolError(f"a pod cannot ask for {name!r:.60}")
        return await own[name](**arguments)

    def _copy(self, grant: str) -> PodCopy:
        """The address is the backend's word, so no pod can send others to one that is not its own."""
        info, now = self.replica.info, self.context.gateway.data.registry.clock()
        host = f"[{info.address}]" if ":" in str(info.address) else info.address
        url = f"http://{host}:{info.port}{DATA_PATH}/{check_object_id(grant)}"
        return PodCopy(self.service.key.name, self.replica.name, url, now)

    async def _open(self, id: str, grant: str) -> Any:
        gateway, copy = self.context.gateway, self._copy(grant)
        namespace, in_place = self.context.namespace, gateway.backend.shares_host
        opened = await gateway.data.open(
            namespace, check_object_id(id), pod=copy, siblings=set(self.service.replicas), in_place=in_place
        )
        return dataclass_codec.dump(opened)

    async def _links(self, id: str, digests: list[str]) -> list[str]:
        return await self.context.gateway.data.links(self.context.namespace, check_object_id(id), digests)

    async def _publish(
        self, id: str, grant: str, owner: str | None = None, attempt: str | None = None
    ) -> None:
        """The result of a job's `attempt` is stored at once. Any other object stays in the pod."""
        context, data = self.context, self.context.gateway.data
        job = None if attempt is None else await self._job_of(attempt)
        holds = holds_for(context, owner, None) if job is None else [data.registry.lease("job", job)]
        packed = await self.replica.operate("data.listing", {"id": check_object_id(id)})
        await data.publish(context.namespace, id, packed, holds, self._copy(grant))
        if job is not None:
            await keep_refs(context, [id], "job", job)

    async def _job_of(self, attempt: str) -> str:
        if (known := self.replica.destination.jobs.get(attempt)) is not None:
            return known
        for job in await self.context.gateway.jobs.store.running():  # a new gateway has yet to take it up
            if job.key == attempt and job.service_key == self.service.key:
                return job.id
        raise JobCancelled("the job has ended, so its result is not stored")

    async def _confirm(self, kept: list[str], left: list[str]) -> list[str]:
        registry = self.context.gateway.data.registry
        lists = list(map(check_object_id, kept)), list(map(check_object_id, left))
        place = self.context.namespace, self.replica.name
        return await registry.write(data_tables.confirm_copies, *place, *lists, registry.clock())
