import pytest

from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.protocol.frames import ERROR
from aiokt.wire.schema.spec import Serving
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


async def test_calls_that_wait_for_a_full_service_look_only_at_the_replicas_that_were_freed():
    service, looked_at = RoutedService(replicas=100, capacity=1), []
    for number in range(103):
        service.call(str(number))
    service.router.refill()
    pick = service.router._pick
    service.router._pick = lambda replicas: (looked_at.append(len(replicas)), pick(replicas))[1]
    service.end("7", "50")
    assert sorted(service.running()[7] + service.running()[50]) == ["100", "101"] and max(looked_at) == 1
    service.cancel("102")
    service.end("9")  # with no call waiting
    service.call("late")
    assert service.running()[9] == ["late"]


async def test_a_call_for_a_replica_that_was_passed_over_goes_on_if_that_is_back_by_the_next_pass():
    service = RoutedService(replicas=2, capacity=1)
    service.router.pass_over(first := service.replicas[0])
    service.call("named", {"replica": first.name})
    service.call("any")
    assert service.running() == [[], ["any"]]
    first.capacity, first.restarting = 1, False
    service.router.configure(Serving(), service.replicas, None)
    assert service.running() == [["named"], ["any"]]
