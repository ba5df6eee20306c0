"""What goes into the log store, and what is asked of it. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from aiokt.wire.codecs import plain

CHUNK_BYTES = 256 * 1024
_PORTION_BYTES = 16 * CHUNK_BYTES
OVERHEAD = 256  # of a run in memory, and of a chunk on disk

Position = dict[str, int]  # by source: the number of the last line


class LogKey(NamedTuple):
    namespace: str
    service: str
    kind: Literal["output", "events", "failures", "audit"]


class LineRun(NamedTuple):
    """Lines that came together. A source is one life of a pod, and numbers its lines for every gateway."""

    replica: str
    source: str
    first: int
    last: int
    entries: bytes  # msgpack: [[time, rank, request id, text], ...]

    @property
    def cost(self) -> int:
        """As a pod counts it."""
        return len(self.entries) + 128 * (self.last - self.first + 1)


@dataclass(frozen=True)
class LogQuery:
    key: LogKey
    created: float | None  # which service of that name; None for all
    replica: str | None = None
    since: float | None = None
    request_id: str | None = None

    @property
    def needle(self) -> bytes:
        """What the packed form of any matching run contains."""
        wanted = self.replica if self.request_id is None else self.request_id
        return b"" if wanted is None else plain.pack(wanted)

    def may_match(self, run: LineRun) -> bool:
        return self.replica in (None, run.replica) and (self.request_id is None or self.needle in run.entries)


@dataclass
class LogSnapshot:
    """A log as it was at one moment."""

    query: LogQuery
    position: Position = field(default_factory=dict)
    replicas: set[str] = field(default_factory=set)
    last_chunk: int = 0
    waiting: list[LineRun] = field(default_factory=list)
    trouble: str | None = None  # why some of it cannot be read


RunsByLog = dict[tuple[LogKey, float], list[LineRun]]  # with when the log's service was created


def size_of(run: LineRun) -> int:
    return len(run.entries) + OVERHEAD


def unseen(runs: Iterable[LineRun], position: Position) -> list[LineRun]:
    """Moves `position` past them. A pod sends a run again whole, if at all."""
    new = []
    for run in runs:
        if run.last > position.get(run.source, 0):
            position[run.source] = run.last
            new.append(run)
    return new


def in_chunks(runs: list[LineRun]) -> Iterator[list[LineRun]]:
    start = size = 0
    for end, run in enumerate(runs, 1):
        if (size := size + size_of(run)) >= CHUNK_BYTES or end == len(runs):
            yield runs[start:end]
            start, size = end, 0


def in_portions(batch: RunsByLog) -> list[RunsByLog]:
    """One for each commit, so that a flood keeps no other gateway waiting. An empty batch has one too."""
    portions: list[RunsByLog] = [{}]
    size = 0
    for log, runs in batch.items():
        for chunk in in_chunks(runs):
            if size >= _PORTION_BYTES:
                portions.append({})
                size = 0
            portions[-1].setdefault(log, []).extend(chunk)
            size += sum(map(size_of, chunk))
    return portions
