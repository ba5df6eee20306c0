"""What `kt notebook` runs in a pod: JupyterLab, under the gateway's prefix and behind a token of its own."""

import hmac
import importlib
import os
import sys
from typing import Any

COMMAND = ("python", "-c", "from aiokt._notebook import serve; serve()")
PORT = 8888


def token_for(service_token: str) -> str:
    """The same for as long as the service lasts, and stored nowhere. It does not reveal the service's."""
    if not service_token:
        raise ValueError("this service has no token of its own, so its notebook would have none")
    return hmac.new(service_token.encode(), b"notebook", "sha256").hexdigest()


def serve() -> None:
    prefix = f"/{os.environ['AIOKT_NAMESPACE']}/{os.environ['KT_SERVICE_NAME']}/http"
    os.environ["JUPYTER_TOKEN"] = token_for(os.environ.get("AIOKT_TOKEN", ""))
    _restore_prefix(importlib.import_module("jupyter_server.serverapp").ServerWebApplication, prefix)
    sys.argv[1:] = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={os.environ['PORT']}"),
        *("--ServerApp.port_retries=0", "--ServerApp.allow_remote_access=True", "--log-level=WARN"),
        f"--ServerApp.base_url={prefix}/",
    ]
    importlib.import_module("jupyterlab.labapp").main()


def _restore_prefix(application: Any, prefix: str) -> None:
    """The proxy takes it off, and Jupyter has one setting for both its links and its routes."""
    find_handler = application.find_handler

    def with_prefix(self: object, request: Any, **options: Any) -> Any:
        request.path, request.uri = prefix + request.path, prefix + request.uri
        return find_handler(self, request, **options)

    application.find_handler = with_prefix
