"""kubetorch's pod server alone, called with httpx as its client does.

It is spared its proxy, and its log and metrics pushes, which need a cluster.
"""

import asyncio
import importlib.metadata
import os
import sys
from typing import Any

import httpx

from benchmarks.loads import Call
from benchmarks.systems import System, free_port, until_listening


class PodServer(System):
    version = importlib.metadata.version("kubetorch")

    async def start(self) -> None:
        self._servers: list[asyncio.subprocess.Process] = []
        self._reloaded: str | None = None
        self._http = httpx.AsyncClient(trust_env=False, timeout=300)

    async def stop(self) -> None:
        await self._http.aclose()
        for server in self._servers:
            server.terminate()
            await server.wait()

    async def _serve(self, function: str) -> str:
        port = free_port()
        env = {
            "KT_MODULE_NAME": "bench_target",
            "KT_CLS_OR_FN_NAME": function,
            "KT_FILE_PATH": str(self.project),
            "KT_INIT_ARGS": "null",
            "KT_LOG_STREAMING_ENABLED": "false",
            "KT_METRICS_ENABLED": "false",
            "KT_FREEZE": "True",
            "POD_IP": "127.0.0.1",
        }
        arguments = f"-m uvicorn kubetorch.serving.http_server:app --port {port} --timeout-keep-alive 600"
        server = await asyncio.create_subprocess_exec(
            sys.executable, *arguments.split(), env=os.environ | env
        )
        self._servers.append(server)
        await until_listening(port)
        return f"http://127.0.0.1:{port}"

    async def _call(self, url: str, *args: Any) -> Any:
        return (await self._http.post(url, json={"args": args, "kwargs": {}})).raise_for_status().json()

    async def echo(self, function: str) -> Call:
        url = f"{await self._serve(function)}/{function}"
        return lambda value: self._call(url, value)

    async def redeploy(self) -> Any:
        """The reload that follows a sync. The sync itself is left out: the disk is shared."""
        self._reloaded = self._reloaded or await self._serve("edition")
        (await self._http.post(f"{self._reloaded}/_test_reload", json={"module": {}})).raise_for_status()
        return await self._call(f"{self._reloaded}/edition")
