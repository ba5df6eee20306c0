"""What a user reads from the cluster to find the gateway, and the errors when that is refused."""

import base64

from aiokt._cluster.api import ClusterApi, Refused, path_to
from aiokt.wire.errors import AuthError, Error, GatewayUnavailable, KubernetesCredentialsError
from aiokt.wire.schema.cluster import GATEWAY_NAME, TOKEN_PREFIX

DEFAULT_TOKEN = TOKEN_PREFIX + "default"
USER_ROLE = "aiokt-user"
FORWARDED_PORT = 32380  # where `kt port-forward` listens


def lacking_right(what: str, namespace: str) -> KubernetesCredentialsError:
    return KubernetesCredentialsError(
        f"the cluster does not let you {what}. Ask its administrator to run `kubectl create rolebinding NAME "
        f"--namespace {namespace} --role {USER_ROLE} --user YOU`.",
        status_code=403,
    )


def not_installed(api: ClusterApi, install_namespace: str) -> Error:
    return GatewayUnavailable(
        f"there is no aiokt gateway in the namespace {install_namespace!r} at {api.context.server}. "
        "Run `kt install`, or `kt connect --install-namespace NAME` if it is in another."
    )


def gateway_scheme(api: ClusterApi, install_namespace: str) -> str:
    """The name of the Service's port: "http" or "https"."""
    try:
        service = api.find(path_to("Service", install_namespace, GATEWAY_NAME))
    except Refused:
        raise lacking_right(f"see the gateway in {install_namespace!r}", install_namespace) from None
    if service is None:
        raise not_installed(api, install_namespace)
    return str(service["spec"]["ports"][0]["name"])


def namespace_token(api: ClusterApi, namespace: str) -> str:
    try:
        secret = api.find(path_to("Secret", namespace, DEFAULT_TOKEN))
    except Refused:
        raise lacking_right(f"read the Secret {DEFAULT_TOKEN} in {namespace!r}", namespace) from None
    if secret is None or "token" not in secret.get("data", ()):
        raise AuthError(
            f"the namespace {namespace!r} is not enrolled with aiokt, or has lost its token. Run "
            f"`kt install --namespace {namespace}`; if it was enrolled from printed manifests, "
            f"`kt connect --namespace {namespace}`."
        )
    return base64.b64decode(secret["data"]["token"]).decode().strip()
