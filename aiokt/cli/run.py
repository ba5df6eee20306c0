"""`kt run`: a command as a service."""

import contextlib
import os
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aiokt.cli import output
from aiokt.cli.lookup import client
from aiokt.cli.options import Namespace, add_command
from aiokt.wire.errors import ServiceNotFound, TransientError

if TYPE_CHECKING:
    from aiokt._declared.service import Packaged


def register(app: typer.Typer) -> None:
    shown = (
        "kt run python train.py --epochs 3",
        "kt run --compute '{\"gpus\": 1}' nvidia-smi",
        "kt run --async --name web --port 8000 uvicorn main:app --port 8000",
    )
    add_command(app, "run", run, *shown, context_settings={"allow_interspersed_args": False})


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="Our options go before it.")],
    name: Annotated[str | None, typer.Option(help="The service's name.")] = None,
    detach: Annotated[bool, typer.Option("--async", help="Leave it running, and return at once.")] = False,
    file: Annotated[Path | None, typer.Option(help="Where kt.app is called, if not in the script.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="The port that it serves on.")] = None,
    health_check: Annotated[str | None, typer.Option(metavar="PATH", help="A path on that port.")] = None,
    compute: Annotated[str | None, typer.Option(metavar="JSON", help="Arguments of Compute.")] = None,
    image: Annotated[str | None, typer.Option(metavar="JSON", help="An image's name, or its steps.")] = None,
    namespace: Namespace = None,
) -> None:
    """Run a command in a pod, and exit with its code.

    It gets your project's files. A script may say where it runs by calling kt.app(...) at its top.
    Without --async, the service ends when the command or kt does.
    """
    from aiokt import _blocking
    from aiokt._client.handles.app import App
    from aiokt._declared import python_file
    from aiokt._declared.sections import from_flags
    from aiokt._declared.service import Packaged

    script = file or next((Path(w) for w in command if w.endswith(".py") and os.path.isfile(w)), None)
    declared = python_file.declared_app(script, command) if script else None
    if file and not declared:
        raise ValueError(f"{file} does not call kt.app(...)")
    said = (declared or App(command))._service
    name = name or said.given_name
    if not name and not detach:
        name = f"{said.name}-{os.urandom(3).hex()}"  # so that a script can run several times at once
    app = App(command, name, port or said.target.port, health_check or said.target.health_check)
    service = Packaged.of(app._service, from_flags(said.compute, compute=compute, image=image))
    raise typer.Exit(_blocking.run(_start(service) if detach else _attend(service)))


async def _show(service: "Packaged", events: AsyncGenerator[dict[str, Any], None]) -> None:
    """Print a deploy's events, until it is done or they end."""
    form = "({replica}) {text}" if service.compute.replicas > 1 else "{text}"
    async for event in events:
        if "warning" in event:
            output.warn(event["warning"])
        if "progress" in event:
            output.note(event["progress"])
        if "lines" in event:
            output.say("\n".join(form.format_map(line) for line in event["lines"]))
        if "done" in event:
            return


async def _start(service: "Packaged") -> int:
    from aiokt._declared.rollout import launch

    async with contextlib.aclosing(launch(client(), service)) as events:
        await _show(service, events)
    await _announce(service)
    output.note(f"It runs as {service.name}. See `kt logs -f {service.name}`; end it with `kt teardown`.")
    return 0


async def _attend(service: "Packaged") -> int:
    import anyio

    from aiokt._client.handles.cls import Method
    from aiokt._client.service import ServiceRef
    from aiokt._declared.rollout import launch
    from aiokt._tasks import task_group

    name, namespace = service.name, service.namespace
    with contextlib.suppress(ServiceNotFound):
        await client()._first([name], namespace)
        raise ValueError(f"{name} exists already: tear it down, update it with --async, or give a --name")
    async with contextlib.aclosing(launch(client(), service, ephemeral=True, follow=True)) as events:
        await _show(service, events)
        log_ended = anyio.Event()
        log_errors: list[Exception] = []

        async def follow() -> None:
            try:
                await _show(service, events)
            except Exception as error:  # the command goes on without its log
                log_errors.append(error)
            log_ended.set()

        async with task_group() as tasks:
            tasks.start_soon(follow)
            try:
                await _announce(service)
                app = ServiceRef("app", None, name, namespace, exact=True)
                wait: Any = Method._of(app, True, method="wait")
                codes = await wait.options(stream_logs=False).broadcast()
            finally:
                if await _release(name, namespace):
                    await log_ended.wait()  # with its service, after the last line
                    if log_errors:
                        raise log_errors[0]
            tasks.cancel_scope.cancel()
    return next(filter(None, codes.values()), 0)


async def _release(name: str, namespace: str) -> bool:
    """Whether the service has ended. Without a session, the gateway ends it by itself."""
    try:
        if not (ended := await client()._release(name, namespace)):
            output.note(f"Another deploy has taken {name} over, so it stays.")
    except ServiceNotFound:
        return True
    except TransientError:
        return False
    return ended


async def _announce(service: "Packaged") -> None:
    if service.package.code.target.port:
        output.note(f"Serving at {(await client()._first([service.name], service.namespace)).endpoint}")
