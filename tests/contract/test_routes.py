"""Routes by host and path prefix, and on a cluster each service's own name."""

import asyncio
import json
from urllib.parse import urlsplit

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

import aiokt as kt
from support.kube import until
from support.routed_targets import Clerk, double, mirror
from support.web import Web

pytestmark = pytest.mark.anyio

API, SHOP = "api.example.test", "shop.apps.example.test"


def at(*routes):
    return kt.Compute(cpus="10m").serving(routes=routes, drain_timeout=1)


@pytest.fixture(scope="module")
async def services(backend, request):
    if backend == "kubernetes":
        site = request.getfixturevalue("installation")
        hosts = "--host", API, "--host", "*.apps.example.test"
        await asyncio.to_thread(site.kt, "install", "-n", site.namespace, *hosts)
    return await asyncio.gather(
        kt.asgi(mirror).to_async(at(SHOP, f"{API}/v1")),
        kt.cls(Clerk).to_async(at(f"{API}/v1/clerk", "API.example.test/desk/")),
    )


@pytest.fixture(scope="module")
async def web(services):
    return await Web.of(services[0])


@pytest.fixture(scope="module")
async def ask(web):
    async with httpx.AsyncClient(
        base_url=web.url.removesuffix(web.prefix), trust_env=False, timeout=120
    ) as http:

        def ask(address, method="GET", token=web.token, **options):
            host, _, path = address.partition("/")
            headers = {"Host": host, "Authorization": f"Bearer {token}"}
            return http.request(method, f"/{path}", headers=headers, **options)

        async def is_known():  # one of several gateways hears of a deploy a moment after it
            return [(await ask(each)).is_success for each in (SHOP, f"{API}/desk")] == [True, True]

        await until(is_known)
        yield ask


@pytest.mark.parametrize(
    ("address", "root_path", "path"),
    [
        (f"{SHOP}/", "", "/"),
        (f"{SHOP.upper()}.:8443/a/b", "", "/a/b"),
        (f"{API}/v1", "/v1", "/v1/"),
        (f"{API}/v1/clerks", "/v1", "/v1/clerks"),
    ],
)
async def test_an_app_is_mounted_at_its_route(ask, web, address, root_path, path):
    response = await ask(address)
    assert (response.json()["root_path"], response.json()["path"]) == (root_path, path)
    assert web.token not in response.text


async def test_the_longest_prefix_wins_and_a_class_has_its_methods_below_it(ask):
    for prefix in "v1/clerk", "desk":
        assert (await ask(f"{API}/{prefix}/greet", "POST", json={"args": ["Ada"]})).json() == "hello Ada"
    assert (await ask(f"{API}/desk/health")).json()["status"] == "healthy"
    assert (await ask(f"{API}/desk/greet")).status_code == 405
    assert (await ask(f"{API}/desk/shout", "POST")).status_code == 404
    assert (await ask(f"{API}/v1x")).status_code == 404


async def test_a_route_needs_the_services_token(ask):
    assert (await ask(SHOP, token="wrong")).status_code == 401
    assert (await ask(f"{API}/desk/greet", "POST", token="wrong")).status_code == 401


async def test_a_whole_host_leaves_the_gateway_its_own_routes_and_takes_all_others(ask, services):
    assert "protocol" in (await ask(f"{SHOP}/health")).json()
    assert "aiokt_" in (await ask(f"{SHOP}/metrics")).text
    assert "<html" in (await ask(f"{SHOP}/_/dashboard")).text
    call = f"/{services[1].namespace}/{services[1].service_name}/Clerk/greet"
    assert (await ask(SHOP + call, "POST")).json()["path"] == call
    assert (await ask(f"gateway.example.test{call}", "POST")).json() == "hello you"


async def test_a_websocket_takes_a_route(ask, web):
    url = urlsplit(web.url)

    def socket(address):
        options = {"host": url.hostname, "port": url.port, "proxy": None, "open_timeout": 120}
        return connect(f"ws://{address}", additional_headers={"X-Aiokt-Token": web.token}, **options)

    async with socket(f"{API}/v1/chat") as chat:
        seen = json.loads(await chat.recv())
    assert (seen["scheme"], seen["root_path"], seen["path"]) == ("ws", "/v1", "/v1/chat")
    with pytest.raises(InvalidStatus, match="404"):
        await socket(f"{API}/desk/greet")


async def test_the_status_shows_the_routes(services, command):
    assert f"{API}/v1/clerk, {API}/desk\n" in await asyncio.to_thread(
        command, "status", services[1].service_name
    )


async def test_on_a_cluster_a_host_must_be_granted_and_then_leads_only_to_routes(ask, services, backend):
    by_name = await ask(f"{API}/{services[1].namespace}/{services[1].service_name}/Clerk/greet", "POST")
    assert by_name.status_code == (200 if backend == "local" else 404)
    if backend == "kubernetes":
        with pytest.raises(kt.AuthError, match=r"kt install -n .* --host other\.example\.test`"):
            await kt.fn(double).to_async(at("other.example.test"))


async def test_on_a_cluster_each_service_answers_at_its_name(services, web, client, backend):
    app, clerk = [(await client.status(each.service_name)).cluster_url for each in services]
    if backend == "local":
        assert app is clerk is None
        return
    assert [app, clerk] == [f"http://{each.service_name}.{each.namespace}" for each in services]
    fetch = services[1].fetch
    assert await fetch(f"{clerk}/greet", web.token, '{"args": ["Ada"]}') == (200, "hello Ada")
    assert (await fetch(f"{clerk}.svc/greet", "wrong", "{}"))[0] == 401
    for path in "/health", f"/{services[1].namespace}/{services[1].service_name}/Clerk/greet":
        assert (await fetch(app + path, web.token, "{}"))[1]["path"] == path
    status, refusal = await fetch(f"http://{services[0].service_name}/", web.token)
    assert status == 404 and "as <service>.<namespace>" in refusal["message"]


async def test_a_route_has_one_service_until_that_gives_it_up(ask, services, client):
    with pytest.raises(ValueError, match=f"{API}/desk is taken by the service {services[1].service_name}"):
        await kt.fn(double).to_async(at(f"{API}/desk"))
    await kt.cls(Clerk).to_async(at(f"{API}/v1/clerk"))
    remote = await kt.fn(double).to_async(at(f"{API}/desk"))

    async def answer():
        response = await ask(f"{API}/desk", "POST", json={"args": [21]})
        return response.json() if response.is_success else response.status_code

    async def becomes(expected):
        return await answer() == expected

    await until(lambda: becomes(42))
    with pytest.raises(ValueError, match="is taken"):
        await client.rollback(services[1].service_name)
    await remote.teardown()
    await client.rollback(services[1].service_name)
    await until(lambda: becomes(404))  # a class has no call at its prefix itself
    assert (await ask(f"{API}/desk/greet", "POST")).json() == "hello you"
