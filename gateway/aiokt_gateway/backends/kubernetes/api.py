"""Requests to the Kubernetes API server, in raw JSON, each with a deadline and a named failure."""

import asyncio
import itertools
import json
import os
import re
import ssl
import time
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any, Self

import aiohttp

from aiokt.wire.backoff import THROTTLED_TIMEOUT, backoff, pause_when_throttled
from aiokt.wire.errors import AuthError, Error, LimitExceeded, ResourceNotAvailableError, TransientError
from aiokt_gateway.backends.kubernetes.objects import Json

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REQUEST_TIMEOUT = 20.0
ATTEMPTS = 4
MANAGER = "aiokt"

# What a request may raise.
FAILURES = (Error, ValueError)

_TOKEN_SECONDS = 60.0  # the kubelet replaces the file well before its token expires
_LARGEST_EVENT = 2**21  # etcd holds objects of up to 1.5 MiB
_OVERLOADED = "The Kubernetes API server is overloaded, and keeps answering 429"
_APPLY = "application/apply-patch+yaml"
_UNSAFE_IN_YAML = re.compile("[\x7f-\uffff]")


class KubernetesApi:
    def __init__(self, server: str, account: Path) -> None:
        """`account` is a directory with a service account's `token` and the cluster's `ca.crt`."""
        tls = ssl.create_default_context(cafile=account / "ca.crt")
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # As kubectl does; Python 3.13 is stricter.
        self._server = server
        self._token_file = account / "token"
        self._reload()
        # It ignores HTTPS_PROXY, which is for the way out of the cluster.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0),  # Watches must not use up the connections.
            read_bufsize=_LARGEST_EVENT,
        )
        self._slots = asyncio.Semaphore(32)

    @classmethod
    def in_cluster(cls, account: Path = SERVICE_ACCOUNT) -> Self:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        return cls(f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}", account)

    def _reload(self) -> None:
        """The file is in memory, so this does not block."""
        self._token, self._read_at = self._token_file.read_text().strip(), time.monotonic()

    async def aclose(self) -> None:
        await self._session.close()

    async def get(self, path: str) -> Json | None:
        return await self._request("GET", path, absent=404)

    async def listing(self, path: str, **query: str) -> Json:
        return await self._request("GET", path, query=query) or {}

    async def items(self, path: str, **query: str) -> list[Json]:
        return (await self.listing(path, **query)).get("items") or []

    async def create(self, path: str, item: Json) -> Json | None:
        """Gives None if it exists already."""
        return await self._request("POST", path, item, {"fieldManager": MANAGER}, absent=409)

    async def replace(self, path: str, item: Json) -> Json:
        return await self._request("PUT", path, item, {"fieldManager": MANAGER}) or {}

    async def apply(self, path: str, item: Json) -> Json:
        query = {"fieldManager": MANAGER, "force": "true"}
        return await self._request("PATCH", path, item, query, content_type=_APPLY) or {}

    async def apply_if_unchanged(self, path: str, item: Json) -> Json | None:
        """Gives None if the object no longer has the `resourceVersion` that `item` names."""
        query = {"fieldManager": MANAGER, "force": "true"}
        return await self._request("PATCH", path, item, query, content_type=_APPLY, absent=409)

    async def replace_if_unchanged(self, path: str, item: Json) -> Json | None:
        """Gives None if the object no longer has the `resourceVersion` that `item` names."""
        return await self._request("PUT", path, item, {"fieldManager": MANAGER}, absent=409)

    async def patch(self, path: str, changes: Json) -> Json | None:
        """Gives None if there is no such object."""
        query = {"fieldManager": MANAGER}
        merge = "application/merge-patch+json"
        return await self._request("PATCH", path, changes, query, content_type=merge, absent=404)

    async def delete(self, path: str) -> None:
        await self._request("DELETE", path, query={"propagationPolicy": "Background"}, absent=404)

    async def rehearse(self, path: str, item: Json) -> list[str]:
        """Ask what creating `item` would meet. Raises the refusal, or gives the warnings."""
        warnings: list[str] = []
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        await self._request("POST", path, item, query, absent=409, warnings=warnings)
        return warnings

    async def watch(self, path: str, seconds: float, **query: str) -> AsyncGenerator[Json, None]:
        """The events of one watch. Raises if the server does not end it after `seconds`, as it is asked."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": f"{seconds:.0f}"}
        try:
            async with await self._send("GET", path, query, seconds * 1.25) as response:
                if not response.ok:
                    raise refusal(response.status, _message(await response.read()))
                async for line in response.content:
                    yield json.loads(line)
        except (aiohttp.ClientError, OSError) as error:
            raise _unreachable(error) from error

    async def _request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: dict[str, str] | None = None,
        *,
        content_type: str = "application/json",
        absent: int | None = None,
        warnings: list[str] | None = None,
    ) -> Json | None:
        """Every request of ours is safe to repeat. The status `absent` gives None."""

        async def attempt() -> Json | None:
            try:
                async with self._slots:
                    sending = self._send(method, path, query or {}, REQUEST_TIMEOUT, body, content_type)
                    async with await sending as response:
                        content = await response.read()
            except (aiohttp.ClientError, OSError) as error:
                raise _unreachable(error) from error
            if warnings is not None:
                warnings.extend(map(_warning_text, response.headers.getall("Warning", ())))
            if response.status == absent:
                return None
            if not response.ok:
                raise refusal(response.status, _message(content))
            return dict(json.loads(content))

        for failures in range(1, ATTEMPTS):
            try:
                return await attempt()
            except TransientError as error:
                if error.args == (_OVERLOADED,):  # that has had its tries
                    raise
            await asyncio.sleep(backoff(failures, 0.15, 3.0, factor=4.5))
        return await attempt()

    async def _send(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        timeout: float,
        body: Json | None = None,
        content_type: str = "application/json",
    ) -> aiohttp.ClientResponse:
        """While the server says that it is overloaded, this waits as long as it is asked to."""
        deadline = time.monotonic() + THROTTLED_TIMEOUT
        for failures in itertools.count(1):
            response = await self._send_once(method, path, query, timeout, body, content_type)
            pause = pause_when_throttled(failures, response.headers.get("Retry-After"))
            if response.status != 429:
                break
            response.release()
            if time.monotonic() + pause > deadline:
                raise TransientError(_OVERLOADED)
            await asyncio.sleep(pause)
        return response

    async def _send_once(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        timeout: float,
        body: Json | None,
        content_type: str,
    ) -> aiohttp.ClientResponse:
        if time.monotonic() - self._read_at > _TOKEN_SECONDS:
            self._reload()
        token = self._token
        response = await self._session.request(
            method,
            f"{self._server}{path}",
            params=query,
            data=None if body is None else _encode(body),
            headers={"Content-Type": content_type, "Authorization": f"Bearer {token}"},
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=5),
        )
        # Of many requests refused at once, only the first finds its token still in place.
        if response.status == 401 and token == self._token:
            self._reload()
        return response


def refusal(status: int, message: str) -> Exception:
    """Name the API server's answer for the person who deploys."""
    if "exceeded quota" in message or "failed quota" in message:
        return ResourceNotAvailableError(f"The namespace's quota does not allow this: {message}")
    if status == 403 and "cannot " in message and 'User "' in message:
        return AuthError(
            f"The cluster's RBAC refuses the gateway: {message}. Run `kt install` to restore its roles.",
            status_code=403,
        )
    if status == 403 or "denied" in message:
        return AuthError(f"The cluster's admission control refuses this: {message}", status_code=403)
    if status == 413:
        return LimitExceeded(f"This is too large for Kubernetes: {message}")
    if status in (401, 409, 410) or status >= 500:
        return TransientError(f"The Kubernetes API server answered {status}: {message}")
    return ValueError(f"Kubernetes rejects this: {message}")


def _unreachable(error: Exception) -> TransientError:
    return TransientError(f"The Kubernetes API server does not answer: {str(error) or 'timed out'}")


def _encode(body: Json) -> bytes:
    """JSON that also reads as YAML, which has no surrogate pairs and allows fewer raw characters."""
    text = json.dumps(body, ensure_ascii=False)
    return _UNSAFE_IN_YAML.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode()


def _message(content: bytes) -> str:
    try:
        status: Any = json.loads(content)
        return str(status["message"])
    except (ValueError, KeyError, TypeError):
        return content[:500].decode(errors="replace").strip()


def _warning_text(header: str) -> str:
    return header.removeprefix('299 - "').removesuffix('"').replace('\\"', '"')
