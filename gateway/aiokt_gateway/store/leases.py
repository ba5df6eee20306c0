"""The gateways and their shards, in PostgreSQL. Its clock times the leases, and each move raises an epoch."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import asyncpg

LEASE = 5.0
_ANSWER_TIMEOUT = 4.0  # a frozen owner keeps its shards' rows locked for up to 3 s
_NEWS = "aiokt_shards"

_RENEW = """
INSERT INTO gateways VALUES ($1, $2, $3, $4, now(), $5)
ON CONFLICT (id) DO UPDATE SET seen = now(), leaving = $5
"""
_READ = """
SELECT (
    SELECT json_agg(json_build_array(id, name, address, version, leaving, extract(epoch FROM now() - seen)))
    FROM gateways
), (SELECT json_agg(json_build_array(owner, epoch) ORDER BY number) FROM shards)
"""
# With the clock, epochs still rise after the database has been put back to an earlier state.
_ASSIGN = """
UPDATE shards SET owner = $3, epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1000)::bigint)
WHERE number = $1 AND epoch = $2
AND EXISTS (SELECT FROM gateways WHERE id = $3 AND (id = owner OR NOT leaving)) RETURNING epoch
"""
_EXPEL = "DELETE FROM gateways WHERE id = $1 AND ($2 OR extract(epoch FROM now() - seen) > $3::float8)"


@dataclass(frozen=True)
class Member:
    """One run of one gateway."""

    id: str
    name: str
    address: str  # host and port
    version: str
    leaving: bool = False
    silence: float = field(default=0.0, compare=False)  # seconds since it last renewed its lease


class ShardRow(NamedTuple):
    owner: str | None
    epoch: int


@dataclass(frozen=True)
class LeaseTable:
    members: dict[str, Member]
    shards: list[ShardRow]

    def count_of(self, member: str) -> int:
        return sum(row.owner == member for row in self.shards)


class Leases:
    """Every method raises StoreError if the database does not answer, and connects again when next used."""

    def __init__(self, url: str, on_news: Callable[[], None]) -> None:
        self._url = url
        self._on_news = on_news
        self._connection: asyncpg.Connection | None = None
        self._told: Member | None = None
        self._in_use = asyncio.Lock()

    async def peer_secret(self) -> str:
        async with self._connected() as db:
            return str(await db.fetchval("SELECT value FROM installation WHERE name = 'peer_secret'"))

    async def renew(self, me: Member) -> LeaseTable:
        async with self._connected() as db:
            await db.execute(_RENEW, me.id, me.name, me.address, me.version, me.leaving)
            if me != self._told:
                await db.execute(f"NOTIFY {_NEWS}")
                self._told = me
            members, shards = map(json.loads, await db.fetchrow(_READ) or ())
        return LeaseTable({row[0]: Member(*row) for row in members or ()}, [ShardRow(*row) for row in shards])

    async def epoch(self, shard: int) -> int:
        async with self._connected() as db:
            return int(await db.fetchval("SELECT epoch FROM shards WHERE number = $1", shard))

    async def assign(self, shard: int, epoch: int, member: str) -> bool:
        """Unless the shard has left that epoch, or the member is gone or leaving."""
        async with self._connected() as db:
            return await db.fetchval(_ASSIGN, shard, epoch, member) is not None

    async def expel(self, member: str, *, has_ended: bool) -> None:
        """Its shards are left with no owner. Unless it is known to have ended, its lease must have."""
        async with self._connected() as db:
            await db.execute(_EXPEL, member, has_ended, LEASE)

    async def announce(self) -> None:
        """Have every gateway read the table now."""
        async with self._connected() as db:
            await db.execute(f"NOTIFY {_NEWS}")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
        self._connection = self._told = None

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator["asyncpg.Connection"]:
        from aiokt_gateway.store import postgres  # asyncpg is an extra

        async with self._in_use:
            try:
                is_new = self._connection is None
                connection = self._connection = self._connection or await postgres.connect(self._url)
                with postgres.translating(self._url):
                    async with asyncio.timeout(_ANSWER_TIMEOUT):
                        if is_new:
                            await connection.add_listener(_NEWS, lambda *_: self._on_news())
                        yield connection
            except BaseException:
                self.close()
                raise
