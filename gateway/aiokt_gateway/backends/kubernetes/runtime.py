"""The route from which a booting pod gets aiokt and its libraries, as this gateway has them installed."""

import asyncio
import hashlib
import hmac
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from aiokt.wire.errors import StartupError
from aiokt_gateway.backends.kubernetes import archive
from aiokt_gateway.backends.kubernetes.boot import sign
from aiokt_gateway.service_key import ServiceKey

PACKAGES = (
    "aiokt",
    "aiokt_pod",
    "anyio",
    "cloudpickle",
    "h11",
    "msgpack",
    "websockets",
    *("httpx", "httpcore", "certifi", "idna"),  # imported only by a pod that asks the API server
    *archive.NATIVE_ONLY,
)


class Runtime:
    def __init__(self, directory: Path, credential_of: Callable[[ServiceKey], str | None]) -> None:
        self.route = Route("/_/runtime/{namespace}/{service}", self._serve)
        self._portable = directory / "portable.zip"
        self._native = directory / "native.zip"
        self._credential_of = credential_of
        self._building: asyncio.Task[dict[Path, str]] | None = None

    def prepare(self) -> asyncio.Task[dict[Path, str]]:
        """Start building the archives, unless that is under way or has worked."""
        if self._building is None or (self._building.done() and self._building.exception()):
            self._building = asyncio.create_task(self._build())
        return self._building

    async def aclose(self) -> None:
        if self._building:
            self._building.cancel()
            await asyncio.gather(self._building, return_exceptions=True)

    async def _serve(self, request: Request) -> Response:
        service = ServiceKey(request.path_params["namespace"], request.path_params["service"])
        credential = self._credential_of(service)
        nonce = request.headers.get("x-aiokt-challenge", "")
        proof = request.headers.get("x-aiokt-proof", "")
        if not credential or not hmac.compare_digest(
            proof.encode(), sign(credential, "fetch", nonce).encode()
        ):
            return PlainTextResponse("This needs proof of the service's credential", 401)
        digests = await asyncio.shield(self.prepare())
        file = self._native if request.headers.get("x-aiokt-abi") == EXTENSION_SUFFIXES[0] else self._portable
        response = FileResponse(
            file, headers={"X-Aiokt-Proof": sign(credential, "runtime", nonce, digests[file])}
        )
        response.chunk_size = 2**20
        return response

    async def _build(self) -> dict[Path, str]:
        files = (self._portable, self._native)
        await asyncio.to_thread(self._native.parent.mkdir, parents=True, exist_ok=True)
        packages = await asyncio.to_thread(_package_directories)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", archive.__file__, *files, *packages, stderr=asyncio.subprocess.PIPE
        )
        try:
            _, errors = await process.communicate()
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        if process.returncode:
            raise StartupError(
                f"The gateway cannot pack the pods' runtime:\n{errors.decode(errors='replace')}"
            )
        return {file: await asyncio.to_thread(_digest, file) for file in files}


def _package_directories() -> list[str]:
    specs = {name: importlib.util.find_spec(name) for name in PACKAGES}
    if missing := [name for name, spec in specs.items() if not spec and name not in archive.NATIVE_ONLY]:
        raise StartupError(f"The gateway's installation lacks {', '.join(missing)}, which pods need")
    return [str(Path(spec.origin).parent) for spec in specs.values() if spec and spec.origin]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
