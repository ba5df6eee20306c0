"""Services for the tests of routes and proxies. They import only the standard library, so run in any pod."""

import asyncio
import json
import urllib.error
import urllib.request


async def mirror(scope, receive, send):
    """Answers with what it sees of the request."""
    if scope["type"] == "lifespan":
        return
    seen = {key: scope[key] for key in ("scheme", "root_path", "path", "client")}
    seen |= {name.decode(): value.decode() for name, value in scope["headers"]}
    if scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": json.dumps(seen)})
        await receive()
    else:
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": json.dumps(seen).encode()})


def double(number):
    return 2 * number


class Clerk:
    def __init__(self):
        self._released = asyncio.Event()

    def greet(self, name="you"):
        return f"hello {name}"

    async def release(self):
        self._released.set()

    async def drip(self, first=True):
        if first:
            yield "first"
        await self._released.wait()
        yield "last"

    def fetch(self, url, token, body=None):
        """The status and the body, from where this runs."""
        request = urllib.request.Request(url, body and body.encode(), {"X-Aiokt-Token": token})
        try:
            response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)
