"""The route from which a booting pod gets aiokt and its libraries, as this gateway has them installed."""

import asyncio
import hashlib
import hmac
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import anyio
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from aiokt.wire.errors import StartupError
from aiokt_gateway.backends.kubernetes import archive
from aiokt_gateway.backends.kubernetes.boot import sign
from aiokt_gateway.service_key import ServiceKey
from aiokt_gateway.tasks import BackgroundTask, Tasks

_OPTIONAL = ("pip", *archive.NATIVE_ONLY)
PACKAGES = (
    "aiokt",
    "aiokt_pod",
    "anyio",
    "cloudpickle",
    "h11",
    "msgpack",
    "websockets",
    *("httpx", "httpcore", "certifi", "idna"),  # imported only by a pod that asks the API server
    *_OPTIONAL,
)
_CHUNK = 2**20


class _PackedRuntime:
    """An open file that soon has no name, so nothing can change it once its hash is taken."""

    def __init__(self, path: Path) -> None:
        """Blocks."""
        self.file = path.open("rb")
        self.digest = hashlib.file_digest(self.file, "sha256").hexdigest()
        self.size = self.file.tell()

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK):
            yield os.pread(self.file.fileno(), _CHUNK, offset)


class Runtime:
    def __init__(self, tasks: Tasks, credential_of: Callable[[ServiceKey], str | None]) -> None:
        self.route = Route("/_/runtime/{namespace}/{service}", self._serve)
        self._tasks = tasks.child()
        self._credential_of = credential_of
        self._packed: list[_PackedRuntime] = []  # the portable one, and the native one
        self._packing: BackgroundTask | None = None

    def prepare(self) -> BackgroundTask:
        """Start packing the archives, unless that is under way or has worked."""
        if self._packing is None or self._packing.error:
            self._packing = self._tasks.start("packing the pods' runtime", self._pack)
        return self._packing

    async def aclose(self) -> None:
        await self._tasks.aclose()
        while self._packed:
            self._packed.pop().file.close()

    async def _serve(self, request: Request) -> Response:
        service = ServiceKey(request.path_params["namespace"], request.path_params["service"])
        credential = self._credential_of(service)
        nonce = request.headers.get("x-aiokt-challenge", "")
        proof = request.headers.get("x-aiokt-proof", "")
        if not credential or not hmac.compare_digest(
            proof.encode(), sign(credential, "fetch", nonce).encode()
        ):
            return PlainTextResponse("This needs proof of the service's credential", 401)
        await self.prepare().wait()
        if not self._packed:
            return PlainTextResponse("The gateway has no runtime to give; its log says why", 503)
        portable, native = self._packed
        packed = native if request.headers.get("x-aiokt-abi") == EXTENSION_SUFFIXES[0] else portable
        proof = sign(credential, "runtime", nonce, packed.digest)
        return StreamingResponse(
            packed.chunks(), headers={"X-Aiokt-Proof": proof, "Content-Length": str(packed.size)}
        )

    async def _pack(self) -> None:
        packages = await asyncio.to_thread(_package_directories)
        with tempfile.TemporaryDirectory(prefix="aiokt-runtime-") as directory:
            files = [Path(directory, name) for name in ("portable.zip", "native.zip")]
            command = [sys.executable, "-P", archive.__file__, *map(str, files), *packages]
            done = await anyio.run_process(command, check=False)
            if done.returncode:
                raise StartupError(
                    f"The gateway cannot pack the pods' runtime:\n{done.stderr.decode(errors='replace')}"
                )
            self._packed = await asyncio.to_thread(lambda: [_PackedRuntime(file) for file in files])


def _package_directories() -> list[str]:
    specs = {name: importlib.util.find_spec(name) for name in PACKAGES}
    if missing := [name for name, spec in specs.items() if not spec and name not in _OPTIONAL]:
        raise StartupError(f"The gateway's installation lacks {', '.join(missing)}, which pods need")
    return [str(Path(spec.origin).parent) for spec in specs.values() if spec and spec.origin]
