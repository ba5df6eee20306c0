"""Where calls wait. The highest priority goes first, and within one priority callers take turns.

So a caller that floods a service delays another by one call.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, Protocol, TypeVar

from aiokt.wire.protocol.frames import Options


class Queued(Protocol):
    options: Options


T = TypeVar("T", bound=Queued)
Line = OrderedDict[T, None]


def priority_of(call: Queued) -> int:
    priority: int = call.options.get("priority", 0)
    return priority


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._levels: dict[int, OrderedDict[Hashable, Line[T]]] = {}  # by priority, then by caller
        self.paused: dict[Hashable, Line[T]] = {}  # the lines of callers that get no turn for now
        self.size = 0  # of the others
        self.top = 0  # and their highest priority, if there are any

    def __iter__(self) -> Iterator[T]:
        lines = [line for _, level in sorted(self._levels.items(), reverse=True) for line in level.values()]
        return iter([item for line in [*lines, *self.paused.values()] for item in line])

    def add(self, caller: Hashable, item: T, *, first: bool = False) -> None:
        if self.paused and caller in self.paused:
            line = self.paused[caller]
        else:
            priority = item.options.get("priority", 0)
            if (level := self._levels.get(priority)) is None:
                level = self._levels[priority] = OrderedDict()
                self.top = max(self._levels)
            line = level.get(caller) or level.setdefault(caller, OrderedDict())
            self.size += 1
        line[item] = None
        if first:
            line.move_to_end(item, last=False)

    def peek(self) -> T:
        return next(iter(next(iter(self._levels[self.top].values()))))

    def remove(self, caller: Hashable, item: T) -> bool:
        """Take `item` out, and send its caller to the back. False if it was not here."""
        level = self._levels.get(priority := item.options.get("priority", 0))
        if level is None or (line := level.get(caller)) is None or item not in line:
            return caller in self.paused and self.paused[caller].pop(item, False) is None
        del line[item]
        self.size -= 1
        if line:
            level.move_to_end(caller)
        else:
            self._drop_line(priority, caller)
        return True

    def _drop_line(self, priority: int, caller: Hashable) -> Line[T]:
        line = self._levels[priority].pop(caller)
        if not self._levels[priority]:
            del self._levels[priority]
            self.top = max(self._levels) if self._levels else 0
        return line

    def count_below(self, priority: int) -> int:
        lower = (level for each, level in self._levels.items() if each < priority)
        return sum(len(line) for level in lower for line in level.values())

    def put_first(self, caller: Hashable) -> None:
        for level in self._levels.values():
            if caller in level:
                level.move_to_end(caller, last=False)

    def pause(self, caller: Hashable) -> None:
        line = self.paused[caller] = OrderedDict()
        for priority in [each for each, level in self._levels.items() if caller in level]:
            line.update(self._drop_line(priority, caller))
        self.size -= len(line)

    def unpause(self, caller: Hashable) -> None:
        for item in self.paused.pop(caller):
            self.add(caller, item)


class PinnedCalls(dict[int, Line[T]]):
    """The calls that wait for one replica alone: by priority, and then as they came. False if none do."""

    def calls(self) -> list[T]:
        return [call for line in self.values() for call in line]

    def add(self, call: T) -> None:
        self.setdefault(priority_of(call), OrderedDict())[call] = None

    def remove(self, call: T) -> None:
        del self[priority := priority_of(call)][call]
        if not self[priority]:
            del self[priority]

    def peek(self) -> T:
        return next(iter(self[max(self)]))

    def count_below(self, priority: int) -> int:
        return sum(len(line) for each, line in self.items() if each < priority)
