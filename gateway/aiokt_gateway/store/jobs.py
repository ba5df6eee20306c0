"""Jobs on disk, and every change of state that one can go through.

queued ⇄ running → succeeded, failed or cancelled. Only `start` leads to running, and only from queued,
so whoever it answers is the only one who may run the job.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from sqlite3 import Connection, Row
from typing import Any
from weakref import WeakValueDictionary

from aiokt.wire.codecs import plain
from aiokt.wire.errors import JobNotFound, LimitExceeded
from aiokt.wire.schema.backup import SavedJob
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import Database

QUEUE_LIMIT = 100_000  # unfinished jobs of one service
LOG_LIMIT = 4 * 1024**2  # a job's latest output
KEPT_FOR = 7 * 24 * 3600.0
KEPT_BYTES = 2 * 1024**3  # of all ended jobs together; a fifth of the default volume
_AT_A_TIME = 10_000
_PAGE_JOBS, _PAGE_BYTES = 500, 1024**2
IN_DOUBT = "in doubt"  # the key of a job that a restore has ended, not knowing whether it ran

_SCHEMA = """
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    namespace TEXT NOT NULL, id TEXT NOT NULL, service TEXT NOT NULL, method TEXT NOT NULL,
    settings TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'queued',
    created REAL NOT NULL, due REAL NOT NULL, deadline REAL, started REAL, ended REAL,
    attempts INTEGER NOT NULL DEFAULT 0, key TEXT, holders TEXT, log_bytes INTEGER NOT NULL DEFAULT 0,
    UNIQUE (namespace, id)
);
CREATE INDEX by_service ON jobs (namespace, service);
CREATE INDEX by_turn ON jobs (namespace, service, due) WHERE state = 'queued';
CREATE INDEX by_deadline ON jobs (deadline) WHERE state = 'queued' AND deadline IS NOT NULL;
CREATE INDEX by_end ON jobs (ended);
-- The arguments until the job ends, and then its outcome.
CREATE TABLE payloads (job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, data BLOB NOT NULL);
CREATE TABLE output (
    number INTEGER PRIMARY KEY AUTOINCREMENT, job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    stream TEXT NOT NULL, seen INTEGER NOT NULL, data BLOB NOT NULL
);
CREATE INDEX by_job ON output (job);
CREATE TABLE queues (
    namespace TEXT, service TEXT, unfinished INTEGER NOT NULL, PRIMARY KEY (namespace, service)
);
CREATE TRIGGER count_in AFTER INSERT ON jobs BEGIN
    INSERT INTO queues VALUES (new.namespace, new.service, 1)
    ON CONFLICT (namespace, service) DO UPDATE SET unfinished = unfinished + 1;
END;
CREATE TRIGGER count_out AFTER UPDATE OF ended ON jobs BEGIN
    UPDATE queues SET unfinished = unfinished - 1 WHERE namespace = new.namespace AND service = new.service;
END
"""

# What each namespace's ended jobs take up. A job's row and indexes count as 512 bytes, beside their text.
_TALLY = """
CREATE TEMP VIEW sizes AS
    SELECT number, namespace, ended,
        512 + 2 * length(id) + length(method) + length(settings) + log_bytes + length(data) AS bytes
    FROM jobs JOIN payloads ON job = number WHERE ended IS NOT NULL;
CREATE TEMP TABLE kept (namespace TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
INSERT INTO kept SELECT namespace, sum(bytes) FROM sizes GROUP BY namespace;
CREATE TEMP TRIGGER tally_in AFTER UPDATE OF ended ON jobs BEGIN
    INSERT INTO kept SELECT namespace, bytes FROM sizes WHERE number = new.number
    ON CONFLICT (namespace) DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TEMP TRIGGER tally_late_output AFTER UPDATE OF log_bytes ON jobs WHEN old.ended IS NOT NULL BEGIN
    UPDATE kept SET bytes = bytes + new.log_bytes - old.log_bytes WHERE namespace = old.namespace;
END;
CREATE TEMP TRIGGER tally_out BEFORE DELETE ON jobs BEGIN
    UPDATE kept SET bytes = bytes - (SELECT bytes FROM sizes WHERE number = old.number)
    WHERE namespace = old.namespace;
END
"""


@dataclass(frozen=True)
class JobSettings:
    options: dict[str, Any] = field(default_factory=dict)  # of its call
    request_id: str = ""
    retries: int = 0
    retry_on: list[str] = field(default_factory=list)
    timeout: float | None = None


@dataclass(frozen=True)
class StoredJob:
    number: int
    namespace: str
    id: str
    service: str
    method: str
    settings: JobSettings
    state: str
    created: float
    deadline: float | None
    started: float | None
    ended: float | None
    attempts: int
    key: str | None  # what the pods call its latest attempt
    holders: dict[str, str]  # those pods, each with the name of its life


class JobStore:
    def __init__(self, path: Path, clock: Callable[[], float] = time.time) -> None:
        self._database = Database(path, _SCHEMA, version=1, temporary=_TALLY)
        self._clock = clock
        self._watched: WeakValueDictionary[int, asyncio.Event] = WeakValueDictionary()

    async def aclose(self) -> None:
        await self._database.aclose()

    def next_change(self, job: StoredJob) -> asyncio.Event:
        """Set when the job ends or has more output. Take it before reading."""
        return self._watched.setdefault(job.number, asyncio.Event())

    async def add(
        self, key: ServiceKey, id: str, method: str, settings: JobSettings, arguments: bytes
    ) -> StoredJob:
        """Gives the job that has this id, if there is one."""

        def add(db: Connection) -> StoredJob:
            if known := _jobs(db, "namespace = ? AND id = ?", key.namespace, id):
                return known[0]
            if _unfinished(db, key) >= QUEUE_LIMIT:
                raise LimitExceeded(f"{key.name} has {QUEUE_LIMIT:,} unfinished jobs; wait for some to end")
            now = self._clock()
            deadline = None if settings.timeout is None else now + settings.timeout
            number = db.execute(
                "INSERT INTO jobs (namespace, id, service, method, settings, created, due, deadline) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                (key.namespace, id, key.name, method, json.dumps(vars(settings)), now, now, deadline),
            ).lastrowid
            db.execute("INSERT INTO payloads VALUES (?, ?)", (number, arguments))
            return _jobs(db, "number = ?", number)[0]

        return await self._database.run(add)

    async def get(self, namespace: str, id: str) -> StoredJob:
        if found := await self._select("namespace = ? AND id = ?", namespace, id):
            return found[0]
        raise _not_found(namespace, id)

    async def newest(self, namespace: str, service: str | None, limit: int) -> list[StoredJob]:
        # With the `+`, SQLite walks back from the newest row and sorts nothing.
        where = "+namespace = ? AND ? IS NULL" if service is None else "namespace = ? AND service = ?"
        return await self._select(f"{where} ORDER BY number DESC LIMIT ?", namespace, service, limit)

    async def running(self) -> list[StoredJob]:
        return await self._select("ended IS NULL AND state = 'running'")

    async def busy_services(self) -> list[ServiceKey]:
        query = "SELECT namespace, service FROM queues WHERE unfinished"
        return await self._database.run(lambda db: [ServiceKey(*row) for row in db.execute(query)])

    async def upcoming(
        self, key: ServiceKey, limit: int, taken: Collection[int]
    ) -> tuple[list[StoredJob], int]:
        """The queued jobs whose turn it is, and how many of the service's are unfinished."""
        where = (
            "state = 'queued' AND namespace = ? AND service = ? AND due <= ? "
            "AND number NOT IN (SELECT value FROM json_each(?)) ORDER BY due, number LIMIT ?"
        )
        numbers = json.dumps(list(taken))
        return await self._database.run(
            lambda db: (
                _jobs(db, where, key.namespace, key.name, self._clock(), numbers, limit),
                _unfinished(db, key),
            )
        )

    async def start(self, job: StoredJob, key: str, holders: dict[str, str]) -> bytes | None:
        """Gives its arguments, or None if it is no longer as `job` shows it."""

        def start(db: Connection) -> bytes | None:
            changed = db.execute(
                "UPDATE jobs SET state = 'running', started = ?, attempts = attempts + 1, key = ?, "
                "holders = ? WHERE number = ? AND state = 'queued' AND attempts = ?",
                (self._clock(), key, json.dumps(holders), job.number, job.attempts),
            ).rowcount
            return _payload(db, job) if changed else None

        return await self._database.run(start)

    async def requeue(self, job: StoredJob, key: str, *, delay: float, ran: bool) -> None:
        query = (
            "UPDATE jobs SET state = 'queued', started = NULL, due = max(due, ?), attempts = attempts - ? "
            "WHERE number = ? AND state = 'running' AND key = ?"
        )
        values = (delay and self._clock() + delay, not ran, job.number, key)
        await self._database.run(lambda db: db.execute(query, values).rowcount)

    async def end(self, job: StoredJob, state: str, outcome: bytes) -> bool:
        """False if it had ended already."""
        return bool(await self._end(state, outcome, "number = ?", job.number))

    async def cancel_all(self, key: ServiceKey, failure: bytes) -> None:
        await self._end("cancelled", failure, "namespace = ? AND service = ?", key.namespace, key.name)

    async def fail_overdue(self, failure: bytes) -> None:
        await self._end("failed", failure, "state = 'queued' AND deadline < ?", self._clock())

    async def outcome(self, job: StoredJob) -> bytes:
        """Of a job that has ended: its results, or its failure."""
        return await self._database.run(lambda db: _payload(db, job))

    async def forget_old(self) -> None:
        query = "DELETE FROM jobs WHERE number IN (SELECT number FROM jobs WHERE ended < ? LIMIT ?)"
        values = (self._clock() - KEPT_FOR, _AT_A_TIME)
        await self._database.run(lambda db: db.execute(query, values).rowcount)
        await self._database.run(_make_room)

    async def add_output(self, job: StoredJob, stream: str, seen: int, output: list[Any]) -> None:
        """`stream` is one pod's part of one attempt, and `seen` how far that has got."""
        data = plain.pack(output)

        def add(db: Connection) -> list[int]:
            row = db.execute("SELECT log_bytes FROM jobs WHERE number = ?", (job.number,)).fetchone()
            if row is None:  # cancelled, and already forgotten
                return []
            db.execute("INSERT INTO output VALUES (NULL, ?, ?, ?, ?)", (job.number, stream, seen, data))
            size = row[0] + len(data)
            while size > LOG_LIMIT:
                query = "SELECT number, length(data) FROM output WHERE job = ? ORDER BY number LIMIT 1"
                oldest, length = db.execute(query, (job.number,)).fetchone()
                db.execute("DELETE FROM output WHERE number = ?", (oldest,))
                size -= length
            db.execute("UPDATE jobs SET log_bytes = ? WHERE number = ?", (size, job.number))
            return [job.number]

        await self._change(add)

    async def output_seen(self, job: StoredJob, stream: str) -> int:
        query = "SELECT coalesce(max(seen), 0) FROM output WHERE job = ? AND stream = ?"
        return await self._database.run(lambda db: int(db.execute(query, (job.number, stream)).fetchone()[0]))

    async def output(self, job: StoredJob, after: int) -> tuple[list[Any], int]:
        """The batches that follow the place `after`, and the place where they end."""
        query = "SELECT number, data FROM output WHERE job = ? AND number > ? ORDER BY number"
        rows = await self._database.run(lambda db: db.execute(query, (job.number, after)).fetchall())
        return [batch for _, data in rows for batch in plain.unpack(data)], rows[-1][0] if rows else after

    async def page(self, namespace: str, before: int | None) -> tuple[list[SavedJob], int | None]:
        """The newest jobs `before` a place, each whole as of one moment, and the place to go on from."""

        def page(db: Connection) -> tuple[list[SavedJob], int | None]:
            where = "+namespace = ? AND number < ? ORDER BY number DESC LIMIT ?"
            jobs, size, place = [], 0, None
            for job in _jobs(db, where, namespace, 2**63 - 1 if before is None else before, _PAGE_JOBS):
                jobs.append(saved := _saved(db, job))
                size, place = size + len(saved.payload) + sum(map(len, saved.output)), job.number
                if size >= _PAGE_BYTES:
                    break
            return jobs, place

        return await self._database.run(page)

    async def restore(
        self, namespace: str, jobs: Sequence[SavedJob], doubt: bytes, *, dry_run: bool
    ) -> list[str]:
        """Add those that it lacks, the newest first. None can run: an unfinished one fails with `doubt`.

        Says of each whether it was "restored", "in doubt", "kept" or "expired".
        """

        def restore(db: Connection, job: SavedJob) -> str:
            if _jobs(db, "namespace = ? AND id = ?", namespace, job.id):
                return "kept"
            now = self._clock()
            if job.ended is not None and job.ended < now - KEPT_FOR:
                return "expired"
            if not dry_run:
                _insert_ended(db, namespace, job, doubt, now)
            return "in doubt" if job.ended is None else "restored"

        return await self._database.run(lambda db: [restore(db, job) for job in jobs])

    async def forget_doubt(self, job: StoredJob) -> None:
        query = "DELETE FROM jobs WHERE number = ? AND key = ?"
        await self._database.run(lambda db: db.execute(query, (job.number, IN_DOUBT)).rowcount)

    async def _select(self, where: str, *values: object) -> list[StoredJob]:
        return await self._database.run(lambda db: _jobs(db, where, *values))

    async def _end(self, state: str, outcome: bytes, where: str, *values: object) -> list[int]:
        def end(db: Connection) -> list[int]:
            query = f"SELECT number FROM jobs WHERE +ended IS NULL AND {where}"
            numbers, now = [row[0] for row in db.execute(query, values)], self._clock()
            # First, since the running total takes a job's size as it ends.
            db.executemany("UPDATE payloads SET data = ? WHERE job = ?", ((outcome, n) for n in numbers))
            db.executemany(
                "UPDATE jobs SET state = ?, ended = ? WHERE number = ?", ((state, now, n) for n in numbers)
            )
            return numbers

        return await self._change(end)

    async def _change(self, work: Callable[[Connection], list[int]]) -> list[int]:
        """`work` gives the jobs that it changed. Their watchers hear of it even if our caller has left."""
        future = self._database.run(work)
        future.add_done_callback(self._announce)
        return await asyncio.shield(future)

    def _announce(self, change: "asyncio.Future[list[int]]") -> None:
        for number in () if change.exception() else change.result():
            if (event := self._watched.pop(number, None)) is not None:
                event.set()


def _jobs(db: Connection, where: str, *values: object) -> list[StoredJob]:
    return [_job(row) for row in db.execute(f"SELECT * FROM jobs WHERE {where}", values)]


def _job(row: Row) -> StoredJob:
    fields = {name: row[name] for name in StoredJob.__dataclass_fields__}
    fields["settings"] = JobSettings(**json.loads(row["settings"]))
    fields["holders"] = json.loads(row["holders"] or "{}")
    return StoredJob(**fields)


def _payload(db: Connection, job: StoredJob) -> bytes:
    if row := db.execute("SELECT data FROM payloads WHERE job = ?", (job.number,)).fetchone():
        return bytes(row[0])
    raise _not_found(job.namespace, job.id)


def _saved(db: Connection, job: StoredJob) -> SavedJob:
    output = db.execute("SELECT data FROM output WHERE job = ? ORDER BY number", (job.number,))
    same = ("id", "service", "method", "state", "created", "started", "ended", "attempts")
    return SavedJob(
        settings=asdict(job.settings),
        payload=_payload(db, job),
        output=tuple(row[0] for row in output),
        **{name: getattr(job, name) for name in same},
    )


def _insert_ended(db: Connection, namespace: str, job: SavedJob, doubt: bytes, now: float) -> None:
    # Below every other, so that it is listed as older. The clock keeps a forgotten number from coming back.
    (lowest,) = db.execute("SELECT coalesce(min(number), 0) FROM jobs").fetchone()
    number = min(lowest, -int(now * 1e6)) - 1
    state, outcome, key = ("failed", doubt, IN_DOUBT) if job.ended is None else (job.state, job.payload, None)
    names = namespace, job.id, job.service, job.method, json.dumps(job.settings)
    db.execute(
        "INSERT INTO jobs (number, namespace, id, service, method, settings, created, due, started, "
        "attempts, key, log_bytes) VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?)",
        (number, *names, job.created, job.started, job.attempts, key, sum(map(len, job.output))),
    )
    db.execute("INSERT INTO payloads VALUES (?, ?)", (number, outcome))
    db.executemany("INSERT INTO output VALUES (NULL, ?, '', 0, ?)", ((number, data) for data in job.output))
    # It ends as any other does, which keeps the counts and sizes right.
    ended = now if job.ended is None else min(job.ended, now)
    db.execute("UPDATE jobs SET state = ?, ended = ? WHERE number = ?", (state, ended, number))


def _not_found(namespace: str, id: str) -> JobNotFound:
    return JobNotFound(
        f"the namespace {namespace} has no job {id!r:.100}. Jobs are kept for seven days after they end, "
        f"or until later ones fill {KEPT_BYTES >> 30} GiB; `kt jobs list` shows them"
    )


def _make_room(db: Connection) -> None:
    """Forget the earliest to end in whichever namespace holds most, so that a busy one costs no other."""
    while db.execute("SELECT total(bytes) FROM kept").fetchone()[0] > KEPT_BYTES:
        (namespace,) = db.execute("SELECT namespace FROM kept ORDER BY bytes DESC").fetchone()
        numbers, wanted = [], KEPT_BYTES // 100
        query = "SELECT number, bytes FROM sizes WHERE +namespace = ? ORDER BY ended"
        with contextlib.closing(db.execute(query, (namespace,))) as earliest:
            for number, size in earliest:
                numbers.append((number,))
                if (wanted := wanted - size) <= 0:
                    break
        db.executemany("DELETE FROM jobs WHERE number = ?", numbers)


def _unfinished(db: Connection, key: ServiceKey) -> int:
    query = "SELECT total(unfinished) FROM queues WHERE namespace = ? AND service = ?"
    return int(db.execute(query, (key.namespace, key.name)).fetchone()[0])
