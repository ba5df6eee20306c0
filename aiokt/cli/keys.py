"""`kt put`, `get`, `ls` and `rm`: files under keys of the data store."""

import shlex
from typing import Annotated

import typer

from aiokt._config import config
from aiokt.cli import output
from aiokt.cli.options import Json, Namespace, add_command
from aiokt.wire.errors import DataStoreError

Key = Annotated[str, typer.Argument(metavar="KEY", help="A path in the data store, such as models/v3.")]
Contents = Annotated[bool, typer.Option("-c", "--contents", help="A folder's entries, not the folder.")]
Force = Annotated[
    bool, typer.Option("-f", "--force", help="Read every file again, and let files and folders swap.")
]
Include = Annotated[
    list[str] | None,
    typer.Option(metavar="PATTERN", help="Take this in spite of --exclude. Can be repeated."),
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Leave this out. Can be repeated.")
]
Verbose = Annotated[bool, typer.Option("-v", "--verbose", help="Say how much there was, and how much moved.")]


def register(app: typer.Typer) -> None:
    add_command(app, "put", put, "kt put models/v3 --src ./out --contents", "kt put data -s a.csv -s b.csv")
    add_command(app, "get", get, "kt get models/v3 --dest ./here", "kt get data --exclude '*.tmp'")
    add_command(app, "ls", ls, "kt ls", "kt ls models", "kt ls --usage")
    add_command(app, "rm", rm, "kt rm -r models/v2", "kt rm --prefix runs/2024-")


async def put(
    key: Key,
    src: Annotated[
        list[str], typer.Option("-s", "--src", metavar="PATH", help="A file or a folder. Can be repeated.")
    ],
    local: Annotated[bool, typer.Option("--local", help="Inside a service: keep it in this pod.")] = False,
    contents: Contents = False,
    force: Force = False,
    include: Include = None,
    exclude: Exclude = None,
    verbose: Verbose = False,
    namespace: Namespace = None,
) -> None:
    """Store files under a key. Only what the store lacks is sent."""
    from aiokt._client.keys.api import put_async

    given, filters = src if len(src) > 1 else src[0], _filters(include, exclude)
    await put_async(
        key,
        given,
        "local" if local else "store",
        contents=contents,
        filter_options=filters,
        force=force,
        verbose=verbose,
    )
    output.say(f"Put {', '.join(src)} under {key}")


async def get(
    key: Key,
    dest: Annotated[
        str, typer.Option("-d", "--dest", metavar="PATH", help="The folder to write into.")
    ] = ".",
    contents: Contents = False,
    force: Force = False,
    include: Include = None,
    exclude: Exclude = None,
    verbose: Verbose = False,
    namespace: Namespace = None,
) -> None:
    """Write a key's files into a folder. Only what differs is fetched."""
    from aiokt._client.keys.api import get_async

    filters = _filters(include, exclude)
    await get_async(key, dest, contents=contents, filter_options=filters, force=force, verbose=verbose)
    output.say(f"Got {key} into {dest}")


async def ls(
    key: Annotated[str, typer.Argument(metavar="[KEY]", help="By default, the top.")] = "",
    usage: Annotated[
        bool, typer.Option("--usage", help="Show the namespace's data and quota instead.")
    ] = False,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Also show where each is kept.")] = False,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List what is directly inside a key."""
    from aiokt._client.keys.api import ls_async

    if usage and key:
        raise ValueError("--usage is of the whole namespace, so give no key with it")
    if usage:
        return await _show_usage(as_json)
    entries = await ls_async(key)
    if as_json:
        output.print_json(entries)
    elif not entries:
        output.note(
            f"{config.namespace} has nothing under {key}" if key else f"{config.namespace} has no keys"
        )
    elif verbose:
        output.print_table(["name", "locale"], [(entry["name"], entry["locale"]) for entry in entries])
    else:
        output.say("\n".join(entry["name"].replace("\n", "\\n") for entry in entries))


async def rm(
    key: Key,
    recursive: Annotated[bool, typer.Option("-r", "--recursive", help="A folder, with all in it.")] = False,
    prefix: Annotated[
        bool, typer.Option("-p", "--prefix", help="All keys that begin with this text.")
    ] = False,
    namespace: Namespace = None,
) -> None:
    """Remove a key."""
    from aiokt._client.keys.api import ask

    if not await ask("keys.remove", {"key": key, "recursive": recursive, "prefix": prefix}):
        raise DataStoreError(f"{config.namespace} has no key {'that begins with ' * prefix}{key!r}")
    output.say(f"Removed {key}{'*' * prefix}")


async def _show_usage(as_json: bool) -> None:
    from aiokt._client.keys.api import ask

    found = await ask("keys.usage", {})
    if as_json:
        output.print_json(found)
    else:
        used, quota = output.size(found["bytes"]), output.size(found["quota"])
        output.say(f"{config.namespace} uses {used} of its quota of {quota}, for keys, refs and jobs' values")


def _filters(include: list[str] | None, exclude: list[str] | None) -> str:
    """The first that matches decides."""
    words = [f"--include={each}" for each in include or ()] + [f"--exclude={each}" for each in exclude or ()]
    return shlex.join(words)
