"""Targets that go wrong in the ways that the dashboard must show. They import nothing of the tests."""

import asyncio
import os
import signal
import time


class Troubled:
    def __init__(self, edition=1):
        self.edition = edition
        self.is_mended = False

    def say(self, *lines):
        print(*lines, sep="\n")

    def fail_quietly(self, reason):
        raise ValueError(reason)

    def read(self, path):
        print(f"opening {path}")
        if not self.is_mended:
            open(path).close()

    def mend(self, is_mended=True):
        self.is_mended = is_mended

    async def hold(self, *_):
        print("holding")
        await asyncio.Event().wait()

    async def item(self, number):
        """The first twenty end, a fifth of them badly until it is mended. The others go on."""
        if number >= 20:
            await asyncio.Event().wait()
        if number % 5 == 3 and not self.is_mended:
            raise KeyError(number)

    def kill_worker(self):
        os.kill(os.getpid(), signal.SIGKILL)


def sleepy():
    time.sleep(600)


class Unstartable:
    def __init__(self, reason):
        raise RuntimeError(reason)


class Unwell:
    """It starts until a file says why it cannot."""

    def __init__(self, path):
        if os.path.exists(path):
            with open(path) as reason:
                raise RuntimeError(reason.read())

    def crash(self):
        os._exit(3)


async def broken_app(scope, receive, send):
    if scope["type"] == "http" and scope["path"].endswith("/stream"):
        await send({"type": "http.response.start", "status": 503, "headers": []})
        await send({"type": "http.response.body", "body": b"not ", "more_body": True})
        await send({"type": "http.response.body", "body": b"now"})
    elif scope["type"] == "http":
        raise RuntimeError("no database")
