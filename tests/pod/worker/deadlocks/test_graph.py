import collections
import random

from aiokt.wire.codecs import dataclass_codec, plain
from aiokt.wire.schema.waits import Guesses, ServiceWaits, Wait, WaitingCall, WorkerWaits
from aiokt_pod.worker.deadlocks.graph import Node, WaitGraph


def report(replica, *waiting, threads=32, **guesses):
    return plain.pack(
        dataclass_codec.dump(WorkerWaits(replica, replica, 0, threads, waiting, Guesses(**guesses)))
    )


def waits(id, service, *on, kind="sent", thread=None):
    return WaitingCall(id, "", tuple(Wait(each, service, kind) for each in on), thread)


def deadlock(service, call, **services):
    return WaitGraph(services).deadlock_behind([Node("call", service, call)])


def test_a_pinned_call_needs_its_own_replica_and_a_gangs_call_every_one():
    def find(replica, is_gang=False):
        reports, slots = (report("one", waits("holder", "a", "child")),), {"one": 1, "two": 1}
        return deadlock(
            "a", "holder", a=ServiceWaits(reports, slots, is_gang=is_gang, queued={"child": replica})
        )

    assert find("") is None and find("two") is None
    assert find("one").cycle == find("", is_gang=True).cycle == ("a", "a")


def test_a_job_needs_a_slot_only_until_it_runs():
    def find(**known):
        reports = (report("one", waits("holder", "a", "job:1", kind="kept")),)
        return deadlock("a", "holder", a=ServiceWaits(reports, {"one": 1}, **known))

    assert find().refused == {Node("call", "a", "job:1")}
    assert find(running={"job:1": ("draining",)}) is None


def test_a_stream_that_is_not_read_waits_for_its_reader():
    reader = WaitingCall("reader", "", (Wait("stream", "b", "unread"), Wait("next", "b")))
    a = ServiceWaits((report("a1", reader),), {"a1": 100})
    b = ServiceWaits((), {"b1": 1}, queued={"next": ""}, running={"stream": ("b1",)})
    assert deadlock("a", "reader", a=a, b=b).refused == {Node("call", "b", "next")}


def test_the_victim_is_in_the_circle_and_not_one_that_waits_behind_it():
    a = ServiceWaits((report("a1", waits("z", "b", "late")),), {"a1": 1})
    b = ServiceWaits(
        (report("b1", waits("holder", "b", "child")),), {"b1": 1}, queued={"late": "", "child": ""}
    )
    assert deadlock("a", "z", a=a, b=b).victim == Node("call", "b", "holder")


def guessed(service):
    """The cycle to warn of. No guess may lead to a refusal."""
    assert deadlock("a", "holder", a=service) is None
    found = WaitGraph({"a": service}, guessing=True).deadlock_behind([Node("call", "a", "holder")])
    return found and found.cycle


def test_work_of_no_call_is_guessed_to_hold_up_the_calls_beside_it():
    def find(slots):
        reports = (report("one", unowned=(Wait("child", "a"),), calls=(WaitingCall("holder", "plan"),)),)
        return guessed(ServiceWaits(reports, {"one": slots}, queued={"child": ""}))

    assert find(2) is None and find(1) == ("a.plan", "a.plan")


def test_a_blocked_loop_is_guessed_to_start_nothing_whatever_its_slots():
    def find(**guesses):
        reports = (report("one", waits("holder", "a", "child"), **guesses),)
        return guessed(ServiceWaits(reports, {"one": 100}, running={"child": ("one",)}))

    assert find() is None and find(is_loop_blocked=True) == ("a", "a")


def test_a_service_is_guessed_to_wait_for_its_last_replica_to_drain():
    def find(slots):
        reports = (report("one", waits("holder", "a", "child")),)
        return guessed(ServiceWaits(reports, slots, draining={"one": 100}, queued={"child": ""}))

    assert find({"two": 1}) is None and find({}) == ("a", "a")


class Scene:
    """Random calls in three services, and what would become of them."""

    def __init__(self, chance):
        self.slots = {
            (s, f"{s}{n}"): chance.randint(1, 2) for s in "abc" for n in range(chance.randint(1, 2))
        }
        self.running, self.queued, self.children = {}, {}, collections.defaultdict(list)
        for place, slots in self.slots.items():
            for _ in range(slots - (chance.random() < 0.05)):
                id = f"r{len(self.running)}"
                if self.running and chance.random() < 0.2:
                    self.children[chance.choice(list(self.running))].append((place[0], id))
                self.running[id] = place
        for id in self.running:
            for _ in range(chance.choice([0, 1, 1, 1, 1, 2])):
                service, replica = chance.choice(list(self.slots))
                self.queued[child := f"q{len(self.queued)}"] = service, chance.choice(["", "", replica])
                self.children[id].append((service, child))

    def never_end(self):
        left = self.running | self.queued
        while True:
            held = collections.Counter(self.running[id] for id in left if id in self.running)
            room = [place for place, slots in self.slots.items() if held[place] < slots]
            ending = [
                id
                for id, (service, replica) in left.items()
                if not any(child in left for _, child in self.children[id])
                and (id in self.running or any(s == service and replica in ("", r) for s, r in room))
            ]
            if not ending:
                return left
            left = {id: place for id, place in left.items() if id not in ending}

    def graph(self):
        def service(name):
            reports = tuple(
                report(replica, WaitingCall(id, "", tuple(Wait(child, s) for s, child in self.children[id])))
                for id, (home, replica) in self.running.items()
                if home == name and self.children[id]
            )
            slots = {replica: count for (home, replica), count in self.slots.items() if home == name}
            queued = {id: replica for id, (home, replica) in self.queued.items() if home == name}
            return ServiceWaits(reports, slots, queued=queued)

        return WaitGraph({name: service(name) for name in "abc"})


def test_it_finds_exactly_the_calls_that_would_never_end_and_refusals_free_them():
    refusals = []
    for seed in range(150):
        scene = Scene(random.Random(seed))
        refusals.append(0)
        while True:
            graph = scene.graph()
            assert {node.name for node in graph.blocked if node.kind == "call"} == scene.never_end().keys(), (
                seed
            )
            if (found := graph.deadlock_behind(graph.blocked)) is None:
                break
            assert {graph.deadlock_behind([node]).victim for node in found.nodes} == {found.victim}, seed
            for node in found.refused:
                del scene.queued[node.name]
                scene.children[found.victim.name].remove((node.service, node.name))
            refusals[-1] += 1
        assert not scene.never_end(), seed
    assert 20 < refusals.count(0) < 130
