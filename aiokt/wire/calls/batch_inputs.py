"""Reading a batch's inputs by their indexes, from the runs in which they are stored."""

from collections.abc import Awaitable, Callable

from aiokt.wire.codecs import plain
from aiokt.wire.errors import JobNotFound

_RUNS_KEPT = 4


class StoredInputs:
    """`read_run` gives the run that has an item: the index of its first, and its packed list."""

    def __init__(self, read_run: Callable[[int], Awaitable[tuple[int, bytes]]]) -> None:
        self._read_run = read_run
        self._runs: dict[int, list[bytes]] = {}  # those last read, by their first items

    async def at(self, item: int) -> bytes:
        for first, run in reversed(self._runs.items()):
            if 0 <= item - first < len(run):
                return run[item - first]
        first, data = await self._read_run(item)
        if len(self._runs) == _RUNS_KEPT:
            del self._runs[next(iter(self._runs))]
        run = self._runs[first] = list[bytes](plain.unpack(data))
        if item - first >= len(run):
            raise JobNotFound("the batch has been deleted")
        return run[item - first]
