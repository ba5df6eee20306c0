"""Calls belong to their client and to this pod, and not to the gateway that brought them. No I/O.

A call with the option `attempt`, `[client, number, ...]`, is held from its arrival until the gateway says
that its client has its ending. Meanwhile any later gateway may attach to it. So a call that this pod
does not hold, of a client that it has not given up on, never started here.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiokt.wire.codecs import plain
from aiokt.wire.errors import CallLost
from aiokt.wire.protocol.endpoints import Callee
from aiokt.wire.protocol.frames import CANCEL, CREDIT, ENDINGS, ERROR, ITEM, Frame
from aiokt.wire.schema.resuming import KEEPS_NO_PART, Holdings, Progress
from aiokt_pod.calls.replay import Replay

CLIENT_LIMIT = 64 * 1024**2  # of ended calls; past it, the gateway keeps that client's calls waiting
_ENDING_COST = 512  # on top of its bytes
_EXPIRED_LIMIT = 10_000
_BATCH = 2000


class _HeldCall:
    __slots__ = (
        "attempt",
        "cancelled",
        "ending",
        "inner",
        "lacks_arguments",
        "onward",
        "owner",
        "replay",
        "size",
    )

    def __init__(self, owner: "HeldCalls", inner: int, frame: Frame) -> None:
        self.owner = owner
        self.inner = inner  # its number towards the workers
        self.onward: int = frame[1]  # its number on the gateway's session, or 0 while it has none
        self.attempt: list[Any] | None = frame[5].pop("attempt", None)  # None: no one can come back for it
        self.lacks_arguments = frame[6] is None
        self.cancelled = False
        self.replay: Replay | None = None
        self.ending: Frame | None = None
        self.size = 0

    def on_request(self, frame: Frame) -> None:
        if frame[0] == ITEM:
            self.lacks_arguments = False
        elif frame[0] == CANCEL:
            self.cancelled = True
        elif self.replay is not None:
            self.replay.hear(frame)
        frame[1] = self.inner
        self.owner.workers.deliver(frame)


class _ClientCalls(dict[int, _HeldCall]):
    __slots__ = ("size",)

    def __init__(self) -> None:
        self.size = 0  # of those that have ended


class _WorkerSide(Callee):
    """Hands an ending over directly, since for most calls that is the only reply."""

    on_ending: Callable[[Frame], None]

    def finish(self, frame: Frame) -> None:
        self.calls.pop(frame[1], None)
        self.on_ending(frame)


class HeldCalls:
    """`run_call` passes a call on to the workers. `on_change` follows any change to `holdings`."""

    def __init__(self, run_call: Callable[[Callee, Frame], None], on_change: Callable[[], None]) -> None:
        self.workers = _WorkerSide(run_call, trusting=True)
        self.workers.on_ending = self._end
        self.workers.connect(self._on_reply, lambda: self._gateway is not None and self._gateway.congested())
        self.epoch = 0  # of the latest gateway
        self._run_call = run_call
        self._on_change = on_change
        self._gateway: Callee | None = None
        self._last = 0
        self._running: dict[int, _HeldCall] = {}
        self._clients: dict[str, _ClientCalls] = {}
        self._orphans: set[_HeldCall] = set()
        self._unclaimed: set[_HeldCall] = set()
        self._full: set[str] = set()
        self._expired: dict[str, int] = {}  # by client: the highest number that was dropped undelivered
        self._forgotten = 0  # the latest epoch in which one of those made way

    def __bool__(self) -> bool:
        return bool(self._clients)

    @property
    def holdings(self) -> Holdings:
        return Holdings(
            orphans=len(self._orphans),
            cancelled=sum(call.cancelled for call in self._orphans),
            unclaimed=bool(self._unclaimed),
            expired=bool(self._expired),
            full=tuple(sorted(self._full)),
        )

    # The gateway comes and goes

    def attach(self, gateway: Callee) -> None:
        """Tell a new session all that is here. Its first `state` says that the list is complete."""
        self._gateway = gateway
        for batch in _batches([call.attempt for call in self._unclaimed]):
            gateway.note("held", batch)
        for batch in _batches(list(self._expired.items())):
            gateway.note("expired", batch)
        if self._forgotten:
            gateway.note("forgotten", self._forgotten)

    def detach(self) -> None:
        """Before the session's own end, which cancels whatever is still open on it."""
        gateway, self._gateway = self._gateway, None
        for call in list(self._running.values()):
            if gateway is not None and call.onward:
                del gateway.calls[call.onward]
                call.onward = 0
                self._orphans.add(call)
                # With its arguments half here it has not started, and its client sends it afresh.
                if call.attempt is None or call.lacks_arguments:
                    self._drop(call)
        self._unclaimed = {call for calls in self._clients.values() for call in calls.values()}
        self._on_change()

    def release(self, client: str, numbers: Iterable[int], delivered: bool) -> None:
        """Forget these, and cancel those that run. Unless they were `delivered`, the client may yet ask."""
        calls = self._clients.get(client, _ClientCalls())
        is_plain = delivered and not self._unclaimed and client not in self._full
        for number in numbers:
            if (call := calls.get(number)) is None:
                continue
            if is_plain and call.ending is not None and len(calls) > 1:
                calls.size -= calls.pop(number).size  # nearly all, and this is all they need
            elif delivered:
                self._drop(call)
            else:
                self._expire(call)
        if not self._clients:
            self._on_change()

    def expire_unclaimed(self) -> None:
        for call in list(self._unclaimed):
            self._expire(call)

    def expire_all(self) -> None:
        for call in [call for calls in self._clients.values() for call in calls.values()]:
            self._expire(call)

    def _expire(self, call: _HeldCall) -> None:
        if call.attempt is not None:
            client, number = call.attempt[:2]
            self._expired[client] = max(number, self._expired.pop(client, 0))
            if len(self._expired) > _EXPIRED_LIMIT:
                del self._expired[next(iter(self._expired))]
                self._forgotten = self.epoch
            self._drop(call)
            self._on_change()

    def _drop(self, call: _HeldCall) -> None:
        attempt, call.attempt, call.replay = call.attempt, None, None
        if attempt is not None:
            client, calls = attempt[0], self._clients[attempt[0]]
            del calls[attempt[1]]
            calls.size -= call.size
            if not calls:
                del self._clients[client]
            if self._full and client in self._full and calls.size <= CLIENT_LIMIT // 2:
                self._full.remove(client)
                self._on_change()
            if self._unclaimed and call in self._unclaimed:
                self._unclaimed.remove(call)
                self._on_change()
        if call.ending is None:
            call.on_request([CANCEL, 0])

    # Calls

    def take(self, gateway: Callee, frame: Frame) -> None:
        if "resume" in frame[5]:
            self._resume(gateway, frame)
            return
        self._last = inner = self._last + 1
        self._running[inner] = gateway.calls[frame[1]] = call = _HeldCall(self, inner, frame)
        if (attempt := call.attempt) is not None:
            if (calls := self._clients.get(attempt[0])) is None:
                calls = self._clients[attempt[0]] = _ClientCalls()
            if calls.setdefault(attempt[1], call) is not call:
                call.attempt = None  # the client has used a number twice, and cannot resume either call
        frame[1] = inner
        self._run_call(self.workers, frame)

    def _resume(self, gateway: Callee, frame: Frame) -> None:
        client, number = frame[5]["attempt"][:2]
        call = self._clients.get(client, _ClientCalls()).get(number)
        if call is None or call not in self._unclaimed:
            gateway.fail(
                frame[1], CallLost("the pod gave up waiting for this client, and cancelled the call")
            )
            return
        self._unclaimed.remove(call)
        self._orphans.discard(call)
        self._on_change()
        progress, replay = Progress.load(plain.unpack(frame[5]["resume"])), call.replay or Replay()
        for lost in [*replay.lost_replies(progress), *filter(None, [call.ending])]:
            gateway.send([lost[0], frame[1], *lost[2:]])
        if call.ending is None:
            call.onward, gateway.calls[frame[1]] = frame[1], call
            for lost in replay.lost_requests(progress):
                call.on_request(lost)

    def _on_reply(self, frame: Frame) -> None:
        gateway = self._gateway
        if frame[0] in ENDINGS:
            self._end(frame)
            return
        if (call := self._running.get(frame[1])) is None:
            if gateway is not None and not frame[1]:  # a note about the pod
                gateway.send(frame)
            return
        if call.attempt is not None and not call.lacks_arguments:  # until then it would be sent afresh
            if frame[0] == CREDIT:
                return  # a client that has resumed would answer it with its arguments, again
            call.replay = call.replay or Replay(whole=call.attempt[0].startswith(KEEPS_NO_PART))
            frame = call.replay.keep(frame)
        if gateway is not None and call.onward:
            frame[1] = call.onward
            gateway.send(frame)

    def _end(self, frame: Frame) -> None:
        if (call := self._running.pop(frame[1], None)) is None:
            return
        call.ending = frame
        if frame[0] == ERROR and frame[2]:  # it never started
            self._drop(call)
        elif call.attempt is not None:
            calls = self._clients[call.attempt[0]]
            call.size = _ENDING_COST + len(frame[-1] or b"") + (call.replay.size if call.replay else 0)
            calls.size += call.size
            if calls.size > CLIENT_LIMIT and call.attempt[0] not in self._full:
                self._full.add(call.attempt[0])
                self._on_change()
        if self._gateway is not None and call.onward:
            frame[1], call.onward = call.onward, 0
            self._gateway.finish(frame)
        else:
            self._orphans.discard(call)
            self._on_change()


def _batches(rows: list[Any]) -> Iterator[list[Any]]:
    return (rows[start : start + _BATCH] for start in range(0, len(rows), _BATCH))
