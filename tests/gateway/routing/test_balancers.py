import heapq
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from aiokt.wire.schema.reported_load import ReportedLoad
from aiokt.wire.schema.spec import Autoscaling
from aiokt_gateway.routing.balancers import balancer, by_affinity, weight_of

POLICIES = ["least_load", "round_robin", "gpu_weighted", "reported"]


@dataclass
class Replica:
    name: str
    in_flight: int = 0
    capacity: int = 1000
    weight: float = 1.0
    reported: ReportedLoad | None = None


def fleet(count, **fields):
    return [Replica(f"model-{number}", **fields) for number in range(count)]


def send(pick, replicas, calls):
    for _ in range(calls):
        pick(replicas).in_flight += 1
    return [replica.in_flight for replica in replicas]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_replica_is_picked_exactly_when_one_has_room(policy):
    chance, pick = random.Random(1), balancer(policy)
    for count in [0, 1, 2, 3, 4, 33, 1000] * 20:
        replicas = fleet(count, in_flight=2, capacity=2)
        free = chance.sample(replicas, min(count, chance.choice([0, 1, 3])))
        for replica in free:
            replica.in_flight = chance.randrange(2)
        assert pick(replicas) in (free or [None])


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("count", [2, 3, 4, 32, 1000])
def test_idle_replicas_take_turns(policy, count):
    replicas, pick = fleet(count), balancer(policy)
    assert Counter(pick(replicas).name for _ in range(2 * count)) == {r.name: 2 for r in replicas}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_thousand_replicas_fill_evenly(policy):
    loads = send(balancer(policy), fleet(1000), 10_000)
    assert max(loads) - min(loads) <= 3


def test_least_load_takes_the_least_loaded():
    chance, pick = random.Random(2), balancer("least_load")
    for _ in range(300):
        replicas = [Replica(str(n), chance.randrange(9)) for n in range(chance.randint(1, 32))]
        assert pick(replicas).in_flight == min(replica.in_flight for replica in replicas)


def test_round_robin_ignores_load():
    assert send(balancer("round_robin"), [Replica("busy", 50), Replica("idle")], 10) == [55, 5]


def test_weights_share_the_load_and_an_idle_call_goes_to_the_fast_replica():
    replicas, pick = [Replica("l4", weight=3), Replica("a100", weight=10)], balancer("gpu_weighted")
    assert {pick(replicas).name for _ in range(5)} == {"a100"}
    assert send(pick, replicas, 130) == [30, 100]


def test_least_load_is_not_held_back_by_a_slow_replica():
    replicas, pick = fleet(4), balancer("least_load")
    seconds = [10, 1, 1, 1]
    free_at, running, now, done = [0] * 4, [], 0, 0
    while now < 2000:
        while len(running) < 16:
            index = replicas.index(pick(replicas))
            replicas[index].in_flight += 1
            free_at[index] = max(free_at[index], now) + seconds[index]
            heapq.heappush(running, (free_at[index], index))
        now, index = heapq.heappop(running)
        replicas[index].in_flight -= 1
        done += 1
    assert done / now > 0.95 * sum(1 / each for each in seconds)


def reporting(*reports):
    """Each is a load and the calls that were running then, which still are."""
    return [
        Replica(str(n), report[1], reported=ReportedLoad(*report)) if report else Replica(str(n))
        for n, report in enumerate(reports)
    ]


def test_the_least_reported_load_wins_over_the_fewest_calls():
    replicas, pick = reporting((0.9, 1), (0.2, 8), (0.5, 2)), balancer("reported")
    assert {pick(replicas).name for _ in range(5)} == {"1"}


@pytest.mark.parametrize("unit", [0.01, 1, 1e6])
def test_a_burst_between_reports_levels_the_replicas_and_does_not_bury_one(unit):
    replicas = reporting((10 * unit, 10), (20 * unit, 20), (30 * unit, 30))
    assert send(balancer("reported"), replicas, 90) == [50, 50, 50]


@pytest.mark.parametrize("reports", [[(0, 0)] * 3, [(0, 0), (0.1, 0), (0.2, 0)], [None, (0.5, 5), (0.5, 5)]])
def test_a_replica_that_is_idle_or_silent_gets_only_its_share_of_a_burst(reports):
    loads = send(balancer("reported"), reporting(*reports), 300)
    assert max(loads) - min(loads) <= 2


def test_calls_that_have_ended_since_a_report_no_longer_count():
    replicas = reporting((0.9, 9), (0.3, 3))
    replicas[0].in_flight = 0
    assert balancer("reported")(replicas).name == "0"


def test_a_report_outlasts_the_call_that_made_it():
    replicas = reporting((0.9, 1), (0.5, 0))
    replicas[0].in_flight = 0
    assert balancer("reported")(replicas).name == "1"


def spread_of_memory(pick, report_every):
    return sum(spread_in_one_run(pick, report_every, seed) for seed in range(8)) / 8


def spread_in_one_run(pick, report_every, seed):
    """Calls hold very unequal memory, which replicas report. Gives the mean gap between most and least."""
    chance, replicas, running, gaps = random.Random(seed), fleet(8), [], []
    held = dict.fromkeys(range(8), 0)
    for now in range(6000):
        while running and running[0][0] <= now:
            _, index, size = heapq.heappop(running)
            replicas[index].in_flight -= 1
            held[index] -= size
        for index, replica in enumerate(replicas):
            if (now + 7 * index) % report_every == 0:
                replica.reported = ReportedLoad(held[index], replica.in_flight)
        index, size = replicas.index(pick(replicas)), chance.choice([1, 1, 1, 20])
        replicas[index].in_flight += 1
        held[index] += size
        heapq.heappush(running, (now + chance.expovariate(1 / 200), index, size))
        gaps.append(max(held.values()) - min(held.values()))
    return sum(gaps) / len(gaps)


def test_reports_even_out_unequal_calls_and_do_no_harm_when_as_old_as_a_call():
    def naive(replicas):
        return min(replicas, key=lambda each: each.reported or (0, 0))

    by_count = spread_of_memory(balancer("least_load"), 1)
    assert spread_of_memory(balancer("reported"), 5) < by_count / 2
    assert spread_of_memory(balancer("reported"), 200) < by_count < spread_of_memory(naive, 200) / 2


def test_an_unknown_policy_is_refused():
    with pytest.raises(ValueError, match="'random'"):
        balancer("random")


@pytest.mark.parametrize("count", [2, 5, 1000])
def test_keys_move_only_with_the_replica_that_comes_or_goes(count):
    replicas = fleet(count, in_flight=5, capacity=5)
    homes = {key: by_affinity(replicas, key).name for key in map(str, range(100))}
    leaver = homes["0"]
    rest = [replica for replica in reversed(replicas) if replica.name != leaver]
    assert all(by_affinity(rest, key).name == home for key, home in homes.items() if home != leaver)


def test_keys_spread_evenly():
    replicas = fleet(5)
    shares = Counter(by_affinity(replicas, f"user-{number}").name for number in range(5000))
    assert all(900 < shares[replica.name] < 1100 for replica in replicas)


@pytest.mark.parametrize(
    ("model", "gpus", "weight"),
    [
        ("NVIDIA-A100-SXM4-40GB", 1, 10),
        ("nvidia-tesla-a100", 2, 20),
        ("NVIDIA A100 80GB PCIe", 1, 14),
        ("NVIDIA-L4", 1, 3),
        ("NVIDIA-L40", 1, 6),
        ("NVIDIA-L40S", 1, 2),
        (None, 0, 2),
    ],
)
def test_a_weight_follows_the_gpu(model, gpus, weight):
    policy = Autoscaling(target={"A100": 10, "A100-80GB": 14, "L4": 3, "l40": 6, "A10": 2})
    assert weight_of(policy, model, gpus) == weight


def test_weights_without_a_target_per_gpu():
    assert weight_of(Autoscaling(target=4), "NVIDIA-L4", 8) == 4
    assert weight_of(Autoscaling(), None, 0) == 10
    assert [weight_of(None, "NVIDIA-L4", gpus) for gpus in (0, 1, 4)] == [1, 1, 4]
