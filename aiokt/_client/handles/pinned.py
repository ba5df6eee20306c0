"""`session()`: a block whose handle calls one worker, which a scale-down waits for."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, Generic, TypeVar

from aiokt._blocking import run
from aiokt._client.handles.handle import Handle
from aiokt.wire.errors import Error

H = TypeVar("H", bound=Handle[Any])


class Session(Generic[H]):
    def __init__(self, handle: H) -> None:
        if handle._options.affinity is not None:
            raise ValueError("affinity and session() both choose a worker; use one of them")
        self._handle = handle
        self._leaving: contextlib.AsyncExitStack | None = None

    async def __aenter__(self) -> H:
        if self._leaving is not None:
            raise RuntimeError("this session is open already; call session() for another")
        self._leaving = contextlib.AsyncExitStack()
        try:
            async with self._handle._in_time("waiting for a worker of"):
                return await self._open(self._leaving)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        leaving, self._leaving = self._leaving, None
        if leaving is not None:
            await leaving.aclose()

    def __enter__(self) -> H:
        return run(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        run(self.__aexit__())

    async def _open(self, leaving: contextlib.AsyncExitStack) -> H:
        service, options = self._handle._service, self._handle._options
        info = await service.resolve()
        await service.require_pinning("session()")
        assert service.client is not None
        arguments = {"name": info.name, "replica": options.replica, "worker": options.session}
        hold = service.client._follow("sessions.hold", arguments, info.namespace)
        leaving.push_async_callback(hold.aclose)
        pin = await anext(hold)
        holding = asyncio.create_task(_carry_on(hold), context=contextvars.Context())
        leaving.push_async_callback(asyncio.wait, [holding])
        leaving.callback(holding.cancel)
        pinned = self._handle._copy()
        pinned._options = replace(options, replica=pin["replica"], session=pin["worker"])
        return pinned


async def _carry_on(hold: AsyncGenerator[Any, None]) -> None:
    """With each next gateway. Whatever ends that, the session's calls will meet too."""
    with contextlib.suppress(Error):
        async for _ in hold:
            pass
