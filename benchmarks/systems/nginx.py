"""nginx, with upstream keep-alive, in front of a bare ASGI app on uvicorn."""

import asyncio
import os
import shutil
import sys

from benchmarks.systems import Endpoint, System, free_port, until_listening

_CONFIG = """
daemon off; worker_processes 1; pid nginx.pid; error_log stderr;
events {{ worker_connections 1024; }}
http {{
    access_log off; keepalive_requests 10000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream app {{ server 127.0.0.1:{upstream}; keepalive 128; keepalive_requests 10000000; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ""; }}
    }}
}}
"""


class Nginx(System):
    async def start(self) -> None:
        program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            raise FileNotFoundError("nginx is not installed")
        upstream, self._port = free_port(), free_port()
        prefix = self.project.with_name("nginx")
        prefix.mkdir()
        (prefix / "nginx.conf").write_text(_CONFIG.format(upstream=upstream, port=self._port))
        options = f"--port {upstream} --no-access-log --lifespan off --timeout-keep-alive 600".split()
        options += ["--no-proxy-headers", "--no-server-header"]  # as in aiokt's gateway
        self._servers = [
            await asyncio.create_subprocess_exec(sys.executable, "-m", "uvicorn", "bench_web:app", *options),
            await asyncio.create_subprocess_exec(program, "-p", prefix, "-c", "nginx.conf", "-e", "stderr"),
        ]
        for port in upstream, self._port:
            await until_listening(port)

    async def stop(self) -> None:
        for server in self._servers:
            server.terminate()
            await server.wait()

    async def endpoint(self) -> Endpoint:
        return Endpoint(f"http://127.0.0.1:{self._port}/", {})
