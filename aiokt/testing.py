"""For your own tests: a handle that needs no gateway, and a gateway that is yours alone."""

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiokt._blocking import run
from aiokt._client.client import AsyncClient, default_client
from aiokt._client.options import Serialization, codec_name
from aiokt._config import config
from aiokt._targets import target_of

__all__ = ["gateway", "handle"]

_SETTINGS_OF_A_GATEWAY = ("backend", "api_url", "token", "ca_file")


def handle(
    target: Any,
    init_args: dict[str, Any] | None = None,
    *,
    serialization: Serialization = "msgpack",
    async_: bool = True,
) -> Any:
    """A real handle on a function, a class or an instance, which runs in this process.

    Arguments, results and errors are serialized as they would be for a service. A class is constructed,
    and entered if it is a context manager, at the first call; `teardown()` exits it.
    """
    from aiokt._in_process.handles import make_handle

    target = target_of(target)
    if init_args is not None and not isinstance(target, type):
        raise TypeError(f"init_args are for a class's constructor, and {target!r:.80} is not a class")
    return make_handle(target, init_args or {}, codec_name("serialization", serialization), async_)


class gateway:
    """Within this block, sync or async, all of this process uses a local gateway in a scratch directory.

    It gives that gateway's `AsyncClient`. Leaving ends the gateway and every service on it.
    """

    def __init__(self) -> None:
        self._exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> AsyncClient:
        from aiokt._client.connection.local import stop_gateway

        with contextlib.ExitStack() as stack:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="aiokt-"))
            stack.enter_context(_settings_for(home))
            stack.callback(stop_gateway, Path(home))
            client = default_client()
            stack.callback(_end_leases, client)
            self._exits.append(stack.pop_all())
        return client

    def __exit__(self, *_: object) -> None:
        self._exits.pop().close()

    async def __aenter__(self) -> AsyncClient:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.__exit__)


def _end_leases(client: AsyncClient) -> None:
    """Or they would be renewed for ever, and a renewal could start the gateway again as it stops."""
    if (leases := sys.modules.get("aiokt._client.data.leases")) is not None:
        run(leases.release(client))


@contextlib.contextmanager
def _settings_for(home: str) -> Iterator[None]:
    """Through the environment, so that subprocesses follow."""
    names = ["AIOKT_HOME", *(f"AIOKT_{key.upper()}" for key in _SETTINGS_OF_A_GATEWAY)]
    variables = {name: os.environ.pop(name) for name in names if name in os.environ}
    assigned = {key: config._set.pop(key) for key in _SETTINGS_OF_A_GATEWAY if key in config._set}
    os.environ["AIOKT_HOME"] = home
    try:
        yield
    finally:
        del os.environ["AIOKT_HOME"]
        os.environ.update(variables)
        config._set.update(assigned)
