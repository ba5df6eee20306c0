"""How calls are counted: timeouts as failures, and durations finely enough to trust their quantiles."""

import types

import pytest

from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.codecs.failures import failure_is
from aiokt.wire.protocol.frames import ERROR
from aiokt_gateway.routing import call as calls
from aiokt_gateway.routing import stats
from aiokt_gateway.routing.side import Side
from aiokt_gateway.routing.stats import FINE_BOUNDS, LATENCY_BOUNDS, CallStats, quantile
from support.routed import RoutedService

pytestmark = pytest.mark.anyio


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in stats, calls:
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def service(clock):
    service = RoutedService(1, 1)
    service.failures = []
    service.router.on_failure = service.failures.append
    return service


def counted(durations):
    result = CallStats()
    for seconds in durations:
        result.count_end(-seconds, False)
    return result


def test_a_quantile_is_within_a_tenth_of_the_truth_from_a_millisecond_to_a_day(clock):
    for step in range(1820):
        seconds = 0.001 * 1.01**step
        assert quantile(0.99, counted([seconds]).latency_counts) == pytest.approx(seconds, rel=0.1)
    mixed = counted([0.01] * 98 + [2.0] * 2).latency_counts
    assert [quantile(share, mixed) for share in (0.5, 0.99)] == pytest.approx([0.01, 2.0], rel=0.1)
    assert quantile(0.5, counted([]).latency_counts) is None
    assert quantile(0.5, counted([1e9]).latency_counts) == 90_000


def test_each_grid_of_buckets_is_exact(clock):
    durations = [0.0, 0.001, 0.0011, 1.0, 1.07, 1.1, 299.0, 5000.0]
    for bounds in FINE_BOUNDS, LATENCY_BOUNDS:
        expected = [sum(seconds <= bound for seconds in durations) for bound in bounds]
        assert counted(durations).at_most(bounds) == (*expected, len(durations))


async def test_a_timeout_counts_once_and_at_once_whether_it_runs_or_waits(service, clock):
    service.replicas[0].side = side = Side(1)
    for name in "running", "waiting":
        service.call(name, {"timeout": 60.0})
    clock.now = 1.0
    for name in "waiting", "running":
        service.time_out(name)
    found = service.router.stats
    assert (found.outcomes, found.failed, found.open, found.latency_sum) == (2, 2, 1, 2.0)
    assert [(each.method, each.replica) for each in service.failures] == [
        ("waiting", ""),
        ("running", "replica-0"),
    ]
    assert ["never started" in each.error for each in service.failures] == [True, False]
    clock.now = 30.0
    service.replicas[0].caller.deliver([ERROR, *service.replicas[0].caller.calls, False, CANCELLED])
    assert (found.outcomes, found.failed, found.open, found.latency_sum) == (2, 2, 0, 2.0)
    assert (side.stats.ended, side.stats.failed, len(service.failures)) == (1, 1, 2)
    assert [
        failure_is(reply[3], ["aiokt:CallTimeout"]) for reply in service.replies if reply[0] == ERROR
    ] == [True] * 2


@pytest.mark.parametrize(("cancelled_at", "failed"), [(0.5, 0), (0.98, 1), (1.2, 1)])
async def test_an_earlier_client_that_cancels_at_its_deadline_has_timed_out(
    service, clock, cancelled_at, failed
):
    service.call("blocker")
    service.call("waiting", {"timeout": 1.0})
    clock.now = cancelled_at
    service.cancel("waiting")
    assert (service.router.stats.outcomes, service.router.stats.failed) == (1, failed)


async def test_a_call_with_no_time_limit_cannot_be_said_to_have_timed_out(service):
    service.call("endless")
    service.time_out("endless")
    assert service.router.stats.failed == 0 and service.failures == []
