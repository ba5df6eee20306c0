"""The gateway's HTTP routes."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from aiokt.wire.errors import Error
from aiokt.wire.version import PROTOCOL, VERSION
from aiokt_gateway import dashboard
from aiokt_gateway.routes import api, metrics
from aiokt_gateway.routes.services import ServiceRoutes
from aiokt_gateway.routes.state import GatewayState


async def _health(request: Request) -> Response:
    """A stopping gateway still serves. If it failed its probe, the Service would send it nothing."""
    gateway: GatewayState = request.app.state.gateway
    is_cut_off = gateway.ownership.is_cut_off
    status = "cut off" if is_cut_off else "stopping" if gateway.draining else "healthy"
    body = {"status": status, "version": VERSION, "protocol": PROTOCOL, "backend": gateway.backend.name}
    return JSONResponse(body, 503 if is_cut_off else 200, headers={"X-Aiokt-Version": VERSION})


ROUTES = (
    Route("/health", _health),
    Route("/metrics", metrics.scrape),
    Route("/_/dashboard", dashboard.serve),
    Route("/_/dashboard/{file:path}", dashboard.serve),
    Route("/_/api/{namespace}/{operation}", api.operate, methods=["POST"]),
)


def create_app(gateway: GatewayState) -> ASGIApp:
    own = Starlette(
        routes=[*ROUTES, *gateway.backend.routes()],
        exception_handlers={Error: api.explain, ValueError: api.explain},
    )
    own.state.gateway = gateway
    return ServiceRoutes(gateway, own)
