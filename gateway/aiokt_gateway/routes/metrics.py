"""GET /metrics: the services that a token may see, for Prometheus."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from aiokt.wire.errors import AuthError
from aiokt_gateway.control.figures import Figures, figures_of
from aiokt_gateway.routes.auth import credentials
from aiokt_gateway.routes.state import GatewayState


async def scrape(request: Request) -> Response:
    gateway: GatewayState = request.app.state.gateway
    namespaces = _namespaces_of(credentials(request.headers.raw)[0], gateway)
    services = sorted(gateway.controller.services.items())
    figures = [figures_of(service) for key, service in services if key.namespace in namespaces]
    return await asyncio.to_thread(_exposition, figures, len(asyncio.all_tasks()))


def _namespaces_of(token: str, gateway: GatewayState) -> set[str]:
    """The path names no namespace, so the token has to."""
    known = {each.namespace for each in gateway.backend.tokens()}
    known |= {key.namespace for key in gateway.controller.services}
    if namespaces := {namespace for namespace in known if gateway.auth.recognise(token, namespace)}:
        return namespaces
    raise AuthError(
        "/metrics needs a valid token, as `Authorization: Bearer <token>`; "
        "`kt token create prometheus --scope call` makes one"
    )


def _exposition(figures: list[Figures], tasks: int) -> Response:
    from aiokt_gateway.routes import prometheus  # only a gateway that is scraped pays for the library

    return Response(prometheus.render(figures, tasks), media_type=prometheus.CONTENT_TYPE)
