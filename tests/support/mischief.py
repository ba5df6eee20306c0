"""Services that print, crash and block in every way."""

import asyncio
import ctypes
import logging
import os
import subprocess
import sys
import threading
import time

import aiokt as kt


class Talker:
    def __init__(self):
        print("constructing")
        self.together = threading.Barrier(2)

    def every_way(self):
        print("print é")
        print("stderr", file=sys.stderr)
        sys.stdout.buffer.write(b"bytes \xff\n")
        logging.getLogger("mine").info("logged")
        logging.getLogger("mine").debug("hidden")
        ctypes.CDLL(None).puts(b"from C")
        subprocess.run(["echo", "from a child"], stdout=sys.stdout)
        thread = threading.Thread(target=print, args=["from a thread"])
        thread.start()
        thread.join()

    def say(self, *lines, end="\n", then=None):
        print(*lines, sep="\n", end=end)
        if then == "crash":
            os._exit(1)
        if then == "raise":
            raise ValueError("as asked")

    def count(self, lines):
        print(*range(lines), sep="\n")

    def flood(self):
        sys.stdout.write("y\n" * 3_000_000)

    def in_halves(self, word):
        print(word, end=" ")
        self.together.wait()
        print(word)

    async def block_until_file(self, path):
        print("blocking")
        while not os.path.exists(path):  # noqa: ASYNC240
            time.sleep(0.01)  # noqa: ASYNC251


class Fragile:
    is_armed = False

    def __init__(self, fault=None):
        self.ran = []
        if fault:
            self.fail(fault)

    def who(self):
        return kt.context().replica, os.getpid()

    def fail(self, how):
        if how == "segfault":
            ctypes.string_at(0)
        if how == "exit":
            os._exit(3)
        raise {"raise": KeyError, "SystemExit": SystemExit, "CancelledError": asyncio.CancelledError}[how](
            how
        )

    async def fail_async(self, how):
        self.fail(how)

    async def item(self, number, poison, after):
        """The poison kills the worker. One that is armed first gathers `after` calls, and lets none end."""
        self.ran.append(number)
        if number == poison:
            while self.is_armed and len(self.ran) < after:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            os._exit(3)
        await asyncio.sleep(3600 if self.is_armed else 0.02)
        return number

    async def arm(self):
        self.is_armed, self.ran = True, []

    async def forever(self):
        yield "begun"
        await asyncio.Event().wait()

    def stream_then_fail(self, how):
        yield "first"
        self.fail(how)

    async def block(self, seconds):
        yield kt.context().replica
        time.sleep(seconds)  # noqa: ASYNC251
        yield os.getpid()

    def note(self, label):
        self.ran.append(label)
        return self.ran


class Checked(Fragile):
    sick = 0

    def fall_sick(self):
        self.sick = 1

    async def check_health(self):
        if self.sick:
            self.sick -= 1
            raise ConnectionError("the database is gone")


class Managed:
    def __init__(self):
        self.task = asyncio.create_task(asyncio.sleep(0, "task ran"))
        self.entered = False

    async def __aenter__(self):
        self.entered = True

    async def __aexit__(self, *_):
        print("exited")

    async def state(self):
        return self.entered, await self.task
