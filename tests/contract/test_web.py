"""The reverse proxy, to an ASGI app in the worker and to the same app behind a command's port."""

import asyncio
import hashlib
import json
import random
import sys
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

import aiokt as kt
from support import web_apps
from support.web import Web

pytestmark = pytest.mark.anyio

UVICORN = f"exec {sys.executable} -m uvicorn support.web_apps:site --port $PORT --no-proxy-headers"


@pytest.fixture(scope="module")
async def calculator(backend):
    return await kt.cls(web_apps.Calculator).to_async(kt.Compute(cpus="10m"))


@pytest.fixture(scope="module", params=["asgi", "command"])
def hosted(request, backend):
    if request.param == "command" and backend != "local":
        pytest.skip("a stock pod has no uvicorn")
    return request.param


@pytest.fixture(scope="module")
async def web(hosted, calculator, free_tcp_port_factory):
    if hosted == "asgi":
        app = kt.asgi(web_apps.site)
    else:
        tests = Path(__file__).parents[1]
        app = kt.App(["sh", "-c", UVICORN], "behind-a-port", free_tcp_port_factory(), directory=tests)
    compute = kt.Compute(cpus="10m", env_vars={"CALCULATOR": calculator.service_name})
    return await Web.of(await app.to_async(compute, stream_logs=False))


@pytest.fixture(scope="module")
async def http(web):
    async with web.client() as client:
        yield client


def values(seen, name):
    return [value for found, value in seen["headers"] if found == name]


async def test_a_request_and_its_response_keep_their_shape(web, http, hosted):
    headers = [
        ("X-Many", "1"),
        ("X-Many", "2"),
        ("X-Request-ID", "mine"),
        ("Cookie", "a=1; b=2"),
    ]
    response = await http.put("/some/where?a=1&a=%20", headers=headers, content=b"body")
    seen = response.json()
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert len(response.headers.get_list("date")) == 1
    assert "x-hop" not in response.headers
    assert (seen["method"], seen["query_string"], seen["greeting"]) == ("PUT", "a=1&a=%20", "hello")
    assert seen["sha256"] == hashlib.sha256(b"body").hexdigest()
    assert (values(seen, "x-many"), values(seen, "cookie")) == (["1", "2"], ["a=1; b=2"])
    assert values(seen, "x-forwarded-prefix") == [web.prefix]
    assert web.token not in response.text
    expected = (
        (web.prefix, f"{web.prefix}/some/where", "mine") if hosted == "asgi" else ("", "/some/where", None)
    )
    assert (seen["root_path"], seen["path"], seen["request_id"]) == expected


async def test_encoded_paths_survive_and_forwarding_headers_are_right(web, http):
    headers = {
        "Connection": "X-Private",
        "X-Private": "1",
        "Keep-Alive": "timeout=5",
        "X-Forwarded-For": "192.0.2.7",
        "X-Forwarded-Proto": "gopher",
        "Host": "example.test",
    }
    seen = (await http.get("/a%2Fb/%C3%A9//c%25", headers=headers)).json()
    assert seen["raw_path"] == seen["root_path"] + "/a%2Fb/%C3%A9//c%25"
    assert seen["path"] == seen["root_path"] + "/a/b/é//c%"
    assert not values(seen, "x-private") + values(seen, "keep-alive") + values(seen, "connection")
    assert values(seen, "x-forwarded-for") == ["192.0.2.7, 127.0.0.1"]
    assert values(seen, "x-forwarded-proto") == ["http"]
    assert values(seen, "x-forwarded-host") == values(seen, "host") == ["example.test"]
    assert (await http.get(web.url)).json()["path"] == seen["root_path"] + "/"


async def test_authorization_reaches_the_app_only_if_it_is_not_ours(web, http):
    seen = (await http.get("/", headers={"Authorization": "Bearer the-apps-own"})).json()
    assert values(seen, "authorization") == ["Bearer the-apps-own"]
    async with httpx.AsyncClient(trust_env=False, verify=False) as bare:
        assert (await bare.get(web.url)).status_code == 401
        seen = (await bare.get(web.url, headers={"Authorization": f"Bearer {web.token}"})).json()
    assert not values(seen, "authorization")


async def test_too_many_headers_are_refused(http):
    assert (await http.get("/", headers={"X-Big": "x" * 40_000})).status_code == 431


@pytest.mark.parametrize("size", [0, 30_000, 9_000_000])
async def test_bodies_arrive_whole_with_a_length_or_in_chunks(http, size):
    body = random.Random(size).randbytes(size)

    async def chunks():
        yield body[:10]
        yield body[10:]

    for content in body, chunks():
        assert (await http.post("/", content=content)).json()["sha256"] == hashlib.sha256(body).hexdigest()


async def test_bodies_stream_both_ways_at_once(web):
    reader, writer = await web.raw("POST", "/echo", Transfer_Encoding="chunked")
    for word in b"one", b"two":
        writer.write(b"3\r\n%b\r\n" % word)
        await reader.readuntil(word)
    writer.write(b"0\r\n\r\n")
    await reader.readuntil(b"0\r\n\r\n")
    writer.close()


async def test_events_pass_as_they_are_sent(http):
    async with http.stream("GET", "/events") as response:
        assert response.headers["content-type"] == "text/event-stream"
        await http.get("/flag?name=first-event")
        assert await anext(response.aiter_lines()) == "data: 1"
    await http.get("/until?name=events-cancelled")


@pytest.fixture
def capacity(backend):
    """The MiB that can be on their way. Nearly all are in socket buffers, which Linux grows as it sees fit.

    On a cluster, connections join this test, its forwarder, a relay, the API server, the kubelet, the
    container runtime and the gateway. That connects to the pod, but sends there only what has credit.
    """
    limits = [Path(f"/proc/sys/net/ipv4/tcp_{way}mem") for way in "rw"]
    each = sum(int(path.read_text().split()[-1]) >> 20 if path.exists() else 16 for path in limits)
    return (1 if backend == "local" else 6) * each + 16


async def until_held_back(progress, capacity):
    """An endless sender must come to a stand, and stay there while 100 other requests are answered."""
    seen = []
    while len(seen) < 100 or seen[-100] != seen[-1]:
        seen.append(await progress())
        assert seen[-1] <= capacity
    return seen[-1]


async def test_a_slow_reader_holds_back_its_own_response_and_no_other(http, capacity):
    async def made(query=""):
        return (await http.get(f"/flooded{query}")).json()

    async with http.stream("GET", "/flood") as response:
        held_at = await until_held_back(made, capacity)
        pieces, size = response.aiter_raw(), 0
        while size <= (held_at + 2) * 2**20:  # it goes on once it is read
            size += len(await anext(pieces))
        await made("?enough=1")
        assert size + sum([len(piece) async for piece in pieces]) == await made() * 2**20


async def test_an_upload_that_is_stalled_or_unread_holds_up_no_one(web, http, capacity):
    _, stalled = await web.raw("POST", "/", Content_Length=10**6)
    stalled.write(b"a start")
    _, unread = await web.raw("POST", "/until?name=read-it", Content_Length=2**40)
    megabytes = 0

    async def upload():
        nonlocal megabytes
        while megabytes <= capacity:
            unread.write(web_apps.MEGABYTE)
            await unread.drain()
            megabytes += 1

    async def sent():
        assert (await http.get("/")).status_code == 200
        return megabytes

    uploading = asyncio.create_task(upload())
    await until_held_back(sent, capacity)
    assert not uploading.done()
    uploading.cancel()
    stalled.transport.abort()
    unread.transport.abort()
    await http.get("/flag?name=read-it")


@pytest.mark.parametrize("headers", [{}, {"Transfer_Encoding": "chunked"}], ids=["no-body", "mid-upload"])
async def test_a_disconnect_cancels_the_request_and_the_remote_work_under_it(
    web, calculator, hosted, headers
):
    name = f"{hosted}-{len(headers)}"
    _, writer = await web.raw("POST", f"/hang_remotely?name={name}", **headers)
    writer.write(b"1\r\nx\r\n" if headers else b"")
    await calculator.until(f"{name}-started")
    writer.close()
    await calculator.until(f"{name}-cancelled")


async def test_one_handle_from_the_lifespan_serves_thousands_of_requests(web):
    async def visitor(numbers):
        reader, writer = await web.raw("GET", f"/square?x={numbers[0]}")
        for x, following in zip(numbers, [*numbers[1:], None], strict=True):
            await reader.readuntil(b"\r\n\r\n")
            assert json.loads((await reader.readuntil(b"0\r\n\r\n")).split()[1]) == x * x
            if following is not None:
                writer.write(web.head("GET", f"/square?x={following}"))
        writer.close()

    await asyncio.gather(*(visitor(range(start, 2000, 200)) for start in range(200)))


async def test_an_app_goes_on_after_its_response(web, http):
    async with web.client() as visitor:
        assert (await visitor.get("/background")).json() == "answered"
    await http.get("/flag?name=go-on")
    await http.get("/until?name=went-on")


async def test_a_crash_is_a_plain_500_or_a_broken_response(http):
    response = await http.get("/crash")
    assert (response.status_code, response.text) == (500, "Internal Server Error")
    with pytest.raises(httpx.TransportError):
        await http.get("/crash?midway=1")


async def test_websockets_carry_messages_and_close_codes(web, http):
    async with web.socket("/chat", subprotocols=["v1", "v2"], max_size=None) as socket:
        assert socket.subprotocol == "v2"
        for message in "é", b"\x00", "", web_apps.MEGABYTE * 5:
            await socket.send(message)
            assert await socket.recv() == message
        await socket.send("bye")
        with pytest.raises(ConnectionClosed) as closed:
            await socket.recv()
    assert (closed.value.rcvd.code, closed.value.rcvd.reason) == (4001, "as asked")

    async with web.socket("/chat") as socket:
        await socket.close(4002, "done")
    await http.get("/until?name=closed-4002-done")


async def test_an_app_that_only_sends_learns_that_its_websocket_has_closed(web, http):
    async with web.socket("/ticker", max_queue=None) as socket:
        assert await socket.recv() == "tick"
    await http.get("/until?name=ticker-was-told")


async def test_websockets_can_be_refused_or_fail(web):
    with pytest.raises(InvalidStatus, match="403"):
        await web.socket("/refused")
    async with web.socket("/chat") as socket:
        await socket.send("crash")
        await socket.wait_closed()
    assert socket.close_code == 1011


async def test_a_failed_lifespan_fails_the_deploy(backend):
    with pytest.raises(kt.StartupError, match="the database is away"):
        await kt.asgi(web_apps.cannot_start).to_async(kt.Compute(cpus="10m"))


async def test_fastapi_knows_where_it_is_mounted(backend):
    if backend != "local":
        pytest.skip("a stock pod has no FastAPI")
    pytest.importorskip("fastapi")
    from support.fastapi_app import api

    web = await Web.of(app := await kt.asgi(api).to_async(kt.Compute()))
    assert app.endpoint() == web.url
    async with web.client() as http:
        assert (await http.get("/items/a%20b")).json() == {
            "name": "a b",
            "url": f"{web.url}/items/x",
            "ready": True,
        }
        assert (await http.get("/items/x/")).headers["location"] == f"{web.url}/items/x"
        assert f"{web.prefix}/openapi.json" in (await http.get("/docs")).text
        assert (await http.get("/api/v1/items/a")).json()["url"] == f"{web.url}/api/v1/items/x"
        assert (await http.get("/login", follow_redirects=True)).json() == {"user": "ada"}
        response = await http.get("/die")
        assert (response.status_code, response.json()["error_type"]) == (502, "WorkerCrashed")
        assert (await http.get("/items/again")).status_code == 200
