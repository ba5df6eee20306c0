"""GET /metrics: the services that a token may see, for Prometheus."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from aiokt.wire.codecs import dataclass_codec
from aiokt.wire.errors import AuthError
from aiokt_gateway.control.figures import Figures, figures_of
from aiokt_gateway.routes.api_keys.key import forbidden
from aiokt_gateway.routes.auth import Principal, credentials
from aiokt_gateway.routes.operations.context import OperationContext
from aiokt_gateway.routes.operations.performing import perform
from aiokt_gateway.routes.state import GatewayState


async def scrape(request: Request) -> Response:
    """One view of all gateways, but each pod's own part for whoever scrapes every pod by its address."""
    gateway: GatewayState = request.app.state.gateway
    is_by_address = (
        request.headers.get("host") == gateway.settings.address and "x-forwarded-uri" not in request.headers
    )
    figures: list[Figures] = []
    for namespace, principal in sorted(_principals_of(credentials(request.headers.raw)[0], gateway).items()):
        if principal.api_key is not None:
            raise forbidden("/metrics")
        context = OperationContext.of(gateway, principal, namespace)
        if is_by_address or not gateway.is_one_of_several:
            figures += map(figures_of, context.services())
        else:
            found = (await perform(context, "metrics", {}))["services"]
            figures += await asyncio.to_thread(dataclass_codec.load, list[Figures], found, strict=False)
    return await asyncio.to_thread(_exposition, figures, len(asyncio.all_tasks()))


def _principals_of(token: str, gateway: GatewayState) -> dict[str, Principal]:
    """By namespace. The path names none, so the token has to."""
    known = {each.namespace for each in gateway.backend.tokens()}
    known |= {*gateway.backend.namespaces(), *(key.namespace for key in gateway.controller.services)}
    if found := {name: principal for name in known if (principal := gateway.auth.recognise(token, name))}:
        return found
    raise AuthError(
        "/metrics needs a valid token, as `Authorization: Bearer <token>`; "
        "`kt token create prometheus --scope call` makes one"
    )


def _exposition(figures: list[Figures], tasks: int) -> Response:
    from aiokt_gateway.routes import prometheus  # only a gateway that is scraped pays for the library

    return Response(prometheus.render(figures, tasks), media_type=prometheus.CONTENT_TYPE)
