"""Making the pod a node of its gang's Ray cluster.

Ray's daemons are in the worker's process group, so they end with it.
"""

import itertools
import logging
import os
import socket
import subprocess
import sys
import time
from typing import Any

from aiokt.wire.backoff import backoff
from aiokt.wire.errors import StartupError
from aiokt.wire.hooks import MAIN_ALIAS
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
    head = os.environ["RAY_ADDRESS"]
    port = head.rpartition(":")[2]
    if assignment.rank == 0:
        _start("--head", f"--port={port}", "--include-dashboard=false")
        _wait_for_nodes(assignment.world_size)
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


def _wait_for_nodes(count: int) -> None:
    import ray

    # Disconnected afterwards, so that the user's code may call `ray.init` with its own options.
    with ray.init(logging_level=logging.ERROR, configure_logging=False, log_to_driver=False):
        while sum(node["Alive"] for node in ray.nodes()) < count:
            time.sleep(_PAUSE)
