import random
from types import SimpleNamespace

import pytest

from aiokt.wire.codecs.failures import unpack_failure
from aiokt.wire.protocol.frames import CALL, ERROR, REQUESTS, fault
from aiokt_gateway.routing.queue import FairQueue
from support.routed import RoutedService

pytestmark = pytest.mark.anyio


async def test_the_highest_goes_first_and_callers_take_turns_within_a_priority():
    service = RoutedService(replicas=1, capacity=1)
    for name in "running", "low 1", "low 2":
        service.call(name, {"priority": -1})
    for name in "a1", "a2", "a3":
        service.call(name)
    for name in "b1", "b2":
        service.call(name, caller=service.other_caller)
    service.call("cancelled", {"priority": 9})
    service.call("high", {"priority": 5})
    service.cancel("cancelled")
    assert service.run_all() == ["running", "high", "a1", "b1", "a2", "b2", "a3", "low 1", "low 2"]
    assert service.router.waiting == 0


async def test_calls_that_wait_for_one_replica_give_way_too():
    service = RoutedService(replicas=1, capacity=1)
    for name in "running", "low 1", "low 2":
        service.call(name, {"affinity": "key", "priority": -1})
    service.call("pinned", {"replica": "replica-0", "priority": 2})
    service.call("balanced", {"priority": 1})
    service.call("balanced low", {"priority": -1})
    assert service.run_all() == ["running", "pinned", "balanced", "low 1", "low 2", "balanced low"]


@pytest.mark.parametrize("options", [{}, {"affinity": "key"}])
async def test_max_queued_counts_only_the_calls_that_would_be_ahead(options):
    service = RoutedService(replicas=1, capacity=1, max_queued=2)
    for name in "running", "low 1", "low 2", "low 3":
        service.call(name, {"priority": -1, **options})
    for name in "live 1", "live 2", "live 3":
        service.call(name)
    refusals = [str(unpack_failure(frame[3])) for frame in service.replies if frame[0] == ERROR]
    assert refusals == ["service has 2 calls waiting, and max_queued=2"] * 2
    assert service.run_all() == ["running", "live 1", "live 2", "low 1", "low 2"]


async def test_after_a_deadlock_a_nested_call_overtakes_higher_priorities():
    service = RoutedService(replicas=1, capacity=1)
    service.call("running")
    service.call("outer", {"priority": 5})
    service.call("nested", {"via": "other", "wait": "1"}, service.other_caller)
    service.router.hurry_nested()
    assert service.run_all() == ["running", "nested", "outer"]


def test_a_priority_out_of_range_is_a_malformed_call():
    faults = [fault([CALL, 1, "s", "", "", {"priority": p}, b""], REQUESTS) for p in (-101, -100, 100, 101)]
    assert [each is None for each in faults] == [False, True, True, False]


class Item(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__


@pytest.mark.parametrize("seed", range(10))
def test_whatever_is_paused_or_removed_the_next_is_the_oldest_of_its_caller_at_the_top(seed):
    pick, queue, items = random.Random(seed), FairQueue(), []
    for _ in range(400):
        caller, action = pick.randrange(3), pick.random()
        if action < 0.5:
            items.append(Item(caller=caller, options={"priority": pick.randrange(-2, 3)}))
            queue.add(caller, items[-1])
        elif action < 0.85 and items:
            item = items.pop(pick.randrange(len(items)))
            assert queue.remove(item.caller, item) and not queue.remove(item.caller, item)
        else:
            (queue.unpause if caller in queue.paused else queue.pause)(caller)
        due = [item for item in items if item.caller not in queue.paused]
        assert queue.size == len(due) and set(queue) == set(items)
        if due:
            head = queue.peek()
            assert head is max(due, key=lambda item: (item.options["priority"], item.caller == head.caller))
