"""The Backend protocol, over the namespaces that are enrolled at each moment."""

import asyncio
import json
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

from starlette.routing import BaseRoute

from aiokt.wire.errors import AuthError
from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt_gateway.backends.base import Group, Observer, ReplicaInfo, Token
from aiokt_gateway.backends.kubernetes import enrolment
from aiokt_gateway.backends.kubernetes.api import FAILURES, KubernetesApi
from aiokt_gateway.backends.kubernetes.gateway_address import GatewayAddress
from aiokt_gateway.backends.kubernetes.namespace import (
    Namespace,
    Owners,
    content_of,
    owned_by,
    service_in,
    stored_records,
)
from aiokt_gateway.backends.kubernetes.objects import Json, path
from aiokt_gateway.backends.kubernetes.overrides import at
from aiokt_gateway.backends.kubernetes.runtime import Runtime
from aiokt_gateway.backends.kubernetes.secrets import ClusterSecrets
from aiokt_gateway.backends.kubernetes.templates import TRUST_FILE, in_pod
from aiokt_gateway.backends.kubernetes.volumes import ClusterVolumes
from aiokt_gateway.backends.kubernetes.watch import Mirror
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.settings import GatewaySettings
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)


class KubernetesBackend:
    name: Literal["kubernetes"] = "kubernetes"
    shares_host = False

    def __init__(
        self, settings: GatewaySettings, api: KubernetesApi, own_namespace: str, tasks: Tasks
    ) -> None:
        self._gateway_address = GatewayAddress.of(settings, own_namespace)
        self.gateway_url = self._gateway_address.url
        self.secrets = ClusterSecrets(api, self._enrolled_name)
        self.volumes = ClusterVolumes(api, self._enrolled_name)
        self._api = api
        self._own_namespace = own_namespace
        self._runtime = Runtime(settings.data / "runtime", self._credential_of)
        self._observer: Observer | None = None
        self._enrolled: dict[str, NamespaceDefaults] = {}
        self._owners: dict[str, Owners] = {}
        self._read: set[str] = set()
        self._namespaces: dict[str, Namespace] = {}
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

    async def records(self) -> dict[ServiceKey, bytes]:
        await self._config.started()
        if self._config.error:
            raise self._config.error
        found: dict[ServiceKey, bytes] = {}
        for name in list(self._enrolled):
            try:
                records = await stored_records(self._api, name)
            except AuthError as error:  # A namespace that was deleted must not stop the others.
                logger.warning("Cannot read the services of the namespace %s: %s", name, error)
                continue
            self._read.add(name)
            self._owners[name] = {service_in(record): owned_by(record) for record in records}
            found |= {ServiceKey(name, service_in(record)): content_of(record) for record in records}
        return found

    def has_read(self, namespace: str) -> bool:
        return namespace in self._read

    async def start(self, observer: Observer) -> None:
        self._runtime.prepare()
        await self._config.started()
        self._observer = observer
        self._follow_enrolment(observer)
        for namespace in list(self._namespaces.values()):
            await namespace.started()
            # With no list of the pods, the controller would take every service for empty.
            if (error := namespace.replicas.pods.error) and not isinstance(error, AuthError):
                raise error
            with suppress(AuthError):
                await namespace.access.renew_trust()

    async def aclose(self, *, stop_replicas: bool) -> None:
        """Pods always outlive the gateway: its successor takes them over."""
        await self._config.aclose()
        await asyncio.gather(*(namespace.aclose() for namespace in self._namespaces.values()))
        await self._tasks.aclose()
        await self._runtime.aclose()
        await self._api.aclose()

    async def save_record(self, service: ServiceKey, record: bytes) -> None:
        await self._namespace(service.namespace).save_record(service.name, record)

    async def delete_service(self, service: ServiceKey) -> None:
        await self._namespace(service.namespace).delete_service(service.name)

    async def check(self, group: Group) -> list[str]:
        namespace = self._namespace(group.service.namespace)
        await namespace.started()
        return await namespace.check(group)

    async def ensure_group(self, group: Group, size: int, remove: Collection[str] = ()) -> None:
        await self._namespace(group.service.namespace).ensure_group(group, size, remove)

    async def delete_group(self, service: ServiceKey, group: str) -> None:
        await self._namespace(service.namespace).delete_group(group)

    async def delete_replica(self, service: ServiceKey, name: str) -> None:
        await self._namespace(service.namespace).delete_replica(service.name, name)

    async def worker_env(self, group: Group, replica: ReplicaInfo) -> dict[str, str]:
        pod = group.spec.pod
        volumes = {volume.name: in_pod(pod, volume.mount_path) for volume in pod.volumes}
        files = {ref.name: in_pod(pod, ref.mount_path) for ref in pod.secrets if ref.mount_path}
        trust = {"AIOKT_CA_FILE": TRUST_FILE} if self._gateway_address.trust else {}
        return {"AIOKT_VOLUMES": json.dumps(volumes), "AIOKT_SECRET_FILES": json.dumps(files), **trust}

    def reserve_ports(self, head: ReplicaInfo, count: int) -> range | None:
        return None

    def tokens(self) -> list[Token]:
        return [
            token for namespace in self._namespaces.values() for token in namespace.access.tokens.values()
        ]

    async def refresh_tokens(self, namespace: str) -> None:
        if namespace not in self._namespaces:
            await self._config.refresh()
        if found := self._namespaces.get(namespace):
            await found.access.secrets.refresh()

    async def save_token(self, token: Token) -> None:
        await self._namespace(token.namespace).access.save_token(token)

    async def delete_token(self, namespace: str, name: str) -> None:
        await self._namespace(namespace).access.delete_token(name)

    def _credential_of(self, service: ServiceKey) -> str | None:
        namespace = self._namespaces.get(service.namespace)
        return namespace.access.credential(service.name) if namespace else None

    def _namespace(self, name: str) -> Namespace:
        return self._namespaces[self._enrolled_name(name)]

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
        if self._observer:
            self._follow_enrolment(self._observer)

    def _follow_enrolment(self, observer: Observer) -> None:
        for name in self._namespaces.keys() - self._enrolled.keys():
            leave = partial(self._leave, name, self._namespaces.pop(name), observer)
            self._tasks.start(f"leaving the namespace {name}", leave)
            observer.tokens_changed()
        for name, defaults in self._enrolled.items():
            if name in self._namespaces:
                self._namespaces[name].defaults = defaults
            else:
                owners = self._owners.setdefault(name, {})
                self._namespaces[name] = Namespace(
                    self._api, self._tasks, name, defaults, self._gateway_address, observer, owners
                )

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
