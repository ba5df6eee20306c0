"""Calls to a gang: each runs on every chosen rank, and all ranks get them in the same order."""

import asyncio
import json
from collections.abc import Callable, Sequence
from weakref import WeakSet

from aiokt.wire.calls.fanout import LanedFanout
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.protocol.frames import Options
from aiokt.wire.schema.spec import Distribution
from aiokt_gateway.routing.call import RoutedCall
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.lanes import fan_out, lanes_of
from aiokt_gateway.routing.router import ServiceRouter

STUCK_AFTER = 5.0  # how long the other ranks have to end after one fails, or after a cancel
_LOOK_AGAIN_AFTER = 1.0
_LOSS_SHOWS_WITHIN = 0.5  # of the "connection closed" that it causes in other ranks


def choose_members(workers: object, addresses: Sequence[str]) -> list[int]:
    """The nodes that a call's `workers=` names, in order."""
    if workers is None or workers == "ready":
        return list(range(len(addresses)))
    if workers == "any":
        return [0]
    if isinstance(workers, str) and workers:
        chosen = {node for node, address in enumerate(addresses) if workers in address}
    elif isinstance(workers, list):
        chosen = {_node(item, addresses) for item in workers}
    else:
        chosen = set()
    if not chosen:
        raise _invalid(workers, addresses)
    return sorted(chosen)


def _node(item: object, addresses: Sequence[str]) -> int:
    if isinstance(item, str) and item in addresses:
        return addresses.index(item)
    if type(item) is not int and not (isinstance(item, str) and item.isdecimal()):
        raise _invalid(item, addresses)
    if not 0 <= int(item) < len(addresses):
        raise ValueError(f"Worker index {item} out of range: the gang has workers 0 to {len(addresses) - 1}")
    return int(item)


def _invalid(item: object, addresses: Sequence[str]) -> ValueError:
    return ValueError(
        f"Invalid worker specification {item!r}: give 'any', 'ready', "
        f"or a list of indexes or of these addresses: {', '.join(addresses)}"
    )


class Gang:
    """`members` are in rank order, and empty while the gang is not formed."""

    def __init__(
        self, router: ServiceRouter, restart: Callable[[], None], is_in_touch: Callable[[], bool]
    ) -> None:
        self.members: Sequence[Destination] = ()
        self.distribution = Distribution("spmd", 1)
        self.has_collectives = False
        self.threads = 1  # of each rank. Once that many calls are stuck, others may be waiting for one
        self._router = router
        self._is_in_touch = is_in_touch  # with every member
        self._restart = restart
        self._fanouts: WeakSet[LanedFanout] = WeakSet()  # their branches keep them alive
        self._restarted_for: RoutedCall | None = None

    @property
    def is_interrupted(self) -> bool:
        """Whether ranks are still running a call that has already failed."""
        return any(fanout.failure and fanout.branches for fanout in self._fanouts)

    @property
    def may_restart(self) -> bool:
        """Without collectives, a call that is stuck holds up no other, so those may end first."""
        running = [fanout for fanout in self._fanouts if fanout.branches]
        stuck = sum(fanout.failure is not None for fanout in running)
        if self.has_collectives or stuck >= self.threads:
            return True
        return not (
            stuck < len(running)
            or any(each.jobs or each.holdings.orphans > each.holdings.cancelled for each in self.members)
        )

    def restart_if(self, is_stuck: Callable[[], bool]) -> None:
        """As soon as `may_restart` allows, unless the ranks have come free by then."""
        if not is_stuck():
            return
        if self.may_restart:
            self._restart()
        else:
            asyncio.get_running_loop().call_later(_LOOK_AGAIN_AFTER, self.restart_if, is_stuck)

    def place(self, call: RoutedCall) -> bool:
        members = self.members
        if not members or (self.is_interrupted and self.may_restart):
            return False
        if self.has_collectives and any(member.holdings.orphans for member in members):
            return False  # an earlier gateway's call may run on only some ranks, and would pair with this one
        try:
            chosen = self.choose(call.options)
        except (ValueError, RecursionError) as error:
            call.fail(error)
            return True
        if not chosen or any(m.in_flight >= m.capacity or m not in self._router.destinations for m in chosen):
            return False
        if (
            call.options.get("restart_procs", self.distribution.restart_procs)
            and self._restarted_for is not call
        ):
            if not any(member.in_flight for member in members):
                self._restarted_for = call
                self._restart()
            return False
        self._restarted_for = None
        self._start(call, chosen)
        return True

    def choose(self, options: Options) -> list[Destination]:
        self._check(options)
        workers = json.loads(options.get("workers", "null"))
        chosen = [self.members[node] for node in choose_members(workers, [m.address for m in self.members])]
        return [m for m in chosen if m in self._router.destinations] if workers == "ready" else chosen

    def _check(self, options: Options) -> None:
        name = self._router.name
        for option in "affinity", "replica", "partial", "probe":
            if option in options:
                raise ValueError(
                    f"{option} is for replicas, but {name} is distributed; choose pods with workers="
                )
        if self.distribution.kind == "ray" and ("workers" in options or "broadcast" in options):
            raise ValueError(
                f"a call to {name} runs once, on Ray's head, so it takes no workers= or broadcast"
            )

    def _start(self, call: RoutedCall, chosen: Sequence[Destination]) -> None:
        if self.distribution.kind == "ray":
            self._router.send(call, self.members[0])
        elif fanout := fan_out(call, chosen, lanes_of(self.members)):
            self.watch(fanout)

    def watch(self, fanout: LanedFanout) -> None:
        self._fanouts.add(fanout)
        fanout.doubts_errors = self.has_collectives
        fanout.on_abort = lambda: self._see_out(fanout)

    def forget_calls(self) -> None:
        """Other pods take over. What becomes of a call on the old ones says nothing of those."""
        self._fanouts.clear()

    def _see_out(self, fanout: LanedFanout) -> None:
        def confirm_unless_a_pod_is_silent() -> None:
            if self._is_in_touch():
                fanout.confirm()

        def restart_if_stuck() -> None:
            fanout.confirm()
            self.restart_if(lambda: bool(fanout.branches) and fanout in self._fanouts)

        loop = asyncio.get_running_loop()
        loop.call_later(_LOSS_SHOWS_WITHIN, confirm_unless_a_pod_is_silent)
        loop.call_later(STUCK_AFTER, restart_if_stuck)

    def interrupt(self, error: Exception) -> None:
        """Fail the running calls that count on the whole gang."""
        for fanout in list(self._fanouts):
            if fanout.branches and fanout.frame[5].get("workers") not in ('"any"', '"ready"'):
                fanout.abort(pack_failure(error))
