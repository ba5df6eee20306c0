"""Handing a group to the cluster's queue: Kueue, which holds pods back, or KAI, which is their scheduler."""

from aiokt.wire.schema.cluster import NamespaceDefaults
from aiokt.wire.schema.spec import PodSpec
from aiokt_gateway.backends.base import Group
from aiokt_gateway.backends.kubernetes.objects import Json, pruned

KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
KAI_LABEL = "kai.scheduler/queue"
_KAI, _DEFAULT = "kai-scheduler", "default-scheduler"


def scheduler_of(pod: PodSpec, defaults: NamespaceDefaults) -> str | None:
    return pod.scheduler_name or (_KAI if pod.queue and defaults.queue_system != "kueue" else None)


def can_share_gpus(pod: PodSpec, defaults: NamespaceDefaults) -> bool:
    return scheduler_of(pod, defaults) not in (None, _DEFAULT)


def labels(pod: PodSpec, defaults: NamespaceDefaults) -> dict[str, str]:
    """For the workload, from which both read it, and for its pods, where Kueue's pod integration does."""
    scheduler = scheduler_of(pod, defaults)
    is_kueue = scheduler == _DEFAULT or (defaults.queue_system == "kueue" and scheduler != _KAI)
    return {KUEUE_LABEL if is_kueue else KAI_LABEL: pod.queue} if pod.queue else {}


def needs_pod_group(group: Group, defaults: NamespaceDefaults) -> bool:
    """KAI would make one for a StatefulSet itself, but with a `minMember` of 1."""
    return bool(group.spec.distribution) and scheduler_of(group.spec.pod, defaults) == _KAI


def pod_group(group: Group, metadata: Json) -> Json:
    pod, gang = group.spec.pod, group.spec.distribution
    assert gang is not None
    spec = pruned(
        minMember=gang.quorum_workers or gang.workers,
        queue=pod.queue or pod.labels.get(KAI_LABEL, "default-queue"),
        priorityClassName=pod.priority_class_name,
    )
    return {
        "apiVersion": "scheduling.run.ai/v2alpha2",
        "kind": "PodGroup",
        "metadata": metadata,
        "spec": spec,
    }


def joining(group: Group) -> Json:
    """What a workload needs on top for its pods to be in that PodGroup."""
    skip = {"kai.scheduler/skip-podgrouper": "true"}
    return {
        "metadata": {"annotations": skip},
        "spec": {"template": {"metadata": {"annotations": skip | {"pod-group-name": group.name}}}},
    }


def warnings_for(group: Group, defaults: NamespaceDefaults) -> list[str]:
    pod, chosen = group.spec.pod, defaults.queue_system
    if pod.queue and chosen == "kai" and KUEUE_LABEL in labels(pod, defaults):
        return [
            'queue_name and scheduler_name="default-scheduler" name a queue of Kueue, but this namespace '
            "uses KAI, so the pods may pass its queues by. Give queue= alone"
        ]
    if pod.queue and chosen is None and pod.scheduler_name is None:
        return [
            f"The queue {pod.queue!r} is taken to be KAI's. An administrator says which the namespace uses "
            "with `kt install --queue-system kai` or `kueue`"
        ]
    return []
