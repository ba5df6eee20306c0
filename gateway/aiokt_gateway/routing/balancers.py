"""Which replica takes the next call. These run once per call, and do no I/O."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from aiokt.wire.schema.reported_load import ReportedLoad
from aiokt.wire.schema.spec import Autoscaling
from aiokt_gateway.backends.gpu_types import is_gpu_type

DEFAULT_TARGET = 10.0


class Loaded(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def in_flight(self) -> int: ...

    @property
    def capacity(self) -> int: ...

    @property
    def weight(self) -> float: ...

    @property
    def refs(self) -> Sequence[str]: ...

    @property
    def reported(self) -> ReportedLoad | None: ...


R = TypeVar("R", bound=Loaded)
Balancer = Callable[[Sequence[R]], R | None]  # None when every replica is full

# Of more replicas than this with room, a call compares only the next so many in turn.
_CHOICES = 32


def balancer(policy: str) -> Balancer[R]:
    """A new balancer, which remembers only whose turn it is."""
    if policy == "round_robin":
        return _rotating(choices=1, weighted=False)
    if policy in ("least_load", "gpu_weighted"):
        return _rotating(choices=_CHOICES, weighted=policy == "gpu_weighted")
    if policy == "reported":
        return _by_report()
    raise ValueError(
        f"balance must be 'least_load', 'round_robin', 'gpu_weighted' or 'reported', not {policy!r}"
    )


def _rotating(*, choices: int, weighted: bool) -> Balancer[R]:
    turn = 0

    def pick(replicas: Sequence[R]) -> R | None:
        nonlocal turn
        count = len(replicas)
        if count == 1:
            only = replicas[0]
            return only if only.in_flight < only.capacity else None
        best, least, left = None, 0.0, choices
        # Negative indexes wrap around, so this starts at `turn`, and the first of equals wins.
        start = turn % count - count if count else 0
        for index in range(start, start + count):
            replica = replicas[index]
            in_flight = replica.in_flight
            if in_flight >= replica.capacity:
                continue
            # Without the 1, an idle slow replica would look as good as an idle fast one.
            load = (in_flight + 1) / replica.weight if weighted else in_flight
            if best is None or load < least:
                best, least, turn = replica, load, index + 1
            left -= 1
            if not left or not load:
                break
        return best

    return pick


def _by_report() -> Balancer[R]:
    """The least reported load, brought up to date by the calls that have begun and ended since.

    Without that, every call between two reports would go to the same replica.
    """
    turn = 0

    def pick(replicas: Sequence[R]) -> R | None:
        nonlocal turn
        count = len(replicas)
        start = turn % count - count if count else 0
        free = (i for i in range(start, start + count) if replicas[i].in_flight < replicas[i].capacity)
        if not (choices := list(itertools.islice(free, _CHOICES))):
            return None
        per_call = _load_per_call([report for i in choices if (report := replicas[i].reported)])

        def expected(index: int) -> tuple[float, int]:
            replica = replicas[index]
            load, calls = replica.reported or (0.0, 0)  # with no report, its calls are all that is known
            change = replica.in_flight - calls
            if change < 0:
                change += 1  # one may have made the report, of a load that outlasts it
            return max(load + per_call * change, 0.0), replica.in_flight

        best = min(choices, key=expected)
        turn = best + 1
        return replicas[best]

    return pick


def _load_per_call(reports: Sequence[ReportedLoad]) -> float:
    """As if calls made all the load. That errs high, and so towards an even count of calls."""
    calls = max(sum(each.calls for each in reports), len(reports), 1)
    return sum(each.load for each in reports) / calls


def near_data(replicas: Sequence[R], picked: R | None, hint: str) -> R | None:
    """One that has the call's ref in place of the one `picked`, unless it is over twice as busy.

    So no call waits for a holder, or shares one, while another replica is idle.
    """
    if picked is None or not hint:
        return picked
    ref, _, maker = hint.partition(",")
    holders = [each for each in replicas if each.name == maker or ref in each.refs]
    near = [
        each for each in holders if each.in_flight < each.capacity and each.in_flight <= 2 * picked.in_flight
    ]
    return picked if picked in near else min(near, key=lambda each: each.in_flight, default=picked)


def by_affinity(replicas: Sequence[R], key: str) -> R:
    """The replica that `key` belongs to, full or not. A key moves only off a replica that
    leaves or onto one that joins, and every gateway agrees where it is."""
    if len(replicas) == 1:
        return replicas[0]
    seed = _hash(key)
    return max(replicas, key=lambda replica: _mix(seed ^ _name_hash(replica.name)))


def percentile_of(key: str) -> float:
    """From 0 to under 100, and unrelated to the replica that the key belongs to."""
    return _hash(key) % 10**6 / 10**4


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())


_name_hash = functools.lru_cache(maxsize=8192)(_hash)


def _mix(value: int) -> int:
    value = value * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
    return (value ^ value >> 32) * 0xD6E8FEB86659FD93 & 0xFFFFFFFFFFFFFFFF


def weight_of(autoscaling: Autoscaling | None, gpu_type: str | None, gpus: int) -> float:
    """How much load one replica should carry: its scaling target, or without one its count of GPUs.

    Of several types that match, the most exact counts. A type that none matches gets the lowest target.
    """
    if autoscaling is None:
        return float(max(gpus, 1))
    target = autoscaling.target
    if not isinstance(target, dict):
        return float(target or DEFAULT_TARGET)
    matches = [wanted for wanted in target if gpu_type and is_gpu_type(wanted, gpu_type)]
    each = target[max(matches, key=len)] if matches else min(target.values(), default=DEFAULT_TARGET)
    return float(each * max(gpus, 1))
