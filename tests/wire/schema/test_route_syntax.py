import pytest

import aiokt as kt
from aiokt.wire.schema.routes import check_grant


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("", "must be a host"),
        ("/v1", "must be a host"),
        ("https://a.test/v1", "with no scheme"),
        ("a.test:8080/v1", "must have no port"),
        ("127.0.0.1/v1", "not an address"),
        ("[::1]", "not an address"),
        ("*.a.test", "must be ASCII letters"),
        ("bücher.test", "must be ASCII letters"),
        ("a.test\n", "must be ASCII letters"),
        *(
            (f"a.test{path}", "plain prefix")
            for path in ("/v1/*", "//v1", "/a/../b", "/a%2Fb", "/a?b", "/a\n")
        ),
        *((f"a.test{path}", "are the gateway's") for path in ("/health", "/metrics/", "/_", "/_/api")),
    ],
)
def test_a_bad_route_is_refused_at_once(route, message):
    with pytest.raises(ValueError, match=message):
        kt.Compute().serving(routes=[route])


@pytest.mark.parametrize(
    "host", ["a.test/v1", "*", "a.*.test", "aiokt-gateway.aiokt", "*.ml.svc.cluster.local"]
)
def test_a_bad_grant_is_refused(host):
    with pytest.raises(ValueError, match="--host"):
        check_grant(host)
