"""Opening one of the gateway's pages in a browser."""

from typing import Annotated

import typer

from aiokt._config import config
from aiokt.cli import output
from aiokt.cli.lookup import client

NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Only print the address.")]
Port = Annotated[
    int | None, typer.Option(min=0, max=65535, help="Where to forward a cluster's gateway; any by default.")
]


def _needs_forwarding() -> bool:
    return config.backend == "kubernetes" and not config.api_url


def check_port(port: int | None) -> None:
    if port is not None and not _needs_forwarding():
        raise ValueError("--port is for forwarding from a cluster, and this gateway has an address already")


async def show(path: str, port: int | None, *, no_browser: bool, as_json: bool) -> None:
    """For a cluster with no api_url, this forwards a port for ever."""
    forwarding = _needs_forwarding()

    def announce(gateway: str) -> None:
        url = gateway + path
        if as_json:
            output.print_json({"url": url}, one_line=True)
        else:
            output.say(url)
        if forwarding:
            output.note("Forwarding until Ctrl-C.")
        if not (no_browser or as_json):
            _browse(url, wait=not forwarding)

    if not forwarding:
        announce((await client()._locator.locate(config.namespace)).public_url)
        return

    import asyncio
    import functools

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
