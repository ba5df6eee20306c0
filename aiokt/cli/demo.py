"""`kt demo`."""

import typer

from aiokt.cli import output
from aiokt.cli.options import add_command


def register(app: typer.Typer) -> None:
    add_command(app, "demo", demo, "kt demo")


def demo() -> None:
    """Take a short tour, on this machine.

    It runs a private gateway, uses none of your settings and leaves nothing behind.
    """
    from aiokt._demo import run_demo

    run_demo(output.say)
    output.say("\nOn your own code: kt deploy FILE:FUNCTION, then kt call FUNCTION. See kt --help.", "bold")
