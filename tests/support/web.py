"""HTTP and WebSocket clients for a deployed service or web app, on the default client's gateway."""

import asyncio
from urllib.parse import urlsplit

import httpx
from websockets.asyncio.client import connect

import aiokt as kt
from aiokt._client.client import default_client
from support.forwarding import forwarded_url


async def http_client(handle):
    """At the service's base URL; on a cluster, through the API server's proxy."""
    address = await default_client()._locator.locate(handle.namespace)
    return httpx.AsyncClient(
        base_url=f"{address.url}/{handle.namespace}/{handle.service_name}",
        headers={**address.headers, "X-Aiokt-Token": address.token},
        verify=address.tls or True,
        trust_env=False,
        timeout=120,
    )


class Web:
    @classmethod
    async def of(cls, handle):
        session = await default_client()._session()
        url = session.address.url
        if session.welcome["backend"] == "kubernetes":  # the API server's proxy rewrites requests and pages
            url = await asyncio.to_thread(forwarded_url, kt.config.install_namespace)
        return cls(url, session.address.token, handle)

    def __init__(self, url, token, handle):
        self.prefix = f"/{handle.namespace}/{handle.service_name}/http"
        self.url = url.rstrip("/") + self.prefix
        self.token = token
        self._headers = {"X-Aiokt-Token": token}

    def client(self):
        return httpx.AsyncClient(
            base_url=self.url,
            headers=self._headers,
            verify=False,
            trust_env=False,
            timeout=120,
        )

    def socket(self, path, **options):
        url = "ws" + self.url.removeprefix("http") + path
        return connect(url, additional_headers=self._headers, proxy=None, open_timeout=120, **options)

    async def raw(self, method, path, **headers):
        """A connection on which a request's head has been sent."""
        url = urlsplit(self.url)
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        writer.write(self.head(method, path, **headers))
        return reader, writer

    def head(self, method, path, **headers):
        url = urlsplit(self.url)
        fields = {"Host": url.netloc, **self._headers, **{k.replace("_", "-"): v for k, v in headers.items()}}
        lines = [f"{method} {url.path}{path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        return "\r\n".join(lines).encode()
