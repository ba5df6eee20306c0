"""Which replicas a call means, if it does not leave that to the balancer. No I/O.

Such a call is after state, so a replica that is busy or restarting is waited for, and never passed over.
"""

from collections.abc import Iterable, Iterator, Sequence

from aiokt.wire.errors import ServiceHealthError, SessionLost
from aiokt.wire.protocol.frames import Options
from aiokt.wire.schema.loading import worker_for
from aiokt_gateway.routing.balancers import by_affinity
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.split import TrafficSplit

ADDRESSING_OPTIONS = frozenset({"affinity", "broadcast", "replica", "session"})


class ReplicaDirectory:
    """What it raises is the call's error."""

    def __init__(self, service: str) -> None:
        self._service = service
        self._is_known = False
        self._routed: set[Destination] = set()
        self._replicas: dict[str, Destination] = {}
        self._homes: list[Destination] = []  # of affinity keys
        self._split: TrafficSplit | None = None
        self._seen: list[object] = []

    def __iter__(self) -> Iterator[Destination]:
        return iter(self._replicas.values())

    def update(
        self,
        routed: Sequence[Destination],
        others: Iterable[Destination] | None,
        split: TrafficSplit | None = None,
    ) -> bool:
        """`others` are those that the balancer may not pick. Gives whether a call may now go elsewhere."""
        self._routed, self._is_known = set(routed), bool(routed) or others is not None
        self._replicas = {each.name: each for each in (*routed, *(others or ()))}
        members = (each for each in self if each.is_member)
        self._homes = [
            each for each in members if not (each.draining or each.trouble or each.missed_broadcast)
        ]
        self._split = split
        seen: list[object] = [self._is_known, len(routed), split, split and split.percent, *self._homes]
        seen += ((each, each.workers, each.trouble, each.restarting, not each.slots) for each in self)
        before, self._seen = self._seen, seen
        return seen != before

    def expect_change(self) -> None:
        """A replica has been passed over, and calls may wait for it even if the next update undoes that."""
        self._seen = []

    def is_routed(self, replica: Destination) -> bool:
        return replica in self._routed

    @property
    def queue_may_stall(self) -> bool:
        """Whether the queue could stand still ahead of a call that need not wait."""
        return not self._routed or self._split is not None or any(each.draining for each in self)

    def needs_no_turn(self, options: Options) -> bool:
        """Whether the call wants no place that a queued call could have. Those may even wait for it."""
        if "replica" in options:
            replica = self._replicas.get(options["replica"])
            return replica not in self._routed or bool(self._split and replica.side is self._split.smaller)
        return "broadcast" in options and not self._routed

    def named(self, name: str, worker: str | None = None) -> Destination:
        replica = self._replicas.get(name)
        if worker is not None and not (replica and replica.may_have(worker)):
            raise SessionLost(
                f"the session's worker in {name} has gone, and its state with it; open another session"
            )
        if replica is None:
            known = ", ".join(sorted(self._replicas)) or "none"
            raise ValueError(f"{self._service} has no replica {name!r:.100}; it has {known}")
        if replica.trouble and not replica.slots:
            raise ServiceHealthError(f"{name} cannot take calls: {replica.trouble}")
        return replica

    def home(self, options: Options) -> Destination | None:
        """The one replica that may run the call. None if there is none yet."""
        if not self._is_known:
            return None
        if "replica" in options or "session" in options:
            return self.named(options.get("replica", ""), options.get("session"))
        key, homes = options["affinity"], self._homes
        if self._split is not None:
            side = self._split.side_of_key(key)
            homes = [each for each in homes if each.side is side]
        return by_affinity(homes, key) if homes else None

    def audience(self, options: Options) -> list[Destination] | None:
        """Those that a broadcast is to be sent to now. None while it must wait for one of them."""
        if not self._is_known:
            return []
        if "replica" in options:
            members = [self.named(options["replica"])]
        else:
            members = [each for each in self if each.is_member and not each.only_finishes_calls]
        if "partial" in options:
            return [each for each in members if each.slots and _has_free_worker(each)]
        if "replay" in options:  # which gets to the others as they start, and may be what mends them
            members = [each for each in members if not each.trouble] or members
        if failing := next((each for each in members if each.trouble), None):
            raise ServiceHealthError(
                f"the broadcast was not sent, since it cannot reach {failing.name}: {failing.trouble}. "
                "To leave such replicas out, use options(partial=True)"
            )
        if any(each.restarting for each in members):
            return None
        for each in self if members and "replica" not in options else ():
            if each.is_member and each.only_finishes_calls:
                each.miss_broadcast()
        return members


def _has_free_worker(replica: Destination) -> bool:
    """A pod of the first release does not tell of its workers, and cannot leave one out."""
    return any(each.is_free for each in replica.workers) if replica.workers else not replica.restarting


def has_worker_for(replica: Destination, options: Options) -> bool:
    """Whether the worker that the call's session or key belongs to can take it now, if it has one."""
    workers = replica.workers
    if not workers or (index := worker_for(options, workers)) is None:
        return True
    return workers[index].status == "ready"
