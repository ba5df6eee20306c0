"""Run `aiokt_gateway.prepare` in the cluster, which is often the only place that reaches the database."""

import contextlib
import secrets
import time

from aiokt._cluster import gateway_pod, manifests
from aiokt._cluster.api import ClusterApi, Object, Refused, path_of, path_to
from aiokt._cluster.plan import InstallPlan
from aiokt._cluster.rollout import Obstacle, Say, pod_obstacle, wait_out
from aiokt.wire.errors import Error
from aiokt.wire.schema.cluster import KIND_LABEL

_KIND = "preparation"  # not a gateway's, or the Service would send it calls


def prepare(
    api: ClusterApi, plan: InstallPlan, arguments: list[str], timeout: float, say: Say, *, move: bool = False
) -> str:
    """Gives the database's identity. `timeout` is for the pod to start, since a move takes what it takes."""
    home, sources = plan.install_namespace, manifests.sources(plan)
    if plan.state_identity:
        arguments = ["--identity", plan.state_identity, *arguments]
    for item in manifests.account(home), *sources:
        api.apply(item)
    spec = gateway_pod.preparation(plan.gateway, manifests.names_of(sources), arguments, move=move)
    name = f"aiokt-{'move' if move else 'check'}-{secrets.token_hex(3)}"
    pod = manifests.manifest("Pod", home, name, {KIND_LABEL: _KIND}, spec=spec)
    try:
        api.create(pod)
    except Refused as error:
        raise Error(f"the cluster refuses the pod {name}: {error}") from None
    try:
        wait_out(lambda: _before_start(api, pod), f"the pod {name}", timeout, say)
        return _outcome(api, pod, say)
    finally:
        with contextlib.suppress(Error):  # the next `kt install` removes it
            api.delete(path_of(pod))


def remove_leftovers(api: ClusterApi, install_namespace: str) -> None:
    pods = api.items("Pod", install_namespace, labelSelector=f"{KIND_LABEL}={_KIND}")
    for name in manifests.names_of(pods):
        api.delete(path_to("Pod", install_namespace, name))


def _before_start(api: ClusterApi, created: Object) -> Obstacle | None:
    pod = _current(api, created)
    return None if _state(pod).keys() & {"running", "terminated"} else pod_obstacle(api, pod)


def _outcome(api: ClusterApi, created: Object, say: Say) -> str:
    said = 0
    while True:
        ended = _state(_current(api, created)).get("terminated")
        if ended and ended["exitCode"]:
            how = f"its pod exited with {ended['exitCode']} ({ended.get('reason')})"
            text = ended.get("message", "").strip().removesuffix(".")
            raise Error(text if text and ended["exitCode"] == 1 else f"{how}: {text}".removesuffix(": "))
        lines = api.log(created, container=gateway_pod.CONTAINER)
        for line in lines[said:]:
            say(line)
        said = max(said, len(lines))
        if ended:
            return str(ended["message"])
        time.sleep(0.5)


def _current(api: ClusterApi, created: Object) -> Object:
    pod = api.find(path_of(created))
    if pod is None or "deletionTimestamp" in pod["metadata"]:
        raise Error(f"the pod {created['metadata']['name']} was deleted")
    if pod["status"].get("phase") == "Failed" and "terminated" not in _state(pod):
        raise Error(f"the pod {created['metadata']['name']} failed: {pod['status'].get('message')}")
    return pod


def _state(pod: Object) -> Object:
    """Of our container, since one that a service mesh adds may never end."""
    states = {each["name"]: each["state"] for each in pod["status"].get("containerStatuses", ())}
    return dict(states.get(gateway_pod.CONTAINER, {}))
