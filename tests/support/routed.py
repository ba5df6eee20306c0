"""A real router on a clock of the test's, whose replicas only note the calls that they are sent."""

import itertools

from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.protocol.frames import CALL, CANCEL, RESULT
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.origin import Origin, Origins
from aiokt_gateway.routing.router import ServiceRouter


class RoutedService:
    def __init__(self, replicas, capacity):
        self.now = 0.0
        self.router = ServiceRouter("service")
        self.router._quarantine._clock = lambda: self.now
        self.replicas = [Destination(f"replica-{n}", Caller(), capacity=capacity) for n in range(replicas)]
        self.router.configure(Serving(), self.replicas, None)
        self.router.set_settling(False)
        self._origin = Origin(Origins(1, ignore), self.router.submit)
        self.replies = []
        self._origin.connect(self.replies.append)
        self._numbers, self._next = {}, itertools.count(1)

    def call(self, name, options=None):
        self._numbers[name] = number = next(self._next)
        self._origin.deliver([CALL, number, "service", name, "", options or {}, b""])

    def cancel(self, name):
        self._origin.deliver([CANCEL, self._numbers[name]])

    def end(self, *names):
        for replica in self.replicas:
            for number, call in list(replica.caller.calls.items()):
                if call.frame[3] in names:
                    replica.caller.deliver([RESULT, number, b""])
        self.review()

    def review(self, after=0.0):
        self.now += after
        self.router._quarantine.review()

    def running(self):
        return [[call.frame[3] for call in replica.caller.calls.values()] for replica in self.replicas]
