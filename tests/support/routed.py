"""A real router on a clock of the test's, whose replicas only note the calls that they are sent."""

import itertools

from aiokt.wire.calls.retrying import TIMED_OUT
from aiokt.wire.protocol.endpoints import Caller, ignore
from aiokt.wire.protocol.frames import CALL, CANCEL, ERROR, NOTE, RESULT
from aiokt.wire.schema.spec import Serving
from aiokt_gateway.routing.destination import Destination
from aiokt_gateway.routing.origin import Origin, Origins
from aiokt_gateway.routing.router import ServiceRouter


class RoutedService:
    def __init__(self, replicas, capacity, **serving):
        self.now = 0.0
        self.router = ServiceRouter("service")
        self.router._quarantine._clock = self.router.rate_limiter._clock = lambda: self.now
        self.replicas = [Destination(f"replica-{n}", Caller(), capacity=capacity) for n in range(replicas)]
        self.router.configure(Serving(**serving), self.replicas, None)
        self.router.set_settling(False)
        self._origin, self.other_caller = (Origin(Origins(1, ignore), self.router.submit) for _ in range(2))
        self.replies = []
        self._origin.connect(self.replies.append)
        self.other_caller.connect(self.replies.append)
        self._numbers, self._next = {}, itertools.count(1)

    def call(self, name, options=None, caller=None):
        self._numbers[name] = number = next(self._next)
        (caller or self._origin).deliver([CALL, number, "service", name, "", options or {}, b""])

    def cancel(self, name):
        self._origin.deliver([CANCEL, self._numbers[name]])

    def time_out(self, name):
        self._origin.deliver([NOTE, self._numbers[name], TIMED_OUT, b"\xc0"])
        self.cancel(name)

    def end(self, *names, unstarted=False):
        for replica in self.replicas:
            for number, call in list(replica.caller.calls.items()):
                if call.frame[3] in names:
                    replica.caller.deliver([ERROR, number, True, b""] if unstarted else [RESULT, number, b""])
        self.review()

    def review(self, after=0.0):
        self.now += after
        self.router._quarantine.review()

    def wait_for_turn(self, seconds):
        self.now += seconds
        self.router.rate_limiter.release()

    def run_all(self):
        """The names in the order in which they start, with one at a time."""
        order = []
        while names := list(itertools.chain(*self.running())):
            order += names
            self.end(*names)
            self.router.refill()
        return order

    def running(self):
        return [[call.frame[3] for call in replica.caller.calls.values()] for replica in self.replicas]
