"""`kt notebook`: JupyterLab in a pod, with the project's files."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from aiokt._config import config
from aiokt.cli import browser, output
from aiokt.cli.lookup import client
from aiokt.cli.options import Json, Namespace, add_command
from aiokt.wire.errors import ServiceNotFound

if TYPE_CHECKING:
    from aiokt._resources.compute import Compute


def register(app: typer.Typer) -> None:
    add_command(app, "notebook", notebook, "kt notebook", "kt notebook lab --gpus 1 --ttl 4h")


async def notebook(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="The service's name.")] = "notebook",
    cpus: Annotated[str | None, typer.Option(help="Cores.")] = None,
    memory: Annotated[str | None, typer.Option(help="Such as 16Gi.")] = None,
    gpus: Annotated[str | None, typer.Option(help="How many GPUs.")] = None,
    ttl: Annotated[str | None, typer.Option(help="Tear it down once it has been idle this long.")] = None,
    compute: Annotated[str | None, typer.Option(metavar="JSON", help="Arguments of Compute.")] = None,
    image: Annotated[str | None, typer.Option(metavar="JSON", help="An image's name, or its steps.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Replace one that runs, and its files.")] = False,
    no_browser: browser.NoBrowser = False,
    port: browser.Port = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Open JupyterLab in a pod that has your project's files. It runs until `kt teardown`.

    If it runs already, this opens it as it is. What you save there goes with the pod, unless on a volume.
    """
    import contextlib
    import sys

    from aiokt import _notebook
    from aiokt._client.handles.app import App
    from aiokt._declared.sections import from_flags

    browser.check_port(port)
    chosen = from_flags(compute=compute, image=image)
    given = {"cpus": cpus, "memory": memory, "gpus": gpus, "inactivity_ttl": ttl}
    chosen._settings = chosen._settings.changed({key: value for key, value in given.items() if value})
    app: Any = App(_notebook.COMMAND, name, _notebook.PORT)
    if await _runs(app.service_name) and not restart:
        output.note(f"{app.service_name} runs already, and stays as it is; --restart would replace it.")
    else:
        with contextlib.redirect_stdout(sys.stderr):
            app = await app.to_async(_for_jupyter(chosen), client=client())
        output.note(f"It runs as {app.service_name} until `kt teardown`. Download what you want to keep.")
    pods = chosen._bound(client(), app.namespace, app.service_name)
    [(_, secret, _)] = await pods.run_bash_async("printenv AIOKT_TOKEN")
    path = f"/{app.namespace}/{app.service_name}/http/lab?token={_notebook.token_for(secret.strip())}"
    await browser.show(path, port, no_browser=no_browser, as_json=as_json)


async def _runs(name: str) -> bool:
    from aiokt._notebook import COMMAND

    try:
        found = await client()._describe(name, client().namespace)
    except ServiceNotFound:
        return False
    if found.spec.code.target.command != COMMAND:
        raise ValueError(f"{name} exists, and is no notebook; give another name")
    return found.status.revision is not None


def _for_jupyter(compute: "Compute") -> "Compute":
    from importlib.util import find_spec

    from aiokt._resources.image import Image

    if compute.replicas != 1:
        raise ValueError("a notebook keeps its kernels in one pod, so it takes no replicas")
    if not (config.backend == "local" and not config.api_url and find_spec("jupyterlab")):
        compute.image = (compute.image or Image()).pip_install(["jupyterlab"])
    # A browser cannot send the gateway's token, and holds its kernels' sockets open for ever.
    return compute.serving(auth=False, drain_timeout=1)
