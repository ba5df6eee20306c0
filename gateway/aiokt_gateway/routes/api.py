"""Operations over plain HTTP: POST /_/api/<namespace>/<operation>, with JSON in and out."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from aiokt.wire.codecs.failures import http_failure, pack_failure
from aiokt.wire.errors import ProtocolError
from aiokt.wire.schema.checks import check_name
from aiokt_gateway.routes.auth import credentials
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.performing import perform
from aiokt_gateway.routes.replies import read_body

_BODY_LIMIT = 4 * 1024**2
# The others are offered only over the channel.
_OFFERED = frozenset(
    {
        *("services", "status", "watch", "metrics", "overview", "history", "errors", "calls", "stacks"),
        *("scale", "rollback", "promote", "terminate_replica", "teardown"),
        *("logs", "logs.latest", "audit", "gateways", "schedules.list", "keys.list", "keys.usage"),
        *("jobs.list", "jobs.page", "jobs.describe", "jobs.cancel", "jobs.retry"),
        *("batches.overview", "batches.failures", "batches.cancel", "batches.retry"),
    }
)


async def operate(request: Request) -> Response:
    gateway, namespace, name = request.app.state.gateway, *request.path_params.values()
    token, _ = credentials(request.headers.raw)
    principal = await gateway.auth.authenticate(token, namespace)
    check_name(namespace, "namespace")
    if name not in _OFFERED:
        raise ProtocolError(f"the operations over HTTP are {', '.join(sorted(_OFFERED))}", status_code=404)
    work = perform(OperationContext.of(gateway, principal, namespace), name, await _arguments(request))
    if not isinstance(work, AsyncGenerator):
        return Response(json.dumps(await work), media_type="application/json")
    first = await _first(work, request)  # so that a failure sets the status
    lines = _lines(first, work, is_allowed=lambda: gateway.auth.still_has(principal, namespace))
    return StreamingResponse(lines, media_type="application/x-ndjson", headers={"X-Accel-Buffering": "no"})


async def _arguments(request: Request) -> dict[str, Any]:
    try:
        arguments = json.loads(await read_body(request.scope, request.receive, _BODY_LIMIT) or b"{}")
    except RecursionError:
        raise ProtocolError("the body is nested too deeply") from None
    except ConnectionResetError:
        raise ProtocolError("the caller left before the body had arrived") from None
    if not isinstance(arguments, dict):
        raise ProtocolError("the body must be a JSON object of arguments")
    return arguments


async def _first(work: AsyncGenerator[Any, None], request: Request) -> list[Any]:
    """The first item, unless the caller leaves before there is one. A quiet service may never log."""
    taking, leaving = asyncio.ensure_future(anext(work, None)), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([taking, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        taking.cancel()
        leaving.cancel()
        await asyncio.wait([taking, leaving])
    return [] if taking.cancelled() or taking.result() is None else [taking.result()]


async def _lines(
    first: list[Any], rest: AsyncGenerator[Any, None], is_allowed: Callable[[], bool]
) -> AsyncIterator[str]:
    """A followed log has no end of its own, so it must not outlast its token."""
    async with contextlib.aclosing(rest):
        item = next(iter(first), None)
        while item is not None and is_allowed():
            yield json.dumps(item) + "\n"
            item = await anext(rest, None)


async def explain(_: Request, error: Exception) -> Response:
    status, body = http_failure(pack_failure(error))
    return Response(body, status, media_type="application/json")
