"""Who is in a gang, who gets a call, what each rank is told, and which failure the caller hears of."""

import json
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

import aiokt as kt
from aiokt.wire.calls.fanout import LanedFanout
from aiokt.wire.codecs import extensions
from aiokt.wire.codecs.failures import pack_failure, unpack_failure
from aiokt.wire.protocol.endpoints import Callee, Caller
from aiokt.wire.protocol.frames import CALL, ERROR
from aiokt.wire.schema.spec import Distribution
from aiokt_gateway.control.gang.frameworks import rank_environments
from aiokt_gateway.control.gang.membership import GangMembership
from aiokt_gateway.routing.gang import choose_members

ADDRESSES = ["10.0.0.9", "10.0.0.10", "10.0.1.2"]
PAIR, TWO_OF_THREE = Distribution("spmd", 2), Distribution("spmd", 3, quorum_workers=2)


@pytest.mark.parametrize(
    ("workers", "nodes"),
    [
        (None, [0, 1, 2]),
        ("ready", [0, 1, 2]),
        ("any", [0]),
        ("10.0.0.", [0, 1]),
        ([2, "0", "10.0.1.2"], [0, 2]),
    ],
)
def test_workers_names_nodes(workers, nodes):
    assert choose_members(workers, ADDRESSES) == nodes


@pytest.mark.parametrize(
    "workers", [[], "", "all", 1, {}, [3], [-1], [True], [0.0], [None], ["10.0.0"], [[0]]]
)
def test_workers_that_names_no_node_is_refused(workers):
    with pytest.raises(ValueError, match=r"out of range|Invalid worker specification"):
        choose_members(workers, ADDRESSES)


@dataclass(eq=False)
class Pod:
    ordinal: int
    incarnation: str = "first"
    state: object = field(default_factory=object)
    leaving: bool = False
    connected: bool = True

    def __post_init__(self):
        self.name = f"gang-{self.ordinal}"
        self.destination = SimpleNamespace(address=f"10.0.0.{self.ordinal}")
        self.info = SimpleNamespace(
            queued=False, ordinal=self.ordinal, incarnation=self.incarnation, terminating=False, ended=None
        )


def test_ranks_follow_ordinals_and_outlast_a_dropped_link():
    membership, pods = GangMembership(), [Pod(ordinal) for ordinal in range(12)]
    assert membership.update(Distribution("spmd", 12), pods[::-1], 1) is None
    pods[3].connected = False
    assert membership.update(Distribution("spmd", 12), pods, 2) is None
    assert membership.members == pods


def test_a_replaced_pod_is_named_and_changes_the_digest():
    membership, stays = GangMembership(), Pod(0)
    membership.update(PAIR, [stays, Pod(1)], 1)
    digest = membership.digest
    change = membership.update(PAIR, [stays], 2)
    assert (change.removed_ips, "gang-1 left" in str(change), membership.members) == ({"10.0.0.1"}, True, [])
    assert membership.update(PAIR, [stays, Pod(1, "second")], 3) is None
    assert (len(membership.members), membership.digest != digest) == (2, True)


def test_a_quorum_forms_after_waiting_for_the_rest_who_may_join_later():
    membership, pods = GangMembership(), [Pod(0), Pod(2)]
    membership.update(TWO_OF_THREE, pods, 1)
    assert (membership.members, membership.short_since) == ([], None)
    membership.update(TWO_OF_THREE, pods, 10)
    assert membership.members == pods
    change = membership.update(TWO_OF_THREE, [*pods, Pod(1)], 11)
    assert (change.added_ips, change.is_critical) == ({"10.0.0.1"}, False)


def test_a_missed_quorum_says_who_is_missing_and_why():
    membership = GangMembership()
    for now in 1, 100:
        membership.update(TWO_OF_THREE, [Pod(0), Pod(1, state=None)], now)
    assert (membership.members, membership.short_since) == ([], 1)
    error = membership.missed_quorum(TWO_OF_THREE, "gang", {"gang-1": "Insufficient cpu"})
    assert "gang-1 (Insufficient cpu); gang-2 (not started)" in str(error)


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("spmd", {}),
        ("pytorch", {"MASTER_ADDR": "10.0.0.9", "MASTER_PORT": "12345"}),
        (
            "jax",
            {"JAX_COORDINATOR_ADDRESS": "10.0.0.9:1234", "JAX_PROCESS_ID": "5", "JAX_NUM_PROCESSES": "6"},
        ),
    ],
)
def test_a_ranks_variables(kind, own):
    _, env = rank_environments(Distribution(kind, 3, num_proc=2), ADDRESSES, 2)
    common = {"RANK": "5", "LOCAL_RANK": "1", "NODE_RANK": "2", "WORLD_SIZE": "6"}
    assert env.items() >= {**common, **own, "POD_IPS": ",".join(ADDRESSES)}.items()


@pytest.mark.parametrize(
    ("local_port", "used"), [(None, [2222, 2223, 2222, 2223]), (100, [100, 101, 102, 103])]
)
def test_no_two_tensorflow_workers_on_a_machine_share_a_port(local_port, used):
    env, _ = rank_environments(Distribution("tensorflow", 2, num_proc=2), ["a", "::1"], 1, local_port)
    workers = [f"{host}:{port}" for host, port in zip(["a", "a", "[::1]", "[::1]"], used, strict=True)]
    assert json.loads(env["TF_CONFIG"]) == {
        "cluster": {"worker": workers},
        "task": {"type": "worker", "index": 2},
    }


@pytest.mark.parametrize(
    ("later", "heard"), [(kt.WorkerCrashed("gone"), kt.WorkerCrashed), (KeyError(), OSError)]
)
def test_only_a_loss_takes_the_place_of_the_first_error(later, heard):
    client, pods, sent = Callee(None), [Caller(), Caller()], []
    client.connect(sent.append)
    fanout = LanedFanout(client, [CALL, 1, "gang", "", "id", {}, b""])
    fanout.doubts_errors = True
    for lane, pod in enumerate(pods):
        fanout.add(pod, range(lane, lane + 1), {})
    for pod, error in zip(pods, [OSError("connection closed"), later], strict=True):
        pod.deliver([ERROR, 1, False, pack_failure(error)])
    assert [type(unpack_failure(frame[3])) for frame in sent] == [heard]


def test_a_relay_builds_none_of_the_values_in_a_ranks_error(monkeypatch):
    built = []
    monkeypatch.setitem(extensions._BUILDERS, extensions.Tag.COMPLEX, lambda *parts: built.append(parts))
    pod, fanout = Caller(), LanedFanout(Callee(None), [CALL, 1, "gang", "", "id", {}, b""])
    fanout.doubts_errors = True
    fanout.add(pod, range(1), {})
    failure = pack_failure(ValueError(1j))
    pod.deliver([ERROR, 1, False, failure])
    assert not built
    unpack_failure(failure)  # as the caller would
    assert built


@pytest.mark.parametrize(
    ("gpus", "num_proc", "indexes", "visible"),
    [
        ("01234567", 1, ["0,1,2,3,4,5,6,7"], ["0,1,2,3,4,5,6,7"]),
        ("4567", 2, ["0,1", "2,3"], ["4,5", "6,7"]),
        ("012", 2, ["0", "1,2"], ["0", "1,2"]),
        ("35", 4, ["0", "0", "1", "1"], ["3", "3", "5", "5"]),
        ("", 2, ["0", "1"], [None, None]),
    ],
)
def test_ranks_share_out_all_of_their_pods_gpus(gpus, num_proc, indexes, visible):
    def values(kind, name):
        ranks = rank_environments(Distribution(kind, 3, num_proc), ADDRESSES, 1, gpus=list(gpus))
        return [env.get(name) for env in ranks]

    assert values("jax", "JAX_LOCAL_DEVICE_IDS") == indexes
    assert values("tensorflow", "CUDA_VISIBLE_DEVICES") == visible
