"""Connecting to the PostgreSQL database that several gateways share, and saying why that fails."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from urllib.parse import parse_qs, urlsplit

import asyncpg

from aiokt_gateway.store.database import MIGRATING, StoreError
from aiokt_gateway.store.postgres_schema import MIGRATIONS

ANSWER_TIMEOUT = 5.0
_MIGRATION_TIMEOUT = 60.0
_LOCK_SPACE = int.from_bytes(b"aiok")  # apart from the advisory locks of the database's other users
_OLDEST_SERVER = 13

_SESSION = {
    "search_path": "aiokt",
    "application_name": "aiokt",
    "default_transaction_isolation": "read committed",
    "statement_timeout": "5s",
    # A frozen or cut-off gateway soon loses its locks: between statements, unread in an answer, or anywhere.
    "idle_in_transaction_session_timeout": "3s",
    "tcp_user_timeout": "3s",
    "transaction_timeout": "15s",
    "tcp_keepalives_idle": "30",
}
_HOST = r"(?:[\w.%-]+|\[[0-9a-fA-F:.]+\])(?::\d{1,5})?"

FAILURES = asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError


async def connect(url: str) -> asyncpg.Connection:
    """Its schema is up to date. After a timeout, `terminate` it: its next use could wait for ever."""
    _hosts(url)
    with translating(url), contextlib.ExitStack() as on_failure:
        async with asyncio.timeout(ANSWER_TIMEOUT):
            try:
                connection = await asyncpg.connect(url)
            except (ValueError, OverflowError) as error:
                cause = error if isinstance(error, asyncpg.InterfaceError) else "its URL is not valid"
                raise failure(url, str(cause)) from None
            on_failure.callback(connection.terminate)
            _check_server(connection, url)
            await configure(connection, _SESSION)
            version = await _version(connection)
        while version < len(MIGRATIONS):
            async with asyncio.timeout(_MIGRATION_TIMEOUT):
                version = await _migrate(connection)
        if version > len(MIGRATIONS):
            raise failure(url, f"a later release wrote it (format {version}); upgrade aiokt")
        on_failure.pop_all()
        return connection


async def configure(connection: asyncpg.Connection, settings: dict[str, str], *, local: bool = False) -> None:
    """Leaves out those that the server is too old to know."""
    await connection.execute(
        "SELECT set_config(name, value, $3) FROM unnest($1::text[], $2::text[]) AS wanted (name, value) "
        "WHERE current_setting(name, true) IS NOT NULL",
        *(list(settings), list(settings.values()), local),
    )


def lock_call(lock: int, *, waiting: bool = True) -> str:
    """SQL that takes one of our locks until the transaction ends."""
    return f"pg_{'' if waiting else 'try_'}advisory_xact_lock({_LOCK_SPACE}, {lock:d})"


@contextlib.contextmanager
def translating(url: str) -> Iterator[None]:
    """Raises the errors of asyncpg, of the network and of a timeout as a `StoreError`."""
    try:
        yield
    except FAILURES as error:
        raise failure(url, cause_of(error)) from None


def failure(url: str, cause: str) -> StoreError:
    return StoreError(f"the gateway cannot use PostgreSQL at {_hosts(url)}: {cause}")


def cause_of(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "it refused the connection"
    cause = str(error).partition("\n")[0] or type(error).__name__  # the details quote rows
    if isinstance(error, asyncpg.InsufficientPrivilegeError):
        return f"{cause}. Its user must own a schema named aiokt, or have the right to create one"
    return cause


def _hosts(url: str) -> str:
    """Refuses a URL in which a part of the password could be taken for something that errors show."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        options = parse_qs(parts.query, strict_parsing=True)
        hosts = parts.netloc.rpartition("@")[2]
        if parts.scheme in ("postgresql", "postgres") and url.count("@") == ("@" in parts.netloc):
            if re.fullmatch(f"{_HOST}(?:,{_HOST})*", hosts):
                return hosts
            if not hosts and "host" in options:
                return options["host"][-1]
    raise StoreError(
        "the URL of PostgreSQL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE. In a "
        "password, write @ as %40, / as %2F, ? as %3F, # as %23, [ as %5B, ] as %5D and % as %25"
    ) from None


def _check_server(connection: asyncpg.Connection, url: str) -> None:
    if (major := connection.get_server_version().major) < _OLDEST_SERVER:
        raise failure(url, f"it is version {major}, and aiokt needs {_OLDEST_SERVER} or later")
    if (encoding := connection.get_settings().server_encoding) not in ("UTF8", "SQL_ASCII"):
        raise failure(url, f"the database's encoding is {encoding}; create one with ENCODING 'UTF8'")


async def _version(connection: asyncpg.Connection) -> int:
    if await connection.fetchval(
        "SELECT 1 FROM pg_tables WHERE (schemaname, tablename) = ('aiokt', 'format')"
    ):
        return int(await connection.fetchval("SELECT version FROM aiokt.format"))
    return 0


async def _migrate(connection: asyncpg.Connection) -> int:
    """Take one step, whole or not at all, unless another gateway has taken the last. Gives the version."""
    await connection.execute("BEGIN")
    # A transaction's timer is only set anew if it is stopped first.
    await configure(connection, {"transaction_timeout": "0"}, local=True)
    limit = f"{_MIGRATION_TIMEOUT:.0f}s"
    await configure(connection, {"statement_timeout": limit, "transaction_timeout": limit}, local=True)
    await connection.execute(f"SELECT {lock_call(MIGRATING)}")
    if not (version := await _version(connection)):
        # IF NOT EXISTS would need the right to create it, even if an administrator has.
        if not await connection.fetchval("SELECT 1 FROM pg_namespace WHERE nspname = 'aiokt'"):
            await connection.execute("CREATE SCHEMA aiokt")
        await connection.execute("CREATE TABLE aiokt.format AS SELECT 0 AS version")
    if version < len(MIGRATIONS):
        await connection.execute(MIGRATIONS[version])
        await connection.execute("UPDATE format SET version = $1", version := version + 1)
    await connection.execute("COMMIT")
    return version
