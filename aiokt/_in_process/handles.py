"""Ordinary handles, on a client whose sessions end in this process."""

import asyncio
import contextvars
import functools
import inspect
import itertools
import math
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from aiokt._client.client import AsyncClient
from aiokt._client.connection.address import Address
from aiokt._client.connection.session import ClientSession, SessionKey
from aiokt._client.handles import from_state, handle_on
from aiokt._client.service import ServiceRef, interface_of
from aiokt._in_process.replica import InProcessReplica
from aiokt._names import service_name
from aiokt.wire import hooks
from aiokt.wire.calls.fanout import Fanout
from aiokt.wire.calls.operations import PEER, OperationRunner
from aiokt.wire.codecs import plain
from aiokt.wire.codecs.parts import Buffer
from aiokt.wire.errors import Error, ServiceNotFound
from aiokt.wire.protocol.channel import Channel
from aiokt.wire.protocol.endpoints import Callee, Caller, join
from aiokt.wire.protocol.frames import Frame
from aiokt.wire.schema.status import ServiceInfo

_NAMESPACE = "kt.testing"  # no real namespace has a dot
_numbers = itertools.count(1)
_replicas: dict[str, InProcessReplica] = {}


@dataclass
class _Loopback:
    peer: Channel
    loop: asyncio.AbstractEventLoop

    def write(self, message: bytes, tail: Buffer = b"", /) -> None:
        """A turn of the loop later, as over a socket, and with none of the sender's context."""
        self.loop.call_soon(self.peer.receive, message + tail, context=contextvars.Context())


class _Session(ClientSession):
    first_room = math.inf

    async def _run(self) -> None:
        self._operation_runner = OperationRunner(_perform)
        self.welcome = {"pinning": True, "queueing": True, "data": True}
        callee = Callee(self._route)
        near, far = self._dialer.channel, Channel(callee, self.loop.call_soon)
        near.attach(_Loopback(far, self.loop))
        far.attach(_Loopback(near, self.loop))
        self.address = Address("", "", "in-process:/")
        self.trusted_until = math.inf
        self._linked.set()
        for limiter in self.limiters.values():
            limiter.drain()
        try:
            await asyncio.Event().wait()
        finally:
            callee.close(Error("the loop has ended"))
            for replica in list(_replicas.values()):
                replica.leave(self.loop)

    def _route(self, callee: Callee, frame: Frame) -> None:
        name, options = frame[2], frame[5]
        if name == PEER:
            self._operation_runner.start(callee, frame)
        elif name not in _replicas:
            callee.fail(frame[1], _gone(name))
        elif options.get("replica", name) != name:
            callee.fail(frame[1], ValueError(f"{name} has no replica {options['replica']!r}; it has {name}"))
        elif options.get("broadcast"):
            branch = Caller()
            join(branch, Callee(_replicas[name].start))
            Fanout(callee, frame, summary=plain.pack({name: 0})).add(branch, range(1), options)
        else:
            _replicas[name].start(callee, frame)


def _perform(operation: str, arguments: dict[str, Any]) -> Any:
    return _hold(**arguments) if operation == "sessions.hold" else _operate(operation, arguments)


async def _hold(name: str, replica: str | None, worker: str | None) -> AsyncGenerator[Any, None]:
    yield {"replica": replica or name, "worker": name}


async def _operate(operation: str, arguments: dict[str, Any]) -> Any:
    if operation == "data.pods":
        return 0
    if operation.startswith("replays."):  # there is never a later worker
        return []
    if operation != "teardown":
        raise Error(f"{operation!r} needs a gateway: deploy the target inside kt.testing.gateway()")
    if arguments["name"] not in _replicas:
        raise _gone(arguments["name"])
    await _replicas.pop(arguments["name"]).stop()
    return None


def _gone(name: str) -> ServiceNotFound:
    return ServiceNotFound(f"{name} was torn down, or belongs to another process")


class _Locator:
    async def locate(
        self, namespace: str, *, failed: Exception | None = None, resuming: bool = False
    ) -> NoReturn:
        raise Error("a handle from kt.testing.handle has no address")


class _Client(AsyncClient):
    def __init__(self) -> None:
        self._locator = _Locator()
        self._public_url = None
        self.namespace = _NAMESPACE

    def _new_session(self, key: SessionKey) -> ClientSession:
        return _Session(key, self._locator)


_client = _Client()


def make_handle(target: Any, init_args: dict[str, Any], codec: str, awaitable: bool) -> Any:
    is_function = inspect.isroutine(target) or isinstance(target, functools.partial)
    declared = target if is_function or isinstance(target, type) else type(target)
    kind: Literal["fn", "cls"] = "fn" if is_function else "cls"
    title = getattr(declared, "__name__", "partial")
    name = service_name(f"{title}-{next(_numbers)}", prefixed=False)
    _replicas[name] = InProcessReplica(name, kind, title, target, init_args, codec)
    service = ServiceRef(kind, given_name=name, exact=True, stream_logs=False)
    service.settle(
        _client, ServiceInfo(name, _NAMESPACE, 1, kind, title, interface_of(declared, kind), codec)
    )
    return handle_on(service, awaitable)


def _load_handle(state: dict[str, Any]) -> object:
    """So that these handles, too, can be arguments."""
    handle = from_state(state)
    if state["namespace"] == _NAMESPACE:
        handle._service.client = _client
    return handle


hooks.set_handle_loader(_load_handle)
