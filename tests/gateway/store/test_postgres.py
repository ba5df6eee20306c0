"""Connecting to PostgreSQL, and bringing its schema up to date."""

import asyncio
import contextlib
import secrets
import struct
import traceback
from urllib.parse import urlsplit

import asyncpg
import pytest

from aiokt.wire.schema.shards import SHARDS
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store import postgres
from aiokt_gateway.store.database import StoreError
from aiokt_gateway.store.jobs import JobSettings
from aiokt_gateway.store.stores import open_jobs
from support.cutter import Cutter

pytestmark = pytest.mark.anyio

KEY = ServiceKey("default", "work")


async def refusal(url):
    with pytest.raises(StoreError) as caught:
        await postgres.connect(url)
    assert "sesame" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))
    return str(caught.value)


async def ask(url, query):
    connection = await postgres.connect(url)
    try:
        return await connection.fetchval(query)
    finally:
        connection.terminate()


@pytest.mark.parametrize(
    "url",
    [
        "",
        "sesame",
        "host=127.0.0.1 password=sesame",
        "mysql://me:sesame@127.0.0.1/db",
        "postgresql://me:sesame/db",
        "postgresql://me:sesame@/db",
        "postgresql://me:sesame@127.0.0.1:port/db",
        "postgresql://me:1/sesame@127.0.0.1/db",
        "postgresql://sesame:1#a@127.0.0.1/db",
        "postgresql://me:a?sesame@127.0.0.1/db",
        "postgresql://me:a@sesame@127.0.0.1/db",
        "postgresql://me:[sesame@127.0.0.1/db",
        "postgresql://127.0.0.1/db?password=a&sesame",
    ],
)
async def test_a_url_that_does_not_parse_is_not_shown(url):
    assert "postgresql://USER:PASSWORD@HOST:PORT/DATABASE" in await refusal(url)


async def test_a_closed_port_and_a_wrong_option_are_named():
    async with Cutter(None) as closed:
        closed.refuse()
        url = f"postgresql://me:sesame@127.0.0.1:{closed.port}/db"
        assert (await refusal(url)).endswith(
            f"PostgreSQL at 127.0.0.1:{closed.port}: it refused the connection"
        )
        assert "sslmode" in await refusal(f"{url}?sslmode=always")


@pytest.mark.parametrize("answers", [True, False])
async def test_a_wrong_password_and_a_silent_server_are_named(monkeypatch, answers):
    """The server of the other tests asks for no password."""

    async def serve(reader, writer):
        with contextlib.closing(writer):
            await reader.read(1000)
            if answers:
                writer.write(b"R" + struct.pack("!II", 8, 3))
                await reader.read(1000)
                fields = b'SFATAL\0C28P01\0Mpassword authentication failed for user "me"\0\0'
                writer.write(b"E" + struct.pack("!I", 4 + len(fields)) + fields)
            await reader.read()

    if not answers:
        monkeypatch.setattr(postgres, "ANSWER_TIMEOUT", 0.05)
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        message = await refusal(f"postgresql://me:sesame@127.0.0.1:{port}/db?sslmode=disable")
    assert ("password authentication failed" if answers else "did not answer in time") in message


@pytest.mark.shared
async def test_a_missing_database_is_named(shared_state):
    assert '_absent" does not exist' in await refusal(f"{shared_state.database_url}_absent")


@pytest.mark.shared
async def test_a_user_needs_only_a_schema_and_other_tables_are_left_alone(shared_state):
    parts, user = urlsplit(shared_state.database_url), f"user_{secrets.token_hex(5)}"
    url = parts._replace(netloc=f"{user}:sesame@{parts.netloc.rpartition('@')[2]}").geturl()
    admin = await asyncpg.connect(shared_state.database_url)
    await admin.execute(f"CREATE USER {user} PASSWORD 'sesame'; CREATE TABLE public.jobs AS SELECT 'theirs'")
    try:
        assert "must own a schema named aiokt" in await refusal(url)
        await admin.execute(f"CREATE SCHEMA aiokt AUTHORIZATION {user}")
        assert await ask(url, "SELECT count(*) FROM jobs") == 0
        assert await admin.fetchval("SELECT * FROM public.jobs") == "theirs"
    finally:
        await admin.execute(f"DROP OWNED BY {user}; DROP USER {user}")
        await admin.close()


@pytest.mark.shared
async def test_gateways_that_start_together_make_one_schema(shared_state):
    url, query = shared_state.database_url, "SELECT value FROM installation WHERE name = 'peer_secret'"
    (secret,) = set(await asyncio.gather(*(ask(url, query) for _ in range(5))))
    assert len(bytes.fromhex(secret)) >= 16
    assert await ask(url, "SELECT array_agg(number ORDER BY number) FROM shards") == list(range(SHARDS))


@pytest.mark.shared
async def test_each_migration_is_applied_whole_and_once_over_the_rows_there(shared, monkeypatch):
    url, released = shared.shared.database_url, postgres.MIGRATIONS
    async with contextlib.aclosing(open_jobs(shared)) as store:
        job = await store.add(KEY, "a", "", JobSettings(), b"")
    add, fill = "ALTER TABLE jobs ADD weight integer DEFAULT 1", "UPDATE jobs SET weight = weight + 1"

    monkeypatch.setattr(postgres, "MIGRATIONS", [*released, add, f"{fill}; SELECT 1 / 0"])
    assert "division by zero" in await refusal(url)
    interrupted = f"{fill}; SELECT pg_terminate_backend(pg_backend_pid())"
    monkeypatch.setattr(postgres, "MIGRATIONS", [*released, add, interrupted])
    await refusal(url)
    monkeypatch.setattr(postgres, "MIGRATIONS", [*released, add, fill])
    assert await asyncio.gather(*(ask(url, "SELECT weight FROM jobs") for _ in range(3))) == [2, 2, 2]
    async with contextlib.aclosing(open_jobs(shared)) as store:
        assert await store.upcoming(KEY, 10, {}) == ([job], 1, None)

    monkeypatch.setattr(postgres, "MIGRATIONS", released)
    assert f"a later release wrote it (format {len(released) + 2})" in await refusal(url)
