"""From a pod's status to what the controller is told about its replica."""

import pytest

from aiokt.wire import errors
from aiokt_gateway.backends.kubernetes import gpus
from aiokt_gateway.backends.kubernetes.status import read
from support.groups import manifest

RUNNING = {"running": {}}


def pod(state=RUNNING, last=None, restarts=0, *, node="node", meta=None, options=None, **status):
    template = manifest(**options or {})["spec"]["template"]
    container = {"name": "aiokt", "image": "i:1", "state": state, "restartCount": restarts}
    return {
        "metadata": template["metadata"]
        | {"name": "model-x-1", "namespace": "team", "uid": "u"}
        | (meta or {}),
        "spec": template["spec"] | {"nodeName": node},
        "status": {
            "podIP": "10.0.0.1",
            "containerStatuses": [container | {"lastState": {"terminated": last} if last else {}}],
            **status,
        },
    }


def waiting(reason, message=""):
    return {"waiting": {"reason": reason, "message": message}}


def test_a_running_pod_has_an_address_and_no_trouble():
    replica = read(pod(), event="Pulled")
    assert (str(replica.service), replica.group, replica.address) == (
        "team/model",
        "model-0123abcd",
        "10.0.0.1",
    )
    assert (replica.waiting, replica.failure, replica.ended, replica.ordinal) == (None,) * 4


def test_no_label_or_annotation_of_a_users_upsets_the_reading():
    meta = {
        "labels": {"statefulset.kubernetes.io/pod-name": "x"},
        "annotations": {"aiokt.dev/gpu-types": "{"},
    }
    template = {"spec": {"template": {"metadata": meta}}}
    assert read(pod(options={"service_template": template})).ordinal is None


def test_a_restart_is_a_new_incarnation_that_knows_how_the_last_ended():
    replica = read(pod(last={"reason": "OOMKilled", "exitCode": 137}, restarts=1))
    assert replica.incarnation != read(pod()).incarnation
    assert replica.ended.oom_killed and replica.address and not replica.failure


def test_one_exit_is_no_failure_but_leaves_nothing_to_dial():
    replica = read(pod({"terminated": {"exitCode": 1}}))
    assert (replica.address, replica.failure, replica.ended.reason) == (None, None, "exit code 1")


@pytest.mark.parametrize(
    ("broken", "error", "text"),
    [
        (pod(waiting("ErrImagePull", "not found")), errors.ImagePullError, "i:1: not found"),
        (pod(waiting("InvalidImageName")), errors.ImagePullError, "InvalidImageName"),
        (pod(waiting("CreateContainerConfigError", "no key")), errors.PodContainerError, "no key"),
        (
            pod({"terminated": {"exitCode": 78, "message": "no Python"}}),
            errors.PodContainerError,
            "no Python",
        ),
        (
            pod(waiting("CrashLoopBackOff"), {"exitCode": 3, "message": "bang"}, 1),
            errors.PodContainerError,
            "bang",
        ),
        (
            pod({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, None, 2),
            errors.PodContainerError,
            "OOM",
        ),
        (
            pod(
                waiting("PodInitializing"),
                initContainerStatuses=[{"name": "i", "state": waiting("ErrImagePull")}],
            ),
            errors.ImagePullError,
            "ErrImagePull",
        ),
    ],
)
def test_failures_have_names(broken, error, text):
    failure = read(broken).failure
    assert type(failure) is error and text in str(failure)


@pytest.mark.parametrize(
    ("reason", "options", "error"),
    [
        ("Unschedulable", {}, errors.ResourceNotAvailableError),
        ("SchedulingGated", {}, errors.QueueUnschedulableError),
        (None, {"queue": "research"}, errors.QueueUnschedulableError),
    ],
)
def test_a_pod_with_no_node_only_waits(reason, options, error):
    conditions = [{"type": "PodScheduled", "reason": reason}]
    replica = read(pod(node=None, options=options, containerStatuses=[], conditions=conditions))
    assert type(replica.waiting) is error and replica.failure is None


def test_a_throttled_pull_only_waits():
    replica = read(pod(waiting("ErrImagePull", "pull QPS exceeded")))
    assert type(replica.waiting) is errors.ImagePullError and replica.failure is None


def test_a_starting_pod_tells_its_latest_event():
    assert "Pulling image" in str(read(pod(waiting("ContainerCreating")), event="Pulling image").waiting)


@pytest.mark.parametrize(
    ("leaving", "reason"),
    [
        (pod(meta={"deletionTimestamp": "now"}), "Deleted"),
        (pod(meta={"deletionTimestamp": "now"}, last={"reason": "OOMKilled"}), "Deleted"),
        (
            pod(
                meta={"deletionTimestamp": "now"}, conditions=[{"type": "DisruptionTarget", "status": "True"}]
            ),
            "Evicted",
        ),
        (pod(phase="Failed", reason="Evicted"), "Evicted"),
        (pod(phase="Failed", reason="OutOfcpu"), "OutOfcpu"),
    ],
)
def test_a_leaving_pod_says_why(leaving, reason):
    replica = read(leaving)
    assert replica.terminating and (replica.ended.reason, replica.ended.pod_name) == (reason, "model-x-1")


@pytest.mark.parametrize(
    ("asked", "node", "expected"),
    [
        (("L4", "A100"), {gpus.PRODUCT_LABEL: "NVIDIA-A100-SXM4-40GB"}, "A100"),
        ((), {gpus.PRODUCT_LABEL: "NVIDIA-L4"}, "NVIDIA-L4"),
        (("L4",), None, "L4"),
        (("L4", "A100"), None, None),
    ],
)
def test_the_gpu_type_comes_from_the_node(asked, node, expected):
    replica = read(pod(options={"gpus": 2, "gpu_types": asked}), node)
    assert (replica.gpu_type, replica.gpus) == (expected, 2)


KUEUE = {"queue": "q", "scheduler_name": "default-scheduler"}
GATED = {"spec": {"template": {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}}}
OVER_QUOTA = [{"type": "PodScheduled", "reason": "Unschedulable", "message": "Queue q is over its limit"}]


@pytest.mark.parametrize(
    ("options", "conditions", "cause"),
    [
        (KUEUE | {"service_template": GATED}, [], "waiting in queue 'q': `kubectl"),
        ({"queue": "q"}, OVER_QUOTA, "waiting in queue 'q': Queue q is over its limit"),
        ({"queue": "q"}, [], None),  # KAI has not seen it
        (KUEUE, OVER_QUOTA, None),  # admitted, and then no node had room
    ],
)
def test_a_pod_is_queued_only_while_a_queue_shows_that_it_holds_it(options, conditions, cause):
    replica = read(pod({}, node=None, options=options, conditions=conditions))
    assert replica.queued == bool(cause) and str(replica.waiting).startswith(cause or ("Pod", "No node"))


def unscheduled(message, meta=None, **options):
    conditions = [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]
    return read(pod({}, node=None, meta=meta, options=options, conditions=conditions))


def test_a_queue_that_kai_does_not_have_is_a_failure():
    replica = unscheduled("QueueDoesNotExist: Queue 'reserch' does not exist.", queue="reserch")
    assert type(replica.failure) is errors.QueueUnschedulableError and not replica.queued
    assert "Queue 'reserch' does not exist" in str(replica.failure)


def test_a_spot_replica_for_which_kai_has_no_node_is_unplaced_and_others_wait_their_turn():
    no_node = "no nodes with enough resources were found: 1 node(s) didn't match Pod's node affinity"
    gang = {"ownerReferences": [{"kind": "StatefulSet"}]}
    replicas = [
        unscheduled(no_node, queue="q", spot=True),
        unscheduled(no_node, queue="q"),
        unscheduled(no_node, gang, queue="q", spot=True),
        unscheduled(OVER_QUOTA[0]["message"], queue="q", spot=True),
    ]
    assert [(each.is_unplaced, each.queued) for each in replicas] == [(True, False), *[(False, True)] * 3]


@pytest.mark.parametrize("rest", ["preemption: 0/1 nodes", "no new claims to deallocate, preemption: 0/1"])
def test_the_schedulers_message_ends_with_its_reason(rest):
    reason = "0/1 nodes are available: 1 Insufficient cpu."
    assert str(unscheduled(f"{reason} {rest}").waiting) == f"No node can hold pod model-x-1: {reason}"
