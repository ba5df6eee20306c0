"""Chooses a command's port. Local replicas share one machine, so the declared one may be taken."""

import contextlib
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

LOOPBACK = ("127.0.0.1", "::1")


@contextlib.contextmanager
def claimed(wanted: int) -> Iterator[int]:
    """Give `wanted` if no one listens there or is about to, else a free port."""
    # A command takes a while to listen, so replicas that start together settle it with a lock.
    path = Path(tempfile.gettempdir(), f"aiokt-{os.getuid()}-port-{wanted}.lock")
    with _locked(path) as ours:
        yield wanted if ours and not _listened_on(wanted) else _any_free()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Gives whether the lock was free. Its holder removes the file."""
    while True:
        lock = os.open(path, os.O_CREAT | os.O_RDONLY | os.O_NOFOLLOW, 0o600)
        try:
            if not _acquire(lock):
                yield False
                return
            if os.fstat(lock).st_nlink:  # or else the last holder has just removed it
                try:
                    yield True
                finally:
                    path.unlink(missing_ok=True)
                return
        finally:
            os.close(lock)


def _acquire(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _listened_on(port: int) -> bool:
    for host in LOOPBACK:
        with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
            return True
    return False


def _any_free() -> int:
    with socket.create_server((LOOPBACK[0], 0)) as probe:
        return int(probe.getsockname()[1])
