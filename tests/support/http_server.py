"""One connection to uvicorn in this process, whose timers run only when the test lets time pass."""

import asyncio
import contextlib
import socket

import uvicorn

from support.stopped_loop import StoppedLoop

TIMEOUT = 75  # seconds for which a connection may idle


class Connection:
    """`reader` is the client's end, and `protocol` the server's."""

    def __init__(self):
        self.reader = self.writer = self.protocol = None
        self.loop, self.accepted, self.received = StoppedLoop(), asyncio.Event(), asyncio.Queue()

    async def send(self, data):
        """Returns once the server has read it all."""
        self.writer.write(data)
        unread = len(data)
        while unread:
            unread -= await self.received.get()

    def let_pass(self, seconds):
        self.loop.advance(seconds)

    async def is_closed_when_patience_ends(self):
        self.let_pass(TIMEOUT - 1)
        was_open = not self.protocol.transport.is_closing()
        self.let_pass(1)
        return was_open and self.protocol.transport.is_closing() and await self.reader.read() == b""


@contextlib.asynccontextmanager
async def connection_to(app, protocol):
    link = Connection()

    class Observed(protocol):
        def connection_made(self, transport):
            self.loop, link.protocol = link.loop, self
            super().connection_made(transport)
            link.accepted.set()

        def data_received(self, data):
            super().data_received(data)
            link.received.put_nowait(len(data))

    options = {"timeout_keep_alive": TIMEOUT, "lifespan": "off", "ws": "none", "log_config": None}
    server = uvicorn.Server(
        uvicorn.Config(app, interface="asgi3", http=Observed, proxy_headers=False, **options)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        link.reader, link.writer = await asyncio.open_connection(*listener.getsockname())
        try:
            await link.accepted.wait()
            yield link
        finally:
            link.writer.close()
            server.should_exit = True
            await serving
