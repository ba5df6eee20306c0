"""A map's progress bar. Rich's own thread draws it, so it costs the calls nothing."""

import contextlib
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text


@contextlib.contextmanager
def showing(title: str, counts: Callable[[], tuple[int, int, int | None]]) -> Iterator[None]:
    """`counts` gives how many inputs are finished, how many of those failed, and how many there are."""
    started, (before, _, _) = time.monotonic(), counts()

    def draw() -> Table:
        finished, failed, total = counts()
        rate = max(finished - before, 0) / max(time.monotonic() - started, 1e-3)
        left = f"{timedelta(seconds=round((total - finished) / rate))} left" if total and rate else ""
        row = Table.grid(padding=(0, 2))
        row.add_row(
            Text(title),
            ProgressBar(total, finished, width=20),
            f"{finished:,}" if total is None else f"{finished:,}/{total:,}",
            f"{rate:,.1f}/s",
            Text(f"{failed:,} failed", "red" if failed else ""),
            left,
        )
        return row

    console = Console(stderr=True)
    # Rich would send stdout through stderr, which is right only if both are the terminal.
    with Live(console=console, get_renderable=draw, redirect_stdout=Console().is_terminal):
        yield
