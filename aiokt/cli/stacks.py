"""`kt stack`: what a service's workers are doing just now."""

from typing import Annotated

import typer

from aiokt.cli import output
from aiokt.cli.lookup import choose_replica, client
from aiokt.cli.options import Json, Namespace, Service, add_command


def register(app: typer.Typer) -> None:
    add_command(app, "stack", stack, "kt stack train", "kt stack train --replica 0")


async def stack(
    name: Service,
    replica: Annotated[
        str | None, typer.Option("-p", "--pod", "--replica", help="Only this replica: its name or index.")
    ] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Print the stack of every thread and task in a service's workers."""
    if replica is not None:
        replica = choose_replica(await client().status(name), replica)
    stacks = await client().stacks(name, replica)
    if as_json:
        output.print_json(stacks)
        return
    for worker, text in stacks.items():
        output.say(f"== {worker} ==", "bold")
        output.say(text)
    if not stacks:
        output.note(f"{name} has no worker just now.")
