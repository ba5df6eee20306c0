"""Following deploys that no one waited for: `kt wait`, and `kt status` of a services file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from aiokt.cli import exits, output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, add_command

if TYPE_CHECKING:
    from aiokt.wire.schema.status import ServiceStatus

# The state of a group is the first of these that any of its services is in.
_EXIT_CODES = {
    "failed": exits.FAILED,
    "missing": exits.NOT_FOUND,
    "updating": exits.NOT_YET,
    "degraded": exits.NOT_YET,
    "ready": 0,
}
_GROUP_STATES = {
    "starting": "updating",
    "updating": "updating",
    "degraded": "degraded",
    "ready": "ready",
    "idle": "ready",
}


def register(app: typer.Typer) -> None:
    add_command(app, "wait", wait, "kt wait embed --revision 4", "kt wait services.yaml --timeout 30m")


def declared_names(target: str) -> list[str] | None:
    """None unless it is a services file. No code of it is imported."""
    if "." not in target:
        return None
    from aiokt._declared import services_file

    return (
        list(services_file.ServicesFile(Path(target)).names)
        if services_file.is_services_file(target)
        else None
    )


async def wait(
    target: Annotated[str, typer.Argument(metavar="NAME", help="A service, or a services file.")],
    revision: Annotated[int | None, typer.Option(min=1, help="In place of the last deploy's.")] = None,
    timeout: Annotated[str | None, typer.Option(help="Give up waiting after this long, as 30m.")] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Wait for a deploy to end, an automatic canary's too. It fails if that has failed."""
    import asyncio

    from aiokt._client.rollouts import progress_of, settled
    from aiokt._resources.values import seconds

    limit = (
        None
        if timeout is None
        else seconds(f"{timeout}s" if timeout[-1:].isdigit() else timeout, "--timeout")
    )
    declared, told = declared_names(target), dict[str, str]()
    if declared is not None and revision is not None:
        raise ValueError("--revision needs one service's name, and not a file")

    def tell(service: "ServiceStatus") -> None:
        news = ": ".join(filter(None, [service.state, progress_of(service)]))
        if told.get(service.name) != news:
            output.note(f"{service.name}: {news}")
            told[service.name] = news

    names = [await client()._find(target)] if declared is None else declared
    waits = (settled(client()._watch(name), name, revision, limit, tell) for name in names)
    outcomes = await asyncio.gather(*waits, return_exceptions=True)
    if codes := [exits.report(each) for each in outcomes if isinstance(each, BaseException)]:
        raise typer.Exit(min(codes))
    if declared is not None:
        await print_group(declared, as_json)
    elif as_json:
        output.print_json(outcomes[0])


async def print_group(names: list[str], as_json: bool) -> int:
    """Gives the exit code."""
    from aiokt._client.rollouts import progress_of

    existing = {service.name: service for service in await client().services() if service.name in names}
    states = {_group_state(existing.get(name)) for name in names}
    state = next((each for each in _EXIT_CODES if each in states), "ready")
    if as_json:
        missing = [name for name in names if name not in existing]
        output.print_json({"state": state, "services": list(existing.values()), "missing": missing})
        return _EXIT_CODES[state]
    rows = [
        (name, each.state, each.revision, each.failure or progress_of(each))
        if (each := existing.get(name))
        else (name, "missing", None, None)
        for name in names
    ]
    output.print_table(("name", "state", "revision", "note"), rows)
    output.say()
    output.print_fields({"state": state})
    return _EXIT_CODES[state]


def _group_state(service: "ServiceStatus | None") -> str:
    if service is None:
        return "missing"
    return "failed" if service.failure else _GROUP_STATES.get(service.state, "failed")
