"""Opens the stores of rows that a gateway's settings call for. Nothing is read until it is asked."""

from collections.abc import Callable
from functools import partial

from aiokt_gateway.clock import SteadyClock, clock
from aiokt_gateway.settings import GatewaySettings, SharedState
from aiokt_gateway.store import log_tables, sqlite_schema
from aiokt_gateway.store.batches import BatchStore
from aiokt_gateway.store.database import Database
from aiokt_gateway.store.jobs import JobStore
from aiokt_gateway.store.logs import LogStore
from aiokt_gateway.store.sqlite import SqliteDatabase

JOBS_FILE, LOGS_FILE, DATA_FILE = "jobs.sqlite", "logs.sqlite", "data.sqlite"


def open_jobs(settings: GatewaySettings, clock: Callable[[], float] = clock) -> JobStore:
    if settings.shared is not None:
        return JobStore(_shared(settings.shared, disposable=False), clock)
    path, tally = settings.data / JOBS_FILE, sqlite_schema.JOBS_TALLY
    return JobStore(SqliteDatabase(path, sqlite_schema.JOB_STEPS, temporary=tally), clock)


def batches_beside(jobs: JobStore, settings: GatewaySettings) -> BatchStore:
    return BatchStore(jobs.database, jobs.clock, settings.data if settings.shared is None else None)


def open_logs(settings: GatewaySettings, clock: SteadyClock = clock) -> LogStore:
    """With a file or a connection of its own, so that no job waits behind a flood."""
    if settings.shared is not None:
        return LogStore(_shared(settings.shared, disposable=True), log_tables.space_on_server, clock)
    path = settings.data / LOGS_FILE
    database = SqliteDatabase(path, sqlite_schema.LOG_STEPS, disposable=True)
    return LogStore(database, partial(log_tables.space_on_disk, path), clock)


def open_data(settings: GatewaySettings) -> Database:
    """Likewise, since a listing can be large."""
    if settings.shared is not None:
        return _shared(settings.shared, disposable=False)
    return SqliteDatabase(settings.data / DATA_FILE, sqlite_schema.DATA_STEPS)


def _shared(shared: SharedState, *, disposable: bool) -> Database:
    from aiokt_gateway.store.postgres_database import PostgresDatabase  # asyncpg is an extra

    return PostgresDatabase(shared.database_url, disposable=disposable)
