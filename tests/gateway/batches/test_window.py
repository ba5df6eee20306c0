from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.batches.window import Window
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.router import ServiceRouter


def size(window, *capacities, threads=None, max_queued=None):
    router = ServiceRouter("work")
    router.configure(
        Serving(), [Destination(str(n), Caller(), capacity=c) for n, c in enumerate(capacities)], None
    )
    return window.size(router, running=0, threads=threads, max_queued=max_queued)


def test_some_items_wait_in_the_queue_as_far_as_it_has_room():
    assert [size(Window()), size(Window(), 32, threads=32), size(Window(), 1000)] == [1, 49, 1501]
    assert size(Window(), 32, max_queued=4) == 34


def test_only_brief_items_wait_for_a_thread():
    slow, brief = Window(), Window()
    for turn in range(500):
        slow.count_turn(16, now=turn * 10)
        brief.count_turn(16, now=turn / 100)
    assert size(slow, 1000, 1000, 0, threads=32) == 64
    assert size(brief, 1000, 1000, 0, threads=32) == 64 + 63
