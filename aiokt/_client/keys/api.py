"""`kt.put`, `get`, `ls` and `rm`. What moves data is imported at the first use, and off the loop."""

import asyncio
import functools
import os
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from aiokt._client.console.output import notice
from aiokt._client.keys.window import BroadcastWindow
from aiokt._resources.access import blocking, client_or_default
from aiokt.wire.schema.keys import normal_key
from aiokt.wire.schema.rules import require


class KeyEntry(TypedDict):
    name: str  # a folder's ends in a slash
    is_directory: bool
    locale: Literal["store", "local"]


async def put_async(
    key: str | Sequence[str],
    src: Any,
    locale: Literal["store", "local"] = "store",
    broadcast: BroadcastWindow | None = None,
    contents: bool = False,
    filter_options: str | None = None,
    force: bool = False,
    verbose: bool = False,
    namespace: str | None = None,
    *,
    client: Any = None,
) -> None:
    """Store a file, a folder, a list of them, or tensors. Only what the store lacks is sent.

    A file or a value becomes the key. A folder goes inside it, or with `contents` its entries do.
    """
    require(locale in ("store", "local"), f"locale must be 'store' or 'local', not {locale!r:.80}")
    pairs = _paired(key, src, "src")
    client = await _ready(client)
    from aiokt._client.keys.putting import put_all
    from aiokt._client.keys.transfer import transferring

    async with transferring(client, namespace, contents, filter_options, force, verbose) as transfer:
        await put_all(transfer, pairs, broadcast, is_local=locale == "local")


async def get_async(
    key: str | Sequence[str],
    dest: Any = None,
    broadcast: BroadcastWindow | None = None,
    contents: bool = False,
    filter_options: str | None = None,
    force: bool = False,
    verbose: bool = False,
    namespace: str | None = None,
    *,
    client: Any = None,
) -> None:
    """Write a key into the folder `dest`, or with `contents` its entries. Tensors are filled in place."""
    pairs = _paired(key, os.curdir if dest is None else dest, "dest")
    client = await _ready(client)
    from aiokt._client.keys.getting import get_all
    from aiokt._client.keys.transfer import transferring

    async with transferring(client, namespace, contents, filter_options, force, verbose) as transfer:
        await get_all(transfer, pairs, broadcast)


async def ls_async(
    key: str = "", verbose: bool = False, namespace: str | None = None, *, client: Any = None
) -> list[KeyEntry]:
    """What is directly inside a key. Empty if there is no such key."""
    arguments = {"key": normal_key(key, may_be_empty=True)}
    entries: list[KeyEntry] = await ask("keys.list", arguments, client, namespace)
    if verbose:
        notice(f"{key or '/'} holds {', '.join(entry['name'] for entry in entries) or 'nothing'}")
    return entries


async def rm_async(
    key: str | Sequence[str],
    recursive: bool = False,
    prefix: bool = False,
    verbose: bool = False,
    namespace: str | None = None,
    *,
    client: Any = None,
) -> None:
    """Remove a key, or with `prefix` all that begin with that text. Harmless if there is none."""
    for each in _listed(key):
        arguments = {"key": each, "recursive": bool(recursive), "prefix": bool(prefix)}
        was_there = await ask("keys.remove", arguments, client, namespace)
        if verbose:
            notice(f"Removed {each}" if was_there else f"There is no key {each}")


put, get, ls, rm = blocking(put_async), blocking(get_async), blocking(ls_async), blocking(rm_async)


async def ask(name: str, arguments: dict[str, Any], client: Any = None, namespace: str | None = None) -> Any:
    client = await _ready(client)
    from aiokt._client.data.access import DataAccess

    return await DataAccess(namespace or client.namespace, client).gateway(name, arguments)


def _listed(key: object) -> list[Any]:
    """Checked, and as they were given."""
    keys = list(key) if isinstance(key, list | tuple) else [key]
    for each in keys:
        normal_key(each)
    return keys


def _paired(key: object, given: object, what: str) -> list[tuple[str, Any]]:
    keys = list(map(normal_key, _listed(key)))
    if isinstance(key, str) or not isinstance(given, list | tuple):
        return [(each, given) for each in keys]
    require(len(given) == len(keys), f"{len(keys)} keys need one {what}, or one each, not {len(given)}")
    return list(zip(keys, given, strict=True))


@functools.cache
def _import_transfers() -> None:
    import aiokt._client.keys.getting
    import aiokt._client.keys.putting  # noqa: F401


async def _ready(client: Any) -> Any:
    await asyncio.to_thread(_import_transfers)
    return client or await asyncio.to_thread(client_or_default, None)
