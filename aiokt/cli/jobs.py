"""`kt jobs`: the calls that were spawned, and what came of them."""

import contextlib
from typing import Annotated, Literal, get_args

import typer

from aiokt.cli import output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, OptionalService, add_command, add_group
from aiokt.wire.errors import ProtocolError

Id = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="The jobs' ids.")]
State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
_FIELDS = ("id", "service", "method", "state", "created", "due", "started", "ended", "attempts")


def register(app: typer.Typer) -> None:
    group = add_group(app, "jobs", "Look after spawned jobs.", "kt jobs list")
    add_command(group, "list", list_jobs, "kt jobs list", "kt jobs list train --state failed --json")
    add_command(group, "logs", logs, "kt jobs logs nightly-42 --follow")
    add_command(group, "result", result, "kt jobs result nightly-42 --timeout 60")
    add_command(group, "cancel", cancel, "kt jobs cancel nightly-42")
    add_command(group, "retry", retry, "kt jobs retry nightly-42")
    add_command(group, "delete", delete, "kt jobs delete nightly-42 nightly-43")


async def list_jobs(
    name: OptionalService = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 100,
    state: Annotated[
        State | None, typer.Option(case_sensitive=False, help="Only those in this state.")
    ] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List jobs, the newest first, and count those in each state."""
    jobs = await client().jobs(name, limit=limit, state=state)
    if as_json:
        output.print_json([{field: getattr(job, field) for field in _FIELDS} for job in jobs])
    else:
        output.print_table(
            ("id", "service", "method", "state", "attempts", "age", "due"),
            [
                (
                    j.id,
                    j.service,
                    j.method,
                    j.state,
                    j.attempts,
                    output.age(j.created),
                    j.due and output.until(j.due),
                )
                for j in jobs
            ],
        )
        with contextlib.suppress(ProtocolError):  # an earlier gateway does not count
            totals = await client()._job_totals(name)
            counts = ", ".join(f"{totals[each]:,} {each}" for each in get_args(State) if each in totals)
            output.note(f"{output.count(sum(totals.values()), 'job')} in all{': ' * bool(counts)}{counts}")


async def logs(
    job_id: Id,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until the job ends.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Print what a job has printed."""
    async for line in (await client().job(job_id)).logs(follow=follow):
        if as_json:
            output.print_json(line, one_line=True)
        else:
            output.say(line.text if line.rank is None else f"[rank {line.rank}] {line.text}")


async def result(
    job_id: Id,
    timeout: Annotated[float | None, typer.Option(min=0, help="Give up after this many seconds.")] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Wait for a job, and print its result or its error."""
    job = await client().job(job_id)
    output.print_result(await job.result(timeout), as_json)


async def cancel(
    job_id: Id,
    force: Annotated[
        bool, typer.Option("--force", help="Replace its worker if that goes on running it.")
    ] = False,
    namespace: Namespace = None,
) -> None:
    """Cancel a job that is queued or running."""
    job = await client().job(job_id)
    await job.cancel(force=force)
    state = await job.status()
    output.say(f"Cancelled the job {job_id}" if state == "cancelled" else f"The job had already {state}")


async def retry(job_ids: Ids, namespace: Namespace = None) -> None:
    """Queue jobs that failed or were cancelled again."""
    for job in [await client().job(job_id) for job_id in job_ids]:
        state = job.state
        await job.retry()
        output.say(
            f"The job {job.id} is still {state}"
            if state in ("queued", "running")
            else f"Queued the job {job.id} again"
        )


async def delete(job_ids: Ids, namespace: Namespace = None) -> None:
    """Forget jobs and free their ids. Those that have not ended are cancelled."""
    for job in [await client().job(job_id) for job_id in job_ids]:
        await job.delete()
        output.say(f"Deleted the job {job.id}")
