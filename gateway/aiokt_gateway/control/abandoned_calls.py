"""Calls that have outlasted `cancel_grace`. Only the gateway knows whether they are in anything's way.

It says so to their pod, which replaces a worker only if that loses no call that someone waits for.
"""

import math

from aiokt.wire.calls.fanout import Branch
from aiokt.wire.calls.relay import Relay
from aiokt_gateway.control.gang.frameworks import FRAMEWORKS
from aiokt_gateway.control.replica import Replica
from aiokt_gateway.control.state import ServiceState


class AbandonedCalls:
    def __init__(self, service: ServiceState) -> None:
        self._service = service
        self._arrived_when_full = math.inf

    def review(self) -> None:
        router, gang = self._service.router, self._service.spec.distribution
        overdue = [replica for replica in self._service.replicas.values() if replica.abandoned.overdue]
        # They are no load, so a replica that only they keep is drained like an idle one.
        router.unwanted = len({call for replica in overdue for call in _cancelled_on(replica)})
        # A call may have been refused, or have given up, since the last pass.
        were_turned_away = router.stats.arrived > self._arrived_when_full
        is_full = overdue and all(each.in_flight >= each.capacity for each in router.destinations)
        self._arrived_when_full = router.stats.arrived if is_full else math.inf
        if not overdue or (gang and FRAMEWORKS[gang.kind].collectives):  # whose ranks restart together
            return
        are_waiting = router.waiting or any(router.backlogs.values())
        for replica in overdue:
            destination = replica.destination
            stays_for_sessions = destination.open_sessions and self._service.is_settled_on(replica)
            is_going = destination.draining and not stays_for_sessions
            is_closed = gang or replica.abandoned.blocked or not (replica.routed or destination.draining)
            lacks_room = is_closed or destination.in_flight >= destination.capacity
            if is_going or (lacks_room and (are_waiting or were_turned_away)):
                replica.connection.caller.note("reclaim", None)


def _cancelled_on(replica: Replica) -> list[object]:
    calls = replica.connection.caller.calls.values()
    return [
        *(call for call in calls if isinstance(call, Relay) and call.cancelled),
        *(call.fanout for call in calls if isinstance(call, Branch) and call.fanout.failure),
    ]
