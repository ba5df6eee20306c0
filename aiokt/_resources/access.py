"""Reaching the gateway from a resource. The client is imported only then, so that making one is cheap."""

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from aiokt._client.client import AsyncClient

P = ParamSpec("P")
T = TypeVar("T")


def client_or_default(client: "AsyncClient | None") -> "AsyncClient":
    from aiokt._client.client import default_client

    return client or default_client()


def blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The blocking form of an `_async` method."""

    @functools.wraps(method)
    def block(*args: P.args, **kwargs: P.kwargs) -> T:
        from aiokt._client.blocking import run

        return run(method(*args, **kwargs))

    block.__name__ = method.__name__.removesuffix("_async")
    block.__qualname__ = method.__qualname__.removesuffix("_async")
    return block


def operate(operation: str, **arguments: Any) -> Any:
    """Perform an operation with the default client, and block until it is done."""
    return blocking(client_or_default(None)._operate)(operation, arguments)
