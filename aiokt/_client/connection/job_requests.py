"""Asking about jobs. Every such operation is safe to repeat, so a restart of the gateway is only a delay."""

import asyncio
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from aiokt._client.connection import repeating
from aiokt._client.connection.repeating import SessionSource

if TYPE_CHECKING:
    from aiokt._client.connection.session import ClientSession

FEATURE = "job_control"  # in the welcome of a gateway that has more than the first release's operations

# A session may have only so many operations open. Those that may wait long leave room for the rest.
_turns: WeakKeyDictionary["ClientSession", dict[bool, asyncio.Semaphore]] = WeakKeyDictionary()


async def ask_in_turn(session: "ClientSession", operation: str, arguments: dict[str, Any]) -> Any:
    from aiokt.wire.calls.operations import operate

    if session not in _turns:
        _turns[session] = {True: asyncio.Semaphore(2048), False: asyncio.Semaphore(512)}
    async with _turns[session][operation == "jobs.result"]:
        return await operate(session.caller, operation, arguments)


async def ask_about_job(
    client: SessionSource, namespace: str, service: str, operation: str, arguments: dict[str, Any]
) -> Any:
    return await repeating.repeat(
        client,
        namespace,
        lambda session: ask_in_turn(session, operation, arguments),
        service=service,
        patient=True,
    )
