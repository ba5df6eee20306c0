"""Try a state Secret before any gateway gets it."""

import base64

from aiokt._cluster import manifests, one_off
from aiokt._cluster.api import ClusterApi, Object, path_to
from aiokt._cluster.plan import InstallPlan
from aiokt._cluster.rollout import Say, gateway_pods, is_stopping, shared_deployment
from aiokt.wire.errors import Error
from aiokt.wire.schema.rules import is_text

_NEEDED = "AIOKT_DATABASE_URL", "AIOKT_BUCKET_URL"


def version_of(api: ClusterApi, namespace: str, name: str) -> str:
    """It changes with the Secret's content, and tells nothing of that."""
    make = f"`kubectl create secret generic {name} --namespace {namespace} --from-env-file FILE`"
    secret = api.find(path_to("Secret", namespace, name))
    if secret is None:
        raise ValueError(f"there is no Secret {name!r} in the namespace {namespace!r}. Make it with {make}.")
    values = secret.get("data", {})
    if lacking := [key for key in _NEEDED if key not in values]:
        raise ValueError(
            f"the Secret {name!r} lacks {' and '.join(lacking)}. Each variable must be a key of its own, as "
            f"{make} makes them."
        )
    for key, value in values.items():
        if not is_text(base64.b64decode(value).decode(errors="surrogateescape")):
            raise ValueError(f"{key} in the Secret {name!r} is not UTF-8 text. Save it as that, not UTF-16.")
    return str(secret["metadata"]["resourceVersion"])


def check(api: ClusterApi, plan: InstallPlan, version: str, timeout: float, say: Say) -> str:
    """Gives the database's identity, unless it raises. Nothing that runs is changed."""
    home, running = plan.install_namespace, []
    if deployment := shared_deployment(api, home):
        running = manifests.names_of([pod for pod in gateway_pods(api, home) if not is_stopping(pod)])
        if (
            running
            and plan.state_identity
            and _keeps_pods(api, deployment, manifests.gateway(plan, version)[-1])
        ):
            return plan.state_identity
    say("Trying the database and the bucket from a pod")
    try:
        return one_off.prepare(api, plan, ["--running", *running], timeout, say)
    except Error as error:
        raise Error(
            f"trying the Secret {plan.gateway.state_secret!r} failed: {str(error).removesuffix('.')}. "
            "No gateway was changed."
        ) from None


def _keeps_pods(api: ClusterApi, deployment: Object, wanted: Object) -> bool:
    return bool(api.apply(wanted, dry_run=True)["spec"]["template"] == deployment["spec"]["template"])
