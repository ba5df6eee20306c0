"""A number for each gateway that runs on a data directory, higher than that of any before it."""

import contextlib
import time
from pathlib import Path

from aiokt.wire.host.home import read_document, write_document


def next_epoch(data: Path) -> int:
    """The clock covers for a lost or unwritten file, and the file for a clock set back. Blocks."""
    path, last = data / "epoch.json", 0
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        last = int((read_document(path) or {})["epoch"])
    epoch = max(last + 1, time.time_ns() // 1_000_000)
    with contextlib.suppress(OSError):
        write_document(path, {"epoch": epoch})
    return epoch
