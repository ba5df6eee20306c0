"""Jobs in a database, and how they keep within their limits.

Work that takes a list does for all its items what it would for each in turn, in a few statements.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from aiokt.wire.errors import JobNotFound, LimitExceeded
from aiokt.wire.schema.backup import SavedJob
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import (
    FORGETTING_JOBS,
    Row,
    Transaction,
    up_to,
)

QUEUE_LIMIT = 100_000  # unfinished jobs of one service
LOG_LIMIT = 4 * 1024**2  # a job's latest output
KEPT_FOR = 7 * 24 * 3600.0
KEPT_BYTES = 2 * 1024**3  # of all ended jobs together; a fifth of the default volume
AT_A_TIME = 2000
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


OF_SERVICE = "namespace = ? AND service = ?"
QUEUED = f"state = 'queued' AND {OF_SERVICE}"
RUNNING = f"state = 'running' AND {OF_SERVICE}"
LAST_SEEN = "SELECT job, stream, seen FROM output WHERE job = ? AND stream = ? ORDER BY number DESC LIMIT 1"
_SMALL_PAYLOAD = "CASE WHEN length(data) <= 65536 THEN data END"
_ADD_PAYLOAD = "INSERT INTO payloads (job, data) VALUES (?, ?)"
_ADD_OUTPUT = "INSERT INTO output (job, stream, seen, data) VALUES (?, ?, ?, ?)"
_MARK_ENDED = "UPDATE jobs SET state = ?, ended = ? WHERE number IN ?"


async def fetch(db: Transaction, queries: list[tuple[Any, ...]]) -> list[Sequence[Row]]:
    return [await db.fetch(*query) for query in queries]


async def select(db: Transaction, where: str, *values: object) -> list[StoredJob]:
    return [_job(row) for row in await db.fetch(f"SELECT * FROM jobs WHERE {where}", *values)]


async def _by_id(db: Transaction, ids: Sequence[tuple[str, str]]) -> dict[tuple[str, str], StoredJob]:
    rows = await db.fetch_each("SELECT * FROM jobs WHERE namespace = ? AND id = ?", ids)
    return {(job.namespace, job.id): job for job in map(_job, rows)}


def _job(row: Row) -> StoredJob:
    fields = {name: row[name] for name in StoredJob.__dataclass_fields__}
    fields["settings"] = JobSettings(**json.loads(row["settings"]))
    fields["holders"] = json.loads(row["holders"] or "{}")
    return StoredJob(**fields)


async def get(db: Transaction, ids: list[tuple[str, str]]) -> list[StoredJob | Exception]:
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


async def outcome(db: Transaction, jobs: list[StoredJob]) -> list[bytes | Exception]:
    query = f"SELECT job, {_SMALL_PAYLOAD} FROM payloads WHERE job IN ?"
    found = await _payloads(db, await db.fetch(query, [job.number for job in jobs]))
    return [found[job.number] if job.number in found else _not_found(job.namespace, job.id) for job in jobs]


def _not_found(namespace: str, id: str) -> JobNotFound:
    return JobNotFound(
        f"the namespace {namespace} has no job {id!r:.100}. Jobs are kept for seven days after they end, "
        f"or until later ones fill {KEPT_BYTES >> 30} GiB; `kt jobs list` shows them"
    )


class NewJob(NamedTuple):
    key: ServiceKey
    id: str
    method: str
    settings: JobSettings
    arguments: bytes
    now: float


async def add(db: Transaction, jobs: list[NewJob]) -> list[StoredJob | Exception]:
    ids = [(job.key.namespace, job.id) for job in jobs]
    known = await _by_id(db, ids)
    # None is due before one that came earlier, even if an earlier owner's clock was ahead of ours.
    queues = await db.fetch_each(
        f"SELECT namespace, service, unfinished, (SELECT due FROM jobs WHERE {QUEUED} AND attempts = 0 "
        f"AND due < ? ORDER BY due DESC LIMIT 1) FROM queues WHERE {OF_SERVICE}",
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


class JobStart(NamedTuple):
    job: StoredJob
    key: str
    holders: dict[str, str]
    now: float


async def start(db: Transaction, starts: list[JobStart]) -> list[bytes | None]:
    await db.fetch_each(
        "UPDATE jobs SET state = 'running', started = ?, attempts = attempts + 1, key = ?, holders = ? "
        "WHERE number = ? AND +state = 'queued' AND attempts = ?",
        [(now, key, json.dumps(holders), job.number, job.attempts) for job, key, holders, now in starts],
    )
    rows = await db.fetch(
        f"SELECT number, {_SMALL_PAYLOAD}, key FROM jobs JOIN payloads ON job = number "
        "WHERE number IN ? AND +state = 'running'",
        [each.job.number for each in starts],
    )
    keys, arguments = {number: key for number, _, key in rows}, await _payloads(db, rows)
    return [arguments[job.number] if keys.get(job.number) == key else None for job, key, *_ in starts]


async def requeue(db: Transaction, values: list[tuple[Any, ...]]) -> list[None]:
    await db.fetch_each(
        "UPDATE jobs SET state = 'queued', started = NULL, due = CASE WHEN due > ? THEN due ELSE ? END, "
        "attempts = attempts - ?, settings = ? WHERE number = ? AND +state = 'running' AND key = ?",
        values,
    )
    return [None] * len(values)


class JobEnd(NamedTuple):
    numbers: list[int]
    sources: Collection[str]  # the states from which they may end
    state: str
    outcome: bytes
    now: float


async def end(db: Transaction, ends: list[JobEnd]) -> list[bool]:
    numbers = [number for each in ends for number in each.numbers]
    states = dict(map(tuple, await db.fetch("SELECT number, state FROM jobs WHERE number IN ?", numbers)))
    changes = []
    for each in ends:
        if ending := [number for number in each.numbers if states.get(number) in each.sources]:
            states.update(dict.fromkeys(ending, each.state))
            changes.append((each, ending))
    # First, since the running total takes a job's size as it ends.
    await db.fetch_each("UPDATE payloads SET data = ? WHERE job IN ?", [(e.outcome, n) for e, n in changes])
    await db.fetch_each(_MARK_ENDED, [(each.state, each.now, ending) for each, ending in changes])
    return [all(states.get(number) == each.state for number in each.numbers) for each in ends]


class JobOutput(NamedTuple):
    job: int
    stream: str
    seen: int
    data: bytes


async def add_output(db: Transaction, outputs: list[JobOutput]) -> list[None]:
    query = "SELECT number, log_bytes FROM jobs WHERE number IN ?"
    sizes = dict(map(tuple, await db.fetch(query, [output.job for output in outputs])))
    seen = {
        (row[0], row[1]): row[2] for row in await db.fetch_each(LAST_SEEN, [each[:2] for each in outputs])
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


async def forget_some(db: Transaction, before: float) -> bool:
    """Expired jobs, or else the earliest to end in whichever namespace holds most, if all hold too much.

    So a busy namespace costs no other. Says whether there may be more to do.
    """
    if not await db.try_lock(FORGETTING_JOBS):
        return False
    earliest = f"SELECT number, bytes FROM sizes WHERE {{}} ORDER BY ended LIMIT {AT_A_TIME}"
    if not (rows := await db.fetch(earliest.format("ended < ?"), before)):
        kept = await db.fetch("SELECT namespace, bytes FROM kept ORDER BY bytes DESC")
        if sum(size for _, size in kept) <= KEPT_BYTES:
            return False
        rows = await db.fetch(earliest.format("+namespace = ?"), kept[0][0])
    await db.fetch("DELETE FROM jobs WHERE number IN ?", [row[0] for row in up_to(KEPT_BYTES // 100, rows)])
    return bool(rows)


async def page(db: Transaction, namespace: str, before: int) -> tuple[list[SavedJob], int | None]:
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
        return await page(db, namespace, numbers[-1])
    return [_saved(_job(row), row["data"], output[row["number"]]) for row in rows], numbers[-1]


def _saved(job: StoredJob, payload: bytes, output: list[bytes]) -> SavedJob:
    same = ("id", "service", "method", "state", "created", "started", "ended", "attempts")
    fields = {name: getattr(job, name) for name in same}
    return SavedJob(settings=asdict(job.settings), payload=payload, output=tuple(output), **fields)


async def restore(
    db: Transaction, namespace: str, jobs: Sequence[SavedJob], doubt: bytes, dry_run: bool, now: float
) -> list[str]:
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


async def _insert_ended(
    db: Transaction, namespace: str, jobs: Collection[SavedJob], doubt: bytes, now: float
) -> None:
    # Below every other, so that they are listed as older. The clock keeps a forgotten number from returning.
    ((lowest,),) = await db.fetch("SELECT coalesce(min(number), 0) FROM jobs")
    number = min(lowest, -int(now * 1e6))
    rows, payloads, ends, output = [], [], [], list[JobOutput]()
    for job in jobs:
        number -= 1
        state, outcome, key = (
            ("failed", doubt, IN_DOUBT) if job.ended is None else (job.state, job.payload, None)
        )
        names = namespace, job.id, job.service, job.method, json.dumps(job.settings)
        rows.append((number, *names, job.created, job.started, job.attempts, key, sum(map(len, job.output))))
        payloads.append((number, outcome))
        output += [JobOutput(number, "", 0, data) for data in job.output]
        ends.append((state, now if job.ended is None else min(job.ended, now), [number]))
    await db.fetch_each(
        "INSERT INTO jobs (number, namespace, id, service, method, settings, created, due, started, "
        "attempts, key, log_bytes) VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?)",
        rows,
    )
    await db.fetch_each(_ADD_PAYLOAD, payloads)
    await db.fetch_each(_ADD_OUTPUT, output)
    await db.fetch_each(_MARK_ENDED, ends)  # as any other job ends, which keeps the counts and sizes right
