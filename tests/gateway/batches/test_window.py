import pytest

from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.batches.window import Window
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.router import ServiceRouter
from support.routed import RoutedService


def size(window, *capacities, threads=None, max_queued=None):
    router = ServiceRouter("work")
    router.configure(
        Serving(), [Destination(str(n), Caller(), capacity=c) for n, c in enumerate(capacities)], None
    )
    return window.size(router, running=0, priority=0, threads=threads, max_queued=max_queued)


def test_a_few_items_wait_in_the_queue_as_far_as_it_has_room():
    assert [size(Window()), size(Window(), 32, threads=32), size(Window(), 1000)] == [1, 41, 1009]
    assert size(Window(), 32, max_queued=4) == 34


@pytest.mark.anyio
async def test_an_item_waits_for_every_slot_that_a_lower_priority_could_take():
    service = RoutedService(replicas=1, capacity=100)
    for name in range(101):
        service.call(str(name), {"priority": -1})
    sizes = [
        Window().size(service.router, running=0, priority=each, threads=None, max_queued=None)
        for each in (0, -1)
    ]
    assert sizes == [201, 109]


def test_only_brief_items_wait_for_a_thread():
    slow, brief = Window(), Window()
    for turn in range(500):
        slow.count_turn(16, now=turn * 10)
        brief.count_turn(16, now=turn / 100)
    assert size(slow, 1000, 1000, 0, threads=32) == 64
    assert size(brief, 1000, 1000, 0, threads=32) == 64 + 63
