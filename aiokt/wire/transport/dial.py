"""Open a WebSocket, and take its connection over as a Link."""

import ssl
from collections.abc import Mapping
from typing import Any

from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus, WebSocketException

from aiokt.wire.transport.link import Link

CHANNEL_PATH = "/_/channel"
DIAL_TIMEOUT = 10.0


class Rejected(ConnectionError):
    """An HTTP server answered, but did not open the WebSocket."""

    def __init__(self, status: int, body: str, retry_after: str | None = None) -> None:
        super().__init__(f"HTTP {status}: {body[:300]}")
        self.status = status
        self.body = body
        self.retry_after = retry_after


async def dial(
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
    proxy: str | bool = False,
    timeout: float = DIAL_TIMEOUT,
    **socket_options: Any,
) -> tuple[Link, Mapping[str, str]]:
    """Connect to the channel under `url` (http or https). Gives the link and the reply's headers.

    `proxy=True` honours the environment's proxy settings. Any failure is an OSError.
    """
    if tls is not None:
        socket_options["ssl"] = tls
    try:
        websocket = await connect(
            "ws" + url.removeprefix("http").rstrip("/") + CHANNEL_PATH,
            additional_headers=headers,
            proxy=proxy or None,
            compression=None,
            ping_interval=None,
            open_timeout=timeout,
            **socket_options,
        )
    except InvalidStatus as error:
        answer = error.response
        retry_after = next(iter(answer.headers.get_all("Retry-After")), None)
        raise Rejected(answer.status_code, answer.body.decode(errors="replace"), retry_after) from None
    except (WebSocketException, EOFError) as error:
        raise ConnectionError(str(error)) from None
    # The dialer speaks first, so no message can have reached the library.
    transport, link = websocket.transport, Link(dialer=True)
    if transport.is_closing() or websocket.response is None:
        raise ConnectionAbortedError("the connection closed right after it opened")
    link.connection_made(transport)
    transport.set_protocol(link)
    return link, websocket.response.headers
