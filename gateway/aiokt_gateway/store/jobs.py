"""Jobs in a database, and every change of state that one can go through.

queued ⇄ running → succeeded, failed or cancelled. Only `start` leads to running, and only from queued,
so whoever it answers is the only one who may run the job. A write that failed may have been committed all
the same, so each is safe to repeat.
"""

import asyncio
import copy
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from aiokt.wire.codecs import plain
from aiokt.wire.errors import JobNotFound, LimitExceeded
from aiokt.wire.schema.backup import SavedJob
from aiokt.wire.schema.shards import shard_of
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import (
    FORGETTING_JOBS,
    RESTORING_JOBS,
    Database,
    Fence,
    Row,
    Transaction,
    up_to,
)

T = TypeVar("T")
Item = TypeVar("Item")

QUEUE_LIMIT = 100_000  # unfinished jobs of one service
LOG_LIMIT = 4 * 1024**2  # a job's latest output
KEPT_FOR = 7 * 24 * 3600.0
KEPT_BYTES = 2 * 1024**3  # of all ended jobs together; a fifth of the default volume
_AT_A_TIME = 2000
_CLOCK_SKEW = 60.0  # between gateways, up to which jobs keep their order
_PAGE_JOBS, _PAGE_BYTES = 500, 1024**2
IN_DOUBT = "in doubt"  # the key of a job that a restore has ended, not knowing whether it ran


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

    @property
    def service_key(self) -> ServiceKey:
        return ServiceKey(self.namespace, self.service)


class _Watchers:
    def __init__(self) -> None:
        self.events: WeakValueDictionary[int, asyncio.Event] = WeakValueDictionary()
        self._unsure: set[int] = set()

    def tell(self, numbers: Collection[int], change: "asyncio.Future[Any]") -> None:
        """A change that failed may have been made. Its watchers look again once the database answers."""
        self._unsure.update(number for number in numbers if number in self.events)
        while self._unsure and not change.exception():
            if (event := self.events.pop(self._unsure.pop(), None)) is not None:
                event.set()

    async def told_of(self, numbers: Collection[int], change: "asyncio.Future[T]") -> T:
        """They hear of it even if our caller has left."""
        change.add_done_callback(partial(self.tell, numbers))
        return await asyncio.shield(change)


class JobStore:
    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self._database = database
        self._clock = clock
        self._watchers = _Watchers()
        self._fence: Fence | None = None

    def fenced(self, shard: int, epoch: int) -> "JobStore":
        """The same store, but an owner's writes raise `Superseded` once the shard has another epoch."""
        view = copy.copy(self)
        view._fence = Fence(shard, epoch)
        return view

    async def aclose(self) -> None:
        await self._database.aclose()

    def next_change(self, job: StoredJob) -> asyncio.Event:
        """Set when this gateway may have ended the job or added output. Take it before reading."""
        return self._watchers.events.setdefault(job.number, asyncio.Event())

    async def add(
        self, key: ServiceKey, id: str, method: str, settings: JobSettings, arguments: bytes
    ) -> StoredJob:
        """Gives the job that has this id, if there is one."""
        return await self._write(key, _add, _New(key, id, method, settings, arguments, self._clock()))

    async def get(self, namespace: str, id: str) -> StoredJob:
        return await self._database.run_together(_get, (namespace, id))

    async def newest(self, namespace: str, service: str | None, limit: int) -> list[StoredJob]:
        if service is None:  # with the `+`, it walks back from the newest row and sorts nothing
            return await self._select("+namespace = ? ORDER BY number DESC LIMIT ?", namespace, limit)
        return await self._select(f"{_OF_SERVICE} ORDER BY number DESC LIMIT ?", namespace, service, limit)

    async def running(self, among: Callable[[ServiceKey], bool] = lambda _: True) -> list[StoredJob]:
        jobs = await self._select("ended IS NULL AND state = 'running' ORDER BY +number")
        return [job for job in jobs if among(job.service_key)]

    async def busy_services(self) -> list[ServiceKey]:
        rows = await self._fetch("SELECT namespace, service FROM queues WHERE unfinished > 0")
        return [ServiceKey(*row) for row in rows]

    async def upcoming(
        self, key: ServiceKey, limit: int, taken: Collection[int]
    ) -> tuple[list[StoredJob], int]:
        """The queued jobs whose turn it is, and how many of the service's are unfinished."""
        where = f"{_QUEUED} AND due <= ? AND NOT (number IN ?) ORDER BY due, number LIMIT ?"
        values = (*key, self._clock(), list(taken), limit)

        async def upcoming(db: Transaction) -> tuple[list[StoredJob], int]:
            queue = await db.fetch(f"SELECT unfinished FROM queues WHERE {_OF_SERVICE}", *key)
            unfinished = queue[0][0] if queue else 0
            return await _jobs(db, where, *values) if limit and unfinished else [], unfinished

        return await self._database.run(upcoming)

    async def start(self, job: StoredJob, key: str, holders: dict[str, str]) -> bytes | None:
        """Gives its arguments, or None if it is no longer as `job` shows it, nor running under `key`."""
        return await self._write(job.service_key, _start, _Start(job, key, holders, self._clock()))

    async def requeue(self, job: StoredJob, key: str, *, delay: float, ran: bool) -> None:
        due = self._clock() + delay if delay else 0.0
        await self._write(job.service_key, _requeue, (due, due, int(not ran), job.number, key))

    async def end(self, job: StoredJob, state: str, outcome: bytes) -> bool:
        """False if it had ended in another state."""
        return await self._end(job.service_key, [job.number], state, outcome)

    async def cancel_all(self, key: ServiceKey, failure: bytes) -> None:
        query = f"SELECT number FROM jobs WHERE {_QUEUED} UNION ALL SELECT number FROM jobs WHERE {_RUNNING}"
        rows = await self._write(key, _fetch, (query, *key, *key))
        for start in range(0, len(rows), _AT_A_TIME):
            await self._end(key, [row[0] for row in rows[start : start + _AT_A_TIME]], "cancelled", failure)

    async def fail_overdue(self, failure: bytes, services: Collection[ServiceKey]) -> None:
        query = "SELECT namespace, service, number FROM jobs WHERE state = 'queued' AND deadline < ?"
        overdue = defaultdict(list)
        for namespace, service, number in await self._fetch(query, self._clock()):
            overdue[ServiceKey(namespace, service)].append(number)
        for key in overdue.keys() & services:
            numbers = overdue[key]
            for start in range(0, len(numbers), _AT_A_TIME):
                await self._end(key, numbers[start : start + _AT_A_TIME], "failed", failure, ["queued"])

    async def outcome(self, job: StoredJob) -> bytes:
        """Of a job that has ended: its results, or its failure."""
        return await self._database.run_together(_outcome, job)

    async def forget_old(self) -> None:
        """Any gateway may, for all."""
        forget = partial(_forget_some, before=self._clock() - KEPT_FOR)
        while await self._watchers.told_of((), self._database.run(forget)):
            pass

    async def add_output(self, job: StoredJob, stream: str, seen: int, output: list[Any]) -> None:
        """`stream` is one pod's part of one attempt, and `seen` how far that has got."""
        change = self._write(
            job.service_key, _add_output, _Output(job.number, stream, seen, plain.pack(output))
        )
        await self._watchers.told_of([job.number], change)

    async def output_seen(self, job: StoredJob, stream: str) -> int:
        rows = await self._fetch(_LAST_SEEN, job.number, stream)
        return rows[0]["seen"] if rows else 0

    async def output(self, job: StoredJob, after: int) -> tuple[list[Any], int]:
        """The batches that follow the place `after`, and the place where they end."""
        query = "SELECT number, data FROM output WHERE job = ? AND number > ? ORDER BY number"
        rows = await self._fetch(query, job.number, after)
        return [batch for _, data in rows for batch in plain.unpack(data)], rows[-1][0] if rows else after

    async def page(self, namespace: str, before: int | None) -> tuple[list[SavedJob], int | None]:
        """The newest jobs `before` a place, each whole as of one moment, and the place to go on from."""
        place = 2**63 - 1 if before is None else before
        return await self._database.run(lambda db: _page(db, namespace, place))

    async def restore(
        self, namespace: str, jobs: Sequence[SavedJob], doubt: bytes, *, dry_run: bool
    ) -> list[str]:
        """Add those that it lacks, the newest first. None can run: an unfinished one fails with `doubt`.

        Says of each whether it was "restored", "in doubt", "kept" or "expired".
        """
        now = self._clock()

        async def restore(db: Transaction) -> list[str]:
            known = await _by_id(db, [(namespace, job.id) for job in jobs])
            verdicts, lacking = [], dict[str, SavedJob]()
            for job in jobs:
                if (namespace, job.id) in known or job.id in lacking:
                    verdicts.append("kept")
                elif job.ended is not None and job.ended < now - KEPT_FOR:
                    verdicts.append("expired")
                else:
                    verdicts.append("in doubt" if job.ended is None else "restored")
                    lacking[job.id] = job
            if not dry_run:
                await _insert_ended(db, namespace, lacking.values(), doubt, now)
            return verdicts

        locks = {RESTORING_JOBS, *(shard_of(namespace, job.service) for job in jobs)}
        return await self._database.run(restore, locks)

    async def forget_doubt(self, job: StoredJob) -> None:
        query = "DELETE FROM jobs WHERE number = ? AND key = ?"
        await self._database.run_together(_fetch, (query, job.number, IN_DOUBT), [FORGETTING_JOBS])

    async def _fetch(self, query: str, *values: object) -> Sequence[Row]:
        return await self._database.run_together(_fetch, (query, *values))

    async def _select(self, where: str, *values: object) -> list[StoredJob]:
        return await self._database.run(lambda db: _jobs(db, where, *values))

    def _write(
        self,
        key: ServiceKey,
        work: Callable[[Transaction, list[Item]], Awaitable[Sequence[T | Exception]]],
        item: Item,
    ) -> "asyncio.Future[T]":
        return self._database.run_together(work, item, [shard_of(*key)], self._fence)

    async def _end(
        self,
        key: ServiceKey,
        numbers: list[int],
        state: str,
        outcome: bytes,
        sources: Collection[str] = ("queued", "running"),
    ) -> bool:
        change = self._write(key, _end, _End(numbers, sources, state, outcome, self._clock()))
        return await self._watchers.told_of(numbers, change)


_OF_SERVICE = "namespace = ? AND service = ?"
_QUEUED = f"state = 'queued' AND {_OF_SERVICE}"
_RUNNING = f"state = 'running' AND {_OF_SERVICE}"
_LAST_SEEN = "SELECT job, stream, seen FROM output WHERE job = ? AND stream = ? ORDER BY number DESC LIMIT 1"
_SMALL_PAYLOAD = "CASE WHEN length(data) <= 65536 THEN data END"
_ADD_PAYLOAD = "INSERT INTO payloads (job, data) VALUES (?, ?)"
_ADD_OUTPUT = "INSERT INTO output (job, stream, seen, data) VALUES (?, ?, ?, ?)"
_MARK_ENDED = "UPDATE jobs SET state = ?, ended = ? WHERE number IN ?"


async def _fetch(db: Transaction, queries: list[tuple[Any, ...]]) -> list[Sequence[Row]]:
    return [await db.fetch(*query) for query in queries]


async def _jobs(db: Transaction, where: str, *values: object) -> list[StoredJob]:
    return [_job(row) for row in await db.fetch(f"SELECT * FROM jobs WHERE {where}", *values)]


async def _by_id(db: Transaction, ids: Sequence[tuple[str, str]]) -> dict[tuple[str, str], StoredJob]:
    rows = await db.fetch_each("SELECT * FROM jobs WHERE namespace = ? AND id = ?", ids)
    return {(job.namespace, job.id): job for job in map(_job, rows)}


def _job(row: Row) -> StoredJob:
    fields = {name: row[name] for name in StoredJob.__dataclass_fields__}
    fields["settings"] = JobSettings(**json.loads(row["settings"]))
    fields["holders"] = json.loads(row["holders"] or "{}")
    return StoredJob(**fields)


async def _get(db: Transaction, ids: list[tuple[str, str]]) -> list[StoredJob | Exception]:
    found = await _by_id(db, ids)
    return [found.get(each) or _not_found(*each) for each in ids]


async def _payloads(db: Transaction, rows: Sequence[Row]) -> dict[int, bytes]:
    """Each row begins with a job and its `_SMALL_PAYLOAD`. The large come one by one, so each is in time."""
    found = {}
    for job, data, *_ in rows:
        if data is not None:
            found[job] = data
        elif large := await db.fetch("SELECT data FROM payloads WHERE job = ?", job):
            found[job] = large[0][0]
    return found


async def _outcome(db: Transaction, jobs: list[StoredJob]) -> list[bytes | Exception]:
    query = f"SELECT job, {_SMALL_PAYLOAD} FROM payloads WHERE job IN ?"
    found = await _payloads(db, await db.fetch(query, [job.number for job in jobs]))
    return [found[job.number] if job.number in found else _not_found(job.namespace, job.id) for job in jobs]


def _not_found(namespace: str, id: str) -> JobNotFound:
    return JobNotFound(
        f"the namespace {namespace} has no job {id!r:.100}. Jobs are kept for seven days after they end, "
        f"or until later ones fill {KEPT_BYTES >> 30} GiB; `kt jobs list` shows them"
    )


class _New(NamedTuple):
    key: ServiceKey
    id: str
    method: str
    settings: JobSettings
    arguments: bytes
    now: float


async def _add(db: Transaction, jobs: list[_New]) -> list[StoredJob | Exception]:
    ids = [(job.key.namespace, job.id) for job in jobs]
    known = await _by_id(db, ids)
    # None is due before one that came earlier, even if an earlier owner's clock was ahead of ours.
    queues = await db.fetch_each(
        f"SELECT namespace, service, unfinished, (SELECT due FROM jobs WHERE {_QUEUED} AND attempts = 0 "
        f"AND due < ? ORDER BY due DESC LIMIT 1) FROM queues WHERE {_OF_SERVICE}",
        [(*key, jobs[0].now + _CLOCK_SKEW, *key) for key in {job.key for job in jobs}],
    )
    ends = {ServiceKey(row[0], row[1]): (row[2], row[3] or 0.0) for row in queues}
    rows, payloads = [], {}
    for name, (key, id, method, settings, arguments, now) in zip(ids, jobs, strict=True):
        unfinished, due = ends.get(key, (0, 0.0))
        if name not in known and name not in payloads and unfinished < QUEUE_LIMIT:
            ends[key] = unfinished + 1, max(due, now)
            deadline = None if settings.timeout is None else now + settings.timeout
            rows.append((*key, id, method, json.dumps(vars(settings)), now, max(due, now), deadline))
            payloads[name] = arguments
    await db.fetch_each(
        "INSERT INTO jobs (namespace, service, id, method, settings, created, due, deadline) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        rows,
    )
    known |= await _by_id(db, list(payloads))
    await db.fetch_each(_ADD_PAYLOAD, [(known[name].number, data) for name, data in payloads.items()])
    return [
        known.get(name)
        or LimitExceeded(f"{job.key.name} has {QUEUE_LIMIT:,} unfinished jobs; wait for some to end")
        for name, job in zip(ids, jobs, strict=True)
    ]


class _Start(NamedTuple):
    job: StoredJob
    key: str
    holders: dict[str, str]
    now: float


async def _start(db: Transaction, starts: list[_Start]) -> list[bytes | None]:
    await db.fetch_each(
        "UPDATE jobs SET state = 'running', started = ?, attempts = attempts + 1, key = ?, holders = ? "
        "WHERE number = ? AND +state = 'queued' AND attempts = ?",
        [(now, key, json.dumps(holders), job.number, job.attempts) for job, key, holders, now in starts],
    )
    rows = await db.fetch(
        f"SELECT number, {_SMALL_PAYLOAD}, key FROM jobs JOIN payloads ON job = number "
        "WHERE number IN ? AND +state = 'running'",
        [start.job.number for start in starts],
    )
    keys, arguments = {number: key for number, _, key in rows}, await _payloads(db, rows)
    return [arguments[job.number] if keys.get(job.number) == key else None for job, key, *_ in starts]


async def _requeue(db: Transaction, values: list[tuple[Any, ...]]) -> list[None]:
    await db.fetch_each(
        "UPDATE jobs SET state = 'queued', started = NULL, due = CASE WHEN due > ? THEN due ELSE ? END, "
        "attempts = attempts - ? WHERE number = ? AND +state = 'running' AND key = ?",
        values,
    )
    return [None] * len(values)


class _End(NamedTuple):
    numbers: list[int]
    sources: Collection[str]  # the states from which they may end
    state: str
    outcome: bytes
    now: float


async def _end(db: Transaction, ends: list[_End]) -> list[bool]:
    numbers = [number for end in ends for number in end.numbers]
    states = dict(map(tuple, await db.fetch("SELECT number, state FROM jobs WHERE number IN ?", numbers)))
    changes = []
    for end in ends:
        if ending := [number for number in end.numbers if states.get(number) in end.sources]:
            states.update(dict.fromkeys(ending, end.state))
            changes.append((end, ending))
    # First, since the running total takes a job's size as it ends.
    await db.fetch_each("UPDATE payloads SET data = ? WHERE job IN ?", [(e.outcome, n) for e, n in changes])
    await db.fetch_each(_MARK_ENDED, [(end.state, end.now, ending) for end, ending in changes])
    return [all(states.get(number) == end.state for number in end.numbers) for end in ends]


class _Output(NamedTuple):
    job: int
    stream: str
    seen: int
    data: bytes


async def _add_output(db: Transaction, outputs: list[_Output]) -> list[None]:
    query = "SELECT number, log_bytes FROM jobs WHERE number IN ?"
    sizes = dict(map(tuple, await db.fetch(query, [output.job for output in outputs])))
    seen = {
        (row[0], row[1]): row[2] for row in await db.fetch_each(_LAST_SEEN, [each[:2] for each in outputs])
    }
    new = []
    for output in outputs:  # its job may have been cancelled, and already forgotten
        if output.job in sizes and output.seen > seen.get(output[:2], -1):
            seen[output[:2]] = output.seen
            sizes[output.job] += len(output.data)
            new.append(output)
    await db.fetch_each(_ADD_OUTPUT, new)
    for job in sizes:
        while sizes[job] > LOG_LIMIT:
            query = "SELECT number, length(data) FROM output WHERE job = ? ORDER BY number LIMIT 32"
            oldest = up_to(sizes[job] - LOG_LIMIT, await db.fetch(query, job))
            await db.fetch("DELETE FROM output WHERE job = ? AND number <= ?", job, oldest[-1][0])
            sizes[job] -= sum(length for _, length in oldest)
    await db.fetch_each(
        "UPDATE jobs SET log_bytes = ? WHERE number = ?", [(s, job) for job, s in sizes.items()]
    )
    return [None] * len(outputs)


async def _forget_some(db: Transaction, before: float) -> bool:
    """Expired jobs, or else the earliest to end in whichever namespace holds most, if all hold too much.

    So a busy namespace costs no other. Says whether there may be more to do.
    """
    if not await db.try_lock(FORGETTING_JOBS):
        return False
    earliest = f"SELECT number, bytes FROM sizes WHERE {{}} ORDER BY ended LIMIT {_AT_A_TIME}"
    if not (rows := await db.fetch(earliest.format("ended < ?"), before)):
        kept = await db.fetch("SELECT namespace, bytes FROM kept ORDER BY bytes DESC")
        if sum(size for _, size in kept) <= KEPT_BYTES:
            return False
        rows = await db.fetch(earliest.format("+namespace = ?"), kept[0][0])
    await db.fetch("DELETE FROM jobs WHERE number IN ?", [row[0] for row in up_to(KEPT_BYTES // 100, rows)])
    return bool(rows)


async def _page(db: Transaction, namespace: str, before: int) -> tuple[list[SavedJob], int | None]:
    sizes = await db.fetch(
        "SELECT number, log_bytes + (SELECT length(data) FROM payloads WHERE job = number) FROM jobs "
        "WHERE +namespace = ? AND number < ? ORDER BY number DESC LIMIT ?",
        *(namespace, before, _PAGE_JOBS),
    )
    if not (numbers := [row[0] for row in up_to(_PAGE_BYTES, sizes)]):
        return [], None
    # In one statement, since its state says whether a payload is a job's arguments or its outcome.
    query = "SELECT * FROM jobs JOIN payloads ON job = number WHERE number IN ? ORDER BY number DESC"
    rows, output = await db.fetch(query, numbers), defaultdict(list)
    for job, data in await db.fetch("SELECT job, data FROM output WHERE job IN ? ORDER BY +number", numbers):
        output[job].append(data)
    if not rows:  # forgotten meanwhile, and an empty page would be taken for the last
        return await _page(db, namespace, numbers[-1])
    return [_saved(_job(row), row["data"], output[row["number"]]) for row in rows], numbers[-1]


def _saved(job: StoredJob, payload: bytes, output: list[bytes]) -> SavedJob:
    same = ("id", "service", "method", "state", "created", "started", "ended", "attempts")
    fields = {name: getattr(job, name) for name in same}
    return SavedJob(settings=asdict(job.settings), payload=payload, output=tuple(output), **fields)


async def _insert_ended(
    db: Transaction, namespace: str, jobs: Collection[SavedJob], doubt: bytes, now: float
) -> None:
    # Below every other, so that they are listed as older. The clock keeps a forgotten number from returning.
    ((lowest,),) = await db.fetch("SELECT coalesce(min(number), 0) FROM jobs")
    number = min(lowest, -int(now * 1e6))
    rows, payloads, ends, output = [], [], [], list[_Output]()
    for job in jobs:
        number -= 1
        state, outcome, key = (
            ("failed", doubt, IN_DOUBT) if job.ended is None else (job.state, job.payload, None)
        )
        names = namespace, job.id, job.service, job.method, json.dumps(job.settings)
        rows.append((number, *names, job.created, job.started, job.attempts, key, sum(map(len, job.output))))
        payloads.append((number, outcome))
        output += [_Output(number, "", 0, data) for data in job.output]
        ends.append((state, now if job.ended is None else min(job.ended, now), [number]))
    await db.fetch_each(
        "INSERT INTO jobs (number, namespace, id, service, method, settings, created, due, started, "
        "attempts, key, log_bytes) VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?)",
        rows,
    )
    await db.fetch_each(_ADD_PAYLOAD, payloads)
    await db.fetch_each(_ADD_OUTPUT, output)
    await db.fetch_each(_MARK_ENDED, ends)  # as any other job ends, which keeps the counts and sizes right
