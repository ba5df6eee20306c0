"""Take an installation from its volume to a shared state.

1. The plan is stored, so that a plain `kt install` goes on with it.
2. The lone gateway stops, and a pod copies its volume, in place of whatever an earlier try copied.
3. The Deployment is changed, unless someone has started the lone gateway meanwhile.

Until that one write the volume is the truth and the lone gateway may run again. After it, it never may.
"""

import contextlib
from dataclasses import replace

from aiokt._cluster import manifests, one_off
from aiokt._cluster.api import ClusterApi, Object, path_of, path_to
from aiokt._cluster.plan import InstallPlan, installed_plan
from aiokt._cluster.rollout import Obstacle, Say, gateway_pods, shared_deployment, wait_out
from aiokt.wire.errors import Error
from aiokt.wire.schema.cluster import GATEWAY_NAME

WAYS_ON = "`kt install` finishes the move, and `kt install --gateways 1 --state-secret ''` calls it off."
_RETIRED = "aiokt.dev/retired"  # on the claim, for when the Deployment is not there to tell


def is_on_volume(api: ClusterApi, install_namespace: str) -> bool:
    """Whether a volume holds the installation's jobs."""
    claim = _claim(api, install_namespace)
    return bool(claim and not _is_retired(claim) and not shared_deployment(api, install_namespace))


def refuse_going_back(api: ClusterApi, install_namespace: str) -> None:
    before, claim = installed_plan(api, install_namespace), _claim(api, install_namespace)
    has_left = _is_retired(claim) if claim else before and before.gateway.state_secret
    if has_left or shared_deployment(api, install_namespace):
        raise ValueError(
            "gateways that share their state cannot go back to a volume. Keep --state-secret, which also "
            "works with --gateways 1, or run `kt backup FILE`, `kt uninstall`, `kt install` and "
            "`kt restore FILE`."
        )


def copy_volume(api: ClusterApi, plan: InstallPlan, timeout: float, say: Say) -> Object:
    """Steps 1 and 2. Gives the metadata that makes step 3 conditional."""
    home, before = plan.install_namespace, installed_plan(api, plan.install_namespace)
    api.apply(manifests.configuration(replace(plan, version=(before or plan).version)))
    say("Stopping the gateway to move its state. If this is interrupted, run `kt install` again")
    stopped = _scale(api, home, 0)
    try:
        wait_out(lambda: _lone_gateway(api, home), "the move's pod", timeout, say)
        if (claim := _claim(api, home)) and claim["status"].get("phase") != "Pending":  # or it never ran
            one_off.prepare(api, plan, [], timeout, say, move=True)
    except Error as error:
        restarted = ""
        with contextlib.suppress(Error):
            if (current := _if_untouched(api, home, stopped)) and _scale(api, home, 1, current):
                restarted = " The gateway is starting again as it was."
        cause = str(error).removesuffix(".")
        raise Error(f"the move failed: {cause}. Nothing is lost.{restarted} {WAYS_ON}") from None
    if stopped is None:
        return {}
    if (current := _if_untouched(api, home, stopped)) is None:
        raise Error(f"someone changed the gateway's Deployment during the move. {WAYS_ON}")
    return current


def retire_volume(api: ClusterApi, install_namespace: str, say: Say) -> None:
    if (claim := _claim(api, install_namespace)) is None:
        return
    if not _is_retired(claim):
        api.patch(path_of(claim), {"metadata": {"annotations": {_RETIRED: "true"}}})
    say(
        "The old volume is no longer used. Delete it with "
        f"`kubectl delete pvc {GATEWAY_NAME} --namespace {install_namespace}`"
    )


def _claim(api: ClusterApi, namespace: str) -> Object | None:
    return api.find(path_to("PersistentVolumeClaim", namespace, GATEWAY_NAME))


def _is_retired(claim: Object) -> bool:
    return _RETIRED in claim["metadata"].get("annotations", ())


def _lone_gateway(api: ClusterApi, namespace: str) -> Obstacle | None:
    return Obstacle("the gateway is stopping") if gateway_pods(api, namespace) else None


def _scale(api: ClusterApi, namespace: str, replicas: int, metadata: Object | None = None) -> Object | None:
    path = path_to("Deployment", namespace, GATEWAY_NAME)
    return api.find(path) and api.patch(path, {"metadata": metadata or {}, "spec": {"replicas": replicas}})


def _if_untouched(api: ClusterApi, namespace: str, stopped: Object | None) -> Object | None:
    """Metadata with which a write holds only if the Deployment is still as we left it."""
    now = api.find(path_to("Deployment", namespace, GATEWAY_NAME))
    if stopped and now and now["metadata"]["generation"] == stopped["metadata"]["generation"]:
        return {"resourceVersion": now["metadata"]["resourceVersion"]}
    return None
