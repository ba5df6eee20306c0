"""Which runs of which pods a service's calls may have gone to. No I/O.

A life is stored before any call is sent to it, so the next gateway knows whom to ask. It is taken off once no
client can need it. If it ends before that, the record keeps only the stamp of the latest such loss.
"""

from collections.abc import Callable, Collection
from dataclasses import replace

from aiokt_gateway.control.records import Record
from aiokt_gateway.routing.destination import Destination


class PodLives:
    def __init__(self, next_stamp: Callable[[], int]) -> None:
        self._next_stamp = next_stamp
        self._seen: dict[str, Destination] = {}
        self._ended_idle: set[str | None] = set()  # since the last update

    def end(self, pod: Destination) -> None:
        """By the next update, a new run of it may have taken its name."""
        if pod.has_answered and pod.leaves_no_doubt:
            self._ended_idle.add(pod.life)

    def update(
        self, record: Record, staying: Collection[Destination], going: Collection[Destination]
    ) -> Record:
        """`going` are the pods that will be sent no new call."""
        present = {pod.life: pod for pod in (*staying, *going) if pod.life is not None}
        unheard = {pod.name for pod in (*staying, *going) if pod.life is None}
        done = {pod.life for pod in going if pod.has_answered and not pod.is_needed}
        lives = {pod.life for pod in staying if pod.life is not None}
        seen, self._seen = self._seen | present, present
        in_doubt, ended_idle, self._ended_idle = False, self._ended_idle, set()
        for life in set(record.lives) - ended_idle:
            if (life in present and life not in done) or life.partition("/")[0] in unheard:
                lives.add(life)
            else:
                pod = seen.get(life)
                in_doubt |= pod is None or pod.life != life or not pod.leaves_no_doubt
        if lives == set(record.lives):
            return record
        return replace(
            record, lives=tuple(sorted(lives)), lost_at=self._next_stamp() if in_doubt else record.lost_at
        )
