"""The `kt` command. Its modules import whatever is slow inside their commands, so that help is quick."""

import importlib
import sys
from typing import Annotated, NoReturn

import typer

from aiokt.cli import exits, options
from aiokt.wire.version import VERSION

__all__ = ["main"]

# Each has `register(app)`. Help lists commands in this order.
_MODULES = (
    "demo",
    "deploy",
    "dev",
    "run",
    "pools",
    "notebook",
    "call",
    "reports",
    "rollouts",
    "stacks",
    "dashboard",
    "changes",
    "batches",
    "jobs",
    "schedules",
    "cluster",
    "tunnels",
    "secrets",
    "keys",
    "volumes",
    "backups",
    "config",
    "gateways",
    "tokens",
    "audit",
)


def main() -> NoReturn:
    try:
        code = _application()(standalone_mode=False)
    except Exception as error:
        code = exits.report(error)
    sys.exit(code or 0)


def _application() -> typer.Typer:
    app = typer.Typer(
        help="Run Python functions and classes on Kubernetes, or on this machine, and manage them.",
        epilog=options.examples("kt demo", "kt deploy services.py", "kt COMMAND --help"),
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    app.callback(invoke_without_command=True)(_before_any_command)
    for name in _MODULES:
        importlib.import_module(f"{__name__}.{name}").register(app)
    return app


def _before_any_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"aiokt {VERSION}" if version else context.get_help())
        raise typer.Exit
