"""The service behind a handle. The handle's copies and methods share it, so they all see a redeploy."""

import asyncio
import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiokt._client.client import AsyncClient, default_client, load_connection
from aiokt._client.connection.features import require_feature
from aiokt._client.data.refs import load_data_path
from aiokt._config import config
from aiokt._names import lookup_names, own_names, service_name
from aiokt._resources.logging_config import LoggingConfig
from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import VersionMismatchError
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.schema.status import Interface, MethodInfo, ServiceInfo
from aiokt.wire.signatures import signature_of

if TYPE_CHECKING:
    from aiokt._client.data.snapshots import Snapshot
    from aiokt._code.omissions import Omissions
    from aiokt._resources.compute import Compute

_UNKNOWN = MethodInfo()


@functools.cache
def _import_call_path() -> None:
    import aiokt._client.calls.call
    import aiokt._client.calls.replaying
    import aiokt._client.calls.spawn  # noqa: F401


async def load_call_path() -> None:
    """Import off the loop what calls need and `import aiokt` leaves out."""
    if not _import_call_path.cache_info().currsize:
        await load_connection()
        await asyncio.to_thread(_import_call_path)


@dataclass(frozen=True)
class CommandTarget:
    words: Sequence[str]
    port: int | None
    health_check: str | None
    directory: str


@dataclass(frozen=True)
class NoTarget:
    """What a pool is deployed with."""


@dataclass(eq=False)
class ServiceRef:
    kind: str
    target: Any = None  # None if it is known only by its name
    given_name: str | None = None
    namespace: str | None = None
    reload_prefixes: Sequence[str] = ()
    serialization: str = "msgpack"
    exact: bool = False  # whether the name is the service's whole name
    names: list[str] | None = None  # what the name meant to the process that sent this handle
    ephemeral: bool = False
    deployed: str | None = None  # the name that it was last deployed under from here
    compute: "Compute | None" = None
    init_args: dict[str, Any] | None = None
    spec: ServiceSpec | None = None
    info: ServiceInfo | None = None
    client: AsyncClient | None = None
    stream_logs: bool = True
    stream_metrics: bool = True
    shown: LoggingConfig = field(default_factory=LoggingConfig)  # that of its last deploy from here
    resolved: bool = False  # whether `info` and `client` are set, and the call path is loaded
    expected: Interface | None = None  # stands in for the service's own interface until the lookup
    _lookups: dict[asyncio.AbstractEventLoop, asyncio.Lock] = field(default_factory=dict)
    _knows_refs: ServiceInfo | None = None  # the revision whose pods were found to
    origin: tuple[object, str | None] | None = None  # which target and init_args it was deployed with
    displaced: str | None = None  # the warning that is due, since another target has taken its name
    left_out: "Omissions | None" = None  # what the last deploy from here did not send
    snapshot: "Snapshot | None" = None  # the code that its calls bring, for a function on a pool

    def __post_init__(self) -> None:
        self.is_name_derived = self.given_name is None

    @property
    def name(self) -> str:
        """As given, or as the target is called. It may read an ASGI app's source."""
        if self.given_name is None:
            self.given_name = _name_of(self.target, self.kind)
        return self.given_name

    @property
    def place(self) -> str | None:
        """Its namespace, unless that is left to the settings."""
        wanted = self.compute.namespace if self.compute else None
        return self.namespace or wanted or (self.client.namespace if self.client else None)

    def renamed(self, name: str, reload_prefixes: Sequence[str] = ()) -> "ServiceRef":
        """Another service, of the same target."""
        return ServiceRef(self.kind, self.target, name, self.namespace, reload_prefixes, self.serialization)

    def own_name(self, prefixes: Sequence[str] = ()) -> str:
        """The name that a deploy gives it. Blocks."""
        if self.exact:
            return self.name
        return service_name(self.name, prefixed=not (prefixes or self.reload_prefixes))

    @property
    def interface(self) -> Interface:
        if self.info is not None:
            return self.info.interface
        if self.expected is None:
            self.expected = interface_of(self.target, self.kind)
        return self.expected

    def signature(self, method: str) -> MethodInfo:
        return self.interface.methods.get(method, _UNKNOWN)

    def candidates(self, prefixes: Sequence[str] = ()) -> list[str]:
        """The names that a lookup tries. Blocks."""
        if self.exact:
            return [self.name]
        return self.names or lookup_names(self.name, prefixes or self.reload_prefixes)

    def read_settings(self, client: AsyncClient | None) -> AsyncClient:
        """Blocks."""
        self.stream_logs, self.stream_metrics = config.stream_logs, config.stream_metrics
        return client or self.client or default_client()

    def settle(self, client: AsyncClient, info: ServiceInfo) -> None:
        self.client, self.info, self.namespace, self.resolved = client, info, info.namespace, True
        self._lookups.clear()

    async def resolve(self) -> ServiceInfo:
        """Look the service up, once, however many calls ask at the same time."""
        if not self.resolved:
            async with self._lookups.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                if not self.resolved:
                    client = await asyncio.to_thread(self.read_settings, None)
                    await self._adopt(client, self.info or await self._look_up(client))
        assert self.info is not None
        return self.info

    async def find(self, client: AsyncClient, namespace: str | None, prefixes: Sequence[str]) -> None:
        await self._adopt(client, await self._look_up(client, namespace, prefixes))

    async def _adopt(self, client: AsyncClient, info: ServiceInfo) -> None:
        await load_call_path()
        if info.serialization == "pickle":
            from aiokt.wire.codecs import encode

            await asyncio.to_thread(encode, None, "pickle")  # imports the codec
        self.settle(client, info)

    async def _look_up(
        self, client: AsyncClient, namespace: str | None = None, prefixes: Sequence[str] = ()
    ) -> ServiceInfo:
        names = await asyncio.to_thread(self.candidates, prefixes)
        namespace = namespace or self.place
        return dataclass_codec.load(
            ServiceInfo, await client._operate("lookup", {"names": names}, namespace), strict=False
        )

    async def connected(self) -> tuple[AsyncClient, ServiceInfo]:
        info = await self.resolve()
        assert self.client is not None
        if self.client._public_url is None:
            await self.client._session(info.namespace)
        return self.client, info

    async def require(self, feature: str, use: str) -> None:
        """Refuse `use` unless the gateway's welcome names the feature."""
        info = await self.resolve()
        assert self.client is not None
        require_feature((await self.client._session(info.namespace, info.name)).welcome, feature, use)

    async def require_pods_with_refs(self) -> None:
        """One of the first release would ignore by_ref=True, and answer with the value."""
        client, info = await self.connected()
        if self._knows_refs is not info:
            await load_data_path()
            if await client._operate("data.pods", {"name": info.name}, info.namespace) is None:
                raise VersionMismatchError(
                    f"{info.name} has pods of an earlier release, which has no options(by_ref=). "
                    "Tear it down once, and deploy it again"
                )
            self._knows_refs = info

    async def describe(self) -> ServiceSpec:
        client, info = await self.connected()
        return (await client._describe(info.name, info.namespace)).spec

    async def teardown(self) -> None:
        client = await asyncio.to_thread(self.read_settings, None)
        namespace = self.place
        if self.deployed or self.exact:
            name = self.deployed or self.name
        elif self.reload_prefixes:
            name = (await self.resolve()).name
        else:
            # A lookup may have fallen through to a colleague's service, which is not ours to remove.
            names = await asyncio.to_thread(lambda: own_names(self.name))
            found = self.info and self.info.name
            name = found if found and found in names else (await client._first(names, namespace)).name
        await client._remove(name, namespace)


def _name_of(target: Any, kind: str) -> str:
    if isinstance(target, CommandTarget):
        return Path(next((word for word in target.words if word.endswith(".py")), target.words[0])).stem
    if kind == "asgi":
        from aiokt._code.locate import locate

        return locate(target, search=True).name
    while isinstance(target, functools.partial):
        target = target.func
    return str(getattr(target, "__qualname__", None) or type(target).__name__)


def interface_of(target: Any, kind: str) -> Interface:
    if kind == "fn" and target is not None:
        return Interface({"": _method_of(target)})
    if kind != "cls" or target is None:
        return Interface()
    members = ((name, getattr(target, name, None)) for name in dir(target) if not name.startswith("_"))
    return Interface({name: _method_of(member) for name, member in members if callable(member)})


def _method_of(function: Any) -> MethodInfo:
    try:
        parameters = list(signature_of(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    return MethodInfo(
        streams=inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function),
        parameters=tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)),
    )
