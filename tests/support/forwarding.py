"""`kt port-forward`, running."""

import contextlib
import signal
import subprocess
import sys
from pathlib import Path

import httpx


@contextlib.contextmanager
def forwarded(installation, *arguments):
    """An HTTP client whose base URL is the one that the command prints."""
    command = [Path(sys.executable).with_name("kt"), "port-forward", *arguments, "--port", "0"]
    with subprocess.Popen(
        command, env=installation.environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            url = process.stdout.readline().strip()
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield client
        finally:
            process.send_signal(signal.SIGINT)
