"""What a function's handle and a method can do: call, map, spawn and broadcast."""

import functools
import time
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, Required, Self, TypedDict, TypeVar, Unpack, overload

from aiokt._blocking import Waiter, run
from aiokt._client.calls.streams import BlockingStream, Stream
from aiokt._client.deploy.displaced import warn_if_displaced
from aiokt._client.handles.handle import Handle
from aiokt._client.handles.pinned import Session
from aiokt._client.map.inputs import Ask, Inputs
from aiokt._client.map.mapping import Map, MapOptions, MapSettings
from aiokt._client.modes import Awaited, Blocking, Mode
from aiokt._client.options import RESERVED
from aiokt.wire.signatures import annotations_of

if TYPE_CHECKING:
    from collections.abc import Generator
    from datetime import tzinfo

    from aiokt._client.batches.handle import Batch
    from aiokt._client.calls.call import CallSite, Sent
    from aiokt._client.jobs import Job
    from aiokt.wire.schema.schedules import Schedule

R = TypeVar("R", covariant=True)
T = TypeVar("T")
Source = Iterable[Any] | AsyncIterable[Any]
Arguments = tuple[Any, ...]


class ScheduleOptions(TypedDict, total=False):
    name: Required[str]
    timezone: "str | tzinfo"
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    overlap: Literal["skip", "allow"]


class Remote(Handle[Mode], Generic[R, Mode]):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs and not RESERVED.isdisjoint(kwargs):
            return self._taking_reserved(kwargs)._start(args, kwargs)
        plan = self._plan
        if plan is not None and self._async and not plan.streams and plan.info is self._service.info:
            return plan.call(args, kwargs)
        return self._start(args, kwargs)

    def _start(self, args: Arguments, kwargs: dict[str, Any]) -> Any:
        if self._service.displaced:
            warn_if_displaced(self._service)
        if self._service.signature(self._method).streams:
            answer = Stream[Any](lambda: self._call(args, kwargs))
        elif self._async:
            return self._call(args, kwargs)
        else:
            answer = run(self._call(args, kwargs))
        return BlockingStream(answer) if isinstance(answer, Stream) and not self._async else answer

    def _taking_reserved(self, kwargs: dict[str, Any]) -> "Remote[R, Any]":
        """Move kubetorch's keywords from `kwargs` to a copy of this handle."""
        declared = self._service.signature(self._method).parameters
        taken = {name: kwargs.pop(name) for name in RESERVED.intersection(kwargs).difference(declared)}
        given = {
            "pdb" if name == "debug" else name: value for name, value in taken.items() if value is not None
        }
        if not given:
            return self
        awaitable = given.pop("async_", self._async)
        copy = self.options(**given)
        copy._async = bool(awaitable)
        return copy

    async def _call(self, args: Arguments, kwargs: dict[str, Any], *, broadcast: bool = False) -> Any:
        started = time.monotonic()
        if not self._service.resolved or (self._plan is None and self._options.needs):
            await self._resolve_in_time()
        if broadcast:
            from aiokt._client.calls.broadcast import Broadcast
            from aiokt._client.calls.replaying import ReplayingBroadcast

            kind = Broadcast if self._options.replay is None else ReplayingBroadcast
            return await kind(self._new_plan(broadcast=True), args, kwargs, time.monotonic() - started).run()
        if self._plan is None or self._plan.info is not self._service.info:
            self._plan = self._new_plan()
        return await self._plan.call(args, kwargs, time.monotonic() - started)

    async def _resolve(self) -> None:
        await self._service.resolve()
        for feature, option in self._options.needs.items():
            await self._service.require(feature, option)
        if self._options.by_ref:
            await self._service.require_pods_with_refs()

    async def _resolve_in_time(self) -> None:
        async with self._in_time("looking up"):
            await self._resolve()

    def _new_plan(self, *, broadcast: bool = False, patient: bool = False, job: bool = False) -> "CallSite":
        from aiokt._client.calls.call import CallSite

        if self._options.job_id is not None and not job:
            raise ValueError("job_id names a job, so it goes only with spawn()")
        if self._options.delay and not job:
            raise ValueError("delay goes only with spawn(), since a job waits without its caller")
        return CallSite(self._service, self._method, self._options, broadcast=broadcast, patient=patient)

    def _refuse_generator(self, verb: str) -> None:
        if self._service.signature(self._method).streams:
            raise TypeError(f"{verb} needs a target that returns a value, and {self!r} is a generator")

    def session(self) -> Session[Self]:
        """A block whose handle calls one worker only. If that goes, its calls raise SessionLost."""
        return Session(self)

    @overload
    def broadcast(
        self: "Remote[T, Awaited]", /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, dict[str, T]]: ...
    @overload
    def broadcast(self: "Remote[T, Blocking]", /, *args: Any, **kwargs: Any) -> dict[str, T]: ...
    def broadcast(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call every worker of every replica, or raise. Gives `{replica: result}`."""
        warn_if_displaced(self._service)
        self._refuse_generator("broadcast")
        handle = self._taking_reserved(kwargs)
        return handle._in_mode(handle._call(args, kwargs, broadcast=True))

    @overload
    def spawn(
        self: "Remote[T, Awaited]", /, *args: Any, **kwargs: Any
    ) -> "Coroutine[Any, Any, Job[T, Awaited]]": ...
    @overload
    def spawn(self: "Remote[T, Blocking]", /, *args: Any, **kwargs: Any) -> "Job[T, Blocking]": ...
    def spawn(self, /, *args: Any, **kwargs: Any) -> Any:
        """Queue a call as a job. It is on the gateway's disk before this returns."""
        warn_if_displaced(self._service)
        handle = self._taking_reserved(kwargs)
        return handle._in_mode(handle._spawn(args, kwargs))

    async def _spawn(self, args: Arguments, kwargs: dict[str, Any]) -> "Job[Any, Any]":
        if not self._service.resolved or self._options.needs:
            await self._resolve_in_time()
        options = self._options
        if options.delay or options.backoff or options.priority or options.run_timeout:
            await self._service.require("job_control", "delay, backoff, priority or run_timeout for jobs")
        self._refuse_generator("spawn")
        from aiokt._client.calls.spawn import spawn

        return await spawn(self._new_plan(job=True), args, kwargs, self._async)

    @overload
    def schedule(
        self: "Remote[Any, Awaited]", cron: str, **options: Unpack[ScheduleOptions]
    ) -> "Coroutine[Any, Any, Schedule]": ...
    @overload
    def schedule(
        self: "Remote[Any, Blocking]", cron: str, **options: Unpack[ScheduleOptions]
    ) -> "Schedule": ...
    def schedule(self, cron: str, **options: Unpack[ScheduleOptions]) -> Any:
        """Spawn a job at each tick of a cron expression. It replaces the service's one of that `name`."""
        warn_if_displaced(self._service)
        known = annotations_of(ScheduleOptions)
        if "name" not in options or options.keys() - known:
            raise TypeError(
                f"schedule needs a name=, and takes only {', '.join(known)}; the rest go in options(...)"
            )
        if self._options.job_id is not None or self._options.delay:
            raise ValueError("a schedule names and times its jobs itself, so it takes no job_id or delay")
        return self._in_mode(self._schedule(cron, options))

    async def _schedule(self, cron: str, options: ScheduleOptions) -> "Schedule":
        await self._resolve_in_time()
        await self._service.require("schedules", "schedules")
        self._refuse_generator("schedule")
        from aiokt._client.calls.schedule import schedule

        return await schedule(self._new_plan(), cron, **options)

    @overload
    def spawn_map(
        self: "Remote[T, Awaited]", *inputs: Source, name: str | None = None, retries: int | None = None
    ) -> "Coroutine[Any, Any, Batch[T, Awaited]]": ...
    @overload
    def spawn_map(
        self: "Remote[T, Blocking]", *inputs: Source, name: str | None = None, retries: int | None = None
    ) -> "Batch[T, Blocking]": ...
    def spawn_map(self, *inputs: Source, name: str | None = None, retries: int | None = None) -> Any:
        """A map that the gateway keeps and runs. Returns once it has all inputs; the same name carries on."""
        warn_if_displaced(self._service)
        handle = self if retries is None else self.options(retries=retries)
        if self._async:
            return handle._spawn_map(Inputs(inputs), name, None)
        waiter = Waiter()  # the caller's own thread reads the inputs, as for a map
        return waiter.run(handle._spawn_map(Inputs(inputs), name, waiter.ask))

    async def _spawn_map(self, inputs: Inputs, name: str | None, ask: Ask | None) -> "Batch[Any, Any]":
        await self._resolve()
        self._refuse_generator("spawn_map")
        from aiokt._client.map.spawning import spawn_map

        return await spawn_map(self._new_plan(), inputs, name, awaitable=self._async, ask_caller=ask)

    @overload
    def map(self: "Remote[Any, Awaited]", *inputs: Source, **options: Unpack[MapOptions]) -> Map[Any]: ...
    @overload
    def map(
        self: "Remote[Any, Blocking]", *inputs: Source, **options: Unpack[MapOptions]
    ) -> "Generator[Any, None, None]": ...
    def map(self, *inputs: Source, **options: Unpack[MapOptions]) -> Any:
        """Call once for each input, with one argument from each iterable."""
        return self._map(inputs, False, options)

    @overload
    def starmap(
        self: "Remote[Any, Awaited]", inputs: Source, /, **options: Unpack[MapOptions]
    ) -> Map[Any]: ...
    @overload
    def starmap(
        self: "Remote[Any, Blocking]", inputs: Source, /, **options: Unpack[MapOptions]
    ) -> "Generator[Any, None, None]": ...
    def starmap(self, inputs: Source, /, **options: Unpack[MapOptions]) -> Any:
        """Call once for each input, which is a tuple of arguments."""
        return self._map((inputs,), True, options)

    def _map(self, inputs: tuple[Source, ...], spread: bool, options: MapOptions) -> Any:
        warn_if_displaced(self._service)
        self._refuse_generator("map")
        if unknown := options.keys() - MapOptions.__optional_keys__:
            raise TypeError(
                f"map has no option {min(unknown)!r}; it takes {', '.join(annotations_of(MapOptions))}. "
                "Call options go in options(...), and the target's arguments in the inputs"
            )
        settings = MapSettings.of(options)
        handle = self if settings.retries is None else self.options(retries=settings.retries)

        async def prepare() -> Callable[[Arguments], "Sent"]:
            await handle._resolve()
            handle._refuse_generator("map")
            plan = handle._new_plan(patient=True)
            from aiokt._client.calls.call import Sent

            return functools.partial(Sent, plan)

        mapping = Map[Any](prepare, inputs, spread, settings, self._method or self._service.name)
        return mapping if self._async else mapping._blocking()
