"""Make a cluster match a plan, and undo that. Every step can be repeated."""

import base64
import contextlib
import re
import secrets
from collections.abc import Iterator
from dataclasses import replace

from aiokt._cluster import manifests, move, one_off, state_secret
from aiokt._cluster.api import ClusterApi, Refused, path_of, path_to
from aiokt._cluster.gateway_pod import mounted_sources
from aiokt._cluster.lookups import DEFAULT_TOKEN
from aiokt._cluster.plan import InstallPlan, installed_plan
from aiokt._cluster.rollout import Say, gateway_pods, is_ready
from aiokt.wire.errors import KubernetesCredentialsError
from aiokt.wire.schema import cluster
from aiokt.wire.schema.cluster import GATEWAY_NAME, KIND_LABEL

_OWN_KINDS = [
    "Deployment",
    "Service",
    "PodDisruptionBudget",
    "PersistentVolumeClaim",
    "RoleBinding",
    "Role",
    "ServiceAccount",
    "ConfigMap",
]


def install(api: ClusterApi, plan: InstallPlan, say: Say, timeout: float = 600) -> None:
    """`timeout` is for each wait on the way. The gateways may still be starting at the end."""
    home, secret = plan.install_namespace, plan.gateway.state_secret
    with as_administrator():
        if not secret:
            move.refuse_going_back(api, home)
        plan.validate()
        _require_what_is_named(api, plan)
        version = state_secret.version_of(api, home, secret) if secret else None
        one_off.remove_leftovers(api, home)
        if version:
            plan = replace(plan, state_identity=state_secret.check(api, plan, version, timeout, say))
        _enrol(api, plan, say)
        *others, deployment = manifests.gateway(plan, version)
        if secret and move.is_on_volume(api, home):
            deployment["metadata"] |= move.copy_volume(api, plan, timeout, say)
        for item in *others, deployment:
            api.apply(item)
        if secret:
            move.retire_volume(api, home, say)
        # A pod that has been crashing waits minutes between tries, and its cause may just have been mended.
        for pod in api.items("Pod", home, labelSelector=manifests.GATEWAY_SELECTOR):
            if not is_ready(pod) and any(
                c["restartCount"] for c in pod["status"].get("containerStatuses", ())
            ):
                api.delete(path_to("Pod", home, pod["metadata"]["name"]))


def _require_what_is_named(api: ClusterApi, plan: InstallPlan) -> None:
    home = plan.install_namespace
    if plan.gateway.tls_secret:
        _require_certificate(api, home, plan.gateway.tls_secret)
    name = plan.gateway.priority_class
    if name and _is_missing(api, f"/apis/scheduling.k8s.io/v1/priorityclasses/{name}"):
        raise ValueError(f"there is no PriorityClass {name!r}. `kubectl get priorityclasses` lists them.")
    for namespace in home, *plan.namespaces:  # another gateway's services could take this one's rights
        if (owner := enrolled_with(api, namespace)) not in (None, home):
            raise ValueError(
                f"the namespace {namespace!r} is enrolled with the gateway in {owner!r}. Use that one with "
                f"`kt connect --install-namespace {owner}`, or uninstall it first."
            )


def _enrol(api: ClusterApi, plan: InstallPlan, say: Say) -> None:
    home = plan.install_namespace
    for item in manifests.own_namespace(home), *(_plain_namespace(name) for name in plan.namespaces):
        if _is_missing(api, path_of(item)):
            api.create(item)
            say(f"Created the namespace {item['metadata']['name']}")
    for namespace, defaults in plan.namespaces.items():
        for item in manifests.enrolment(home, namespace, defaults):
            api.apply(item)
        _ensure_token(api, namespace)
    try:
        for item in manifests.cluster_rights(home):
            api.apply(item)
    except Refused:
        say("You may not make a ClusterRole, so the gateway will not see nodes' labels or storage classes")


def remove_unused_sources(api: ClusterApi, home: str) -> None:
    """A gateway whose source had gone could not start its container again."""
    stored = manifests.names_of(api.items("ConfigMap", home, labelSelector=manifests.SOURCE_SELECTOR))
    users = gateway_pods(api, home)
    if deployment := api.find(path_to("Deployment", home, GATEWAY_NAME)):
        users.append(deployment["spec"]["template"])
    for name in set(stored).difference(*(mounted_sources(user["spec"]) for user in users)):
        api.delete(path_to("ConfigMap", home, name))


def enrolled_with(api: ClusterApi, namespace: str) -> str | None:
    """The install namespace of the gateway that has rights in `namespace`."""
    with as_administrator():
        binding = api.find(path_to("RoleBinding", namespace, GATEWAY_NAME))
    return str(binding["subjects"][0]["namespace"]) if binding else None


def _ensure_token(api: ClusterApi, namespace: str) -> None:
    if api.find(path_to("Secret", namespace, DEFAULT_TOKEN)) is not None:
        return
    values = {"token": secrets.token_urlsafe(32), "scope": "deploy"}
    labels = {KIND_LABEL: cluster.TOKEN_KIND}
    try:
        api.create(manifests.manifest("Secret", namespace, DEFAULT_TOKEN, labels, stringData=values))
    except Refused as error:
        if error.status_code != 409:  # someone else was quicker
            raise


def ensure_token_if_enrolled(api: ClusterApi, install_namespace: str, namespace: str) -> bool:
    """Printed manifests hold no token, so the first administrator to connect makes it."""
    try:
        plan = installed_plan(api, install_namespace)
        if plan is None or namespace not in plan.namespaces:
            return False
        _ensure_token(api, namespace)
    except Refused:
        return False
    return True


def withdraw(api: ClusterApi, plan: InstallPlan, namespaces: list[str]) -> None:
    """Remove these namespaces' services, tokens and enrolment. Users' secrets and volumes stay."""
    home = plan.install_namespace
    remaining = {name: each for name, each in plan.namespaces.items() if name not in namespaces}
    kinds = cluster.RECORD_KIND, cluster.CREDENTIAL_KIND, cluster.TOKEN_KIND
    with as_administrator():
        for namespace in namespaces:
            if enrolled_with(api, namespace) not in (None, home):
                continue
            # The gateway's rights go first, so that it cannot put anything back. Records own the rest.
            for item in manifests.enrolment(home, namespace):
                api.delete(path_of(item))
            _delete_all(api, "Secret", namespace, f"{KIND_LABEL} in ({','.join(kinds)})")
        api.apply(manifests.configuration(replace(plan, namespaces=remaining)))


def uninstall(api: ClusterApi, plan: InstallPlan) -> None:
    home = plan.install_namespace
    withdraw(api, plan, list(plan.namespaces))
    with contextlib.suppress(Refused):  # whoever may not delete them could not make them
        for item in manifests.cluster_rights(home):
            api.delete(path_of(item))
    with as_administrator():
        one_off.remove_leftovers(api, home)
        for kind in _OWN_KINDS:
            _delete_all(api, kind, home, f"{KIND_LABEL} in (gateway,source)")


def _delete_all(api: ClusterApi, kind: str, namespace: str, selector: str) -> None:
    for item in api.items(kind, namespace, labelSelector=selector):
        api.delete(path_to(kind, namespace, item["metadata"]["name"]))


def _plain_namespace(name: str) -> dict[str, object]:
    return manifests.manifest("Namespace", None, name, {})


def _is_missing(api: ClusterApi, path: str) -> bool:
    try:
        return api.find(path) is None
    except Refused:  # the administrator of a namespace need not be able to see it
        return False


def _require_certificate(api: ClusterApi, namespace: str, name: str) -> None:
    secret = api.find(path_to("Secret", namespace, name))
    if secret is None or not {"tls.crt", "tls.key"} <= secret.get("data", {}).keys():
        raise ValueError(
            f"there is no Secret {name!r} with tls.crt and tls.key in {namespace!r}. Make it with "
            f"`kubectl create secret tls {name} --namespace {namespace} --cert FILE --key FILE`."
        )
    leaf = re.search(rb"BEGIN CERTIFICATE-+([^-]+)", base64.b64decode(secret["data"]["tls.crt"]))
    encoded = base64.b64decode(leaf[1]) if leaf else b""  # DER holds names as they are written
    if not any(f"{host}.{namespace}.svc".encode() in encoded for host in (GATEWAY_NAME, "*")):
        raise ValueError(
            f"the certificate in {name!r} must also be for {GATEWAY_NAME}.{namespace}.svc, where services "
            "find the gateway. With a public certificate, end TLS at an Ingress instead."
        )


@contextlib.contextmanager
def as_administrator() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.status_code != 403:
            raise
        raise KubernetesCredentialsError(
            f"{error}. This takes an administrator of the namespaces; `kt install --print` writes the "
            "manifests for one to apply.",
            status_code=403,
        ) from None
