"""Running calls: each in a task, or straight in a thread if it needs nothing of the loop."""

import asyncio
import contextlib
import contextvars
import inspect
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Set
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar

from aiokt._context import current, place
from aiokt.wire import codecs, hooks
from aiokt.wire.calls.response import CANCELLED, Response
from aiokt.wire.calls.retrying import overran
from aiokt.wire.codecs import Payload
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import CallTimeout, MethodNotFound, WorkerCrashed
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import Frame
from aiokt_pod.worker import cuda_errors, refs
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.breakpoints import stopping_at_first_line
from aiokt_pod.worker.call import WorkerCall
from aiokt_pod.worker.methods import TargetMethods
from aiokt_pod.worker.threads import Threads, ThreadWork
from aiokt_pod.worker.tracing import traced

T = TypeVar("T")

_PLAIN = frozenset({int, float, bool, str, bytes, list, tuple, dict, type(None)})
_NEED_A_TASK = frozenset({"asgi", "by_ref", "pdb", "run_timeout", "timeout", "trace"})
_CANCEL_TIMEOUT = 1.0


class _Unfinished:
    """An awaitable or a generator that a target returned, on its way from a thread to the loop."""

    def __init__(self, value: object) -> None:
        self.value = value


class Calls:
    def __init__(
        self,
        assignment: Assignment,
        offers: dict[str, TargetMethods],
        serve_web: Callable[[Response], Awaitable[None]] | None = None,
        threads: Threads | None = None,
        new_context: Callable[[], contextvars.Context] = contextvars.copy_context,
    ) -> None:
        self._assignment = assignment
        self.threads = assignment.threads
        self.offers = offers
        self._serve_web = serve_web
        self._loop = asyncio.get_running_loop()
        self._threads = threads or Threads(assignment.threads)
        self._new_context = new_context
        self._running: dict[WorkerCall, asyncio.Task[None] | ThreadWork] = {}
        self._one_ended = asyncio.Event()
        self._closed = False
        place.runs_calls = True

    def start(self, callee: Callee, frame: Frame) -> None:
        call, response = WorkerCall(frame), Response(callee, frame)
        response.on_cancel = call.cancel
        offer, context = self.offers.get(frame[3]), self._new_context()
        if offer and not offer.is_async and frame[6] is not None and _NEED_A_TASK.isdisjoint(call.options):
            arguments = call, offer, frame[6], response
            job = self._threads.start(self._invoke_in_thread, arguments, self._take_from_thread, context)
            self._running[call] = call.runner = job
        else:
            self._running[call] = self._loop.create_task(
                self._answer(call, frame[3], response), context=context
            )

    def close(self) -> None:
        """Cancel the calls that run, and let the threads go. For a process that outlives its target."""
        self._closed = True
        for call in list(self._running):
            call.cancel()
        self._threads.close()

    def hand_back(self, numbers: Set[int]) -> None:
        """Fail these calls as unstarted, if each of them still waits for its first thread."""
        calls = [call for call in self._running if call.number in numbers]
        queued = [work[1] for job in filter(None, map(self.thread_of, calls)) for work in job.work[:]]
        if queued == [self._invoke_in_thread] * len(numbers):
            error = WorkerCrashed(f"A worker in {self._assignment.replica} was stuck, and never began this")
            self.refuse(calls, error, unstarted=True)

    def running(self) -> dict[WorkerCall, asyncio.Task[None] | ThreadWork]:
        """A copy, for any thread."""
        return self._running.copy()

    def thread_of(self, call: WorkerCall) -> ThreadWork | None:
        """Its work on a thread, or for one."""
        runner = self._running.get(call)
        return runner if isinstance(runner, ThreadWork) else self._threads.awaited.get(runner)

    def refuse(self, calls: list[WorkerCall], error: Exception, unstarted: bool) -> None:
        """Fail those that still wait for a thread. If `unstarted`, they are routed again."""
        for job in filter(None, map(self.thread_of, calls)):
            for _, _, (*_, response) in job.work[:]:
                if job.cancel():
                    response.fail(pack_failure(error), unstarted=unstarted)

    def hurry_nested(self) -> None:
        """Give the next threads to calls whose end may free another."""
        self._threads.put_first({self.thread_of(call) for call in self._running if "via" in call.options})

    async def wait_for_cancelled(self) -> None:
        """Give their `finally` blocks a moment."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_TIMEOUT):
                while any(call.cancelled for call in self._running):
                    self._one_ended.clear()
                    await self._one_ended.wait()

    def _take_from_thread(
        self, arguments: tuple[Any, ...], outcome: Payload | _Unfinished, error: BaseException | None
    ) -> None:
        call, _, _, response = arguments
        if isinstance(outcome, _Unfinished):
            answer = self._answer(call, "", response, outcome)
            self._running[call] = self._loop.create_task(answer, context=self._new_context())
            return
        self._forget(call)
        if error is None:
            response.finish(outcome)
        else:
            response.fail(self._failure(call, response, error))

    def _forget(self, call: WorkerCall) -> None:
        del self._running[call]
        call.end()
        self._one_ended.set()

    async def _answer(
        self, call: WorkerCall, method: str, response: Response, begun: _Unfinished | None = None
    ) -> None:
        current.set(call)
        timer = None
        try:
            timeout = call.options.get("timeout")
            if "run_timeout" in call.options:
                timeout = _own_limit(call) or timeout
            if timeout is not None:
                call.deadline = time.monotonic() + timeout
                timer = self._loop.call_later(timeout, call.cancel)
            if call.cancelled or (timeout is not None and timeout <= 0):
                call.cancelled = True
                raise asyncio.CancelledError
            call.runner = self._running[call]
            if begun is not None:
                response.finish(await self._complete(call, begun.value, response))
            elif self._serve_web is not None and call.options.get("asgi"):
                await self._serve_web(response)
                response.finish()
            else:
                answer = self._invoke(call, self._find(method, call), response)
                if "trace" in call.options:
                    answer = traced(answer, method, call.request_id, call.options, response)
                response.finish(await answer)
        # SystemExit too: it is the caller's to hear of, and ends only this call.
        except BaseException as error:
            response.fail(self._failure(call, response, error))
        finally:
            self._forget(call)
            if timer is not None:
                timer.cancel()

    def _find(self, method: str, call: WorkerCall) -> TargetMethods:
        name = self._assignment.target.name
        if call.options.get("asgi"):
            raise MethodNotFound(f"{name} is not a web app. Deploy one with kt.asgi or kt.app")
        if (offer := self.offers.get(method)) is not None:
            return stopping_at_first_line(offer, call) if "pdb" in call.options else offer
        if self._assignment.target.kind == "fn":
            raise MethodNotFound(f"{name} is a function, and has no method {method!r}")
        fault = f"has no public method {method!r}" if method else "cannot be called without naming a method"
        raise MethodNotFound(f"{name} {fault}. Its methods: {', '.join(filter(None, self.offers)) or 'none'}")

    async def _invoke(self, call: WorkerCall, offer: TargetMethods, response: Response) -> Payload:
        arguments = response.body if response.body is not None else await response.arguments()
        if offer.is_async:
            args, kwargs = codecs.decode_call(arguments, call.codec)
            if hooks.refs_exist and refs.are_among(args, kwargs):
                args, kwargs = await refs.with_values(args, kwargs, self._assignment)
            result = await self._complete(call, _apply(call, offer, args, kwargs), response)
        else:
            ran = await self._threads.run(self._invoke_in_thread, call, offer, arguments, response)
            result = await self._complete(call, ran.value, response) if isinstance(ran, _Unfinished) else ran
        return await refs.by_ref(call, result) if "by_ref" in call.options and result else result

    async def _complete(self, call: WorkerCall, value: Any, response: Response) -> Payload:
        while type(value) is CoroutineType or (type(value) not in _PLAIN and _must_be_awaited(value)):
            value = await value
        if type(value) is AsyncGeneratorType:
            return await _stream(call, value, response)
        if type(value) is GeneratorType:
            return await self._threads.run(self._stream_in_thread, call, value, response)
        return call.encode(value)

    def _invoke_in_thread(
        self, call: WorkerCall, offer: TargetMethods, arguments: Payload, response: Response
    ) -> Payload | _Unfinished:
        current.set(call)
        args, kwargs = codecs.decode_call(arguments, call.codec)
        if hooks.refs_exist and refs.are_among(args, kwargs):
            args, kwargs = self._wait_in_thread(call, refs.with_values(args, kwargs, self._assignment))
        value = _apply(call, offer, args, kwargs)
        if type(value) not in _PLAIN:
            if type(value) is GeneratorType:
                return self._stream_in_thread(call, value, response)
            if type(value) is AsyncGeneratorType or inspect.isawaitable(value):
                return _Unfinished(value)
        return call.encode(value)

    def _stream_in_thread(
        self, call: WorkerCall, items: Generator[Any, Any, Any], response: Response
    ) -> Payload:
        """One thread runs all of a generator, which may hold thread-local state such as `torch.no_grad`."""
        self._loop.call_soon_threadsafe(response.open)
        with contextlib.closing(items):
            for item in items:
                self._wait_in_thread(call, response.send(call.encode(item)))
                if call.cancelled:
                    break
        return b""

    def _wait_in_thread(self, call: WorkerCall, work: Coroutine[Any, Any, T]) -> T:
        running = asyncio.run_coroutine_threadsafe(work, self._loop)
        forget = call.on_cancel(running.cancel)
        try:
            return running.result()
        finally:
            forget()

    def _failure(self, call: WorkerCall, response: Response, error: BaseException) -> bytes:
        cuda_errors.review(error)
        if response.cancelled or (self._closed and call.cancelled):
            return CANCELLED
        pod_name, rank = self._assignment.replica, self._assignment.rank
        is_overdue = call.cancelled or (call.deadline is not None and call.deadline <= time.monotonic())
        if is_overdue and (run_timeout := _own_limit(call)):  # a nested call may have timed out first
            return pack_failure(overran(run_timeout), pod_name=pod_name)
        if call.cancelled:
            late = CallTimeout(f"The call did not finish within its timeout, in {pod_name}")
            return pack_failure(late, pod_name=pod_name)
        if rank is not None:
            note = f"Raised by rank {rank}, in {pod_name}"
            notes = vars(error).setdefault("__notes__", [])  # `add_note` fails on a frozen dataclass
            if isinstance(notes, list) and note not in notes:
                notes.append(note)
        return pack_failure(error, pod_name=pod_name, with_traceback=True)


def _own_limit(call: WorkerCall) -> float | None:
    """Its `run_timeout`, if that ends before its `timeout`."""
    limit: float = call.options.get("run_timeout", math.inf)
    return limit if limit < call.options.get("timeout", math.inf) else None


def _must_be_awaited(value: object) -> bool:
    return inspect.isawaitable(value) and not hasattr(type(value), "__aiokt_state__")  # a handle is a value


def _apply(call: WorkerCall, offer: TargetMethods, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if call.codec == "json" and offer.convert is not None:
        args, kwargs = offer.convert(args, kwargs)
    return offer.function(*args, **kwargs)


async def _stream(call: WorkerCall, items: AsyncGenerator[Any, None], response: Response) -> Payload:
    # A generator need not await anything, so each frame gets a loop tick to leave in.
    async with contextlib.aclosing(items):
        response.open()
        await asyncio.sleep(0)
        async for item in items:
            await response.send(call.encode(item))
            await asyncio.sleep(0)
            if call.cancelled:  # the generator swallowed the cancellation
                raise asyncio.CancelledError
    return b""
