"""What resources need of the client, which is above them. `import aiokt` says how to load it."""

import functools
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeVar

if TYPE_CHECKING:
    import os
    from pathlib import Path

P = ParamSpec("P")
T = TypeVar("T")


class Client(Protocol):
    """A `kt.AsyncClient`."""

    namespace: str

    async def _operate(self, name: str, arguments: dict[str, Any], namespace: str | None = None) -> Any: ...


class ResourceActions(Protocol):
    """What takes more than one operation. Clients and volumes are `Any`, as their classes are above this."""

    def default_client(self) -> Client: ...
    async def extend_image(
        self, client: Any, namespace: str | None, name: str, steps: Any, blobs: Any
    ) -> None: ...
    async def open_pod_shell(self, client: Any, namespace: str, name: str, pod: str) -> int: ...
    async def open_volume_shell(self, volume: Any, image: str | None) -> int: ...
    async def list_volume(self, volume: Any, path: str) -> list[dict[str, Any]]: ...
    async def remove_from_volume(self, volume: Any, path: str, recursive: bool) -> None: ...
    async def upload(self, volume: Any, source: "str | os.PathLike[str]", dest: str | None) -> None: ...
    async def download(self, volume: Any, source: str, dest: "str | os.PathLike[str] | None") -> "Path": ...


_load_actions: Callable[[], ResourceActions]


def set_actions_loader(loader: Callable[[], ResourceActions]) -> None:
    global _load_actions
    _load_actions = loader


def actions() -> ResourceActions:
    return _load_actions()


def client_or_default(client: Client | None) -> Client:
    return client or actions().default_client()


def blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """The blocking form of an `_async` method."""

    @functools.wraps(method)
    def block(*args: P.args, **kwargs: P.kwargs) -> T:
        from aiokt._blocking import run  # asyncio is slow to import, and `import aiokt` loads this

        return run(method(*args, **kwargs))

    block.__name__ = method.__name__.removesuffix("_async")
    block.__qualname__ = method.__qualname__.removesuffix("_async")
    return block


def operate(operation: str, **arguments: Any) -> Any:
    """Perform an operation with the default client, and block until it is done."""
    return blocking(client_or_default(None)._operate)(operation, arguments)
