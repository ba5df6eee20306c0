"""HTTP and WebSocket clients for a deployed web app, at the address that the default client uses."""

import asyncio
from urllib.parse import urlsplit

import httpx
from websockets.asyncio.client import connect

from aiokt._client.client import default_client


class Web:
    @classmethod
    async def of(cls, handle):
        return cls((await default_client()._session()).address, handle)

    def __init__(self, address, handle):
        self.prefix = f"/{handle.namespace}/{handle.service_name}/http"
        self.url = address.url.rstrip("/") + self.prefix
        self.token = address.token
        self._address = address
        self._headers = {**address.headers, "X-Aiokt-Token": address.token}

    def client(self):
        return httpx.AsyncClient(
            base_url=self.url,
            headers=self._headers,
            verify=self._address.tls or False,
            trust_env=False,
            timeout=120,
        )

    def socket(self, path, **options):
        tls = {"ssl": self._address.tls} if self._address.tls else {}
        url = "ws" + self.url.removeprefix("http") + path
        return connect(url, additional_headers=self._headers, proxy=None, open_timeout=120, **tls, **options)

    async def raw(self, method, path, **headers):
        """A connection on which a request's head has been sent."""
        url = urlsplit(self.url)
        reader, writer = await asyncio.open_connection(url.hostname, url.port, ssl=self._address.tls)
        writer.write(self.head(method, path, **headers))
        return reader, writer

    def head(self, method, path, **headers):
        url = urlsplit(self.url)
        fields = {"Host": url.netloc, **self._headers, **{k.replace("_", "-"): v for k, v in headers.items()}}
        lines = [f"{method} {url.path}{path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        return "\r\n".join(lines).encode()
