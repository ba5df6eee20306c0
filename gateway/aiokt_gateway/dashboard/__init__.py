"""Serves the dashboard's files. They hold no data: the page asks routes/api.py for that, with a token."""

import functools
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def serve(request: Request) -> Response:
    """Not async, so that Starlette runs it in a thread."""
    name = request.path_params.get("file")
    if name in ("", "index.html"):  # the page finds its files and the API from its own address
        return RedirectResponse("../dashboard")
    found = _files().get(name or "index.html")
    if found is None:
        return PlainTextResponse("Not Found", 404)
    content, media_type = found
    return Response(content, headers=_HEADERS, media_type=media_type)


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    page = Path(__file__).with_name("page")
    paths = (path for path in page.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(page).as_posix(): (path.read_bytes(), _TYPES[path.suffix]) for path in paths}
