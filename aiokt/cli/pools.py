"""`kt pool`: warm replicas for any function."""

from typing import Annotated

import typer

from aiokt.cli import output
from aiokt.cli.lookup import client
from aiokt.cli.options import Namespace, add_command


def register(app: typer.Typer) -> None:
    shown = 'kt pool gpus --compute \'{"gpus": 1}\' --autoscale \'{"min_scale": 1, "max_scale": 8}\''
    add_command(app, "pool", pool, shown)


def pool(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The pool's name.")],
    compute: Annotated[str | None, typer.Option(metavar="JSON", help="Arguments of Compute.")] = None,
    image: Annotated[str | None, typer.Option(metavar="JSON", help="An image's name, or its steps.")] = None,
    serving: Annotated[str | None, typer.Option(metavar="JSON", help="Arguments of its serving.")] = None,
    autoscale: Annotated[str | None, typer.Option(metavar="JSON", help="Arguments of its autoscale.")] = None,
    namespace: Namespace = None,
) -> None:
    """Make or change a pool. `kt call NAME.FILE.py:FUNCTION` runs a function on it."""
    from aiokt._client.handles.pool import pool
    from aiokt._declared.sections import from_flags

    chosen = from_flags(compute=compute, image=image, serving=serving, autoscale=autoscale)
    made = pool(name).to(chosen, client=client())
    output.note(f"The pool {made.service_name} is ready. End it with `kt teardown`.")
