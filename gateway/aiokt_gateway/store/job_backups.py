"""Reading jobs out for a backup, and putting them back."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.schema.backup import SavedJob
from aiokt_gateway.store.database import Transaction, up_to
from aiokt_gateway.store.job_tables import ADD_OUTPUT, ADD_PAYLOAD, KEPT_FOR, MARK_ENDED, JobOutput, by_id
from aiokt_gateway.store.stored_job import COLUMNS, JobSettings, StoredJob, parse_job

IN_DOUBT = "in doubt"  # the key of a job that a restore has ended, not knowing whether it ran
_PAGE_JOBS, _PAGE_BYTES = 500, 1024**2


async def page(db: Transaction, namespace: str, before: int) -> tuple[list[SavedJob], int | None]:
    sizes = await db.fetch(
        "SELECT number, log_bytes + (SELECT length(data) FROM payloads WHERE job = number) "
        "+ coalesce((SELECT length(data) FROM arguments WHERE job = number), 0) FROM jobs "
        "WHERE +namespace = ? AND number < ? ORDER BY number DESC LIMIT ?",
        *(namespace, before, _PAGE_JOBS),
    )
    if not (numbers := [row[0] for row in up_to(_PAGE_BYTES, sizes)]):
        return [], None
    # In one statement, since its state says whether a payload is a job's arguments or its outcome.
    query = (
        f"SELECT {COLUMNS}, data, (SELECT data FROM arguments WHERE job = number) AS arguments "
        "FROM jobs JOIN payloads ON job = number WHERE number IN ? ORDER BY number DESC"
    )
    rows, output = await db.fetch(query, numbers), defaultdict(list)
    for job, data in await db.fetch("SELECT job, data FROM output WHERE job IN ? ORDER BY +number", numbers):
        output[job].append(data)
    if not rows:  # forgotten meanwhile, and an empty page would be taken for the last
        return await page(db, namespace, numbers[-1])
    return [_saved(parse_job(row), row["data"], row["arguments"], output[row[0]]) for row in rows], numbers[
        -1
    ]


def _saved(job: StoredJob, payload: bytes, arguments: bytes | None, output: list[bytes]) -> SavedJob:
    same = ("id", "service", "method", "state", "created", "started", "ended", "attempts", "fingerprint")
    fields = {name: getattr(job, name) for name in same}
    settings = dataclass_codec.dump(job.settings)
    return SavedJob(settings=settings, payload=payload, arguments=arguments, output=tuple(output), **fields)


async def restore(
    db: Transaction, namespace: str, jobs: Sequence[SavedJob], doubt: bytes, dry_run: bool, now: float
) -> list[str]:
    known = await by_id(db, [(namespace, job.id) for job in jobs])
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
    rows, payloads, arguments, ends, output = [], [], [], [], list[JobOutput]()
    for job in jobs:
        number -= 1
        state, outcome, key = (
            ("failed", doubt, IN_DOUBT) if job.ended is None else (job.state, job.payload, None)
        )
        names = (
            namespace,
            job.id,
            job.service,
            job.method,
            job.fingerprint,
            *JobSettings(**job.settings).columns(),
        )
        rows.append((number, *names, job.created, job.started, job.attempts, key, sum(map(len, job.output))))
        payloads.append((number, outcome))
        if (kept := job.payload if job.ended is None else job.arguments) is not None:
            arguments.append((number, kept))
        output += [JobOutput(number, "", 0, data) for data in job.output]
        ends.append((state, now if job.ended is None else min(job.ended, now), [number]))
    await db.fetch_each(
        "INSERT INTO jobs (number, namespace, id, service, method, fingerprint, settings, extras, created, "
        "due, started, attempts, key, log_bytes) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?)",
        rows,
    )
    await db.fetch_each(ADD_PAYLOAD, payloads)
    await db.fetch_each("INSERT INTO arguments (job, data) VALUES (?, ?)", arguments)
    await db.fetch_each(ADD_OUTPUT, output)
    await db.fetch_each(MARK_ENDED, ends)  # as any other job ends, which keeps the counts and sizes right
