"""Asking the gateway: a note goes out, and an operation brings the answer. All are safe to repeat."""

import asyncio
import itertools
from typing import Any

from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.errors import GatewayUnavailable
from aiokt.wire.protocol.endpoints import Callee

_AT_ONCE = 32


class GatewayRequests:
    def __init__(self) -> None:
        self._gateway: Callee | None = None
        self._open: dict[int, tuple[list[Any], asyncio.Future[Any]]] = {}
        self._numbers = itertools.count(1)
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._window = 0.0
        self._giving_up: asyncio.TimerHandle | None = None

    def attach(self, gateway: Callee, window: float) -> None:
        """Once its session has ended, requests wait `window` seconds for the next."""
        self._gateway, self._window = gateway, window
        if self._giving_up is not None:
            self._giving_up.cancel()
            self._giving_up = None
        for request, _ in self._open.values():
            gateway.note("request", request)

    def detach(self) -> None:
        self._gateway = None
        self._give_up_in_time()

    async def ask(self, name: str, arguments: dict[str, Any]) -> Any:
        async with self._turns:
            number, answer = next(self._numbers), asyncio.get_running_loop().create_future()
            self._open[number] = (request := [number, name, arguments]), answer
            if self._gateway is not None:
                self._gateway.note("request", request)
            self._give_up_in_time()
            try:
                return await answer
            finally:
                del self._open[number]

    async def answer(self, number: int, answer: Any = None, failure: bytes | None = None) -> None:
        if number in self._open and not (waiting := self._open[number][1]).done():
            waiting.set_result(answer) if failure is None else waiting.set_exception(unpack_failure(failure))

    def _give_up_in_time(self) -> None:
        if self._gateway is None and self._open and self._giving_up is None:
            self._giving_up = asyncio.get_running_loop().call_later(self._window, self._give_up)

    def _give_up(self) -> None:
        self._giving_up = None
        for _, waiting in self._open.values():
            if not waiting.done():
                waiting.set_exception(GatewayUnavailable("the pod has no gateway to ask for data"))
