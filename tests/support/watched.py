"""A target to watch through metrics, logs and the dashboard."""

import asyncio
import dataclasses
import os


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str


class Watched:
    def say(self, *lines):
        print(*lines, sep="\n")

    def fail(self, **attributes):
        print("about to fail")
        error = KeyError("nothing there")
        vars(error).update(attributes)
        raise error

    def fail_frozen(self):
        raise Frozen("cold")

    def fail_later(self):
        yield 1
        raise ValueError("enough")

    def crash(self):
        os._exit(3)

    async def hold(self, *_):
        await asyncio.Event().wait()


class Unstartable:
    def __init__(self, reason):
        raise RuntimeError(reason)


async def crashing_app(scope, receive, send):
    if scope["type"] == "http":
        os._exit(3)
