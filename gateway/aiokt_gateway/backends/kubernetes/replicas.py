"""Telling the controller about one namespace's pods, from their state and from Kubernetes' events."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

from aiokt.wire.errors import ResourceNotAvailableError
from aiokt.wire.schema import cluster
from aiokt_gateway.backends.base import Observer, ReplicaInfo
from aiokt_gateway.backends.kubernetes import spot, status
from aiokt_gateway.backends.kubernetes.api import FAILURES, KubernetesApi, refusal
from aiokt_gateway.backends.kubernetes.objects import Json, label, name_of, path
from aiokt_gateway.backends.kubernetes.watch import Mirror, News
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.tasks import Tasks

logger = logging.getLogger(__name__)

_QUOTA_LAG = 8.0  # for a quota to count a pod as gone, and a ReplicaSet to try again
# Probes fail as a matter of course while a pod starts, and the pod's state tells the rest better.
_NOISE = (
    "Unhealthy",
    "ProbeWarning",
    "FailedScheduling",
    "BackOff",
    "Failed",
    "Killing",
    "Created",
    "Started",
)


class Replicas:
    def __init__(
        self,
        api: KubernetesApi,
        tasks: Tasks,
        namespace: str,
        observer: Observer,
        managed: Callable[[str], bool],
    ) -> None:
        """Only the pods of services that are `managed` are reported."""
        self.groups: dict[str, ServiceKey] = {}  # those whose refusals are of interest
        self.sizes: dict[str, int] = {}  # of the same
        self._api = api
        self._namespace = namespace
        self._observer = observer
        self._managed = managed
        self._reported: dict[str, ReplicaInfo] = {}
        self._events: dict[str, str] = {}
        self._nodes: dict[str, dict[str, str]] = {}  # the labels of each GPU pod's node, by pod
        self._over_quota: dict[str, Exception] = {}  # by group, until that gets another pod
        self._departure = -math.inf  # when a pod last left
        self._tasks = tasks.child()
        self._chores: set[tuple[str, str]] = set()
        self._changed = asyncio.Event()
        selector = f"{cluster.KIND_LABEL}={cluster.REPLICA_KIND}"
        self.pods = Mirror(api, tasks, path("pods", namespace), self._pod_changed, labelSelector=selector)
        self._news = News(api, tasks, path("events", namespace), self._heard)

    async def started(self) -> None:
        await self.pods.started()
        await self._news.started()

    async def aclose(self) -> None:
        await self.pods.aclose()
        await self._news.aclose()
        await self._tasks.aclose()

    def report_afresh(self, services: Collection[str]) -> None:
        self.forget(services)
        for pod in list(self.pods.items.values()) if services else ():
            if status.service_of(pod).name in services:
                self._report(pod)

    def forget(self, services: Collection[str]) -> None:
        self._reported = {name: r for name, r in self._reported.items() if r.service.name not in services}

    def let_go(self, group: str) -> None:
        self.groups.pop(group, None)
        self.sizes.pop(group, None)

    def labelled(self, key: str, value: str) -> list[Json]:
        return [pod for pod in self.pods.items.values() if label(pod, key) == value]

    def staying(self, group: str) -> set[str]:
        pods = self.labelled(cluster.GROUP_LABEL, group)
        return {name_of(pod) for pod in pods if not status.is_leaving(pod)}

    async def wait_until_leaving(self, group: str, names: Collection[str], timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self.staying(group).isdisjoint(names):
                    await self._changed.wait()

    def _pod_changed(self, before: Json | None, after: Json | None) -> None:
        self._changed.set()
        self._changed.clear()
        if after:
            if before is None:
                self._over_quota.pop(label(after, cluster.GROUP_LABEL) or "", None)
            self._report(after)
        elif before:
            self._departure = time.monotonic()
            name = name_of(before)
            self._events.pop(name, None)
            node = self._nodes.pop(name, None)
            if self._reported.pop(name, None):
                self._observer.replica_removed(status.read(before, node, gone=True))

    def _report(self, pod: Json) -> None:
        name = name_of(pod)
        if name not in self._reported and not self._managed(status.service_of(pod).name):
            return
        if name not in self._nodes and pod["spec"].get("nodeName") and status.gpu_count(pod):
            self._do(("node", name), lambda: self._read_node(name, pod["spec"]["nodeName"]))
        if status.has_finished(pod) and "deletionTimestamp" not in pod["metadata"]:
            # A Deployment replaces an evicted pod, but leaves it lying.
            self._do(("sweep", name), lambda: self._api.delete(path("pods", self._namespace, name)))
        replica = status.read(pod, self._nodes.get(name), self._events.get(name))
        previous, self._reported[name] = self._reported.get(name), replica
        if previous is None or _comparable(previous) != _comparable(replica):
            self._observer.replica_changed(replica)

    async def _read_node(self, name: str, node_name: str) -> None:
        node = None
        with suppress(*FAILURES):  # The right to read nodes is optional.
            node = await self._api.get(path("nodes", name=node_name))
        if pod := self.pods.items.get(name):
            self._nodes[name] = node["metadata"].get("labels", {}) if node else {}
            self._report(pod)

    def _do(self, key: tuple[str, str], chore: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def run() -> None:
            try:
                await chore()
            except FAILURES as error:
                logger.warning("Pod %s: %s", key[1], error)

        if key not in self._chores:
            self._chores.add(key)
            self._tasks.start(f"a chore for {key[1]}", run, on_end=partial(self._chores.remove, key))

    def _heard(self, event: Json) -> None:
        subject, reason, message = event["involvedObject"], event.get("reason"), event.get("message", "")
        name = subject.get("name", "")
        if reason == "FailedCreate" and subject.get("kind") in ("ReplicaSet", "StatefulSet"):
            workload = name.rpartition("-")[0] if subject["kind"] == "ReplicaSet" else name
            self._refused(spot.group_of(workload), message)
            return
        pod = self.pods.items.get(name)
        if pod and subject.get("uid") == pod["metadata"]["uid"] and reason not in _NOISE:
            self._events[name] = message
            self._report(pod)

    def _refused(self, group: str, message: str) -> None:
        if (service := self.groups.get(group)) is None:
            return
        if "forbidden" not in message and "denied" not in message and "invalid" not in message:
            return  # Its controller will try again.
        error = refusal(422 if "is invalid" in message else 403, message)
        if isinstance(error, ResourceNotAvailableError):
            self._over_quota[group] = error
            self._do(("quota", group), partial(self._report_quota, service, group))
        else:
            self._observer.group_refused(service, group, error)

    async def _report_quota(self, service: ServiceKey, group: str) -> None:
        """Unless pods that are leaving free enough of it. Others than the service's own get only a moment."""
        while any(map(status.is_leaving, self.labelled(cluster.SERVICE_LABEL, service.name))):
            await self._changed.wait()
        if any(map(status.is_leaving, self.pods.items.values())):
            self._departure = time.monotonic()
        await asyncio.sleep(self._departure + _QUOTA_LAG - time.monotonic())
        is_short = len(self.staying(group)) < self.sizes.get(group, 0)  # it may have shrunk since
        if (error := self._over_quota.pop(group, None)) and is_short:
            self._observer.group_refused(service, group, error)


def _comparable(replica: ReplicaInfo) -> list[str]:
    """Exceptions compare by identity."""
    return [repr(getattr(replica, field.name)) for field in fields(replica)]
