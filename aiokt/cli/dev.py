"""`kt dev`: deploy again at each save."""

from typing import Annotated, Any

import typer

from aiokt.cli import exits, output
from aiokt.cli.lookup import client
from aiokt.cli.options import Namespace, add_command


def register(app: typer.Typer) -> None:
    add_command(app, "dev", dev, "kt dev models.py:Embedder", "kt dev app.py:Model --compute '{\"gpus\": 1}'")


def _section(help: str) -> Any:
    return typer.Option(metavar="JSON", help=help)


def dev(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="FILE.py:NAME or MODULE:NAME.")],
    name: Annotated[str | None, typer.Option(help="The service's name, in place of the object's.")] = None,
    compute: Annotated[str | None, _section("Arguments of Compute.")] = None,
    image: Annotated[str | None, _section("An image's name, or its steps.")] = None,
    init_args: Annotated[str | None, _section("Arguments of the class's constructor.")] = None,
    serving: Annotated[str | None, _section("Arguments of Compute.serving.")] = None,
    distribute: Annotated[str | None, _section("Arguments of Compute.distribute.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Construct the class again at each save.")] = False,
    namespace: Namespace = None,
) -> None:
    """Deploy a service again at each save, and show its log.

    A class keeps its state, and the libraries that the project imports are preloaded.
    The service stays when this ends.
    """
    from aiokt._blocking import run
    from aiokt._declared import document
    from aiokt._declared.developing import Developer

    given = {"compute": compute, "image": image, "init_args": init_args}
    given |= {"serving": serving, "distribute": distribute}
    flags = {k: document.parse(v, f"--{k.replace('_', '-')}") for k, v in given.items() if v is not None}
    is_over = False

    def show(event: dict[str, Any]) -> None:
        if not is_over:  # after Ctrl-C the client closes, and the log's follower takes that for a fault
            _show(event)

    try:
        run(Developer(client(), target, flags, name, show, keep_state=not fresh).run())
    finally:
        is_over = True


def _show(event: dict[str, Any]) -> None:
    if "error" in event:
        exits.report(event["error"])
    if "warning" in event:
        output.warn(event["warning"])
    if "progress" in event:
        output.note(event["progress"])
    if event.get("lines"):
        output.say("\n".join(line["text"] for line in event["lines"]))
