"""Requests to an API server that misbehaves, which needs no cluster."""

import asyncio
import contextlib
import subprocess
import sys
from types import SimpleNamespace

import pytest

from aiokt._cluster import api
from aiokt._cluster.api import ClusterApi
from aiokt._cluster.kubeconfig import KubeContext
from aiokt.wire.errors import GatewayUnavailable, KubernetesCredentialsError

pytestmark = pytest.mark.anyio


async def ask(answer, cluster=lambda address: {"server": address}):
    """The outcome of one request to a server that gives `answer`, each of a list or none, and what it saw."""
    heads = []

    async def serve(reader, writer):
        with contextlib.closing(writer):
            heads.append((await reader.readuntil(b"\r\n\r\n")).decode().lower())
            if answer is None:
                await reader.read()
            else:
                writer.write(answer.pop(0) if isinstance(answer, list) else answer)

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        client = ClusterApi(KubeContext("test", cluster(address), {"token": "t"}))
        return await asyncio.to_thread(client.request, "GET", "/version?a=b%3Dc"), heads


async def test_a_request_keeps_the_servers_path_and_goes_to_loopback_directly(monkeypatch, caplog):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    caplog.set_level("INFO")
    found, [head] = await ask(b'HTTP/1.1 200 OK\r\n\r\n{"a": 1}', lambda at: {"server": f"{at}/k8s/one"})
    assert found == {"a": 1} and not caplog.records
    assert head.startswith("get /k8s/one/version?a=b%3dc ") and "authorization: bearer t\r\n" in head


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"", "cannot reach the cluster's API server"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{", "cannot reach the cluster's API server"),
        (b"HTTP/1.1 302 Found\r\nLocation: /login\r\n\r\n", "answered 302, and not as an API server does"),
    ],
)
async def test_a_bad_answer_is_explained(answer, message):
    with pytest.raises(GatewayUnavailable, match=message):
        await ask(answer)


async def test_a_silent_server_is_given_up_on(monkeypatch):
    monkeypatch.setattr(api, "TIMEOUT", 0.05)
    with pytest.raises(GatewayUnavailable, match="timed out"):
        await ask(None)


async def test_a_proxy_that_refuses():
    with pytest.raises(GatewayUnavailable, match="407"):
        await ask(b"HTTP/1.1 407 Who\r\n\r\n", lambda at: {"server": "cluster.invalid", "proxy-url": at})


@pytest.mark.parametrize("server", ["https://127.0.0.1:port", "https://127.0.0.1:99999", "https://[::1"])
async def test_a_bad_address(server):
    with pytest.raises(KubernetesCredentialsError, match="Get a fresh kubeconfig"):
        await ask(b"", lambda _: {"server": server})


def test_httpx_waits_for_the_first_request():
    program = "import sys, aiokt._cluster.api; print('httpx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"


THROTTLED = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: %s\r\n\r\nToo many requests"


async def test_a_429_is_waited_out_for_as_long_as_it_says(monkeypatch):
    monkeypatch.setattr(api, "time", SimpleNamespace(monotonic=lambda: 0, sleep=(pauses := []).append))
    found, _ = await ask([THROTTLED % b"7", THROTTLED % b"soon", b'HTTP/1.1 200 OK\r\n\r\n{"a": 1}'])
    assert found == {"a": 1} and [int(pause) for pause in pauses] == [7, 0]
    with pytest.raises(GatewayUnavailable, match="overloaded"):
        await ask(THROTTLED % b"3600")
    assert len(pauses) == 2
