"""Waits for what has no event. One that fails says for what, and leaves the test's loop usable."""

import asyncio
import contextlib

import aiokt as kt
from aiokt._client.client import default_client

PATIENCE = 60  # seconds


async def status_when(name, condition, client=None):
    """It asks again and again, since a watch does not tell of counts, and through a change of gateway."""
    status = None
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            while True:
                with contextlib.suppress(kt.TransientError):
                    if condition(status := await (client or default_client()).status(name)):
                        return status
                await asyncio.sleep(0.02)
    raise AssertionError(f"{name} never got there: {status}")


def in_flight(status):
    return sum(replica.in_flight for replica in status.replicas)
