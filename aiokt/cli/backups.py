"""`kt backup` and `kt restore`."""

import itertools
import signal
from pathlib import Path
from typing import Annotated

import typer

from aiokt.cli import exits, output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, add_command

File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup, a ZIP archive.")]

_JOB_STATES = {
    "restored": "restored",
    "queued": "queued again",
    "in doubt": "marked as failed: unfinished in the backup, so perhaps run since. See --rerun-jobs",
    "kept": "there already",
    "expired": "left out, since jobs are kept for seven days",
}


def register(app: typer.Typer) -> None:
    add_command(app, "backup", backup, "kt backup ml.zip -n ml", "kt backup --secrets all.zip")
    add_command(app, "restore", restore, "kt restore ml.zip -n ml", "kt restore all.zip --service embed")


def backup(
    file: File,
    secrets: Annotated[bool, typer.Option("--secrets", help="Add the secrets' values, unencrypted.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Save a namespace's services, their code, and its jobs to a file.

    It holds no batches, keys, volumes, services' logs or tokens.
    """
    from aiokt._backup.taking import take_backup

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it removes what it has half written
    file = file.expanduser()
    report = take_backup(client(), file, secrets=secrets)
    if as_json:
        output.print_json(report)
    else:
        held = [output.count(len(report.services), "service"), output.count(report.jobs, "job")]
        held += [output.count(len(report.secrets), "secret")] * secrets
        output.say(
            f"Saved {', '.join(held)} of {report.namespace} to {file} ({output.size(file.stat().st_size)})."
        )
    if report.needs_secrets:
        hint = "" if secrets else " --secrets adds them."
        output.note(f"Its services also need these secrets: {', '.join(report.needs_secrets)}.{hint}")
    if report.needs_volumes:
        output.note(
            f"Its services also need these volumes, which no backup holds: {', '.join(report.needs_volumes)}."
        )
    if report.omits_keys:
        output.warn(
            f"{report.namespace} has keys, which no backup holds. `kt ls` lists them; `kt get` saves one"
        )
    if report.incomplete:
        output.warn(
            f"the gateway has lost files of {', '.join(report.incomplete)}: deploy again, and back up again"
        )
        raise typer.Exit(exits.FAILED)


def restore(
    file: File,
    services: Annotated[
        list[str] | None,
        typer.Option("--service", metavar="NAME", help="Only this service and its jobs. Can be repeated."),
    ] = None,
    rerun_jobs: Annotated[
        bool, typer.Option("--rerun-jobs", help="Queue the jobs that had not ended. Some may run twice.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what is missing, and change nothing.")
    ] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Bring back what a backup has and the namespace lacks.

    Nothing that exists is replaced, so it is safe to repeat.
    """
    from aiokt._backup.archive import reading
    from aiokt._backup.restoring import Restorer

    target, results = client(), []
    with reading(file.expanduser()) as saved:
        origin = saved.index.namespace
        if origin != target.namespace and namespace is None:
            raise ValueError(
                f"{file} is a backup of the namespace {origin}, and yours is {target.namespace}; "
                f"say where it goes, with -n {origin} or -n {target.namespace}"
            )
        restorer = Restorer(target, saved, services or (), dry_run=dry_run)
        output.note(f"A backup of {origin}, taken {output.age(saved.index.created)} ago.")
        for result in itertools.chain(restorer.secrets(), restorer.services()):
            results.append(result)
            if not as_json:
                line = f"{result.state:10}{result.kind} {result.name}" + f": {result.detail}" * bool(
                    result.detail
                )
                output.say(line, "red" if result.state == "failed" else "")
        jobs = restorer.jobs(rerun=rerun_jobs)
    if as_json:
        output.print_json({"results": results, "jobs": {state: jobs[state] for state in _JOB_STATES}})
    else:
        for state in filter(jobs.get, _JOB_STATES):
            output.say(f"{output.count(jobs[state], 'job')}: {_JOB_STATES[state]}")
    if dry_run:
        output.note("That is what a restore would try. Nothing was changed.")
    elif any((result.kind, result.state) == ("service", "restored") for result in results):
        output.note("Pods are starting: `kt list` shows when they are ready.")
    if any(result.state == "failed" for result in results):
        output.note("Mend what failed, and run this again.")
        raise typer.Exit(exits.FAILED)
