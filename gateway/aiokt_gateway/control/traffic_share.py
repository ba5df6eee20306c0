"""A canary's share of the calls, and each side's share of the replicas. Pure."""

import math
from dataclasses import dataclass, replace

STEPS = (5.0, 25.0, 50.0)  # of an automatic one, which is then promoted


@dataclass(frozen=True)
class Canary:
    """Of the record's candidate. Shares are in percent."""

    wanted: float
    reached: float | None = None  # None until its first replica is ready
    automatic: bool = False
    promoting: bool = False  # it serves once it has reached 100

    @property
    def is_held(self) -> bool:
        """Whether it has the share that was asked for."""
        return self.reached == self.wanted and not self.promoting

    def asked_for(self, percent: float, *, automatic: bool = False, promoting: bool = False) -> "Canary":
        """A share falls at once, and rises as its replicas become ready."""
        reached = None if self.reached is None else min(self.reached, percent)
        return Canary(percent, reached, automatic, promoting)

    def promoted(self) -> "Canary":
        return self.asked_for(100.0, promoting=True)

    def stepped_up(self) -> "Canary":
        higher = [step for step in STEPS if step > self.wanted]
        return self.asked_for(higher[0], automatic=True) if higher else self.promoted()

    def carried_by(self, ready: int, whole: int) -> "Canary":
        """If `whole` replicas would carry all calls. It never falls by itself, or keys would move."""
        if not ready:
            return self
        carried = self.wanted if ready >= replicas_for(self.wanted, whole) else 100 * ready / whole
        reached = max(self.reached or 0.0, min(carried, self.wanted))
        return self if reached == self.reached else replace(self, reached=reached)


def replicas_for(percent: float, whole: int) -> int:
    """A side with no calls keeps one, to be tried by name or to go back to."""
    return min(whole, max(1, math.ceil(round(whole * percent / 100, 6))))
