"""Find the gateway with nothing but a kubeconfig: through the API server's proxy, or directly in a pod."""

import asyncio
import threading
import time
from dataclasses import dataclass, field

from aiokt._client.connection.address import Address, trusting
from aiokt._cluster.api import ClusterApi, path_to
from aiokt._cluster.kubeconfig import load_context
from aiokt._cluster.lookups import FORWARDED_PORT, gateway_scheme, lacking_right, namespace_token
from aiokt._config import config
from aiokt.wire.schema.cluster import GATEWAY_NAME, GATEWAY_PORT
from aiokt.wire.transport.dial import Rejected

_PUBLIC_URL = f"http://127.0.0.1:{FORWARDED_PORT}"
_TRUSTED_FOR = 10.0  # seconds: the token may have been replaced, or TLS turned on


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

    async def locate(
        self, namespace: str, *, failed: Exception | None = None, resuming: bool = False
    ) -> Address:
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
