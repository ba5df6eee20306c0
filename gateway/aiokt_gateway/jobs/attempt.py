"""One run of one job: reserve a place, write it down, start, watch, write down the outcome, release.

Each write comes before the step that depends on it, so the gateway may die between any two. Cancelling
the task leaves the job as it is, for the next gateway.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio

from aiokt.wire.backoff import backoff
from aiokt.wire.calls.operations import follow
from aiokt.wire.calls.request import Failed
from aiokt.wire.calls.retrying import Rerun, is_overrun, is_retriable, overran, rerun_after
from aiokt.wire.calls.suspicion import Suspicion, suspicion_after_failure
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.failures import failure_is, failure_text, pack_failure
from aiokt.wire.errors import CallLost, CallTimeout, PodTerminatedError
from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.service import Service
from aiokt_gateway.jobs.reservation import Reservation
from aiokt_gateway.routing.failed_call import FailedCall
from aiokt_gateway.routing.side import Side
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobStore, StoredJob

logger = logging.getLogger(__name__)
T = TypeVar("T")

TIMED_OUT = pack_failure(CallTimeout("the job did not finish within its timeout"))
OVERDUE = pack_failure(CallTimeout("the job's timeout passed while it was queued"))
_PAUSE, _LONGEST_PAUSE = 1.0, 10.0
_STUCK_AFTER = 5.0
_LOSS_SHOWS_WITHIN = 1.0  # of the errors that it causes in other ranks
_TRANSIENT = "aiokt:TransientError"
_CANCELLED = "aiokt:JobCancelled"
_ADOPTION_TIMEOUT = 60.0
_COLLECTION_GRACE = 10.0  # a job may have ended in time while no gateway was there to see it


class JobAttempt:
    def __init__(self, job: StoredJob, service: Service, store: JobStore, ingress: Caller) -> None:
        self.job = job
        self.suspicion: Suspicion | None = None  # if it has shared a worker that died, and has yet to end
        self.adopted = job.state == "running"
        self.key = job.key if self.adopted and job.key else secrets.token_hex(12)
        self.is_settled = False  # its outcome is stored, though its worker may still run it
        self.reservation: Reservation | None = None
        self.on_stuck: Callable[[JobAttempt], None] = ignore  # it is settled, and its worker runs on
        self._service = service
        self._store = store
        self._ingress = ingress
        self._holders: dict[str, str] = {}
        self._replicas: dict[str, Replica] = {}
        self._limit: asyncio.Timeout | None = None
        self._verdict: bytes | None = None
        self._overrun: asyncio.TimerHandle | None = None
        self._was_brief = False
        self._side: Side | None = None  # where it runs, if the service has a canary
        if self.adopted:
            self._hold(job.holders)

    @property
    def replicas(self) -> tuple[str, ...]:
        return tuple(self._holders)

    def abort(self, failure: bytes) -> None:
        self._verdict = self._verdict or failure
        if self._limit is not None and not self._limit.expired():
            self._limit.reschedule(0)

    async def run(self) -> None:
        failed = results = None
        try:
            async with asyncio.timeout(
                0 if self._verdict else self._time_left(self.job.deadline)
            ) as self._limit:
                results = await self._watch() if self.adopted or await self._start() else None
        except TimeoutError:
            failed = Failed(self._verdict or (TIMED_OUT if self._holders else OVERDUE), False)
        except Failed as failure:
            failed = failure
        except Exception as error:  # a fault of ours must not leave the job running with no one to watch it
            logger.exception("job %s crashed in the gateway", self.job.id)
            failed = Failed(pack_failure(error), False)
        finally:
            self._limit = None
            if self._overrun is not None:
                self._overrun.cancel()
        if self._side is not None:
            self._count_on(self._side, failed)
        if failed is not None:
            self._report(failed)
            await self._settle(failed)
        elif results is not None:
            self.suspicion = None
            await _insist(lambda: self._store.end(self.job, "succeeded", plain.pack(results)))
        await self._release(may_be_stuck=results is None)

    def _count_on(self, side: Side, failed: Failed | None) -> None:
        if failed is not None and failed.unstarted:
            side.forget(self)
        else:
            is_cancelled = failed is not None and failure_is(failed.failure, [_CANCELLED])
            side.end(self, failed=failed is not None and not is_cancelled, cancelled=is_cancelled)

    def _report(self, failed: Failed) -> None:
        """The router sees other failures for itself, as the reservation ends."""
        job, router = self.job, self._service.router
        if self.reservation is not None:
            if failed.failure in (TIMED_OUT, OVERDUE) or is_overrun(failed.failure):
                self.reservation.time_out()
        elif self.adopted and not (failed.unstarted or failure_is(failed.failure, [_CANCELLED])):
            request_id, replica = job.settings.request_id or job.id, ", ".join(self._holders)
            router.stats.arrived += 1
            router.stats.count_end(time.monotonic() - (self._store.clock() - job.created), True)
            router.on_failure(
                FailedCall(
                    request_id, job.method, replica, request_id == job.id, *failure_text(failed.failure)
                )
            )

    def _time_left(self, deadline: float | None) -> float | None:
        if deadline is None:
            return None
        return max(deadline - self._store.clock(), _COLLECTION_GRACE if self.adopted else 0.0)

    def _hold(self, holders: dict[str, str]) -> None:
        known = self._service.replicas
        self._holders, self._replicas = holders, {name: known[name] for name in holders if name in known}
        for replica in self._replicas.values():
            replica.destination.jobs[self.key] = self.job.id
            replica.destination.in_flight += self.adopted  # or else its reservation counts

    async def _start(self) -> bool:
        apart = self.suspicion.options if self.suspicion else {}
        self.reservation = reservation = Reservation(self._ingress, self.job, {"job": self.key, **apart})
        await reservation.decision()
        if reservation.failure is not None:
            is_torn_down = failure_is(reservation.failure, ["aiokt:ServiceNotFound"])
            if failure_is(reservation.failure, ["builtins:ValueError"]) and not is_torn_down:
                raise Failed(reservation.failure, False)
            # The service is full or in trouble, and the job stays queued. A teardown cancels it there.
            await asyncio.sleep(backoff(1, _PAUSE, _LONGEST_PAUSE))
            return False
        self._hold(reservation.holders)
        arguments = await _insist(lambda: self._store.start(self.job, self.key, self._holders))
        if arguments is None:
            return False
        if reservation.failure is not None:
            raise Failed(reservation.failure, True)
        self._side = next((replica.destination.side for replica in self._replicas.values()), None)
        if self._side is not None:
            self._side.begin(self)
        reservation.on_failure = self.abort
        reservation.start(self._time_left(self.job.deadline), arguments)
        return True

    async def _watch(self) -> list[bytes]:
        if (limit := self.job.settings.run_timeout) is not None:
            left = self._time_left(self.job.started + limit) if self.job.started else None
            failure, loop = pack_failure(overran(limit)), asyncio.get_running_loop()
            self._overrun = loop.call_later(left or limit, self.abort, failure)
        reservation = self.reservation
        if reservation and reservation.is_brief and (result := await reservation.result()) is not None:
            self._was_brief = True
            return [result]
        return await self._watch_pods()

    async def _watch_pods(self) -> list[bytes]:
        """Gives each pod's results, or raises a failure: the loss of a process before any other."""
        watches = [asyncio.create_task(self._watch_pod(name)) for name in self._holders]
        try:
            pending, timeout = set(watches), None
            while pending:
                done, pending = await asyncio.wait(pending, timeout=timeout, return_when="FIRST_COMPLETED")
                if not done:
                    break
                if any(watch.exception() for watch in done):
                    timeout = _LOSS_SHOWS_WITHIN
                elif timeout is None and None in [watch.result() for watch in done]:
                    timeout = _COLLECTION_GRACE  # ranks that did start would wait for that one for ever
        finally:
            for watch in watches:
                watch.cancel()
            with anyio.CancelScope(shield=True):
                outcomes = await asyncio.gather(*watches, return_exceptions=True)
        if failures := [outcome for outcome in outcomes if isinstance(outcome, Failed)]:
            raise max(failures, key=lambda failed: failure_is(failed.failure, [_TRANSIENT]))
        results = [outcome for outcome in outcomes if isinstance(outcome, bytes)]
        if len(results) < len(watches):
            failure = pack_failure(CallLost("the job reached only some of its ranks"))
            raise Failed(failure, all(outcome is None for outcome in outcomes))
        return results

    async def _watch_pod(self, name: str) -> bytes | None:
        """Stores the pod's output as it comes. None means that the job never started there."""
        stream, store = f"{self.key}/{name}", self._store
        seen = await _insist(lambda: store.output_seen(self.job, stream)) if self.adopted else 0
        arguments = {"key": self.key, "life": self._holders[name], "seen": seen}
        try:
            caller = await self._reach(name)
            async with contextlib.aclosing(follow(caller, "jobs.watch", arguments)) as reports:
                async for report in reports:
                    if "output" in report:
                        await _insist(partial(store.add_output, self.job, stream, **report))
        except Exception as error:  # however the pod was lost, that is the job's outcome
            raise Failed(pack_failure(error), False) from None
        if report.get("unstarted"):
            return None
        if "failure" in report:
            raise Failed(report["failure"], False)
        return bytes(report["result"])

    async def _reach(self, name: str) -> Caller:
        replica, service = self._replicas.get(name), self._service
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ADOPTION_TIMEOUT):
                while replica is not None and service.replicas.get(name) is replica and not service.stopping:
                    if replica.connected:
                        return replica.connection.caller
                    await service.changed.wait()
        raise PodTerminatedError(name, "Lost")

    async def _settle(self, failed: Failed) -> None:
        job, store = self.job, self._store
        settings = job.settings
        if settings.retries and (suspicion := suspicion_after_failure(failed.failure, self.suspicion)):
            self.suspicion = suspicion
            await _insist(lambda: store.requeue(job, self.key, delay=None, ran=True, excused=True))
        elif failed.unstarted:
            await _insist(lambda: store.requeue(job, self.key, delay=None, ran=False))
        elif rerun := self._rerun_after(failed.failure):
            pause, excused = rerun.pause, not rerun.uses_retry
            await _insist(lambda: store.requeue(job, self.key, delay=pause, ran=True, excused=excused))
        else:
            self.suspicion = None
            await _insist(lambda: store.end(job, "failed", failed.failure))

    def _rerun_after(self, failure: bytes) -> Rerun | None:
        job, settings = self.job, self.job.settings
        if not self._holders or failure == TIMED_OUT:
            return None
        return rerun_after(
            failure,
            retriable=is_retriable(failure, settings.retry_on),
            used=job.attempts - job.excused - self.adopted,
            retries=settings.retries,
            pauses=settings.backoff,
        )

    async def _release(self, *, may_be_stuck: bool) -> None:
        replicas, router = self._replicas.values(), self._service.router
        self.is_settled = True
        for replica in replicas:
            del replica.destination.jobs[self.key]
        if self.reservation is not None and self._was_brief and not may_be_stuck:
            await self.reservation.release()
            return
        # A pod that cannot be told now is swept when it connects.
        releases = asyncio.gather(
            *(each.operate("jobs.release", {"key": self.key}) for each in replicas if each.state),
            return_exceptions=True,
        )
        releases.add_done_callback(lambda done: done.exception())  # cancelled, it would be logged as a fault
        try:
            await asyncio.wait([releases], timeout=_STUCK_AFTER if may_be_stuck else None)
            if not releases.done():
                self.on_stuck(self)
            if self.reservation is not None:
                self.reservation.cancel()  # a gang that is stuck restarts when its call is cancelled
            elif router.gang is not None and any(r.destination in router.gang.members for r in replicas):
                router.gang.restart_if(lambda: not releases.done())
            await releases
        finally:
            releases.cancel()
        for replica in replicas if self.adopted else ():
            router.stats.last_active = time.monotonic()
            replica.destination.release()
            router.refill(replica.destination)


async def _insist(write: Callable[[], Awaitable[T]]) -> T:
    """The pods hold the job meanwhile, so a full disk delays it and loses nothing."""
    failures = 0
    while True:
        try:
            return await write()
        except StoreError as error:
            logger.error("%s", error)
            failures += 1
            await asyncio.sleep(backoff(failures, _PAUSE, _LONGEST_PAUSE))
