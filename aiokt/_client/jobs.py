"""`kt.Job`: a call that the gateway keeps on disk, and that outlives whoever spawned it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, Generic, Literal, TypeVar, overload

from aiokt._blocking import iterate, run
from aiokt._client.connection import repeating
from aiokt._client.connection.job_endings import ending_of
from aiokt._client.connection.job_requests import ask_about_job
from aiokt._client.connection.repeating import SessionSource
from aiokt._client.connection.waits import note_job_poll, waiting_for_job
from aiokt._client.data.refs import stored_ref
from aiokt._client.modes import Awaited, Blocking, Mode
from aiokt._client.options import if_set
from aiokt.wire.errors import CallTimeout, JobNotFound, SerializationError
from aiokt.wire.schema.status import LogLine

R = TypeVar("R", covariant=True)
T = TypeVar("T")
State = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Job(Generic[R, Mode]):
    """Its attributes are as of the last `status()`. Times are seconds since the epoch."""

    id: str
    service: str
    method: str
    state: State
    created: float
    due: float | None = None  # while it waits out a delay, or the pause before a retry
    started: float | None
    ended: float | None
    attempts: int

    def __init__(
        self, client: SessionSource, namespace: str, row: dict[str, Any], awaitable: bool, unpickle: bool
    ) -> None:
        vars(self).update(row)
        self.async_ = awaitable
        self._client = client
        self._namespace = namespace
        self._unpickle = unpickle

    def __repr__(self) -> str:
        return f"<aiokt.Job {self.id} of {self.service}{self.method and '.'}{self.method}>"

    @overload
    def status(self: "Job[Any, Awaited]") -> Coroutine[Any, Any, State]: ...
    @overload
    def status(self: "Job[Any, Blocking]") -> State: ...
    def status(self) -> Any:
        return self._in_mode(self._status())

    @overload
    def result(self: "Job[T, Awaited]", timeout: float | None = None) -> Coroutine[Any, Any, T]: ...
    @overload
    def result(self: "Job[T, Blocking]", timeout: float | None = None) -> T: ...
    def result(self, timeout: float | None = None) -> Any:
        """Wait for its value, or raise its error. Giving up does not cancel it."""
        return self._in_mode(self._result(timeout))

    @overload
    def cancel(self: "Job[Any, Awaited]", *, force: bool = False) -> Coroutine[Any, Any, None]: ...
    @overload
    def cancel(self: "Job[Any, Blocking]", *, force: bool = False) -> None: ...
    def cancel(self, *, force: bool = False) -> Any:
        """Harmless once it has ended. With `force`, a worker that goes on running it is replaced."""
        return self._in_mode(self._ask("jobs.cancel", **if_set(force=force)))

    @overload
    def retry(self: "Job[Any, Awaited]") -> Coroutine[Any, Any, None]: ...
    @overload
    def retry(self: "Job[Any, Blocking]") -> None: ...
    def retry(self) -> Any:
        """Queue a job that failed or was cancelled again, as if it had just been spawned."""
        return self._in_mode(self._retry())

    @overload
    def delete(self: "Job[Any, Awaited]") -> Coroutine[Any, Any, None]: ...
    @overload
    def delete(self: "Job[Any, Blocking]") -> None: ...
    def delete(self) -> Any:
        """Forget it, with its result and logs, and free its id. If it has not ended, it is cancelled."""
        return self._in_mode(self._delete())

    @overload
    def logs(self: "Job[Any, Awaited]", *, follow: bool = True) -> AsyncGenerator[LogLine, None]: ...
    @overload
    def logs(self: "Job[Any, Blocking]", *, follow: bool = True) -> Generator[LogLine, None, None]: ...
    def logs(self, *, follow: bool = True) -> Any:
        """Its output from the start: until it ends, or without `follow`, until now."""
        return self._logs(follow) if self.async_ else iterate(self._logs(follow))

    def _in_mode(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine if self.async_ else run(coroutine)

    async def _ask(self, operation: str, **arguments: Any) -> Any:
        return await ask_about_job(
            self._client, self._namespace, self.service, operation, {"id": self.id, **arguments}
        )

    async def _status(self) -> State:
        vars(self).update(await self._ask("jobs.get"))
        note_job_poll(self._namespace, self.service, self.id, is_queued=self.state == "queued")
        return self.state

    async def _retry(self) -> None:
        created = (await self._ask("jobs.get"))["created"]
        vars(self).update(await self._ask("jobs.retry", created=created))

    async def _delete(self) -> None:
        with contextlib.suppress(JobNotFound):
            await self._ask("jobs.delete", created=(await self._ask("jobs.get"))["created"])

    async def _ending(self) -> dict[str, Any]:
        if told := await ending_of(self._client, self._namespace, self.service, self.id):
            return {"state": told[0], "codec": told[1], "outcome": told[2]}
        return dict(await self._ask("jobs.result"))

    async def _result(self, limit: float | None) -> Any:
        if limit == 0 and await self._status() not in ("queued", "running"):
            limit = None  # a poll: no answer could arrive in no time
        try:
            async with asyncio.timeout(limit) as timeout:
                with waiting_for_job(self._namespace, self.service, self.id, timeout):
                    answer = await self._ending()
        except TimeoutError:
            if not timeout.expired():
                raise
            raise CallTimeout(f"the job {self.id} has not ended after {limit:g} s, and goes on") from None
        from aiokt.wire.calls import job_values
        from aiokt.wire.calls.request import Failed
        from aiokt.wire.codecs import plain

        if answer["state"] != "succeeded":
            Failed(answer["outcome"], False).reraise()
        if answer["codec"].startswith("pickle") and not self._unpickle:
            raise SerializationError(
                f"the result of the job {self.id} is a pickle, and loading one runs code. "
                'If you trust its service, use client.job(id, serialization="pickle")'
            )
        values = {
            rank: await self._value(payload, answer["codec"])
            for sealed in plain.unpack(answer["outcome"])
            for rank, payload in job_values.unseal(sealed).items()
        }
        return values[None] if None in values else [value for _, value in sorted(values.items())]

    async def _value(self, payload: Any, codec: str) -> Any:
        from aiokt.wire import codecs
        from aiokt.wire.calls import job_values

        if not job_values.is_stored(payload):
            return codecs.decode(payload, codec)
        id, size, is_by_ref = payload
        ref = stored_ref(id, size, self._client, self._namespace, self._unpickle)
        return ref if is_by_ref else await ref.get_async()

    async def _logs(self, follow: bool) -> AsyncGenerator[LogLine, None]:
        arguments = {"id": self.id, "follow": follow, "after": 0}
        reports = repeating.follow(self._client, self._namespace, "jobs.logs", arguments, self.service)
        async with contextlib.aclosing(reports):
            async for report in reports:
                for at, source, text in report["output"]:
                    replica, _, rank = source.partition(" rank ")
                    for line in text.decode(errors="replace").split("\n"):
                        yield LogLine(line, replica, at, int(rank) if rank else None)
