"""The calls of one service: each goes to a replica that has room, or waits here until one has."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from aiokt.wire.calls.fanout import LanedFanout
from aiokt.wire.errors import Error, Overloaded, deadlock_error
from aiokt.wire.protocol.endpoints import Callee, Caller, ignore
from aiokt.wire.protocol.frames import RESULT, Frame, Options
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.routing.balancers import Balancer, balancer, by_affinity, near_data
from aiokt_gateway.routing.call import RoutedCall
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.directory import ADDRESSING_OPTIONS, ReplicaDirectory, has_worker_for
from aiokt_gateway.routing.failed_call import FailedCall
from aiokt_gateway.routing.lanes import fan_out, lanes_of
from aiokt_gateway.routing.origin import Origin
from aiokt_gateway.routing.quarantine import Quarantine
from aiokt_gateway.routing.queue import FairQueue, priority_of
from aiokt_gateway.routing.rate_limiter import RateLimiter
from aiokt_gateway.routing.split import TrafficSplit
from aiokt_gateway.routing.stats import CallStats

_SPARE_CREDIT = 1024  # calls that a client may keep queued here, so that no replica waits on the network
_CREDIT_LIMIT = 65536
# For callers that have no credit, such as HTTP, or ignore theirs.
_WAITING_LIMIT = 200_000
_WAITING_BYTES_LIMIT = 512 * 1024**2
_ROUTING_OPTIONS = ADDRESSING_OPTIONS | {"model_id", "probe", "refs", "workers", "apart"}


class GangPlacer(Protocol):
    """Places a distributed service's calls, in the balancer's stead."""

    @property
    def members(self) -> Sequence[Destination]: ...

    def restart_if(self, is_stuck: Callable[[], bool]) -> None: ...

    def place(self, call: RoutedCall) -> bool: ...

    def choose(self, options: Options) -> list[Destination]: ...

    def watch(self, fanout: LanedFanout) -> None: ...


class ServiceRouter:
    def __init__(self, name: str) -> None:
        self.name = name
        self.stats = CallStats()
        self.destinations: Sequence[Destination] = ()
        self.directory = ReplicaDirectory(name)
        self._nowhere = Destination("", Caller())  # calls are pinned to it until the directory changes
        self.gang: GangPlacer | None = None
        self.split: TrafficSplit | None = None  # set ahead of `configure`, while the service has a canary
        self.gang_waits = False  # for a call that has reached only some ranks, which no other may overtake
        self.backlogs: dict[Callee, int] = {}  # by caller: what waits on its side
        self.on_starved: Callable[[], None] = ignore  # a call has begun to wait with no replica in sight
        self.on_failure: Callable[[FailedCall], None] = ignore
        self.waiting = 0
        self.unwanted = 0  # open calls that were cancelled, and have outlasted their grace
        self.rate_limiter = RateLimiter(self._on_turn)
        self.rate: RateLimiter | None = None  # the same, while the service has a limit
        self._waiting_bytes = 0
        self._queue: FairQueue[RoutedCall] = FairQueue()
        self._quarantine = Quarantine(self, self._place, self._count_waiting, self._queue.paused)
        self._serving = Serving()
        self._pick: Balancer[Destination] = balancer(self._serving.balance)
        self._room: tuple[int, int | None] = 0, None  # for running calls, and for waiting ones
        self._is_settling = False
        self._placing = False
        # From when a waiting call has found all full: those freed since, to spare it a search of the rest.
        self._freed: list[Destination] | None = None

    @property
    def demand(self) -> int:
        return max(self.stats.open - self.unwanted, 0) + sum(self.backlogs.values())

    @property
    def holdup(self) -> str | None:
        """Why calls wait, if that is not for lack of room."""
        if self.waiting and any(each.set_aside for each in self.destinations):
            return "calls wait while those that died with a worker run again apart, to find the cause"
        if self.waiting and self._only_lacks_turn:
            return f"calls wait for rate_limit={self._serving.rate_limit}"
        return None

    def is_waited_for(self, destination: Destination) -> bool:
        """Whether the queue can count on its room."""
        return self.split is None or destination.side is self.split.larger

    @property
    def has_room(self) -> bool:
        return any(each.in_flight < each.capacity and self.is_waited_for(each) for each in self.destinations)

    @property
    def _only_lacks_turn(self) -> bool:
        return self.rate is not None and self.rate.is_holding and self.has_room

    def has_turn(self) -> bool:
        return self.rate is None or self.rate.has_turn()

    @property
    def can_resume(self) -> bool:
        """Whether the next gateway could take up whatever is sent to its replicas now."""
        return all(destination.can_hold for destination in self.destinations)

    def configure(
        self,
        serving: Serving,
        destinations: Sequence[Destination],
        gang: GangPlacer | None,
        others: Collection[Destination] | None = None,
    ) -> None:
        """The balancer picks among `destinations`. The `others`, if known, get only calls meant for them."""
        if serving.balance != self._serving.balance:
            self._pick = balancer(serving.balance)
        self.destinations, self._serving, self.gang, self._freed = destinations, serving, gang, None
        self.rate = self.rate_limiter if serving.rate_limit else None
        self._quarantine.keep_closed()
        if serving.rate_limit:
            self.rate_limiter.set_limit(serving.rate_limit)
        if self.split is not None:
            self.split.configure(serving.balance, destinations)
        before = list(self.directory)
        if self.directory.update(destinations, others, self.split):
            self._unpin([call for each in (*before, self._nowhere) for call in each.pinned.calls()])
            self._take_out_of_turn()
        room = sum(destination.slots for destination in destinations), serving.max_queued
        if room != self._room:
            self._room = room
            for caller in list(self.backlogs):
                self._grant(caller)
        self._refill_all()

    def pass_over(self, destination: Destination) -> None:
        """Send it no call until the next `configure`."""
        destination.capacity, destination.set_aside, destination.restarting = 0, 0, True
        self.directory.expect_change()

    def _refill_all(self) -> None:
        wanted = [each for each in self.directory if each.pinned]
        for destination in sorted(wanted, key=lambda each: max(each.pinned), reverse=True):
            self.refill(destination, only_its_own=True)
        self.refill()

    def _on_turn(self) -> None:
        if self._quarantine.waiting:
            self._quarantine.review()
        self._refill_all()
        if self.waiting and self.has_turn():
            self._take_out_of_turn()

    def set_backlog(self, upstream: Callee, calls: int) -> None:
        is_new = upstream not in self.backlogs
        self.backlogs[upstream] = calls
        if is_new:
            self._grant(upstream)

    def _grant(self, upstream: Callee) -> None:
        slots, max_queued = self._room
        room = slots + (max_queued or 0)
        upstream.note("limit", [self.name, min(room + _SPARE_CREDIT, _CREDIT_LIMIT)])
        upstream.note("share", [self.name, None if max_queued is None else slots + max_queued // 2])
        upstream.note("room", [self.name, room])

    def pause(self, origin: Origin) -> None:
        """Keep its calls waiting, whatever room there is."""
        if origin not in self._queue.paused:
            self._queue.pause(origin)
            self._unpin([call for call in self._pinned() if call.origin is origin])

    def pause_only(self, origins: Collection[Origin]) -> None:
        for origin in origins:
            self.pause(origin)
        for caller in self._queue.paused.keys() - origins:
            self._queue.unpause(caller)
            self._take_out_of_turn()

    def _pinned(self) -> list[RoutedCall]:
        return [call for each in (*self.directory, self._nowhere) for call in each.pinned.calls()]

    def _take_out_of_turn(self) -> None:
        was_placing, self._placing = self._placing, True
        try:
            for call in self._queue if self.directory.queue_may_stall else ():
                if self._place_out_of_turn(call) and self._queue.remove(call.upstream, call):
                    self._count_waiting(call, -1)
        finally:
            self._placing = was_placing

    def _place_out_of_turn(self, call: RoutedCall) -> bool:
        is_paused = call.origin in self._queue.paused
        return not is_paused and self.directory.needs_no_turn(call.options) and self._place(call)

    def _unpin(self, calls: list[RoutedCall]) -> None:
        for call in reversed(calls):
            self.withdraw(call)
            self.enqueue(call, first=True)

    def admit(self, call: RoutedCall) -> None:
        origin, options = call.origin, call.options
        if origin not in self.backlogs:
            self.set_backlog(origin, 0)
        self.stats.arrived += 1
        if origin.name is not None:
            options["attempt"] = origin.name, call.call
        if "timeout" in options:
            call.deadline = call.arrival + options["timeout"]
        elif "run_timeout" in options:
            call.deadline = math.inf

    def submit(self, origin: Origin, frame: Frame) -> None:
        self.admit(call := RoutedCall(self, origin, frame))
        self.offer(call)

    def offer(self, call: RoutedCall) -> None:
        queue = self._queue
        if (
            (not queue.size or "via" in call.options)
            and call.origin not in queue.paused
            and self._place(call)
        ):
            return
        if "via" in call.options and self._may_wait_on_itself(call) and self._quarantine.let_in(call):
            return
        if ("replica" in call.options or "broadcast" in call.options) and self._place_out_of_turn(call):
            return
        if refusal := self._refusal(call):
            call.fail(refusal)
            return
        self.enqueue(call, first=self._is_settling and "via" in call.options)
        if self.waiting == 1 and not self.destinations:
            self.on_starved()

    def set_settling(self, settling: bool) -> None:
        """While calls of an earlier gateway are being claimed, what looks full may not be."""
        was, self._is_settling = self._is_settling, settling
        if was and not settling:
            self.fail_waiting(deadlock_error([self.name] * 2), only=self._is_presumed_deadlocked)

    def _may_wait_on_itself(self, call: RoutedCall) -> bool:
        return (
            "via" in call.options and bool(self.destinations) and self.name in call.options["via"].split(",")
        )

    def _is_presumed_deadlocked(self, call: RoutedCall) -> bool:
        """Without `wait` it came by way of an earlier release's worker, which cannot tell what waits."""
        return "wait" not in call.options and self._may_wait_on_itself(call) and not self._only_lacks_turn

    def hurry_nested(self) -> None:
        """Give the next free slot to a call whose end will free another."""
        queue = self._queue
        nested = [call for call in queue if "via" in call.options]
        for call in nested:
            if priority_of(call) < queue.top:
                queue.remove(call.upstream, call)
                call.options["priority"] = queue.top
                queue.add(call.upstream, call)
        for caller in {call.upstream for call in nested}:
            queue.put_first(caller)

    def _refusal(self, call: RoutedCall) -> Exception | None:
        if self._is_settling or "apart" in call.options:  # a suspect had been let in already
            return self.overflow()
        if "via" in call.options and self._is_presumed_deadlocked(call):
            return deadlock_error([self.name] * 2)
        limit = self._serving.max_queued
        most = math.inf if limit is None else limit if self.destinations else max(limit, 1)
        if self.waiting >= most and (ahead := self.waiting - self.count_below(priority_of(call))) >= most:
            return Overloaded(f"{self.name} has {ahead} calls waiting, and max_queued={limit}")
        return self.overflow()

    def count_below(self, priority: int) -> int:
        pinned = (each.pinned.count_below(priority) for each in (*self.directory, self._nowhere))
        return self._queue.count_below(priority) + sum(pinned)

    def overflow(self, others: int = 0, their_bytes: int = 0) -> Exception | None:
        if (
            self.waiting + others >= _WAITING_LIMIT
            or self._waiting_bytes + their_bytes >= _WAITING_BYTES_LIMIT
        ):
            return Overloaded(f"{self.name} has more calls waiting than the gateway holds; try again later")
        return None

    def enqueue(self, call: RoutedCall, *, first: bool = False) -> None:
        if "apart" in call.options:
            self._quarantine.add(call)
        else:
            self._queue.add(call.upstream, call, first=first)
        self._count_waiting(call, 1)

    def take_back(self, call: RoutedCall, ending: Frame) -> None:
        """A replica never started it, so it keeps its place and its turn."""
        if call.repeatable:
            call.tell_started(False)
            self.enqueue(call, first=True)
            self._queue.put_first(call.upstream)
        else:
            call.end(ending)
        if hasattr(call, "turn"):
            turn = call.turn
            del call.turn
            self.rate_limiter.give_back(turn)

    def withdraw(self, call: RoutedCall) -> None:
        if call.destination is not None:
            call.destination.pinned.remove(call)
            call.destination = None
        elif not (self._queue.remove(call.upstream, call) or self._quarantine.remove(call)):
            return
        self._count_waiting(call, -1)

    def _count_waiting(self, call: RoutedCall, change: int) -> None:
        self.waiting += change
        self._waiting_bytes += change * len(call.frame[6] or b"")
        if not self.waiting:  # so no one tells us of room
            self._freed = None

    def waiting_calls(self) -> list[RoutedCall]:
        return [*self._queue, *self._pinned(), *self._quarantine.waiting]

    def fail_waiting(self, error: Exception, *, only: Callable[[RoutedCall], bool] = bool) -> None:
        for call in self.waiting_calls():
            if only(call):
                self.withdraw(call)
                call.fail(error)

    def refill_after_call(self, freed: Destination) -> None:
        """Like `refill`, when nothing has changed but that `freed` has ended a call."""
        if self._freed is not None and self.directory.is_routed(freed) and freed not in self._freed:
            self._freed.append(freed)
        self._place_waiting(freed)

    def refill(self, freed: Destination | None = None, *, only_its_own: bool = False) -> None:
        """Give waiting calls to the replicas that have room."""
        self._freed = None
        self._place_waiting(freed, only_its_own=only_its_own)

    def _place_waiting(self, freed: Destination | None = None, *, only_its_own: bool = False) -> None:
        if not self.waiting or self._placing:
            return
        if self._quarantine.waiting:
            self._quarantine.review_soon()
        self._placing = True
        try:
            if freed is not None and freed.pinned:
                self._send_pinned(freed)
            while self._queue.size and not only_its_own and self._place(call := self._queue.peek()):
                if self._queue.remove(call.upstream, call):
                    self._count_waiting(call, -1)
        finally:
            self._placing = False

    def _send_pinned(self, freed: Destination) -> None:
        """They have had their turn in the queue, so only a higher priority there goes first."""
        queue = self._queue
        while freed.pinned and freed.in_flight < freed.capacity and self.has_turn():
            if queue.size and queue.top > max(freed.pinned) and self._place(call := queue.peek()):
                if queue.remove(call.upstream, call):
                    self._count_waiting(call, -1)
            else:
                self.withdraw(call := freed.pinned.peek())
                self.send(call, freed)

    def _place(self, call: RoutedCall) -> bool:
        """Deal with the call if that can be done now. If not, it must wait its turn."""
        if self.rate is not None and "probe" not in call.options and not self.rate.has_turn():
            return False
        if self.gang is not None:
            return not (self.gang_waits or self._quarantine.is_due(call)) and self.gang.place(call)
        if self.split is not None or not _ROUTING_OPTIONS.isdisjoint(call.options):
            return self._place_by_option(call)
        candidates = self._freed if self._placing and self._freed is not None else self.destinations
        if (destination := self._pick(candidates)) is None:
            if self._placing:
                self._freed = []
            return False
        self.send(call, destination)
        return True

    def _place_by_option(self, call: RoutedCall) -> bool:
        options = call.options
        everyone, pick = self.split.next_choice() if self.split else (self.destinations, self._pick)
        if self._quarantine.is_due(call):
            return False
        if "workers" not in options and not ADDRESSING_OPTIONS.isdisjoint(options):
            try:
                return self._place_broadcast(call) if "broadcast" in options else self._place_at_home(call)
            except (Error, ValueError) as error:
                call.fail(error)
        elif not everyone:
            return False
        elif "workers" in options:
            call.fail(ValueError(f"workers= needs a distributed service, and {self.name} is not one"))
        elif "probe" in options:
            call.end([RESULT, call.call, b""])
        elif "model_id" not in options:
            return self._send_if(call, near_data(everyone, pick(everyone), options.get("refs", "")))
        else:
            holders = [each for each in everyone if options["model_id"] in each.models]
            # Until one holds it, the hash sends a model's first calls to the same replica.
            preferred = pick(holders or [by_affinity(everyone, options["model_id"])])
            return self._send_if(call, preferred or pick(everyone))
        return True

    def _place_broadcast(self, call: RoutedCall) -> bool:
        if (audience := self.directory.audience(call.options)) is None:
            return self._pin(call, self._nowhere)
        if audience:
            fan_out(call, audience, lanes_of(audience))
        return bool(audience)

    def _place_at_home(self, call: RoutedCall) -> bool:
        if (home := self.directory.home(call.options)) is None:  # it must not hold up the other side
            return self.split is not None and self._pin(call, self._nowhere)
        if "probe" in call.options and home.slots:
            call.end([RESULT, call.call, b""])
            return True
        return self._pin(call, home if home.slots and has_worker_for(home, call.options) else self._nowhere)

    def _pin(self, call: RoutedCall, destination: Destination) -> bool:
        if destination.in_flight < destination.capacity:
            self.send(call, destination)
        elif not self._placing and (refusal := self._refusal(call)):
            call.fail(refusal)
        else:
            call.destination = destination
            destination.pinned.add(call)
            self._count_waiting(call, 1)
        return True

    def _send_if(self, call: RoutedCall, destination: Destination | None) -> bool:
        if destination is not None:
            if self.split is not None:
                self.split.count_call(destination)
            self.send(call, destination)
        return destination is not None

    def send(self, call: RoutedCall, destination: Destination) -> None:
        if (call.deadline is None and self.rate is None) or call.begin():
            call.options.pop("lanes", None)
            call.destination = destination
            destination.in_flight += 1
            if destination.side is not None and "job" not in call.options:  # whose call hides its outcome
                destination.side.begin(call)
            call.forward(destination.caller)

    def attach(self, call: RoutedCall, holder: Destination, progress: bytes) -> None:
        """Carry on with a call that `holder` has from an earlier gateway."""
        call.options["resume"], call.frame[6], call.deadline = progress, None, None
        call.options.pop("lanes", None)
        call.destination = holder
        holder.in_flight += 1
        call.forward(holder.caller)
