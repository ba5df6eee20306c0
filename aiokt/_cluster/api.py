"""A small blocking client for the API server."""

import itertools
import json
import ssl
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

from aiokt._cluster.credentials import Credential, Credentials
from aiokt._cluster.kubeconfig import KubeContext, load_context
from aiokt._config import config
from aiokt.wire.backoff import THROTTLED_TIMEOUT, pause_when_throttled
from aiokt.wire.errors import Error, GatewayUnavailable, KubernetesCredentialsError

if TYPE_CHECKING:
    import httpx

Object = dict[str, Any]

TIMEOUT = 20.0
_FIELD_MANAGER = "aiokt-install"
_JSON = "application/json"
_RBAC = "rbac.authorization.k8s.io/v1"
API_VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodDisruptionBudget": "policy/v1",
    **dict.fromkeys(("Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"), _RBAC),
}


class Refused(Error):
    """The API server's own answer, with its `status_code`."""


def path_to(kind: str, namespace: str | None = None, name: str | None = None) -> str:
    root = f"/apis/{API_VERSIONS[kind]}" if kind in API_VERSIONS else "/api/v1"
    within = f"/namespaces/{namespace}" if namespace else ""
    return f"{root}{within}/{kind.lower()}s" + (f"/{name}" if name else "")


def path_of(item: Object) -> str:
    return path_to(item["kind"], item["metadata"].get("namespace"), item["metadata"]["name"])


class ClusterApi:
    def __init__(self, context: KubeContext) -> None:
        self.context = context
        self.credentials = Credentials(context)

    @classmethod
    def configured(cls) -> "ClusterApi":
        return cls(load_context(config.kubeconfig, config.kube_context))

    def find(self, path: str) -> Object | None:
        try:
            return self.request("GET", path)
        except Refused as error:
            if error.status_code != 404:
                raise
            return None

    def items(self, kind: str, namespace: str, **query: str) -> list[Object]:
        return list(self.request("GET", f"{path_to(kind, namespace)}?{urlencode(query)}")["items"])

    def create(self, item: Object) -> Object:
        return self.request("POST", path_to(item["kind"], item["metadata"].get("namespace")), item)

    def apply(self, item: Object, *, dry_run: bool = False) -> Object:
        query = f"fieldManager={_FIELD_MANAGER}&force=true{'&dryRun=All' * dry_run}"
        return self.request("PATCH", f"{path_of(item)}?{query}", item, "application/apply-patch+yaml")

    def patch(self, path: str, changes: Object) -> Object:
        return self.request("PATCH", path, changes, "application/merge-patch+json")

    def log(self, pod: Object, **query: object) -> list[str]:
        """Its whole lines, or none if they cannot be had, since they only add detail."""
        path = path_to("Pod", pod["metadata"]["namespace"], pod["metadata"]["name"])
        status, content = self._exchange(self.credentials.get(), "GET", f"{path}/log?{urlencode(query)}")
        return content.decode(errors="replace").split("\n")[:-1] if status == 200 else []

    def delete(self, path: str) -> None:
        try:
            self.request("DELETE", path)
        except Refused as error:
            if error.status_code != 404:
                raise

    def request(self, method: str, path: str, body: Object | None = None, media: str = _JSON) -> Object:
        credential = self.credentials.get()
        status, content = self._exchange(credential, method, path, body, media)
        if status == 401:
            credential = self.credentials.get(credential.obtained)
            status, content = self._exchange(credential, method, path, body, media)
        if status == 401:
            raise KubernetesCredentialsError(
                f"{self.context.server} refuses the credentials of the context {self.context.name!r}. "
                "Log in to the cluster again, or choose another context with `kt connect --context NAME`."
            )
        if status == 429:
            raise GatewayUnavailable(
                "the cluster's API server is overloaded, and keeps answering 429. Try again later."
            )
        try:
            answer = dict(json.loads(content))
        except (ValueError, TypeError):
            answer = {"message": f"{self.context.server} answered {status}, and not as an API server does"}
            status = 502 if status < 400 else status
        if status >= 500:
            raise GatewayUnavailable(f"the cluster's API server is failing: {answer.get('message', status)}")
        if status >= 300:
            raise Refused(answer.get("message", f"HTTP {status}"), status_code=status)
        return answer

    def websocket(self, path: str) -> tuple[str, dict[str, Any]]:
        """The URL of a streaming subresource, and the options for websockets' `connect`."""
        credential = self.credentials.get()
        options: dict[str, Any] = {
            "additional_headers": credential.headers,
            "proxy": self.context.proxy,
            "subprotocols": ["v4.channel.k8s.io"],
            "compression": None,
            "max_size": None,
            "open_timeout": TIMEOUT,
            "ping_timeout": None,  # a busy stream holds up the pong
        }
        if credential.tls:
            options |= {"ssl": credential.tls, "server_hostname": self.context.server_name}
        return "ws" + self.context.server.removeprefix("http") + path, options

    def _exchange(
        self, credential: Credential, method: str, path: str, body: Object | None = None, media: str = _JSON
    ) -> tuple[int, bytes]:
        """A request that is answered with 429 was not acted on, so any can be repeated."""
        deadline = time.monotonic() + THROTTLED_TIMEOUT
        for failures in itertools.count(1):
            response = self._send(credential, method, path, body, media)
            pause = pause_when_throttled(failures, response.headers.get("Retry-After"))
            if response.status_code != 429 or time.monotonic() + pause > deadline:
                break
            time.sleep(pause)
        return response.status_code, response.content

    def _send(
        self, credential: Credential, method: str, path: str, body: Object | None, media: str
    ) -> "httpx.Response":
        import httpx  # slow to import, so not before a request, which is never made on a loop

        try:
            for url in filter(None, (self.context.server, self.context.proxy)):
                _ = urlsplit(url).port  # raises for one out of range, which httpx would wrap around
            request = httpx.Request(
                method,
                self.context.server + path,
                headers=credential.headers | {"Content-Type": media},
                content=json.dumps(body) if body else None,
                extensions={"timeout": httpx.Timeout(TIMEOUT).as_dict()},
            )
            # Not a Client, which logs each request and finds proxies and credentials of its own.
            with httpx.HTTPTransport(verify=credential.tls or False, proxy=self.context.proxy) as transport:
                response = transport.handle_request(request)
                response.read()
                return response
        except (httpx.RequestError, httpx.InvalidURL, ValueError) as error:
            if isinstance(error, httpx.RequestError) and not _is_about_the_certificate(error):
                raise GatewayUnavailable(
                    f"cannot reach the cluster's API server at {self.context.server}: {error}. "
                    "Check that the cluster is up, and your network or VPN."
                ) from None
            raise KubernetesCredentialsError(
                f"{self.context.server} is not the server that the context {self.context.name!r} describes: "
                f"{error}. Get a fresh kubeconfig for the cluster."
            ) from None


def _is_about_the_certificate(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None
