"""Running calls: a task for each, on the loop or waiting for a thread."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from aiokt._context import current, place
from aiokt.wire import codecs
from aiokt.wire.codecs import Payload
from aiokt.wire.errors import CallTimeout, MethodNotFound
from aiokt.wire.failures import pack_failure
from aiokt.wire.frames import Frame, Options
from aiokt.wire.response import CANCELLED, Response
from aiokt.wire.sides import Callee, ignore
from aiokt_pod.assignment import Assignment
from aiokt_pod.worker.breakpoints import stopping_at_first_line
from aiokt_pod.worker.methods import Offer
from aiokt_pod.worker.threads import Threads
from aiokt_pod.worker.tracing import traced

_PLAIN = frozenset({int, float, bool, str, bytes, list, tuple, dict, type(None)})


class Call:
    """One running call, as `kt.context()` and nested calls see it."""

    __slots__ = ("_callbacks", "cancelled", "codec", "deadline", "number", "options", "request_id", "task")

    def __init__(self, frame: Frame) -> None:
        self.number: int = frame[1]
        self.request_id: str = frame[4]
        self.options: Options = frame[5]
        self.codec: str = self.options.get("codec", "msgpack")
        self.deadline: float | None = None
        self.cancelled = False
        self.task: asyncio.Task[None] | None = None  # while it may be interrupted
        self._callbacks: dict[object, Callable[[], object]] = {}

    @property
    def model_id(self) -> str | None:
        return self.options.get("model_id")

    @property
    def trace(self) -> str | None:
        return self.options.get("trace")

    @property
    def via(self) -> str:
        return ",".join(filter(None, (self.options.get("via"), place.service)))

    def on_cancel(self, callback: Callable[[], object]) -> Callable[[], object]:
        key = object()
        self._callbacks[key] = callback
        if self.cancelled:
            self._run_callback(key)
        return lambda: self._callbacks.pop(key, None)

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            if self.task is not None:
                self.task.cancel()
            for key in list(self._callbacks):
                self._run_callback(key)

    def _run_callback(self, key: object) -> None:
        with contextlib.suppress(RuntimeError):  # it was for a loop that has closed
            self._callbacks.pop(key, ignore)()

    def encode(self, value: object) -> Payload:
        return codecs.encode(value, self.codec, inline="http" in self.options)


class _Unfinished:
    """An awaitable or a generator that a target returned, on its way from a thread to the loop."""

    def __init__(self, value: object) -> None:
        self.value = value


class Calls:
    def __init__(
        self,
        assignment: Assignment,
        offers: dict[str, Offer],
        serve_web: Callable[[Response], Awaitable[None]] | None = None,
    ) -> None:
        self._assignment = assignment
        self._offers = offers
        self._serve_web = serve_web
        self._loop = asyncio.get_running_loop()
        self._threads = Threads(assignment.threads)
        self.tasks: dict[Call, asyncio.Task[None]] = {}

    def start(self, callee: Callee, frame: Frame) -> None:
        call, response = Call(frame), Response(callee, frame)
        response.on_cancel = call.cancel
        self.tasks[call] = self._loop.create_task(self._answer(call, frame[3], response))

    async def _answer(self, call: Call, method: str, response: Response) -> None:
        current.set(call)
        timer = None
        try:
            if (timeout := call.options.get("timeout")) is not None:
                call.deadline = time.monotonic() + timeout
                timer = self._loop.call_later(timeout, call.cancel)
            if call.cancelled or (timeout is not None and timeout <= 0):
                call.cancelled = True
                raise asyncio.CancelledError
            call.task = self.tasks[call]
            if self._serve_web is not None and call.options.get("asgi"):
                await self._serve_web(response)
                response.finish()
            else:
                answer = self._invoke(call, self._find(method, call), response)
                if "trace" in call.options:
                    answer = traced(answer, method, call.request_id, call.options, response)
                response.finish(await answer)
        except (
            BaseException
        ) as error:  # SystemExit too: it is the caller's to hear of, and ends only this call
            response.fail(self._failure(call, response, error))
        finally:
            del self.tasks[call]
            call.task = None
            if timer is not None:
                timer.cancel()

    def _find(self, method: str, call: Call) -> Offer:
        name = self._assignment.target.name
        if call.options.get("asgi"):
            raise MethodNotFound(f"{name} is not a web app. Deploy one with kt.asgi or kt.app")
        if (offer := self._offers.get(method)) is not None:
            return stopping_at_first_line(offer, call) if "pdb" in call.options else offer
        if self._assignment.target.kind == "fn":
            raise MethodNotFound(f"{name} is a function, and has no method {method!r}")
        fault = f"has no public method {method!r}" if method else "cannot be called without naming a method"
        raise MethodNotFound(
            f"{name} {fault}. Its methods: {', '.join(filter(None, self._offers)) or 'none'}"
        )

    async def _invoke(self, call: Call, offer: Offer, response: Response) -> Payload:
        arguments = response.body if response.body is not None else await response.arguments()
        if offer.is_async:
            value = _apply(call, offer, arguments)
        else:
            outcome = await self._threads.run(self._invoke_in_thread, call, offer, arguments, response)
            if not isinstance(outcome, _Unfinished):
                return outcome
            value = outcome.value
        while type(value) not in _PLAIN and inspect.isawaitable(value) and not _is_handle(value):
            value = await value
        if type(value) is AsyncGeneratorType:
            return await _stream(call, value, response)
        if type(value) is GeneratorType:
            return await self._threads.run(self._stream_in_thread, call, value, response)
        return call.encode(value)

    def _invoke_in_thread(
        self, call: Call, offer: Offer, arguments: Payload, response: Response
    ) -> Payload | _Unfinished:
        value = _apply(call, offer, arguments)
        if type(value) not in _PLAIN:
            if type(value) is GeneratorType:
                return self._stream_in_thread(call, value, response)
            if type(value) is AsyncGeneratorType or inspect.isawaitable(value):
                return _Unfinished(value)
        return call.encode(value)

    def _stream_in_thread(self, call: Call, items: Generator[Any, Any, Any], response: Response) -> Payload:
        """One thread runs all of a generator, which may hold thread-local state such as `torch.no_grad`."""
        self._loop.call_soon_threadsafe(response.open)
        with contextlib.closing(items):
            for item in items:
                sent = asyncio.run_coroutine_threadsafe(response.send(call.encode(item)), self._loop)
                forget = call.on_cancel(sent.cancel)
                try:
                    sent.result()
                finally:
                    forget()
                if call.cancelled:
                    break
        return b""

    def _failure(self, call: Call, response: Response, error: BaseException) -> bytes:
        if response.cancelled:
            return CANCELLED
        pod_name, rank = self._assignment.replica, self._assignment.rank
        if call.cancelled:
            late = CallTimeout(f"The call did not finish within its timeout, in {pod_name}")
            return pack_failure(late, pod_name=pod_name)
        if rank is not None:
            note = f"Raised by rank {rank}, in {pod_name}"
            notes = vars(error).setdefault("__notes__", [])  # `add_note` fails on a frozen dataclass
            if isinstance(notes, list) and note not in notes:
                notes.append(note)
        return pack_failure(error, pod_name=pod_name, with_traceback=True)


def _is_handle(value: object) -> bool:
    return hasattr(type(value), "__aiokt_state__")


def _apply(call: Call, offer: Offer, arguments: Payload) -> Any:
    args, kwargs = codecs.decode_call(arguments, call.codec)
    if call.codec == "json" and offer.convert is not None:
        args, kwargs = offer.convert(args, kwargs)
    return offer.function(*args, **kwargs)


async def _stream(call: Call, items: AsyncGenerator[Any, None], response: Response) -> Payload:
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
