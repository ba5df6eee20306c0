"""A real nginx on loopback that ends TLS, set up as the manual says."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
MANUAL = Path(__file__).parents[2] / "docs" / "ingress.md"

_KINDS_OF_TEMPORARY_FILE = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"


@contextlib.contextmanager
def nginx_before(gateway_url, host, directory):
    """Gives its port. Its certificate for `host` is `tls.crt` in `directory`."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out tls.crt"
    names = "-subj", "/CN=nginx", "-addext", f"subjectAltName=DNS:{host},IP:127.0.0.1"
    subprocess.run([*new.split(), *names], cwd=directory, check=True, capture_output=True)
    [block] = re.findall(r"^```nginx\n(.*?)^```$", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    # It inherits the socket, so no one can take the port meanwhile, and an early request waits for it.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, number = listener.getsockname()[1], listener.fileno()
        listener.setblocking(False)
        block = block.replace("listen 443", f"listen 127.0.0.1:{port}")
        block = block.replace("http://aiokt-gateway.aiokt.svc:8080", gateway_url)
        user = "user root;" if os.geteuid() == 0 else ""  # or its worker could not enter `directory`
        paths = "".join(f"{kind}_temp_path {kind};" for kind in _KINDS_OF_TEMPORARY_FILE)
        (directory / "nginx.conf").write_text(
            f"daemon off; {user} pid nginx.pid; error_log stderr; events {{}}\n"
            f"http {{ access_log off; {paths}\n{block} }}"
        )
        command = [NGINX, "-p", directory, "-c", directory / "nginx.conf", "-e", "stderr"]
        process = subprocess.Popen(command, env={"NGINX": f"{number};"}, pass_fds=[number])
    with process:
        try:
            yield port
        finally:
            process.terminate()
