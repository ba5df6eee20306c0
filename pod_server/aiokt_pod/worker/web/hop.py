"""An ASGI app that hands each request to the server on a port, with the prefix taken off its path."""

import contextlib
from urllib.parse import quote

import h11

from aiokt.wire.calls import web
from aiokt.wire.calls.web import Headers, Receive, Scope, Send
from aiokt.wire.errors import Error, ProtocolError, ServiceHealthError
from aiokt_pod.worker.background import beside
from aiokt_pod.worker.web.connections import Connection, ConnectionPool
from aiokt_pod.worker.web.prefix import relocated


class Hop:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        prefix = quote(scope["root_path"]).encode()
        query = scope["query_string"]
        target = scope["raw_path"].removeprefix(prefix) + (b"?" + query if query else b"")
        if scope["type"] == "websocket":
            from aiokt_pod.worker.web.socket_hop import carry

            await carry(self._pool, target, scope, receive, send)
            return
        try:
            connection = await self._pool.take()
        except OSError as error:
            raise Error(f"the app takes no connection: {error}", status_code=502) from None
        try:
            await self._exchange(connection, prefix, target, scope, receive, send)
        except h11.LocalProtocolError as error:
            raise ProtocolError(f"the request cannot be passed on: {error}") from None
        except (OSError, h11.RemoteProtocolError) as error:
            raise Error(f"the app gave no complete response: {error}", status_code=502) from None
        finally:
            self._pool.give_back(connection)

    async def _exchange(
        self, connection: Connection, prefix: bytes, target: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        headers: Headers = scope["headers"]
        host = web.header(headers, b"host")
        if host is None:
            headers.append((b"host", b"localhost"))
        # The first piece tells whether a request with no length has a body.
        first = await receive()
        body, more = first.get("body", b""), first.get("more_body", False)
        if (body or more) and web.header(headers, b"content-length") is None:
            headers.append((b"transfer-encoding", b"chunked"))
        request = h11.Request(method=scope["method"], target=target, headers=headers)
        await connection.send(request, h11.Data(body), *([] if more else [h11.EndOfMessage()]))

        async with beside(_upload(connection, receive)) if more else contextlib.nullcontext():
            response = await connection.response()
            answer = [
                (name, relocated(value, prefix, host) if name == b"location" else value)
                for name, value in web.end_to_end(response.headers)
            ]
            await send({"type": "http.response.start", "status": response.status_code, "headers": answer})
            more = True
            while more:
                body, more = await connection.read()
                await send({"type": "http.response.body", "body": body, "more_body": more})

    def close(self) -> None:
        self._pool.close()

    async def probe(self, path: str | None) -> None:
        """Raise unless the server takes a connection, and answers a GET of `path` without an error."""
        try:
            with contextlib.closing(await self._pool.connect()) as connection:
                if path is None:
                    return
                headers = [("host", f"localhost:{self._pool.port}"), ("connection", "close")]
                target = quote("/" + path.removeprefix("/"), safe="/?&=%:,+@")
                await connection.send(
                    h11.Request(method="GET", target=target, headers=headers), h11.EndOfMessage()
                )
                status = (await connection.response()).status_code
                while (await connection.read())[1]:
                    pass
        except (OSError, h11.RemoteProtocolError) as error:
            raise ServiceHealthError(f"port {self._pool.port} does not answer: {error}") from None
        if status >= 400:
            raise ServiceHealthError(f"GET {path} answered {status}")


async def _upload(connection: Connection, receive: Receive) -> None:
    # A server may answer early and stop reading. Its answer, or the lack of one, is the outcome.
    with contextlib.suppress(OSError, h11.LocalProtocolError):
        while (message := await receive())["type"] == "http.request":
            await connection.send(h11.Data(message["body"]))
            if not message["more_body"]:
                await connection.send(h11.EndOfMessage())
                return
