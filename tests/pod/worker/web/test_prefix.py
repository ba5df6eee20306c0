"""Which paths in a response get the prefix."""

import pytest

from aiokt.wire.calls.web import WebRequest
from aiokt_pod.worker.web.prefix import relocated, under_prefix, with_root_below_prefix

REQUEST = WebRequest("http", "GET", "/ns/app/http", b"/", b"", [(b"host", b"here")], None)


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (b"/login?next=/", b"/p/login?next=/"),
        (b"http://here/login", b"/p/login"),
        (b"/pages", b"/p/pages"),
        *(
            (same, same)
            for same in (b"/p", b"/p/login", b"login", b"//elsewhere/", b"https://elsewhere/", b"http://[")
        ),
    ],
)
def test_only_an_apps_redirects_to_itself_get_the_prefix(location, expected):
    assert relocated(location, b"/p", b"here") == expected


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        (b"Location", b"/", b"/ns/app/http/"),
        (b"location", b"/a/b/https", b"/ns/app/http/a/b/https"),
        (b"location", b"/ns/other/http/login", None),
        (b"location", b"http://here/ns/other/http?x", None),
        (b"location", b"/_/health", None),
        (b"Set-Cookie", b"a=1; path=/admin; Secure", b"a=1; path=/ns/app/http/admin; Secure"),
        (b"set-cookie", b"path=/admin", None),
        (b"set-cookie", b"a=1; Path=/", None),
        (b"set-cookie", b"a=1; Path=/ns", None),
        (b"set-cookie", b"a=1; Path=/ns/app/http/admin", None),
        (b"x-path", b"/login", None),
    ],
)
def test_paths_that_already_lead_somewhere_on_the_gateway_stay(name, value, expected):
    assert under_prefix([(name, value)], REQUEST) == [(name, expected or value)]


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
async def test_a_root_path_is_found_behind_middleware():
    fastapi = pytest.importorskip("fastapi")
    import httpx
    from starlette.middleware.gzip import GZipMiddleware

    api = fastapi.FastAPI(root_path="/v1")
    api.get("/v1x")(lambda: "reached")
    transport = httpx.ASGITransport(with_root_below_prefix(GZipMiddleware(api)), root_path="/p")
    async with httpx.AsyncClient(transport=transport, base_url="http://here/p") as http:
        assert [(await http.get(path)).json() for path in ("/v1x", "/v1/v1x")] == ["reached"] * 2
