"""The services of one enrolled namespace: their records, and the workloads that those own."""

from collections.abc import Collection
from contextlib import suppress

from aiokt.wire.errors import AuthError, KnativeServiceConflictError, LimitExceeded
from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt_gateway.backends.base import Group, Observer
from aiokt_gateway.backends.kubernetes import admission, policy, status, templates
from aiokt_gateway.backends.kubernetes.access import Access
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.gateway_address import GatewayAddress
from aiokt_gateway.backends.kubernetes.objects import (
    Json,
    label,
    metadata,
    name_of,
    path,
    secret,
    secret_values,
)
from aiokt_gateway.backends.kubernetes.replicas import Replicas
from aiokt_gateway.tasks import Tasks

RECORD_KEY = "record"
LARGEST_RECORD = 2**20 - len(RECORD_KEY)
_FIRST_TO_GO = {"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1000"}}}
_CONTROLLER_SECONDS = 5.0  # how long Kubernetes gets to mark pods for deletion

# The owner references for each service that the controller knows. Pods of any other are left alone.
Owners = dict[str, list[Json]]


async def stored_records(api: KubernetesApi, namespace: str) -> list[Json]:
    selector = f"{cluster.KIND_LABEL}={cluster.RECORD_KIND}"
    found = await api.items(path("secrets", namespace), labelSelector=selector)
    return [item for item in found if name_of(item) == cluster.RECORD_PREFIX + service_in(item)]


def service_in(record: Json) -> str:
    return label(record, cluster.SERVICE_LABEL) or ""


def content_of(record: Json) -> bytes:
    return secret_values(record).get(RECORD_KEY, b"")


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
    ) -> None:
        self.defaults = defaults
        self._api = api
        self._name = name
        self._gateway = gateway
        self._owners = owners
        self.access = Access(api, tasks, name, gateway.trust, observer.tokens_changed)
        self.replicas = Replicas(api, tasks, name, observer, self._owners.__contains__)

    async def started(self) -> None:
        await self.access.secrets.started()
        await self.replicas.started()

    async def aclose(self) -> None:
        await self.access.secrets.aclose()
        await self.replicas.aclose()

    async def save_record(self, service: str, content: bytes) -> None:
        if len(content) > LARGEST_RECORD:
            raise LimitExceeded(
                f"The record of {service!r} takes {len(content):,} bytes, and Kubernetes stores 1 MiB. "
                "Move large env_vars, annotations or templates into files."
            )
        self._owners.setdefault(service, [])
        meta = metadata(cluster.RECORD_PREFIX + service, cluster.RECORD_KIND, service)
        saved = await self._api.apply(
            self._path("secrets", meta["name"]), secret(meta, {RECORD_KEY: content})
        )
        self._owners[service] = owned_by(saved)

    async def delete_service(self, service: str) -> None:
        """The garbage collector would do all this from the record, but in its own time."""
        selector = f"{cluster.KIND_LABEL}={cluster.REPLICA_KIND},{cluster.SERVICE_LABEL}={service}"
        for resource in ("deployments", "statefulsets"):
            for workload in await self._api.items(path(resource, self._name), labelSelector=selector):
                await self.delete_group(name_of(workload))
        for prefix in (cluster.CREDENTIAL_PREFIX, cluster.RECORD_PREFIX):
            await self._api.delete(self._path("secrets", prefix + service))
        self._owners.pop(service, None)

    async def check(self, group: Group) -> list[str]:
        await self._require_adopted(group.service.name)
        manifest = await self._allowed_manifest(group, 1, await self._site(group))
        if self.replicas.staying(group.name):
            return []
        others = self.replicas.labelled(cluster.SERVICE_LABEL, group.service.name)
        return await admission.rehearse(self._api, group, manifest, replacing=bool(others))

    async def ensure_group(self, group: Group, size: int, remove: Collection[str]) -> None:
        self._owners.setdefault(group.service.name, [])
        self.replicas.groups[group.name] = group.service
        staying = self.replicas.staying(group.name)
        leaving = staying.intersection(remove)
        for name in leaving:
            await self._api.patch(self._path("pods", name), _FIRST_TO_GO)
        # Only the size is ever changed, so that neither a newer gateway nor new defaults restart pods.
        workload = self._path(templates.resource_of(group), group.name)
        if await self._api.patch(workload, {"spec": {"replicas": size}}) is None:
            await self._create(group, size)
        elif self.access.credential(group.service.name) != group.credential:
            await self._save_credential(group)
        # The cost only breaks ties: Kubernetes first takes pods that are not ready, and a gang's last.
        if len(staying) > size:
            await self.replicas.wait_until_leaving(group.name, leaving, _CONTROLLER_SECONDS)
        for name in leaving & self.replicas.staying(group.name):
            await self._api.delete(self._path("pods", name))

    async def delete_group(self, group: str) -> None:
        self.replicas.groups.pop(group, None)
        # The Service goes first, since only its StatefulSet would lead a second attempt to it.
        for resource in ("services", "statefulsets", "deployments"):
            await self._api.delete(self._path(resource, group))
        # The next deploy may make a group of the same name, and must not take these pods for its own.
        await self.replicas.wait_until_leaving(group, self.replicas.staying(group), _CONTROLLER_SECONDS)

    async def delete_replica(self, service: str, name: str) -> None:
        pod = self.replicas.pods.items.get(name)
        if pod and status.service_of(pod).name == service:
            await self._api.delete(self._path("pods", name))

    async def _require_adopted(self, service: str) -> None:
        """Records are read at start-up, when this namespace may not have been enrolled."""
        record = self._path("secrets", cluster.RECORD_PREFIX + service)
        if service not in self._owners and await self._api.get(record) and service not in self._owners:
            raise KnativeServiceConflictError(
                f"The namespace {self._name!r} has a service {service!r} from before it was last enrolled. "
                "Delete the gateway's pod, and the next one adopts it."
            )

    async def _create(self, group: Group, size: int) -> None:
        site = await self._site(group)
        manifest = await self._allowed_manifest(group, size, site)
        await self._save_credential(group)
        if group.spec.distribution:
            await self._api.apply(self._path("services", group.name), templates.headless_service(group, site))
        await self._api.apply(self._path(templates.resource_of(group), group.name), manifest)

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


def owned_by(record: Json) -> list[Json]:
    return [{"apiVersion": "v1", "kind": "Secret", "name": name_of(record), "uid": record["metadata"]["uid"]}]
