"""Runs the command of a `kt.app`: a server on a port, or a one-off."""

import asyncio
import contextlib
import os
import shlex
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NoReturn

from aiokt.wire.backoff import backoff
from aiokt.wire.calls.web import Receive, Scope, Send
from aiokt.wire.errors import Error, MethodNotFound, ServiceHealthError, StartupError
from aiokt.wire.schema.spec import Target
from aiokt_pod.worker.background import end_worker, essential
from aiokt_pod.worker.web import ports
from aiokt_pod.worker.web.connections import ConnectionPool
from aiokt_pod.worker.web.exchange import Exchange
from aiokt_pod.worker.web.hop import Hop
from aiokt_pod.worker.web.site import AsgiHost

_SHIM = Path(__file__).with_name("shim")
_PROBE_SECONDS = 10.0
_STOP_SECONDS = 10.0


class CommandProcess(AsgiHost):
    def __init__(self, target: Target, process: asyncio.subprocess.Process) -> None:
        super().__init__(self._pass_on, {})
        self._target = target
        self._process = process
        self._hop: Hop | None = None

    async def wait(self) -> int:
        """The exit code, as a shell gives it."""
        code = await self._process.wait()
        return code if code >= 0 else 128 - code

    async def check_health(self) -> None:
        if self._hop is not None and self._target.health_check:
            await self._probe(self._hop)

    async def _probe(self, hop: Hop) -> None:
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await hop.probe(self._target.health_check)
        except TimeoutError:
            raise ServiceHealthError(f"the app did not answer within {_PROBE_SECONDS:.0f} s") from None

    async def reach(self, port: int) -> None:
        """Wait until the server answers. The deploy's `launch_timeout` bounds this."""
        hops = [Hop(ConnectionPool(host, port)) for host in ports.LOOPBACK]
        failures = 0
        while self._process.returncode is None:  # nothing announces that a port has opened
            for hop in hops:
                with contextlib.suppress(ServiceHealthError):
                    await self._probe(hop)
                    self._hop = hop
                    return
            failures += 1
            await asyncio.sleep(backoff(failures, 0.01, 0.25, factor=1.3))
        hint = "" if port == self._target.port else f" {_moved(self._target, port)}"
        raise StartupError(f"{await self._ending()} before it answered on port {port}.{hint}")

    async def end_with_server(self) -> NoReturn:
        """Take the worker down when the server exits, so that the pod starts both again."""
        end_worker(await self._ending(), await self.wait() or 1)

    async def _ending(self) -> str:
        return f"`{shlex.join(self._target.command)}` exited with code {await self.wait()}"

    async def stop(self) -> None:
        """Whatever the command started is in the worker's process group, and ends with that."""
        if self._hop is not None:
            self._hop.close()
        with contextlib.suppress(ProcessLookupError):
            self._process.terminate()
            try:
                await asyncio.wait_for(self._process.wait(), _STOP_SECONDS)
            except TimeoutError:
                self._process.kill()

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._hop is None:
            raise MethodNotFound(
                f"{self._target.name} has no port to serve; give it one with kt.app(port=...)"
            )
        await self._hop(scope, receive, send)

    def _report(self, error: BaseException, exchange: Exchange) -> None:
        if isinstance(error, Error):
            exchange.fail(error)
        else:
            super()._report(error, exchange)


@contextlib.asynccontextmanager
async def running(target: Target) -> AsyncIterator[CommandProcess]:
    async with contextlib.AsyncExitStack() as stack:
        port = None if target.port is None else stack.enter_context(ports.claimed(target.port))
        if port is not None and port != target.port:
            print(_moved(target, port), file=sys.stderr, flush=True)
        command = CommandProcess(target, await _spawn(target, port))
        stack.push_async_callback(command.stop)
        if port is not None:
            await command.reach(port)
            stack.enter_context(essential("The watch on the command", command.end_with_server()))
        yield command
        await command.drain()


async def _spawn(target: Target, port: int | None) -> asyncio.subprocess.Process:
    try:
        return await asyncio.create_subprocess_exec(
            *target.command, stdin=asyncio.subprocess.DEVNULL, env=_environment(port)
        )
    except OSError as error:
        raise StartupError(f"`{shlex.join(target.command)}` cannot be run: {error.strerror}") from None


def _environment(port: int | None) -> dict[str, str]:
    """In which `python` is the service's own, and can import aiokt."""
    environment = dict(os.environ) if port is None else {**os.environ, "PORT": str(port)}
    search = os.get_exec_path()
    if (scripts := os.path.dirname(sys.executable)) not in search:
        environment["PATH"] = os.pathsep.join([scripts, *search])
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(_SHIM))))
    return environment


def _moved(target: Target, port: int) -> str:
    return (
        f"Port {target.port} is taken on this machine, by another replica or another program, "
        f"so the command must listen on $PORT, which is {port}."
    )
