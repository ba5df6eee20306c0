"""A gateway's jobs: their store, a runner for each service that has any, and the passing of time."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import cast

from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import GatewayUnavailable, JobCancelled, LimitExceeded
from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.schema.waits import job_wait
from aiokt_gateway.clock import clock
from aiokt_gateway.control.controller import Controller
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Claim, Shard
from aiokt_gateway.jobs.attempt import OVERDUE
from aiokt_gateway.jobs.runner import Runner
from aiokt_gateway.jobs.scheduler import Scheduler
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobSettings, JobStore, StoredJob
from aiokt_gateway.store.stores import open_jobs
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_TICK = 1.0


class Dispatcher:
    def __init__(
        self,
        settings: GatewaySettings,
        controller: Controller,
        ingress: Callable[[Shard, str], Caller],
        tasks: Tasks,
    ) -> None:
        self.store = open_jobs(settings)
        self.scheduler = Scheduler(self.store, controller, self._queueing)
        self._controller = controller
        self._ingress = ingress
        self._runners: dict[ServiceKey, Runner] = {}
        self._running: dict[ServiceKey, list[StoredJob]] = {}  # for services that are yet to be adopted
        # What pods hold for these services is left alone, and nothing is added:
        self._unloaded: list[tuple[Claim, StoreError]] = []
        self._uncancelled: dict[ServiceKey, StoreError] = {}  # torn down, and their jobs are not
        self._tasks = tasks.child()

    def start(self) -> None:
        self._tasks.keep_running("the jobs' clock", self._keep_time, vital=True)
        self._tasks.keep_running("the schedules' clock", self.scheduler.run, vital=True)

    async def aclose(self) -> None:
        """Once the shards are given up."""
        await self._tasks.aclose()
        await self.store.aclose()

    async def prepare(self, claim: Claim) -> None:
        """Before its services are adopted."""
        try:
            await self._load(claim)
        except StoreError as error:  # calls need no store
            logger.error("%s", error)
            self._unloaded.append((claim, error))

    async def _load(self, claim: Claim) -> None:
        def is_new(key: ServiceKey) -> bool:
            return claim.covers(key) and key not in self._runners

        busy = list(filter(is_new, await self.store.busy_services()))
        for key in {*busy, *filter(is_new, await self.store.schedules.outlook())}:
            if key not in claim.records:  # a service that takes its name must not run its jobs
                await self.forget_service(key)
        running = await self.store.running(is_new) if busy else []
        self._running = {key: jobs for key, jobs in self._running.items() if not is_new(key)}
        for job in filter(lambda job: is_new(job.service_key), running):
            self._running.setdefault(job.service_key, []).append(job)

    async def _load_late(self) -> None:
        """A store that could not be read, as on a full disk, is taken up once it can."""
        claim, _ = self._unloaded[0]
        await self._load(claim)
        del self._unloaded[0]
        for key, service in self._controller.services.items():
            if claim.covers(key) and not service.stopping and key not in self._runners:
                self.adopt(service)

    def _why_unloaded(self, key: ServiceKey) -> StoreError | None:
        errors = (error for claim, error in self._unloaded if claim.covers(key))
        return next(errors, self._uncancelled.get(key))

    def adopt(self, service: Service) -> None:
        """With the service itself, before the controller can take a busy replica for an idle one."""
        if self._why_unloaded(key := service.key) is None:
            ingress = self._ingress(self._controller.shard_of(key), key.namespace)
            running = self._running.pop(key, [])
            self._runners[key] = Runner(service, self._store_of(key), ingress, running, self._tasks)

    async def give_up(self, shard: Shard) -> None:
        """Running jobs carry on, for the next owner to find."""
        self._running = {key: jobs for key, jobs in self._running.items() if key not in shard}
        self._uncancelled = {key: why for key, why in self._uncancelled.items() if key not in shard}
        runners = [self._runners.pop(key) for key in list(self._runners) if key in shard]
        await asyncio.gather(*(runner.aclose() for runner in runners))

    def _store_of(self, key: ServiceKey) -> JobStore:
        shard = self._controller.shard_of(key)
        return self.store.fenced(shard.number, shard.epoch)

    @contextlib.asynccontextmanager
    async def _as_owner(self, key: ServiceKey) -> AsyncIterator[JobStore]:
        async with self._controller.shard_of(key).as_owner():
            yield self._store_of(key)

    async def spawn(
        self,
        key: ServiceKey,
        method: str,
        settings: JobSettings,
        jobs: Sequence[tuple[str, bytes, str | None]],
    ) -> list[StoredJob | Exception]:
        """Each is an id, arguments and their fingerprint. Gives each one's job, or why it was refused."""
        async with self._queueing(key) as store:
            adding = (store.add(key, id, method, settings, arguments, mark) for id, arguments, mark in jobs)
            added = await asyncio.gather(*adding, return_exceptions=True)
            for error in added:
                if isinstance(error, BaseException) and not isinstance(error, LimitExceeded):
                    raise error
        if settings.delay and (service := self._controller.running(key)):
            service.has_delayed_jobs = True  # before its runner has looked
        return [_unless_taken(job, key, method) for job in cast(list[StoredJob | Exception], added)]

    async def retry(self, job: StoredJob) -> StoredJob:
        async with self._queueing(job.service_key) as store:
            return await store.retry(job)

    @contextlib.asynccontextmanager
    async def _queueing(self, key: ServiceKey) -> AsyncIterator[JobStore]:
        """Ask for the write before any other await, so that a teardown comes after it or refuses it."""
        if error := self._why_unloaded(key):
            raise StoreError(f"{error}. Try again once that is mended")
        if key.name not in self._controller.shard_of(key).routers(key.namespace):  # as in a teardown
            raise self._controller.not_found(key)
        if key not in self._runners:
            self.adopt(self._controller.get(key))
        runner = self._runners[key]
        try:
            async with self._as_owner(key) as store:
                yield store
        finally:
            runner.wake()

    def running_at(self, key: ServiceKey) -> dict[str, tuple[str, ...]]:
        """The replicas of each running job, by the id of a wait for it."""
        attempts = runner.attempts.values() if (runner := self._runners.get(key)) else ()
        return {job_wait(each.job.id): each.replicas for each in attempts if each.replicas}

    async def cancel(self, job: StoredJob) -> None:
        # In a task of ours: once it is on disk, the job must stop even if whoever asked has left.
        task = self._tasks.start(f"cancelling job {job.id}", partial(self._cancel, job))
        await task.wait()
        if not task.completed:
            raise task.error or GatewayUnavailable("the gateway is stopping")

    async def _cancel(self, job: StoredJob) -> None:
        failure = pack_failure(JobCancelled(f"the job {job.id} was cancelled"))
        async with self._as_owner(job.service_key) as store:
            ended_now = await store.end(job, "cancelled", failure)
        if ended_now and (runner := self._runners.get(job.service_key)):
            runner.wake()
            if attempt := runner.attempts.get(job.number):
                attempt.abort(failure)

    async def forget_service(self, key: ServiceKey) -> None:
        """On disk first: a job that is running there, and that no pod holds, would be run again."""
        failure = pack_failure(JobCancelled(f"{key.name} was torn down before the job ended"))
        self._running.pop(key, None)
        try:
            async with self._as_owner(key) as store:
                await store.schedules.delete_all(key)
                await store.cancel_all(key, failure)
            self._uncancelled.pop(key, None)
        except StoreError as error:  # a full disk must not stop a teardown
            if key not in self._uncancelled:
                logger.error("%s", error)
            self._uncancelled[key] = error
        if runner := self._runners.pop(key, None):
            await runner.abandon()

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            with contextlib.suppress(StoreError, GatewayUnavailable):  # a shard may go meanwhile
                for key in list(self._uncancelled):
                    await self.forget_service(key)
                while self._unloaded:
                    await self._load_late()
                busy = await self.store.busy_services()
                for shard in list(self._controller.shards.values()):
                    if services := [key for key in busy if key in shard]:
                        await self.store.fenced(shard.number, shard.epoch).fail_overdue(OVERDUE, services)
                if 0 in self._controller.shards:
                    await self.store.forget_old(clock.for_deleting())


def _unless_taken(job: StoredJob | Exception, key: ServiceKey, method: str) -> StoredJob | Exception:
    if isinstance(job, Exception) or (job.service, job.method) == (key.name, method):
        return job
    owner = ".".join(filter(None, (job.service, job.method)))
    return ValueError(f"the job id {job.id!r:.100} is taken by a job of {owner}; choose another")
