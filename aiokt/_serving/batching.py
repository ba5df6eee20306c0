"""`@batched`: callers pass one item each, and the function gets lists."""

import asyncio
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Coroutine, Mapping, Set
from typing import Any, ClassVar, overload

from aiokt._context import place
from aiokt._serving.decorated import Decorated, check_count

SingleItem = Callable[..., Coroutine[Any, Any, Any]]


@overload
def batched(function: Callable[..., Any], /) -> SingleItem: ...
@overload
def batched(*, max_size: int = 32, max_wait: float = 0.01) -> Callable[[Callable[..., Any]], SingleItem]: ...
def batched(
    function: Callable[..., Any] | None = None, /, *, max_size: int = 32, max_wait: float = 0.01
) -> Any:
    """Gather concurrent calls into batches of up to `max_size`.

    Each parameter gets a list, and the function returns one result for each item, in order. An exception
    among the results fails only its own item. An instance runs one batch at a time, and a batch that is
    not full starts once its first item has waited `max_wait` seconds. A sync function runs in a thread.
    """
    check_count("max_size", max_size)
    if not isinstance(max_wait, int | float) or not 0 <= max_wait < math.inf:
        raise ValueError(f"max_wait must be a number of seconds, 0 or more, not {max_wait!r}")
    if function is None:
        return functools.partial(batched, max_size=max_size, max_wait=max_wait)

    target = Decorated(function, "batched")
    kinds = {parameter.kind for parameter in target.signature.parameters.values()}
    if not target.inputs or kinds & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}:
        raise TypeError(f"@batched needs {target.name} to take named parameters, and no *args or **kwargs")

    @functools.wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        return await _Queue.of(target, args, max_size, max_wait).submit(target.bind(args, kwargs))

    vars(call)["__aiokt_batched__"] = max_size
    return call


class _Queue:
    """The items that wait for one function, on one instance and loop. It exists only while it has work."""

    _busy: ClassVar[dict[object, "_Queue"]] = {}

    @classmethod
    def of(cls, target: Decorated, args: tuple[Any, ...], max_size: int, max_wait: float) -> "_Queue":
        key = (target, tuple(map(id, args[: target.is_method])), asyncio.get_running_loop())
        return cls._busy.get(key) or cls(key, target, max_size, max_wait)

    def __init__(self, key: object, target: Decorated, max_size: int, max_wait: float) -> None:
        self._key = key
        self._target = target
        self._max_size = max_size
        self._max_wait = max_wait
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[asyncio.Future[Any], tuple[float, dict[str, Any]]] = {}
        self._running: set[asyncio.Future[Any]] = set()
        self._batch: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def submit(self, arguments: dict[str, Any]) -> Any:
        outcome = self._loop.create_future()
        self._busy[self._key] = self
        self._waiting[outcome] = (self._loop.time() + self._max_wait, arguments)
        self._advance()
        try:
            return await outcome
        finally:
            if outcome.cancelled():
                self._withdraw(outcome)

    def _withdraw(self, outcome: "asyncio.Future[Any]") -> None:
        if self._waiting.pop(outcome, None):
            self._advance()
        elif outcome in self._running:
            self._running.remove(outcome)
            # A thread cannot be stopped, so its batch keeps the next one waiting.
            if not self._running and self._batch is not None and self._target.is_async:
                self._batch.cancel()

    def _advance(self) -> None:
        if self._batch is not None:
            return
        if not self._waiting:
            self._stop_timer()
            self._busy.pop(self._key, None)
        elif len(self._waiting) >= self._max_size:
            self._start()
        elif self._timer is None:
            due, _ = next(iter(self._waiting.values()))
            self._timer = self._loop.call_at(due, self._start)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _start(self) -> None:
        self._stop_timer()
        # A batch belongs to no one caller, so it inherits no one's deadline or cancellation.
        self._batch = self._loop.create_task(self._run(), context=place.variables.copy())
        self._batch.add_done_callback(self._on_batch_done)

    def _on_batch_done(self, _: object) -> None:
        running, self._running, self._batch = self._running, set(), None
        for outcome in running:
            outcome.cancel()
        self._advance()

    async def _run(self) -> None:
        wanted = (outcome for outcome in self._waiting if not outcome.cancelled())
        outcomes = list(itertools.islice(wanted, self._max_size))
        if not outcomes:
            return
        items = [self._waiting.pop(outcome)[1] for outcome in outcomes]
        self._running = set(outcomes)
        lists = {name: [item[name] for item in items] for name in self._target.inputs}
        try:
            results = self._checked(await self._target.run(items[0] | lists), len(items))
        except (Exception, SystemExit) as error:
            results = [error] * len(items)
        for outcome, result in zip(outcomes, results, strict=True):
            _settle(outcome, result)

    def _checked(self, results: Any, count: int) -> list[Any]:
        rule = f"{self._target.name} is batched, so it must return a list with one result for each item"
        if isinstance(results, str | bytes | Mapping | Set) or not hasattr(results, "__len__"):
            raise RuntimeError(f"{rule}, but it returned {type(results).__name__}")
        listed = list(results)
        if len(listed) != count:
            raise RuntimeError(f"{rule}, but it returned {len(listed)} for a batch of {count}")
        return listed


def _settle(outcome: "asyncio.Future[Any]", result: Any) -> None:
    if outcome.done():
        return
    if isinstance(result, StopIteration):  # which no future can carry
        outcome.set_exception(RuntimeError(f"the result for this item is {result!r}"))
    elif isinstance(result, BaseException):
        outcome.set_exception(result)
    else:
        outcome.set_result(result)
