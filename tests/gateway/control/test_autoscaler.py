import math
import random

import pytest

from aiokt.wire.schema.spec import Autoscaling
from aiokt_gateway.control.autoscaler import Sample, ScalerState, decide
from aiokt_gateway.routing.balancers import weight_of


class Simulation:
    """A service on a fake clock, whose replicas take `boot` seconds to be ready."""

    def __init__(self, replicas=0, boot=0, **policy):
        self.policy = Autoscaling(**policy)
        self.now = 5000.0
        self.state = ScalerState.initial(replicas, self.now)
        self.counts = [replicas] * (boot + 1)
        self.boot = boot

    def step(self, sample, seconds=1.0):
        self.now += seconds
        self.state, self.decision = decide(self.policy, self.state, sample, self.now)
        self.counts.append(self.decision.replicas)
        return self.decision.replicas

    def sample(self, load, cpu=None):
        ready = min(self.counts[-1 - self.boot :])
        return Sample(load, load, cpu, None, (weight_of(self.policy, None, 0),) * ready)

    def hold(self, load, seconds, cpu=None):
        return [self.step(self.sample(load, cpu)) for _ in range(seconds)]


@pytest.mark.parametrize(
    ("policy", "load", "replicas"),
    [
        ({}, 30, 3),
        ({}, 31, 4),
        ({}, 5000, 100),
        ({"target": 0.1}, 0.3, 3),
        ({"target": 4, "target_utilization": 50}, 8, 4),
        ({"metric": "rps", "target": 5}, 20, 4),
        ({"max_scale": 2}, 90, 2),
        ({"min_scale": 150}, 0, 150),
        ({"max_scale": 1000, "target": 2}, 1999, 1000),
    ],
)
def test_steady_load_settles(policy, load, replicas):
    assert set(Simulation(**policy).hold(load, 200)[5:]) == {replicas}


@pytest.mark.parametrize("metric", ["concurrency", "rps", "cpu", "memory"])
def test_a_call_wakes_a_service_at_once(metric):
    service = Simulation(metric=metric)
    assert service.hold(0, 100)[-1] == 0
    assert service.step(Sample(1, 0, None, None, ()), seconds=0) == 1


def test_a_crowd_at_zero_gets_all_of_its_replicas_at_once():
    service = Simulation(boot=20)
    service.hold(0, 100)
    assert service.step(service.sample(80), seconds=0.01) == 8
    assert set(service.hold(80, 200)) == {8}


def test_a_burst_is_met_in_seconds_and_a_lull_in_minutes():
    service = Simulation(replicas=1)
    service.hold(10, 200)
    rise = service.hold(100, 100)
    assert rise[0] >= 2 and set(rise[5:]) == {10}
    fall = service.hold(10, 200)
    assert set(fall[:60]) == {10} and fall[-1] == 1
    assert fall == sorted(fall, reverse=True)


def test_a_dip_in_every_window_still_scales_up():
    service = Simulation(replicas=2, boot=10)
    service.hold(20, 200)
    counts = [count for _ in range(10) for count in service.hold(60, 25) + service.hold(0, 5)]
    assert min(counts[10:]) >= 5


def test_a_restart_with_no_traffic_keeps_the_count():
    counts = Simulation(replicas=5, window=30, scale_down_delay=45, scale_to_zero_retention=100).hold(0, 120)
    assert counts == [5] * 74 + [1] * 25 + [0] * 21


def test_the_last_replica_stays_for_the_retention_after_the_last_call():
    service = Simulation(window=10, scale_down_delay=0, scale_to_zero_retention=300)
    service.hold(0, 1000)
    service.hold(1, 1)
    assert service.hold(0, 310) == [1] * 299 + [0] * 11


def test_missing_metrics_are_not_a_lull():
    service = Simulation(metric="cpu", target=50, replicas=1)
    assert service.hold(1, 200, cpu=200)[-1] == 4
    assert set(service.hold(0, 1000)) == {4}
    assert {service.step(None) for _ in range(1000)} == {4}
    assert service.decision.reason == "no metrics"
    assert set(service.hold(0, 100, cpu=2)) == {4}
    assert service.hold(0, 100, cpu=2)[-1] == 0


def test_each_gpu_counts_for_its_own_target():
    def settled(weights):
        service = Simulation(replicas=len(weights), metric="rps", target={"A100": 10, "L4": 3})
        return [service.step(Sample(1, 19, None, None, weights)) for _ in range(200)][-1]

    fleets = [(10, 10, 10), (3, 3), (10, 3), (10, 3, 3, 3), ()]
    assert [settled(weights) for weights in fleets] == [2, 7, 3, 4, 7]


def test_extra_samples_do_not_tilt_the_average():
    service = Simulation(replicas=1)
    service.hold(5, 100)
    for _ in range(100):
        service.step(service.sample(50), seconds=0.001)
    assert service.decision.replicas == 1
    assert service.decision.inputs["average"] == pytest.approx(5.075)


@pytest.mark.parametrize("seed", range(25))
def test_any_load_keeps_the_promises(seed):
    chance = random.Random(seed)
    floor, ceiling, target = (
        chance.choice([0, 0, 2]),
        chance.choice([3, 50, 1000]),
        chance.choice([1, 2.5, 10]),
    )
    window, delay = chance.choice([0.5, 6, 60]), chance.choice([0, 10, 40])
    service = Simulation(
        replicas=floor,
        boot=chance.choice([0, 3, 15]),
        min_scale=floor,
        max_scale=ceiling,
        target=target,
        window=window,
        scale_down_delay=delay,
        scale_to_zero_retention=20,
    )

    def fitting(load):
        return min(max(math.ceil(load / target), floor), ceiling)

    peak = 0
    for _ in range(12):
        load = chance.choice([0, 1, chance.randrange(100), chance.randrange(12_000)])
        peak = max(peak, load)
        counts = service.hold(load, chance.randint(1, 30))
        assert max(floor, bool(load)) <= min(counts) and max(counts) <= fitting(peak)
    load = chance.choice([0, chance.randrange(3000)])
    assert service.hold(load, 200)[-1] == fitting(load)

    counts = service.counts
    for now in range(1, len(counts)):
        if counts[now] > counts[now - 1]:
            assert min(counts[now : now + delay + 1]) == counts[now]


def test_the_state_stays_small_under_a_long_window():
    service = Simulation(replicas=1, window=1200, scale_down_delay=1200)
    service.hold(25, 1500)
    assert service.decision.replicas == 3
    assert len(service.state.history) + len(service.state.wishes) < 130


def reported(replicas, **policy):
    return Simulation(replicas, metric="reported", target=0.5, **policy)


def hold_reports(service, reports, seconds, calls=1):
    """`reports` gives the loads of so many replicas."""
    for _ in range(seconds):
        count = service.state.replicas
        service.step(Sample(calls, 0, None, None, (0.5,) * count, reports=tuple(reports(count))))
    return service.state.replicas


@pytest.mark.parametrize(("start", "total", "replicas"), [(1, 1.9, 4), (8, 1.0, 2), (3, 0.0, 1)])
def test_reported_loads_add_up(start, total, replicas):
    assert hold_reports(reported(start), lambda count: [total / count] * count, 300) == replicas


def test_no_report_is_no_decision():
    service = reported(4)
    assert hold_reports(service, lambda count: [None] * count, 2000) == 4
    assert (service.decision.reason, service.decision.inputs["unreported"]) == ("no metrics", 4)


@pytest.mark.parametrize(
    ("reports", "replicas"),
    [
        ([0.0, 0.0, None, None], 2),  # the silent ones may be busy
        ([0.9, 0.9, None, None], 4),  # or idle
        ([1.5, 1.5, None, None], 6),
    ],
)
def test_a_silent_replica_is_no_reason_for_more_or_fewer(reports, replicas):
    service = reported(4)
    for _ in range(300):
        service.step(Sample(1, 0, None, None, (0.5,) * 4, reports=tuple(reports)))
    assert service.state.replicas == replicas


def test_a_reported_load_keeps_the_last_replica_with_no_call_and_a_call_brings_it_back():
    service = reported(1)
    assert hold_reports(service, lambda count: [0.1] * count, 2000, calls=0) == 1
    assert hold_reports(service, lambda count: [0.0] * count, 590, calls=0) == 1
    assert hold_reports(service, lambda count: [0.0] * count, 700, calls=0) == 0
    assert hold_reports(service, lambda count: [], 1) == 1
    assert hold_reports(service, lambda count: [None] * count, 300) == 1


def test_with_neither_reports_nor_calls_replicas_go_only_after_the_retention_period():
    service = reported(4, min_scale=1)
    assert hold_reports(service, lambda count: [0.5] * count, 2000, calls=0) == 4
    assert hold_reports(service, lambda count: [None] * count, 600, calls=0) == 4
    assert hold_reports(service, lambda count: [None] * count, 130, calls=0) == 1
