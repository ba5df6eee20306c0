"""Where calls wait. Callers take turns, so one that floods a service delays another by one call."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._lines: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()
        self.paused: dict[
            Hashable, OrderedDict[T, None]
        ] = {}  # the lines of callers that get no turn for now
        self.size = 0  # of the others

    def __iter__(self) -> Iterator[T]:
        return iter([item for line in [*self._lines.values(), *self.paused.values()] for item in line])

    def add(self, caller: Hashable, item: T, *, first: bool = False) -> None:
        if self.paused and caller in self.paused:
            line = self.paused[caller]
        else:
            line = self._lines.get(caller) or self._lines.setdefault(caller, OrderedDict())
            self.size += 1
        line[item] = None
        if first:
            line.move_to_end(item, last=False)

    def peek(self) -> T:
        return next(iter(next(iter(self._lines.values()))))

    def remove(self, caller: Hashable, item: T) -> bool:
        """Take `item` out, and send its caller to the back. False if it was not here."""
        line = self._lines.get(caller)
        if line is None or item not in line:
            return caller in self.paused and self.paused[caller].pop(item, False) is None
        del line[item]
        self.size -= 1
        if line:
            self._lines.move_to_end(caller)
        else:
            del self._lines[caller]
        return True

    def put_first(self, caller: Hashable) -> None:
        if caller in self._lines:
            self._lines.move_to_end(caller, last=False)

    def pause(self, caller: Hashable) -> None:
        line = self.paused[caller] = self._lines.pop(caller, OrderedDict())
        self.size -= len(line)

    def unpause(self, caller: Hashable) -> None:
        if line := self.paused.pop(caller):
            self._lines[caller] = line
            self.size += len(line)
