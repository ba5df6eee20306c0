"""A gateway's jobs: their store, a runner for each service that has any, and the passing of time."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial

from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallTimeout, GatewayUnavailable, JobCancelled
from aiokt.wire.protocol.endpoints import Caller
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.service import Service
from aiokt_gateway.jobs.runner import Runner
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobSettings, StoredJob
from aiokt_gateway.store.stores import open_jobs
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_TICK = 1.0
_OVERDUE = pack_failure(CallTimeout("the job's timeout passed while it was queued"))


class Dispatcher:
    def __init__(
        self,
        settings: GatewaySettings,
        controller: Controller,
        ingress: Callable[[str], Caller],
        tasks: Tasks,
    ) -> None:
        self.store = open_jobs(settings)
        self._controller = controller
        self._ingress = ingress
        self._runners: dict[ServiceKey, Runner] = {}
        self._running: dict[ServiceKey, list[StoredJob]] = {}  # for services that are yet to be adopted
        self._unloaded: StoreError | None = None  # if so, what pods hold is left alone, and nothing is added
        self._unchecked: list[Callable[[ServiceKey], bool]] = []  # what `forget_gone` was given meanwhile
        self._tasks = tasks.child()

    async def start(self) -> None:
        """Before the controller starts."""
        try:
            await self._load()
        except StoreError as error:  # calls need no store
            logger.error("%s", error)
            self._unloaded = error
        self._tasks.keep_running("the jobs' clock", self._keep_time, vital=True)

    async def _load(self) -> None:
        self._running = {}
        for job in await self.store.running():
            self._running.setdefault(ServiceKey(job.namespace, job.service), []).append(job)

    async def _load_late(self) -> None:
        """A store that could not be opened, as on a full disk, is taken up once it can."""
        await self._load()
        while self._unchecked:
            await self._forget_those(self._unchecked[0])
            del self._unchecked[0]
        self._unloaded = None
        for service in self._controller.services.values():
            if not service.stopping:
                self.adopt(service)

    async def forget_gone(self, is_gone: Callable[[ServiceKey], bool]) -> None:
        """A service that takes the name of one that is gone must not run its jobs."""
        if self._unloaded is not None:
            self._unchecked.append(is_gone)
            return
        try:
            await self._forget_those(is_gone)
        except StoreError as error:
            logger.error("%s", error)

    async def _forget_those(self, is_gone: Callable[[ServiceKey], bool]) -> None:
        for key in filter(is_gone, await self.store.busy_services()):
            await self.forget_service(key)

    def adopt(self, service: Service) -> None:
        """With the service itself, before the controller can take a busy replica for an idle one."""
        if self._unloaded is None:
            key = service.key
            running, ingress = self._running.pop(key, []), self._ingress(key.namespace)
            self._runners[key] = Runner(service, self.store, ingress, running, self._tasks)

    async def aclose(self) -> None:
        """Running jobs carry on, for the next gateway to find."""
        await asyncio.gather(self._tasks.aclose(), *(runner.aclose() for runner in self._runners.values()))

    async def spawn(
        self, key: ServiceKey, id: str, method: str, settings: JobSettings, arguments: bytes
    ) -> StoredJob:
        if self._unloaded is not None:
            raise StoreError(f"{self._unloaded}. Try again once that is mended")
        service = self._controller.running(key)
        if service is None or key.name not in self._controller.routers(
            key.namespace
        ):  # it is being torn down
            raise self._controller.not_found(key)
        if (runner := self._runners.get(key)) is None:
            ingress = self._ingress(key.namespace)
            runner = self._runners[key] = Runner(service, self.store, ingress, [], self._tasks)
        try:
            job = await self.store.add(key, id, method, settings, arguments)
        finally:
            runner.wake()
        if (job.service, job.method) != (key.name, method):
            owner = ".".join(filter(None, (job.service, job.method)))
            raise ValueError(f"the job id {id!r:.100} is taken by a job of {owner}; choose another")
        return job

    async def cancel(self, job: StoredJob) -> None:
        # In a task of ours: once it is on disk, the job must stop even if whoever asked has left.
        task = self._tasks.start(f"cancelling job {job.id}", partial(self._cancel, job))
        await task.wait()
        if not task.completed:
            raise task.error or GatewayUnavailable("the gateway is stopping")

    async def _cancel(self, job: StoredJob) -> None:
        failure = pack_failure(JobCancelled(f"the job {job.id} was cancelled"))
        ended_now = await self.store.end(job, "cancelled", failure)
        if ended_now and (runner := self._runners.get(ServiceKey(job.namespace, job.service))):
            runner.wake()
            if attempt := runner.attempts.get(job.number):
                attempt.abort(failure)

    async def forget_service(self, key: ServiceKey) -> None:
        """On disk first: a job that is running there, and that no pod holds, would be run again."""
        failure = pack_failure(JobCancelled(f"{key.name} was torn down before the job ended"))
        self._running.pop(key, None)
        try:
            await self.store.cancel_all(key, failure)
        except StoreError as error:  # a full disk must not stop a teardown
            logger.error("%s", error)
        if runner := self._runners.pop(key, None):
            await runner.abandon()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            with contextlib.suppress(StoreError):
                if self._unloaded is not None:
                    await self._load_late()
                await self.store.fail_overdue(_OVERDUE, await self.store.busy_services())
                await self.store.forget_old()
