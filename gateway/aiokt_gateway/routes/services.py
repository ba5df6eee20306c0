"""Everything under /<namespace>/<service>. Plain ASGI, ahead of Starlette's router."""

import functools
import json

from starlette.types import ASGIApp, Receive, Scope, Send

from aiokt.wire.calls.web import Headers
from aiokt.wire.codecs.failures import pack_failure
from aiokt.wire.errors import Error, MethodNotFound, ServiceNotFound
from aiokt_gateway.control.report import service_state
from aiokt_gateway.control.service import Service
from aiokt_gateway.routes.auth import credentials
from aiokt_gateway.routes.calls import HttpCall
from aiokt_gateway.routes.ingress import own_caller
from aiokt_gateway.routes.proxy import serve_app
from aiokt_gateway.routes.replies import BodyBudget, reply, reply_failure
from aiokt_gateway.routes.state import GatewayState
from aiokt_gateway.service_key import ServiceKey

STARTED_CALL = "aiokt.started_call"  # in the scope of a request that the shortcut has begun
_PATH_LIMIT = 1000


class ServiceRoutes:
    def __init__(self, gateway: GatewayState, others: ASGIApp) -> None:
        self._gateway = gateway
        self._others = others
        self._bodies = BodyBudget()
        self._caller_in = functools.cache(functools.partial(own_caller, gateway))  # by namespace

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, namespace, name, route, rest = (*scope.get("path", "").split("/", 4), "", "", "", "")[:5]
        if namespace == "_" or not name:
            await self._others(scope, receive, send)
            return
        key = ServiceKey(namespace, name.partition(":")[0])
        try:
            if started := scope.get(STARTED_CALL):
                await started.conclude(receive, send)
                return
            service = await self._admit(scope, key)
            if route == "http" and service.spec.code.target.kind in ("asgi", "app"):
                caller = self._caller_in(key.namespace)
                await serve_app(caller, key.name, f"/{namespace}/{name}/http", scope, receive, send)
            else:
                await self._serve(service, route, rest.rstrip("/"), scope, receive, send)
        except Error as error:
            given = [(field, value[:200]) for field, value in scope["headers"] if field == b"x-request-id"]
            refuse = send if scope["type"] == "http" else _as_refusal(send)
            await reply_failure(refuse, pack_failure(error), given[-1:])
        except ConnectionResetError:
            pass

    def plain_call(self, key: ServiceKey, route: str, method: str, headers: Headers) -> HttpCall | None:
        """The call that a POST stands for, if that is known at once to be allowed and an ordinary one."""
        service = self._gateway.controller.running(key)
        if service is None or (spec := service.spec).distribution:
            return None
        if spec.serving.auth and not self._gateway.auth.recognise(credentials(headers)[0], key.namespace):
            return None
        return HttpCall(self._caller_in(key.namespace), key.name, route, method, headers)

    async def _admit(self, scope: Scope, key: ServiceKey) -> Service:
        token, header = credentials(scope["headers"])
        auth, service = self._gateway.auth, self._gateway.controller.running(key)
        if not (token and auth.recognise(token, key.namespace)):
            if service is None or service.spec.serving.auth:
                await auth.authenticate(token, key.namespace)
            else:
                header = None  # the app's own Authorization, if any
        scope["aiokt.credential_header"] = header
        if service is None:
            raise self._gateway.controller.not_found(key)
        return service

    async def _serve(
        self, service: Service, route: str, method: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        key, spec = service.key, service.spec
        if scope["type"] != "http" or len(route) + len(method) > _PATH_LIMIT:
            raise ServiceNotFound(f"{key.name} has no such route")
        if route in ("", "health") and scope["method"] in ("GET", "HEAD"):
            await _report_health(service, send)
        elif scope["method"] != "POST" or not route:
            message = f"call it with POST /{key}/{spec.code.target.name}"
            raise MethodNotFound(message, status_code=405 if route == spec.code.target.name else 404)
        else:
            caller = self._caller_in(key.namespace)
            call = HttpCall(caller, key.name, route, method, scope["headers"])
            with self._bodies.charging(receive) as charged:
                await call.serve(scope, charged, send, distributed=spec.distribution is not None)


async def _report_health(service: Service, send: Send) -> None:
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
