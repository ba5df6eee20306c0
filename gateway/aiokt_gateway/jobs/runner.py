"""Feeds one service its jobs: a window of them, with the rest reported as backlog."""

import asyncio
import contextlib
import logging
from functools import partial
from weakref import WeakSet

import anyio

from aiokt.wire.calls.operations import operate
from aiokt.wire.calls.suspicion import Suspicion
from aiokt.wire.errors import Error
from aiokt.wire.protocol.endpoints import Caller
from aiokt_gateway.control.service import Service
from aiokt_gateway.jobs.attempt import JobAttempt
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.gang import STUCK_AFTER
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobStore, StoredJob
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_OPEN_LIMIT = 2000  # each takes up to two of the operations that a pod runs at once
_OUTRANKING = 500  # more may be open, if their priority is higher than that of the rest
_LONGEST_SLEEP = 60.0
_POD_TIMEOUT = 3.0
_STORE_PAUSE = 1.0


class Runner:
    def __init__(
        self, service: Service, store: JobStore, ingress: Caller, running: list[StoredJob], tasks: Tasks
    ) -> None:
        self.attempts: dict[int, JobAttempt] = {}  # by the job's number
        self._running: dict[asyncio.Task[None], JobAttempt] = {}  # plain tasks, which cost less than anyio's
        self._service = service
        self._store = store
        self._ingress = ingress
        self._tasks = tasks.child()
        self._due = asyncio.Event()
        self._load = len(running)
        self._had_work = False
        self._suspicions: dict[int, Suspicion] = {}  # of queued jobs, by number
        self._swept: WeakSet[Caller] = WeakSet()
        for job in running:
            self._begin(job)
        self._report_backlog()
        self._tasks.keep_running(f"the job feed of {service.key}", self._feed)
        self._tasks.keep_running(f"the job sweeper of {service.key}", self._follow_service)

    def wake(self) -> None:
        self._due.set()

    async def aclose(self) -> None:
        try:
            await self._tasks.aclose()
        finally:
            for task in self._running:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*self._running, return_exceptions=True)

    async def abandon(self) -> None:
        """Stop, and cancel the running jobs, which would otherwise keep their pods from exiting."""
        had_jobs = bool(self._running)
        await self.aclose()
        pods = [replica for replica in self._service.replicas.values() if had_jobs and replica.connected]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POD_TIMEOUT):
                await asyncio.gather(*(pod.operate("jobs.drop", {}) for pod in pods), return_exceptions=True)

    async def _feed(self) -> None:
        while True:
            self._due.clear()
            try:
                taken = {number: each.job.settings.priority for number, each in self.attempts.items()}
                jobs, self._load, next_due = await self._store.upcoming(
                    self._service.key, self._window(), taken
                )
            except StoreError as error:
                logger.error("%s", error)
                await asyncio.sleep(_STORE_PAUSE)  # and ask again, since nothing else may wake us
            else:
                for job in jobs[: max(_OPEN_LIMIT + _OUTRANKING - len(self.attempts), 0)]:
                    self._begin(job)
                self._service.has_delayed_jobs = next_due is not None
                if not self._load and next_due is None:
                    self._suspicions.clear()  # they were cancelled, or timed out
                self._report_backlog()
                pause = None if next_due is None else min(next_due - self._store.clock(), _LONGEST_SLEEP)
                with anyio.move_on_after(pause):
                    await self._due.wait()

    def _window(self) -> int:
        """As many again wait in the router, or a slot that falls free would go to work of lower priority."""
        router = self._service.router
        each = [destination.slots for destination in router.destinations]
        slots = sum(each) if router.gang is None else max(each, default=0)
        is_queue_limited = self._service.spec.serving.max_queued is not None  # its places are for callers
        return min(slots if is_queue_limited else 2 * slots, _OPEN_LIMIT)

    def _report_backlog(self) -> None:
        in_router = sum(not (attempt.adopted or attempt.is_settled) for attempt in self.attempts.values())
        self._ingress.note("backlog", [self._service.key.name, max(self._load - in_router, 0)])
        if self._load and not self._had_work:
            self._service.wake()  # from zero, without waiting for the next tick
        self._had_work = bool(self._load)

    def _begin(self, job: StoredJob) -> None:
        attempt = self.attempts[job.number] = JobAttempt(job, self._service, self._store, self._ingress)
        attempt.suspicion = self._suspicions.pop(job.number, None)
        attempt.on_stuck = self._make_way  # its retry may find room elsewhere
        task = asyncio.create_task(attempt.run())
        self._running[task] = attempt
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        attempt = self._running.pop(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("job %s crashed", attempt.job.id, exc_info=error)
        self._make_way(attempt)

    def _make_way(self, attempt: JobAttempt) -> None:
        if self.attempts.get(number := attempt.job.number) is attempt:
            del self.attempts[number]
            if attempt.suspicion is not None:
                self._suspicions[number] = attempt.suspicion
            self.wake()

    async def _follow_service(self) -> None:
        """The service changes at least once a second, and then may have room for more."""
        while not self._service.stopping:
            for replica in self._service.replicas.values():
                if replica.connected and replica.connection.caller not in self._swept:
                    self._swept.add(replica.connection.caller)
                    sweep = partial(self._sweep, replica.connection.caller, replica.destination)
                    self._tasks.start(f"the job sweep of {replica.name}", sweep)
            if self._load:
                self.wake()
            await self._service.changed.wait()

    async def _sweep(self, pod: Caller, destination: Destination) -> None:
        """Release the jobs that were settled while this pod could not be told."""
        with contextlib.suppress(Error):
            held = await operate(pod, "jobs.held", {})
            wanted = {attempt.key for attempt in self.attempts.values()}
            await asyncio.gather(*(self._release(pod, destination, k) for k in held if k not in wanted))

    async def _release(self, pod: Caller, destination: Destination, key: str) -> None:
        """One that will not stop keeps its slot, as it would have under the gateway that cancelled it."""
        destination.in_flight += 1
        release = asyncio.ensure_future(operate(pod, "jobs.release", {"key": key}))
        try:
            await asyncio.wait([release], timeout=STUCK_AFTER)
            if (gang := self._service.router.gang) is not None and destination in gang.members:
                gang.restart_if(lambda: not release.done())
            await release
        finally:
            release.cancel()
            destination.release()
            self._service.router.refill(destination)
