import pytest

from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.schema.resuming import Holdings
from aiokt_gateway.routing import destination


def test_a_pod_cannot_fill_the_gateway_with_what_it_says_it_holds(monkeypatch):
    monkeypatch.setattr(destination, "_TOLD_LIMIT", 10)
    pod = destination.Destination("pod", Caller())
    pod.take_note("held", [["client", number] for number in range(11)])
    with pytest.raises(ValueError, match="10 calls at most"):
        pod.take_note("expired", [["client", 1]])


def test_a_pod_has_one_life_in_a_session():
    pod = destination.Destination("pod", Caller())
    pod.take_holdings("first", Holdings())
    with pytest.raises(ValueError, match="one life"):
        pod.take_holdings("second", Holdings())
    pod.begin_session(Caller())
    pod.take_holdings("second", Holdings())
    assert pod.life == "pod/second"
