from collections import Counter
from dataclasses import dataclass

import pytest

from aiokt.wire.schema.data import ChunkHolder
from aiokt_gateway.data.tree import holders_for_client, holders_for_pod
from aiokt_gateway.routing.balancers import near_data
from aiokt_gateway.store.data_tables import PodCopy

NOW = 1000.0


def pods(count, silent=()):
    return [PodCopy("s", str(n), f"url {n}", 0.0 if n in silent else NOW) for n in range(count)]


def asked(copies, reader, is_stored=False):
    return holders_for_pod(copies, str(reader), NOW, is_stored=is_stored)


@pytest.mark.parametrize("count", [2, 9, 300])
def test_no_pod_sends_more_than_two_copies_and_the_store_sends_one(count):
    parents = Counter(asked(pods(count), n, is_stored=True)[0].replica for n in range(count))
    assert max(parents.values()) <= 2 and parents[""] == 1


@pytest.mark.parametrize("dead", range(1, 9))
def test_a_dead_pod_adds_nothing_to_what_the_source_sends(dead):
    alive = [
        [each for each in asked(pods(9), n) if each.replica != str(dead)] for n in range(1, 9) if n != dead
    ]
    assert sum(holders[0].replica == "0" for holders in alive) <= 2


def test_only_pods_that_came_earlier_may_fetch_for_a_reader():
    copies = pods(30, silent={0, 4, 29})
    for reader in range(30):
        holders = asked(copies, reader)
        assert all(int(each.replica) < reader for each in holders if each.may_fetch)
        assert str(reader) not in [each.replica for each in holders]


def test_silent_pods_are_asked_last_and_a_client_gets_no_grant():
    assert [each.replica for each in asked(pods(3, silent={0}), 2, is_stored=True)] == ["1", "", "0"]
    expected = [ChunkHolder(), ChunkHolder("s", "1"), ChunkHolder("s", "0")]
    assert holders_for_client(pods(2, silent={0}), NOW, is_stored=True) == expected


@dataclass
class Replica:
    name: str
    in_flight: int
    refs: tuple = ()
    capacity: int = 10


@pytest.mark.parametrize(
    ("other", "holder", "chosen"),
    [(0, 0, "holder"), (0, 1, "other"), (2, 4, "holder"), (2, 5, "other"), (9, 10, "other")],
)
def test_a_call_prefers_a_holder_that_is_not_much_busier(other, holder, chosen):
    replicas = [Replica("other", other), Replica("holder", holder, ("ref",))]
    assert near_data(replicas, replicas[0], "ref,").name == chosen
    assert near_data(replicas, replicas[0], "another,holder").name == chosen
