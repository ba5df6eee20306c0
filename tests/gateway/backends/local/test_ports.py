"""The ports that local gangs are given."""

import socket

import pytest

import aiokt as kt
from aiokt_gateway.backends.local import ports


def test_a_port_is_given_out_only_while_nothing_has_it(monkeypatch):
    block = ports.PortBlock(1)
    port = block.ports.start
    monkeypatch.setattr(ports, "_RANGE", range(port, port + 2))
    with pytest.raises(kt.ResourceNotAvailableError):
        ports.PortBlock(1)
    with socket.create_server(("127.0.0.1", port)):
        del block
        with pytest.raises(kt.ResourceNotAvailableError):
            ports.PortBlock(1)
    assert ports.PortBlock(1).ports.start == port
