"""How many of a batch's items may be open at once. No I/O.

Enough to keep the replicas busy for a few commits. No more, since a crash may leave all in doubt.
"""

import math

from aiokt_gateway.routing.router import ServiceRouter

_OPEN_LIMIT = 20_000
_SPARE = 8
_TURNS_AHEAD = 4
_SECONDS_AHEAD = 0.04


class Window:
    def __init__(self) -> None:
        self._each_turn = self._each_second = 0.0  # endings, of late
        self._counted_at = -math.inf

    def count_turn(self, endings: int, now: float) -> None:
        self._each_turn = max(endings, self._each_turn * 0.75)
        self._each_second = endings + self._each_second * math.exp(self._counted_at - now)
        self._counted_at = now

    def size(
        self,
        router: ServiceRouter,
        *,
        running: int,
        priority: int,
        threads: int | None,
        max_queued: int | None,
    ) -> int:
        """`threads` are each worker's, if an item needs one."""
        slots = sum(each.slots for each in router.destinations)
        if router.rate is not None:
            slots = min(slots, running + math.ceil(router.rate.per_second))
        # Any slot that falls free, and finds none of its items in the queue, goes to a lower priority.
        spare = slots if router.count_below(priority) else min(slots // 2, _SPARE)
        spare += 1 + int(_TURNS_AHEAD * self._each_turn)
        if max_queued is not None:
            spare = min(spare, max_queued // 2)
        size = min(slots + spare, _OPEN_LIMIT)
        if threads is not None and any(each.slots > threads * each.processes for each in router.destinations):
            # What waits for a thread has left the queue: no call overtakes it, and its run_timeout runs.
            in_all = threads * sum(each.processes for each in router.destinations if each.slots)
            size = min(size, in_all + int(_SECONDS_AHEAD * self._each_second))
        return max(size, 1)
