"""`kt schedules`: jobs that are spawned at set times."""

from typing import Annotated, Literal

import typer

from aiokt.cli import output
from aiokt.cli.call import Args, Kwargs, Target, Words, arguments_of, callable_named
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, OptionalService, add_command, add_group

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]


def register(app: typer.Typer) -> None:
    group = add_group(app, "schedules", "Run jobs at set times.", "kt schedules list")
    add_command(group, "list", list_schedules, "kt schedules list", "kt schedules list report --json")
    add_command(
        group, "add", add, 'kt schedules add nightly report --cron "0 3 * * *" --timezone Europe/Paris'
    )
    add_command(group, "delete", delete, "kt schedules delete nightly")


async def list_schedules(
    name: OptionalService = None, namespace: Namespace = None, as_json: Json = False
) -> None:
    """List schedules, with their next runs."""
    schedules = await client().schedules(name)
    if as_json:
        output.print_json(schedules)
        return
    output.print_table(
        ("name", "target", "cron", "timezone", "next", "skipped", "last job"),
        [
            (
                *(each.name, f"{each.service}.{each.method}".removesuffix("."), each.cron, each.timezone),
                f"{each.next_runs[0]:%Y-%m-%d %H:%M} ({output.until(each.next_runs[0].timestamp())})",
                *(each.skipped, each.last_job),
            )
            for each in schedules
        ],
    )


async def add(
    name: Name,
    target: Target,
    cron: Annotated[str, typer.Option(metavar="EXPRESSION", help="Minute, hour, day, month and weekday.")],
    words: Words = None,
    args: Args = "[]",
    kwargs: Kwargs = "{}",
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="Such as Europe/Paris.")] = "UTC",
    overlap: Annotated[
        Literal["skip", "allow"], typer.Option(help="Whether to run while the last run has not ended.")
    ] = "skip",
    retries: Annotated[int, typer.Option(min=0, help="Of each run.")] = 0,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Of each run.")] = None,
    run_timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Of each attempt.")] = None,
    priority: Annotated[int, typer.Option(help="Higher first.")] = 0,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Add a schedule to a service, or replace the one of that name."""
    positional, keywords = arguments_of(words, args, kwargs)
    remote = (await callable_named(target)).options(
        retries=retries, timeout=timeout, run_timeout=run_timeout, priority=priority
    )
    made = await remote.schedule(
        cron, name=name, timezone=timezone, args=positional, kwargs=keywords, overlap=overlap
    )
    if as_json:
        output.print_json(made)


async def delete(
    name: Name,
    service: Annotated[str | None, typer.Option(metavar="NAME", help="If several have one so named.")] = None,
    namespace: Namespace = None,
) -> None:
    """Remove a schedule. The jobs that it has spawned go on."""
    await client().unschedule(name, service=service)
    output.say(f"Deleted the schedule {name}")
