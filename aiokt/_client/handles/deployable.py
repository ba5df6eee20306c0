"""The life of a handle's service: deploy it, find it, name its endpoint and tear it down."""

import asyncio
import contextlib
import os
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload
from urllib.parse import quote

from aiokt._blocking import run
from aiokt._client.client import AsyncClient
from aiokt._client.deploy.displaced import warn_if_displaced
from aiokt._client.deploy.submit import DeployOptions, deploy
from aiokt._client.handles.handle import Handle, Prefixes, prefixes_of
from aiokt._client.modes import Awaited, Blocking, Mode
from aiokt._client.options import codec_name
from aiokt._client.service import ServiceRef
from aiokt._config import config
from aiokt._names import MAX_LENGTH, service_name
from aiokt._resources.logging_config import level_named
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import ServiceNotFound, TransientError

if TYPE_CHECKING:
    from aiokt._resources.compute import Compute

A = TypeVar("A", covariant=True)
B = TypeVar("B", covariant=True)

_FACTORIES = {"fn": "kt.Fn", "cls": "kt.Cls", "asgi": "kt.App", "app": "kt.App", "pool": "kt.Pool"}


class Deployable(Handle[Mode], Generic[Mode, A, B]):
    """`A` and `B` are this handle's type in the awaitable mode and in the blocking one."""

    @classmethod
    def _make(
        cls,
        target: Any,
        name: str | None,
        get_if_exists: bool,
        reload_prefixes: Prefixes,
        serialization: str | None,
    ) -> Any:
        kind = cls._kinds[0]
        codec = None if serialization is None else codec_name("serialization", serialization)
        if target is not None:
            prefixes = prefixes_of(reload_prefixes)
            return cls._of(ServiceRef(kind, target, name, None, prefixes, codec or "msgpack"))
        if name is None or not get_if_exists:
            raise ValueError(f"kt.{kind} needs an object to deploy, or the name of a service to look up")
        handle: Any = cls.from_name(name, reload_prefixes=reload_prefixes)
        return handle.options(serialization=codec)

    @classmethod
    def from_name(
        cls,
        name: str,
        namespace: str | None = None,
        reload_prefixes: Prefixes = (),
        *,
        client: AsyncClient | None = None,
    ) -> B:
        """A blocking handle on a service that is deployed already."""
        handle: Any = run(cls.from_name_async(name, namespace, reload_prefixes, client=client))
        handle._async = False
        blocking: B = handle
        return blocking

    @classmethod
    async def from_name_async(
        cls,
        name: str,
        namespace: str | None = None,
        reload_prefixes: Prefixes = (),
        *,
        client: AsyncClient | None = None,
    ) -> A:
        """An awaitable handle on a service that is deployed already."""
        service = ServiceRef("", None, name, namespace, prefixes_of(reload_prefixes), client=client)
        info = await service.resolve()
        if (kind := info.kind) not in cls._kinds:
            raise TypeError(f"{info.name} was made by kt.{kind}; use {_FACTORIES[kind]}.from_name")
        service.kind = kind
        handle: Any = cls._of(service, True)
        awaitable: A = handle
        return awaitable

    def to(
        self,
        compute: "Compute",
        init_args: dict[str, Any] | None = None,
        stream_logs: bool | None = None,
        verbosity: str | None = None,
        get_if_exists: bool = False,
        reload_prefixes: Prefixes = (),
        dryrun: bool = False,
        *,
        client: AsyncClient | None = None,
        if_changed: bool = False,
        keep_state: bool = False,
        traffic: float | None = None,
        wait: bool = True,
    ) -> B:
        """Deploy, or redeploy, and give a blocking handle once the service is ready."""
        logs, prefixes = stream_logs, prefixes_of(reload_prefixes)
        order = DeployOptions(
            compute,
            init_args,
            logs,
            get_if_exists,
            prefixes,
            dryrun,
            client,
            if_changed,
            keep_state,
            traffic,
            wait,
        )
        handle: B = run(self._deploy(_with_verbosity(order, verbosity), False))
        return handle

    async def to_async(
        self,
        compute: "Compute",
        init_args: dict[str, Any] | None = None,
        stream_logs: bool | None = None,
        verbosity: str | None = None,
        get_if_exists: bool = False,
        reload_prefixes: Prefixes = (),
        dryrun: bool = False,
        *,
        client: AsyncClient | None = None,
        if_changed: bool = False,
        keep_state: bool = False,
        traffic: float | None = None,
        wait: bool = True,
    ) -> A:
        """Deploy, or redeploy, and give an awaitable handle once the service is ready."""
        logs, prefixes = stream_logs, prefixes_of(reload_prefixes)
        order = DeployOptions(
            compute,
            init_args,
            logs,
            get_if_exists,
            prefixes,
            dryrun,
            client,
            if_changed,
            keep_state,
            traffic,
            wait,
        )
        handle: A = await self._deploy(_with_verbosity(order, verbosity), True)
        return handle

    def deploy(
        self,
        *,
        if_changed: bool = False,
        keep_state: bool = False,
        traffic: float | None = None,
        wait: bool = True,
    ) -> B:
        """`to`, with this handle's own `compute` and `init_args`."""
        return self.to(
            self._own_compute(),
            self._service.init_args,
            if_changed=if_changed,
            keep_state=keep_state,
            traffic=traffic,
            wait=wait,
        )

    async def deploy_async(
        self,
        *,
        if_changed: bool = False,
        keep_state: bool = False,
        traffic: float | None = None,
        wait: bool = True,
    ) -> A:
        return await self.to_async(
            self._own_compute(),
            self._service.init_args,
            if_changed=if_changed,
            keep_state=keep_state,
            traffic=traffic,
            wait=wait,
        )

    def _own_compute(self) -> "Compute":
        if self._service.compute is None:
            raise ValueError(f"{self!r} has no compute yet: use .to(kt.Compute(...)), or @kt.compute(...)")
        return self._service.compute

    async def _deploy(self, order: DeployOptions, awaitable: bool) -> Any:
        in_use = self._service.resolved
        await deploy(self._service, order)
        if self._mode_is_set or self._async == awaitable:
            return self
        handle = self._copy() if in_use else self  # whoever holds it counts on its mode
        handle._async = awaitable
        handle._changed()
        return handle

    def ephemeral(
        self,
        compute: "Compute",
        init_args: dict[str, Any] | None = None,
        *,
        stream_logs: bool | None = None,
        client: AsyncClient | None = None,
    ) -> "Ephemeral[A, B]":
        """A service under a name of its own, which ends with the `with` block or with this process."""
        return Ephemeral(
            self, DeployOptions(compute, init_args, stream_logs, client=client or self._service.client)
        )

    @overload
    def teardown(self: "Deployable[Awaited, Any, Any]") -> Coroutine[Any, Any, None]: ...
    @overload
    def teardown(self: "Deployable[Blocking, Any, Any]") -> None: ...
    def teardown(self) -> Any:
        return self._in_mode(self._service.teardown())

    @property
    def __aiokt_target__(self) -> Any:
        if self._service.target is None:
            raise AttributeError("__aiokt_target__")
        return self._service.target

    @property
    def name(self) -> str:
        return service_name(self._service.name, prefixed=False)

    @name.setter
    def name(self, name: str) -> None:
        old = self._service
        self._service = new = old.renamed(name, old.reload_prefixes)
        new.compute, new.init_args, new.client = old.compute, old.init_args, old.client
        self._changed()

    @property
    def service_name(self) -> str:
        service = self._service
        return service.info.name if service.info else service.own_name()

    @property
    def namespace(self) -> str:
        return self._service.place or config.namespace

    @property
    def compute(self) -> "Compute | None":
        """For a service that was looked up, the first access asks the gateway, and blocks."""
        from aiokt._resources.compute import Compute

        service = self._service
        if service.compute is None and (info := service.info) is not None:
            described = Compute._from_spec(run(service.describe()), info.namespace)
            assert service.client is not None
            service.compute = described._bound(service.client, info.namespace, info.name)
        return service.compute

    @compute.setter
    def compute(self, compute: "Compute") -> None:
        self._service.compute = compute

    @property
    def init_args(self) -> dict[str, Any] | None:
        return self._service.init_args

    @init_args.setter
    def init_args(self, init_args: dict[str, Any] | None) -> None:
        self._service.init_args = init_args

    @property
    def serialization(self) -> str:
        return self._options.serialization or (self._service.info or self._service).serialization

    @serialization.setter
    def serialization(self, codec: str) -> None:
        self._options = self._options.updated({"serialization": codec})
        self._changed()

    @property
    def service_config(self) -> dict[str, Any] | None:
        """The service's spec as plain data, after a deploy, a dry run or a lookup."""
        service = self._service
        if service.spec is None and service.info is not None:
            service.spec = run(service.describe())
        return None if service.spec is None else dict(dataclass_codec.dump(service.spec))

    @property
    def base_endpoint(self) -> str:
        service = self._service
        warn_if_displaced(service)
        client, info = service.client, service.info
        if client is None or info is None or client._public_url is None:
            client, info = run(service.connected())
        return f"{client._public_url}/{info.namespace}/{info.name}"

    def endpoint(self, method_name: str | None = None) -> str:
        """The URL that takes this service's calls over plain HTTP."""
        base, info = self.base_endpoint, self._service.info
        assert info is not None
        return "/".join([base, *(quote(part, safe="") for part in (info.callable, method_name) if part)])


def _with_verbosity(order: DeployOptions, verbosity: str | None) -> DeployOptions:
    return order if verbosity is None else order._replace(verbosity=level_named(verbosity, "verbosity"))


class Ephemeral(Generic[A, B]):
    def __init__(self, template: Deployable[Any, A, B], order: DeployOptions) -> None:
        self._template = template
        self._order = order
        self._entered: list[ServiceRef] = []

    async def __aenter__(self) -> A:
        handle: A = await self._enter(True)
        return handle

    async def __aexit__(self, *_: object) -> None:
        await _remove(self._entered.pop())

    def __enter__(self) -> B:
        handle: B = run(self._enter(False))
        return handle

    def __exit__(self, *_: object) -> None:
        run(_remove(self._entered.pop()))

    async def _enter(self, awaitable: bool) -> Any:
        like, mark = self._template._service, os.urandom(3).hex()
        stem = (await asyncio.to_thread(like.own_name))[: MAX_LENGTH - len(mark) - 1].rstrip("-")
        service = like.renamed(f"{stem}-{mark}")
        service.exact = service.ephemeral = True
        try:
            await deploy(service, self._order)
        except BaseException:
            if service.deployed:
                await _remove(service)
            raise
        self._entered.append(service)
        template = self._template
        return template._of(
            service, template._async if template._mode_is_set else awaitable, template._options
        )


async def _remove(service: ServiceRef) -> None:
    # Without a session the gateway removes it by itself.
    with contextlib.suppress(ServiceNotFound, TransientError):
        client = await asyncio.to_thread(service.read_settings, None)
        await client._release(service.deployed or service.name, service.place)
