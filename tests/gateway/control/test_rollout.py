"""The planner, driving a simulated set of pods in a seeded, random order."""

import itertools
import random
from dataclasses import replace

import pytest

from aiokt.wire.schema.spec import Serving
from aiokt_gateway.backends.pace import pace
from aiokt_gateway.control.rollout import Goal, Slot, plan


class World:
    has_spot_nodes = True

    def __init__(self, serving, seed, broken=None):
        self.serving, self.candidate, self.broken = serving, None, broken
        self.chance, self.names = random.Random(seed), itertools.count()
        self.slots, self.history, self.most = {}, [], 0
        self.run()
        self.history.clear()

    def roll_out(self, candidate):
        self.candidate = candidate
        self.run()

    def run(self):
        for _ in range(1000):
            wanted = plan(self.serving, self.candidate, list(self.slots.values()))
            if wanted.promote:
                self.serving, self.candidate = self.candidate, None
                continue
            self.check(wanted)
            if not self.apply(wanted):
                return
        raise AssertionError("the rollout does not end")

    def check(self, wanted):
        swapped = {name for name, (step, _) in wanted.steps.items() if step == "swap"}
        assert not any(self.slots[name].in_flight for name in wanted.remove | swapped)
        assert not wanted.route & (wanted.remove | wanted.drain)
        routed = [self.slots[name] for name in wanted.route]
        if self.candidate is None:
            assert all(self.serving.revision in (slot.active, slot.staged) for slot in routed)
        self.history.append(([slot.active for slot in routed], {slot.group for slot in self.slots.values()}))

    def apply(self, wanted):
        busy = bool(wanted.steps or wanted.remove or wanted.drain)
        self.slots = {name: slot for name, slot in self.slots.items() if name not in wanted.remove}
        for group, size in wanted.sizes.items():
            on_spot = wanted.on_spot.get(group, 0)
            for spot, count in (True, on_spot), (False, size - on_spot):
                for _ in range(count - sum((s.group, s.spot) == (group, spot) for s in self.slots.values())):
                    name = f"pod-{next(self.names)}"
                    self.slots[name] = Slot(name, group, spot=spot)
        self.most = max(self.most, len(self.slots))
        for name, slot in self.slots.items():
            if slot.spot and not slot.connected:
                busy |= slot.unplaced == self.has_spot_nodes
                slot = self.slots[name] = replace(slot, unplaced=not self.has_spot_nodes)
                if slot.unplaced:
                    continue
            routed = name in wanted.route
            calls = self.chance.randrange(3) if routed else max(0, slot.in_flight - 1)
            busy |= not slot.connected
            slot = replace(slot, routed=routed, in_flight=calls)
            if self.chance.random() < 0.5:
                slot = (
                    self.take(wanted.steps[name], slot)
                    if name in wanted.steps
                    else replace(slot, connected=True)
                )
            self.slots[name] = slot
        return busy

    def take(self, step, slot):
        kind, revision = step
        if kind == "swap":
            slot = replace(slot, active=None, healthy=False)
        if kind in ("load", "swap") and revision == self.broken and self.chance.random() < 0.5:
            self.candidate = None
            return slot
        if kind == "activate":
            return replace(slot, active=revision, staged=None, healthy=True)
        return replace(slot, staged=None if kind == "discard" else revision)

    def is_at_rest_on(self, goal):
        slots = self.slots.values()
        return len(slots) == goal.size and all(s.runs(goal) and s.routed and s.staged is None for s in slots)


SIZES = [(1, 1), (2, 2), (3, 7), (7, 3), (1000, 1000)]
CHANGES = {
    "code": {"group": "a"},
    "exclusive": {"group": "a", "exclusive": True},
    "rolling": {"group": "b"},
    "blue_green": {"group": "b", "update": "blue_green"},
    "recreate": {"group": "b", "update": "recreate"},
}


def rolled_out(change, before, after, seed=0):
    world, goal = World(Goal(1, "a", before), seed), Goal(2, size=after, **CHANGES[change])
    world.roll_out(goal)
    assert world.is_at_rest_on(goal)
    return world.history


@pytest.mark.parametrize("change", ["code", "rolling", "blue_green"])
@pytest.mark.parametrize(("before", "after"), SIZES)
def test_capacity_never_falls_during_an_update(change, before, after):
    for seed in range(1 if before == 1000 else 20):
        assert min(len(routed) for routed, _ in rolled_out(change, before, after, seed)) >= min(before, after)


@pytest.mark.parametrize(("before", "after"), SIZES)
def test_blue_green_switches_once(before, after):
    routed = [set(revisions) for revisions, _ in rolled_out("blue_green", before, after)]
    assert [revisions for revisions, _ in itertools.groupby(routed)] == [{1}, {2}]


@pytest.mark.parametrize(("before", "after"), SIZES)
def test_recreate_never_has_both_kinds_of_pod(before, after):
    assert all(len(groups) <= 1 for _, groups in rolled_out("recreate", before, after))


@pytest.mark.parametrize("size", [1, 2, 9])
def test_where_two_workers_do_not_fit_one_replica_at_a_time_is_away(size):
    for seed in range(20):
        assert min(len(routed) for routed, _ in rolled_out("exclusive", size, size, seed)) == size - 1


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_failure_every_replica_returns_to_the_serving_revision(change):
    returned = 0
    for seed in range(30):
        serving = Goal(1, "a", 4, exclusive=change == "exclusive")
        world = World(serving, seed, broken=2)
        world.roll_out(Goal(2, size=4, **CHANGES[change]))
        assert world.is_at_rest_on(world.serving)
        returned += world.serving is serving
    assert returned > 20


class StuckWorld(World):
    """A replica that begins to load revision 2 never finishes."""

    def take(self, step, slot):
        if step[1] != 2:
            return super().take(step, slot)
        return replace(slot, busy=True, active=None if step[0] == "swap" else slot.active)


@pytest.mark.parametrize("change", ["code", "exclusive", "rolling", "blue_green"])
@pytest.mark.parametrize("size", [0, 1, 3])
def test_replicas_added_during_a_stuck_rollout_take_calls(change, size):
    def routed():
        return [slot.active for slot in world.slots.values() if slot.routed]

    for seed in range(20):
        world = StuckWorld(Goal(1, "a", size, exclusive=change == "exclusive"), seed)
        world.roll_out(Goal(2, size=max(size, 1), **CHANGES[change]))
        before = routed()
        world.serving = replace(world.serving, size=size + 2, added=2)
        world.run()
        assert routed() == [*before, 1, 1]


@pytest.mark.parametrize("change", CHANGES)
def test_a_rollout_ends_though_replicas_are_added_during_it(change):
    for seed in range(20):
        world, goal = World(Goal(1, "a", 2), seed), Goal(2, size=2, **CHANGES[change])
        world.serving = replace(world.serving, size=5, added=3)
        world.roll_out(goal)
        assert world.is_at_rest_on(goal)


def test_an_added_replica_that_cannot_load_the_serving_revision_tries_the_candidate():
    slots = [Slot("fresh", "a", connected=True), Slot("tried", "a", connected=True, failed=1)]
    steps = plan(Goal(1, "a", 2, added=1), Goal(2, "a", 1), slots).steps
    assert steps == {"fresh": ("load", 1), "tried": ("load", 2)}


def test_scaling_down_takes_the_idle_replica():
    slots = [
        Slot(name, "a", True, 1, None, True, calls, True) for name, calls in (("x", 3), ("y", 0), ("z", 1))
    ]
    assert plan(Goal(1, "a", 2), None, slots).remove == {"y"}
    wanted = plan(Goal(1, "a", 1), None, slots)
    assert (wanted.remove, wanted.drain, wanted.route, wanted.sizes) == ({"y"}, {"z"}, {"x"}, {"a": 2})


def test_of_pods_that_are_starting_the_latest_goes_first():
    assert plan(Goal(1, "g", 1), None, [Slot("successor", "g"), Slot("later", "g")]).remove == {"later"}


def test_of_replicas_with_no_call_the_one_that_reports_least_goes_first():
    loads = {"a": 0.0, "b": 0.9, "c": 0.2}
    slots = [Slot(name, "g", True, 1, healthy=True, routed=True, load=load) for name, load in loads.items()]
    assert plan(Goal(1, "g", 2), None, slots).remove == {"a"}


@pytest.mark.parametrize("size", [1, 3, 20])
def test_a_canary_runs_beside_the_serving_revision_and_is_never_promoted_by_the_planner(size):
    world, canary = World(Goal(1, "a", 4), seed=size), Goal(2, "b", size, is_canary=True, is_rising=True)
    world.roll_out(canary)
    assert world.candidate is canary
    assert sorted(world.history[-1][0]) == [1] * 4 + [2] * size
    assert all(routed.count(1) == 4 for routed, _ in world.history)
    world.roll_out(None)
    assert world.is_at_rest_on(world.serving)


@pytest.mark.parametrize("is_canary", [True, False])
def test_no_call_reaches_a_canary_whose_pods_a_later_deploy_takes_over(is_canary):
    for seed in range(20):
        world = World(Goal(1, "a", 2), seed)
        world.roll_out(Goal(2, "b", 2, is_canary=True))
        world.history.clear()
        world.roll_out(Goal(3, "b", 2, is_canary=is_canary))
        assert not any(2 in routed for routed, _ in world.history)
        assert world.history[-1][0].count(3) == 2


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize(("surge", "unavailable"), [(0, 1), (1, 0), (0, 3), (2, 1), (9, 0)])
def test_a_rolling_update_keeps_to_its_surge_and_its_unavailable(size, surge, unavailable):
    for seed in range(20):
        world = World(Goal(1, "a", size), seed)
        world.roll_out(goal := Goal(2, "b", size, max_surge=surge, max_unavailable=unavailable))
        assert world.is_at_rest_on(goal) and world.most <= size + surge
        assert min(len(routed) for routed, _ in world.history) == max(0, size - unavailable)


def test_a_pod_that_is_leaving_still_takes_its_room():
    old = [Slot("old", "a", True, 1, healthy=True, routed=True)]
    goals = Goal(1, "a", 2), Goal(2, "b", 2, max_surge=0, max_unavailable=1)
    waiting, free = plan(*goals, old, leaving=1), plan(*goals, old)
    assert (waiting.sizes["b"], waiting.lacks_room, free.sizes["b"], free.lacks_room) == (0, True, 1, False)


def test_max_unavailable_swaps_that_many_at_once():
    world = World(Goal(1, "a", 9), seed=0)
    world.roll_out(Goal(2, "a", 9, exclusive=True, max_unavailable=3))
    assert min(len(routed) for routed, _ in world.history) == 6


@pytest.mark.parametrize(
    ("surge", "unavailable", "expected"),
    [
        (None, None, (None, 0)),
        (0, None, (0, 1)),
        (None, 1, (0, 1)),
        (None, "5%", (None, 0)),
        ("25%", "25%", (3, 2)),
        ("0%", "5%", (0, 1)),
        (2, 4, (2, 4)),
    ],
)
def test_shares_round_as_in_kubernetes_and_never_to_a_standstill(surge, unavailable, expected):
    assert pace(Serving(max_surge=surge, max_unavailable=unavailable), 10) == expected


@pytest.mark.parametrize("least", [0, 1, 4, 9])
@pytest.mark.parametrize("change", [None, *CHANGES])
def test_stand_ins_serve_while_spot_pods_have_no_node_and_give_way_with_no_gap(least, change):
    def serving_on_spot():
        return sorted(slot.spot for slot in world.slots.values() if slot.routed)

    usual = [False] * min(least, 4) + [True] * (4 - least)
    for seed in range(10):
        world = World(goal := Goal(1, "a", 4, min_on_demand=least), seed)
        assert serving_on_spot() == usual
        world.slots = {name: slot for name, slot in world.slots.items() if not slot.spot}
        world.has_spot_nodes = False
        world.roll_out(change and (goal := Goal(2, size=4, min_on_demand=least, **CHANGES[change])))
        assert serving_on_spot() == [False] * 4 and world.serving is goal
        world.has_spot_nodes = True
        world.history.clear()
        world.run()
        assert serving_on_spot() == usual and world.is_at_rest_on(goal)
        assert min(len(routed) for routed, _ in world.history) == 4


def test_a_gang_on_spot_has_no_stand_in():
    slots = [Slot(name, "g", spot=True, unplaced=True, in_gang=True) for name in "xy"]
    wanted = plan(None, Goal(1, "g", 2, quorum=2, min_on_demand=0), slots)
    assert (wanted.sizes, wanted.on_spot, wanted.remove) == ({"g": 2}, {"g": 2}, set())


def test_a_gangs_pods_go_together():
    slots = [Slot("busy", "old", in_flight=1, in_gang=True), Slot("idle", "old", in_gang=True)]
    wanted = plan(None, None, slots)
    assert (wanted.sizes, wanted.drain, wanted.remove) == ({"old": 2}, {"busy", "idle"}, set())
