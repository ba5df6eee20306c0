"""One namespace's groups: checking, making, sizing and deleting the objects that make their pods."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from aiokt.wire.errors import AuthError
from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt_gateway.backends.base import Group, Observer
from aiokt_gateway.backends.kubernetes import admission, gpus, policy, queues, spot, status, templates
from aiokt_gateway.backends.kubernetes.access import Access
from aiokt_gateway.backends.kubernetes.api import KubernetesApi
from aiokt_gateway.backends.kubernetes.budgets import Budgets, least_available
from aiokt_gateway.backends.kubernetes.nodes import Labels
from aiokt_gateway.backends.kubernetes.objects import Json, label, name_of, path
from aiokt_gateway.backends.kubernetes.overrides import overridden
from aiokt_gateway.backends.kubernetes.replicas import Replicas
from aiokt_gateway.backends.kubernetes.templates import TemplateContext
from aiokt_gateway.backends.kubernetes.workloads import Workloads
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_FIRST_TO_GO, _LAST_TO_GO = (
    {"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": cost}}}
    for cost in ("-1000", "1000")
)
_CONTROLLER_SECONDS = 5.0  # how long Kubernetes gets to mark pods for deletion
_SOME_NODES = "20"  # enough to tell the cloud, and whether it has zones

# The owner references for each service that the controller knows. Pods of any other are left alone.
Owners = dict[str, list[Json]]


class Groups:
    def __init__(
        self,
        api: KubernetesApi,
        tasks: Tasks,
        namespace: str,
        defaults: NamespaceDefaults,
        gateway: str,
        observer: Observer,
        owners: Owners,
        access: Access,
        replicas: Replicas,
    ) -> None:
        self.defaults = defaults
        self._api = api
        self._namespace = namespace
        self._gateway = gateway
        self._observer = observer
        self._owners = owners
        self._access = access
        self._replicas = replicas
        self._workloads = Workloads(api, tasks, namespace, self._edited)
        self._budgets = Budgets(api, tasks, namespace, self._edited)

    async def started(self) -> None:
        await self._workloads.started()
        await self._budgets.started()

    async def aclose(self) -> None:
        await self._workloads.aclose()
        await self._budgets.aclose()

    def let_go(self, service: ServiceKey) -> None:
        for group in [group for group, owner in self._replicas.groups.items() if owner == service]:
            self._replicas.let_go(group)
            self._budgets.let_go(group)
            for name in group, spot.on_demand_name(group):
                self._workloads.forget(name)

    async def check(self, group: Group) -> list[str]:
        pod, site = group.spec.pod, await self._site(group)
        manifest = await self._allowed_manifest(group, 1, site, group.name)
        if self._replicas.staying(group.name):
            return []
        others = self._replicas.labelled(cluster.SERVICE_LABEL, group.service.name)
        warnings = await admission.rehearse(self._api, group, manifest, replacing=bool(others))
        if templates.shares_gpu(pod) and templates.whole_gpus(pod, self.defaults):
            warnings.append(
                "Kubernetes' own scheduler cannot share a GPU, so each pod takes a whole one. "
                "Name a queue or a scheduler that can."
            )
        if queues.needs_pod_group(group, self.defaults) and not await self._may_make_pod_group(group, site):
            warnings.append(
                "KAI will admit this gang pod by pod, since the gateway cannot make its PodGroup. "
                "`kt install --queue-system kai` gives it the right"
            )
        return (
            warnings
            + queues.warnings_for(group, self.defaults)
            + gpus.warnings_for(pod.gpu_types, site.nodes)
        )

    def adopt(self, group: Group, size: int) -> bool:
        """Take over one that is as it should be, with no request: a restart must not cost one for each."""
        sizes = spot.workload_sizes(group, size)
        found = list(filter(None, map(self._workloads.as_found, sizes)))
        if (
            {name_of(workload): workload["spec"]["replicas"] for workload in found} != sizes
            or self._access.credential(group.service.name) != group.credential
            or not self._budgets.is_at(group.name, least_available(group, size))
        ):
            return False
        self._take_up(group, size)
        self._budgets.keep(group.name, least_available(group, size))
        for workload in found:
            self._workloads.keep(workload)
        return True

    async def ensure(self, group: Group, size: int, remove: Collection[str]) -> None:
        self._take_up(group, size)
        sizes, staying = spot.workload_sizes(group, size), self._replicas.staying(group.name)
        pods, leaving = [self._replicas.pods.items[name] for name in staying], staying.intersection(remove)
        before = {name: [pod for pod in pods if _workload_of(pod, group) == name] for name in sizes}
        for name in leaving:
            await self._api.patch(self._path("pods", name), _FIRST_TO_GO)
        for name, count in sizes.items():
            if 0 < count < len(before[name]):
                await self._spare_those_that_stay(before[name], leaving)
            await self._resize(group, name, count)
        await self._budgets.set(group, least_available(group, size), self._owners[group.service.name])
        if any(len(before[name]) > count for name, count in sizes.items()):
            await self._replicas.wait_until_leaving(group.name, leaving, _CONTROLLER_SECONDS)
        for name in leaving & self._replicas.staying(group.name):
            await self._api.delete(self._path("pods", name))

    async def _spare_those_that_stay(self, pods: list[Json], leaving: set[str]) -> None:
        """Where Kubernetes would take a pod that is still starting, those that leave are deleted first."""
        going = [pod for pod in pods if name_of(pod) in leaving]
        highest = max(map(status.standing, going), default=())
        exposed = [pod for pod in pods if name_of(pod) not in leaving and status.standing(pod) < highest]
        for pod in exposed:  # ahead of the replacements that are made until the size has fallen
            await self._api.patch(self._path("pods", name_of(pod)), _LAST_TO_GO)
        for pod in going if exposed else ():
            await self._api.delete(self._path("pods", name_of(pod)))

    def may_exist(self, group: str) -> bool:
        return self._workloads.may_exist(group) or bool(self._replicas.staying(group))

    async def delete(self, group: str) -> None:
        self._replicas.let_go(group)
        on_demand = spot.on_demand_name(group)
        # What has the group's own name goes last, since only that would lead a second attempt to the rest.
        await self._budgets.remove(group)
        if self.defaults.queue_system == "kai":
            with suppress(AuthError):
                await self._api.delete(self._path("podgroups", group))
        if self._workloads.may_exist(on_demand):
            await self._delete_workload(on_demand, "deployments")
        await self._api.delete(self._path("services", group))
        await self._delete_workload(group, "statefulsets", "deployments")
        # The next deploy may make a group of the same name, and must not take these pods for its own.
        await self._replicas.wait_until_leaving(group, self._replicas.staying(group), _CONTROLLER_SECONDS)

    async def _delete_workload(self, name: str, *resources: str) -> None:
        self._workloads.let_go(name)
        for resource in resources:
            await self._api.delete(self._path(resource, name))
        self._workloads.deleted(name)

    def _take_up(self, group: Group, size: int) -> None:
        self._owners.setdefault(group.service.name, [])
        self._replicas.groups[group.name], self._replicas.sizes[group.name] = group.service, size

    def _edited(self, workload: str, what: str) -> None:
        if service := self._replicas.groups.get(group := spot.group_of(workload)):
            self._observer.group_edited(service, group, what)

    async def _resize(self, group: Group, name: str, size: int) -> None:
        """Only the size is ever changed, so that neither a newer gateway nor new defaults restart pods."""
        self._workloads.let_go(name)
        place = self._path(templates.resource_of(group), name)
        if (workload := await self._api.patch(place, {"spec": {"replicas": size}})) is None:
            workload = await self._api.apply(place, await self._prepare(group, name, size))
        elif self._access.credential(group.service.name) != group.credential:
            await self._save_credential(group)
        self._workloads.keep(workload)

    async def _prepare(self, group: Group, name: str, size: int) -> Json:
        """Make what a workload needs, and give its manifest."""
        site = await self._site(group)
        manifest = await self._allowed_manifest(group, size, site, name)
        await self._save_credential(group)
        if group.spec.distribution:
            await self._api.apply(self._path("services", name), templates.headless_service(group, site))
        if queues.needs_pod_group(group, self.defaults) and await self._may_make_pod_group(group, site):
            await self._api.apply(self._path("podgroups", name), _pod_group(group, site))
            return overridden(manifest, queues.joining(group))
        return manifest

    async def _may_make_pod_group(self, group: Group, site: TemplateContext) -> bool:
        try:
            await self._api.rehearse(path("podgroups", self._namespace), _pod_group(group, site))
        except (AuthError, ValueError) as error:  # the right is optional, and KAI may not be installed
            logger.warning("Cannot make the PodGroup of %s: %s", group.name, error)
            return False
        return True

    async def _save_credential(self, group: Group) -> None:
        service = group.service.name
        await self._access.save_credential(service, group.credential, self._owners.get(service, []))

    async def _allowed_manifest(self, group: Group, size: int, site: TemplateContext, name: str) -> Json:
        manifest = templates.workload(group, size, site, name)
        policy.enforce(manifest, group.service, self.defaults)
        variables = await admission.check_references(self._api, group, manifest)
        return templates.workload(group, size, replace(site, secret_variables=variables), name)

    async def _site(self, group: Group) -> TemplateContext:
        nodes: list[Labels] = []
        which = {"resourceVersion": "0"} if group.spec.pod.gpu_types else {"limit": _SOME_NODES}
        with suppress(AuthError):  # The right to read nodes is optional.
            found = await self._api.items(path("nodes"), **which)
            nodes = [node["metadata"].get("labels", {}) for node in found]
        return TemplateContext(self._gateway, self.defaults, self._owners.get(group.service.name, ()), nodes)

    def _path(self, resource: str, name: str) -> str:
        return path(resource, self._namespace, name)


def _pod_group(group: Group, site: TemplateContext) -> Json:
    return queues.pod_group(group, templates.metadata_of(group, site))


def _workload_of(pod: Json, group: Group) -> str:
    is_on_demand = label(pod, cluster.CAPACITY_LABEL) == "on-demand"
    return spot.on_demand_name(group.name) if is_on_demand else group.name
