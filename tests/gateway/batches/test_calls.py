"""What a batch's session tells a real pod's held calls, and when."""

import types

import pytest

from aiokt.wire.calls.response import Response
from aiokt.wire.errors import CallLost
from aiokt.wire.protocol.endpoints import Callee, Caller, ignore, join
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.batches.calls import BatchCalls
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.origin import Origins
from aiokt_gateway.routing.resumer import Resumer
from aiokt_gateway.routing.router import ServiceRouter
from aiokt_gateway.service_key import ServiceKey
from aiokt_pod.calls.held import HeldCalls

pytestmark = pytest.mark.anyio


class OnePod:
    def __init__(self):
        self.started, self.timers, self.epoch = [], [], 0
        self.held = HeldCalls(lambda callee, frame: self.started.append(Response(callee, frame)), ignore)

    def next_gateway(self):
        self.held.detach()
        self.epoch += 1
        self.origins = Origins(self.epoch, lambda _, callback: self.timers.append(callback))
        router, self.replica = ServiceRouter("work"), Destination("pod", Caller(), capacity=8)
        resumer, self.session = Resumer(router, self.origins), Callee(self.held.take, trusting=True)
        self.replica.caller.on_note = self.replica.take_note
        self.session.on_note = lambda _, data: self.held.release(*data)
        join(self.replica.caller, self.session)
        self.held.attach(self.session)
        self.replica.take_holdings("life", self.held.holdings)
        resumer.take_stock([self.replica])
        router.configure(Serving(), [self.replica], None)
        parts = {"origins": self.origins, "router": router, "resumer": resumer, "wake": ignore}
        self.calls = BatchCalls(types.SimpleNamespace(key=ServiceKey("a", "work"), **parts), "batch", ignore)

    def send(self, number, since=None):
        self.calls.send(number, "", "", {}, b"", since)

    def run_timers(self):
        while self.timers:
            self.timers.pop()()

    def take(self):
        return [(ending.number, ending.data) for ending in self.calls.take_endings()]


@pytest.fixture
def pod():
    pod = OnePod()
    pod.next_gateway()
    return pod


async def test_a_pod_forgets_a_result_only_after_the_commit_that_has_it(pod):
    pod.send(1)
    assert pod.take() == []  # a commit begins
    pod.started[0].finish(b"one")
    pod.run_timers()
    pod.calls.stored()
    assert pod.held
    assert pod.take() == [(1, b"one")] and pod.held
    pod.calls.stored()
    assert not pod.held


async def test_a_stamp_counts_only_with_the_errors_that_came_before_it(pod):
    pod.send(1)
    before = pod.calls.stamp
    pod.replica.caller.close(CallLost())
    later = pod.origins.next_stamp()
    pod.run_timers()
    assert pod.calls.stamp == before
    assert (len(pod.take()), pod.calls.stamp) == (1, later)


async def test_a_large_result_that_was_never_stored_comes_again_from_its_start(pod):
    pod.send(1)
    since, result = pod.calls.stamp, bytes(range(256)) * 20_000
    pod.started[0].finish(result)
    assert pod.take() == [(1, [result])]
    pod.next_gateway()
    pod.send(1, since)
    assert pod.take() == [(1, [result])] and len(pod.started) == 1
