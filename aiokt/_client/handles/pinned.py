"""`session()`: a block whose handle calls one worker, which a scale-down waits for."""

import asyncio
import contextlib
import contextvars
from dataclasses import replace
from typing import Any, Generic, TypeVar

from aiokt._blocking import run
from aiokt._client.handles.handle import Handle

H = TypeVar("H", bound=Handle[Any])


class Session(Generic[H]):
    def __init__(self, handle: H) -> None:
        if handle._options.affinity is not None:
            raise ValueError("affinity and session() both choose a worker; use one of them")
        self._handle = handle
        self._holding: asyncio.Task[None] | None = None

    async def __aenter__(self) -> H:
        if self._holding is not None:
            raise RuntimeError("this session is open already; call session() for another")
        opened: asyncio.Future[H] = asyncio.get_running_loop().create_future()
        self._holding = asyncio.create_task(self._hold(opened), context=contextvars.Context())
        try:
            async with self._handle._in_time("waiting for a worker of"):
                return await opened
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        holding, self._holding = self._holding, None
        if holding is not None:
            holding.cancel()
            await asyncio.wait([holding])

    def __enter__(self) -> H:
        return run(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        run(self.__aexit__())

    async def _hold(self, opened: asyncio.Future[H]) -> None:
        """Under each gateway in turn, until it is cancelled."""
        service, options = self._handle._service, self._handle._options
        try:
            await service.require("pinning", "session()")
            client, info = await service.connected()
            arguments = {"name": info.name, "replica": options.replica, "worker": options.session}
            async with contextlib.aclosing(
                client._follow("sessions.hold", arguments, info.namespace)
            ) as pins:
                async for pin in pins:
                    if not opened.done():
                        pinned = self._handle._copy()
                        pinned._options = replace(options, replica=pin["replica"], session=pin["worker"])
                        opened.set_result(pinned)
        except Exception as error:  # once it is open, the session's calls meet the same trouble
            if not opened.done():
                opened.set_exception(error)
