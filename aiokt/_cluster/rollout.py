"""Whether the gateways' pods are up, and if not, why."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from aiokt._cluster.api import ClusterApi, Object, path_to
from aiokt._cluster.gateway_pod import CONTAINER, is_shared, mounts_claim
from aiokt._cluster.lookups import not_installed
from aiokt._cluster.manifests import GATEWAY_SELECTOR
from aiokt.wire.backoff import backoff
from aiokt.wire.errors import GatewayUnavailable
from aiokt.wire.schema.cluster import GATEWAY_NAME

Say = Callable[[str], None]

_PULL_FAILURES = "ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"
_STARTING = "it is starting"


class Obstacle(NamedTuple):
    text: str
    lasting: bool = False  # waiting will not help


def wait_for_gateway(api: ClusterApi, namespace: str, timeout: float, say: Say) -> None:
    wait_out(lambda: find_obstacle(api, namespace), "the gateway", timeout, say)


def wait_out(find: Callable[[], Obstacle | None], what: str, timeout: float, say: Say) -> None:
    deadline, said = time.monotonic() + timeout, set()
    failures = itertools.count(1)
    while obstacle := find():
        if obstacle.lasting:
            raise GatewayUnavailable(f"{what} does not come up: {obstacle.text}")
        if time.monotonic() > deadline:
            raise GatewayUnavailable(f"{what} is not up after {timeout:g} s: {obstacle.text}")
        if obstacle.text not in said:
            said.add(obstacle.text)
            say(f"Waiting for {what}: {obstacle.text}")
        time.sleep(backoff(next(failures), 0.25, 1.0))


def gateway_pods(api: ClusterApi, namespace: str) -> list[Object]:
    """Those that have not ended."""
    pods = api.items("Pod", namespace, labelSelector=GATEWAY_SELECTOR)
    return [pod for pod in pods if pod["status"].get("phase") not in ("Failed", "Succeeded")]


def shared_deployment(api: ClusterApi, namespace: str) -> Object | None:
    """The gateways' Deployment, if they share their state."""
    deployment = api.find(path_to("Deployment", namespace, GATEWAY_NAME))
    return deployment if deployment and is_shared(deployment["spec"]["template"]["spec"]) else None


def find_obstacle(api: ClusterApi, namespace: str) -> Obstacle | None:
    deployment = api.find(path_to("Deployment", namespace, GATEWAY_NAME))
    if deployment is None:
        raise not_installed(api, namespace)
    status = deployment.get("status", {})
    if not deployment["spec"]["replicas"]:
        return Obstacle("its Deployment is scaled to zero. Run `kt install`.", lasting=True)
    if status.get("observedGeneration") != deployment["metadata"]["generation"]:
        return Obstacle("its pod is being made")
    for condition in status.get("conditions", ()):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return Obstacle(f"the cluster refuses its pod: {condition['message']}")
    pods = gateway_pods(api, namespace)
    if is_shared(deployment["spec"]["template"]["spec"]):
        return _rolling_obstacle(api, deployment, pods)
    if any(map(is_stopping, pods)):
        return Obstacle("its old pod is stopping")
    if not pods or not status.get("updatedReplicas"):
        return Obstacle("its pod is being made")
    return None if any(map(is_ready, pods)) else pod_obstacle(api, pods[0])  # a second one only waits


def _rolling_obstacle(api: ClusterApi, deployment: Object, pods: list[Object]) -> Obstacle | None:
    """Of gateways that are replaced one by one, until all that are left are new and ready."""
    wanted, updated = deployment["spec"]["replicas"], deployment["status"].get("updatedReplicas", 0)
    staying = [pod for pod in pods if not is_stopping(pod)]
    if updated and (unready := [pod for pod in staying if not is_ready(pod)]):
        pod = max(unready, key=lambda pod: pod["metadata"]["creationTimestamp"])
        text, lasting = pod_obstacle(api, pod)
        if text == _STARTING:  # and may be waiting for the database
            text = ": ".join([text, *api.log(pod, container=CONTAINER, tailLines=1)])
        return Obstacle(f"{pod['metadata']['name']}: {text}", lasting)
    if not wanted == updated == len(staying) == deployment["status"].get("replicas"):
        return Obstacle(f"{min(updated, wanted)} of {wanted} pods are up to date")
    return Obstacle("an old pod is stopping") if len(pods) > wanted else None


def is_stopping(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_ready(pod: Object) -> bool:
    """A pod that is stopping stays so for as long as it serves."""
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", ())}
    return conditions.get("Ready") == "True"


def pod_obstacle(api: ClusterApi, pod: Object) -> Obstacle:
    for container in pod["status"].get("containerStatuses", ()):
        state = container["state"]
        if state.get("waiting", {}).get("reason") in _PULL_FAILURES:
            return Obstacle(
                f"the cluster cannot pull {container['image']}: {state['waiting'].get('message')}. Name an "
                "image that it can with `kt install --base-image` or --image, and any --gateway-pull-secret.",
                lasting=True,
            )
        if "running" in state:
            return Obstacle(_STARTING)
        if ended := state.get("terminated") or container.get("lastState", {}).get("terminated"):
            why = f"it exited with {ended['exitCode']} ({ended.get('reason')}):\n{ended.get('message', '')}"
            return Obstacle(why.strip(), lasting=container["restartCount"] > 0)
    path = path_to("PersistentVolumeClaim", pod["metadata"]["namespace"], GATEWAY_NAME)
    claim = api.find(path) if mounts_claim(pod["spec"]) else None
    if claim and claim["status"].get("phase") == "Pending" and not claim["spec"].get("storageClassName"):
        return Obstacle(
            "its volume claim is unbound, and the cluster has no default storage class. Set one, or run "
            "`kt uninstall` and `kt install --storage-class NAME`."
        )
    for item in pod, claim:
        if item and (warning := _last_warning(api, item)):
            return Obstacle(warning)
    return Obstacle("its pod is being made")


def _last_warning(api: ClusterApi, item: Object) -> str | None:
    selector = f"type=Warning,involvedObject.uid={item['metadata']['uid']}"
    events = api.items("Event", item["metadata"]["namespace"], fieldSelector=selector)
    return str(events[-1]["message"]) if events else None
