import pytest

from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.protocol.frames import ERROR
from support.routed import RoutedService

pytestmark = pytest.mark.anyio


async def test_a_call_back_to_a_full_service_is_refused_at_once_only_from_an_earlier_releases_worker():
    service = RoutedService(replicas=1, capacity=1)
    service.call("outer")
    service.call("watched", {"via": "service,other", "wait": "1"})
    service.call("earlier", {"via": "service,other"})
    [(_, number, _, failure)] = [frame for frame in service.replies if frame[0] == ERROR]
    assert number == 3 and "waits for this one" in str(unpack_failure(failure))
    service.end("outer")
    service.router.refill()
    assert service.running() == [["watched"]]
