"""`kt.pool`: warm replicas with no target, on which any function runs with its caller's code."""

import asyncio
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from aiokt._client.client import AsyncClient
from aiokt._client.console.output import notice
from aiokt._client.handles.deployable import Deployable
from aiokt._client.handles.remote import Remote
from aiokt._client.modes import Awaited, Blocking, Mode  # noqa: F401  (named in quotes)
from aiokt._client.options import Serialization
from aiokt._client.service import NoTarget, ServiceRef, interface_of
from aiokt._targets import target_of
from aiokt.wire.errors import SerializationError
from aiokt.wire.schema.status import MethodInfo, ServiceInfo

if TYPE_CHECKING:
    from aiokt._code import Package


class PoolFunction(Remote[Any, Mode]):
    """One function on a pool, with the project's files as they are when this handle is first used."""

    def session(self) -> NoReturn:
        raise TypeError("a pool's processes come and go, so it has no session(); deploy with kt.cls")

    def __aiokt_state__(self) -> NoReturn:
        raise SerializationError("a function on a pool cannot travel; send the pool, and use its fn there")


class Pool(Deployable[Mode, "Pool[Awaited]", "Pool[Blocking]"]):
    """A handle on a pool. Using one needs a token of scope `deploy`."""

    _kinds = ("pool",)

    def fn(self, function: Callable[..., Any]) -> PoolFunction[Mode]:
        """A handle to call, map or spawn `function` with."""
        target = target_of(function)
        if isinstance(target, type) or not callable(target):
            raise TypeError(f"a pool runs functions, not {target!r:.80}. For a class, use kt.cls")
        service = _FunctionRef("fn", target, pool=self._service)
        return PoolFunction._of(service, self._async, self._options, service.name)


def pool(name: str, *, serialization: Serialization | None = None) -> Pool[Blocking]:
    """A handle to deploy a pool with."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"kt.pool takes a name, not {name!r:.80}. Functions come later, by pool.fn(...)")
    handle: Pool[Blocking] = Pool._make(NoTarget(), name, False, None, serialization)
    return handle


@dataclass(eq=False, kw_only=True)
class _FunctionRef(ServiceRef):
    """To look it up is to find the pool, and to send the code."""

    pool: ServiceRef

    def signature(self, method: str) -> MethodInfo:
        self.expected = self.expected or interface_of(self.target, "fn")
        return self.expected.methods[""]

    def read_settings(self, client: AsyncClient | None) -> AsyncClient:
        client = self.pool.read_settings(client)
        return super().read_settings(client)

    async def _look_up(self, client: AsyncClient, *_: object, **__: object) -> ServiceInfo:
        info = await self.pool.resolve()
        if info.kind != "pool":
            raise TypeError(f"{info.name} is not a pool: it was made by kt.{info.kind}")
        package = await asyncio.to_thread(self._package)
        from aiokt._client.data import snapshots

        for warning in package.warnings:
            notice(f"warning: {self.name}: {warning}")
        self.snapshot = await snapshots.send(package, client, info.namespace)
        self.left_out, self.shown = package.left_out, self.pool.shown
        return info

    def _package(self) -> "Package":
        from aiokt._code import package

        importlib.import_module("aiokt._client.data.snapshots")  # off the loop
        return package(self.target, "fn")
