"""The rollout planner: from what should run and what does, the next steps. Pure.

Rules that hold in every plan:
- A replica is removed, or has its workers swapped, only when no call is running on it.
- With no candidate, calls go only to replicas that run, or are about to run, the serving revision.
- A canary has a group of its own, and the planner only keeps both groups at their sizes.
- Except for "recreate", swaps in place and `max_unavailable`, old replicas give way only to ready new ones.
- A gang's pods go together, once none of them has a call.
- A spot replica that no node takes has an on-demand stand-in, which stays until the spot one works.
- Replicas that the autoscaler adds during a rollout run the serving revision, since the candidate may
  never be ready. Until they have loaded it, the rollout does not wait for them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Literal

Step = Literal["load", "swap", "activate", "discard"]
UNKNOWN = -1  # workers of no revision that is wanted


@dataclass(frozen=True)
class Goal:
    revision: int
    group: str
    size: int
    update: Literal["rolling", "blue_green", "recreate", "canary"] = "rolling"
    exclusive: bool = False  # a pod cannot hold the old workers and the new ones at once
    quorum: int | None = None  # set for a gang, which changes as a whole
    added: int = 0  # how much of `size` the autoscaler has added since the rollout began
    is_canary: bool = False
    is_rising: bool = False  # a canary whose share waits for more replicas
    max_surge: int | None = None  # None: a quarter, not counting the pods that are on their way out
    max_unavailable: int = 0
    min_on_demand: int | None = None  # set if the other replicas are to be on spot nodes

    @property
    def needed(self) -> int:
        return self.size if self.quorum is None else self.quorum


@dataclass(frozen=True)
class Slot:
    """A replica, as the planner sees it."""

    name: str
    group: str
    connected: bool = False
    active: int | None = None
    staged: int | None = None
    healthy: bool = False
    in_flight: int = 0
    load: float = 0.0  # as it reports
    routed: bool = False
    stale: bool = False  # it must go on to its end: it is to be replaced, or missed a broadcast as it drained
    in_gang: bool = False
    spot: bool = False
    unplaced: bool = False  # no node takes it
    busy: bool = False  # a step is under way
    failed: int | None = None  # the revision that its last step was for, if that failed

    def runs(self, goal: Goal) -> bool:
        return self.connected and self.healthy and self.active == goal.revision


@dataclass
class RolloutPlan:
    sizes: dict[str, int] = field(default_factory=dict)  # a group that is not here is deleted
    on_spot: dict[str, int] = field(default_factory=dict)  # how much of each size, if any
    remove: set[str] = field(default_factory=set)
    route: set[str] = field(default_factory=set)
    drain: set[str] = field(default_factory=set)
    surplus: set[str] = field(default_factory=set)  # those that drain in order to be removed
    steps: dict[str, tuple[Step, int]] = field(default_factory=dict)
    promote: bool = False
    lacks_room: bool = False  # `max_surge` holds a new replica back until an old one has gone


def plan(
    serving: Goal | None, candidate: Goal | None, slots: Sequence[Slot], leaving: int = 0
) -> RolloutPlan:
    """`leaving` counts the pods that are no slots any more, but still take room."""
    result = RolloutPlan()
    if serving and candidate and candidate.is_canary:
        _run_beside(result, serving, candidate, slots)
    elif serving and candidate and serving.group == candidate.group:
        _keep_pods(result, serving, candidate, slots)
    elif candidate:
        _replace_pods(result, serving, candidate, slots, leaving)
    elif serving:
        _hold(result, serving, serving.size, slots)
    if serving and candidate and serving.group != candidate.group:
        # Its group may be left from an earlier candidate, whose workers no call may see any more.
        result.route -= {
            s.name for s in slots if s.group == candidate.group and s.active != candidate.revision
        }
    for group in {slot.group for slot in slots} - result.sizes.keys():
        _resize(result, Goal(UNKNOWN, group, 0), 0, slots)
        if not result.sizes[group]:
            del result.sizes[group]
    return result


def _resize(result: RolloutPlan, goal: Goal, size: int, slots: Sequence[Slot]) -> list[Slot]:
    """Choose the replicas that stay, and drain the others. Idle and unready ones go first."""
    members = sorted(
        (slot for slot in slots if slot.group == goal.group),
        key=lambda slot: (
            not slot.routed,
            not slot.healthy,
            not slot.connected,
            -slot.in_flight,
            -slot.load,
            slot.name if slot.connected else "",  # as they came, since the first is furthest on
        ),
    )
    spot, on_demand = ([s for s in members if s.spot == kind and not s.stale] for kind in (True, False))
    on_spot, off_spot = _by_capacity(goal, size, spot, on_demand)
    kept = [*on_demand[:off_spot], *spot[:on_spot]]
    names = {slot.name for slot in kept}
    surplus = [slot for slot in members if slot.name not in names]
    is_gang_busy = any(slot.in_gang and slot.in_flight for slot in surplus)
    draining = [slot for slot in surplus if slot.in_flight or is_gang_busy]
    result.drain |= {slot.name for slot in draining}
    result.surplus |= {slot.name for slot in draining}
    result.remove |= {slot.name for slot in surplus} - result.surplus
    result.sizes[goal.group] = on_spot + off_spot + len(draining)
    if on_spot := on_spot + sum(slot.spot for slot in draining):
        result.on_spot[goal.group] = on_spot
    return kept


def _by_capacity(goal: Goal, size: int, spot: list[Slot], on_demand: list[Slot]) -> tuple[int, int]:
    """How many replicas to have on spot nodes, and how many on others."""
    if goal.min_on_demand is None:
        return 0, size
    if goal.quorum is not None:
        return size, 0
    least = min(goal.min_on_demand, size)
    on_spot = size - least
    unplaced = sum(slot.unplaced for slot in spot[:on_spot])
    missing = on_spot - sum(slot.healthy for slot in spot[:on_spot])
    return on_spot, least + max(unplaced, min(missing, len(on_demand) - least))


def _hold(result: RolloutPlan, goal: Goal, size: int, slots: Sequence[Slot], *, route: bool = True) -> None:
    for slot in _resize(result, goal, size, slots):
        if slot.active != goal.revision:
            _bring_to(result, goal, slot)
        elif slot.staged is not None and not slot.busy and slot.connected:
            result.steps[slot.name] = ("discard", goal.revision)
        if route and slot.active is not None and goal.revision in (slot.active, slot.staged):
            result.route.add(slot.name)


def _bring_to(result: RolloutPlan, goal: Goal, slot: Slot) -> None:
    step: Step = "load"
    if slot.staged == goal.revision:
        step = "activate"
    elif goal.exclusive and slot.active is not None:
        step = "swap"
        result.drain.add(slot.name)
    if slot.connected and not slot.busy and not (step == "swap" and slot.in_flight):
        result.steps[slot.name] = (step, goal.revision)


def _run_beside(result: RolloutPlan, serving: Goal, canary: Goal, slots: Sequence[Slot]) -> None:
    """It grows a quarter at a time, so that the serving revision can make room as its share falls."""
    ready = sum(slot.runs(canary) for slot in slots)
    size = min(canary.size, ready + ceil(canary.size / 4)) if canary.is_rising else canary.size
    _hold(result, serving, serving.size, slots)
    _hold(result, canary, size, slots)


def _keep_pods(result: RolloutPlan, serving: Goal, candidate: Goal, slots: Sequence[Slot]) -> None:
    size = max(serving.size - serving.added, candidate.size) + serving.added
    kept = _resize(result, serving, size, slots)
    if candidate.exclusive:
        _swap_in_place(result, serving, candidate, kept)
        ready = sum(slot.runs(candidate) for slot in kept)
    else:
        _stage_in_place(result, serving, candidate, kept)
        ready = sum(slot.connected and candidate.revision in (slot.active, slot.staged) for slot in kept)
    awaited = [slot for slot in kept if slot.connected]
    # Swapped replicas take calls at once, so after the first the candidate is as good a choice.
    if serving.added and not (candidate.exclusive and ready):
        for slot in awaited:
            if _can_take_up(serving, slot):
                _bring_to(result, serving, slot)
        awaited = [slot for slot in awaited if not _can_take_up(serving, slot)]
    result.promote = ready >= max(candidate.needed, len(awaited))


def _can_take_up(serving: Goal, slot: Slot) -> bool:
    return slot.active is None and slot.staged in (None, serving.revision) and slot.failed != serving.revision


def _stage_in_place(result: RolloutPlan, serving: Goal, candidate: Goal, kept: list[Slot]) -> None:
    """Every replica loads the candidate beside its old workers. None switches until all can."""
    for slot in kept:
        if slot.connected and not slot.busy and candidate.revision not in (slot.active, slot.staged):
            result.steps[slot.name] = ("load", candidate.revision)
        if slot.active in (serving.revision, candidate.revision):
            result.route.add(slot.name)


def _swap_in_place(result: RolloutPlan, serving: Goal, candidate: Goal, kept: list[Slot]) -> None:
    old = [slot for slot in kept if slot.active == serving.revision]
    others = [slot for slot in kept if slot.active != serving.revision]
    if candidate.quorum is not None:
        leaving = old
    else:
        away = sum(slot.connected and not slot.runs(candidate) for slot in others)
        room = max(0, max(1, candidate.max_unavailable) - away)
        leaving = sorted(old, key=lambda slot: (slot.routed, slot.in_flight, slot.name))[:room]
    for slot in [*leaving, *others]:
        if slot.active != candidate.revision:
            _bring_to(result, candidate, slot)
    result.route |= {slot.name for slot in old} - {slot.name for slot in leaving}
    result.route |= {slot.name for slot in others if slot.active == candidate.revision}


def _replace_pods(
    result: RolloutPlan, serving: Goal | None, candidate: Goal, slots: Sequence[Slot], leaving: int
) -> None:
    ready = sum(slot.runs(candidate) for slot in slots if slot.group == candidate.group)
    result.promote = ready >= candidate.needed
    if serving is None:
        _hold(result, candidate, candidate.size, slots, route=False)
    elif candidate.update == "recreate":
        old_ones_gone = all(slot.group == candidate.group for slot in slots)
        _hold(result, candidate, candidate.size if old_ones_gone else 0, slots, route=False)
    elif candidate.update == "blue_green" or candidate.quorum is not None or serving.quorum is not None:
        _hold(result, serving, serving.size, slots)
        _hold(result, candidate, candidate.size, slots, route=False)
    else:
        total = max(serving.size, candidate.size) if serving.added else candidate.size
        # If it may, one old replica stays until the end, for the case that the candidate fails late.
        old = max(0 if candidate.max_unavailable else 1, total - ready - candidate.max_unavailable)
        _hold(result, serving, min(serving.size, old), slots)
        _hold(result, candidate, _new_size(result, serving, candidate, slots, ready, leaving), slots)


def _new_size(
    result: RolloutPlan, serving: Goal, candidate: Goal, slots: Sequence[Slot], ready: int, leaving: int
) -> int:
    if candidate.max_surge is None:
        surge = ceil(candidate.size / 4) if any(slot.runs(serving) for slot in slots) else candidate.size
        return min(candidate.size, ready + surge)
    # A spot replica that waits for a node is counted as its stand-in.
    groups = [slot.group for slot in slots if not (slot.spot and slot.unplaced)]
    new = groups.count(candidate.group)
    room = candidate.size + serving.added + candidate.max_surge - (len(groups) - new) - leaving
    size = min(candidate.size, max(new, room))
    result.lacks_room = size <= ready < candidate.size
    return size
