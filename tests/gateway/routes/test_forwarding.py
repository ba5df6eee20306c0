"""What is believed of a proxy's headers."""

import pytest

from aiokt.wire.schema.proxies import parse_network
from aiokt_gateway.routes.forwarding import Forwarding, TrustedProxies

PROXY, CLIENT = ("10.0.0.1", 5), ("192.0.2.7", 0)


def read(*lines, peer=PROXY):
    headers = [tuple(line.encode("latin-1").split(b": ", 1)) for line in lines]
    return TrustedProxies([parse_network("10.0.0.0/8"), parse_network("fd00::/8")]).read(headers, peer)


@pytest.mark.parametrize(
    ("lines", "client", "told"),
    [
        ([], PROXY, None),
        (["x-forwarded-proto: HTTPS"], PROXY, Forwarding("https")),
        (["x-forwarded-proto: wss", "x-forwarded-for: 192.0.2.7"], CLIENT, Forwarding("https")),
        (["x-forwarded-for: 10.9.9.9, 192.0.2.7, 10.0.0.2"], CLIENT, Forwarding(earlier="10.9.9.9")),
        (["x-forwarded-for: <b>", "x-forwarded-for: ::ffff:192.0.2.7"], CLIENT, Forwarding()),
        (["x-forwarded-for: 192.0.2.7, unknown"], PROXY, Forwarding(earlier="192.0.2.7")),
        (
            ["x-forwarded-for: 192.0.2.7, 10.0.0.2", "x-forwarded-proto: https, http"],
            CLIENT,
            Forwarding("https"),
        ),
        (["x-forwarded-for: 192.0.2.7", "x-forwarded-proto: https, http"], CLIENT, Forwarding("http")),
        (
            ["x-forwarded-host: a.test:8443", "x-forwarded-prefix: /a/"],
            PROXY,
            Forwarding("", "a.test:8443", "/a"),
        ),
        (
            ["x-forwarded-host: a/b", "x-forwarded-prefix: //b.test", "x-forwarded-proto: ftp"],
            PROXY,
            Forwarding(),
        ),
        (
            ['forwarded: For="[2001:db8::1]:47";Proto=https;Host=a.test, for="[fd00::2]";host=inner'],
            ("2001:db8::1", 47),
            Forwarding("https", "a.test"),
        ),
        (['forwarded: for=";proto=https, for=192.0.2.7;proto=http'], CLIENT, Forwarding("http")),
        (["forwarded: for=192.0.2.8;proto=https", "x-forwarded-for: 192.0.2.7"], CLIENT, Forwarding()),
    ],
)
def test_a_trusted_proxys_headers_are_read_from_the_end(lines, client, told):
    assert read(*lines) == (client, told)


def test_the_address_that_connected_decides_whether_they_count():
    lines = "x-forwarded-for: 192.0.2.7", "x-forwarded-proto: https"
    assert read(*lines, peer=("192.0.2.1", 5)) == (("192.0.2.1", 5), None)
    assert read(*lines, peer=("::ffff:10.0.0.1", 5)) == (CLIENT, Forwarding("https"))
