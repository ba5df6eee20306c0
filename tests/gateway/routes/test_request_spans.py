"""The spans of plain HTTP requests, as a collector gets them from a real gateway."""

import asyncio
import secrets
import signal

import httpx
import pytest

import aiokt as kt
from aiokt.wire.host.home import LocalHome
from support.otlp import receiving
from support.traced import Instrumented, traced_app
from support.web import Web, http_client

pytestmark = pytest.mark.anyio

CALLER = "cd" * 8


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
async def web(receiver):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIOKT_OTLP_ENDPOINT", receiver.endpoint.removesuffix("/v1/traces"))
        async with kt.testing.gateway():
            compute = kt.Compute().serving(routes=["shop.test/v1"])
            yield await Web.of(await kt.asgi(traced_app, name="shop").to_async(compute))


@pytest.fixture
async def http(web):
    async with web.client() as http:
        yield http


@pytest.fixture
def trace():
    return secrets.token_hex(16)


def under(trace, flags="01"):
    return {"traceparent": f"00-{trace}-{CALLER}-{flags}"}


async def spans_of(receiver, trace, count=1):
    return await asyncio.to_thread(receiver.trace, trace, count)


async def test_the_span_lies_between_the_callers_and_the_apps(web, http, receiver, trace):
    headers = under(trace) | {"tracestate": "a=b", "user-agent": "till", "x-request-id": "order-7"}
    reply = await http.get("/items/404?password=hunter2", headers=headers)
    (span,) = await spans_of(receiver, trace)
    assert reply.text == f"a=b 00-{trace}-{span.id}-01"
    assert (span.service, span.name, span.parent) == ("aiokt-gateway", "GET /default/shop/*", CALLER)
    assert span.start < span.end and not span.failed
    assert span.attributes == {
        "http.request.method": "GET",
        "http.route": "/default/shop/*",
        "http.response.status_code": 404,
        "url.scheme": "http",
        "url.path": "/default/shop/http/items/404",
        "network.protocol.version": "1.1",
        "client.address": "127.0.0.1",
        "server.address": "127.0.0.1",
        "server.port": httpx.URL(web.url).port,
        "user_agent.original": "till",
        "aiokt.namespace": "default",
        "aiokt.service": "shop",
        "aiokt.request_id": "order-7",
    }


@pytest.mark.parametrize("headers", [{}, {"traceparent": "nonsense", "tracestate": "a=b"}])
async def test_a_request_with_no_trace_begins_one(web, http, receiver, headers):
    url = httpx.URL(web.url).copy_with(path="/v1/items")
    reply = await http.request("PURGE", url, headers=headers | {"host": "shop.test"})
    _, trace, parent, _ = reply.text.split("-")
    (span,) = await spans_of(receiver, trace)
    assert (span.name, span.id, span.parent) == ("HTTP /v1/*", parent, "")
    assert (span.attributes["http.request.method"], span.attributes["server.address"]) == (
        "_OTHER",
        "shop.test",
    )


async def test_a_trace_that_is_not_sampled_passes_untouched(http, receiver, trace):
    assert (await http.get("/", headers=under(trace, "00"))).text == under(trace, "00")["traceparent"]
    await http.get("/201", headers=under(trace))
    assert [span.attributes["http.response.status_code"] for span in await spans_of(receiver, trace)] == [201]


async def test_refusals_failures_and_a_client_that_leaves(http, receiver, trace):
    await http.get("/refused", headers=under(trace) | {"x-aiokt-token": "wrong"})
    await http.get("/503", headers=under(trace))
    with pytest.raises(httpx.RemoteProtocolError):
        await http.get("/break", headers=under(trace))
    async with http.stream("GET", "/hang", headers=under(trace)):
        pass
    names = "http.response.status_code", "error.type", "aiokt.cancelled"
    spans = sorted(await spans_of(receiver, trace, 4), key=lambda span: span.start)
    assert [(span.failed, *map(span.attributes.get, names)) for span in spans] == [
        (False, 401, None, None),
        (True, 503, "503", None),
        (True, 200, "_OTHER", None),
        (False, 200, None, True),
    ]


async def test_a_small_calls_span_is_the_parent_of_the_workers_own(web, receiver, trace):
    own = await kt.cls(Instrumented).to_async(kt.Compute(), init_args={"endpoint": receiver.endpoint})
    async with await http_client(own) as http:
        reply = await http.post(own.endpoint("work"), json={}, headers=under(trace))
    gateways, workers = sorted(await spans_of(receiver, trace, 2), key=lambda span: span.service)
    assert (gateways.parent, workers.parent, workers.name) == (CALLER, gateways.id, "own work")
    assert gateways.attributes["aiokt.request_id"] == reply.headers["x-request-id"]
    await own.teardown()


async def test_spans_outlast_a_busy_collector_and_the_gateways_stop(http, receiver, trace):
    receiver.refusals.append(503)
    await http.get("/", headers=under(trace))
    await spans_of(receiver, trace)
    assert not receiver.refusals

    await http.get("/", headers=under(trace))
    gateway = LocalHome(kt.config.home).gateway().process
    gateway.signal(signal.SIGTERM)
    await gateway.exited()
    await spans_of(receiver, trace, 2)
