"""Keeping one namespace's Deployments and StatefulSets as they were made, whoever edits them.

Left to roll pods, Kubernetes would end calls that the gateway has not drained, and the pods would no longer
be what the record says. A workload carries its own original, since the next release would make another.
"""

import base64
import json
import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiokt.wire.errors import AuthError
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.kubernetes.api import FAILURES, KubernetesApi
from aiokt_gateway.backends.kubernetes.objects import Json, annotation, name_of, path
from aiokt_gateway.backends.kubernetes.retrier import Retrier
from aiokt_gateway.backends.kubernetes.watch import Mirror
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_ORIGINAL = "aiokt.dev/original"  # an annotation: the spec but for its size, compressed
_LARGEST_ORIGINAL = 2**17  # half of what an object's annotations may hold
_KINDS = {"deployments": "Deployment", "statefulsets": "StatefulSet"}
# Kubernetes acts on an edit before we can. This way it stops no pod until a new one is ready.
_CAUTIOUS = {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}


class _WorkloadMirror(Mirror):
    is_optional = True


class Workloads:
    def __init__(
        self, api: KubernetesApi, tasks: Tasks, namespace: str, edited: Callable[[str, str], None]
    ) -> None:
        """`edited` is given a group and what befell it. Putting its size back is left to the listener."""
        self._api = api
        self._namespace = namespace
        self._edited = edited
        self._tasks = tasks.child()
        self._sizes: dict[str, tuple[int, int]] = {}  # by group: the generation that we left, and its size
        self._originals: dict[str, Json] = {}  # by uid
        self._outdated: dict[str, str] = {}  # by group: a resourceVersion that is known to have passed
        self._touched: set[str] = set()  # by this gateway, so that the mirrors may lag behind
        self._repairing: set[str] = set()
        self._was_refused = False
        selector = f"{cluster.KIND_LABEL}={cluster.REPLICA_KIND}"
        self._mirrors = {
            resource: _WorkloadMirror(
                api, self._tasks, path(resource, namespace), self._changed, labelSelector=selector
            )
            for resource in _KINDS
        }

    async def started(self) -> None:
        for mirror in self._mirrors.values():
            await mirror.started()

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def as_found(self, name: str) -> Json | None:
        """A workload that an earlier owner left, and this one has not yet dealt with."""
        return None if name in self._touched else self._listed(name)

    def may_exist(self, name: str) -> bool:
        is_unsure = any(mirror.error for mirror in self._mirrors.values())
        return is_unsure or name in self._touched or self._listed(name) is not None

    def _listed(self, name: str) -> Json | None:
        return next((each.items[name] for each in self._mirrors.values() if name in each.items), None)

    def let_go(self, group: str) -> None:
        """The gateway itself is about to change the group."""
        self._sizes.pop(group, None)
        self._touched.add(group)

    def forget(self, group: str) -> None:
        """It has another owner now."""
        self._sizes.pop(group, None)
        self._touched.discard(group)

    def deleted(self, group: str) -> None:
        """The next of this name may come before the watch has caught up."""
        self.forget(group)
        for mirror in self._mirrors.values():
            if gone := mirror.items.pop(group, None):
                self._changed(gone, None)

    def keep(self, workload: Json) -> None:
        """Guard what the gateway has just made or sized, as the API server gave it back."""
        self._sizes[name_of(workload)] = workload["metadata"]["generation"], workload["spec"]["replicas"]
        self._touched.add(name_of(workload))
        self._review(name_of(workload))

    def _changed(self, before: Json | None, after: Json | None) -> None:
        if after:
            self._review(name_of(after))
        elif before:
            self._originals.pop(before["metadata"]["uid"], None)
            self._outdated.pop(name_of(before), None)

    def _latest(self, group: str) -> tuple[str, Json] | None:
        """Its resource and itself, if it is guarded and the mirror has caught up with our last change."""
        for resource, mirror in self._mirrors.items():
            if (workload := mirror.items.get(group)) and group in self._sizes:
                meta = workload["metadata"]
                stale = meta["generation"] < self._sizes[group][0]
                if not (stale or meta["resourceVersion"] == self._outdated.get(group)):
                    return resource, workload
        return None

    def _review(self, group: str) -> None:
        if (latest := self._latest(group)) is None:
            return
        resource, workload = latest
        if (size := workload["spec"]["replicas"]) != self._sizes[group][1]:
            self.let_go(group)
            self._edited(
                group,
                f"the {_KINDS[resource]} {group} was scaled to {size} from outside, and is put back; "
                "`kt scale` changes the number of replicas",
            )
        elif group not in self._repairing and self._repaired(workload):
            self._repairing.add(group)
            Retrier(self._tasks, f"put back {group}", partial(self._repair, group))

    def _repaired(self, workload: Json) -> Json | None:
        """What the workload should be, unless it is that already."""
        meta, shape = workload["metadata"], _shape(workload)
        stored = _unpacked(annotation(workload, _ORIGINAL))
        if (original := self._originals.get(meta["uid"]) or stored) is None:
            status = workload.get("status", {})
            if status.get("updatedReplicas", 0) != status.get("replicas", 0):
                return None  # It was edited under an earlier release, and there is no telling from what.
            original = shape | ({"strategy": _CAUTIOUS} if "strategy" in shape else {})
        self._originals[meta["uid"]] = original
        packed = _packed(original)
        notes = {_ORIGINAL: packed} if stored != original and len(packed) <= _LARGEST_ORIGINAL else {}
        if shape == original and not notes:
            return None
        return {
            "metadata": meta | {"annotations": meta.get("annotations", {}) | notes},
            "spec": original | {"replicas": workload["spec"]["replicas"]},
        }

    async def _repair(self, group: str) -> None:
        while (latest := self._latest(group)) and (repaired := self._repaired(latest[1])):
            resource, workload = latest
            if saved := await self._replace(resource, group, repaired):
                # The server has the last word: a later Kubernetes fills in more defaults.
                self._originals[saved["metadata"]["uid"]] = _shape(saved)
                await self._clear_up(workload, saved)
            self._outdated[group] = workload["metadata"]["resourceVersion"]
        self._repairing.remove(group)

    async def _replace(self, resource: str, group: str, repaired: Json) -> Json | None:
        """The right is optional, so a refusal stands until the workload changes again."""
        item = {"apiVersion": "apps/v1", "kind": _KINDS[resource]} | repaired
        try:
            saved = await self._api.replace_if_unchanged(path(resource, self._namespace, group), item)
        except AuthError as error:
            if not self._was_refused:
                logger.warning("Edits to the workloads of %s are not put back: %s", self._namespace, error)
            self._was_refused = True
            return None
        self._was_refused = False
        return saved

    async def _clear_up(self, before: Json, after: Json) -> None:
        group, was, now = name_of(after), _shape(before), _shape(after)
        if annotation(before, _ORIGINAL) is None:
            was |= {"strategy": now["strategy"]} if "strategy" in now else {}  # that change was ours
        if fields := sorted(field for field in was.keys() | now.keys() if was.get(field) != now.get(field)):
            self._edited(
                group,
                f"the {after['kind']} {group} was edited from outside (spec.{fields[0]}), and is put back. "
                "Its pods stay: deploy to change them, or replace one with `kt terminate-replica`",
            )
        if "template" in fields and after["kind"] == "Deployment":
            with suppress(*FAILURES):
                await self._delete_other_replica_sets(after)

    async def _delete_other_replica_sets(self, deployment: Json) -> None:
        """Kubernetes would leave the edit's pod for as long as any of ours is not ready."""
        selector = ",".join(map("=".join, deployment["spec"]["selector"]["matchLabels"].items()))
        for item in await self._api.items(path("replicasets", self._namespace), labelSelector=selector):
            template = item["spec"]["template"]
            template["metadata"]["labels"].pop("pod-template-hash", None)
            if template != deployment["spec"]["template"]:
                await self._api.delete(path("replicasets", self._namespace, name_of(item)))


def _shape(workload: Json) -> Json:
    return {field: value for field, value in workload["spec"].items() if field != "replicas"}


def _packed(shape: Json) -> str:
    return base64.b64encode(zlib.compress(json.dumps(shape).encode())).decode()


def _unpacked(text: str | None) -> Json | None:
    with suppress(ValueError, TypeError, zlib.error):
        return dict(json.loads(zlib.decompress(base64.b64decode(text or ""))))
    return None
