"""Jobs, which belong to the pod and not to a session: they run on, and are held, until released.

A call with the option `job` only reserves a place. The job starts when its arguments follow, which
the gateway sends once it has written down where the job is. So a job that this pod was given and does
not hold has never started.

A `brief` job that prints nothing and gives a small result is reported and released on that call.
"""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from aiokt.wire.calls.job_values import StoredResult, is_too_large, seal, unseal
from aiokt.wire.calls.request import Failed, Request
from aiokt.wire.calls.response import CANCELLED, Response
from aiokt.wire.codecs import Payload, plain
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallLost, Error, PodTerminatedError, ProtocolError
from aiokt.wire.protocol.endpoints import Callee, Caller, ignore, join
from aiokt.wire.protocol.frames import INLINE_LIMIT, Frame

_LOG_LIMIT = 1024**2  # the latest output, for a gateway that is behind or away
_BATCH_COST = 64
_LISTENER = 1
_LOSS_SHOWS_WITHIN = 0.5  # of the errors that it causes in other ranks
_FAREWELL_TIMEOUT = 5.0
_WORTH_KEEPING = 24 * 3600.0  # how long an outcome keeps a pod that has no gateway
_NEVER_STARTED = {"failure": CANCELLED, "unstarted": True}


class _Job:
    task: asyncio.Task[None]

    def __init__(self, reservation: Response, *, is_brief: bool) -> None:
        self.reservation = reservation
        self.request: Request | None = None
        self.outcome: dict[str, Any] | None = None
        self.ended_at = float("inf")
        self.stopped = asyncio.Event()  # no worker runs it any more
        self.is_brief = is_brief
        self._failure = b""
        self._changed = asyncio.Event()
        self._output: deque[tuple[float, str, bytes]] = deque()
        self._batches = self._output_bytes = 0

    def log(self, source: str, text: bytes) -> None:
        self._output.append((time.time(), source, text))
        self._batches += 1
        self._output_bytes += len(text) + _BATCH_COST
        while self._output_bytes > _LOG_LIMIT:
            self._output_bytes -= len(self._output.popleft()[2]) + _BATCH_COST
        self._changed.set()
        if self.outcome is None:
            self._ask_to_be_watched()

    def end(self, outcome: dict[str, Any]) -> None:
        if self.outcome is None:
            self.outcome, self.ended_at = outcome, time.monotonic()
            self._changed.set()
            if self.is_brief and "result" in outcome and len(outcome["result"]) <= INLINE_LIMIT:
                self.reservation.note("result", outcome["result"])
            else:
                self._ask_to_be_watched()

    def _ask_to_be_watched(self) -> None:
        if self.is_brief:
            self.is_brief = False
            self.reservation.note("watch", None)

    def take_note(self, topic: str, failure: Any) -> None:
        if topic == "failed":  # one rank has, and the others may be stuck
            self._failure = plain.pack(failure)
            loop = asyncio.get_running_loop()
            loop.call_later(_LOSS_SHOWS_WITHIN, lambda: self.end({"failure": self._failure}))

    async def reports(self, seen: int) -> AsyncGenerator[dict[str, Any], None]:
        while seen < self._batches or self.outcome is None:
            if seen < self._batches:
                unseen = itertools.islice(reversed(self._output), self._batches - seen)
                seen = self._batches
                yield {"output": list(unseen)[::-1], "seen": seen}
            else:
                self._changed.clear()
                await self._changed.wait()
        yield self.outcome


class Jobs:
    """`run_call` passes an ordinary call on to the workers."""

    def __init__(
        self,
        pod_name: str,
        life: str,
        run_call: Callable[[Callee, Frame], None],
        store_result: Callable[[Payload, str, str], Awaitable[StoredResult]],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._pod_name = pod_name
        self._life = life
        self._store_result = store_result
        self._held: dict[str, _Job] = {}
        self._stopping: set[_Job] = set()  # released, and still taking up a worker
        self.orphans: set[_Job] = set()  # those of them that an earlier session released
        self.on_change: Callable[[], None] = ignore  # to `orphans`
        self._tasks = tasks
        self._empty = asyncio.Event()
        self._workers = Caller()
        join(self._workers, Callee(run_call))
        self.operations: dict[str, Callable[..., Any]] = {
            "jobs.held": self._keys,
            "jobs.watch": self._watch,
            "jobs.release": self._release,
            "jobs.drop": self._drop,
        }

    @property
    def worth_staying_for(self) -> bool:
        return any(time.monotonic() < job.ended_at + _WORTH_KEEPING for job in self._held.values())

    def reserve(self, gateway: Callee, frame: Frame) -> None:
        job = self._held[frame[5]["job"]] = _Job(Response(gateway, frame), is_brief="brief" in frame[5])
        job.reservation.note("holder", [self._pod_name, self._life, *[True] * job.is_brief])
        job.task = self._tasks.create_task(self._run(job, frame))

    def detach(self) -> None:
        """The session ends, and with it the gateway's count of the slots that released jobs hold."""
        self.orphans |= self._stopping

    def perform(self, name: str, arguments: dict[str, Any]) -> Any:
        if name not in self.operations:
            raise ProtocolError(f"a pod has no operation {name!r}")
        return self.operations[name](**arguments)

    async def aclose(self) -> None:
        """Give the gateway a moment to collect the last outcomes."""
        self._empty.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_TIMEOUT if self._held else 0):
                await self._empty.wait()
        for job in self._held.values():
            job.task.cancel()

    async def _run(self, job: _Job, frame: Frame) -> None:
        _, _, service, method, request_id, options, _ = frame
        options = {**options, "logs": _LISTENER}
        key, is_by_ref = options["job"], options.pop("by_ref", None) is not None
        try:
            timeout, arguments = plain.unpack(await job.reservation.receive())
        except CallLost:
            self._forget(key)
        if key not in self._held:
            job.end(_NEVER_STARTED)
            job.stopped.set()
            job.reservation.fail(CANCELLED)
            return
        if timeout is not None:
            options["timeout"] = timeout
        job.request = request = Request(self._workers, asyncio.get_running_loop().create_future())
        request.on_log, request.on_note = job.log, job.take_note
        request.on_end = lambda _: self._stopped(job)
        try:
            request.start(service, method, request_id, options, unseal(arguments)[None])
            results: dict[int | None, Any] = await _results(request)
            if is_by_ref or is_too_large(results.values()):
                for rank, payload in results.items():
                    stored = await self._store_result(payload, options.get("codec", "msgpack"), key)
                    results[rank] = [*stored, is_by_ref]
            job.end({"result": seal("result", results)})
        except Failed as failed:
            job.end({"failure": failed.failure, "unstarted": failed.unstarted})
        except (Error, LookupError, OSError, TypeError, ValueError) as error:
            job.end({"failure": pack_failure(error, pod_name=self._pod_name)})
        finally:
            job.end({"failure": CANCELLED})
            request.cancel()
            if not request.call:
                self._stopped(job)
        if job.is_brief:
            with contextlib.suppress(CallLost):  # then it is released as any other
                await job.reservation.receive()
                await self._release(key)

    def _stopped(self, job: _Job) -> None:
        self._stopping.discard(job)
        job.request = None  # a circle, which would be left to the garbage collector
        job.stopped.set()
        if job in self.orphans:
            self.orphans.remove(job)
            self.on_change()

    async def _keys(self) -> list[str]:
        return list(self._held)

    async def _watch(self, key: str, life: str, seen: int) -> AsyncGenerator[dict[str, Any], None]:
        if life != self._life:
            raise PodTerminatedError(self._pod_name, "Restarted")
        if key not in self._held:
            yield _NEVER_STARTED
            return
        async for report in self._held[key].reports(seen):
            yield report

    async def _release(self, key: str) -> None:
        """Forget the job, and cancel it if it still runs. Answers once its workers are free."""
        if (job := self._held.get(key)) is None:
            return
        self._forget(key)
        failure = (job.outcome or {}).get("failure")
        if job.request is not None and not job.stopped.is_set():
            self._stopping.add(job)
            job.request.cancel()
            await job.stopped.wait()
        if failure is None:
            job.reservation.finish()
        else:
            job.reservation.fail(failure)

    async def _drop(self) -> None:
        for key, job in list(self._held.items()):
            self._forget(key)
            if job.request is not None:
                job.request.cancel()

    def _forget(self, key: str) -> None:
        self._held.pop(key, None)
        if not self._held:
            self._empty.set()


async def _results(request: Request) -> dict[int | None, Payload]:
    if (result := await request.answer) is not None:
        return {None: result}
    results: dict[int | None, Payload] = {}
    while request.has_lanes:
        try:
            lane, is_item, results[lane] = await request.next_in_lane()
        except StopAsyncIteration:
            return results
        if is_item:
            break
    raise TypeError("a job must return a value, and this one returned a generator")
