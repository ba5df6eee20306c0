"""A target that asks gateways from inside the cluster, each by its own address, and an app for it to ask."""

import asyncio
import hashlib
import http.client
import json

import aiokt as kt


class Visitor:
    def __init__(self):
        self.running = self.most = 0

    def fetch(self, host, method, path, headers, body=None):
        """A `body` that is a list goes in chunks."""
        connection = http.client.HTTPConnection(host, 8080, timeout=60)
        connection.request(method, path, iter(body) if isinstance(body, list) else body, headers)
        with connection.getresponse() as reply:
            return reply.status, reply.read()

    async def converse(self, url, headers, host=None):
        from websockets.asyncio.client import connect

        options = {"host": host} if host else {}
        async with connect(url, additional_headers=headers, proxy=None, **options) as socket:
            await socket.send(b"x" * 300_000)
            return json.loads(await socket.recv())

    async def call_on(self, name):
        return await (await kt.Cls.from_name_async(name)).echo("nested")

    async def echo(self, value):
        print(value)
        return value

    async def size(self, value):
        return len(value)

    async def size_and_all(self, value):
        return [len(value), value]

    async def occupy(self, seconds):
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await asyncio.sleep(seconds)
        finally:
            self.running -= 1
        return self.most


async def app(scope, receive, send):
    """Answers with what it saw of the request."""
    if scope["type"] == "lifespan":
        return
    seen = {"client": scope["client"][0], "headers": sorted(name.decode() for name, _ in scope["headers"])}
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        seen["size"] = len((await receive())["bytes"])
        await send({"type": "websocket.send", "text": json.dumps(seen)})
        await receive()
        return
    digest = hashlib.sha256()
    while (message := await receive()).get("more_body"):
        digest.update(message["body"])
    digest.update(message.get("body", b""))
    seen |= {"digest": digest.hexdigest(), "query": scope["query_string"].decode()}
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": json.dumps(seen).encode()})
