"""Dying with the pod server, together with all that the worker started."""

import contextlib
import fcntl
import os
import signal
import sys
import threading


def hold(lifeline: int) -> None:
    """Kill this process group once the server's end of the pipe `lifeline` closes."""
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        # The kernel sends this itself, so it works while C code holds the GIL.
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=_wait, args=(lifeline,), name="aiokt-lifeline", daemon=True).start()


def _wait(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(os.getpgrp(), signal.SIGKILL)
