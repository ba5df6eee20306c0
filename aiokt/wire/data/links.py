"""A brief link to a pod, for the operations that a grant allows. Unlike a session, it is never resumed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from aiokt.wire.calls.operations import OperationRunner, operate
from aiokt.wire.errors import CallLost, ProtocolError
from aiokt.wire.protocol.channel import Channel
from aiokt.wire.protocol.endpoints import Callee, Caller, Endpoint
from aiokt.wire.storage.blobs import Operate
from aiokt.wire.transport.dial import DIAL_TIMEOUT, dial
from aiokt.wire.transport.link import Link
from aiokt.wire.transport.sessions import SILENCE_TIMEOUT, carry

_OWN_DIAL_TIMEOUT = 120.0  # the dialer's own loop may be kept busy by the user's code


@contextlib.asynccontextmanager
async def linked(url: str, *, is_own_pod: bool = False) -> AsyncIterator[Operate]:
    link, _ = await dial(url, timeout=_OWN_DIAL_TIMEOUT if is_own_pod else DIAL_TIMEOUT)
    caller = Caller()
    channel = _channel_for(caller)
    carrying = asyncio.create_task(_carry(channel, link, is_own_pod))
    try:
        yield partial(operate, caller)
    finally:
        carrying.cancel()
        link.abort()


async def serve(link: Link, perform: Callable[[str, dict[str, Any]], Any], *, is_own_pod: bool) -> None:
    """Until the dialer leaves."""
    runner = OperationRunner(perform)
    try:
        await _carry(_channel_for(Callee(runner.start)), link, is_own_pod)
    finally:
        link.abort()
        await runner.aclose()


def _channel_for(endpoint: Endpoint) -> Channel:
    return Channel(endpoint, asyncio.get_running_loop().call_soon)


async def _carry(channel: Channel, link: Link, is_own_pod: bool) -> None:
    try:
        with contextlib.suppress(ProtocolError):
            await carry(channel, link, silence_timeout=None if is_own_pod else SILENCE_TIMEOUT)
    finally:
        channel.close(CallLost("the pod closed the connection, or fell silent"))
