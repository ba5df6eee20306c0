"""Everything under /<namespace>/<service>. Plain ASGI, ahead of Starlette's router."""

import json

from starlette.types import ASGIApp, Receive, Scope, Send

from aiokt.wire.calls.web import Headers
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error, GatewayUnavailable, MethodNotFound, ServiceNotFound
from aiokt.wire.protocol.endpoints import Caller
from aiokt_gateway.control.report import service_state
from aiokt_gateway.control.service import Service
from aiokt_gateway.control.shard import Shard, counted_in
from aiokt_gateway.routes.auth import Principal, credentials, pool_refusal
from aiokt_gateway.routes.calls import HttpCall
from aiokt_gateway.routes.http_callers import HttpCallers
from aiokt_gateway.routes.http_relay import HttpRelay
from aiokt_gateway.routes.proxy import serve_app
from aiokt_gateway.routes.relayed import source_of
from aiokt_gateway.routes.replies import BodyBudget, reply, reply_failure
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.service_key import ServiceKey

STARTED_CALL = "aiokt.started_call"  # in the scope of a request that the shortcut has begun
_PATH_LIMIT = 1000


def split_path(path: str) -> tuple[ServiceKey | None, str, str, str]:
    """The service, if the path is under one; the prefix that names it; the route; and the rest."""
    _, namespace, name, route, rest = (*path.split("/", 4), "", "", "", "")[:5]
    key = ServiceKey(namespace, name.partition(":")[0]) if name and namespace != "_" else None
    return key, f"/{namespace}/{name}", route, rest


class ServiceRoutes:
    def __init__(self, gateway: GatewayState, others: ASGIApp) -> None:
        self._gateway = gateway
        self._others = others
        self._bodies = BodyBudget()
        self._callers = HttpCallers(gateway)
        self._relay = HttpRelay()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key, prefix, route, rest = split_path(scope.get("path", ""))
        if key is None:
            await self._others(scope, receive, send)
            return
        try:
            if started := scope.get(STARTED_CALL):
                await started.conclude(receive, send)
            elif shard := await self._keep_or_relay(key, scope, receive, send):
                with counted_in(shard.requests):
                    service, principal = await self._admit(scope, key)
                    caller = self._callers.get(shard, key.namespace, principal)
                    if route == "http" and service.spec.code.target.kind in ("asgi", "app"):
                        await serve_app(caller, key.name, f"{prefix}/http", scope, receive, send)
                    else:
                        await self._serve(service, caller, route, rest.rstrip("/"), scope, receive, send)
        except Error as error:
            given = [(field, value[:200]) for field, value in scope["headers"] if field == b"x-request-id"]
            refuse = send if scope["type"] == "http" else _as_refusal(send)
            await reply_failure(refuse, pack_failure(error), given[-1:])
        except ConnectionResetError:
            pass

    async def _keep_or_relay(
        self, key: ServiceKey, scope: Scope, receive: Receive, send: Send
    ) -> Shard | None:
        """Gives the service's shard if that is here. Otherwise its owner has answered."""
        ownership, number = self._gateway.ownership, self._gateway.controller.shard_number(key)
        source = source_of(scope["headers"], scope.get("client"), ownership.peers)
        scope["client"] = source.client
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

    def held(self, key: ServiceKey) -> Shard | None:
        return self._gateway.ownership.held(self._gateway.controller.shard_number(key))

    def plain_call(self, key: ServiceKey, route: str, method: str, headers: Headers) -> HttpCall | None:
        """The call that a POST stands for, if that is known at once to be allowed and an ordinary one."""
        service = self._gateway.controller.running(key)
        if service is None or (spec := service.spec).distribution or not (shard := self.held(key)):
            return None
        if spec.code.target.kind == "pool":
            return None
        token = credentials(headers)[0]
        principal = self._gateway.auth.recognise(token, key.namespace) if token else None
        if spec.serving.auth if principal is None else not principal.may_call(key.name):
            return None
        return HttpCall(self._callers.get(shard, key.namespace, principal), key.name, route, method, headers)

    async def _admit(self, scope: Scope, key: ServiceKey) -> tuple[Service, Principal | None]:
        token, header = credentials(scope["headers"])
        auth, service = self._gateway.auth, self._gateway.controller.running(key)
        is_open = service is not None and not service.spec.serving.auth
        if (principal := auth.recognise(token, key.namespace) if token else None) is None:
            if not is_open:
                principal = await auth.authenticate(token, key.namespace)
            else:
                header = None  # the app's own Authorization, if any
        scope["aiokt.credential_header"] = header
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
        if route in ("", "health") and scope["method"] in ("GET", "HEAD"):
            await _report_health(service, send)
        elif spec.code.target.kind == "pool":
            principal = self._gateway.auth.recognise(credentials(scope["headers"])[0], key.namespace)
            if principal is None or principal.scope != "deploy":
                raise pool_refusal()
            raise MethodNotFound(f"{key.name} is a pool, and has no function of its own; use pool.fn(...)")
        elif scope["method"] != "POST" or not route:
            message = f"call it with POST /{key}/{spec.code.target.name}"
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


def _as_refusal(send: Send) -> Send:
    """Lets an HTTP reply answer a WebSocket handshake."""
    return lambda message: send({**message, "type": f"websocket.{message['type']}"})
