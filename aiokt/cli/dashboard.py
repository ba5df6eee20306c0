"""The command that opens the gateway's dashboard."""

import typer

from aiokt._config import config
from aiokt.cli import browser
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, OptionalService, add_command


def register(app: typer.Typer) -> None:
    add_command(app, "dashboard", dashboard, "kt dashboard", "kt dashboard model --no-browser")


async def dashboard(
    name: OptionalService = None,
    no_browser: browser.NoBrowser = False,
    port: browser.Port = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Open the dashboard in a browser.

    The address holds your token. For a cluster with no api_url, this forwards a port until Ctrl-C.
    """
    from urllib.parse import urlencode

    browser.check_port(port)
    address = await client()._locator.locate(config.namespace)
    service = {"service": (await client().status(name)).name} if name else {}
    fragment = urlencode({"namespace": config.namespace, **service, "token": address.token})
    await browser.show(f"/_/dashboard#{fragment}", port, no_browser=no_browser, as_json=as_json)
