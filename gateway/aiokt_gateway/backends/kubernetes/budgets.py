"""The disruption budgets that keep a drain from taking all of a group's replicas at once."""

import logging
from collections.abc import Callable
from math import ceil

from aiokt.wire.errors import AuthError, TransientError
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.base import Group
from aiokt_gateway.backends.kubernetes.api import FAILURES, KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import Json, metadata, name_of, path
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

    def __init__(
        self, api: KubernetesApi, tasks: Tasks, namespace: str, amiss: Callable[[str, str], None]
    ) -> None:
        """`amiss` is given a group and what befell its budget. Setting it again is left to the listener."""
        selector = f"{cluster.KIND_LABEL}={cluster.REPLICA_KIND}"
        place = path("poddisruptionbudgets", namespace)
        super().__init__(api, tasks, place, self._heard, labelSelector=selector)
        self._written: dict[str, int] = {}  # by group, since the mirror lags
        self._asked: dict[str, int] = {}
        self._uids: dict[str, str] = {}  # of those whose deletion would be someone else's doing
        self._was_refused = False
        self._amiss = amiss

    def is_at(self, group: str, least: int) -> bool:
        listed = at(self.items.get(group), "spec", "minAvailable") or 0
        return least == self._written.get(group, listed) or isinstance(self.error, AuthError)

    def keep(self, group: str, least: int) -> None:
        """Guard one that is as it should be."""
        self._asked[group] = least
        if least and group in self.items and group not in self._written:
            self._uids[group] = self.items[group]["metadata"]["uid"]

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
        for known in self._written, self._asked, self._uids:
            known.pop(group, None)

    async def _list(self) -> Json:
        self._was_refused |= isinstance(self.error, AuthError)
        listing = await super()._list()
        if self._was_refused:
            self._was_refused, self.error = False, None
            self._written.clear()
            for group, least in list(self._asked.items()):
                if self.is_at(group, least):
                    self.keep(group, least)
                else:
                    self._amiss(group, f"the gateway may now set the disruption budget of {group}")
        return listing

    def _heard(self, before: Json | None, after: Json | None) -> None:
        if before and not after and self._uids.get(group := name_of(before)) == before["metadata"]["uid"]:
            self._written[group] = 0
            self._amiss(group, f"the disruption budget {group} was deleted from outside, and is put back")

    async def _write(self, group: str, least: int, item: Json) -> None:
        if self.is_at(group, least):
            return self.keep(group, least)
        self._asked[group] = least
        place = f"{self._path}/{group}"
        try:
            if least:
                self._uids[group] = (await self._api.apply(place, item))["metadata"]["uid"]
            else:
                self._uids.pop(group, None)
                await self._api.delete(place)
        except TransientError:
            raise
        except FAILURES as error:  # the service runs all the same
            logger.warning("Cannot write the disruption budget of %s: %s", group, error)
        self._written[group] = least
