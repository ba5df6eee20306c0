"""A line in the gateway's log for each HTTP request to a service, once it has ended."""

import json
import logging
import time

from starlette.types import Scope

from aiokt.wire.calls.web import header
from aiokt_gateway.routes.auth import Auth, credentials
from aiokt_gateway.routes.watched_request import WatchedRequest, as_text
from aiokt_gateway.service_key import ServiceKey

logger = logging.getLogger("aiokt_gateway.access")


class AccessEntry:
    def __init__(self, auth: Auth, key: ServiceKey, scope: Scope) -> None:
        """The query is left out, since it may hold secrets."""
        token = credentials(scope["headers"])[0]
        principal = auth.recognise(token, key.namespace) if token else None
        self._began = time.monotonic()
        self._fields = {
            "client": scope["client"] and scope["client"][0],
            "token": principal and principal.label,
            "service": as_text(str(key).encode()),
            "method": scope.get("method", "GET"),
            "host": as_text(header(scope["headers"], b"host")),
            "path": as_text(scope["raw_path"]),
        }

    def write(self, request: WatchedRequest) -> None:
        outcome = {
            "status": request.status or None,
            "bytes": request.sent,
            "seconds": round(time.monotonic() - self._began, 4),
            "request_id": request.request_id or None,
        }
        logger.info("access %s", json.dumps(self._fields | outcome))
