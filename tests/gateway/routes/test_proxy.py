"""The proxy's two halves, joined in one process so that their frames can be seen."""

import asyncio

import pytest

from aiokt.wire.calls.response import Response
from aiokt.wire.errors import CallTimeout, Overloaded, WorkerCrashed
from aiokt.wire.protocol.endpoints import Callee, Caller, join
from aiokt.wire.protocol.frames import CALL, RESULT
from aiokt.wire.schema.spec import Target
from aiokt_gateway.routes.proxy import serve_app
from aiokt_pod.worker.web import hosting

pytestmark = pytest.mark.anyio

PREFIX = "/default/site/http"


async def request(on_call, body=b"", raw_path=b"/default/site/http/"):
    """Gives the ASGI messages of the response, and the kinds of the frames that were sent."""
    caller, callee, frames, sent = Caller(), Callee(on_call), [], []
    join(caller, callee)
    for side in caller, callee:
        side.send = lambda frame, send=side.send: (frames.append(frame[0]), send(frame))
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message)

    scope = {
        "type": "http",
        "scheme": "http",
        "method": "POST",
        "raw_path": raw_path,
        "query_string": b"",
        "headers": [(b"content-length", b"%d" % len(body))],
    }
    await serve_app(caller, "site", PREFIX, scope, incoming.get, send)
    assert not caller.calls and not callee.calls
    return sent, frames


async def test_a_small_exchange_is_one_frame_each_way_and_ends_before_the_shutdown():
    life, go_on = [], asyncio.Event()

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in range(2):
                life.append((await receive())["type"])
                await send({"type": f"{life[-1]}.complete"})
            return
        body = (await receive())["body"]
        await send({"type": "http.response.start", "status": 201})
        await send({"type": "http.response.body", "body": body.upper()})
        await go_on.wait()
        life.append("background task")

    async with asyncio.TaskGroup() as tasks, hosting(Target("asgi", "site"), app) as site:
        (start, body), frames = await request(
            lambda *call: tasks.create_task(site.serve(Response(*call))), b"hi"
        )
        asyncio.get_running_loop().call_later(0.01, go_on.set)
    assert (start["status"], body["body"], frames) == (201, b"HI", [CALL, RESULT])
    assert life == ["lifespan.startup", "background task", "lifespan.shutdown"]


@pytest.mark.parametrize(("error", "status"), [(WorkerCrashed, 502), (Overloaded, 503), (CallTimeout, 504)])
async def test_a_failure_becomes_its_status(error, status):
    (start, body), _ = await request(lambda callee, frame: callee.fail(frame[1], error("why")))
    assert start["status"] == status
    assert error.__name__.encode() in body["body"]


async def test_a_prefix_with_an_encoded_slash_is_refused():
    (start, _), frames = await request(None, raw_path=b"/default%2Fsite/http/x")
    assert (start["status"], frames) == (400, [])
