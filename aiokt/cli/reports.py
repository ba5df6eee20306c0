"""Commands that show services: list, status, describe and logs."""

import contextlib
import sys
import time
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from aiokt.cli import output
from aiokt.cli.lookup import choose_replica, client
from aiokt.cli.options import Json, Namespace, OptionalService, Service, add_command
from aiokt.cli.rollouts import declared_names, print_group
from aiokt.wire.errors import Error

if TYPE_CHECKING:
    from rich.console import RenderableType

    from aiokt.wire.schema.status import CallStatus, LogLine, ReplicaStatus, RevisionStatus, ServiceStatus

_REPLICA_HEADERS = ("replica", "state", "revision", "in flight", "restarts", "cpu", "memory", "note")
_SIDE_HEADERS = ("revision", "state", "traffic", "replicas", "calls", "errors", "p50", "p95", "note")
_CALL_HEADERS = ("call", "method", "replica", "running for", "note")
_RECENT_EVENTS = 5
_OLDEST_CALLS = 10
_CALLS_TIMEOUT = 3.0
_LOGS_EXAMPLES = (
    "kt logs embed --follow",
    "kt logs embed --since 12h --request-id 3f9a61c07b2e-1",
    "kt logs --gateway",
)


def register(app: typer.Typer) -> None:
    add_command(app, "list", list_services, "kt list", "kt list --tag ada --pods")
    add_command(
        app, "status", status, "kt status embed", "kt status embed --watch", "kt status services.yaml"
    )
    add_command(app, "describe", describe, "kt describe embed")
    add_command(app, "logs", logs, *_LOGS_EXAMPLES)


async def list_services(
    sort: Annotated[bool, typer.Option("-s", "--sort", help="Put the last deployed first.")] = False,
    tag: Annotated[str, typer.Option("-t", "--tag", help="Only names that contain this.")] = "",
    pods: Annotated[bool, typer.Option("-p", "--pods", help="Name the replicas too.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List the services in a namespace."""
    services = [service for service in await client().services() if tag.lower() in service.name]
    services.sort(key=lambda service: (-_deployed(service) if sort else 0, service.name))
    if as_json:
        output.print_json(services)
    elif not services:
        output.note(f"No services{f' with {tag!r} in their name' if tag else ''} in {client().namespace}.")
    else:
        headers = ["name", "kind", "state", "ready", "revision", "queued", "deployed", *["pods"] * pods]
        output.print_table(headers, [_service_row(service)[: len(headers)] for service in services])


async def status(
    name: Service,
    watch: Annotated[bool, typer.Option("-w", "--watch", help="Keep showing it as it changes.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show a service's state, replicas and oldest calls. NAME may also be a services file."""
    if (declared := declared_names(name)) is not None:
        if watch:
            raise ValueError(f"--watch needs one service's name; `kt wait {name}` follows a file's deploys")
        raise typer.Exit(await print_group(declared, as_json))
    if not watch:
        current = await client().status(name)
        _print_status(current, as_json, calls=() if as_json else await _running(current))
    elif sys.stdout.isatty() and not as_json:
        await _redraw(client().watch(name))
    else:
        async for current in client().watch(name):
            if as_json:
                output.print_json(current, one_line=True)
            else:
                _print_status(current, as_json)
                output.say()


async def describe(name: Service, namespace: Namespace = None, as_json: Json = False) -> None:
    """Show how a service was deployed, its revisions and its events."""
    from aiokt._declared.difference import flatten, worded
    from aiokt.wire.schema.status import Description

    current = await client().status(name)
    spec = (await client()._describe(current.name)).spec
    if as_json:
        output.print_json(Description(current, spec))
        return
    _print_status(current, as_json, events=len(current.events))
    output.say()
    rows = [(r.number, r.state, output.age(r.created), r.cause) for r in current.revisions]
    output.print_table(("revision", "state", "age", "note"), rows)
    output.say()
    output.print_fields({worded(key): value for key, value in flatten(spec).items()})


async def logs(
    name: OptionalService = None,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Keep printing new lines.")] = False,
    tail: Annotated[
        int | None,
        typer.Option("-t", "--tail", min=0, help="How many past lines: 100, or all that a search finds."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(help="Search from this long ago, as 12h, or from a time, as 2026-03-01T14:30."),
    ] = None,
    request_id: Annotated[str | None, typer.Option(help="Search for the lines of this call.")] = None,
    events: Annotated[bool, typer.Option("--events", help="Its events, in place of its output.")] = False,
    replica: Annotated[
        str | None, typer.Option("-p", "--pod", "--replica", help="Only this replica: its name or index.")
    ] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Start each line with its time.")] = False,
    gateway: Annotated[bool, typer.Option("--gateway", help="The gateway's own log.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Print what a service's replicas have written, also after its teardown."""
    from aiokt._client.log_search import USUAL_TAIL

    if gateway == bool(name):
        raise ValueError("give either a service's name or --gateway")
    if name and replica and replica.isdecimal():  # a name may be that of a replica that has ended
        replica = choose_replica(await client().status(name), replica)
    lines = client().logs(
        name,
        follow=follow,
        tail=USUAL_TAIL if tail is None else tail,
        replica=replica,
        since=since,
        request_id=request_id,
        events=events,
    )
    async with contextlib.aclosing(lines):
        async for line in lines:
            if as_json:
                output.print_json(line, one_line=True)
            else:
                output.say(_log_line(line, timestamps))
    if name and request_id and not (events or follow):
        for line in await client()._exceptions(name, request_id):
            output.note(_log_line(line, timestamps))


def _log_line(line: "LogLine", timestamps: bool) -> str:
    source = line.replica if line.rank is None else f"{line.replica} rank {line.rank}"
    moment = time.strftime("%Y-%m-%dT%H:%M:%S%z ", time.localtime(line.time)) if timestamps else ""
    return f"{moment}({source}) {line.text}"


async def _running(service: "ServiceStatus") -> list["CallStatus"]:
    """A status is of most use when things are wrong, so it does not depend on this."""
    import asyncio

    if not any(replica.in_flight for replica in service.replicas):
        return []
    try:
        async with asyncio.timeout(_CALLS_TIMEOUT):
            return await client().calls(service.name)
    except (Error, TimeoutError) as error:
        output.note(f"Its running calls are not shown: {str(error) or 'a replica does not answer'}")
        return []


def _call_rows(calls: Sequence["CallStatus"]) -> list[list[object]]:
    rows: list[list[object]] = [
        [
            call.request_id,
            call.method,
            call.replica,
            output.age(time.time() - call.age),
            "abandoned" * call.abandoned,
        ]
        for call in calls[:_OLDEST_CALLS]
    ]
    return rows + [[f"and {len(calls) - len(rows):,} more", *[None] * 4]] * (len(calls) > len(rows))


def _event_line(text: str) -> str:
    first, _, rest = text.partition("\n")
    return f"{first} (`kt logs --events` has the rest)" if rest else first


def _deployed(service: "ServiceStatus") -> float:
    return max((revision.created for revision in service.revisions), default=service.created)


def _ready(service: "ServiceStatus") -> str:
    desired = sum(each.desired_replicas or 0 for each in service.revisions) or service.desired_replicas
    return f"{sum(replica.state == 'ready' for replica in service.replicas)}/{desired}"


def _service_row(service: "ServiceStatus") -> list[object]:
    return [
        service.name,
        service.kind,
        service.state,
        _ready(service),
        service.revision,
        service.queued,
        f"{output.age(_deployed(service))} ago",
        ",".join(replica.name for replica in service.replicas),
    ]


def _replica_row(replica: "ReplicaStatus") -> list[object]:
    usage = replica.usage
    ranks = f"ranks {replica.ranks[0]}-{replica.ranks[-1]}" if replica.ranks else None
    abandoned = f"{replica.abandoned} abandoned" if replica.abandoned else None
    load = None if replica.load is None else f"load {replica.load:.4g}"
    return [
        replica.name,
        replica.state,
        replica.revision,
        replica.in_flight,
        replica.restarts,
        usage and f"{usage.cpu:.2f}",
        usage and output.size(usage.memory),
        "; ".join(
            filter(None, ["spot" * replica.spot, replica.gpu_type, ranks, load, abandoned, replica.cause])
        ),
    ]


def _side_row(side: "RevisionStatus") -> list[object]:
    latencies = [each and f"{each:.3g} s" for each in (side.p50, side.p95)]
    return [
        side.number,
        side.state,
        f"{side.traffic:g}%",
        side.desired_replicas,
        side.calls,
        side.errors,
        *latencies,
        side.cause,
    ]


def _headline(service: "ServiceStatus") -> dict[str, object]:
    decision = ", ".join(f"{key}={value}" for key, value in (service.autoscaler or {}).items())
    return {
        "service": f"{service.namespace}/{service.name}",
        "state": f"{service.state}: {service.cause}" if service.cause else service.state,
        "revision": service.revision,
        "ready": _ready(service),
        "queued": service.queued,
        "endpoint": service.endpoint,
        "routes": ", ".join(service.routes) or None,
        "in cluster": service.cluster_url,
        "autoscaler": decision or None,
    }


def _tables(
    service: "ServiceStatus", events: int, calls: Sequence["CallStatus"] = ()
) -> list[tuple[tuple[str, ...], list[list[object]]]]:
    recent: list[list[object]] = [[output.age(e.time), _event_line(e.text)] for e in service.events[-events:]]
    tables = [
        (_SIDE_HEADERS, [_side_row(each) for each in service.revisions if each.traffic is not None]),
        (_REPLICA_HEADERS, list(map(_replica_row, service.replicas))),
        (_CALL_HEADERS, _call_rows(calls)),
        (("age", "event"), recent),
    ]
    return [(headers, rows) for headers, rows in tables if rows]


def _print_status(
    service: "ServiceStatus", as_json: bool, events: int = _RECENT_EVENTS, calls: Sequence["CallStatus"] = ()
) -> None:
    if as_json:
        output.print_json(service)
        return
    output.print_fields(_headline(service))
    for headers, rows in _tables(service, events, calls):
        output.say()
        output.print_table(headers, rows)


async def _redraw(statuses: AsyncIterator["ServiceStatus"]) -> None:
    from rich.console import Group
    from rich.live import Live

    with Live(console=output.console(), auto_refresh=False) as live:
        async for service in statuses:
            parts: list[RenderableType] = [*output.field_lines(_headline(service))]
            for headers, rows in _tables(service, _RECENT_EVENTS):
                parts += ["", output.table(headers, rows)]
            live.update(Group(*parts), refresh=True)
