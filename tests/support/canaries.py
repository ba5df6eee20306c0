"""A real router and a real trial on a clock of the test's, with replicas that answer as they are told."""

import heapq
import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.protocol.frames import CALL, ERROR, RESULT
from aiokt.wire.schema.spec import Code, ServiceSpec, Serving, Target
from aiokt.wire.schema.status import Interface
from aiokt_gateway.control.canary.trial import CanaryTrial
from aiokt_gateway.control.records import Record
from aiokt_gateway.control.state import ServiceState
from aiokt_gateway.routing import side
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.origin import Origin, Origins
from aiokt_gateway.routing.router import ServiceRouter

SPEC = ServiceSpec(Code(Target("fn", "f", module="m", qualname="f")), serving=Serving(update="canary"))


class SplitService(ServiceState):
    """Revision 1 serves and 2 is the canary. `answer(revision)` gives a call's seconds, and if it fails."""

    def __init__(self, monkeypatch, canary, answer, *, sizes=(9, 1), capacity=4):
        self.now, self.answer = 0.0, answer
        monkeypatch.setattr(side, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr("aiokt_gateway.routing.split.random", random.Random(0))
        first = Record.new(ephemeral=False).with_candidate("f", SPEC, None).promoted(Interface(), 1)
        self.record = first.with_candidate("f", SPEC, None, canary=canary)
        self.router, self.trial = ServiceRouter("f"), CanaryTrial(self)
        self.router.set_settling(False)
        self.replicas = {
            name: SimpleNamespace(
                destination=Destination(name, Caller(), capacity=capacity),
                info=SimpleNamespace(group=revision.group, terminating=False),
                revision=revision.number,
                revision_uid=revision.uid,
                healthy=True,
                leaving=False,
                trouble=None,
                state=None,
            )
            for revision, size in zip(self.record.revisions, sizes, strict=True)
            for name in (f"{revision.number}-{n}" for n in range(size))
        }
        self.started, self.ended, self.failed = [], 0, 0
        self._origin = Origin(Origins(1, ignore), self.router.submit)
        self._origin.connect(ignore)
        self._numbers, self._running, self._ends = itertools.count(1), set(), []
        self.review()

    def review(self):
        if judgement := self.trial.judgement(self.now, is_rising=False):
            if judgement.answer == "worse":
                self.record = self.record.with_failure(2, judgement.reason)
            elif judgement.answer == "passed":
                self.record = replace(self.record, canary=self.record.canary.stepped_up())
        self.trial.review(None, self.now)
        split, replicas = self.router.split, list(self.replicas.values())
        for each in replicas:
            each.destination.side = split and (split.serving, split.canary)[each.revision - 1]
        routed = [each.destination for each in replicas if split or each.revision == 1]
        self.router.configure(Serving(), routed, None)

    def call(self, **options):
        self._origin.deliver([CALL, next(self._numbers), "f", "", "", options, b""])

    def run_until(self, moment):
        self._notice_starts()
        while self._ends and self._ends[0][0] <= moment:
            self.now, name, number, fails = heapq.heappop(self._ends)
            self._running.remove((name, number))
            self.ended, self.failed = self.ended + 1, self.failed + fails
            ending = [ERROR, number, False, b""] if fails else [RESULT, number, b""]
            self.replicas[name].destination.caller.deliver(ending)
            self.router.refill()
            self._notice_starts()
        self.now = moment

    def _notice_starts(self):
        for name, replica in self.replicas.items():
            for number in replica.destination.caller.calls:
                if (name, number) not in self._running:
                    self._running.add((name, number))
                    self.started.append(replica.revision)
                    seconds, fails = self.answer(replica.revision)
                    heapq.heappush(self._ends, (self.now + seconds, name, number, fails))

    def run_steadily(self, per_second, seconds):
        """It stops early if the canary is to be promoted."""
        for _ in range(seconds):
            start = self.now
            for n in range(per_second):
                self.call()
                self.run_until(start + (n + 1) / per_second)
            self.review()
            if self.record.canary and self.record.canary.promoting:
                return
