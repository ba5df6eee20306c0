"""Calls for one replica or for all, while replicas are busy, restart and drain."""

import pytest

from aiokt.wire.errors import SessionLost
from aiokt.wire.schema.loading import WorkerState, worker_for
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.routing.directory import ReplicaDirectory
from aiokt_gateway.routing.open_sessions import RETURN_TIMEOUT, OpenSessions
from support.routed import RoutedService

pytestmark = pytest.mark.anyio

BROADCAST = {"broadcast": True}


def change(service, index, **fields):
    for name, value in fields.items():
        setattr(service.replicas[index], name, value)
    routed = [each for each in service.replicas if each.capacity and not each.draining]
    service.router.configure(
        Serving(), routed, None, [each for each in service.replicas if each not in routed]
    )


async def test_keys_wait_for_a_blocked_replica_and_leave_one_that_cannot_restart():
    service, keys = RoutedService(2, capacity=100), list("abcdefgh")
    for key in keys:
        service.call(key, {"affinity": key})
    homes = service.running()
    assert all(homes)
    service.end(*keys)

    change(service, 0, capacity=0)
    for key in keys:
        service.call(key, {"affinity": key})
    assert service.running() == [[], homes[1]]
    change(service, 0, capacity=100)
    assert service.running() == homes
    service.end(*keys)

    change(service, 0, capacity=0)
    for key in keys:
        service.call(key, {"affinity": key})
    change(service, 0, trouble="it cannot restart")
    assert sorted(service.running()[1]) == keys and not service.router.waiting


async def test_a_broadcast_that_waits_holds_up_no_other_call():
    service = RoutedService(2, capacity=1)
    change(service, 0, capacity=0, restarting=True)
    service.call("everywhere", BROADCAST)
    service.call("plain")
    assert service.running() == [[], ["plain"]]
    change(service, 0, capacity=1, restarting=False)
    assert [replica.in_flight for replica in service.replicas] == [1, 2]


async def test_a_draining_replica_gets_broadcasts_only_while_it_has_sessions():
    service = RoutedService(2, capacity=1)
    draining, _ = service.replicas
    draining.sessions.open("life", returning=False)
    change(service, 0, draining=True, workers=(WorkerState("life", "ready"),))
    service.call("first", BROADCAST)
    assert draining.in_flight == 1 and not draining.missed_broadcast
    draining.sessions.close("life")
    service.call("second", BROADCAST)
    assert draining.in_flight == 1 and draining.missed_broadcast


async def test_a_call_for_a_replica_that_begins_to_drain_leaves_a_queue_that_stands_still():
    service = RoutedService(1, capacity=1)
    for name, options in ("running", {}), ("plain", {}), ("named", {"replica": "replica-0"}):
        service.call(name, options)
    change(service, 0, draining=True)
    service.end("running")
    assert service.running() == [["named"]]


def test_no_session_is_taken_for_lost_before_the_replicas_are_known():
    directory, call = ReplicaDirectory("service"), {"replica": "gone", "session": "life"}
    assert directory.home(call) is None
    directory.update([], [])
    with pytest.raises(SessionLost):
        directory.home(call)


@pytest.mark.parametrize("status", ["busy", "starting", "failed"])
def test_within_a_pod_a_key_leaves_only_a_worker_that_has_failed(status):
    workers = [WorkerState(life, "ready") for life in "abc"]
    home = worker_for({"affinity": "key"}, workers)
    workers[home] = WorkerState(None, status)
    assert (worker_for({"affinity": "key"}, workers) != home) == (status == "failed")


def test_the_sessions_of_the_last_gateway_count_until_they_are_back_or_overdue():
    sessions = OpenSessions()
    sessions.await_return(2, now=0)
    sessions.open("worker", returning=True)
    assert (sessions.count(["worker"], now=1), sessions.count(["worker"], now=RETURN_TIMEOUT)) == (2, 1)
    assert sessions.count(["its successor"], now=RETURN_TIMEOUT) == 0
