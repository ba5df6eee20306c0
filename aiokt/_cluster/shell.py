"""Running a command in a pod, on this terminal, through the API server."""

import asyncio
import contextlib
import json
import os
import select
import termios
import tty
from collections.abc import Iterator
from urllib.parse import urlencode

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from aiokt._cluster.api import ClusterApi, path_to
from aiokt._cluster.lookups import lacking_right
from aiokt._tasks import task_group
from aiokt.wire.errors import Error, GatewayUnavailable
from aiokt.wire.schema.cluster import CONTAINER_NAME

_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255  # a message's first byte


async def run_in_pod(api: ClusterApi, namespace: str, pod: str, command: list[str]) -> int:
    terminal = os.isatty(0) and os.isatty(1)
    streams = dict.fromkeys(["stdin", "stdout", "tty" if terminal else "stderr"], "true")
    query = urlencode({"container": CONTAINER_NAME, "command": command, **streams}, doseq=True)
    url, options = await asyncio.to_thread(api.websocket, f"{path_to('Pod', namespace, pod)}/exec?{query}")
    options["subprotocols"] = ["v5.channel.k8s.io", *options["subprotocols"]]  # only v5 can end the input
    try:
        async with connect(url, **options) as websocket:
            with _raw(terminal):
                async with task_group() as tasks:
                    tasks.start_soon(_send_input, websocket, terminal)
                    code = await _show(websocket)
                    tasks.cancel_scope.cancel()
            return code
    except InvalidStatus as error:
        if error.response.status_code == 403:
            raise lacking_right(f"run commands in the pods of {namespace!r}", namespace) from None
        raise Error(f"cannot open a shell in {pod}: {error.response.body.decode(errors='replace')}") from None
    except (OSError, ConnectionClosed) as error:
        raise GatewayUnavailable(f"lost the shell in {pod}: {error}") from None


async def _show(websocket: ClientConnection) -> int:
    while True:
        message = await websocket.recv(decode=False)
        stream, data = message[0], message[1:]
        while data and stream in (_STDOUT, _STDERR):
            data = data[await asyncio.to_thread(os.write, stream, data) :]
        if data and stream == _STATUS:
            status = json.loads(data)
            if status.get("reason") == "NonZeroExitCode":
                return int(status["details"]["causes"][0]["message"])
            if status["status"] != "Success":
                raise Error(f"the shell failed: {status.get('message')}")
            return 0


@contextlib.contextmanager
def _raw(terminal: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if terminal:
            stack.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
            tty.setraw(0, termios.TCSANOW)
        yield


async def _send_input(websocket: ClientConnection, terminal: bool) -> None:
    size = None
    with contextlib.suppress(ConnectionClosed, OSError):
        while True:
            # This may not be the main thread, which alone hears SIGWINCH, so look between keys.
            if terminal and size != os.get_terminal_size(1):
                size = os.get_terminal_size(1)
                resize = {"Width": size.columns, "Height": size.lines}
                await websocket.send(bytes([_RESIZE]) + json.dumps(resize).encode())
            readable, _, _ = await asyncio.to_thread(select.select, [0], [], [], 0.2)
            if not readable:
                continue
            if not (data := os.read(0, 2**16)):
                break
            await websocket.send(bytes([_STDIN]) + data)
        can_close = websocket.subprotocol == "v5.channel.k8s.io"
        await websocket.send(bytes([_CLOSE, _STDIN]) if can_close else bytes([_STDIN]) + b"\nexit\n")
