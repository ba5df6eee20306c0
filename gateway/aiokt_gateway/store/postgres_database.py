"""The shared database: one connection to PostgreSQL, opened when it is needed and again when it is lost.

A transaction takes its locks first, in order, and then holds still the epochs that its writes depend on.
If it waits long for anything it lets go of all and begins again, before the server would see a deadlock.
Those that begin again take turns, or two that had waited for each other would do so every time.
"""

import asyncio
import functools
import itertools
import re
from collections import deque
from collections.abc import Awaitable, Collection, Sequence
from typing import Any, TypeVar

import asyncpg

from aiokt_gateway.store import postgres
from aiokt_gateway.store.database import (
    BEGINNING_AGAIN,
    GROUP_LIMIT,
    Database,
    Fence,
    QueuedWork,
    Row,
    StoreError,
    Superseded,
    perform,
    settle,
    up_to,
)

T = TypeVar("T")

# A plan that was made for a nearly empty table must not be kept while it fills, nor read all of it.
_REPLAN_EVERY = 1.0
_SESSION = {"lock_timeout": "500ms", "enable_seqscan": "off", "enable_bitmapscan": "off", "jit": "off"}
_GROUP_BYTES = 8 * 1024**2
_CONTENTION = (
    asyncpg.LockNotAvailableError,
    asyncpg.DeadlockDetectedError,
    asyncpg.ExclusionViolationError,  # another gateway has just added that job id
)


class _PostgresTransaction:
    """Reads alone need no BEGIN and no COMMIT."""

    def __init__(self, connection: asyncpg.Connection, limit: asyncio.Timeout) -> None:
        self.committing = False
        self._connection = connection
        self._limit = limit

    async def fetch(self, sql: str, /, *values: object) -> Sequence[Row]:
        return await self._in_time(self._connection.fetch(_translated(sql), *values))

    async def fetch_each(self, sql: str, values: Sequence[Sequence[object]], /) -> Sequence[Row]:
        return await self._in_time(self._connection.fetchmany(_translated(sql), values)) if values else []

    async def try_lock(self, lock: int, /) -> bool:
        if not self._connection.is_in_transaction():
            await self._in_time(self._connection.execute("BEGIN"))
        return bool((await self.fetch(f"SELECT {postgres.lock_call(lock, waiting=False)}"))[0][0])

    async def run(self, group: list[QueuedWork], locks: Collection[int], *, replan: bool) -> list[Any]:
        if replan:
            await self._in_time(self._connection.execute("DISCARD PLANS"))
        fences = {each.fence for each in group if each.fence}
        standing = {None, *(await self._begin(locks, fences) if locks else ())}
        done = iter(await perform(self, [each for each in group if each.fence in standing]))
        if self._connection.is_in_transaction():
            self.committing = True
            await self._in_time(self._connection.execute("COMMIT"))
        return [
            next(done)
            if each.fence in standing
            else Superseded("another gateway has taken this service over")
            for each in group
        ]

    async def roll_back(self) -> None:
        if self._connection.is_in_transaction():
            await self._in_time(self._connection.execute("ROLLBACK"))

    async def _begin(self, locks: Collection[int], fences: set[Fence]) -> Collection[Fence]:
        """Gives the fences that stand. If all do, it takes one round trip."""
        begin = f"BEGIN; SELECT {', '.join(map(postgres.lock_call, sorted(locks)))}"
        pairs = ", ".join(f"({shard:d}, {epoch:d})" for shard, epoch in fences)
        hold = f"SELECT number, epoch FROM shards WHERE (number, epoch) IN ({pairs}) ORDER BY 1 FOR KEY SHARE"
        status = await self._in_time(self._connection.execute(f"{begin}; {hold}" if fences else begin))
        if not fences or status == f"SELECT {len(fences)}":
            return fences
        return [Fence(*row) for row in await self._in_time(self._connection.fetch(hold))]

    async def _in_time(self, answer: Awaitable[T]) -> T:
        self._limit.reschedule(asyncio.get_running_loop().time() + postgres.ANSWER_TIMEOUT)
        try:
            return await answer
        except asyncpg.DataError as error:
            if isinstance(error.__cause__, UnicodeError | OverflowError):  # as SQLite raises them
                raise error.__cause__ from None
            raise


class PostgresDatabase(Database):
    def __init__(self, url: str, *, disposable: bool = False) -> None:
        """A `disposable` one may lose its last commits if the server crashes, and waits for no disk."""
        self._url = url
        self._session = _SESSION | ({"synchronous_commit": "off"} if disposable else {})
        self._queue: deque[QueuedWork] = deque()
        self._server: asyncio.Task[None] | None = None
        self._connection: asyncpg.Connection | None = None
        self._group_limit = GROUP_LIMIT
        self._unsettled: set[int] = set()  # the locks of a commit that was not answered, and may yet happen
        self._planned = 0.0
        self._closed = False

    def _submit(self, request: QueuedWork) -> None:
        if self._closed:
            request.future.set_exception(postgres.failure(self._url, "the gateway is stopping"))
            return
        self._queue.append(request)
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve(), name="the queue for PostgreSQL")

    async def aclose(self) -> None:
        self._closed = True
        try:
            if self._server is not None:
                await self._server
        finally:
            self._disconnect()

    async def _serve(self) -> None:
        while self._queue:
            sizes = [(each, _size(each)) for each in itertools.islice(self._queue, self._group_limit)]
            try:
                await self._commit_first(len(up_to(_GROUP_BYTES, sizes)))
                self._group_limit = min(2 * self._group_limit, GROUP_LIMIT)
            except StoreError as error:  # the rest would only wait as long again
                self._group_limit = 1  # in case the group was too much to do in time
                self._settle([StoreError(*error.args) for _ in self._queue])

    def _settle(self, outcomes: list[Any]) -> None:
        settle([self._queue.popleft() for _ in outcomes], outcomes)

    async def _commit_first(self, count: int) -> None:
        try:
            self._settle(await self._commit(list(itertools.islice(self._queue, count))))
        except StoreError:
            raise
        except Exception as error:  # all of it was rolled back, and only the one at fault should fail
            if count > 1:
                await self._commit_first(count // 2)
                await self._commit_first(count - count // 2)
            elif isinstance(error, postgres.FAILURES):
                self._settle([postgres.failure(self._url, postgres.cause_of(error))])
            else:
                self._settle([error])

    async def _commit(self, group: list[QueuedWork]) -> list[Any]:
        """Raises a `StoreError` if the trouble is the database's, and anything else if it is the work's."""
        loop = asyncio.get_running_loop()
        last_try = loop.time() + postgres.ANSWER_TIMEOUT
        locks = self._unsettled.union(*(request.locks for request in group))
        if replan := loop.time() >= self._planned + _REPLAN_EVERY:
            self._planned = loop.time()
        while True:
            was_open = self._connection is not None
            connection = self._connection or await self._connect()
            transaction = _PostgresTransaction(connection, limit := asyncio.timeout(None))
            try:
                async with limit:
                    try:
                        outcomes = await transaction.run(group, locks, replan=replan)
                    except Exception:
                        if not connection.is_closed():
                            await transaction.roll_back()
                        raise
            except _CONTENTION as error:
                if loop.time() >= last_try:
                    raise postgres.failure(self._url, postgres.cause_of(error)) from None
                locks.add(BEGINNING_AGAIN)
            except postgres.FAILURES as error:
                if not connection.is_closed() and _is_refusal(error):
                    raise
                self._disconnect()
                if transaction.committing:
                    self._unsettled = locks
                # A connection may have died long ago, and say nothing of the server as it is now.
                if transaction.committing or not was_open or loop.time() >= last_try:
                    raise postgres.failure(self._url, postgres.cause_of(error)) from None
            else:
                self._unsettled = set()
                return outcomes

    async def _connect(self) -> asyncpg.Connection:
        connection = self._connection = await postgres.connect(self._url)
        try:
            with postgres.translating(self._url):
                async with asyncio.timeout(postgres.ANSWER_TIMEOUT):
                    await postgres.configure(connection, self._session)
                    await connection.set_type_codec(
                        "text", schema="pg_catalog", encoder=escaped, decoder=_unescaped
                    )
        except StoreError:
            self._disconnect()
            raise
        return connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection = None


def _size(request: QueuedWork) -> int:
    values = request.item if isinstance(request.item, tuple) else ()
    return sum(len(value) for value in values if isinstance(value, bytes))


def _is_refusal(error: Exception) -> bool:
    """Of one statement, by a server that would take others. One that is read-only may have a successor."""
    of_server = asyncpg.OperatorInterventionError | asyncpg.ReadOnlySQLTransactionError
    return isinstance(error, asyncpg.PostgresError) and not isinstance(error, of_server)


@functools.cache
def _translated(sql: str) -> str:
    numbers = itertools.count(1)
    sql = re.sub(r"\+([a-z]+)", r"(ARRAY[\1])[1]", sql).replace("IN ?", "= ANY(?)")
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


def escaped(text: str) -> str:
    """PostgreSQL's text cannot hold NUL."""
    return text.replace("\x01", "\x01\x03").replace("\x00", "\x01\x02")


def _unescaped(text: str) -> str:
    return text.replace("\x01\x02", "\x00").replace("\x01\x03", "\x01")
