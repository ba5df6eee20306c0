"""`kt demo`: a tour, on a gateway of its own that leaves nothing behind."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from aiokt._client.connection.local import stop_gateway
from aiokt._demo.tour import Tour


def run_demo(say: Callable[[str, str], None]) -> None:
    """`say` takes a line and its style. This takes the process over: its settings and its signals."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="aiokt-demo-") as scratch, _private_home(Path(scratch, "home")):
        asyncio.run(Tour(Path(scratch, "project"), say).run())
    say("   The gateway has stopped, and its files are gone.", "")


@contextlib.contextmanager
def _private_home(home: Path) -> Iterator[None]:
    for name in [name for name in os.environ if name.startswith(("AIOKT_", "KT_"))]:
        del os.environ[name]
    os.environ["AIOKT_HOME"] = str(home)
    try:
        yield
    finally:
        stop_gateway(home)
