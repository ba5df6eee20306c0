"""Making the pod a node of its gang's Ray cluster.

Ray's daemons are in the worker's process group, so they end with it.
"""

import contextlib
import itertools
import logging
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, cast

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import StartupError
from aiokt.wire.hooks import MAIN_ALIAS
from aiokt.wire.schema.loading import RAY_DASHBOARD_FILE
from aiokt.wire.storage.atomic import write_atomically
from aiokt_pod.worker.assignment import Assignment
from aiokt_pod.worker.importing import import_target

_PAUSE = 0.1  # the launch timeout ends these waits, by ending the worker


def is_node(assignment: Assignment) -> bool:
    return assignment.distribution is not None and assignment.distribution.kind == "ray"


def join(assignment: Assignment) -> None:
    """Blocks: on the head, until every node has joined."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # In Ray's usual folder, the user's own `ray.init()` on this machine would find this cluster and join it.
    os.environ.setdefault("RAY_TMPDIR", f"/tmp/aiokt-{os.getuid()}")
    # Recent releases refuse to start without a token that all nodes share. The user's own comes first.
    if not ("RAY_AUTH_TOKEN_PATH" in os.environ or os.path.exists(os.path.expanduser("~/.ray/auth_token"))):
        os.environ.setdefault("RAY_AUTH_TOKEN", os.environ.get("AIOKT_RAY_TOKEN", ""))
    head = os.environ["RAY_ADDRESS"]
    port = head.rpartition(":")[2]
    if assignment.rank == 0:
        _start("--head", f"--port={port}", *_dashboard_options())
        dashboard = _wait_for_nodes(assignment.world_size)
        with contextlib.suppress(OSError):  # a `working_dir` may be read-only
            found = f"{dashboard} {os.environ.get('RAY_AUTH_TOKEN', '')}" if dashboard else ""
            write_atomically(Path(assignment.directory, RAY_DASHBOARD_FILE), found.encode(), mode=0o600)
    else:
        _wait_for_listener(os.environ["RAY_HEAD_NODE_IP"], int(port))
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "300")  # the head listens well before it is up
        _start(f"--address={head}")


def import_on_head(assignment: Assignment) -> Any:
    """The target. The other nodes only lend their resources, and have none."""
    if assignment.rank:
        return None
    target = import_target(assignment)
    if script := sys.modules.get(MAIN_ALIAS):
        import ray.cloudpickle

        ray.cloudpickle.register_pickle_by_value(script)  # as Ray treats `__main__`
    return target


def _dashboard_options() -> list[str]:
    """Ray starts it if it has the libraries. It runs anyone's code, so it listens on loopback alone."""
    if os.environ.get("AIOKT_RAY_DASHBOARD") == "0":
        return ["--include-dashboard=false"]
    with socket.create_server(("127.0.0.1", 0)) as free:  # local gangs share the machine's ports
        return ["--dashboard-host=127.0.0.1", f"--dashboard-port={free.getsockname()[1]}"]


def _start(*options: str) -> None:
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "start", *options]
    command += [f"--node-ip-address={os.environ['POD_IP']}", "--dashboard-agent-listen-port=0"]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}  # for Ray's workers to import the project
    del env["RAY_ADDRESS"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    if "No module named 'ray'" in done.stderr:
        raise StartupError("Ray is not installed; add it with Image().pip_install(['ray'])")
    if done.returncode:
        raise StartupError(f"`ray start` exited with code {done.returncode}: {done.stderr[-2000:]}")


def _wait_for_listener(host: str, port: int) -> None:
    for failures in itertools.count(1):
        try:
            socket.create_connection((host, port), timeout=5).close()
            return
        except OSError:
            time.sleep(backoff(failures, _PAUSE, 2 * _PAUSE))


def _wait_for_nodes(count: int) -> str | None:
    """Gives the dashboard's address, if it runs."""
    import ray

    # Disconnected afterwards, so that the user's code may call `ray.init` with its own options.
    with ray.init(logging_level=logging.ERROR, configure_logging=False, log_to_driver=False) as session:
        while sum(node["Alive"] for node in ray.nodes()) < count:
            time.sleep(_PAUSE)
        return cast(str | None, session.dashboard_url)
