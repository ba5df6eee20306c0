"""Two channel ends joined by queues that a test empties by hand."""

import asyncio
from collections import deque

from aiokt.wire.calls.request import Request
from aiokt.wire.protocol.channel import Channel
from aiokt.wire.protocol.endpoints import Callee, Caller


class Pipe(deque):
    def write(self, message, tail=b""):
        self.append(message + tail)


class Hop:
    def __init__(self, on_call):
        self.caller, self.callee = Caller(), Callee(on_call)
        self.due = []
        self.near, self.far = Channel(self.caller, self.due.append), Channel(self.callee, self.due.append)
        self.reconnect()

    def reconnect(self):
        """Lose whatever is on its way, and resume."""
        self.outward, self.homeward = Pipe(), Pipe()
        self.near.attach(self.outward, self.far.received)
        self.far.attach(self.homeward, self.near.received)

    def tick(self):
        due, self.due[:] = self.due[:], []
        for callback in due:
            callback()

    def step(self):
        """Move one message each way. False if there was nothing to do."""
        busy = bool(self.due or self.outward or self.homeward)
        self.tick()
        if self.outward:
            self.far.receive(self.outward.popleft())
        if self.homeward:
            self.near.receive(self.homeward.popleft())
        return busy

    def call(self, arguments=b"x", **options):
        request = Request(self.caller, asyncio.get_running_loop().create_future())
        request.start("service", "method", "id", options, arguments)
        return request


async def echo(response):
    response.finish(await response.arguments())


async def settle(*hops):
    """Run until neither the hops nor the tasks behind them have anything to do."""
    quiet = 0
    while quiet < 5:
        quiet = 0 if sum(hop.step() for hop in hops) else quiet + 1
        await asyncio.sleep(0)
