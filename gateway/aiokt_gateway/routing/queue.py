"""Where calls wait. Callers take turns, so one that floods a service delays another by one call."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._lines: OrderedDict[Hashable, OrderedDict[T, None]] = OrderedDict()
        self.size = 0

    def __iter__(self) -> Iterator[T]:
        return iter([item for line in self._lines.values() for item in line])

    def add(self, caller: Hashable, item: T, *, first: bool = False) -> None:
        line = self._lines.get(caller)
        if line is None:
            line = self._lines[caller] = OrderedDict()
        line[item] = None
        if first:
            line.move_to_end(item, last=False)
        self.size += 1

    def peek(self) -> T:
        return next(iter(next(iter(self._lines.values()))))

    def remove(self, caller: Hashable, item: T) -> bool:
        """Take `item` out, and send its caller to the back. False if it was not here."""
        line = self._lines.get(caller)
        if line is None or item not in line:
            return False
        del line[item]
        self.size -= 1
        if line:
            self._lines.move_to_end(caller)
        else:
            del self._lines[caller]
        return True
