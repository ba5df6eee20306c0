"""What becomes of one HTTP request or WebSocket, as seen through its `receive` and `send`."""

from starlette.types import Message, Receive, Scope, Send

from aiokt.wire.calls.web import header

_TEXT_LIMIT = 500
_STATUSES = {"websocket.accept": 101, "websocket.close": 403}  # of a handshake that ends so


class WatchedRequest:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request_id = as_text(header(scope["headers"], b"x-request-id"))
        self.status = 0  # until the reply begins
        self.sent = 0  # bytes of the reply's body
        self.is_complete = self.client_left = False
        self._receive = receive
        self._send = send

    async def receive(self) -> Message:
        message = await self._receive()
        self.client_left |= message["type"] == "http.disconnect" and not self.is_complete
        return message

    async def send(self, message: Message) -> None:
        if "status" in message:
            self.status = message["status"]
            self.request_id = as_text(header(message["headers"], b"x-request-id")) or self.request_id
        elif message["type"].endswith(".body"):
            self.sent += len(message.get("body", b""))
            self.is_complete = not message.get("more_body")
        elif not self.status:
            self.status = _STATUSES.get(message["type"], 0)
        await self._send(message)


def as_text(value: bytes | None) -> str:
    """The start of what a client wrote."""
    return (value or b"")[:_TEXT_LIMIT].decode("latin-1")
