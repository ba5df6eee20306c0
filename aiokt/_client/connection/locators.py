"""Which gateway the settings name, and how to reach one at a URL."""

import asyncio
import functools
import ipaddress
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from aiokt._client.connection.address import Address, Locator, trusting
from aiokt._config import config
from aiokt.wire.errors import AuthError

if TYPE_CHECKING:
    import ssl


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def locator_for(url: str | None = None, token: str | None = None) -> Locator:
    """Locators for the same gateway are equal."""
    if url is None or url.rstrip("/") == config.api_url:
        url = config.api_url
        token = token or (config.token if url else None)  # the configured token goes to no other gateway
    if url is not None:
        return _Direct(_http_url(url), token, config.ca_file)
    if config.backend == "kubernetes":
        cluster = (config.kubeconfig or os.environ.get("KUBECONFIG"), config.kube_context, config.ca_file)
        place = (*cluster, config.install_namespace)
        return _Deferred("ClusterLocator", (), token or config.token, place)
    return _Deferred("LocalLocator", (config.home,), token)


def is_local(locator: Locator) -> bool:
    return isinstance(locator, _Deferred) and locator.name == "LocalLocator"


def url_of(locator: Locator) -> str | None:
    return locator.url if isinstance(locator, _Direct) else None


async def is_not_running(locator: Locator) -> bool:
    """Whether this is a local gateway that any request would have to start."""
    if not (isinstance(locator, _Deferred) and is_local(locator)):
        return False
    from aiokt._client.connection.local import gateway_status

    return await asyncio.to_thread(gateway_status, *locator.arguments) is None


def _http_url(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in ("http", "https", "ws", "wss") or not urlsplit(url).hostname:
        raise ValueError(f"a gateway's url must look like https://gateway.example.com, not {url!r}")
    return f"{scheme.lower().replace('ws', 'http')}://{rest.rstrip('/')}"


@dataclass(frozen=True)
class _Direct:
    url: str
    token: str | None = field(repr=False)
    ca_file: str | None

    async def locate(
        self, namespace: str, *, failed: Exception | None = None, resuming: bool = False
    ) -> Address:
        if not self.token:
            raise AuthError(
                f"the gateway at {self.url} needs a token: set AIOKT_TOKEN (`kt token` prints one). "
                "A service has one unless its token_scope is None"
            )
        tls = await asyncio.to_thread(lambda: self._tls) if self.url.startswith("https") else None
        proxy = not is_loopback(self.url) and "KT_SERVICE_NAME" not in os.environ
        return Address(self.url, self.token, self.url, tls=tls, proxy=proxy)

    @functools.cached_property
    def _tls(self) -> "ssl.SSLContext":
        return trusting(self.ca_file)


@dataclass(frozen=True)
class _Deferred:
    """A backend's locator, imported off the loop when first needed."""

    name: Literal["ClusterLocator", "LocalLocator"]
    arguments: tuple[Path, ...]
    token: str | None = field(repr=False)
    place: tuple[str | None, ...] = ()  # what else tells two such gateways apart

    async def locate(
        self, namespace: str, *, failed: Exception | None = None, resuming: bool = False
    ) -> Address:
        locator = await asyncio.to_thread(lambda: self._locator)
        address = await locator.locate(namespace, failed=failed, resuming=resuming)
        return replace(address, token=self.token) if self.token else address

    @functools.cached_property
    def _locator(self) -> Locator:
        if self.name == "LocalLocator":
            from aiokt._client.connection.local import LocalLocator

            return LocalLocator(*self.arguments)
        from aiokt._client.connection.cluster import ClusterLocator

        return ClusterLocator()
