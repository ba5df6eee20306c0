"""Starting our own servers on this machine, out of reach of the user's modules and variables."""

import os
import site
import socket
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

_INHERITED = {
    "AIOKT_ACCESS_LOG",
    "AIOKT_DATA_QUOTA",
    "AIOKT_OTLP_ENDPOINT",
    "AIOKT_RESUME_WINDOW",
    "AIOKT_SESSION_LINGER",
    "AIOKT_SHARED_MEMORY",
    "AIOKT_TRACE_RATIO",
    "AIOKT_TRUSTED_PROXIES",
    "CUDA_VISIBLE_DEVICES",
    "DYLD_LIBRARY_PATH",
    "HOME",
    "LANG",
    "LC_ALL",
    "LC_CTYPE",
    "LD_LIBRARY_PATH",
    "LOGNAME",
    "PATH",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHOME",
    "PYTHONPYCACHEPREFIX",
    "TMPDIR",
    "TZ",
    "USER",
}
_BACKLOG = 4096


def command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def clean_environment() -> dict[str, str]:
    """What a server needs to run this very copy of aiokt, and nothing of the user's business."""
    return {**essentials(os.environ), "PYTHONPATH": os.pathsep.join(_import_path())}


def essentials(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that say where things are, none of which is a secret."""
    return {name: value for name, value in env.items() if name in _INHERITED}


def _import_path() -> list[str]:
    root = Path(__file__).absolute().parents[3]
    installed = (root / "aiokt_gateway").is_dir()
    ours = [root] if installed else [root, root / "gateway", root / "pod_server"]
    standard = [Path(os.__file__).parent, sysconfig.get_config_var("DESTSHARED")]
    # Our libraries may be anywhere on this process's path, but the user's own folders must shadow nothing.
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    elsewhere = [entry for entry in sys.path if entry and not (script and entry == os.path.dirname(script))]
    sites = [*site.getsitepackages(), site.getusersitepackages()]
    elsewhere.sort(key=lambda entry: entry not in sites)
    entries = (os.path.abspath(entry) for entry in (*standard, *ours, *elsewhere) if entry)
    return list(dict.fromkeys(entries))


def listen(host: str, port: int, *, or_any_port: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError:
        if not or_any_port:
            raise
    return socket.create_server((host, 0), family=family, backlog=_BACKLOG)


def log_tail(path: Path, lines: int = 20) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 8192))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    except OSError:
        return ""
