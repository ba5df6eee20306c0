"""Keeping an app under the gateway's prefix, of which it need not know."""

import re
from urllib.parse import quote, urlsplit

from aiokt.wire.calls import web
from aiokt.wire.calls.web import App, Headers, Receive, Scope, Send, WebRequest

# The gateway's own routes and other services' apps, which an app that knows of the gateway may point to.
_GATEWAY_ROUTE = re.compile(rb"(?:(?:https?:)?//[^/]*)?/(?:_|[^/]+/[^/]+/http)(?:[/?#]|$)")
_COOKIE_PATH = re.compile(rb"(;\s*path\s*=\s*)(/[^;\s]+)", re.IGNORECASE)
_MIDDLEWARE_DEPTH = 32


def with_root_below_prefix(app: App) -> App:
    """`FastAPI(root_path=...)` would put its own root in place of the prefix, and then match no route."""
    holder: object = app
    for _ in range(_MIDDLEWARE_DEPTH):
        attributes = getattr(holder, "__dict__", {})
        if any(kind.__module__ == "fastapi.applications" for kind in type(holder).__mro__):
            break
        holder = attributes.get("app")
    else:
        return app
    if not attributes.get("root_path"):
        return app
    own, attributes["root_path"] = attributes["root_path"].rstrip("/"), ""

    async def rooted(scope: Scope, receive: Receive, send: Send) -> None:
        # As under a server of its own, a route answers both with that root and without.
        if "path" in scope and f"{scope['path']}/".startswith(f"{scope['root_path']}{own}/"):
            scope["root_path"] += own
        await app(scope, receive, send)

    return rooted


def under_prefix(headers: Headers, request: WebRequest) -> Headers:
    """Put the prefix before the paths of a response's redirect and cookies, where they lack it."""
    for index, (name, value) in enumerate(headers):
        if (field := name.lower()) == b"location" and not _GATEWAY_ROUTE.match(value):
            host = web.header(request.headers, b"host")
            headers[index] = name, relocated(value, quote(request.prefix).encode(), host)
        elif field == b"set-cookie":
            headers[index] = name, _with_cookie_path(value, quote(request.prefix).encode())
    return headers


def _with_cookie_path(cookie: bytes, prefix: bytes) -> bytes:
    found = _COOKIE_PATH.search(cookie)
    if found is None or _GATEWAY_ROUTE.match(found[2]):
        return cookie
    path = found[2].rstrip(b"/") + b"/"
    if prefix.startswith(path) or path.startswith(prefix + b"/"):
        return cookie  # it reaches the app as it is
    return cookie[: found.start(2)] + prefix + cookie[found.start(2) :]


def relocated(location: bytes, prefix: bytes, host: bytes | None) -> bytes:
    try:
        parts = urlsplit(location)
    except ValueError:
        return location
    ours = parts.netloc == host or not (parts.scheme or parts.netloc)
    if ours and parts.path.startswith(b"/") and not (parts.path + b"/").startswith(prefix + b"/"):
        start = location.index(parts.netloc, len(parts.scheme)) + len(parts.netloc)
        return prefix + location[start:]
    return location
