"""`kt.fn`: a function as a service."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from aiokt._client.calls.streams import BlockingStream, Stream
from aiokt._client.handles.deployable import Deployable
from aiokt._client.handles.handle import Prefixes
from aiokt._client.handles.remote import R, Remote
from aiokt._client.modes import Awaited, Blocking, Mode
from aiokt._client.options import Serialization
from aiokt._targets import target_of

P = ParamSpec("P")
T = TypeVar("T")


class Fn(Remote[R, Mode], Deployable[Mode, "Fn[P, R, Awaited]", "Fn[P, R, Blocking]"], Generic[P, R, Mode]):
    """A handle on a function with the parameters `P` and the result `R`. `Mode` is its `async_`."""

    _kinds = ("fn",)

    if TYPE_CHECKING:

        @overload
        def __call__(  # type: ignore[overload-overlap]
            self: "Fn[P, Iterator[T], Awaited]", /, *args: P.args, **kwargs: P.kwargs
        ) -> Stream[T]: ...
        @overload
        def __call__(
            self: "Fn[P, T, Awaited]", /, *args: P.args, **kwargs: P.kwargs
        ) -> Coroutine[Any, Any, T]: ...
        @overload
        def __call__(
            self: "Fn[P, Iterator[T], Blocking]", /, *args: P.args, **kwargs: P.kwargs
        ) -> BlockingStream[T]: ...
        @overload
        def __call__(self: "Fn[P, T, Blocking]", /, *args: P.args, **kwargs: P.kwargs) -> T: ...
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


@overload
def fn(
    function_obj: Callable[P, Coroutine[Any, Any, T]],
    name: str | None = None,
    get_if_exists: bool = True,
    reload_prefixes: Prefixes = None,
    *,
    serialization: Serialization | None = None,
) -> Fn[P, T, Blocking]: ...
@overload
def fn(
    function_obj: Callable[P, AsyncIterator[T]],
    name: str | None = None,
    get_if_exists: bool = True,
    reload_prefixes: Prefixes = None,
    *,
    serialization: Serialization | None = None,
) -> Fn[P, Iterator[T], Blocking]: ...
@overload
def fn(
    function_obj: Callable[P, T] | None = None,
    name: str | None = None,
    get_if_exists: bool = True,
    reload_prefixes: Prefixes = None,
    *,
    serialization: Serialization | None = None,
) -> Fn[P, T, Blocking]: ...
def fn(
    function_obj: Any = None,
    name: str | None = None,
    get_if_exists: bool = True,
    reload_prefixes: Prefixes = None,
    *,
    serialization: Serialization | None = None,
) -> Any:
    """A handle to deploy `function_obj` with. Given only a name, it looks that service up now."""
    target = target_of(function_obj)
    if isinstance(target, type):
        raise TypeError(f"{target.__name__} is a class: use kt.cls({target.__name__})")
    if target is not None and not callable(target):
        raise TypeError(f"kt.fn takes a function, not {target!r:.80}. To look one up, use kt.fn(name=...)")
    return Fn._make(target, name, get_if_exists, reload_prefixes, serialization)
