"""uvicorn's HTTP protocol, with bounds on a request's head, which comes before any token is checked."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_LIMIT = 64 * 1024
_TOO_LARGE = b"a request's address and headers may hold at most %d KiB\n" % (HEAD_LIMIT >> 10)
_REFUSAL = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n" + _TOO_LARGE


class BoundedProtocol(HttpToolsProtocol):
    _head_bytes: int | None = 0  # None during a body
    _head_due: float | None = None  # while one is awaited
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        super().connection_lost(exc)

    def handle_websocket_upgrade(self) -> None:
        self._stop_head_timer()  # another protocol will hear of the connection's end
        super().handle_websocket_upgrade()

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if not self._head_bytes or self.transport.is_closing():
            return
        if self._head_bytes > HEAD_LIMIT:
            self.transport.write(_REFUSAL)
            self.transport.close()
        elif self._head_due is None and (self.cycle is None or self.cycle.response_complete):
            self._await_head()

    def on_headers_complete(self) -> None:
        self._head_bytes = self._head_due = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _await_head(self) -> None:
        self._head_due = self.loop.time() + self.timeout_keep_alive
        if self._head_timer is None:  # one timer outlasts many requests
            self._head_timer = self.loop.call_at(self._head_due, self._check_head)

    def _stop_head_timer(self) -> None:
        self._head_bytes = None
        if self._head_timer is not None:
            self._head_timer.cancel()

    def _check_head(self) -> None:
        self._head_timer = None
        if self._head_due is not None and self._head_due <= self.loop.time():
            self.transport.close()
        elif self._head_due is not None:
            self._head_timer = self.loop.call_at(self._head_due, self._check_head)
