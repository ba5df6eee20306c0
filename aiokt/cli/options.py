"""What commands share: how they are added, and their common arguments and options.

def register(app):
    add_command(app, "list", list_things, "kt list --json")

async def list_things(namespace: Namespace = None, as_json: Json = False) -> None: ...
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from aiokt._config import config
from aiokt.cli.lookup import service_names


def add_command(app: typer.Typer, name: str, function: Callable[..., Any], *shown: str, **how: Any) -> None:
    """Add `function`, sync or async, with these examples in its help. `how` goes to Typer.

    A command that asks a question must be sync, since waiting for the answer would stop the loop.
    """

    @functools.wraps(function)
    def command(**arguments: Any) -> None:
        if inspect.iscoroutine(work := function(**arguments)):
            from aiokt._blocking import run

            run(work)

    summary = (function.__doc__ or "").partition("\n")[0]
    app.command(name, short_help=summary, epilog=examples(*shown), **how)(command)


def add_group(app: typer.Typer, name: str, help: str, *shown: str) -> typer.Typer:
    """Add a command that has commands of its own."""
    group = typer.Typer(help=help, epilog=examples(*shown), no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(group, name=name)
    return group


def examples(*lines: str) -> str:
    # \b keeps the paragraph from being wrapped.
    return "\n  ".join(["\b\nExamples:" if len(lines) > 1 else "\b\nExample:", *lines])


def _use_namespace(namespace: str | None) -> str | None:
    return namespace and config.set("namespace", namespace)


# Giving it also sets `kt.config.namespace`, so a command need not pass it on.
Namespace = Annotated[
    str | None,
    typer.Option("-n", "--namespace", callback=_use_namespace, help="In place of the configured namespace."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("-y", "--yes", help="Do not ask first.")]
Service = Annotated[
    str, typer.Argument(metavar="NAME", autocompletion=service_names, help="The service's name.")
]
OptionalService = Annotated[
    str | None, typer.Argument(metavar="[NAME]", autocompletion=service_names, help="The service's name.")
]
