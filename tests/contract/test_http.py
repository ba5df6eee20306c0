"""Calls over plain HTTP, with no client library."""

import asyncio
import base64
import json
import pickle

import msgpack
import pytest

import aiokt as kt
from support.calculator import Calculator
from support.callers import small
from support.web import http_client

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def calculator(backend):
    return await kt.cls(Calculator).to_async(small())


@pytest.fixture(scope="module")
async def http(calculator):
    async with await http_client(calculator) as client:
        yield client


async def test_json_in_and_out(http):
    reply = await http.post("/Calculator/add", content='{"args": [1], "kwargs": {"b": 2}}')
    assert (reply.status_code, reply.json()) == (200, 3)
    large = "é" * 3_000_000
    assert (await http.post("/Calculator/add", json={"args": [large, "!"]})).json() == large + "!"


async def test_msgpack_in_and_out(http):
    body = msgpack.packb({"args": [b"a", b"b"]})
    reply = await http.post("/Calculator/add", content=body, headers={"Content-Type": "application/msgpack"})
    assert msgpack.unpackb(reply.content) == b"ab"


async def test_the_request_id_reaches_the_target_and_comes_back(http):
    reply = await http.post("/Calculator/request_id", headers={"X-Request-ID": "mine"})
    assert reply.json() == reply.headers["X-Request-ID"] == "mine"


@pytest.mark.parametrize(
    ("path", "body", "status", "kind"),
    [
        ("/Calculator/fail", "", 404, "KeyError"),
        ("/Calculator/add", "{}", 422, "TypeError"),
        ("/Calculator/add", '{"args": [1', 400, "SerializationError"),
        ("/Calculator/subtract", "", 404, "MethodNotFound"),
        ("/Calculator/__init__", "", 404, "MethodNotFound"),
        ("/Abacus/add", "", 404, "MethodNotFound"),
        ("/Calculator/count", '{"args": [0, true]}', 400, "ValueError"),
    ],
)
async def test_a_failure_has_its_status_and_harms_no_other_call(http, path, body, status, kind):
    reply = await http.post(path, content=body)
    assert (reply.status_code, reply.json()["error_type"]) == (status, kind)
    assert (await http.post("/Calculator/add", json={"args": [1]})).json() == 1


async def test_pickle_is_refused_where_it_is_not_allowed(http):
    body = {"data": base64.b64encode(pickle.dumps({"args": [1], "kwargs": {}})).decode()}
    reply = await http.post("/Calculator/add", json=body, headers={"X-Serialization": "pickle"})
    assert reply.status_code == 400 and "Serialization format 'pickle' not allowed" in reply.json()["message"]


async def test_a_generator_answers_as_events_or_as_lines(http):
    events = await http.post("/Calculator/count", json={"args": [2, True]})
    assert events.headers["Content-Type"] == "text/event-stream"
    assert events.text.startswith("data: 0\n\ndata: 1\n\nevent: error\ndata: ")
    lines = await http.post(
        "/Calculator/count", json={"args": [2, True]}, headers={"Accept": "application/x-ndjson"}
    )
    *items, last = map(json.loads, lines.text.splitlines())
    assert items == [0, 1] and last["error"]["message"] == "enough"


async def test_a_caller_who_leaves_cancels_the_call(http, calculator):
    call = asyncio.create_task(http.post("/Calculator/hang"))
    await calculator.until("started")
    call.cancel()
    await calculator.until("cancelled")


async def test_health_gives_the_state_and_the_revision(http):
    assert (await http.get("/health")).json() == {"status": "healthy", "state": "ready", "revision": 1}
