"""Jobs in a database, and how they keep within their limits.

Work that takes a list does for all its items what it would for each in turn, in a few statements.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from aiokt.wire.errors import JobNotFound, LimitExceeded
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.store.database import FORGETTING_JOBS, Row, Transaction, up_to
from aiokt_gateway.store.stored_job import COLUMNS, JobSettings, StoredJob, parse_job, parse_settings

QUEUE_LIMIT = 100_000  # unfinished jobs of one service
LOG_LIMIT = 4 * 1024**2  # a job's latest output
KEPT_FOR = 7 * 24 * 3600.0
KEPT_BYTES = 2 * 1024**3  # of all ended jobs together; a fifth of the default volume
AT_A_TIME = 2000

OF_SERVICE = "namespace = ? AND service = ?"
READY = f"state = 'queued' AND delayed = 0 AND {OF_SERVICE}"
DELAYED = f"state = 'queued' AND delayed = 1 AND {OF_SERVICE}"
RUNNING = f"state = 'running' AND {OF_SERVICE}"
LAST_SEEN = "SELECT job, stream, seen FROM output WHERE job = ? AND stream = ? ORDER BY number DESC LIMIT 1"
_SMALL_PAYLOAD = "CASE WHEN length(data) <= 65536 THEN data END"
ADD_PAYLOAD = "INSERT INTO payloads (job, data) VALUES (?, ?)"
ADD_OUTPUT = "INSERT INTO output (job, stream, seen, data) VALUES (?, ?, ?, ?)"
MARK_ENDED = "UPDATE jobs SET state = ?, ended = ? WHERE number IN ?"


async def fetch(db: Transaction, queries: list[tuple[Any, ...]]) -> list[Sequence[Row]]:
    return [await db.fetch(*query) for query in queries]


async def select(db: Transaction, where: str, *values: object) -> list[StoredJob]:
    return [parse_job(row) for row in await db.fetch(f"SELECT {COLUMNS} FROM jobs WHERE {where}", *values)]


async def by_id(db: Transaction, ids: Sequence[tuple[str, str]]) -> dict[tuple[str, str], StoredJob]:
    rows = await db.fetch_each(f"SELECT {COLUMNS} FROM jobs WHERE namespace = ? AND id = ?", ids)
    return {(job.namespace, job.id): job for job in map(parse_job, rows)}


async def get(db: Transaction, ids: list[tuple[str, str]]) -> list[StoredJob | Exception]:
    found = await by_id(db, ids)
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


class Ending(NamedTuple):
    state: str
    codec: str
    outcome: bytes | None  # unless it is large


async def endings(
    db: Transaction, namespace: str, ids: Collection[str], small: int
) -> dict[str, Ending | JobNotFound]:
    """Of those that have ended, or that there are not."""
    rows = await db.fetch_each(
        "SELECT id, ended, state, settings, CASE WHEN ended IS NOT NULL THEN "
        f"(SELECT data FROM payloads WHERE job = number AND length(data) <= {small:d}) END "
        "FROM jobs WHERE namespace = ? AND id = ?",
        [(namespace, id) for id in ids],
    )
    found: dict[str, Ending | JobNotFound] = {
        id: Ending(state, parse_settings(settings, None).options.get("codec", "msgpack"), outcome)
        for id, ended, state, settings, outcome in rows
        if ended is not None
    }
    return found | {id: _not_found(namespace, id) for id in set(ids).difference(row[0] for row in rows)}


def _not_found(namespace: str, id: str) -> JobNotFound:
    return JobNotFound(
        f"the namespace {namespace} has no job {id!r:.100}. Jobs are kept for seven days after they end, "
        f"or until later ones fill {KEPT_BYTES >> 30} GiB or they are deleted; `kt jobs list` shows them"
    )


class NewJob(NamedTuple):
    key: ServiceKey
    id: str
    method: str
    settings: JobSettings
    arguments: bytes
    now: float
    fingerprint: str | None = None


async def add(db: Transaction, jobs: list[NewJob]) -> list[StoredJob | Exception]:
    known = await by_id(db, [(job.key.namespace, job.id) for job in jobs])
    counts = f"SELECT namespace, service, unfinished FROM queues WHERE {OF_SERVICE}"
    unfinished = {row[:2]: row[2] for row in await db.fetch_each(counts, list({job.key for job in jobs}))}
    new, by_service = set(), defaultdict[ServiceKey, list[NewJob]](list)
    for job in jobs:
        name, taken = (job.key.namespace, job.id), by_service[job.key]
        if name not in known and name not in new and unfinished.get(job.key, 0) + len(taken) < QUEUE_LIMIT:
            new.add(name)
            taken.append(job)
    for key, taken in by_service.items():
        known |= {(job.namespace, job.id): job for job in await _insert(db, key, taken)} if taken else {}
    return [known.get((job.key.namespace, job.id)) or _queue_is_full(job.key) for job in jobs]


def _queue_is_full(key: ServiceKey) -> LimitExceeded:
    return LimitExceeded(f"{key.name} has {QUEUE_LIMIT:,} unfinished jobs; wait for some to end")


async def _insert(db: Transaction, key: ServiceKey, jobs: list[NewJob]) -> list[StoredJob]:
    # None is due before one that came earlier, whatever a clock has said since.
    last_due = dict.fromkeys((job.settings.priority for job in jobs), 0.0)
    last = f"SELECT priority, due FROM jobs WHERE {READY} AND priority = ? ORDER BY due DESC LIMIT 1"
    last_due.update(map(tuple, await db.fetch_each(last, [(*key, priority) for priority in last_due])))
    rows, added, previous = [], [], None
    for _, id, method, settings, _, now, fingerprint in jobs:
        if settings is not previous:
            previous, columns, priority, delay = (
                settings,
                settings.columns(),
                settings.priority,
                settings.delay,
            )
        if delay:
            due = now + delay
        else:
            due = last_due[priority] = max(last_due[priority], now)
        deadline = None if settings.timeout is None else now + delay + settings.timeout
        rows.append((*key, id, method, *columns, fingerprint, priority, int(delay > 0), now, due, deadline))
        added.append((id, key.name, method, now, deadline, due if delay else None, fingerprint, settings))
    await db.fetch_each(
        "INSERT INTO jobs (namespace, service, id, method, settings, extras, fingerprint, priority, delayed, "
        "created, due, deadline) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        rows,
    )
    newest = f"SELECT number FROM jobs WHERE {OF_SERVICE} ORDER BY number DESC LIMIT ?"
    numbers = [row[0] for row in reversed(await db.fetch(newest, *key, len(jobs)))]
    await db.fetch_each(ADD_PAYLOAD, [(n, job.arguments) for n, job in zip(numbers, jobs, strict=True)])
    return [StoredJob(n, key.namespace, *fields, {}) for n, fields in zip(numbers, added, strict=True)]


class Upcoming(NamedTuple):
    jobs: list[StoredJob]
    load: int  # how many of the service's are running, or wait only for their turn
    next_due: float | None  # of the others


async def upcoming(
    db: Transaction, key: ServiceKey, rooms: Sequence[tuple[int, int]], taken: list[int]
) -> Upcoming:
    """Each of `rooms` is a priority, and how many jobs may be given if all of them are above it."""
    queue = await db.fetch(f"SELECT unfinished FROM queues WHERE {OF_SERVICE}", *key)
    if not (queue and queue[0][0]):
        return Upcoming([], 0, None)
    ((delayed, next_due),) = await db.fetch(f"SELECT count(*), min(due) FROM jobs WHERE {DELAYED}", *key)
    where = f"{READY} AND priority > ? AND NOT (number IN ?) ORDER BY priority DESC, due, number LIMIT ?"
    jobs: list[StoredJob] = []
    for priority, room in rooms:
        if room > len(jobs):
            jobs = await select(db, where, *key, priority, taken, room)
    return Upcoming(jobs, queue[0][0] - delayed, next_due)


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


class JobRequeue(NamedTuple):
    due: float | None  # None if it keeps its turn
    delayed: int
    unstarted: int
    excused: int
    number: int
    key: str


async def requeue(db: Transaction, values: list[JobRequeue]) -> list[None]:
    await db.fetch_each(
        "UPDATE jobs SET state = 'queued', started = NULL, due = coalesce(?, due), delayed = ?, "
        "attempts = attempts - ?, excused = excused + ? WHERE number = ? AND +state = 'running' AND key = ?",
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
    outcomes, by_state = [], defaultdict[str, list[int]](list)
    for each in ends:
        for number in each.numbers:
            if states.get(number) in each.sources:
                states[number] = each.state
                outcomes.append((each.outcome, number))
                by_state[each.state].append(number)
    # In this order, since the running total takes a job's size as it ends.
    if unsuccessful := [n for state, ending in by_state.items() if state != "succeeded" for n in ending]:
        await db.fetch("INSERT INTO arguments SELECT job, data FROM payloads WHERE job IN ?", unsuccessful)
    await db.fetch_each("UPDATE payloads SET data = ? WHERE job = ?", outcomes)
    await db.fetch_each(MARK_ENDED, [(state, ends[-1].now, ending) for state, ending in by_state.items()])
    return [all(states.get(number) == each.state for number in each.numbers) for each in ends]


async def retry(db: Transaction, job: StoredJob, now: float) -> StoredJob | Exception:
    """A new job takes the id. Its number is new too, so nothing of an earlier attempt can reach it."""
    name = job.namespace, job.id
    if (current := (await by_id(db, [name])).get(name)) is None or current.number != job.number:
        return current or _not_found(*name)
    if not (arguments := await db.fetch("SELECT data FROM arguments WHERE job = ?", job.number)):
        return ValueError(
            f"the job {job.id} ended under an earlier release, which did not keep its arguments; "
            "delete it, and spawn it again"
        )
    queue = await db.fetch(f"SELECT unfinished FROM queues WHERE {OF_SERVICE}", *job.service_key)
    if queue and queue[0][0] >= QUEUE_LIMIT:
        return _queue_is_full(job.service_key)
    await db.fetch("DELETE FROM jobs WHERE number = ?", job.number)
    settings = replace(job.settings, delay=0.0)
    again = NewJob(job.service_key, job.id, job.method, settings, arguments[0][0], now, job.fingerprint)
    return (await _insert(db, job.service_key, [again]))[0]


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
    await db.fetch_each(ADD_OUTPUT, new)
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
