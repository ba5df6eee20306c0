"""Asking a local gateway to exit, over a connection that never starts one."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import anyio

from aiokt._client.connection.address import Address
from aiokt._tasks import task_group
from aiokt.wire.calls.operations import operate
from aiokt.wire.errors import CallLost
from aiokt.wire.transport.dial import dial
from aiokt.wire.transport.sessions import Dialer


def ask_to_exit(address: Address, *, if_idle: bool, within: float) -> bool:
    """Whether it will. Blocks."""
    with ThreadPoolExecutor(1) as thread:  # this one may be running a loop
        return thread.submit(asyncio.run, _ask(address, if_idle, within)).result()


async def _ask(address: Address, if_idle: bool, within: float) -> bool:
    link, _ = await dial(address.url, tls=address.tls)
    dialer = Dialer()
    await dialer.greet(link, {"token": address.token, "namespace": "default"})

    async def carry() -> None:
        await dialer.carry(link)
        dialer.close(CallLost("the gateway closed the connection"))

    async with task_group() as tasks:
        tasks.start_soon(carry)
        try:
            with anyio.fail_after(within):
                leaving = await operate(dialer.caller, "shutdown", {"if_idle": if_idle})
        finally:
            dialer.close(CallLost("the gateway was asked to stop"))
            link.abort()
    return leaving is not False
