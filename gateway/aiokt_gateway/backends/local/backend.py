"""Keeps each group of local pods at its size."""

import asyncio
import hashlib
import secrets
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from starlette.routing import BaseRoute

from aiokt.wire.errors import PodTerminatedError
from aiokt.wire.host import servers
from aiokt.wire.host.home import LocalHome
from aiokt.wire.storage.atomic import write_atomically
from aiokt.wire.storage.removal import remove_tree
from aiokt_gateway.backends.base import Group, Observer, ReplicaInfo, Token
from aiokt_gateway.backends.local import gpus
from aiokt_gateway.backends.local.environment import Provisions, warnings_for
from aiokt_gateway.backends.local.pods import LocalPod, PodRecord
from aiokt_gateway.backends.local.stores import LocalSecrets, LocalVolumes, TokenFile, inside
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import BackgroundTask, Tasks

# Else these libraries go by the host's name, which may not resolve, or may lead to the network.
_ON_LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)


@dataclass
class _Set:
    """A group's pods. One that was adopted has no `group`, and makes no pods, until it is ensured."""

    group: Group | None = None
    size: int = 0
    pods: dict[str, LocalPod] = field(default_factory=dict)

    def staying(self) -> list[LocalPod]:
        return [pod for pod in self.pods.values() if not pod.terminating]


class LocalBackend:
    name: Literal["local"] = "local"
    shares_host = True
    has_spot_nodes = False
    _observer: Observer

    def __init__(
        self, home: LocalHome, settings: GatewaySettings, gateway_url: str, tokens: TokenFile, tasks: Tasks
    ) -> None:
        self.gateway_url = gateway_url
        self.secrets = LocalSecrets(home.secrets)
        self.volumes = LocalVolumes(home.volumes)
        self._home = home
        self._settings = settings
        self._tokens = tokens
        self._provisions = Provisions(self.secrets, self.volumes)
        self._pod_env = {**servers.clean_environment(), "AIOKT_POD_CACHE": str(home.cache)}
        self._namespaces: set[str] = set()
        self._gpus: list[gpus.Gpu] = []
        self._sets: dict[ServiceKey, dict[str, _Set]] = {}
        self._keepers: dict[LocalPod, BackgroundTask] = {}
        self._tasks = tasks
        self._closed = False

    def routes(self) -> Sequence[BaseRoute]:
        return ()

    def namespaces(self) -> Collection[str]:
        return self._namespaces

    def hosts(self) -> Mapping[str, str] | None:
        return None

    def cluster_url(self, service: ServiceKey) -> str | None:
        return None

    async def records(self, namespace: str) -> dict[ServiceKey, bytes]:
        def read() -> dict[ServiceKey, bytes]:
            paths = (self._home.services / namespace).glob("[!.]*")
            return {ServiceKey(namespace, path.name): path.read_bytes() for path in paths}

        return await asyncio.to_thread(read)

    def recent_records(self, namespace: str) -> Mapping[str, bytes]:
        return {}

    async def claim_records(
        self, namespace: str, wanted: Callable[[ServiceKey], bool]
    ) -> dict[ServiceKey, bytes]:
        return {key: data for key, data in (await self.records(namespace)).items() if wanted(key)}

    def report_replicas(self, services: Collection[ServiceKey]) -> None:
        for pods in [pods for service in services for pods in self._sets.get(service, {}).values()]:
            for pod in pods.pods.values():
                self._observer.replica_changed(pod.info)

    def let_go(self, service: ServiceKey) -> None:
        """The next owner is the next gateway, and `aclose` leaves the pods to that."""

    def is_awaited(self, namespace: str) -> bool:
        return False

    async def answers(self) -> bool:
        return True

    async def save_record(self, service: ServiceKey, record: bytes) -> None:
        await asyncio.to_thread(write_atomically, inside(self._home.services, *service), record)

    async def start(self, observer: Observer) -> None:
        self._observer = observer
        for directory, stored in (await asyncio.to_thread(self._home.pod_records)).items():
            if stored is None:
                await asyncio.to_thread(remove_tree, directory)  # its server, if any, takes this as its end
                continue
            pod = self._pod(PodRecord(**stored))
            await asyncio.to_thread(pod.adopt)
            self._supervise(pod)
        self._namespaces = await asyncio.to_thread(self._used_namespaces)
        for namespace in self._namespaces:
            await observer.namespace_found(namespace)

    def _used_namespaces(self) -> set[str]:
        """One that has no record left may still have jobs."""
        directories = *self._home.services.glob("[!.]*/"), *self._settings.data.glob("blobs/[!.]*/")
        return {directory.name for directory in directories}

    async def aclose(self, *, stop_replicas: bool) -> None:
        self._closed = True
        if stop_replicas:
            await asyncio.to_thread(self._home.mark_stopped, True)
        for pod, task in list(self._keepers.items()):
            if stop_replicas:
                pod.delete()
            elif not pod.terminating:
                task.cancel()
        await self._gone(self._keepers)

    async def check(self, group: Group) -> list[str]:
        await self._provisions.variables(group.service.namespace, group.spec.pod)
        if group.spec.pod.gpus:
            gpus.require(await self._present_gpus(), group.spec)
        return warnings_for(group.spec.pod)

    async def ensure_group(self, group: Group, size: int, remove: Collection[str] = ()) -> None:
        if group.spec.pod.gpus:
            await self._present_gpus()
        pods = self._set(group.service, group.name)
        pods.group, pods.size = group, size
        for pod in pods.staying():
            if pod.record.name in remove or (pod.record.ordinal or 0) >= size:
                pod.delete()
        for pod in pods.staying()[size:]:
            pod.delete()
        self._fill(pods)

    async def delete_group(self, service: ServiceKey, group: str) -> None:
        if (pods := self._sets.get(service, {}).get(group)) is not None:
            pods.group, pods.size = None, 0
            for pod in pods.staying():
                pod.delete()
            self._forget_if_empty(service, group)

    async def delete_replica(self, service: ServiceKey, name: str) -> None:
        for pods in list(self._sets.get(service, {}).values()):
            if name in pods.pods:
                pods.pods[name].delete()
                self._fill(pods)

    async def delete_service(self, service: ServiceKey) -> None:
        for group in list(self._sets.get(service, ())):
            await self.delete_group(service, group)
        await self._gone(pod for pods in self._sets.get(service, {}).values() for pod in pods.pods.values())
        await asyncio.to_thread(inside(self._home.services, *service).unlink, missing_ok=True)

    async def worker_env(self, group: Group, replica: ReplicaInfo) -> dict[str, str]:
        namespace, spec = group.service.namespace, group.spec.pod
        pod = self._pod_of(replica)
        # As on a cluster, a pod sees the GPUs that it asked for and no others.
        env = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, pod.record.gpus if pod else ()))}
        if env["CUDA_VISIBLE_DEVICES"]:
            env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # nvidia-smi's numbering
        if group.spec.distribution:
            env |= _ON_LOOPBACK
        env |= await self._provisions.variables(namespace, spec)
        if pod is not None and not pod.terminating:
            env |= await self._provisions.secret_files(namespace, spec, pod.directory / "secrets")
        return env

    def reserve_ports(self, head: ReplicaInfo, count: int) -> range:
        if (pod := self._pod_of(head)) is None:
            raise PodTerminatedError(head.name, "Deleted")
        return pod.reserve_ports(count)

    def tokens(self) -> list[Token]:
        return self._tokens.tokens

    async def refresh_tokens(self, namespace: str) -> None:
        """Local tokens are made only through this gateway."""

    async def save_token(self, token: Token) -> None:
        await self._tokens.replace(token.namespace, token.name, token)
        self._observer.tokens_changed()

    async def delete_token(self, namespace: str, name: str) -> None:
        await self._tokens.replace(namespace, name)
        self._observer.tokens_changed()

    async def _present_gpus(self) -> list[gpus.Gpu]:
        self._gpus = self._gpus or await asyncio.to_thread(gpus.discover)
        return self._gpus

    def _pod_of(self, replica: ReplicaInfo) -> LocalPod | None:
        pods = self._sets.get(replica.service, {}).get(replica.group)
        return pods.pods.get(replica.name) if pods else None

    def _set(self, service: ServiceKey, group: str) -> _Set:
        return self._sets.setdefault(service, {}).setdefault(group, _Set())

    def _forget_if_empty(self, service: ServiceKey, group: str) -> None:
        groups = self._sets[service]
        if groups[group].group is None and not groups[group].pods:
            del groups[group]
        if not groups:
            del self._sets[service]

    def _fill(self, pods: _Set) -> None:
        if pods.group is None or self._closed:
            return
        prefix = pods.group.name
        if pods.group.spec.distribution is None:
            for _ in range(pods.size - len(pods.staying())):
                self._create(pods.group, f"{prefix}-{secrets.token_hex(4)}", None)
            return
        for ordinal in range(pods.size):
            if f"{prefix}-{ordinal}" not in pods.pods:  # else it is filled when that one has gone
                self._create(pods.group, f"{prefix}-{ordinal}", ordinal)

    def _create(self, group: Group, name: str, ordinal: int | None) -> None:
        record = PodRecord(*group.service, group.name, name, group.credential, ordinal)
        if ordinal is not None:
            record = replace(record, address=self._gang_address(group, ordinal))
        if count := group.spec.pod.gpus:
            taken = (number for pod in self._keepers if not pod.terminating for number in pod.record.gpus)
            chosen = gpus.least_used(gpus.suitable(self._gpus, group.spec.pod), count, taken)
            model = chosen[0].model if chosen else None
            record = replace(record, gpus=[gpu.number for gpu in chosen], gpu_type=model)
        self._supervise(self._pod(record))

    def _gang_address(self, group: Group, ordinal: int) -> str:
        """The same for every pod of this name, and apart from other gangs', so that ports do not clash."""
        digest = hashlib.sha256(ascii((self._home.root, group.service, group.name)).encode()).digest()
        block, host = divmod(ordinal, 254)
        return f"127.{1 + digest[0] % 254}.{(digest[1] + block) % 256}.{1 + host}"

    def _pod(self, record: PodRecord) -> LocalPod:
        env = dict(self._pod_env)
        if self._settings.shared is None:  # else it is sent its blobs, as on a cluster
            env["AIOKT_POD_BLOBS"] = str(self._settings.blob_directory(record.namespace))
        directory = inside(self._home.pods, record.namespace, record.name)
        return LocalPod(record, directory, env, self._observer.replica_changed)

    def _supervise(self, pod: LocalPod) -> None:
        self._set(pod.info.service, pod.record.group).pods[pod.record.name] = pod
        self._keepers[pod] = self._tasks.keep_running(
            f"the keeper of pod {pod.record.name}", pod.run, on_end=partial(self._keeper_ended, pod)
        )
        self._observer.replica_changed(pod.info)

    def _keeper_ended(self, pod: LocalPod) -> None:
        if not self._keepers.pop(pod).completed:
            return  # its server runs on, for the next gateway
        info = pod.info
        pods = self._sets[info.service][info.group]
        del pods.pods[info.name]
        self._forget_if_empty(info.service, info.group)
        self._observer.replica_removed(info)
        self._fill(pods)

    async def _gone(self, pods: Iterable[LocalPod]) -> None:
        for keeper in [self._keepers[pod] for pod in pods if pod in self._keepers]:
            await keeper.wait()
