"""A number for each gateway that runs on a data directory, higher than that of any before it."""

import contextlib
import time
from pathlib import Path

from aiokt.wire.host.home import read_document, write_document


def unused_epoch(data: Path) -> int:
    """The clock covers for a lost or unwritten file, and the file for a clock set back. Blocks."""
    last = 0
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        last = int((read_document(data / "epoch.json") or {})["epoch"])
    return max(last + 1, time.time_ns() // 1_000_000)


def next_epoch(data: Path) -> int:
    """Blocks."""
    epoch = unused_epoch(data)
    with contextlib.suppress(OSError):
        write_document(data / "epoch.json", {"epoch": epoch})
    return epoch
