"""Raw ASGI apps for the web tests. They import only aiokt, so they run in any pod."""

import asyncio
import contextlib
import hashlib
import json
import os
from collections import defaultdict
from urllib.parse import parse_qsl

import aiokt as kt

MEGABYTE = b"x" * 2**20


class Flags:
    """Named events, by which a test learns what happened inside a service."""

    def __init__(self):
        self._events = defaultdict(asyncio.Event)

    async def flag(self, name):
        self._events[name].set()

    async def until(self, name):
        await self._events[name].wait()

    async def hang(self, name):
        await self.flag(f"{name}-started")
        try:
            await asyncio.Event().wait()
        finally:
            await self.flag(f"{name}-cancelled")


class Calculator(Flags):
    @kt.batched(max_size=64, max_wait=0.002)
    async def square(self, xs):
        return [x * x for x in xs]


class Http:
    def __init__(self, scope, receive, send):
        self.scope, self.receive, self.send = scope, receive, send
        self.query = dict(parse_qsl(scope["query_string"].decode()))

    async def body(self):
        while True:
            message = await self.receive()
            yield message["body"]
            if not message["more_body"]:
                return

    async def start(self, status=200, headers=()):
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, body, more=True):
        await self.send({"type": "http.response.body", "body": body, "more_body": more})

    async def while_connected(self, work):
        if kt.context().request_id:  # in a worker, a disconnect cancels this task
            await work
            return
        task = asyncio.create_task(work)
        while (await self.receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    async def json(self, value, headers=()):
        await self.start(200, headers)
        await self.write(json.dumps(value).encode(), more=False)


async def describe(http, flags):
    digest = hashlib.sha256()
    async for piece in http.body():
        digest.update(piece)
    scope = http.scope
    await http.json(
        {
            **{key: scope[key] for key in ("method", "path", "root_path", "scheme")},
            **{key: scope[key].decode() for key in ("raw_path", "query_string")},
            "headers": [(name.decode(), value.decode()) for name, value in scope["headers"]],
            "sha256": digest.hexdigest(),
            "greeting": scope["state"]["greeting"],
            "request_id": kt.context().request_id,
        },
        [(b"set-cookie", b"a=1"), (b"set-cookie", b"b=2"), (b"connection", b"x-hop"), (b"x-hop", b"1")],
    )


async def echo(http, flags):
    await http.start()
    async for piece in http.body():
        await http.write(piece)
    await http.write(b"", more=False)


async def events(http, flags):
    await http.start(200, [(b"content-type", b"text/event-stream")])
    await flags.until("first-event")
    await http.write(b"data: 1\n\n")
    await http.while_connected(flags.hang("events"))


async def flood(http, flags):
    progress = http.scope["state"]["flood"]
    progress.update(megabytes=0, enough=False)
    await http.start()
    while not progress["enough"]:
        await http.write(MEGABYTE)
        progress["megabytes"] += 1
    await http.write(b"", more=False)


async def flooded(http, flags):
    progress = http.scope["state"]["flood"]
    progress["enough"] |= "enough" in http.query
    await http.json(progress["megabytes"])


async def crash(http, flags):
    if "midway" in http.query:
        await http.start()
        await http.write(b"part")
    raise KeyError("a secret")


async def background(http, flags):
    await http.json("answered")
    await flags.until("go-on")
    await flags.flag("went-on")


async def square(http, flags):
    await http.json(await http.scope["state"]["calculator"].square(int(http.query["x"])))


async def hang_remotely(http, flags):
    await http.while_connected(http.scope["state"]["calculator"].hang(http.query["name"]))


async def on_flags(http, flags):
    await getattr(flags, http.scope["path"].rpartition("/")[2])(http.query["name"])
    await http.json(None)


ROUTES = {
    route.__name__: route
    for route in (echo, events, flood, flooded, crash, background, square, hang_remotely)
} | dict.fromkeys(("flag", "until", "hang"), on_flags)


async def chat(scope, receive, send):
    await receive()
    if scope["path"].endswith("/refused"):
        await send({"type": "websocket.close"})
        return
    await send({"type": "websocket.accept", "subprotocol": (scope["subprotocols"] or [None])[-1]})
    if scope["path"].endswith("/ticker"):
        with contextlib.suppress(OSError):
            while True:
                await send({"type": "websocket.send", "text": "tick"})
                await asyncio.sleep(0.01)
        await scope["state"]["flags"].flag("ticker-was-told")
        return
    while (message := await receive())["type"] == "websocket.receive":
        if message.get("text") == "bye":
            await send({"type": "websocket.close", "code": 4001, "reason": "as asked"})
            return
        if message.get("text") == "crash":
            raise KeyError("a secret")
        await send({**message, "type": "websocket.send"})
    await scope["state"]["flags"].flag(f"closed-{message['code']}-{message['reason']}")


async def site(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        scope["state"].update(greeting="hello", flags=Flags(), flood={})
        scope["state"]["calculator"] = await kt.Cls.from_name_async(os.environ["CALCULATOR"])
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})
    elif scope["type"] == "websocket":
        await chat(scope, receive, send)
    else:
        route = ROUTES.get(scope["path"].rpartition("/")[2], describe)
        await route(Http(scope, receive, send), scope["state"]["flags"])


async def cannot_start(scope, receive, send):
    await receive()
    await send({"type": "lifespan.startup.failed", "message": "the database is away"})
