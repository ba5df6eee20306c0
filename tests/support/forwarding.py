"""Local addresses for a cluster's gateway."""

import asyncio
import contextlib
import functools
import queue
import signal
import subprocess
import threading

import httpx

from aiokt._cluster.api import ClusterApi
from aiokt._cluster.forward import forward, gateway_destination
from support.command import KT


@contextlib.contextmanager
def forwarded(installation, *arguments):
    """An HTTP client whose base URL is the one that `kt port-forward` prints."""
    command = [KT, "port-forward", *arguments, "--port", "0"]
    with subprocess.Popen(
        command, env=installation.environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().strip()
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            process.send_signal(signal.SIGINT)


@functools.cache
def forwarded_url(install_namespace):
    """A plain address for the configured cluster's gateway, for as long as this process lives."""
    api, port = ClusterApi.configured(), queue.Queue()
    serving = forward(api, lambda: gateway_destination(api, install_namespace), 0, port.put, print)
    threading.Thread(target=asyncio.run, args=[serving], daemon=True).start()
    return f"http://127.0.0.1:{port.get(timeout=60)}"
