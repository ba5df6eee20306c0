"""`kt deploy`: a Python file's services, or a services file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aiokt.cli import exits, output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, Yes, add_command

if TYPE_CHECKING:
    from aiokt._declared.rollout import Outcome
    from aiokt._declared.service import Packaged

_SIGNS = {
    "reschedule": ("~", "yellow"),
    "create": ("+", "green"),
    "update": ("~", "yellow"),
    "keep": ("=", "dim"),
    "remove": ("-", "red"),
}


def register(app: typer.Typer) -> None:
    shown = (
        "kt deploy services.py",
        "kt deploy models.py:Embedder --compute '{\"cpus\": 2}' --init-args '{\"size\": 10}'",
        "kt deploy services.yaml --prune --dry-run",
        "kt deploy models.py:Embedder --traffic 10",
    )
    add_command(app, "deploy", deploy, *shown)


def _section(help: str) -> Any:
    return typer.Option(metavar="JSON", help=help)


def deploy(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="FILE.py, FILE.py:NAME, MODULE[:NAME] or FILE.yaml.")
    ],
    name: Annotated[str | None, typer.Option(help="The service's name, in place of the object's.")] = None,
    compute: Annotated[str | None, _section("Arguments of Compute.")] = None,
    image: Annotated[str | None, _section("An image's name, or its steps.")] = None,
    init_args: Annotated[str | None, _section("Arguments of the class's constructor.")] = None,
    serving: Annotated[str | None, _section("Arguments of Compute.serving.")] = None,
    autoscale: Annotated[str | None, _section("Arguments of Compute.autoscale.")] = None,
    distribute: Annotated[str | None, _section("Arguments of Compute.distribute.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the difference; change nothing.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Remove what the file no longer declares.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Redeploy unchanged services too.")] = False,
    if_changed: Annotated[
        bool, typer.Option("--if-changed", help="Leave a Python file's unchanged services alone.")
    ] = False,
    keep_state: Annotated[
        bool, typer.Option("--keep-state", help="Give the new code to the live instances of classes.")
    ] = False,
    traffic: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", min=0, max=100, help="Run it as a canary, with this share of calls."),
    ] = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once accepted; see `kt wait`.")] = False,
    yes: Yes = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Deploy the services that a file declares, all at once."""
    from aiokt._blocking import run
    from aiokt._declared import document, python_file, rollout, services_file

    if force and if_changed:
        raise ValueError("give either --force or --if-changed")
    sections = {"compute": compute, "image": image, "init_args": init_args}
    sections |= {"serving": serving, "autoscale": autoscale, "distribute": distribute}
    flags = {k: document.parse(v, f"--{k.replace('_', '-')}") for k, v in sections.items() if v is not None}
    orphans = []
    if services_file.is_services_file(target):
        if flags or name:
            raise ValueError(f"options such as --compute and --name are for Python files; edit {target}")
        file = services_file.ServicesFile(Path(target))
        services = file.services()
        orphans = run(rollout.orphans(client(), file.owner, file.names))
    elif prune:
        raise ValueError("--prune needs a services file, such as services.yaml")
    else:
        services, force = python_file.services(target, flags, name), not if_changed
    if keep_state:
        services = [service.keeping_state() for service in services]
    if orphans and not prune:
        output.note(f"{target} no longer declares {_names(orphans)}; --prune would tear that down.")
        orphans = []
    outcomes = [run(rollout.compare(client(), service, always=force)) for service in services]
    if behind := [outcome for outcome in outcomes if outcome.unsent]:
        files = ", ".join(sorted({file for outcome in behind for file in outcome.unsent}))
        output.note(f"Only {files} changed for {_names(behind)}, and no code names that; --force sends it.")
    if dry_run:
        _print_plan(outcomes + orphans, as_json)
        return
    if orphans:
        output.confirm(f"Tear down {_names(orphans)}, which {target} no longer declares?", yes)
    errors = run(_apply(services, outcomes, orphans, traffic, wait=not no_wait))
    _print_result(outcomes + orphans, as_json)
    if codes := [exits.report(error, about=name) for name, error in errors.items()]:
        raise typer.Exit(codes[0])


async def _apply(
    services: list["Packaged"],
    outcomes: list["Outcome"],
    orphans: list["Outcome"],
    traffic: float | None,
    *,
    wait: bool,
) -> dict[str, Exception]:
    from aiokt._declared.rollout import Rollout
    from aiokt.cli.progress import showing

    with showing(outcomes) as listener:
        rollout = Rollout(client(), listener, traffic=traffic, wait=wait)
        await rollout.run(services, outcomes, orphans)
    return rollout.errors


def _names(outcomes: list["Outcome"]) -> str:
    return ", ".join(outcome.name for outcome in outcomes)


def _print_plan(outcomes: list["Outcome"], as_json: bool) -> None:
    from aiokt._declared.difference import worded

    if as_json:
        output.print_json(outcomes)
        return
    for outcome in outcomes:
        sign, style = _SIGNS[outcome.action]
        output.say(f"{sign} {outcome.name}: {outcome.action}", style)
        for key, change in {worded(change.key): change for change in outcome.changes}.items():
            before = "" if outcome.action == "create" else f"{change.old or '(default)'} -> "
            output.say(f"    {key}: {before}{change.new or '(default)'}")
    output.note("This was a dry run: nothing was changed.")


def _print_result(outcomes: list["Outcome"], as_json: bool) -> None:
    if as_json:
        output.print_json(outcomes)
    else:
        rows = [(each.name, each.state, each.revision, each.endpoint) for each in outcomes]
        output.print_table(("name", "state", "revision", "endpoint"), rows)
