"""Targets for API keys to call."""

import asyncio
import json
import os
from pathlib import Path


class Shop:
    def __init__(self):
        self.calls = 0
        self.cancelled = asyncio.Event()

    async def echo(self, value):
        print("what the service prints")
        self.calls += 1
        return value

    async def count(self):
        return self.calls

    async def large(self):
        return bytes(17 * 2**20)

    async def fail(self, _=None):
        raise ExceptionGroup("several", [caught()])  # a line of source

    async def endless(self):
        self.cancelled.clear()
        try:
            yield "first"
            await asyncio.Event().wait()
        finally:
            self.cancelled.set()

    async def until_cancelled(self):
        await self.cancelled.wait()


def caught():
    try:
        raise KeyError("inner")  # a line of source
    except KeyError as error:
        return error


async def app(scope, receive, send):
    """Answers with the names of the request's headers. A WebSocket echoes."""
    if scope["type"] == "http":
        names = [name.decode() for name, _ in scope["headers"]]
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": json.dumps(names).encode()})
    elif scope["type"] == "websocket":
        await receive()
        await send({"type": "websocket.accept"})
        while (message := await receive())["type"] == "websocket.receive":
            await send({**message, "type": "websocket.send"})


class Fragile:
    """Starts only once."""

    def __init__(self, marker):
        if Path(marker).exists():
            raise RuntimeError("the password is hunter2")
        Path(marker).touch()

    def die(self, _=None):
        os._exit(1)
