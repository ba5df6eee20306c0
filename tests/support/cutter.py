"""A TCP proxy on loopback that loses connections on request."""

import asyncio
import contextlib
import socket


class Cutter:
    def __init__(self, port, tls=None, address="127.0.0.1"):
        self.address = address
        self.upstream = port
        self.tls = tls
        self._claim = socket.socket()  # so that no one else gets the port while it refuses
        self._claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._claim.bind((address, 0))
        self.port = self._claim.getsockname()[1]
        self.connections = 0
        self.uploaded = 0  # bytes
        self.admitting = True  # if not, a new connection is cut at once
        self.cut_every = None  # bytes
        self._writers = set()
        self._tasks = set()

    async def __aenter__(self):
        await self.listen()
        return self

    async def __aexit__(self, *_):
        self.refuse()
        self._claim.close()
        await asyncio.gather(*self._tasks)

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def descriptors(self):
        return len([self._claim, self._server, *self._writers])

    async def listen(self):
        self._server = await asyncio.start_server(
            self._serve, self.address, self.port, ssl=self.tls, reuse_port=True
        )

    def refuse(self):
        self._server.close()
        self.cut()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self.connections += 1
        if not self.admitting:
            writer.transport.abort()
            return
        self._tasks.add(asyncio.current_task())
        self._writers.add(writer)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.upstream)
        self._writers.add(far_writer)
        await asyncio.gather(self._pipe(reader, far_writer, upward=True), self._pipe(far_reader, writer))
        self._writers -= {writer, far_writer}

    async def _pipe(self, reader, writer, upward=False):
        carried = 0
        with contextlib.suppress(OSError):
            while (data := await reader.read(16384)) and not writer.is_closing():
                carried += len(data)
                self.uploaded += len(data) if upward else 0
                if self.cut_every and carried > self.cut_every:
                    self.cut()
                    break
                writer.write(data)
                await writer.drain()
        writer.close()
