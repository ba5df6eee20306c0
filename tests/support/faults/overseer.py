"""Process 1 of a gateway's pod in a fault run, with only the standard library.

It runs the gateway, starts it again at once if it is killed, and stands between it and PostgreSQL, the bucket
and the API server. `GET /<order>` on its port signals the gateway, or takes some of those away from it.
"""

import asyncio
import contextlib
import os
import signal
import sys
from urllib.parse import urlsplit

PORT = 9000


class Way:
    """To one server. While it is away, a `silent` way swallows all, and any other refuses."""

    def __init__(self, host, port):
        self._far = host, port
        self._open, self._is_refusing, self._writers = asyncio.Event(), False, set()
        self._open.set()

    async def listen(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        return self._server.sockets[0].getsockname()[1]

    def silence(self):
        self._open.clear()

    def refuse(self):
        self._is_refusing = True
        for writer in self._writers:
            writer.transport.abort()

    def restore(self):
        self._is_refusing = False
        self._open.set()

    async def _serve(self, reader, writer):
        ends = {writer}
        with contextlib.suppress(OSError):
            if not self._is_refusing:
                far_reader, far_writer = await asyncio.open_connection(*self._far)
                ends.add(far_writer)
                self._writers |= ends
                await asyncio.gather(self._pass(reader, far_writer), self._pass(far_reader, writer))
        self._writers -= ends
        for end in ends:
            end.transport.abort()

    async def _pass(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**18):
                await self._open.wait()
                writer.write(data)
                await writer.drain()
        await self._open.wait()
        writer.close()


async def divert():
    """Gives the ways by name, and changes the environment to use them."""
    ways = {"api": Way(os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"]))}
    os.environ.update(
        KUBERNETES_SERVICE_HOST="127.0.0.1", KUBERNETES_SERVICE_PORT=str(await ways["api"].listen())
    )
    for name, variable in ("database", "AIOKT_DATABASE_URL"), ("bucket", "AWS_ENDPOINT_URL"):
        url = urlsplit(os.environ[variable])
        ways[name] = Way(url.hostname, url.port)
        user, at, _ = url.netloc.rpartition("@")
        os.environ[variable] = url._replace(
            netloc=f"{user}{at}127.0.0.1:{await ways[name].listen()}"
        ).geturl()
    return ways


async def main(*command):
    ways, stopping = await divert(), asyncio.Event()

    def send(number):
        with contextlib.suppress(ProcessLookupError):
            gateway.send_signal(number)

    async def obey(reader, writer):
        _, order, *names = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().split("/")
        for name in names:
            getattr(ways[name], order)()
        if not names:
            send(signal.Signals[order])
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\nconnection: close\r\n\r\n{}")
        writer.close()

    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, lambda: (stopping.set(), send(signal.SIGTERM))
    )
    async with await asyncio.start_server(obey, port=PORT):
        while not stopping.is_set():
            gateway = await asyncio.create_subprocess_exec(*command)
            if await gateway.wait() != -signal.SIGKILL:
                os._exit(gateway.returncode)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
