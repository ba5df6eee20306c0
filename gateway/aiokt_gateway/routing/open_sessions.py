"""The sessions that are open on one replica's workers. They hold up its drain, and nothing else. No I/O."""

from collections import Counter
from collections.abc import Iterable

RETURN_TIMEOUT = 30.0  # for the clients that had sessions under the last gateway


class OpenSessions:
    def __init__(self) -> None:
        self.by_worker: Counter[str] = Counter()
        self._awaited = 0
        self._awaited_until = 0.0

    def await_return(self, told: int, now: float) -> None:
        """The pod was last `told` of so many, perhaps by another gateway."""
        self._awaited, self._awaited_until = max(0, told - self.by_worker.total()), now + RETURN_TIMEOUT

    def open(self, worker: str, *, returning: bool) -> None:
        self.by_worker[worker] += 1
        if returning and self._awaited:
            self._awaited -= 1

    def close(self, worker: str) -> None:
        self.by_worker -= Counter([worker])

    def count(self, workers: Iterable[str | None], now: float) -> int:
        """Of those on `workers`, and those that may yet come back."""
        here = sum(self.by_worker[worker] for worker in workers if worker is not None)
        return here + (self._awaited if now < self._awaited_until else 0)
