"""The disruption budgets that keep a drain from taking all of a group's replicas at once."""

import logging
from math import ceil

from aiokt.wire.errors import AuthError, TransientError
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.base import Group
from aiokt_gateway.backends.kubernetes.api import FAILURES, KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import Json, metadata, path
from aiokt_gateway.backends.kubernetes.overrides import at
from aiokt_gateway.backends.kubernetes.watch import Mirror
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)


def least_available(group: Group, size: int) -> int:
    """0 for no budget. A gang is lost with its first pod, so one would only slow the drain."""
    if group.spec.distribution:
        return 0
    if group.spec.pod.spot:  # a replica and its stand-in count as one
        size = min(size, group.on_spot + group.spec.serving.min_on_demand)
    return size - ceil(size / 4)


class Budgets(Mirror):
    """Without the right to list them, it makes none."""

    is_optional = True

    def __init__(self, api: KubernetesApi, tasks: Tasks, namespace: str) -> None:
        selector = f"{cluster.KIND_LABEL}={cluster.REPLICA_KIND}"
        place = path("poddisruptionbudgets", namespace)
        super().__init__(api, tasks, place, lambda before, after: None, labelSelector=selector)
        self._written: dict[str, int] = {}  # by group, since the mirror lags

    def is_at(self, group: str, least: int) -> bool:
        listed = at(self.items.get(group), "spec", "minAvailable") or 0
        return least == self._written.get(group, listed) or isinstance(self.error, AuthError)

    async def set(self, group: Group, least: int, owners: list[Json]) -> None:
        spec = {
            "minAvailable": least,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
            "selector": {"matchLabels": {cluster.GROUP_LABEL: group.name}},
        }
        meta = metadata(group.name, cluster.REPLICA_KIND, group.service.name) | {"ownerReferences": owners}
        item = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": meta, "spec": spec}
        await self._write(group.name, least, item)

    async def remove(self, group: str) -> None:
        await self._write(group, 0, {})
        self.items.pop(group, None)  # the next group of this name may come before the watch has caught up
        self.let_go(group)

    def let_go(self, group: str) -> None:
        self._written.pop(group, None)

    async def _write(self, group: str, least: int, item: Json) -> None:
        if self.is_at(group, least):
            return
        place = f"{self._path}/{group}"
        try:
            await (self._api.apply(place, item) if least else self._api.delete(place))
        except TransientError:
            raise
        except FAILURES as error:  # the service runs all the same
            logger.warning("Cannot write the disruption budget of %s: %s", group, error)
        self._written[group] = least
