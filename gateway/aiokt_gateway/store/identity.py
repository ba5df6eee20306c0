"""Whether a database and a bucket work, belong together, and are this installation's.

A database is known by the moment at which its schema was made, and its bucket holds a note of that.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Set

import anyio
import asyncpg

from aiokt.wire.errors import Error
from aiokt_gateway.settings import SharedState
from aiokt_gateway.store import postgres
from aiokt_gateway.store.objects.bucket import Bucket, check_bucket

_NOTE = "database"
_TIMEOUT = 20.0
_IF_MEANT = "If that is meant, first scale the Deployment aiokt-gateway to zero"
_LIVE = "SELECT name FROM gateways WHERE NOT leaving AND seen > now() - interval '10 seconds'"


async def check_shared_state(shared: SharedState, known: str | None, running: Set[str]) -> str:
    """Gives the database's identity. `known` is the last one, and `running` names our own gateways."""
    await check_bucket(shared)
    identity, live = await _inspect(shared.database_url)
    if live and not live & running:
        raise Error(
            f"the gateways of another installation use this database ({', '.join(sorted(live))}). Each "
            "installation needs one of its own"
        )
    # Old and new gateways would each own every service. But a lost database may have been made anew.
    if running and known not in (None, identity) and not running <= live:
        raise Error(
            f"this is not the database that the running gateways use, and it lacks their jobs. {_IF_MEANT}"
        )
    bucket = await asyncio.to_thread(Bucket, shared.bucket_url)
    note = await bucket.get(_NOTE)
    if note is None and running and known:
        raise Error(f"{bucket.url} is not the bucket that holds the running gateways' files. {_IF_MEANT}")
    if note is not None and note.decode(errors="replace") not in (identity, known):
        raise Error(
            f"{bucket.url} holds the files of gateways with another database, and each would delete the "
            f"other's. Add a /PREFIX to its URL, or if those are gone for good, delete its object {_NOTE!r}"
        )
    await bucket.put(_NOTE, identity.encode())
    return identity


async def _inspect(url: str) -> tuple[str, set[str]]:
    async with _connection(url) as connection:
        # As a write, which a standby or a user who may only read would refuse.
        identity = await connection.fetchval(
            "UPDATE installation SET value = value WHERE name = 'created' RETURNING value"
        )
        live = {row["name"] for row in await connection.fetch(_LIVE)}
        heard = asyncio.Event()
        await connection.add_listener("aiokt_probe", lambda *_: heard.set())
        async with _connection(url) as other:
            await other.execute("NOTIFY aiokt_probe")
        with anyio.move_on_after(postgres.ANSWER_TIMEOUT):
            await heard.wait()
            return identity, live
    raise postgres.failure(url, "LISTEN hears nothing. A pooler such as PgBouncer must be in session mode")


@contextlib.asynccontextmanager
async def _connection(url: str) -> AsyncIterator[asyncpg.Connection]:
    connection = await postgres.connect(url)
    try:
        with postgres.translating(url):
            async with asyncio.timeout(_TIMEOUT):
                yield connection
    finally:
        connection.terminate()
