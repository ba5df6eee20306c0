"""The services of one enrolled namespace: their records, and the workloads that those own."""

from collections.abc import Callable

from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt_gateway.backends.base import Group, Observer
from aiokt_gateway.backends.kubernetes import status
from aiokt_gateway.backends.kubernetes.access import Access
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.gateway_address import GatewayAddress
from aiokt_gateway.backends.kubernetes.groups import Groups, Owners
from aiokt_gateway.backends.kubernetes.objects import name_of, path
from aiokt_gateway.backends.kubernetes.records import (
    RecordMirror,
    RecordWriter,
    content_of,
    owned_by,
    service_in,
    stored_records,
)
from aiokt_gateway.backends.kubernetes.replicas import Replicas
from aiokt_gateway.backends.kubernetes.service_names import ServiceNames
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.tasks import Tasks


class Namespace:
    def __init__(
        self,
        api: KubernetesApi,
        tasks: Tasks,
        name: str,
        defaults: NamespaceDefaults,
        gateway: GatewayAddress,
        observer: Observer,
        owners: Owners,
        *,
        is_shared: bool,
    ) -> None:
        self._api = api
        self._name = name
        self._owners = owners
        self.access = Access(api, tasks, name, gateway.trust, observer.tokens_changed)
        self.replicas = Replicas(api, tasks, name, observer, self._owners.__contains__)
        self._records = RecordWriter(api, name, observer)
        self._is_shared = is_shared  # if not, no earlier owner is alive, and none comes before we have gone
        self.record_mirror = RecordMirror(api, tasks, name, observer) if is_shared else None
        self.groups = Groups(
            api, tasks, name, defaults, gateway.address, observer, owners, self.access, self.replicas
        )
        self.names = ServiceNames(api, tasks, name, gateway.full_host)

    async def require_readable(self) -> None:
        """With no list of the pods, the controller would take every service for empty."""
        await self.access.secrets.started()
        await self.replicas.started()
        await self.groups.started()
        if self.record_mirror is not None:
            await self.record_mirror.started()
        if error := self.replicas.pods.error or self.access.secrets.error:
            raise error

    async def aclose(self) -> None:
        await self.access.secrets.aclose()
        await self.replicas.aclose()
        await self.groups.aclose()
        await self.names.aclose()
        if self.record_mirror is not None:
            await self.record_mirror.aclose()

    async def claim_records(self, wanted: Callable[[ServiceKey], bool]) -> dict[ServiceKey, bytes]:
        stored = await stored_records(self._api, self._name)
        records = [record for record in stored if wanted(ServiceKey(self._name, service_in(record)))]
        if self._is_shared:
            records = await self._records.claim(records)
        self._owners.update({service_in(record): owned_by(record) for record in records})
        for record in records:
            self.names.want(service_in(record), owned_by(record))
        return {ServiceKey(self._name, service_in(record)): content_of(record) for record in records}

    def let_go(self, service: ServiceKey) -> None:
        self._records.forget(service.name)
        self.names.let_go(service.name)
        self.replicas.forget([service.name])
        self.groups.let_go(service)

    async def require_ours(self, service: str) -> None:
        """Before a change to its pods: an owner that was frozen may wake with plans that are out of date."""
        if self._is_shared:
            await self._records.require_ours(service)

    async def save_record(self, service: str, content: bytes) -> None:
        self._owners.setdefault(service, [])
        self._owners[service] = owned_by(await self._records.save(service, content))
        self.names.want(service, self._owners[service])

    async def delete_service(self, service: str) -> None:
        """The garbage collector would do all this from the record, but in its own time."""
        await self._records.require_ours(service)
        selector = f"{cluster.KIND_LABEL}={cluster.REPLICA_KIND},{cluster.SERVICE_LABEL}={service}"
        for resource in ("deployments", "statefulsets"):
            for workload in await self._api.items(path(resource, self._name), labelSelector=selector):
                await self.groups.delete(name_of(workload))
        await self._api.delete(path("secrets", self._name, cluster.CREDENTIAL_PREFIX + service))
        self.names.let_go(service)
        await self._records.delete(service)
        self._owners.pop(service, None)

    async def check(self, group: Group) -> list[str]:
        warnings = await self.groups.check(group)
        await self.names.started()
        return self.names.warnings_for(group.service.name) + warnings

    async def delete_replica(self, service: str, name: str) -> None:
        pod = self.replicas.pods.items.get(name)
        if pod and status.service_of(pod).name == service:
            await self._api.delete(path("pods", self._name, name))
