"""All that is for a service, by its name or by a route. Plain ASGI, ahead of Starlette's router."""

import json
from collections.abc import Callable
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error, GatewayUnavailable, MethodNotFound, ServiceNotFound
from aiokt.wire.protocol.endpoints import Caller
from aiokt.wire.schema.spec import Target
from aiokt_gateway.control.report import service_state
from aiokt_gateway.control.route_table import RouteMatch
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Shard, counted_in
from aiokt_gateway.routes.access_log import AccessEntry
from aiokt_gateway.routes.auth import Principal, credentials, pool_refusal
from aiokt_gateway.routes.calls import HttpCall
from aiokt_gateway.routes.http_callers import HttpCallers
from aiokt_gateway.routes.http_relay import HttpRelay
from aiokt_gateway.routes.proxy import CREDENTIAL_HEADER, ProxiedRequest, serve_app
from aiokt_gateway.routes.relayed import SOURCE, RequestSource
from aiokt_gateway.routes.replies import BodyBudget, refusing, reply, reply_failure
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.routes.watched_request import WatchedRequest
from aiokt_gateway.service_key import ServiceKey

STARTED = "aiokt.started"  # in the scope of a request that the shortcut has begun: its AdmittedRequest
_PATH_LIMIT = 1000
_WEB_KINDS = "asgi", "app"

Recorder = Callable[[WatchedRequest], None]  # is given a request that has ended


class AdmittedRequest(NamedTuple):
    call: HttpCall | ProxiedRequest
    shard: Shard


def service_for(source: RequestSource, path: str) -> ServiceKey | None:
    if source.route is not None:
        return source.route.key
    _, namespace, name = (*path.split("/", 3), "", "")[:3]
    return ServiceKey(namespace, name.partition(":")[0]) if name and namespace != "_" else None


def _parts_of(path: str, match: RouteMatch | None, target: Target) -> tuple[str, str, str]:
    """An app's prefix; "http", "health" or the callable; and the rest. A route is a service's endpoint."""
    if match is None:
        _, namespace, name, route, rest = (*path.split("/", 4), "", "")[:5]
        return f"/{namespace}/{name}/http", route, rest
    return match.prefix, "http" if target.kind in _WEB_KINDS else target.name, path[len(match.prefix) + 1 :]


class ServiceRoutes:
    def __init__(self, gateway: GatewayState, others: ASGIApp) -> None:
        self._gateway = gateway
        self._others = others
        self._bodies = BodyBudget()
        self._callers = HttpCallers(gateway)
        self._relay = HttpRelay()
        self._logs_access = gateway.settings.access_log
        self._tracer = None
        if url := gateway.settings.traces_url:
            from aiokt_gateway.routes.tracing.requests import RequestTracer  # aiohttp is slow to import

            self._tracer = RequestTracer(url, gateway.settings, gateway.tasks)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watched = None
        if self._logs_access or self._tracer:
            watched = WatchedRequest(scope, receive, send)
            receive, send = watched.receive, watched.send
        recorders: list[Recorder] = []
        try:
            await self._answer(scope, receive, send, recorders)
        except Error as error:
            given = [(field, value[:200]) for field, value in scope["headers"] if field == b"x-request-id"]
            await reply_failure(refusing(scope, send), pack_failure(error), given[-1:])
        except ConnectionResetError:
            pass
        finally:
            if watched:
                for record in recorders:
                    record(watched)

    async def _answer(self, scope: Scope, receive: Receive, send: Send, recorders: list[Recorder]) -> None:
        if started := scope.get(STARTED):
            with counted_in(started.shard.requests):
                await started.call.conclude(receive, send)
            return
        path, source = scope["path"], self._source_of(scope)
        if (key := service_for(source, path)) is None:
            await self._others(scope, receive, send)
        elif shard := await self._keep_or_relay(key, source, scope, receive, send):
            if self._logs_access:
                recorders.append(AccessEntry(self._gateway.auth, key, scope).write)
            if self._tracer and scope["type"] == "http" and self._tracer.wants(scope["headers"]):
                recorders.append(self._tracer.begin(key, scope))
            with counted_in(shard.requests):
                service, principal = await self._admit(scope, key)
                caller = self._callers.get(shard, key.namespace, principal)
                prefix, route, rest = _parts_of(path, source.route, service.spec.code.target)
                if route == "http" and service.spec.code.target.kind in _WEB_KINDS:
                    await serve_app(caller, key.name, prefix, scope, receive, send)
                else:
                    await self._serve(service, caller, route, rest.rstrip("/"), scope, receive, send)

    async def _keep_or_relay(
        self, key: ServiceKey, source: RequestSource, scope: Scope, receive: Receive, send: Send
    ) -> Shard | None:
        """Gives the service's shard if that is here. Otherwise its owner has answered."""
        ownership, number = self._gateway.ownership, self._gateway.controller.shard_number(key)
        if shard := ownership.held(number):
            return shard
        if scope["type"] != "http":  # it was here when its connection was taken
            raise GatewayUnavailable(f"{key.name} is changing its gateway; try again")
        with counted_in(self._gateway.relayed):
            way = await ownership.reach(number, self._relay.connect, source.epoch)
            if isinstance(way, Shard):
                return way
            await self._relay.relay(way, source, scope, receive, send)
        return None

    def _source_of(self, scope: Scope) -> RequestSource:
        port = scope["server"] and scope["server"][1]
        source = self._gateway.arrivals.source_of(scope["headers"], scope["path"], scope["client"], port)
        scope["client"], scope[SOURCE] = source.client, source
        return source

    def admit_at_once(self, scope: Scope) -> AdmittedRequest | None:
        """If it is known without a wait to be allowed, and an ordinary call or a small web request."""
        gateway, headers, path = self._gateway, scope["headers"], scope["path"]
        if self._logs_access or (self._tracer and self._tracer.wants(headers)):
            return None
        key = service_for(source := self._source_of(scope), path)
        if key is None or (service := gateway.controller.running(key)) is None:
            return None
        if not (shard := gateway.ownership.held(gateway.controller.shard_number(key))):
            return None
        spec, (token, header) = service.spec, credentials(headers)
        principal = gateway.auth.recognise(token, key.namespace) if token else None
        if spec.serving.auth if principal is None else not principal.may_call(key.name):
            return None
        caller, target = self._callers.get(shard, key.namespace, principal), spec.code.target
        prefix, route, rest = _parts_of(path, source.route, target)
        if route == "http" and target.kind in _WEB_KINDS:
            scope[CREDENTIAL_HEADER] = principal and header
            exchange = ProxiedRequest(caller, key.name, prefix, scope)
            return AdmittedRequest(exchange, shard) if exchange.is_small else None
        is_ordinary = route and target.kind != "pool" and not spec.distribution
        if scope["method"] != "POST" or not is_ordinary or len(route) + len(rest) > _PATH_LIMIT:
            return None
        return AdmittedRequest(HttpCall(caller, key.name, route, rest.rstrip("/"), headers), shard)

    async def _admit(self, scope: Scope, key: ServiceKey) -> tuple[Service, Principal | None]:
        token, header = credentials(scope["headers"])
        auth, service = self._gateway.auth, self._gateway.controller.running(key)
        is_open = service is not None and not service.spec.serving.auth
        if (principal := auth.recognise(token, key.namespace) if token else None) is None:
            if not is_open:
                principal = await auth.authenticate(token, key.namespace)
            else:
                header = None  # the app's own Authorization, if any
        scope[CREDENTIAL_HEADER] = header
        if principal is not None and not principal.may_call(key.name):
            service, principal = (service, None) if is_open else (None, principal)
        if service is None:
            raise self._gateway.not_found(key, principal)
        return service, principal

    async def _serve(
        self,
        service: Service,
        caller: Caller,
        route: str,
        method: str,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        key, spec = service.key, service.spec
        if scope["type"] != "http" or len(route) + len(method) > _PATH_LIMIT:
            raise ServiceNotFound(f"{key.name} has no such route")
        is_routed = scope[SOURCE].route is not None
        if (method if is_routed else route) in ("", "health") and scope["method"] in ("GET", "HEAD"):
            await _report_health(service, send)
        elif spec.code.target.kind == "pool":
            principal = self._gateway.auth.recognise(credentials(scope["headers"])[0], key.namespace)
            if principal is None or principal.scope != "deploy":
                raise pool_refusal()
            raise MethodNotFound(f"{key.name} is a pool, and has no function of its own; use pool.fn(...)")
        elif scope["method"] != "POST" or not route:
            message = "call it with POST" + ("" if is_routed else f" /{key}/{spec.code.target.name}")
            raise MethodNotFound(message, status_code=405 if route == spec.code.target.name else 404)
        else:
            call = HttpCall(caller, key.name, route, method, scope["headers"])
            with self._bodies.charging(receive) as charged:
                await call.serve(scope, charged, send, distributed=spec.distribution is not None)


async def _report_health(service: Service, send: Send) -> None:
    await service.adopted()
    state = service_state(service)
    healthy = bool(service.router.destinations) or state == "idle"
    body = {
        "status": "healthy" if healthy else "unhealthy",
        "state": state,
        "revision": service.record.serving,
    }
    await reply(send, 200 if healthy else 503, json.dumps(body).encode())
