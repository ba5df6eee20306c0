"""One call sent on to several callees at once, whose answers come back in numbered lanes.

A pod fans out to its workers, one lane each. The gateway fans out to pods, whose answers are in
lanes already. Arguments cross each hop once, at the pace of the slowest reader.
"""

from collections.abc import Callable
from dataclasses import dataclass

from aiokt.wire.calls.bounded_relay import BoundedRelay
from aiokt.wire.calls.response import CANCELLED
from aiokt.wire.codecs.failures import failure_is, kind_name
from aiokt.wire.errors import PodTerminatedError, WorkerCrashed, WorkerMembershipChanged
from aiokt.wire.protocol.endpoints import Callee, Caller, ignore
from aiokt.wire.protocol.frames import (
    CALL,
    CANCEL,
    CREDIT,
    ENDINGS,
    ERROR,
    LANE,
    LOG,
    NOTE,
    OPEN,
    RESULT,
    Frame,
    Options,
)

_FAILED = "failed"
_LOSSES = [kind_name(kind) for kind in (WorkerCrashed, PodTerminatedError, WorkerMembershipChanged)]


def _is_loss(failure: bytes) -> bool:
    """Whether a process is gone. That explains the errors of those that were talking to it."""
    return failure_is(failure, _LOSSES)  # to rebuild it could import torch, for a tensor that it holds


@dataclass(eq=False)
class Branch:
    fanout: "Fanout"
    downstream: Caller
    lanes: range
    on_end: Callable[[Frame], None]
    call: int = 0
    granted: int = 0
    has_arguments: bool = False  # from an earlier gateway

    def on_reply(self, frame: Frame) -> None:
        self.fanout.on_branch_reply(self, frame)

    def send(self, frame: Frame) -> None:
        self.downstream.send([frame[0], self.call, *frame[2:]])


class Fanout(BoundedRelay):
    """The first error cancels the other branches, and is reported at once in a note. So is a later loss.

    The call ends when its last branch does, so the caller can tell whether a process is stuck.
    """

    def __init__(self, upstream: Callee, frame: Frame, *, summary: bytes = b"") -> None:
        super().__init__(upstream, frame)
        self.summary = summary  # the body of the final RESULT
        self.branches: list[Branch] = []  # those still running
        self.failure: bytes | None = None
        self.on_abort: Callable[[], None] = ignore  # it failed or was cancelled; `branches` may be stuck
        self._granted = 0
        self._unexplained = False  # a branch was cancelled by an earlier gateway, for another's failure

    def add(
        self, downstream: Caller, lanes: range, options: Options, on_end: Callable[[Frame], None] = ignore
    ) -> None:
        """Send the call on one more branch. Add all of them within one loop tick."""
        branch = Branch(self, downstream, lanes, on_end, has_arguments="resume" in options)
        branch.call = downstream.open(branch)
        self.branches.append(branch)
        _, _, service, method, request_id, _, body = self.frame
        body = None if branch.has_arguments else body
        downstream.send([CALL, branch.call, service, method, request_id, options, body])

    def abort(self, failure: bytes) -> None:
        if self.failure is None:
            self.failure = failure
            for branch in list(self.branches):
                branch.send([CANCEL, 0])
            self.on_abort()
            if not self._unexplained:
                self.report(failure)
        elif self._is_open and self._explains_better(failure, self.failure):
            self.failure, self._unexplained = failure, False
            self.report(failure)

    def _explains_better(self, failure: bytes, first: bytes) -> bool:
        return failure != CANCELLED if self._unexplained else _is_loss(failure) and not _is_loss(first)

    def report(self, failure: bytes) -> None:
        self.upstream.send([NOTE, self.call, _FAILED, failure])

    @property
    def _is_open(self) -> bool:
        return self.upstream.calls.get(self.call) is self

    def _finish(self, frame: Frame) -> None:
        if self._is_open:
            self._tell_of_dropped_lines()
            self.upstream.finish(frame)

    def _is_congested_onward(self) -> bool:
        return any(branch.downstream.congested() for branch in self.branches)

    def on_request(self, frame: Frame) -> None:
        if frame[0] == CANCEL:
            self.abort(CANCELLED)
        elif not self._may_pass(frame):
            if self.failure is None:
                self._refuse()
        elif frame[0] != LANE:
            for branch in [b for b in self.branches if frame[0] in (CREDIT, NOTE) or not b.has_arguments]:
                branch.send(frame)
        elif branch_of_lane := next((b for b in self.branches if frame[2] in b.lanes), None):
            branch_of_lane.send(self.into_branch(frame))

    def on_branch_reply(self, branch: Branch, frame: Frame) -> None:
        kind = frame[0]
        if kind in ENDINGS:
            self.branches.remove(branch)
        if kind == ERROR or (kind == NOTE and frame[2] == _FAILED):
            self._unexplained |= self.failure is None and frame[3] == CANCELLED
            self.abort(frame[3])
        elif self.failure is None:
            self._pass_up(branch, frame)
        if kind in ENDINGS:
            if not self.branches:
                self._finish([ERROR, self.call, False, self.failure] if self.failure else self._result())
            branch.on_end(frame)

    def _result(self) -> Frame:
        return [RESULT, self.call, self.summary]

    def _pass_up(self, branch: Branch, frame: Frame) -> None:
        kind = frame[0]
        if kind == CREDIT:
            branch.granted += frame[2]
        elif kind == LOG:
            self._pass_lines(frame)
        elif kind == NOTE:
            self.upstream.send([NOTE, self.call, *frame[2:]])
        elif (laned := self.out_of_branch(branch, frame)) is not None:
            self.upstream.send(laned)
        if kind in (CREDIT, RESULT):
            least = min((b.granted for b in self.branches if not b.has_arguments), default=0)
            if least > self._granted:
                credit, self._granted = least - self._granted, least
                self._grant(credit)

    def out_of_branch(self, branch: Branch, frame: Frame) -> Frame | None:
        return [LANE, self.call, branch.lanes.start, [frame[0], 0, *frame[2:]]]

    def into_branch(self, frame: Frame) -> Frame:
        inner: Frame = frame[3]
        return inner


class LanedFanout(Fanout):
    """A fan-out whose branches are fan-outs themselves. Its caller hears of a failure at once."""

    doubts_errors = False  # if so, one that a loss may yet explain waits for `confirm`, or the last branch

    def report(self, failure: bytes) -> None:
        if not self.doubts_errors or failure == CANCELLED or _is_loss(failure):
            self.confirm()

    def confirm(self) -> None:
        self._finish([ERROR, self.call, False, self.failure])

    def out_of_branch(self, branch: Branch, frame: Frame) -> Frame | None:
        return None if frame[0] in (RESULT, OPEN) else [frame[0], self.call, *frame[2:]]

    def into_branch(self, frame: Frame) -> Frame:
        return frame
