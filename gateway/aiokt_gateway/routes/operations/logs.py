"""Reading a service's output or events, also once it is gone, the gateway's own log, and the audit log."""

import contextlib
import json
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any, Literal

from aiokt_gateway.control.failure_log import failure_in, shortened
from aiokt_gateway.control.log_readers import History, Line, polled
from aiokt_gateway.routes.audit_log import audit_key
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.registry import operation
from aiokt_gateway.store.log_runs import LogKey, LogQuery, Position

_LATEST_LIMIT = 5000  # lines
_LATEST_BYTES = 8 * 1024**2
LINE_LIMIT = 4000  # characters


@operation("logs", scope="deploy")
async def logs(
    context: OperationContext,
    name: str | None = None,
    follow: bool = False,
    tail: int | None = None,
    replica: str | None = None,
    since: float | None = None,
    request_id: str | None = None,
    events: bool = False,
    resumable: bool = False,
    after: Position | None = None,
) -> AsyncGenerator[Any, None]:
    """A `resumable` log starts with its position. The lines `after` a position take the place of `tail`."""
    controller, service, live = context.gateway.controller, None, None
    if name is None:
        if events:
            raise ValueError("only a service has events; give its name")
        live = context.gateway.log_for(context.principal)
        query = live.everything
    elif context.key(name) in controller.services:
        service = await context.adopted_service(name)
        live = service.log_buffer.event_log if events else service.log_buffer.output
        query = live.everything
    else:
        query = LogQuery(
            LogKey(context.namespace, name, "events" if events else "output"), await _created(context, name)
        )
    query = replace(query, replica=replica, since=since, request_id=request_id)
    # A search takes in all that had this name. Earlier gateways may have served other namespaces.
    if (since is not None or request_id is not None) and (name is not None or context.principal.is_owner):
        query = replace(query, created=None)
    if is_polled := name is None and context.gateway.is_one_of_several:  # others write to it too
        query, live = replace(query, since=max(since or 0, context.gateway.started)), None

    with live.following(query, after) if live and follow else contextlib.nullcontext() as feed:
        now = dict(live.position) if live else {}
        history = History(controller.logs, await controller.logs.snapshot(query))
        known = history.snapshot.replicas.union(service.replicas if service else ())
        if name is not None and replica is not None and replica not in known and after is None:
            others = ", ".join(sorted(service.replicas if service else known)[:20]) or "none"
            raise ValueError(f"{name} has no replica {replica!r}; it has {others}")
        if after is not None:
            await history.keep_after(after)
        elif tail is not None:
            await history.keep_last(max(tail, 0))
        if resumable and after is None:
            none_kept = {source: now[source] for source in now.keys() - history.snapshot.position.keys()}
            yield {"position": none_kept | history.position}
        async with contextlib.aclosing(history.batches()) as batches:
            async for lines in batches:
                yield {"lines": lines} if resumable else lines
        if follow and is_polled:
            async for lines in polled(controller.logs, query, history.snapshot.position):
                yield {"lines": lines} if resumable else lines
        if feed is not None:
            async for lines in feed:
                yield {"lines": lines} if resumable else lines
            if service:
                service.check_attended()


async def _created(context: OperationContext, name: str) -> float:
    """When the service was, or else the last that had its name and has left a log."""
    controller, key = context.gateway.controller, context.key(name)
    if key in controller.services:
        return controller.services[key].record.created
    if not name.isascii() or (created := await controller.logs.latest(key)) is None:
        raise controller.not_found(key)
    return created


@operation("logs.latest", scope="deploy")
async def latest(
    context: OperationContext,
    name: str,
    kind: Literal["output", "events", "failures"] = "output",
    limit: int = _LATEST_LIMIT,
    request_id: str | None = None,
    after: Position | None = None,
) -> Any:
    """For a reader that asks again and again, and holds no connection meanwhile: a browser has only six."""
    store, created = context.gateway.controller.logs, await _created(context, name)
    key = LogKey(context.namespace, name, kind)
    query = LogQuery(key, created if request_id is None else None, request_id=request_id)
    history = History(store, await store.snapshot(query))
    lines = await history.latest(min(max(limit, 0), _LATEST_LIMIT), after or {}, _LATEST_BYTES)
    if kind == "failures":
        lines = list(filter(None, map(failure_in, lines)))
    else:
        lines = [line | {"text": shortened(line["text"], LINE_LIMIT)} for line in lines]
    found = history.snapshot
    return {"lines": lines, "position": found.position, "created": created, "trouble": found.trouble}


@operation("audit", scope="deploy")
async def audit(
    context: OperationContext, subject: str | None = None, tail: int | None = None, since: float | None = None
) -> AsyncGenerator[Any, None]:
    store = context.gateway.controller.logs
    query = LogQuery(audit_key(context.namespace), None, since=since, request_id=subject)
    history = History(store, await store.snapshot(query))
    if tail is not None:
        await history.keep_last(max(tail, 0))
    async with contextlib.aclosing(history.batches()) as batches:
        async for lines in batches:
            yield list(map(_audit_entry, lines))


def _audit_entry(line: Line) -> dict[str, Any]:
    """A reader adds lines of its own, which say that some are missing."""
    is_entry = line["text"].startswith("{")
    return {"time": line["time"], **(json.loads(line["text"]) if is_entry else {"note": line["text"]})}
