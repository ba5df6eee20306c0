"""Reading a pod as a replica: where it is, why it waits, why it cannot run and how it ended."""

import re

from aiokt.wire.errors import (
    Error,
    ImagePullError,
    PodContainerError,
    PodTerminatedError,
    QueueUnschedulableError,
    ResourceNotAvailableError,
    ServiceTimeoutError,
)
from aiokt.wire.schema import cluster
from aiokt.wire.schema.quantities import parse_quantity
from aiokt_gateway.backends.base import ReplicaInfo
from aiokt_gateway.backends.kubernetes import gpus, queues
from aiokt_gateway.backends.kubernetes.container_command import CANNOT_BOOT
from aiokt_gateway.backends.kubernetes.nodes import Labels
from aiokt_gateway.backends.kubernetes.objects import Json, annotation, label, name_of
from aiokt_gateway.backends.kubernetes.overrides import at
from aiokt_gateway.backends.kubernetes.templates import GPU_TYPES_ANNOTATION
from aiokt_gateway.service_key import ServiceKey

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
# What a busy kubelet reports as a failure, and gets over.
_PASSING = ("QPS exceeded", "failed to sync", "context deadline exceeded", "is reserved for")
# KAI gives a pod the same reason whatever holds it back, so only its words tell.
_NO_QUEUE = re.compile("Queue '[^']*' does not exist")
_NO_NODE = re.compile(r"\bno nodes? ", re.IGNORECASE)
# What the scheduler adds to its reason, and is the same for every pod.
_AFTERTHOUGHT = re.compile(" (?:preemption:|no new claims to deallocate|still not schedulable)")


def read(
    pod: Json, node: Labels | None = None, event: str | None = None, *, gone: bool = False
) -> ReplicaInfo:
    """`node` has the labels of the pod's node, and `event` is the latest that Kubernetes said of the pod."""
    status = pod.get("status") or {}
    container = next((c for c in _containers(pod) if c["name"] == cluster.CONTAINER_NAME), {})
    restarts = container.get("restartCount", 0)
    terminating = gone or is_leaving(pod)
    running = at(container, "state", "running") is not None
    stopped = has_finished(pod) or (not running and _last_exit(container) is not None)
    problems = [_missing_queue(pod), *(_problem(pod, each) for each in _containers(pod))]
    problem = None if terminating else next(filter(None, problems), None)
    passing = problem is not None and any(text in str(problem) for text in _PASSING)
    count, queued = gpu_count(pod), None if terminating or problem else _wait_in_queue(pod)
    asked = (annotation(pod, GPU_TYPES_ANNOTATION) or "").splitlines()
    return ReplicaInfo(
        service=service_of(pod),
        group=label(pod, cluster.GROUP_LABEL) or "",
        name=name_of(pod),
        incarnation=f"{pod['metadata']['uid']}/{restarts}",
        address=None if stopped else status.get("podIP"),
        ordinal=int(name_of(pod).rpartition("-")[2]) if _is_in_gang(pod) else None,
        gpu_type=gpus.type_on(node or {}, asked) if count else None,
        gpus=count,
        restarts=restarts,
        spot=_is_spot(pod),
        terminating=terminating,
        queued=queued is not None,
        waiting=None if running or terminating else problem or queued or _waiting(pod, container, event),
        failure=None if passing else problem,
        ended=_ending(pod, container) if terminating else _previous_end(pod, container),
    )


def service_of(pod: Json) -> ServiceKey:
    return ServiceKey(pod["metadata"]["namespace"], label(pod, cluster.SERVICE_LABEL) or "")


def has_finished(pod: Json) -> bool:
    return at(pod, "status", "phase") in ("Failed", "Succeeded")


def is_leaving(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"] or has_finished(pod)


def standing(pod: Json) -> tuple[bool, bool, bool]:
    """A ReplicaSet that shrinks deletes the lowest first. A pod's deletion cost only breaks ties."""
    is_ready = _condition(pod, "Ready").get("status") == "True"
    return bool(pod["spec"].get("nodeName")), at(pod, "status", "phase") == "Running", is_ready


def gpu_count(pod: Json) -> int:
    limits = (at(container, "resources", "limits", gpus.RESOURCE) for container in pod["spec"]["containers"])
    whole = sum(int(parse_quantity(limit)) for limit in limits if limit)
    return whole or int(any(annotation(pod, key) for key in ("gpu-fraction", "gpu-memory")))


def _is_in_gang(pod: Json) -> bool:
    return any(owner["kind"] == "StatefulSet" for owner in pod["metadata"].get("ownerReferences", ()))


def _is_spot(pod: Json) -> bool:
    return label(pod, cluster.CAPACITY_LABEL) == "spot"


def _containers(pod: Json) -> list[Json]:
    return [c for key in ("initContainerStatuses", "containerStatuses") for c in at(pod, "status", key) or ()]


def _condition(pod: Json, kind: str) -> Json:
    return next((c for c in at(pod, "status", "conditions") or () if c["type"] == kind), {})


def _last_exit(container: Json) -> Json | None:
    found: Json | None = at(container, "state", "terminated") or at(container, "lastState", "terminated")
    return found


def _problem(pod: Json, container: Json) -> Error | None:
    waiting = at(container, "state", "waiting") or {}
    reason = waiting.get("reason")
    detail = waiting.get("message") or reason
    subject = f"Pod {name_of(pod)}"
    if container["name"] != cluster.CONTAINER_NAME:
        subject = f"Container {container['name']} of pod {name_of(pod)}"
    if reason in _PULL_FAILURES:
        return ImagePullError(
            f"Cannot pull the image {container.get('image')}: {detail}. "
            "Check its name, and that the namespace has a pull secret if it is private."
        )
    if reason in _START_FAILURES:
        return PodContainerError(f"{subject} cannot start: {detail}")
    last = _last_exit(container)
    if last is None or at(container, "state", "running") is not None:
        return None
    output = last.get("message", "").strip()
    if last.get("exitCode") == CANNOT_BOOT or last.get("reason") in ("StartError", "ContainerCannotRun"):
        return PodContainerError(f"{subject} cannot start: {output or _cause(last)}")
    # The kubelet does not always show the back-off between two exits.
    if reason == "CrashLoopBackOff" or (last.get("exitCode") and container.get("restartCount", 0) >= 2):
        return PodContainerError(
            f"{subject} keeps exiting ({_cause(last)})" + (f":\n{output}" if output else "")
        )
    return None


def _missing_queue(pod: Json) -> Error | None:
    if found := _NO_QUEUE.search(_condition(pod, "PodScheduled").get("message", "")):
        return QueueUnschedulableError(
            f"KAI cannot schedule pod {name_of(pod)}: {found[0]}. `kubectl get queues` lists those that do"
        )
    return None


def _wait_in_queue(pod: Json) -> Error | None:
    """Only if a queue has shown that it holds the pod. One that is not installed must end in a timeout."""
    scheduled = _condition(pod, "PodScheduled")
    if (queue := label(pod, queues.KUEUE_LABEL)) and pod["spec"].get("schedulingGates"):
        why = "`kubectl describe workloads` says what for, and `kubectl get localqueues` whether it exists"
    elif (queue := label(pod, queues.KAI_LABEL)) and scheduled.get("reason") == "Unschedulable":
        why = scheduled.get("message", "").strip()
        if _is_spot(pod) and not _is_in_gang(pod) and _NO_NODE.search(why):
            return None  # its stand-in does the waiting
    else:
        return None
    return QueueUnschedulableError(f"waiting in queue {queue!r}: {why}")


def _waiting(pod: Json, container: Json, event: str | None) -> Error | None:
    name = name_of(pod)
    if not pod["spec"].get("nodeName"):
        scheduled = _condition(pod, "PodScheduled")
        if scheduled.get("reason") == "Unschedulable":
            detail = _AFTERTHOUGHT.split(scheduled.get("message", ""))[0]
            kind = "spot node" if _is_spot(pod) else "node"
            return ResourceNotAvailableError(f"No {kind} can hold pod {name}: {detail}")
        if scheduled.get("reason") == "SchedulingGated":
            return QueueUnschedulableError(f"Pod {name} waits for its queue to admit it")
        if (scheduler := pod["spec"].get("schedulerName", "default-scheduler")) != "default-scheduler":
            return QueueUnschedulableError(
                f"Pod {name} waits for the scheduler {scheduler!r}; is it installed?"
            )
    if last := _last_exit(container):
        return PodContainerError(f"Pod {name} exited ({_cause(last)}) and is restarting")
    return ServiceTimeoutError(f"Pod {name} is starting: {event}") if event else None


def _cause(last: Json) -> str:
    return "OOMKilled" if last.get("reason") == "OOMKilled" else f"exit code {last.get('exitCode')}"


def _previous_end(pod: Json, container: Json) -> PodTerminatedError | None:
    last = _last_exit(container)
    return _terminated(pod, _cause(last), last.get("message")) if last else None


def _ending(pod: Json, container: Json) -> PodTerminatedError:
    status = pod.get("status") or {}
    disruption = _condition(pod, "DisruptionTarget")
    if status.get("reason") == "Evicted" or disruption.get("status") == "True":
        return _terminated(pod, "Evicted", status.get("message") or disruption.get("message"))
    if status.get("reason"):  # The node turned it away, or is shutting down.
        return _terminated(pod, status["reason"], status.get("message"))
    if at(container, "state", "terminated", "reason") == "OOMKilled":
        return _terminated(pod, "OOMKilled", None)
    return _terminated(pod, "Deleted", None)


def _terminated(pod: Json, reason: str, detail: str | None) -> PodTerminatedError:
    return PodTerminatedError(
        name_of(pod), reason, events=[{"reason": reason, "message": detail}] if detail else ()
    )
