"""Puts a revision into a pod: its files, its environment, and the word to start workers."""

import hmac
import math
from collections.abc import Sequence
from typing import Any

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import VersionMismatchError
from aiokt.wire.schema.loading import Load, PodState
from aiokt.wire.schema.spec import ServiceSpec
from aiokt.wire.schema.status import Interface
from aiokt_gateway.backends.base import Backend, Group
from aiokt_gateway.control.gang.frameworks import FRAMEWORKS, ports_needed, rank_environments
from aiokt_gateway.control.records import Revision
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.objects.base import Blobs

SERVICE_TOKEN_PREFIX = "service."
_SYNC_CONCURRENCY, _ASYNC_CONCURRENCY = 32, 1000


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


def batch_warnings(spec: ServiceSpec, interface: Interface) -> list[str]:
    limit = concurrency_of(spec, interface)
    return [
        f"{name} is batched with max_size={size}, but a process runs only {limit} of its calls at once, "
        f"so they cannot fill a batch. Set .serving(concurrency={size}) or more, or lower max_size"
        for name, size in interface.batch_sizes.items()
        if size > limit
    ]


def _beyond(pod: PodState, spec: ServiceSpec) -> str | None:
    """What the spec asks for that a pod of an earlier release cannot do."""
    if spec.mounts and pod.mounting is None:
        return "mounts"
    return "reported loads" if spec.needs_reports and not pod.reports_load else None


class Loader:
    def __init__(self, backend: Backend, blobs: Blobs, key: ServiceKey, credential: str) -> None:
        self._backend = backend
        self._blobs = blobs
        self._key = key
        self._credential = credential

    async def load(
        self,
        replica: Replica,
        revision: Revision,
        key: str,
        members: Sequence[Replica],
        *,
        exclusive: bool,
        in_place: bool,
    ) -> dict[str, Any]:
        """Gives the pod's `warnings`, or why it must start `afresh`."""
        spec = revision.spec
        if replica.state is not None and (lacking := _beyond(replica.state, spec)):
            raise VersionMismatchError(
                f"{lacking} need newer pods, and {replica.name} runs an earlier aiokt. "
                f"Replace it with `kt terminate-replica {self._key.name} {replica.name}`"
            )
        env = await self._backend.worker_env(
            Group(self._key, revision.group, spec, self._credential), replica.info
        )
        processes = self._processes(replica, revision, members, env)
        if not (self._backend.shares_host and self._blobs.directory):
            await self._blobs.push(replica.operate, spec)
        token = service_token(self._key.name, self._credential) if spec.serving.token_scope else ""
        env |= {"AIOKT_API_URL": self._backend.gateway_url, "AIOKT_NAMESPACE": self._key.namespace}
        if spec.distribution and spec.distribution.kind == "ray":
            env["AIOKT_RAY_TOKEN"] = hmac.new(self._credential.encode(), b"ray", "sha256").hexdigest()
        load = Load(
            key=key,
            revision=revision.number,
            spec=spec,
            host=revision.host,
            env=env | {"AIOKT_TOKEN": token},
            processes=processes,
            threads=concurrency_of(spec, None),
            exclusive=exclusive,
            in_place=in_place,
        )
        return await replica.operate("load", {"load": dataclass_codec.dump(load)}) or {}

    def _processes(
        self, replica: Replica, revision: Revision, members: Sequence[Replica], env: dict[str, str]
    ) -> tuple[dict[str, str], ...]:
        distribution = revision.spec.distribution
        if distribution is None:
            return ({},) * revision.spec.serving.num_proc
        addresses = [member.destination.address for member in members]
        ports = self._backend.reserve_ports(members[0].info, ports_needed(distribution))
        first_port = None if ports is None else ports.start
        visible = env.get("CUDA_VISIBLE_DEVICES")  # in a container, they are numbered from 0
        gpus = visible.split(",") if visible else [str(number) for number in range(revision.spec.pod.gpus)]
        return rank_environments(
            distribution, addresses, members.index(replica), first_port, gpus=gpus, run_id=revision.group
        )
