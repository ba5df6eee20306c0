"""The Backend protocol, over the namespaces that are enrolled at each moment."""

import asyncio
import json
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import anyio
from starlette.routing import BaseRoute

from aiokt.wire.errors import AuthError, GatewayUnavailable
from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt_gateway.backends.base import Group, Observer, ReplicaInfo, Token
from aiokt_gateway.backends.kubernetes import enrolment
from aiokt_gateway.backends.kubernetes.api import FAILURES, KubernetesApi
from aiokt_gateway.backends.kubernetes.gateway_address import GatewayAddress
from aiokt_gateway.backends.kubernetes.groups import Owners
from aiokt_gateway.backends.kubernetes.namespace import Namespace
from aiokt_gateway.backends.kubernetes.objects import Json, path
from aiokt_gateway.backends.kubernetes.overrides import at
from aiokt_gateway.backends.kubernetes.records import content_of, service_in, stored_records
from aiokt_gateway.backends.kubernetes.retrier import Retrier
from aiokt_gateway.backends.kubernetes.runtime import Runtime
from aiokt_gateway.backends.kubernetes.secrets import ClusterSecrets
from aiokt_gateway.backends.kubernetes.templates import TRUST_FILE, in_pod
from aiokt_gateway.backends.kubernetes.volumes import ClusterVolumes
from aiokt_gateway.backends.kubernetes.watch import Mirror
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_FIRST_READ_SECONDS = 10.0  # how long a slow namespace may keep the others from being served
_ANSWER_SECONDS = 5.0


class KubernetesBackend:
    name: Literal["kubernetes"] = "kubernetes"
    shares_host = False
    has_spot_nodes = True

    def __init__(
        self, settings: GatewaySettings, api: KubernetesApi, own_namespace: str, tasks: Tasks
    ) -> None:
        self._gateway_address = GatewayAddress.of(settings, own_namespace)
        self.gateway_url = self._gateway_address.url
        self.secrets = ClusterSecrets(api, self._enrolled_name)
        self.volumes = ClusterVolumes(api, self._enrolled_name)
        self._api = api
        self._own_namespace = own_namespace
        self._is_shared = settings.shared is not None
        self._runtime = Runtime(tasks, self._credential_of)
        self._observer: Observer | None = None
        self._enrolled: dict[str, NamespaceDefaults] = {}
        self._hosts: dict[str, str] = {}
        self._owners: dict[str, Owners] = {}
        self._namespaces: dict[str, Namespace] = {}  # those that are taken up
        self._awaited: dict[str, Retrier] = {}  # the other enrolled ones
        self._tasks = tasks.child()
        self._config = Mirror(
            api,
            self._tasks,
            path("configmaps", own_namespace),
            self._config_changed,
            fieldSelector=f"metadata.name={cluster.CONFIG_NAME}",
        )

    def routes(self) -> Sequence[BaseRoute]:
        return [self._runtime.route]

    def namespaces(self) -> Collection[str]:
        return self._namespaces.keys()

    def hosts(self) -> Mapping[str, str]:
        return self._hosts

    def cluster_url(self, service: ServiceKey) -> str | None:
        found = self._namespaces.get(service.namespace)
        return found.names.url_of(service.name) if found else None

    async def records(self, namespace: str) -> dict[ServiceKey, bytes]:
        records = await stored_records(self._api, self._enrolled_name(namespace))
        return {ServiceKey(namespace, service_in(record)): content_of(record) for record in records}

    def recent_records(self, namespace: str) -> Mapping[str, bytes]:
        found = self._namespaces.get(namespace)
        return found.record_mirror.contents if found and found.record_mirror else {}

    async def claim_records(
        self, namespace: str, wanted: Callable[[ServiceKey], bool]
    ) -> dict[ServiceKey, bytes]:
        return await self._namespaces[self._enrolled_name(namespace)].claim_records(wanted)

    def report_replicas(self, services: Collection[ServiceKey]) -> None:
        for name, namespace in self._namespaces.items():
            namespace.replicas.report_afresh({key.name for key in services if key.namespace == name})

    def let_go(self, service: ServiceKey) -> None:
        self._owners.get(service.namespace, {}).pop(service.name, None)
        if namespace := self._namespaces.get(service.namespace):
            namespace.let_go(service)

    def is_awaited(self, namespace: str) -> bool:
        return namespace in self._awaited

    async def answers(self) -> bool:
        with anyio.move_on_after(_ANSWER_SECONDS):
            await self._config.refresh()
            return self._config.error is None
        return False

    async def start(self, observer: Observer) -> None:
        await self._config.started()
        if self._config.error:
            raise self._config.error
        self._observer = observer
        self._follow_enrolment(observer)
        with anyio.move_on_after(_FIRST_READ_SECONDS):
            await asyncio.gather(*(retrier.try_now() for retrier in self._awaited.values()))
        self._runtime.prepare()  # last, since it takes a core for a while

    async def aclose(self, *, stop_replicas: bool) -> None:
        """Pods always outlive the gateway: its successor takes them over."""
        await self._config.aclose()
        await self._tasks.aclose()
        await asyncio.gather(*(namespace.aclose() for namespace in self._namespaces.values()))
        await self._runtime.aclose()
        await self._api.aclose()

    async def save_record(self, service: ServiceKey, record: bytes) -> None:
        await self._namespace(service.namespace).save_record(service.name, record)

    async def delete_service(self, service: ServiceKey) -> None:
        await self._namespace(service.namespace).delete_service(service.name)

    async def check(self, group: Group) -> list[str]:
        if retrier := self._awaited.get(group.service.namespace):
            await retrier.try_now()
        return await self._namespace(group.service.namespace).check(group)

    async def ensure_group(self, group: Group, size: int, remove: Collection[str] = ()) -> None:
        if remove or not self._namespace(group.service.namespace).groups.adopt(group, size):
            await (await self._to_change(group.service)).groups.ensure(group, size, remove)

    async def delete_group(self, service: ServiceKey, group: str) -> None:
        if self._namespace(service.namespace).groups.may_exist(group):
            await (await self._to_change(service)).groups.delete(group)

    async def delete_replica(self, service: ServiceKey, name: str) -> None:
        await (await self._to_change(service)).delete_replica(service.name, name)

    async def worker_env(self, group: Group, replica: ReplicaInfo) -> dict[str, str]:
        pod = group.spec.pod
        volumes = {volume.name: in_pod(pod, volume.mount_path) for volume in pod.volumes}
        files = {ref.name: in_pod(pod, ref.mount_path) for ref in pod.secrets if ref.mount_path}
        trust = {"AIOKT_CA_FILE": TRUST_FILE} if self._gateway_address.trust else {}
        return {"AIOKT_VOLUMES": json.dumps(volumes), "AIOKT_SECRET_FILES": json.dumps(files), **trust}

    def reserve_ports(self, head: ReplicaInfo, count: int) -> range | None:
        return None

    def tokens(self) -> list[Token]:
        """A namespace's tokens appear with its services, so no caller finds a part missing."""
        ready = [namespace for name, namespace in self._namespaces.items() if name not in self._awaited]
        return [token for namespace in ready for token in namespace.access.tokens.values()]

    async def refresh_tokens(self, namespace: str) -> None:
        if namespace not in self._namespaces:
            await self._config.refresh()
        if retrier := self._awaited.get(namespace):
            await retrier.try_now()
        elif found := self._namespaces.get(namespace):
            await found.access.secrets.refresh()
            if isinstance(error := found.access.secrets.error, FAILURES):
                raise error.with_traceback(None)

    async def save_token(self, token: Token) -> None:
        await self._namespace(token.namespace).access.save_token(token)

    async def delete_token(self, namespace: str, name: str) -> None:
        await self._namespace(namespace).access.delete_token(name)

    def _credential_of(self, service: ServiceKey) -> str | None:
        namespace = self._namespaces.get(service.namespace)
        return namespace.access.credential(service.name) if namespace else None

    async def _to_change(self, service: ServiceKey) -> Namespace:
        namespace = self._namespace(service.namespace)
        await namespace.require_ours(service.name)
        return namespace

    def _namespace(self, name: str) -> Namespace:
        if self._enrolled_name(name) not in self._namespaces:
            retrier = self._awaited[name]
            error = retrier.error or GatewayUnavailable(
                f"The gateway has not yet read the namespace {name!r}"
            )
            raise error.with_traceback(None)
        return self._namespaces[name]

    def _enrolled_name(self, name: str) -> str:
        if name == self._own_namespace:
            raise AuthError(
                f"No service runs in {name!r}, the gateway's own namespace; use another", status_code=403
            )
        if name not in self._enrolled:
            raise AuthError(
                f"The namespace {name!r} is not enrolled; `kt install` enrols one", status_code=403
            )
        return name

    def _config_changed(self, before: Json | None, after: Json | None) -> None:
        try:
            self._enrolled = enrolment.parse(at(after, "data", cluster.CONFIG_KEY) or "")
        except ValueError as error:
            problem = error if after else "it was deleted"
            logger.error(
                "Keeping the namespaces as they were: cannot read %s: %s", cluster.CONFIG_NAME, problem
            )
            return
        self._enrolled.pop(self._own_namespace, None)
        self._hosts = enrolment.granted_hosts(self._enrolled)
        if self._observer:
            self._follow_enrolment(self._observer)

    def _follow_enrolment(self, observer: Observer) -> None:
        for name in self._namespaces.keys() - self._enrolled.keys():
            leave = partial(self._leave, name, self._namespaces.pop(name), observer)
            self._tasks.start(f"leaving the namespace {name}", leave)
            observer.tokens_changed()
        for name in self._awaited.keys() - self._enrolled.keys():
            self._awaited.pop(name).task.cancel()
        for name, defaults in self._enrolled.items():
            if name in self._namespaces:
                self._namespaces[name].groups.defaults = defaults
            elif name not in self._awaited:
                take_up = partial(self._take_up, name, observer)
                self._awaited[name] = Retrier(self._tasks, f"read the namespace {name}", take_up)

    async def _take_up(self, name: str, observer: Observer) -> None:
        namespace = Namespace(
            self._api,
            self._tasks,
            name,
            self._enrolled[name],
            self._gateway_address,
            observer,
            self._owners.setdefault(name, {}),
            is_shared=self._is_shared,
        )
        try:
            await namespace.require_readable()
            with suppress(AuthError):
                await namespace.access.renew_trust()
            await anyio.lowlevel.checkpoint_if_cancelled()  # it may have left again
        except BaseException:
            with anyio.CancelScope(shield=True):
                await namespace.aclose()
            raise
        namespace.groups.defaults = self._enrolled[name]
        self._namespaces[name] = namespace
        try:
            await observer.namespace_found(name)
        finally:
            if self._namespaces.get(name) is namespace:
                del self._awaited[name]
                observer.tokens_changed()

    async def _leave(self, name: str, namespace: Namespace, observer: Observer) -> None:
        """`kt uninstall` takes our rights and the records. A mere slip in the ConfigMap loses no service."""
        await namespace.aclose()
        owners = self._owners[name]
        known = set(owners)
        try:
            kept = {service_in(record) for record in await stored_records(self._api, name)}
        except AuthError:
            kept = set()
        except FAILURES as error:
            logger.warning("Cannot tell which services the namespace %s still has: %s", name, error)
            return
        for service in known - kept:
            owners.pop(service, None)
            observer.service_gone(ServiceKey(name, service))
