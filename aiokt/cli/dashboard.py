"""The command that opens the gateway's dashboard."""

from typing import Annotated

import typer

from aiokt._config import config
from aiokt.cli import output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, OptionalService, add_command


def register(app: typer.Typer) -> None:
    add_command(app, "dashboard", dashboard, "kt dashboard", "kt dashboard model --no-browser")


async def dashboard(
    name: OptionalService = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Where to forward a cluster's gateway; any by default."),
    ] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Open the dashboard in a browser.

    The address holds your token. For a cluster with no api_url, this forwards a port until Ctrl-C.
    """
    import asyncio
    import functools
    from urllib.parse import urlencode

    forwarding = config.backend == "kubernetes" and not config.api_url
    if port is not None and not forwarding:
        raise ValueError("--port is for forwarding from a cluster, and this gateway has an address already")
    address = await client()._locator.locate(config.namespace)
    service = {"service": (await client().status(name)).name} if name else {}
    fragment = urlencode({"namespace": config.namespace, **service, "token": address.token})

    def announce(gateway: str) -> None:
        url = f"{gateway}/_/dashboard#{fragment}"
        if as_json:
            output.print_json({"url": url}, one_line=True)
        else:
            output.say(url)
        if forwarding:
            output.note("Forwarding until Ctrl-C.")
        if not (no_browser or as_json):
            _browse(url, wait=not forwarding)

    if not forwarding:
        announce(address.public_url)
        return

    from aiokt._cluster.api import ClusterApi
    from aiokt._cluster.forward import forward, gateway_destination

    api = await asyncio.to_thread(ClusterApi.configured)
    find = functools.partial(gateway_destination, api, config.install_namespace)
    await forward(api, find, port or 0, lambda bound: announce(f"http://127.0.0.1:{bound}"), output.warn)


def _browse(url: str, *, wait: bool) -> None:
    """By way of a private file, since other users of this machine can read a browser's command line."""
    import html
    import threading
    import webbrowser

    from aiokt.wire.storage.atomic import write_atomically

    def open_page() -> None:
        page = config.home / "dashboard.html"
        redirect = f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">'
        write_atomically(page, redirect.encode(), mode=0o600)
        if not webbrowser.open(page.absolute().as_uri()):
            output.note("Found no browser: open that address in one.")

    # Some browsers return only once they are closed.
    threading.Thread(target=open_page, daemon=not wait).start()
