"""A request id leads from an error or an HTTP reply to the log."""

import asyncio
import json
import traceback

import httpx
import pytest

import aiokt as kt
from aiokt._client.client import default_client
from support.command import Kt
from support.watched import Frozen, Watched, crashing_app

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def watched():
    async with kt.cls(Watched).ephemeral(kt.Compute()) as remote:
        yield remote


@pytest.fixture(scope="module")
async def http(watched):
    headers = {"X-Aiokt-Token": (await default_client()._session()).address.token}
    async with httpx.AsyncClient(headers=headers, trust_env=False, timeout=60) as client:
        yield client


async def test_an_error_names_the_request_whose_lines_kt_logs_shows(watched, tmp_path):
    with pytest.raises(KeyError) as caught:
        await watched.fail()
    request_id, name = caught.value.request_id, watched.service_name
    assert f"This was request {request_id} to {name}.fail" in "".join(
        traceback.format_exception(caught.value)
    )
    done = await asyncio.to_thread(Kt(tmp_path), "logs", name, "--json")
    lines = map(json.loads, done.stdout.splitlines())
    assert [line["text"] for line in lines if line["request_id"] == request_id] == ["about to fail"]


async def test_every_kind_of_failure_has_the_id(watched):
    async def stream():
        return [item async for item in mine.fail_later()]

    mine = watched.options(request_id="mine")
    calls = mine.fail_frozen(), stream(), mine.hold.options(timeout=0.05)()
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors] == [Frozen, ValueError, kt.CallTimeout]
    assert [(error.request_id, len(error.__notes__)) for error in errors] == [("mine", 1)] * 3


async def test_an_error_keeps_a_request_id_of_its_own(watched):
    with pytest.raises(KeyError, match="This was request mine") as caught:
        await watched.fail.options(request_id="mine")(request_id="from some API")
    assert caught.value.request_id == "from some API"


async def test_a_failure_over_http_has_the_id(watched, http):
    assert (await http.post(watched.endpoint("fail"))).headers["x-request-id"].startswith("http-")
    for status, headers in (404, {}), (400, {"X-Serialization": "xml"}), (401, {"X-Aiokt-Token": "wrong"}):
        reply = await http.post(watched.endpoint("fail"), headers={"X-Request-ID": "mine", **headers})
        assert (reply.status_code, reply.headers["x-request-id"]) == (status, "mine")


async def test_a_web_app_that_crashes_is_answered_for_with_the_id(http):
    async with kt.asgi(crashing_app).ephemeral(kt.Compute()) as web:
        reply = await http.get(web.endpoint(), headers={"X-Request-ID": "mine"})
    assert (reply.json()["error_type"], reply.headers["x-request-id"]) == ("WorkerCrashed", "mine")
