"""`kt call`: one call, with JSON in and out."""

import contextlib
import io
import json
import sys
from typing import Annotated, Any

import typer

from aiokt.cli import output
from aiokt.cli.lookup import service_names
from aiokt.cli.options import Json, Namespace, add_command
from aiokt.wire.errors import MethodNotFound

Target = Annotated[
    str, typer.Argument(metavar="TARGET", autocompletion=service_names, help="SERVICE or SERVICE.METHOD.")
]
Words = Annotated[list[str] | None, typer.Argument(metavar="[ARGUMENT]...", help="JSON, or else text.")]
Args = Annotated[str, typer.Option(metavar="JSON", help="Further arguments, as a list.")]
Kwargs = Annotated[str, typer.Option(metavar="JSON", help="Keyword arguments, as an object.")]


def register(app: typer.Typer) -> None:
    add_command(app, "call", call, "kt call add 1 2", 'kt call model.predict --kwargs \'{"text": "hi"}\'')


async def call(
    target: Target,
    words: Words = None,
    args: Args = "[]",
    kwargs: Kwargs = "{}",
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Give up after this.")] = None,
    serialization: Annotated[str, typer.Option(help="msgpack also carries bytes, sets and NaN.")] = "json",
    replica: Annotated[str | None, typer.Option(metavar="NAME", help="Call this replica.")] = None,
    broadcast: Annotated[
        bool, typer.Option("--broadcast", help="Call every worker of every replica.")
    ] = False,
    partial: Annotated[
        bool, typer.Option("--partial", help="Broadcast only to those that are ready.")
    ] = False,
    replay: Annotated[
        bool | None,
        typer.Option(help="Have later workers run this broadcast too, or no longer any.", show_default=False),
    ] = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Call a service and print the result.

    A generator's items come one to a line. What the service prints goes to stderr.
    """
    from aiokt._client.calls.streams import Stream

    positional, keywords = arguments_of(words, args, kwargs)
    if not broadcast and (partial or replay is not None):
        raise ValueError("--partial, --replay and --no-replay go only with --broadcast")
    remote = (await callable_named(target)).options(
        timeout=timeout, serialization=serialization, replica=replica, partial=partial, replay=replay
    )
    stdout = sys.stdout

    def show(value: object, *, one_line: bool) -> None:
        with contextlib.redirect_stdout(stdout):
            output.print_result(value, as_json, one_line=one_line)

    with contextlib.redirect_stdout(_Notes()):
        result = await (remote.broadcast if broadcast else remote)(*positional, **keywords)
        if isinstance(result, Stream):
            async with result:
                async for item in result:
                    show(item, one_line=True)
        else:
            show(result, one_line=not stdout.isatty())


class _Notes(io.StringIO):
    """Takes the service's lines, which the client prints on stdout."""

    def write(self, text: str) -> int:
        output.note(text.removesuffix("\n"))
        return len(text)


async def callable_named(target: str) -> Any:
    from aiokt._client.handles import find

    name, _, method = target.partition(".")
    handle = await find(name)
    info = handle._service.info
    if info.kind in ("asgi", "app"):
        raise ValueError(f"{info.name} is an app, and takes requests at {handle.endpoint()}")
    if info.kind == "pool":
        return await _on_pool(handle, name, method)
    if info.kind == "fn":
        if method:
            raise MethodNotFound(f"{info.name} is a function and has no methods; use `kt call {name}`")
        return handle
    if not method:
        raise ValueError(f"give {name}.METHOD, with one of: {', '.join(sorted(info.interface.methods))}")
    return handle.method(method)


def arguments_of(words: list[str] | None, args: str, kwargs: str) -> tuple[list[Any], dict[str, Any]]:
    positional = [*map(_value, words or ()), *_document("--args", args, list, "[1, 2]")]
    return positional, _document("--kwargs", kwargs, dict, '{"size": 10}')


def _value(word: str) -> object:
    try:
        return json.loads(word)
    except ValueError:
        return word


def _document(flag: str, text: str, kind: type, example: str) -> Any:
    if not isinstance(value := _value(text), kind):
        raise ValueError(f"{flag} must be JSON such as '{example}', not {text!r}")
    return value


async def _on_pool(pool: Any, name: str, reference: str) -> Any:
    from aiokt._declared import targets

    where, attribute = targets.split(reference)
    if not (where and attribute):
        raise ValueError(f"{name} is a pool, so name a function too, as in {name}.train.py:train")
    with targets.imported(where) as module:
        function = pool.fn(targets.find(module, attribute, where))
        await function._resolve()
    return function
