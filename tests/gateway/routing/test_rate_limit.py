import random
import time
from unittest.mock import Mock

import pytest

from aiokt.wire.protocol.frames import ERROR
from aiokt.wire.schema.rates import parse_rate
from aiokt.wire.schema.spec import Code, ServiceSpec, Serving, Target
from aiokt_gateway.control.autoscaler import Sample
from aiokt_gateway.control.hopeless_calls import HopelessCalls
from aiokt_gateway.control.scaling import within_rate_limit
from aiokt_gateway.routing.pace import Pace
from support.routed import RoutedService

pytestmark = pytest.mark.anyio


def paced(limit):
    pace = Pace()
    pace.set_limit(limit)
    return pace


@pytest.mark.parametrize("limit", ["1/s", "7/s", "100/s", "30/m", "2/h"])
@pytest.mark.parametrize("seed", range(3))
def test_no_window_holds_too_many_through_lulls_hand_backs_late_starts_and_new_gateways(limit, seed):
    pick, (most, window) = random.Random(seed), parse_rate(limit)
    pace, now, starts, last_late = paced(limit), 0.0, [], 0.0
    late, late_by = None, 0  # a turn whose arguments are on their way, and for how many more turns
    for _ in range(2000):
        if late is not None and (late_by := late_by - 1) < 0:
            now += pick.random() * pace.wait(now)
            pace.start_late(late, now)
            starts.append(now)
            late, last_late = None, now
        now += pace.wait(now)
        turn, event = pace.take(now), pick.random()
        if event < 0.05:
            pace.give_back(turn)
        elif event < 0.05 + 0.3 / most and late is None:
            late, late_by = turn, pick.randrange(most)
        else:
            starts.append(now)
        if event > 0.98 and late is None and now > last_late + window:  # a new gateway knows of none
            pace = paced(limit)
            pace.assume_start(now)
        elif event > 0.97:
            now += pick.random() * 2 * window
    starts.sort()
    assert min(later - earlier for earlier, later in zip(starts, starts[most:], strict=False)) > window


@pytest.mark.parametrize("limit", ["100/s", "5000/s", "600/m"])
def test_timers_that_are_late_cost_nothing_of_the_rate(limit):
    pick, pace, now, (most, window) = random.Random(0), paced(limit), 0.0, parse_rate(limit)
    for _ in range(5000):
        if wait := pace.wait(now):
            now += wait + pick.uniform(0.001, 0.015)
        pace.take(now)
    assert now < 1.06 * 5000 * window / most


@pytest.mark.parametrize("text", ["100", 100, "0/s", "1.5/s", "100/d", "-1/s", "100/s\n", "1000000/s", ""])
def test_a_rate_that_cannot_be_read_is_refused(text):
    with pytest.raises(ValueError, match=r"rate_limit must be .* '100/s'"):
        parse_rate(text)


@pytest.mark.parametrize(
    "options", [{}, {"affinity": "key"}, {"via": "service"}, {"apart": 4}, {"broadcast": True}]
)
async def test_every_kind_of_call_waits_for_its_turn(options):
    service = RoutedService(replicas=1, capacity=5, rate_limit="1/m")
    for name in "first", "second", "third":
        service.call(name, dict(options))
    service.review()
    service.wait_for_turn(59)
    assert (service.replicas[0].in_flight, service.router.waiting) == (1, 2)
    service.wait_for_turn(2)
    assert (service.replicas[0].in_flight, service.router.waiting) == (2, 1)
    assert not [frame for frame in service.replies if frame[0] == ERROR]


async def test_a_turn_goes_to_the_highest_priority_and_not_to_a_newcomer():
    service = RoutedService(replicas=1, capacity=1, rate_limit="1/m")
    service.call("first")
    service.now += 61
    service.call("pinned", {"affinity": "key"})
    service.end("first")
    service.call("low", {"priority": -1})
    service.call("high", {"priority": 1})
    service.end("pinned")
    assert service.router.holdup == "calls wait for rate_limit=1/m"
    service.now += 61
    service.call("newcomer")
    service.wait_for_turn(0)
    assert service.running() == [["high"]]


async def test_a_call_that_is_handed_back_keeps_its_turn():
    service = RoutedService(replicas=1, capacity=2, rate_limit="1/h")
    service.call("first")
    service.call("second", caller=service.other_caller)
    service.end("first", unstarted=True)
    assert service.running() == [[]]
    service.wait_for_turn(0)
    assert service.running() == [["first"]]


async def test_a_probe_uses_no_turn():
    service = RoutedService(replicas=1, capacity=2, rate_limit="1/h")
    service.call("probe", {"probe": True})
    service.call("first")
    service.call("later probe", {"probe": True})
    assert service.running() == [["first"]] and service.router.waiting == 0


async def test_a_long_wait_for_the_limit_does_not_count_as_time_without_a_replica():
    service, now = RoutedService(replicas=1, capacity=1, rate_limit="1/h"), time.monotonic()
    service.call("first")
    service.call("second")
    state = Mock(router=service.router, replicas={}, never_served=None)
    state.serving.spec = ServiceSpec(Code(Target("fn", "f")), launch_timeout=900)
    gangs, provisioner = Mock(is_short=False), Mock()
    gangs.missed_quorum.return_value = provisioner.refusal_for.return_value = None
    hopeless = HopelessCalls(state, gangs, provisioner)
    hopeless.fail(now + 3000)
    service.router.configure(Serving(rate_limit="1/h"), [], None)
    hopeless.fail(now + 3001)
    assert service.router.waiting == 1
    hopeless.fail(now + 3901)
    assert service.router.waiting == 0


def load_of(service):
    sample = Sample(service.router.demand, 1000.0, None, None, (10.0,) * len(service.replicas))
    return within_rate_limit(sample, service.router)


@pytest.mark.parametrize(
    ("replicas", "capacity", "seconds", "least", "most"),
    [(0, 1, 0, 0, 10), (2, 32, 61, 0, 10), (1, 1, 0, 0, 10), (2, 1, 61, 20, 30)],
    ids=["asleep", "idle slots", "full, but no turn is lost", "turns pass for lack of room"],
)
async def test_only_turns_that_are_lost_ask_for_more_replicas(replicas, capacity, seconds, least, most):
    service = RoutedService(replicas, capacity, rate_limit="1/m")
    for number in range(1000):
        service.call(str(number))
    for _ in range(2):
        service.wait_for_turn(seconds)
    assert least < load_of(service).concurrency <= most
    assert load_of(service).rps <= 1 / 60
