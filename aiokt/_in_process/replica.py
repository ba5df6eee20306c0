"""Runs calls on a target in this process, as a worker would."""

import asyncio
import contextlib
import contextvars
import inspect
import time
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from aiokt._context import current
from aiokt.wire import codecs
from aiokt.wire.calls.response import CANCELLED, Response
from aiokt.wire.codecs import Payload, declared
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import MethodNotFound, SerializationError, StartupError
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import Frame

_END = object()


@dataclass(eq=False)
class _Call:
    request_id: str
    via: str
    model_id: str | None
    trace: str | None
    deadline: float | None
    cancelled: bool = False
    callbacks: dict[object, Callable[[], object]] = field(default_factory=dict)

    def on_cancel(self, callback: Callable[[], object]) -> Callable[[], object]:
        self.callbacks[key := object()] = callback
        if self.cancelled:
            callback()
        return lambda: self.callbacks.pop(key, None)

    def cancel(self) -> None:
        self.cancelled = True
        for callback in list(self.callbacks.values()):
            callback()


class InProcessReplica:
    def __init__(
        self, name: str, target: Any, is_function: bool, init_args: dict[str, Any], codec: str
    ) -> None:
        self._name = name
        self._target = target
        self._is_function = is_function
        self._init_args = codecs.encode(init_args, codec, root="init_args", inline=True)
        self._codec = codec
        self._starting: asyncio.Task[Any] | None = None
        self._entered = contextlib.AsyncExitStack()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, callee: Callee, frame: Frame) -> None:
        _, _, _, method, request_id, options, _ = frame
        deadline = time.monotonic() + options["timeout"] if "timeout" in options else None
        call = _Call(request_id, self._name, options.get("model_id"), options.get("trace"), deadline)
        response = Response(callee, frame)
        if "pdb" in options:
            response.fail(pack_failure(NotImplementedError("in this process, use breakpoint() for pdb=True")))
            return
        self._starting = self._starting or asyncio.create_task(self._construct())
        task = asyncio.create_task(self._answer(call, method, options.get("codec", "msgpack"), response))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: response.fail(CANCELLED) if task.cancelled() else None)
        call.on_cancel(task.cancel)
        response.on_cancel = call.cancel

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._entered.aclose()

    async def _construct(self) -> Any:
        if not isinstance(self._target, type):
            return self._target
        try:
            instance = self._target(**codecs.decode(self._init_args, self._codec))
            if isinstance(instance, contextlib.AbstractAsyncContextManager):
                await self._entered.enter_async_context(instance)
            elif isinstance(instance, contextlib.AbstractContextManager):
                self._entered.enter_context(instance)
        except Exception as error:
            raise StartupError(f"Constructing {self._target.__name__} failed: {error!r}") from error
        return instance

    async def _answer(self, call: _Call, method: str, codec: str, response: Response) -> None:
        current.set(call)
        try:
            if codec == "pickle" and self._codec != "pickle":
                message = 'The service does not allow pickle. Make it with serialization="pickle".'
                raise SerializationError(message, status_code=400)
            function = await self._find(method)
            response.finish(await _invoke(function, codec, response))
        except BaseException as error:  # as in a worker, SystemExit ends only this call
            response.fail(pack_failure(error, pod_name=self._name, with_traceback=True))

    async def _find(self, method: str) -> Any:
        assert self._starting is not None
        instance = await asyncio.shield(self._starting)
        if self._is_function:
            return instance
        if method.startswith("_") or not callable(found := getattr(instance, method, None)):
            raise MethodNotFound(f"{type(instance).__name__} has no public method {method!r}")
        return found


async def _invoke(function: Any, codec: str, response: Response) -> Payload:
    args, kwargs = codecs.decode_call(await response.arguments(), codec)
    is_batched = getattr(function, "__aiokt_batched__", False)
    if codec == "json" and (convert := declared.converter(function, batched=is_batched)):
        args, kwargs = convert(args, kwargs)
    if inspect.iscoroutinefunction(function):
        value = await function(*args, **kwargs)
    else:
        value = await asyncio.to_thread(_call_sync, function, args, kwargs)
    if inspect.iscoroutine(value):
        value = await value
    if inspect.isgenerator(value):
        value = _off_the_loop(value)
    if not inspect.isasyncgen(value):
        return codecs.encode(value, codec)
    response.open()
    async with contextlib.aclosing(value):
        async for item in value:
            await response.send(codecs.encode(item, codec))
    return b""


def _call_sync(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except StopIteration as error:  # which no future can carry
        raise RuntimeError("the target raised StopIteration") from error


async def _off_the_loop(items: Generator[Any, Any, Any]) -> AsyncGenerator[Any, None]:
    """One thread runs all of a generator, which may hold thread-local state."""
    loop, context, thread = asyncio.get_running_loop(), contextvars.copy_context(), ThreadPoolExecutor(1)
    try:
        while (
            item := await loop.run_in_executor(thread, lambda: context.run(next, items, _END))
        ) is not _END:
            yield item
    finally:
        thread.submit(context.run, items.close)
        thread.shutdown(wait=False)
