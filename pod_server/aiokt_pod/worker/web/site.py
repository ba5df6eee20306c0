"""Answers calls with the option `asgi` by running an ASGI app."""

import asyncio
import traceback
from typing import Any

from aiokt.wire.calls.response import Response
from aiokt.wire.calls.web import App, WebRequest
from aiokt.wire.codecs import plain
from aiokt.wire.errors import ProtocolError
from aiokt_pod.worker import cuda_errors
from aiokt_pod.worker.web.exchange import Exchange, HttpExchange, SocketExchange


class AsgiHost:
    def __init__(self, app: App, state: dict[str, Any]) -> None:
        self._app = app
        self._state = state
        self._running = 0
        self._idle = asyncio.Event()

    async def serve(self, response: Response) -> None:
        """Run the app for one request. It may go on after its answer, as background tasks do."""
        try:
            request = WebRequest(*plain.unpack(await response.arguments()))
            exchange = (SocketExchange if request.scheme in ("ws", "wss") else HttpExchange)(
                request, response
            )
            scope = exchange.scope(self._state.copy())
        except (TypeError, ValueError, AttributeError) as error:
            raise ProtocolError(f"the arguments are not a web request: {error}") from None
        self._running += 1
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except (Exception, SystemExit) as error:
            cuda_errors.review(error)
            if not response.cancelled:
                self._report(error, exchange)
        else:
            exchange.conclude()
        finally:
            exchange.abandon()
            self._running -= 1
            self._idle.set()

    def _report(self, error: BaseException, exchange: Exchange) -> None:
        # The traceback is for the service's logs. The caller may be anyone on the web.
        traceback.print_exception(error)
        exchange.crash()

    async def check_health(self) -> None:
        """An app in this process is as healthy as the process."""

    async def drain(self) -> None:
        while self._running:
            self._idle.clear()
            await self._idle.wait()
