"""The search for the call that kills a worker, on a router whose replicas are only tables of calls."""

import pytest

from aiokt.wire.calls.suspicion import shared, suspicion_after
from aiokt.wire.codecs.failures import pack_failure, unpack_failure
from aiokt.wire.errors import PodTerminatedError, WorkerCrashed
from support.routed import RoutedService

pytestmark = pytest.mark.anyio


def apart(company, seconds=10.0):
    return {"apart": company, "apart_for": seconds}


async def test_suspects_go_first_and_in_groups_and_the_replica_then_opens():
    service = RoutedService(replicas=1, capacity=8)
    for name in "abc":
        service.call(name, apart(2))
    service.call("alone", apart(1))
    service.review()
    service.call("ordinary")
    assert service.running() == [["alone"]]
    service.end("alone")
    assert service.running() == [["a", "b"]]
    service.end("a", "b")
    assert service.running() == [["c"]] and "run again apart" in service.router.holdup
    service.end("c")
    assert service.running() == [["ordinary"]] and not (service.router.waiting or service.router.holdup)


async def test_half_of_the_replicas_stay_open():
    service = RoutedService(replicas=4, capacity=8)
    for name in "abcdef":
        service.call(name, apart(1))
    service.review()
    for name in "xy":
        service.call(name)
    assert sorted(service.running()) == [["a"], ["b"], ["x"], ["y"]]


async def test_neither_a_suspect_nor_a_call_before_it_holds_a_replica_for_ever():
    service = RoutedService(replicas=1, capacity=8)
    service.call("endless")
    service.call("suspect", apart(1))
    service.review()
    service.call("ordinary")
    service.review(after=9)
    assert service.running() == [["endless"]]
    service.review(after=2)
    service.review(after=9)
    assert service.running() == [["endless", "suspect"]]
    service.review(after=2)
    assert service.running() == [["endless", "suspect", "ordinary"]]


async def test_a_suspect_can_call_its_own_service_and_be_cancelled_while_it_waits():
    service = RoutedService(replicas=1, capacity=8)
    service.call("first", apart(1))
    service.call("second", apart(1))
    service.review()
    service.call("nested", {"via": "service"})
    service.cancel("second")
    service.end("first")
    assert service.running() == [["nested"]] and not service.router.waiting


def test_groups_shrink_to_one_and_the_search_has_an_end():
    suspicion, companies = None, []
    while suspicion := suspicion_after(shared(WorkerCrashed("died"), 1000, 4.0), suspicion):
        companies.append(suspicion.company)
        assert suspicion.seconds > 4
    assert companies == [125, 15] + [1] * 10


def test_only_a_shared_loss_of_the_calls_own_worker_is_free():
    loss = shared(PodTerminatedError("pod", "OOMKilled"), 5, 1.0)
    arrived = unpack_failure(pack_failure(loss))
    assert arrived.oom_killed and suspicion_after(arrived, None).company == 1
    assert suspicion_after(unpack_failure(pack_failure(arrived, with_traceback=True)), None) is None
    assert suspicion_after(WorkerCrashed("died"), None) is None
