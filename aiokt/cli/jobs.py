"""`kt jobs`: the calls that were spawned, and what came of them."""

from typing import Annotated

import typer

from aiokt.cli import output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, OptionalService, add_command, add_group

Id = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
_FIELDS = ("id", "service", "method", "state", "created", "started", "ended", "attempts")


def register(app: typer.Typer) -> None:
    group = add_group(app, "jobs", "Look after spawned jobs.", "kt jobs list")
    add_command(group, "list", list_jobs, "kt jobs list", "kt jobs list train --limit 10 --json")
    add_command(group, "logs", logs, "kt jobs logs nightly-42 --follow")
    add_command(group, "result", result, "kt jobs result nightly-42 --timeout 60")
    add_command(group, "cancel", cancel, "kt jobs cancel nightly-42")


async def list_jobs(
    name: OptionalService = None,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 100,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List jobs, the newest first."""
    jobs = await client().jobs(name, limit=limit)
    if as_json:
        output.print_json([{field: getattr(job, field) for field in _FIELDS} for job in jobs])
    else:
        output.print_table(
            ("id", "service", "method", "state", "attempts", "age"),
            [(j.id, j.service, j.method, j.state, j.attempts, output.age(j.created)) for j in jobs],
        )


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
