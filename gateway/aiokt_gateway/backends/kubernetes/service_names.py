"""The Services that make <service>.<namespace> an alias of the gateway.

None is deleted here: each belongs to its service's record, and goes with it.
"""

import logging
from functools import partial

from aiokt.wire.errors import TransientError
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.kubernetes.api import FAILURES, KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import Json, label, metadata, name_of, path
from aiokt_gateway.backends.kubernetes.retrier import Retrier
from aiokt_gateway.backends.kubernetes.watch import Mirror
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)


def _is_marked(item: Json) -> bool:
    return label(item, cluster.KIND_LABEL) == cluster.NAME_KIND


def _is_ours(item: Json) -> bool:
    return _is_marked(item) and item["spec"].get("type") == "ExternalName"


class ServiceNames(Mirror):
    """It follows all of a namespace's Services. Without the right to, it makes none."""

    is_optional = True

    def __init__(self, api: KubernetesApi, tasks: Tasks, namespace: str, gateway_host: str) -> None:
        self._tasks = tasks.child()
        super().__init__(api, self._tasks, path("services", namespace), self._note)
        self._namespace = namespace
        self._gateway_host = gateway_host
        self._wanted_names: dict[str, list[Json]] = {}  # those still to be made, with their owner references
        self._taken_over: set[str] = set()
        self._is_listed = self._is_working = False

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def url_of(self, service: str) -> str | None:
        item = self.items.get(service)
        return f"http://{service}.{self._namespace}" if item and _is_ours(item) else None

    def warnings_for(self, service: str) -> list[str]:
        if (item := self.items.get(service)) is None or _is_ours(item):
            return []
        return [
            f"http://{service}.{self._namespace} will not lead to this service, since a Service that aiokt "
            "did not make has that name. It is left as it is. For such an address, choose another name"
        ]

    def want(self, service: str, owners: list[Json]) -> None:
        """If it is free now. One that falls free later may be on its way to another, and is not seized."""
        self._wanted_names[service] = owners
        self._review(service)

    def let_go(self, service: str) -> None:
        self._wanted_names.pop(service, None)

    async def _list(self) -> Json:
        listing = await super()._list()
        self._is_listed = True
        for service in list(self._wanted_names):
            self._review(service)
        return listing

    def _note(self, before: Json | None, after: Json | None) -> None:
        if after and _is_marked(after) and not _is_ours(after):
            self._taken_over.add(name_of(after))
            self._begin()
        if item := after or before:
            self._review(name_of(item))

    def _review(self, service: str) -> None:
        if not self._is_listed or (owners := self._wanted_names.get(service)) is None:
            return
        if (item := self.items.get(service)) is None:
            self._begin()
        elif not _is_ours(item) or all(
            each in item["metadata"].get("ownerReferences", ()) for each in owners
        ):
            del self._wanted_names[service]
        # Otherwise it is that of an earlier service of this name, and about to go.

    def _begin(self) -> None:
        if not self._is_working:
            self._is_working = True
            Retrier(self._tasks, f"name the services of {self._namespace}", self._work)

    async def _work(self) -> None:
        """One at a time, so that after an upgrade they keep no deploy waiting."""
        while True:
            if service := next(iter(self._taken_over), None):
                change, done = self._disown, self._taken_over.discard
            elif service := next((name for name in self._wanted_names if name not in self.items), None):
                change, done = self._create, partial(self._made, self._wanted_names[service])
            else:
                self._is_working = False
                return
            try:
                await change(service)
            except TransientError:
                raise
            except FAILURES as error:  # such as a quota, or a policy against aliases
                logger.warning("Cannot write the Service %s in %s: %s", service, self._namespace, error)
            done(service)

    def _made(self, owners: list[Json], service: str) -> None:
        if self._wanted_names.get(service) == owners:
            del self._wanted_names[service]

    async def _create(self, service: str) -> None:
        meta = metadata(service, cluster.NAME_KIND, service) | {
            "ownerReferences": self._wanted_names[service]
        }
        spec = {
            "type": "ExternalName",
            "externalName": self._gateway_host,
            "ports": [{"name": "http", "port": cluster.NAMES_PORT}],  # a service mesh goes by these
        }
        item = {"apiVersion": "v1", "kind": "Service", "metadata": meta, "spec": spec}
        await self._api.create(self._path, item)

    async def _disown(self, service: str) -> None:
        """`kubectl apply` has made someone's own Service of ours, which must not go with the record."""
        if (item := self.items.get(service)) and _is_marked(item) and not _is_ours(item):
            labels = dict.fromkeys([cluster.KIND_LABEL, cluster.SERVICE_LABEL])
            meta = {"uid": item["metadata"]["uid"], "labels": labels, "ownerReferences": None}
            await self._api.patch(path("services", self._namespace, service), {"metadata": meta})
