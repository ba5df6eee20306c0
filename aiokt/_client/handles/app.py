"""`kt.asgi` and `kt.app`: a web app or any command as a service."""

import contextlib
import contextvars
import os
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, overload

from aiokt._client.handles.cls import Method
from aiokt._client.handles.deployable import Deployable
from aiokt._client.handles.handle import Prefixes
from aiokt._client.modes import Awaited, Blocking, Mode
from aiokt._client.service import CommandTarget, ServiceRef

_run: contextvars.ContextVar[tuple[Sequence[str], str, list["App[Blocking]"]]] = contextvars.ContextVar("run")


class App(Deployable[Mode, "App[Awaited]", "App[Blocking]"]):
    """A handle on a command, which runs in `directory`, or on an ASGI app."""

    _kinds = ("asgi", "app")

    def __init__(
        self: "App[Blocking]",
        command: Sequence[str],
        name: str | None = None,
        port: int | None = None,
        health_check: str | None = None,
        *,
        directory: str | os.PathLike[str] = ".",
    ) -> None:
        if isinstance(command, str) or not command or not all(isinstance(word, str) for word in command):
            raise ValueError(f"a command must be a list such as ['python', 'app.py'], not {command!r}")
        if port is not None and (type(port) is not int or not 0 < port < 65536):
            raise ValueError(f"port must be a number from 1 to 65535, not {port!r}")
        if health_check is not None and port is None:
            raise ValueError("health_check is a path on the app's port, so it needs port=")
        target = CommandTarget(tuple(command), port, health_check, os.path.abspath(directory))
        self._attach(ServiceRef("app", target, name or None))

    def endpoint(self, method_name: str | None = None) -> str:
        """The URL of the app's root, or of a path in it."""
        return f"{self.base_endpoint}/http" + (f"/{method_name.lstrip('/')}" if method_name else "")

    @overload
    def wait(self: "App[Awaited]") -> Coroutine[Any, Any, int]: ...
    @overload
    def wait(self: "App[Blocking]") -> int: ...
    def wait(self) -> Any:
        """Wait for the command to end, showing its output. Gives its exit code."""
        if self._service.kind != "app":
            raise TypeError("an ASGI app runs until it is torn down, so there is nothing to wait for")
        return Method._of(self._service, self._async, self._options, "wait")()


def asgi(
    app: Any = None, name: str | None = None, get_if_exists: bool = True, reload_prefixes: Prefixes = None
) -> App[Blocking]:
    """A handle to deploy an ASGI app with. Given only a name, it looks that service up now."""
    target = app._service.target if isinstance(app, App) else app
    if target is not None and not callable(target):
        raise TypeError(f"kt.asgi takes an ASGI app, such as a FastAPI object, not {app!r:.80}")
    handle: App[Blocking] = App._make(target, name, get_if_exists, reload_prefixes, None)
    return handle


def app(
    name: str | None = None, port: int | None = None, health_check: str | None = None, **compute: Any
) -> App[Blocking] | None:
    """Say, in a script, where `kt run` is to run it. Anywhere else this does nothing, and gives None."""
    if (run := _run.get(None)) is None:
        return None
    from aiokt._resources.compute import Compute

    command, directory, found = run
    handle = App(command, name, port, health_check, directory=directory)
    handle.compute = Compute(**compute)
    found.append(handle)
    return handle


@contextlib.contextmanager
def declarations(command: Sequence[str]) -> Iterator[list[App[Blocking]]]:
    """For `kt run`: collects the apps that `kt.app` makes for `command`."""
    found: list[App[Blocking]] = []
    token = _run.set((command, os.getcwd(), found))
    try:
        yield found
    finally:
        _run.reset(token)
