"""A local gateway behind a real nginx that ends TLS."""

import asyncio
import contextlib
import ssl
import types
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.asyncio.client import connect

import aiokt as kt
from aiokt._client.client import default_client
from support.faults.machine import Machine
from support.nginx import NGINX, nginx_before
from support.proxied_app import site as app
from support.routed_targets import Clerk

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not NGINX, reason="needs nginx")]

HOST = "shop.example.test"
VISITOR = "127.0.0.2"  # nginx is at 127.0.0.1
FORGED = {
    "X-Forwarded-For": "203.0.113.9",
    "X-Forwarded-Host": "forged.example.test",
    "X-Forwarded-Prefix": "/forged",
    "Forwarded": "for=203.0.113.9;host=forged.example.test",
}


@pytest.fixture(scope="module")
async def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nginx")
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv("AIOKT_TRUSTED_PROXIES", "127.0.0.1")
        machine = await stack.enter_async_context(Machine.scratch())
        web, clerk = await asyncio.gather(
            kt.asgi(app).to_async(kt.Compute().serving(routes=HOST, auth=False)),
            kt.cls(Clerk).to_async(kt.Compute().serving(routes=f"{HOST}/clerk", auth=False)),
        )
        direct = f"http://{urlsplit(web.endpoint()).netloc}"
        port = stack.enter_context(nginx_before(direct, HOST, directory))
        tls = ssl.create_default_context(cafile=directory / "tls.crt")
        http = httpx.AsyncClient(
            base_url=f"https://127.0.0.1:{port}",
            headers={"Host": f"{HOST}:{port}"},
            transport=httpx.AsyncHTTPTransport(verify=tls, local_address=VISITOR),
            trust_env=False,
            timeout=120,
        )
        await stack.enter_async_context(http)
        yield types.SimpleNamespace(**locals())


async def test_an_app_sees_the_request_as_its_client_made_it(site):
    url = f"https://{HOST}:{site.port}/who/"
    assert (await site.http.get("/who")).headers["location"] == url
    for headers in {}, FORGED | {"X-Forwarded-Proto": "http"}:
        assert (await site.http.get("/who/", headers=headers)).json() == {"url": url, "client": VISITOR}


async def test_so_does_one_that_is_asked_by_its_name(site):
    path = f"{urlsplit(site.web.endpoint()).path}/who"
    response = await site.http.get(path, headers={"Host": "kt.example.test"})
    assert response.headers["location"] == f"https://kt.example.test{path}/"


async def test_no_one_else_is_believed(site):
    response = await site.http.get(f"{site.direct}/who/", headers=FORGED | {"X-Forwarded-Proto": "https"})
    assert response.json() == {"url": f"http://{HOST}:{site.port}/who/", "client": VISITOR}


async def test_a_proxy_may_rename_the_host_and_take_a_prefix_off(site):
    told = {"Forwarded": f'for="[2001:db8::7]:9";proto=https;host={HOST}', "X-Forwarded-Prefix": "/outer"}
    async with httpx.AsyncClient(base_url=site.direct, headers=told, trust_env=False, timeout=120) as proxy:
        assert (await proxy.get("/who/")).json() == {
            "url": f"https://{HOST}/outer/who/",
            "client": "2001:db8::7",
        }
        assert (await proxy.post("/clerk/greet")).json() == "hello you"


async def test_websockets_pass_for_an_app_and_for_the_python_client(site, monkeypatch):
    url = f"wss://{HOST}:{site.port}/chat"
    async with connect(url, host="127.0.0.1", ssl=site.tls, proxy=None, open_timeout=120) as chat:
        assert await chat.recv() == url
    monkeypatch.setenv("AIOKT_TOKEN", (await default_client()._session()).address.token)
    monkeypatch.setenv("AIOKT_API_URL", f"https://127.0.0.1:{site.port}")
    monkeypatch.setenv("AIOKT_CA_FILE", str(site.directory / "tls.crt"))
    async with kt.AsyncClient() as client:
        clerk = await kt.Cls.from_name_async(site.clerk.service_name, client=client)
        assert await clerk.greet("Ada") == "hello Ada"
        assert clerk.endpoint().startswith(f"https://127.0.0.1:{site.port}/")


async def test_events_come_as_they_are_made_and_a_quiet_stream_is_kept_alive(site):
    quiet, alive = asyncio.Barrier(4), ": keep-alive"

    async def read(method, path, **options):
        seen = []
        async with site.http.stream(method, path, **options) as response:
            async for line in response.aiter_lines():
                if line and line not in seen:
                    seen.append(line)
                    if line == alive:
                        await quiet.wait()
        return seen

    async with asyncio.TaskGroup() as tasks:
        own = tasks.create_task(read("GET", "/events"))
        generated = tasks.create_task(read("POST", "/clerk/drip"))
        slow_to_start = tasks.create_task(
            read("POST", "/clerk/drip", json={"args": [False]}, headers={"Accept": "text/event-stream"})
        )
        await quiet.wait()
        for path in "/release", "/clerk/release":
            (await site.http.post(path)).raise_for_status()
    assert own.result() == ["data: first", alive, "data: last"]
    assert generated.result() == ['data: "first"', alive, 'data: "last"']
    assert slow_to_start.result() == [alive, 'data: "last"']


async def test_routes_outlast_the_gateway(site):
    await site.machine.replace_gateway()
    assert (await site.http.get("/who/")).json()["client"] == VISITOR
    assert (await site.http.post("/clerk/greet")).json() == "hello you"
