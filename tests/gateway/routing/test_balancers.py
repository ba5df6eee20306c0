import heapq
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from aiokt.wire.schema.spec import Autoscaling
from aiokt_gateway.routing.balancers import balancer, by_affinity, weight_of

POLICIES = ["least_load", "round_robin", "gpu_weighted"]


@dataclass
class Replica:
    name: str
    in_flight: int = 0
    capacity: int = 1000
    weight: float = 1.0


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
