"""A replica, as routing sees it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.schema.loading import WorkerState
from aiokt.wire.schema.reported_load import ReportedLoad
from aiokt.wire.schema.resuming import Holdings
from aiokt_gateway.routing.open_sessions import OpenSessions
from aiokt_gateway.routing.queue import PinnedCalls
from aiokt_gateway.routing.side import Side

# A pod runs its owner's code, and the gateway is shared.
_TOLD_LIMIT = 500_000
_NAME_LIMIT = 64


class HeldPart(NamedTuple):
    """One pod's share of a call that it was sent on an earlier session."""

    caller: Caller  # the session on which it said so
    lanes: range  # empty unless the call was fanned out
    of: int  # how many pods the call was sent to
    turn: tuple[int, int]  # orders fanned-out calls as they were first sent


@dataclass(eq=False, slots=True)
class Destination:
    name: str
    caller: Caller
    address: str = ""
    in_flight: int = 0
    jobs: dict[str, str] = field(default_factory=dict)  # those of them that are jobs: ids by attempt's key
    capacity: int = 0  # none while it can take no call
    set_aside: int = 0  # its capacity, while only the suspects of a crash may use that
    weight: float = 1.0
    reported: ReportedLoad | None = None  # its pod says when that lapses
    processes: int = 1
    models: tuple[str, ...] = ()
    refs: tuple[str, ...] = ()  # the latest that its workers have had
    pinned: PinnedCalls[Any] = field(default_factory=PinnedCalls)  # only the router looks into them
    draining: bool = False
    on_drained: Callable[[], None] = ignore
    side: Side | None = None  # only while the service has a canary

    is_member: bool = True  # whether it has been ready, so that broadcasts and affinity keys count on it
    restarting: bool = False  # whether a worker of it is not there to be sent a call
    trouble: str | None = None  # why it is no use to wait for that
    missed_broadcast: bool = False  # as it drained, so its workers must never be taken back
    workers: tuple[WorkerState, ...] | None = ()  # None until a pod that was adopted has answered
    sessions: OpenSessions = field(default_factory=OpenSessions)

    life: str | None = None  # names this run of the pod server, once it has been reached
    can_hold: bool = True  # whether it keeps calls for the next gateway, which earlier releases do not
    has_answered: bool = False  # whether this session has been told all that it holds
    holdings: Holdings = field(default_factory=Holdings)
    undelivered: int = 0  # calls that have ended here, and whose clients are not known to have the ending
    expired: dict[str, int] = field(default_factory=dict)  # by client: up to which number it has given up
    forgotten: int = 0  # the latest epoch of which `expired` may not tell all
    _has_stranded: bool = False
    _held: list[tuple[tuple[str, int], HeldPart]] = field(default_factory=list)

    @property
    def slots(self) -> int:
        return self.capacity or self.set_aside

    @property
    def load(self) -> float | None:
        return self.reported.load if self.reported else None

    @property
    def is_needed(self) -> bool:
        """Whether some client may still ask for a call that is here."""
        return bool(self.in_flight or self.undelivered or self.holdings.unclaimed)

    @property
    def open_sessions(self) -> int:
        return self.sessions.count((worker.life for worker in self.workers or ()), time.monotonic())

    @property
    def only_finishes_calls(self) -> bool:
        return self.draining and not self.open_sessions

    def miss_broadcast(self) -> None:
        if not self.missed_broadcast:
            self.missed_broadcast = True
            self.caller.note("missed_broadcast", None)  # for the next gateway

    def may_have(self, life: str) -> bool:
        return self.workers is None or any(worker.life == life for worker in self.workers)

    @property
    def leaves_no_doubt(self) -> bool:
        """Whether every call that ever started here is known to its client to have ended."""
        given_up = self._has_stranded or self.holdings.expired
        return self.life is not None and self.can_hold and not (self.is_needed or given_up)

    def release(self) -> None:
        self.in_flight -= 1
        if self.draining and not self.in_flight:
            self.on_drained()

    def count_released(self, calls: int, *, delivered: bool) -> None:
        self.undelivered -= calls
        self._has_stranded |= not delivered
        if self.draining and not self.is_needed:
            self.on_drained()

    def begin_session(self, caller: Caller) -> None:
        self.caller, self.has_answered, self._held, self.reported = caller, False, [], None

    def take_note(self, topic: str, data: Any) -> None:
        """What a pod says of earlier sessions, ahead of its first state."""
        if self.has_answered:
            return
        if len(self._held) + len(self.expired) > _TOLD_LIMIT:
            raise ValueError(f"a pod may tell of {_TOLD_LIMIT:,} calls at most")
        if topic == "held":
            for client, number, *share in data:
                first, count, pods, epoch, turn = map(int, share or (0, 0, 1, 0, 0))
                part = HeldPart(self.caller, range(first, first + count), pods, (epoch, turn))
                self._held.append(((str(client)[:_NAME_LIMIT], int(number)), part))
        elif topic == "expired":
            self.expired.update((str(client)[:_NAME_LIMIT], int(number)) for client, number in data)
        elif topic == "sessions":
            self.sessions.await_return(int(data), time.monotonic())
        elif topic == "forgotten":
            self.forgotten = int(data)

    def take_holdings(self, life: str | None, holdings: Holdings) -> None:
        """From a pod's state. Its orphans take up room like any other call."""
        named = f"{self.name}/{(life or '')[:_NAME_LIMIT]}"
        if self.has_answered and named != self.life:
            raise ValueError("a pod has one life in a session")
        self.life, self.can_hold, self.has_answered = named, life is not None, True
        self.in_flight += holdings.orphans - self.holdings.orphans
        self.holdings = holdings

    def take_held(self) -> list[tuple[tuple[str, int], HeldPart]]:
        held, self._held = self._held, []
        return held
