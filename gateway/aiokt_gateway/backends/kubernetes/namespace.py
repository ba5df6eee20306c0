"""The services of one enrolled namespace: their records, and the workloads that those own."""

from collections.abc import Callable, Collection
from contextlib import suppress

from aiokt.wire.errors import AuthError
from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt_gateway.backends.base import Group, Observer
from aiokt_gateway.backends.kubernetes import admission, policy, status, templates
from aiokt_gateway.backends.kubernetes.access import Access
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.gateway_address import GatewayAddress
from aiokt_gateway.backends.kubernetes.objects import Json, name_of, path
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
from aiokt_gateway.backends.kubernetes.workloads import Workloads
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.tasks import Tasks

_FIRST_TO_GO = {"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1000"}}}
_CONTROLLER_SECONDS = 5.0  # how long Kubernetes gets to mark pods for deletion

# The owner references for each service that the controller knows. Pods of any other are left alone.
Owners = dict[str, list[Json]]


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
        self.defaults = defaults
        self._api = api
        self._name = name
        self._gateway = gateway
        self._owners = owners
        self.access = Access(api, tasks, name, gateway.trust, observer.tokens_changed)
        self.replicas = Replicas(api, tasks, name, observer, self._owners.__contains__)
        self._observer = observer
        self._records = RecordWriter(api, name, observer)
        self._is_shared = is_shared  # if not, no earlier owner is alive, and none comes before we have gone
        self.record_mirror = RecordMirror(api, tasks, name, observer) if is_shared else None
        self._workloads = Workloads(api, tasks, name, self._edited)
        self.names = ServiceNames(api, tasks, name, gateway.full_host)

    async def require_readable(self) -> None:
        """With no list of the pods, the controller would take every service for empty."""
        await self.access.secrets.started()
        await self.replicas.started()
        if self.record_mirror is not None:
            await self.record_mirror.started()
        if error := self.replicas.pods.error or self.access.secrets.error:
            raise error

    async def aclose(self) -> None:
        await self.access.secrets.aclose()
        await self.replicas.aclose()
        await self._workloads.aclose()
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
        for group in [group for group, owner in self.replicas.groups.items() if owner == service]:
            del self.replicas.groups[group]
            self._workloads.let_go(group)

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
                await self.delete_group(name_of(workload))
        await self._api.delete(self._path("secrets", cluster.CREDENTIAL_PREFIX + service))
        self.names.let_go(service)
        await self._records.delete(service)
        self._owners.pop(service, None)

    async def check(self, group: Group) -> list[str]:
        manifest = await self._allowed_manifest(group, 1, await self._site(group))
        await self.names.started()
        warnings = self.names.warnings_for(group.service.name)
        if self.replicas.staying(group.name):
            return warnings
        others = self.replicas.labelled(cluster.SERVICE_LABEL, group.service.name)
        return warnings + await admission.rehearse(self._api, group, manifest, replacing=bool(others))

    async def ensure_group(self, group: Group, size: int, remove: Collection[str]) -> None:
        self._owners.setdefault(group.service.name, [])
        self.replicas.groups[group.name] = group.service
        staying = self.replicas.staying(group.name)
        leaving = staying.intersection(remove)
        for name in leaving:
            await self._api.patch(self._path("pods", name), _FIRST_TO_GO)
        # Only the size is ever changed, so that neither a newer gateway nor new defaults restart pods.
        place = self._path(templates.resource_of(group), group.name)
        self._workloads.let_go(group.name)
        if (workload := await self._api.patch(place, {"spec": {"replicas": size}})) is None:
            workload = await self._create(group, size)
        elif self.access.credential(group.service.name) != group.credential:
            await self._save_credential(group)
        self._workloads.keep(workload)
        # The cost only breaks ties: Kubernetes first takes pods that are not ready, and a gang's last.
        if len(staying) > size:
            await self.replicas.wait_until_leaving(group.name, leaving, _CONTROLLER_SECONDS)
        for name in leaving & self.replicas.staying(group.name):
            await self._api.delete(self._path("pods", name))

    async def delete_group(self, group: str) -> None:
        self.replicas.groups.pop(group, None)
        self._workloads.let_go(group)
        # The Service goes first, since only its StatefulSet would lead a second attempt to it.
        for resource in ("services", "statefulsets", "deployments"):
            await self._api.delete(self._path(resource, group))
        # The next deploy may make a group of the same name, and must not take these pods for its own.
        await self.replicas.wait_until_leaving(group, self.replicas.staying(group), _CONTROLLER_SECONDS)

    async def delete_replica(self, service: str, name: str) -> None:
        pod = self.replicas.pods.items.get(name)
        if pod and status.service_of(pod).name == service:
            await self._api.delete(self._path("pods", name))

    def _edited(self, group: str, what: str) -> None:
        if service := self.replicas.groups.get(group):
            self._observer.group_edited(service, group, what)

    async def _create(self, group: Group, size: int) -> Json:
        site = await self._site(group)
        manifest = await self._allowed_manifest(group, size, site)
        await self._save_credential(group)
        if group.spec.distribution:
            await self._api.apply(self._path("services", group.name), templates.headless_service(group, site))
        return await self._api.apply(self._path(templates.resource_of(group), group.name), manifest)

    async def _save_credential(self, group: Group) -> None:
        service = group.service.name
        await self.access.save_credential(service, group.credential, self._owners.get(service, []))

    async def _allowed_manifest(self, group: Group, size: int, site: templates.TemplateContext) -> Json:
        manifest = templates.workload(group, size, site)
        policy.enforce(manifest, group.service, self.defaults)
        await admission.check_references(self._api, group, manifest)
        return manifest

    async def _site(self, group: Group) -> templates.TemplateContext:
        nodes = []
        if group.spec.pod.gpu_types:
            with suppress(AuthError):  # The right to read nodes is optional.
                found = await self._api.items(path("nodes"), resourceVersion="0")
                nodes = [node["metadata"].get("labels", {}) for node in found]
        return templates.TemplateContext(
            self._gateway.address, self.defaults, self._owners.get(group.service.name, ()), nodes
        )

    def _path(self, resource: str, name: str) -> str:
        return path(resource, self._name, name)
