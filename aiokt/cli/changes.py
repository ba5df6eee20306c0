"""Commands that change a running service, from its size and its revision to its teardown."""

from pathlib import Path
from typing import Annotated

import typer

from aiokt._config import config
from aiokt.cli import exits, output
from aiokt.cli.lookup import choose_replica, client, own_service
from aiokt.cli.options import Json, Namespace, OptionalService, Service, Yes, add_command


def register(app: typer.Typer) -> None:
    add_command(app, "scale", scale, "kt scale embed 4")
    add_command(app, "traffic", traffic, "kt traffic embed 50")
    add_command(app, "promote", promote, "kt promote embed")
    add_command(app, "rollback", rollback, "kt rollback embed", "kt rollback embed --revision 3")
    add_command(app, "terminate-replica", terminate_replica, "kt terminate-replica embed 0")
    shown = ("kt teardown embed", "kt teardown services.yaml", "kt teardown --prefix pr-123- --yes")
    add_command(app, "teardown", teardown, *shown)


async def scale(
    name: Service,
    replicas: Annotated[int, typer.Argument(metavar="REPLICAS", min=0, help="How many it should have.")],
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Set how many replicas a service has, and wait until it is so."""
    name = (await own_service(name)).name
    await client().scale(name, replicas=replicas)
    await _report(name, f"{name} has {output.count(replicas, 'replica')}.", as_json)


async def traffic(
    name: Service,
    percent: Annotated[float, typer.Argument(metavar="PERCENT", min=0, max=100, help="Of all calls.")],
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Set a canary's share of the calls, and hold it there."""
    name = (await own_service(name)).name
    await client().set_traffic(name, percent)
    await _report(name, f"The canary of {name} takes {percent:g}% of its calls.", as_json)


async def promote(name: Service, namespace: Namespace = None, as_json: Json = False) -> None:
    """Make a canary the serving revision."""
    name = (await own_service(name)).name
    serving = (await client().promote(name)).revision
    await _report(name, f"{name} serves revision {serving}.", as_json)


async def rollback(
    name: Service,
    revision: Annotated[int | None, typer.Option(min=1, help="In place of the one before.")] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Withdraw a canary, or return to an earlier revision. `kt describe` lists them."""
    name = (await own_service(name)).name
    serving = (await client().rollback(name, revision)).revision
    await _report(name, f"{name} was rolled back, and serves revision {serving}.", as_json)


async def terminate_replica(
    name: Service,
    replica: Annotated[str, typer.Argument(metavar="REPLICA", help="Its name, or its index.")],
    force: Annotated[bool, typer.Option("--force", help="Fail its calls now, in place of draining.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Drain and end one replica. Another takes its place."""
    service = await own_service(name)
    name, replica = service.name, choose_replica(service, replica)
    if not force and (stuck := sum(each.abandoned for each in service.replicas if each.name == replica)):
        output.note(f"Waiting for {output.count(stuck, 'abandoned call')} too; --force would not.")
    await client().terminate_replica(name, replica, force=force)
    await _report(name, f"{replica} has ended.", as_json)


def teardown(
    name: OptionalService = None,
    prefix: Annotated[str | None, typer.Option("-p", "--prefix", help="All whose names start so.")] = None,
    everything: Annotated[
        bool, typer.Option("-a", "--all", help="All with your username or prefix; if you have none, all.")
    ] = False,
    exact: Annotated[bool, typer.Option("-e", "--exact-match", help="Do not try your own prefix.")] = False,
    purge: Annotated[
        bool, typer.Option("-f", "--force", "--purge", help="Forget it even if cleaning up fails.")
    ] = False,
    yes: Yes = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Remove services. NAME may also be a file that `kt deploy` takes."""
    from aiokt._blocking import run

    if [bool(name), bool(prefix), everything].count(True) != 1:
        raise ValueError("give exactly one of a service's name, a file, --prefix and --all")
    if name and name.partition(":")[0].lower().endswith((".py", ".yaml", ".yml")):
        doomed = _declared_in(name)
    elif name:
        doomed = [(config.namespace, run(own_service(name, exact=exact)).name)]
    else:
        own = config.prefix or config.username
        start = prefix.lower() if prefix else f"{own}-" if own else ""
        doomed = [(s.namespace, s.name) for s in run(client().services()) if s.name.startswith(start)]
    if doomed:
        output.confirm(f"Tear down {', '.join('/'.join(each) for each in doomed)}?", yes)
    else:
        output.note("There is nothing to tear down.")
    run(_remove(doomed, purge=purge, as_json=as_json))


async def _remove(services: list[tuple[str, str]], *, purge: bool, as_json: bool) -> None:
    """Tear down each namespace and name. One that fails does not spare the others."""
    import asyncio

    work = (client()._remove(name, space, purge=purge) for space, name in services)
    outcomes = dict(zip(services, await asyncio.gather(*work, return_exceptions=True), strict=True))
    codes = [exits.report(error) for error in outcomes.values() if isinstance(error, BaseException)]
    gone = [name for (_, name), outcome in outcomes.items() if not isinstance(outcome, BaseException)]
    if as_json:
        output.print_json({"removed": gone})
    else:
        for name in gone:
            output.say(f"Removed {name}.")
    if codes:
        raise typer.Exit(codes[0])


def _declared_in(reference: str) -> list[tuple[str, str]]:
    """Those of a file's services that exist."""
    from aiokt._blocking import run
    from aiokt._declared import python_file, services_file

    owner = None
    if services_file.is_services_file(reference):
        file = services_file.ServicesFile(Path(reference))
        owner, places = file.owner, [(config.namespace, name) for name in file.names]
    else:
        places = python_file.places(reference)
    return [
        (space, service["name"])
        for space in sorted({space for space, _ in places} or {config.namespace})
        for service in run(client()._operate("services", {}, space))
        if (space, service["name"]) in places or (owner and service.get("owner") == owner)
    ]


async def _report(name: str, sentence: str, as_json: bool) -> None:
    if as_json:
        output.print_json(await client()._first([name]))
    else:
        output.say(sentence)
