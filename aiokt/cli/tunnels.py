"""Ways into a pod: `kt port-forward`, `kt ray-dashboard` and `kt ssh`."""

from typing import Annotated

import typer

from aiokt._config import config
from aiokt.cli import browser, output
from aiokt.cli.lookup import choose_replica, client
from aiokt.cli.options import Json, Namespace, OptionalService, Service, add_command

Pod = Annotated[str | None, typer.Option("-p", "--pod", help="A replica's name, or its index.")]


def register(app: typer.Typer) -> None:
    add_command(app, "port-forward", port_forward, "kt port-forward", "kt port-forward my-app 8888 8888")
    add_command(app, "ray-dashboard", ray_dashboard, "kt ray-dashboard train")
    add_command(app, "ssh", ssh, "kt ssh embed", "kt ssh train --pod 1")


async def port_forward(
    name: OptionalService = None,
    local: Annotated[int | None, typer.Argument(min=0, max=65535, help="The same as --port.")] = None,
    remote: Annotated[int | None, typer.Argument(min=1, max=65535, help="A port in NAME's pod.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="32380 by default; 0 for any.")] = None,
    pod: Pod = None,
    namespace: Namespace = None,
) -> None:
    """Give the cluster's gateway, or a port in a service's pod, an address on this machine."""
    import asyncio
    import functools

    from aiokt._cluster.api import ClusterApi
    from aiokt._cluster.forward import ForwardTarget, forward, gateway_destination
    from aiokt._cluster.lookups import FORWARDED_PORT

    if config.backend == "local":
        raise ValueError("the local backend needs no forwarding: `kt status NAME` shows a service's address")
    if pod and not remote:
        raise ValueError("--pod needs the pod's port: kt port-forward NAME LOCAL REMOTE --pod POD")
    api = await asyncio.to_thread(ClusterApi.configured)
    find, path = functools.partial(gateway_destination, api, config.install_namespace), ""
    if name:
        status = await client().status(name)
        if remote:
            find = functools.partial(ForwardTarget, status.namespace, choose_replica(status, pod), remote)
        else:
            path = "/" + status.endpoint.split("/", 3)[3]

    def announce(bound: int) -> None:
        output.say(f"http://127.0.0.1:{bound}{path}")
        output.note("Forwarding until Ctrl-C." + ("" if remote else " `kt token` gives the token to send."))

    chosen = next(each for each in (port, local, FORWARDED_PORT) if each is not None)
    await forward(api, find, chosen, announce, output.warn)


async def ray_dashboard(
    name: Service,
    no_browser: browser.NoBrowser = False,
    port: browser.Port = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Open the dashboard of a Ray gang. On a cluster, this forwards a port until Ctrl-C."""
    from aiokt._cluster.forward import ForwardTarget
    from aiokt.wire.schema.loading import RAY_DASHBOARD_FILE

    description = await client()._describe(name)
    status, gang = description.status, description.spec.distribution
    if gang is None or gang.kind != "ray":
        raise ValueError(f'{status.name} does not run Ray; deploy it with distribute("ray")')
    head = next((each.name for each in status.replicas if 0 in each.ranks and each.state == "ready"), None)
    if head is None:
        raise ValueError(f"Ray's head is not running: {status.cause or status.state}")
    question = {"name": status.name, "replica": head, "command": f"cat {RAY_DASHBOARD_FILE}"}
    _, found, _ = await client()._operate("exec", question, status.namespace)
    address, _, token = found.partition(" ")
    if not address:
        raise ValueError(
            f"Ray runs no dashboard in {head}. It needs Image().pip_install(['ray[default]']), "
            "and pods of this release"
        )
    if token:
        output.note(f"If Ray asks for a token, it is {token}")
    target = ForwardTarget(status.namespace, head, int(address.rpartition(":")[2]))
    await browser.show_pod(target, port, no_browser=no_browser, as_json=as_json)


async def ssh(name: Service, pod: Pod = None, namespace: Namespace = None) -> None:
    """Open a shell in a service's replica, with its workers' environment and directory."""
    from aiokt._client.shell import open_shell

    status = await client().status(name)
    raise typer.Exit(await open_shell(client(), status.namespace, status.name, choose_replica(status, pod)))
