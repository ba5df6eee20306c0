"""Ranks that meet as a framework's do: over sockets to rank 0, made once in the constructor."""

import asyncio
import hashlib
import os
import socket
import threading
import time

import aiokt as kt

RANK_AT_IMPORT = os.environ.get("RANK")


class Ranks:
    def __init__(self, label="first", fails_on=None):
        self.rank, self.label, self.count = kt.context().rank, label, 0
        self.seen = []
        self.opened, self.released = asyncio.Event(), asyncio.Event()
        if self.rank == fails_on:
            raise KeyError("no such dataset")
        self.links = self._meet() if "MASTER_PORT" in os.environ else []

    def _meet(self):
        port = int(os.environ["MASTER_PORT"])
        if self.rank == 0:
            self.listener = socket.create_server(("", port))  # it stays open, as a framework's store does
            return [self.listener.accept()[0].makefile("rw") for _ in range(1, kt.context().world_size)]
        while True:
            try:
                return [socket.create_connection((os.environ["MASTER_ADDR"], port)).makefile("rw")]
            except ConnectionRefusedError:
                time.sleep(0.02)

    def _receive(self):
        lines = [link.readline() for link in self.links]
        if not all(lines):
            raise RuntimeError("connection closed by peer")
        return sum(map(int, lines))

    def _send(self, number):
        for link in self.links:
            print(number, file=link, flush=True)
        return number

    def all_reduce(self):
        if self.rank == 0:
            return self._send(self._receive())
        self._send(self.rank)
        return self._receive()

    def place(self, *names):
        return RANK_AT_IMPORT, kt.distributed.pod_ips(), *map(os.environ.get, names)

    def who(self):
        pod, pid = kt.context().replica, os.getpid()
        process = pod, pid  # each pod numbers its own
        return {"pod": pod, "pid": pid, "process": process, "server": os.getppid(), "label": self.label}

    def add(self, amount=1):
        self.count += amount
        return self.count

    async def note(self, item):
        self.seen.append(item)
        return list(self.seen)

    async def wait_until_opened(self):
        await self.opened.wait()

    async def open(self):
        self.opened.set()

    async def wait_until_released(self):
        print("waiting")
        await self.released.wait()
        return self.rank

    async def release(self):
        self.released.set()

    def pause(self, seconds):
        time.sleep(seconds)

    def say(self):
        print(f"hello from {self.rank}")

    def steps(self, count):
        yield from range(count)

    def echo(self, blob):
        return hashlib.sha256(blob).hexdigest(), blob[: 3_000_000 + self.rank]

    def all_raise(self, lag):
        self.all_reduce()
        time.sleep(lag if self.rank == 0 else 0)
        raise ValueError("bad batch")

    def one_fails(self, rank, how):
        self.all_reduce()
        if self.rank == rank:
            if how == "exit":
                os._exit(3)
            raise ValueError("bad shard")
        self.all_reduce()

    async def one_fails_on_the_loop(self, rank, how):
        self.one_fails(rank, how)

    def exit_soon(self, rank):
        if self.rank == rank:
            threading.Timer(0.2, os._exit, [3]).start()

    def hang(self):
        """The last rank never joins the collective."""
        yield "begun"
        if self.rank == kt.context().world_size - 1:
            threading.Event().wait()
        self.all_reduce()

    def stall(self):
        for _ in self.hang():
            print("stalling")

    def linger(self, seconds):
        yield "begun"
        time.sleep(seconds if self.rank == 0 else 0)
        yield self.label
