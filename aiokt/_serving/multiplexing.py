"""`@multiplexed`: a loader keeps its most recently used models, and the gateway learns which."""

import asyncio
import functools
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, overload

from aiokt import _context
from aiokt._serving.decorated import Decorated, check_count

Loader = Callable[..., Coroutine[Any, Any, Any]]


def _tell_no_one(models: tuple[str, ...]) -> None:
    """Outside a worker, no one routes by model."""


on_models: Callable[[tuple[str, ...]], None] = _tell_no_one
_caches: "weakref.WeakSet[_Cache]" = weakref.WeakSet()


@overload
def multiplexed(function: Callable[..., Any], /) -> Loader: ...
@overload
def multiplexed(*, max_models: int = 3) -> Callable[[Callable[..., Any]], Loader]: ...
def multiplexed(function: Callable[..., Any] | None = None, /, *, max_models: int = 3) -> Any:
    """Keep what a loader returns for the `max_models` most recently used model ids.

    A model stays until the calls that asked for it have ended, so a call for another may wait for room.
    The result must be awaited; a sync loader runs in a thread.
    """
    check_count("max_models", max_models)
    if function is None:
        return functools.partial(multiplexed, max_models=max_models)

    target = Decorated(function, "multiplexed")
    if len(target.inputs) != 1:
        raise TypeError(f"@multiplexed needs {target.name} to take one parameter, the model id")
    attribute = f"_models_of_{target.name}"

    @functools.wraps(function)
    async def load(*args: Any, **kwargs: Any) -> Any:
        arguments = target.bind(args, kwargs)
        model_id = arguments[target.inputs[0]]
        if not isinstance(model_id, str) or not model_id:
            raise ValueError(
                f"{target.name} needs a model id as a string, not {model_id!r}. "
                'Callers name one with options(model_id="...")'
            )
        owner = next(iter(arguments.values())) if target.is_method else target
        if attribute not in vars(owner):
            setattr(owner, attribute, _Cache(max_models))
        return await vars(owner)[attribute].get(model_id, functools.partial(target.run, arguments))

    return load


@dataclass(eq=False)
class _Model:
    loading: "asyncio.Task[Any]"
    users: dict[object, object] = field(default_factory=dict)  # each task that holds it, and that task's call


@dataclass(eq=False)
class _Ask:
    model_id: str
    load: Callable[[], Awaitable[Any]]
    task: "asyncio.Task[Any]"
    call: object
    granted: "asyncio.Future[_Model]"


class _Cache:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._asks: list[_Ask] = []
        self.models: dict[str, _Model] = {}  # loaded or loading, least recently used first
        _caches.add(self)

    async def get(self, model_id: str, load: Callable[[], Awaitable[Any]]) -> Any:
        task, call = asyncio.current_task(), _context.current.get()
        assert task is not None
        ask = _Ask(model_id, load, task, call or task, task.get_loop().create_future())
        self._asks.append(ask)
        self._advance()
        try:
            return await asyncio.shield((await ask.granted).loading)
        finally:
            if ask.granted.cancelled():
                self._advance()
            elif call is None:  # no one knows how long such a task goes on using it
                self._release(ask.granted.result(), task)

    def _advance(self) -> None:
        """Grant what can be granted. Those who want the model that must go next wait, or it never would."""
        asks, self._asks = [ask for ask in self._asks if not ask.granted.cancelled()], []
        leaving: _Model | None = None
        for ask in asks:
            if ask.model_id not in self.models and leaving is None:
                leaving = self._make_room(asks)
                if leaving is None:
                    self._start_loading(ask)
            model = self.models.get(ask.model_id)
            if model is not None and (model is not leaving or ask.call in model.users.values()):
                self._grant(ask, model)
            else:
                self._asks.append(ask)

    def _make_room(self, asks: list[_Ask]) -> _Model | None:
        """Evict a model if need be. If all are in use, give the one to wait for."""
        if len(self.models) < self._capacity:
            return None
        # A call that itself waits for room cannot hold on, or two such calls would wait for ever.
        stalled = {ask.call for ask in asks if ask.model_id not in self.models}
        for holders in (set(), stalled):
            for model_id, model in self.models.items():
                if model.loading.done() and holders.issuperset(model.users.values()):
                    del self.models[model_id]
                    return None
        return next(iter(self.models.values()))

    def _start_loading(self, ask: _Ask) -> None:
        # Others may come to wait for this load, so it does not end with the call that began it.
        variables = _context.place.variables.copy()
        loading = ask.task.get_loop().create_task(_contained(ask.load), context=variables)
        model = self.models[ask.model_id] = _Model(loading)
        loading.add_done_callback(functools.partial(self._on_loaded, ask.model_id, model))
        _report()

    def _on_loaded(self, model_id: str, model: _Model, loading: "asyncio.Task[Any]") -> None:
        if (loading.cancelled() or loading.exception()) and self.models.get(model_id) is model:
            del self.models[model_id]
            _report()
        self._advance()

    def _grant(self, ask: _Ask, model: _Model) -> None:
        self.models[ask.model_id] = self.models.pop(ask.model_id)
        if ask.task not in model.users and ask.call is not ask.task:
            # Not `model` itself, which the callback would keep in memory after its eviction.
            ask.task.add_done_callback(functools.partial(self._on_task_done, ask.model_id))
        model.users[ask.task] = ask.call
        ask.granted.set_result(model)

    def _on_task_done(self, model_id: str, task: object) -> None:
        if model_id in self.models:
            self._release(self.models[model_id], task)

    def _release(self, model: _Model, task: object) -> None:
        model.users.pop(task, None)
        if self._asks:
            self._advance()


async def _contained(load: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await load()
    except SystemExit as error:  # which would stop the loop, from a task of its own
        raise RuntimeError(f"the loader raised {error!r}") from error


def _report() -> None:
    on_models(tuple(sorted({model_id for cache in list(_caches) for model_id in cache.models})))
