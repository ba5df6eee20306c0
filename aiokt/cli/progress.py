"""A rollout's progress on stderr: a live table on a terminal, and a line for each change elsewhere."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.live import Live

from aiokt._config import config
from aiokt._declared.rollout import Listener, Outcome
from aiokt.cli import output


@contextlib.contextmanager
def showing(outcomes: Sequence[Outcome]) -> Iterator[Listener]:
    live, logs, started = sys.stderr.isatty(), config.stream_logs, time.monotonic()
    told: dict[str, str] = {}

    def listen(outcome: Outcome, event: dict[str, Any]) -> None:
        if "warning" in event:
            output.warn(f"{outcome.name}: {event['warning']}")
        for line in event.get("lines", ()) if logs else ():
            output.note(f"({line['replica']}) {line['text']}")
        news = outcome.state if outcome.state == "failed" else outcome.detail or outcome.state
        if not live and told.get(outcome.name) != news:
            output.note(f"{outcome.name}: {news}")
            told[outcome.name] = news

    def draw() -> RenderableType:
        headers = ("name", "state", f"{time.monotonic() - started:.0f} s")
        return output.table(headers, [(each.name, each.state, each.detail) for each in outcomes])

    console = output.console(stderr=True)
    with Live(console=console, get_renderable=draw, transient=True) if live else contextlib.nullcontext():
        yield listen
