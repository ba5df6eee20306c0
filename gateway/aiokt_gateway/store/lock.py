"""One gateway at a time on a data directory."""

import contextlib
import fcntl
import logging
from collections.abc import Iterator
from pathlib import Path

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def sole_use_of(data: Path) -> Iterator[None]:
    """Blocks until no other gateway has it. The system frees it however its holder ends."""
    data.mkdir(parents=True, exist_ok=True)
    with open(data / "gateway.lock", "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.warning("Waiting for the gateway that is using %s to stop: only one runs at a time", data)
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
