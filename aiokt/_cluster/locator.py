"""Find the gateway with nothing but a kubeconfig: through the API server's proxy, or directly in a pod."""

import asyncio
import base64
import threading
import time
from dataclasses import dataclass, field

from aiokt._client.connection.address import Address
from aiokt._client.connection.locators import trusting
from aiokt._cluster.api import ClusterApi, Refused, path_to
from aiokt._cluster.kubeconfig import load_context
from aiokt._config import config
from aiokt.wire.errors import AuthError, Error, GatewayUnavailable, KubernetesCredentialsError
from aiokt.wire.schema.cluster import GATEWAY_NAME, GATEWAY_PORT, TOKEN_PREFIX
from aiokt.wire.transport.dial import Rejected

DEFAULT_TOKEN = TOKEN_PREFIX + "default"
USER_ROLE = "aiokt-user"
FORWARDED_PORT = 32380  # where `kt port-forward` listens
_PUBLIC_URL = f"http://127.0.0.1:{FORWARDED_PORT}"
_TRUSTED_FOR = 10.0  # seconds: the token may have been replaced, or TLS turned on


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


@dataclass(frozen=True)
class _Found:
    api: ClusterApi
    scheme: str
    token: str = field(repr=False)
    time: float


class ClusterLocator:
    """For the cluster that `kt.config` names when it is made."""

    def __init__(self) -> None:
        self._source = config.kubeconfig, config.kube_context
        self._install_namespace = config.install_namespace
        self._token, self._ca_file = config.token, config.ca_file
        self._lock = threading.Lock()
        self._api: ClusterApi | None = None
        self._found: dict[str, _Found] = {}

    async def locate(self, namespace: str, *, failed: Exception | None = None) -> Address:
        if isinstance(failed, Rejected) and failed.status == 403:
            raise lacking_right("reach the gateway through the API server's proxy", self._install_namespace)
        doubted = time.monotonic() - (0 if failed else _TRUSTED_FOR)
        return await asyncio.to_thread(self._locate, namespace, doubted)

    def _locate(self, namespace: str, doubted: float) -> Address:
        with self._lock:
            found = self._found.get(namespace)
            if found is None or found.time < doubted:
                found = self._found[namespace] = self._look_up(namespace)
        context, install_namespace = found.api.context, self._install_namespace
        if context.name is None:
            url = f"{found.scheme}://{GATEWAY_NAME}.{install_namespace}.svc:{GATEWAY_PORT}"
            tls = trusting(self._ca_file) if found.scheme == "https" else None
            return Address(url, found.token, url, tls=tls)
        credential = found.api.credentials.get()
        service = path_to("Service", install_namespace, f"{found.scheme}:{GATEWAY_NAME}:{found.scheme}")
        return Address(
            f"{context.server}{service}/proxy",
            found.token,
            _PUBLIC_URL,
            headers=credential.headers,
            tls=credential.tls,
            proxy=context.proxy or False,
            socket_options={"server_hostname": context.server_name} if credential.tls else {},
        )

    def _look_up(self, namespace: str) -> _Found:
        """These requests also renew a credential that the API server has stopped taking."""
        context = load_context(*self._source)  # logging in again may have rewritten the file
        if self._api is None or self._api.context != context:
            self._api = ClusterApi(context)
        if self._source[1] is None:  # `kubectl config use-context` must not move a running program
            self._source = self._source[0], context.name
        scheme = gateway_scheme(self._api, self._install_namespace)
        return _Found(
            self._api, scheme, self._token or namespace_token(self._api, namespace), time.monotonic()
        )
