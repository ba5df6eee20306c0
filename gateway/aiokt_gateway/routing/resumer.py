"""Calls that clients bring back from an earlier gateway. No I/O.

One that a pod holds is attached again. One that no pod holds is queued again only on proof that it never
started: every pod life that could have been sent it has answered, and has not given up on its client.
"""

import time
from collections.abc import Collection, Iterator, Sequence

from aiokt.wire.codecs import plain
from aiokt.wire.errors import CallLost, Error, ProtocolError
from aiokt.wire.protocol.frames import NOTE, Frame
from aiokt.wire.schema.debugging import LINE_LIMIT
from aiokt.wire.schema.resuming import Progress
from aiokt_gateway.routing.call import RoutedCall
from aiokt_gateway.routing.destination import Destination, HeldPart
from aiokt_gateway.routing.lanes import fan_out, lanes_of
from aiokt_gateway.routing.origin import Origin, Origins, epoch_of
from aiokt_gateway.routing.router import ServiceRouter

ANSWER_TIMEOUT = 30.0  # for pods that are there, and have not said what they hold
_ORDER_TIMEOUT = 5.0  # how long a client's new calls wait behind those that it brought back
_PARSED_GROWTH = 32  # from a progress's bytes to its objects
_REPLY_LIMIT = LINE_LIMIT + 16
_NO_PROGRESS = Progress()

Key = tuple[str, int]  # a client's name, and its number for the call
Parts = dict[Destination, HeldPart]


class ResumedCall(RoutedCall):
    __slots__ = ("key", "late_reply", "progress", "size", "undecided")

    def __init__(self, router: ServiceRouter, origin: Origin, frame: Frame) -> None:
        packed = frame[5].pop("resume")
        self.progress = Progress.load(plain.unpack(packed))
        RoutedCall.__init__(self, router, origin, frame)
        self.key: Key = origin.name or "", self.call
        self.size = _PARSED_GROWTH * len(packed) + len(frame[6] or b"")
        self.undecided = True
        self.late_reply: Frame | None = None  # to a debugger, which gets one at a time

    def on_request(self, frame: Frame) -> None:
        if (
            self.undecided
            and frame[0] == NOTE
            and "terminal" in self.options
            and len(frame[3]) <= _REPLY_LIMIT
        ):
            self.late_reply = frame
        else:
            RoutedCall.on_request(self, frame)


class Resumer:
    def __init__(self, router: ServiceRouter, origins: Origins) -> None:
        self._router = router
        self._origins = origins
        self._waiting: dict[Key, ResumedCall] = {}
        self._waiting_bytes = 0
        self._held: dict[Key, Parts] = {}
        self._pods: Sequence[Destination] = ()
        self._lost_at: int | None = None  # None until it has been told
        self._all_answered = self._all_can_answer = False
        router.set_settling(True)

    @property
    def has_unclaimed(self) -> bool:
        return bool(self._held)

    def review(self, lives: Collection[str], lost_at: int, now: float) -> None:
        """`lives` may have been sent calls. So may others, which ended at or before the stamp `lost_at`."""
        pods, self._lost_at = self._pods, lost_at
        self._all_answered = {pod.life for pod in pods if pod.has_answered}.issuperset(lives)
        self._all_can_answer = all(pod.can_hold for pod in pods if pod.life in lives)
        unstarted: list[ResumedCall] = []
        count = None
        while count != (count := len(self._waiting)):  # one may have waited for its turn after another
            unstarted += [call for call in list(self._waiting.values()) if self._decide(call, now)]
        for call in sorted(unstarted, key=lambda call: call.call, reverse=True):
            self._router.enqueue(call, first=True)
        self._release_unlisted()
        self._hold_back(now)
        self._router.refill()
        unclaimed = any(pod.holdings.unclaimed for pod in pods)
        self._router.set_settling(unclaimed or bool(self._waiting) or not self._all_answered)

    def resume(self, origin: Origin, frame: Frame) -> None:
        try:
            call = ResumedCall(self._router, origin, frame)
        except ProtocolError as error:
            origin.fail(frame[1], error)
            return
        self._router.admit(call)
        if (
            earlier := self._waiting.get(call.key)
        ) is not None:  # it was cancelled, and its number used again
            self._settled(earlier)
        self._waiting[call.key] = call
        self._waiting_bytes += call.size
        if overflow := self._router.overflow(len(self._waiting), self._waiting_bytes):
            self._lose(call, str(overflow))
        elif self._decide(call, time.monotonic()):
            self._router.offer(call)
        elif call.undecided:
            self._router.pause(origin)
            self._router.gang_waits = True
        self._router.on_starved()

    def close(self, why: Exception) -> None:
        for call in list(self._waiting.values()):
            if not call.cancelled:
                self._lose(call, str(why))

    def take_stock(self, pods: Sequence[Destination]) -> None:
        """Learn what the pods hold, before any is offered to routing. A `review` follows."""
        self._pods, present = pods, set(pods)
        for key, parts in list(self._held.items()):
            for pod, part in list(parts.items()):
                if pod not in present or part.caller is not pod.caller:
                    del parts[pod]
                elif not pod.holdings.unclaimed:
                    del parts[pod]
                    pod.expired[key[0]] = max(key[1], pod.expired.get(key[0], 0))
            if not parts:
                del self._held[key]
        for pod in self._pods:
            if pod.has_answered:
                for key, part in pod.take_held():
                    self._held.setdefault(key, {})[pod] = part
                    self._router.gang_waits = True

    def _decide(self, call: ResumedCall, now: float) -> bool:
        """Settle it if that can be done now. True if it never started, and is now to be queued."""
        parts = self._held.get(call.key, {})
        if call.cancelled:
            self._settled(call)
        elif any(part.caller is not pod.caller for pod, part in parts.items()):
            pass  # until the next review
        elif parts and not _is_partial(parts):
            self._attach(call, {})
        elif doubt := self._doubt(call):
            self._lose(call, doubt)
        elif self._all_answered and not parts:
            self._settled(call)
            if (refusal := call.origin.refusal_of_unstarted(self._router.name)) is None:
                call.tell_started(False)
                return True
            call.fail(refusal)
        elif self._all_answered and (lacking := self._lacking(call, parts)) is not None:
            self._attach(call, lacking)
        elif call.undecided and now - call.arrival > ANSWER_TIMEOUT:
            self._lose(call, f"not every pod of {self._router.name} has answered the new gateway")
        return False

    def _doubt(self, call: ResumedCall) -> str | None:
        """Why no answer could show that a pod which lacks the call never started it."""
        (client, number), since = call.key, call.progress.since
        if self._lost_at is None:
            return None
        if since < self._lost_at:
            return f"a pod of {self._router.name} ended while there was no gateway"
        if not self._all_can_answer:
            return f"a pod of {self._router.name} runs an aiokt that cannot resume calls"
        if any(
            number <= pod.expired.get(client, 0) or epoch_of(since) <= pod.forgotten for pod in self._pods
        ):
            return "its pod gave up waiting for this client"
        if (
            self._all_answered
            and call.key not in self._held
            and (call.progress.values or call.progress.lines)
        ):
            return "the pod that ran it has gone"
        return None

    def _lacking(self, call: ResumedCall, parts: Parts) -> dict[Destination, range] | None:
        """The pods that a fanned-out call had not reached, with their lanes. None if it cannot go on yet."""
        gang = self._router.gang
        if gang is None:
            return self._rest_of_audience(call, parts)
        if not gang.members or self._is_behind_another(parts):
            return None
        if not set(gang.members).issuperset(parts):
            self._lose(call, "it had reached only some ranks of a gang that has been replaced")
            return None
        try:
            lacking = [pod for pod in gang.choose(call.options) if pod not in parts]
        except (ValueError, RecursionError) as error:
            self._lose(call, str(error))
            return None
        if any(pod.in_flight >= pod.capacity for pod in lacking):
            return None
        lanes = lanes_of(gang.members)
        return {pod: lanes[pod] for pod in lacking}

    def _rest_of_audience(self, call: ResumedCall, parts: Parts) -> dict[Destination, range] | None:
        try:
            audience = self._router.directory.audience(call.options)
        except (Error, ValueError) as error:
            self._lose(call, str(error))
            return None
        if audience is None:
            return None
        lane = max(*(part.lanes.stop for part in parts.values()), *call.progress.values, 0) + 1
        return lanes_of([pod for pod in audience if pod not in parts], lane)

    def _is_behind_another(self, parts: Parts) -> bool:
        """Every rank must get calls in the order in which the first got them."""
        return any(_turn_of(other) < _turn_of(parts) for other in self._half_started())

    def _half_started(self) -> Iterator[Parts]:
        return filter(_is_partial, self._held.values())

    def _attach(self, call: ResumedCall, lacking: dict[Destination, range]) -> None:
        parts, progress = self._held.pop(call.key), plain.pack(call.progress.dump())
        self._settled(call)
        call.tell_started(True)
        (pod, part), *_ = parts.items()
        if part.lanes:
            lanes = {pod: part.lanes for pod, part in parts.items()} | lacking
            fanout = fan_out(call, lanes, lanes, parts, progress)
            if fanout is not None and self._router.gang is not None:
                self._router.gang.watch(fanout)
        else:
            self._router.attach(call, pod, progress)
        if call.late_reply is not None:
            call.origin.deliver(call.late_reply)

    def _lose(self, call: ResumedCall, why: str) -> None:
        self._settled(call)
        call.fail(CallLost(f"the call lost its gateway, and may or may not have run: {why}"))

    def _settled(self, call: ResumedCall) -> None:
        call.undecided, call.progress = False, _NO_PROGRESS
        del self._waiting[call.key]
        self._waiting_bytes -= call.size

    def _release_unlisted(self) -> None:
        """A client that is back, and does not ask for a call, has its ending or has cancelled it."""
        for key in self._held.keys() - self._waiting.keys():
            if (origin := self._origins.clients.get(key[0])) is not None and not origin.returning:
                for pod in self._held.pop(key):
                    origin.release_when_told(pod, key[1])

    def _hold_back(self, now: float) -> None:
        clients = self._origins.clients
        full = {clients[name] for pod in self._pods for name in pod.holdings.full if name in clients}
        early = {call.origin for call in self._waiting.values() if now - call.arrival < _ORDER_TIMEOUT}
        self._router.gang_waits = bool(self._waiting) or any(self._half_started())
        self._router.pause_only(full | early)


def _is_partial(parts: Parts) -> bool:
    return len(parts) < max(part.of for part in parts.values())


def _turn_of(parts: Parts) -> tuple[int, int]:
    return next(iter(parts.values())).turn
