"""What the stores of jobs and logs ask of a database, be it SQLite or PostgreSQL."""

import abc
import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from aiokt.wire.errors import Error
from aiokt.wire.schema.shards import SHARDS

T = TypeVar("T")
Item = TypeVar("Item")
Row = Any  # its values, by place and by name

GROUP_LIMIT = 512
# Locks among gateways. The numbers below these are the shards', and guard the jobs of their services.
FORGETTING_JOBS, RESTORING_JOBS, WRITING_LOGS, MIGRATING, CHANGING_DATA = range(SHARDS, SHARDS + 5)
BEGINNING_AGAIN = 2**31 - 1  # the highest, so that nobody holds it while waiting for another


class StoreError(Error):
    """The store cannot be used. Nothing was changed, unless a connection broke during its commit."""


class Superseded(StoreError):
    """Another gateway has taken the shard. Nothing was changed, and trying again will not help."""


class Fence(NamedTuple):
    shard: int
    epoch: int


class Transaction(Protocol):
    """SQL is what both databases understand, with `?` for a value and `IN ?` for one list of integers.

    `+column` keeps it from using that column's index. Each statement sees what other gateways have
    committed by then, so what must not change between two needs a lock.
    """

    async def fetch(self, sql: str, /, *values: object) -> Sequence[Row]: ...

    async def fetch_each(self, sql: str, values: Sequence[Sequence[object]], /) -> Sequence[Row]:
        """Run it once for each set of values, in order, in one round trip. Gives the rows of all."""

    async def try_lock(self, lock: int, /) -> bool:
        """Take one more lock until the commit, unless another gateway has it."""


class QueuedWork(NamedTuple):
    work: Callable[[Transaction, list[Any]], Awaitable[Sequence[Any]]]
    item: Any
    locks: Collection[int]
    fence: Fence | None
    future: "asyncio.Future[Any]"


class Database(abc.ABC):
    """Work is done in the order given, and whatever is asked during one commit shares the next.

    Work awaits nothing but its transaction, and may be rolled back and run again. Work that writes holds a
    lock. The queue is bounded by those who wait on it: each operation and each job asks one thing at a time.
    """

    def run(
        self,
        work: Callable[[Transaction], Awaitable[T]],
        locks: Collection[int] = (),
        fence: Fence | None = None,
    ) -> "asyncio.Future[T]":
        """It is committed when the future ends. Cancelling stops nothing."""
        return self.run_together(_one_by_one, work, locks, fence)

    def run_together(
        self,
        work: Callable[[Transaction, list[Item]], Awaitable[Sequence[T | Exception]]],
        item: Item,
        locks: Collection[int] = (),
        fence: Fence | None = None,
    ) -> "asyncio.Future[T]":
        """Neighbours in the queue that have the same `work` share one run, which gives each its outcome."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._submit(QueuedWork(work, item, locks, fence, future))
        return future

    @abc.abstractmethod
    def _submit(self, request: QueuedWork) -> None: ...

    @abc.abstractmethod
    async def aclose(self) -> None:
        """Once what was asked is done."""


async def _one_by_one(db: Transaction, works: list[Callable[[Transaction], Awaitable[T]]]) -> list[T]:
    return [await work(db) for work in works]


async def perform(db: Transaction, group: Sequence[QueuedWork]) -> list[Any]:
    outcomes: list[Any] = []
    for work, neighbours in itertools.groupby(group, lambda request: request.work):
        outcomes += await work(db, [request.item for request in neighbours])
    return outcomes


def settle(group: Sequence[QueuedWork], outcomes: Sequence[Any]) -> None:
    for request, outcome in zip(group, outcomes, strict=True):
        if request.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            request.future.set_exception(outcome)
        else:
            request.future.set_result(outcome)


def up_to(size: int, rows: Sequence[Row]) -> Sequence[Row]:
    """The fewest of the first rows that make up `size`. Each has its own size in second place."""
    for count, total in enumerate(itertools.accumulate(row[1] for row in rows), 1):
        if total >= size:
            return rows[:count]
    return rows
