"""Opening a page of the gateway, or of a pod, in a browser."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from aiokt._config import config
from aiokt.cli import output
from aiokt.cli.lookup import client

if TYPE_CHECKING:
    from aiokt._cluster.api import ClusterApi
    from aiokt._cluster.forward import ForwardTarget

NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Only print the address.")]
Port = Annotated[
    int | None, typer.Option(min=0, max=65535, help="Where to forward it from a cluster; any by default.")
]


def _needs_forwarding() -> bool:
    return config.backend == "kubernetes" and not config.api_url


def check_port(port: int | None) -> None:
    if port is not None and not _needs_forwarding():
        raise ValueError("--port is for forwarding from a cluster, and this gateway has an address already")


async def show(path: str, port: int | None, *, no_browser: bool, as_json: bool) -> None:
    """A page of the gateway. For a cluster with no api_url, this forwards a port for ever."""
    announce = functools.partial(_announce, path, no_browser=no_browser, as_json=as_json)
    if _needs_forwarding():
        from aiokt._cluster.forward import gateway_destination

        await _forward(lambda api: gateway_destination(api, config.install_namespace), port, announce)
    else:
        announce((await client()._locator.locate(config.namespace)).public_url, forwarding=False)


async def show_pod(target: "ForwardTarget", port: int | None, *, no_browser: bool, as_json: bool) -> None:
    """A page on a pod's loopback address."""
    announce = functools.partial(_announce, "/", no_browser=no_browser, as_json=as_json)
    if config.backend == "local" and not config.api_url:
        check_port(port)
        announce(f"http://127.0.0.1:{target.port}", forwarding=False)
    else:
        await _forward(lambda api: target, port, announce)


async def _forward(
    find: Callable[["ClusterApi"], "ForwardTarget"], port: int | None, announce: Callable[[str], None]
) -> None:
    import asyncio

    from aiokt._cluster.api import ClusterApi
    from aiokt._cluster.forward import forward

    api = await asyncio.to_thread(ClusterApi.configured)
    await forward(
        api, lambda: find(api), port or 0, lambda bound: announce(f"http://127.0.0.1:{bound}"), output.warn
    )


def _announce(path: str, root: str, *, no_browser: bool, as_json: bool, forwarding: bool = True) -> None:
    url = root + path
    if as_json:
        output.print_json({"url": url}, one_line=True)
    else:
        output.say(url)
    if forwarding:
        output.note("Forwarding until Ctrl-C.")
    if not (no_browser or as_json):
        _browse(url, wait=not forwarding)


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
