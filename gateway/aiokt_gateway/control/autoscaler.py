"""How many replicas a service should have: a pure function of what it has seen and the time.

Load is averaged over the policy's window and over a tenth of it. The long average sets the count. When the
short one asks for twice what is ready, that is a burst: for one window the count follows it, upwards only.
The count falls only to the most that was asked for during `scale_down_delay`, so a dip costs no replica.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from aiokt.wire.schema.spec import Autoscaling
from aiokt_gateway.routing.balancers import weight_of

DEFAULT_MAX_SCALE = 100
_BURST_WINDOW = 0.1  # of the window
_BURST_FACTOR = 2.0
_BUCKETS = 120  # per window, which bounds the state however long that is
_PERIOD = 1.0  # between samples


@dataclass(frozen=True)
class Sample:
    concurrency: float  # running, queued, and waiting in clients
    rps: float
    cpu: float | None  # percent of one replica's request, summed over replicas
    memory: float | None
    weights: tuple[float, ...]  # `weight_of` each ready replica
    needed: int = 0  # replicas, with fewer than which its calls are deadlocked
    reports: tuple[float | None, ...] = ()  # each ready replica's own measure of its load, if fresh


@dataclass(frozen=True)
class Decision:
    replicas: int
    reason: str
    inputs: dict[str, float | str]


class _Span(NamedTuple):
    start: float
    end: float
    load: float


class _Wish(NamedTuple):
    time: float
    replicas: int


@dataclass(frozen=True)
class ScalerState:
    replicas: int
    watching_since: float  # nothing is known of the load before this
    last_call: float
    last_burst: float = -math.inf
    history: tuple[_Span, ...] = ()
    wishes: tuple[_Wish, ...] = ()  # those of the last `scale_down_delay` that no later one has matched

    @classmethod
    def initial(cls, replicas: int, now: float) -> "ScalerState":
        return cls(replicas, watching_since=now, last_call=now)


def decide(
    policy: Autoscaling, state: ScalerState, sample: Sample | None, now: float
) -> tuple[ScalerState, Decision]:
    """Call this every second, and at once when a call arrives at zero replicas."""
    calls = sample is not None and (sample.concurrency > 0 or sample.rps > 0)
    if calls:
        state = replace(state, last_call=now)
    load: float | None = getattr(sample, policy.metric, None)
    inputs: dict[str, float | str] = {"metric": policy.metric}
    if sample is not None and policy.metric == "reported":
        state, load = _reported_load(policy, state, sample, now)
        inputs["unreported"] = sample.reports.count(None)
    if sample is None or load is None:
        # Missing metrics are not a lull: it must be watched for a whole window once they are back.
        state = replace(state, watching_since=now)
        wanted, reason = state.replicas, "no metrics"
    else:
        state = replace(state, history=_remember(state.history, load, now, policy.window))
        average = _average(state.history, now, policy.window)
        recent = _average(state.history, now, policy.window * _BURST_WINDOW)
        inputs |= {"current": load, "average": round(average, 3), "recent": round(recent, 3)}
        inputs |= {"ready": len(sample.weights), "target": _new_replica_target(policy, sample)}
        wanted, reason = _steady_wish(policy, sample, average)
        # With nothing running, the load is calls that wait, and there is no noise to average away.
        urgent = _needed(policy, sample, recent if state.replicas else load)
        if urgent > max(wanted, 1) and urgent >= _BURST_FACTOR * len(sample.weights):
            state = replace(state, last_burst=now)
        if now - state.last_burst < policy.window and max(urgent, state.replicas) > wanted:
            wanted, reason = max(urgent, state.replicas), f"a burst: {policy.metric} is {load:.4g}"
    if sample is not None and sample.needed > wanted:
        wanted, reason = sample.needed, "every slot is held by a call that waits for another"
    if calls and wanted == 0:
        wanted, reason = 1, "calls are waiting" if state.replicas == 0 else "serving calls"

    state, reason = _settle(policy, state, wanted, reason, now)
    return state, Decision(state.replicas, reason, inputs)


def ceiling_of(policy: Autoscaling) -> int:
    return max(DEFAULT_MAX_SCALE, policy.min_scale) if policy.max_scale is None else policy.max_scale


def _reported_load(
    policy: Autoscaling, state: ScalerState, sample: Sample, now: float
) -> tuple[ScalerState, float | None]:
    """Replicas with no report count as at their target, unless that would ask for more replicas."""
    known = [load for load in sample.reports if load is not None]
    if any(known):  # it has work, whether or not calls brought that
        state = replace(state, last_call=now)
    if not known:
        # Code that reports only in its calls must not keep its replicas for ever after the last one.
        is_idle = now - state.last_call > max(policy.scale_to_zero_retention, policy.window)
        return state, 0.0 if is_idle else None
    total, each = sum(known), _new_replica_target(policy, sample)
    assumed = total + each * sample.reports.count(None)
    return state, max(total, min(assumed, each * len(sample.reports)))


def _steady_wish(policy: Autoscaling, sample: Sample, average: float) -> tuple[int, str]:
    steady = _needed(policy, sample, average)
    if policy.metric in ("cpu", "memory") and steady == 1 and not (sample.concurrency or sample.rps):
        return 0, "no calls"  # an idle process still uses some
    return steady, f"{policy.metric} averages {average:.4g}"


def _settle(
    policy: Autoscaling, state: ScalerState, wanted: int, reason: str, now: float
) -> tuple[ScalerState, str]:
    """Grant a wish for more at once, and one for fewer once it has lasted."""
    ceiling = ceiling_of(policy)
    if wanted > ceiling:
        wanted, reason = ceiling, f"at max_scale; {reason}"
    if wanted < policy.min_scale:
        wanted, reason = policy.min_scale, f"at min_scale; {reason}"
    if wanted < state.replicas and now - state.watching_since < policy.window:
        wanted, reason = state.replicas, "watching the load for a full window"

    standing = (w for w in state.wishes if w.replicas > wanted and now - w.time <= policy.scale_down_delay)
    wishes = (*standing, _Wish(now, wanted))
    replicas = max(wanted, min(wishes[0].replicas, state.replicas))
    if wanted < state.replicas and now - state.watching_since < policy.window + policy.scale_down_delay:
        replicas = state.replicas
    if replicas > wanted:
        reason = f"waiting for scale_down_delay; {reason}"
    if replicas == 0 < state.replicas and now - state.last_call < policy.scale_to_zero_retention:
        replicas, reason = 1, "keeping the last replica for scale_to_zero_retention"
    return replace(state, replicas=min(replicas, ceiling), wishes=wishes), reason


def _needed(policy: Autoscaling, sample: Sample, load: float) -> int:
    """How many replicas carry `load`, if the ready ones that stay are the weakest."""
    share = policy.target_utilization / 100
    left = load * (1 - 1e-9)  # an exact fit must not round up
    for count, weight in enumerate(sorted(sample.weights)):
        if left <= 0:
            return count
        left -= weight * share
    return len(sample.weights) + max(0, math.ceil(left / _new_replica_target(policy, sample)))


def _new_replica_target(policy: Autoscaling, sample: Sample) -> float:
    """A replica yet to start is expected to be like the ready ones."""
    weight = sum(sample.weights) / len(sample.weights) if sample.weights else weight_of(policy, None, 1)
    return weight * policy.target_utilization / 100


def _remember(history: tuple[_Span, ...], load: float, now: float, window: float) -> tuple[_Span, ...]:
    """Each sample stands for the time since the last, so extra ones do not tilt the average."""
    kept = [span for span in history if span.end > now - window]
    start = max(history[-1].end, now - 2 * _PERIOD) if history else now - _PERIOD
    if start >= now:
        return history
    if kept and kept[-1].end == start and start - kept[-1].start < window / _BUCKETS:
        last = kept.pop()
        load = (last.load * (start - last.start) + load * (now - start)) / (now - last.start)
        start = last.start
    return (*kept, _Span(start, now, load))


def _average(history: tuple[_Span, ...], now: float, window: float) -> float:
    """Over the part of the window that was watched."""
    since = now - max(window, _PERIOD)
    spans = [(span.end - max(span.start, since), span.load) for span in history if span.end > since]
    watched = sum(seconds for seconds, _ in spans)
    return sum(seconds * load for seconds, load in spans) / watched if watched else 0.0
