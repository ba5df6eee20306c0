"""Puts a revision into a pod: its files, its environment, and the word to start workers."""

import asyncio
import hmac
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.loading import Load
from aiokt.wire.schema.spec import Distribution, ServiceSpec
from aiokt.wire.schema.status import Interface
from aiokt.wire.storage.blobs import BlobStore, push
from aiokt_gateway.backends.base import Backend, Group, ServiceKey
from aiokt_gateway.control.gang.frameworks import FRAMEWORKS, rank_environments
from aiokt_gateway.control.gang.ports import PortBlock
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica

SERVICE_TOKEN_PREFIX = "service."
_SYNC_CONCURRENCY, _ASYNC_CONCURRENCY = 32, 1000
# Else these libraries go by the host's name, which may not resolve, or may lead to the network.
_ON_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)


def service_token(name: str, credential: str) -> str:
    """What a service's own code calls others with. It does not reveal the credential."""
    return f"{SERVICE_TOKEN_PREFIX}{name}.{hmac.new(credential.encode(), b'token', 'sha256').hexdigest()}"


def concurrency_of(spec: ServiceSpec, interface: Interface | None) -> int:
    """How many calls one process runs at once."""
    if spec.serving.concurrency is not None:
        return spec.serving.concurrency
    if spec.distribution and FRAMEWORKS[spec.distribution.kind].collectives:
        return 1
    scaling = spec.autoscaling
    if scaling and scaling.metric == "concurrency" and scaling.target is not None:
        target = max(scaling.target.values()) if isinstance(scaling.target, dict) else scaling.target
        return math.ceil(2 * target)
    is_async = interface is not None and any(method.is_async for method in interface.methods.values())
    return _ASYNC_CONCURRENCY if is_async or spec.code.target.kind in ("asgi", "app") else _SYNC_CONCURRENCY


class Loader:
    def __init__(self, backend: Backend, store: BlobStore, key: ServiceKey, credential: str) -> None:
        self._backend = backend
        self._store = store
        self._key = key
        self._credential = credential
        self._ports: WeakKeyDictionary[Replica, PortBlock] = WeakKeyDictionary()  # by a local gang's node 0

    async def load(
        self, replica: Replica, revision: Revision, key: str, members: Sequence[Replica], *, exclusive: bool
    ) -> None:
        spec = revision.spec
        processes = self._processes(replica, revision, members)
        if self._backend.name != "local":  # local pods read the gateway's own store
            await push(replica.operate, await asyncio.to_thread(self._sources, spec))
        env = await self._backend.worker_env(
            Group(self._key, revision.group, spec, self._credential), replica.info
        )
        if spec.distribution and self._backend.name == "local":
            env = _ON_LOOPBACK | env
        token = service_token(self._key.name, self._credential) if spec.serving.token_scope else ""
        env |= {"AIOKT_API_URL": self._backend.gateway_url, "AIOKT_NAMESPACE": self._key.namespace}
        load = Load(
            key=key,
            revision=revision.number,
            spec=spec,
            host=revision.host,
            env=env | {"AIOKT_TOKEN": token},
            processes=processes,
            threads=concurrency_of(spec, None),
            exclusive=exclusive,
        )
        await replica.operate("load", {"load": dataclass_codec.dump(load)})

    def _sources(self, spec: ServiceSpec) -> dict[str, Path]:
        return {digest: self._store.path(digest) for digest in self._store.needed_by(spec)}

    def _processes(
        self, replica: Replica, revision: Revision, members: Sequence[Replica]
    ) -> tuple[dict[str, str], ...]:
        distribution = revision.spec.distribution
        if distribution is None:
            return ({},) * revision.spec.serving.num_proc
        addresses = [member.destination.address for member in members]
        port = self._local_port(distribution, members[0]) if self._backend.name == "local" else None
        return rank_environments(distribution, addresses, members.index(replica), port)

    def _local_port(self, distribution: Distribution, head: Replica) -> int:
        framework = FRAMEWORKS[distribution.kind]
        if distribution.port or not framework.port:
            return distribution.port or 0
        count = distribution.workers * distribution.num_proc if framework.port_per_rank else 1
        if head not in self._ports or len(self._ports[head].ports) < count:
            self._ports[head] = PortBlock(count)
        return self._ports[head].ports.start
